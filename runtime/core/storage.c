// Storage: counted memory that remembers the streams and graphs that use it, so that it outlives their work.
//
// Memory is freed in the order of the stream that allocated it, which can then reuse it at once, however far
// the host runs ahead. What cannot be, such as the host's own memory, waits in a queue until its work is
// done. Later calls look at that queue, since a callback of the driver's could call neither the driver nor a
// deleter that does.
#include <stdlib.h>
#include <string.h>

#include "core/internal.h"

// Uses by streams

static firt_status add_user(firt_storage *storage, firt_stream *stream) {
  firt_user *users = realloc(storage->users, (size_t)(storage->user_count + 1) * sizeof *users);
  if (!users) return firt_out_of_host_memory();
  storage->users = users;
  storage->latest = storage->user_count++;
  users[storage->latest] = (firt_user){.stream = firt_retain(stream)};
  return FIRT_OK;
}

static bool is_done(firt_user *user) { return firt_stream_is_done(user->stream, user->time, &user->done); }

// Forgets finished streams, so that long-lived weights do not keep every short-lived one alive. Users keep
// their order, and the first stays.
static void forget_spent_users(firt_storage *storage) {
  if (storage->user_count < storage->sweep_at) return;
  FIRT_SCOPE scope;
  if (firt_device_enter(storage->device, &scope) != FIRT_OK) return;
  int kept = 1, latest = 0;
  for (int i = 1; i < storage->user_count; i++) {
    firt_user *user = &storage->users[i];
    if (user->stream->retired && !user->stream->capture && is_done(user)) {
      firt_release(user->stream);
      continue;
    }
    if (i == storage->latest) latest = kept;
    storage->users[kept++] = *user;
  }
  storage->user_count = kept;
  storage->latest = latest;
  // Sweeping geometrically makes a new stream cost a few queries, however many are still running.
  storage->sweep_at = kept + kept / 4;
}

static firt_status change_user(firt_storage *storage, firt_stream *stream) {
  const firt_user *latest = &storage->users[storage->latest];
  if (storage->whole) FIRT_TRY(firt_storage_use(storage->whole, stream, true));
  if (storage->serialized) FIRT_TRY(firt_stream_follow(latest->stream, latest->time, stream));
  for (int i = 0; i < storage->user_count; i++) {
    if (storage->users[i].stream == stream) {
      storage->latest = i;
      return FIRT_OK;
    }
  }
  if (storage->has_producer)
    FIRT_TRY(firt_stream_follow(storage->users[0].stream, storage->produced_at, stream));
  forget_spent_users(storage);
  return add_user(storage, stream);
}

firt_status firt_storage_use(firt_storage *storage, firt_stream *stream, bool written) {
  if (storage->user_count == 0) FIRT_TRY(add_user(storage, stream));
  if (storage->users[storage->latest].stream != stream) FIRT_TRY(change_user(storage, stream));
  firt_user *user = &storage->users[storage->latest];
  user->wrote |= written;
  user->time = firt_now();
  return FIRT_OK;
}

firt_status firt_storage_follow(firt_storage *storage, const firt_stream *waiter) {
  for (int i = 0; i < storage->user_count; i++)
    FIRT_TRY(firt_stream_follow(storage->users[i].stream, storage->users[i].time, waiter));
  return FIRT_OK;
}

// The walk goes downwards, and so misses no user if another thread forgets some during a wait.
firt_status firt_storage_await(const firt_storage *storage, firt_user_test *matters,
                               const firt_stream *asker) {
  for (int i = storage->user_count - 1; i >= 0; i--)
    if (i < storage->user_count && (!matters || matters(storage, i, asker)))
      FIRT_TRY(firt_stream_await(storage->users[i].stream, storage->users[i].time));
  return FIRT_OK;
}

firt_status firt_storage_check(const firt_storage *storage) {
  if (firt_is_lost(storage->epoch))
    return firt_refuse("it uses a tensor that was lost when its GPU was reset");
  return firt_storage_is_withdrawn(storage)
             ? firt_refuse("it uses a tensor whose memory the host has withdrawn")
             : FIRT_OK;
}

// Uses by graphs

