// An append's writes to a cache that has block scales, FP4, a tail or a scale for each head.
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "layers/quantise.h"
#include "ops/layers/layers.h"

enum { MOST_CHANNELS = FIRT_THREADS * FIRT_QUANTISED_CHANNELS };

// The checks

static firt_status check_head_scales(firt_named scales, firt_named x) {
  if (!scales.tensor) return FIRT_OK;
  FIRT_TRY(firt_check_handle(scales.name, scales.tensor, FIRT_TENSOR));
  FIRT_TRY(firt_check_same_device(scales, x));
  const firt_layout *layout = &scales.tensor->layout;
  int64_t count = firt_tensor_count(scales.tensor), heads = x.tensor->layout.shape[1];
  if (layout->dtype == FIRT_F32 && layout->dims < 2 && (count == 1 || count == heads)) return FIRT_OK;
  return firt_refuse("%s is %s %s, but an append takes a number, or f32 [1] or [%" PRId64 "]", scales.name,
                     firt_dtype_name(layout->dtype), FIRT_SHAPE(layout), heads);
}

static firt_status check_stored(const char *name, firt_dtype dtype) {
  if (dtype == FIRT_F16 || dtype == FIRT_BF16 || dtype == FIRT_F32 || dtype == FIRT_E4M3 ||
      dtype == FIRT_E5M2)
    return FIRT_OK;
  return firt_refuse("%s is %s, but must be f16, bf16, f32, e4m3 or e5m2", name, firt_dtype_name(dtype));
}

firt_status firt_check_quantised(firt_quantised *q, firt_named x, firt_kv_format format, bool heads_first) {
  const firt_kv_tensors *cache = &q->cache;
  FIRT_TRY(firt_view_kv(*cache, format, heads_first, &q->view));
  const firt_kv_encoding *e = &q->view.encoding;
  if (!format) FIRT_TRY(check_stored(cache->name, e->dtype));
  if (cache->scales) FIRT_TRY(firt_check_writable(cache->scales_name, cache->scales));
  if (cache->rope) FIRT_TRY(firt_check_writable("k_rope", cache->rope));
  if (cache->rope) FIRT_TRY(check_stored("k_rope", e->tail_dtype));
  int channels = e->channels + e->tail;
  if (firt_channels_of(x.tensor) != channels)
    return firt_refuse("%s has heads of %" PRId64 " channels, but %s%s holds %d", x.name,
                       firt_channels_of(x.tensor), cache->name,
                       cache->rope ? " with k_rope"
                       : format    ? " in this kv_format"
                                   : "",
                       channels);
  if ((e->channels | e->tail) % FIRT_QUANTISED_CHANNELS || channels > MOST_CHANNELS)
    return firt_refuse(
        "%s has heads of %d channels, but with these options they must be multiples of %d, up to %d",
        e->tail % FIRT_QUANTISED_CHANNELS ? "k_rope" : cache->name,
        e->tail % FIRT_QUANTISED_CHANNELS ? e->tail : e->channels, FIRT_QUANTISED_CHANNELS, MOST_CHANNELS);
  return check_head_scales(q->head_scales, x);
}

// Wider formats have range to spare, so their blocks are scaled to 1.
static float largest_of(firt_dtype dtype) {
  return dtype == FIRT_E2M1 ? 6 : dtype == FIRT_E4M3 ? 448 : dtype == FIRT_E5M2 ? 57344 : 1;
}

static int64_t head_step(const firt_tensor *scales) {
  return scales && firt_tensor_count(scales) > 1 ? scales->layout.strides[0] : 0;
}

// The reference

static void store_value(const firt_kv_part *part, char *row, firt_dtype dtype, int channel, float x) {
  if (dtype != FIRT_E2M1) {
    firt_store(dtype, row + channel * part->element, 0, x);
    return;
  }
  unsigned char *byte = (unsigned char *)row + channel / 2 * part->element;
  *byte = (unsigned char)(channel % 2 ? *byte | firt_encode_e2m1(x) << 4 : firt_encode_e2m1(x));
}

// Returns the scale as it was stored.
static float store_scale(const firt_kv_encoding *e, char *to, const float *block) {
  float magnitude = 0;
  for (int i = 0; i < e->block; i++)
    magnitude = isnan(block[i]) || fabsf(block[i]) > magnitude ? fabsf(block[i]) : magnitude;
  firt_store(e->scale_dtype, to, 0,
             firt_block_scale(magnitude, largest_of(e->dtype), e->scale_dtype == FIRT_E8M0,
                              e->scale_dtype == FIRT_E4M3));
  return (float)firt_load(e->scale_dtype, to, 0);
}

