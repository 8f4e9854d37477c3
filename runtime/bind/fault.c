// Finding a fault on a GPU, and going on after one.
#include "bind/stream.h"

static int fi_sync_launches(lua_State *L) {
  firt_call call;
  firt_call_begin(&call, L, "sync_launches", 1);
  if (!lua_isnil(L, 1)) firt_set_sync_launches(firt_arg_boolean(&call, 1, "on"));
  lua_pushboolean(L, firt_sync_launches());
  return 1;
}

static int fi_recover(lua_State *L) {
  firt_call call;
  firt_call_begin(&call, L, "recover", 1);
  if (call.state->innermost) firt_call_fail(&call, "it cannot be called inside fi.on or fi.capture");
  firt_device device = firt_arg_device(&call, 1, "device");
  bool was_reset = false;
  firt_status status = firt_device_recover(device, &was_reset);
  lua_pushstring(L, firt_last_error());
  firt_call_drop_lost_stream(&call, device);
  if (status != FIRT_OK) firt_call_raise(&call);
  lua_pushfstring(L,
                  was_reset
                      ? "%s was reset and works again. Its tensors, streams, events, graphs and plans are "
                        "lost; Lua's values, the CPU's tensors and compiled kernels are kept."
                      : "%s has not faulted, so nothing was changed.",
                  firt_device_name(device));
  return 1;
}

void firt_open_faults(lua_State *L) {
  static const luaL_Reg functions[] = {{"sync_launches", fi_sync_launches}, {"recover", fi_recover}, {0}};
  firt_state_register(L, FIRT_MODULE_INDEX, functions);
}