// The storage's bucket, or the empty one that it would take.
static int *bucket_of(const firt_graph_uses *uses, const firt_storage *storage) {
  size_t mask = 2 * (size_t)uses->room - 1,
         at = (uintptr_t)storage * UINT64_C(0x9e3779b97f4a7c15) >> 32 & mask;
  while (uses->buckets[at] && uses->items[uses->buckets[at] - 1].storage != storage) at = (at + 1) & mask;
  return &uses->buckets[at];
}

firt_graph_use *firt_graph_uses_find(const firt_graph_uses *uses, const firt_storage *storage) {
  int number = uses->count ? *bucket_of(uses, storage) : 0;
  return number ? &uses->items[number - 1] : NULL;
}

static firt_status grow(firt_graph_uses *uses) {
  int room = uses->room ? 2 * uses->room : 8;
  firt_graph_use *items = realloc(uses->items, (size_t)room * (sizeof *items + 2 * sizeof(int)));
  if (!items) return firt_out_of_host_memory();
  *uses =
      (firt_graph_uses){items, uses->count, room, memset(items + room, 0, 2 * (size_t)room * sizeof(int))};
  for (int i = 0; i < uses->count; i++) *bucket_of(uses, items[i].storage) = i + 1;
  return FIRT_OK;
}

firt_status firt_graph_uses_add(firt_graph_uses *uses, firt_graph_use use) {
  if (uses->count == uses->room) FIRT_TRY(grow(uses));
  firt_storage_retain(use.storage);
  uses->items[uses->count++] = use;
  *bucket_of(uses, use.storage) = uses->count;
  return FIRT_OK;
}

void firt_graph_uses_release(const firt_graph_uses *uses) {
  for (int i = 0; i < uses->count; i++) firt_storage_release(uses->items[i].storage);
  free(uses->items);
}

// A graph that the host captures is given a user object, by which the driver tells when the graph and its
// launches are gone. Until then all the memory that it uses is kept.
typedef struct host_graph {
  struct host_graph *next;
  cuuint64_t id; // of its capture
  atomic_bool gone;
  firt_graph_uses uses; // each retains its latest stream
} host_graph;

static host_graph *graphs; // the newest first
static atomic_int gone_count;

// This runs on a thread of the driver's, from which the driver may not be called.
static void note_gone(void *graph) {
  ((host_graph *)graph)->gone = true;
  gone_count++;
}

