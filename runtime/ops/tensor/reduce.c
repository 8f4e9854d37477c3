// Reductions, a row of a table for each, and running sums. In a tensor, a row is the elements that give one
// result.
#include <math.h>
#include <string.h>

#include "ops/tensor/elementwise.h"

typedef struct reduce_operands {
  firt_reduction reduction;
  firt_tensor *from, *out;
  firt_walk rows; // of `from` and `out`
  firt_walk row;  // its second offsets are those in `from`
  double correction;
} reduce_operands;

// The references, each for the row at `at`

static const char *element_at(const reduce_operands *reduce, int64_t row, int64_t index) {
  int64_t offset = row + firt_walk_to(&reduce->row, index).b;
  return reduce->from->data + offset * firt_dtype_size(reduce->from->layout.dtype);
}

static double float_at(const reduce_operands *reduce, int64_t row, int64_t index) {
  return firt_load(reduce->from->layout.dtype, element_at(reduce, row, index), 0);
}

static void store(const reduce_operands *reduce, firt_offsets at, double value) {
  firt_store(reduce->out->layout.dtype, reduce->out->data, at.b, value);
}

static double sum_of(const reduce_operands *reduce, int64_t row, double origin, bool squared) {
  double total = 0;
  for (int64_t i = 0; i < reduce->row.count; i++) {
    double distance = float_at(reduce, row, i) - origin;
    total += squared ? distance * distance : distance;
  }
  return total;
}

static void find_sum(const reduce_operands *reduce, firt_offsets at) {
  firt_dtype dtype = reduce->from->layout.dtype;
  if (firt_is_floating(dtype)) {
    store(reduce, at, sum_of(reduce, at.a, 0, false));
    return;
  }
  uint64_t total = 0;
  for (int64_t i = 0; i < reduce->row.count; i++)
    total += (uint64_t)firt_integer_of(dtype, element_at(reduce, at.a, i));
  ((uint64_t *)reduce->out->data)[at.b] = total;
}

static void find_mean(const reduce_operands *reduce, firt_offsets at) {
  store(reduce, at, sum_of(reduce, at.a, 0, false) / (double)reduce->row.count);
}

// The mean is taken from the first element, so that a constant row has no variance.
static void find_variance(const reduce_operands *reduce, firt_offsets at) {
  double count = (double)reduce->row.count, first = count > 0 ? float_at(reduce, at.a, 0) : 0;
  double mean = first + sum_of(reduce, at.a, first, false) / count;
  store(reduce, at, count > 0 ? sum_of(reduce, at.a, mean, true) / fmax(count - reduce->correction, 0) : NAN);
}

static void find_norm(const reduce_operands *reduce, firt_offsets at) {
  store(reduce, at, sqrt(sum_of(reduce, at.a, 0, true)));
}

static void find_truth(const reduce_operands *reduce, firt_offsets at) {
  bool sought = reduce->reduction == FIRT_ANY, found = false;
  for (int64_t i = 0; i < reduce->row.count && !found; i++)
    found = (float_at(reduce, at.a, i) != 0) == sought;
  store(reduce, at, found == sought);
}

static bool wants_index(firt_reduction reduction) {
  return reduction == FIRT_ARGMAX || reduction == FIRT_ARGMIN;
}

static bool wants_least(firt_reduction reduction) {
  return reduction == FIRT_MIN || reduction == FIRT_ARGMIN;
}

static bool beats(firt_dtype dtype, const void *a, const void *b, int sign) {
  if (!firt_is_floating(dtype)) return sign * firt_integer_of(dtype, a) > sign * firt_integer_of(dtype, b);
  double x = firt_load(dtype, a, 0), y = firt_load(dtype, b, 0);
  return sign * x > sign * y || (isnan(x) && !isnan(y));
}

