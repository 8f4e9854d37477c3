// Tracks which base the LSEs in memory are in, as of the work queued so far. A storage lists marks: the views
// that LSEs were written to, and those that overwrote them since. The newest mark on an element says what it
// holds.
//
// A capture runs nothing, so its marks go to a draft that only the capture sees. Its graph logs the steps
// that made them, and takes them again at each replay, when the tensors may hold something else.
#include <stdlib.h>
#include <string.h>

#include "core/internal.h"

// A mark holds UNKNOWN or a firt_lse_base. It is IN_DOUBT if the memory can change unseen before it is read.
// EITHER is what a gather takes from a table with both bases.
enum { EITHER, UNKNOWN, IN_DOUBT = 4 };

typedef struct firt_lse_mark {
  firt_tensor view; // no handle; its dimensions are as few as can be, by falling stride
  const char *end;
  int holds;
} firt_lse_mark;

typedef struct firt_lse_step {
  enum { WRITE, COPY, GATHER, GATHER_MORE, MERGE } kind;
  firt_tensor a, b; // no handles; a copy or a gather goes from a to b
  int base;         // that is written, or merged in
  bool given;       // by the merge's caller
} firt_lse_step;

// A function that takes a `log` puts marks in its draft, and looks there first. With NULL it uses the
// storage's own.
static bool is_capturing(const firt_lse_log *log) { return log && !log->closed; }

static firt_lse_marks *marks_of(const firt_lse_log *log, firt_storage *storage) {
  static firt_lse_marks none; // which is only read, since a step's storage has a draft
  firt_graph_use *use = log ? firt_graph_uses_find(&log->drafts, storage) : NULL;
  return !log ? &storage->marks : use ? &use->draft : &none;
}

// Views

// Copies a tensor without the handle's counts, which other threads may be changing.
static firt_tensor view_of(const firt_tensor *tensor) {
  return (firt_tensor){.storage = tensor->storage, .data = tensor->data, .layout = tensor->layout};
}

// Just past the last element, or for an empty view its start.
static const char *end_of(const firt_tensor *view) {
  int64_t span = 1;
  for (int i = 0; i < view->layout.dims; i++) {
    if (view->layout.shape[i] == 0) return view->data;
    span += (view->layout.shape[i] - 1) * view->layout.strides[i];
  }
  return view->data + span * firt_element_size(view->layout.dtype);
}

static firt_lse_mark mark_of(const firt_tensor *view, int holds) {
  firt_lse_mark mark = {.view = view_of(view), .end = end_of(view), .holds = holds};
  int64_t *shape = mark.view.layout.shape, *strides = mark.view.layout.strides;
  int sorted = 0, joined = 0;
  for (int i = 0; i < view->layout.dims; i++) {
    if (view->layout.shape[i] == 1 || view->layout.strides[i] == 0) continue;
    int at = sorted++;
    for (; at > 0 && strides[at - 1] < view->layout.strides[i]; at--) {
      shape[at] = shape[at - 1];
      strides[at] = strides[at - 1];
    }
    shape[at] = view->layout.shape[i];
    strides[at] = view->layout.strides[i];
  }
  if (sorted == 0) shape[0] = strides[0] = 1;
  for (int i = 1; i < sorted; i++) {
    bool continues = strides[joined] == shape[i] * strides[i];
    joined += !continues;
    shape[joined] = continues ? shape[joined] * shape[i] : shape[i];
    strides[joined] = strides[i];
  }
  mark.view.layout.dims = joined + 1;
  return mark;
}

// Adds `times` steps of `offset` elements to an index of `layout`. False if that leaves the layout.
static bool advance(const firt_layout *layout, int64_t *index, int64_t offset, int64_t times) {
  for (int i = 0; i < layout->dims && times > 0; i++) {
    index[i] += offset / layout->strides[i] * times;
    offset %= layout->strides[i];
    if (index[i] >= layout->shape[i]) return false;
  }
  return times == 0 || offset == 0;
}

// Whether `view` lies under the mark. A cautious no is possible, if it is no box in the mark's indices.
static bool covers(const firt_lse_mark *mark, const firt_tensor *view, const char *end) {
  const firt_layout *outer = &mark->view.layout, *inner = &view->layout;
  if (view->data < mark->view.data || end > mark->end) return false;
  if (outer->dims == 1 && outer->strides[0] == 1) return true;
  int64_t index[FIRT_MAX_DIMS] = {0};
  bool inside = outer->dtype == inner->dtype &&
                advance(outer, index, (view->data - mark->view.data) / firt_element_size(inner->dtype), 1);
  for (int i = 0; inside && i < inner->dims; i++)
    inside = advance(outer, index, inner->strides[i], inner->shape[i] - 1);
  return inside;
}

