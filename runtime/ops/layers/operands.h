// What the layers have in common: checks of activations, lists of indices, and a launch.
#ifndef FIRT_OPS_LAYERS_OPERANDS_H
#define FIRT_OPS_LAYERS_OPERANDS_H

#include "jit/kernel.h"
#include "layers/arguments.h"
#include "ops/op.h"

// A tensor, which may be NULL, and what messages call it.
typedef struct firt_named {
  const char *name;
  firt_tensor *tensor;
} firt_named;

// Activations

firt_status firt_check_activations(firt_named x);
firt_status firt_check_same_device(firt_named x, firt_named other);
firt_status firt_check_same_kind(firt_named x, firt_named other); // the device and the dtype
firt_status firt_check_apart(firt_named written, firt_named other);
firt_status firt_check_apart_or_same(firt_named written, firt_named other);

// Rows are along the last dimension, and are numbered in row-major order.
int64_t firt_row_count(const firt_tensor *tensor);
int64_t firt_channel_count(const firt_tensor *tensor);
double firt_row_load(const firt_tensor *tensor, int64_t row, int64_t channel);
void firt_row_store(firt_tensor *tensor, int64_t row, int64_t channel, double value);
// Whether every row is dense, and is a whole number of aligned vectors of `width` elements. True of NULL.
bool firt_rows_are_vectors(const firt_tensor *tensor, int width);

// Indices

// Of one dimension, and on the CPU or the device of `user`.
firt_status firt_check_indices(firt_named indices, firt_named user);
int64_t firt_index_at(const firt_tensor *indices, int64_t i);
firt_table firt_table_of(const firt_tensor *indices); // which may be NULL

// These put a new tensor on the stream's GPU in `*sent`, which the caller releases even after a failure. In a
// capture the copy is made at once, outside the graph. There is at least one entry.
firt_status firt_send_integers(const int64_t *values, int64_t count, firt_stream *stream, firt_tensor **sent);
// It does nothing for indices that are there already, or NULL.
firt_status firt_send_indices(const firt_tensor *indices, firt_stream *stream, firt_tensor **sent);

// A launch whose blocks have `rows` rows of `lanes` threads.
typedef struct firt_row_job {
  const char *stub, *kernel;
  void *arguments;
  int64_t blocks;
  int lanes, rows;
  bool pdl;
  const firt_use *uses;
  int use_count;
} firt_row_job;

firt_status firt_launch_rows(const firt_row_job *job, firt_stream *stream);

#endif
