// What a tuner needs of a plan: its key, its choices in words, the configs to try, and the stored winner.
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/op.h"
#include "ops/tuning/tuning.h"

// The key

static long long rounded(int64_t n) {
  long long power = 1;
  while (power < n) power *= 2;
  return power;
}

static void add_window(firt_text *key, const char *name, int window) {
  if (window < FIRT_MAX_LENGTH) firt_text_add(key, " %s=%d", name, window);
}

// A mask_mod's numbers decide which tiles are visited. A score_mod's change no work, and may differ at each
// run.
static void add_mods(firt_text *key, const firt_mods *mods) {
  firt_digest digest = {0};
  firt_digest_add_string(&digest, mods->score ? mods->score : "");
  firt_digest_add_string(&digest, mods->mask ? mods->mask : "");
  uint64_t params = 0; // a sum, since Lua gives them in any order
  for (int i = 0; i < mods->count; i++) {
    const firt_param_kind *kind = &mods->kinds[i];
    const firt_mod_value *value = &mods->planned.values[i];
    firt_digest param = {0};
    firt_digest_add_string(&param, kind->name);
    firt_digest_add_number(&param, kind->dtype);
    firt_digest_add_number(&param, kind->dtype ? kind->dims : kind->is_integer);
    if (kind->in_mask && !kind->dtype) firt_digest_add_number(&param, value->integer); // or a float's bits
    params += param.low;
  }
  firt_digest_add(&digest, &params, sizeof params);
  firt_text_add(key, " mods=%.12s", firt_digest_digits(digest).text);
}

static void write_plan_key(const firt_problem *p, const firt_bounds *bounds, firt_text *key) {
  const firt_capacity *c = &bounds->capacity;
  firt_text_add(key, "%s/%s heads=%d/%d dim=%d/%d page=%d requests=%lld q_tokens=%lld q_len=%lld kv_len=%lld",
                firt_dtype_name(p->q_dtype), p->k.dtype == FIRT_E2M1 ? "fp4" : firt_dtype_name(p->k.dtype),
                p->q_heads, p->kv_heads, p->dim, p->v_dim, p->page, rounded(c->requests),
                rounded(c->q_tokens), rounded(c->q_len), rounded(c->kv_len));
  add_window(key, "window_left", p->window_left);
  add_window(key, "window_right", p->window_right);
  if (p->options.attention_chunk) firt_text_add(key, " attention_chunk=%d", p->options.attention_chunk);
  if (p->options.sms) firt_text_add(key, " sms=%d", p->options.sms);
  if (p->out_dtype != p->q_dtype) firt_text_add(key, " out=%s", firt_dtype_name(p->out_dtype));
  if (p->v.dtype != p->k.dtype) firt_text_add(key, " v=%s", firt_dtype_name(p->v.dtype));
  if (p->k.tail) firt_text_add(key, " rope=%d/%s", p->k.tail, firt_dtype_name(p->k.tail_dtype));
  if (p->k.block) firt_text_add(key, " k_block=%d/%s", p->k.block, firt_dtype_name(p->k.scale_dtype));
  if (p->v.block) firt_text_add(key, " v_block=%d/%s", p->v.block, firt_dtype_name(p->v.scale_dtype));
  if (p->kv_step > 1) firt_text_add(key, " kv_step=%d", p->kv_step);
  if (FIRT_HAS(p, GATHERS)) firt_text_add(key, " gathered=%lld/%d", rounded(p->places), p->index_block);
  if (p->all_slots) firt_text_add(key, " all_slots");
  if (p->mla) firt_text_add(key, " mla");
  for (int i = 0; i < FIRT_FIELD_COUNT; i++)
    if (firt_fields[i].key && p->fields >> i & 1) firt_text_add(key, " %s", firt_fields[i].key);
  if (p->mods) add_mods(key, p->mods);
}

// A plan in words

typedef struct tally {
  int busy_blocks, items, splits;
  int64_t keys, most_keys; // in whole tiles, each head counted
} tally;

