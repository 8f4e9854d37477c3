// Arithmetic on tensors: fi.map, operators, elementwise methods and reductions.
#include "bind/bind.h"

// fi.map and elementwise ops

static firt_value read_operand(firt_call *call, int index, const char *name) {
  lua_State *L = call->L;
  if (lua_isinteger(L, index)) return (firt_value){FIRT_VALUE_INTEGER, .integer = lua_tointeger(L, index)};
  if (lua_type(L, index) == LUA_TNUMBER)
    return (firt_value){FIRT_VALUE_NUMBER, .number = lua_tonumber(L, index)};
  if (lua_isboolean(L, index)) return (firt_value){FIRT_VALUE_BOOLEAN, .boolean = lua_toboolean(L, index)};
  if (firt_handle_kind(call, index) != FIRT_LUA_TENSOR)
    firt_call_reject(call, index, name, "a tensor, a number or a boolean");
  return (firt_value){FIRT_VALUE_TENSOR, .tensor = firt_arg_tensor(call, index, name)};
}

// `otherwise` is for an operand that is no tensor.
static firt_device device_of(const firt_value *operand, firt_device otherwise) {
  return operand->kind == FIRT_VALUE_TENSOR ? firt_tensor_layout(operand->tensor)->device : otherwise;
}

enum { DTYPE };
static const firt_own_options mapping = {[DTYPE] = "dtype"};

static int read_inputs(firt_call *call, int index, firt_map_input inputs[FIRT_MAX_MAP_INPUTS]) {
  int key = lua_gettop(call->L) + 1,
      count = firt_arg_push_entries(call, index, "inputs", FIRT_MAX_MAP_INPUTS);
  if (count > FIRT_MAX_MAP_INPUTS)
    firt_call_fail(call, "there may be at most %d inputs", FIRT_MAX_MAP_INPUTS);
  for (int i = 0; i < count; i++, key += 2) {
    const char *name = firt_arg_string(call, key, "an input's name");
    inputs[i] = (firt_map_input){name, read_operand(call, key + 1, name)};
  }
  return count;
}

static int fi_map(firt_call *call) {
  firt_map_options options = {
      .size = sizeof options, .dtype = firt_option_dtype(call, DTYPE), .no_pdl = firt_option_no_pdl(call)};
  int out_at = firt_option_index(call, FIRT_OPTION_OUT);
  const char *expression = firt_arg_string(call, 1, "the expression");
  firt_device device = out_at ? firt_arg_layout(call, out_at, "out").device : FIRT_CPU;
  firt_map_input inputs[FIRT_MAX_MAP_INPUTS];
  int count = read_inputs(call, 2, inputs);
  for (int i = 0; i < count; i++) device = device_of(&inputs[i].value, device);
  firt_stream *stream = firt_call_stream(call, device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_map(expression, inputs, count, &options, stream, out));
  return 1;
}

static int tensor_operator(firt_call *call) {
  firt_value a = read_operand(call, 1, "the left operand"), b = read_operand(call, 2, "the right operand");
  firt_stream *stream = firt_call_stream(call, device_of(&a, device_of(&b, FIRT_CPU)));
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_arithmetic((firt_operator)call->variant, &a, &b, stream, out));
  return 1;
}

static int tensor_binary(firt_call *call) {
  firt_arg_tensor(call, 1, FIRT_SELF);
  return tensor_operator(call);
}

enum { APPROXIMATE };
static const firt_own_options gelu_names = {[APPROXIMATE] = "approximate"};

static int tensor_unary(firt_call *call) {
  bool by_tanh = firt_option_either(call, APPROXIMATE, "none", "tanh") == 2;
  firt_value a = {FIRT_VALUE_TENSOR, .tensor = firt_arg_tensor(call, 1, FIRT_SELF)};
  firt_stream *stream = firt_call_stream(call, device_of(&a, FIRT_CPU));
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_arithmetic(by_tanh ? FIRT_FN_GELU_TANH : (firt_operator)call->variant, &a, NULL,
                                  stream, out));
  return 1;
}

static int fi_where(firt_call *call) {
  firt_tensor *condition = firt_arg_tensor(call, 1, "condition");
  firt_value a = read_operand(call, 2, "a"), b = read_operand(call, 3, "b");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(condition)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_where(condition, &a, &b, stream, out));
  return 1;
}

static int tensor_clamp(firt_call *call) {
  lua_State *L = call->L;
  firt_move_options(call, 3, 4);
  firt_options_read(call, 4, NULL, FIRT_METHOD_OPTIONS);
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  bool has_low = !lua_isnil(L, 2), has_high = !lua_isnil(L, 3);
  firt_value low = has_low ? read_operand(call, 2, "low") : (firt_value){0};
  firt_value high = has_high ? read_operand(call, 3, "high") : (firt_value){0};
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(tensor)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_clamp(tensor, has_low ? &low : NULL, has_high ? &high : NULL, stream, out));
  return 1;
}

// Reductions

enum { KEEPDIM, CORRECTION };
static const firt_own_options reducing = {[KEEPDIM] = "keepdim"};
static const firt_own_options varying = {[KEEPDIM] = "keepdim", [CORRECTION] = "correction"};

