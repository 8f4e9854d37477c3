// What core's modules share, from the lowest to the highest: each calls only those before it. Nothing above
// core includes this.
//
// One lock, firt_order_lock, guards all that is known of the order of work: streams, the storage that they
// use, captures, and the bases of LSEs. It is never held while waiting for a GPU. A function takes it for
// itself, unless it is listed as needing it.
#ifndef FIRT_CORE_INTERNAL_H
#define FIRT_CORE_INTERNAL_H

#include <sys/queue.h>

#include "base/error.h"
#include "core/core.h"
#include "core/lock.h"

// object.c

// Makes a handle stale. It is true once, and the caller then owns the handle's reference.
bool firt_end_handle(void *handle, firt_kind kind);

// memory.c. `bytes` is not 0 here, and each free is given the size that was allocated.

// Pages are committed when first touched. `data` is aligned to 256 bytes, and `allocation` is what to free.
firt_status firt_host_allocate(size_t bytes, void **allocation, char **data);
void firt_host_free(void *allocation, size_t bytes);

typedef struct firt_gpu_block {
  firt_device device;
  size_t bytes;
  void *data;
  firt_allocator allocator;         // that it came from; zeroed for the pool
  bool is_plain;                    // from a GPU without pools, so it is freed only once it is idle
  bool may_fit_later;               // the driver had no room, which frees that are still queued may make
  LIST_ENTRY(firt_gpu_block) entry; // in its pool's list, so it must not move
} firt_gpu_block;

// These two work in the order of `stream`, which is not capturing, and in the device's context.
firt_status firt_gpu_allocate(firt_device device, size_t bytes, CUstream stream, firt_gpu_block *block);
void firt_gpu_free(firt_gpu_block *block, CUstream stream);
// Returns a pool's idle memory to the driver.
firt_status firt_pool_trim(firt_device device);
// Drops a GPU's pool and pinned memory after a reset.
void firt_memory_forget(firt_device device);

struct firt_staging {
  firt_staging *next;
  firt_device device;
  int power;
  bool starts_slab;
  void *data;
  CUevent copied;
  CUstream sender; // NULL if no copy may be in flight; only ever compared, since it may be gone
};

// stream.c

extern pthread_mutex_t firt_order_lock;
// No capture begins while this is held for reading, as it is by a sync of a device, which would invalidate
// one. It is taken before the lock.
extern pthread_rwlock_t firt_capture_gate;

// A logical clock, which counts markers and syncs to tell which work they came after. 0 is before all work.
typedef uint64_t firt_time;
firt_time firt_now(void);

// A capture of the library's is the graph that it records. These are still open.
extern LIST_HEAD(firt_captures, firt_graph) firt_open_captures;

struct firt_stream {
  firt_object object;
  firt_device device;
  CUstream handle; // never NULL on a GPU
  void *native;    // as the host names it
  CUevent marker;  // see firt_stream_mark
  firt_time marked_at;
  _Atomic(firt_graph *) capture; // the one that it began or joined; may be tested without the lock
  firt_stream *next_member;      // of that capture
  bool retired;                  // by its owner, so it will get no more work
  bool adopted;
  int sms;                        // of its green context, or 0
  CUcontext green;                // if this is its default stream
  CUstream witness;               // a stream of ours in that context, whose calls tell when it is destroyed
  pthread_t thread;               // that adopted it
  atomic_bool shared;             // with the host, which may then capture it or queue work on it
  atomic_bool host_was_capturing; // at the last uses that were declared
  LIST_ENTRY(firt_stream) shared_entry;
};

// What the driver says of a capture that the host began.
typedef struct firt_capture_state {
  bool open;
  cuuint64_t id;
  CUgraph graph;       // NULL if the capture can take no work from this stream
  firt_status failure; // if the driver did not say; it then counts as open
} firt_capture_state;