static void find_extreme(const reduce_operands *reduce, firt_offsets at) {
  firt_dtype dtype = reduce->from->layout.dtype;
  int64_t best = 0, size = firt_dtype_size(dtype);
  int sign = wants_least(reduce->reduction) ? -1 : 1;
  for (int64_t i = 1; i < reduce->row.count; i++)
    if (beats(dtype, element_at(reduce, at.a, i), element_at(reduce, at.a, best), sign)) best = i;
  if (wants_index(reduce->reduction))
    ((int64_t *)reduce->out->data)[at.b] = best;
  else
    memcpy(reduce->out->data + at.b * size, element_at(reduce, at.a, best), (size_t)size);
}

typedef enum result_rule { TOTAL, FLOATING, SAME, POSITION, TRUTH } result_rule;

static const struct {
  char accumulator[12]; // in kernels/tensor/accumulators.cuh
  result_rule rule;
  void (*reference)(const reduce_operands *reduce, firt_offsets at);
} REDUCTIONS[] = {
    [FIRT_SUM] = {"Sum", TOTAL, find_sum},
    [FIRT_MAX] = {"Largest", SAME, find_extreme},
    [FIRT_ARGMAX] = {"Largest", POSITION, find_extreme},
    [FIRT_MIN] = {"Smallest", SAME, find_extreme},
    [FIRT_ARGMIN] = {"Smallest", POSITION, find_extreme},
    [FIRT_MEAN] = {"Mean", FLOATING, find_mean},
    [FIRT_VAR] = {"Variance", FLOATING, find_variance},
    [FIRT_NORM] = {"Norm", FLOATING, find_norm},
    [FIRT_ANY] = {"Any", TRUTH, find_truth},
    [FIRT_ALL] = {"All", TRUTH, find_truth},
};

static firt_status reduce_reference(const void *arguments) {
  const reduce_operands *reduce = arguments;
  for (int64_t row = 0; row < reduce->rows.count; row++)
    REDUCTIONS[reduce->reduction].reference(reduce, firt_walk_to(&reduce->rows, row));
  return FIRT_OK;
}

// The launch

enum { BLOCK_BITS = 8 };
_Static_assert(1 << BLOCK_BITS == FIRT_THREADS, "lanes divide a block");

static int64_t groups_of(const firt_reduce_arguments *arguments) {
  return (arguments->rows.count - 1) / (FIRT_THREADS >> arguments->lane_bits) + 1;
}

// Whether the address and the strides of `from` keep vectors of `width` elements aligned, but for one axis.
static bool keeps_aligned(const firt_reduce_arguments *arguments, const firt_axis *dense, int width,
                          int size) {
  uint64_t steps = (uintptr_t)arguments->from / (unsigned)size | (uint64_t)dense->size.value;
  for (int i = 0; i < FIRT_MAX_AXES; i++) {
    const firt_axis *across = &arguments->rows.axes[i], *along = &arguments->row.axes[i];
    if (across != dense && across->size.value > 1) steps |= (uint64_t)across->stride.a;
    if (along != dense && along->size.value > 1) steps |= (uint64_t)along->stride.b;
  }
  return steps % (unsigned)width == 0;
}

// Makes each entry of `rows` stand for several neighbours if it can, and says for how many. Elements of 8
// bytes fill the bus one at a time.
static int pack_columns(firt_reduce_arguments *arguments, int size) {
  firt_axis *across = &arguments->rows.axes[0];
  if (size > 4 || arguments->row.dims > 1 || across->stride.a != 1 ||
      !keeps_aligned(arguments, across, FIRT_PACK, size))
    return 1;
  arguments->column_step = across->stride.b;
  arguments->rows.count /= FIRT_PACK;
  *across =
      (firt_axis){firt_divisor_of(across->size.value / FIRT_PACK), {FIRT_PACK, across->stride.b * FIRT_PACK}};
  return FIRT_PACK;
}

