#include "ops/floats.h"

#include "ops/op.h"

firt_status firt_check_float_input(const char *name, const firt_tensor *input) {
  FIRT_TRY(firt_check_handle(name, input, FIRT_TENSOR));
  firt_dtype dtype = input->layout.dtype;
  if (dtype == FIRT_F16 || dtype == FIRT_BF16 || dtype == FIRT_F32) return FIRT_OK;
  return firt_refuse("%s is %s, but must be f16, bf16 or f32", name, firt_dtype_name(dtype));
}

firt_status firt_choose_out_dtype(const char *name, const firt_tensor *input, const firt_tensor *out,
                                  firt_dtype *dtype) {
  FIRT_TRY(firt_check_optional("out", out, FIRT_TENSOR));
  const char *source = *dtype ? "out_dtype" : "out";
  if (!*dtype) *dtype = (out ? out : input)->layout.dtype;
  if (*dtype == input->layout.dtype || *dtype == FIRT_F32) return FIRT_OK;
  return firt_refuse("%s is %s, but must be f32 or the dtype of %s, which is %s", source,
                     firt_dtype_name(*dtype), name, firt_dtype_name(input->layout.dtype));
}
