// fi.kernel.
#include "bind/state.h"

void firt_open_kernels(lua_State *L) { (void)L; }
