// Tensors: strided views of counted storage.
#ifndef FIRT_CORE_TENSOR_H
#define FIRT_CORE_TENSOR_H

#include "core/object.h"

// Far beyond any memory, and small enough that sums of byte offsets cannot overflow.
#define FIRT_MOST_BYTES (INT64_C(1) << 56)

typedef struct firt_storage firt_storage;

struct firt_tensor {
  firt_object object;
  firt_storage *storage;
  char *data; // the first element; the library's own storage is aligned to 256 bytes
  firt_layout layout;
};

typedef struct firt_shape_text {
  char text[24 * FIRT_MAX_DIMS];
} firt_shape_text;

// "[2, 3]", for messages.
firt_shape_text firt_format_shape(int dims, const int64_t *shape);

// Checks a shape and fills in the strides of a dense tensor.
firt_status firt_dense_layout(firt_device device, firt_dtype dtype, int dims, const int64_t *shape,
                              firt_layout *layout);
// A tensor on the storage of `tensor`, from its byte `offset`. The layout is not checked.
firt_status firt_tensor_alias(firt_tensor *tensor, int64_t offset, const firt_layout *layout,
                              firt_tensor **view);

// Refuses a bad handle, read-only memory, and strides by which two indices lead to one element.
firt_status firt_check_writable(const char *name, const firt_tensor *tensor);

bool firt_tensor_is_withdrawn(const firt_tensor *tensor);
bool firt_tensor_is_dense(const firt_tensor *tensor);
// Whether two indices may lead to one element.
bool firt_layout_repeats(const firt_layout *layout);
// Whether an element of one is an element of the other. Disjoint slices of one tensor do not overlap.
bool firt_tensors_overlap(const firt_tensor *a, const firt_tensor *b);

// `count` elements of `dtype`, from byte `offset` of a dense tensor.
firt_status firt_tensor_reinterpret(firt_tensor *tensor, int64_t offset, firt_dtype dtype, int64_t count,
                                    firt_tensor **view);

// Checks that an op's destination `*result` is writable and has the device, dtype and shape of `wanted`,
// or allocates it.
firt_status firt_tensor_result(const char *name, const firt_layout *wanted, firt_stream *stream,
                               firt_tensor **result);

// From now on each use of this tensor's memory waits for the previous one, whatever their streams, and
// in graph replays too. It is for workspaces.
void firt_tensor_serialize(firt_tensor *tensor);

#endif
