#include "ops/attention/cache.h"

#include <inttypes.h>

#include "base/error.h"
#include "core/core.h"
#include "ops/attention/fields.h"
#include "ops/op.h"

enum { CHANNEL_STEP = 8, MOST_CHANNELS = 1 << 20 };

// A format that packs a token into `bytes`. Its values come first, and the offsets say where the rest is.
typedef struct packing {
  int bytes;
  firt_kv_encoding encoding;
  int scales_at, tail_at;
  bool scales_follow_page; // a page has all its tokens' first `scales_at` bytes, and then all their others
} packing;

static const packing PACKINGS[] = {
    [FIRT_KV_DEEPSEEK_V3_2] = {656, {FIRT_E4M3, FIRT_F32, FIRT_BF16, 512, 64, 128}, 512, .tail_at = 528},
    [FIRT_KV_DEEPSEEK_V4] = {584, {FIRT_E4M3, FIRT_E8M0, FIRT_BF16, 448, 64, 64}, 576, 448, true},
    [FIRT_KV_DEEPSEEK_V4_1] = {528, {FIRT_E4M3, FIRT_E8M0, .channels = 512, .block = 32}, .scales_at = 512},
    [FIRT_KV_DEEPSEEK_V4_1_FP4] = {288,
                                   {FIRT_E2M1, FIRT_E4M3, .channels = 512, .block = 16},
                                   .scales_at = 256},
};

static firt_kv_part part_of(const firt_tensor *tensor, bool heads_first) {
  int page = tensor->layout.dims - 4; // ragged KV lacks that dimension
  return (firt_kv_part){tensor->data, firt_byte_stride(tensor, page),
                        firt_byte_stride(tensor, page + 1 + heads_first),
                        firt_byte_stride(tensor, page + 2 - heads_first), firt_byte_stride(tensor, page + 3)};
}

firt_status firt_check_beside(firt_named x, firt_named cache) {
  FIRT_TRY(firt_check_handle(x.name, x.tensor, FIRT_TENSOR));
  FIRT_TRY(firt_check_same_device(x, cache));
  const firt_layout *own = &x.tensor->layout, *other = &cache.tensor->layout;
  bool alike = own->dims == other->dims;
  for (int dim = 0; alike && dim < own->dims - 1; dim++) alike = own->shape[dim] == other->shape[dim];
  if (alike) return FIRT_OK;
  return firt_refuse("%s is %s and %s is %s, but only their last sizes may differ", x.name, FIRT_SHAPE(own),
                     cache.name, FIRT_SHAPE(other));
}

static firt_status view_scales(const firt_kv_tensors *t, bool heads_first, firt_kv_view *view) {
  FIRT_TRY(firt_check_beside((firt_named){t->scales_name, t->scales}, (firt_named){t->name, t->values}));
  firt_dtype dtype = t->scales->layout.dtype;
  if (dtype != FIRT_F32 && dtype != FIRT_E4M3 && dtype != FIRT_E8M0)
    return firt_refuse("%s is %s, but must be f32, e4m3 or e8m0", t->scales_name, firt_dtype_name(dtype));
  int64_t blocks = firt_channels_of(t->scales), channels = view->encoding.channels;
  if (blocks < 1 || channels < 1 || channels % (blocks * CHANNEL_STEP))
    return firt_refuse("%s is %s, but its last size must cut the %" PRId64 " channels of %s into blocks of a "
                       "multiple of %d",
                       t->scales_name, FIRT_SHAPE(&t->scales->layout), channels, t->name, CHANNEL_STEP);
  view->encoding.scale_dtype = dtype;
  view->encoding.block = (int)(channels / blocks);
  view->scales = part_of(t->scales, heads_first);
  return FIRT_OK;
}

int firt_kv_alignment(firt_kv_format format, int64_t page) {
  return PACKINGS[format].bytes * page % 16 ? 8 : 16;
}

