// Elements of a dtype that is known only at run time, as doubles. The rules are those of core/dtype.c.
//
// Narrow floats are converted with integer arithmetic and one float64 operation, not with cvt: sm_80 has
// none for FP8, nor from float64 to bf16, and passing through float32 would round twice.
#pragma once

#include "ptx/base.cuh"
#include "shared/arguments.h"

constexpr int DOUBLE_FRACTION_BITS = 52;
constexpr int DOUBLE_BIAS = 1023;
constexpr u64 DOUBLE_INFINITY = 0x7ff0000000000000;
constexpr u64 DOUBLE_NAN = 0x7ff8000000000000;

// The number of the i-th of a thread's FIRT_IN_FLIGHT elements. Neighbouring threads get neighbours.
DEVICE i64 tile_element(int i) { return i64(blockIdx.x) * FIRT_TILE + i * FIRT_THREADS + threadIdx.x; }

DEVICE u64 load_bits(const void *data, i64 index, int size) {
  if (size == 1) return static_cast<const u8 *>(data)[index];
  if (size == 2) return static_cast<const u16 *>(data)[index];
  if (size == 4) return static_cast<const u32 *>(data)[index];
  return static_cast<const u64 *>(data)[index];
}

DEVICE void store_bits(void *data, i64 index, int size, u64 bits) {
  if (size == 1) static_cast<u8 *>(data)[index] = u8(bits);
  if (size == 2) static_cast<u16 *>(data)[index] = u16(bits);
  if (size == 4) static_cast<u32 *>(data)[index] = u32(bits);
  if (size == 8) static_cast<u64 *>(data)[index] = bits;
}

DEVICE double power_of_two(int exponent) {
  return __longlong_as_double(i64(exponent + DOUBLE_BIAS) << DOUBLE_FRACTION_BITS);
}

DEVICE double decode_narrow_float(u32 bits, const firt_format &format) {
  u32 sign = 1u << (8 * format.size - 1), code = bits & ~sign;
  // With its fraction moved to where a double has it, a code is off by the biases alone, subnormal or not.
  double moved = __longlong_as_double(u64(code) << (DOUBLE_FRACTION_BITS - format.fraction_bits));
  u64 magnitude = __double_as_longlong(moved * power_of_two(DOUBLE_BIAS - format.bias));
  if (code > format.largest)
    magnitude = code == format.infinity && code != format.nan ? DOUBLE_INFINITY : DOUBLE_NAN;
  return __longlong_as_double(magnitude | u64((bits & sign) != 0) << 63);
}

DEVICE u32 encode_narrow_float(double x, const firt_format &format) {
  u64 bits = __double_as_longlong(x), magnitude = bits << 1 >> 1;
  int lowest = 1 - format.bias;
  int exponent = min(max(int(magnitude >> DOUBLE_FRACTION_BITS) - DOUBLE_BIAS, lowest), format.bias + 2);
  // This sum's last bit weighs as much as the result's, so the addition does the rounding, and leaves the
  // significand in the low bits. A carry out of it raises the exponent, as it should.
  double sum = fabs(x) + power_of_two(exponent + DOUBLE_FRACTION_BITS - format.fraction_bits);
  u32 code = (u32(exponent - lowest) << format.fraction_bits) + u32(__double_as_longlong(sum));
  if (exponent == format.bias + 2 || code > format.largest) code = format.overflow;
  if (magnitude >= DOUBLE_INFINITY) code = magnitude == DOUBLE_INFINITY ? format.infinity : format.nan;
  return code | u32(bits >> 63) << (8 * format.size - 1);
}

// A double holds every value but the largest i64s. If they are bound for a narrow float, say so.
DEVICE double decode(u64 bits, const firt_format &format, bool for_narrow_float = false) {
  if (format.encoding == FIRT_NARROW_FLOAT) return decode_narrow_float(u32(bits), format);
  if (format.encoding == FIRT_DOUBLE) return __longlong_as_double(bits);
  if (format.encoding == FIRT_TRUTH) return bits != 0;
  i64 integer = format.size == 4 ? int(bits) : i64(bits);
  return for_narrow_float ? firt_integer_for_narrow_float(integer) : double(integer);
}

DEVICE u64 encode(double x, const firt_format &format) {
  if (format.encoding == FIRT_NARROW_FLOAT) return encode_narrow_float(x, format);
  if (format.encoding == FIRT_DOUBLE) return __double_as_longlong(x);
  if (format.encoding == FIRT_TRUTH) return x != 0;
  return x != x ? 0 : min(max(__double2ll_rz(x), format.lowest), format.highest);
}
