// Captures and graphs. A graph is a list of work, which a launch queues again.
#include "inside.h"

struct CUgraph_st {
  double_handle handle;
  work *first, *last;
  CUstream origin, members; // while it is being captured
  CUgraph next_open;
  bool spoilt;
};

struct CUgraphExec_st {
  double_handle handle;
  work *first;
  vector_clock last_launch;
};

static CUgraph open_captures;

CUgraph double_open_capture(void) {
  CUgraph capture = open_captures;
  while (capture && capture->handle.device != double_current_device()) capture = capture->next_open;
  return capture;
}

CUresult double_spoil_capture(CUgraph capture, const char *how) {
  capture->spoilt = true;
  return double_fault(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capture was spoilt by %s", how);
}

void double_capture_work(CUstream stream, const work *wanted) {
  CUgraph graph = stream->capture;
  if (wanted->kind != COPY && wanted->kind != SET && wanted->kind != LAUNCH) {
    double_spoil_capture(graph, "an allocation, a free or a host copy, which could not be replayed");
    return;
  }
  work *node = double_copy_work(wanted);
  *(graph->last ? &graph->last->next : &graph->first) = node;
  graph->last = node;
  double_clock_add(&stream->captured_clock, (tick){stream->captured_line, ++stream->captured_line->queued});
}

static void add_member(CUgraph capture, CUstream stream) {
  // A handle, because events may point to it after the capture.
  struct kept_line {
    double_handle handle;
    timeline line;
  } *kept = double_new_handle("timeline", sizeof *kept);
  stream->capture = capture;
  stream->captured_line = &kept->line;
  stream->next_member = capture->members;
  capture->members = stream;
}

CUresult double_join_capture(CUstream stream, CUgraph capture, const vector_clock *clock) {
  if (!capture->origin)
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a wait for an event of an ended capture");
  if (stream->capture && stream->capture != capture)
    return double_spoil_capture(stream->capture, "a wait for another capture");
  if (!stream->capture) add_member(capture, stream);
  double_clock_merge(&stream->captured_clock, clock);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  ENTER();
  TRY(double_check_own_handle(hStream, "stream"));
  if (hStream->capture) return double_fault(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    return double_reject(CUDA_ERROR_NOT_SUPPORTED, "only relaxed captures are modelled");
  CUgraph capture = double_new_handle("graph", sizeof *capture);
  capture->origin = hStream;
  capture->next_open = open_captures;
  open_captures = capture;
  add_member(capture, hStream);
  return CUDA_SUCCESS;
}

static void free_nodes(work **first) {
  while (*first) {
    work *node = *first;
    *first = node->next;
    double_free_work(node);
  }
}

static bool is_joined(CUgraph capture) {
  for (CUstream member = capture->members; member; member = member->next_member)
    if (!double_clock_covers(&capture->origin->captured_clock, &member->captured_clock)) return false;
  return true;
}

static void close_capture(CUgraph capture) {
  for (CUstream member = capture->members; member; member = member->next_member) {
    member->capture = NULL;
    double_clock_clear(&member->captured_clock);
  }
  capture->origin = capture->members = NULL;
  CUgraph *place = &open_captures;
  while (*place != capture) place = &(*place)->next_open;
  *place = capture->next_open;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
  ENTER();
  TRY(double_check_own_handle(hStream, "stream"));
  CUgraph capture = hStream->capture;
  *phGraph = NULL;
  if (!capture || capture->origin != hStream)
    return double_fault(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the stream began no capture");
  if (!is_joined(capture)) double_spoil_capture(capture, "a branch that was not joined");
  close_capture(capture);
  if (capture->spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  firt_double.graphs++;
  *phGraph = capture;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  ENTER();
  TRY(double_check_handle(hGraph, "graph"));
  free_nodes(&hGraph->first);
  hGraph->handle.destroyed = true;
  firt_double.graphs--;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags) {
  ENTER();
  TRY(double_check_own_handle(hGraph, "graph"));
  if (flags != 0) return double_reject(CUDA_ERROR_NOT_SUPPORTED, "flags of graphs are not modelled");
  *phGraphExec = double_new_handle("executable graph", sizeof(struct CUgraphExec_st));
  work **end = &(*phGraphExec)->first;
  for (const work *node = hGraph->first; node; node = node->next) {
    *end = double_copy_work(node);
    end = &(*end)->next;
  }
  firt_double.graphs++;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  ENTER();
  TRY(double_check_own_handle(hGraphExec, "executable graph"));
  TRY(double_check_own_handle(hStream, "stream"));
  if (hStream->capture) return double_spoil_capture(hStream->capture, __func__);
  double_clock_merge(&hStream->clock, &hGraphExec->last_launch);
  for (const work *node = hGraphExec->first; node; node = node->next) TRY(double_submit(hStream, node));
  double_clock_merge(&hGraphExec->last_launch, &hStream->clock);
  firt_double.replays++;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  ENTER();
  TRY(double_check_own_handle(hGraphExec, "executable graph"));
  free_nodes(&hGraphExec->first);
  double_clock_clear(&hGraphExec->last_launch);
  hGraphExec->handle.destroyed = true;
  firt_double.graphs--;
  return CUDA_SUCCESS;
}
