// The argument of gemv.cuh, and the sizes that its launch depends on. It is both C and CUDA.
#pragma once

#include "common/arguments.h"

enum {
  FIRT_GEMV_WARPS = 8,
  FIRT_GEMV_TILE = 16,      // rows of weights that a block works on at once
  FIRT_GEMV_GROUP = 8,      // rows of x in one mma.sync
  FIRT_GEMV_MOST_ROWS = 16, // of x
  FIRT_GEMV_LINE = 128,     // bytes of each row that a warp takes in one step
};

// Dense rows. Their addresses are multiples of FIRT_WIDE.
typedef struct firt_gemv_rows {
  const char *data;
  long long stride; // in bytes
  int count;
} firt_gemv_rows;

typedef struct firt_gemv_arguments {
  firt_gemv_rows x, weights;
  int row_bytes;                 // of both; a multiple of FIRT_WIDE
  int block_rows, longer_blocks; // each block's rows of weights; the first blocks have one more
  int bias_is_f32, out_is_f32;
  const void *bias; // may be NULL
  void *out;
  long long bias_stride, out_row, out_column; // in elements
} firt_gemv_arguments;

// A block's shared memory: these stages, and then two sets of sums.
FIRT_SHARED int firt_gemv_stage_bytes(int x_rows) {
  return FIRT_GEMV_WARPS * (FIRT_GEMV_TILE + x_rows) * FIRT_GEMV_LINE;
}

FIRT_SHARED int firt_gemv_sum_bytes(int x_rows) {
  return FIRT_GEMV_WARPS * FIRT_GEMV_TILE * x_rows * (int)sizeof(float);
}
