// The one argument of each kernel in tensor/ and lse/, and the sizes that the small ops' grids depend on.
#pragma once

#ifndef __CUDACC__
#include <stdbool.h>
#endif

#include "common/format.h"

enum {
  FIRT_THREADS = 256,                        // in a block
  FIRT_WIDE = 16,                            // bytes in the widest access
  FIRT_IN_FLIGHT = 4,                        // loads that a thread starts before it needs the first
  FIRT_TILE = FIRT_THREADS * FIRT_IN_FLIGHT, // elements for a block of an elementwise kernel
  FIRT_PAIR_CHUNKS = FIRT_IN_FLIGHT / 2,     // of each of two states, that a thread loads at once
};

typedef struct firt_move_arguments {
  unsigned pattern[FIRT_WIDE / 4];
  void *to;
  const void *from; // NULL writes the start of `pattern` everywhere
  int word;         // bytes in what `walk` counts: a power of two up to FIRT_WIDE
  firt_walk walk;   // of `to` and `from`
} firt_move_arguments;

enum {
  FIRT_SIDE = 64, // elements along each side of a transposed tile
  FIRT_PACK = 4,  // neighbours that a transpose, a scan or a reduction of columns moves at once
};

// x is the axis along which `to` is dense, and y that of `from`.
typedef struct firt_transpose_arguments {
  void *to;
  const void *from;
  long long width, height;      // along x and y
  long long from_step, to_step; // likewise
  firt_divisor tiles_x, tiles_y;
  firt_walk planes; // the other axes, of `to` and `from`
} firt_transpose_arguments;

typedef struct firt_allclose_arguments {
  const void *a, *b;
  firt_format a_format, b_format;
  double rtol, atol;
  unsigned char *differ; // set if any pair is not close
  firt_walk walk;
} firt_allclose_arguments;

typedef struct firt_randn_arguments {
  void *to; // dense
  long long count;
  unsigned long long seed;
  firt_format format;
} firt_randn_arguments;

typedef struct firt_sleep_arguments {
  unsigned long long nanoseconds;
} firt_sleep_arguments;

// A tensor, with strides in elements along the axes of the space, or a number.
typedef struct firt_map_operand {
  union {
    void *data;
    unsigned long long bits; // of the number, from the first byte
  };
  long long strides[FIRT_MAX_AXES];
} firt_map_operand;

// The elements of the result, in the order of its memory. The first axis is innermost. The operands follow
// this in the argument, the result first, and a kernel declares no more of them than it has.
typedef struct firt_map_space {
  long long count;
  long long dense_tiles; // leading tiles that are whole, and dense and aligned in every tensor
  bool has_wide_rows;    // the first axis is made of aligned chunks, each dense or one repeated element
  int dims;
  firt_divisor sizes[FIRT_MAX_AXES];
} firt_map_space;

enum {
  FIRT_NARROW_IN_FLIGHT = 2 * FIRT_IN_FLIGHT, // single elements that a reducing thread loads at once
  FIRT_PARTIAL_BYTES = 24,                    // room for what a block found in its share of a row
};

// A row is the elements that give one result.
typedef struct firt_reduce_arguments {
  const void *from;
  void *to;
  void *partials;  // [rows, splits], if there are splits
  firt_walk rows;  // of `from` and `to`
  firt_walk row;   // its second offsets are those in `from`
  int splits;      // blocks that share a row
  int lane_bits;   // 2^lane_bits threads of a block share a row,
  bool along_rows; // and are neighbours; otherwise neighbours have neighbouring rows
  bool has_dense_rows;
  bool has_wide_rows;   // a row's first axis is made of aligned chunks
  bool combines_splits; // this is the second launch
  bool wants_index;
  long long column_step; // in `to`, if each entry of `rows` stands for FIRT_PACK neighbours
  double correction;     // of a variance
} firt_reduce_arguments;

// A tile is one segment of some rows. Each entry of `rows` may stand for several neighbours.
typedef struct firt_cumsum_arguments {
  const void *from;
  void *to;
  unsigned *tickets; // if rows are split: a count of the tiles that blocks have taken,
  void *posts;       // and [2, tiles, rows of a tile] sums; all zeros at first
  firt_walk rows;    // of `from` and `to`
  firt_offsets step; // along a row
  long long length;
  firt_divisor groups; // tiles of the same segment
  int tiles;
  int window;    // segments in a look-back
  int lane_bits; // 2^lane_bits threads of a block share a row
} firt_cumsum_arguments;

// The values or LSEs of attention states, with strides in elements; 0 for a dimension that it lacks.
typedef struct firt_states {
  void *data;
  long long token, state, head, channel;
} firt_states;

// A row is one head of one token. A chunk is what a thread loads at once: FIRT_WIDE bytes, or one element.
typedef struct firt_merge_arguments {
  firt_states v[2], s[2]; // two states, or in [0] a stack of `states`
  firt_states out, lse;
  long long rows, chunks, states;
  firt_divisor heads;
  int lane_bits;            // 2^lane_bits neighbouring threads of a warp share a row
  float to_log2, from_log2; // factors between the LSEs' base and base 2
} firt_merge_arguments;
