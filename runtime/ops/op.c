// The checks, walks and steps of a call that the small ops share. op.h shows how an op uses them.
#include "ops/op.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/core.h"
#include "jit/module.h"

// Checks

firt_status firt_check_stream(const firt_stream *stream, firt_device device) {
  return device == FIRT_CPU ? firt_check_optional("stream", stream, FIRT_STREAM)
                            : firt_stream_check(stream, device);
}

static bool same_shape(const firt_layout *a, const firt_layout *b) {
  return a->dims == b->dims && memcmp(a->shape, b->shape, (size_t)a->dims * sizeof *a->shape) == 0;
}

firt_status firt_check_same_shape(const char *name, const firt_tensor *tensor, const char *other_name,
                                  const firt_tensor *other) {
  const firt_layout *a = &tensor->layout, *b = &other->layout;
  if (same_shape(a, b)) return FIRT_OK;
  return firt_refuse("%s has shape %s, but %s has shape %s; they must be the same", name, FIRT_SHAPE(a),
                     other_name, FIRT_SHAPE(b));
}

firt_status firt_check_device(const char *name, const firt_tensor *tensor, const char *owner,
                              firt_device device) {
  if (tensor->layout.device == device) return FIRT_OK;
  return firt_refuse("%s is on %s, but %s is on %s", name, firt_device_name(tensor->layout.device), owner,
                     firt_device_name(device));
}

firt_status firt_check_same_device(firt_named x, firt_named other) {
  FIRT_TRY(firt_check_handle(x.name, x.tensor, FIRT_TENSOR));
  return firt_check_device(x.name, x.tensor, other.name, other.tensor->layout.device);
}

firt_status firt_check_apart(firt_named written, firt_named other) {
  if (!firt_tensors_overlap(written.tensor, other.tensor)) return FIRT_OK;
  return firt_refuse("%s overlaps %s, but must be apart from it", written.name, other.name);
}

firt_status firt_check_apart_or_same(firt_named written, firt_named other) {
  if (!written.tensor || !other.tensor || firt_same_view(written.tensor, other.tensor)) return FIRT_OK;
  if (!firt_tensors_overlap(written.tensor, other.tensor)) return FIRT_OK;
  return firt_refuse("%s overlaps %s, but must be apart from it or be exactly that tensor", written.name,
                     other.name);
}

firt_status firt_check_same_kind(firt_named x, firt_named other) {
  FIRT_TRY(firt_check_same_device(x, other));
  firt_dtype dtype = x.tensor->layout.dtype, wanted = other.tensor->layout.dtype;
  if (dtype == wanted) return FIRT_OK;
  return firt_refuse("%s is %s, but %s is %s; they must be the same", x.name, firt_dtype_name(dtype),
                     other.name, firt_dtype_name(wanted));
}

firt_status firt_check_dtype(const char *name, const firt_tensor *tensor, firt_dtype one, firt_dtype other) {
  firt_dtype dtype = tensor->layout.dtype;
  if (dtype == one || dtype == other) return FIRT_OK;
  return firt_refuse("%s is %s, but must be %s%s%s", name, firt_dtype_name(dtype), firt_dtype_name(one),
                     one == other ? "" : " or ", one == other ? "" : firt_dtype_name(other));
}

firt_status firt_check_floats(const char *name, const firt_tensor *tensor, bool f64_on_cpu) {
  FIRT_TRY(firt_check_handle(name, tensor, FIRT_TENSOR));
  firt_dtype dtype = tensor->layout.dtype;
  if (dtype == FIRT_F16 || dtype == FIRT_BF16 || dtype == FIRT_F32) return FIRT_OK;
  if (f64_on_cpu && dtype == FIRT_F64 && tensor->layout.device == FIRT_CPU) return FIRT_OK;
  return firt_refuse("%s is %s, but must be f16, bf16 or f32%s", name, firt_dtype_name(dtype),
                     f64_on_cpu ? " (or f64 on the CPU)" : "");
}

firt_status firt_choose_out_dtype(const char *name, const firt_tensor *input, const firt_tensor *out,
                                  firt_dtype *dtype) {
  FIRT_TRY(firt_check_optional("out", out, FIRT_TENSOR));
  const char *source = *dtype ? "out_dtype" : "out";
  if (!*dtype) *dtype = (out ? out : input)->layout.dtype;
  if (*dtype == input->layout.dtype || *dtype == FIRT_F32) return FIRT_OK;
  return firt_refuse("%s is %s, but must be f32 or the dtype of %s, which is %s", source,
                     firt_dtype_name(*dtype), name, firt_dtype_name(input->layout.dtype));
}

// Tensors

bool firt_same_view(const firt_tensor *a, const firt_tensor *b) {
  const firt_layout *x = &a->layout, *y = &b->layout;
  if (a->data != b->data || x->device != y->device || x->dtype != y->dtype || !same_shape(x, y)) return false;
  for (int dim = 0; dim < x->dims; dim++)
    if (x->shape[dim] > 1 && x->strides[dim] != y->strides[dim]) return false;
  return true;
}

