// Stands for a user's program with a Lua state of its own: it runs the script that it is given.
#include <firt_lua.h>
#include <lauxlib.h>
#include <lualib.h>

int main(int argc, char **argv) {
  lua_State *L = luaL_newstate();
  luaL_openlibs(L);
  luaL_requiref(L, "fi", luaopen_fi, 0);
  int failed = luaL_dofile(L, argc > 1 ? argv[1] : NULL);
  if (failed) (void)fprintf(stderr, "%s\n", lua_tostring(L, -1));
  lua_close(L);
  return failed;
}