static firt_tensor part_of(const firt_tensor *view, int dim, int64_t first, int64_t n) {
  firt_tensor part = *view;
  part.data += first * view->layout.strides[dim] * firt_element_size(view->layout.dtype);
  part.layout.shape[dim] = n;
  return part;
}

// The same elements, with `dim` folded into rows of `row`, along a new last dimension.
static firt_tensor folded(const firt_tensor *view, int dim, int64_t row) {
  firt_tensor result = *view;
  firt_layout *layout = &result.layout;
  layout->shape[layout->dims] = row;
  layout->strides[layout->dims++] = layout->strides[dim];
  layout->shape[dim] /= row;
  layout->strides[dim] *= row;
  return result;
}

// Writing marks

static const firt_lse_mark *newest_on(const firt_lse_marks *marks, const firt_tensor *view, const char *end) {
  for (int i = marks->count - 1; i >= 0; i--) {
    const firt_lse_mark *mark = &marks->items[i];
    if (mark->view.data < end && view->data < mark->end &&
        (covers(mark, view, end) || firt_tensors_overlap(&mark->view, view)))
      return mark;
  }
  return NULL;
}

// Joins `mark` with one whose rows it continues, so that a buffer that is filled in order keeps one mark.
static bool absorb(firt_lse_mark *mark, const firt_lse_mark *before) {
  firt_tensor both = before->view;
  firt_layout *layout = &both.layout;
  const firt_layout *added = &mark->view.layout;
  int last = layout->dims - 1;
  if (mark->holds != before->holds || added->dtype != layout->dtype || added->dims != layout->dims ||
      layout->strides[last] != 1 ||
      mark->view.data - both.data != layout->shape[last] * firt_element_size(layout->dtype) ||
      memcmp(added->shape, layout->shape, (size_t)last * sizeof(int64_t)) != 0 ||
      memcmp(added->strides, layout->strides, (size_t)layout->dims * sizeof(int64_t)) != 0)
    return false;
  layout->shape[last] += added->shape[last];
  *mark = mark_of(&both, mark->holds);
  return true;
}

// `seen` has a bit for each thing that some element holds.
static char letter_of(unsigned seen) {
  unsigned held = (seen | seen >> IN_DOUBT) & (1U << EITHER | 1U << FIRT_BASE_2 | 1U << FIRT_BASE_E);
  return (char)(!held ? 0 : held == 1U << FIRT_BASE_2 ? '2' : held == 1U << FIRT_BASE_E ? 'e' : '?');
}

static void tell_lender(const firt_storage *storage) {
  if (!storage->loan || storage->withdrawn) return;
  unsigned seen = 0;
  for (int i = 0; i < storage->marks.count; i++) seen |= 1U << storage->marks.items[i].holds;
  storage->loan->lse_base = letter_of(seen);
}

static firt_status put(firt_lse_log *log, const firt_tensor *view, int holds) {
  firt_storage *storage = view->storage;
  if (holds == UNKNOWN && !storage->has_held_lses) return FIRT_OK;
  firt_lse_marks *marks = marks_of(log, storage);
  const char *end = end_of(view);
  const firt_lse_mark *top = newest_on(marks, view, end);
  if (top ? top->holds == holds && covers(top, view, end) : holds == UNKNOWN && !log) return FIRT_OK;
  if (end == view->data) return FIRT_OK;
  if (marks->count == marks->capacity) {
    firt_lse_mark *items = realloc(marks->items, (size_t)(2 * marks->count + 1) * sizeof *items);
    if (!items) return firt_out_of_host_memory();
    *marks = (firt_lse_marks){items, marks->count, 2 * marks->count + 1};
  }
  storage->has_held_lses = true;
  if (is_capturing(log) && holds != UNKNOWN) storage->promised = holds & ~IN_DOUBT;

  firt_lse_mark mark = mark_of(view, holds);
  int kept = 0;
  for (int i = 0; i < marks->count; i++) {
    const firt_lse_mark *old = &marks->items[i];
    bool hides_nothing = old->holds == UNKNOWN && kept == 0 && !log;
    if (hides_nothing || covers(&mark, &old->view, old->end)) continue;
    if (kept++ < i) marks->items[kept - 1] = *old;
  }
  while (kept > 0 && absorb(&mark, &marks->items[kept - 1])) kept--;
  marks->items[kept] = mark;
  marks->count = kept + 1;
  if (!log) tell_lender(storage);
  return FIRT_OK;
}

