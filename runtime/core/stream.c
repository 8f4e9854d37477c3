#include "core/device.h"
#include "core/error.h"
#include "core/order.h"

pthread_mutex_t firt_order_lock = PTHREAD_MUTEX_INITIALIZER;

// It may run under the lock, when storage forgets a stream. The driver lets queued work finish.
static void destroy_stream(firt_object *object) {
  firt_stream *stream = (firt_stream *)object;
  firt_scope scope;
  if (!stream->handle || firt_device_enter(stream->device, &scope) != FIRT_OK) return;
  if (stream->marker) firt_cuda.cuEventDestroy(stream->marker);
  firt_cuda.cuStreamDestroy(stream->handle);
  firt_device_leave(scope);
}

static firt_status open_stream(firt_stream *stream, int priority) {
  int least, greatest; // a greater priority is a smaller number
  FIRT_TRY(FIRT_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
  if (priority > least) priority = least;
  if (priority < greatest) priority = greatest;
  FIRT_TRY(FIRT_CUDA(cuStreamCreateWithPriority, &stream->handle, CU_STREAM_NON_BLOCKING, priority));
  return FIRT_CUDA(cuEventCreate, &stream->marker, CU_EVENT_DISABLE_TIMING);
}

firt_status firt_stream_create(firt_device device, int priority, firt_stream **stream) {
  FIRT_REQUIRE(stream);
  firt_stream *made = firt_object_new(FIRT_STREAM, sizeof *made, destroy_stream);
  if (!made) return FIRT_OUT_OF_MEMORY;
  made->device = device;
  firt_status status = FIRT_OK;
  if (device != FIRT_CPU) FIRT_ON_DEVICE(status, device, open_stream(made, priority));
  if (status == FIRT_OK)
    *stream = made;
  else
    firt_release(made);
  return status;
}

void firt_stream_release(firt_stream *stream) {
  if (!firt_end_handle(stream, FIRT_STREAM)) return;
  pthread_mutex_lock(&firt_order_lock);
  const firt_capture *capture = stream->capture;
  bool began_capture = capture && capture->origin == stream;
  stream->retired = true;
  pthread_mutex_unlock(&firt_order_lock);
  if (began_capture) firt_capture_end(stream, NULL);
  firt_release(stream);
}

firt_device firt_stream_device(const firt_stream *stream) { return stream ? stream->device : FIRT_CPU; }

CUstream firt_stream_handle(const firt_stream *stream) { return stream ? stream->handle : NULL; }

bool firt_stream_is_capturing(const firt_stream *stream) { return stream && stream->capture; }

bool firt_stream_was_capturing(const firt_stream *stream) { return stream && stream->capture; }

firt_status firt_stream_check(const firt_stream *stream, firt_device device) {
  if (!stream) return firt_refuse("stream is NULL, but work on %s needs one", firt_device_name(device));
  if (stream->device != device)
    return firt_refuse("stream is on %s, but the work is on %s", firt_device_name(stream->device),
                       firt_device_name(device));
  return FIRT_OK;
}

firt_status firt_stream_sync(firt_stream *stream) {
  FIRT_REQUIRE(stream);
  if (stream->capture) return firt_refuse("cannot wait for a stream during its capture, which runs nothing");
  if (stream->device == FIRT_CPU) return FIRT_OK;
  firt_status status;
  FIRT_ON_DEVICE(status, stream->device, FIRT_CUDA(cuStreamSynchronize, stream->handle));
  return status;
}

firt_status firt_stream_mark(firt_stream *stream) {
  if (stream->capture) return FIRT_OK;
  firt_status status;
  FIRT_ON_DEVICE(status, stream->device, FIRT_CUDA(cuEventRecord, stream->marker, stream->handle));
  return status;
}

static firt_status mark_and_wait(firt_stream *stream, CUstream waiter) {
  FIRT_TRY(firt_stream_mark(stream));
  return FIRT_CUDA(cuStreamWaitEvent, waiter, stream->marker, 0);
}

firt_status firt_stream_follow(firt_stream *stream, CUstream waiter) {
  if (stream->handle == waiter) return FIRT_OK;
  firt_status status;
  FIRT_ON_DEVICE(status, stream->device, mark_and_wait(stream, waiter));
  return status;
}

bool firt_stream_is_spent(const firt_stream *stream) {
  firt_scope scope;
  if (!stream->retired || stream->capture || firt_device_enter(stream->device, &scope) != FIRT_OK)
    return false;
  bool idle = firt_cuda.cuStreamQuery(stream->handle) == CUDA_SUCCESS;
  firt_device_leave(scope);
  return idle;
}
