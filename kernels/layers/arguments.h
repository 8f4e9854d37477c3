// The one argument of each kernel in this folder. It is both C and CUDA.
#pragma once

#ifndef __CUDACC__
#include <math.h>
#endif

#include "attention/scheduler/update.h"
#include "common/arguments.h"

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
  double exact_eps;
  const void *bias; // of a layer norm, which may lack it and the weight
  long long bias_stride;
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
  int origin;               // the number that messages give to the first id
  firt_async_error *mailbox;
} firt_gather_arguments;

// RoPE and appends, whose strides count bytes

enum {
  FIRT_THREAD_TOKENS = FIRT_IN_FLIGHT / 2, // a thread has the same pair of vectors in each
  FIRT_MOST_BLOCK_TOKENS = 64,
  FIRT_MOST_FREQUENCIES = 256,
  FIRT_MOST_ANGLES = FIRT_THREAD_TOKENS * FIRT_MOST_FREQUENCIES, // of all the tokens of a block
  FIRT_MOST_PARTS = 5, // two each of q and k, and v; one fewer unless q has a temperature
  FIRT_LENGTH_THREADS = 1024,
};

#define FIRT_NO_POSITION (-0x7fffffffffffffffLL - 1)

// RoPE's inv_freq in closed form. Each frequency is a blend of a plain one and that one slowed down. The
// plain one's share is linear in its index and its value, and is cut to [0, 1].
typedef struct firt_inv_freq {
  double first;     // plain frequency, in cycles for each position
  double log2_step; // from one plain frequency to the next
  double slowed;
  double share, share_by_index, share_by_frequency;
  double amplitude;
  int frequencies; // 0 if nothing rotates
} firt_inv_freq;

// The frequency of pair `index`, in cycles for each position.
FIRT_SHARED double firt_inv_freq_at(const firt_inv_freq *inv_freq, int index) {
  double plain = inv_freq->first * exp2(index * inv_freq->log2_step);
  double share = inv_freq->share + inv_freq->share_by_index * index + inv_freq->share_by_frequency * plain;
  share = share < 0 ? 0 : share > 1 ? 1 : share;
  return plain * (share + (1 - share) * inv_freq->slowed);
}

// What the closed form cannot express: lists of numbers, and what differs by token beyond one position.
typedef struct firt_rope_extras {
  firt_table lists[2]; // f32 or f64, for short and long sequences; they divide the frequencies
  double short_length; // the most tokens of a short sequence; 0 if the length has no say
  double stretch;      // dynamic NTK: the lowest frequency is divided by 1 + stretch * the tokens beyond that
  double beta, period; // Llama 4's temperature: q is multiplied by 1 + beta * log(1 + whole periods)
  int multiplies;      // the lists multiply instead
  int sections[FIRT_POSITION_ROWS], sections_interleave;
} firt_rope_extras;

// One token's part of the extras.
typedef struct firt_token_extras {
  long long positions[FIRT_POSITION_ROWS];
  double log2_step;   // added to that of inv_freq
  double temperature; // which multiplies q
  int is_long;
} firt_token_extras;

FIRT_SHARED double firt_number_at(const firt_table *list, int index) {
  const char *at = list->data + index * list->step;
  return list->wide ? *(const double *)at : *(const float *)at;
}

// The length of a sequence that ends at `position`, short of overflow.
FIRT_SHARED long long firt_length_through(long long position) {
  return position + (position < -(FIRT_NO_POSITION + 1));
}

// Fills in a token's extras, given its positions.
FIRT_SHARED void firt_set_token_extras(const firt_rope_extras *extras, int frequencies, long long length,
                                       firt_token_extras *token) {
  double beyond = (double)length - extras->short_length, position = (double)token->positions[0];
  token->is_long = extras->short_length > 0 && beyond > 0;
  token->log2_step = 0;
  token->temperature = 1;
  if (token->is_long && extras->stretch > 0 && frequencies > 1)
    token->log2_step = -log2(1 + extras->stretch * beyond) / (frequencies - 1);
  if (extras->beta != 0 && position >= extras->period)
    token->temperature += extras->beta * log(1 + floor(position / extras->period));
}

// The row of positions that frequency `index` follows.
FIRT_SHARED int firt_position_row(const firt_rope_extras *extras, int index) {
  const int *sections = extras->sections;
  if (!extras->sections_interleave) return (index >= sections[0]) + (index >= sections[0] + sections[1]);
  int row = index % FIRT_POSITION_ROWS;
  return index / FIRT_POSITION_ROWS < sections[row] ? row : 0;
}

// A token's angle in cycles, given the shared frequency at `index`.
FIRT_SHARED double firt_token_cycles(const firt_rope_extras *extras, const firt_token_extras *token,
                                     int index, double frequency) {
  const firt_table *list = &extras->lists[token->is_long];
  if (list->data) {
    double entry = firt_number_at(list, index);
    frequency = extras->multiplies ? frequency * entry : frequency / entry;
  }
  if (token->log2_step != 0) frequency *= exp2(index * token->log2_step);
  return frequency * (double)token->positions[firt_position_row(extras, index)];
}

// [tokens, heads, channels], or a cache, whose `token` steps within a page.
typedef struct firt_heads {
  char *data;
  long long page, token, head, channel;
} firt_heads;

typedef enum firt_destination { FIRT_TO_TOKENS, FIRT_TO_K_CACHE, FIRT_TO_V_CACHE } firt_destination;

// Some channels of every head of one tensor, which all rotate or all do not. They are taken as pairs of
// vectors: pair p of a head starts at channel p * step, and its second vector is `gap` further on.
typedef struct firt_part {
  firt_heads from, to;
  firt_divisor head_pairs;
  float scale, inverse_scale;
  int first_pair; // among a token's
  int channels, step, gap;
  firt_destination destination;
  int rotates, has_temperature;
} firt_part;

// Where tokens go in a cache: by `slots` if those are given, else by the tables, else nowhere.
typedef struct firt_paging {
  firt_table slots, tables[FIRT_Q_START]; // all but the positions
  firt_divisor page;                      // its tokens
  long long pages;
  int requests;
  int origin; // the number that messages give to a table's first entry
  firt_async_error *mailbox;
} firt_paging;

typedef struct firt_rope_arguments {
  long long tokens;
  int pairs;            // of a token
  firt_divisor slices;  // blocks that share a token
  firt_table positions; // transposed, if it has rows
  firt_inv_freq inv_freq;
  firt_part parts[FIRT_MOST_PARTS]; // those not in use start at `pairs`
  firt_paging paging;
  firt_rope_extras extras;
  firt_table lengths; // of each token's sequence; else `length`; else, if that is 0, its request's
  long long length;
  firt_table cos, sin; // of floats, for kernels that look their angles up
} firt_rope_arguments;

typedef struct firt_length_arguments {
  firt_table positions;
  long long *length;
} firt_length_arguments;
