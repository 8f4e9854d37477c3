// Each unit in turn goes to the least loaded block. One that would overload it is cut along the keys, into
// pieces that fill this block and the next ones to their share, and the pieces are merged afterwards.
#include "ops/attention/schedule.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

static const double ITEM_NS = 1000;          // to fill a pipeline and to write a result
static const double MERGE_NS = 1000;         // the round trips of a merge
static const double MERGE_BYTES_PER_NS = 20; // a partial result is written, then read by one SM
static const double STREAMING_SLACK = 0.06;  // blocks that end early leave their bandwidth to the others

enum {
  MIN_PIECE_BYTES = 64 * 1024,   // of KV
  FLAT_MERGE_BYTES = 128 * 1024, // above this, a tree of merges is quicker
  FLAT_MERGE_SLOTS = 8,
  MAX_INVARIANT_PIECES = 32,
  MAX_ITEMS = 1 << 24,
  BLOCK_BITS = 16, // an entry of the heap is a block's load in nanoseconds, above its number
};

// Limits

// With batch_invariant the pieces depend on the request alone. Their number grows as the root of its
// length, between too few for one long request and too many for a full batch. Only decode is cut.
static int invariant_pieces(const firt_problem *problem, int64_t request_rows, int64_t keys) {
  if (request_rows > firt_max(16, firt_group(problem))) return 1;
  return (int)firt_max(1, firt_min(MAX_INVARIANT_PIECES, (int64_t)(sqrt((double)keys) / 16)));
}

static int64_t slot_limit(const firt_problem *problem, const firt_capacity *capacity,
                          const firt_strategy *strategy, int index) {
  const firt_pass *pass = &strategy->passes[index];
  int64_t pieces, units;
  if (problem->config.splits) {
    pieces = firt_min(problem->config.splits, firt_divide_up(capacity->kv_len, pass->tiling.tile_kv));
    units = firt_unit_limit(problem, capacity, pass);
  } else if (problem->batch_invariant) {
    pieces = index == strategy->count - 1 ? invariant_pieces(problem, 1, capacity->kv_len) : 1;
    units = capacity->requests * problem->kv_heads * firt_divide_up(firt_group(problem), pass->tiling.tile_q);
  } else {
    return 5 * (int64_t)pass->blocks / 2; // each cut fills a block and leaves a rest; trees add a few
  }
  return pieces > 1 ? units * (pieces > FLAT_MERGE_SLOTS ? pieces + pieces / 2 : pieces) : 0;
}

firt_status firt_schedule_init(firt_schedule *s, const firt_problem *problem, const firt_bounds *bounds,
                               const firt_strategy *strategy) {
  *s = (firt_schedule){0};
  int64_t units = 1, blocks = 1;
  for (int i = 0; i < strategy->count; i++) {
    const firt_pass *pass = &strategy->passes[i];
    int64_t own = firt_unit_limit(problem, &bounds->capacity, pass);
    s->limit.slots[i] = slot_limit(problem, &bounds->capacity, strategy, i);
    s->limit.items += pass->blocks + own + s->limit.slots[i];
    s->limit.merges += s->limit.slots[i] / 2;
    units = firt_max(units, own);
    blocks = firt_max(blocks, pass->blocks);
    if (s->limit.items > MAX_ITEMS || s->limit.slots[i] * pass->slot_rows > INT32_MAX)
      return firt_fail(
          FIRT_UNSUPPORTED,
          "the plan may need %lld work items, which is too many: lower the capacity or config.splits",
          (long long)s->limit.items);
  }
  s->items = malloc((size_t)(s->limit.items + 1) * sizeof *s->items);
  s->merges = malloc((size_t)(s->limit.merges + 1) * sizeof *s->merges);
  s->units = malloc((size_t)units * sizeof *s->units);
  s->last_items = malloc((size_t)blocks * sizeof *s->last_items);
  s->heap = malloc((size_t)blocks * sizeof *s->heap);
  s->order = malloc((size_t)(bounds->capacity.requests + 1) * sizeof *s->order);
  if (s->items && s->merges && s->units && s->last_items && s->heap && s->order) return FIRT_OK;
  firt_schedule_free(s);
  return firt_fail(FIRT_OUT_OF_MEMORY, "out of host memory for a plan's work items");
}

void firt_schedule_free(firt_schedule *s) {
  free(s->items);
  free(s->merges);
  free(s->units);
  free(s->last_items);
  free(s->heap);
  free(s->order);
  *s = (firt_schedule){0};
}

// Blocks

// The state of balancing one pass.
typedef struct balance {
  firt_schedule *schedule;
  firt_selection selection;
  const firt_pass *pass;
  int first_item, blocks; // the blocks that get work
  double key_ns;          // for a block to take one key of one head
  double share;           // of the time, for each block
} balance;

