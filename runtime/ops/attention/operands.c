// A run's operands: the checks of its tensors and options against a problem, and the views of K and V.
// Planning checks its own tensors with the same functions.
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

// Tensors

firt_status firt_check_ranks(const firt_tensor *q, firt_tensor *k, firt_tensor *v, firt_kv_format format) {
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
  FIRT_TRY(firt_check_device("k", k, "q", q->layout.device));
  if (!v) return FIRT_OK;
  FIRT_TRY(firt_check_device("v", v, "q", q->layout.device));
  return firt_check_beside((firt_named){"v", v}, (firt_named){"k", k});
}

// Whether `part` starts where `whole` does and steps as it does. A size of 1 has no step to compare.
static bool starts(const firt_tensor *whole, const firt_tensor *part) {
  bool same = firt_tensor_count(whole) ? whole->data == part->data : whole->storage == part->storage;
  same &= whole->layout.dtype == part->layout.dtype && firt_channels_of(part) <= firt_channels_of(whole);
  for (int i = 0; i < whole->layout.dims; i++)
    same &= part->layout.shape[i] == 1 || whole->layout.strides[i] == part->layout.strides[i];
  return same;
}

// Narrower heads may have one tensor for k and v by chance, and two at the next run. With block scales for k
// alone that is no chance.
bool firt_is_latent(const firt_operands *o) {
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
  if (!firt_is_latent(o))
    return firt_view_kv((firt_kv_tensors){"v", "v_block_scales", o->v, o->layer.v_block_scales, NULL}, format,
                        heads_first, &o->v_view);
  o->v_view = o->k_view;
  firt_kv_encoding *v = &o->v_view.encoding;
  int channels = o->v ? (int)firt_channels_of(o->v) * (format ? 2 : 1) : FIRT_PACKED_V_DIM;
  v->channels = (int)firt_min(v->channels, channels);
  v->tail = channels - v->channels;
  return FIRT_OK;
}

firt_status firt_check_q_rope(const firt_problem *problem, const firt_operands *o) {
  const firt_tensor *rope = o->layer.q_rope;
  if (!rope != !o->layer.k_rope)
    return firt_refuse("%s is given, but %s is not", rope ? "q_rope" : "k_rope", rope ? "k_rope" : "q_rope");
  if (!rope) return FIRT_OK;
  FIRT_TRY(firt_check_handle("q_rope", rope, FIRT_TENSOR));
  FIRT_TRY(firt_check_device("q_rope", rope, "q", problem->device));
  const int64_t *shape = rope->layout.shape,
                wanted[] = {o->q->layout.shape[0], o->q->layout.shape[1], problem->k.tail};
  if (rope->layout.dtype == problem->q_dtype && rope->layout.dims == 3 &&
      memcmp(shape, wanted, sizeof wanted) == 0)
    return FIRT_OK;
  return firt_refuse("q_rope is %s %s, but for q and k_rope it must be %s %s",
                     firt_dtype_name(rope->layout.dtype), FIRT_SHAPE(&rope->layout),
                     firt_dtype_name(problem->q_dtype), firt_format_shape(3, wanted).text);
}

firt_status firt_check_indices(const firt_problem *problem, const firt_operands *o) {
  const firt_tensor *indices = o->layer.indices;
  FIRT_TRY(firt_check_device("indices", indices, "q", problem->device));
  const firt_layout *layout = &indices->layout;
  int64_t tokens = o->q->layout.shape[0];
  bool has_form = layout->dims == 2 || (layout->dims == 3 && layout->shape[1] == problem->kv_heads);
  if (layout->dtype != FIRT_I32 || !has_form || layout->shape[0] != tokens)
    return firt_refuse("indices is %s %s, but for q and k it must be i32 [%" PRId64 ", n] or [%" PRId64
                       ", %d, n]",
                       firt_dtype_name(layout->dtype), FIRT_SHAPE(layout), tokens, tokens, problem->kv_heads);
  if (firt_channels_of(indices) <= problem->places / problem->index_block) return FIRT_OK;
  return firt_refuse("indices has %" PRId64 " entries for a query, but the plan takes at most %d",
                     firt_channels_of(indices), problem->places / problem->index_block);
}

