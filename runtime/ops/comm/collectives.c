// The plain collectives. NCCL takes dense memory, so other tensors go through copies.
#include <inttypes.h>

#include "ops/comm/comm.h"

typedef struct collective {
  const char *name;
  firt_pattern pattern;
  bool splits, joins; // the first dimension of x into shares; the ranks' shares along that of out
  firt_comm_op op;
} collective;

static firt_status find_type(firt_dtype dtype, firt_comm_op op, int *type) {
  static const int TYPES[] = {
      [FIRT_F16] = FIRT_NCCL_F16, [FIRT_BF16] = FIRT_NCCL_BF16, [FIRT_F32] = FIRT_NCCL_F32,
      [FIRT_F64] = FIRT_NCCL_F64, [FIRT_I32] = FIRT_NCCL_I32,   [FIRT_I64] = FIRT_NCCL_I64,
      [FIRT_U8] = FIRT_NCCL_U8};
  if ((unsigned)op > FIRT_COMM_MIN) return firt_refuse("op is %d, which is not a firt_comm_op", (int)op);
  *type = (int)dtype < FIRT_COUNT(TYPES) ? TYPES[dtype] : 0;
  if (*type) return FIRT_OK;
  return firt_refuse("x is %s, but a reduction takes f16, bf16, f32, f64, i32, i64 or u8",
                     firt_dtype_name(dtype));
}

// Of one rank, which only has to give a number a dimension.
static firt_status copy_alone(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  FIRT_TEMPORARY firt_tensor *view = NULL;
  if (to->layout.dims != from->layout.dims) FIRT_TRY(firt_tensor_view(from, 1, to->layout.shape, &view));
  return firt_copy(to, view ? view : from, stream);
}

static firt_status exchange(firt_comm *comm, const collective *c, int type, firt_tensor *x,
                            firt_stream *stream, firt_tensor *out) {
  static const char *const OPS[] = {" (sum)", " (product)", " (max)", " (min)"};
  if (comm->ranks == 1) return copy_alone(out, x, stream);
  FIRT_TEMPORARY firt_tensor *packed = NULL, *landing = NULL;
  FIRT_TRY(firt_make_dense(&x, stream, &packed));
  bool is_in_place = c->pattern == FIRT_ALL_REDUCE && firt_same_view(x, out);
  if (!firt_tensor_is_dense(out) || (!is_in_place && firt_tensors_overlap(x, out)))
    FIRT_TRY(firt_create_like(out, comm->device, out->layout.dtype, stream, &landing));
  bool chooses = !type || c->op == FIRT_COMM_MAX || c->op == FIRT_COMM_MIN; // so an LSE stays one
  firt_movement movement = {c->pattern,
                            {x},
                            {landing ? landing : out},
                            .type = type,
                            .op = (int)c->op,
                            .keeps_bases = chooses && is_in_place};
  FIRT_TRY(firt_comm_move(comm, &movement, stream, "%s%s of %s %s", c->name, type ? OPS[c->op] : "",
                          FIRT_TYPED(x)));
  bool passes_base = chooses && !is_in_place && firt_tensor_count(x);
  firt_status status = passes_base ? firt_note_gather(stream, movement.to[0], x) : FIRT_OK;
  return firt_unrepeatable(status == FIRT_OK && landing ? firt_copy(out, landing, stream) : status);
}

static firt_status run(firt_comm *comm, const collective *c, firt_tensor *x, firt_stream *stream,
                       firt_tensor **out) {
  FIRT_TRY(firt_check_comm(comm, stream));
  FIRT_TRY(firt_check_resident(comm, "x", x));
  FIRT_REQUIRE(out);
  int type = 0;
  if (c->pattern == FIRT_ALL_REDUCE || c->pattern == FIRT_REDUCE_SCATTER)
    FIRT_TRY(find_type(x->layout.dtype, c->op, &type));
  firt_layout wanted = x->layout;
  if (c->splits && (wanted.dims == 0 || wanted.shape[0] % comm->ranks != 0))
    return firt_refuse("x is %s, but its first size must be a multiple of the %d ranks", FIRT_SHAPE(&wanted),
                       comm->ranks);
  if (c->splits) wanted.shape[0] /= comm->ranks;
  if (c->joins && wanted.dims == 0) wanted.shape[wanted.dims++] = 1;
  if (c->joins && __builtin_mul_overflow(wanted.shape[0], comm->ranks, &wanted.shape[0]))
    return firt_refuse("x is %s, which is too large to gather", FIRT_SHAPE(&x->layout));
  FIRT_BEGIN_OP(op, wanted.device, stream, false);
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  return firt_op_end(&op, exchange(comm, c, type, x, stream, *out));
}

