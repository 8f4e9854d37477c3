// Matrix products. Include firt.h.
#ifndef FIRT_MATMUL_H
#define FIRT_MATMUL_H

#include "firt_core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct firt_matmul_options {
  size_t size;
  firt_tensor *bias;    // [n], of a's dtype or the result's
  firt_dtype out_dtype; // a's or f32; by default that of `*out`, else a's
  bool transpose_b;     // b is [n, k], as weights are stored
  char padding[3];      // never read
  bool no_pdl;
} firt_matmul_options;

// [..., m, k] by [..., k, n], both f16, bf16 or f32, with any strides. Leading dimensions broadcast. Sums are
// kept in f32 or better. The result must lie apart from the inputs. On a GPU, cuBLASLt takes all but products
// of a few rows, and is opened by the first that needs it.
firt_status firt_matmul(firt_tensor *a, firt_tensor *b, const firt_matmul_options *options,
                        firt_stream *stream, firt_tensor **out);

#ifdef __cplusplus
}
#endif
#endif
