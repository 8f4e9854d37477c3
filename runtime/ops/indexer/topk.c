// The k largest along the last dimension.
#include <inttypes.h>
#include <stdlib.h>

#include "indexer/arguments.h"
#include "ops/op.h"

typedef struct topk_call {
  firt_dtype dtype;
  bool sorted;
  firt_topk_arguments arguments;
} topk_call;

// The reference

typedef struct entry {
  double value;
  int id;
} entry;

static int by_id(const void *a, const void *b) { return ((const entry *)a)->id - ((const entry *)b)->id; }

static int by_rank(const void *a, const void *b) {
  double x = ((const entry *)a)->value, y = ((const entry *)b)->value;
  int order = isnan(x) || isnan(y) ? !isnan(x) - !isnan(y) : (x < y) - (x > y);
  return order ? order : by_id(a, b);
}

static char *element_at(const firt_topk_rows *rows, firt_dtype dtype, int64_t row, int64_t i) {
  return (char *)rows->data + (firt_walk_to(&rows->walk, row).b + i * rows->stride) * firt_dtype_size(dtype);
}

static void select_row(const topk_call *call, int64_t row, entry *entries) {
  const firt_topk_arguments *a = &call->arguments;
  firt_dtype dtype = call->dtype;
  int count = 0;
  for (int i = 0; i < a->length; i++) {
    entries[count] = (entry){firt_load(dtype, element_at(&a->x, dtype, row, i), 0), i};
    count += entries[count].value != -INFINITY;
  }
  qsort(entries, (size_t)count, sizeof *entries, by_rank);
  if (count > a->k) count = a->k;
  if (!call->sorted) qsort(entries, (size_t)count, sizeof *entries, by_id);
  for (int i = 0; i < a->k; i++) {
    char *value = element_at(&a->values, dtype, row, i);
    if (i < count)
      firt_convert_element(dtype, value, dtype, element_at(&a->x, dtype, row, entries[i].id));
    else
      firt_store(dtype, value, 0, -INFINITY);
    firt_store(FIRT_I32, element_at(&a->ids, FIRT_I32, row, i), 0, i < count ? entries[i].id : -1);
  }
}

static firt_status topk_reference(const void *arguments) {
  const topk_call *call = arguments;
  entry *entries = calloc((size_t)call->arguments.length + 1, sizeof *entries);
  if (!entries) return firt_out_of_host_memory();
  for (int64_t row = 0; row < call->arguments.x.walk.count; row++) select_row(call, row, entries);
  free(entries);
  return FIRT_OK;
}

// The launch

static firt_status launch_select(const firt_op *op, firt_dtype dtype, const firt_topk_arguments *a) {
  enum { FEW_ITEMS = 8 };
  int threads = a->slice <= FEW_ITEMS * FIRT_THREADS ? FIRT_THREADS : FIRT_TOPK_THREADS;
  int items = FEW_ITEMS;
  while (items * threads < a->slice && items * threads < FIRT_TOPK_SLICE) items *= 2;
  firt_kernel_name kernel = firt_instance("topk<%s, %d, %d, %s>", firt_element_type(dtype), threads, items,
                                          a->slice <= FIRT_TOPK_SLICE ? "true" : "false");
  firt_launch_config launch = {FIRT_STUB("indexer/topk.cuh"), a, .items = a->x.walk.count * a->slices,
                               .items_per_block = 1, .block_x = threads};
  return firt_op_launch(op, kernel.text, &launch);
}

static firt_status scratch_rows(firt_op *op, firt_dtype dtype, int64_t count, int length,
                                firt_topk_rows *rows) {
  firt_tensor *scratch = NULL;
  FIRT_TRY(firt_op_scratch(op, dtype, count * length, true, &scratch));
  *rows = (firt_topk_rows){scratch->data, 1, {count, 1, {{.stride = {.b = length}}}}};
  return FIRT_OK;
}

// The k largest of a row are among the k largest of its slices. So blocks share a long row, each reading its
// slice once, and `a` is left to choose among their results. A block's time grows with its slice, so idle SMs
// halve the slices, as long as the results are then no longer than one.
static firt_status select_in_slices(firt_op *op, firt_dtype dtype, firt_topk_arguments *a) {
  firt_topk_arguments sliced = *a;
  int half = FIRT_TOPK_SLICE / 2;
  int64_t halves = (a->length - 1) / half + 1;
  sliced.slice = halves * a->x.walk.count <= a->resident && halves * a->k <= half ? half : FIRT_TOPK_SLICE;
  sliced.slices = (a->length - 1) / sliced.slice + 1;
  a->length = a->slice = sliced.slices * a->k;
  FIRT_TRY(scratch_rows(op, dtype, a->x.walk.count, a->length, &sliced.values));
  FIRT_TRY(scratch_rows(op, FIRT_I32, a->x.walk.count, a->length, &sliced.ids));
  a->x = sliced.values;
  a->x_ids = sliced.ids.data;
  return launch_select(op, dtype, &sliced);
}

