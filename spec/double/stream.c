// Streams and events.
#include <time.h>

#include "inside.h"

enum { GREATEST_PRIORITY = -5 };

struct CUevent_st {
  double_handle handle;
  bool timed, recorded;
  double milliseconds; // the host's, when it was recorded
  vector_clock clock;
  CUgraph capture;
};

static const vector_clock the_start;

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
  ENTER();
  *leastPriority = 0;
  *greatestPriority = GREATEST_PRIORITY;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority) {
  ENTER();
  if (flags != CU_STREAM_NON_BLOCKING)
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a blocking stream would wait for the host's own work");
  *phStream = double_new_handle("stream", sizeof(struct CUstream_st));
  firt_double.last_priority = priority;
  firt_double.streams++;
  return CUDA_SUCCESS;
}

static CUresult check_running(CUstream stream, const char *call) {
  TRY(double_check_own_handle(stream, "stream"));
  return stream->capture ? double_spoil_capture(stream->capture, call) : CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  ENTER();
  TRY(check_running(hStream, __func__));
  hStream->handle.destroyed = true;
  double_clock_clear(&hStream->clock);
  firt_double.streams--;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream) {
  ENTER();
  TRY(check_running(hStream, __func__));
  return double_clock_covers(&the_start, &hStream->clock) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  ENTER();
  TRY(check_running(hStream, __func__));
  firt_double.syncs++;
  double_run_until(&hStream->clock);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
  ENTER();
  TRY(double_check_own_handle(hStream, "stream"));
  TRY(double_check_handle(hEvent, "event"));
  if (Flags != 0 || !hEvent->recorded)
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a wait with flags, or for an event never recorded");
  firt_double.waits++;
  if (hEvent->capture) return double_join_capture(hStream, hEvent->capture, &hEvent->clock);
  if (hStream->capture) return double_spoil_capture(hStream->capture, "a wait for work outside it");
  double_clock_merge(&hStream->clock, &hEvent->clock);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
  ENTER();
  *phEvent = double_new_handle("event", sizeof(struct CUevent_st));
  (*phEvent)->timed = !(Flags & CU_EVENT_DISABLE_TIMING);
  firt_double.events++;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  ENTER();
  TRY(double_check_own_handle(hEvent, "event"));
  hEvent->handle.destroyed = true;
  double_clock_clear(&hEvent->clock);
  firt_double.events--;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  ENTER();
  TRY(double_check_own_handle(hEvent, "event"));
  TRY(double_check_own_handle(hStream, "stream"));
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  hEvent->milliseconds = 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
  hEvent->recorded = true;
  hEvent->capture = hStream->capture;
  double_clock_clear(&hEvent->clock);
  double_clock_merge(&hEvent->clock, hStream->capture ? &hStream->captured_clock : &hStream->clock);
  return CUDA_SUCCESS;
}

static CUresult query(CUevent event) {
  TRY(double_check_handle(event, "event"));
  if (event->capture) return double_spoil_capture(event->capture, "a query of one of its events");
  return double_clock_covers(&the_start, &event->clock) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventQuery(CUevent hEvent) {
  ENTER();
  return query(hEvent);
}

CUresult cuEventSynchronize(CUevent hEvent) {
  ENTER();
  firt_double.syncs++;
  CUresult result = query(hEvent);
  if (result != CUDA_ERROR_NOT_READY) return result;
  double_run_until(&hEvent->clock);
  return CUDA_SUCCESS;
}

// Only the first version, which every driver has.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
  ENTER();
  TRY(query(hStart));
  TRY(query(hEnd));
  if (!hStart->timed || !hEnd->timed || !hStart->recorded || !hEnd->recorded)
    return double_reject(CUDA_ERROR_INVALID_HANDLE, "an event has no time");
  *pMilliseconds = (float)(hEnd->milliseconds - hStart->milliseconds);
  return CUDA_SUCCESS;
}
