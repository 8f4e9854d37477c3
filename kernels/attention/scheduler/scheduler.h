// The tile scheduler's rules: how requests become work tiles, and work tiles are split along the keys
// (split-KV). The host's scheduler and the device's both follow them, so C and CUDA include this file.
#ifndef FIRT_ATTENTION_SCHEDULER_H
#define FIRT_ATTENTION_SCHEDULER_H

#include "attention/common/params.h"
#include "common/index.h"

enum {
  FIRT_ITEM_NS = 1000,                // to fill a pipeline and to write a result
  FIRT_MERGE_NS = 1000,               // the round trips of a merge
  FIRT_MERGE_BYTES_PER_NS = 20,       // a partial result is written, then read by one SM
  FIRT_MIN_SPLIT_BYTES = 64 * 1024,   // of KV
  FIRT_FLAT_MERGE_BYTES = 128 * 1024, // above this, a tree of merges is quicker
  FIRT_FLAT_MERGE_PARTIALS = 8,
  FIRT_SLICED_PARTIAL_BYTES = 16 * 1024,
  FIRT_MAX_SLICES = 64,
};

// The splits of batch_invariant. Each block keeps room for two work tiles' partials, which bounds their
// number.
enum {
  FIRT_MAX_INVARIANT_SPLITS = 32,
  FIRT_INVARIANT_KEYS = 256, // n splits of decode take n * n times as many keys
  FIRT_MANY_KV_HEADS = 8,    // fill a card with half of those splits
  FIRT_DRAFT_ROWS = 64,      // a request that has more than decode, but no more than these, is a draft
  FIRT_MAX_DRAFT_SPLITS = 8,
  FIRT_DRAFT_KEYS = 4096, // the least in a split of a draft
};

// Which keys a query sees, by their positions.
typedef struct firt_window {
  int left, right;
  int chunk; // attention_chunk, or 0
  int kv_step;
} firt_window;

// What planning needs to know of the problem, the device, and the kernel of one pass.
typedef struct firt_scheduler {
  firt_window window;
  int group, kv_heads, v_dim;
  int key_bytes;                // of K and V, for one key of one head
  int splits, heads, invariant; // as the options ask; 0 if they do not
  int tile_q, tile_kv, teams, blocks_per_sm;
  int key_alignment; // of an item's first key
  int least_rows;    // of a request that this pass takes
  int most_rows;     // likewise
  int item_keys;     // that take one head as long as its part of an item's fixed cost
  int reads_once;    // each request is one tile of rows, so every KV byte is read once
  int lists_tiles;   // each run leaves out the tiles that its mask hides, which planning cannot know
  int own_partials;  // of each block, which it reuses for every work tile whose splits all run there in a row
  float compute_ns;  // for an SM to take one key of one head against a tile of rows
  float bandwidth, sm_bandwidth; // bytes a nanosecond that the card, and one SM, can read
  int gathers,
      places; // with indices, a work tile has rows of one query, and its keys count along so many places
} firt_scheduler;

typedef struct firt_request {
  int q_begin, q_len, kv_len;
  long long kv_begin;   // its first token or, if paged, its first entry in the batch's list of pages
  long long mask_begin; // its first byte of the mask
  firt_position at;
} firt_request;

// A tile of a request's rows, for some KV heads, with the keys that it sees.
typedef struct firt_work_tile {
  int first_row, rows, first_head, heads, first_key, end_key;
  int request;
  unsigned list; // as an item's
} firt_work_tile;

// An update on the device is one long chain of instructions, in which a division costs as much as fifty
// others. So most divisors become shifts there, and costs are floats.
#ifdef __CUDACC__
typedef float firt_cost;
static __device__ __noinline__ int firt_slow_quotient(unsigned n, unsigned by) { return n / by; }
FIRT_SHARED int firt_quotient(int n, int by) {
  return by & (by - 1) ? firt_slow_quotient(n, by) : n >> (31 - __clz(by));
}
#else
typedef double firt_cost;
FIRT_SHARED int firt_quotient(int n, int by) { return n / by; }
#endif

// The square root, rounded down, of a small number.
FIRT_SHARED int firt_root(int n) {
  int root = 0;
  while ((root + 1) * (root + 1) <= n) root++;
  return root;
}

// The position of a request's first query, counted from that of its first key.
FIRT_SHARED int firt_first_query(const firt_request *request) {
  return request->kv_len - request->q_len + request->at.shift;
}

// The request's keys at or before a position that is counted so.
FIRT_SHARED int firt_keys_through(const firt_request *request, int position, int kv_step) {
  return position < 0 ? 0
                      : (int)firt_min(request->kv_len,
                                      (kv_step > 1 ? firt_quotient(position, kv_step) : position) + 1);
}

