// The module fi.native.cached, for a cache of plans: quick keys and runs, and tensors to keep beside a plan.
// Those are the library's own memory, since a framework's may belong to the pool of one of its graphs.
#include "bind/bind.h"

// Keys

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

static bool starts_like(const firt_tensor *a, const firt_tensor *b) {
  const firt_layout *first = firt_tensor_layout(a), *second = firt_tensor_layout(b);
  bool same = first->dims == second->dims && firt_tensor_data(a) == firt_tensor_data(b);
  for (int dim = 0; same && dim < first->dims; dim++) same = first->strides[dim] == second->strides[dim];
  return same;
}

static int cached_key(firt_call *call) {
  enum { OPTIONS = 4, MOST_OPTIONS = 32 };
  static const char *const names[] = {"q", "k", "v"};
  lua_State *L = call->L;
  const firt_stream *stream = firt_call_stream(call, firt_arg_layout(call, 1, "q").device);
  uint64_t native = (uintptr_t)firt_stream_native(stream), capture = firt_stream_capture_id(stream);
  firt_arg_expect(call, OPTIONS, "options", LUA_TTABLE);
  int first = lua_gettop(L) + 1, count = firt_arg_push_entries(call, OPTIONS, "options", MOST_OPTIONS);
  if (count > MOST_OPTIONS) firt_call_fail(call, "options may have at most %d entries", MOST_OPTIONS);
  bool is_latent = starts_like(firt_arg_tensor(call, 2, "k"), firt_arg_tensor(call, 3, "v"));
  luaL_Buffer key;
  luaL_buffinit(L, &key);
  add_integer(&key, native);
  add_integer(&key, capture);
  add_integer(&key, is_latent);
  for (int index = 1; index < OPTIONS; index++) add_value(call, &key, index, names[index - 1]);
  for (int index = first; index < first + 2 * count; index += 2) {
    const char *name = firt_arg_string(call, index, "an option's name");
    luaL_addstring(&key, name);
    add_value(call, &key, index + 1, name);
  }
  luaL_pushresult(&key);
  lua_pushboolean(L, is_latent);
  return 2;
}

// Tensors

static firt_tensor *push_own(firt_call *call, const firt_layout *layout, firt_stream *stream) {
  firt_handle *made = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_create(layout->device, layout->dtype, layout->dims, layout->shape, stream,
                                     &made->tensor));
  return made->tensor;
}

static int cached_empty(firt_call *call) {
  firt_layout layout = {.device = firt_arg_device(call, 3, "device"),
                        .dtype = firt_arg_dtype(call, 2, "dtype")};
  layout.dims = firt_arg_shape(call, 1, 0, layout.shape);
  push_own(call, &layout, firt_call_stream(call, layout.device));
  return 1;
}

static int cached_indices(firt_call *call) {
  firt_device device = firt_arg_device(call, 2, "device");
  firt_arg_expect(call, 1, "values", LUA_TTABLE);
  firt_tensor *host = firt_array_to_tensor(call, 1, "values", (firt_array_form){.dtype = FIRT_I32});
  firt_layout layout = *firt_tensor_layout(host);
  layout.device = device;
  firt_stream *stream = firt_call_stream(call, device);
  bool in_capture = firt_stream_capture_id(stream) != 0;
  if (in_capture) { // which runs nothing, so the values travel on a stream of their own
    firt_handle *side = firt_handle_push_temporary(call, FIRT_LUA_STREAM);
    FIRT_CALL(call, firt_stream_create(device, 0, &side->stream));
    stream = side->stream;
  }
  firt_tensor *made = push_own(call, &layout, stream);
  FIRT_CALL(call, firt_copy(made, host, stream));
  if (in_capture) FIRT_CALL(call, firt_stream_sync(stream));
  return 1;
}

// Runs

static int cached_result(firt_call *call) {
  firt_layout out = firt_arg_layout(call, 1, "q"), v = firt_arg_layout(call, 2, "v");
  if (out.dims == 0 || v.dims == 0) firt_call_fail(call, "q and v must have dimensions");
  out.shape[out.dims - 1] = v.shape[v.dims - 1];
  firt_dtype dtype = out.dtype == FIRT_E4M3 ? FIRT_BF16 : out.dtype;
  firt_stream *stream = firt_call_stream(call, out.device);
  firt_handle *made = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_make(out.device, dtype, out.dims, out.shape, stream, &made->tensor));
  return 1;
}

enum { Q, OUT, K, V, OPERANDS };

static firt_status run_folded(firt_plan *plan, firt_tensor *const *given, int folded, firt_tensor *lse,
                              double scale, firt_stream *stream) {
  firt_tensor *each[OPERANDS] = {given[Q], given[OUT], given[K], given[V]};
  firt_status status = FIRT_OK;
  for (int i = 0; i < folded && status == FIRT_OK; i++) {
    const firt_layout *layout = firt_tensor_layout(given[i]);
    if (layout->dims == 4)
      status = firt_tensor_view(
          given[i], 3, (int64_t[]){layout->shape[0] * layout->shape[1], layout->shape[2], layout->shape[3]},
          &each[i]);
  }
  firt_layer layer = {.size = sizeof layer, .scale = {true, scale}};
  if (status == FIRT_OK)
    status = firt_plan_run(plan, each[Q], each[K], each[V], &layer, stream, &each[OUT], &lse);
  for (int i = 0; i < folded; i++)
    if (each[i] != given[i]) firt_tensor_release(each[i]);
  return status;
}

// Four views and a table of options, made in Lua, would cost as much as the launch.
static int cached_run(firt_call *call) {
  const firt_handle *plan = firt_arg_handle(call, 1, "the plan", FIRT_LUA_PLAN);
  firt_stream *stream = firt_call_stream(call, plan->device);
  firt_tensor *given[] = {[Q] = firt_arg_tensor(call, 2, "q"),
                          [K] = firt_arg_tensor(call, 3, "k"),
                          [V] = firt_arg_tensor(call, 4, "v"),
                          [OUT] = firt_arg_tensor(call, 5, "out")};
  firt_tensor *lse = firt_arg_tensor(call, 6, "lse");
  double scale = firt_arg_number(call, 7, "scale");
  int folded = firt_arg_boolean(call, 8, "is_paged") ? K : OPERANDS;
  FIRT_CALL(call, run_folded(plan->plan, given, folded, lse, scale, stream));
  lua_pushvalue(call->L, 5);
  return 1;
}

static int fill_cached(lua_State *L) {
  static const firt_binding functions[] = {
      {"key", cached_key, .arguments = 4, .name = "flash_attn"},
      {"empty", cached_empty, .arguments = 3},
      {"indices", cached_indices, .arguments = 2},
      {"result", cached_result, .arguments = 2, .name = "flash_attn"},
      {"run", cached_run, .arguments = 8, .name = "flash_attn"},
      {0},
  };
  firt_register(L, functions);
  return 0;
}

void firt_open_cached(lua_State *L) { firt_preload(L, "fi.native.cached", fill_cached); }
