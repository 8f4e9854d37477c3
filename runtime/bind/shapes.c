// The shapes of tensors: dimensions as arguments, views, joins, and indexing.
#include <inttypes.h>
#include <stdio.h>

#include "bind/bind.h"

// Dimensions

void firt_refuse_dim_option(firt_call *call, int index) {
  if (!lua_istable(call->L, index)) return;
  lua_pushliteral(call->L, "dim");
  if (lua_rawget(call->L, index) != LUA_TNIL)
    firt_call_fail(call, "dim is an argument, not an option; give it with no name, before any options");
  lua_pop(call->L, 1);
}

int firt_arg_dim(firt_call *call, int index, const char *name, int dims) {
  if (dims == 0) firt_call_fail(call, "%s is given, but the tensor has no dimensions", name);
  lua_Integer dim = lua_type(call->L, index) == LUA_TNUMBER ? lua_tointeger(call->L, index) : 0;
  if (dim != 0 && dim >= -dims && dim <= dims) return (int)(dim < 0 ? dim + dims : dim - 1);
  firt_refuse_dim_option(call, index);
  char wanted[80];
  (void)snprintf(wanted, sizeof wanted, "an integer from 1 to %d or from -%d to -1", dims, dims);
  firt_call_reject(call, index, name, wanted);
}

void firt_move_options(firt_call *call, int first, int last) {
  lua_State *L = call->L;
  int given = last;
  while (given > first && lua_isnil(L, given)) given--;
  if (given == last || !lua_istable(L, given) || lua_rawlen(L, given) > 0) return; // an array is no options
  lua_copy(L, given, last);
  lua_pushnil(L);
  lua_replace(L, given);
}

// The length of the array at `index`, which may have no other keys: they would be options that go unread.
static int read_length(firt_call *call, int index, const char *name, int most) {
  lua_State *L = call->L;
  firt_arg_expect(call, index, name, LUA_TTABLE);
  lua_Unsigned length = lua_rawlen(L, index);
  if (length > (lua_Unsigned)most) firt_call_fail(call, "%s has more than %d entries", name, most);
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1))
    if (!lua_isinteger(L, -2) || (lua_Unsigned)lua_tointeger(L, -2) - 1 >= length)
      firt_call_fail(call, "%s must be a plain array, but it has other keys", name);
  return (int)length;
}

int firt_arg_dims(firt_call *call, int index, const char *name, int dims, int list[FIRT_MAX_DIMS]) {
  firt_refuse_dim_option(call, index);
  int count = read_length(call, index, name, FIRT_MAX_DIMS);
  for (int i = 0; i < count; i++) {
    char entry[32];
    (void)snprintf(entry, sizeof entry, "%s[%d]", name, i + 1);
    lua_rawgeti(call->L, index, i + 1);
    list[i] = firt_arg_dim(call, lua_gettop(call->L), entry, dims);
    lua_pop(call->L, 1);
  }
  return count;
}

// PyTorch also takes sizes one by one, which here would leave all but the first unread.
static void refuse_loose_numbers(firt_call *call) {
  if (lua_type(call->L, 2) == LUA_TNUMBER)
    firt_call_fail(call, "it takes its numbers in one array, such as {2, 1}, but got a number");
}

static int tensor_numel(firt_call *call) {
  lua_pushinteger(call->L, firt_tensor_count(firt_arg_tensor(call, 1, FIRT_SELF)));
  return 1;
}

// Views

static int push_view(firt_call *call, firt_tensor *tensor, int dims, const int64_t *shape) {
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_view(tensor, dims, shape, &view->tensor));
  return 1;
}

static int tensor_view(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  if (lua_type(call->L, 2) != LUA_TSTRING) {
    int64_t shape[FIRT_MAX_DIMS];
    return push_view(call, tensor, firt_arg_shape(call, 2, -1, shape), shape);
  }
  firt_dtype dtype = firt_arg_dtype(call, 2, "dtype");
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_view_dtype(tensor, dtype, &view->tensor));
  return 1;
}