firt_status firt_create_like(const firt_tensor *like, firt_device device, firt_dtype dtype,
                             firt_stream *stream, firt_tensor **tensor) {
  return firt_tensor_make_temporary(device, dtype, like->layout.dims, like->layout.shape, stream, tensor);
}

void firt_release_temporary(firt_tensor **tensor) { firt_tensor_release(*tensor); }

static bool rows_are_vectors(const firt_tensor *tensor, int width) {
  const firt_layout *layout = &tensor->layout;
  int last = layout->dims - 1, bytes = width * firt_dtype_size(layout->dtype);
  for (int dim = 0; dim < last; dim++)
    if (layout->shape[dim] > 1 && layout->strides[dim] % width != 0) return false;
  return layout->strides[last] == 1 && layout->shape[last] % width == 0 &&
         (uintptr_t)tensor->data % bytes == 0;
}

int firt_vector_width(firt_dtype dtype, const firt_tensor *const *tensors, int count) {
  int width = FIRT_WIDE / firt_dtype_size(dtype);
  for (int i = 0; i < count; i++)
    if (tensors[i] && !rows_are_vectors(tensors[i], width)) return 1;
  return width;
}

// Walks

_Static_assert(FIRT_MAX_AXES == FIRT_MAX_DIMS, "a walk has room for every dimension");

// The round-up method of Granlund and Montgomery: the multiplier lacks its 65th bit, which firt_divide()
// adds back.
firt_divisor firt_divisor_of(int64_t value) {
  int shift = 0;
  while ((UINT64_C(1) << shift) < (uint64_t)value) shift++;
  uint64_t excess = (UINT64_C(1) << shift) - (uint64_t)value;
  uint64_t multiplier = __extension__(uint64_t)(((unsigned __int128)excess << 64) / (uint64_t)value) + 1;
  return (firt_divisor){.value = value, .multiplier = multiplier, .shift = shift};
}

firt_axes firt_axes_by_stride(const firt_layout *layout) {
  firt_axes axes = {.count = layout->dims};
  for (int dim = 0; dim < layout->dims; dim++) {
    int at = dim;
    for (; at > 0 && layout->strides[axes.dims[at - 1]] > layout->strides[dim]; at--)
      axes.dims[at] = axes.dims[at - 1];
    axes.dims[at] = dim;
  }
  for (int axis = 0; axis < axes.count; axis++) axes.sizes[axis] = layout->shape[axes.dims[axis]];
  return axes;
}

firt_axes firt_join_axes(firt_axes axes, const int64_t *const *strides, int count) {
  firt_axes joined = {0};
  for (int axis = 0; axis < axes.count; axis++) {
    if (axes.sizes[axis] == 1) continue;
    int last = joined.count - 1;
    bool continues = last >= 0;
    for (int i = 0; continues && i < count; i++)
      continues = strides[i][axes.dims[axis]] == strides[i][joined.dims[last]] * joined.sizes[last];
    if (continues) {
      joined.sizes[last] *= axes.sizes[axis];
    } else {
      joined.dims[joined.count] = axes.dims[axis];
      joined.sizes[joined.count++] = axes.sizes[axis];
    }
  }
  return joined;
}

firt_walk firt_walk_of(const firt_layout *a, const firt_layout *b) {
  firt_walk walk = {.count = 1, .dims = 1, .axes = {{.size = firt_divisor_of(1), .stride = {1, 1}}}};
  for (int dim = 0; dim < a->dims; dim++)
    if (a->shape[dim] == 0) walk.count = 0;
  if (walk.count == 0) return walk;
  firt_axes axes = firt_join_axes(firt_axes_by_stride(a), (const int64_t *[]){a->strides, b->strides}, 2);
  for (int axis = 0; axis < axes.count; axis++) {
    int dim = axes.dims[axis];
    walk.axes[axis] =
        (firt_axis){.size = firt_divisor_of(axes.sizes[axis]), .stride = {a->strides[dim], b->strides[dim]}};
    walk.count *= axes.sizes[axis];
    walk.dims = axis + 1;
  }
  return walk;
}

static bool has_dense_rows(const firt_walk *walk) {
  return walk->axes[0].stride.a == 1 && walk->axes[0].stride.b == 1;
}

bool firt_walk_is_dense(const firt_walk *walk) { return walk->dims == 1 && has_dense_rows(walk); }

int firt_walk_widen(firt_walk *walk, int size, const void *a, const void *b) {
  if (!has_dense_rows(walk)) return size;
  // The lowest bit that is set in any count of bytes is the widest word that divides them all.
  uint64_t bytes = FIRT_WIDE | (uintptr_t)a | (uintptr_t)b | (uint64_t)walk->axes[0].size.value * size;
  for (int dim = 1; dim < walk->dims; dim++)
    bytes |= (uint64_t)(walk->axes[dim].stride.a | walk->axes[dim].stride.b) * size;
  int word = (int)(bytes & -bytes), elements = word / size;

  walk->count /= elements;
  walk->axes[0].size = firt_divisor_of(walk->axes[0].size.value / elements);
  for (int dim = 1; dim < walk->dims; dim++) {
    walk->axes[dim].stride.a /= elements;
    walk->axes[dim].stride.b /= elements;
  }
  return word;
}