static firt_status watch(host_graph *graph, CUgraph nodes) {
  CUuserObject object;
  firt_status status =
      FIRT_CUDA(cuUserObjectCreate, &object, graph, note_gone, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  if (status != FIRT_OK) {
    note_gone(graph);
    return status;
  }
  status = FIRT_CUDA(cuGraphRetainUserObject, nodes, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (status != FIRT_OK) firt_cuda.cuUserObjectRelease(object, 1);
  return status;
}

firt_status firt_host_graph_uses(const firt_capture_state *capture, firt_graph_uses **uses) {
  host_graph *graph = graphs;
  while (graph && graph->id != capture->id) graph = graph->next;
  if (!graph) {
    graph = calloc(1, sizeof *graph);
    if (!graph) return firt_out_of_host_memory();
    graph->next = graphs;
    graphs = graph;
    FIRT_TRY(watch(graph, capture->graph));
    graph->id = capture->id;
  }
  *uses = &graph->uses;
  return FIRT_OK;
}

static host_graph *take_gone(void) {
  FIRT_LOCK(firt_order_lock);
  host_graph **place = &graphs;
  while (*place && !(*place)->gone) place = &(*place)->next;
  host_graph *graph = *place;
  if (graph) *place = graph->next;
  return graph;
}

static void forget_host_graphs(void) {
  for (host_graph *graph; gone_count > 0 && (graph = take_gone());) {
    gone_count--;
    for (int i = 0; i < graph->uses.count; i++) firt_release(graph->uses.items[i].latest);
    firt_graph_uses_release(&graph->uses);
    free(graph);
  }
}

// Reclaiming

static STAILQ_HEAD(, firt_storage) released = STAILQ_HEAD_INITIALIZER(released);
static atomic_int waiting; // how many those are

static bool owns_memory(const firt_storage *storage) { return !storage->wrapped && !storage->whole; }

// Frees all but a storage's memory.
static void discard(firt_storage *storage) {
  for (int i = 0; i < storage->user_count; i++) firt_release(storage->users[i].stream);
  if (storage->release) storage->release(storage->release_context);
  free(storage->users);
  free(storage->marks.items);
  free(storage);
}

static bool can_free_in_order(const firt_storage *storage) {
  if (storage->freed_when_idle || storage->block.is_plain) return false;
  const firt_stream *producer = storage->users[0].stream;
  if (firt_stream_is_foreign(producer) || producer->green || !firt_stream_is_open(producer)) return false;
  for (int i = 1; i < storage->user_count; i++)
    if (firt_stream_is_hidden(storage->users[i].stream, storage->users[i].time)) return false;
  return true;
}

static bool is_idle(firt_storage *storage) {
  bool idle = true;
  for (int i = 0; i < storage->user_count; i++) idle &= is_done(&storage->users[i]);
  return idle;
}

// Gives a stream on which a free now comes after all uses, or NULL. It needs the lock and the context.
static CUstream stream_for_free(firt_storage *storage) {
  if (firt_capture_is_open(storage->device)) return NULL;
  if (!can_free_in_order(storage)) return is_idle(storage) ? firt_side_stream(storage->device) : NULL;
  const firt_stream *producer = storage->users[0].stream;
  return firt_storage_follow(storage, producer) == FIRT_OK ? producer->handle : NULL;
}

static void enqueue(firt_storage *storage) {
  STAILQ_INSERT_TAIL(&released, storage, waiting_entry);
  waiting++;
}

static firt_storage *dequeue(void) {
  firt_storage *storage = STAILQ_FIRST(&released);
  if (!storage) return NULL;
  STAILQ_REMOVE_HEAD(&released, waiting_entry);
  waiting--;
  return storage;
}

static void give_back(firt_storage *storage, CUstream stream) {
  for (int i = 0; i < storage->user_count; i++)
    if (storage->users[i].done) firt_cuda.cuEventDestroy(storage->users[i].done);
  if (owns_memory(storage)) firt_gpu_free(&storage->block, stream);
}

// Frees `storage`, or else the first that waits, unless it has to wait. The host's callbacks run outside the
// lock, since they may take locks of its own, and so does a plain free, which may wait for the GPU.
static bool try_to_free(firt_storage *storage) {
  firt_scope scope = {0};
  CUstream stream = NULL;
  pthread_rwlock_rdlock(&firt_capture_gate);
  pthread_mutex_lock(&firt_order_lock);
  if (!storage) storage = dequeue();
  // Lost memory is freed with its pool, by the first reset that gives a new context.
  bool is_started = storage && firt_device_started(storage->device);
  bool is_gone = is_started && firt_is_lost(storage->epoch);
  if (is_started && !is_gone && firt_device_enter(storage->device, &scope) == FIRT_OK)
    stream = stream_for_free(storage);
  if (storage && !is_gone && !stream) enqueue(storage);
  bool is_pooled = stream && !storage->block.allocator.free && !storage->block.is_plain;
  if (is_pooled) give_back(storage, stream);
  pthread_mutex_unlock(&firt_order_lock);
  if (stream && !is_pooled) give_back(storage, stream);
  pthread_rwlock_unlock(&firt_capture_gate);
  firt_device_leave(scope);
  if (stream || is_gone) discard(storage);
  return stream || is_gone;
}

void firt_reclaim_some(void) {
  forget_host_graphs();
  while (waiting > 0 && try_to_free(NULL)) continue;
}

void firt_reclaim_all(void) {
  forget_host_graphs();
  for (int left = waiting; left > 0; left--) try_to_free(NULL);
}

// Lifetime

static _Atomic int64_t bytes_in_use;

int64_t firt_bytes_in_use(void) {
  firt_reclaim_some();
  return bytes_in_use;
}

firt_storage *firt_storage_new(firt_device device, size_t bytes) {
  firt_storage *storage = calloc(1, sizeof *storage);
  if (!storage) {
    firt_set_error("out of host memory");
    return NULL;
  }
  atomic_init(&storage->references, 1);
  storage->device = device;
  storage->epoch = firt_epoch_of(device);
  storage->bytes = bytes;
  return storage;
}

firt_status firt_storage_set_producer(firt_storage *storage, firt_stream *stream) {
  storage->has_producer = true;
  return add_user(storage, stream);
}

// Waits for the frees that are still queued. A sync of the whole context is refused during a capture, which
// is no fault; but a host may be capturing a stream that is unknown here, and the sync would invalidate that.
static firt_status wait_for_frees(firt_device device, CUstream stream) {
  bool is_shared = firt_device_is_shared(device);
  if (is_shared) FIRT_TRY(FIRT_CUDA(cuStreamSynchronize, stream));
  firt_status status = is_shared ? FIRT_OK : firt_device_wait(device);
  firt_reclaim_all();
  return status == FIRT_DRIVER_FAILED ? status : FIRT_OK;
}

static firt_status allocate_block(firt_storage *storage, CUstream stream) {
  firt_status status = firt_gpu_allocate(storage->device, storage->bytes, stream, &storage->block);
  if (!storage->block.may_fit_later) return status;
  FIRT_TRY(wait_for_frees(storage->device, stream));
  FIRT_TRY(firt_pool_trim(storage->device));
  return firt_gpu_allocate(storage->device, storage->bytes, stream, &storage->block);
}

// A capture's memory comes from outside its graph: a graph with allocation nodes could not be launched
// again while its results are alive. A host's allocator may reuse it on the stream that it was asked for.
static firt_status allocate_outside_capture(firt_storage *storage) {
  CUstream side = firt_side_stream(storage->device);
  FIRT_TRY(allocate_block(storage, side));
  storage->freed_when_idle = storage->block.allocator.free != NULL;
  firt_status status = FIRT_CUDA(cuStreamSynchronize, side);
  if (status != FIRT_OK) firt_gpu_free(&storage->block, side);
  return status;
}

// The marker lets other streams follow the allocation even while the host captures this one.
static firt_status allocate_in_order(firt_storage *storage, firt_stream *stream) {
  FIRT_TRY(stream->green ? FIRT_ON_STREAM(stream, allocate_block(storage, stream->handle))
                         : allocate_block(storage, stream->handle));
  FIRT_LOCK(firt_order_lock);
  storage->produced_at = storage->users[0].time = firt_now();
  if (stream->shared) firt_stream_mark(stream);
  return FIRT_OK;
}

static firt_status allocate(firt_storage *storage, firt_stream *stream) {
  if (storage->device == FIRT_CPU)
    return firt_host_allocate(storage->bytes, &storage->allocation, &storage->data);
  FIRT_SCOPE scope;
  FIRT_TRY(firt_device_enter(storage->device, &scope));
  FIRT_TRY(firt_stream_check(stream, storage->device));
  FIRT_TRY(firt_storage_set_producer(storage, stream));
  FIRT_TRY(firt_stream_is_capturing(stream) ? allocate_outside_capture(storage)
                                            : allocate_in_order(storage, stream));
  storage->data = storage->block.data;
  return FIRT_OK;
}

firt_status firt_storage_create(firt_device device, size_t bytes, firt_stream *stream,
                                firt_storage **storage) {
  firt_reclaim_some();
  firt_storage *made = firt_storage_new(device, bytes ? bytes : 1); // an empty tensor is no special case
  if (!made) return FIRT_OUT_OF_MEMORY;
  firt_status status = allocate(made, stream);
  if (status != FIRT_OK) {
    discard(made);
    return status;
  }
  bytes_in_use += (int64_t)made->bytes;
  *storage = made;
  return FIRT_OK;
}

firt_status firt_storage_take_block(firt_storage *part) {
  FIRT_TRY(FIRT_ON_DEVICE(part->device, allocate_outside_capture(part)));
  bytes_in_use += (int64_t)part->bytes;
  return FIRT_OK;
}

firt_storage *firt_storage_retain(firt_storage *storage) {
  atomic_fetch_add_explicit(&storage->references, 1, memory_order_relaxed);
  return storage;
}

void firt_storage_release(firt_storage *storage) {
  if (!storage || atomic_fetch_sub_explicit(&storage->references, 1, memory_order_acq_rel) != 1) return;
  if (owns_memory(storage)) bytes_in_use -= (int64_t)storage->bytes;
  if (storage->allocation) firt_host_free(storage->allocation, storage->bytes);
  int ordered_by_host = storage->loan ? 1 : 0; // a framework reuses its memory after the first user's work
  if (storage->user_count > ordered_by_host && (owns_memory(storage) || storage->release)) {
    firt_reclaim_some();
    try_to_free(storage);
  } else {
    discard(storage);
  }
}
