// The tables and the state of linear attention. The host checks the entries of tables that are on the CPU, as
// far as it can without the others; the kernels check them all in any case.
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "ops/linear/linear.h"

enum { QO_INDPTR, STATE_INDICES, ACCEPTED, HAS_STATE, TABLES };

typedef struct table_list {
  firt_named each[TABLES];
} table_list;

static table_list list_tables(const firt_state_tables *given) {
  return (table_list){{{"qo_indptr", given->qo_indptr},
                       {"state_indices", given->state_indices},
                       {"accepted", given->accepted},
                       {"has_state", given->has_state}}};
}

static firt_table *table_in(firt_linear_tables *t, int table) {
  return (firt_table *[]){&t->qo_indptr, &t->state_indices, &t->accepted, &t->has_state}[table];
}

static firt_table by_request(firt_table t) { return t.width ? firt_by_rows(t) : t; }

// Strides

bool firt_has_fours(const char *data, firt_dtype dtype, int64_t count, int64_t step, int64_t strides) {
  int64_t size = firt_dtype_size(dtype);
  return step == size && count % 4 == 0 && ((intptr_t)data | strides) % (4 * size) == 0;
}

// Shapes

static firt_status check_table(firt_named table, int which, firt_named x, const firt_tensor *state) {
  FIRT_TRY(firt_check_handle(table.name, table.tensor, FIRT_TENSOR));
  if (which != QO_INDPTR && !state) return firt_refuse("%s is given, but state is not", table.name);
  FIRT_TRY(which == HAS_STATE ? firt_check_dtype(table.name, table.tensor, FIRT_BOOL, FIRT_U8)
                              : firt_check_dtype(table.name, table.tensor, FIRT_I32, FIRT_I64));
  const firt_layout *layout = &table.tensor->layout;
  bool has_columns = which == STATE_INDICES && layout->dims == 2 && layout->shape[1] >= 1 &&
                     layout->shape[1] <= FIRT_MAX_LENGTH;
  if ((layout->dims != 1 && !has_columns) || layout->shape[0] < (which == QO_INDPTR) ||
      layout->shape[0] > FIRT_MAX_LENGTH)
    return firt_refuse("%s has shape %s, but must be %s, with a batch of at most %d", table.name,
                       FIRT_SHAPE(layout),
                       which == QO_INDPTR       ? "[batch + 1]"
                       : which == STATE_INDICES ? "[batch] or [batch, n]"
                                                : "[batch]",
                       FIRT_MAX_LENGTH);
  return layout->device == FIRT_CPU ? FIRT_OK : firt_check_same_device(table, x);
}

static firt_status count_requests(const firt_state_tables *given, const char *x, firt_linear_tables *t) {
  const firt_layout *slots = given->state_indices ? &given->state_indices->layout : NULL;
  t->columns = slots && slots->dims == 2 ? (int)slots->shape[1] : 1;
  t->requests = (int)(given->qo_indptr ? given->qo_indptr->layout.shape[0] - 1 : slots ? slots->shape[0] : 1);
  if (given->accepted && !(slots && slots->dims == 2))
    return firt_refuse(
        "accepted is given, but there is no state_indices of [batch, n] for it to choose from");
  if (given->qo_indptr) return FIRT_OK;
  t->each = t->requests == 1 ? t->tokens : t->requests == t->tokens ? 1 : t->columns;
  if ((int64_t)t->each * t->requests == t->tokens) return FIRT_OK;
  return firt_refuse(
      "%s has %d tokens, but state_indices has %d requests; give qo_indptr to say whose they are", x,
      t->tokens, t->requests);
}

firt_status firt_locate_batch(const firt_state_tables *given, firt_named x, firt_tensor *state,
                              firt_linear_tables *tables) {
  int64_t tokens = x.tensor->layout.shape[0], slots = state ? state->layout.shape[0] : -1;
  if (tokens > FIRT_MAX_LENGTH || slots > FIRT_MAX_LENGTH)
    return firt_refuse("%s has shape %s, but its first size may be at most %d",
                       tokens > slots ? x.name : "state",
                       FIRT_SHAPE(&(tokens > slots ? x.tensor : state)->layout), FIRT_MAX_LENGTH);
  *tables = (firt_linear_tables){.tokens = (int)tokens, .slots = (int)slots, .origin = given->origin};
  table_list list = list_tables(given);
  for (int i = 0; i < TABLES; i++)
    if (list.each[i].tensor) FIRT_TRY(check_table(list.each[i], i, x, state));
  FIRT_TRY(count_requests(given, x.name, tables));
  for (int i = 0; i < TABLES; i++) {
    const firt_tensor *table = list.each[i].tensor;
    if (table && i != QO_INDPTR && table->layout.shape[0] != tables->requests)
      return firt_refuse("%s has shape %s, but the batch has %d request%s", list.each[i].name,
                         FIRT_SHAPE(&table->layout), tables->requests, tables->requests == 1 ? "" : "s");
    *table_in(tables, i) = by_request(firt_table_of(table));
  }
  if (!state || given->state_indices || tables->requests <= slots) return FIRT_OK;
  return firt_refuse("state has %" PRId64
                     " slots, but without state_indices it needs %d, one for each request",
                     slots, tables->requests);
}

