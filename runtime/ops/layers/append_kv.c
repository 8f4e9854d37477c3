// Writes new keys and values into the pages of a cache. This file finds each token's slot, and rope.c or
// quantise.c moves the heads. The host reads slots and tables that are on the CPU, and leaves the others to
// the kernel. The tables are attention's, and so are their checks.
#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/core.h"
#include "ops/attention/unplanned.h"
#include "ops/layers/layers.h"

typedef struct slot_mapping {
  firt_tensor *slots; // or else the tables
  firt_tables tables;
  int64_t tokens, pages, page;
  int kv_step;
} slot_mapping;

typedef struct append_call {
  firt_rope_call heads;
  slot_mapping mapping;
  firt_quantised quantised[2]; // K and V. With these, `heads` only rotates, and leaves k in scratch.
} append_call;

// A window of 0 leaves just the pages that get new tokens.
static firt_table_limits limits_of(const slot_mapping *mapping) {
  return (firt_table_limits){.page = (int)mapping->page,
                             .window.kv_step = mapping->kv_step,
                             .q = {mapping->tokens, "k"},
                             .kv = {mapping->pages, "k_cache"}};
}

// Slots, as the host reads them

static firt_status copy_slots(const slot_mapping *mapping, int64_t *slots) {
  for (int64_t i = 0; i < mapping->tokens; i++) {
    slots[i] = firt_index_at(mapping->slots, i);
    if (slots[i] >= 0 && slots[i] / mapping->page >= mapping->pages)
      return firt_refuse("slots[%" PRId64 "] is %" PRId64 ", but k_cache has %" PRId64 " pages of %" PRId64
                         " (slots count from 0)",
                         i + mapping->tables.origin, slots[i], mapping->pages, mapping->page);
  }
  return FIRT_OK;
}

// Of a request whose caches hold only some positions, which are counted from kv_start here.
static firt_status place_shard(const slot_mapping *mapping, const firt_batch *batch, int index,
                               int64_t *slots) {
  const firt_request *request = &batch->requests[index];
  int64_t first = firt_first_query(request), page = mapping->page;
  for (int row = 0; row < request->q_len; row++) {
    int64_t token = request->q_begin + row, key = (first + row) / mapping->kv_step;
    slots[FIRT_FOUND_POSITIONS * mapping->tokens + token] = request->at.kv_start + first + row;
    slots[FIRT_FOUND_LENGTHS * mapping->tokens + token] = request->at.kv_start + first + request->q_len;
    if (key < 0 || key * mapping->kv_step != first + row) continue;
    if (key >= request->kv_len)
      return firt_refuse("request %d has %d keys, but they must include its new token at position %" PRId64,
                         index + mapping->tables.origin, request->kv_len, request->at.kv_start + first + row);
    slots[token] = batch->pages[request->kv_begin + key / page] * page + key % page;
  }
  return FIRT_OK;
}

static firt_status place_batch(const slot_mapping *mapping, const firt_batch *batch, int64_t *slots) {
  int64_t *positions = slots + FIRT_FOUND_POSITIONS * mapping->tokens, page = mapping->page;
  int64_t *lengths = slots + FIRT_FOUND_LENGTHS * mapping->tokens;
  for (int i = 0; i < batch->count; i++) {
    const firt_request *request = &batch->requests[i];
    if (mapping->tables.q_start) {
      FIRT_TRY(place_shard(mapping, batch, i, slots));
      continue;
    }
    if (request->q_len > request->kv_len)
      return firt_refuse("%s[%" PRId64 "] gives its request %d keys, but they must include its %d new tokens",
                         mapping->tables.kv_lens ? "kv_lens" : "kv_last_page_len",
                         (int64_t)i + mapping->tables.origin, request->kv_len, request->q_len);
    for (int row = 0; row < request->q_len; row++) {
      int64_t token = request->q_begin + row, position = request->kv_len - request->q_len + row;
      positions[token] = position;
      lengths[token] = request->kv_len;
      slots[token] = batch->pages[request->kv_begin + position / page] * page + position % page;
    }
  }
  return FIRT_OK;
}

static firt_status follow_tables(const slot_mapping *mapping, firt_stream *stream, int64_t *slots) {
  firt_table_limits limits = limits_of(mapping);
  firt_owned_batch owned = {0};
  firt_status status = firt_read_kept_tables(&mapping->tables, &limits, stream, &owned);
  if (status == FIRT_OK) status = place_batch(mapping, &owned.batch, slots);
  firt_batch_free(&owned);
  return status;
}

