// The one argument of each kernel of the indexer, and the sizes that their grids depend on.
#pragma once

#include "attention/scheduler/update.h"
#include "common/arguments.h"

// Scores

enum {
  FIRT_SCORE_THREADS = 128,     // a warpgroup
  FIRT_SCORE_TILE = 64,         // keys that it takes at once
  FIRT_SCORE_Q_BYTES = 1 << 15, // of shared memory, for a block's queries
};

// Strides in bytes; 0 for a dimension that the tensor lacks. The columns of `out` are its channels.
typedef struct firt_score_operand {
  char *data;
  long long page, token, head, channel;
} firt_score_operand;

typedef struct firt_score_arguments {
  firt_score_operand q, k, scales, weights, out;
  firt_table tables[FIRT_Q_START]; // all but the positions
  long long kv_size;               // the pages or tokens of k
  int tokens, width;               // of out
  int requests;
  int splits; // blocks that share the keys of a query
  int origin; // the number that messages give to a table's first entry
  float one;  // the scale of keys that have none, where the compiler cannot see it
  bool has_lengths, causal;
  bool has_wide_q; // its rows are dense and aligned
  firt_async_error *mailbox;
} firt_score_arguments;

// Top-k

enum {
  FIRT_TOPK_THREADS = 1024,
  FIRT_TOPK_SLICE = 32 * FIRT_TOPK_THREADS, // the most entries that a block keeps in registers
  FIRT_TOPK_SHARED_SORT = 4096,             // the most that it sorts in shared memory
};

// Offsets are in elements, and are the second ones of the walk.
typedef struct firt_topk_rows {
  void *data;
  long long stride; // along a row
  firt_walk walk;
} firt_topk_rows;

// Each of a row's slices gives k results, which follow those of the slice before it.
typedef struct firt_topk_arguments {
  firt_topk_rows x, values, ids;
  const int *x_ids;          // dense, if x holds the results of slices
  unsigned long long *pairs; // [rows, padded], for a sort that outgrows shared memory
  int length, slice, slices, k;
  int resident; // blocks that the GPU runs at once
  int padded;   // k, rounded up to a power of two
} firt_topk_arguments;