firt_index_list firt_view_indices(const firt_problem *problem, const firt_tensor *indices) {
  const firt_layout *layout = &indices->layout;
  return (firt_index_list){(const int *)indices->data, layout->strides[0],
                           layout->dims == 3 ? layout->strides[1] : 0, layout->strides[layout->dims - 1],
                           (int)firt_channels_of(indices) * problem->index_block};
}

// Options

// Kernels take scalars as f32, so a double beyond that range is as bad as an infinite one.
static firt_status check_finite(const char *name, double value) {
  if (fabs(value) <= FLT_MAX) return FIRT_OK;
  return firt_refuse("%s is %g, but must be a finite f32 number", name, value);
}

bool firt_is_set(const firt_field *field, const void *owner) {
  if (field->type == FIRT_TYPE_NUMBER || field->type == FIRT_TYPE_WHOLE)
    return FIRT_MEMBER(const firt_number, owner, field).given;
  if (field->type == FIRT_TYPE_SCALE)
    return FIRT_MEMBER(const firt_number, owner, field).given || FIRT_SCALE_TENSOR(owner, field);
  if (field->type == FIRT_TYPE_POSITIVE) return FIRT_MEMBER(const double, owner, field) != 0;
  static const char zeros[sizeof(firt_capacity)];
  return memcmp((const char *)owner + field->offset, zeros, field->size) != 0;
}

static firt_status check_per_head(const firt_problem *problem, const firt_field *field,
                                  const firt_tensor *tensor) {
  const char *name = field->name;
  FIRT_TRY(firt_check_handle(name, tensor, FIRT_TENSOR));
  const firt_layout *layout = &tensor->layout;
  bool any_float = field == &firt_fields[FIRT_FIELD_SINKS]; // which are a model's weights
  if (!(any_float ? firt_is_floating(layout->dtype) : layout->dtype == FIRT_F32) || layout->dims != 1 ||
      layout->shape[0] != problem->q_heads)
    return firt_refuse("%s is %s %s, but must be %s [%d], one for each head of q", name,
                       firt_dtype_name(layout->dtype), FIRT_SHAPE(&tensor->layout),
                       any_float ? "float" : "f32", problem->q_heads);
  return firt_check_device(name, tensor, "q", problem->device);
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
      (is_one || (layout->dims <= 2 && firt_channels_of(tensor) == problem->kv_heads)))
    return firt_check_device(name, tensor, "q", problem->device);
  return firt_refuse("%s is %s %s, but must be a number, or f32 [1], [%d] or [batch, %d], for the heads of k",
                     name, firt_dtype_name(layout->dtype), FIRT_SHAPE(&tensor->layout), problem->kv_heads,
                     problem->kv_heads);
}

// What a field's type demands of a value that is set.
firt_status firt_check_field(const firt_problem *problem, const firt_field *field, const void *owner) {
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
  case FIRT_TYPE_TOTAL: {
    int64_t most = (int64_t)FIRT_MAX_LENGTH * (field->type == FIRT_TYPE_TOTAL ? FIRT_MAX_LENGTH : 1);
    if (VALUE(int64_t) > 0 && VALUE(int64_t) <= most) return FIRT_OK;
    return firt_refuse("capacity.%s is %" PRId64 ", but must be from 1 to %" PRId64 ", or 0 for the default",
                       name, VALUE(int64_t), most);
  }
  case FIRT_TYPE_ENUM:
    if (VALUE(unsigned) <= FIRT_COUNT(field->words) && field->words[VALUE(int) - 1]) return FIRT_OK;
    return firt_refuse("%s%s is %d, but must be a value of its enum, such as that for %s", inside, name,
                       VALUE(int), field->words[0]);
  case FIRT_TYPE_PER_HEAD:
    return check_per_head(problem, field, FIRT_MEMBER(firt_tensor *const, owner, field));
  case FIRT_TYPE_PER_SCORE:
    return firt_check_bias(FIRT_MEMBER(firt_tensor *const, owner, field), problem->bias_dtype,
                           problem->device, problem->q_heads);
  default: return FIRT_OK;
  }