static double room_of_emptiest(const balance *b) {
  return b->share - (double)(b->schedule->heap[0] >> BLOCK_BITS);
}

static void load_emptiest(const balance *b, double ns) {
  uint64_t *heap = b->schedule->heap, entry = heap[0] + ((uint64_t)ns << BLOCK_BITS);
  int at = 0;
  for (int child = 1; child < b->blocks; child = 2 * at + 1) {
    child += child + 1 < b->blocks && heap[child + 1] < heap[child];
    if (entry < heap[child]) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = entry;
}

static int64_t round_to_tiles(const balance *b, int64_t keys) {
  return firt_divide_up(keys, b->pass->tiling.tile_kv) * b->pass->tiling.tile_kv;
}

static double keys_ns(const balance *b, const firt_unit *unit, int64_t keys) {
  return (double)(round_to_tiles(b, keys) * unit->heads) * b->key_ns;
}

// Gives the emptiest block the unit's next `keys` keys, and returns the item's index.
static int add_item(const balance *b, firt_unit *unit, int keys, double ns) {
  firt_schedule *s = b->schedule;
  int block = (int)(s->heap[0] & ((1 << BLOCK_BITS) - 1)), last = s->last_items[block];
  int index = last < 0 ? b->first_item + block : (int)s->size.items++;
  if (last >= 0) s->items[last].next = index;
  s->last_items[block] = index;
  load_emptiest(b, ns);

  const firt_request *request = &b->selection.batch->requests[unit->request];
  s->items[index] = (firt_item){.kv_begin = request->kv_begin,
                                .mask_begin = request->mask_begin,
                                .q_begin = request->q_begin,
                                .q_len = request->q_len,
                                .kv_len = request->kv_len,
                                .first_row = unit->first_row,
                                .rows = unit->rows,
                                .first_head = unit->first_head,
                                .heads = unit->heads,
                                .first_key = unit->first_key,
                                .end_key = unit->first_key + keys,
                                .slot = -1};
  unit->first_key += keys;
  return index;
}

// Pieces

static int64_t slot_bytes(const balance *b, int64_t rows) { return rows * b->selection.problem->v_dim * 4; }

// By how much a block may pass its share before a cut is the quicker way.
static double slack_ns(const balance *b, int64_t rows) {
  double cut = ITEM_NS + MERGE_NS + (double)slot_bytes(b, rows) / MERGE_BYTES_PER_NS;
  return b->pass->streams ? fmax(2 * cut, STREAMING_SLACK * b->share) : cut;
}

// The keys of the next piece, to fill the emptiest block. Equal pieces that are a little too long beat a
// last one that is very short.
static int balanced_piece(const balance *b, const firt_unit *unit, bool is_whole) {
  int64_t rest = unit->end_key - unit->first_key, rows = (int64_t)unit->heads * unit->rows;
  double room = room_of_emptiest(b), slack = slack_ns(b, rows), needed = keys_ns(b, unit, rest);
  if (is_whole && needed < b->share) room -= ITEM_NS;
  if (is_whole && needed <= room + slack) return (int)rest;
  double least_bytes = (double)firt_max(MIN_PIECE_BYTES, 2 * slot_bytes(b, rows));
  room = fmax(room, least_bytes / b->selection.strategy->key_bytes * b->key_ns);
  double pieces = fmax(1, floor(needed / room + 1e-6));
  double ns = needed / pieces <= room + slack ? needed / pieces : room;
  return (int)firt_min(rest, round_to_tiles(b, (int64_t)ceil(ns / b->key_ns / unit->heads - 1e-6)));
}

// How many pieces the options ask for, or 0 if that is for the balance to decide.
static int fixed_pieces(const balance *b, const firt_unit *unit) {
  const firt_problem *problem = b->selection.problem;
  if (problem->config.splits || !problem->batch_invariant) return problem->config.splits;
  const firt_request *request = &b->selection.batch->requests[unit->request];
  return invariant_pieces(problem, firt_rows(problem, request), unit->end_key - unit->first_key);
}

static int add_merge(firt_schedule *s, int first_slot, int count, int slot, int parent) {
  s->merges[s->size.merges] =
      (firt_merge){.first_slot = first_slot, .count = count, .slot = slot, .merge = parent};
  return (int)s->size.merges++;
}

// Gives slots and merges to the `count` items in `pieces`.
static void join_pieces(const balance *b, const int *pieces, int count) {
  firt_schedule *s = b->schedule;
  int64_t *slots = &s->size.slots[b->selection.pass];
  int64_t bytes = count * slot_bytes(b, (int64_t)s->items[pieces[0]].heads * s->items[pieces[0]].rows);
  int groups = count > FLAT_MERGE_SLOTS && bytes > FLAT_MERGE_BYTES ? (int)sqrt(count) : 0;
  int first = (int)*slots,
      root = add_merge(s, groups ? first + count : first, groups ? groups : count, -1, 0);
  for (int i = 0, group = 0, merge = root; i < count; i++) {
    if (groups && i == group * count / groups) {
      merge = add_merge(s, first + i, (group + 1) * count / groups - i, first + count + group, root);
      group++;
    }
    s->items[pieces[i]].slot = first + i;
    s->items[pieces[i]].merge = merge;
  }
  *slots += count + groups;
}

// The most pieces that the free slots can hold, with the tree that they may need.
static int affordable_pieces(const balance *b) {
  int64_t spare = b->schedule->limit.slots[b->selection.pass] - b->schedule->size.slots[b->selection.pass];
  return (int)firt_min(FIRT_MAX_PIECES,
                       spare > FLAT_MERGE_SLOTS ? spare - (int64_t)sqrt((double)spare) : spare);
}

// What a cut itself costs is left out of the loads: the share could not have counted it, so the last unit
// would find every block full. A block rarely has more than two pieces.
static void assign(const balance *b, firt_unit unit) {
  int pieces[FIRT_MAX_PIECES], count = 0, fixed = fixed_pieces(b, &unit);
  do {
    int keys = unit.end_key - unit.first_key;
    double own_ns = fixed || count == 0 ? ITEM_NS : 0;
    if (fixed) {
      keys = (int)firt_min(keys, round_to_tiles(b, firt_divide_up(keys, fixed - count)));
    } else {
      int piece = balanced_piece(b, &unit, count == 0);
      if (piece < keys && count + 2 <= affordable_pieces(b)) keys = piece;
    }
    pieces[count++] = add_item(b, &unit, keys, own_ns + keys_ns(b, &unit, keys));
  } while (unit.first_key < unit.end_key);
  if (count > 1) join_pieces(b, pieces, count);
}

// Passes

static void balance_pass(balance *b, int64_t keys) {
  firt_schedule *s = b->schedule;
  const firt_strategy *strategy = b->selection.strategy;
  double sms = (double)b->blocks / b->pass->tiling.blocks_per_sm;
  double reading_ns = strategy->key_bytes / fmin(strategy->sm_bandwidth, strategy->bandwidth / sms);
  b->key_ns = fmax(b->pass->compute_ns, b->pass->streams ? reading_ns : 0) * b->pass->tiling.blocks_per_sm;
  b->share = (double)keys * b->key_ns / b->blocks;
  int count =
      firt_list_units(&b->selection, (int64_t)((b->share + slack_ns(b, 0)) / b->key_ns), s->order, s->units);

  double total = 0;
  for (const firt_unit *unit = s->units; unit < s->units + count; unit++)
    total += ITEM_NS + keys_ns(b, unit, unit->end_key - unit->first_key);
  b->share = total / b->blocks;
  for (int block = 0; block < b->blocks; block++) {
    s->heap[block] = (uint64_t)block;
    s->last_items[block] = -1;
  }
  for (int i = 0; i < count; i++) assign(b, s->units[i]);
}

// Decode fills the memory bus with about half of the SMs, so two passes divide the SMs between them, and
// prefill's arithmetic hides behind decode's reading. Returns the first pass's part, or 0 if they do not.
static int first_pass_sms(const firt_strategy *strategy, const int64_t keys[2]) {
  if (strategy->count < 2 || !strategy->overlap || strategy->sms < 2 || !keys[0] || !keys[1]) return 0;
  double first = (double)keys[0] * strategy->passes[0].compute_ns;
  double second =
      (double)keys[1] * fmax(strategy->passes[1].compute_ns, strategy->key_bytes / strategy->sm_bandwidth);
  return (int)firt_max(1, firt_min(strategy->sms - 1, lround(strategy->sms * first / (first + second))));
}

void firt_schedule_batch(firt_schedule *s, const firt_problem *problem, const firt_strategy *strategy,
                         const firt_batch *batch) {
  balance passes[2];
  int64_t keys[2] = {0};
  s->size = (firt_schedule_size){0};
  for (int i = 0; i < strategy->count; i++) {
    passes[i] = (balance){.schedule = s,
                          .selection = {problem, strategy, batch, i},
                          .pass = &strategy->passes[i],
                          .first_item = (int)s->size.items};
    keys[i] = firt_count_keys(&passes[i].selection);
    s->size.items += strategy->passes[i].blocks;
  }
  memset(s->items, 0, (size_t)s->size.items * sizeof *s->items);
  int first_sms = first_pass_sms(strategy, keys);
  for (int i = 0; i < strategy->count; i++) {
    int sms = i == 0 && first_sms ? first_sms : strategy->sms - first_sms;
    passes[i].blocks = sms * passes[i].pass->tiling.blocks_per_sm;
    balance_pass(&passes[i], keys[i]);
  }
}
