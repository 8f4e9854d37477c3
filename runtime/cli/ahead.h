// --compile-kernels: rehearses a script for each target, and compiles the kernels that it asked for.
#ifndef FIRT_CLI_AHEAD_H
#define FIRT_CLI_AHEAD_H

#include <lua.h>

#include "cli/options.h"

// Calls `run_script` once for each target, in a process of its own. It says on stderr why it fails.
bool firt_cli_compile_ahead(const firt_cli_options *options, bool run_script(const firt_cli_options *));

// Sets the global `recorded`, which the lists that --record writes call.
void firt_cli_open_records(lua_State *L);

#endif
