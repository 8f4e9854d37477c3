#include "ops/attention/tables.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "ops/attention/page_ids.h"
#include "ops/op.h"

// A table, or one row of a block table, in host memory.
typedef struct table {
  const char *name;
  const char *data;
  bool given, wide;     // wide is i64
  int64_t count, step;  // along the first dimension; steps are in bytes
  int64_t width, along; // the same along a block table's second
  firt_tensor *copy;    // of a table that came on a GPU
} table;

typedef struct reader {
  table qo_indptr, kv_indptr, kv_indices, kv_last_page_len, block_table, kv_lens, q_start, kv_start, kv_skip;
  const firt_page_list *lists;
  int64_t origin, list_count;
  const firt_table_limits *limits;
  firt_owned_batch *owned; // NULL if the tables stay where they are, unread
} reader;

// A reader's tables, in the order of attention/scheduler/update.h.
#define TABLES_OF(r)                                                                                         \
  {                                                                                                          \
    &(r).qo_indptr, &(r).kv_indptr, &(r).kv_indices, &(r).kv_last_page_len, &(r).block_table, &(r).kv_lens,  \
        &(r).q_start, &(r).kv_start, &(r).kv_skip                                                            \
  }

static int64_t entry(const table *from, int64_t i) {
  const void *address = from->data + i * from->step;
  return from->wide ? *(const int64_t *)address : *(const int32_t *)address;
}

// Forms

const char *const firt_table_names[] = {FIRT_TABLE_NAMES, "mask"};

firt_table_list firt_list_tables(const firt_tables *t) {
  return (firt_table_list){{t->qo_indptr, t->kv_indptr, t->kv_indices, t->kv_last_page_len, t->block_table,
                            t->kv_lens, t->q_start, t->kv_start, t->kv_skip, t->mask}};
}

bool firt_tables_have_lengths(const firt_tables *tables) { return tables->kv_indptr || tables->kv_lens; }

static firt_status check_unpaged_form(const firt_tables *t) {
  const char *stray = t->kv_indices         ? "kv_indices"
                      : t->kv_last_page_len ? "kv_last_page_len"
                      : t->block_table      ? "block_table"
                      : t->page_lists       ? "page_lists"
                                            : NULL;
  if (stray)
    return firt_refuse("%s is for paged KV, but k has 3 dimensions, not 4; ragged KV takes only qo_indptr, "
                       "kv_indptr and kv_lens",
                       stray);
  if ((t->qo_indptr || t->kv_lens) && !t->kv_indptr)
    return firt_refuse("kv_indptr is missing; ragged KV needs it beside %s",
                       t->kv_lens ? "kv_lens" : "qo_indptr");
  return FIRT_OK;
}

static firt_status check_paged_form(const firt_tables *t) {
  if (t->page_lists) {
    bool has_lengths = t->kv_last_page_len ? t->kv_indptr && !t->kv_lens : t->kv_lens != NULL;
    if (has_lengths && !t->kv_indices && !t->block_table) return FIRT_OK;
    return firt_refuse(
        "page_lists goes with kv_lens, or with kv_indptr and kv_last_page_len, and with no other ids");
  }
  static const char forms[] =
      "paged KV needs either kv_indptr, kv_indices and one of kv_last_page_len and kv_lens, "
      "or block_table and kv_lens";
  const char *listed = t->kv_last_page_len ? "kv_last_page_len"
                       : t->kv_indptr      ? "kv_indptr"
                       : t->kv_indices     ? "kv_indices"
                                           : NULL;
  const char *blocked = t->block_table                                   ? "block_table"
                        : t->kv_lens && (t->kv_last_page_len || !listed) ? "kv_lens"
                                                                         : NULL;
  if (listed && blocked) return firt_refuse("%s and %s are both given, but %s", listed, blocked, forms);
  if (!listed && !blocked) return firt_refuse("k has 4 dimensions and no page table; %s", forms);
  const char *missing = blocked && !t->block_table                      ? "block_table"
                        : blocked && !t->kv_lens                        ? "kv_lens"
                        : listed && !t->kv_indptr                       ? "kv_indptr"
                        : listed && !t->kv_indices                      ? "kv_indices"
                        : listed && !t->kv_last_page_len && !t->kv_lens ? "kv_last_page_len"
                                                                        : NULL;
  return missing ? firt_refuse("%s is missing; %s", missing, forms) : FIRT_OK;
}

