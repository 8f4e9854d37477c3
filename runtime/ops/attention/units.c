#include "ops/attention/units.h"

#include <stdlib.h>

// Longest first over a whole batch would have every block on a different head, and none find its keys in
// L2. So that order holds only within sections of about this much KV.
enum { SECTION_BYTES = 20 << 20 };

int64_t firt_unit_limit(const firt_rules *rules, const firt_capacity *capacity) {
  int64_t each = rules->streams ? 1 : firt_divide_up(capacity->q_len * rules->group, rules->tile_q);
  int64_t in_all = capacity->q_tokens * rules->group / rules->tile_q + capacity->requests;
  return firt_min(capacity->requests * firt_min(each, INT32_MAX), in_all) * rules->kv_heads;
}

int64_t firt_total_weight(const firt_rules *rules, const firt_batch *batch) {
  int64_t weight = 0;
  for (const firt_request *request = batch->requests; request < batch->requests + batch->count; request++)
    for (int row = firt_rows_in_pass(rules, request); row > 0; row -= rules->tile_q) {
      firt_unit tile = firt_tile_ending_at(rules, request, row);
      weight += firt_weight(rules, &tile);
    }
  return weight * rules->kv_heads;
}

static int compare_numbers(const void *a, const void *b) {
  uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
  return (x > y) - (x < y);
}

static int compare_units(const void *first, const void *second) {
  const firt_listed_unit *a = first, *b = second;
  if (a->section != b->section) return a->section - b->section;
  if (firt_keys(&a->unit) != firt_keys(&b->unit)) return firt_keys(&b->unit) - firt_keys(&a->unit);
  if (a->unit.request != b->unit.request) return a->unit.request - b->unit.request;
  if (a->unit.first_head != b->unit.first_head) return a->unit.first_head - b->unit.first_head;
  return a->unit.first_row - b->unit.first_row;
}

// The pass's requests, longest first, each in the low half of a number.
static int order_requests(const firt_rules *rules, const firt_batch *batch, uint64_t *order,
                          int64_t *total_keys) {
  int count = 0;
  bool in_order = true;
  for (int i = 0; i < batch->count; i++) {
    const firt_request *request = &batch->requests[i];
    if (!firt_rows_in_pass(rules, request)) continue;
    order[count++] = (uint64_t)(INT32_MAX - request->kv_len) << 32 | (uint64_t)i;
    in_order &= count == 1 || order[count - 2] < order[count - 1];
    *total_keys += (int64_t)request->kv_len * rules->kv_heads;
  }
  if (!in_order) qsort(order, (size_t)count, sizeof *order, compare_numbers);
  return count;
}

int firt_list_units(const firt_rules *rules, const firt_batch *batch, int64_t most_keys, uint64_t *order,
                    firt_listed_unit *units) {
  int64_t total_keys = 1, keys_before = 0;
  int requests = order_requests(rules, batch, order, &total_keys), count = 0;
  double sections_per_key =
      (double)firt_divide_up(total_keys, SECTION_BYTES / rules->key_bytes) / (double)total_keys;
  for (int i = 0; i < requests; i++) {
    int index = (int)(uint32_t)order[i];
    const firt_request *request = &batch->requests[index];
    for (int row = firt_rows_in_pass(rules, request); row > 0; row -= rules->tile_q) {
      firt_unit unit = firt_tile_ending_at(rules, request, row);
      unit.request = index;
      unit.heads = firt_heads_at_once(rules, firt_keys(&unit), most_keys);
      for (; unit.first_head < rules->kv_heads; unit.first_head += unit.heads) {
        double middle = (double)keys_before + (unit.first_head + 0.5) * request->kv_len;
        units[count++] = (firt_listed_unit){unit, (int)(middle * sections_per_key)};
      }
    }
    keys_before += (int64_t)request->kv_len * rules->kv_heads;
  }
  return count;
}

// The order of the requests is near enough for decode, whose updates must be quick.
void firt_sort_units(const firt_rules *rules, firt_listed_unit *units, int count) {
  if (!rules->streams) qsort(units, (size_t)count, sizeof *units, compare_units);
}