// Neighbouring threads go whichever way memory is closer together. The splits depend on the problem alone,
// and so do the bits of a sum.
static void share_rows(firt_reduce_arguments *arguments, int size, int columns) {
  enum { ENOUGH_BLOCKS = 4096, FEWEST_BATCHES = 4 }; // for a thread, to be worth a second launch
  const firt_axis *along = &arguments->row.axes[0];
  int64_t step = along->stride.b, length = arguments->row.count;
  arguments->along_rows =
      columns == 1 && (arguments->rows.count == 1 || step < arguments->rows.axes[0].stride.a);
  arguments->has_dense_rows = columns == 1 && arguments->row.dims == 1 && step == 1;
  arguments->has_wide_rows =
      arguments->row.dims > 1 && step == 1 && keeps_aligned(arguments, along, FIRT_WIDE / size, size);
  bool has_chunks = arguments->has_dense_rows || arguments->has_wide_rows;
  int64_t batch = has_chunks ? FIRT_IN_FLIGHT * FIRT_WIDE / size : FIRT_NARROW_IN_FLIGHT;
  int row_bits = arguments->along_rows ? 0 : firt_lane_bits(arguments->rows.count, 1, FIRT_WARP_BITS);
  // No load is in flight while lanes combine, so where rows are plenty each lane gets several batches. Under
  // four lanes, a warp's load is scattered over too many lines, so there two batches will do.
  int most_bits = BLOCK_BITS - row_bits, fewest_bits = has_chunks ? 1 : 3; // two chunks fill a sector
  while (most_bits > fewest_bits && arguments->rows.count >> (BLOCK_BITS - most_bits + 1) >= ENOUGH_BLOCKS &&
         length < batch * 2 * (most_bits > 2 ? FEWEST_BATCHES : 1) << most_bits)
    most_bits--;
  arguments->lane_bits = firt_lane_bits(length, batch, most_bits);

  int64_t useful = length / (FEWEST_BATCHES * batch << arguments->lane_bits);
  int64_t wanted = (columns > 1 ? ENOUGH_BLOCKS / 2 : ENOUGH_BLOCKS) / groups_of(arguments);
  int64_t splits = useful < wanted ? useful : wanted;
  arguments->splits = splits > 1 ? (int)splits : 1;
}

// Rows that are split among blocks take a second launch, which combines the partial results.
static firt_status launch_reduce(firt_op *op, const reduce_operands *reduce) {
  firt_dtype dtype = reduce->from->layout.dtype;
  firt_reduce_arguments arguments = {.from = reduce->from->data,
                                     .to = reduce->out->data,
                                     .rows = reduce->rows,
                                     .row = reduce->row,
                                     .wants_index = wants_index(reduce->reduction),
                                     .correction = reduce->correction};
  int columns = pack_columns(&arguments, firt_dtype_size(dtype));
  share_rows(&arguments, firt_dtype_size(dtype), columns);
  if (arguments.splits > 1) {
    firt_tensor *partials = NULL;
    FIRT_TRY(firt_op_scratch(op, FIRT_U8, reduce->rows.count * arguments.splits * FIRT_PARTIAL_BYTES, true,
                             &partials));
    arguments.partials = partials->data;
  }
  firt_kernel_name kernel = firt_instance("reduce<%s, %s, %d>", REDUCTIONS[reduce->reduction].accumulator,
                                          firt_element_type(dtype), columns);
  firt_launch_config launch = {FIRT_STUB("tensor/reduce.cuh"), &arguments,
                               .items = groups_of(&arguments) * arguments.splits, .items_per_block = 1};
  FIRT_TRY(firt_op_launch(op, kernel.text, &launch));
  if (arguments.splits == 1) return FIRT_OK;

  arguments.combines_splits = arguments.along_rows = true;
  arguments.lane_bits = firt_lane_bits(arguments.splits, 1, BLOCK_BITS);
  launch.items = groups_of(&arguments);
  return firt_op_launch(op, kernel.text, &launch);
}

// The checks

