// The ops that need little converting: LSE merges, norms, gates, gathers, matmul, sampling and the indexer.
//
// Each reads its options and tensors, picks a stream, pushes its results, and makes one call of the C API.
#include <inttypes.h>

#include "bind/bind.h"

// The LSE ops

#define MERGING (FIRT_OP_OPTIONS | FIRT_ONLY(LSE) | FIRT_ONLY(LSE_BASE))

static firt_lse_options read_lse_options(firt_call *call) {
  bool natural_log = firt_option_natural_log(call);
  return (firt_lse_options){
      .size = sizeof(firt_lse_options),
      .natural_log = natural_log,
      .base_2 = !natural_log && firt_option_index(call, FIRT_OPTION_LSE_BASE),
      .no_pdl = firt_option_no_pdl(call),
  };
}

static int fi_merge_state(firt_call *call) {
  firt_lse_options options = read_lse_options(call);
  firt_tensor *v_a = firt_arg_tensor(call, 1, "v_a"), *s_a = firt_arg_tensor(call, 2, "s_a");
  firt_tensor *v_b = firt_arg_tensor(call, 3, "v_b"), *s_b = firt_arg_tensor(call, 4, "s_b");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(v_a)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  firt_tensor **lse = firt_option_push_result(call, FIRT_OPTION_LSE);
  FIRT_CALL(call, firt_merge_state(v_a, s_a, v_b, s_b, &options, stream, out, lse));
  return 2;
}

static int fi_merge_states(firt_call *call) {
  firt_lse_options options = read_lse_options(call);
  firt_tensor *v = firt_arg_tensor(call, 1, "v"), *s = firt_arg_tensor(call, 2, "s");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(v)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  firt_tensor **lse = firt_option_push_result(call, FIRT_OPTION_LSE);
  FIRT_CALL(call, firt_merge_states(v, s, &options, stream, out, lse));
  return 2;
}

// The one result is both its `out` and an LSE, so either name will do.
static int fi_lse_from_md(firt_call *call) {
  firt_lse_options options = read_lse_options(call);
  bool named_lse = firt_option_index(call, FIRT_OPTION_LSE);
  if (named_lse && firt_option_index(call, FIRT_OPTION_OUT))
    firt_call_fail(call, "out and lse both name the one result; give only one of them");
  firt_tensor *md = firt_arg_tensor(call, 1, "md");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(md)->device);
  firt_tensor **lse = firt_option_push_result(call, named_lse ? FIRT_OPTION_LSE : FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_lse_from_md(md, &options, stream, lse));
  return 1;
}

// Norms, gates and gathers

enum { EPS, RESIDUAL, GEMMA, APPROXIMATE };
static const firt_own_options norm_names = {[EPS] = "eps", [RESIDUAL] = "residual", [GEMMA] = "gemma"};
static const firt_own_options layernorm_names = {[EPS] = "eps"};
static const firt_own_options gelu_names = {[APPROXIMATE] = "approximate"};

static int fi_rmsnorm(firt_call *call) {
  firt_rmsnorm_options options = {.size = sizeof options,
                                  .eps = firt_option_number(call, EPS),
                                  .residual = firt_option_tensor(call, RESIDUAL),
                                  .gemma = firt_option_boolean(call, GEMMA, false),
                                  .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *x = firt_arg_tensor(call, 1, "x"), *weight = firt_arg_tensor(call, 2, "weight");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(x)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_rmsnorm(x, weight, &options, stream, out));
  return 1;
}

static int fi_layernorm(firt_call *call) {
  firt_move_options(call, 2, 4);
  firt_options_read_own(call, 4, NULL, FIRT_OP_OPTIONS, layernorm_names);
  firt_layernorm_options options = {
      .size = sizeof options, .eps = firt_option_number(call, EPS), .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *x = firt_arg_tensor(call, 1, "x"), *weight = firt_arg_optional_tensor(call, 2, "weight");
  firt_tensor *bias = firt_arg_optional_tensor(call, 3, "bias");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(x)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_layernorm(x, weight, bias, &options, stream, out));
  return 1;
}

// silu_mul and gelu_mul. Only the second takes `approximate`.
static int fi_gate(firt_call *call) {
  bool by_tanh = firt_option_either(call, APPROXIMATE, "none", "tanh") == 2;
  firt_activation activation = by_tanh ? FIRT_GELU_TANH : (firt_activation)call->variant;
  firt_gate_options options = {.size = sizeof options, .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *gate = firt_arg_tensor(call, 1, "gate"), *up = firt_arg_optional_tensor(call, 2, "up");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(gate)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_gate(activation, gate, up, &options, stream, out));
  return 1;
}

