// Ops that overwrite a tensor: copies between any dtypes, strides and devices, fills, and normal values.
#include <string.h>

#include "core/core.h"
#include "ops/tensor/elementwise.h"
#include "tensor/normal.h"

// Copies on one device

typedef struct copy_operands {
  firt_tensor *to, *from;
} copy_operands;

static size_t bytes_of(const firt_tensor *tensor) {
  return (size_t)firt_tensor_count(tensor) * (size_t)firt_dtype_size(tensor->layout.dtype);
}

static firt_status copy_reference(const void *arguments) {
  const copy_operands *operands = arguments;
  const firt_tensor *to = operands->to, *from = operands->from;
  firt_dtype to_dtype = to->layout.dtype, from_dtype = from->layout.dtype;
  firt_walk walk = firt_walk_of(&to->layout, &from->layout);
  if (to_dtype == from_dtype && firt_walk_is_dense(&walk)) {
    memcpy(to->data, from->data, bytes_of(to));
    return FIRT_OK;
  }
  int to_size = firt_dtype_size(to_dtype), from_size = firt_dtype_size(from_dtype);
  for (int64_t i = 0; i < walk.count; i++) {
    firt_offsets at = firt_walk_to(&walk, i);
    firt_convert_element(to_dtype, to->data + at.a * to_size, from_dtype, from->data + at.b * from_size);
  }
  return FIRT_OK;
}

// Launches the kernel that keeps every bit, in words as wide as the walk allows.
static firt_status launch_move(const firt_op *op, firt_move_arguments *move, firt_dtype dtype) {
  move->word = firt_walk_widen(&move->walk, firt_dtype_size(dtype), move->to, move->from);
  firt_launch_config launch = {FIRT_STUB("tensor/move.cuh"), move, .items = move->walk.count,
                               .items_per_block = FIRT_TILE};
  return firt_op_launch(op, "move", &launch);
}

// The axis along which the source is dense, if the destination is dense along another and tiles would be full
// enough; otherwise 0. A small copy is not worth another compile.
static int transposed_axis(const firt_walk *walk) {
  enum { SMALL = 1 << 16, SHORTEST = FIRT_SIDE / 4 };
  const firt_axis *x = &walk->axes[0];
  if (walk->count <= SMALL || x->stride.a != 1 || x->stride.b <= 1 || x->size.value < SHORTEST) return 0;
  for (int y = 1; y < walk->dims; y++)
    if (walk->axes[y].stride.b == 1 && walk->axes[y].size.value >= SHORTEST) return y;
  return 0;
}

static firt_status launch_transpose(const firt_op *op, copy_operands operands, const firt_walk *walk,
                                    int y_axis) {
  static const char *const words[] = {[1] = "u8", [2] = "u16", [4] = "u32", [8] = "u64"};
  const firt_axis *x = &walk->axes[0], *y = &walk->axes[y_axis];
  firt_transpose_arguments arguments = {.to = operands.to->data,
                                        .from = operands.from->data,
                                        .width = x->size.value,
                                        .height = y->size.value,
                                        .from_step = x->stride.b,
                                        .to_step = y->stride.a,
                                        .tiles_x = firt_divisor_of((x->size.value - 1) / FIRT_SIDE + 1),
                                        .tiles_y = firt_divisor_of((y->size.value - 1) / FIRT_SIDE + 1),
                                        .planes.count = walk->count / x->size.value / y->size.value};
  unsigned size = (unsigned)firt_dtype_size(operands.to->layout.dtype);
  uint64_t steps = ((uintptr_t)arguments.to | (uintptr_t)arguments.from) / size |
                   (uint64_t)(arguments.width | arguments.height | arguments.from_step | arguments.to_step);
  for (int axis = 1; axis < walk->dims; axis++) {
    if (axis == y_axis) continue;
    arguments.planes.axes[arguments.planes.dims++] = walk->axes[axis];
    steps |= (uint64_t)(walk->axes[axis].stride.a | walk->axes[axis].stride.b);
  }
  if (arguments.planes.dims == 0) arguments.planes.dims = 1;
  firt_launch_config launch = {FIRT_STUB("tensor/transpose.cuh"), &arguments,
                               .items =
                                   arguments.planes.count * arguments.tiles_x.value * arguments.tiles_y.value,
                               .items_per_block = 1};
  return firt_op_launch(
      op, firt_instance("transpose<%s, %d>", words[size], steps % FIRT_PACK ? 1 : FIRT_PACK).text, &launch);
}

// Each pair of dtypes has a kernel: one that branched on them would run at under half the speed.
static firt_status launch_convert(const firt_op *op, firt_tensor *to, firt_tensor *from) {
  firt_term x = firt_term_of(&(firt_map_input){"x", {FIRT_VALUE_TENSOR, .tensor = from}}, &to->layout, 0);
  return firt_launch_elementwise(op, &(firt_elementwise){"convert", "tensor/map.cuh", "x", &x, 1, .out = to});
}

