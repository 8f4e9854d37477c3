// The Lua module `fi`. It takes Lua from its host.
#ifndef FIRT_LUA_H
#define FIRT_LUA_H

#ifdef __cplusplus
extern "C" {
#endif

struct lua_State;

// Pushes the module, as luaL_requiref expects. It touches no driver.
int luaopen_fi(struct lua_State *L);

#ifdef __cplusplus
}
#endif
#endif