firt_capture_state firt_stream_host_capture(const firt_stream *stream);
firt_status firt_stream_check_handle(const firt_stream *stream);
// Whether the stream is another thread's default stream, which this thread cannot name.
bool firt_stream_is_foreign(const firt_stream *stream);
// Waits for all of a device's work. It is refused during a capture there.
firt_status firt_device_wait(firt_device device);

// These need the lock. A `time` is that of the last work which matters to the caller, on a GPU's stream.

void firt_stream_share(firt_stream *stream);
void firt_stream_retire(firt_stream *stream);
bool firt_capture_is_open(firt_device device);
// Lists a stream that the driver has just put in the capture, and that was marked before that.
void firt_capture_add_member(firt_graph *capture, firt_stream *stream);
// Refuses `action` during a capture of the library's, or one of the host's on a stream that is shared.
firt_status firt_check_no_capture(firt_device device, const char *action);
bool firt_stream_is(const firt_stream *stream, const firt_stream *other); // under another handle, maybe
// Whether work that is queued now would run: the stream is not being captured, given back or destroyed.
bool firt_stream_is_open(const firt_stream *stream);
// Whether the stream's work cannot be waited for, because the host began a capture before it was marked.
bool firt_stream_is_hidden(const firt_stream *stream, firt_time time);
// Moves the marker behind the work queued so far. The marker of a stream that is not open stays, so it is
// never a captured event.
firt_status firt_stream_mark(firt_stream *stream);
// Whether the work up to `time` is done. `*done` is NULL or an event behind that work, which this may make
// unless the stream is retired. It needs the device's context.
bool firt_stream_is_done(const firt_stream *stream, firt_time time, CUevent *done);
// Makes `waiter`, which is not capturing, wait for the work queued so far on `stream`. NULL is the side
// stream.
firt_status firt_stream_follow(firt_stream *stream, firt_time time, const firt_stream *waiter);
// Makes the host wait for that work, and drops the lock meanwhile.
firt_status firt_stream_await(firt_stream *stream, firt_time time);

// storage.c

// A stream that has used some storage.
typedef struct firt_user {
  firt_stream *stream; // retained
  firt_time time;      // of its last use
  bool wrote;
  CUevent done; // behind that use, while released storage waits for it
} firt_user;

typedef struct firt_lse_marks {
  struct firt_lse_mark *items; // the oldest first
  int count, capacity;
} firt_lse_marks;

struct firt_storage {
  atomic_int references;
  firt_device device;
  firt_epoch epoch;
  size_t bytes;
  char *data;
  void *allocation;     // on the CPU, what to free
  firt_gpu_block block; // on a GPU
  firt_user *users;     // on a GPU
  int user_count, latest, sweep_at;
  bool has_producer; // the first user, whom all others follow
  firt_time produced_at;
  bool serialized, freed_when_idle;
  STAILQ_ENTRY(firt_storage) waiting_entry;

  // A graph's temporaries
  _Atomic(struct firt_temporary *) temporary; // while its capture is open; may be tested without the lock
  firt_storage *whole;                        // the block that it is a part of, if it has none of its own

  // The bases of LSEs
  firt_lse_marks marks;
  bool has_held_lses;  // in a draft, at least
  int promised;        // the firt_lse_base that was last captured into it, or 0
  atomic_bool exposed; // the host can write it unseen

  // The host's own memory
  bool wrapped, read_only;
  _Atomic bool may_repeat; // an element at several indices
  atomic_bool withdrawn;
  firt_release_fn *release;
  void *release_context;
  firt_loan *loan; // if a framework orders its reuse on the first user's stream
};

static inline bool firt_storage_is_withdrawn(const firt_storage *storage) {
  return storage->withdrawn || (storage->loan && storage->loan->is_withdrawn);
}

typedef struct firt_graph_use {
  firt_storage *storage; // retained
  bool written;
  firt_stream *latest;  // meaningful while the capture is open; a graph of the host's retains it
  firt_lse_marks draft; // only in a firt_lse_log
} firt_graph_use;

