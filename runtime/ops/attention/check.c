// Checks that turn a caller's tensors and options into a problem, and into one run's operands.
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

enum { MAX_HEADS = 65535, MAX_KV_STEP = 65536, MAX_INDEX_BLOCK = 65536, DIM_STEP = 8 };

static int64_t channels_of(const firt_tensor *tensor) {
  return tensor->layout.dims ? tensor->layout.shape[tensor->layout.dims - 1] : 1;
}

// Tensors

static firt_status check_device(const char *name, const firt_tensor *tensor, firt_device device) {
  if (tensor->layout.device == device) return FIRT_OK;
  return firt_refuse("%s is on %s, but q is on %s", name, firt_device_name(tensor->layout.device),
                     firt_device_name(device));
}

static firt_status check_ranks(const firt_tensor *q, firt_tensor *k, firt_tensor *v, firt_kv_format format) {
  FIRT_TRY(firt_check_handle("q", q, FIRT_TENSOR));
  FIRT_TRY(firt_check_handle("k", k, FIRT_TENSOR));
  if (!v && !firt_is_packed(format))
    return firt_refuse("v is missing, but only a packed kv_format goes without it");
  if (v && firt_is_packed(format)) return firt_refuse("v is given, but this kv_format keeps V in k");
  FIRT_TRY(firt_check_optional("v", v, FIRT_TENSOR));
  if (q->layout.dims != 3)
    return firt_refuse("q is %s, but must be [tokens, heads, D]", FIRT_SHAPE(&q->layout));
  if (q->layout.shape[0] > FIRT_MAX_LENGTH)
    return firt_refuse("q has %" PRId64 " rows, but may have at most %d", q->layout.shape[0],
                       FIRT_MAX_LENGTH);
  if (k->layout.dims != 3 && k->layout.dims != 4)
    return firt_refuse("k is %s, but must be [tokens, heads, D] or, if paged, [pages, page, heads, D]",
                       FIRT_SHAPE(&k->layout));
  FIRT_TRY(check_device("k", k, q->layout.device));
  if (!v) return FIRT_OK;
  FIRT_TRY(check_device("v", v, q->layout.device));
  return firt_check_beside((firt_named){"v", v}, (firt_named){"k", k});
}

static bool is_fp8(firt_dtype dtype) { return dtype == FIRT_E4M3 || dtype == FIRT_E5M2; }