static firt_status launch_copy(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  firt_dtype dtype = to->layout.dtype;
  firt_walk walk = firt_walk_of(&to->layout, &from->layout);
  if (dtype == from->layout.dtype && firt_walk_is_dense(&walk))
    return firt_transfer(to, from, bytes_of(to), stream);
  firt_op op = {to->layout.device, stream, .count = 2, .uses = {{to, true}, {from, false}}};
  if (dtype != from->layout.dtype) return launch_convert(&op, to, from);
  int y_axis = transposed_axis(&walk);
  if (y_axis) return launch_transpose(&op, (copy_operands){to, from}, &walk, y_axis);
  return launch_move(&op, &(firt_move_arguments){.to = to->data, .from = from->data, .walk = walk}, dtype);
}

static firt_status copy_disjoint(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  copy_operands operands = {to, from};
  void *objects[] = {to, from};
  FIRT_TRY(to->layout.device != FIRT_CPU ? launch_copy(to, from, stream)
                                         : firt_queue_host_op(stream, copy_reference, &operands,
                                                              sizeof operands, objects, FIRT_COUNT(objects)));
  return firt_note_copy(stream, to, from);
}

// Makes a dense copy on the same device. The caller releases `*packed`, even after a failure.
static firt_status pack(firt_tensor *from, firt_dtype dtype, firt_stream *stream, firt_tensor **packed) {
  FIRT_TRY(firt_create_like(from, from->layout.device, dtype, stream, packed));
  return copy_disjoint(*packed, from, stream);
}

static firt_status copy_within_device(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  if (firt_same_view(to, from)) return FIRT_OK;
  if (!firt_tensors_overlap(to, from)) return copy_disjoint(to, from, stream);
  FIRT_TEMPORARY firt_tensor *packed = NULL;
  FIRT_TRY(pack(from, from->layout.dtype, stream, &packed));
  return copy_disjoint(to, packed, stream);
}

// Copies between devices. Only dense bytes travel. If either end is the CPU it does the converting, which
// needs no compile.

// The caller's stream need not be of the source's GPU, and then one is made for this copy.
static firt_status pack_on_gpu(firt_tensor *from, firt_stream *stream, firt_tensor **packed) {
  firt_stream *own = NULL;
  if (!stream || firt_stream_device(stream) != from->layout.device) {
    FIRT_TRY(firt_stream_create(from->layout.device, 0, &own));
    stream = own;
  }
  firt_status status = firt_tensor_await(from, stream);
  if (status == FIRT_OK) status = pack(from, from->layout.dtype, stream, packed);
  firt_stream_release(own);
  return status;
}

static firt_status send_bytes(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  if (to->layout.device == FIRT_CPU)
    FIRT_TRY(firt_download(to->data, from, bytes_of(to), stream));
  else if (from->layout.device == FIRT_CPU)
    FIRT_TRY(firt_upload(to, from->data, bytes_of(to), stream));
  else
    FIRT_TRY(firt_transfer(to, from, bytes_of(to), stream));
  FIRT_TRY(firt_note_copy(stream, to, from));
  return from->layout.device == FIRT_CPU ? FIRT_OK : firt_raise_async_error(from->layout.device);
}

static firt_status send_dense(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  if (firt_tensor_is_dense(to) && to->layout.dtype == from->layout.dtype) return send_bytes(to, from, stream);
  FIRT_TEMPORARY firt_tensor *landing = NULL;
  FIRT_TRY(firt_create_like(to, to->layout.device, from->layout.dtype, stream, &landing));
  FIRT_TRY(send_bytes(landing, from, stream));
  return copy_disjoint(to, landing, stream);
}

static firt_status copy_between_devices(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  FIRT_TRY(firt_refuse_capture(stream,
                               "a copy from %s to %s cannot be captured; make it before or after the capture",
                               firt_device_name(from->layout.device), firt_device_name(to->layout.device)));
  bool from_cpu = from->layout.device == FIRT_CPU;
  if (firt_tensor_is_dense(from) && (!from_cpu || from->layout.dtype == to->layout.dtype))
    return send_dense(to, from, stream);
  FIRT_TEMPORARY firt_tensor *packed = NULL;
  FIRT_TRY(from_cpu ? pack(from, to->layout.dtype, stream, &packed) : pack_on_gpu(from, stream, &packed));
  return send_dense(to, packed, stream);
}

firt_status firt_copy(firt_tensor *to, firt_tensor *from, firt_stream *stream) {
  FIRT_TRY(firt_check_writable("to", to));
  FIRT_TRY(firt_check_handle("from", from, FIRT_TENSOR));
  FIRT_TRY(firt_check_same_shape("the source", from, "the destination", to));
  FIRT_TRY(firt_check_stream(stream, to->layout.device));
  if (firt_tensor_count(to) == 0) return FIRT_OK;
  if (to->layout.device == from->layout.device) return copy_within_device(to, from, stream);
  return copy_between_devices(to, from, stream);
}