// Opening

static firt_status open_table(const reader *r, const char *name, firt_tensor *tensor, int dims,
                              firt_stream *stream, table *opened) {
  if (!tensor) return FIRT_OK;
  FIRT_TRY(firt_check_handle(name, tensor, FIRT_TENSOR));
  const firt_layout *layout = &tensor->layout;
  if (layout->dtype != FIRT_I32 && layout->dtype != FIRT_I64)
    return firt_refuse("%s is %s, but must be i32 or i64", name, firt_dtype_name(layout->dtype));
  bool empty_list = layout->dims == 1 && layout->shape[0] == 0; // which has no rows to give it a width
  bool is_single = dims == 0 && layout->dims == 0;              // one position for every request
  dims += dims == 0;
  if (layout->dims != dims && !empty_list && !is_single)
    return firt_refuse("%s is %s, but must have %s", name,
                       firt_format_shape(layout->dims, layout->shape).text,
                       dims == 1 ? "1 dimension" : "2 dimensions, [requests, width]");
  if (layout->device != FIRT_CPU && r->owned) {
    FIRT_TRY(firt_refuse_capture(
        stream, "%s is on %s, and cannot be read during a capture; keep it on the CPU, or plan first", name,
        firt_device_name(layout->device)));
    FIRT_TRY(firt_dense_copy(tensor, FIRT_CPU, stream, &opened->copy));
    tensor = opened->copy;
    layout = &tensor->layout;
  }
  int size = firt_dtype_size(layout->dtype);
  opened->name = name;
  opened->data = tensor->data;
  opened->given = true;
  opened->wide = layout->dtype == FIRT_I64;
  opened->count = is_single ? -1 : layout->shape[0];
  opened->step = is_single ? 0 : layout->strides[0] * size;
  opened->width = layout->dims == 2 ? layout->shape[1] : 0;
  opened->along = layout->dims == 2 ? layout->strides[1] * size : 0;
  return FIRT_OK;
}

static firt_status open_tables(reader *r, const firt_tables *t, firt_stream *stream) {
  FIRT_TRY(r->limits->page ? check_paged_form(t) : check_unpaged_form(t));
  if (t->page_lists && !(r->owned && r->limits->takes_lists))
    return firt_refuse("page_lists is only for attention's tables, where the host reads them");
  r->lists = t->page_lists;
  r->list_count = t->page_list_count;
  FIRT_TRY(firt_check_optional("mask", t->mask, FIRT_TENSOR));
  if (t->mask) FIRT_TRY(firt_check_dtype("mask", t->mask, FIRT_BOOL, FIRT_U8));
  FIRT_TRY(open_table(r, "qo_indptr", t->qo_indptr, 1, stream, &r->qo_indptr));
  FIRT_TRY(open_table(r, "kv_indptr", t->kv_indptr, 1, stream, &r->kv_indptr));
  FIRT_TRY(open_table(r, "kv_indices", t->kv_indices, 1, stream, &r->kv_indices));
  FIRT_TRY(open_table(r, "kv_last_page_len", t->kv_last_page_len, 1, stream, &r->kv_last_page_len));
  FIRT_TRY(open_table(r, "block_table", t->block_table, 2, stream, &r->block_table));
  FIRT_TRY(open_table(r, "q_start", t->q_start, 0, stream, &r->q_start));
  FIRT_TRY(open_table(r, "kv_start", t->kv_start, 0, stream, &r->kv_start));
  FIRT_TRY(open_table(r, "kv_skip", t->kv_skip, 0, stream, &r->kv_skip));
  return open_table(r, "kv_lens", t->kv_lens, 1, stream, &r->kv_lens);
}

