// The argument of gemv.cuh, and the sizes that its launch depends on. It is both C and CUDA.
#pragma once

#include "common/arguments.h"

enum {
  FIRT_GEMV_WARPS = 8,
  FIRT_GEMV_TILE = 16,     // the most rows of weights that a block works on at once
  FIRT_GEMV_GROUP = 4,     // rows of x in one mma.sync
  FIRT_GEMV_MOST_ROWS = 8, // of x; with more, cuBLASLt is as quick
  FIRT_GEMV_STEP = 1024,   // bytes of each row that a block takes at once
  FIRT_GEMV_MOST_STAGES = 8,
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
  int tile_rows, stages;
  int preloaded, prefetched; // steps of weights that go to shared memory, or to L2, before the wait
  int bias_is_f32, out_is_f32;
  const void *bias; // may be NULL
  void *out;
  long long bias_stride, out_row, out_column; // in elements
} firt_gemv_arguments;

// A block's shared memory has the stages, and then a tail: two sets of sums, and a barrier.
FIRT_SHARED int firt_gemv_stage_bytes(const firt_gemv_arguments *a) {
  return (a->tile_rows + a->x.count) * FIRT_GEMV_STEP;
}

FIRT_SHARED int firt_gemv_sums_bytes(const firt_gemv_arguments *a) {
  return 2 * FIRT_GEMV_WARPS * FIRT_GEMV_TILE * a->x.count * (int)sizeof(float);
}

FIRT_SHARED int firt_gemv_tail_bytes(const firt_gemv_arguments *a) {
  return firt_gemv_sums_bytes(a) + FIRT_WIDE;
}
