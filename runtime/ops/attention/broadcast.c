#include "ops/attention/broadcast.h"

#include <stdio.h>

#include "attention/scheduler/scheduler.h"
#include "ops/op.h"

enum { REQUEST, HEAD, QUERY, KEY, DIMS };

static int size_of(const firt_tensor *tensor, int dim) {
  dim -= DIMS - tensor->layout.dims;
  return dim < 0 ? 1 : (int)firt_min(tensor->layout.shape[dim], INT32_MAX);
}

firt_broadcast firt_view_broadcast(const firt_tensor *tensor) {
  const firt_layout *layout = &tensor->layout;
  int64_t size = firt_dtype_size(layout->dtype), strides[DIMS] = {0}, begin = 0, end = size;
  for (int dim = 0; dim < layout->dims; dim++) {
    if (layout->shape[dim] <= 1) continue;
    int64_t stride = strides[dim + DIMS - layout->dims] = layout->strides[dim] * size;
    *(stride < 0 ? &begin : &end) += (layout->shape[dim] - 1) * stride;
  }
  bool is_empty = firt_tensor_count(tensor) == 0;
  return (firt_broadcast){.data = tensor->data,
                          .begin = is_empty ? NULL : tensor->data + begin,
                          .end = is_empty ? NULL : tensor->data + end,
                          .request = strides[REQUEST],
                          .head = strides[HEAD],
                          .query = strides[QUERY],
                          .key = strides[KEY],
                          .requests = size_of(tensor, REQUEST),
                          .q_len = size_of(tensor, QUERY),
                          .kv_len = size_of(tensor, KEY)};
}

bool firt_broadcasts(const firt_tensor *tensor, firt_scores_shape to) {
  if (tensor->layout.dims > DIMS || (size_of(tensor, HEAD) != 1 && size_of(tensor, HEAD) != to.heads))
    return false;
  firt_broadcast view = firt_view_broadcast(tensor);
  return firt_broadcast_fits(&view, to.requests, to.q_len, to.kv_len);
}

firt_scores_text firt_format_scores(firt_scores_shape shape) {
  firt_scores_text said;
  bool differ = shape.q_len == FIRT_MIXED_LENGTHS || shape.kv_len == FIRT_MIXED_LENGTHS;
  if (shape.q_len == FIRT_ANY_LENGTH)
    snprintf(said.text, sizeof said.text, "[batch, %d, Lq, Lk]", shape.heads);
  else
    snprintf(said.text, sizeof said.text, "[%d, %d, %d, %d], which is [batch, Hq, Lq, Lk]%s", shape.requests,
             shape.heads, shape.q_len < 0 ? 1 : shape.q_len, shape.kv_len < 0 ? 1 : shape.kv_len,
             differ ? " with 1 for a length in which the requests differ" : "");
  return said;
}

// `tensor` may be NULL.
static firt_status check_broadcast(const char *name, const firt_tensor *tensor, firt_scores_shape to) {
  if (!tensor || firt_broadcasts(tensor, to)) return FIRT_OK;
  return firt_refuse("%s is %s, but must broadcast to %s", name, FIRT_SHAPE(&tensor->layout),
                     firt_format_scores(to).text);
}

static firt_status check_per_score(const char *name, const firt_tensor *tensor, firt_device device,
                                   int heads) {
  FIRT_TRY(firt_check_device(name, tensor, "q", device));
  return check_broadcast(name, tensor, (firt_scores_shape){.heads = heads, .q_len = FIRT_ANY_LENGTH});
}

firt_status firt_check_bias(const firt_tensor *bias, firt_dtype planned, firt_device device, int heads) {
  FIRT_TRY(firt_check_handle("bias", bias, FIRT_TENSOR));
  firt_dtype dtype = bias->layout.dtype;
  if (!firt_is_floating(dtype))
    return firt_refuse("bias is %s, but must be a float tensor; booleans go in mask", firt_dtype_name(dtype));
  if (planned && dtype != planned)
    return firt_refuse("bias is %s, but the plan is for %s", firt_dtype_name(dtype),
                       firt_dtype_name(planned));
  return check_per_score("bias", bias, device, heads);
}

firt_status firt_check_mask(const firt_tensor *mask, firt_device device, int heads) {
  FIRT_TRY(firt_check_handle("mask", mask, FIRT_TENSOR));
  FIRT_TRY(firt_check_dtype("mask", mask, FIRT_BOOL, FIRT_U8));
  return check_per_score("mask", mask, device, heads);
}

firt_status firt_check_scores(const firt_layer *layer, firt_scores_shape shape) {
  FIRT_TRY(check_broadcast("bias", layer->bias, shape));
  const firt_layout *mask = layer->mask ? &layer->mask->layout : NULL;
  if (mask && mask->dims == 3 && mask->shape[0] > 1 && mask->shape[0] == shape.requests &&
      shape.requests == shape.heads)
    return firt_refuse(
        "mask is %s, and its first size could count the requests or the heads: give it four dimensions",
        FIRT_SHAPE(mask));
  return check_broadcast("mask", layer->mask, shape);
}