// Lengths

// A buffer of at least `bytes`, whose old contents are lost; NULL if memory is short.
static void *reserve(void *buffer, size_t *room, size_t bytes) {
  if (buffer && bytes <= *room) return buffer;
  free(buffer);
  *room = bytes + bytes / 2 + 1; // requests grow by a token a step
  buffer = malloc(*room);
  if (!buffer) firt_set_error("out of host memory for %zu bytes of tables", bytes);
  return buffer;
}

static firt_status check_count(const table *checked, int64_t wanted, const table *lengths, int64_t requests) {
  if (!checked->given || checked->count == wanted || checked->count < 0) return FIRT_OK;
  return firt_refuse(
      "%s has a length of %" PRId64 ", but must have %" PRId64 " for the %" PRId64 " requests of %s",
      checked->name, checked->count, wanted, requests, lengths->given ? lengths->name : "q and k");
}

static firt_status count_requests(const reader *r, int *count) {
  const table *lengths = r->kv_lens.given ? &r->kv_lens : &r->kv_indptr;
  int64_t requests = !lengths->given ? 1 : r->kv_lens.given ? lengths->count : lengths->count - 1;
  if (requests < 0) return firt_refuse("kv_indptr is empty, but must have an entry more than the requests");
  if (requests > FIRT_MAX_LENGTH)
    return firt_refuse("%s has %" PRId64 " requests, but may have at most %d", lengths->name, requests,
                       FIRT_MAX_LENGTH);
  FIRT_TRY(check_count(&r->qo_indptr, requests + 1, lengths, requests));
  FIRT_TRY(check_count(&r->kv_indptr, requests + 1, lengths, requests));
  FIRT_TRY(check_count(&r->kv_last_page_len, requests, lengths, requests));
  FIRT_TRY(check_count(&r->block_table, requests, lengths, requests));
  FIRT_TRY(check_count(&r->q_start, requests, lengths, requests));
  FIRT_TRY(check_count(&r->kv_start, requests, lengths, requests));
  FIRT_TRY(check_count(&r->kv_skip, requests, lengths, requests));
  *count = (int)requests;
  return FIRT_OK;
}

static firt_status check_indptr(const reader *r, const table *indptr) {
  if (!indptr->given) return FIRT_OK;
  int64_t previous = entry(indptr, 0);
  if (previous < 0)
    return firt_refuse("%s[%" PRId64 "] is %" PRId64 ", but must not be negative", indptr->name, r->origin,
                       previous);
  for (int64_t i = 1; i < indptr->count; i++) {
    int64_t next = entry(indptr, i);
    if (next < previous)
      return firt_refuse("%s[%" PRId64 "] is %" PRId64 ", but must not fall below the %" PRId64 " before it",
                         indptr->name, i + r->origin, next, previous);
    previous = next;
  }
  return FIRT_OK;
}

// Whether a rising `indptr` stays within `size` of the `tile` that `owner` has.
static firt_status check_end(const reader *r, const table *indptr, const char *owner, int64_t size,
                             const char *tile) {
  if (entry(indptr, indptr->count - 1) <= size) return FIRT_OK;
  int64_t i = 0;
  while (entry(indptr, i) <= size) i++;
  return firt_refuse("%s[%" PRId64 "] is %" PRId64 ", but %s has %" PRId64 " %s", indptr->name, i + r->origin,
                     entry(indptr, i), owner, size, tile);
}

static int query_boundary(const reader *r, int request) {
  if (r->qo_indptr.given) return (int)entry(&r->qo_indptr, request);
  bool whole = !r->kv_indptr.given && !r->kv_lens.given;
  return whole ? request * (int)r->limits->q.size : request;
}

