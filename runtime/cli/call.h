// Calls into Lua that Ctrl-C can stop, and whose errors carry a traceback.
#ifndef FIRT_CLI_CALL_H
#define FIRT_CLI_CALL_H

#include <lua.h>
#include <stdbool.h>

// As lua_pcall.
int firt_cli_call(lua_State *L, int arguments, int results);

// Whether `status` is LUA_OK. If not, pops the error and writes it to stderr after `prefix`.
bool firt_cli_check(lua_State *L, int status, const char *prefix);

#endif