typedef struct firt_graph_uses {
  firt_graph_use *items; // in the order of their first use
  int count, room;
  int *buckets; // 2 * room, after the items: a hash table of an item's index plus 1, by its storage
} firt_graph_uses;

// Gives storage with no memory yet, or NULL, with a message, if the host's is short.
firt_storage *firt_storage_new(firt_device device, size_t bytes);
firt_status firt_storage_set_producer(firt_storage *storage, firt_stream *stream);
firt_status firt_storage_create(firt_device device, size_t bytes, firt_stream *stream,
                                firt_storage **storage);
// Allocates `block` for a part, outside any capture. The caller moves the part there.
firt_status firt_storage_take_block(firt_storage *part);
firt_storage *firt_storage_retain(firt_storage *storage);
// Refuses memory that was withdrawn or lost after a plan or a graph took it.
firt_status firt_storage_check(const firt_storage *storage);

// These may run the host's callbacks.

void firt_storage_release(firt_storage *storage);
void firt_graph_uses_release(const firt_graph_uses *uses);
// Free released storage that was left waiting: up to the first that must wait longer, or all that need not.
void firt_reclaim_some(void);
void firt_reclaim_all(void);

// These need the lock, and a GPU's storage.

// Notes a use by a stream that is not capturing, and orders it after what it must not race.
firt_status firt_storage_use(firt_storage *storage, firt_stream *stream, bool written);
// Makes `waiter` wait for every other stream that has used the storage.
firt_status firt_storage_follow(firt_storage *storage, const firt_stream *waiter);
// Makes the host wait for each user that `matters` (for NULL all), and drops the lock meanwhile.
typedef bool firt_user_test(const firt_storage *storage, int user, const firt_stream *asker);
firt_status firt_storage_await(const firt_storage *storage, firt_user_test *matters,
                               const firt_stream *asker);
firt_graph_use *firt_graph_uses_find(const firt_graph_uses *uses, const firt_storage *storage);
firt_status firt_graph_uses_add(firt_graph_uses *uses, firt_graph_use use);
// The uses of the graph that the host is capturing, which are released when that graph is gone.
firt_status firt_host_graph_uses(const firt_capture_state *capture, firt_graph_uses **uses);

// pool.c

// What the graphs that take turns have in common.
typedef struct firt_graph_pool {
  atomic_int references;
  firt_graph_uses blocks;
  pthread_mutex_t
      replay_lock; // makes a replay's wait and its launch one step, and keeps a graph to one thread
} firt_graph_pool;

// A point on a stream of a capture. Steps count the events that the capture has recorded.
typedef struct firt_moment {
  const firt_stream *stream, *waiter; // members of the capture; a waiter has waited for that point
  uint64_t step;
} firt_moment;

typedef struct firt_moments {
  firt_moment *items; // the latest for each stream and waiter
  int count;
} firt_moments;

// What a capture knows of its temporaries. Only the pool outlasts it.
typedef struct firt_reuse {
  firt_graph_pool *pool; // retained
  struct firt_temporary *temporaries;
  struct firt_stretch *stretches;
  firt_moments waits;
  uint64_t step;
  int64_t held; // bytes
} firt_reuse;

typedef struct firt_temporary {
  struct firt_temporary *next;
  firt_reuse *reuse;
  firt_storage *storage; // which the graph's uses retain
  firt_tensor **views;
  int view_count;
  firt_moment birth;
  firt_moments uses;
  bool is_kept; // by another graph, or by a part that cannot move
} firt_temporary;