static int fi_gather(firt_call *call) {
  firt_gather_options options = {.size = sizeof options, .origin = 1, .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *table = firt_arg_tensor(call, 1, "table");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(table)->device);
  firt_tensor *ids = firt_arg_indices(call, 2, "ids");
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_gather(table, ids, &options, stream, out));
  return 1;
}

// Matrix products

enum { TRANSPOSE_B, BIAS };
static const firt_own_options multiplying = {[TRANSPOSE_B] = "transpose_b", [BIAS] = "bias"};

static int fi_matmul(firt_call *call) {
  firt_matmul_options options = {.size = sizeof options,
                                 .transpose_b = firt_option_boolean(call, TRANSPOSE_B, false),
                                 .bias = firt_option_tensor(call, BIAS),
                                 .out_dtype = firt_option_dtype(call, FIRT_OPTION_OUT_DTYPE),
                                 .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *a = firt_arg_tensor(call, 1, "a"), *b = firt_arg_tensor(call, 2, "b");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(a)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_matmul(a, b, &options, stream, out));
  return 1;
}

// Sampling and softmax

enum {
  TEMPERATURE,
  TOP_K,
  TOP_P,
  MIN_P,
  OFFSET,
  OK,
  PROMPT_IDS,
  OUTPUT_IDS,
  REPETITION,
  PRESENCE,
  FREQUENCY
};
static const firt_own_options sampling = {
    [TEMPERATURE] = "temperature",
    [TOP_K] = "top_k",
    [TOP_P] = "top_p",
    [MIN_P] = "min_p",
    [OFFSET] = "offset",
    [OK] = "ok",
    [PROMPT_IDS] = "prompt_ids",
    [OUTPUT_IDS] = "output_ids",
    [REPETITION] = "repetition_penalty",
    [PRESENCE] = "presence_penalty",
    [FREQUENCY] = "frequency_penalty",
};

// NULL if the option is a number, or was not given.
static firt_tensor *row_tensor(firt_call *call, firt_option option, firt_dtype dtype, firt_device device) {
  int index = firt_option_index(call, option);
  if (!index || lua_type(call->L, index) == LUA_TNUMBER) return NULL;
  const char *name = firt_option_name(call, option);
  if (!lua_istable(call->L, index) && firt_handle_kind(call, index) != FIRT_LUA_TENSOR)
    firt_call_reject(call, index, name, "a number, an array or a tensor");
  return firt_arg_array(call, index, name, (firt_array_form){.dtype = dtype, .no_booleans = true}, device);
}

// The op sees only a tensor, whose values it cannot refuse.
static void check_entries(firt_call *call, firt_option option, double least, double most) {
  lua_State *L = call->L;
  int index = firt_option_index(call, option);
  for (int i = 1; lua_istable(L, index) && i <= (int)lua_rawlen(L, index); i++) {
    lua_rawgeti(L, index, i);
    double value = lua_tonumber(L, -1);
    lua_pop(L, 1);
    if (!(value >= least && value <= most))
      firt_call_fail(call, "%s[%d] is %g, but must be from %g to %g", firt_option_name(call, option), i,
                     value, least, most);
  }
}

static firt_row_number row_number(firt_call *call, firt_option option, double least, double most,
                                  firt_device device) {
  firt_tensor *tensor = row_tensor(call, option, FIRT_F64, device);
  if (tensor) check_entries(call, option, least, most);
  if (tensor) return (firt_row_number){.tensor = tensor};
  firt_number number = firt_option_number(call, option);
  return (firt_row_number){.given = number.given, .value = number.value};
}

static firt_row_integer row_integer(firt_call *call, firt_option option, firt_device device) {
  firt_tensor *tensor = row_tensor(call, option, FIRT_I64, device);
  if (tensor) return (firt_row_integer){.tensor = tensor};
  return (firt_row_integer){.value = firt_option_integer(call, option, INT64_MIN, INT64_MAX)};
}

