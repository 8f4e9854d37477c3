#include "ops/layers/rows.h"

#include <inttypes.h>

#include "core/dtype.h"
#include "jit/kernel.h"
#include "ops/walk.h"

int64_t firt_row_count(const firt_tensor *tensor) {
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < tensor->layout.dims; dim++) rows *= tensor->layout.shape[dim];
  return rows;
}

int64_t firt_channel_count(const firt_tensor *tensor) {
  return tensor->layout.shape[tensor->layout.dims - 1];
}

static int64_t offset_of(const firt_layout *layout, int64_t row, int64_t channel) {
  int64_t offset = channel * layout->strides[layout->dims - 1];
  for (int dim = layout->dims - 2; dim >= 0; row /= layout->shape[dim--])
    offset += row % layout->shape[dim] * layout->strides[dim];
  return offset;
}

double firt_row_load(const firt_tensor *tensor, int64_t row, int64_t channel) {
  return firt_load(tensor->layout.dtype, tensor->data, offset_of(&tensor->layout, row, channel));
}

void firt_row_store(firt_tensor *tensor, int64_t row, int64_t channel, double value) {
  firt_store(tensor->layout.dtype, tensor->data, offset_of(&tensor->layout, row, channel), value);
}

bool firt_rows_are_vectors(const firt_tensor *tensor, int width) {
  if (!tensor) return true;
  const firt_layout *layout = &tensor->layout;
  int last = layout->dims - 1, bytes = width * firt_dtype_size(layout->dtype);
  for (int dim = 0; dim < last; dim++)
    if (layout->shape[dim] > 1 && layout->strides[dim] % width != 0) return false;
  return layout->strides[last] == 1 && layout->shape[last] % width == 0 &&
         (uintptr_t)tensor->data % bytes == 0;
}

// Axes

static bool continues_last_axis(const firt_rows *rows, const firt_tensor *const *tensors, int dim) {
  int last = rows->dims - 1;
  if (last < 0) return false;
  for (int i = 0; i < FIRT_ROW_TENSORS; i++)
    if (tensors[i]->layout.strides[dim] != rows->tensors[i].strides[last] * rows->sizes[last].value)
      return false;
  return true;
}

// With as few axes as the strides allow.
firt_rows firt_rows_of(const firt_tensor *x, const firt_tensor *second, const firt_tensor *out) {
  const firt_tensor *tensors[FIRT_ROW_TENSORS] = {x, second, out};
  firt_rows rows = {.count = firt_row_count(x), .channels = firt_channel_count(x)};
  int last = x->layout.dims - 1;
  for (int i = 0; i < FIRT_ROW_TENSORS; i++)
    rows.tensors[i] =
        (firt_row_tensor){.data = tensors[i]->data, .channel = tensors[i]->layout.strides[last]};
  for (int dim = last - 1; dim >= 0; dim--) {
    int64_t size = x->layout.shape[dim];
    if (size == 1) continue;
    if (continues_last_axis(&rows, tensors, dim)) {
      rows.sizes[rows.dims - 1].value *= size;
      continue;
    }
    for (int i = 0; i < FIRT_ROW_TENSORS; i++)
      rows.tensors[i].strides[rows.dims] = tensors[i]->layout.strides[dim];
    rows.sizes[rows.dims++].value = size;
  }
  for (int axis = 0; axis + 1 < rows.dims; axis++) rows.sizes[axis] = firt_divisor_of(rows.sizes[axis].value);
  return rows;
}

// The launch

firt_divisor firt_slice_rows(firt_row_job *job, int64_t rows, int64_t threads, int most_rows) {
  enum { GROUP = 8 }; // threads whose vectors fill a cache line
  int64_t slices = firt_divide_up(threads, FIRT_THREADS);
  job->lanes = (int)firt_divide_up(threads, slices * GROUP) * GROUP;
  job->rows = (int)firt_min(firt_min(FIRT_THREADS / job->lanes, most_rows), rows);
  job->blocks = firt_divide_up(rows, job->rows) * slices;
  return firt_divisor_of(slices);
}

firt_status firt_launch_rows(const firt_row_job *job, firt_stream *stream) {
  if (job->blocks > INT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED, "the work needs %" PRId64 " blocks, but one launch takes %d",
                     job->blocks, INT32_MAX);
  firt_kernel *kernel = NULL;
  FIRT_TRY(firt_kernel_get(firt_stream_device(stream), job->stub, job->kernel, 0, &kernel));
  FIRT_TRY(firt_queue_uses(stream, job->uses, job->use_count));
  firt_geometry geometry = {.grid = {(unsigned)job->blocks, 1, 1},
                            .block = {(unsigned)job->lanes, (unsigned)job->rows, 1},
                            .pdl = job->pdl};
  return firt_kernel_launch_any(kernel, &geometry, (void *[]){job->arguments}, stream);
}