#undef VALUE
}

static double number_or(firt_number number, double otherwise) {
  return number.given ? number.value : otherwise;
}

firt_status firt_resolve_scales(const firt_problem *problem, firt_operands *operands) {
  const firt_layer *layer = &operands->layer;
  operands->scale = number_or(layer->scale, 1 / sqrt(problem->dim)) * number_or(layer->q_scale, 1) *
                    number_or(layer->k_scale, 1);
  operands->v_scale = number_or(layer->v_scale, 1);
  return check_finite(FIRT_HAS(problem, Q_SCALE) ? "scale times q_scale and k_scale" : "scale times k_scale",
                      operands->scale);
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
                        ? firt_channels_of(kv) // which its view checks
                        : planned->channels / (planned->dtype == FIRT_E2M1 ? 2 : 1);
  bool fits = kv->layout.dims == dims;
  for (int i = 1; i < dims; i++) fits &= kv->layout.shape[i] == shape[i];
  if (fits) return FIRT_OK;
  return firt_refuse("%s is %s, but the plan is for shapes like %s", name, FIRT_SHAPE(&kv->layout),
                     firt_format_shape(dims, shape).text);
}

static firt_status check_inputs(const firt_problem *problem, const firt_operands *o) {
  const firt_tensor *q = o->q;
  FIRT_TRY(firt_check_ranks(q, o->k, o->v, problem->options.kv_format));
  if (q->layout.device != problem->device)
    return firt_refuse("q is on %s, but the plan is for %s", firt_device_name(q->layout.device),
                       firt_device_name(problem->device));
  FIRT_TRY(check_planned_dtype("q", q->layout.dtype, problem->q_dtype));
  if (q->layout.shape[1] != problem->q_heads || q->layout.shape[2] != firt_q_channels(problem))
    return firt_refuse("q is %s, but the plan is for [tokens, %d, %d]", FIRT_SHAPE(&q->layout),
                       problem->q_heads, firt_q_channels(problem));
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
  if (problem->mla && problem->device != FIRT_CPU && !firt_is_latent(o))
    return firt_fail(FIRT_UNSUPPORTED,
                     "v is apart from k, but the plan is for a view of k's first %d channels",
                     problem->v_dim);
  FIRT_TRY(check_planned_scales("k_block_scales", k, &problem->k));
  FIRT_TRY(check_planned_scales("v_block_scales", &o->v_view.encoding, &problem->v));
  if (k->tail != problem->k.tail || k->tail_dtype != problem->k.tail_dtype)
    return firt_refuse("k_rope must be %s with a head size of %d, as planned",
                       firt_dtype_name(problem->k.tail_dtype), problem->k.tail);
  return firt_check_q_rope(problem, o);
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

static firt_status read_layer(const firt_plan *plan, const firt_layer *given, firt_operands *operands) {
  const firt_problem *problem = &plan->problem;
  for (const firt_field *field = firt_fields; field->owner == FIRT_OWNER_LAYER; field++) {
    bool was_planned = problem->fields >> (field - firt_fields) & 1,
         is_operand = field->type == FIRT_TYPE_TENSOR;
    if (!firt_is_set(field, given)) {
      if (was_planned && is_operand) FIRT_TRY(check_left_out(plan, field, operands));
      continue;
    }
    if (!was_planned && (is_operand || field->type == FIRT_TYPE_PER_HEAD ||
                         field->type == FIRT_TYPE_PER_SCORE || field->type == FIRT_TYPE_PER_QUERY))
      return refuse_unplanned(field->name);
    FIRT_TRY(firt_check_field(problem, field, given));
    memcpy((char *)&operands->layer + field->offset, (const char *)given + field->offset, field->size);
    if (field->type == FIRT_TYPE_SCALE)
      FIRT_SCALE_TENSOR(&operands->layer, field) = FIRT_SCALE_TENSOR(given, field);
  }
  if (given->mask) {
    FIRT_TRY(FIRT_HAS(problem, MASK) ? firt_check_mask(given->mask, problem->device, problem->q_heads)
                                     : refuse_unplanned("mask"));
    operands->layer.mask = given->mask;
  }
  if (given->indices) FIRT_TRY(firt_check_handle("indices", given->indices, FIRT_TENSOR));
  return FIRT_OK;
}

firt_status firt_check_run(const firt_plan *plan, const firt_layer *given, firt_operands *operands) {
  const firt_problem *problem = &plan->problem;
  FIRT_TRY(check_inputs(problem, operands));
  operands->layer = plan->layer;
  static const firt_layer nothing = {.size = sizeof nothing};
  bool has_companions = problem->fields & (FIRT_BIT(Q_ROPE) | FIRT_BIT(K_ROPE) | FIRT_BIT(K_BLOCK_SCALES) |
                                           FIRT_BIT(V_BLOCK_SCALES));
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): padding that differs costs only time
  if (has_companions || memcmp(given, &nothing, sizeof nothing) != 0)
    FIRT_TRY(read_layer(plan, given, operands));
  if (FIRT_HAS(problem, GATHERS)) FIRT_TRY(firt_check_indices(problem, operands));
  FIRT_TRY(firt_view_operands(problem, operands));
  FIRT_TRY(check_encodings(problem, operands));
  return firt_resolve_scales(problem, operands);
}