// As with a setting, an array's bad entry is an error, and a tensor's makes its row bad.
static firt_tensor *earlier_ids(firt_call *call, firt_option option, const firt_layout *logits) {
  int index = firt_option_index(call, option);
  firt_array_form form = {.dtype = FIRT_I64, .no_booleans = true, .uneven_rows = true};
  if (!index || !lua_istable(call->L, index)) return firt_option_array(call, option, form, logits->device);
  const char *name = firt_option_name(call, option);
  firt_tensor *host = firt_array_to_tensor(call, index, name, form);
  const int64_t *ids = firt_tensor_data(host), width = firt_tensor_layout(host)->shape[1];
  for (int64_t i = 0, count = firt_tensor_count(host); logits->dims == 2 && i < count; i++)
    if (ids[i] >= logits->shape[1])
      firt_call_fail(call,
                     "%s[%" PRId64 "][%" PRId64 "] is %" PRId64 ", but logits has %" PRId64 " ids, from 0",
                     name, i / width + 1, i % width + 1, ids[i], logits->shape[1]);
  if (logits->device == FIRT_CPU) return host;
  firt_tensor *uploaded = firt_push_upload(call, host, logits->device);
  lua_toclose(call->L, -1);
  return uploaded;
}

// A graph would repeat a seed that is a number, so a captured draw keeps its own in a tensor.
static firt_tensor *push_seed(firt_call *call, int64_t seed, firt_device device) {
  firt_tensor *host = firt_host_temporary(call, FIRT_I64, 0, NULL);
  *(int64_t *)firt_tensor_data(host) = seed;
  return firt_push_upload(call, host, device);
}

// The step keeps the seed clear of the seeds of later calls, which go up by one.
static void advance_seed(firt_call *call, firt_tensor *seed, firt_stream *stream) {
  firt_value current = {FIRT_VALUE_TENSOR, .tensor = seed};
  firt_value step = {FIRT_VALUE_INTEGER, .integer = INT64_C(1) << 32};
  FIRT_CALL(call, firt_arithmetic(FIRT_ADD, &current, &step, stream, &seed));
}

static int fi_sample(firt_call *call) {
  firt_tensor *logits = firt_arg_tensor(call, 1, "logits");
  firt_layout layout = *firt_tensor_layout(logits);
  firt_device device = layout.device;
  firt_sample_options options = {
      .size = sizeof options,
      .temperature = row_number(call, TEMPERATURE, 0, 1e30, device),
      .top_k = row_integer(call, TOP_K, device),
      .top_p = row_number(call, TOP_P, 0, 1, device),
      .min_p = row_number(call, MIN_P, 0, 1, device),
      .seed = row_integer(call, FIRT_OPTION_SEED, device),
      .offset = row_integer(call, OFFSET, device),
      .no_pdl = firt_option_no_pdl(call),
      .prompt_ids = earlier_ids(call, PROMPT_IDS, &layout),
      .output_ids = earlier_ids(call, OUTPUT_IDS, &layout),
      .repetition_penalty = row_number(call, REPETITION, 1 / 1e30, 1e30, device),
      .presence_penalty = row_number(call, PRESENCE, -1e30, 1e30, device),
      .frequency_penalty = row_number(call, FREQUENCY, -1e30, 1e30, device),
  };
  bool seeded = firt_option_index(call, FIRT_OPTION_SEED);
  bool greedy = options.temperature.given && options.temperature.value == 0;
  bool reseeds = !seeded && !greedy && call->state->capturing;
  if (!seeded) options.seed.value = (int64_t)call->state->seed++;
  if (reseeds) options.seed.tensor = push_seed(call, options.seed.value, device);
  firt_stream *stream = firt_call_stream(call, device);
  firt_tensor **ids = firt_option_push_result(call, FIRT_OPTION_OUT);
  firt_tensor **ok = firt_option_push_result(call, OK);
  FIRT_CALL(call, firt_sample(logits, &options, stream, ids, ok));
  if (reseeds) advance_seed(call, options.seed.tensor, stream);
  return 2;
}

static int fi_softmax(firt_call *call) {
  firt_softmax_options options = {.size = sizeof options,
                                  .out_dtype = firt_option_dtype(call, FIRT_OPTION_OUT_DTYPE),
                                  .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *x = firt_arg_tensor(call, 1, "x");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(x)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_softmax(x, &options, stream, out));
  return 1;
}

