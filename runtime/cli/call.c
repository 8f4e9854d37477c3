#include "cli/call.h"

#include <lauxlib.h>
#include <signal.h>
#include <stdio.h>

static lua_State *running;

static void raise_interruption(lua_State *L, lua_Debug *where) {
  (void)where; // any place will do
  lua_sethook(L, NULL, 0, 0);
  luaL_error(L, "interrupted!");
}

// Setting a hook is the only thing that Lua lets a signal handler do.
static void on_interrupt(int number) {
  (void)number; // only SIGINT comes here
  lua_sethook(running, raise_interruption, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
}

static int add_traceback(lua_State *L) {
  if (lua_isstring(L, 1)) {
    luaL_traceback(L, L, lua_tostring(L, 1), 1);
  } else if (!luaL_callmeta(L, 1, "__tostring") || lua_type(L, -1) != LUA_TSTRING) {
    luaL_traceback(L, L, lua_pushfstring(L, "(error object is a %s value)", luaL_typename(L, 1)), 1);
  }
  return 1;
}

int firt_cli_call(lua_State *L, int arguments, int results) {
  int handler = lua_gettop(L) - arguments;
  lua_pushcfunction(L, add_traceback);
  lua_insert(L, handler);
  running = L;
  // The handler serves once, so a second Ctrl-C ends a process that is stuck outside Lua.
  struct sigaction interrupt = {.sa_handler = on_interrupt, .sa_flags = (int)SA_RESETHAND}, before;
  sigaction(SIGINT, &interrupt, &before);
  int status = lua_pcall(L, arguments, results, handler);
  sigaction(SIGINT, &before, NULL);
  if (lua_gethook(L) == raise_interruption) lua_sethook(L, NULL, 0, 0); // it came too late
  lua_remove(L, handler);
  return status;
}

bool firt_cli_check(lua_State *L, int status, const char *prefix) {
  if (status == LUA_OK) return true;
  const char *message = lua_tostring(L, -1);
  fflush(stdout);
  fprintf(stderr, "%s%s\n", prefix, message ? message : "(error object is not a string)");
  lua_pop(L, 1);
  return false;
}