static firt_status check_kv_dtype(const char *name, firt_dtype dtype, firt_dtype q_dtype) {
  if (q_dtype == FIRT_E4M3 && dtype != q_dtype)
    return firt_refuse("%s is %s, but must be e4m3 as q is", name,
                       dtype == FIRT_E2M1 ? "FP4" : firt_dtype_name(dtype));
  if (dtype == q_dtype || is_fp8(dtype) || dtype == FIRT_E2M1) return FIRT_OK;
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

// Whether `part` starts where `whole` does and steps as it does. A size of 1 has no step to compare.
static bool starts(const firt_tensor *whole, const firt_tensor *part) {
  bool same = firt_tensor_count(whole) ? whole->data == part->data : whole->storage == part->storage;
  same &= whole->layout.dtype == part->layout.dtype && channels_of(part) <= channels_of(whole);
  for (int i = 0; i < whole->layout.dims; i++)
    same &= part->layout.shape[i] == 1 || whole->layout.strides[i] == part->layout.strides[i];
  return same;
}

// Narrower heads may have one tensor for k and v by chance, and two at the next run. With block scales for k
// alone that is no chance.
static bool is_latent(const firt_operands *o) {
  const firt_kv_encoding *k = &o->k_view.encoding;
  return !o->v || ((k->channels + k->tail > FIRT_NARROW_DIM || k->block) && starts(o->k, o->v) &&
                   !o->layer.v_block_scales);
}

firt_status firt_view_operands(const firt_problem *problem, firt_operands *o) {
  firt_kv_format format = problem->options.kv_format;
  bool heads_first = FIRT_HAS(problem, HEADS_FIRST);
  FIRT_TRY(
      firt_view_kv((firt_kv_tensors){"k", "k_block_scales", o->k, o->layer.k_block_scales, o->layer.k_rope},
                   format, heads_first, &o->k_view));
  if (!o->v && o->layer.v_block_scales)
    return firt_refuse("v_block_scales is given, but this kv_format keeps it in k");
  if (!is_latent(o))
    return firt_view_kv((firt_kv_tensors){"v", "v_block_scales", o->v, o->layer.v_block_scales, NULL}, format,
                        heads_first, &o->v_view);
  o->v_view = o->k_view;
  firt_kv_encoding *v = &o->v_view.encoding;
  int channels = o->v ? (int)channels_of(o->v) * (format ? 2 : 1) : FIRT_PACKED_V_DIM;
  v->channels = (int)firt_min(v->channels, channels);
  v->tail = channels - v->channels;
  return FIRT_OK;
}

static firt_status check_q_rope(const firt_problem *problem, const firt_operands *o) {
  const firt_tensor *rope = o->layer.q_rope;
  if (!rope != !o->layer.k_rope)
    return firt_refuse("%s is given, but %s is not", rope ? "q_rope" : "k_rope", rope ? "k_rope" : "q_rope");
  if (!rope) return FIRT_OK;
  FIRT_TRY(firt_check_handle("q_rope", rope, FIRT_TENSOR));
  FIRT_TRY(check_device("q_rope", rope, problem->device));
  const int64_t *shape = rope->layout.shape,
                wanted[] = {o->q->layout.shape[0], o->q->layout.shape[1], problem->k.tail};
  if (rope->layout.dtype == problem->q_dtype && rope->layout.dims == 3 &&
      memcmp(shape, wanted, sizeof wanted) == 0)
    return FIRT_OK;
  return firt_refuse("q_rope is %s %s, but for q and k_rope it must be %s %s",
                     firt_dtype_name(rope->layout.dtype), FIRT_SHAPE(&rope->layout),
                     firt_dtype_name(problem->q_dtype), firt_format_shape(3, wanted).text);
}

static int q_channels(const firt_problem *problem) {
  return FIRT_HAS(problem, K_ROPE) ? problem->k.channels : problem->dim;
}

static firt_status read_head_sizes(const firt_operands *o, firt_problem *problem) {
  problem->dim = problem->k.channels + problem->k.tail;
  problem->v_dim = problem->v.channels + problem->v.tail;
  problem->mla = is_latent(o);
  if (q_channels(problem) != channels_of(o->q))
    return firt_refuse("k has a head size of %d%s, but q's is %" PRId64, q_channels(problem),
                       FIRT_HAS(problem, KV_FORMAT) ? " in this kv_format" : "", channels_of(o->q));
  FIRT_TRY(check_head_size("q", channels_of(o->q), FIRT_MAX_DIM));
  FIRT_TRY(check_head_size("v", problem->v_dim, FIRT_MAX_V_DIM));
  if (FIRT_HAS(problem, K_ROPE))
    FIRT_TRY(check_head_size("k_rope", problem->k.tail, FIRT_MAX_DIM - problem->k.channels));
  FIRT_TRY(check_q_rope(problem, o));
  if (FIRT_HAS(problem, SCALE)) return FIRT_OK;
  if (FIRT_HAS(problem, K_ROPE))
    return firt_refuse("scale is missing, but q_rope and k_rope have no default one");
  if (problem->dim != FIRT_MAX_DIM) return FIRT_OK;
  return firt_refuse("scale is missing, but MLA (a head size of %d) has no default one", FIRT_MAX_DIM);
}

// Options

// Kernels take scalars as f32, so a double beyond that range is as bad as an infinite one.
static firt_status check_finite(const char *name, double value) {
  if (fabs(value) <= FLT_MAX) return FIRT_OK;
  return firt_refuse("%s is %g, but must be a finite f32 number", name, value);
}

static bool is_set(const firt_field *field, const void *owner) {
  if (field->type == FIRT_TYPE_NUMBER || field->type == FIRT_TYPE_WHOLE)
    return FIRT_MEMBER(const firt_number, owner, field).given;
  if (field->type == FIRT_TYPE_SCALE)
    return FIRT_MEMBER(const firt_number, owner, field).given || FIRT_SCALE_TENSOR(owner, field);
  if (field->type == FIRT_TYPE_POSITIVE) return FIRT_MEMBER(const double, owner, field) != 0;
  static const char zeros[sizeof(firt_capacity)];
  return memcmp((const char *)owner + field->offset, zeros, field->size) != 0;
}

static firt_status check_per_head(const firt_problem *problem, const char *name, const firt_tensor *tensor) {
  FIRT_TRY(firt_check_handle(name, tensor, FIRT_TENSOR));
  const firt_layout *layout = &tensor->layout;
  if (layout->dtype != FIRT_F32 || layout->dims != 1 || layout->shape[0] != problem->q_heads)
    return firt_refuse("%s is %s %s, but must be f32 [%d], one for each head of q", name,
                       firt_dtype_name(layout->dtype), FIRT_SHAPE(&tensor->layout), problem->q_heads);
  return check_device(name, tensor, problem->device);
}

static firt_status check_scale(const firt_problem *problem, const char *name, firt_number number,
                               const firt_tensor *tensor) {
  if (!tensor) return check_finite(name, number.value);
  if (number.given) return firt_refuse("%s is given both as a number and as a tensor", name);
  FIRT_TRY(firt_check_handle(name, tensor, FIRT_TENSOR));
  if (!problem->scale_tensors)
    return firt_refuse("%s is a tensor, but the plan was made with no scale that is; give it there too",
                       name);
  const firt_layout *layout = &tensor->layout;
  bool is_one = layout->dims < 2 && firt_tensor_count(tensor) == 1;
  if (layout->dtype == FIRT_F32 &&
      (is_one || (layout->dims <= 2 && channels_of(tensor) == problem->kv_heads)))
    return check_device(name, tensor, problem->device);
  return firt_refuse("%s is %s %s, but must be a number, or f32 [1], [%d] or [batch, %d], for the heads of k",
                     name, firt_dtype_name(layout->dtype), FIRT_SHAPE(&tensor->layout), problem->kv_heads,
                     problem->kv_heads);
}

// All that can be checked of bias or mask without a batch.
static firt_status check_per_score(const firt_problem *problem, const char *name, const firt_tensor *tensor) {
  FIRT_TRY(check_device(name, tensor, problem->device));
  return firt_check_broadcast(name, tensor,
                              (firt_scores_shape){.heads = problem->q_heads, .q_len = FIRT_ANY_LENGTH});
}

static firt_status check_bias(const firt_problem *problem, const firt_tensor *bias) {
  FIRT_TRY(firt_check_handle("bias", bias, FIRT_TENSOR));
  firt_dtype dtype = bias->layout.dtype;
  if (!firt_is_floating(dtype))
    return firt_refuse("bias is %s, but must be a float tensor; booleans go in mask", firt_dtype_name(dtype));
  if (problem->bias_dtype && dtype != problem->bias_dtype)
    return firt_refuse("bias is %s, but the plan is for %s", firt_dtype_name(dtype),
                       firt_dtype_name(problem->bias_dtype));
  return check_per_score(problem, "bias", bias);
}

static firt_status check_layer_mask(const firt_problem *problem, const firt_tensor *mask) {
  FIRT_TRY(firt_check_handle("mask", mask, FIRT_TENSOR));
  FIRT_TRY(firt_check_dtype("mask", mask, FIRT_BOOL, FIRT_U8));
  return check_per_score(problem, "mask", mask);
}

firt_status firt_check_scores(const firt_problem *problem, const firt_layer *layer, const firt_batch *batch) {
  firt_scores_shape shape = {batch->count, problem->q_heads, batch->q_len, batch->kv_len};
  FIRT_TRY(firt_check_broadcast("bias", layer->bias, shape));
  const firt_layout *mask = layer->mask ? &layer->mask->layout : NULL;
  if (mask && mask->dims == 3 && mask->shape[0] > 1 && mask->shape[0] == shape.requests &&
      shape.requests == shape.heads)
    return firt_refuse(
        "mask is %s, and its first size could count the requests or the heads: give it four dimensions",
        FIRT_SHAPE(mask));
  return firt_check_broadcast("mask", layer->mask, shape);
}

static firt_status check_indices(const firt_problem *problem, const firt_operands *o) {
  const firt_tensor *indices = o->layer.indices;
  FIRT_TRY(check_device("indices", indices, problem->device));
  const firt_layout *layout = &indices->layout;
  int64_t tokens = o->q->layout.shape[0];
  bool has_form = layout->dims == 2 || (layout->dims == 3 && layout->shape[1] == problem->kv_heads);
  if (layout->dtype != FIRT_I32 || !has_form || layout->shape[0] != tokens)
    return firt_refuse("indices is %s %s, but for q and k it must be i32 [%" PRId64 ", n] or [%" PRId64
                       ", %d, n]",
                       firt_dtype_name(layout->dtype), FIRT_SHAPE(layout), tokens, tokens, problem->kv_heads);
  if (channels_of(indices) <= problem->places / problem->index_block) return FIRT_OK;
  return firt_refuse("indices has %" PRId64 " entries for a query, but the plan takes at most %d",
                     channels_of(indices), problem->places / problem->index_block);
}

firt_index_list firt_view_indices(const firt_problem *problem, const firt_tensor *indices) {
  const firt_layout *layout = &indices->layout;
  return (firt_index_list){(const int *)indices->data, layout->strides[0],
                           layout->dims == 3 ? layout->strides[1] : 0, layout->strides[layout->dims - 1],
                           (int)channels_of(indices) * problem->index_block};
}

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
  FIRT_TRY(check_indices(problem, o));
  problem->places = firt_view_indices(problem, o->layer.indices).places;
  problem->all_slots = problem->page && !firt_tables_have_requests(problem->options.tables);
  return FIRT_OK;
}

