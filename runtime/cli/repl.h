// The read, evaluate and print loop.
#ifndef FIRT_CLI_REPL_H
#define FIRT_CLI_REPL_H

#include <lua.h>
#include <stdbool.h>

// Runs until stdin ends. It raises a Lua error only if memory runs out.
void firt_cli_repl(lua_State *L);

// Whether a prompt is waiting. Any thread may ask.
bool firt_cli_is_prompting(void);

// As exit(), but safe while an interrupted compile runs on.
_Noreturn void firt_cli_exit(int status);

#endif