static firt_status read_indptr_keys(const reader *r, int i, firt_request *request) {
  int page = r->limits->page;
  request->kv_begin = entry(&r->kv_indptr, i);
  int64_t length = entry(&r->kv_indptr, i + 1) - request->kv_begin;
  if (page && length > 0 && length <= FIRT_MAX_LENGTH) {
    int64_t last = entry(&r->kv_last_page_len, i);
    if (last < 1 || last > page)
      return firt_refuse("kv_last_page_len[%" PRId64 "] is %" PRId64
                         ", but must be from 1 to %d, the page size",
                         i + r->origin, last, page);
    length = (length - 1) * page + last;
  }
  if (length > FIRT_MAX_LENGTH)
    return firt_refuse("kv_indptr[%" PRId64 "] is %" PRId64 ", but a request may have at most %d keys",
                       i + 1 + r->origin, entry(&r->kv_indptr, i + 1), FIRT_MAX_LENGTH);
  request->kv_len = (int32_t)length;
  return FIRT_OK;
}

static firt_status read_keys(const reader *r, int i, firt_request *request) {
  if (r->kv_indptr.given && !r->kv_lens.given) return read_indptr_keys(r, i, request);
  int64_t length = r->kv_lens.given ? entry(&r->kv_lens, i) : r->limits->kv.size, most = FIRT_MAX_LENGTH;
  if (r->kv_indptr.given) {
    request->kv_begin = entry(&r->kv_indptr, i);
    int64_t stretch = firt_min(most, entry(&r->kv_indptr, i + 1) - request->kv_begin);
    most = firt_min(most, stretch * firt_max(r->limits->page, 1));
  }
  if (length >= 0 && length <= most) {
    request->kv_len = (int32_t)length;
    return FIRT_OK;
  }
  if (!r->kv_lens.given)
    return firt_refuse("k has %" PRId64 " tokens, but a request may have at most %d", length,
                       FIRT_MAX_LENGTH);
  return firt_refuse("kv_lens[%" PRId64 "] is %" PRId64 ", but must be from 0 to %" PRId64 "%s",
                     i + r->origin, length, most,
                     most < FIRT_MAX_LENGTH ? ", the request's tokens in kv_indptr" : "");
}

// The start of `span` positions.
static firt_status read_start(const reader *r, const table *starts, int i, int64_t span, int *start) {
  int64_t value = starts->given ? entry(starts, i) : 0;
  *start = (int)value;
  if (value >= -FIRT_MAX_POSITION && value <= FIRT_MAX_POSITION - span) return FIRT_OK;
  return firt_refuse("%s is %" PRId64 " for request %" PRId64 ", whose positions would then pass %d",
                     starts == &r->q_start ? "q_start" : "kv_start", value, i + r->origin,
                     value < 0 ? -FIRT_MAX_POSITION : FIRT_MAX_POSITION);
}

static firt_status read_position(const reader *r, int i, firt_request *request) {
  const firt_window *window = &r->limits->window;
  int q_start = 0, kv_start = 0;
  if (r->q_start.given) {
    FIRT_TRY(read_start(r, &r->q_start, i, request->q_len, &q_start));
    FIRT_TRY(read_start(r, &r->kv_start, i, (int64_t)request->kv_len * window->kv_step, &kv_start));
  }
  int64_t skip = r->kv_skip.given ? entry(&r->kv_skip, i) : 0;
  if (skip < 0)
    return firt_refuse("kv_skip is %" PRId64 " for request %" PRId64 ", but must not be negative", skip,
                       i + r->origin);
  firt_place_request(request, window, r->q_start.given ? &q_start : NULL, kv_start, skip);
  return FIRT_OK;
}

