// fi.map.
#include "bind/state.h"

void firt_open_map(lua_State *L) { (void)L; }
