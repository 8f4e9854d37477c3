// The tile scheduler of the persistent kernels, on the host: longest-processing-time first, with split-KV.
//
// Each work tile in turn goes to the least loaded block. One that would overload it is split along the keys,
// to fill this block and the next ones to their share, and the partial results are merged afterwards.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "ops/attention/attention.h"

enum {
  MAX_ITEMS = 1 << 24,
  BLOCK_BITS = 16, // an entry of the heap is a block's load in nanoseconds, above its number
};

// Work tiles

// Longest first over a whole batch would have every block on a different head, and none find its keys in
// L2. So that order holds only within sections of about this much KV.
enum { SECTION_BYTES = 20 << 20 };

int64_t firt_work_tile_limit(const firt_scheduler *scheduler, const firt_capacity *capacity) {
  if (scheduler->gathers)
    return firt_min(capacity->q_tokens, capacity->requests * capacity->q_len) *
           firt_tiles_of_query(scheduler) * scheduler->kv_heads;
  int64_t each =
      scheduler->reads_once ? 1 : firt_divide_up(capacity->q_len * scheduler->group, scheduler->tile_q);
  int64_t in_all = capacity->q_tokens * scheduler->group / scheduler->tile_q + capacity->requests;
  return firt_min(capacity->requests * firt_min(each, INT32_MAX), in_all) * scheduler->kv_heads;
}

// The firt_weight of all the work tiles, each head counted. A batch with one tile of rows in each request
// reads its keys once, and so is balanced as in a plan whose capacity allows no other.
static int64_t weigh_batch(firt_scheduler *scheduler, const firt_batch *batch) {
  int64_t weight = 0;
  scheduler->reads_once = true;
  for (const firt_request *request = batch->requests; request < batch->requests + batch->count; request++)
    for (int row = firt_rows_in_pass(scheduler, request); row > 0;) {
      firt_work_tile tile = firt_work_tile_ending_at(scheduler, request, row);
      row = tile.first_row;
      scheduler->reads_once &= row == 0;
      weight += firt_weight(scheduler, &tile);
    }
  return weight * scheduler->kv_heads;
}