static int tensor_narrow(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int dim = firt_arg_dim(call, 2, "dim", layout.dims);
  int64_t size = layout.shape[dim];
  int64_t n = firt_arg_integer(call, 4, "n", 0, size);
  int64_t first = firt_arg_integer(call, 3, "first", 1, INT64_MAX) - 1;
  if (first > size - n)
    firt_call_fail(
        call, "first = %" PRId64 " and n = %" PRId64 " pass the end of dimension %d, whose size is %" PRId64,
        first + 1, n, dim + 1, size);
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_narrow(tensor, dim, first, n, &view->tensor));
  return 1;
}

static int tensor_select(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int dim = firt_arg_dim(call, 2, "dim", layout.dims);
  if (layout.shape[dim] == 0) firt_call_fail(call, "dimension %d is empty", dim + 1);
  int64_t position = firt_arg_integer(call, 3, "the position", 1, layout.shape[dim]) - 1;
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_select(tensor, dim, position, &view->tensor));
  return 1;
}

static int tensor_transpose(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int a = firt_arg_dim(call, 2, "the first dimension", layout.dims);
  int b = firt_arg_dim(call, 3, "the second dimension", layout.dims);
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_transpose(tensor, a, b, &view->tensor));
  return 1;
}

static int tensor_element(firt_call *call) {
  firt_layout layout = firt_arg_layout(call, 1, FIRT_SELF);
  if (layout.dims == 0) firt_call_fail(call, "the tensor has no dimensions");
  if (lua_tointeger(call->L, 2) == layout.shape[0] + 1) { // where ipairs stops
    lua_pushnil(call->L);
    return 1;
  }
  lua_pushinteger(call->L, 1);
  lua_insert(call->L, 2);
  return tensor_select(call);
}

static int tensor_permute(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  refuse_loose_numbers(call);
  int order[FIRT_MAX_DIMS], dims = firt_arg_dims(call, 2, "order", firt_tensor_layout(tensor)->dims, order);
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_permute(tensor, dims, order, &view->tensor));
  return 1;
}

static int tensor_expand(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  refuse_loose_numbers(call);
  int64_t shape[FIRT_MAX_DIMS];
  int dims = firt_arg_shape(call, 2, -1, shape);
  firt_handle *view = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, firt_tensor_expand(tensor, dims, shape, &view->tensor));
  return 1;
}

static int tensor_squeeze(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int list[FIRT_MAX_DIMS], count = 0, dims = 0;
  if (lua_istable(call->L, 2))
    count = firt_arg_dims(call, 2, "dim", layout.dims, list);
  else if (!lua_isnil(call->L, 2))
    list[count++] = firt_arg_dim(call, 2, "dim", layout.dims);
  unsigned named = lua_isnil(call->L, 2) ? ~0U : 0;
  for (int i = 0; i < count; i++) named |= 1U << list[i];
  for (int dim = 0; dim < layout.dims; dim++)
    if (layout.shape[dim] != 1 || !(named >> dim & 1)) layout.shape[dims++] = layout.shape[dim];
  return push_view(call, tensor, dims, layout.shape);
}

static int tensor_unsqueeze(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int added = firt_arg_dim(call, 2, "dim", layout.dims + 1);
  int64_t shape[FIRT_MAX_DIMS + 1];
  for (int dim = 0; dim <= layout.dims; dim++)
    shape[dim] = dim == added ? 1 : layout.shape[dim - (dim > added)];
  return push_view(call, tensor, layout.dims + 1, shape);
}

// Views if the strides allow, and otherwise copies

static int push_reshaped(firt_call *call, int dims, const int64_t *shape) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(tensor)->device);
  firt_handle *result = firt_handle_push(call, FIRT_LUA_TENSOR);
  FIRT_CALL(call, shape ? firt_reshape(tensor, dims, shape, stream, &result->tensor)
                        : firt_contiguous(tensor, stream, &result->tensor));
  return 1;
}

static int tensor_reshape(firt_call *call) {
  firt_arg_tensor(call, 1, FIRT_SELF);
  refuse_loose_numbers(call);
  firt_options_read(call, 3, NULL, FIRT_ONLY(STREAM));
  int64_t shape[FIRT_MAX_DIMS];
  return push_reshaped(call, firt_arg_shape(call, 2, -1, shape), shape);
}

static int tensor_contiguous(firt_call *call) { return push_reshaped(call, 0, NULL); }

