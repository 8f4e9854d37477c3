// A plan's device memory: its layout, whose it is, and the copies that fill it.
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "core/core.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

_Static_assert(sizeof(firt_item) == 64 && sizeof(firt_tables_header) % 64 == 0,
               "kernels load items as vectors");
_Static_assert(sizeof(firt_item) % sizeof(firt_merge) == 0, "merges are indexed from the header");

int64_t firt_first_merge(const firt_schedule_size *size) {
  return (int64_t)((sizeof(firt_tables_header) + (size_t)size->items * sizeof(firt_item)) /
                   sizeof(firt_merge));
}

int64_t firt_first_page(const firt_schedule_size *size) {
  return (firt_first_merge(size) + size->merges) * (int64_t)(sizeof(firt_merge) / sizeof(int32_t));
}

int64_t firt_first_range(const firt_problem *problem, int64_t first_position, int64_t requests) {
  return first_position +
         (firt_has_positions(problem) ? requests * (int64_t)(sizeof(firt_position) / sizeof(int32_t)) : 0);
}

static int64_t table_bytes(const firt_problem *problem, const firt_schedule_size *size, int64_t pages,
                           int64_t requests) {
  return firt_first_range(problem, firt_first_page(size) + pages, requests) * (int64_t)sizeof(int32_t) +
         (firt_table_page(problem) ? requests * (int64_t)sizeof(firt_page_range) : 0);
}

static int64_t reserve(firt_workspace *workspace, int64_t bytes) {
  int64_t offset = workspace->bytes;
  workspace->bytes += firt_divide_up(bytes, 256) * 256;
  return offset;
}

static firt_status reserve_for_mask_mod(firt_workspace *workspace, const firt_mods *mods,
                                        const firt_bounds *bounds, const firt_passes *passes) {
  const firt_capacity *capacity = &bounds->capacity;
  firt_capacity one_request = {1, capacity->q_len, capacity->q_len, capacity->kv_len};
  double entries = 0;
  for (int i = 0; i < passes->count; i++) {
    const firt_scheduler *scheduler = &passes->each[i].scheduler;
    int sharers = mods->mask_by_head ? 1 : scheduler->kv_heads;
    int64_t lists = firt_work_tile_limit(scheduler, capacity) / sharers;
    int64_t lists_each = firt_work_tile_limit(scheduler, &one_request) / sharers;
    int64_t all_tiles = bounds->kv_tokens / scheduler->tile_kv + capacity->requests;
    entries += fmin((double)lists * (double)firt_divide_up(capacity->kv_len, scheduler->tile_kv),
                    (double)lists_each * (double)all_tiles);
  }
  if (entries > 1 << 30)
    return firt_fail(FIRT_UNSUPPORTED,
                     "mask_mod would need lists of %.0f tiles, which is too many: lower the capacity",
                     entries);
  workspace->lists = reserve(workspace, (int64_t)entries * (int64_t)sizeof(int32_t));
  workspace->values = reserve(workspace, sizeof mods->planned.values);
  for (int i = 0; i < mods->count; i++) {
    const firt_param_kind *kind = &mods->kinds[i];
    int64_t bytes = kind->in_mask && kind->dtype ? firt_dtype_size(kind->dtype) : 0;
    for (int dim = 0; dim < kind->dims; dim++) bytes *= mods->planned.values[i].shape[dim];
    workspace->tensors[i] = reserve(workspace, bytes);
  }
  return FIRT_OK;
}

// Kernels index the copies of the items and the lists' entries from the start of the tables, with 32 bits.
static firt_status reserve_for_lists(firt_workspace *workspace, const firt_passes *passes, int64_t items) {
  for (int i = 0; i < passes->count; i++) {
    const firt_pass *pass = &passes->each[i];
    if (!pass->tiling.lists_tiles) continue;
    if ((double)pass->lists * (double)pass->list_length > 1 << 29)
      return firt_fail(FIRT_UNSUPPORTED,
                       "mask or bias would need lists of over 2^29 tiles: lower the capacity");
    if (!workspace->copies) workspace->copies = reserve(workspace, items * (int64_t)sizeof(firt_item));
    workspace->entries[i] = reserve(workspace, pass->lists * pass->list_length * (int64_t)sizeof(int32_t));
    workspace->classes[i] = reserve(workspace, pass->lists * pass->list_length);
  }
  return FIRT_OK;
}

