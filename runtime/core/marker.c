// How one stream, or the host, waits for the work of another: through an event that is recorded only when
// someone needs it. Recording after each op would be simpler, and would double the cost of a launch.
#include "core/device.h"
#include "core/error.h"
#include "core/order.h"

static firt_time now = 1;
static firt_time synced_at[FIRT_MAX_GPUS];

firt_time firt_now(void) { return now; }

firt_time firt_tick(void) { return now++; }

void firt_note_sync(firt_device device, firt_time time) {
  if (time > synced_at[device]) synced_at[device] = time;
}

// The host may have destroyed it, and may even have a new one with the same handle.
static bool is_gone(const firt_stream *stream) { return stream->adopted && stream->retired; }

bool firt_stream_is_open(const firt_stream *stream) {
  return !stream->capture && !is_gone(stream) && !firt_stream_host_capture(stream).open;
}

bool firt_stream_is_hidden(const firt_stream *stream, firt_time time) {
  return time > stream->marked_at && time > synced_at[stream->device] && !firt_stream_is_open(stream);
}

firt_status firt_stream_mark(firt_stream *stream) {
  if (!firt_stream_is_open(stream)) return FIRT_OK;
  firt_status status;
  FIRT_ON_DEVICE(status, stream->device, FIRT_CUDA(cuEventRecord, stream->marker, firt_stream_proxy(stream)));
  if (status == FIRT_OK) stream->marked_at = firt_tick();
  return status;
}

static firt_status cover(firt_stream *stream, firt_time time) {
  if (!firt_stream_is_hidden(stream, time)) return firt_stream_mark(stream);
  return firt_refuse("this must wait for earlier work on a stream that the host %s; call firt_stream_sync or "
                     "firt_device_sync outside the capture",
                     is_gone(stream) ? "released during its capture" : "is now capturing");
}

bool firt_stream_is(const firt_stream *stream, CUstream handle) {
  return stream->handle == handle && !firt_stream_is_foreign(stream);
}

firt_status firt_stream_follow(firt_stream *stream, firt_time time, CUstream waiter) {
  if (firt_stream_is(stream, waiter) && (!is_gone(stream) || firt_stream_is_hidden(stream, time)))
    return FIRT_OK;
  FIRT_TRY(cover(stream, time));
  if (!stream->marked_at) return FIRT_OK;
  firt_status status;
  FIRT_ON_DEVICE(status, stream->device, FIRT_CUDA(cuStreamWaitEvent, waiter, stream->marker, 0));
  return status;
}

firt_status firt_stream_await(firt_stream *stream, firt_time time) {
  FIRT_TRY(cover(stream, time));
  if (!stream->marked_at) return FIRT_OK;
  firt_retain(stream);
  pthread_mutex_unlock(&firt_order_lock);
  firt_status status;
  FIRT_ON_DEVICE(status, stream->device, FIRT_CUDA(cuEventSynchronize, stream->marker));
  firt_release(stream);
  pthread_mutex_lock(&firt_order_lock);
  return status;
}

// Work that failed is over too.
bool firt_user_is_done(firt_user *user) {
  const firt_stream *stream = user->stream;
  if (user->done) return firt_cuda.cuEventQuery(user->done) != CUDA_ERROR_NOT_READY;
  if (!firt_stream_is_open(stream))
    return !firt_stream_is_hidden(stream, user->time) &&
           (!stream->marked_at || firt_cuda.cuEventQuery(stream->marker) != CUDA_ERROR_NOT_READY);
  if (firt_cuda.cuStreamQuery(firt_stream_proxy(stream)) != CUDA_ERROR_NOT_READY) return true;
  // A stream that is always busy would never be seen idle.
  if (!stream->retired && firt_cuda.cuEventCreate(&user->done, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS)
    firt_cuda.cuEventRecord(user->done, firt_stream_proxy(stream));
  return false;
}