// No sum here can overflow: requests, rows of q and each length are at most FIRT_MAX_LENGTH.
static firt_status read_requests(const reader *r) {
  firt_batch *batch = &r->owned->batch;
  batch->q_begin = query_boundary(r, 0);
  batch->q_end = query_boundary(r, batch->count);
  batch->q_len = batch->kv_len = FIRT_ANY_LENGTH;
  firt_bounds needs = {.capacity = {.requests = batch->count, .q_tokens = batch->q_end}};
  for (int i = 0; i < batch->count; i++) {
    firt_request *request = &batch->requests[i];
    *request = (firt_request){.q_begin = query_boundary(r, i), .mask_begin = needs.mask_bytes};
    request->q_len = query_boundary(r, i + 1) - request->q_begin;
    FIRT_TRY(read_keys(r, i, request));
    if (r->q_start.given || r->kv_skip.given) FIRT_TRY(read_position(r, i, request));
    needs.kv_tokens += request->kv_len;
    if (r->limits->page) {
      request->kv_begin = needs.pages;
      needs.pages += firt_pages_of(request, r->limits->page);
    }
    if (batch->mask) needs.mask_bytes += firt_mask_entries(request);
    if (request->q_len > 0) {
      batch->q_len = firt_common_length(batch->q_len, request->q_len);
      batch->kv_len = firt_common_length(batch->kv_len, firt_kept_keys(request));
    }
    if (request->q_len > needs.capacity.q_len) needs.capacity.q_len = request->q_len;
    if (request->kv_len > needs.capacity.kv_len) needs.capacity.kv_len = request->kv_len;
  }
  batch->page_count = needs.pages;
  r->owned->needs = needs;
  return FIRT_OK;
}

static firt_status read_lengths(const reader *r) {
  firt_batch *batch = &r->owned->batch;
  FIRT_TRY(count_requests(r, &batch->count));
  FIRT_TRY(check_indptr(r, &r->qo_indptr));
  FIRT_TRY(check_indptr(r, &r->kv_indptr));
  if (r->qo_indptr.given) FIRT_TRY(check_end(r, &r->qo_indptr, "a batch at most", FIRT_MAX_LENGTH, "rows"));
  batch->requests = reserve(batch->requests, &r->owned->request_room, batch->count * sizeof(firt_request));
  return batch->requests ? read_requests(r) : FIRT_OUT_OF_MEMORY;
}

// What the lengths reach

static firt_status check_bound(const char *what, int64_t needed, int64_t bound, const char *field) {
  if (needed <= bound) return FIRT_OK;
  return firt_refuse("the tables have %" PRId64 " %s, but the plan takes at most %" PRId64
                     "; plan with a larger capacity.%s",
                     needed, what, bound, field);
}

firt_status firt_check_bounds(const firt_bounds *needs, const firt_bounds *bounds) {
  const firt_capacity *needed = &needs->capacity, *capacity = &bounds->capacity;
  bool shared = bounds->is_of_prefixes;
  const char *requests = shared ? "prefixes" : "requests";
  const char *q_len = shared                                  ? "q_tokens"
                      : capacity->q_len == capacity->q_tokens ? "q_len and q_tokens"
                                                              : "q_len";
  FIRT_TRY(check_bound(requests, needed->requests, capacity->requests, requests));
  FIRT_TRY(check_bound(shared ? "queries in one group" : "queries in one request", needed->q_len,
                       capacity->q_len, q_len));
  FIRT_TRY(check_bound("rows of q", needed->q_tokens, capacity->q_tokens, "q_tokens"));
  if (bounds->own_kv_tokens) // first, since kv_len may have been cut to it
    FIRT_TRY(check_bound("keys in all", needs->kv_tokens, bounds->own_kv_tokens,
                         shared ? "prefix_len" : "kv_tokens"));
  FIRT_TRY(check_bound(shared ? "keys in one prefix" : "keys in one request", needed->kv_len,
                       capacity->kv_len, shared ? "prefix_len" : "kv_len"));
  return check_bound("mask entries", needs->mask_bytes, bounds->mask_bytes, "mask_entries");
}

static firt_status check_row_each(firt_extent q, int requests) {
  if (requests <= q.size) return FIRT_OK;
  return firt_refuse("%s has %" PRId64 " rows, but with no qo_indptr each of the %d requests needs one",
                     q.name, q.size, requests);
}