// What a field's type demands of a value that is set.
static firt_status check_field(const firt_problem *problem, const firt_field *field, const void *owner) {
  const char *name = field->name, *inside = field->owner == FIRT_OWNER_CONFIG ? "config." : "";
#define VALUE(Type) FIRT_MEMBER(const Type, owner, field)
  switch (field->type) {
  case FIRT_TYPE_NUMBER: return check_finite(name, VALUE(firt_number).value);
  case FIRT_TYPE_SCALE:
    return check_scale(problem, name, VALUE(firt_number), FIRT_SCALE_TENSOR(owner, field));
  case FIRT_TYPE_WHOLE:
    if (VALUE(firt_number).value == floor(VALUE(firt_number).value)) return FIRT_OK;
    return firt_refuse("%s is %g, but must be a whole number (negative for none)", name,
                       VALUE(firt_number).value);
  case FIRT_TYPE_POSITIVE:
    FIRT_TRY(check_finite(name, VALUE(double)));
    if (VALUE(double) > 0) return FIRT_OK;
    return firt_refuse("%s is %g, but must be positive, or 0 for none", name, VALUE(double));
  case FIRT_TYPE_COUNT:
    if (VALUE(int) > 0) return FIRT_OK;
    return firt_refuse("%s%s is %d, but must be positive, or 0 for the default", inside, name, VALUE(int));
  case FIRT_TYPE_LENGTH: // the bound also keeps the product of any two within 64 bits
    if (VALUE(int64_t) > 0 && VALUE(int64_t) <= FIRT_MAX_LENGTH) return FIRT_OK;
    return firt_refuse("capacity.%s is %" PRId64 ", but must be from 1 to %d, or 0 for the default", name,
                       VALUE(int64_t), FIRT_MAX_LENGTH);
  case FIRT_TYPE_ENUM:
    if (VALUE(unsigned) <= FIRT_COUNT(field->words) && field->words[VALUE(int) - 1]) return FIRT_OK;
    return firt_refuse("%s%s is %d, but must be a value of its enum, such as that for %s", inside, name,
                       VALUE(int), field->words[0]);
  case FIRT_TYPE_PER_HEAD:
    return check_per_head(problem, name, FIRT_MEMBER(firt_tensor *const, owner, field));
  case FIRT_TYPE_PER_SCORE: return check_bias(problem, FIRT_MEMBER(firt_tensor *const, owner, field));
  default: return FIRT_OK;
  }
#undef VALUE
}