static void add_input(firt_inputs *inputs, const char *name, firt_tensor *tensor) {
  if (tensor) inputs->each[inputs->count++] = (firt_named){name, tensor};
}

void firt_list_inputs(const firt_operands *o, firt_inputs *inputs) {
  const firt_layer *layer = &o->layer;
  inputs->count = 0;
  add_input(inputs, "sinks", layer->sinks);
  add_input(inputs, "alibi_slopes", layer->alibi_slopes);
  add_input(inputs, "q_scale", layer->q_scales);
  add_input(inputs, "k_scale", layer->k_scales);
  add_input(inputs, "v_scale", layer->v_scales);
  add_input(inputs, "q_rope", layer->q_rope);
  add_input(inputs, "k_rope", layer->k_rope);
  add_input(inputs, "k_block_scales", layer->k_block_scales);
  add_input(inputs, "v_block_scales", layer->v_block_scales);
  add_input(inputs, "bias", layer->bias);
  add_input(inputs, "mask", layer->mask);
  add_input(inputs, "indices", layer->indices);
  add_input(inputs, "q", o->q);
  add_input(inputs, "k", o->k);
  add_input(inputs, "v", o->v);
}

int64_t firt_scale_rows(const firt_layer *layer) {
  const firt_tensor *scales[] = {layer->q_scales, layer->k_scales, layer->v_scales};
  int64_t rows = FIRT_MAX_LENGTH;
  for (int i = 0; i < FIRT_COUNT(scales); i++)
    if (scales[i] && scales[i]->layout.dims == 2) rows = firt_min(rows, scales[i]->layout.shape[0]);
  return rows;
}

static firt_status check_result(const char *name, const firt_layout *wanted, const firt_inputs *inputs,
                                firt_stream *stream, firt_tensor **result) {
  FIRT_TRY(firt_tensor_result(name, wanted, stream, result));
  for (int i = 0; i < inputs->count; i++)
    FIRT_TRY(firt_check_apart((firt_named){name, *result}, inputs->each[i]));
  return FIRT_OK;
}

firt_status firt_check_results(const firt_problem *problem, firt_operands *operands, bool wants_lse,
                               firt_stream *stream) {
  firt_inputs inputs;
  firt_list_inputs(operands, &inputs);
  firt_layout wanted = operands->q->layout;
  wanted.dtype = problem->out_dtype;
  wanted.shape[2] = problem->v_dim;
  FIRT_TRY(check_result("out", &wanted, &inputs, stream, &operands->out));
  if (!wants_lse) return FIRT_OK;
  wanted.dtype = FIRT_F32;
  wanted.dims = 2;
  FIRT_TRY(check_result("lse", &wanted, &inputs, stream, &operands->lse));
  return firt_check_apart((firt_named){"lse", operands->lse}, (firt_named){"out", operands->out});
}