firt_status firt_check_spare_rows(firt_extent q, int64_t requests, const char *other_way) {
  if (q.size <= requests) return FIRT_OK;
  return firt_refuse("%s has %" PRId64 " rows for %" PRId64 " request%s, but with no qo_indptr a request has "
                     "just one; give qo_indptr%s",
                     q.name, q.size, requests, requests == 1 ? "" : "s", other_way);
}

static firt_status check_rows(const reader *r) {
  firt_extent q = r->limits->q;
  if (r->qo_indptr.given) return check_end(r, &r->qo_indptr, q.name, q.size, "rows");
  return check_row_each(q, r->owned->batch.q_end);
}

static int64_t page_count_of(const firt_batch *batch, int i) {
  return (i + 1 < batch->count ? batch->requests[i + 1].kv_begin : batch->page_count) -
         batch->requests[i].kv_begin;
}

static firt_status check_lists(const reader *r) {
  const firt_batch *batch = &r->owned->batch;
  if (r->list_count != batch->count)
    return firt_refuse("page_list_count is %" PRId64 ", but there are %d requests", r->list_count,
                       batch->count);
  for (int64_t i = 0, end = 0; i < batch->count; i++) {
    int64_t count = r->lists[i].ids ? r->lists[i].count : 0;
    bool is_in_place =
        !r->kv_indptr.given || (entry(&r->kv_indptr, i) == end && entry(&r->kv_indptr, i + 1) - end == count);
    if (!is_in_place || count < page_count_of(batch, (int)i))
      return firt_refuse("page_lists[%" PRId64 "] has %" PRId64 " ids, which does not match the lengths",
                         i + r->origin, count);
    if (r->kv_indptr.given) end += count;
  }
  return FIRT_OK;
}

static firt_status check_keys(const reader *r) {
  const firt_batch *batch = &r->owned->batch;
  if (r->lists) return check_lists(r);
  if (r->kv_indices.given) return check_end(r, &r->kv_indptr, "kv_indices", r->kv_indices.count, "entries");
  if (r->kv_indptr.given)
    return check_end(r, &r->kv_indptr, r->limits->kv.name, r->limits->kv.size, "tokens");
  for (int i = 0; r->block_table.given && i < batch->count; i++)
    if (page_count_of(batch, i) > r->block_table.width)
      return firt_refuse("kv_lens[%" PRId64 "] is %d, but a row of block_table has %" PRId64 " pages of %d",
                         i + r->origin, batch->requests[i].kv_len, r->block_table.width, r->limits->page);
  return FIRT_OK;
}

// Sizes of 1 in front say nothing, and nor does a single column.
static firt_mask_shape shape_of_mask(const firt_tensor *mask) {
  int64_t count = mask ? firt_tensor_count(mask) : 0;
  if (count == 0 || mask->layout.dims < 2) return (firt_mask_shape){0};
  const int64_t *last = &mask->layout.shape[mask->layout.dims - 2];
  if (count == last[0] || count == last[1]) return (firt_mask_shape){0};
  return (firt_mask_shape){count == last[0] * last[1] ? 0 : last[0], last[1]};
}

static firt_status check_flat_mask(const reader *r) {
  const firt_batch *batch = &r->owned->batch;
  const firt_tensor *mask = batch->mask;
  int64_t spare = firt_tensor_count(mask) - r->owned->needs.mask_bytes;
  if (spare < 0 || (spare > 0 && !r->limits->loose_mask))
    return firt_refuse("mask has %" PRId64 " entries, but must have %" PRId64
                       ": each request's queries times its keys",
                       firt_tensor_count(mask), r->owned->needs.mask_bytes);
  firt_mask_shape shape = shape_of_mask(mask);
  for (int i = 0; i < batch->count; i++)
    if (!firt_mask_fits(shape, &batch->requests[i]))
      return firt_refuse(
          "mask is %s, but must be flat or end in [%d, %d], the queries and keys of request %" PRId64,
          firt_format_shape(mask->layout.dims, mask->layout.shape).text, batch->requests[i].q_len,
          firt_kept_keys(&batch->requests[i]), i + r->origin);
  return FIRT_OK;
}