static const void *owner_of(const firt_problem *problem, const firt_field *field) {
  const firt_attention_options *options = &problem->options;
  const void *owners[] = {[FIRT_OWNER_LAYER] = options->layer,    [FIRT_OWNER_TABLES] = options->tables,
                          [FIRT_OWNER_PROBLEM] = options,         [FIRT_OWNER_PLAN] = options,
                          [FIRT_OWNER_CONFIG] = &problem->config, [FIRT_OWNER_CAPACITY] = &options->capacity};
  return owners[field->owner];
}

static int window_of(firt_number given) {
  return given.given && given.value >= 0 && given.value < FIRT_MAX_LENGTH ? (int)given.value
                                                                          : FIRT_MAX_LENGTH;
}

static double number_or(firt_number number, double otherwise) {
  return number.given ? number.value : otherwise;
}

static firt_status resolve_scales(const firt_problem *problem, firt_operands *operands) {
  const firt_layer *layer = &operands->layer;
  operands->scale = number_or(layer->scale, 1 / sqrt(problem->dim)) * number_or(layer->q_scale, 1) *
                    number_or(layer->k_scale, 1);
  operands->v_scale = number_or(layer->v_scale, 1);
  return check_finite(FIRT_HAS(problem, Q_SCALE) ? "scale times q_scale and k_scale" : "scale times k_scale",
                      operands->scale);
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
  FIRT_TRY(check_ranks(q, k, v, options->kv_format));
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
    problem->fields |= (uint64_t)is_set(&firt_fields[i], owner_of(problem, &firt_fields[i])) << i;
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
      FIRT_TRY(check_field(problem, &firt_fields[i], owner_of(problem, &firt_fields[i])));
  FIRT_TRY(read_indices(&operands, problem));
  if (layer->bias) problem->bias_dtype = layer->bias->layout.dtype;
  if (layer->mask) {
    if (FIRT_HAS(problem, MASK)) return firt_refuse("mask is given both in the tables and in the layer");
    FIRT_TRY(check_layer_mask(problem, layer->mask));
    problem->fields |= FIRT_BIT(MASK);
  }
  return resolve_scales(problem, &operands);
}

