// Nested Lua arrays as tensors, and back, by way of temporary tensors on the CPU. No metamethod is ever run,
// but for the one that unpacks an array of lua/fi/internal/packed.lua.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "bind/bind.h"
#include "core/dtype_table.h"

// More values than this would exhaust most machines before Lua noticed.
#define MOST_VALUES ((int64_t)1 << 28)

// Where in a nested array a walk is.
typedef struct place {
  const char *name;
  int depth;
  int64_t positions[FIRT_MAX_DIMS];
} place;

typedef struct place_text {
  char text[32 + 24 * FIRT_MAX_DIMS];
} place_text;

// "values[2][3]"
static place_text format_place(const place *at) {
  place_text words;
  size_t length = (size_t)snprintf(words.text, sizeof words.text, "%.30s", at->name);
  for (int i = 0; i < at->depth; i++)
    length +=
        (size_t)snprintf(words.text + length, sizeof words.text - length, "[%" PRId64 "]", at->positions[i]);
  return words;
}

static _Noreturn void reject(firt_call *call, int index, const place *at, const char *wanted) {
  firt_call_reject(call, index, format_place(at).text, wanted);
}

// Counted at each depth, since a tensor with no elements can still have many rows.
static bool has_too_many(const int64_t *shape, int dims) {
  int64_t values = 1;
  for (int i = 0; i < dims && values > 0; i++) {
    if (shape[i] > MOST_VALUES / values) return true;
    values *= shape[i];
  }
  return false;
}

// Temporaries

firt_tensor *firt_host_temporary(firt_call *call, firt_dtype dtype, int dims, const int64_t *shape) {
  firt_handle *handle = firt_handle_push_temporary(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_create(FIRT_CPU, dtype, dims, shape, NULL, &handle->tensor));
  return handle->tensor;
}

firt_tensor *firt_host_copy(firt_call *call, firt_tensor *tensor, firt_dtype dtype) {
  firt_layout layout = *firt_tensor_layout(tensor);
  firt_call_outside_capture(call, "read values");
  firt_stream *stream = firt_call_stream(call, layout.device);
  firt_tensor *host = firt_host_temporary(call, dtype, layout.dims, layout.shape);
  FIRT_CALL(call, firt_copy(host, tensor, stream));
  if (layout.device == FIRT_CPU) FIRT_CALL(call, firt_stream_sync(stream)); // as a read of a GPU would fail
  return host;
}

static firt_tensor *push_copy(firt_call *call, __typeof__(firt_tensor_create) *create, firt_tensor *from,
                              const firt_layout *layout, firt_stream *stream) {
  firt_handle *copy = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, create(layout->device, layout->dtype, layout->dims, layout->shape, stream, &copy->tensor));
  FIRT_CALL(call, firt_copy(copy->tensor, from, stream));
  return copy->tensor;
}

firt_tensor *firt_push_copy(firt_call *call, firt_tensor *from, const firt_layout *layout,
                            firt_stream *stream) {
  return push_copy(call, firt_tensor_make_temporary, from, layout, stream);
}

// A capturing stream runs nothing, so the values travel on a stream of their own.
static firt_tensor *push_upload_in_capture(firt_call *call, firt_tensor *host, const firt_layout *layout) {
  firt_handle *side = firt_handle_push_temporary(call, FIRT_LUA_STREAM);
  FIRT_CALL(call, firt_stream_create(layout->device, 0, &side->stream));
  firt_tensor *uploaded = push_copy(call, firt_tensor_create, host, layout, side->stream);
  FIRT_CALL(call, firt_stream_sync(side->stream));
  return uploaded;
}

// An upload is the library's own memory, since no replay of a framework's graph would write it again.
firt_tensor *firt_push_upload(firt_call *call, firt_tensor *host, firt_device device) {
  firt_layout layout = *firt_tensor_layout(host);
  layout.device = device;
  if (device != FIRT_CPU && call->state->capturing) return push_upload_in_capture(call, host, &layout);
  firt_stream *stream = firt_call_stream(call, device);
  if (device == FIRT_CPU) return push_copy(call, firt_tensor_create, host, &layout, NULL);
  if (firt_stream_capture_id(stream)) return push_upload_in_capture(call, host, &layout);
  return push_copy(call, firt_tensor_create, host, &layout, stream);
}