static firt_status refuse_shared_slot(const slot_mapping *mapping, int64_t earlier, int64_t later,
                                      int64_t slot) {
  int origin = mapping->tables.origin;
  if (mapping->slots)
    return firt_refuse("slots[%" PRId64 "] and slots[%" PRId64 "] are both %" PRId64
                       ", but each token needs its own slot, or a negative one to be skipped",
                       earlier + origin, later + origin, slot);
  return firt_refuse("%s sends tokens %" PRId64 " and %" PRId64 " both to offset %" PRId64 " of page %" PRId64
                     ", but each token needs its own slot",
                     mapping->tables.block_table ? "block_table" : "kv_indices", earlier + origin,
                     later + origin, slot % mapping->page, slot / mapping->page);
}

// Finds two tokens with one slot by Fibonacci hashing with linear probing, so that the cost follows the
// tokens and not the size of the cache.
static firt_status check_distinct(const slot_mapping *mapping, const int64_t *slots) {
  int bits = 1;
  while ((INT64_C(1) << bits) / 2 < mapping->tokens) bits++;
  size_t size = (size_t)1 << bits;
  int64_t *owners = calloc(size, sizeof *owners); // a token plus 1, or 0
  if (!owners) return firt_out_of_host_memory();
  firt_status status = FIRT_OK;
  for (int64_t token = 0; token < mapping->tokens && status == FIRT_OK; token++) {
    if (slots[token] < 0) continue;
    size_t at = (uint64_t)slots[token] * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits);
    while (owners[at] && slots[owners[at] - 1] != slots[token]) at = (at + 1) & (size - 1);
    if (owners[at]) status = refuse_shared_slot(mapping, owners[at] - 1, token, slots[token]);
    owners[at] = token + 1;
  }
  free(owners);
  return status;
}

// Gives the FIRT_FOUND_LISTS, in memory that the caller frees even after a failure.
static firt_status read_slots(const slot_mapping *mapping, firt_stream *stream, int64_t **found) {
  int64_t tokens = mapping->tokens;
  int64_t *slots = *found = calloc((size_t)tokens + 1, FIRT_FOUND_LISTS * sizeof *slots);
  if (!slots) return firt_out_of_host_memory();
  for (int64_t i = 0; i < tokens; i++) {
    slots[i] = -1;
    slots[FIRT_FOUND_POSITIONS * tokens + i] = FIRT_NO_POSITION;
  }
  FIRT_TRY(mapping->slots ? copy_slots(mapping, slots) : follow_tables(mapping, stream, slots));
  return check_distinct(mapping, slots);
}

// The reference

static firt_status append_reference(const void *arguments) {
  const append_call *append = arguments;
  int64_t *found = NULL;
  firt_status status = read_slots(&append->mapping, NULL, &found);
  if (status == FIRT_OK) status = firt_rope_reference(&append->heads, found);
  for (int i = 0; i < 2 && status == FIRT_OK; i++)
    firt_quantise_reference(&append->quantised[i], found, append->mapping.page);
  free(found);
  return status;
}

// The launch

static bool host_reads_slots(const slot_mapping *mapping) {
  if (mapping->slots) return mapping->slots->layout.device == FIRT_CPU;
  return mapping->tables.q_start || firt_has_host_table(&mapping->tables);
}

static firt_status locate_tables(const slot_mapping *mapping, firt_device device, firt_paging *paging) {
  firt_update_params located = {0};
  FIRT_TRY(firt_locate_any_tables(&mapping->tables, limits_of(mapping), device, &located));
  memcpy(paging->tables, located.tables, sizeof paging->tables);
  paging->requests = located.requests;
  return FIRT_OK;
}

// What the host has found goes to the GPU in one copy, and stands in for the tables.
static firt_status upload_found(firt_op *op, const firt_rope_call *call, const int64_t *found,
                                firt_rope_arguments *arguments) {
  bool implies_lengths = !call->positions && firt_lacks_length(call);
  int64_t tokens = call->tokens, count = (implies_lengths ? FIRT_FOUND_LISTS : FIRT_FOUND_LENGTHS) * tokens;
  FIRT_TRY(firt_upload_list(op, found, &(firt_layout){FIRT_CPU, FIRT_I64, 1, {count}, {1}},
                            &arguments->paging.slots));
  firt_table list = arguments->paging.slots;
  list.count = tokens;
  arguments->positions = list;
  arguments->positions.data += FIRT_FOUND_POSITIONS * tokens * list.step;
  if (!implies_lengths) return FIRT_OK;
  arguments->lengths = list;
  arguments->lengths.data += FIRT_FOUND_LENGTHS * tokens * list.step;
  return FIRT_OK;
}

