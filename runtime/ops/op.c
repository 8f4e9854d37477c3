#include "ops/op.h"

#include <inttypes.h>
#include <string.h>

#include "core/stream.h"
#include "jit/kernel.h"
#include "shared/arguments.h"

firt_status firt_check_stream(const firt_stream *stream, firt_device device) {
  return device == FIRT_CPU ? firt_check_optional("stream", stream, FIRT_STREAM)
                            : firt_stream_check(stream, device);
}

static bool same_shape(const firt_layout *a, const firt_layout *b) {
  return a->dims == b->dims && memcmp(a->shape, b->shape, (size_t)a->dims * sizeof *a->shape) == 0;
}

firt_status firt_check_same_shape(const char *name, const firt_tensor *tensor, const char *other_name,
                                  const firt_tensor *other) {
  const firt_layout *a = &tensor->layout, *b = &other->layout;
  if (same_shape(a, b)) return FIRT_OK;
  return firt_refuse("%s has shape %s, but %s has shape %s; they must be the same", name,
                     firt_format_shape(a->dims, a->shape).text, other_name,
                     firt_format_shape(b->dims, b->shape).text);
}

bool firt_same_view(const firt_tensor *a, const firt_tensor *b) {
  const firt_layout *x = &a->layout, *y = &b->layout;
  if (a->data != b->data || x->device != y->device || x->dtype != y->dtype || !same_shape(x, y)) return false;
  for (int dim = 0; dim < x->dims; dim++)
    if (x->shape[dim] > 1 && x->strides[dim] != y->strides[dim]) return false;
  return true;
}

firt_status firt_create_like(const firt_tensor *like, firt_device device, firt_dtype dtype,
                             firt_stream *stream, firt_tensor **tensor) {
  return firt_tensor_create(device, dtype, like->layout.dims, like->layout.shape, stream, tensor);
}

void firt_settle_result(firt_status status, firt_tensor *result, firt_tensor **callers) {
  if (status == FIRT_OK)
    *callers = result;
  else if (result != *callers)
    firt_tensor_release(result);
}

firt_status firt_launch_job(const firt_job *job, firt_stream *stream) {
  int64_t blocks = (job->items - 1) / job->items_per_block + 1;
  if (blocks > INT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED,
                     "%" PRId64 " items are more than the %" PRId64 " that one launch takes", job->items,
                     INT32_MAX * job->items_per_block);
  firt_kernel *kernel = NULL;
  FIRT_TRY(firt_kernel_get(firt_stream_device(stream), job->stub, job->kernel, 0, &kernel));
  FIRT_TRY(firt_queue_uses(stream, job->uses, job->use_count));
  firt_launch launch = {.grid = (unsigned)blocks, .block = FIRT_THREADS, .pdl = job->pdl};
  return firt_kernel_launch(kernel, &launch, job->arguments, stream);
}