static firt_status launch_sort(firt_op *op, firt_dtype dtype, firt_topk_arguments a) {
  a.padded = 2 * FIRT_WARP;
  while (a.padded < a.k) a.padded *= 2;
  firt_topk_rows pairs = {0};
  if (a.padded > FIRT_TOPK_SHARED_SORT)
    FIRT_TRY(scratch_rows(op, FIRT_I64, a.x.walk.count, a.padded, &pairs));
  a.pairs = pairs.data;
  firt_launch_config launch = {FIRT_STUB("indexer/topk.cuh"), &a, .items = a.x.walk.count,
                               .items_per_block = 1,
                               .block_x = (int)firt_min(a.padded / 2, FIRT_TOPK_THREADS)};
  return firt_op_launch(op, firt_instance("sort_topk<%s>", firt_element_type(dtype)).text, &launch);
}

static firt_status launch_topk(firt_op *op, const topk_call *call) {
  const firt_device_info *info = NULL;
  FIRT_TRY(firt_device_lookup(op->device, &info));
  firt_topk_arguments a = call->arguments;
  a.resident = info->sms;
  if (a.length > FIRT_TOPK_SLICE && a.k <= FIRT_TOPK_SLICE / 4)
    FIRT_TRY(select_in_slices(op, call->dtype, &a));
  FIRT_TRY(launch_select(op, call->dtype, &a));
  return call->sorted ? launch_sort(op, call->dtype, call->arguments) : FIRT_OK;
}

// The call

// Every tensor's rows are numbered in the order of x's memory.
static firt_topk_rows rows_of(const firt_tensor *tensor, const firt_tensor *x) {
  firt_layout rows = x->layout;
  rows.dims--;
  return (firt_topk_rows){tensor->data, tensor->layout.strides[rows.dims],
                          firt_walk_of(&rows, &tensor->layout)};
}

firt_status firt_topk(firt_tensor *x, int64_t k, const firt_topk_options *options, firt_stream *stream,
                      firt_tensor **values, firt_tensor **ids) {
  FIRT_MARK("topk");
  FIRT_TRY(firt_check_floats("x", x, false));
  FIRT_REQUIRE(values);
  FIRT_REQUIRE(ids);
  firt_topk_options chosen;
  FIRT_TRY(firt_read_options("options", options, &chosen, sizeof chosen));
  if (x->layout.dims == 0) return firt_refuse("x has no dimensions, but must have at least one");
  firt_layout wanted = x->layout;
  int64_t length = wanted.shape[wanted.dims - 1];
  if (length > FIRT_MAX_LENGTH)
    return firt_refuse("x has rows of %" PRId64 ", but they may have at most %d", length, FIRT_MAX_LENGTH);
  if (k < 0 || k > FIRT_MAX_LENGTH)
    return firt_refuse("k is %" PRId64 ", but must be from 0 to %d", k, FIRT_MAX_LENGTH);
  wanted.shape[wanted.dims - 1] = k;

  FIRT_BEGIN_OP(op, x->layout.device, stream, !chosen.no_pdl);
  firt_op_input(&op, "x", x, FIRT_APART);
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, values));
  wanted.dtype = FIRT_I32;
  FIRT_TRY(firt_op_result(&op, "ids", &wanted, true, ids));
  FIRT_TRY(firt_check_apart((firt_named){"ids", *ids}, (firt_named){"out", *values}));
  if (firt_op_is_empty(&op)) return firt_op_end(&op, FIRT_OK);
  topk_call call = {x->layout.dtype,
                    chosen.sorted,
                    {rows_of(x, x), rows_of(*values, x), rows_of(*ids, x), .length = (int)length,
                     .slice = (int)length, .slices = 1, .k = (int)k}};
  FIRT_TRY(FIRT_DISPATCH_OP(&op, &call, topk_reference, launch_topk));
  return firt_op_end(&op, length > 0 ? firt_note_gather(stream, *values, x) : FIRT_OK);
}