firt_status firt_comm_all_gather(firt_comm *comm, firt_tensor *x, firt_stream *stream, firt_tensor **out) {
  return run(comm, &(collective){"all_gather", FIRT_ALL_GATHER, .joins = true}, x, stream, out);
}

firt_status firt_comm_all_to_all(firt_comm *comm, firt_tensor *x, firt_stream *stream, firt_tensor **out) {
  return run(comm, &(collective){"all_to_all", FIRT_TO_EACH, .splits = true, .joins = true}, x, stream, out);
}

firt_status firt_comm_all_reduce(firt_comm *comm, firt_tensor *x, firt_comm_op op, firt_stream *stream,
                                 firt_tensor **out) {
  return run(comm, &(collective){"all_reduce", FIRT_ALL_REDUCE, .op = op}, x, stream, out);
}

firt_status firt_comm_reduce_scatter(firt_comm *comm, firt_tensor *x, firt_comm_op op, firt_stream *stream,
                                     firt_tensor **out) {
  return run(comm, &(collective){"reduce_scatter", FIRT_REDUCE_SCATTER, .splits = true, .op = op}, x, stream,
             out);
}

typedef enum role { BROADCASTS, SENDS, RECEIVES } role;

// Passes x from one rank to another, or to all.
static firt_status pass(firt_comm *comm, role own, firt_tensor *x, int peer, firt_stream *stream) {
  FIRT_TRY(firt_check_comm(comm, stream));
  FIRT_TRY(firt_check_resident(comm, "x", x));
  if (peer < 0 || peer >= comm->ranks)
    return firt_refuse("%s is %d, but the ranks are 0 to %d", own == BROADCASTS ? "root" : "peer", peer,
                       comm->ranks - 1);
  if (own != BROADCASTS && peer == comm->rank) return firt_refuse("peer is %d, which is this rank", peer);
  if (own != SENDS) FIRT_TRY(firt_check_writable("x", x));
  if (comm->ranks == 1) return FIRT_OK;
  FIRT_TEMPORARY firt_tensor *packed = NULL;
  firt_tensor *dense = x;
  FIRT_TRY(firt_make_dense(&dense, stream, &packed));
  firt_movement movement = {own == BROADCASTS ? FIRT_BROADCAST : FIRT_WITH_ONE,
                            {own == RECEIVES ? NULL : dense},
                            {own == SENDS ? NULL : dense},
                            .peer = peer};
  FIRT_TRY(firt_comm_move(comm, &movement, stream, "%s of %s %s from rank %d",
                          own == BROADCASTS ? "broadcast" : "send and recv", FIRT_TYPED(x),
                          own == SENDS ? comm->rank : peer));
  return packed && own != SENDS ? firt_unrepeatable(firt_copy(x, packed, stream)) : FIRT_OK;
}

firt_status firt_comm_broadcast(firt_comm *comm, firt_tensor *x, int root, firt_stream *stream) {
  return pass(comm, BROADCASTS, x, root, stream);
}

firt_status firt_comm_send(firt_comm *comm, firt_tensor *x, int peer, firt_stream *stream) {
  return pass(comm, SENDS, x, peer, stream);
}

firt_status firt_comm_recv(firt_comm *comm, firt_tensor *x, int peer, firt_stream *stream) {
  return pass(comm, RECEIVES, x, peer, stream);
}

firt_status firt_comm_barrier(firt_comm *comm, firt_stream *stream) {
  FIRT_TRY(firt_check_comm(comm, stream));
  if (comm->ranks == 1) return FIRT_OK;
  return firt_comm_move(comm, &(firt_movement){.pattern = FIRT_TO_ALL}, stream, "barrier");
}
