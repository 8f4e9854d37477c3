#include "ops/element.h"

#include <string.h>

#include "core/dtype.h"

static const firt_format formats[] = {
    // encoding, size, fraction bits, bias, then the codes: largest, overflow, infinity, NaN
    [FIRT_F16] = {FIRT_NARROW_FLOAT, 2, 10, 15, 0x7bff, 0x7c00, 0x7c00, .nan = 0x7e00},
    [FIRT_BF16] = {FIRT_NARROW_FLOAT, 2, 7, 127, 0x7f7f, 0x7f80, 0x7f80, .nan = 0x7fc0},
    [FIRT_F32] = {FIRT_NARROW_FLOAT, 4, 23, 127, 0x7f7fffff, 0x7f800000, 0x7f800000, .nan = 0x7fc00000},
    [FIRT_E4M3] = {FIRT_NARROW_FLOAT, 1, 3, 7, 0x7e, 0x7e, 0x7f, .nan = 0x7f},
    [FIRT_E5M2] = {FIRT_NARROW_FLOAT, 1, 2, 15, 0x7b, 0x7b, 0x7c, .nan = 0x7e},
    [FIRT_F64] = {FIRT_DOUBLE, .size = 8},
    [FIRT_I32] = {FIRT_INTEGER, .size = 4, .lowest = INT32_MIN, .highest = INT32_MAX},
    [FIRT_I64] = {FIRT_INTEGER, .size = 8, .lowest = INT64_MIN, .highest = INT64_MAX},
    [FIRT_U8] = {FIRT_INTEGER, .size = 1, .lowest = 0, .highest = UINT8_MAX},
    [FIRT_BOOL] = {FIRT_TRUTH, .size = 1},
};

const firt_format *firt_format_of(firt_dtype dtype) { return &formats[dtype]; }

void firt_convert_element(firt_dtype to_dtype, void *to, firt_dtype from_dtype, const void *from) {
  if (to_dtype == from_dtype) {
    memcpy(to, from, (size_t)formats[to_dtype].size);
  } else if (from_dtype == FIRT_I64 && formats[to_dtype].encoding == FIRT_NARROW_FLOAT) {
    int64_t integer = 0;
    memcpy(&integer, from, sizeof integer);
    firt_store(to_dtype, to, 0, firt_integer_for_narrow_float(integer));
  } else {
    firt_store(to_dtype, to, 0, firt_load(from_dtype, from, 0));
  }
}
