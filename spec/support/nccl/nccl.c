// A test double of NCCL, for FIRT_NCCL to name. Ranks are processes, and a message is a file in the folder
// FIRT_DOUBLE_NCCL, which its receiver removes. As in NCCL, a send lasts until it is received, unlike sizes
// hang, and a rank that is gone is waited for. Work goes on only while the communicator is asked for its
// state.
//
// It moves the CPU's memory. Given a stream, which is the driver's double's, it moves nothing. A
// communicator with an empty id waits for no other rank, and is on the first GPU.
// With FIRT_DOUBLE_TRACE=1 each launch is printed on stderr, with the bytes that it sends.
#include "ops/comm/nccl.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DECLARE(name, ...) int name(__VA_ARGS__);
FIRT_NCCL_FUNCTIONS(DECLARE)
const char *ncclGetErrorString(int status);
const char *ncclGetLastError(void *comm);
const int ncclTakesHostMemory = 1;

enum { MOST_RANKS = 8, MOST_MESSAGES = 128, INVALID_USAGE = 5 };

typedef struct message {
  char path[512];
  void *to; // NULL for a send
  size_t bytes;
  bool is_done;
} message;

typedef struct communicator {
  firt_nccl_id id;
  int rank, ranks;
  int sent[MOST_RANKS], received[MOST_RANKS];
  message messages[MOST_MESSAGES];
  int count;
  char *terms; // of a reduction, from each rank
  void *result;
  size_t elements;
  int type, op;
} communicator;

static int depth;
static _Thread_local size_t launched_bytes;

static void require(bool condition, const char *complaint) {
  if (condition) return;
  fprintf(stderr, "the double of NCCL: %s\n", complaint);
  abort();
}

static void trace(const char *name) {
  if (getenv("FIRT_DOUBLE_TRACE")) fprintf(stderr, "nccl %s %zu\n", name, launched_bytes);
  launched_bytes = 0;
}

// Messages

static message *add(communicator *c, int from, int to, int number, size_t bytes) {
  require(from >= 0 && from < c->ranks && to >= 0 && to < c->ranks, "no such rank");
  require(c->count < MOST_MESSAGES, "too many messages");
  firt_nccl_id id = c->id;
  message *m = &c->messages[c->count++];
  *m = (message){.bytes = bytes};
  snprintf(m->path, sizeof m->path, "%s/%s-%d-%d-%d", getenv("FIRT_DOUBLE_NCCL"), id.bytes, from, to, number);
  return m;
}

static void post_send(communicator *c, const void *from, size_t bytes, int peer, CUstream stream) {
  launched_bytes += peer == c->rank ? 0 : bytes;
  if (stream) return;
  const message *m = add(c, c->rank, peer, c->sent[peer]++, bytes);
  char draft[sizeof m->path + 1];
  snprintf(draft, sizeof draft, "%s~", m->path);
  FILE *file = fopen(draft, "wb");
  require(file, "cannot make a message");
  bool is_written = fwrite(from, 1, bytes, file) == bytes;
  require(fclose(file) == 0 && is_written && rename(draft, m->path) == 0, "cannot write a message");
}

static void post_receive(communicator *c, void *to, size_t bytes, int peer, CUstream stream) {
  if (!stream) add(c, peer, c->rank, c->received[peer]++, bytes)->to = to;
}

static bool progress(const message *m) {
  struct stat about;
  bool exists = stat(m->path, &about) == 0;
  if (!m->to) return !exists;
  if (!exists || (size_t)about.st_size != m->bytes) return false;
  FILE *file = fopen(m->path, "rb");
  require(file && fread(m->to, 1, m->bytes, file) == m->bytes && fclose(file) == 0, "cannot read a message");
  return unlink(m->path) == 0;
}

// Reductions

#define REDUCE(Type)                                                                                         \
  for (size_t i = 0; i < c->elements; i++) {                                                                 \
    Type x = ((Type *)c->terms)[i];                                                                          \
    for (int rank = 1; rank < c->ranks; rank++) {                                                            \
      Type y = ((Type *)c->terms)[rank * c->elements + i];                                                   \
      x = c->op == 0 ? x + y : c->op == 1 ? x * y : (c->op == 2) == (x > y) ? x : y;                         \
    }                                                                                                        \
    ((Type *)c->result)[i] = x;                                                                              \
  }

static void finish(communicator *c) {
  if (c->terms && c->type == FIRT_NCCL_F32) REDUCE(float)
  if (c->terms && c->type == FIRT_NCCL_I64) REDUCE(int64_t)
  free(c->terms);
  c->terms = NULL, c->count = 0;
}

// `step` is from one rank's part of `from` to the next.
static int collect(const char *name, communicator *c, const char *from, size_t step, char *to, size_t bytes,
                   CUstream stream) {
  require(!depth && !c->count, "a call came before the last had ended");
  for (int peer = 0; peer < c->ranks; peer++) {
    post_send(c, from + peer * step, bytes, peer, stream);
    post_receive(c, to + peer * bytes, bytes, peer, stream);
  }
  trace(name);
  return FIRT_NCCL_IN_PROGRESS;
}