firt_status firt_workspace_lay_out(firt_workspace *workspace, const firt_problem *problem,
                                   const firt_bounds *bounds, const firt_passes *passes,
                                   const firt_schedule_size *size) {
  int64_t tables = table_bytes(problem, size, bounds->pages, bounds->capacity.requests);
  if (tables / (int64_t)sizeof(int32_t) > INT32_MAX)
    return firt_fail(
        FIRT_UNSUPPORTED,
        "capacity allows %lld pages in a batch, but a GPU takes 2^31; lower that by capacity.kv_tokens",
        (long long)bounds->pages);
  *workspace = (firt_workspace){0};
  reserve(workspace, tables);
  if (FIRT_HAS(problem, MASK_MOD)) FIRT_TRY(reserve_for_mask_mod(workspace, problem->mods, bounds, passes));
  FIRT_TRY(reserve_for_lists(workspace, passes, size->items));
  if (FIRT_HAS(problem, DEVICE_UPDATES))
    workspace->records = reserve(workspace, bounds->capacity.requests * passes->count *
                                                    (int64_t)(sizeof(firt_request_record) + sizeof(int64_t)) +
                                                size->items * (int64_t)sizeof(int64_t));
  workspace->mask = reserve(workspace, bounds->mask_bytes);
  workspace->mask_bytes = bounds->mask_bytes;
  for (int i = 0; i < passes->count; i++)
    workspace->partials[i] = reserve(workspace, size->partials[i] * passes->each[i].partial_rows *
                                                    firt_partial_row_bytes(problem));
  return FIRT_OK;
}

// Two plans in one workspace would read each other's tables.
static firt_workspace *lent_workspaces;
static pthread_mutex_t lent_lock = PTHREAD_MUTEX_INITIALIZER;

static firt_status claim(firt_workspace *workspace) {
  pthread_mutex_lock(&lent_lock);
  const firt_workspace *other = lent_workspaces;
  while (other && (firt_tensor_is_withdrawn(other->memory) || firt_tensor_is_lost(other->memory) ||
                   !firt_tensors_overlap(other->memory, workspace->memory)))
    other = other->next_lent;
  workspace->is_lent = !other;
  if (!other) workspace->next_lent = lent_workspaces, lent_workspaces = workspace;
  pthread_mutex_unlock(&lent_lock);
  return other ? firt_refuse("workspace overlaps that of another plan; free that plan, or lend each its own")
               : FIRT_OK;
}

void firt_workspace_release(firt_workspace *workspace) {
  if (workspace->is_lent) {
    pthread_mutex_lock(&lent_lock);
    firt_workspace **link = &lent_workspaces;
    while (*link != workspace) link = &(*link)->next_lent;
    *link = workspace->next_lent;
    pthread_mutex_unlock(&lent_lock);
  }
  firt_tensor_release(workspace->memory);
  firt_tensor_release(workspace->temporary);
}

static firt_status borrow(firt_workspace *workspace, firt_device device, firt_tensor *lent,
                          firt_stream *stream) {
  int64_t bytes = firt_tensor_count(lent) * firt_dtype_size(lent->layout.dtype);
  FIRT_TRY(firt_check_device("workspace", lent, "q", device));
  if (!firt_tensor_is_dense(lent) || (uintptr_t)lent->data % 256)
    return firt_refuse("workspace must be dense, and aligned to 256 bytes");
  if (bytes < workspace->bytes)
    return firt_refuse("workspace has %lld bytes, but this plan needs %lld", (long long)bytes,
                       (long long)workspace->bytes);
  firt_layout wanted = lent->layout;
  FIRT_TRY(firt_tensor_result("workspace", &wanted, stream, &lent));
  FIRT_TRY(firt_tensor_reinterpret(lent, 0, FIRT_U8, workspace->bytes, &workspace->memory));
  return claim(workspace);
}