static firt_status launch_append(firt_op *op, const append_call *append) {
  const slot_mapping *mapping = &append->mapping;
  firt_rope_arguments arguments = {
      .paging = {.page = firt_divisor_of(mapping->page), .pages = mapping->pages}};
  if (host_reads_slots(mapping)) {
    int64_t *found = NULL;
    firt_status status = read_slots(mapping, op->stream, &found);
    if (status == FIRT_OK && mapping->tokens > 0)
      status = upload_found(op, &append->heads, found, &arguments);
    free(found);
    if (status != FIRT_OK || mapping->tokens == 0) return status;
  } else {
    arguments.paging.origin = mapping->tables.origin;
    arguments.paging.slots = firt_table_of(mapping->slots);
    if (!mapping->slots) FIRT_TRY(locate_tables(mapping, op->device, &arguments.paging));
  }
  FIRT_TRY(firt_mailbox(op->device, &arguments.paging.mailbox));
  if (append->heads.moves[FIRT_MOVE_K].from) FIRT_TRY(firt_launch_rope(op, &append->heads, &arguments));
  FIRT_TRY(firt_launch_quantise(op, &append->quantised[0], &arguments.paging));
  return firt_launch_quantise(op, &append->quantised[1], &arguments.paging);
}

// The checks

// Tables of a shape that makes no sense are refused when they are read.
static firt_status check_token_each(const slot_mapping *mapping) {
  const firt_tables *tables = &mapping->tables;
  const firt_layout *lengths = &(tables->kv_lens ? tables->kv_lens : tables->kv_indptr)->layout;
  int64_t requests = lengths->dims == 1 ? lengths->shape[0] - !tables->kv_lens : -1;
  bool is_whole = tables->kv_indices || (tables->kv_lens && tables->block_table);
  return requests < 0 || !is_whole ? FIRT_OK : firt_check_spare_rows(limits_of(mapping).q, requests, "");
}

// Checks all that needs no entry read. `k` has the new tokens.
static firt_status check_mapping(const slot_mapping *mapping, firt_named k) {
  if (mapping->page < 1 || mapping->page > FIRT_MAX_LENGTH)
    return firt_refuse("k_cache has pages of %" PRId64 " tokens, but they must have 1 to %d", mapping->page,
                       FIRT_MAX_LENGTH);
  if (mapping->tables.mask || mapping->tables.param_count || mapping->tables.kv_skip)
    return firt_refuse("the tables have a mask, params or kv_skip, which only attention takes");
  if (mapping->kv_step < 1) return firt_refuse("kv_step is %d, but must be positive", mapping->kv_step);
  if (!mapping->tables.q_start && (mapping->tables.kv_start || mapping->kv_step > 1))
    return firt_refuse("kv_start or kv_step is given, but q_start is not");
  firt_table_list list = firt_list_tables(&mapping->tables);
  for (int i = 0; mapping->slots && i < FIRT_TABLES; i++)
    if (list.tensors[i])
      return firt_refuse("slots and %s are both given, but only one may be", firt_table_names[i]);
  FIRT_TRY(firt_check_table_devices(&mapping->tables, k));
  if (firt_tables_have_row_each(&mapping->tables)) FIRT_TRY(check_token_each(mapping));
  if (mapping->slots || firt_tables_have_lengths(&mapping->tables)) return FIRT_OK;
  return firt_refuse("nothing says where the tokens go; give slots, or kv_indptr, kv_indices and "
                     "kv_last_page_len, or block_table and kv_lens");
}

static bool needs_quantising(const firt_append_options *o) {
  return o->kv_format || o->k_block_scales || o->v_block_scales || o->k_rope || o->k_scales || o->v_scales;
}

// Where it `quantises`, quantise.c checks the dtype and the channels.
static firt_status check_cache(firt_named cache, firt_named x, bool heads_first, bool quantises) {
  FIRT_TRY(firt_check_writable(cache.name, cache.tensor));
  FIRT_TRY(firt_check_same_device(cache, x));
  const firt_layout *layout = &cache.tensor->layout;
  if (!quantises && (!firt_is_floating(layout->dtype) || layout->dtype == FIRT_E8M0 ||
                     (layout->dtype == FIRT_F64 && layout->device != FIRT_CPU)))
    return firt_refuse("%s is %s, but must be f16, bf16, f32, e4m3 or e5m2 (or f64 on the CPU)", cache.name,
                       firt_dtype_name(layout->dtype));
  int64_t heads = x.tensor->layout.shape[1], channels = x.tensor->layout.shape[2];
  if (layout->dims == 4 && layout->shape[heads_first ? 1 : 2] == heads &&
      (quantises || layout->shape[3] == channels))
    return FIRT_OK;
  return firt_refuse("%s has shape %s, but for %s in layout %s it must be [pages, %s%" PRId64 ", %s%" PRId64
                     "]",
                     cache.name, FIRT_SHAPE(layout), x.name, heads_first ? "HND" : "NHD",
                     heads_first ? "" : "page, ", heads, heads_first ? "page, " : "", channels);
}