// The capacity

// Unless kv_len is declared, one long request among thousands of short ones reserves no more than these.
enum { DEFAULT_PAGES = 16 << 20, DEFAULT_MASK_BYTES = 256 << 20 };

static firt_capacity complete(firt_capacity capacity, const firt_capacity *needs, int64_t q_rows) {
  bool batch_declared = capacity.requests || capacity.q_len;
  if (!capacity.requests) capacity.requests = needs->requests;
  if (!capacity.q_len) capacity.q_len = firt_max(needs->q_len, 1); // an empty first batch still allows decode
  if (!capacity.kv_len) capacity.kv_len = needs->kv_len;
  if (!capacity.q_tokens) {
    int64_t full_batch = batch_declared ? firt_min(capacity.requests * capacity.q_len, FIRT_MAX_LENGTH) : 0;
    capacity.q_tokens = firt_max(firt_max(needs->q_tokens, q_rows), full_batch);
  }
  return capacity;
}

firt_status firt_choose_bounds(const firt_problem *problem, const firt_bounds *needs, int64_t q_rows,
                               firt_bounds *bounds) {
  const firt_capacity *declared = &problem->options.capacity;
  firt_capacity capacity = complete(*declared, &needs->capacity, q_rows);
  int page = firt_table_page(problem);
  *bounds =
      (firt_bounds){.capacity = capacity,
                    .pages = page ? capacity.requests * firt_divide_up(capacity.kv_len, page) : 0,
                    .mask_bytes = problem->flat_mask ? capacity.q_tokens * capacity.kv_len : 0,
                    .declared = FIRT_HAS(problem, CAPACITY),
                    .spare_rows = declared->q_tokens ? FIRT_MAX_LENGTH
                                                     : capacity.requests * firt_max(declared->q_len - 1, 0)};
  if (!declared->kv_len &&
      !FIRT_HAS(problem, DEVICE_UPDATES)) { // which give each request the room of the longest
    bounds->pages = firt_min(bounds->pages, firt_max(needs->pages, DEFAULT_PAGES));
    bounds->mask_bytes = firt_min(bounds->mask_bytes, firt_max(needs->mask_bytes, DEFAULT_MASK_BYTES));
  }
  return firt_check_bounds(needs, bounds);
}

// Runs

static firt_status check_planned_dtype(const char *name, firt_dtype dtype, firt_dtype planned) {
  if (dtype == planned) return FIRT_OK;
  return firt_refuse("%s is %s, but the plan is for %s", name, firt_dtype_name(dtype),
                     firt_dtype_name(planned));
}

