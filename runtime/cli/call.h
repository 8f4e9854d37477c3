// Calls into Lua that Ctrl-C can stop, and whose errors carry a traceback.
#ifndef FIRT_CLI_CALL_H
#define FIRT_CLI_CALL_H

#include <lua.h>
#include <stdbool.h>

// As lua_pcall. Ctrl-C raises an error, and a second one ends the process.
int firt_cli_call(lua_State *L, int arguments, int results);
// The same for the REPL, whose state must survive. Ctrl-C ends a wait for the compiler too, and a second one
// raises an error that nothing can catch for long.
int firt_cli_call_statement(lua_State *L, int arguments, int results);

// Whether `status` is LUA_OK. If not, pops the error and writes it to stderr after `prefix`.
bool firt_cli_check(lua_State *L, int status, const char *prefix);

#endif