static int reduce(const char *name, communicator *c, const void *from, size_t step, void *to, size_t count,
                  int type, int op, CUstream stream) {
  require(type == FIRT_NCCL_F32 || type == FIRT_NCCL_I64, "only f32 and i64 are reduced");
  size_t size = type == FIRT_NCCL_F32 ? sizeof(float) : sizeof(int64_t);
  c->terms = stream ? NULL : malloc(c->ranks * count * size);
  c->result = to, c->elements = count, c->type = type, c->op = op;
  return collect(name, c, from, step * size, stream ? to : c->terms, count * size, stream);
}

// NCCL's functions

const char *ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "an error"; }

const char *ncclGetLastError(void *comm) { return comm ? "" : "the double refused"; }

int ncclGetUniqueId(firt_nccl_id *id) {
  static int made;
  snprintf(id->bytes, sizeof id->bytes, "%d.%d", (int)getpid(), made++);
  return FIRT_NCCL_SUCCESS;
}

int ncclCommInitRankConfig(void **comm, int ranks, firt_nccl_id id, int rank, firt_nccl_config *config) {
  static char greetings[MOST_RANKS];
  if (ranks > MOST_RANKS || (*id.bytes && !getenv("FIRT_DOUBLE_NCCL"))) return INVALID_USAGE;
  require(config->magic == 0xcafebeef && !config->blocking, "the communicator must be non-blocking");
  communicator *c = *comm = calloc(1, sizeof *c);
  require(c, "out of memory");
  c->id = id, c->rank = rank, c->ranks = ranks;
  return !*id.bytes ? FIRT_NCCL_SUCCESS : collect("init", c, "", 0, greetings, 1, NULL);
}

int ncclCommGetAsyncError(void *comm, int *status) {
  communicator *c = comm;
  *status = FIRT_NCCL_SUCCESS;
  for (message *m = c->messages; m < c->messages + c->count; m++) {
    m->is_done = m->is_done || progress(m);
    if (!m->is_done) *status = FIRT_NCCL_IN_PROGRESS;
  }
  if (*status == FIRT_NCCL_SUCCESS) finish(c);
  return FIRT_NCCL_SUCCESS;
}

int ncclCommCount(void *comm, int *ranks) {
  return *ranks = ((communicator *)comm)->ranks, FIRT_NCCL_SUCCESS;
}

int ncclCommUserRank(void *comm, int *rank) {
  return *rank = ((communicator *)comm)->rank, FIRT_NCCL_SUCCESS;
}

int ncclCommCuDevice(void *comm, int *device) {
  return *device = *((communicator *)comm)->id.bytes ? FIRT_CPU : 0, FIRT_NCCL_SUCCESS;
}

int ncclCommAbort(void *comm) {
  trace("abort");
  free(((communicator *)comm)->terms);
  free(comm);
  return FIRT_NCCL_SUCCESS;
}

int ncclCommDestroy(void *comm) {
  require(!((communicator *)comm)->count,
          "a communicator with unfinished work was destroyed, which would hang");
  trace("destroy");
  free(comm);
  return FIRT_NCCL_SUCCESS;
}

int ncclGroupStart(void) { return depth++, FIRT_NCCL_SUCCESS; }

int ncclGroupEnd(void) {
  require(depth-- == 1, "groups must pair up, and not nest");
  trace("group");
  return FIRT_NCCL_IN_PROGRESS;
}

int ncclSend(const void *from, size_t count, int type, int peer, void *comm, CUstream stream) {
  require(depth && type == FIRT_NCCL_U8, "only bytes are sent, and only in groups");
  post_send(comm, from, count, peer, stream);
  return FIRT_NCCL_SUCCESS;
}

int ncclRecv(void *to, size_t count, int type, int peer, void *comm, CUstream stream) {
  require(depth && type == FIRT_NCCL_U8, "only bytes are received, and only in groups");
  post_receive(comm, to, count, peer, stream);
  return FIRT_NCCL_SUCCESS;
}

int ncclAllGather(const void *from, void *to, size_t count, int type, void *comm, CUstream stream) {
  require(type == FIRT_NCCL_U8, "only bytes are gathered");
  return collect("all_gather", comm, from, 0, to, count, stream);
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, void *comm, CUstream stream) {
  return reduce("all_reduce", comm, from, 0, to, count, type, op, stream);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int op, void *comm,
                      CUstream stream) {
  return reduce("reduce_scatter", comm, from, count, to, count, type, op, stream);
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, void *comm, CUstream stream) {
  communicator *c = comm;
  require(type == FIRT_NCCL_U8, "only bytes are broadcast");
  for (int peer = 0; c->rank == root && peer < c->ranks; peer++) post_send(c, from, count, peer, stream);
  post_receive(c, to, count, root, stream);
  trace("broadcast");
  return FIRT_NCCL_IN_PROGRESS;
}
