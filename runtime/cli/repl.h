// The read, evaluate and print loop.
#ifndef FIRT_CLI_REPL_H
#define FIRT_CLI_REPL_H

#include <lua.h>

// Runs until stdin ends. It raises a Lua error only if memory runs out.
void firt_cli_repl(lua_State *L);

#endif
