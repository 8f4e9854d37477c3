#include "ops/list.h"

#include <string.h>

firt_status firt_check_list(firt_named list, firt_list_kind kind, firt_named user) {
  FIRT_TRY(firt_check_handle(list.name, list.tensor, FIRT_TENSOR));
  bool are_numbers = kind == FIRT_NUMBERS, has_rows = kind == FIRT_POSITIONS;
  FIRT_TRY(firt_check_dtype(list.name, list.tensor, are_numbers ? FIRT_F32 : FIRT_I32,
                            are_numbers ? FIRT_F64 : FIRT_I64));
  const firt_layout *layout = &list.tensor->layout;
  if (layout->dims != 1 && !(has_rows && layout->dims == 2 && layout->shape[0] == FIRT_POSITION_ROWS))
    return firt_refuse("%s has shape %s, but must have 1 dimension%s", list.name, FIRT_SHAPE(layout),
                       has_rows ? ", or with mrope_section be [3, tokens]" : "");
  return layout->device == FIRT_CPU ? FIRT_OK : firt_check_same_device(list, user);
}

static int64_t offset_of(const firt_layout *layout, int64_t i) {
  if (layout->dims == 1) return i * layout->strides[0];
  return i / layout->shape[1] * layout->strides[0] + i % layout->shape[1] * layout->strides[1];
}

int64_t firt_index_at(const firt_tensor *indices, int64_t i) {
  const void *data = indices->data;
  int64_t at = offset_of(&indices->layout, i);
  return indices->layout.dtype == FIRT_I64 ? ((const int64_t *)data)[at] : ((const int32_t *)data)[at];
}

static firt_table table_at(const char *data, const firt_layout *layout) {
  int last = layout->dims - 1, size = firt_dtype_size(layout->dtype);
  return (firt_table){.data = data,
                      .step = layout->strides[last] * size,
                      .along = last ? layout->strides[0] * size : 0,
                      .count = layout->shape[last],
                      .width = last ? layout->shape[0] : 0,
                      .wide = size == sizeof(int64_t)};
}

firt_table firt_table_of(const firt_tensor *list) {
  return list ? table_at(list->data, &list->layout) : (firt_table){0};
}

firt_status firt_upload_list(firt_op *op, const void *data, const firt_layout *layout, firt_table *table) {
  int64_t size = firt_dtype_size(layout->dtype), last = layout->shape[layout->dims - 1];
  int64_t count = layout->dims > 1 ? layout->shape[0] * last : last;
  firt_tensor *sent = NULL;
  firt_staging *staging = NULL;
  FIRT_TRY(firt_op_scratch(op, layout->dtype, count, false, &sent));
  FIRT_TRY(firt_staging_acquire(op->device, (size_t)(count * size), &staging));
  char *to = firt_staging_data(staging);
  int64_t run = layout->strides[layout->dims - 1] == 1 ? last : 1; // entries that are neighbours
  for (int64_t i = 0; i < count; i += run)
    memcpy(to + i * size, (const char *)data + offset_of(layout, i) * size, (size_t)(run * size));
  firt_layout dense = *layout;
  dense.strides[0] = last;
  dense.strides[layout->dims - 1] = 1;
  *table = table_at(sent->data, &dense);
  return firt_staging_send(staging, (size_t)(count * size), sent, op->stream);
}

firt_status firt_list_for_kernel(firt_op *op, const firt_tensor *list, firt_table *table) {
  if (list && list->layout.device == FIRT_CPU) return firt_upload_list(op, list->data, &list->layout, table);
  if (list) *table = firt_table_of(list);
  return FIRT_OK;
}
