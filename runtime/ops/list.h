// Lists of indices or numbers, which are on the CPU or on the device of the tensor that they go with.
#ifndef FIRT_OPS_LIST_H
#define FIRT_OPS_LIST_H

#include "common/table.h"
#include "ops/op.h"

typedef enum firt_list_kind {
  FIRT_INDICES,   // i32 or i64
  FIRT_POSITIONS, // likewise, and may also have the rows of M-RoPE
  FIRT_NUMBERS,   // f32 or f64
} firt_list_kind;

firt_status firt_check_list(firt_named list, firt_list_kind kind, firt_named user);
int64_t firt_index_at(const firt_tensor *indices, int64_t i); // of two dimensions, in row-major order
firt_table firt_table_of(const firt_tensor *list); // which may be NULL; two dimensions are transposed
// Undoes that, so that a matrix's rows come first.
static inline firt_table firt_by_rows(firt_table t) {
  return (firt_table){t.data, t.along, t.step, t.width, t.count, t.wide};
}

// Copies a list that is not empty from host memory to the op's scratch. In a capture the copy is made at
// once, outside the graph.
firt_status firt_upload_list(firt_op *op, const void *data, const firt_layout *layout, firt_table *table);
// Points `table` at the list, or at an upload of it if it is on the CPU. For NULL it leaves `table` alone.
firt_status firt_list_for_kernel(firt_op *op, const firt_tensor *list, firt_table *table);

#endif
