// Which passes a plan has, and what their work costs: a pure function of the problem and the device.
#include "attention/scheduler/tile_lists.h"
#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

// Measured on Hopper. They only balance work, so on other cards they need only be roughly right.
static const double READ_EFFICIENCY = 0.93; // of the nominal bandwidth
static const double SM_BYTES_PER_CLOCK = 24;

// Which kernels a plan needs depends on no card's speed, so that they can be compiled ahead of time.
enum { SMALL_ROWS = 256 * 192, PROMPT_ROWS = 16 * 128 };
static const double BRIEF_BYTES = 6e6;           // of KV, read in about 2 us
static const double SECOND_PASS_CHANNELS = 12e6; // of short requests' KV; with fewer it would save under 4 us

#define FAMILY(name) &firt_##name##_family,
const firt_kernel_family *const firt_families[] = {FIRT_FAMILIES(FAMILY) NULL};

static const firt_kernel_family *required_family(const firt_problem *problem) {
  return problem->config.family ? firt_families[problem->config.family - 1] : NULL;
}

static bool may_decode(const firt_problem *problem) {
  return !required_family(problem) || required_family(problem)->decodes;
}

// The most preferred family that suits the workload and whose tiles fit. The first takes everything.
firt_status firt_choose_tiling(const firt_problem *problem, const firt_device_info *device,
                               firt_workload workload, firt_tiling *tiling) {
  const firt_kernel_family *family = required_family(problem);
  if (family) {
    const char *obstacle = family->obstacle(problem, device);
    if (!obstacle) return family->choose(problem, device, workload, tiling);
    return firt_fail(FIRT_UNSUPPORTED, "the %s family cannot take this problem: %s", family->name, obstacle);
  }
  bool is_decode =
      workload.rows <= firt_min(firt_decode_rows(problem), FIRT_FEW_ROWS) && !problem->config.tile_q;
  for (int i = FIRT_COUNT(firt_families) - 2; i > 0; i--) {
    family = firt_families[i];
    if ((is_decode && !family->decodes) || family->obstacle(problem, device)) continue;
    if (family->choose(problem, device, workload, tiling) == FIRT_OK) return FIRT_OK;
  }
  return firt_families[0]->choose(problem, device, workload, tiling);
}

static int key_bytes(const firt_problem *problem) {
  return firt_kv_bytes(&problem->k, problem->dim) +
         (problem->mla ? 0 : firt_kv_bytes(&problem->v, problem->v_dim));
}

// With batch_invariant, a row's tiles, and the teams that take them, must not depend on its neighbours'
// windows.
static int key_alignment(const firt_problem *problem, const firt_tiling *tiling) {
  if (FIRT_HAS(problem, BATCH_INVARIANT)) return tiling->tile_kv * tiling->teams;
  return problem->page && tiling->box_keys ? tiling->box_keys : 1;
}

static firt_scheduler scheduler_for(const firt_problem *problem, const firt_device_info *device,
                                    const firt_tiling *tiling, bool reads_once) {
  double rate = tiling->family->flops_per_clock * device->clock;
  return (firt_scheduler){
      .group = firt_group(problem),
      .kv_heads = problem->kv_heads,
      .v_dim = problem->v_dim,
      .window = firt_window_of(problem),
      .key_bytes = key_bytes(problem),
      .splits = problem->config.splits,
      .heads = problem->config.heads,
      .invariant = FIRT_HAS(problem, BATCH_INVARIANT),
      .tile_q = tiling->tile_q,
      .tile_kv = tiling->tile_kv,
      .teams = tiling->teams,
      .blocks_per_sm = tiling->blocks_per_sm,
      .key_alignment = key_alignment(problem, tiling),
      .least_rows = 1,
      .most_rows = INT32_MAX,
      .reads_once = reads_once,
      .gathers = FIRT_HAS(problem, GATHERS),
      .places = problem->places,
      .compute_ns = (float)(2e9 * tiling->tile_q * (problem->dim + problem->v_dim) / rate),
      .bandwidth = (float)(READ_EFFICIENCY * device->bandwidth / 1e9),
      .sm_bandwidth = (float)(SM_BYTES_PER_CLOCK * device->clock / 1e9),
  };
}