static tally count_work(const firt_gpu_plan *gpu, int index) {
  const firt_pass *pass = &gpu->passes.each[index];
  const firt_item *items = gpu->schedule.items;
  tally work = {0};
  for (int block = 0; block < gpu->schedule.blocks[index]; block++) {
    int64_t keys = 0;
    const firt_item *item = &items[(index ? gpu->schedule.blocks[0] : 0) + block];
    work.busy_blocks += item->rows > 0;
    for (; item && item->rows; item = item->next ? &items[item->next] : NULL) {
      work.items++;
      work.splits += item->partial >= 0;
      keys += (int64_t)firt_whole_tiles(&pass->scheduler, item->end_key - item->first_key) * item->heads;
    }
    work.keys += keys;
    work.most_keys = firt_max(work.most_keys, keys);
  }
  return work;
}

static void explain_choice(const firt_plan *plan, int index, firt_text *text) {
  const firt_problem *problem = &plan->problem;
  const firt_pass *pass = &plan->gpu->passes.each[index];
  int64_t rows = firt_min(firt_sharing_rows(problem, &plan->bounds.capacity), pass->scheduler.most_rows);
  firt_text_add(text, "  why      ");
  if (problem->config.family || problem->config.tile_q)
    firt_text_add(text, "%s asks for it", plan->tuned ? "a tuning result" : "config");
  else if (FIRT_HAS(problem, GATHERS))
    firt_text_add(text, "each query gathers up to %d keys for the %d heads of a group", problem->places,
                  firt_group(problem));
  else
    firt_text_add(
        text, "requests have up to %lld rows (queries x %d heads of a group), which suit tiles for %s",
        (long long)rows, firt_group(problem), rows <= firt_decode_rows(problem) ? "decode" : "prefill");
  const firt_kernel_family *family = pass->tiling.family;
  bool was_free = !problem->config.family && rows > firt_decode_rows(problem);
  for (const firt_kernel_family *const *better = firt_families + family->id; was_free && *better; better++) {
    const char *obstacle = (*better)->obstacle(problem, plan->gpu->device);
    if (obstacle) firt_text_add(text, "; %s cannot take them, since %s", (*better)->name, obstacle);
  }
  if (family->explain) family->explain(problem, &pass->tiling, text);
  firt_text_add(text, "\n");
}

static void explain_pass(const firt_plan *plan, int index, firt_text *text) {
  const firt_pass *pass = &plan->gpu->passes.each[index];
  const firt_tiling *t = &pass->tiling;
  tally work = count_work(plan->gpu, index);
  firt_text_add(text, "pass %d: %s\n", index + 1, t->family->name);
  firt_text_add(text,
                "  tiles    %d rows x %d keys, stages %d, teams %d; they take %d threads and %d KiB shared\n",
                t->tile_q, t->tile_kv, t->stages, t->teams, t->threads, t->shared / 1024);
  explain_choice(plan, index, text);
  if (t->lists_tiles)
    firt_text_add(text,
                  "  mask     a run first lists the tiles that it shows; the figures below count them all\n");
  firt_text_add(text, "  splits   %d of %d items are pieces of a range of keys\n", work.splits, work.items);
  firt_text_add(text, "  balance  %d of %d blocks have work", work.busy_blocks, plan->gpu->passes.blocks);
  if (work.keys)
    firt_text_add(text, "; the busiest has %.2f times their mean, and takes about %.0f us",
                  (double)work.most_keys * work.busy_blocks / (double)work.keys,
                  (double)work.most_keys * firt_key_ns(&pass->scheduler, work.busy_blocks) / 1e3);
  firt_text_add(text, "\n");
}

static void explain(const firt_plan *plan, firt_text *text) {
  const firt_gpu_plan *gpu = plan->gpu;
  write_plan_key(&plan->problem, &plan->bounds, text);
  if (!gpu) {
    firt_text_add(text, "\non the CPU: the float64 reference, a row at a time\n");
    return;
  }
  firt_text_add(text, "\non %d SMs of %s, with %.1f MiB of workspace\n", gpu->passes.sms, gpu->device->name,
                (double)gpu->workspace.bytes / (1 << 20));
  if (plan->tuned) firt_text_add(text, "its config is the winner in a file of tuning results\n");
  for (int i = 0; i < gpu->passes.count; i++) explain_pass(plan, i, text);
  if (gpu->passes.count == 2) firt_text_add(text, "the passes are one kernel, and divide its blocks\n");
  if (plan->updated_on_device)
    firt_text_add(text, "these are the host's last tables; an update on the device has come since\n");
}

