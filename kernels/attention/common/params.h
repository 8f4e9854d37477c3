// What the host tells an attention kernel. Both C and CUDA include this file.
#ifndef FIRT_ATTENTION_PARAMS_H
#define FIRT_ATTENTION_PARAMS_H

#include "common/async_error.h"
#include "common/index.h"
#include "common/tensor_map.h"

// A split of work: one tile of a request's query rows against a range of its keys, for some KV heads.
// A KV head's rows are its query heads of token 0, then those of token 1, and so on. An item repeats what
// it needs of its request, so that a block is one load away from its work.
typedef struct __attribute__((aligned(16))) firt_item {
  long long mask_begin; // the request's first byte of `mask`
  unsigned kv_begin;    // the request's first token or, if paged, its first page id's index in `tables`
  int request, q_begin, q_len, kv_len;
  int first_row, first_head;
  short rows, heads; // no rows: the block has no work
  int first_key, end_key;
  unsigned list; // where in `tables` its tiles are listed, if they are. Its keys then count along that list.
  int partial;   // where a partial result goes, or -1 if this item is all of its rows' work
  int merge;     // with a partial: the index of the firt_merge that reads it
  int next;      // the block's next item, or 0
} firt_item;

// An entry of a list of tiles is the tile's first key, above these flags.
enum {
  FIRT_TILE_PARTIAL = 1,    // mask or mask_mod hides some of it
  FIRT_TILE_HAS_UNSEEN = 2, // mask or bias leaves a key in it that no row sees
};
FIRT_SHARED unsigned firt_list_entry(int key, int flags) { return (unsigned)key << 2 | (unsigned)flags; }

// Partials that are combined once all are filled, always in the same order.
typedef struct firt_merge {
  unsigned long long state; // 0 at first; attention/common/split_kv_merge.cuh has the rest
  int first_partial, count;
  int slices;         // of the rows, which different blocks may merge; above 1 only at a root
  int partial, merge; // where the result goes, as for an item: many partials are merged as a tree
  int padding;        // named, so that no stale bytes are sent
} firt_merge;

// Where a request lies in its sequence. Key j is at kv_start + j * kv_step, and query i at
// kv_start + i + kv_len - q_len + shift, so zeros are the default. Keys that kv_skip leaves out count in both
// j and kv_len, and are hidden as those behind a window are, so that tiles stay aligned to pages.
typedef struct firt_position {
  int shift, kv_start;
  int skip;  // the first key that is not left out
  int phase; // kv_start modulo attention_chunk
} firt_position;

// Where a request's page ids are in the tables. No query sees the first `behind` of its pages, and their
// entries repeat the next one's.
typedef struct firt_page_range {
  int first, behind, count;
} firt_page_range;

// In place of a length that requests share, if there are none, or if they differ.
enum { FIRT_ANY_LENGTH = -1, FIRT_MIXED_LENGTHS = -2 };

// The start of a plan's tables in device memory. Items follow it, then merges, then page ids. Indices of
// the last two count from here, each in its own size, so that a kernel loads nothing else to find them.
typedef struct __attribute__((aligned(16))) firt_tables_header {
  int q_begin, q_end; // other rows of q are padding
  int kv_reach;       // the pages or tokens that k must have; 0 if the host has checked that
  int requests;
  int positions;     // with q_start or kv_skip: the index of the first request's firt_position
  int q_len, kv_len; // with bias or mask: the Lq and Lk that all requests with queries share
  int balanced[2];   // if an update on the device made a pass's items: its requests, and one more
  // While an update on the device runs: its blocks that are done, and what they have found.
  unsigned arrived;
  int reach_so_far;
  unsigned long long first_fault;
  firt_async_error refusal; // why that update refused its tables, if it did. The rest then means nothing.
  // For each pass and each launch of attention/scheduler/tile_lists.cuh: it has nothing to do.
  int listed[2][2];
  int ranges;     // with page tables: the index of the first request's firt_page_range
  int padding[3]; // to a multiple of an item
} firt_tables_header;

// n / value is ((2 * n * magic) >> 32) >> shift, for n below 2^31.
typedef struct firt_small_divisor {
  int value, shift;
  unsigned magic;
} firt_small_divisor;

// Strides are in bytes, and channels are dense. With 32-bit strides a 64-bit offset is one instruction.
typedef struct firt_strided {
  char *data;
  unsigned page, token, head;
} firt_strided;