// A NULL `pool` starts a new one. Even a failure is followed by the end and the release.
firt_status firt_reuse_begin(firt_reuse *reuse, firt_graph_pool *pool);
void firt_graph_pool_release(firt_graph_pool *pool);
// For a GPU's stream that is in a capture of the library's.
firt_status firt_temporary_create(size_t bytes, firt_stream *stream, firt_storage **storage);
firt_status firt_temporary_add_view(firt_tensor *view);
void firt_temporary_remove_view(const firt_tensor *view);
// At the end of a capture, separates a temporary that is still held from all memory that others may use. Its
// data may move. If this fails, it may be withdrawn.
firt_status firt_temporary_settle(firt_temporary *temporary);

// These need the lock.

// `reuse` is that of the stream's capture, or NULL for one of the host's.
firt_status firt_temporary_use(firt_temporary *temporary, const firt_reuse *reuse, const firt_stream *stream);
// The stream that made a part, if `stream` must wait for it because earlier tenants may still be at work
// there.
const firt_stream *firt_temporary_maker_ahead(const firt_temporary *temporary, const firt_stream *stream);
firt_status firt_reuse_note_wait(firt_reuse *reuse, firt_moment awaited);
// Once all are settled, offers the capture's blocks to the pool's later graphs.
firt_status firt_reuse_give_blocks(const firt_reuse *reuse);
void firt_reuse_end(firt_reuse *reuse);

// tensor.c

// Makes a tensor that retains the storage. The layout is not checked.
firt_status firt_tensor_on(firt_storage *storage, char *data, const firt_layout *layout,
                           firt_tensor **tensor);
// Whether two indices may lead to one element.
bool firt_layout_repeats(const firt_layout *layout);

// lse_base.c

// What a graph does to the bases of LSEs.
typedef struct firt_lse_log {
  struct firt_lse_step *steps;
  int count;
  bool merges, closed;    // whether it has a merge, and whether its capture is over
  firt_graph_uses drafts; // one for each storage that a step names, which this retains
} firt_lse_log;

// As firt_note_write(), but it needs the lock.
firt_status firt_note_write_locked(const firt_stream *stream, const firt_tensor *tensor, int written);
// Notes what a new loan holds.
firt_status firt_note_loan(const firt_tensor *tensor, char lse_base);
// Refuses a replay in which a merge would get LSEs in another base than it was captured for.
firt_status firt_lse_log_replay(firt_lse_log *log);
// Follows storage whose data was at `from`.
void firt_lse_log_move(firt_lse_log *log, const firt_storage *storage, const char *from);
void firt_lse_log_release(const firt_lse_log *log);

// queue.c

// For a firt_use: the host may write the tensor, or may only read it.
enum { FIRT_LENT = -1 };

// A CPU op in a graph.
typedef struct firt_recorded_op {
  STAILQ_ENTRY(firt_recorded_op) entry;
  firt_host_op *run;
  void *arguments;
  int object_count;
  void *objects[];
} firt_recorded_op;

struct firt_graph {
  firt_object object;
  firt_device device;
  CUgraphExec executable;
  firt_graph_uses uses;
  STAILQ_HEAD(, firt_recorded_op) ops;
  firt_lse_log lse_log;
  firt_reuse reuse;
  bool replayed;

  // While it is being captured
  uint64_t id; // from 1; events name a capture by it, since they may outlive it
  pthread_t thread;
  firt_stream *origin, *members; // the list is retained, and includes the origin
  CUevent link;                  // orders one member after another
  bool has_unknown_writes;
  LIST_ENTRY(firt_graph) entry;
};

// Refuses tensors among `objects` that were withdrawn.
firt_status firt_check_objects(void *const *objects, int count);
// Makes one captured stream wait for another, through the event `link`.
firt_status firt_link_streams(CUevent link, const firt_stream *earlier, const firt_stream *later);

// sync.c

// The wait of firt_stream_sync, which leaves a kernel's error for the user's next sync.
firt_status firt_stream_drain(firt_stream *stream);

// transfer.c

// As firt_tensor_await(), but it is the host that waits.
firt_status firt_tensor_wait(firt_tensor *tensor);

#endif
