// The dtypes of ops that compute in f32.
#ifndef FIRT_OPS_FLOATS_H
#define FIRT_OPS_FLOATS_H

#include "firt.h"

// Refuses a bad handle, and any dtype but f16, bf16 and f32.
firt_status firt_check_float_input(const char *name, const firt_tensor *input);
// A result has the dtype of `input`, or f32. If `*dtype` is 0 it is set, by `out` if there is one.
firt_status firt_choose_out_dtype(const char *name, const firt_tensor *input, const firt_tensor *out,
                                  firt_dtype *dtype);

#endif