firt_status firt_workspace_acquire(firt_workspace *workspace, firt_device device, firt_tensor *lent,
                                   firt_stream *stream) {
  FIRT_TRY(lent ? borrow(workspace, device, lent, stream)
                : firt_tensor_create(device, FIRT_U8, 1, &workspace->bytes, stream, &workspace->memory));
  firt_tensor_serialize(workspace->memory);
  return FIRT_OK;
}

firt_status firt_workspace_acquire_apart(firt_workspace *workspace, firt_device device, firt_stream *stream) {
  int64_t bytes = workspace->bytes - workspace->partials[0];
  if (bytes) FIRT_TRY(firt_tensor_make_temporary(device, FIRT_U8, 1, &bytes, stream, &workspace->temporary));
  workspace->bytes -= bytes;
  return firt_workspace_acquire(workspace, device, NULL, stream);
}

firt_status firt_workspace_claim_unused(firt_workspace *workspace, firt_tensor *lent) {
  FIRT_TRY(firt_tensor_alias(lent, 0, &lent->layout, &workspace->memory));
  return claim(workspace);
}

// Through staging memory, which unlike firt_copy also works while a capture is open.
static firt_status send_bytes(firt_tensor *to, const void *from, size_t bytes, firt_stream *stream) {
  firt_staging *staging = NULL;
  FIRT_TRY(firt_staging_acquire(to->layout.device, bytes, &staging));
  memcpy(firt_staging_data(staging), from, bytes);
  return firt_staging_send(staging, bytes, to, stream);
}

static firt_status load_copy(const firt_workspace *workspace, int64_t offset, firt_tensor *tensor,
                             firt_stream *stream) {
  if (!tensor || firt_tensor_count(tensor) == 0) return FIRT_OK;
  firt_layout dense;
  firt_tensor *copy = NULL;
  FIRT_TRY(firt_dense_layout(workspace->memory->layout.device, tensor->layout.dtype, tensor->layout.dims,
                             tensor->layout.shape, &dense));
  FIRT_TRY(firt_tensor_alias(workspace->memory, offset, &dense, &copy));
  firt_status status =
      tensor->layout.device == FIRT_CPU && firt_tensor_is_dense(tensor)
          ? send_bytes(copy, tensor->data,
                       (size_t)firt_tensor_count(tensor) * (size_t)firt_dtype_size(dense.dtype), stream)
          : firt_copy(copy, tensor, stream);
  firt_tensor_release(copy);
  return status;
}

// A graph would repeat the clearing, over the masks of later updates.
firt_status firt_workspace_clear_mask(firt_workspace *workspace, firt_stream *stream) {
  if (firt_stream_is_capturing(stream)) return FIRT_OK;
  FIRT_TEMPORARY firt_tensor *room = NULL;
  FIRT_TRY(
      firt_tensor_reinterpret(workspace->memory, workspace->mask, FIRT_U8, workspace->mask_bytes, &room));
  return firt_memset(room, &(char){0}, 1, (size_t)workspace->mask_bytes, stream);
}

firt_status firt_workspace_load_mask(firt_workspace *workspace, firt_tensor *mask, firt_stream *stream) {
  FIRT_TRY(load_copy(workspace, workspace->mask, mask, stream));
  workspace->invalidated |= mask != NULL;
  return FIRT_OK;
}

firt_status firt_workspace_load_params(firt_workspace *workspace, const firt_mods *mods,
                                       const firt_param_values *params, firt_stream *stream) {
  firt_param_values copied = *params;
  workspace->invalidated = true;
  for (int i = 0; i < mods->count; i++) {
    if (!mods->kinds[i].in_mask) continue;
    FIRT_TRY(load_copy(workspace, workspace->tensors[i], params->tensors[i], stream));
    copied.values[i].data = workspace->memory->data + workspace->tensors[i];
  }
  firt_tensor *values = NULL;
  FIRT_TRY(
      firt_tensor_reinterpret(workspace->memory, workspace->values, FIRT_U8, sizeof copied.values, &values));
  firt_status status = send_bytes(values, copied.values, sizeof copied.values, stream);
  firt_tensor_release(values);
  return status;
}