static firt_status read_scale(const char *name, firt_number given, double *scale) {
  *scale = given.given ? given.value : 1;
  if (*scale >= FLT_MIN && *scale <= FLT_MAX) return FIRT_OK;
  return firt_refuse("%s is %g, but must be positive, and within the range of f32", name, *scale);
}

static firt_status check_keys(append_call *append, const firt_append_options *options) {
  firt_move *move = &append->heads.moves[FIRT_MOVE_K];
  firt_named k = {"k", move->from};
  FIRT_TRY(firt_check_heads(k, k));
  FIRT_TRY(
      check_cache((firt_named){"k_cache", move->to}, k, options->heads_first, needs_quantising(options)));
  FIRT_TRY(read_scale("k_scale", options->k_scale, &move->scale));

  slot_mapping *mapping = &append->mapping;
  mapping->tokens = append->heads.tokens = k.tensor->layout.shape[0];
  mapping->pages = move->to->layout.shape[0];
  mapping->page = firt_page_size(&append->heads);
  FIRT_TRY(firt_read_options("tables", options->tables, &mapping->tables, sizeof mapping->tables));
  if (options->slots) FIRT_TRY(firt_check_token_indices((firt_named){"slots", options->slots}, k));
  return check_mapping(mapping, k);
}

static firt_status check_values(append_call *append, const firt_append_options *options) {
  firt_move *move = &append->heads.moves[FIRT_MOVE_V];
  if (!move->from && options->v_block_scales) return firt_refuse("v_block_scales is given, but v is not");
  if (!move->from && !move->to && !options->v_scale.given && !options->v_scales) return FIRT_OK;
  if (move->from && firt_is_packed(options->kv_format))
    return firt_refuse("v is given, but this kv_format keeps V in k");
  if (!move->from) return firt_refuse("%s is given, but v is not", move->to ? "v_cache" : "v_scale");
  if (!move->to) return firt_refuse("v is given, but v_cache is not");
  firt_named v = {"v", move->from};
  FIRT_TRY(firt_check_heads(v, (firt_named){"k", append->heads.moves[FIRT_MOVE_K].from}));
  FIRT_TRY(
      check_cache((firt_named){"v_cache", move->to}, v, options->heads_first, needs_quantising(options)));
  int64_t pages = move->to->layout.shape[0], page = move->to->layout.shape[options->heads_first ? 2 : 1];
  if (pages != append->mapping.pages || page != append->mapping.page)
    return firt_refuse("v_cache has %" PRId64 " pages of %" PRId64 ", but k_cache has %" PRId64
                       " of %" PRId64,
                       pages, page, append->mapping.pages, append->mapping.page);
  return read_scale("v_scale", options->v_scale, &move->scale);
}

static firt_status check_rotation(append_call *append, const firt_append_options *options) {
  firt_named k = {"k", append->heads.moves[FIRT_MOVE_K].from};
  if (!options->rotation)
    return options->q || options->positions ? firt_refuse("q or positions is given, but no rotation")
                                            : FIRT_OK;
  if (options->q) {
    FIRT_TRY(firt_check_heads((firt_named){"q", options->q}, k));
    FIRT_TRY(firt_check_writable("q", options->q));
  }
  if (options->slots && !options->positions)
    return firt_refuse("rope has no positions, which it needs beside slots");
  return firt_set_rotation(&append->heads, options->rotation);
}

static firt_status check_overlaps(const firt_move *moves, const firt_append_options *options) {
  enum { WRITTEN = 6 };
  const firt_named tensors[] = {{"k_cache", moves[FIRT_MOVE_K].to},
                                {"v_cache", moves[FIRT_MOVE_V].to},
                                {"q", moves[FIRT_MOVE_Q].to},
                                {"k_block_scales", options->k_block_scales},
                                {"v_block_scales", options->v_block_scales},
                                {"k_rope", options->k_rope},
                                {"k", moves[FIRT_MOVE_K].from},
                                {"v", moves[FIRT_MOVE_V].from},
                                {"k_scale", options->k_scales},
                                {"v_scale", options->v_scales}};
  for (int written = 0; written < WRITTEN; written++)
    for (int other = written + 1; tensors[written].tensor && other < FIRT_COUNT(tensors); other++)
      FIRT_TRY(firt_check_apart(tensors[written], tensors[other]));
  return FIRT_OK;
}