// Reading marks

typedef struct reading {
  firt_lse_log *log;
  unsigned seen; // a bit for each thing that some element holds
} reading;

static firt_status read_marks(reading *reading, const firt_tensor *from, const firt_tensor *to);

static firt_status read_parts(reading *reading, const firt_tensor *from, const firt_tensor *to, int dim,
                              int64_t cut) {
  const int64_t bounds[] = {0, cut, from->layout.shape[dim]};
  for (int i = 0; i < 2; i++) {
    firt_tensor a = part_of(from, dim, bounds[i], bounds[i + 1] - bounds[i]);
    firt_tensor b = to ? part_of(to, dim, bounds[i], bounds[i + 1] - bounds[i]) : a;
    FIRT_TRY(read_marks(reading, &a, to ? &b : NULL));
  }
  return FIRT_OK;
}

// Reads a view that lies partly under `mark`. It is folded to the mark's strides, and then halved along a
// dimension at whose edge the mark is absent, so that the pieces stay few however many rows there are.
static firt_status read_divided(reading *reading, const firt_tensor *from, const firt_tensor *to,
                                const firt_tensor *mark) {
  const firt_layout *layout = &from->layout;
  for (int dim = 0; dim < layout->dims && layout->dims < FIRT_MAX_DIMS; dim++) {
    for (int i = 0; i < mark->layout.dims && layout->strides[dim] > 0; i++) {
      int64_t size = layout->shape[dim], row = mark->layout.strides[i] / layout->strides[dim];
      if (row < 2 || row >= size || mark->layout.strides[i] % layout->strides[dim] != 0) continue;
      if (size % row != 0) return read_parts(reading, from, to, dim, size - size % row);
      firt_tensor a = folded(from, dim, row), b = to ? folded(to, dim, row) : a;
      return read_marks(reading, &a, to ? &b : NULL);
    }
  }
  int chosen = -1;
  for (int dim = 0; dim < layout->dims; dim++) {
    if (layout->shape[dim] == 1) continue;
    firt_tensor first = part_of(from, dim, 0, 1), last = part_of(from, dim, layout->shape[dim] - 1, 1);
    bool has_edge = !firt_tensors_overlap(mark, &first) || !firt_tensors_overlap(mark, &last);
    if (has_edge || chosen < 0 || layout->strides[dim] < layout->strides[chosen]) chosen = dim;
    if (has_edge) break;
  }
  return read_parts(reading, from, to, chosen, layout->shape[chosen] / 2);
}

static bool all_hold(const firt_lse_marks *marks, int holds) {
  for (int i = 0; i < marks->count; i++)
    if (marks->items[i].holds != holds) return false;
  return true;
}

// Notes what the elements of `from` hold, and gives that to those of `to`, if there is one.
static firt_status read_marks(reading *reading, const firt_tensor *from, const firt_tensor *to) {
  const firt_storage *storage = from->storage;
  const char *end = end_of(from);
  const firt_lse_mark *drafted =
      reading->log ? newest_on(marks_of(reading->log, from->storage), from, end) : NULL;
  const firt_lse_mark *top = drafted ? drafted : newest_on(&storage->marks, from, end);
  bool is_settled = !top || covers(top, from, end) ||
                    end - from->data == firt_element_size(from->layout.dtype) ||
                    (!to && !drafted && all_hold(&storage->marks, top->holds));
  if (!is_settled) return read_divided(reading, from, to, &top->view);
  int holds = top ? top->holds : UNKNOWN;
  bool may_change = storage->wrapped || storage->exposed || (is_capturing(reading->log) && !drafted);
  if (holds != UNKNOWN && may_change) holds |= IN_DOUBT;
  reading->seen |= 1U << holds;
  return to ? put(reading->log, to, holds) : FIRT_OK;
}

