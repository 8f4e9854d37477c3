// Checks that turn a caller's tensors and options into a problem.
#include <inttypes.h>

#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

enum { MAX_HEADS = 65535, MAX_KV_STEP = 65536, MAX_INDEX_BLOCK = 65536, DIM_STEP = 8 };

// Tensors

static firt_status check_kv_dtype(const char *name, firt_dtype dtype, firt_dtype q_dtype) {
  if (q_dtype == FIRT_E4M3 && dtype != q_dtype)
    return firt_refuse("%s is %s, but must be e4m3 as q is", name,
                       dtype == FIRT_E2M1 ? "FP4" : firt_dtype_name(dtype));
  if (dtype == q_dtype || dtype == FIRT_E4M3 || dtype == FIRT_E5M2 || dtype == FIRT_E2M1) return FIRT_OK;
  return firt_refuse("%s is %s, but must be %s as q is, or e4m3 or e5m2", name, firt_dtype_name(dtype),
                     firt_dtype_name(q_dtype));
}

static firt_status check_dtypes(const firt_problem *problem) {
  firt_dtype q = problem->q_dtype, out = problem->out_dtype;
  if (q != FIRT_F16 && q != FIRT_BF16 && q != FIRT_E4M3 && !(problem->device == FIRT_CPU && q == FIRT_F32))
    return firt_refuse("q is %s, but must be f16, bf16 or e4m3 (or f32, on the CPU only)",
                       firt_dtype_name(q));
  if (q == FIRT_E4M3 && FIRT_HAS(problem, KV_FORMAT))
    return firt_refuse("q is e4m3, but a kv_format needs f16 or bf16");
  FIRT_TRY(check_kv_dtype("k", problem->k.dtype, q));
  FIRT_TRY(check_kv_dtype("v", problem->v.dtype, q));
  if (FIRT_HAS(problem, K_ROPE) && problem->k.tail_dtype == FIRT_U8)
    return firt_refuse("k_rope is u8, but must be %s as q is, or e4m3 or e5m2", firt_dtype_name(q));
  if (FIRT_HAS(problem, K_ROPE)) FIRT_TRY(check_kv_dtype("k_rope", problem->k.tail_dtype, q));
  if (q == FIRT_E4M3 && out != FIRT_BF16 && out != FIRT_F16 && out != FIRT_F32)
    return firt_refuse("out_dtype is %s, but must be bf16, f16 or f32", firt_dtype_name(out));
  if (q != FIRT_E4M3 && out != q && out != FIRT_F32)
    return firt_refuse("out_dtype is %s, but must be %s as q is, or f32", firt_dtype_name(out),
                       firt_dtype_name(q));
  if (FIRT_HAS(problem, HALF_SCORES) && q != FIRT_F16)
    return firt_refuse("qk_accum is f16, which needs an f16 q, but q is %s", firt_dtype_name(q));
  return FIRT_OK;
}

static firt_status read_page(const firt_tensor *k, firt_problem *problem) {
  if (k->layout.dims == 3) {
    if (!FIRT_HAS(problem, HEADS_FIRST)) return FIRT_OK;
    return firt_refuse("layout is HND, which needs a paged k of [pages, heads, page, D], but k is %s",
                       FIRT_SHAPE(&k->layout));
  }
  int64_t page = k->layout.shape[FIRT_HAS(problem, HEADS_FIRST) ? 2 : 1];
  if (page < 1 || page > FIRT_MAX_LENGTH)
    return firt_refuse("k has pages of %" PRId64 " tokens, but a page must hold 1 to %d", page,
                       FIRT_MAX_LENGTH);
  problem->page = (int)page;
  return FIRT_OK;
}

static firt_status read_heads(const firt_tensor *q, const firt_tensor *k, firt_problem *problem) {
  int64_t q_heads = q->layout.shape[1], kv_heads = k->layout.shape[firt_kv_head_dim(problem)];
  if (q_heads < 1 || q_heads > MAX_HEADS)
    return firt_refuse("q has %" PRId64 " heads, but must have 1 to %d", q_heads, MAX_HEADS);
  if (kv_heads < 1 || q_heads % kv_heads != 0)
    return firt_refuse("k has %" PRId64 " heads, which does not divide q's %" PRId64, kv_heads, q_heads);
  problem->q_heads = (int)q_heads;
  problem->kv_heads = (int)kv_heads;
  return FIRT_OK;
}

static firt_status check_head_size(const char *name, int64_t size, int most) {
  if (size >= DIM_STEP && size <= most && size % DIM_STEP == 0) return FIRT_OK;
  return firt_refuse("%s has a head size of %" PRId64 ", but it must be a multiple of %d from %d to %d", name,
                     size, DIM_STEP, DIM_STEP, most);
}

static firt_status read_head_sizes(const firt_operands *o, firt_problem *problem) {
  problem->dim = problem->k.channels + problem->k.tail;
  problem->v_dim = problem->v.channels + problem->v.tail;
  problem->mla = firt_is_latent(o);
  if (firt_q_channels(problem) != firt_channels_of(o->q))
    return firt_refuse("k has a head size of %d%s, but q's is %" PRId64, firt_q_channels(problem),
                       FIRT_HAS(problem, KV_FORMAT) ? " in this kv_format" : "", firt_channels_of(o->q));
  FIRT_TRY(check_head_size("q", firt_channels_of(o->q), FIRT_MAX_DIM));
  FIRT_TRY(check_head_size("v", problem->v_dim, FIRT_MAX_V_DIM));
  if (FIRT_HAS(problem, K_ROPE))
    FIRT_TRY(check_head_size("k_rope", problem->k.tail, FIRT_MAX_DIM - problem->k.channels));
  FIRT_TRY(firt_check_q_rope(problem, o));
  if (FIRT_HAS(problem, SCALE)) return FIRT_OK;
  if (FIRT_HAS(problem, K_ROPE))
    return firt_refuse("scale is missing, but q_rope and k_rope have no default one");
  if (problem->dim != FIRT_MAX_DIM) return FIRT_OK;
  return firt_refuse("scale is missing, but MLA (a head size of %d) has no default one", FIRT_MAX_DIM);
}