static firt_status view_packed(const firt_kv_tensors *t, const char *format, const packing *packing,
                               bool heads_first, firt_kv_view *view) {
  const firt_layout *layout = &t->values->layout;
  if (t->scales || t->rope)
    return firt_refuse("%s is given, but kv_format '%s' keeps it in %s",
                       t->scales ? t->scales_name : "k_rope", format, t->name);
  if (layout->dims != 4 || layout->shape[heads_first ? 1 : 2] != 1 ||
      firt_channels_of(t->values) != packing->bytes)
    return firt_refuse("%s is %s, but kv_format '%s' has %d bytes for a token, in [pages, %s, %d]", t->name,
                       FIRT_SHAPE(&t->values->layout), format, packing->bytes,
                       heads_first ? "1, page" : "page, 1", packing->bytes);
  int64_t page = layout->shape[heads_first ? 2 : 1];
  firt_kv_part bytes = view->values;
  int alignment = firt_kv_alignment((firt_kv_format)(packing - PACKINGS), page);
  if (bytes.element != 1 || (packing->scales_follow_page && page > 1 && bytes.token != packing->bytes) ||
      ((uintptr_t)bytes.data | (uint64_t)bytes.page |
       (packing->scales_follow_page ? 0 : (uint64_t)bytes.token)) %
          (uint64_t)alignment)
    return firt_refuse(
        "%s has gaps or is misaligned, but kv_format '%s' needs dense %s that start at multiples of "
        "%d bytes",
        t->name, format, packing->scales_follow_page ? "pages" : "tokens", alignment);
  *view = (firt_kv_view){packing->encoding, bytes, bytes, bytes};
  view->scales.element = firt_dtype_size(packing->encoding.scale_dtype);
  view->tail.element = firt_dtype_size(FIRT_BF16);
  if (packing->scales_follow_page) {
    view->values.token = view->tail.token = packing->scales_at;
    view->scales.token = packing->bytes - packing->scales_at;
  }
  if (!bytes.data) return FIRT_OK; // there are no pages
  view->scales.data += packing->scales_at * (packing->scales_follow_page ? page : 1);
  view->tail.data += packing->tail_at;
  return FIRT_OK;
}

firt_status firt_view_kv(firt_kv_tensors t, firt_kv_format format, bool heads_first, firt_kv_view *view) {
  firt_dtype dtype = t.values->layout.dtype;
  int64_t size = firt_min(firt_channels_of(t.values), MOST_CHANNELS);
  *view = (firt_kv_view){{dtype, .channels = (int)size}, .values = part_of(t.values, heads_first)};
  if ((unsigned)format >= FIRT_COUNT(PACKINGS))
    return firt_refuse("kv_format is %d, which is no firt_kv_format", (int)format);
  const char *name = format ? firt_fields[FIRT_FIELD_KV_FORMAT].words[format - 1] : NULL;
  if (format && dtype != FIRT_U8)
    return firt_refuse("%s is %s, but kv_format '%s' needs u8", t.name, firt_dtype_name(dtype), name);
  if (!format && dtype == FIRT_U8) return firt_refuse("%s is u8, which needs a kv_format", t.name);
  if (firt_is_packed(format)) return view_packed(&t, name, &PACKINGS[format], heads_first, view);
  if (format && !t.scales)
    return firt_refuse("%s is missing, but kv_format '%s' needs it", t.scales_name, name);
  if (format) view->encoding.channels *= 2;
  if (t.scales) FIRT_TRY(view_scales(&t, heads_first, view));
  if (!t.rope) return FIRT_OK;
  FIRT_TRY(firt_check_beside((firt_named){"k_rope", t.rope}, (firt_named){t.name, t.values}));
  view->encoding.tail_dtype = t.rope->layout.dtype;
  view->encoding.tail = (int)firt_min(firt_channels_of(t.rope), MOST_CHANNELS);
  view->tail = part_of(t.rope, heads_first);
  return FIRT_OK;
}

const char *firt_kv_type(firt_dtype dtype) {
  return dtype == FIRT_E2M1 ? "format::e2m1" : firt_element_type(dtype ? dtype : FIRT_F16);
}

int firt_kv_bytes(const firt_kv_encoding *e, int channels) {
  int tail = channels > e->channels ? channels - e->channels : 0;
  return (channels - tail) * firt_kv_bits(e->dtype) / 8 + (tail ? tail * firt_dtype_size(e->tail_dtype) : 0) +
         (e->block ? (channels - tail) / e->block * firt_dtype_size(e->scale_dtype) : 0);
}

static double load_value(firt_dtype dtype, const char *row, int64_t step, int channel) {
  static const double E2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (dtype != FIRT_E2M1) return firt_load(dtype, row + channel * step, 0);
  unsigned code = (unsigned char)row[channel / 2 * step] >> channel % 2 * 4;
  return code & 8 ? -E2M1[code & 7] : E2M1[code & 7];
}

void firt_kv_load(const firt_kv_view *view, int64_t page, int64_t token, int64_t head, int count,
                  double *values) {
  const firt_kv_encoding *e = &view->encoding;
  const char *row = firt_kv_row(&view->values, page, token, head);
  for (int c = 0; c < count && c < e->channels; c++) {
    values[c] = load_value(e->dtype, row, view->values.element, c);
    if (e->block)
      values[c] *= load_value(e->scale_dtype, firt_kv_row(&view->scales, page, token, head),
                              view->scales.element, c / e->block);
  }
  for (int c = e->channels; c < count; c++)
    values[c] = load_value(e->tail_dtype, firt_kv_row(&view->tail, page, token, head), view->tail.element,
                           c - e->channels);
}
