// What the files of this folder share. Calls go one way: delta_rule.c and causal_conv.c, then the launches of
// recurrent.c and chunked.c, then batch.c.
#ifndef FIRT_OPS_LINEAR_LINEAR_H
#define FIRT_OPS_LINEAR_LINEAR_H

#include "linear/arguments.h"
#include "ops/list.h"

// batch.c: the tables and the state, which both ops take

// Whether `count` elements, `step` bytes apart, are aligned fours at each multiple of the strides whose bits
// are joined in `strides`.
bool firt_has_fours(const char *data, firt_dtype dtype, int64_t count, int64_t step, int64_t strides);

// Checks all that needs no entry read, and points `tables` at the tensors wherever they lie. `x` has the
// tokens, and `state`, if there is one, has passed the op's own checks.
firt_status firt_locate_batch(const firt_state_tables *given, firt_named x, firt_tensor *state,
                              firt_linear_tables *tables);
// Declares the tables and then the state, after the op's other inputs and before its result.
firt_status firt_declare_batch(firt_op *op, const firt_state_tables *given, firt_tensor *state);

// What the host can tell of a batch.
typedef struct firt_batch_outline {
  int shortest, longest; // bounds on the lengths of the requests that run
  bool is_whole;         // the host has checked every entry, and each row is of a request that runs
} firt_batch_outline;

// Checks every entry of tables that are all in host memory.
firt_status firt_check_batch(const firt_linear_tables *tables, firt_batch_outline *outline);
// Checks the tables that are on the CPU, and replaces them with uploads.
firt_status firt_send_batch(firt_op *op, const firt_state_tables *given, firt_linear_tables *tables,
                            firt_batch_outline *outline);

// The launches of the delta rule

typedef struct firt_delta_call {
  firt_delta_arguments arguments;
  firt_dtype dtype, g_dtype, beta_dtype, state_dtype; // the last is f32 if there is no state
  int dim, v_dim;
  bool by_channel; // g is
  double scale;
  firt_batch_outline outline;
} firt_delta_call;

// Runs the requests of up to `longest_recurrent` tokens, zeroes the rows of no request, and checks the
// tables.
firt_status firt_launch_recurrent(firt_op *op, const firt_delta_call *call);
// Runs the longer ones. The dtype is f16 or bf16, D is 64, 128 or 256, and Dv a multiple of 64. The rows of
// q, k, v, out and a g by channel are dense, and aligned to 16 bytes.
firt_status firt_launch_chunked(firt_op *op, const firt_delta_call *call);

#endif
