// The planner's properties, on seeded random problems and with no GPU.
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "ops/attention/attention.h"

#define PICK(...) (((const int[]){__VA_ARGS__})[draw(sizeof((const int[]){__VA_ARGS__}) / sizeof(int))])

enum { MAX_REQUESTS = 256, KIB = 1024 };

static const firt_device_info CARDS[] = {
    {.name = "H100",
     .arch = 90,
     .sms = 132,
     .shared_per_block = 227 * KIB,
     .shared_per_sm = 228 * KIB,
     .bandwidth = 3.35e12,
     .clock = 1.98e9},
    {.name = "A100",
     .arch = 80,
     .sms = 108,
     .shared_per_block = 163 * KIB,
     .shared_per_sm = 164 * KIB,
     .bandwidth = 2e12,
     .clock = 1.41e9},
    {.name = "L4",
     .arch = 89,
     .sms = 58,
     .shared_per_block = 99 * KIB,
     .shared_per_sm = 100 * KIB,
     .bandwidth = 3e11,
     .clock = 2e9},
};

static uint64_t seed;

static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 29) * 0xd6e8feb86659fd93u;
  return x ^ x >> 32;
}

static int draw(int64_t below) { return (int)(mix(++seed) % (uint64_t)below); }

typedef struct trial {
  firt_problem problem;
  firt_bounds bounds;
  firt_batch batch;
  firt_request requests[MAX_REQUESTS];
  firt_passes passes;
  firt_schedule schedule;
} trial;

static firt_problem plain_problem(int q_heads, int kv_heads) {
  return (firt_problem){.q_dtype = FIRT_BF16,
                        .k = {FIRT_BF16, .channels = 128},
                        .v = {FIRT_BF16, .channels = 128},
                        .kv_step = 1,
                        .q_heads = q_heads,
                        .kv_heads = kv_heads,
                        .dim = 128,
                        .v_dim = 128,
                        .page = 16,
                        .window_left = FIRT_MAX_LENGTH};
}

static firt_problem random_problem(void) {
  int kv_heads = PICK(1, 2, 3, 8);
  firt_problem problem = plain_problem(kv_heads * PICK(1, 1, 4, 4, 7, 16, 71), kv_heads);
  problem.dim = PICK(8, 64, 72, 128, 128, 192, 256, 320, 512);
  problem.v_dim = draw(3) ? problem.dim : PICK(8, 128, 256);
  if (draw(8) == 0) {
    problem = plain_problem(PICK(1, 16, 20, 128), 1);
    problem.mla = true, problem.dim = 576, problem.v_dim = 512;
  }
  problem.k = (firt_kv_encoding){draw(4) ? FIRT_BF16 : FIRT_E4M3, .channels = problem.dim};
  problem.v = (firt_kv_encoding){problem.k.dtype, .channels = problem.v_dim};
  problem.page = PICK(0, 1, 5, 16, 64);
  problem.window_left = PICK(FIRT_MAX_LENGTH, FIRT_MAX_LENGTH, 0, 19, 333);
  problem.window_right = PICK(FIRT_MAX_LENGTH, 0, 0, 40);
  problem.options.sms = PICK(0, 0, 0, 1, 7);
  problem.fields = draw(5) == 0 ? FIRT_BIT(BATCH_INVARIANT) : 0;
  problem.config.splits = PICK(0, 0, 0, 0, 1, 3, 40);
  return problem;
}

static void add_requests(trial *t, int count, int q_len, int kv_len) {
  t->batch.requests = t->requests;
  for (int i = 0; i < count; i++) {
    t->requests[t->batch.count] = (firt_request){.q_begin = t->batch.q_end, .q_len = q_len, .kv_len = kv_len};
    t->batch.count++;
    t->batch.q_end += q_len;
  }
}

static void plan(trial *t, const firt_device_info *card) {
  firt_capacity *capacity = &t->bounds.capacity;
  capacity->requests = t->batch.count;
  capacity->q_tokens = t->batch.q_end;
  for (int i = 0; i < t->batch.count; i++) {
    capacity->q_len = firt_max(capacity->q_len, t->requests[i].q_len);
    capacity->kv_len = firt_max(capacity->kv_len, t->requests[i].kv_len);
  }
  if (!t->bounds.kv_tokens) t->bounds.kv_tokens = capacity->requests * capacity->kv_len;
  if (firt_choose_passes(&t->problem, &t->bounds, card, &t->passes) != FIRT_OK ||
      firt_schedule_init(&t->schedule, &t->bounds, &t->passes) != FIRT_OK)
    FAIL("%s", firt_last_error());
  CHECK_EQUAL(firt_schedule_batch(&t->schedule, &t->passes, &t->batch, NULL, NULL), FIRT_OK);
}

