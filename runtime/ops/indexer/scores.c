// The indexer's scores. The tables are attention's, and so are their checks. The host reads them if any is on
// the CPU, or if it must find the width of the result; the kernel reads and checks them in any case.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "indexer/arguments.h"
#include "ops/attention/cache.h"
#include "ops/attention/unplanned.h"
#include "ops/list.h"

enum { MOST_CHANNELS = 1 << 16, MOST_HEADS = 1 << 16 };

typedef struct scores_call {
  firt_tensor *q, *weights, *out;
  firt_kv_view k;
  firt_tables tables;
  firt_table_limits limits;
  int heads;
  bool causal;
} scores_call;

static firt_score_operand operand_of(const firt_tensor *tensor, bool has_heads) {
  const firt_layout *layout = &tensor->layout;
  int64_t size = firt_dtype_size(layout->dtype);
  return (firt_score_operand){tensor->data, .token = layout->strides[0] * size,
                              .head = has_heads ? layout->strides[1] * size : 0,
                              .channel = layout->strides[layout->dims - 1] * size};
}

static firt_status check_width(const firt_owned_batch *owned, const firt_tensor *out) {
  int64_t longest = owned->needs.capacity.kv_len, width = out->layout.shape[1];
  if (longest <= width) return FIRT_OK;
  return firt_refuse("a request has %" PRId64 " keys, but out has %" PRId64 " columns", longest, width);
}

// The reference

static double score_of(const scores_call *call, int64_t token, const double *q, const double *k) {
  const firt_layout *weights = &call->weights->layout;
  double score = 0;
  for (int head = 0; head < call->heads; head++) {
    double dot = 0;
    for (int c = 0; c < call->k.encoding.channels; c++) dot += *q++ * k[c];
    score += (dot < 0 ? 0 : dot) * firt_load(weights->dtype, call->weights->data,
                                             token * weights->strides[0] + head * weights->strides[1]);
  }
  return score;
}

// `k` has room for a key, and after it for a query's heads.
static void score_request(const scores_call *call, const firt_batch *batch, const firt_request *request,
                          double *k) {
  const int64_t *from = call->q->layout.strides, *to = call->out->layout.strides;
  int dim = call->k.encoding.channels, page = call->limits.page;
  double *q = k + dim;
  for (int row = 0; row < request->q_len; row++) {
    int64_t token = request->q_begin + row;
    for (int64_t i = 0; i < (int64_t)call->heads * dim; i++)
      q[i] = firt_load(call->q->layout.dtype, call->q->data,
                       token * from[0] + i / dim * from[1] + i % dim * from[2]);
    int visible = request->kv_len - (call->causal ? request->q_len - 1 - row : 0);
    for (int j = 0; j < visible; j++) {
      firt_kv_load(&call->k, page ? batch->pages[request->kv_begin + j / page] : 0,
                   page ? j % page : request->kv_begin + j, 0, dim, k);
      firt_store(FIRT_F32, call->out->data, token * to[0] + j * to[1], score_of(call, token, q, k));
    }
  }
}

static firt_status score_batch(const scores_call *call, const firt_batch *batch) {
  double *room = calloc((size_t)(call->heads + 1) * (size_t)call->k.encoding.channels, sizeof *room);
  if (!room) return firt_out_of_host_memory();
  const firt_layout *out = &call->out->layout;
  for (int64_t token = 0; token < out->shape[0]; token++)
    for (int64_t j = 0; j < out->shape[1]; j++)
      firt_store(FIRT_F32, call->out->data, token * out->strides[0] + j * out->strides[1], -INFINITY);
  for (int i = 0; i < batch->count; i++) score_request(call, batch, &batch->requests[i], room);
  free(room);
  return FIRT_OK;
}

static firt_status scores_reference(const void *arguments) {
  const scores_call *call = arguments;
  firt_owned_batch owned = {0};
  firt_status status = firt_read_kept_tables(&call->tables, &call->limits, NULL, &owned);
  if (status == FIRT_OK) status = check_width(&owned, call->out);
  if (status == FIRT_OK) status = score_batch(call, &owned.batch);
  firt_batch_free(&owned);
  return status;
}

// The launch

// The macros of indexer/scores.cuh.
typedef struct tiling {
  firt_dtype operand;
  bool uses_wgmma;
  int tokens, columns; // of a block; no columns stands for the plain kernel
  int resident;        // blocks on an SM
} tiling;

