// What the files of several GPUs share.
//
//   meeting.c, nccl.c   find the other ranks, and the library
//   comm.c              a communicator's life, and the watchdog that turns a hang into an error
//   transfer.c          the one way in which data moves, with a check that all ranks made the same call
//   collectives.c       the plain collectives
//   sharded.c, ring.c   merges, and attention over interleaved keys and around a ring
#ifndef FIRT_OPS_COMM_COMM_H
#define FIRT_OPS_COMM_COMM_H

#include "comm/board.h"
#include "core/lock.h"
#include "ops/comm/nccl.h"
#include "ops/op.h"

// The most blocks that NCCL may launch, and so the SMs that a ring leaves to it.
enum { FIRT_COMM_BLOCKS = 8 };

// One rank needs no member after `timeout`.
struct firt_comm {
  firt_object object;
  int rank, ranks;
  firt_device device;
  double timeout;
  firt_comm_options adopted; // if it has `nccl`
  firt_stream *side;         // on which a ring's transfers run
  firt_tensor *ticks;        // serialized, so that transfers take turns on whichever streams
  firt_staging *pinned;
  firt_board *board;
  pthread_mutex_t lock; // held for each transfer, and for each use of `nccl`
  void *nccl;           // not to be used after a failure
  pthread_t watchdog;
  bool is_watched;
  atomic_bool is_closing, is_left, has_failed; // the watchdog has left once it touches only NCCL
  // These are under comm.c's lock.
  char failure[640];
  int64_t raised_at; // the ticks at which the failure was last raised, or -1
  firt_comm *next;
};

static inline firt_signature *firt_posted(const firt_comm *comm) {
  return (firt_signature *)(comm->board + 1);
}

// comm.c

// Refuses a bad handle, and a stream that cannot run the communicator's work.
firt_status firt_check_comm(const firt_comm *comm, const firt_stream *stream);
// Gives the communicator's failure, if it has one. A `status` that is no success becomes that, with this
// thread's message.
firt_status firt_comm_outcome(firt_comm *comm, firt_status status);
// Waits until NCCL has queued or set up what a call that gave `result` asked for. It needs the lock.
firt_status firt_comm_await(firt_comm *comm, int result);

// transfer.c

typedef enum firt_pattern {
  FIRT_TO_ALL,     // every rank gets `from` in this rank's share of its `to`
  FIRT_TO_EACH,    // every rank gets its own share of `from` there
  FIRT_TO_NEXT,    // the next rank of the ring gets `from`
  FIRT_WITH_ONE,   // `peer` gets `from`, or fills `to`, and no other rank takes part
  FIRT_ALL_GATHER, // NCCL's own collectives, which take a second launch
  FIRT_ALL_REDUCE,
  FIRT_REDUCE_SCATTER,
  FIRT_BROADCAST,
} firt_pattern;

enum { FIRT_MOST_PARTS_SENT = 7 };

typedef struct firt_movement {
  firt_pattern pattern;
  firt_tensor *from[FIRT_MOST_PARTS_SENT], *to[FIRT_MOST_PARTS_SENT]; // dense, or NULL
  int peer;                                                           // or the root
  int type, op;                                                       // of a reduction
  bool keeps_bases; // it is in place, and only chooses among values
} firt_movement;

// For a communicator of several ranks. The text describes the call, and must be the same on all of them.
__attribute__((format(printf, 4, 5))) firt_status
firt_comm_move(firt_comm *comm, const firt_movement *movement, firt_stream *stream, const char *format, ...);
// Refuses a bad handle, and among several ranks a tensor of another device than theirs.
firt_status firt_check_resident(const firt_comm *comm, const char *name, const firt_tensor *tensor);
// `*tensor` becomes a dense copy if it is not dense. That is `*copy`, the caller's to release.
firt_status firt_make_dense(firt_tensor **tensor, firt_stream *stream, firt_tensor **copy);

// A tensor's dtype and shape, as two arguments of a message.
#define FIRT_TYPED(tensor) firt_dtype_name((tensor)->layout.dtype), FIRT_SHAPE(&(tensor)->layout)

#endif