// Elements

static firt_dtype widest_like(firt_dtype dtype) {
  if (dtype == FIRT_U64) return dtype;
  return firt_is_floating(dtype) ? FIRT_F64 : FIRT_I64;
}

// Lua's integers end below 2^63, so from there on a u64 is a float, if one equals it.
static bool is_large_u64(double number) { return number >= 0x1p63 && number < 0x1p64; }

static void reject_integer(firt_call *call, int index, const place *at, firt_dtype dtype) {
  const firt_format *format = firt_format_of(dtype);
  char wanted[64];
  if (format->lowest < 0)
    (void)snprintf(wanted, sizeof wanted, "an integer that fits %s", firt_dtype_name(dtype));
  else
    (void)snprintf(wanted, sizeof wanted, "an integer from 0 to %llu", format->highest);
  reject(call, index, at,
         dtype == FIRT_BOOL  ? "a boolean, 0 or 1"
         : dtype == FIRT_I64 ? "an integer"
                             : wanted);
}

static firt_element read_element(firt_call *call, int index, const place *at, firt_array_form form) {
  lua_State *L = call->L;
  firt_element element = {.dtype = widest_like(form.dtype)};
  bool is_number = lua_type(L, index) == LUA_TNUMBER;
  bool is_boolean = lua_isboolean(L, index) && !form.no_booleans;
  if (element.dtype == FIRT_F64) {
    if (!is_number && !is_boolean) reject(call, index, at, "a number");
    element.value.number = is_number ? lua_tonumber(L, index) : lua_toboolean(L, index);
    return element;
  }
  if (form.dtype == FIRT_U64 && is_number && !lua_isinteger(L, index) &&
      is_large_u64(lua_tonumber(L, index))) {
    element.value.integer = (int64_t)(uint64_t)lua_tonumber(L, index);
    return element;
  }
  int whole = is_boolean;
  int64_t value = is_number ? lua_tointegerx(L, index, &whole) : lua_toboolean(L, index);
  if (!whole || !firt_dtype_holds(form.dtype, value)) reject_integer(call, index, at, form.dtype);
  element.value.integer = value;
  return element;
}

firt_element firt_arg_element(firt_call *call, int index, const char *name, firt_dtype dtype) {
  return read_element(call, index, &(place){.name = name}, (firt_array_form){.dtype = dtype});
}

// From Lua

// The length of an array that has no other keys. One that starts at 0 would lose an entry unnoticed.
static int64_t array_length(firt_call *call, int index, const place *at) {
  lua_State *L = call->L;
  if (!lua_istable(L, index)) reject(call, index, at, "an array");
  int64_t length = firt_unpacked_length(L, index);
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    int64_t key = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
    if (key >= 1 && key <= length) continue;
    firt_call_fail(call, "%s must be an array with keys from 1 and no gaps, but it has the key %.64s",
                   format_place(at).text, lua_isstring(L, -2) ? lua_tostring(L, -2) : luaL_typename(L, -2));
  }
  if (luaL_getmetafield(L, index, "__len") == LUA_TNIL) return length;
  firt_call_fail(call, "%s must be a plain array, but it has a __len metamethod", format_place(at).text);
}

int firt_arg_shape(firt_call *call, int index, int64_t least, int64_t shape[FIRT_MAX_DIMS]) {
  int64_t dims = array_length(call, index, &(place){.name = "shape"});
  if (dims > FIRT_MAX_DIMS)
    firt_call_fail(call, "shape has %" PRId64 " dimensions, but the most is %d", dims, FIRT_MAX_DIMS);
  for (int i = 0; i < dims; i++) {
    char name[] = "shape[?]";
    name[sizeof "shape[" - 1] = (char)('1' + i);
    lua_rawgeti(call->L, index, i + 1);
    shape[i] = firt_arg_integer(call, -1, name, least, INT64_MAX);
    lua_pop(call->L, 1);
  }
  return (int)dims;
}

typedef struct reader {
  firt_call *call;
  firt_array_form form;
  place at;
  int dims;
  int64_t shape[FIRT_MAX_DIMS];
  char *next; // where the next element goes
  bool has_float;
} reader;

