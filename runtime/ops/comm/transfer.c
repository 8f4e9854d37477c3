// Moves data between ranks. NCCL does not notice ranks that make unlike calls, so each transfer also swaps
// signatures, in the launch that moves the data if that goes from point to point. A small kernel before and
// after it checks them, and shows its progress, at each replay of a graph too.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "ops/comm/comm.h"

typedef struct transfer {
  firt_comm *comm;
  firt_movement movement;
  firt_mark_arguments mark;
} transfer;

firt_status firt_check_resident(const firt_comm *comm, const char *name, const firt_tensor *tensor) {
  FIRT_TRY(firt_check_handle(name, tensor, FIRT_TENSOR));
  return comm->ranks == 1 ? FIRT_OK : firt_check_device(name, tensor, "the communicator", comm->device);
}

firt_status firt_make_dense(firt_tensor **tensor, firt_stream *stream, firt_tensor **copy) {
  if (!*tensor || firt_tensor_is_dense(*tensor)) return FIRT_OK;
  FIRT_TRY(firt_dense_copy(*tensor, (*tensor)->layout.device, stream, copy));
  *tensor = *copy;
  return FIRT_OK;
}

// NCCL's calls

static size_t bytes_of(const firt_tensor *tensor) {
  return tensor ? (size_t)firt_tensor_count(tensor) * (size_t)firt_dtype_size(tensor->layout.dtype) : 0;
}

// An error inside a group is given again at its end.
static void swap(const firt_comm *comm, int peer, const void *from, size_t sent, void *to, size_t received,
                 CUstream stream) {
  if (sent) firt_nccl.ncclSend(from, sent, FIRT_NCCL_U8, peer, comm->nccl, stream);
  if (received) firt_nccl.ncclRecv(to, received, FIRT_NCCL_U8, peer, comm->nccl, stream);
}

static void add_part(const transfer *t, const firt_tensor *from, const firt_tensor *to, CUstream stream) {
  const firt_comm *comm = t->comm;
  firt_pattern pattern = t->movement.pattern;
  const char *source = from ? from->data : NULL;
  char *target = to ? to->data : NULL;
  size_t share = bytes_of(to) / (size_t)comm->ranks;
  if (pattern == FIRT_WITH_ONE) {
    swap(comm, t->movement.peer, source, bytes_of(from), target, bytes_of(to), stream);
  } else if (pattern == FIRT_TO_NEXT) {
    swap(comm, (comm->rank + 1) % comm->ranks, source, bytes_of(from), NULL, 0, stream);
    swap(comm, (comm->rank + comm->ranks - 1) % comm->ranks, NULL, 0, target, bytes_of(to), stream);
  } else if (pattern <= FIRT_TO_EACH && source && target) {
    for (int peer = 0; peer < comm->ranks; peer++)
      swap(comm, peer, source + (pattern == FIRT_TO_EACH ? peer * share : 0), share, target + peer * share,
           share, stream);
  }
}

static int call_collective(const transfer *t, CUstream stream) {
  const firt_movement *m = &t->movement;
  const firt_tensor *from = m->from[0], *to = m->to[0];
  void *nccl = t->comm->nccl;
  if (m->pattern == FIRT_ALL_GATHER)
    return firt_nccl.ncclAllGather(from->data, to->data, bytes_of(from), FIRT_NCCL_U8, nccl, stream);
  if (m->pattern == FIRT_BROADCAST)
    return firt_nccl.ncclBroadcast(from->data, to->data, bytes_of(to), FIRT_NCCL_U8, m->peer, nccl, stream);
  return (m->pattern == FIRT_ALL_REDUCE ? firt_nccl.ncclAllReduce : firt_nccl.ncclReduceScatter)(
      from->data, to->data, (size_t)firt_tensor_count(to), m->type, m->op, nccl, stream);
}

// The signatures go first, so that they arrive even if the data cannot.
static firt_status call_nccl(const transfer *t, CUstream stream) {
  firt_comm *comm = t->comm;
  firt_signature *posted = firt_posted(comm);
  FIRT_TRY(firt_nccl_check(firt_nccl.ncclGroupStart()));
  for (int peer = t->mark.first_peer; peer < t->mark.end_peer; peer++)
    if (peer != comm->rank)
      swap(comm, peer, &posted[comm->rank], sizeof *posted, &posted[peer], sizeof *posted, stream);
  for (int i = 0; i < FIRT_MOST_PARTS_SENT; i++) add_part(t, t->movement.from[i], t->movement.to[i], stream);
  FIRT_TRY(firt_comm_await(comm, firt_nccl.ncclGroupEnd()));
  if (t->movement.pattern < FIRT_ALL_GATHER || !bytes_of(t->movement.to[0])) return FIRT_OK;
  return firt_comm_await(comm, call_collective(t, stream));
}

