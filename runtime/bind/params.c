#include "bind/params.h"

#include <stdio.h>
#include <string.h>

#include "bind/array.h"

// NOLINTNEXTLINE(misc-no-recursion): as deep as a tensor has dimensions
static bool has_float(lua_State *L, int index, int depth) {
  if (!lua_istable(L, index)) return lua_type(L, index) == LUA_TNUMBER && !lua_isinteger(L, index);
  bool found = depth == FIRT_MAX_DIMS; // it will be refused, and a table that holds itself would take ages
  for (lua_Unsigned i = lua_rawlen(L, index); i > 0 && !found; i--) {
    lua_rawgeti(L, index, (lua_Integer)i);
    found = has_float(L, lua_gettop(L), depth + 1);
    lua_pop(L, 1);
  }
  return found;
}

// The name is just below the value on the stack.
static firt_param read_param(firt_call *call, int index, firt_device device) {
  lua_State *L = call->L;
  firt_param param = {.name = firt_arg_string(call, index - 1, "a name in params")};
  if (lua_type(L, index) == LUA_TNUMBER || lua_isboolean(L, index)) {
    param.value = lua_isboolean(L, index) ? lua_toboolean(L, index) : lua_tonumber(L, index);
    param.is_integer = lua_isboolean(L, index) || lua_isinteger(L, index);
    return param;
  }
  char name[80];
  (void)snprintf(name, sizeof name, "params.%.64s", param.name);
  if (!lua_istable(L, index) && firt_handle_kind(call, index) != FIRT_TENSOR)
    firt_call_reject(call, index, name, "a number, a boolean, an array or a tensor");
  firt_array_form form = {.dtype = has_float(L, index, 0) ? FIRT_F32 : FIRT_I32};
  param.tensor = firt_arg_array(call, index, name, form, device);
  return param;
}

// Pushes each name and its value, before anything allocates and so lets a finalizer change the table.
static int push_entries(firt_call *call, int index) {
  lua_State *L = call->L;
  firt_arg_expect(call, index, "params", LUA_TTABLE);
  luaL_checkstack(L, 2 * FIRT_LUA_PARAMS + LUA_MINSTACK, NULL);
  if (luaL_getmetafield(L, index, "__index") != LUA_TNIL)
    firt_call_fail(call, "params must be a plain table, but it has an __index");
  int count = 0;
  for (lua_pushnil(L); lua_next(L, index); lua_pushvalue(L, -2))
    if (++count > FIRT_LUA_PARAMS)
      firt_call_fail(call, "params may have at most %d entries; put more in a tensor", FIRT_LUA_PARAMS);
  return count;
}

int firt_option_params(firt_call *call, firt_device device, firt_param params[FIRT_LUA_PARAMS]) {
  int index = firt_option_index(call, FIRT_OPTION_PARAMS);
  if (!index) return 0;
  int first_value = lua_gettop(call->L) + 2, count = push_entries(call, index);
  for (int i = 0; i < count; i++) {
    firt_param param = read_param(call, first_value + 2 * i, device);
    int place = i;
    for (; place > 0 && strcmp(params[place - 1].name, param.name) > 0; place--)
      params[place] = params[place - 1];
    params[place] = param;
  }
  return count;
}