// The first entry at each depth gives the shape; the others are held to it as they are read.
static void measure_nested(reader *r, int index) {
  lua_State *L = r->call->L;
  lua_pushvalue(L, index);
  while (lua_istable(L, -1)) {
    if (r->dims == FIRT_MAX_DIMS)
      firt_call_fail(r->call, "%s is nested more than %d deep, the most dimensions that a tensor has",
                     r->at.name, FIRT_MAX_DIMS);
    r->shape[r->dims++] = firt_unpacked_length(L, -1);
    lua_rawgeti(L, -1, 1);
    lua_remove(L, -2);
  }
  lua_pop(L, 1);
}

static void measure_uneven(reader *r, int index) {
  lua_State *L = r->call->L;
  r->dims = 2;
  r->shape[0] = firt_unpacked_length(L, index);
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    int64_t width = lua_istable(L, -1) ? firt_unpacked_length(L, -1) : 0;
    if (width > r->shape[1]) r->shape[1] = width;
  }
}

static void store(reader *r, firt_element element) {
  if (element.dtype != FIRT_F64)
    *(int64_t *)r->next = element.value.integer;
  else
    *(double *)r->next = element.value.number;
  r->next += sizeof element.value;
}

// An update reads indices at each step, so a plain array of integers takes one pass. False for any other.
static bool read_indices(reader *r, int index, int64_t count) {
  lua_State *L = r->call->L;
  if (!lua_istable(L, index)) return false;
  int top = lua_gettop(L);
  int64_t *values = (int64_t *)r->next, read = 0;
  bool is_plain = !lua_getmetatable(L, index);
  for (lua_pushnil(L); is_plain && lua_next(L, index); lua_pop(L, 1)) {
    is_plain =
        read < count && lua_isinteger(L, -2) && lua_tointeger(L, -2) == read + 1 && lua_isinteger(L, -1);
    if (is_plain) values[read++] = lua_tointeger(L, -1);
  }
  lua_settop(L, top);
  if (!is_plain || (read < count && !r->form.uneven_rows)) return false;
  while (read < count) values[read++] = -1;
  r->next = (char *)(values + count);
  return true;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tensor has dimensions
static void read_nested(reader *r, int index) {
  lua_State *L = r->call->L;
  int depth = r->at.depth;
  if (depth == r->dims) {
    store(r, read_element(r->call, index, &r->at, r->form));
    r->has_float |= !lua_isinteger(L, index) && !lua_isboolean(L, index);
    return;
  }
  if (depth == r->dims - 1 && r->form.dtype == FIRT_I64 && read_indices(r, index, r->shape[depth])) return;
  int64_t length = array_length(r->call, index, &r->at), size = r->shape[depth];
  if (length > size || (length < size && !(r->form.uneven_rows && depth == 1)))
    firt_call_fail(r->call, "%s has length %" PRId64 ", but the first array at its depth has length %" PRId64,
                   format_place(&r->at).text, length, size);
  r->at.depth++;
  for (int64_t i = 1; i <= length; i++) {
    r->at.positions[depth] = i;
    lua_rawgeti(L, index, i);
    read_nested(r, lua_gettop(L));
    lua_pop(L, 1);
  }
  r->at.depth--;
  for (int64_t i = length; i < size; i++) store(r, (firt_element){.dtype = FIRT_I64, .value.integer = -1});
}

// The memory for the elements bounds the walk, unless there are none: rows may all be one table.
static firt_tensor *read_widest(reader *r, int index) {
  if (r->dims > 0 && r->shape[r->dims - 1] == 0 && has_too_many(r->shape, r->dims))
    firt_call_fail(r->call, "%s has more than %" PRId64 " empty rows", r->at.name, MOST_VALUES);
  firt_tensor *wide = firt_host_temporary(r->call, widest_like(r->form.dtype), r->dims, r->shape);
  r->next = firt_tensor_data(wide);
  read_nested(r, index);
  return wide;
}

firt_tensor *firt_array_to_tensor(firt_call *call, int index, const char *name, firt_array_form form) {
  reader r = {.call = call, .form = form, .at.name = name};
  (form.uneven_rows ? measure_uneven : measure_nested)(&r, index);
  if (!form.dtype) r.form.dtype = FIRT_F32;
  firt_tensor *wide = read_widest(&r, index);
  if (!form.dtype && !r.has_float) {
    r.form.dtype = FIRT_I32;
    wide = read_widest(&r, index);
  }
  if (r.form.dtype == widest_like(r.form.dtype)) return wide;
  firt_tensor *narrow = firt_host_temporary(call, r.form.dtype, r.dims, r.shape);
  FIRT_CALL(call, firt_copy(narrow, wide, NULL));
  return narrow;
}

// The i32 tensor of an array that is still packed, or else NULL. Short rows are padded with -1.
static firt_tensor *read_packed(firt_call *call, int index, bool has_rows) {
  int64_t count = 0, total = 0, width = 0;
  const firt_page_list *lists = firt_push_page_lists(call, index, has_rows, &count);
  if (!lists) return NULL;
  for (int64_t i = 0; i < count; i++) {
    total += lists[i].count;
    if (lists[i].count > width) width = lists[i].count;
  }
  firt_tensor *tensor =
      firt_host_temporary(call, FIRT_I32, 1 + has_rows, (int64_t[]){has_rows ? count : total, width});
  int32_t *next = firt_tensor_data(tensor);
  for (int64_t i = 0; total > 0 && i < count; i++) {
    int64_t entries = lists[i].count, padding = has_rows ? width - entries : 0;
    memcpy(next, lists[i].ids, (size_t)entries * sizeof *next);
    memset(next + entries, -1, (size_t)padding * sizeof *next);
    next += entries + padding;
  }
  return tensor;
}

firt_tensor *firt_arg_array(firt_call *call, int index, const char *name, firt_array_form form,
                            firt_device device) {
  if (firt_handle_kind(call, index) == FIRT_LUA_TENSOR) return firt_arg_tensor(call, index, name);
  if (!lua_istable(call->L, index)) firt_call_reject(call, index, name, "an array or a tensor");
  firt_tensor *host = form.dtype == FIRT_I64 ? read_packed(call, index, form.uneven_rows) : NULL;
  if (!host) host = firt_array_to_tensor(call, index, name, form);
  if (device == FIRT_CPU) return host;
  firt_tensor *uploaded = firt_push_upload(call, host, device);
  lua_toclose(call->L, -1);
  return uploaded;
}

firt_tensor *firt_option_array(firt_call *call, firt_option option, firt_array_form form,
                               firt_device device) {
  int index = firt_option_index(call, option);
  return index ? firt_arg_array(call, index, firt_option_name(call, option), form, device) : NULL;
}

// To Lua

static void push_large_u64(firt_call *call, uint64_t value) {
  double number = (double)value;
  if (!is_large_u64(number) || (uint64_t)number != value)
    firt_call_fail(
        call,
        "the tensor holds %" PRIu64
        ", which no Lua number equals; read its bits with :view(\"i64\"), or round it with :to(\"f64\")",
        value);
  lua_pushnumber(call->L, number);
}

static void push_element(firt_call *call, firt_dtype dtype, const void *wide) {
  lua_State *L = call->L;
  if (dtype == FIRT_BOOL)
    lua_pushboolean(L, *(const int64_t *)wide != 0);
  else if (dtype == FIRT_U64 && *(const uint64_t *)wide > INT64_MAX)
    push_large_u64(call, *(const uint64_t *)wide);
  else if (!firt_is_floating(dtype))
    lua_pushinteger(L, *(const int64_t *)wide);
  else
    lua_pushnumber(L, *(const double *)wide);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tensor has dimensions
static const char *push_nested(firt_call *call, const firt_layout *layout, int depth, const char *next) {
  lua_State *L = call->L;
  if (depth == layout->dims) {
    push_element(call, layout->dtype, next);
    return next + sizeof(int64_t);
  }
  lua_createtable(L, (int)layout->shape[depth], 0);
  for (int64_t i = 1; i <= layout->shape[depth]; i++) {
    next = push_nested(call, layout, depth + 1, next);
    lua_rawseti(L, -2, i);
  }
  return next;
}

void firt_array_push(firt_call *call, firt_tensor *tensor) {
  firt_layout layout = *firt_tensor_layout(tensor);
  if (has_too_many(layout.shape, layout.dims))
    firt_call_fail(call, "the tensor has more than %" PRId64 " entries; read a part of it, with narrow",
                   MOST_VALUES);
  firt_tensor *wide = firt_host_copy(call, tensor, widest_like(layout.dtype));
  push_nested(call, &layout, 0, firt_tensor_data(wide));
}
