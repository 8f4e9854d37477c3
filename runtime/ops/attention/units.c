#include "ops/attention/units.h"

#include <stdlib.h>

// Longest first over a whole batch would have every block on a different head, and none find its keys in
// L2. So that order holds only within sections of about this much KV.
enum { SECTION_BYTES = 20 << 20 };

int64_t firt_unit_limit(const firt_problem *problem, const firt_capacity *capacity, const firt_pass *pass) {
  int64_t group = firt_group(problem), tile = pass->tiling.tile_q;
  int64_t each = pass->streams ? 1 : firt_divide_up(capacity->q_len * group, tile);
  int64_t tiles = firt_min(capacity->requests * each, capacity->q_tokens * group / tile + capacity->requests);
  return tiles * problem->kv_heads;
}

static const firt_pass *pass_of(const firt_selection *s) { return &s->strategy->passes[s->pass]; }

static bool is_selected(const firt_selection *s, const firt_request *request) {
  int64_t rows = firt_rows(s->problem, request);
  bool is_second = s->strategy->count == 2 && rows <= s->strategy->passes[1].tiling.tile_q;
  return rows > 0 && is_second == (s->pass == 1);
}

// The tile that ends at `end_row`. Tiles are counted from the last row, so that the partial one is the
// first, which under a causal mask has the fewest keys to waste time on.
static firt_unit tile_ending_at(const firt_selection *s, const firt_request *request, int end_row) {
  const firt_problem *problem = s->problem;
  int first_row = (int)firt_max(0, end_row - pass_of(s)->tiling.tile_q), group = firt_group(problem);
  int shift = request->kv_len - request->q_len;
  int end_key = (int)firt_min(request->kv_len, (end_row - 1) / group + shift + problem->window_right + 1);
  int first_key = (int)firt_max(0, first_row / group + shift - problem->window_left);
  if (end_key <= first_key) first_key = end_key = 0;
  if (problem->page && pass_of(s)->tiling.box_keys) first_key -= first_key % pass_of(s)->tiling.box_keys;
  return (firt_unit){
      .first_row = first_row, .rows = end_row - first_row, .first_key = first_key, .end_key = end_key};
}

int64_t firt_count_keys(const firt_selection *s) {
  int64_t keys = 0;
  for (int i = 0; i < s->batch->count; i++) {
    const firt_request *request = &s->batch->requests[i];
    if (!is_selected(s, request)) continue;
    for (int row = (int)firt_rows(s->problem, request); row > 0; row -= pass_of(s)->tiling.tile_q) {
      firt_unit tile = tile_ending_at(s, request, row);
      keys += tile.end_key - tile.first_key;
    }
  }
  return keys * s->problem->kv_heads;
}

// More heads at once mean fewer items, longer runs of adjacent bytes, and less adding up between teams.
static int heads_at_once(const firt_selection *s, int64_t keys, int64_t most_keys) {
  const firt_problem *problem = s->problem;
  if (problem->config.heads) return problem->config.heads;
  int heads = problem->batch_invariant ? 1 : pass_of(s)->tiling.teams;
  while (heads > 1 && ((problem->kv_heads & (heads - 1)) || heads * keys > most_keys)) heads /= 2;
  return heads;
}

static int compare_numbers(const void *a, const void *b) {
  uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
  return (x > y) - (x < y);
}

static int compare_units(const void *first, const void *second) {
  const firt_unit *a = first, *b = second;
  int a_keys = a->end_key - a->first_key, b_keys = b->end_key - b->first_key;
  if (a->section != b->section) return a->section - b->section;
  if (a_keys != b_keys) return b_keys - a_keys;
  if (a->request != b->request) return a->request - b->request;
  return a->first_head != b->first_head ? a->first_head - b->first_head : a->first_row - b->first_row;
}

// The selected requests, longest first, each in the low half of a number.
static int order_requests(const firt_selection *s, uint64_t *order, int64_t *total_keys) {
  int count = 0;
  for (int i = 0; i < s->batch->count; i++) {
    const firt_request *request = &s->batch->requests[i];
    if (!is_selected(s, request)) continue;
    order[count++] = (uint64_t)(INT32_MAX - request->kv_len) << 32 | (uint64_t)i;
    *total_keys += (int64_t)request->kv_len * s->problem->kv_heads;
  }
  qsort(order, (size_t)count, sizeof *order, compare_numbers);
  return count;
}

int firt_list_units(const firt_selection *s, int64_t most_keys, uint64_t *order, firt_unit *units) {
  int64_t total_keys = 1, keys_before = 0;
  int requests = order_requests(s, order, &total_keys), count = 0;
  double sections_per_key =
      (double)firt_divide_up(total_keys, SECTION_BYTES / s->strategy->key_bytes) / (double)total_keys;
  for (int i = 0; i < requests; i++) {
    int index = (int)(uint32_t)order[i];
    const firt_request *request = &s->batch->requests[index];
    for (int row = (int)firt_rows(s->problem, request); row > 0; row -= pass_of(s)->tiling.tile_q) {
      firt_unit unit = tile_ending_at(s, request, row);
      unit.request = index;
      unit.heads = heads_at_once(s, unit.end_key - unit.first_key, most_keys);
      for (; unit.first_head < s->problem->kv_heads; unit.first_head += unit.heads) {
        double middle = (double)keys_before + (unit.first_head + 0.5) * request->kv_len;
        unit.section = (int)(middle * sections_per_key);
        units[count++] = unit;
      }
    }
    keys_before += (int64_t)request->kv_len * s->problem->kv_heads;
  }
  if (!pass_of(s)->streams) qsort(units, (size_t)count, sizeof *units, compare_units);
  return count;
}
