// A cuBLASLt for FIRT_CUBLASLT to name. It computes nothing, and tells on stderr which handle each call uses.
#include "ops/matmul/cublaslt.h"

#include <stdio.h>

#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define DECLARE(name, ...) unsigned name(__VA_ARGS__);
FIRT_LT_FUNCTIONS(DECLARE)
const char *cublasLtGetStatusString(unsigned status);

struct firt_lt_context {
  int number;
};

// NOLINTBEGIN(misc-unused-parameters)
unsigned cublasLtCreate(firt_lt_handle *handle) {
  enum { MOST_HANDLES = 16 };
  static struct firt_lt_context handles[MOST_HANDLES];
  static int count;
  if (count == MOST_HANDLES) return FIRT_CUBLAS_STATUS_ALLOC_FAILED;
  *handle = &handles[count++];
  (*handle)->number = count;
  return 0;
}

unsigned cublasLtMatmulAlgoGetHeuristic(firt_lt_handle handle, firt_lt_operation operation, firt_lt_layout a,
                                        firt_lt_layout b, firt_lt_layout c, firt_lt_layout d,
                                        firt_lt_preference preference, int wanted, firt_lt_choice *choice,
                                        int *found) {
  (void)fprintf(stderr, "choose %d\n", handle->number);
  *choice = (firt_lt_choice){0};
  *found = 1;
  return 0;
}

unsigned cublasLtMatmul(firt_lt_handle handle, firt_lt_operation operation, const void *alpha, const void *a,
                        firt_lt_layout a_layout, const void *b, firt_lt_layout b_layout, const void *beta,
                        const void *c, firt_lt_layout c_layout, void *d, firt_lt_layout d_layout,
                        const firt_lt_algorithm *algorithm, void *workspace, size_t bytes, CUstream stream) {
  (void)fprintf(stderr, "multiply %d\n", handle->number);
  return 0;
}

#define SUCCEEDS(name, ...)                                                                                  \
  unsigned name(__VA_ARGS__) { return 0; }
SUCCEEDS(cublasLtMatmulDescCreate, firt_lt_operation *made, unsigned compute_type, unsigned scale_type)
SUCCEEDS(cublasLtMatmulDescSetAttribute, firt_lt_operation of, unsigned which, const void *value, size_t size)
SUCCEEDS(cublasLtMatmulDescDestroy, firt_lt_operation operation)
SUCCEEDS(cublasLtMatrixLayoutCreate, firt_lt_layout *made, unsigned type, uint64_t rows, uint64_t columns,
         int64_t leading)
SUCCEEDS(cublasLtMatrixLayoutDestroy, firt_lt_layout layout)
SUCCEEDS(cublasLtMatmulPreferenceCreate, firt_lt_preference *made)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute, firt_lt_preference of, unsigned which, const void *value,
         size_t size)
SUCCEEDS(cublasLtMatmulPreferenceDestroy, firt_lt_preference preference)

const char *cublasLtGetStatusString(unsigned status) { return "too many handles"; }
// NOLINTEND(misc-unused-parameters)
