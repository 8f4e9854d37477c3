#include "core/queue.h"

#include "core/error.h"
#include "core/order.h"

static firt_status declare(firt_stream *stream, const firt_use *uses, int count) {
  bool capturing = stream->capture != NULL;
  for (int i = 0; i < count; i++) {
    if (!uses[i].tensor) continue;
    firt_storage *storage = uses[i].tensor->storage;
    if (storage->device != stream->device) return firt_stream_check(stream, storage->device);
    if (storage->device == FIRT_CPU) continue;
    FIRT_TRY(capturing ? firt_capture_use(stream, storage, uses[i].written)
                       : firt_storage_use(storage, stream, uses[i].written));
  }
  return FIRT_OK;
}

// One uncontended lock for the whole launch costs less than one for each tensor would.
firt_status firt_queue_uses(firt_stream *stream, const firt_use *uses, int count) {
  if (!stream) return firt_refuse("stream is NULL, but work on a GPU needs one");
  pthread_mutex_lock(&firt_order_lock);
  firt_status status = declare(stream, uses, count);
  pthread_mutex_unlock(&firt_order_lock);
  return status;
}

firt_status firt_queue_host_op(firt_stream *stream, firt_host_op *op, const void *arguments, size_t size,
                               void *const *objects, int count) {
  if (!firt_stream_is_capturing(stream)) return op(arguments);
  pthread_mutex_lock(&firt_order_lock);
  const firt_capture *capture = stream->capture;
  firt_status status = firt_graph_add_host_op(capture->graph, op, arguments, size, objects, count);
  pthread_mutex_unlock(&firt_order_lock);
  return status;
}

void firt_tensor_serialize(firt_tensor *tensor) {
  pthread_mutex_lock(&firt_order_lock);
  tensor->storage->serialized = true;
  pthread_mutex_unlock(&firt_order_lock);
}