static firt_dtype result_dtype(result_rule rule, firt_dtype dtype) {
  if (rule == TRUTH) return FIRT_BOOL;
  if (rule == SAME || (rule == TOTAL && dtype == FIRT_U64)) return dtype;
  if (rule == POSITION || (rule == TOTAL && !firt_is_floating(dtype))) return FIRT_I64;
  return dtype == FIRT_F64 ? FIRT_F64 : FIRT_F32;
}

// The dimensions that have a bit in `dims`. The others are dropped, or kept with size 1.
static firt_layout part_of(const firt_layout *layout, unsigned dims, bool keeps_others) {
  firt_layout part = {.device = layout->device, .dtype = layout->dtype};
  for (int each = 0; each < layout->dims; each++) {
    if (!(dims >> each & 1) && !keeps_others) continue;
    part.shape[part.dims] = dims >> each & 1 ? layout->shape[each] : 1;
    part.strides[part.dims++] = layout->strides[each];
  }
  return part;
}

// Positions count in row-major order. All else may follow memory.
static firt_status walk_row(reduce_operands *reduce, const firt_layout *row) {
  firt_layout order = *row;
  if (wants_index(reduce->reduction))
    FIRT_TRY(firt_dense_layout(row->device, row->dtype, row->dims, row->shape, &order));
  reduce->row = firt_walk_of(&order, row);
  if (reduce->row.count > 0 || REDUCTIONS[reduce->reduction].reference != find_extreme) return FIRT_OK;
  const firt_layout *from = &reduce->from->layout;
  return firt_refuse("the tensor has shape %s, but a %s needs at least one element to choose from",
                     FIRT_SHAPE(from), wants_least(reduce->reduction) ? "minimum" : "maximum");
}

static firt_status read_dims(const firt_tensor *tensor, firt_reduce_options *options, unsigned *dims) {
  if (options->dim_count < 0 || options->dim_count > FIRT_MAX_DIMS)
    return firt_refuse("dim_count is %d, but must be from 0 to %d", options->dim_count, FIRT_MAX_DIMS);
  *dims = options->dim_count == 0 ? ~0U : 0;
  for (int i = 0; i < options->dim_count; i++) {
    FIRT_TRY(firt_check_dim(tensor, &options->dims[i]));
    if (*dims >> options->dims[i] & 1) return firt_refuse("dim names a dimension twice");
    *dims |= 1U << options->dims[i];
  }
  return FIRT_OK;
}

firt_status firt_reduce_dims(firt_reduction reduction, firt_tensor *tensor,
                             const firt_reduce_options *options, firt_stream *stream, firt_tensor **out) {
  if ((unsigned)reduction >= FIRT_COUNT(REDUCTIONS))
    return firt_refuse("reduction is %d, which is not a firt_reduction", (int)reduction);
  FIRT_TRY(firt_check_handle("tensor", tensor, FIRT_TENSOR));
  FIRT_REQUIRE(out);
  firt_reduce_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  unsigned dims = 0;
  FIRT_TRY(read_dims(tensor, &given, &dims));
  if (given.correction.given && reduction != FIRT_VAR)
    return firt_refuse("correction is given, but is only for a variance");
  reduce_operands reduce = {reduction, tensor,
                            .correction = given.correction.given ? given.correction.value : 1};
  if (!isfinite(reduce.correction))
    return firt_refuse("correction is %g, but must be finite", reduce.correction);
  const firt_layout *from = &tensor->layout;
  FIRT_BEGIN_OP(op, from->device, stream, true);
  firt_layout row = part_of(from, dims, false), rows = part_of(from, ~dims, given.keepdim), wanted = rows;
  FIRT_TRY(walk_row(&reduce, &row));
  wanted.dtype = result_dtype(REDUCTIONS[reduction].rule, from->dtype);
  firt_op_input(&op, "the tensor", tensor, FIRT_APART);
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  reduce.out = *out;
  reduce.rows = firt_walk_of(&rows, &reduce.out->layout);
  if (firt_op_is_empty(&op)) return firt_op_end(&op, FIRT_OK);
  FIRT_TRY(FIRT_DISPATCH_OP(&op, &reduce, reduce_reference, launch_reduce));
  bool chooses = REDUCTIONS[reduction].rule == SAME; // so an LSE stays one
  return firt_op_end(&op, chooses ? firt_note_gather(stream, *out, tensor) : FIRT_OK);
}