firt_status firt_declare_batch(firt_op *op, const firt_state_tables *given, firt_tensor *state) {
  table_list list = list_tables(given);
  for (int i = 0; i < TABLES; i++) firt_op_input(op, list.each[i].name, list.each[i].tensor, FIRT_APART);
  if (!state) return FIRT_OK;
  for (int i = 0; i < op->count; i++)
    FIRT_TRY(
        firt_check_apart((firt_named){"state", state}, (firt_named){op->roles[i].name, op->uses[i].tensor}));
  firt_op_input(op, "state", state, FIRT_APART);
  op->uses[op->count - 1].written = true;
  return FIRT_OK;
}

// Entries

static firt_status refuse_request(const firt_linear_tables *t, int index, firt_linear_fault fault,
                                  int64_t culprit) {
  firt_async_error error = {0};
  (void)snprintf(error.text, sizeof error.text, "%s",
                 firt_describe_request(t, index, fault, culprit, error.numbers));
  return firt_refuse_with(&error);
}

// `used` has a bit for each slot, or is NULL if no slots are listed.
static firt_status check_requests(const firt_linear_tables *t, uint8_t *used, firt_batch_outline *outline) {
  int64_t rows = 0;
  *outline = (firt_batch_outline){.shortest = INT_MAX};
  for (int index = 0; index < t->requests; index++) {
    firt_linear_request request = firt_read_request(t, index);
    if (request.fault) return refuse_request(t, index, request.fault, request.culprit);
    if (!request.runs) continue;
    rows += request.length;
    if (request.length < outline->shortest) outline->shortest = request.length;
    if (request.length > outline->longest) outline->longest = request.length;
    for (int column = 0; used && column < t->columns; column++) {
      int slot = firt_slot_in_use(t, index, &request, column);
      if (slot < 0) continue;
      if (used[slot / 8] >> slot % 8 & 1) return refuse_request(t, index, FIRT_SHARED_SLOT, slot);
      used[slot / 8] |= 1 << slot % 8;
    }
  }
  outline->is_whole = rows == t->tokens;
  return FIRT_OK;
}

firt_status firt_check_batch(const firt_linear_tables *tables, firt_batch_outline *outline) {
  if (!tables->state_indices.data) return check_requests(tables, NULL, outline);
  uint8_t *used = calloc((size_t)tables->slots / 8 + 1, 1);
  if (!used) return firt_out_of_host_memory();
  firt_status status = check_requests(tables, used, outline);
  free(used);
  return status;
}

static bool is_on_gpu(const firt_tensor *table) { return table && table->layout.device != FIRT_CPU; }

// Leaves out the tables on the GPU, and those whose entries matter only by theirs. Without its qo_indptr
// every request is empty, and has nothing to check but that its slots exist.
static firt_status check_host_tables(const firt_state_tables *given, firt_linear_tables seen,
                                     firt_batch_outline *outline) {
  bool hides_rows = is_on_gpu(given->qo_indptr), hides_slots = is_on_gpu(given->state_indices);
  bool hides_starts = hides_slots || is_on_gpu(given->accepted) || is_on_gpu(given->has_state);
  if (hides_rows) seen.qo_indptr.data = NULL;
  if (hides_starts) seen.accepted.data = seen.has_state.data = NULL;
  if (hides_slots) {
    seen.state_indices.data = NULL;
    seen.slots = -1;
    seen.columns = 1;
    if (!seen.qo_indptr.data) seen.requests = seen.requests > 0; // they are all alike
  }
  FIRT_TRY(firt_check_batch(&seen, outline));
  if (hides_rows) *outline = (firt_batch_outline){1, seen.tokens, false};
  if (hides_starts) outline->is_whole = false;
  return FIRT_OK;
}

static bool is_plain(firt_table table) {
  return !table.data || (!table.wide && table.step == sizeof(int32_t));
}

firt_status firt_send_batch(firt_op *op, const firt_state_tables *given, firt_linear_tables *tables,
                            firt_batch_outline *outline) {
  FIRT_TRY(check_host_tables(given, *tables, outline));
  table_list list = list_tables(given);
  for (int i = 0; i < TABLES; i++) {
    firt_table sent = {0};
    if (tables->requests > 0) FIRT_TRY(firt_list_for_kernel(op, list.each[i].tensor, &sent));
    *table_in(tables, i) = by_request(sent);
  }
  tables->is_plain = is_plain(tables->qo_indptr) && is_plain(tables->state_indices) && tables->columns == 1 &&
                     !given->accepted;
  return firt_mailbox(op->device, &tables->mailbox);
}
