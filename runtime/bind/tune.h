// The methods of plans that are for tuning.
#ifndef FIRT_BIND_TUNE_H
#define FIRT_BIND_TUNE_H

#include <lua.h>

int firt_bind_explain(lua_State *L); // plan:explain
int firt_bind_configs(lua_State *L); // plan:configs

#endif