static firt_status start_text(const firt_plan *plan, char *data, size_t capacity, firt_text *text) {
  FIRT_TRY(firt_check_handle("plan", plan, FIRT_PLAN));
  if (capacity && !data) return firt_refuse("the buffer is NULL, but its capacity is %zu", capacity);
  *text = firt_text_start(data, capacity);
  return FIRT_OK;
}

firt_status firt_plan_explain(firt_plan *plan, char *text, size_t capacity) {
  firt_text lines;
  FIRT_TRY(start_text(plan, text, capacity, &lines));
  pthread_mutex_lock(&plan->mutex);
  explain(plan, &lines);
  pthread_mutex_unlock(&plan->mutex);
  return FIRT_OK;
}

firt_status firt_plan_key(firt_plan *plan, char *key, size_t capacity) {
  firt_tuning_key whole;
  firt_text line;
  FIRT_TRY(start_text(plan, whole.problem, sizeof whole.problem, &line));
  pthread_mutex_lock(&plan->mutex);
  write_plan_key(&plan->problem, &plan->bounds, &line);
  pthread_mutex_unlock(&plan->mutex);
  return firt_give_text(whole.problem, key,
                        capacity); // a key that was cut would stand for other problems too
}

// Configs

typedef struct listing {
  const firt_plan *plan;
  firt_config *configs;
  int capacity, count;
} listing;

static void add_if_legal(void *context, firt_config config) {
  listing *list = context;
  const firt_plan *plan = list->plan;
  firt_problem problem = plan->problem;
  firt_passes passes;
  config.size = sizeof config;
  problem.config = config;
  if (firt_choose_passes(&problem, &plan->bounds, plan->gpu->device, &passes) != FIRT_OK) return;
  if (list->count < list->capacity) list->configs[list->count] = config;
  list->count++;
}

// Splitting more than fills the card several times over only takes workspace.
static void add_schedules(listing *list) {
  const firt_pass *pass = &list->plan->gpu->passes.each[0];
  const firt_capacity *capacity = &list->plan->bounds.capacity;
  int64_t tiles = firt_max(1, firt_work_tile_limit(&pass->scheduler, capacity));
  int64_t most =
      firt_min(firt_divide_up(firt_most_keys(&list->plan->problem, capacity), pass->scheduler.tile_kv),
               firt_max(1, 8 * (int64_t)list->plan->gpu->passes.blocks / tiles));
  for (int splits = 1; splits <= most; splits *= 2) add_if_legal(list, (firt_config){.splits = splits});
  for (int heads = 1; pass->scheduler.teams > 1 && heads <= pass->scheduler.teams; heads *= 2)
    add_if_legal(list, (firt_config){.heads = heads});
}

firt_status firt_plan_configs(firt_plan *plan, firt_config *configs, int capacity, int *count) {
  FIRT_TRY(firt_check_handle("plan", plan, FIRT_PLAN));
  FIRT_REQUIRE(count);
  if (capacity > 0) FIRT_REQUIRE(configs);
  listing list = {plan, configs, capacity, 0};
  pthread_mutex_lock(&plan->mutex);
  if (plan->gpu) {
    int64_t rows = firt_sharing_rows(&plan->problem, &plan->bounds.capacity);
    const firt_kernel_family *const *family = firt_families;
    while (*family) family++;
    while (family > firt_families) (*--family)->list_configs(&plan->problem, rows, add_if_legal, &list);
    add_schedules(&list);
  }
  pthread_mutex_unlock(&plan->mutex);
  *count = list.count;
  return FIRT_OK;
}

// The stored winner

#define INCLUDE(file) "#include \"attention/" file ".cuh\"\n"
#define INCLUDE_FAMILY(name) INCLUDE(#name "/kernel")