firt_status firt_reduce(firt_reduction reduction, firt_tensor *tensor, int dim, firt_stream *stream,
                        firt_tensor **out) {
  FIRT_TRY(firt_check_handle("tensor", tensor, FIRT_TENSOR));
  if (dim != FIRT_ALL_DIMS && (dim < 0 || dim >= tensor->layout.dims))
    return firt_refuse("dim is %d, but must be FIRT_ALL_DIMS or one of the tensor's %d dimensions", dim,
                       tensor->layout.dims);
  firt_reduce_options options = {sizeof options, .dim_count = dim != FIRT_ALL_DIMS, .dims = {dim}};
  return firt_reduce_dims(reduction, tensor, &options, stream, out);
}

// Running sums

typedef struct scan_operands {
  firt_tensor *from, *out;
  int dim;
} scan_operands;

// `columns` neighbours along the last dimension count as one row.
static firt_cumsum_arguments scan_of(const scan_operands *scan, int columns) {
  firt_layout from = scan->from->layout, to = scan->out->layout;
  int dim = scan->dim, last = from.dims - 1;
  from.shape[dim] = 1;
  from.shape[last] /= columns;
  from.strides[last] *= columns;
  to.strides[last] *= columns;
  return (firt_cumsum_arguments){.from = scan->from->data,
                                 .to = scan->out->data,
                                 .rows = firt_walk_of(&from, &to),
                                 .step = {from.strides[dim], to.strides[dim]},
                                 .length = to.shape[dim]};
}

static firt_status scan_reference(const void *arguments) {
  const scan_operands *scan = arguments;
  firt_dtype dtype = scan->from->layout.dtype;
  firt_cumsum_arguments plan = scan_of(scan, 1);
  for (int64_t row = 0; row < plan.rows.count; row++) {
    firt_offsets at = firt_walk_to(&plan.rows, row);
    double total = 0;
    uint64_t whole = 0;
    for (int64_t i = 0; i < plan.length; i++, at.a += plan.step.a, at.b += plan.step.b) {
      const char *element = scan->from->data + at.a * firt_dtype_size(dtype);
      if (firt_is_floating(dtype))
        firt_store(scan->out->layout.dtype, scan->out->data, at.b, total += firt_load(dtype, element, 0));
      else
        ((uint64_t *)scan->out->data)[at.b] = whole += (uint64_t)firt_integer_of(dtype, element);
    }
  }
  return FIRT_OK;
}

// How threads hold a tile; the names are those of cumsum.cuh.
typedef struct scan_tiling {
  int width, held, looks;
  bool along;
} scan_tiling;

