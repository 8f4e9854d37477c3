// The option `params`: named values for score_mod and mask_mod.
#ifndef FIRT_BIND_PARAMS_H
#define FIRT_BIND_PARAMS_H

#include "bind/options.h"

enum { FIRT_LUA_PARAMS = 8 }; // as many as a plan takes

// Fills `params` in the order of their names, and gives their number. Arrays become tensors on `device`.
// All of it lasts until the call ends.
int firt_option_params(firt_call *call, firt_device device, firt_param params[FIRT_LUA_PARAMS]);

#endif
