// The JIT's settings.
#include "bind/state.h"

void firt_open_jit(lua_State *L) { (void)L; }
