// What the small ops share: checks of their tensors, walks over strided elements, and the steps of a call.
//
// An op checks its arguments, and then declares its tensors in a firt_op:
//
//   FIRT_BEGIN_OP(op, x->layout.device, stream, pdl);
//   firt_op_input(&op, "x", x, FIRT_APART_OR_SAME);
//   FIRT_TRY(firt_op_result(&op, "out", &x->layout, true, out));
//   my_call call = {x, *out};
//   return FIRT_RUN_OP(&op, &call, my_reference, my_launch);
//
// The overlap checks, the stream order, the references that a graph holds, and the release of what a failed
// call allocated all follow from that one list.
#ifndef FIRT_OPS_OP_H
#define FIRT_OPS_OP_H

#include "base/error.h"
#include "common/arguments.h"
#include "core/core.h"

#define FIRT_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
// A layout's shape, as an argument of a message.
#define FIRT_SHAPE(layout) (firt_format_shape((layout)->dims, (layout)->shape).text)

// The most tokens, requests or keys: positions and their differences must fit the kernels' 32-bit arithmetic.
#define FIRT_MAX_LENGTH (1 << 29)

// Checks

// A tensor, which may be NULL, and what messages call it.
typedef struct firt_named {
  const char *name;
  firt_tensor *tensor;
} firt_named;

// Refuses a stream that cannot run work on `device`. Any stream, or none, serves the CPU.
firt_status firt_check_stream(const firt_stream *stream, firt_device device);
firt_status firt_check_same_shape(const char *name, const firt_tensor *tensor, const char *other_name,
                                  const firt_tensor *other);
// `owner` is the name of a tensor on `device`.
firt_status firt_check_device(const char *name, const firt_tensor *tensor, const char *owner,
                              firt_device device);
firt_status firt_check_same_device(firt_named x, firt_named other);
firt_status firt_check_apart(firt_named written, firt_named other);
firt_status firt_check_apart_or_same(firt_named written, firt_named other);
firt_status firt_check_same_kind(firt_named x, firt_named other); // the device and the dtype
// Refuses any dtype but these two, which may be the same.
firt_status firt_check_dtype(const char *name, const firt_tensor *tensor, firt_dtype one, firt_dtype other);
// Refuses a bad handle, and any dtype but f16, bf16, f32 and, if `f64_on_cpu`, the CPU's f64.
firt_status firt_check_floats(const char *name, const firt_tensor *tensor, bool f64_on_cpu);
// A result has the dtype of `input`, or f32. If `*dtype` is 0 it is set, by `out` if there is one.
firt_status firt_choose_out_dtype(const char *name, const firt_tensor *input, const firt_tensor *out,
                                  firt_dtype *dtype);

// Tensors

static inline int64_t firt_channels_of(const firt_tensor *tensor) {
  return tensor->layout.dims ? tensor->layout.shape[tensor->layout.dims - 1] : 1;
}

// In bytes; 0 for a dimension that the tensor lacks, or that has one position.
static inline int64_t firt_byte_stride(const firt_tensor *tensor, int dim) {
  const firt_layout *layout = &tensor->layout;
  bool steps = dim >= 0 && dim < layout->dims && layout->shape[dim] > 1;
  return steps ? layout->strides[dim] * firt_element_size(layout->dtype) : 0;
}

// Whether each index leads to the same bytes in both.
bool firt_same_view(const firt_tensor *a, const firt_tensor *b);

// A dense tensor with the shape of `like`.
firt_status firt_create_like(const firt_tensor *like, firt_device device, firt_dtype dtype,
                             firt_stream *stream, firt_tensor **tensor);

// A dense copy on `device`. `copy` may be where `tensor` came from, and is left alone after a failure.
firt_status firt_dense_copy(firt_tensor *tensor, firt_device device, firt_stream *stream, firt_tensor **copy);

// Marks a `firt_tensor *` that is released at the end of its block.
#define FIRT_TEMPORARY __attribute__((cleanup(firt_release_temporary)))
void firt_release_temporary(firt_tensor **tensor);

// The elements of `dtype` in FIRT_WIDE bytes, if every row of every tensor is dense and is a whole number of
// aligned vectors of that many; otherwise 1. NULLs are skipped.
#define FIRT_VECTOR_WIDTH(dtype, ...)                                                                        \
  firt_vector_width(dtype, (const firt_tensor *[]){__VA_ARGS__}, FIRT_COUNT(((const void *[]){__VA_ARGS__})))
int firt_vector_width(firt_dtype dtype, const firt_tensor *const *tensors, int count);

// Walks: orders in which to visit the elements of strided tensors

// For firt_divide(); `value` is positive.
firt_divisor firt_divisor_of(int64_t value);

// Dimensions, innermost first, and joined where they can be. Each axis has the strides of its dimension
// `dims`.
typedef struct firt_axes {
  int count, dims[FIRT_MAX_DIMS];
  int64_t sizes[FIRT_MAX_DIMS];
} firt_axes;

