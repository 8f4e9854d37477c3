// Dense copies of a run's tensors, where the kernels cannot address the tensors themselves.
#include "attention/scheduler/copy_pages.h"
#include "base/error.h"
#include "jit/module.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

// Whether the kernels' vectors fit this tensor's strides and alignment. A dense one always does.
static bool can_address(const firt_tensor *tensor) {
  const firt_layout *layout = &tensor->layout;
  int last = layout->dims - 1;
  int64_t size = firt_element_size(layout->dtype), row_bytes = layout->shape[last] * size;
  uint64_t vector = row_bytes % 16 == 0 ? 16 : row_bytes % 8 == 0 ? 8 : row_bytes % 4 == 0 ? 4 : 1;
  uint64_t bits = (uintptr_t)tensor->data % 16;
  for (int dim = 0; dim < last; dim++) {
    if (layout->shape[dim] == 1) continue;       // it never steps
    if (layout->strides[dim] == 0) return false; // TMA cannot broadcast
    bits |= (uint64_t)(layout->strides[dim] * size);
  }
  return (layout->strides[last] == 1 || layout->shape[last] == 1) && (bits & (vector - 1)) == 0 &&
         bits <= UINT32_MAX;
}

static firt_status make(const firt_layout *like, firt_dtype dtype, firt_copies *made, firt_stream *stream,
                        firt_tensor **tensor) {
  FIRT_TRY(firt_tensor_make_temporary(like->device, dtype, like->dims, like->shape, stream,
                                      &made->each[made->count]));
  *tensor = made->each[made->count++];
  return FIRT_OK;
}

static firt_status convert(firt_tensor **input, firt_dtype dtype, firt_copies *made, firt_stream *stream) {
  firt_tensor *given = *input;
  FIRT_TRY(make(&given->layout, dtype, made, stream, input));
  return firt_copy(*input, given, stream);
}

static firt_status copy_whole(firt_tensor **input, firt_copies *made, firt_stream *stream) {
  return !*input || can_address(*input) ? FIRT_OK : convert(input, (*input)->layout.dtype, made, stream);
}

// The kernels read a bias or sinks of 16 or 32 bits.
static firt_status convert_floats(firt_tensor **input, firt_copies *made, firt_stream *stream) {
  firt_dtype dtype = *input ? (*input)->layout.dtype : FIRT_F32;
  return firt_float_operand(dtype) == dtype ? FIRT_OK : convert(input, FIRT_F32, made, stream);
}

// The cache

static firt_page_copy describe_copy(const firt_tensor *to, const firt_tensor *from) {
  const int64_t *shape = from->layout.shape, *strides = from->layout.strides;
  int64_t size = firt_dtype_size(from->layout.dtype),
          width = shape[3] * size % FIRT_WIDE ? 1 : FIRT_WIDE / size;
  firt_page_copy copy = {to->data, from->data, strides[0] * size, .element = (int)size, .width = (int)width};
  copy.page_bytes = shape[1] * shape[2] * shape[3] * size;
  copy.channel = strides[3] * size;
  copy.is_dense = can_address(from);
  firt_layout vectors = {.dims = 3,
                         .shape = {shape[1], shape[2], shape[3] / width},
                         .strides = {strides[1], strides[2], strides[3] * width}};
  int64_t dense[] = {shape[2] * shape[3], shape[3], width};
  firt_axes axes = firt_axes_by_stride(&vectors);
  for (int i = 0; i < 3; i++) {
    int dim = axes.dims[i];
    copy.axes[i] =
        (firt_page_axis){firt_divisor_of(vectors.shape[dim]), vectors.strides[dim] * size, dense[dim] * size};
  }
  copy.vectors = copy.page_bytes / size / width;
  return copy;
}