// A partial row is Dv floats that are not normalised, and then its maximum and sum. The rest of this tail
// keeps rows on sectors, and in shared memory off each other's banks.
enum { FIRT_PARTIAL_TAIL_BYTES = 32 };

// The most keys that one accumulator sums; attention/common/softmax.cuh has the reason.
enum { FIRT_SEGMENT_KEYS = 1 << 15 };

// With batch_invariant, a request of this many queries gets the same bits in any chunk of its prompt.
enum { FIRT_LEAST_CHUNK = 128 };

enum { FIRT_MAX_PARAMS = 8, FIRT_MAX_PARAM_DIMS = 4 };

// A param of score_mod or mask_mod.
typedef struct firt_mod_value {
  const void *data;
  union {
    int shape[FIRT_MAX_PARAM_DIMS], integer;
    float real;
  };
} firt_mod_value;

// q_scale, k_scale or v_scale as a tensor. Strides are in elements.
typedef struct firt_scale_tensor {
  const float *data; // null if the scale is a number
  int request, head;
} firt_scale_tensor;

// bias or mask, as [batch, Hq, Lq, Lk]. Strides are in bytes, and 0 for a size of 1.
typedef struct firt_broadcast {
  const char *data;
  const char *begin, *end; // of its memory
  long long request, head, query, key;
  int requests, q_len, kv_len;
  int is_flat; // it is the plan's own copy of each request's [Lq, Lk] in turn, with sizes of 1
} firt_broadcast;

// For a batch, with its lengths as in firt_tables_header.
FIRT_SHARED int firt_broadcast_fits(const firt_broadcast *t, int requests, int q_len, int kv_len) {
  return requests == 0 || q_len == FIRT_ANY_LENGTH ||
         ((t->requests == 1 || t->requests == requests) && (t->q_len == 1 || t->q_len == q_len) &&
          (t->kv_len == 1 || t->kv_len == kv_len));
}

// A finite bias counts as at least this, which is still finite in base 2. Hosts give f32's lowest number to
// keys that are to weigh nothing.
#define FIRT_LEAST_BIAS (-2e38f)

// `indices`, as [tokens, Hkv, n]. Strides are in entries.
typedef struct firt_index_list {
  const int *data;
  long long token, head, entry;
  int places; // n times index_block
} firt_index_list;

typedef struct firt_attention_params {
  firt_strided q, k, v, out, lse, sinks, slopes; // lse.data and sinks.data may be null
  int *tables;
  const int *page_ids; // the tables, unless the pages were moved to a copy of the cache
  char *partials;      // [partials, partial_rows] partial rows
  int partial_rows;
  int first_item; // block b starts at this item plus b
  firt_small_divisor group, page;
  int q_tokens, q_heads;
  int kv_size; // k's pages or tokens
  int window_left, window_right;
  float scale;    // gives scores in base 2
  float soft_cap; // likewise in base 2
  float v_scale;
  float lse_unit; // 1, or ln 2 for natural logarithms
  int out_is_f32;
  int sinks_are_f32, sinks_are_f16; // or else bf16
  int read_once;                    // no two items read the same keys
  int device_updates;               // the kernel before may be writing the tables or the page ids
  int copies;         // from an item to its copy that walks a list of tiles, if the run has made those
  unsigned last_word; // that may be read, counting from `tables`
  firt_async_error *mailbox;
  const firt_mod_value *planned;                   // the params that mask_mod uses
  firt_mod_value given[FIRT_MAX_PARAMS];           // the others
  firt_strided q_rope, k_rope, k_scales, v_scales; // the last two are the block scales
  firt_scale_tensor q_scale_tensor, k_scale_tensor, v_scale_tensor;
  int scale_rows; // the most requests that those have entries for
  firt_small_divisor chunk;
  firt_broadcast mask, bias;
  firt_index_list indices;
} firt_attention_params;

// The wgmma family takes all of this, and the mma family just its start. Maps are [page, head, token,
// channel].
typedef struct firt_mapped_params {
  firt_attention_params params;
  firt_tensor_map k_map, v_map, rope_map;
} firt_mapped_params;

// What a kernel of two passes takes.
typedef struct firt_mixed_params {
  firt_mapped_params each[2];
} firt_mixed_params;

#endif
