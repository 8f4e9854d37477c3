// Products of a few rows, as decode has them, by a kernel of our own.
#ifndef FIRT_OPS_MATMUL_GEMV_H
#define FIRT_OPS_MATMUL_GEMV_H

#include "ops/op.h"

typedef struct firt_product {
  firt_tensor *a, *b, *bias, *out; // [m, k]; [k, n] or [n, k]; [n] or NULL; [m, n]
  bool transpose_b;
  int64_t m, n, k;
} firt_product;

// Whether the kernel takes this product of single matrices.
bool firt_is_gemv(const firt_product *product);
firt_status firt_launch_gemv(const firt_op *op, const firt_product *product);

#endif