// Listing the tiles that a mask shows takes two brief launches, which only a longer one earns back. With
// batch_invariant the choice must not depend on the capacity.
static void choose_lists(const firt_problem *problem, const firt_capacity *capacity, firt_pass *pass) {
  enum { USUAL_SMS = 128, LEAST_SM_BYTES = 1 << 20, MOST_ENTRIES = 1 << 26 };
  firt_scheduler *scheduler = &pass->scheduler;
  if (!firt_has_mask_or_bias(problem) || FIRT_HAS(problem, MASK_MOD) || scheduler->gathers) return;
  pass->lists = firt_list_number(scheduler, capacity->requests, capacity->q_tokens * scheduler->group) *
                (problem->hides_by_head ? problem->kv_heads : 1);
  pass->list_length =
      (firt_divide_up(capacity->kv_len, scheduler->tile_kv) + 16) / 16 * 16; // with a spare entry
  double bytes =
      (double)firt_work_tile_limit(scheduler, capacity) * (double)capacity->kv_len * scheduler->key_bytes;
  pass->tiling.lists_tiles =
      FIRT_HAS(problem, BATCH_INVARIANT) ||
      (bytes > (double)LEAST_SM_BYTES * firt_given_or(problem->options.sms, USUAL_SMS) &&
       (double)pass->lists * (double)pass->list_length <= MOST_ENTRIES);
  scheduler->lists_tiles = pass->tiling.lists_tiles;
}

static bool is_for_any_batch(const firt_problem *problem, const firt_bounds *bounds) {
  return bounds->declared || FIRT_HAS(problem, DEVICE_UPDATES);
}

// A group that is too large for a second pass decodes in the first, where a tile for long prompts would be
// half empty.
static int64_t rows_to_suit(const firt_problem *problem, const firt_bounds *bounds, int64_t rows) {
  bool decodes_here = firt_group(problem) > firt_decode_rows(problem) && is_for_any_batch(problem, bounds) &&
                      bounds->capacity.requests > 1 && !FIRT_HAS(problem, BATCH_INVARIANT);
  return decodes_here ? firt_min(rows, firt_max(firt_group(problem), 128)) : rows;
}

static firt_status add_pass(const firt_problem *problem, const firt_bounds *bounds,
                            const firt_device_info *device, int64_t rows, firt_passes *passes) {
  firt_pass *pass = &passes->each[passes->count++];
  bool gathers = FIRT_HAS(problem, GATHERS);
  int64_t most_keys = firt_most_keys(problem, &bounds->capacity);
  double keys = (double)(gathers ? bounds->capacity.q_tokens : bounds->capacity.requests) *
                (double)most_keys * problem->kv_heads;
  bool is_brief =
      !FIRT_HAS(problem, BATCH_INVARIANT) && passes->count == 1 && keys * key_bytes(problem) < BRIEF_BYTES;
  int chunk = firt_given_or(problem->options.attention_chunk, FIRT_MAX_LENGTH);
  bool is_long = !FIRT_HAS(problem, BATCH_INVARIANT) && most_keys >= 2048 &&
                 firt_min(problem->window_left, chunk / 2) >= 512;
  bool is_small =
      !FIRT_HAS(problem, BATCH_INVARIANT) && bounds->capacity.q_tokens * problem->q_heads < SMALL_ROWS;
  bool is_short = !FIRT_HAS(problem, BATCH_INVARIANT) && most_keys <= 64;
  firt_workload workload = {rows_to_suit(problem, bounds, rows), is_long, is_small, is_brief, is_short};
  FIRT_TRY(firt_choose_tiling(problem, device, workload, &pass->tiling));
  const firt_tiling *tiling = &pass->tiling;
  int64_t span = firt_min(chunk, (int64_t)problem->window_left + problem->window_right);
  pass->tiling.segments = tiling->p != FIRT_E4M3 && // whose sums have two levels anyway
                          (gathers ? most_keys : firt_min(most_keys, span)) > FIRT_SEGMENT_KEYS;
  int heads = problem->config.heads;
  if (heads && (tiling->teams % heads || problem->kv_heads % heads))
    return firt_refuse("config.heads is %d, but must divide the %d KV heads and the %d teams", heads,
                       problem->kv_heads, tiling->teams);
  pass->scheduler = scheduler_for(problem, device, tiling,
                                  rows <= tiling->tile_q && !(gathers && bounds->capacity.q_len > 1));
  pass->scheduler.item_keys = // never 0, so that a pass with work has a weight, and gets blocks
      (int)firt_max(1, (int64_t)(FIRT_ITEM_NS / firt_key_ns(&pass->scheduler, 1) / tiling->teams));
  choose_lists(problem, &bounds->capacity, pass);
  passes->blocks = (int)firt_max(passes->sms, passes->count) * tiling->blocks_per_sm;
  passes->threads = (int)firt_max(passes->threads, tiling->threads);
  passes->shared = (int)firt_max(passes->shared, tiling->shared);
  int64_t split_rows =
      firt_min(firt_sharing_rows(problem, &bounds->capacity), firt_most_split_rows(&pass->scheduler));
  pass->partial_rows =
      (int)(firt_min(split_rows, tiling->tile_q) * firt_heads_at_once(&pass->scheduler, 0, 0));
  if (passes->count == 2) {
    pass->scheduler.most_rows = tiling->tile_q;
    passes->each[0].scheduler.least_rows = tiling->tile_q + 1;
  }
  return FIRT_OK;
}