// Lk: the request's keys but for those that kv_skip leaves out.
FIRT_SHARED int firt_kept_keys(const firt_request *request) { return request->kv_len - request->at.skip; }

// Sets `at`, for a request that has its lengths. `q_start` is null for the default.
FIRT_SHARED void firt_place_request(firt_request *request, const firt_window *window, const int *q_start,
                                    int kv_start, long long kv_skip) {
  firt_position *at = &request->at;
  at->skip = (int)firt_min(kv_skip, request->kv_len);
  at->kv_start = kv_start - at->skip * window->kv_step;
  at->shift = q_start ? *q_start - at->kv_start - (request->kv_len - request->q_len) : 0;
  at->phase = window->chunk ? (at->kv_start % window->chunk + window->chunk) % window->chunk : 0;
}

// The first position of a query's chunk. Chunks before that of the first key all stand for the nearest.
FIRT_SHARED int firt_chunk_start(const firt_window *window, const firt_request *request, int position) {
  int phase = request->at.phase;
  return position + phase < 0 ? -phase - window->chunk : position - (position + phase) % window->chunk;
}

// A query at `position` sees the keys from the first of these up to the second, if any.
FIRT_SHARED int firt_first_key(const firt_window *window, const firt_request *request, int position) {
  int first = position - window->left;
  if (window->chunk) first = (int)firt_max(first, firt_chunk_start(window, request, position));
  return (int)firt_max(firt_keys_through(request, first - 1, window->kv_step), request->at.skip);
}
FIRT_SHARED int firt_end_key(const firt_window *window, const firt_request *request, int position) {
  int last = position + window->right;
  if (window->chunk)
    last = (int)firt_min(last, firt_chunk_start(window, request, position) + window->chunk - 1);
  return firt_keys_through(request, last, window->kv_step);
}

// The pages that lie wholly before the keys that a request's first query sees. Their ids are never looked at.
FIRT_SHARED int firt_pages_behind_window(const firt_request *request, const firt_window *window, int page) {
  int keys = firt_first_key(window, request, firt_first_query(request));
  return firt_quotient(keys + (keys == request->kv_len ? page - 1 : 0), page);
}

FIRT_SHARED int firt_pages_of(const firt_request *request, int page) {
  return firt_quotient(request->kv_len + page - 1, page);
}

// With q_start, positions lie within this of 0, so that no window which is off can hide a key.
enum { FIRT_MAX_POSITION = 1 << 28 };

// A mask's last two sizes, where they have a meaning: a flat mask has neither, and a matrix only columns.
typedef struct firt_mask_shape {
  long long rows, columns;
} firt_mask_shape;

FIRT_SHARED long long firt_mask_entries(const firt_request *request) {
  return (long long)request->q_len * firt_kept_keys(request);
}

// Joins two lengths that several requests share, for the header.
FIRT_SHARED int firt_common_length(int a, int b) {
  return a == FIRT_ANY_LENGTH ? b : b == FIRT_ANY_LENGTH || a == b ? a : FIRT_MIXED_LENGTHS;
}

// Whether the mask's rows are those of the request's [Lq, Lk], or each is one whole request.
FIRT_SHARED int firt_mask_fits(firt_mask_shape shape, const firt_request *request) {
  long long entries = firt_mask_entries(request);
  return !shape.columns || !entries || shape.columns == entries ||
         (shape.columns == firt_kept_keys(request) && (!shape.rows || shape.rows == request->q_len));
}

FIRT_SHARED int firt_pass_takes(const firt_scheduler *r, int request_rows) {
  return request_rows >= r->least_rows && request_rows <= r->most_rows;
}

// The rows of a request for each KV head, or 0 if it belongs to the other pass.
FIRT_SHARED int firt_rows_in_pass(const firt_scheduler *r, const firt_request *request) {
  int rows = request->q_len * r->group;
  return firt_pass_takes(r, rows) ? rows : 0;
}

// With indices: the tiles of rows that a query has for each KV head.
FIRT_SHARED int firt_tiles_of_query(const firt_scheduler *r) {
  return firt_quotient(r->group + r->tile_q - 1, r->tile_q);
}