static firt_status check_planned_kv(const char *name, const firt_tensor *kv, const firt_problem *problem,
                                    const firt_kv_encoding *planned) {
  FIRT_TRY(
      check_planned_dtype(name, kv->layout.dtype, FIRT_HAS(problem, KV_FORMAT) ? FIRT_U8 : planned->dtype));
  int dims = problem->page ? 4 : 3;
  int64_t shape[4] = {kv->layout.shape[0]};
  if (problem->page) shape[firt_kv_token_dim(problem)] = problem->page;
  shape[firt_kv_head_dim(problem)] = problem->kv_heads;
  shape[dims - 1] = firt_is_packed(problem->options.kv_format)
                        ? channels_of(kv) // which its view checks
                        : planned->channels / (planned->dtype == FIRT_E2M1 ? 2 : 1);
  bool fits = kv->layout.dims == dims;
  for (int i = 1; i < dims; i++) fits &= kv->layout.shape[i] == shape[i];
  if (fits) return FIRT_OK;
  return firt_refuse("%s is %s, but the plan is for shapes like %s", name, FIRT_SHAPE(&kv->layout),
                     firt_format_shape(dims, shape).text);
}

static firt_status check_inputs(const firt_problem *problem, const firt_operands *o) {
  const firt_tensor *q = o->q;
  FIRT_TRY(check_ranks(q, o->k, o->v, problem->options.kv_format));
  if (q->layout.device != problem->device)
    return firt_refuse("q is on %s, but the plan is for %s", firt_device_name(q->layout.device),
                       firt_device_name(problem->device));
  FIRT_TRY(check_planned_dtype("q", q->layout.dtype, problem->q_dtype));
  if (q->layout.shape[1] != problem->q_heads || q->layout.shape[2] != q_channels(problem))
    return firt_refuse("q is %s, but the plan is for [tokens, %d, %d]", FIRT_SHAPE(&q->layout),
                       problem->q_heads, q_channels(problem));
  FIRT_TRY(check_planned_kv("k", o->k, problem, &problem->k));
  return o->v ? check_planned_kv("v", o->v, problem, &problem->v) : FIRT_OK;
}

static firt_status check_planned_scales(const char *name, const firt_kv_encoding *given,
                                        const firt_kv_encoding *planned) {
  if (given->block == planned->block && given->scale_dtype == planned->scale_dtype) return FIRT_OK;
  if (!planned->block)
    return firt_refuse("v is a view of k, and so has its block scales, but the plan is for none");
  return firt_refuse("%s must be %s with a scale for each %d channels, as planned", name,
                     firt_dtype_name(planned->scale_dtype), planned->block);
}

static firt_status check_encodings(const firt_problem *problem, const firt_operands *o) {
  const firt_kv_encoding *k = &o->k_view.encoding;
  if (problem->mla && problem->device != FIRT_CPU && !is_latent(o))
    return firt_fail(FIRT_UNSUPPORTED,
                     "v is apart from k, but the plan is for a view of k's first %d channels",
                     problem->v_dim);
  FIRT_TRY(check_planned_scales("k_block_scales", k, &problem->k));
  FIRT_TRY(check_planned_scales("v_block_scales", &o->v_view.encoding, &problem->v));
  if (k->tail != problem->k.tail || k->tail_dtype != problem->k.tail_dtype)
    return firt_refuse("k_rope must be %s with a head size of %d, as planned",
                       firt_dtype_name(problem->k.tail_dtype), problem->k.tail);
  return check_q_rope(problem, o);
}

// Another layer's cache with the planned layer's scales would give wrong numbers and no error.
static firt_status check_left_out(const firt_plan *plan, const firt_field *field, const firt_operands *o) {
  int input = field->name[0] == 'q' ? 0 : field->name[0] == 'k' ? 1 : 2;
  const firt_tensor *tensor = (const firt_tensor *[]){o->q, o->k, o->v}[input];
  if (!tensor || tensor->data == plan->companions[input]->data) return FIRT_OK;
  return firt_refuse("%s is missing, but %c is not the planned one that it belongs to", field->name,
                     field->name[0]);
}