// The ids may be on a GPU, so all of `to` gets what the table as a whole holds.
static firt_status gather_marks(firt_lse_log *log, const firt_tensor *table, const firt_tensor *to,
                                bool adds) {
  reading reading = {.log = log};
  FIRT_TRY(read_marks(&reading, table, NULL));
  if (adds) FIRT_TRY(read_marks(&reading, to, NULL));
  unsigned held =
      (reading.seen | reading.seen >> IN_DOUBT) & (1U << EITHER | 1U << FIRT_BASE_2 | 1U << FIRT_BASE_E);
  if (!held) return put(log, to, UNKNOWN);
  int holds = held == 1U << FIRT_BASE_2 ? FIRT_BASE_2 : held == 1U << FIRT_BASE_E ? FIRT_BASE_E : EITHER;
  const char *end = end_of(table);
  const firt_lse_mark *top = newest_on(marks_of(log, table->storage), table, end);
  bool is_sure = reading.seen == 1U << holds && top && covers(top, table, end);
  return put(log, to, is_sure ? holds : holds | IN_DOUBT);
}

// Merges

static const char *name_of(int base) { return base == FIRT_BASE_E ? "e" : "2"; }

// The base of a merge's LSEs, or 0 if none is known. The caller's word, `given`, beats a mark that is in
// doubt.
static firt_status find_base(firt_lse_log *log, const firt_lse_step *merge, int given, int *base) {
  const char *names[] = {merge->b.storage ? "s_a" : "s", "s_b"}, *source = "lse_base is";
  *base = given;
  for (int i = 0; i < (merge->b.storage ? 2 : 1); i++) {
    reading reading = {.log = log};
    FIRT_TRY(read_marks(&reading, i == 0 ? &merge->a : &merge->b, NULL));
    unsigned seen = given ? reading.seen : reading.seen | reading.seen >> IN_DOUBT;
    if (seen >> FIRT_BASE_2 & seen >> FIRT_BASE_E & 1)
      return firt_refuse("%s holds LSEs in base 2 and in base e; make them all with one lse_base", names[i]);
    if (seen >> EITHER & 1)
      return firt_refuse(
          "%s was gathered from LSEs in base 2 and in base e, or the host has written to it; give lse_base",
          names[i]);
    int held = seen >> FIRT_BASE_E & 1 ? FIRT_BASE_E : seen >> FIRT_BASE_2 & 1 ? FIRT_BASE_2 : 0;
    if (held && *base && held != *base)
      return firt_refuse("%s holds LSEs in base %s, but %s %s; %s", names[i], name_of(held), source,
                         name_of(*base),
                         given ? "leave lse_base out, or make them with it" : "make both with one lse_base");
    if (!held || *base) continue;
    *base = held;
    source = "s_a in base";
  }
  return FIRT_OK;
}

// Refuses a captured merge whose LSEs have changed base, since its kernel has the old one built in.
static firt_status check_merge(firt_lse_log *log, const firt_lse_step *merge) {
  int base;
  FIRT_TRY(find_base(log, merge, merge->given ? merge->base : 0, &base));
  if (!base) base = FIRT_BASE_2;
  if (base == merge->base) return FIRT_OK;
  return firt_refuse(
      "a merge was captured for LSEs in base %s, but would now take them in base %s; capture it "
      "with lse_base",
      name_of(merge->base), name_of(base));
}

// Steps

static firt_status take(firt_lse_log *log, const firt_lse_step *step) {
  if (step->kind == WRITE) return put(log, &step->a, step->base);
  if (step->kind == MERGE) return FIRT_OK;
  if (step->kind != COPY) return gather_marks(log, &step->a, &step->b, step->kind == GATHER_MORE);
  return read_marks(&(reading){.log = log}, &step->a, &step->b);
}

// The log of the stream's capture, or NULL.
static firt_lse_log *log_of(const firt_stream *stream) {
  firt_graph *capture = stream ? stream->capture : NULL;
  return capture ? &capture->lse_log : NULL;
}

static firt_status start_draft(firt_lse_log *log, firt_storage *storage) {
  if (!storage || firt_graph_uses_find(&log->drafts, storage)) return FIRT_OK;
  return firt_graph_uses_add(&log->drafts, (firt_graph_use){.storage = storage});
}

static firt_status log_and_take(firt_lse_log *log, const firt_lse_step *step) {
  if (log) {
    FIRT_TRY(start_draft(log, step->a.storage));
    FIRT_TRY(start_draft(log, step->b.storage));
    firt_lse_step *steps = realloc(log->steps, (size_t)(log->count + 1) * sizeof *steps);
    if (!steps) return firt_out_of_host_memory();
    log->steps = steps;
    steps[log->count++] = *step;
    log->merges |= step->kind == MERGE;
  }
  return take(log, step);
}