static firt_status check_quantised(append_call *append, const firt_append_options *o) {
  if (!needs_quantising(o)) return FIRT_OK;
  if ((o->k_scales && o->k_scale.given) || (o->v_scales && o->v_scale.given))
    return firt_refuse("k_scale or v_scale is given both as a number and as a tensor");
  const firt_move *k = &append->heads.moves[FIRT_MOVE_K], *v = &append->heads.moves[FIRT_MOVE_V];
  append->quantised[0] = (firt_quantised){k->from,
                                          {"k_cache", "k_block_scales", k->to, o->k_block_scales, o->k_rope},
                                          {"k_scale", o->k_scales},
                                          .scale = k->scale};
  append->quantised[1] = (firt_quantised){v->from,
                                          {"v_cache", "v_block_scales", v->to, o->v_block_scales, NULL},
                                          {"v_scale", o->v_scales},
                                          .scale = v->scale};
  FIRT_TRY(
      firt_check_quantised(&append->quantised[0], (firt_named){"k", k->from}, o->kv_format, o->heads_first));
  if (!v->from) return FIRT_OK;
  return firt_check_quantised(&append->quantised[1], (firt_named){"v", v->from}, o->kv_format,
                              o->heads_first);
}

// Leaves rope.c nothing but a rotation, of q in place and of k into `*rotated`.
static firt_status hand_to_quantiser(firt_op *op, append_call *append, firt_tensor **rotated) {
  for (const firt_quantised *q = append->quantised; q < append->quantised + 2; q++) {
    firt_op_use(op, q->cache.scales, true);
    firt_op_use(op, q->cache.rope, true);
    firt_op_use(op, q->head_scales.tensor, false);
  }
  firt_move *k = &append->heads.moves[FIRT_MOVE_K];
  append->heads.moves[FIRT_MOVE_V] = (firt_move){0};
  if (!k->rotates) {
    *k = (firt_move){0};
    return FIRT_OK;
  }
  FIRT_TRY(firt_create_like(k->from, op->device, k->from->layout.dtype, op->stream, rotated));
  firt_op_use(op, *rotated, true);
  *k = (firt_move){.from = k->from, .to = *rotated, .scale = 1, .rotates = true};
  append->quantised[0].from = *rotated;
  return FIRT_OK;
}

firt_status firt_append_kv(firt_tensor *k, firt_tensor *v, firt_tensor *k_cache, firt_tensor *v_cache,
                           const firt_append_options *options, firt_stream *stream) {
  FIRT_MARK("append_kv");
  firt_append_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  append_call append = {
      .heads = {.moves = {[FIRT_MOVE_Q] = {.from = given.q, .to = given.q, .scale = 1},
                          [FIRT_MOVE_K] = {.from = k, .to = k_cache, .destination = FIRT_TO_K_CACHE},
                          [FIRT_MOVE_V] = {.from = v, .to = v_cache, .destination = FIRT_TO_V_CACHE}},
                .positions = given.positions,
                .heads_first = given.heads_first},
      .mapping = {.slots = given.slots, .kv_step = given.kv_step ? given.kv_step : 1}};
  FIRT_TRY(check_keys(&append, &given));
  FIRT_TRY(check_values(&append, &given));
  FIRT_TRY(check_rotation(&append, &given));
  FIRT_TRY(check_quantised(&append, &given));
  FIRT_TRY(check_overlaps(append.heads.moves, &given));
  FIRT_BEGIN_OP(op, k->layout.device, stream, !given.no_pdl);
  firt_declare_rope(&op, &append.heads);
  firt_op_use(&op, given.slots, false);
  firt_table_list list = firt_list_tables(&append.mapping.tables);
  for (int i = 0; i < FIRT_TABLES; i++) firt_op_use(&op, list.tensors[i], false);
  FIRT_TEMPORARY firt_tensor *rotated = NULL;
  if (append.quantised[0].from) FIRT_TRY(hand_to_quantiser(&op, &append, &rotated));
  return FIRT_DISPATCH_OP(&op, &append, append_reference, launch_append);
}