static bool has_wide_rows(firt_score_operand x, firt_dtype dtype) {
  return x.channel == firt_dtype_size(dtype) &&
         ((uintptr_t)x.data | (uint64_t)(x.page | x.token | x.head)) % FIRT_WIDE == 0;
}

// A block takes as many queries as a request has on average, if their heads fit its columns.
static tiling choose_tiling(const scores_call *call, const firt_score_arguments *a, int arch) {
  enum { FEWEST_COLUMNS = 64, MOST_TOKENS = 8, PANEL = 128, QUAD_BYTES = 4 * FIRT_WIDE };
  const firt_kv_encoding *k = &call->k.encoding;
  firt_dtype q = call->q->layout.dtype;
  tiling t = {.operand = q == FIRT_E4M3 ? k->dtype : q, .uses_wgmma = arch == 90 && q == k->dtype};
  if (t.operand == FIRT_E4M3 && !t.uses_wgmma) t.operand = FIRT_F16;
  int size = firt_dtype_size(k->dtype), heads = (int)firt_divide_up(call->heads, 8) * 8;
  int64_t loaded = firt_divide_up((int64_t)k->channels * size, QUAD_BYTES) * QUAD_BYTES;
  int panels = (int)firt_divide_up(loaded / size * firt_dtype_size(t.operand), PANEL);
  int most = FIRT_SCORE_Q_BYTES / PANEL / panels / FEWEST_COLUMNS * FEWEST_COLUMNS;
  if (heads > most || k->channels * size % FIRT_WIDE || !has_wide_rows(a->k, k->dtype) ||
      (k->block && k->block < k->channels) || (k->dtype != FIRT_E4M3 && k->dtype != t.operand))
    return (tiling){t.operand, .tokens = 1, .resident = 4};
  int64_t each = firt_divide_up(a->tokens, a->requests > 0 ? a->requests : 1);
  t.tokens = (int)firt_min(each > MOST_TOKENS / 2 ? MOST_TOKENS : each, most / heads);
  t.columns = FEWEST_COLUMNS;
  while (t.columns < t.tokens * heads) t.columns *= 2;
  t.resident = t.columns == FEWEST_COLUMNS && panels == 1       ? 4
               : t.columns > 2 * FEWEST_COLUMNS && t.uses_wgmma ? 3
                                                                : 2;
  return t;
}

// Enough blocks to fill the GPU, and none so long that the last to finish holds up the rest.
static int count_splits(int64_t groups, int width, int slots) {
  enum { MOST_TILES = 64 };
  int64_t tiles = firt_divide_up(width, FIRT_SCORE_TILE), fewest = firt_divide_up(tiles, MOST_TILES);
  int64_t filling = firt_min(slots / groups, tiles);
  return (int)(filling > fewest ? filling : fewest > 0 ? fewest : 1);
}

static firt_status pass_tables(firt_op *op, const scores_call *call, firt_score_arguments *a) {
  firt_table_list list = firt_list_tables(&call->tables);
  for (int i = 0; i < FIRT_Q_START; i++)
    if (list.tensors[i] && firt_tensor_count(list.tensors[i]) > 0)
      FIRT_TRY(firt_list_for_kernel(op, list.tensors[i], &a->tables[i]));
  a->tables[FIRT_BLOCK_TABLE] = firt_by_rows(a->tables[FIRT_BLOCK_TABLE]);
  return firt_mailbox(op->device, &a->mailbox);
}

static int64_t count_requests(const firt_tables *tables) {
  return tables->kv_lens     ? tables->kv_lens->layout.shape[0]
         : tables->kv_indptr ? tables->kv_indptr->layout.shape[0] - 1
                             : 1;
}

