// A plan's capacity: what the caller declared, with defaults from the first batch, and the bounds that
// follow.
#include "ops/attention/attention.h"

// Unless keys are declared, one long request among thousands of short ones reserves no more than these.
enum { DEFAULT_PAGES = 16 << 20, DEFAULT_MASK_BYTES = 256 << 20 };

static firt_capacity complete(const firt_attention_options *options, const firt_capacity *needs,
                              int64_t q_rows) {
  firt_capacity capacity = options->capacity;
  bool batch_declared = capacity.requests || capacity.q_len;
  if (!capacity.requests) capacity.requests = needs->requests;
  if (!capacity.q_len) capacity.q_len = firt_max(needs->q_len, 1); // an empty first batch still allows decode
  if (!capacity.kv_len) capacity.kv_len = options->kv_tokens ? FIRT_MAX_LENGTH : needs->kv_len;
  if (!capacity.q_tokens) {
    int64_t full_batch = batch_declared ? firt_min(capacity.requests * capacity.q_len, FIRT_MAX_LENGTH) : 0;
    capacity.q_tokens = firt_max(firt_max(needs->q_tokens, q_rows), full_batch);
  }
  return capacity;
}

// Sets the keys of a batch, and what follows from them.
static void bound_keys(const firt_problem *problem, const firt_bounds *needs, firt_bounds *bounds) {
  const firt_attention_options *declared = &problem->options;
  const firt_capacity *capacity = &bounds->capacity;
  int64_t page = firt_table_page(problem), mask_bytes = capacity->q_tokens * capacity->kv_len;
  bounds->kv_tokens = capacity->requests * capacity->kv_len;
  bounds->own_kv_tokens = declared->kv_tokens;
  bounds->limits_mask = declared->mask_entries;
  if (declared->kv_tokens) {
    bounds->kv_tokens = firt_min(bounds->kv_tokens, declared->kv_tokens);
    if (bounds->kv_tokens <= mask_bytes / capacity->q_len) mask_bytes = bounds->kv_tokens * capacity->q_len;
  } else if (!declared->capacity.kv_len && !FIRT_HAS(problem, DEVICE_UPDATES)) {
    int64_t keys = firt_max(needs->pages, DEFAULT_PAGES) * page;
    int64_t entries = firt_max(needs->mask_bytes, DEFAULT_MASK_BYTES);
    if (page && keys < bounds->kv_tokens) bounds->own_kv_tokens = bounds->kv_tokens = keys;
    if (problem->flat_mask && entries < mask_bytes) mask_bytes = entries, bounds->limits_mask = true;
  }
  if (problem->flat_mask) bounds->mask_bytes = declared->mask_entries ? declared->mask_entries : mask_bytes;
  if (page) // each request's last page may hold one key
    bounds->pages = firt_min(capacity->requests * firt_divide_up(capacity->kv_len, page),
                             (bounds->kv_tokens + capacity->requests * (page - 1)) / page);
}

firt_status firt_choose_bounds(const firt_problem *problem, const firt_bounds *needs, int64_t q_rows,
                               firt_bounds *bounds) {
  const firt_capacity *declared = &problem->options.capacity;
  if (FIRT_HAS(problem, MASK_ENTRIES) && !problem->flat_mask)
    return firt_refuse("capacity.mask_entries is given, but the tables have no flat mask");
  firt_capacity capacity = complete(&problem->options, &needs->capacity, q_rows);
  if (declared->q_tokens) capacity.q_len = firt_min(capacity.q_len, capacity.q_tokens);
  if (FIRT_HAS(problem, KV_TOKENS)) capacity.kv_len = firt_min(capacity.kv_len, problem->options.kv_tokens);
  *bounds = (firt_bounds){
      .capacity = capacity,
      .is_of_prefixes = problem->is_of_prefixes,
      .declared = problem->fields & (FIRT_BIT(CAPACITY) | FIRT_BIT(KV_TOKENS) | FIRT_BIT(MASK_ENTRIES)),
      .spare_rows =
          declared->q_tokens ? FIRT_MAX_LENGTH : capacity.requests * firt_max(declared->q_len - 1, 0)};
  bound_keys(problem, needs, bounds);
  return firt_check_bounds(needs, bounds);
}