static void sift_down(uint64_t *heap, int count, int at) {
  uint64_t entry = heap[at];
  for (int child = 2 * at + 1; child < count; child = 2 * at + 1) {
    child += child + 1 < count && heap[child + 1] < heap[child];
    if (entry < heap[child]) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = entry;
}

// Heapsort, since qsort's calls of a comparison would be a tenth of an update in decode.
static void sort_falling(uint64_t *numbers, int count) {
  for (int at = count / 2; at >= 0; at--) sift_down(numbers, count, at);
  while (--count > 0) {
    uint64_t least = numbers[0];
    numbers[0] = numbers[count];
    sift_down(numbers, count, 0);
    numbers[count] = least;
  }
}

static int compare_work_tiles(const void *first, const void *second) {
  const firt_listed_tile *a = first, *b = second;
  if (a->section != b->section) return a->section - b->section;
  if (firt_keys(&a->tile) != firt_keys(&b->tile)) return firt_keys(&b->tile) - firt_keys(&a->tile);
  if (a->tile.request != b->tile.request) return a->tile.request - b->tile.request;
  if (a->rank != b->rank) return a->rank - b->rank;
  if (a->tile.first_row != b->tile.first_row) return a->tile.first_row - b->tile.first_row;
  return a->tile.first_head - b->tile.first_head;
}

// The pass's requests, longest first, each as its complement in the low half of a number.
static int order_requests(const firt_scheduler *scheduler, const firt_batch *batch, uint64_t *order,
                          int64_t *total_keys) {
  int count = 0;
  bool in_order = true;
  for (int i = 0; i < batch->count; i++) {
    const firt_request *request = &batch->requests[i];
    if (!firt_rows_in_pass(scheduler, request)) continue;
    order[count++] = (uint64_t)request->kv_len << 32 | ~(uint32_t)i;
    in_order &= count == 1 || order[count - 2] > order[count - 1];
    *total_keys += (int64_t)request->kv_len * scheduler->kv_heads;
  }
  if (!in_order) sort_falling(order, count);
  return count;
}

// Returns the number of work tiles. One takes several heads only while that keeps it within `most_keys`.
// `order` is scratch for each request.
static int list_work_tiles(const firt_scheduler *scheduler, const firt_batch *batch, int64_t most_keys,
                           uint64_t *order, firt_listed_tile *tiles) {
  int64_t total_keys = 1, keys_before = 0;
  int requests = order_requests(scheduler, batch, order, &total_keys), count = 0;
  double sections_per_key =
      (double)firt_divide_up(total_keys, SECTION_BYTES / scheduler->key_bytes) / (double)total_keys;
  for (int i = 0; i < requests; i++) {
    int index = (int)~(uint32_t)order[i];
    const firt_request *request = &batch->requests[index];
    for (int row = firt_rows_in_pass(scheduler, request); row > 0;) {
      firt_work_tile tile = firt_work_tile_ending_at(scheduler, request, row);
      row = tile.first_row;
      tile.request = index;
      tile.heads = firt_heads_at_once(scheduler, firt_keys(&tile), most_keys);
      for (; tile.first_head < scheduler->kv_heads; tile.first_head += tile.heads) {
        double middle = (double)keys_before + (tile.first_head + 0.5) * request->kv_len;
        // Dealt out by rows, tiles give each block a sample of all of a mask, such as of a causal one's.
        int rank = scheduler->lists_tiles ? 0 : tile.first_head;
        tiles[count++] = (firt_listed_tile){tile, (int)(middle * sections_per_key), rank};
      }
    }
    keys_before += (int64_t)request->kv_len * scheduler->kv_heads;
  }
  return count;
}

// The order of the requests is near enough for decode, whose updates must be quick.
static void sort_work_tiles(const firt_scheduler *scheduler, firt_listed_tile *tiles, int count) {
  if (!scheduler->reads_once) qsort(tiles, (size_t)count, sizeof *tiles, compare_work_tiles);
}

// Limits

// With the tree that they may need.
static int partials_for(int splits) {
  return splits + (splits > FIRT_FLAT_MERGE_PARTIALS ? firt_root(splits) : 0);
}

// With batch_invariant, requests are cut into at most the root of their lengths. By Cauchy-Schwarz, the sum
// of those roots is greatest when they share the keys evenly. Trees add at most a third.
static int64_t invariant_splits(const firt_scheduler *scheduler, const firt_bounds *bounds, int most) {
  double requests = (double)bounds->capacity.requests;
  double keys = (double)bounds->kv_tokens + requests * scheduler->tile_kv;
  double splits =
      fmin(requests * partials_for(most), 4 * sqrt(requests * keys / FIRT_INVARIANT_KEYS) / 3 + 1);
  int64_t rows = firt_min(firt_max(1, bounds->capacity.q_len) * scheduler->group,
                          firt_min(firt_most_split_rows(scheduler), scheduler->most_rows));
  return (int64_t)splits * scheduler->kv_heads * firt_divide_up(rows, scheduler->tile_q);
}

void firt_limit_splits(firt_pass *pass, const firt_bounds *bounds, int64_t blocks) {
  firt_scheduler *scheduler = &pass->scheduler;
  int keys = scheduler->gathers ? scheduler->places : (int)bounds->capacity.kv_len;
  int most = firt_fixed_splits(scheduler, (int)firt_max(scheduler->least_rows, scheduler->group),
                               firt_whole_tiles(scheduler, keys)); // as mask_mod counts keys
  if (most == 0) {
    pass->partials = pass->splits = 5 * blocks / 2; // a cut fills a block and leaves a rest; trees add a few
    return;
  }
  most = (int)firt_min(most, firt_divide_up(keys, scheduler->tile_kv));
  pass->splits = most <= 1           ? 0
                 : scheduler->splits ? firt_work_tile_limit(scheduler, &bounds->capacity) * partials_for(most)
                                     : invariant_splits(scheduler, bounds, most);
  // Each block has partials of its own, and as many again serve a work tile that it shares with the next.
  pass->partials =
      scheduler->invariant ? firt_min(pass->splits, 2 * blocks * partials_for(most)) : pass->splits;
  scheduler->own_partials = pass->partials < pass->splits ? partials_for(most) : 0;
}

firt_status firt_schedule_init(firt_schedule *s, const firt_bounds *bounds, const firt_passes *passes) {
  *s = (firt_schedule){.limit.items = passes->blocks};
  int64_t tiles = 1;
  for (int i = 0; i < passes->count; i++) {
    const firt_pass *pass = &passes->each[i];
    int64_t own = firt_work_tile_limit(&pass->scheduler, &bounds->capacity);
    s->limit.partials[i] = pass->partials;
    s->limit.items += own + pass->splits;
    s->limit.merges += pass->splits / 2;
    tiles = firt_max(tiles, own);
    if (s->limit.items > MAX_ITEMS || s->limit.partials[i] * pass->partial_rows > INT32_MAX)
      return firt_fail(
          FIRT_UNSUPPORTED,
          "the plan may need %lld work items, which is too many: lower the capacity or config.splits",
          (long long)s->limit.items);
  }
  s->items = malloc((size_t)(s->limit.items + 1) * sizeof *s->items);
  s->merges = malloc((size_t)(s->limit.merges + 1) * sizeof *s->merges);
  s->tiles = malloc((size_t)tiles * sizeof *s->tiles);
  s->last_items = malloc((size_t)passes->blocks * sizeof *s->last_items);
  s->heap = malloc((size_t)passes->blocks * sizeof *s->heap);
  s->order = malloc((size_t)(bounds->capacity.requests + 1) * sizeof *s->order);
  if (s->items && s->merges && s->tiles && s->last_items && s->heap && s->order) return FIRT_OK;
  firt_schedule_free(s);
  return firt_fail(FIRT_OUT_OF_MEMORY, "out of host memory for a plan's work items");
}

void firt_schedule_free(firt_schedule *s) {
  free(s->items);
  free(s->merges);
  free(s->tiles);
  free(s->last_items);
  free(s->heap);
  free(s->order);
  *s = (firt_schedule){0};
}

// Blocks

// The state of balancing one pass.
typedef struct balance {
  firt_schedule *schedule;
  const firt_scheduler *scheduler;
  int pass, first_item, blocks; // the blocks that get work
  int untouched;                // the last of them, which have none yet
  double key_ns;                // for a block to take one key of one head
  double share;                 // of the time, for each block
} balance;

static uint64_t emptiest(const balance *b) {
  return b->schedule->heap[b->untouched ? b->blocks - b->untouched : 0];
}

static double room_of_emptiest(const balance *b) { return b->share - (double)(emptiest(b) >> BLOCK_BITS); }

// The loads become a heap only once every block has one, which most decode batches never reach.
static void load_emptiest(balance *b, double ns) {
  uint64_t *heap = b->schedule->heap;
  heap[b->untouched ? b->blocks - b->untouched : 0] += (uint64_t)ns << BLOCK_BITS;
  if (b->untouched == 0)
    sift_down(heap, b->blocks, 0);
  else if (--b->untouched == 0)
    for (int at = b->blocks / 2; at >= 0; at--) sift_down(heap, b->blocks, at);
}

static double keys_ns(const balance *b, const firt_work_tile *tile, int keys) {
  return (double)firt_whole_tiles(b->scheduler, keys) * tile->heads * b->key_ns;
}

static int emptiest_block(const balance *b) { return (int)(emptiest(b) & ((1 << BLOCK_BITS) - 1)); }

// Returns the item's index.
static int give(balance *b, int block, firt_item item) {
  firt_schedule *s = b->schedule;
  int last = s->last_items[block];
  int index = last < 0 ? b->first_item + block : (int)s->size.items++;
  if (last >= 0) s->items[last].next = index;
  s->items[index] = item;
  s->last_items[block] = index;
  return index;
}

// Splits

// The keys of the next split, to fill the emptiest block. Equal splits that are a little too long beat a
// last one that is very short.
static int balanced_split(const balance *b, const firt_work_tile *tile, bool is_whole) {
  int rest = firt_keys(tile), rows = tile->heads * tile->rows;
  double room = room_of_emptiest(b), slack = firt_slack_ns(b->scheduler, rows, b->share),
         needed = keys_ns(b, tile, rest);
  if (is_whole && needed < b->share) room -= FIRT_ITEM_NS;
  if (is_whole && needed <= room + slack) return rest;
  room = fmax(room, firt_least_split(b->scheduler, rows) * b->key_ns);
  double splits = fmax(1, floor(needed / room + 1e-6));
  double ns = needed / splits <= room + slack ? needed / splits : room;
  return (int)firt_min(rest, firt_whole_tiles(b->scheduler, (int)ceil(ns / b->key_ns / tile->heads - 1e-6)));
}

// `owner` is the block that has all the splits, in its own partials; or -1.
static void join_splits(const balance *b, const firt_work_tile *tile, const int *splits, int count,
                        int owner) {
  firt_schedule *s = b->schedule;
  firt_tree tree = firt_tree_for(b->scheduler, tile, count);
  tree.first_partial = owner < 0 ? (int)s->size.partials[b->pass] : owner * b->scheduler->own_partials;
  tree.root = (int)s->size.merges;
  if (owner < 0) s->size.partials[b->pass] += count + tree.groups;
  s->size.merges += 1 + tree.groups;
  firt_write_tree(&tree, s->merges);
  for (int i = 0; i < count; i++) firt_join_tree(&tree, i, &s->items[splits[i]]);
}

static bool can_afford(const balance *b, int splits) {
  int64_t spare = b->schedule->limit.partials[b->pass] - b->schedule->size.partials[b->pass];
  return splits <= FIRT_MAX_SPLITS && partials_for(splits) <= spare;
}

// With own_partials, splits stay in one block if it has the time, or if no other partials are left.
static bool stays_in_one_block(const balance *b, int splits, double ns) {
  return b->scheduler->own_partials && splits > 1 && (ns <= room_of_emptiest(b) || !can_afford(b, splits));
}

static double tile_ns(const balance *b, const firt_work_tile *tile, int fixed) {
  return FIRT_ITEM_NS * (double)firt_max(fixed, 1) + keys_ns(b, tile, firt_keys(tile));
}

static int fixed_splits(const balance *b, const firt_request *request, const firt_work_tile *tile) {
  return firt_fixed_splits(b->scheduler, request->q_len * b->scheduler->group, firt_keys(tile));
}

// What a cut itself costs is left out of the loads: the share could not have counted it, so the last work
// tile would find every block full. A block rarely has more than two splits.
static void assign(balance *b, const firt_request *request, firt_work_tile tile) {
  int splits[FIRT_MAX_SPLITS], count = 0;
  int fixed = fixed_splits(b, request, &tile);
  double whole_ns = tile_ns(b, &tile, fixed);
  int owner = stays_in_one_block(b, fixed, whole_ns) ? emptiest_block(b) : -1;
  do {
    int keys =
        fixed ? firt_equal_split(b->scheduler, &tile, fixed - count) : balanced_split(b, &tile, count == 0);
    if (!fixed && keys < firt_keys(&tile) && !can_afford(b, count + 2)) keys = firt_keys(&tile);
    double ns = (fixed || count == 0 ? FIRT_ITEM_NS : 0) + keys_ns(b, &tile, keys);
    splits[count++] = give(b, emptiest_block(b), firt_take_split(request, &tile, keys));
    if (owner < 0) load_emptiest(b, ns);
  } while (tile.first_key < tile.end_key);
  if (owner >= 0) load_emptiest(b, whole_ns);
  if (count > 1) join_splits(b, &tile, splits, count, owner);
}

// Passes

static firt_status balance_pass(balance *b, const firt_batch *batch, int64_t weight, firt_tile_filter *filter,
                                void *context) {
  firt_schedule *s = b->schedule;
  b->key_ns = firt_key_ns(b->scheduler, b->blocks);
  double share = (double)weight * b->key_ns / b->blocks, total = 0;
  int64_t most_keys =
      (int64_t)(firt_most_for_heads(share, firt_slack_ns(b->scheduler, 0, share)) / b->key_ns);
  int count = list_work_tiles(b->scheduler, batch, most_keys, s->order, s->tiles);
  if (filter) FIRT_TRY(filter(context, b->scheduler, s->tiles, count));
  sort_work_tiles(b->scheduler, s->tiles, count);
  const firt_listed_tile *end = s->tiles + count;
  for (const firt_listed_tile *listed = s->tiles; listed < end; listed++)
    total +=
        tile_ns(b, &listed->tile, fixed_splits(b, &batch->requests[listed->tile.request], &listed->tile));
  b->share = total / b->blocks;
  b->untouched = b->blocks;
  for (int block = 0; block < b->blocks; block++) {
    s->heap[block] = (uint64_t)block;
    s->last_items[block] = -1;
  }
  for (const firt_listed_tile *listed = s->tiles; listed < end; listed++)
    assign(b, &batch->requests[listed->tile.request], listed->tile);
  return FIRT_OK;
}

firt_status firt_schedule_batch(firt_schedule *s, const firt_passes *passes, const firt_batch *batch,
                                firt_tile_filter *filter, void *context) {
  firt_scheduler scheduler[2] = {passes->each[0].scheduler, passes->each[1].scheduler};
  long long weights[2] = {0};
  s->size = (firt_schedule_size){.items = passes->blocks};
  for (int i = 0; i < passes->count; i++) {
    weights[i] = weigh_batch(&scheduler[i], batch);
    s->size.partials[i] = (int64_t)passes->blocks * scheduler[i].own_partials;
  }
  memset(s->items, 0, (size_t)s->size.items * sizeof *s->items);
  int each_sm = scheduler[0].blocks_per_sm;
  s->blocks[0] = firt_first_pass_sms(scheduler, weights, passes->blocks / each_sm) * each_sm;
  s->blocks[1] = passes->blocks - s->blocks[0];
  for (int i = 0; i < passes->count; i++) {
    balance pass = {.schedule = s,
                    .scheduler = &scheduler[i],
                    .pass = i,
                    .first_item = i ? s->blocks[0] : 0,
                    .blocks = s->blocks[i]};
    if (pass.blocks) FIRT_TRY(balance_pass(&pass, batch, weights[i], filter, context));
  }
  return FIRT_OK;
}