typedef void visitor(const trial *t, int pass, int block, const firt_item *item, void *context);

// Follows the lists as the kernels do.
static void each_item(const trial *t, visitor *visit, void *context) {
  CHECK_EQUAL(t->schedule.blocks[0] + t->schedule.blocks[1], t->passes.blocks);
  for (int pass = 0, first = 0; pass < t->passes.count; first += t->schedule.blocks[pass++])
    for (int block = 0; block < t->schedule.blocks[pass]; block++)
      for (const firt_item *item = &t->schedule.items[first + block]; item->rows;) {
        int rows = item->q_len * firt_group(&t->problem);
        CHECK_EQUAL(pass, t->passes.count == 2 && rows <= t->passes.each[1].tiling.tile_q);
        visit(t, pass, block, item, context);
        if (!item->next) break;
        CHECK(item->next < t->schedule.size.items);
        item = &t->schedule.items[item->next];
      }
}

// Sums of these telescope to that of the whole range only if the ranges tile it.
static uint64_t range_print(const trial *t, const firt_request *request, int query, int first, int end) {
  int position = query + request->kv_len - request->q_len;
  if (FIRT_HAS(&t->problem, GATHERS)) return mix((uint64_t)end) - mix((uint64_t)first);
  first = (int)firt_max(first, position - t->problem.window_left);
  end = (int)firt_min(end, position + t->problem.window_right + 1);
  return first < end ? mix((uint64_t)end) - mix((uint64_t)first) : 0;
}

typedef struct row_record {
  uint64_t print;
  int writes; // of the finished row
} row_record;

// Whether an item leads the first input of each merge above it, so that one item stands for each root.
static bool stands_for_result(const trial *t, const firt_item *item) {
  for (int partial = item->partial, index = item->merge; partial >= 0;) {
    const firt_merge *merge = &t->schedule.merges[index];
    if (partial != merge->first_partial) return false;
    partial = merge->partial, index = merge->merge;
  }
  return true;
}

static void record_rows(const trial *t, int pass, int block, const firt_item *item, void *records) {
  (void)block;
  const firt_request *request = &t->requests[item->request];
  const firt_pass *own = &t->passes.each[pass];
  int group = firt_group(&t->problem);
  CHECK(item->rows <= own->tiling.tile_q);
  CHECK(item->partial < 0 || item->rows * item->heads <= own->partial_rows);
  CHECK(own->tiling.teams % item->heads == 0 && item->first_head + item->heads <= t->problem.kv_heads);
  CHECK(item->first_row >= 0 && item->first_row + item->rows <= request->q_len * group);
  CHECK(0 <= item->first_key && item->first_key <= item->end_key &&
        item->end_key <= (own->scheduler.gathers ? t->problem.places : request->kv_len));
  CHECK(!own->scheduler.gathers || item->first_row / group == (item->first_row + item->rows - 1) / group);
  for (int head = item->first_head; head < item->first_head + item->heads; head++)
    for (int row = item->first_row; row < item->first_row + item->rows; row++) {
      row_record *record = (row_record *)records +
                           (int64_t)(item->q_begin + row / group) * t->problem.q_heads +
                           (int64_t)head * group + row % group;
      record->print += range_print(t, request, row / group, item->first_key, item->end_key);
      record->writes += stands_for_result(t, item);
    }
}

static bool covers_once(const trial *t) {
  row_record *records = calloc((size_t)t->batch.q_end * t->problem.q_heads + 1, sizeof *records),
             *record = records;
  CHECK(records);
  each_item(t, record_rows, records);
  bool right = true;
  for (const firt_request *request = t->requests; request < t->requests + t->batch.count; request++)
    for (int i = 0; i < request->q_len * t->problem.q_heads; i++, record++)
      right &= record->writes == 1 &&
               record->print == range_print(t, request, i / t->problem.q_heads, 0,
                                            firt_given_or(t->problem.places, request->kv_len));
  free(records);
  return right;
}