// Tiles are counted from the last row, so that the partial one is the first, which under a causal mask has
// the fewest keys to waste time on.
FIRT_SHARED firt_work_tile firt_work_tile_ending_at(const firt_scheduler *r, const firt_request *request,
                                                    int end_row) {
  int last_query = firt_quotient(end_row - 1, r->group), start = firt_first_query(request);
  int first_row = (int)firt_max(r->gathers ? last_query * r->group : 0, end_row - r->tile_q);
  int end_key = firt_end_key(&r->window, request, last_query + start);
  int first_key = firt_first_key(&r->window, request, firt_quotient(first_row, r->group) + start);
  if (end_key <= first_key)
    first_key = end_key = 0;
  else if (r->gathers)
    first_key = 0, end_key = r->places;
  first_key = firt_quotient(first_key, r->key_alignment) * r->key_alignment;
  firt_work_tile tile = {first_row, end_row - first_row, 0, 1, first_key, end_key, 0, 0};
  return tile;
}

FIRT_SHARED int firt_keys(const firt_work_tile *tile) { return tile->end_key - tile->first_key; }

FIRT_SHARED int firt_whole_tiles(const firt_scheduler *r, int keys) {
  return firt_quotient(keys + r->tile_kv - 1, r->tile_kv) * r->tile_kv;
}

// More heads at once mean fewer items, longer runs of adjacent bytes, and less adding up between teams. But
// a work tile that has to be cut should take one, since its partial results grow with its heads.
FIRT_SHARED int firt_heads_at_once(const firt_scheduler *r, long long keys, long long most_keys) {
  if (r->heads) return r->heads;
  int heads = r->invariant ? 1 : r->teams;
  while (heads > 1 && ((r->kv_heads & (heads - 1)) || heads * keys > most_keys)) heads /= 2;
  return heads;
}

// Costs

// For one of `blocks` working blocks to take one key of one head.
FIRT_SHARED firt_cost firt_key_ns(const firt_scheduler *r, int blocks) {
  firt_cost bandwidth = (firt_cost)r->bandwidth * r->blocks_per_sm / blocks;
  firt_cost reading = r->key_bytes / (bandwidth < r->sm_bandwidth ? bandwidth : r->sm_bandwidth);
  return r->blocks_per_sm *
         ((r->reads_once || r->gathers) && reading > r->compute_ns ? reading : r->compute_ns);
}

// The time for one head of a work tile, in keys, with its part of an item's fixed cost.
FIRT_SHARED long long firt_weight(const firt_scheduler *r, const firt_work_tile *tile) {
  return firt_whole_tiles(r, firt_keys(tile)) + r->item_keys;
}

FIRT_SHARED long long firt_partial_bytes(const firt_scheduler *r, long long rows) {
  return rows * r->v_dim * 4;
}

// The least keys, all heads counted, that are worth a split of their own. A gathered key takes far longer
// than its bytes do.
FIRT_SHARED firt_cost firt_least_split(const firt_scheduler *r, long long rows) {
  long long partial = firt_partial_bytes(r, rows);
  return (firt_cost)firt_max(FIRT_MIN_SPLIT_BYTES, r->gathers ? partial / 2 : 2 * partial) / r->key_bytes;
}

// By how much a block may pass its share of the time before a cut is the quicker way. Blocks that stream
// may differ more: those that end early leave their bandwidth to the others. So may those whose
// mask leaves an unknown part of the work, in which a cut weighs more, and those of wide heads, which a cut
// puts out of step in L2.
FIRT_SHARED firt_cost firt_slack_ns(const firt_scheduler *r, long long rows, firt_cost share) {
  firt_cost cut =
      FIRT_ITEM_NS + FIRT_MERGE_NS + (firt_cost)firt_partial_bytes(r, rows) / FIRT_MERGE_BYTES_PER_NS;
  firt_cost spread = (firt_cost)(r->reads_once || r->lists_tiles ? 0.06f
                                 : r->v_dim > 256                ? 0.04f
                                                                 : 0) *
                     share;
  if (r->reads_once) cut *= 2;
  return cut > spread ? cut : spread;
}

// The longest that a work tile may become by taking several heads. If they made a few blocks do a small
// batch, each would want more bandwidth than an SM has.
FIRT_SHARED firt_cost firt_most_for_heads(firt_cost share, firt_cost slack) {
  return share + (slack < (firt_cost)0.4 * share ? slack : (firt_cost)0.4 * share);
}

// Decode fills the memory bus with about half of the SMs, so two passes divide the SMs, and prefill's
// arithmetic hides behind decode's reading. Returns the first's part, whose blocks come first in the grid.
FIRT_SHARED int firt_first_pass_sms(const firt_scheduler scheduler[2], const long long weights[2], int sms) {
  if (!weights[0] || !weights[1]) return weights[1] ? 0 : sms;
  firt_cost first = (firt_cost)weights[0] * firt_key_ns(&scheduler[0], 1) / scheduler[0].blocks_per_sm;
  const firt_cost CROWDING = (firt_cost)1.14; // beside prefill, an SM reads more slowly than alone
  firt_cost second =
      CROWDING * (firt_cost)weights[1] * firt_key_ns(&scheduler[1], 1) / scheduler[1].blocks_per_sm;
  int fewer =
      (int)firt_min(sms - 1, (long long)(sms * (first < second ? first : second) / (first + second)) + 1);
  return first < second ? fewer : sms - fewer; // rounding down could double the smaller one's time
}