// [n, Lq, Lk] is flat if there are n requests, even if there are n heads too.
static firt_status check_mask(const reader *r) {
  firt_batch *batch = &r->owned->batch;
  if (!batch->mask) return FIRT_OK;
  firt_status status = check_flat_mask(r);
  if (!r->limits->mask_heads) return status;
  const firt_layout *layout = &batch->mask->layout;
  firt_scores_shape scores = {batch->count, r->limits->mask_heads, batch->q_len, batch->kv_len};
  if (!firt_broadcasts(batch->mask, scores))
    return status == FIRT_OK ? FIRT_OK
                             : firt_refuse("%s; or it must broadcast to %s", firt_last_error(),
                                           firt_format_scores(scores).text);
  if (status != FIRT_OK || layout->dims == 0 || (layout->dims == 4 && layout->shape[1] > 1) ||
      (r->limits->mask_in_place && layout->dims != 3)) {
    batch->mask = NULL;
    r->owned->needs.mask_bytes = 0;
  }
  return FIRT_OK;
}

// Pages

// Copies `count` ids from entry `first`, and gives the largest as unsigned.
static uint64_t copy_ids(int32_t *to, const table *ids, int64_t first, int64_t count) {
  int64_t dense = !ids->wide && ids->step == sizeof *to ? count - count % ID_LANES : 0;
  uint64_t largest = copy_page_ids(to, ids->data + first * ids->step, dense);
  for (int64_t i = dense; i < count; i++) {
    uint64_t id = (uint64_t)entry(ids, first + i);
    to[i] = (int32_t)id;
    if (id > largest) largest = id;
  }
  return largest;
}

static firt_status read_request_pages(const reader *r, int i) {
  firt_batch *batch = &r->owned->batch;
  firt_extent kv = r->limits->kv;
  int32_t *pages = batch->pages + batch->requests[i].kv_begin;
  int behind = firt_pages_behind_window(&batch->requests[i], &r->limits->window, r->limits->page);
  int64_t count = page_count_of(batch, i) - behind, pool = kv.size < INT32_MAX ? kv.size : INT32_MAX;
  bool listed = r->kv_indices.given;
  table ids = listed ? r->kv_indices : r->block_table;
  int64_t at = behind + (listed ? entry(&r->kv_indptr, i) : 0);
  if (r->lists) {
    ids = (table){.name = "page_lists", .data = (const char *)r->lists[i].ids, .step = sizeof(int32_t)};
  } else if (!listed && count) {
    ids.data += i * ids.step;
    ids.step = ids.along;
  }
  uint64_t largest = count ? copy_ids(pages + behind, &ids, at, count) : 0;
  for (int n = 0; n < behind; n++) pages[n] = count ? pages[behind] : 0; // an aligned tile may start there
  if (count == 0 || largest < (uint64_t)pool) {
    if (count + behind > 0) batch->kv_reach = firt_max(batch->kv_reach, (int64_t)largest + 1);
    return FIRT_OK;
  }

  while (--count > 0 && (uint64_t)entry(&ids, at) < (uint64_t)pool) at++;
  char row[32] = "";
  if (!listed) snprintf(row, sizeof row, "[%" PRId64 "]", i + r->origin);
  return firt_refuse("%s%s[%" PRId64 "] is %" PRId64 ", but %s has %" PRId64 " pages (ids count from 0)",
                     ids.name, row, at + r->origin, entry(&ids, at), kv.name, pool);
}

