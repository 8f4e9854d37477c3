// A checked matrix product, and the two ways to compute it.
#ifndef FIRT_OPS_MATMUL_PRODUCT_H
#define FIRT_OPS_MATMUL_PRODUCT_H

#include "firt.h"

// Neither m nor n is 0.
typedef struct firt_product {
  firt_tensor *a, *b, *bias, *out; // [m, k]; [k, n] or [n, k]; [n] or NULL; [m, n]
  bool transpose_b;
  int64_t m, n, k;
} firt_product;

firt_status firt_product_reference(const void *product);
firt_status firt_product_on_gpu(const firt_product *product, firt_stream *stream);

#endif