// Neighbouring threads go whichever way memory is closer together. Across rows, a tile is narrow and long,
// since each of its rows posts two sums. The tiles depend on the problem alone, and so do the bits.
static scan_tiling tile_scan(const scan_operands *scan, firt_cumsum_arguments *arguments) {
  enum { BYTES_ALONG = 128, MOST_ALONG = 16, BYTES_ACROSS = 144, MOST_ACROSS = 36 }; // that a thread holds
  enum { MOST_POSTS = 16 };                                                          // that it reads
  enum { WINDOW = 768 }; // tiles: twice those that a GPU loads at once, so the running totals have come too
  _Static_assert(FIRT_PACK == FIRT_WIDE / sizeof(float), "the width is that of f32");
  const firt_layout *from = &scan->from->layout;
  int64_t length = from->shape[scan->dim];
  int size = firt_dtype_size(from->dtype), width = FIRT_VECTOR_WIDTH(FIRT_F32, scan->from, scan->out);
  bool is_last = scan->dim == from->dims - 1,
       has_few_rows = firt_tensor_count(scan->from) / length < FIRT_WARP;
  if (!is_last) width = width > 1 && size < 4 && !has_few_rows ? 2 : 1;
  *arguments = scan_of(scan, is_last ? 1 : width);
  bool along = width > 1 ? is_last : has_few_rows || arguments->step.a < arguments->rows.axes[0].stride.a;
  int64_t held = along ? firt_min(BYTES_ALONG / (width * size), MOST_ALONG)
                       : firt_min(BYTES_ACROSS / (width * size), MOST_ACROSS);
  int64_t run = along ? width : 1;

  int bits = firt_lane_bits(length, held * run, along ? BLOCK_BITS : BLOCK_BITS - FIRT_WARP_BITS);
  if (along && bits < 2)
    bits = firt_lane_bits(length, firt_min(held, FIRT_IN_FLIGHT) * run, 2); // to write whole sectors
  int64_t groups = (arguments->rows.count - 1) / (FIRT_THREADS >> bits) + 1;
  int64_t segments = (length - 1) / (held * run << bits) + 1;
  arguments->lane_bits = bits;
  arguments->groups = firt_divisor_of(groups);
  arguments->tiles = (int)(groups * segments);
  // Few columns have many segments in flight, and a window that is too short makes each wait for another.
  int64_t window = (WINDOW - 1) / groups + 1;
  int looks = !along && window > FIRT_IN_FLIGHT << bits ? MOST_POSTS / width : FIRT_IN_FLIGHT;
  arguments->window = (int)firt_min(window, looks << bits);
  return (scan_tiling){width, (int)held, segments > 1 ? looks : 0, along};
}

static firt_status launch_scan(firt_op *op, const scan_operands *scan) {
  enum { ENOUGH_BLOCKS = 1024, LINE = 16 }; // the tickets have a cache line to themselves
  firt_dtype dtype = scan->from->layout.dtype;
  firt_cumsum_arguments arguments;
  scan_tiling tiling = tile_scan(scan, &arguments);
  firt_launch_config launch = {FIRT_STUB("tensor/cumsum.cuh"), &arguments, .items = arguments.tiles,
                               .items_per_block = 1};
  if (tiling.looks) {
    int64_t sums =
        2 * launch.items * (FIRT_THREADS >> arguments.lane_bits) * (tiling.along ? 1 : tiling.width);
    firt_tensor *room = NULL;
    FIRT_TRY(firt_op_scratch(op, FIRT_I64, LINE + sums * (firt_is_floating(dtype) ? 1 : 2), true, &room));
    FIRT_TRY(firt_fill(room, FIRT_I64, &(int64_t){0}, op->stream));
    arguments.tickets = (unsigned *)room->data;
    arguments.posts = (int64_t *)room->data + LINE;
    launch.items = firt_min(launch.items, ENOUGH_BLOCKS);
  }
  firt_kernel_name kernel = firt_instance("cumsum<%s, %s, %d, %d, %d, %d>", firt_element_type(dtype),
                                          firt_element_type(scan->out->layout.dtype), tiling.width,
                                          tiling.held, tiling.along, tiling.looks);
  return firt_op_launch(op, kernel.text, &launch);
}

firt_status firt_cumsum(firt_tensor *tensor, int dim, firt_stream *stream, firt_tensor **out) {
  FIRT_TRY(firt_check_dim(tensor, &dim));
  FIRT_REQUIRE(out);
  const firt_layout *from = &tensor->layout;
  FIRT_BEGIN_OP(op, from->device, stream, true);
  firt_layout wanted = *from;
  wanted.dtype = result_dtype(TOTAL, from->dtype);
  firt_op_input(&op, "the tensor", tensor, FIRT_APART_OR_SAME);
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  scan_operands scan = {tensor, *out, dim};
  return FIRT_RUN_OP(&op, &scan, scan_reference, launch_scan);
}