typedef struct merge_record {
  int arrivals;
  int64_t slot_sum;
  const firt_item *sample;
} merge_record;

static void record_merges(const trial *t, int pass, int block, const firt_item *item, void *records) {
  (void)block;
  for (int partial = item->partial, index = item->merge; partial >= 0;) {
    const firt_merge *merge = &t->schedule.merges[index];
    merge_record *record = (merge_record *)records + index;
    CHECK(index < t->schedule.size.merges && partial < t->schedule.size.partials[pass]);
    CHECK(partial >= merge->first_partial && partial < merge->first_partial + merge->count);
    if (!record->sample) record->sample = item;
    CHECK(record->sample->request == item->request && record->sample->first_row == item->first_row &&
          record->sample->first_head == item->first_head);
    record->slot_sum += partial - merge->first_partial;
    if (++record->arrivals < merge->count) break;
    partial = merge->partial, index = merge->merge;
  }
}

// A block's own partials serve one work tile after another, so each one's splits must come there in a row.
static void check_own_partials(const trial *t, int pass, int block, const firt_item *item, void *reused) {
  const firt_pass *own = &t->passes.each[pass];
  int each = own->scheduler.own_partials;
  if (item->partial < 0 || item->partial >= t->passes.blocks * each) return;
  const firt_merge *merge = &t->schedule.merges[item->merge];
  const firt_merge *root = merge->partial < 0 ? merge : &t->schedule.merges[merge->merge];
  CHECK(item->partial / each == block && (root->first_partial + root->count - 1) / each == block);
  bool ends_merge = item->partial == merge->first_partial + merge->count - 1;
  bool is_last = ends_merge && (root == merge || merge->partial == root->first_partial + root->count - 1);
  CHECK(is_last || (item->next && t->schedule.items[item->next].partial == item->partial + 1 &&
                    t->schedule.items[item->next].first_key == item->end_key));
  *(int64_t *)reused += 1 + (ends_merge && root != merge);
}

static void check_merges(const trial *t) {
  const firt_schedule *s = &t->schedule;
  merge_record *records = calloc((size_t)s->size.merges + 1, sizeof *records);
  CHECK(records);
  each_item(t, record_merges, records);
  int64_t partials = 0;
  for (int i = 0; i < s->size.merges; i++) {
    CHECK_EQUAL(records[i].arrivals, s->merges[i].count);
    CHECK_EQUAL(records[i].slot_sum, s->merges[i].count * (s->merges[i].count - 1) / 2);
    CHECK(s->merges[i].slices >= 1 && s->merges[i].slices <= firt_min(s->merges[i].count, FIRT_MAX_SLICES));
    CHECK(s->merges[i].slices == 1 || s->merges[i].partial < 0);
    partials += s->merges[i].count;
  }
  int64_t reused = 0;
  each_item(t, check_own_partials, &reused);
  for (int i = 0; i < t->passes.count; i++)
    partials += (int64_t)t->passes.blocks * t->passes.each[i].scheduler.own_partials;
  CHECK_EQUAL(partials - reused, s->size.partials[0] + s->size.partials[1]);
  CHECK(s->size.items <= s->limit.items && s->size.merges <= s->limit.merges);
  CHECK(s->size.partials[0] <= s->limit.partials[0] && s->size.partials[1] <= s->limit.partials[1]);
  free(records);
}

TEST(each_visible_pair_is_covered_exactly_once) {
  for (int round = 0; round < 1500; round++) {
    trial t = {.problem = random_problem(), .bounds.declared = draw(3) == 0};
    const firt_device_info *card = &CARDS[draw(3)];
    int longest_q = PICK(1, 1, 4, 30, 300);
    for (int n = PICK(1, 2, 5, 40); n > 0; n--)
      add_requests(&t, 1, draw(2) ? 1 : draw(longest_q + 1), draw(PICK(3, 100, 3000, 70000)));
    plan(&t, card);
    for (int update = 0; update < 2; update++) {
      if (!covers_once(&t)) FAIL("round %d leaves a pair out, or counts one twice", round);
      check_merges(&t);
      for (int i = 0; i < t.batch.count; i++) t.requests[i].kv_len = draw(t.bounds.capacity.kv_len + 1);
      CHECK_EQUAL(firt_schedule_batch(&t.schedule, &t.passes, &t.batch, NULL, NULL), FIRT_OK);
    }
    for (int i = 0; i < t.passes.count; i++) CHECK(t.passes.each[i].tiling.shared <= card->shared_per_block);
    firt_schedule_free(&t.schedule);
  }
}