// An axis for each dimension, by rising stride.
firt_axes firt_axes_by_stride(const firt_layout *layout);
// Drops the axes of size 1, and joins each to the one before it if all of `count` lists of strides allow.
firt_axes firt_join_axes(firt_axes axes, const int64_t *const *strides, int count);

// Over the shape of `a`, in the order of its memory, with as few axes as the strides allow. Only the
// strides of `b` are read.
firt_walk firt_walk_of(const firt_layout *a, const firt_layout *b);

// Whether element n is at offset n in both.
bool firt_walk_is_dense(const firt_walk *walk);

// Joins neighbouring elements of `size` bytes into words that are as wide as the strides and both addresses
// allow. The walk then counts words, and their size is returned.
int firt_walk_widen(firt_walk *walk, int size, const void *a, const void *b);

// A call

enum { FIRT_MOST_OPERANDS = 24 };

// How a result may lie relative to an input.
typedef enum firt_overlap { FIRT_APART, FIRT_APART_OR_SAME } firt_overlap;

typedef struct firt_role {
  const char *name; // of an input that results are checked against
  firt_overlap overlap;
  bool is_owned;         // the op releases it, unless it is a result and the op succeeded
  firt_tensor **callers; // where an allocated result was put
} firt_role;

typedef struct firt_op {
  firt_device device;
  firt_stream *stream;
  bool pdl, succeeded;
  int count;
  firt_use uses[FIRT_MOST_OPERANDS];
  firt_role roles[FIRT_MOST_OPERANDS];
} firt_op;

// Checks the stream, and defines the firt_op `op` for the rest of the block. When the block ends, the op's
// scratch is released, and so are the results that it allocated unless firt_op_end() saw a success.
#define FIRT_BEGIN_OP(op, op_device, op_stream, op_pdl)                                                      \
  FIRT_TRY(firt_check_stream(op_stream, op_device));                                                         \
  __attribute__((cleanup(firt_op_leave))) firt_op op;                                                        \
  firt_op_enter(&(op), op_device, op_stream, op_pdl)
void firt_op_enter(firt_op *op, firt_device device, firt_stream *stream, bool pdl);
void firt_op_leave(firt_op *op);

// Declares a tensor that the op's work touches, with `written` as in a firt_use. It skips NULL, and a tensor
// of another device, which only the host reads.
void firt_op_use(firt_op *op, firt_tensor *tensor, int written);
// Declares a tensor that is read, and that the results declared after it are checked against.
void firt_op_input(firt_op *op, const char *name, firt_tensor *tensor, firt_overlap overlap);
// Checks the caller's `*result` as firt_tensor_result() does and against the inputs, or allocates it.
firt_status firt_op_result(firt_op *op, const char *name, const firt_layout *wanted, int written,
                           firt_tensor **result);
// Allocates and declares a dense tensor that lives until the op's work is done.
firt_status firt_op_scratch(firt_op *op, firt_dtype dtype, int64_t count, int written, firt_tensor **scratch);

// Queues `reference(call)` on the CPU, or calls `launch(op, call)` for a GPU.
#define FIRT_DISPATCH_OP(op, call, reference, launch)                                                        \
  ((op)->device == FIRT_CPU ? firt_op_queue_reference(op, reference, call, sizeof *(call)) : launch(op, call))
// Dispatches the op unless all that it writes is empty, and ends it.
#define FIRT_RUN_OP(op, call, reference, launch)                                                             \
  firt_op_end(op, firt_op_is_empty(op) ? FIRT_OK : FIRT_DISPATCH_OP(op, call, reference, launch))

bool firt_op_is_empty(const firt_op *op);
firt_status firt_op_queue_reference(const firt_op *op, firt_host_op *reference, const void *call,
                                    size_t size);
firt_status firt_op_end(firt_op *op, firt_status status); // returns `status`

// A launch

// The stub that compiles a file under kernels/.
#define FIRT_STUB(path) "#include \"" path "\"\n"

// Each block takes the same number of items, and there is at least one item.
typedef struct firt_launch_config {
  const char *stub;
  const void *arguments;
  int64_t items, items_per_block;
  int block_x, block_y; // threads; 0 stands for FIRT_THREADS and for 1
  int shared;           // dynamic, in bytes
} firt_launch_config;

firt_status firt_op_launch(const firt_op *op, const char *kernel, const firt_launch_config *launch);

typedef struct firt_kernel_name {
  char text[128];
} firt_kernel_name;

// Spells an instance of a kernel template.
__attribute__((format(printf, 1, 2))) firt_kernel_name firt_instance(const char *format, ...);

// The log2 of the fewest lanes, a power of two, that cover `count` items at `each` for a lane; at most
// `most`.
enum { FIRT_WARP_BITS = 5, FIRT_WARP = 1 << FIRT_WARP_BITS };
int firt_lane_bits(int64_t count, int64_t each, int most);

#endif