// Returns the pages that queries can see.
static int64_t write_ranges(firt_page_range *ranges, const firt_problem *problem, const firt_batch *batch,
                            int first_page) {
  firt_window window = firt_window_of(problem);
  int64_t seen = 0;
  for (int i = 0; i < batch->count; i++) {
    const firt_request *request = &batch->requests[i];
    ranges[i] = (firt_page_range){first_page + (int)request->kv_begin,
                                  firt_pages_behind_window(request, &window, problem->page),
                                  firt_pages_of(request, problem->page)};
    seen += ranges[i].count - ranges[i].behind;
  }
  return seen;
}

// Returns the same.
static int64_t write_tables(char *to, const firt_problem *problem, const firt_batch *batch,
                            const firt_schedule *schedule) {
  const firt_schedule_size *size = &schedule->size;
  firt_tables_header *header = (firt_tables_header *)to;
  *header = (firt_tables_header){.q_begin = batch->q_begin,
                                 .q_end = batch->q_end,
                                 .q_len = batch->q_len,
                                 .kv_len = batch->kv_len,
                                 .kv_reach = (int)firt_min(batch->kv_reach, INT32_MAX)};
  firt_item *items = (firt_item *)(header + 1);
  int first_merge = (int)firt_first_merge(size), first_page = (int)firt_first_page(size);
  for (int64_t i = 0; i < size->items; i++) {
    items[i] = schedule->items[i];
    items[i].kv_begin += problem->page ? (unsigned)first_page : 0;
    items[i].merge += first_merge;
  }
  firt_merge *merges = (firt_merge *)to + first_merge;
  for (int64_t i = 0; i < size->merges; i++) {
    merges[i] = schedule->merges[i];
    merges[i].merge += first_merge;
  }
  header->requests = batch->count;
  header->positions = first_page + (int)batch->page_count;
  for (int i = 0; firt_has_positions(problem) && i < batch->count; i++)
    ((firt_position *)((int32_t *)to + header->positions))[i] = batch->requests[i].at;
  if (!firt_table_page(problem)) return 0;
  header->ranges = (int)firt_first_range(problem, header->positions, batch->count);
  return write_ranges((firt_page_range *)((int32_t *)to + header->ranges), problem, batch, first_page);
}

firt_status firt_workspace_stage(firt_workspace *workspace, const firt_problem *problem,
                                 const firt_batch *batch, const firt_schedule *schedule, int32_t **pages) {
  size_t bytes = (size_t)table_bytes(problem, &schedule->size, batch->page_count, batch->count);
  firt_staging *staging = NULL;
  FIRT_TRY(firt_staging_acquire(problem->device, bytes, &staging));
  workspace->staging = staging;
  *pages = (int32_t *)firt_staging_data(staging) + firt_first_page(&schedule->size);
  return FIRT_OK;
}

firt_status firt_workspace_load(firt_workspace *workspace, const firt_problem *problem,
                                const firt_batch *batch, const firt_schedule *schedule, firt_stream *stream) {
  size_t bytes = (size_t)table_bytes(problem, &schedule->size, batch->page_count, batch->count);
  if (!workspace->staging) {
    int32_t *ids = NULL;
    FIRT_TRY(firt_workspace_stage(workspace, problem, batch, schedule, &ids));
    if (batch->page_count) memcpy(ids, batch->pages, (size_t)batch->page_count * sizeof *ids);
  }
  firt_staging *staging = workspace->staging;
  workspace->staging = NULL;
  firt_status status = firt_workspace_load_mask(workspace, batch->mask, stream);
  if (status != FIRT_OK) {
    firt_staging_discard(staging);
    return status;
  }
  int64_t pages = write_tables(firt_staging_data(staging), problem, batch, schedule);
  FIRT_TRY(firt_staging_send(staging, bytes, workspace->memory, stream));
  workspace->invalidated = false;
  workspace->loaded_words = (int64_t)(bytes / sizeof(int32_t));
  workspace->loaded_pages = pages;
  return FIRT_OK;
}
