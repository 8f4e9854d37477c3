// What lua/fi/repl/ cannot do in Lua: the editor, signals, and two calls on files.
#include "cli/repl.h"

#include <lauxlib.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/call.h"
#include "cli/editor.h"
#include "firt.h"

enum { PROMPT = 1, COMPLETER = 2 }; // the arguments of host.read

static firt_editor editor;
static atomic_bool prompting;

bool firt_cli_is_prompting(void) { return prompting; }

void firt_cli_exit(int status) {
  if (!firt_jit_is_busy()) exit(status);
  fflush(NULL);
  _exit(status);
}

static int os_exit(lua_State *L) {
  int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, EXIT_SUCCESS);
  if (lua_toboolean(L, 2)) lua_close(L);
  firt_cli_exit(status);
}

// The host's functions, which lua/fi/repl/loop.lua describes

static int call_completer(lua_State *L) {
  const firt_completion *completion = lua_touserdata(L, 2);
  lua_settop(L, 1);
  lua_pushlstring(L, completion->before, completion->length);
  lua_pushboolean(L, completion->typed_ahead);
  lua_call(L, 2, 2);
  return 2;
}

// No error may jump through libedit. The answer stays on the stack until the next question.
static void complete(void *context, firt_completion *completion) {
  lua_State *L = context;
  lua_settop(L, COMPLETER);
  lua_pushcfunction(L, call_completer);
  lua_pushvalue(L, COMPLETER);
  lua_pushlightuserdata(L, completion);
  if (lua_pcall(L, 2, 2, 0) != LUA_OK) return;
  completion->insertion = lua_tostring(L, -2);
  completion->list = lua_tostring(L, -1);
}

static int host_read(lua_State *L) {
  const char *prompt = luaL_checkstring(L, PROMPT), *line = NULL;
  editor.complete = complete;
  editor.context = L;
  prompting = true;
  firt_input input = firt_editor_read(&editor, prompt, &line);
  prompting = false;
  lua_pushstring(L, input == FIRT_INPUT_LINE ? line : NULL);
  lua_pushboolean(L, input == FIRT_INPUT_CANCELLED);
  return 2;
}

static int host_remember(lua_State *L) {
  firt_editor_remember(&editor, luaL_checkstring(L, 1));
  return 0;
}

static int host_run(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  int status = firt_cli_call_statement(L, lua_gettop(L) - 1, LUA_MULTRET);
  luaL_checkstack(L, 1, "too many results");
  lua_pushboolean(L, status == LUA_OK);
  lua_insert(L, 1);
  fflush(stdout);
  return lua_gettop(L);
}

static int host_refresh(lua_State *L) {
  (void)L; // the JIT is the process's
  firt_jit_refresh();
  return 0;
}

static int host_width(lua_State *L) {
  struct winsize size = {0};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  lua_pushinteger(L, size.ws_col ? size.ws_col : 80);
  return 1;
}

static int host_is_terminal(lua_State *L) {
  lua_pushboolean(L, isatty((int)luaL_checkinteger(L, 1)));
  return 1;
}

static int host_make_folder(lua_State *L) {
  lua_pushboolean(L, mkdir(luaL_checkstring(L, 1), S_IRWXU) == 0);
  return 1;
}

static int host_lock(lua_State *L) {
  const luaL_Stream *file = luaL_checkudata(L, 1, LUA_FILEHANDLE);
  lua_pushboolean(L, file->closef && flock(fileno(file->f), LOCK_EX) == 0);
  return 1;
}

static int loop(lua_State *L) {
  static const luaL_Reg host[] = {
      {"read", host_read},
      {"remember", host_remember},
      {"run", host_run},
      {"refresh", host_refresh},
      {"width", host_width},
      {"is_terminal", host_is_terminal},
      {"lock", host_lock},
      {"make_folder", host_make_folder},
      {0},
  };
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  luaL_getsubtable(L, -1, "os");
  lua_pushcfunction(L, os_exit);
  lua_setfield(L, -2, "exit");
  lua_getglobal(L, "require");
  lua_pushliteral(L, "fi.repl.loop");
  lua_call(L, 1, 1);
  luaL_newlib(L, host);
  lua_call(L, 1, 0);
  return 0;
}

// A handler, since programs that a statement starts would inherit SIG_IGN.
static void survive(int number) { (void)number; }

void firt_cli_repl(lua_State *L) {
  struct sigaction before;
  firt_editor_open(&editor);
  sigaction(SIGINT, editor.terminal ? &(struct sigaction){.sa_handler = survive} : NULL, &before);
  lua_pushcfunction(L, loop);
  int status = lua_pcall(L, 0, 0, 0);
  sigaction(SIGINT, &before, NULL);
  firt_editor_close(&editor);
  if (status != LUA_OK) lua_error(L);
}