static firt_status launch_scores(firt_op *op, const scores_call *call) {
  const firt_kv_part *k = &call->k.values, *scales = &call->k.scales;
  const firt_kv_encoding *encoding = &call->k.encoding;
  firt_score_arguments a = {.q = operand_of(call->q, true),
                            .k = {k->data, k->page, k->token, 0, k->element},
                            .scales = {scales->data, scales->page, scales->token, 0, scales->element},
                            .weights = operand_of(call->weights, true),
                            .out = operand_of(call->out, false),
                            .kv_size = call->limits.kv.size,
                            .tokens = (int)call->limits.q.size,
                            .width = (int)call->out->layout.shape[1],
                            .requests = (int)count_requests(&call->tables),
                            .origin = call->tables.origin,
                            .one = 1,
                            .has_lengths = firt_tables_have_lengths(&call->tables),
                            .causal = call->causal};
  a.has_wide_q = has_wide_rows(a.q, call->q->layout.dtype);
  FIRT_TRY(pass_tables(op, call, &a));
  const firt_device_info *info = NULL;
  FIRT_TRY(firt_device_lookup(op->device, &info));
  tiling t = choose_tiling(call, &a, info->arch);
  int64_t groups = firt_divide_up(a.tokens, t.tokens);
  a.splits = count_splits(groups, a.width, info->sms * t.resident);

  char stub[768];
  (void)snprintf(stub, sizeof stub,
                 "#include \"ptx/formats.cuh\"\n"
                 "using QFormat = %s;\nusing KFormat = %s;\nusing Operand = %s;\n"
                 "using Scale = %s;\nusing Weight = %s;\n"
                 "#define HEADS %d\n#define DIM %d\n#define PAGE %d\n#define SCALED %d\n#define BLOCK %d\n"
                 "#define TOKENS %d\n#define COLUMNS %d\n#define RESIDENT %d\n#define USES_WGMMA %d\n"
                 "#include \"indexer/%s.cuh\"\n",
                 firt_element_type(call->q->layout.dtype), firt_element_type(encoding->dtype),
                 firt_element_type(t.operand),
                 firt_element_type(encoding->block ? encoding->scale_dtype : FIRT_F32),
                 firt_element_type(call->weights->layout.dtype), call->heads, encoding->channels,
                 call->limits.page, encoding->block > 0, encoding->block ? encoding->block : 1, t.tokens,
                 t.columns, t.resident, t.uses_wgmma, t.columns ? "scores" : "plain_scores");
  firt_launch_config launch = {stub, &a, .items = groups * a.splits, .items_per_block = 1,
                               .block_x = FIRT_SCORE_THREADS};
  return firt_op_launch(op, t.columns ? "index_scores" : "plain_index_scores", &launch);
}

// The checks

static firt_status check_operand(firt_named x, firt_tensor *q) {
  FIRT_TRY(firt_check_handle(x.name, x.tensor, FIRT_TENSOR));
  FIRT_TRY(firt_check_same_device(x, (firt_named){"q", q}));
  firt_dtype dtype = x.tensor->layout.dtype;
  if (dtype == FIRT_E4M3 || dtype == FIRT_F16 || dtype == FIRT_BF16) return FIRT_OK;
  return firt_refuse("%s is %s, but must be e4m3, f16 or bf16", x.name, firt_dtype_name(dtype));
}

static firt_status check_queries(scores_call *call) {
  FIRT_TRY(check_operand((firt_named){"q", call->q}, call->q));
  const firt_layout *q = &call->q->layout;
  if (q->dims != 3 || q->shape[0] > FIRT_MAX_LENGTH || q->shape[1] < 1 || q->shape[1] > MOST_HEADS ||
      q->shape[2] < 1 || q->shape[2] > MOST_CHANNELS)
    return firt_refuse("q is %s, but must be [tokens, heads, D], with up to %d tokens, and 1 to %d heads and "
                       "channels",
                       FIRT_SHAPE(q), FIRT_MAX_LENGTH, MOST_HEADS);
  call->heads = (int)q->shape[1];
  call->limits.q = (firt_extent){q->shape[0], "q"};
  FIRT_TRY(firt_check_floats("weights", call->weights, false));
  FIRT_TRY(firt_check_same_device((firt_named){"weights", call->weights}, (firt_named){"q", call->q}));
  const firt_layout *weights = &call->weights->layout;
  if (weights->dims == 2 && weights->shape[0] == q->shape[0] && weights->shape[1] == q->shape[1])
    return FIRT_OK;
  return firt_refuse("weights is %s, but must be [%" PRId64 ", %d], the tokens and heads of q",
                     FIRT_SHAPE(weights), q->shape[0], call->heads);
}

