// What an op does to put work on a stream: it declares the tensors that it uses, and then launches a kernel
// or queues a CPU op. The work runs now, goes into a graph of the library's, or goes into one of the host's.
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>
#include <string.h>

#include "core/internal.h"

// Uses in a capture of the library's

firt_status firt_link_streams(CUevent link, const firt_stream *earlier, const firt_stream *later) {
  FIRT_TRY(FIRT_CUDA(cuEventRecord, link, earlier->handle));
  return FIRT_CUDA(cuStreamWaitEvent, later->handle, link, 0);
}

static firt_status use_temporary(const firt_stream *stream, firt_temporary *temporary) {
  const firt_graph *capture = stream->capture;
  const firt_stream *maker = firt_temporary_maker_ahead(temporary, stream);
  if (maker) FIRT_TRY(FIRT_ON_DEVICE(stream->device, firt_link_streams(capture->link, maker, stream)));
  return firt_temporary_use(temporary, &capture->reuse, stream);
}

static firt_status use_in_capture(firt_stream *stream, firt_storage *storage, bool written) {
  firt_graph *capture = stream->capture;
  if (storage->temporary) FIRT_TRY(use_temporary(stream, storage->temporary));
  firt_graph_use *use = firt_graph_uses_find(&capture->uses, storage);
  if (!use) return firt_graph_uses_add(&capture->uses, (firt_graph_use){storage, written, .latest = stream});
  if (storage->serialized && use->latest != stream)
    FIRT_TRY(FIRT_ON_DEVICE(stream->device, firt_link_streams(capture->link, use->latest, stream)));
  use->written |= written;
  use->latest = stream;
  return FIRT_OK;
}

// Uses in a capture of the host's

// A graph cannot depend on work outside it, but once that work is done, every launch comes after it. Work
// on the capturing streams themselves cannot be seen, and is the host's to order its launches after.
static bool must_come_first(const firt_storage *storage, int index, const firt_stream *stream) {
  const firt_user *user = &storage->users[index];
  bool matters = user->wrote || storage->serialized || (index == 0 && storage->has_producer);
  return matters && user->stream != stream && !firt_stream_is_hidden(user->stream, user->time);
}

static firt_status link_branches(const firt_stream *earlier, const firt_stream *later, cuuint64_t id) {
  if (earlier->retired || firt_stream_is(earlier, later)) return FIRT_OK;
  firt_capture_state capture = firt_stream_host_capture(earlier);
  if (capture.id != id) return capture.failure;
  CUevent link;
  FIRT_TRY(FIRT_CUDA(cuEventCreate, &link, CU_EVENT_DISABLE_TIMING));
  firt_status status = firt_link_streams(link, earlier, later);
  firt_cuda.cuEventDestroy(link);
  return status;
}

// This may drop the lock, to wait for other streams.
static firt_status use_in_host_capture(const firt_capture_state *capture, firt_stream *stream,
                                       firt_storage *storage) {
  firt_graph_uses *uses;
  FIRT_TRY(firt_host_graph_uses(capture, &uses));
  if (storage->temporary) FIRT_TRY(firt_temporary_use(storage->temporary, NULL, stream));
  if (storage->serialized || !firt_graph_uses_find(uses, storage))
    FIRT_TRY(firt_storage_await(storage, must_come_first, stream));
  firt_graph_use *use = firt_graph_uses_find(uses, storage);
  if (!use) {
    FIRT_TRY(firt_graph_uses_add(uses, (firt_graph_use){storage, .latest = stream}));
    firt_retain(stream);
    return FIRT_OK;
  }
  if (storage->serialized) FIRT_TRY(link_branches(use->latest, stream, capture->id));
  firt_retain(stream);
  firt_release(use->latest);
  use->latest = stream;
  return FIRT_OK;
}

// Declaring uses

static firt_status declare(firt_stream *stream, const firt_capture_state *host, firt_storage *storage,
                           bool written) {
  if (storage->device != stream->device) return firt_stream_check(stream, storage->device);
  if (firt_storage_is_withdrawn(storage) || firt_is_lost(storage->epoch)) return firt_storage_check(storage);
  if (storage->device == FIRT_CPU) return FIRT_OK;
  // A framework keeps what it allocates in a capture for that graph, and would not reuse what was kept here.
  if (host->open && storage->loan && !storage->loan->is_kept && !storage->serialized &&
      storage->users[0].stream == stream)
    return FIRT_OK;
  if (host->open) return FIRT_ON_DEVICE(stream->device, use_in_host_capture(host, stream, storage));
  return stream->capture ? use_in_capture(stream, storage, written)
                         : firt_storage_use(storage, stream, written);
}

// One uncontended lock for the whole launch costs less than one for each tensor would.
firt_status firt_queue_uses(firt_stream *stream, const firt_use *uses, int count) {
  if (!stream) return firt_refuse("stream is NULL, but work on a GPU needs one");
  FIRT_TRY(firt_stream_check_handle(stream));
  firt_capture_state host = firt_stream_host_capture(stream);
  atomic_store_explicit(&stream->host_was_capturing, host.open, memory_order_relaxed);
  FIRT_TRY(host.failure);
  if (host.open && !host.graph)
    return firt_refuse(
        "stream can take no work until the host ends a capture, which is invalid or blocks it");
  FIRT_LOCK(firt_order_lock);
  for (int i = 0; i < count; i++)
    if (uses[i].tensor) FIRT_TRY(declare(stream, &host, uses[i].tensor->storage, uses[i].written));
  for (int i = 0; i < count; i++) {
    if (!uses[i].tensor || !uses[i].written || uses[i].written == FIRT_LENT) continue;
    if (host.open) uses[i].tensor->storage->exposed = true; // the host launches its graph unseen
    FIRT_TRY(firt_note_write_locked(stream, uses[i].tensor, uses[i].written));
  }
  return FIRT_OK;
}