// Options

static firt_status read_indices(const firt_operands *o, firt_problem *problem) {
  if (!FIRT_HAS(problem, GATHERS))
    return FIRT_HAS(problem, INDEX_BLOCK) ? firt_refuse("index_block is given, but indices is not") : FIRT_OK;
  if (FIRT_HAS(problem, MASK_MOD))
    return firt_refuse("mask_mod and indices are both given, but only one may choose the keys to visit; "
                       "put -1 in indices for the keys to hide");
  if (problem->index_block > MAX_INDEX_BLOCK)
    return firt_refuse("index_block is %d, but may be at most %d", problem->index_block, MAX_INDEX_BLOCK);
  FIRT_TRY(firt_check_handle("indices", o->layer.indices, FIRT_TENSOR));
  problem->places = FIRT_MAX_LENGTH;
  FIRT_TRY(firt_check_indices(problem, o));
  problem->places = firt_view_indices(problem, o->layer.indices).places;
  problem->all_slots = problem->page && !firt_tables_have_requests(problem->options.tables);
  return FIRT_OK;
}

static const void *owner_of(const firt_problem *problem, const firt_field *field) {
  const firt_attention_options *options = &problem->options;
  const void *owners[] = {[FIRT_OWNER_LAYER] = options->layer,    [FIRT_OWNER_TABLES] = options->tables,
                          [FIRT_OWNER_PROBLEM] = options,         [FIRT_OWNER_PLAN] = options,
                          [FIRT_OWNER_CONFIG] = &problem->config, [FIRT_OWNER_CAPACITY] = options};
  return owners[field->owner];
}

static int window_of(firt_number given) {
  return given.given && given.value >= 0 && given.value < FIRT_MAX_LENGTH ? (int)given.value
                                                                          : FIRT_MAX_LENGTH;
}

static firt_status check_positions(const firt_problem *problem) {
  if (problem->kv_step > MAX_KV_STEP)
    return firt_refuse("kv_step is %d, but may be at most %d", problem->kv_step, MAX_KV_STEP);
  if (FIRT_HAS(problem, Q_START) || (!FIRT_HAS(problem, KV_START) && !FIRT_HAS(problem, KV_STEP)))
    return FIRT_OK;
  return firt_refuse("%s is given, but q_start is not, and Lk - Lq is then no default for it",
                     FIRT_HAS(problem, KV_START) ? "kv_start" : "kv_step");
}

firt_status firt_check_problem(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                               const firt_attention_options *options, firt_problem *problem) {
  FIRT_TRY(firt_check_ranks(q, k, v, options->kv_format));
  const firt_layer *layer = options->layer;
  firt_dtype usual_out = q->layout.dtype == FIRT_E4M3 ? FIRT_BF16 : q->layout.dtype;
  *problem = (firt_problem){.device = q->layout.device,
                            .q_dtype = q->layout.dtype,
                            .out_dtype = options->out_dtype ? options->out_dtype : usual_out,
                            .kv_step = options->kv_step ? options->kv_step : 1,
                            .index_block = firt_given_or(options->index_block, 1),
                            .window_left = window_of(options->window_left),
                            .window_right = options->causal ? 0 : window_of(options->window_right),
                            .options = *options};
  FIRT_TRY(firt_read_options("config", options->config, &problem->config, sizeof problem->config));
  for (int i = 0; i < FIRT_FIELD_COUNT; i++)
    problem->fields |= (uint64_t)firt_is_set(&firt_fields[i], owner_of(problem, &firt_fields[i])) << i;
  firt_operands operands = {.q = q, .k = k, .v = v, .layer = *layer};
  FIRT_TRY(read_page(k, problem));
  FIRT_TRY(firt_view_operands(problem, &operands));
  problem->k = operands.k_view.encoding;
  problem->v = operands.v_view.encoding;
  problem->scale_tensors = layer->q_scales || layer->k_scales || layer->v_scales ||
                           firt_kv_bits(problem->k.dtype) <= 8 || firt_kv_bits(problem->v.dtype) <= 8;
  FIRT_TRY(check_dtypes(problem));
  FIRT_TRY(read_heads(q, k, problem));
  FIRT_TRY(read_head_sizes(&operands, problem));
  FIRT_TRY(check_positions(problem));
  for (int i = 0; i < FIRT_FIELD_COUNT; i++)
    if (problem->fields >> i & 1)
      FIRT_TRY(firt_check_field(problem, &firt_fields[i], owner_of(problem, &firt_fields[i])));
  FIRT_TRY(read_indices(&operands, problem));
  if (layer->bias) problem->bias_dtype = layer->bias->layout.dtype;
  if (layer->mask) {
    if (FIRT_HAS(problem, MASK)) return firt_refuse("mask is given both in the tables and in the layer");
    FIRT_TRY(firt_check_mask(layer->mask, problem->device, problem->q_heads));
    problem->fields |= FIRT_BIT(MASK);
  }
  return firt_resolve_scales(problem, &operands);
}