static firt_status check_keys(scores_call *call, firt_tensor *k, const firt_index_scores_options *options) {
  FIRT_TRY(check_operand((firt_named){"k", k}, call->q));
  const firt_layout *layout = &k->layout;
  bool heads_first = options->heads_first, is_paged = layout->dims == 4;
  if (heads_first && layout->dims == 3)
    return firt_refuse("layout is HND, which is for pages, but k has 3 dimensions, not 4");
  int64_t dim = call->q->layout.shape[2];
  if ((layout->dims != 3 && !is_paged) || layout->shape[is_paged + !heads_first] != 1 ||
      layout->shape[layout->dims - 1] != dim)
    return firt_refuse("k is %s, but must have one head of q's size: [tokens, 1, %" PRId64
                       "] or [pages, %s, %" PRId64 "]",
                       FIRT_SHAPE(layout), dim, heads_first ? "1, page" : "page, 1", dim);
  int64_t tokens = layout->shape[is_paged + heads_first];
  if (is_paged && (tokens < 1 || tokens > FIRT_MAX_LENGTH))
    return firt_refuse("k has pages of %" PRId64 " tokens, but they must have 1 to %d", tokens,
                       FIRT_MAX_LENGTH);
  call->limits.page = is_paged ? (int)tokens : 0;
  call->limits.kv = (firt_extent){is_paged ? layout->shape[0] : tokens, "k"};
  return firt_view_kv((firt_kv_tensors){"k", "k_block_scales", k, options->k_block_scales, NULL}, 0,
                      heads_first, &call->k);
}

static firt_status check_tables(const scores_call *call) {
  const firt_tables *t = &call->tables;
  if (t->mask || t->param_count || t->q_start || t->kv_start || t->kv_skip)
    return firt_refuse("the tables have a mask, params, positions or kv_skip, which only attention takes");
  return firt_check_table_devices(t, (firt_named){"q", call->q});
}

// Checks the tables as far as the host is to read them, and finds the width of the result.
static firt_status measure(const scores_call *call, const firt_op *op, firt_tensor *out, int64_t *width) {
  FIRT_TRY(firt_check_optional("out", out, FIRT_TENSOR));
  if (out && (out->layout.dims != 2 || out->layout.shape[1] > FIRT_MAX_LENGTH))
    return firt_refuse("out is %s, but must be [tokens, keys], with at most %d keys",
                       FIRT_SHAPE(&out->layout), FIRT_MAX_LENGTH);
  *width = out ? out->layout.shape[1] : 0;
  bool has_lengths = firt_tables_have_lengths(&call->tables);
  if (has_lengths && (op->device == FIRT_CPU || !firt_has_host_table(&call->tables))) {
    FIRT_TRY(firt_locate_any_tables(&call->tables, call->limits, op->device, &(firt_update_params){0}));
    if (out) return FIRT_OK;
    if (op->device != FIRT_CPU)
      FIRT_TRY(firt_refuse_capture(op->stream, "the width of the scores depends on tables that are on the "
                                               "GPU, which a capture cannot read; give out"));
  }
  firt_owned_batch owned = {0};
  firt_status status = firt_read_tables(&call->tables, &call->limits, op->stream, &owned);
  if (status == FIRT_OK && out) status = check_width(&owned, out);
  if (!out) *width = owned.needs.capacity.kv_len;
  firt_batch_free(&owned);
  return status;
}

firt_status firt_index_scores(firt_tensor *q, firt_tensor *k, firt_tensor *weights,
                              const firt_index_scores_options *options, firt_stream *stream,
                              firt_tensor **out) {
  FIRT_MARK("index_scores");
  FIRT_REQUIRE(out);
  firt_index_scores_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  scores_call call = {
      .q = q, .weights = weights, .limits.window = {.left = FIRT_MAX_LENGTH}, .causal = given.causal};
  FIRT_TRY(firt_read_options("tables", given.tables, &call.tables, sizeof call.tables));
  FIRT_TRY(check_queries(&call));
  FIRT_TRY(check_keys(&call, k, &given));
  FIRT_TRY(check_tables(&call));

  FIRT_BEGIN_OP(op, q->layout.device, stream, !given.no_pdl);
  firt_layout wanted = {op.device, FIRT_F32, 2, .shape = {call.limits.q.size}};
  FIRT_TRY(measure(&call, &op, *out, &wanted.shape[1]));
  if (firt_tables_have_row_each(&call.tables))
    FIRT_TRY(firt_check_spare_rows(call.limits.q, count_requests(&call.tables), ""));
  firt_op_input(&op, "q", q, FIRT_APART);
  firt_op_input(&op, "k", k, FIRT_APART);
  firt_op_input(&op, "weights", weights, FIRT_APART);
  firt_op_input(&op, "k_block_scales", given.k_block_scales, FIRT_APART);
  firt_table_list list = firt_list_tables(&call.tables);
  for (int i = 0; i < FIRT_Q_START; i++) firt_op_input(&op, firt_table_names[i], list.tensors[i], FIRT_APART);
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  call.out = *out;
  // A result with no columns still has its tables checked.
  return firt_op_end(
      &op, wanted.shape[0] == 0 ? FIRT_OK : FIRT_DISPATCH_OP(&op, &call, scores_reference, launch_scores));
}
