#include "cli/repl.h"

#include <lauxlib.h>
#include <string.h>

#include "cli/call.h"
#include "cli/editor.h"
#include "firt.h"

typedef enum parse { COMPLETE, UNFINISHED, WRONG } parse;

// Pushes a function, or a syntax error.
static parse parse_chunk(lua_State *L, const char *text) {
  static const char ending[] = "<eof>";
  if (luaL_loadbufferx(L, text, strlen(text), "=stdin", "t") == LUA_OK) return COMPLETE;
  size_t length = 0;
  const char *message = lua_tolstring(L, -1, &length);
  return length >= strlen(ending) && strcmp(message + length - strlen(ending), ending) == 0 ? UNFINISHED
                                                                                            : WRONG;
}

// The same, but an expression is made to return its values.
static parse parse_input(lua_State *L, const char *text) {
  parse expression = parse_chunk(L, lua_pushfstring(L, "return %s", text));
  lua_remove(L, -2);
  if (expression == COMPLETE) return COMPLETE;
  lua_pop(L, 1);
  parse statement = parse_chunk(L, text);
  return statement == WRONG ? expression : statement;
}

// Adds a line to the text on top of the stack.
static firt_input read_line(lua_State *L, firt_editor *editor) {
  bool first = lua_rawlen(L, -1) == 0;
  const char *line = NULL;
  firt_input input = firt_editor_read(editor, first ? "> " : ">> ", &line);
  if (input != FIRT_INPUT_LINE) return input;
  lua_pushstring(L, first ? "" : "\n");
  lua_pushlstring(L, line, strcspn(line, "\n"));
  lua_concat(L, 3);
  return input;
}

static int run_and_print(lua_State *L) {
  lua_call(L, 0, LUA_MULTRET);
  int results = lua_gettop(L);
  if (results == 0) return 0;
  luaL_checkstack(L, 1, "too many results to print");
  lua_getglobal(L, "print");
  lua_insert(L, 1);
  lua_call(L, results, 0);
  return 0;
}

static void evaluate(lua_State *L) {
  lua_pushcfunction(L, run_and_print);
  lua_insert(L, -2);
  firt_cli_check(L, firt_cli_call(L, 1, 0), "");
  firt_jit_refresh();
}

// Reads and runs one statement, and tells how the reading ended.
static firt_input take_statement(lua_State *L, firt_editor *editor) {
  lua_pushliteral(L, "");
  for (;;) {
    firt_input input = read_line(L, editor);
    if (input == FIRT_INPUT_CANCELLED || (input == FIRT_INPUT_ENDED && lua_rawlen(L, -1) == 0)) return input;
    const char *text = lua_tostring(L, -1);
    parse parsed = parse_input(L, text);
    if (parsed == UNFINISHED && input == FIRT_INPUT_LINE) {
      lua_pop(L, 1);
      continue;
    }
    firt_editor_remember(editor, text);
    if (parsed == COMPLETE)
      evaluate(L);
    else
      firt_cli_check(L, LUA_ERRSYNTAX, "");
    return input;
  }
}

static int loop(lua_State *L) {
  firt_editor *editor = lua_touserdata(L, 1);
  for (firt_input input = FIRT_INPUT_LINE; input != FIRT_INPUT_ENDED;) {
    lua_settop(L, 0);
    input = take_statement(L, editor);
    if (input != FIRT_INPUT_LINE) putchar('\n');
  }
  return 0;
}

void firt_cli_repl(lua_State *L) {
  firt_editor editor;
  firt_jit_refresh(); // a script may have run before
  firt_editor_open(&editor);
  lua_pushcfunction(L, loop);
  lua_pushlightuserdata(L, &editor);
  int status = lua_pcall(L, 1, 0, 0);
  firt_editor_close(&editor);
  if (status != LUA_OK) lua_error(L);
}