static firt_status refuse_unplanned(const char *name) {
  return firt_refuse("%s is given, but the plan was made without it; give it there too", name);
}

firt_status firt_check_run(const firt_plan *plan, const firt_layer *given, firt_operands *operands) {
  const firt_problem *problem = &plan->problem;
  FIRT_TRY(check_inputs(problem, operands));
  operands->layer = plan->layer;
  for (const firt_field *field = firt_fields; field->owner == FIRT_OWNER_LAYER; field++) {
    bool was_planned = problem->fields >> (field - firt_fields) & 1,
         is_operand = field->type == FIRT_TYPE_TENSOR;
    if (!is_set(field, given)) {
      if (was_planned && is_operand) FIRT_TRY(check_left_out(plan, field, operands));
      continue;
    }
    if (!was_planned && (is_operand || field->type == FIRT_TYPE_PER_HEAD ||
                         field->type == FIRT_TYPE_PER_SCORE || field->type == FIRT_TYPE_PER_QUERY))
      return refuse_unplanned(field->name);
    FIRT_TRY(check_field(problem, field, given));
    memcpy((char *)&operands->layer + field->offset, (const char *)given + field->offset, field->size);
    if (field->type == FIRT_TYPE_SCALE)
      FIRT_SCALE_TENSOR(&operands->layer, field) = FIRT_SCALE_TENSOR(given, field);
  }
  if (given->mask) {
    FIRT_TRY(FIRT_HAS(problem, MASK) ? check_layer_mask(problem, given->mask) : refuse_unplanned("mask"));
    operands->layer.mask = given->mask;
  }
  if (given->indices) FIRT_TRY(firt_check_handle("indices", given->indices, FIRT_TENSOR));
  if (FIRT_HAS(problem, GATHERS)) FIRT_TRY(check_indices(problem, operands));
  FIRT_TRY(firt_view_operands(problem, operands));
  FIRT_TRY(check_encodings(problem, operands));
  return resolve_scales(problem, operands);
}

firt_inputs firt_list_inputs(const firt_operands *o) {
  const firt_layer *l = &o->layer;
  return (firt_inputs){{{"sinks", l->sinks},
                        {"alibi_slopes", l->alibi_slopes},
                        {"q_scale", l->q_scales},
                        {"k_scale", l->k_scales},
                        {"v_scale", l->v_scales},
                        {"q_rope", l->q_rope},
                        {"k_rope", l->k_rope},
                        {"k_block_scales", l->k_block_scales},
                        {"v_block_scales", l->v_block_scales},
                        {"bias", l->bias},
                        {"mask", l->mask},
                        {"indices", l->indices},
                        {"q", o->q},
                        {"k", o->k},
                        {"v", o->v}}};
}

int64_t firt_scale_rows(const firt_layer *layer) {
  const firt_tensor *scales[] = {layer->q_scales, layer->k_scales, layer->v_scales};
  int64_t rows = FIRT_MAX_LENGTH;
  for (int i = 0; i < FIRT_COUNT(scales); i++)
    if (scales[i] && scales[i]->layout.dims == 2) rows = firt_min(rows, scales[i]->layout.shape[0]);
  return rows;
}

static firt_status check_result(const char *name, const firt_layout *wanted, const firt_operands *operands,
                                firt_stream *stream, firt_tensor **result) {
  FIRT_TRY(firt_tensor_result(name, wanted, stream, result));
  firt_inputs inputs = firt_list_inputs(operands);
  for (int i = 0; i < FIRT_INPUTS; i++)
    if (inputs.each[i].tensor) FIRT_TRY(firt_check_apart((firt_named){name, *result}, inputs.each[i]));
  return FIRT_OK;
}

firt_status firt_check_results(const firt_problem *problem, firt_operands *operands, firt_stream *stream) {
  firt_layout wanted = operands->q->layout;
  wanted.dtype = problem->out_dtype;
  wanted.shape[2] = problem->v_dim;
  FIRT_TRY(check_result("out", &wanted, operands, stream, &operands->out));
  wanted.dtype = FIRT_F32;
  wanted.dims = 2;
  FIRT_TRY(check_result("lse", &wanted, operands, stream, &operands->lse));
  return firt_check_apart((firt_named){"lse", operands->lse}, (firt_named){"out", operands->out});
}