// CPU ops

firt_status firt_check_objects(void *const *objects, int count) {
  for (int i = 0; i < count; i++) {
    const firt_object *object = objects[i];
    if (object && object->kind == FIRT_TENSOR)
      FIRT_TRY(firt_storage_check(((const firt_tensor *)object)->storage));
  }
  return FIRT_OK;
}

static firt_status record_op(firt_graph *graph, firt_host_op *op, const void *arguments, size_t size,
                             void *const *objects, int count) {
  firt_recorded_op *recorded = calloc(1, sizeof *recorded + (size_t)count * sizeof(void *));
  void *copy = malloc(size ? size : 1);
  if (!recorded || !copy) {
    free(recorded);
    free(copy);
    return firt_out_of_host_memory();
  }
  if (size) memcpy(copy, arguments, size);
  *recorded = (firt_recorded_op){.run = op, .arguments = copy, .object_count = count};
  for (int i = 0; i < count; i++) recorded->objects[i] = firt_retain(objects[i]);
  STAILQ_INSERT_TAIL(&graph->ops, recorded, entry);
  return FIRT_OK;
}

firt_status firt_queue_host_op(firt_stream *stream, firt_host_op *op, const void *arguments, size_t size,
                               void *const *objects, int count) {
  FIRT_TRY(firt_check_objects(objects, count));
  if (!firt_stream_is_capturing(stream)) return op(arguments);
  FIRT_LOCK(firt_order_lock);
  firt_graph *capture = stream->capture;
  if (!capture)
    return firt_refuse("work on the CPU cannot go into the host's graph; do it outside the capture");
  return record_op(capture, op, arguments, size, objects, count);
}

// Launches

enum { UNDECIDED = -1 };
static atomic_int synchronising = UNDECIDED;

void firt_set_sync_launches(bool on) { synchronising = on; }

bool firt_sync_launches(void) {
  if (synchronising == UNDECIDED) {
    const char *value = getenv("FIRT_SYNC");
    synchronising = value && *value && strcmp(value, "0") != 0;
  }
  return synchronising;
}

// Syncs the stream if launches are synchronised. `suspect` names all that it has queued, or is NULL.
static firt_status watch(firt_stream *stream, const char *suspect) {
  if (!firt_sync_launches() || firt_stream_is_capturing(stream)) return FIRT_OK;
  FIRT_SCOPE scope;
  FIRT_TRY(firt_stream_enter(stream, &scope));
  CUresult result = firt_cuda.cuStreamSynchronize(stream->handle);
  if (suspect && firt_is_fault(result)) firt_blame_launch(suspect);
  FIRT_TRY(firt_driver_check(result, "cuStreamSynchronize"));
  return firt_raise_async_error(stream->device);
}

firt_status firt_launch_begin(firt_stream *stream) { return watch(stream, NULL); }

firt_status firt_launch_end(const char *name, firt_stream *stream) {
  if (firt_stream_was_capturing(stream)) return FIRT_OK;
  firt_remember_launch(name);
  return firt_unrepeatable(watch(stream, name));
}

void firt_note_unknown_writes(const firt_stream *stream) {
  if (!stream->capture) return;
  FIRT_LOCK(firt_order_lock);
  firt_graph *capture = stream->capture;
  if (capture) capture->has_unknown_writes = true;
}

// Through the handle of any member, the host may have put work of its own in the capture.
static bool knows_all_writes(const firt_graph *capture) {
  for (const firt_stream *member = capture->members; member; member = member->next_member)
    if (member->shared) return false;
  return !capture->has_unknown_writes;
}

// A graph starts once all earlier work has ended, its own last replay too. So only what has been captured so
// far can overlap the next kernel. An undeclared write may go through an address that is taken only later.
bool firt_is_settled(const firt_tensor *tensor, const firt_stream *stream) {
  const firt_storage *storage = tensor->storage;
  if (!stream || !stream->capture || storage->wrapped || storage->exposed || storage->temporary) return false;
  FIRT_LOCK(firt_order_lock);
  const firt_graph *capture = stream->capture;
  const firt_graph_use *use = capture ? firt_graph_uses_find(&capture->uses, storage) : NULL;
  return capture && knows_all_writes(capture) && !(use && use->written);
}

// NVTX ranges

// Left to start itself, NVTX fills its table of functions while other threads read it.
static pthread_once_t started = PTHREAD_ONCE_INIT;

static void start(void) { nvtxInitialize(NULL); }

void firt_range_push(const char *name) {
  pthread_once(&started, start);
  nvtxRangePushA(name ? name : "");
}

void firt_range_pop(void) {
  pthread_once(&started, start);
  nvtxRangePop();
}