firt_status firt_dense_copy(firt_tensor *tensor, firt_device device, firt_stream *stream,
                            firt_tensor **copy) {
  firt_tensor *dense = NULL;
  FIRT_TRY(firt_create_like(tensor, device, tensor->layout.dtype, stream, &dense));
  firt_status status = firt_copy(dense, tensor, stream);
  if (status == FIRT_OK)
    *copy = dense;
  else
    firt_tensor_release(dense);
  return status;
}

// Fills

typedef struct fill_operands {
  firt_tensor *tensor;
  uint64_t element; // in the tensor's dtype, from its first byte
} fill_operands;

static firt_status fill_reference(const void *arguments) {
  const fill_operands *fill = arguments;
  const firt_layout *layout = &fill->tensor->layout;
  firt_walk walk = firt_walk_of(layout, layout);
  int size = firt_dtype_size(layout->dtype);
  for (int64_t i = 0; i < walk.count; i++)
    memcpy(fill->tensor->data + firt_walk_to(&walk, i).a * size, &fill->element, (size_t)size);
  return FIRT_OK;
}

static firt_status launch_fill(const firt_op *op, const fill_operands *fill) {
  firt_tensor *tensor = fill->tensor;
  int size = firt_dtype_size(tensor->layout.dtype);
  firt_move_arguments arguments = {.to = tensor->data,
                                   .walk = firt_walk_of(&tensor->layout, &tensor->layout)};
  for (int at = 0; at < FIRT_WIDE; at += size)
    memcpy((char *)arguments.pattern + at, &fill->element, (size_t)size);

  // The driver repeats up to 4 bytes with no compile, which covers 8-byte zeros too.
  if (firt_walk_is_dense(&arguments.walk) && arguments.pattern[0] == arguments.pattern[1])
    return firt_memset(tensor, arguments.pattern, size < 4 ? size : 4, (size_t)arguments.walk.count * size,
                       op->stream);
  return launch_move(op, &arguments, tensor->layout.dtype);
}

firt_status firt_fill(firt_tensor *tensor, firt_dtype value_dtype, const void *value, firt_stream *stream) {
  FIRT_TRY(firt_check_writable("tensor", tensor));
  FIRT_REQUIRE(value);
  if (!firt_is_dtype(value_dtype))
    return firt_refuse("value_dtype is %d, which is not a firt_dtype", (int)value_dtype);
  FIRT_BEGIN_OP(op, tensor->layout.device, stream, false);
  firt_op_use(&op, tensor, true);
  fill_operands fill = {.tensor = tensor};
  firt_convert_element(tensor->layout.dtype, &fill.element, value_dtype, value);
  return FIRT_RUN_OP(&op, &fill, fill_reference, launch_fill);
}

// Normal values, which depend on the seed and on an element's row-major position alone

typedef struct randn_operands {
  firt_tensor *tensor;
  uint64_t seed;
} randn_operands;

static firt_status randn_reference(const void *arguments) {
  const randn_operands *randn = arguments;
  int64_t count = firt_tensor_count(randn->tensor);
  double values[FIRT_DRAW];
  for (int64_t i = 0; i < count; i++) {
    if (i % FIRT_DRAW == 0) firt_draw_normal(randn->seed, i / FIRT_DRAW, values);
    firt_store(randn->tensor->layout.dtype, randn->tensor->data, i, values[i % FIRT_DRAW]);
  }
  return FIRT_OK;
}

static firt_status launch_randn(const firt_op *op, const randn_operands *randn) {
  const firt_tensor *tensor = randn->tensor;
  firt_randn_arguments arguments = {tensor->data, firt_tensor_count(tensor), randn->seed,
                                    *firt_format_of(tensor->layout.dtype)};
  firt_launch_config launch = {FIRT_STUB("tensor/randn.cuh"), &arguments, .items = arguments.count,
                               .items_per_block = (int64_t)FIRT_THREADS * FIRT_DRAW};
  return firt_op_launch(op, "randn", &launch);
}

firt_status firt_randn(firt_tensor *tensor, uint64_t seed, firt_stream *stream) {
  FIRT_TRY(firt_check_writable("tensor", tensor));
  const firt_layout *layout = &tensor->layout;
  if (!firt_is_floating(layout->dtype))
    return firt_refuse("dtype is %s, but normal values need %s", firt_dtype_name(layout->dtype),
                       firt_list_dtypes(firt_dtypes_where(firt_is_floating)).text);
  FIRT_BEGIN_OP(op, layout->device, stream, false);
  if (firt_tensor_count(tensor) == 0) return FIRT_OK;
  FIRT_TEMPORARY firt_tensor *dense = NULL;
  if (!firt_tensor_is_dense(tensor))
    FIRT_TRY(firt_create_like(tensor, layout->device, layout->dtype, stream, &dense));
  randn_operands randn = {dense ? dense : tensor, seed};
  firt_op_use(&op, randn.tensor, true);
  FIRT_TRY(FIRT_RUN_OP(&op, &randn, randn_reference, launch_randn));
  return dense ? firt_copy(tensor, dense, stream) : FIRT_OK;
}
