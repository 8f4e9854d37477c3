// What the bindings of users' kernels share.
#ifndef FIRT_BIND_KERNEL_H
#define FIRT_BIND_KERNEL_H

#include "bind/options.h"

int firt_bind_launch(lua_State *L);    // k:launch
void firt_open_launches(lua_State *L); // its options, and fi.tensor_map

#endif