static int tensor_flatten(firt_call *call) {
  lua_State *L = call->L;
  firt_move_options(call, 2, 4);
  firt_options_read(call, 4, NULL, FIRT_ONLY(STREAM));
  firt_layout layout = firt_arg_layout(call, 1, FIRT_SELF);
  if (layout.dims == 0) layout.shape[layout.dims++] = 1;
  int first = lua_isnil(L, 2) ? 0 : firt_arg_dim(call, 2, "first", layout.dims);
  int last = lua_isnil(L, 3) ? layout.dims - 1 : firt_arg_dim(call, 3, "last", layout.dims), dims = first + 1;
  if (first > last)
    firt_call_fail(call, "first is dimension %d, which comes after last, %d", first + 1, last + 1);
  for (int dim = first + 1; dim < layout.dims; dim++) {
    if (dim <= last)
      layout.shape[first] *= layout.shape[dim];
    else
      layout.shape[dims++] = layout.shape[dim];
  }
  return push_reshaped(call, dims, layout.shape);
}

// Joins and indexing

enum { CAT, STACK, MOST_JOINED = 1 << 19 }; // each lies on Lua's stack

static int fi_join(firt_call *call) {
  lua_State *L = call->L;
  firt_move_options(call, 2, 3);
  firt_refuse_dim_option(call, 3);
  firt_options_read(call, 3, NULL, FIRT_METHOD_OPTIONS);
  int count = read_length(call, 1, "tensors", MOST_JOINED);
  if (count == 0) firt_call_fail(call, "tensors is empty, but must have at least one");
  luaL_checkstack(L, count + LUA_MINSTACK, NULL);
  firt_tensor **tensors = (firt_tensor **)lua_newuserdatauv(L, (size_t)count * sizeof(firt_tensor *), 0);
  for (int i = 0; i < count; i++) {
    char name[32];
    (void)snprintf(name, sizeof name, "tensors[%d]", i + 1);
    lua_rawgeti(L, 1, i + 1);
    tensors[i] = firt_arg_tensor(call, lua_gettop(L), name);
  }
  firt_layout first = *firt_tensor_layout(tensors[0]);
  int dim = lua_isnil(L, 2) ? 0 : firt_arg_dim(call, 2, "dim", first.dims + (call->variant == STACK));
  firt_stream *stream = firt_call_stream(call, first.device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, (call->variant == CAT ? firt_cat : firt_stack)(tensors, count, dim, stream, out));
  return 1;
}

enum { SELECT, COPY };

static int tensor_by_ids(firt_call *call) {
  firt_index_options options = {.size = sizeof options, .origin = 1};
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int dim = firt_arg_dim(call, 2, "dim", layout.dims);
  firt_tensor *source = call->variant == COPY ? firt_arg_tensor(call, 4, "source") : NULL;
  firt_stream *stream = firt_call_stream(call, layout.device);
  firt_tensor *ids = firt_arg_indices(call, 3, "ids");
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, source ? firt_index_copy(tensor, dim, ids, source, &options, stream, out)
                         : firt_index_select(tensor, dim, ids, &options, stream, out));
  return 1;
}

const firt_binding firt_shape_functions[] = {
    {"cat", fi_join, .arguments = 3, .variant = CAT},
    {"stack", fi_join, .arguments = 3, .variant = STACK},
    {0},
};

const firt_binding firt_shape_methods[] = {
    {"numel", tensor_numel, .arguments = 1},
    {"view", tensor_view, .arguments = 2},
    {"narrow", tensor_narrow, .arguments = 4},
    {"select", tensor_select, .arguments = 3},
    {"transpose", tensor_transpose, .arguments = 3},
    {"permute", tensor_permute, .arguments = 2},
    {"expand", tensor_expand, .arguments = 2},
    {"squeeze", tensor_squeeze, .arguments = 2},
    {"unsqueeze", tensor_unsqueeze, .arguments = 2},
    {"reshape", tensor_reshape, .arguments = 3},
    {"flatten", tensor_flatten, .arguments = 4},
    {"contiguous", tensor_contiguous, .arguments = 2, .options = FIRT_ONLY(STREAM)},
    {"index_select", tensor_by_ids, .arguments = 4, .options = FIRT_METHOD_OPTIONS, .variant = SELECT},
    {"index_copy", tensor_by_ids, .arguments = 5, .options = FIRT_METHOD_OPTIONS, .variant = COPY},
    {0},
};

const firt_binding firt_tensor_element = {"operator []", tensor_element, .arguments = 2};
