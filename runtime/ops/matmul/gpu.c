#include "ops/matmul/product.h"
#include "ops/op.h"

firt_status firt_product_on_gpu(const firt_product *product, firt_stream *stream) {
  (void)product, (void)stream;
  return firt_fail(FIRT_UNSUPPORTED, "products run only on the CPU so far");
}