// Copies the pages that the batch names. Unless they may be most of the cache, they move to the start of a
// smaller one, and since one id finds a page in all of a cache's tensors, so do those that could be read.
static firt_status copy_pages(const firt_gpu_plan *plan, firt_tensor **parts[FIRT_CACHE_PARTS], bool is_known,
                              firt_copies *made, firt_stream *stream) {
  const firt_workspace *workspace = &plan->workspace;
  is_known = is_known && !firt_stream_is_capturing(stream);
  int64_t pages = firt_max(1, is_known ? workspace->loaded_pages : plan->bounds.pages);
  bool moves = 2 * pages <= made->kv_size;
  if (moves) {
    int64_t words = is_known || plan->bounds.fixed
                        ? workspace->loaded_words
                        : firt_first_page(&plan->schedule.limit) + plan->bounds.pages;
    FIRT_TRY(make(&(firt_layout){plan->problem.device, .dims = 1, .shape = {words}}, FIRT_I32, made, stream,
                  &made->page_ids));
  }
  firt_copy_pages_params params = {.tables = (const int *)workspace->memory->data,
                                   .new_ids = moves ? (int *)made->page_ids->data : NULL,
                                   .kv_size = (int)made->kv_size};
  FIRT_BEGIN_OP(op, plan->problem.device, stream, false);
  firt_op_use(&op, workspace->memory, false);
  firt_op_use(&op, made->page_ids, true);
  int64_t units = 0;
  for (int i = 0; i < FIRT_CACHE_PARTS; i++) {
    firt_tensor *given = *parts[i];
    if (!given || (!moves && can_address(given))) continue;
    firt_layout layout = given->layout;
    if (moves) layout.shape[0] = pages;
    FIRT_TRY(make(&layout, layout.dtype, made, stream, parts[i]));
    firt_op_use(&op, given, false);
    firt_op_use(&op, *parts[i], true);
    params.parts[params.count] = describe_copy(*parts[i], given);
    units += firt_units_of_page(&params.parts[params.count++]);
  }
  params.units = firt_divisor_of(units);
  int64_t warps = FIRT_UPDATE_THREADS / FIRT_WARP, most = 2 * warps * plan->passes.sms;
  firt_launch_config launch = {FIRT_STUB("attention/scheduler/copy_pages.cuh"), &params,
                               firt_min(firt_min(pages, most) * firt_min(units, most), most), warps,
                               .block_x = FIRT_UPDATE_THREADS};
  return firt_op_end(&op, firt_op_launch(&op, "copy_pages", &launch));
}

static firt_status copy_cache(const firt_gpu_plan *plan, firt_operands *o, bool is_known, firt_copies *made,
                              firt_stream *stream) {
  const firt_problem *problem = &plan->problem;
  firt_tensor *k = o->k, *none = NULL;
  firt_tensor **parts[FIRT_CACHE_PARTS] = {&o->k, problem->mla ? &none : &o->v, &o->layer.k_rope,
                                           &o->layer.k_block_scales, &o->layer.v_block_scales};
  bool is_readable = true;
  for (int i = 0; i < FIRT_CACHE_PARTS; i++) is_readable &= !*parts[i] || can_address(*parts[i]);
  if (is_readable) return FIRT_OK;
  if (firt_table_page(problem) && made->kv_size > 0)
    FIRT_TRY(copy_pages(plan, parts, is_known, made, stream));
  else
    for (int i = 0; i < FIRT_CACHE_PARTS; i++) FIRT_TRY(copy_whole(parts[i], made, stream));
  if (problem->mla && o->k != k) {
    FIRT_TRY(
        firt_tensor_narrow(o->k, k->layout.dims - 1, 0, firt_channels_of(o->v), &made->each[made->count]));
    o->v = made->each[made->count++];
  }
  return firt_view_operands(problem, o);
}

firt_status firt_copy_operands(const firt_gpu_plan *plan, firt_operands *o, bool is_known, firt_copies *made,
                               firt_stream *stream) {
  made->kv_size = firt_kv_size(&plan->problem, o->k);
  if (o->k->layout.shape[0] > INT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED, "k has more than the 2^31 tokens or pages that a GPU takes");
  FIRT_TRY(convert_floats(&o->layer.bias, made, stream));
  FIRT_TRY(convert_floats(&o->layer.sinks, made, stream));
  FIRT_TRY(copy_whole(&o->q, made, stream));
  FIRT_TRY(copy_whole(&o->layer.q_rope, made, stream));
  if (o->v)
    FIRT_TRY(copy_cache(plan, o, is_known, made, stream)); // a packed format's alignment has been checked
  return can_address(o->out) ? FIRT_OK : make(&o->out->layout, o->out->layout.dtype, made, stream, &o->out);
}