// Splits

// The most rows of a request whose keys may be cut.
FIRT_SHARED int firt_most_split_rows(const firt_scheduler *r) {
  return r->invariant && !r->splits ? (int)firt_max(FIRT_DRAFT_ROWS, r->group) : r->most_rows;
}

// How many splits the options ask for, or 0 if that is for the balance to decide. With batch_invariant
// decode is cut into as many as the root of its length: between too few for one long request and too many for
// a full batch. A draft's partials are larger, so it gets fewer. A chunk of a prompt is never cut, since its
// splits would depend on where it ends. With indices a query has the same bits in decode and in a prompt, so
// neither is.
FIRT_SHARED int firt_fixed_splits(const firt_scheduler *r, int request_rows, int keys) {
  if (r->invariant && r->gathers) return r->splits ? r->splits : 1;
  if (r->invariant && request_rows >= FIRT_LEAST_CHUNK * r->group) return 1;
  if (r->splits || !r->invariant) return r->splits;
  if (request_rows > firt_most_split_rows(r)) return 1;
  if (request_rows > firt_max(16, r->group))
    return (int)firt_max(1, firt_min(keys / FIRT_DRAFT_KEYS, FIRT_MAX_DRAFT_SPLITS));
  int most = FIRT_MAX_INVARIANT_SPLITS / (r->kv_heads >= FIRT_MANY_KV_HEADS ? 2 : 1);
  return (int)firt_max(1, firt_root((int)firt_min(keys / FIRT_INVARIANT_KEYS, (long long)most * most)));
}

// The keys of the next of `splits` equal splits of what is left of a work tile.
FIRT_SHARED int firt_equal_split(const firt_scheduler *r, const firt_work_tile *tile, int splits) {
  if (splits <= 1) return firt_keys(tile);
  return (int)firt_min(firt_keys(tile), firt_whole_tiles(r, (firt_keys(tile) + splits - 1) / splits));
}

// Takes a work tile's next `keys` keys.
FIRT_SHARED firt_item firt_take_split(const firt_request *request, firt_work_tile *tile, int keys) {
  firt_item item = {request->mask_begin,
                    (unsigned)request->kv_begin,
                    tile->request,
                    request->q_begin,
                    request->q_len,
                    request->kv_len,
                    tile->first_row,
                    tile->first_head,
                    (short)tile->rows,
                    (short)tile->heads,
                    tile->first_key,
                    tile->first_key + keys,
                    tile->list,
                    -1,
                    0,
                    0};
  tile->first_key += keys;
  return item;
}

// The merges of a work tile's splits: a root, in slices if the splits are large, or over a level of groups if
// they are small and many. It takes splits + groups partials, and 1 + groups merges.
typedef struct firt_tree {
  int splits, slices, groups, first_partial, root;
} firt_tree;

FIRT_SHARED firt_tree firt_tree_for(const firt_scheduler *r, const firt_work_tile *tile, int splits) {
  int rows = tile->heads * tile->rows;
  firt_tree tree = {splits, 1, 0, 0, 0};
  if (firt_partial_bytes(r, rows) >= FIRT_SLICED_PARTIAL_BYTES)
    tree.slices = (int)firt_min(firt_min(splits, rows), FIRT_MAX_SLICES);
  else if (splits > FIRT_FLAT_MERGE_PARTIALS && splits * firt_partial_bytes(r, rows) > FIRT_FLAT_MERGE_BYTES)
    tree.groups = firt_root(splits);
  return tree;
}

FIRT_SHARED void firt_write_tree(const firt_tree *t, firt_merge *merges) {
  int inner = t->first_partial + t->splits;
  firt_merge root = {
      0, t->groups ? inner : t->first_partial, t->groups ? t->groups : t->splits, t->slices, -1, 0, 0};
  merges[t->root] = root;
  for (int group = 0; group < t->groups; group++) {
    int first = group * t->splits / t->groups, end = (group + 1) * t->splits / t->groups;
    firt_merge merge = {0, t->first_partial + first, end - first, 1, inner + group, t->root, 0};
    merges[t->root + 1 + group] = merge;
  }
}

FIRT_SHARED void firt_join_tree(const firt_tree *t, int split, firt_item *item) {
  item->partial = t->first_partial + split;
  item->merge = t->groups ? t->root + 1 + ((split + 1) * t->groups - 1) / t->splits : t->root;
}

#endif