static void store_row(const firt_kv_view *view, int64_t page, int64_t token, int64_t head, const float *x) {
  const firt_kv_encoding *e = &view->encoding;
  float scale = 1;
  for (int c = 0; c < e->channels; c++) {
    if (e->block && c % e->block == 0)
      scale = store_scale(
          e, firt_kv_row(&view->scales, page, token, head) + c / e->block * view->scales.element, x + c);
    store_value(&view->values, firt_kv_row(&view->values, page, token, head), e->dtype, c, x[c] / scale);
  }
  for (int c = 0; c < e->tail; c++)
    store_value(&view->tail, firt_kv_row(&view->tail, page, token, head), e->tail_dtype, c,
                x[e->channels + c]);
}

void firt_quantise_reference(const firt_quantised *q, const int64_t *slots, int64_t page) {
  if (!q->from) return;
  const firt_layout *layout = &q->from->layout;
  const firt_tensor *scales = q->head_scales.tensor;
  float x[MOST_CHANNELS] = {0};
  for (int64_t token = 0; token < layout->shape[0]; token++)
    for (int64_t head = 0; slots[token] >= 0 && head < layout->shape[1]; head++) {
      float scale = scales ? ((const float *)scales->data)[head * head_step(scales)] : (float)q->scale;
      int64_t first = token * layout->strides[0] + head * layout->strides[1];
      for (int c = 0; c < layout->shape[2]; c++)
        x[c] = (float)firt_load(layout->dtype, q->from->data, first + c * layout->strides[2]) / scale;
      store_row(&q->view, slots[token] / page, slots[token] % page, head, x);
    }
}

// The launch

static firt_heads heads_of(firt_kv_part part) {
  return (firt_heads){part.data, part.page, part.token, part.head, part.element};
}

static bool is_aligned(const firt_kv_view *view) {
  const firt_kv_part *v = &view->values;
  uint64_t vector =
      (uint64_t)firt_min(FIRT_WIDE, FIRT_QUANTISED_CHANNELS * firt_kv_bits(view->encoding.dtype) / 8);
  return v->element == firt_dtype_size(view->encoding.dtype) &&
         ((uintptr_t)v->data | (uint64_t)(v->page | v->token | v->head)) % vector == 0;
}

firt_status firt_launch_quantise(firt_op *op, const firt_quantised *q, const firt_paging *paging) {
  if (!q->from || firt_tensor_count(q->from) == 0) return FIRT_OK;
  const firt_layout *layout = &q->from->layout;
  const firt_kv_encoding *e = &q->view.encoding;
  const firt_tensor *scales = q->head_scales.tensor;
  int64_t size = firt_dtype_size(layout->dtype);
  firt_quantise_arguments arguments = {.from = {q->from->data, 0, layout->strides[0] * size,
                                                layout->strides[1] * size, layout->strides[2] * size},
                                       .values = heads_of(q->view.values),
                                       .scales = heads_of(q->view.scales),
                                       .tail = heads_of(q->view.tail),
                                       .paging = *paging,
                                       .tokens = layout->shape[0],
                                       .heads = firt_divisor_of(layout->shape[1]),
                                       .channels = e->channels,
                                       .block = e->block,
                                       .is_aligned = is_aligned(&q->view),
                                       .largest = largest_of(e->dtype),
                                       .scale = (float)q->scale,
                                       .head_scales = scales ? (const float *)scales->data : NULL,
                                       .head_step = head_step(scales)};
  int threads = (int)layout->shape[2] / FIRT_QUANTISED_CHANNELS, rows = FIRT_THREADS / threads;
  firt_launch_config launch = {
      FIRT_STUB("layers/quantise.cuh"), &arguments,         .items = layout->shape[0] * layout->shape[1],
      .items_per_block = rows,          .block_x = threads, .block_y = rows};
  firt_kernel_name name = firt_instance("quantise_kv<%s, %d, %s, %s, %s>", firt_element_type(layout->dtype),
                                        FIRT_VECTOR_WIDTH(layout->dtype, q->from), firt_kv_type(e->dtype),
                                        firt_kv_type(e->scale_dtype), firt_kv_type(e->tail_dtype));
  return firt_op_launch(op, name.text, &launch);
}
