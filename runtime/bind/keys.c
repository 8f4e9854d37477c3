// The module fi.native.keys, by which Lua code finds a cached plan in a fraction of a launch's time.
#include "bind/bind.h"

// Seven bits to a byte, as in LEB128, since Lua hashes every byte of a key.
static void add_integer(luaL_Buffer *key, uint64_t value) {
  for (; value > 0x7f; value >>= 7) luaL_addchar(key, (char)(value | 0x80));
  luaL_addchar(key, (char)value);
}

static void add_layout(luaL_Buffer *key, const firt_layout *layout) {
  add_integer(key, (uint64_t)layout->device + 1);
  add_integer(key, layout->dtype);
  add_integer(key, (uint64_t)layout->dims);
  for (int dim = 0; dim < layout->dims; dim++) {
    add_integer(key, (uint64_t)layout->shape[dim]);
    add_integer(key, (uint64_t)layout->strides[dim]);
  }
}

static void add_value(firt_call *call, luaL_Buffer *key, int index, const char *name) {
  int type = lua_type(call->L, index);
  luaL_addchar(key, (char)type);
  if (type == LUA_TBOOLEAN) {
    luaL_addchar(key, (char)lua_toboolean(call->L, index));
  } else if (type == LUA_TNUMBER) {
    lua_Number number = lua_tonumber(call->L, index);
    luaL_addlstring(key, (const char *)&number, sizeof number);
  } else {
    if (firt_handle_kind(call, index) != FIRT_LUA_TENSOR)
      firt_call_reject(call, index, name, "a tensor, a number or a boolean");
    firt_layout layout = firt_arg_layout(call, index, name);
    add_layout(key, &layout);
  }
}

static int keys_of(firt_call *call) {
  enum { OPTIONS = 4, MOST_OPTIONS = 32 };
  static const char *const names[] = {"q", "k", "v"};
  lua_State *L = call->L;
  const firt_stream *stream = firt_call_stream(call, firt_arg_layout(call, 1, "q").device);
  uint64_t native = (uintptr_t)firt_stream_native(stream), capture = firt_stream_capture_id(stream);
  firt_arg_expect(call, OPTIONS, "options", LUA_TTABLE);
  int first = lua_gettop(L) + 1, count = firt_arg_push_entries(call, OPTIONS, "options", MOST_OPTIONS);
  if (count > MOST_OPTIONS) firt_call_fail(call, "options may have at most %d entries", MOST_OPTIONS);
  luaL_Buffer key;
  luaL_buffinit(L, &key);
  add_integer(&key, native);
  add_integer(&key, capture);
  for (int index = 1; index < OPTIONS; index++) add_value(call, &key, index, names[index - 1]);
  for (int index = first; index < first + 2 * count; index += 2) {
    const char *name = firt_arg_string(call, index, "an option's name");
    luaL_addstring(&key, name);
    add_value(call, &key, index + 1, name);
  }
  luaL_pushresult(&key);
  return 1;
}

static int fill_keys(lua_State *L) {
  static const firt_binding functions[] = {{"of", keys_of, .arguments = 4}, {0}};
  firt_register(L, functions);
  return 0;
}

void firt_open_keys(lua_State *L) { firt_preload(L, "fi.native.keys", fill_keys); }