static int fi_logsumexp(firt_call *call) {
  firt_logsumexp_options options = {
      .size = sizeof options,
      .base_2 = firt_option_index(call, FIRT_OPTION_LSE_BASE) && !firt_option_natural_log(call),
      .no_pdl = firt_option_no_pdl(call),
  };
  firt_tensor *x = firt_arg_tensor(call, 1, "x");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(x)->device);
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_logsumexp(x, &options, stream, out));
  return 1;
}

// The indexer

#define SCORING                                                                                              \
  (FIRT_OP_OPTIONS | FIRT_RANGE(QO_INDPTR, KV_LENS) | FIRT_ONLY(CAUSAL) | FIRT_ONLY(K_BLOCK_SCALES) |        \
   FIRT_ONLY(LAYOUT))

static int fi_index_scores(firt_call *call) {
  firt_tensor *q = firt_arg_tensor(call, 1, "q"), *k = firt_arg_tensor(call, 2, "k");
  firt_tensor *weights = firt_arg_tensor(call, 3, "weights");
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(q)->device);
  firt_tables tables = firt_option_tables(call);
  firt_index_scores_options options = {.size = sizeof options,
                                       .tables = &tables,
                                       .k_block_scales = firt_option_tensor(call, FIRT_OPTION_K_BLOCK_SCALES),
                                       .causal = firt_option_boolean(call, FIRT_OPTION_CAUSAL, false),
                                       .heads_first =
                                           firt_option_either(call, FIRT_OPTION_LAYOUT, "NHD", "HND") == 2,
                                       .no_pdl = firt_option_no_pdl(call)};
  firt_tensor **out = firt_option_push_result(call, FIRT_OPTION_OUT);
  FIRT_CALL(call, firt_index_scores(q, k, weights, &options, stream, out));
  return 1;
}

enum { SORTED, IDS };
static const firt_own_options selecting = {[SORTED] = "sorted", [IDS] = "ids"};

static int fi_topk(firt_call *call) {
  firt_topk_options options = {.size = sizeof options,
                               .sorted = firt_option_boolean(call, SORTED, false),
                               .no_pdl = firt_option_no_pdl(call)};
  firt_tensor *x = firt_arg_tensor(call, 1, "x");
  int64_t k = firt_arg_integer(call, 2, "k", INT64_MIN, INT64_MAX);
  firt_stream *stream = firt_call_stream(call, firt_tensor_layout(x)->device);
  firt_tensor **values = firt_option_push_result(call, FIRT_OPTION_OUT);
  firt_tensor **ids = firt_option_push_result(call, IDS);
  FIRT_CALL(call, firt_topk(x, k, &options, stream, values, ids));
  return 2;
}

void firt_open_ops(lua_State *L) {
  static const firt_binding functions[] = {
      {"merge_state", fi_merge_state, .arguments = 5, .options = MERGING},
      {"merge_states", fi_merge_states, .arguments = 3, .options = MERGING},
      {"lse_from_md", fi_lse_from_md, .arguments = 2, .options = MERGING},
      {"rmsnorm", fi_rmsnorm, .arguments = 3, .options = FIRT_OP_OPTIONS, .own = norm_names},
      {"layernorm", fi_layernorm, .arguments = 4},
      {"silu_mul", fi_gate, .arguments = 3, .options = FIRT_OP_OPTIONS, .variant = FIRT_SILU},
      {"gelu_mul", fi_gate, .arguments = 3, .options = FIRT_OP_OPTIONS, .own = gelu_names,
       .variant = FIRT_GELU},
      {"gather", fi_gather, .arguments = 3, .options = FIRT_OP_OPTIONS},
      {"matmul", fi_matmul, .arguments = 3, .options = FIRT_OP_OPTIONS | FIRT_ONLY(OUT_DTYPE),
       .own = multiplying},
      {"sample", fi_sample, .arguments = 2, .options = FIRT_OP_OPTIONS | FIRT_ONLY(SEED), .own = sampling},
      {"softmax", fi_softmax, .arguments = 2, .options = FIRT_OP_OPTIONS | FIRT_ONLY(OUT_DTYPE)},
      {"logsumexp", fi_logsumexp, .arguments = 2, .options = FIRT_OP_OPTIONS | FIRT_ONLY(LSE_BASE)},
      {"index_scores", fi_index_scores, .arguments = 4, .options = SCORING},
      {"topk", fi_topk, .arguments = 3, .options = FIRT_OP_OPTIONS, .own = selecting},
      {0},
  };
  firt_register(L, functions);
}