TEST(each_place_of_each_query_is_covered_exactly_once) {
  for (int round = 0; round < 500; round++) {
    trial t = {.problem = random_problem()};
    t.problem.fields |= FIRT_BIT(GATHERS);
    t.problem.places = 1 + draw(PICK(10, 2048, 40000));
    int longest_q = PICK(1, 4, 30);
    for (int n = PICK(1, 2, 5, 40); n > 0; n--) add_requests(&t, 1, draw(longest_q + 1), 30 + draw(3000));
    plan(&t, &CARDS[draw(3)]);
    if (!covers_once(&t)) FAIL("round %d leaves a place out, or counts one twice", round);
    check_merges(&t);
    firt_schedule_free(&t.schedule);
  }
}

static firt_status keep_every_tile(void *context, const firt_scheduler *scheduler, firt_listed_tile *tiles,
                                   int count) {
  (void)context;
  for (int i = 0; i < count; i++) tiles[i].tile.end_key = firt_whole_tiles(scheduler, tiles[i].tile.end_key);
  return FIRT_OK;
}

TEST(keys_that_a_mask_rounds_up_to_tiles_fit_the_limits) {
  for (int keys = 1000; keys < 4200; keys += 7) {
    trial t = {.problem = plain_problem(32, 8)};
    t.problem.fields |= FIRT_BIT(BATCH_INVARIANT);
    add_requests(&t, 1, 1, keys);
    plan(&t, &CARDS[0]);
    CHECK_EQUAL(firt_schedule_batch(&t.schedule, &t.passes, &t.batch, keep_every_tile, NULL), FIRT_OK);
    check_merges(&t);
    firt_schedule_free(&t.schedule);
  }
}

TEST(the_coverage_check_notices_a_dropped_tile) {
  trial t = {.problem = plain_problem(32, 8)};
  add_requests(&t, 1, 1, 32768);
  plan(&t, &CARDS[0]);
  CHECK(covers_once(&t));
  t.schedule.items[5].end_key -= 16;
  CHECK(!covers_once(&t));
  firt_schedule_free(&t.schedule);
}

static void add_keys(const trial *t, int pass, int block, const firt_item *item, void *keys) {
  (void)t, (void)pass;
  ((int64_t *)keys)[block] += (int64_t)(item->end_key - item->first_key) * item->heads;
}

// The busiest block's keys over the mean.
static double imbalance(const trial *t) {
  int64_t keys[132] = {0}, most = 0, total = 0;
  each_item(t, add_keys, keys);
  for (int block = 0; block < 132; block++) most = firt_max(most, keys[block]), total += keys[block];
  return (double)most * 132 / (double)total;
}

TEST(large_batches_are_balanced_however_skewed) {
  for (int round = 0; round < 300; round++) {
    trial t = {.problem = plain_problem(32, 8)};
    bool prefill = round % 3 == 0;
    add_requests(&t, 1 + draw(3), prefill ? 1000 + draw(3000) : 1, 40000 + draw(60000));
    for (int kinds = draw(4); kinds > 0; kinds--)
      add_requests(&t, 1 + draw(60), prefill ? 100 + draw(100) : 1, 300 + draw(PICK(300, 8000)));
    plan(&t, &CARDS[0]);
    if (imbalance(&t) > 1.15) FAIL("round %d gives one block %.2f times its share", round, imbalance(&t));
    firt_schedule_free(&t.schedule);
  }
}

TEST(a_small_batch_is_not_left_to_a_few_blocks_with_many_heads) {
  for (int keys = 128; keys <= 512; keys *= 2) {
    trial t = {.problem = plain_problem(32, 8)};
    add_requests(&t, 16, 1, keys);
    plan(&t, &CARDS[0]);
    CHECK(imbalance(&t) < 1.05);
    firt_schedule_free(&t.schedule);
  }
}

static void add_tiles(const trial *t, int pass, int block, const firt_item *item, void *tiles) {
  if (pass == 0)
    ((int *)tiles)[block] += firt_whole_tiles(&t->passes.each[0].scheduler, item->end_key - item->first_key) /
                             t->passes.each[0].scheduler.tile_kv;
}