// The digest covers every family and the plan's mods, whatever it has chosen.
static firt_status make_key(const firt_plan *plan, firt_tuning_key *key) {
  const firt_mods *mods = plan->problem.mods;
  char problem[sizeof key->problem], *text = NULL;
  firt_text line = firt_text_start(problem, sizeof problem);
  write_plan_key(&plan->problem, &plan->bounds, &line);
  if (asprintf(&text, INCLUDE("common/base") FIRT_FAMILIES(INCLUDE_FAMILY) INCLUDE("entry") "%s\n%s\n",
               mods && mods->score ? mods->score : "", mods && mods->mask ? mods->mask : "") < 0)
    return firt_out_of_host_memory();
  firt_status status = firt_make_tuning_key(plan->problem.device,
                                            &(firt_source){.text = text, .name = "attention"}, problem, key);
  free(text);
  return status;
}

firt_status firt_plan_tuning_key(firt_plan *plan, firt_tuning_key *key) {
  FIRT_TRY(firt_check_handle("plan", plan, FIRT_PLAN));
  pthread_mutex_lock(&plan->mutex); // an update may change the params
  firt_status status = make_key(plan, key);
  pthread_mutex_unlock(&plan->mutex);
  return status;
}

static bool read_setting(const char *name, const char *value, firt_config *config) {
  for (const firt_field *field = firt_fields; field < firt_fields + FIRT_FIELD_COUNT; field++) {
    if (field->owner != FIRT_OWNER_CONFIG || strcmp(name, field->name) != 0) continue;
    char *end = NULL;
    long number = field->type == FIRT_TYPE_COUNT ? strtol(value, &end, 10) : 0;
    for (int i = 0; field->words[i]; i++)
      if (strcmp(value, field->words[i]) == 0) number = i + 1;
    FIRT_MEMBER(int, config, field) = (int)number;
    return number >= 1 && number <= INT_MAX && !(end && *end);
  }
  return false;
}

// Cuts `text` into splits.
static firt_status read_config(char *text, firt_config *config) {
  if (strcmp(text, "default") == 0) return FIRT_OK;
  char *rest = NULL;
  for (char *value = strtok_r(text, " \t", &rest); value; value = strtok_r(NULL, " \t", &rest)) {
    const char *name = strsep(&value, "=");
    if (!value || !read_setting(name, value, config))
      return firt_refuse("%s=%s is no setting of a config", name, value ? value : "");
  }
  return FIRT_OK;
}

// fi.attention plans at every call, and must not warn at each.
static void warn_once(const firt_tuning_key *key) {
  static _Atomic uint64_t warned[64];
  firt_digest digest = {0};
  firt_digest_add_string(&digest, key->problem);
  firt_digest_add_string(&digest, firt_last_error());
  if (atomic_exchange(&warned[digest.high % (sizeof warned / sizeof *warned)], digest.low) == digest.low)
    return;
  firt_log(FIRT_LOG_WARNING, "the tuning result for %s does not fit, so the planner chooses: %s",
           key->problem, firt_last_error());
}

firt_status firt_plan_from_tuning(firt_plan *plan) {
  firt_tuning_key key;
  char winner[256];
  if (FIRT_HAS(&plan->problem, BATCH_INVARIANT) || !firt_uses_tuning()) return FIRT_OK;
  firt_status status = make_key(plan, &key);
  if (status == FIRT_OUT_OF_MEMORY) return status;
  if (status != FIRT_OK || !firt_find_winner(&key, winner, sizeof winner)) return FIRT_OK;
  firt_problem problem = plan->problem;
  status = read_config(winner, &problem.config);
  if (status == FIRT_OK)
    status = firt_gpu_plan_create(&problem, &plan->bounds, &plan->spare.batch, &plan->gpu);
  if (status == FIRT_OUT_OF_MEMORY) return status;
  plan->tuned = status == FIRT_OK;
  if (plan->tuned)
    plan->problem = problem;
  else
    warn_once(&key);
  return FIRT_OK;
}
