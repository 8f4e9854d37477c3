// Tensors as rows, for the references and for launches.
#ifndef FIRT_OPS_LAYERS_ROWS_H
#define FIRT_OPS_LAYERS_ROWS_H

#include "ops/layers/operands.h"

// Rows are along the last dimension, and are numbered in row-major order.
int64_t firt_row_count(const firt_tensor *tensor);
int64_t firt_channel_count(const firt_tensor *tensor);
double firt_row_load(const firt_tensor *tensor, int64_t row, int64_t channel);
void firt_row_store(firt_tensor *tensor, int64_t row, int64_t channel, double value);
// Whether every row is dense, and is a whole number of aligned vectors of `width` elements. True of NULL.
bool firt_rows_are_vectors(const firt_tensor *tensor, int width);

// Of tensors that have one shape, and are not empty.
firt_rows firt_rows_of(const firt_tensor *x, const firt_tensor *second, const firt_tensor *out);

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

// Shapes the blocks for `rows` rows that each need `threads` threads: a block takes up to `most_rows` short
// rows, or an even slice of a long one. It gives the number of slices.
firt_divisor firt_slice_rows(firt_row_job *job, int64_t rows, int64_t threads, int most_rows);
firt_status firt_launch_rows(const firt_row_job *job, firt_stream *stream);

#endif