firt_status firt_note_write_locked(const firt_stream *stream, const firt_tensor *tensor, int written) {
  if (written == FIRT_KEEPS_BASES) return FIRT_OK;
  firt_lse_log *log = log_of(stream);
  if (!log) return put(NULL, tensor, written);
  return log_and_take(log, &(firt_lse_step){.kind = WRITE, .a = view_of(tensor), .base = written});
}

firt_status firt_note_write(const firt_stream *stream, const firt_tensor *tensor, int written) {
  return tensor ? FIRT_LOCKED(firt_order_lock, firt_note_write_locked(stream, tensor, written)) : FIRT_OK;
}

firt_status firt_note_loan(const firt_tensor *tensor, char lse_base) {
  int holds = lse_base == '2' ? FIRT_BASE_2 : lse_base == 'e' ? FIRT_BASE_E : EITHER;
  return lse_base ? put(NULL, tensor, holds) : FIRT_OK; // no other thread has the storage yet
}

char firt_tensor_lse_base(const firt_tensor *tensor) {
  if (!firt_is_handle(tensor, FIRT_TENSOR)) return 0;
  firt_tensor view = view_of(tensor);
  reading reading = {0};
  FIRT_LOCK(firt_order_lock);
  if (!view.storage->has_held_lses || read_marks(&reading, &view, NULL) != FIRT_OK) return 0;
  char held = letter_of(reading.seen);
  return (char)(held || !view.storage->promised ? held : letter_of(1U << view.storage->promised));
}

static firt_status note_move(const firt_stream *stream, int kind, const firt_tensor *to,
                             const firt_tensor *from) {
  FIRT_LOCK(firt_order_lock);
  firt_lse_log *log = log_of(stream);
  firt_status status =
      log_and_take(log, &(firt_lse_step){.kind = kind, .a = view_of(from), .b = view_of(to)});
  if (log && from->storage->promised) to->storage->promised = from->storage->promised;
  return firt_unrepeatable(status);
}

firt_status firt_note_copy(const firt_stream *stream, const firt_tensor *to, const firt_tensor *from) {
  return note_move(stream, COPY, to, from);
}

firt_status firt_note_gather(const firt_stream *stream, const firt_tensor *to, const firt_tensor *table) {
  return note_move(stream, GATHER, to, table);
}

firt_status firt_note_gather_more(const firt_stream *stream, const firt_tensor *to,
                                  const firt_tensor *table) {
  return note_move(stream, GATHER_MORE, to, table);
}

firt_status firt_choose_lse_base(const firt_stream *stream, const firt_tensor *a, const firt_tensor *b,
                                 firt_lse_base *base) {
  firt_lse_step merge = {.kind = MERGE, .a = view_of(a), .given = *base != 0};
  if (b) merge.b = view_of(b);
  FIRT_LOCK(firt_order_lock);
  firt_lse_log *log = log_of(stream);
  FIRT_TRY(find_base(log, &merge, (int)*base, &merge.base));
  // Another graph, which has not run yet, may be what writes the LSEs.
  if (!merge.base && log) merge.base = a->storage->promised;
  if (!merge.base && log && b) merge.base = b->storage->promised;
  if (!merge.base) merge.base = FIRT_BASE_2;
  *base = (firt_lse_base)merge.base;
  return log_and_take(log, &merge);
}

// Merges are checked on the draft first, so that a replay that is refused changes nothing.
firt_status firt_lse_log_replay(firt_lse_log *log) {
  FIRT_LOCK(firt_order_lock);
  for (int i = 0; log->merges && i < log->drafts.count; i++) log->drafts.items[i].draft.count = 0;
  for (int i = 0; log->merges && i < log->count; i++)
    FIRT_TRY((log->steps[i].kind == MERGE ? check_merge : take)(log, &log->steps[i]));
  for (int i = 0; i < log->count; i++) FIRT_TRY(firt_unrepeatable(take(NULL, &log->steps[i])));
  return FIRT_OK;
}

static void follow_move(firt_tensor *view, const firt_storage *storage, const char *from) {
  if (view->storage == storage) view->data = storage->data + (view->data - from);
}

void firt_lse_log_move(firt_lse_log *log, const firt_storage *storage, const char *from) {
  FIRT_LOCK(firt_order_lock);
  for (int i = 0; i < log->count; i++) {
    follow_move(&log->steps[i].a, storage, from);
    follow_move(&log->steps[i].b, storage, from);
  }
}

void firt_lse_log_release(const firt_lse_log *log) {
  for (int i = 0; i < log->drafts.count; i++) free(log->drafts.items[i].draft.items);
  firt_graph_uses_release(&log->drafts);
  free(log->steps);
}