static int tensor_reduce(firt_call *call) {
  lua_State *L = call->L;
  firt_move_options(call, 2, 3);
  firt_refuse_dim_option(call, 3);
  firt_options_read_own(call, 3, NULL, FIRT_METHOD_OPTIONS, call->variant == FIRT_VAR ? varying : reducing);
  firt_reduce_options options = {.size = sizeof options,
                                 .keepdim = firt_option_boolean(call, KEEPDIM, false),
                                 .correction = firt_option_number(call, CORRECTION)};
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  if (call->variant == FIRT_NORM && lua_type(L, 2) == LUA_TNUMBER)
    firt_call_fail(
        call, "dim must be a list, such as { 2 }, since PyTorch would read a number as the norm's order");
  if (lua_istable(L, 2))
    options.dim_count = firt_arg_dims(call, 2, "dim", layout.dims, options.dims);
  else if (!lua_isnil(L, 2))
    options.dims[options.dim_count++] = firt_arg_dim(call, 2, "dim", layout.dims);
  firt_stream *stream = firt_call_stream(call, layout.device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_reduce_dims((firt_reduction)call->variant, tensor, &options, stream, out));
  return 1;
}

static int tensor_cumsum(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, FIRT_SELF);
  firt_layout layout = *firt_tensor_layout(tensor);
  int dim = firt_arg_dim(call, 2, "dim", layout.dims);
  firt_stream *stream = firt_call_stream(call, layout.device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_cumsum(tensor, dim, stream, out));
  return 1;
}

static int tensor_length(firt_call *call) {
  firt_layout layout = firt_arg_layout(call, 1, FIRT_SELF);
  if (layout.dims == 0) firt_call_fail(call, "the tensor has no dimensions");
  lua_pushinteger(call->L, layout.shape[0]);
  return 1;
}

static int tensor_assign(firt_call *call) {
  firt_call_fail(call,
                 "a tensor takes no assignment; write to a view, as in t[1]:fill(5) or t[1]:copy(source)");
}

static const firt_binding functions[] = {
    {"map", fi_map, .arguments = 3, .options = FIRT_OP_OPTIONS, .own = mapping},
    {"where", fi_where, .arguments = 4, .options = FIRT_METHOD_OPTIONS},
    {0},
};

void firt_open_math(lua_State *L) {
  firt_register(L, functions);
  firt_options_declare(L, varying);
}

// clang-format off
#define UNARY(key, op) {key, tensor_unary, .arguments = 2, .options = FIRT_METHOD_OPTIONS, .variant = (op)}
#define BINARY(key, op) {key, tensor_binary, .arguments = 3, .options = FIRT_METHOD_OPTIONS, .variant = (op)}
#define REDUCTION(key, reduction) {key, tensor_reduce, .arguments = 3, .variant = (reduction)}
// clang-format on

const firt_binding firt_math_methods[] = {
    UNARY("abs", FIRT_ABSOLUTE),
    UNARY("exp", FIRT_FN_EXP),
    UNARY("log", FIRT_FN_LOG),
    UNARY("log2", FIRT_FN_LOG2),
    UNARY("sqrt", FIRT_FN_SQRT),
    UNARY("rsqrt", FIRT_FN_RSQRT),
    UNARY("tanh", FIRT_FN_TANH),
    UNARY("sigmoid", FIRT_FN_SIGMOID),
    UNARY("silu", FIRT_FN_SILU),
    UNARY("relu", FIRT_FN_RELU),
    UNARY("floor", FIRT_FN_FLOOR),
    UNARY("round", FIRT_FN_ROUND),
    UNARY("isnan", FIRT_FN_ISNAN),
    UNARY("isfinite", FIRT_FN_ISFINITE),
    BINARY("maximum", FIRT_FN_MAXIMUM),
    BINARY("minimum", FIRT_FN_MINIMUM),
    BINARY("eq", FIRT_FN_EQ),
    BINARY("ne", FIRT_FN_NE),
    BINARY("lt", FIRT_FN_LT),
    BINARY("le", FIRT_FN_LE),
    BINARY("gt", FIRT_FN_GT),
    BINARY("ge", FIRT_FN_GE),
    REDUCTION("sum", FIRT_SUM),
    REDUCTION("max", FIRT_MAX),
    REDUCTION("argmax", FIRT_ARGMAX),
    REDUCTION("min", FIRT_MIN),
    REDUCTION("argmin", FIRT_ARGMIN),
    REDUCTION("mean", FIRT_MEAN),
    REDUCTION("var", FIRT_VAR),
    REDUCTION("norm", FIRT_NORM),
    REDUCTION("any", FIRT_ANY),
    REDUCTION("all", FIRT_ALL),
    {"gelu", tensor_unary, .arguments = 2, .options = FIRT_METHOD_OPTIONS, .own = gelu_names,
     .variant = FIRT_FN_GELU},
    {"clamp", tensor_clamp, .arguments = 4},
    {"cumsum", tensor_cumsum, .arguments = 3, .options = FIRT_METHOD_OPTIONS},
    {0},
};

const firt_binding firt_math_operators[] = {
    {"__add", tensor_operator, .arguments = 2, .name = "operator +", .variant = FIRT_ADD},
    {"__sub", tensor_operator, .arguments = 2, .name = "operator -", .variant = FIRT_SUBTRACT},
    {"__mul", tensor_operator, .arguments = 2, .name = "operator *", .variant = FIRT_MULTIPLY},
    {"__div", tensor_operator, .arguments = 2, .name = "operator /", .variant = FIRT_DIVIDE},
    {"__pow", tensor_operator, .arguments = 2, .name = "operator ^", .variant = FIRT_POWER},
    {"__idiv", tensor_operator, .arguments = 2, .name = "operator //", .variant = FIRT_FLOOR_DIVIDE},
    {"__mod", tensor_operator, .arguments = 2, .name = "operator %", .variant = FIRT_MODULO},
    {"__unm", tensor_unary, .arguments = 1, .name = "operator -", .variant = FIRT_NEGATE},
    {"__len", tensor_length, .arguments = 1, .name = "operator #"},
    {"__newindex", tensor_assign, .arguments = 3, .name = "operator ="},
    {0},
};