// On the CPU

static firt_status transfer_reference(const void *arguments) {
  const transfer *t = arguments;
  firt_comm *comm = t->comm;
  firt_board *board = comm->board;
  firt_signature *posted = firt_posted(comm);
  FIRT_LOCK(comm->lock);
  FIRT_TRY(firt_comm_outcome(comm, FIRT_OK));
  memset(posted, 0, (size_t)comm->ranks * sizeof *posted);
  posted[comm->rank] = t->mark.signature;
  __atomic_add_fetch(&board->ticks, 1, __ATOMIC_RELEASE);
  firt_status status = call_nccl(t, NULL);
  for (int peer = t->mark.first_peer; status == FIRT_OK && peer < t->mark.end_peer; peer++)
    if (memcmp(&posted[peer], &t->mark.signature, sizeof *posted) != 0) status = firt_refuse("unlike calls");
  FIRT_TRY(firt_comm_outcome(comm, status));
  __atomic_add_fetch(&board->ticks, 1, __ATOMIC_RELEASE);
  return FIRT_OK;
}

// On a GPU

static firt_status launch_mark(const firt_op *op, transfer *t, bool is_end) {
  t->mark.is_end = is_end;
  firt_launch_config launch = {FIRT_STUB("comm/mark.cuh"), &t->mark, .items = 1, .items_per_block = 1};
  return firt_op_launch(op, "mark_transfer", &launch);
}

static firt_status check_replay(const void *arguments) {
  return firt_comm_outcome(*(firt_comm *const *)arguments, FIRT_OK);
}

static firt_status launch_transfer(const firt_op *op, transfer *t) {
  firt_comm *comm = t->comm;
  FIRT_LOCK(comm->lock);
  FIRT_TRY(firt_comm_outcome(comm, FIRT_OK));
  // A graph of the library's keeps the communicator by this op. One of the host's refuses it.
  if (firt_stream_is_capturing(op->stream)) {
    firt_status kept =
        firt_queue_host_op(op->stream, check_replay, &t->comm, sizeof(void *), (void *[]){comm}, 1);
    if (kept != FIRT_BAD_ARGUMENT) FIRT_TRY(kept);
  }
  t->mark.ticks = (unsigned *)comm->ticks->data;
  FIRT_TRY(launch_mark(op, t, false));
  firt_status status = FIRT_ON_STREAM(op->stream, call_nccl(t, firt_stream_handle(op->stream)));
  if (status == FIRT_OK) status = launch_mark(op, t, true);
  return firt_comm_outcome(comm, status);
}

firt_status firt_comm_move(firt_comm *comm, const firt_movement *movement, firt_stream *stream,
                           const char *format, ...) {
  FIRT_MARK("transfer");
  bool is_pair = movement->pattern == FIRT_WITH_ONE;
  transfer t = {comm,
                *movement,
                {comm->board, NULL, comm->rank, comm->ranks, .first_peer = is_pair ? movement->peer : 0,
                 .end_peer = is_pair ? movement->peer + 1 : comm->ranks}};
  char *text = (char *)&t.mark.signature;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text, sizeof t.mark.signature, format, arguments);
  va_end(arguments);
  size_t length = strlen(text);
  memset(text + length, ' ', sizeof t.mark.signature - length);

  FIRT_BEGIN_OP(op, comm->device, stream, false);
  void *objects[2 * FIRT_MOST_PARTS_SENT + 1] = {comm};
  firt_op_use(&op, comm->ticks, true);
  int written = movement->keeps_bases ? FIRT_KEEPS_BASES : true;
  for (int i = 0; i < FIRT_MOST_PARTS_SENT; i++) {
    firt_op_use(&op, objects[2 * i + 1] = movement->from[i], false);
    firt_op_use(&op, objects[2 * i + 2] = movement->to[i], written);
    if (comm->device == FIRT_CPU) FIRT_TRY(firt_note_write(stream, movement->to[i], written));
  }
  if (comm->device != FIRT_CPU) return launch_transfer(&op, &t);
  return firt_queue_host_op(stream, transfer_reference, &t, sizeof t, objects, FIRT_COUNT(objects));
}