TEST(short_prompts_beside_decode_get_enough_sms) {
  trial t = {.problem = plain_problem(32, 8)};
  add_requests(&t, 64, 1, 4096);
  add_requests(&t, 64, 20, 20);
  add_requests(&t, 1, 12, 500);
  plan(&t, &CARDS[0]);
  CHECK_EQUAL(t.passes.each[1].tiling.tile_q, 16);
  int tiles[132] = {0};
  each_item(&t, add_tiles, tiles);
  // The decode takes 340 us, and a tile that is a whole item about 2.5.
  for (int block = 0; block < 132; block++) CHECK(tiles[block] * 2.5 < 340);
  firt_schedule_free(&t.schedule);
}

TEST(decode_of_a_large_group_has_the_same_items_in_a_plan_that_can_prefill) {
  trial alone = {.problem = plain_problem(32, 1)};
  alone.problem.mla = true, alone.problem.dim = alone.problem.k.channels = 576, alone.problem.v_dim = 512;
  trial mixed = alone;
  mixed.bounds = (firt_bounds){.capacity.q_len = 16, .declared = true};
  add_requests(&alone, 16, 1, 1024), plan(&alone, &CARDS[0]);
  add_requests(&mixed, 16, 1, 1024), plan(&mixed, &CARDS[0]);
  CHECK(alone.passes.each[0].scheduler.reads_once && !mixed.passes.each[0].scheduler.reads_once);
  CHECK_EQUAL(mixed.schedule.size.items, alone.schedule.size.items);
  for (int i = 0; i < alone.schedule.size.items; i++)
    CHECK_EQUAL(mixed.schedule.items[i].end_key, alone.schedule.items[i].end_key);
  firt_schedule_free(&alone.schedule);
  firt_schedule_free(&mixed.schedule);
}

TEST(batch_invariant_blocks_reuse_their_partials_and_stay_balanced) {
  for (int round = 0; round < 100; round++) {
    trial t = {.problem = plain_problem(8 * PICK(4, 16), 8)};
    t.problem.fields |= FIRT_BIT(BATCH_INVARIANT);
    for (int kinds = PICK(1, 4); kinds > 0; kinds--)
      add_requests(&t, 45 + draw(20), 1, 4096 + draw(PICK(1, 9000, 400000)));
    for (int i = 0; i < t.batch.count; i++) t.bounds.kv_tokens += t.requests[i].kv_len;
    plan(&t, &CARDS[0]);
    CHECK(t.passes.each[0].scheduler.own_partials > 0 || t.passes.each[0].partials < 2L * 132 * 37);
    CHECK(covers_once(&t));
    check_merges(&t);
    if (imbalance(&t) > 1.15) FAIL("round %d gives one block %.2f times its share", round, imbalance(&t));
    firt_schedule_free(&t.schedule);
  }
}

static void count_item(const trial *t, int pass, int block, const firt_item *item, void *count) {
  (void)t, (void)pass, (void)block, (void)item;
  ++*(int *)count;
}

TEST(batch_invariant_cuts_the_keys_of_a_draft_but_not_of_a_chunk) {
  for (int requests = 1; requests <= 64; requests *= 4)
    for (int q_len = 16; q_len <= 128; q_len *= 8) {
      trial t = {.problem = plain_problem(32, 8)};
      t.problem.fields |= FIRT_BIT(BATCH_INVARIANT);
      add_requests(&t, requests, q_len, 65536);
      plan(&t, &CARDS[0]);
      int items = 0;
      each_item(&t, count_item, &items);
      CHECK_EQUAL(items,
                  8L * requests * (q_len == 16 ? 8 : firt_divide_up(512, t.passes.each[0].tiling.tile_q)));
      CHECK(covers_once(&t));
      check_merges(&t);
      firt_schedule_free(&t.schedule);
    }
}

TEST(batch_invariant_slots_hold_one_head) {
  trial t = {.problem = plain_problem(32, 8)};
  t.problem.fields |= FIRT_BIT(BATCH_INVARIANT);
  add_requests(&t, 64, 1, 4096);
  plan(&t, &CARDS[0]);
  CHECK_EQUAL(t.passes.each[0].partial_rows, 4);
  firt_schedule_free(&t.schedule);
}

