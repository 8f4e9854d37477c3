// Linear attention: fi.delta_rule and fi.causal_conv, which take the same tables.
#include "bind/bind.h"

enum { STATE, STATE_INDICES, ACCEPTED, HAS_STATE, NORMALIZE, BIAS, ACTIVATION };
#define STATE_NAMES                                                                                          \
  [STATE] = "state", [STATE_INDICES] = "state_indices", [ACCEPTED] = "accepted", [HAS_STATE] = "has_state"
static const firt_own_options delta_names = {STATE_NAMES, [NORMALIZE] = "normalize"};
static const firt_own_options conv_names = {STATE_NAMES, [BIAS] = "bias", [ACTIVATION] = "activation"};

static bool has_rows(firt_call *call, firt_option option) {
  int index = firt_option_index(call, option);
  if (!index || !lua_istable(call->L, index) || !firt_unpacked_length(call->L, index)) return false;
  bool found = lua_rawgeti(call->L, index, 1) == LUA_TTABLE;
  lua_pop(call->L, 1);
  return found;
}

static firt_state_tables read_tables(firt_call *call) {
  firt_array_form slots = {FIRT_I64, .no_booleans = true, .uneven_rows = has_rows(call, STATE_INDICES)};
  firt_state_tables tables = {.size = sizeof tables, .origin = 1};
  tables.qo_indptr = firt_option_indices(call, FIRT_OPTION_QO_INDPTR);
  tables.state_indices = firt_option_array(call, STATE_INDICES, slots, FIRT_CPU);
  tables.accepted = firt_option_indices(call, ACCEPTED);
  tables.has_state = firt_option_array(call, HAS_STATE, (firt_array_form){.dtype = FIRT_BOOL}, FIRT_CPU);
  return tables;
}

static int fi_delta_rule(firt_call *call) {
  firt_tensor *q = firt_arg_tensor(call, 1, "q"), *k = firt_arg_tensor(call, 2, "k");
  firt_tensor *v = firt_arg_tensor(call, 3, "v"), *g = firt_arg_tensor(call, 4, "g");
  firt_tensor *beta = firt_arg_tensor(call, 5, "beta");
  firt_stream *stream = firt_call_stream(call, firt_arg_layout(call, 1, "q").device);
  firt_state_tables tables = read_tables(call);
  firt_delta_rule_options options = {.size = sizeof options,
                                     .tables = &tables,
                                     .state = firt_option_tensor(call, STATE),
                                     .scale = firt_option_number(call, FIRT_OPTION_SCALE),
                                     .normalize = firt_option_boolean(call, NORMALIZE, false),
                                     .no_pdl = firt_option_no_pdl(call)};
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_delta_rule(q, k, v, g, beta, &options, stream, out));
  return 1;
}

static int fi_causal_conv(firt_call *call) {
  firt_tensor *x = firt_arg_tensor(call, 1, "x"), *weight = firt_arg_tensor(call, 2, "weight");
  firt_stream *stream = firt_call_stream(call, firt_arg_layout(call, 1, "x").device);
  firt_state_tables tables = read_tables(call);
  firt_causal_conv_options options = {.size = sizeof options,
                                      .tables = &tables,
                                      .state = firt_option_tensor(call, STATE),
                                      .bias = firt_option_tensor(call, BIAS),
                                      .silu = firt_option_either(call, ACTIVATION, "none", "silu") == 2,
                                      .no_pdl = firt_option_no_pdl(call)};
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_causal_conv(x, weight, &options, stream, out));
  return 1;
}

void firt_open_linear(lua_State *L) {
  static const firt_binding functions[] = {
      {"delta_rule", fi_delta_rule, .arguments = 6,
       .options = FIRT_OP_OPTIONS | FIRT_ONLY(QO_INDPTR) | FIRT_ONLY(SCALE), .own = delta_names},
      {"causal_conv", fi_causal_conv, .arguments = 3, .options = FIRT_OP_OPTIONS | FIRT_ONLY(QO_INDPTR),
       .own = conv_names},
      {0},
  };
  firt_register(L, functions);
}