// Whether a batch that fills the capacity may have enough keys in requests of at most `rows` rows to repay
// compiling a second pass. Beside many long prompts those weigh little.
static bool may_mix(const firt_problem *problem, const firt_capacity *capacity, int64_t rows) {
  int64_t others = capacity->requests - 1;
  double channels = (double)(others * capacity->kv_len) * problem->kv_heads * (problem->dim + problem->v_dim);
  return channels > SECOND_PASS_CHANNELS &&
         capacity->q_tokens <= others * capacity->q_len + rows / firt_group(problem) &&
         capacity->q_tokens * firt_group(problem) < capacity->requests * PROMPT_ROWS;
}

// The rows of a second pass's tiles, or 0 for no such pass. They are the fewest that take a query: a larger
// tile for drafts and short prompts would slow all of decode, and the first pass takes those nearly as well.
static int64_t second_pass_rows(const firt_problem *problem, const firt_bounds *bounds) {
  const firt_config *config = &problem->config;
  int64_t rows = 16;
  if (config->tile_q || !may_decode(problem) || firt_group(problem) > firt_decode_rows(problem)) return 0;
  while (rows < firt_group(problem)) rows *= 2;
  if (FIRT_HAS(problem, BATCH_INVARIANT)) return rows;
  if (config->tile_kv || config->stages || config->teams || config->heads || config->blocks)
    return 0; // it is for one pass
  if (is_for_any_batch(problem, bounds)) return bounds->capacity.requests > 1 ? rows : 0;
  return may_mix(problem, &bounds->capacity, rows) ? rows : 0;
}

// With batch_invariant a request's pass must not depend on the capacity, so there are just two: one
// for decode, and one for all the rest. With indices, every query is like one of decode.
static firt_status add_passes(const firt_problem *problem, const firt_bounds *bounds,
                              const firt_device_info *device, firt_passes *passes) {
  int64_t rows = firt_sharing_rows(problem, &bounds->capacity);
  if (FIRT_HAS(problem, GATHERS)) return add_pass(problem, bounds, device, rows, passes);
  bool is_short = rows <= firt_decode_rows(problem);
  if (FIRT_HAS(problem, BATCH_INVARIANT) &&
      (bounds->capacity.q_len > 1 || !is_short || !may_decode(problem))) {
    rows = INT32_MAX;
    is_short = false;
  }
  FIRT_TRY(add_pass(problem, bounds, device, rows, passes));
  rows = is_short ? 0 : second_pass_rows(problem, bounds);
  return rows ? add_pass(problem, bounds, device, rows, passes) : FIRT_OK;
}

firt_status firt_choose_passes(const firt_problem *problem, const firt_bounds *bounds,
                               const firt_device_info *device, firt_passes *passes) {
  if (problem->config.splits > FIRT_MAX_SPLITS)
    return firt_refuse("config.splits is %d, but at most %d are supported", problem->config.splits,
                       FIRT_MAX_SPLITS);
  if (bounds->capacity.q_tokens > INT32_MAX / problem->q_heads)
    return firt_fail(FIRT_UNSUPPORTED, "%lld tokens of %d heads are more than the 2^31 rows that a GPU takes",
                     (long long)bounds->capacity.q_tokens, problem->q_heads);
  *passes = (firt_passes){
      .sms = problem->options.sms ? (int)firt_min(problem->options.sms, device->sms) : device->sms,
  };
  FIRT_TRY(add_passes(problem, bounds, device, passes));
  for (int i = 0; i < passes->count; i++) firt_limit_splits(&passes->each[i], bounds, passes->blocks);
  return FIRT_OK;
}
