// What core knows of the order of work: streams, the storage that they use, and captures. Only core
// includes this. One lock guards all of it, and is never held while waiting for a GPU.
#ifndef FIRT_CORE_ORDER_H
#define FIRT_CORE_ORDER_H

#include <pthread.h>

#include "core/queue.h"
#include "core/stream.h"
#include "core/tensor.h"

extern pthread_mutex_t firt_order_lock;

typedef struct firt_capture firt_capture;

// Streams

struct firt_stream {
  firt_object object;
  firt_device device;
  CUstream handle;
  CUevent marker;                  // see firt_stream_mark
  _Atomic(firt_capture *) capture; // the one that it began or joined; may be tested without the lock
  firt_stream *next_member;        // of that capture
  bool retired;                    // by its owner, so it will get no more work
};

// These need the lock, and a GPU's stream.

// Moves the marker behind the work queued so far. A capturing stream has run nothing since it was marked
// on entering the capture, so its marker stays, and is never a captured event.
firt_status firt_stream_mark(firt_stream *stream);
// Makes `waiter`, which is not capturing, wait for the work queued so far on `stream`.
firt_status firt_stream_follow(firt_stream *stream, CUstream waiter);
// Whether it is retired and its work is done.
bool firt_stream_is_spent(const firt_stream *stream);

// Storage

typedef struct firt_user {
  firt_stream *stream; // retained
  bool wrote;
} firt_user;

struct firt_storage {
  atomic_int references;
  firt_device device;
  size_t bytes;
  void *allocation; // what to free
  char *data;
  firt_user *users; // on a GPU; the first allocated it
  int user_count, latest;
  bool serialized;
  bool read_only;
  atomic_bool withdrawn;
  firt_storage *next_deferred;
};

firt_status firt_storage_create(firt_device device, size_t bytes, firt_stream *stream,
                                firt_storage **storage);
firt_storage *firt_storage_retain(firt_storage *storage);
// Takes the lock.
void firt_storage_release(firt_storage *storage);

// Refuses a CPU tensor, and `bytes` from a tensor's first element that run past its storage.
firt_status firt_tensor_check_bytes(const firt_tensor *tensor, size_t bytes);

// These need the lock, and a GPU's storage.

// Frees what was released during captures that are now over.
void firt_storage_free_deferred(void);
// Notes a use by a stream that is not capturing, and orders it after what it must not race.
firt_status firt_storage_use(firt_storage *storage, firt_stream *stream, bool written);
// Makes `waiter` wait for every other stream that has used the storage.
firt_status firt_storage_follow(firt_storage *storage, CUstream waiter);

// Graphs and captures

typedef struct firt_graph_use {
  firt_storage *storage; // retained
  bool written;
  firt_stream *latest; // meaningful while the capture is open
} firt_graph_use;

typedef struct firt_recorded_op firt_recorded_op;

struct firt_graph {
  firt_object object;
  firt_device device;
  CUgraphExec executable;
  firt_graph_use *uses;
  int use_count;
  firt_recorded_op *first_op, *last_op;
  bool replayed;
};

firt_graph *firt_graph_new(firt_device device);
firt_status firt_graph_add_host_op(firt_graph *graph, firt_host_op *op, const void *arguments, size_t size,
                                   void *const *objects, int count);

struct firt_capture {
  uint64_t id; // from 1; events name a capture by it, since they may outlive it
  pthread_t thread;
  firt_stream *origin, *members; // the list is retained, and includes the origin
  CUevent link;                  // orders one member after another
  firt_graph *graph;
  firt_capture *next;
};

// These need the lock.

firt_capture *firt_capture_find(uint64_t id); // NULL if it has ended
bool firt_capture_is_open(firt_device device);
bool firt_capture_has_written(const firt_storage *storage); // any open one
// Notes a use by a capturing stream.
firt_status firt_capture_use(firt_stream *stream, firt_storage *storage, bool written);
// Lists a stream that the driver has just put in the capture, and that was marked before that.
void firt_capture_add_member(firt_capture *capture, firt_stream *stream);

#endif