static firt_status read_pages(const reader *r) {
  firt_owned_batch *owned = r->owned;
  firt_batch *batch = &owned->batch;
  if (r->limits->place_ids) {
    FIRT_TRY(r->limits->place_ids(r->limits->context, batch));
  } else {
    batch->pages = owned->pages =
        reserve(owned->pages, &owned->page_room, batch->page_count * sizeof(int32_t));
    if (!batch->pages) return FIRT_OUT_OF_MEMORY;
  }
  for (int i = 0; i < batch->count; i++) FIRT_TRY(read_request_pages(r, i));
  return FIRT_OK;
}

// The capacity comes first: a batch that outgrows it often outgrows the tensors too, as a consequence.
static firt_status read_batch(const reader *r) {
  FIRT_TRY(read_lengths(r));
  if (r->limits->bounds) FIRT_TRY(firt_check_bounds(&r->owned->needs, r->limits->bounds));
  FIRT_TRY(check_rows(r));
  FIRT_TRY(check_keys(r));
  FIRT_TRY(check_mask(r));
  firt_batch *batch = &r->owned->batch;
  batch->kv_reach = 0;
  if (r->kv_indices.given || r->block_table.given || r->lists) return read_pages(r);
  if (batch->count)
    batch->kv_reach = batch->requests[batch->count - 1].kv_begin + batch->requests[batch->count - 1].kv_len;
  return FIRT_OK;
}

firt_status firt_read_tables(const firt_tables *tables, const firt_table_limits *limits, firt_stream *stream,
                             firt_owned_batch *owned) {
  reader r = {.origin = tables->origin, .limits = limits, .owned = owned};
  owned->batch.mask = tables->mask;
  firt_status status = open_tables(&r, tables, stream);
  if (status == FIRT_OK) status = read_batch(&r);
  const table *opened[FIRT_TABLES] = TABLES_OF(r);
  for (int i = 0; i < FIRT_TABLES; i++) firt_tensor_release(opened[i]->copy);
  return status;
}

static firt_table located(const table *t) {
  static const char none = 0; // an empty tensor may have no address, and null means "not given"
  return (firt_table){
      !t->given ? NULL : t->data ? t->data : &none, t->step, t->along, t->count, t->width, t->wide};
}

firt_status firt_locate_tables(const firt_tables *tables, const firt_table_limits *limits, firt_device device,
                               firt_update_params *update) {
  reader r = {.limits = limits};
  FIRT_TRY(open_tables(&r, tables, NULL));
  const table *opened[FIRT_TABLES] = TABLES_OF(r);
  const firt_table_list list = firt_list_tables(tables);
  for (int i = 0; i <= FIRT_TABLES; i++) {
    if (!list.tensors[i]) continue;
    firt_device own = list.tensors[i]->layout.device;
    if (i < FIRT_TABLES && opened[i]->count < 0 && own == FIRT_CPU)
      update->starts[i - FIRT_Q_START] = entry(opened[i], 0);
    else if (own != device)
      return firt_refuse("%s is on %s, but an update on the device needs it on %s", firt_table_names[i],
                         firt_device_name(own), firt_device_name(device));
    else if (i < FIRT_TABLES)
      update->tables[i] = located(opened[i]);
  }
  FIRT_TRY(count_requests(&r, &update->requests));
  update->mask_bytes = tables->mask ? firt_tensor_count(tables->mask) : -1;
  update->mask_shape = shape_of_mask(tables->mask);
  update->origin = tables->origin;
  firt_bounds needs = {
      .capacity = {.requests = update->requests, .q_tokens = r.qo_indptr.given ? 0 : update->requests},
      .mask_bytes = update->mask_bytes};
  FIRT_TRY(firt_check_bounds(&needs, limits->bounds));
  update->q_rows = firt_min(limits->q.size, limits->bounds->capacity.q_tokens);
  update->kv_size = limits->kv.size;
  return r.qo_indptr.given ? FIRT_OK : check_row_each(limits->q, update->requests);
}

void firt_batch_free(firt_owned_batch *owned) {
  free(owned->batch.requests);
  free(owned->pages);
}