// A call

// The lists are left unset, since zeroing them would show in the cost of a small launch.
void firt_op_enter(firt_op *op, firt_device device, firt_stream *stream, bool pdl) {
  op->device = device;
  op->stream = stream;
  op->pdl = pdl;
  op->succeeded = false;
  op->count = 0;
}

static void declare(firt_op *op, firt_tensor *tensor, int written, firt_role role) {
  if (!tensor || tensor->layout.device != op->device) return;
  op->roles[op->count] = role;
  op->uses[op->count++] = (firt_use){tensor, written};
}

void firt_op_use(firt_op *op, firt_tensor *tensor, int written) {
  declare(op, tensor, written, (firt_role){0});
}

void firt_op_input(firt_op *op, const char *name, firt_tensor *tensor, firt_overlap overlap) {
  declare(op, tensor, false, (firt_role){.name = name, .overlap = overlap});
}

firt_status firt_op_result(firt_op *op, const char *name, const firt_layout *wanted, int written,
                           firt_tensor **result) {
  bool is_given = *result != NULL;
  FIRT_TRY(firt_tensor_result(name, wanted, op->stream, result));
  for (int i = 0; is_given && i < op->count; i++) {
    firt_named out = {name, *result}, input = {op->roles[i].name, op->uses[i].tensor};
    if (!input.name) continue;
    FIRT_TRY(op->roles[i].overlap == FIRT_APART ? firt_check_apart(out, input)
                                                : firt_check_apart_or_same(out, input));
  }
  declare(op, *result, written, (firt_role){.is_owned = !is_given, .callers = result});
  return FIRT_OK;
}

firt_status firt_op_scratch(firt_op *op, firt_dtype dtype, int64_t count, int written,
                            firt_tensor **scratch) {
  // What the op only reads is uploaded once, and so must last from one replay to the next.
  __typeof__(firt_tensor_create) *make = written ? firt_tensor_make_temporary : firt_tensor_create;
  FIRT_TRY(make(op->device, dtype, 1, &count, op->stream, scratch));
  declare(op, *scratch, written, (firt_role){.is_owned = true});
  return FIRT_OK;
}

bool firt_op_is_empty(const firt_op *op) {
  for (int i = 0; i < op->count; i++)
    if (op->uses[i].written && firt_tensor_count(op->uses[i].tensor) > 0) return false;
  return true;
}

firt_status firt_op_queue_reference(const firt_op *op, firt_host_op *reference, const void *call,
                                    size_t size) {
  void *objects[FIRT_MOST_OPERANDS] = {0};
  for (int i = 0; i < op->count; i++) {
    objects[i] = op->uses[i].tensor;
    if (op->uses[i].written) FIRT_TRY(firt_note_write(op->stream, op->uses[i].tensor, op->uses[i].written));
  }
  return firt_queue_host_op(op->stream, reference, call, size, objects, op->count);
}

firt_status firt_op_end(firt_op *op, firt_status status) {
  op->succeeded = status == FIRT_OK;
  return status;
}

void firt_op_leave(firt_op *op) {
  for (int i = 0; i < op->count; i++) {
    firt_tensor **callers = op->roles[i].callers;
    if (!op->roles[i].is_owned || (callers && op->succeeded)) continue;
    if (callers) *callers = NULL;
    firt_tensor_release(op->uses[i].tensor);
  }
}

// A launch

firt_status firt_op_launch(const firt_op *op, const char *kernel, const firt_launch_config *launch) {
  int64_t blocks = (launch->items - 1) / launch->items_per_block + 1;
  if (blocks > INT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED,
                     "%" PRId64 " items are more than the %" PRId64 " that one launch takes", launch->items,
                     INT32_MAX * launch->items_per_block);
  firt_kernel *loaded = NULL;
  FIRT_TRY(firt_kernel_get(op->device, launch->stub, kernel, launch->shared, &loaded));
  FIRT_TRY(firt_queue_uses(op->stream, op->uses, op->count));
  unsigned x = launch->block_x ? launch->block_x : FIRT_THREADS, y = launch->block_y ? launch->block_y : 1;
  firt_geometry geometry = {.grid = {(unsigned)blocks, 1, 1},
                            .block = {x, y, 1},
                            .shared = (unsigned)launch->shared,
                            .pdl = op->pdl};
  return firt_kernel_launch_any(loaded, &geometry, (void *[]){(void *)launch->arguments}, op->stream);
}

firt_kernel_name firt_instance(const char *format, ...) {
  firt_kernel_name name;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(name.text, sizeof name.text, format, arguments);
  va_end(arguments);
  return name;
}

int firt_lane_bits(int64_t count, int64_t each, int most) {
  int bits = 0;
  while (bits < most && each << bits < count) bits++;
  return bits;
}
