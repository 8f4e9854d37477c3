// The one argument of each kernel in this folder. It is both C and CUDA.
#pragma once

#ifndef __CUDACC__
#include <math.h>
#endif

#include "attention/update.h"
#include "shared/arguments.h"

// Norms and gates, whose strides count elements

enum { FIRT_X, FIRT_SECOND, FIRT_OUT, FIRT_ROW_TENSORS }; // the second is the residual, or `up`

enum {
  FIRT_MOST_NORM_THREADS = 1024,
  FIRT_GATE_VECTORS = FIRT_IN_FLIGHT / 2, // of each input, for each thread
};

typedef struct firt_row_tensor {
  void *data;
  long long channel, strides[FIRT_MAX_AXES];
} firt_row_tensor;

// Tensors of one shape. Their rows lie along `dims` axes (none for one row), of which the first is innermost.
typedef struct firt_rows {
  long long count, channels;
  int dims;
  firt_row_tensor tensors[FIRT_ROW_TENSORS];
  firt_divisor sizes[FIRT_MAX_AXES];
} firt_rows;

typedef struct firt_norm_arguments {
  const void *weight;
  long long weight_stride;
  float eps, share, weight_offset; // `share` is 1 / channels
  firt_rows rows;
} firt_norm_arguments;

typedef struct firt_gate_arguments {
  firt_divisor slices; // blocks that share a row
  firt_rows rows;
} firt_gate_arguments;

// Gathers, whose strides count words

typedef struct firt_gather_arguments {
  const void *table;
  void *out;
  firt_table ids;
  long long rows, words;    // of the table; of the result
  firt_divisor width;       // words in a row
  firt_offsets row, column; // strides of the table and the result
} firt_gather_arguments;

// RoPE and appends, whose strides count bytes

enum {
  FIRT_THREAD_TOKENS = FIRT_IN_FLIGHT / 2, // a thread has the same pair of vectors in each
  FIRT_MOST_BLOCK_TOKENS = 64,
  FIRT_MOST_FREQUENCIES = 256,
  FIRT_MOST_ANGLES = FIRT_THREAD_TOKENS * FIRT_MOST_FREQUENCIES, // of all the tokens of a block
  FIRT_MOST_PARTS = 4,                                           // two each of q and k; or q, two of k, and v
};

#define FIRT_NO_POSITION (-0x7fffffffffffffffLL - 1)

// Every scaling is a blend of a plain frequency and that frequency slowed down. The plain one's share is
// linear in its index and its value, and is cut to [0, 1].
typedef struct firt_spectrum {
  double log2_step; // from one plain frequency to the next
  double slowed;
  double share, share_by_index, share_by_turns;
  double amplitude;
  int frequencies; // 0 if nothing turns
} firt_spectrum;

// In turns for each position.
FIRT_SHARED double firt_frequency(const firt_spectrum *spectrum, int index) {
  const double turns_in_radian = 0.15915494309189535;
  double plain = turns_in_radian * exp2(index * spectrum->log2_step);
  double share = spectrum->share + spectrum->share_by_index * index + spectrum->share_by_turns * plain;
  share = share < 0 ? 0 : share > 1 ? 1 : share;
  return plain * (share + (1 - share) * spectrum->slowed);
}

// [tokens, heads, channels], or a cache, whose `token` steps within a page.
typedef struct firt_heads {
  char *data;
  long long page, token, head, channel;
} firt_heads;

typedef enum firt_home { FIRT_TO_TOKENS, FIRT_TO_K_CACHE, FIRT_TO_V_CACHE } firt_home;

// Some channels of every head of one tensor, which all turn or all do not. They are taken as pairs of
// vectors: pair p of a head starts at channel p * step, and its second vector is `gap` further on.
typedef struct firt_part {
  firt_heads from, to;
  firt_divisor head_pairs;
  float scale, inverse_scale;
  int first_pair; // among a token's
  int channels, step, gap;
  firt_home home;
  int turns;
} firt_part;

// Where tokens go in a cache: by `slots` if those are given, else by the tables, else nowhere.
typedef struct firt_paging {
  firt_table slots, tables[FIRT_TABLES];
  firt_divisor page; // its tokens
  long long pages;
  int requests;
} firt_paging;

typedef struct firt_heads_arguments {
  long long tokens;
  int pairs;           // of a token
  firt_divisor slices; // blocks that share a token
  firt_table positions;
  firt_spectrum spectrum;
  firt_part parts[FIRT_MOST_PARTS]; // those not in use start at `pairs`
  firt_paging paging;
} firt_heads_arguments;