static void add_print(const trial *t, int pass, int block, const firt_item *item, void *print) {
  (void)block;
  if (item->request != 0) return;
  const firt_tiling *tiling = &t->passes.each[pass].tiling;
  const firt_merge *merge = item->partial < 0 ? NULL : &t->schedule.merges[item->merge];
  const int facts[] = {(int)tiling->family->id,  tiling->tile_q,
                       tiling->tile_kv,          tiling->teams,
                       item->first_row,          item->heads,
                       item->first_key,          item->end_key,
                       merge ? merge->count : 0, merge ? item->partial - merge->first_partial : 0};
  uint64_t own = 0;
  for (size_t i = 0; i < sizeof facts / sizeof *facts; i++) own = mix(own + (uint64_t)facts[i]);
  *(uint64_t *)print += own;
}

TEST(batch_invariant_work_depends_on_the_request_alone) {
  for (int round = 0; round < 300; round++) {
    trial alone = {.problem = random_problem()};
    alone.problem.fields |= FIRT_BIT(BATCH_INVARIANT);
    trial among = alone;
    among.problem.options.sms = PICK(0, 3);
    int q_len = PICK(1, 1, 2, 5, 16, 200), kv_len = 1 + draw(PICK(300, 50000));
    add_requests(&alone, 1, q_len, kv_len);
    add_requests(&among, 1, q_len, kv_len);
    add_requests(&among, 1 + draw(30), PICK(1, 3, 100), draw(9000));
    uint64_t prints[2] = {0};
    for (int i = 0; i < 2; i++) {
      trial *t = i ? &among : &alone;
      plan(t, &CARDS[0]);
      each_item(t, add_print, &prints[i]);
      firt_schedule_free(&t->schedule);
    }
    if (prints[0] != prints[1]) FAIL("round %d cuts a request differently in a batch", round);
  }
}

TEST(the_workspace_does_not_grow_with_the_keys) {
  firt_schedule_size limits[2];
  for (int i = 0; i < 2; i++) {
    trial t = {.problem = plain_problem(32, 8)};
    add_requests(&t, 64, 1, i ? 1 << 20 : 1 << 10);
    plan(&t, &CARDS[0]);
    limits[i] = t.schedule.limit;
    firt_schedule_free(&t.schedule);
  }
  CHECK(memcmp(&limits[0], &limits[1], sizeof *limits) == 0);
}

// For 2,048 requests of up to 1M keys, and 4M in all, in pages of one.
static int64_t serving_workspace(int64_t q_len, uint64_t fields) {
  trial t = {.problem = plain_problem(32, 8)};
  t.problem.page = 1;
  t.problem.fields = fields | FIRT_BIT(CAPACITY) | FIRT_BIT(KV_TOKENS) | FIRT_BIT(DEVICE_UPDATES);
  t.problem.options.capacity = (firt_capacity){2048, 2047 + q_len, q_len, 1 << 20};
  t.problem.options.kv_tokens = 4 << 20;
  firt_workspace workspace;
  CHECK_EQUAL(firt_choose_bounds(&t.problem, &(firt_bounds){0}, 0, &t.bounds), FIRT_OK);
  CHECK_EQUAL(firt_choose_passes(&t.problem, &t.bounds, &CARDS[0], &t.passes), FIRT_OK);
  CHECK_EQUAL(firt_schedule_init(&t.schedule, &t.bounds, &t.passes), FIRT_OK);
  CHECK_EQUAL(firt_workspace_lay_out(&workspace, &t.problem, &t.bounds, &t.passes, &t.schedule.limit),
              FIRT_OK);
  firt_schedule_free(&t.schedule);
  return workspace.bytes;
}

TEST(a_serving_plan_takes_under_100_mib_and_batch_invariant_at_most_doubles_that) {
  for (int64_t q_len = 1; q_len <= 8192; q_len *= 8192) {
    int64_t plain = serving_workspace(q_len, 0),
            invariant = serving_workspace(q_len, FIRT_BIT(BATCH_INVARIANT));
    if (plain >= 100 << 20 || invariant > 2 * plain)
      FAIL("%lld queries take %lld bytes, or %lld with batch_invariant", (long long)q_len, (long long)plain,
           (long long)invariant);
  }
}
