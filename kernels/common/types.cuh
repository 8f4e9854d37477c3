// Elements of a dtype that is known at compile time. The rules are those of core/dtype.c: a value is rounded
// once, FP8 keeps finite values finite, and integers saturate, with NaN as 0.
#pragma once

#include "common/format.h"
#include "ptx/formats.cuh"

template <class T>
constexpr bool IS_FLOATING = SAME<T, float> || SAME<T, double>;
constexpr i64 MOST_I64 = 0x7fffffffffffffff;

// Converts to a float that a narrower format can round as it would have rounded `x`: cut, and odd if bits
// were lost.
DEVICE float before_rounding(float x) { return x; }
DEVICE float before_rounding(double x) {
  float cut = __double2float_rz(x);
  return __uint_as_float(__float_as_uint(cut) | (cut != x));
}
template <class Whole>
DEVICE float before_rounding(Whole x) {
  bool is_negative = Whole(-1) < Whole(1) && i64(x) < 0;
  return before_rounding(sizeof x < 8 ? double(x)
                                      : firt_round_to_odd(is_negative ? -u64(x) : u64(x), is_negative));
}

DEVICE i64 truncated(float x) { return x != x ? 0 : __float2ll_rz(x); }
DEVICE i64 truncated(double x) { return x != x ? 0 : __double2ll_rz(x); }
template <class Whole>
DEVICE i64 truncated(Whole x) {
  return x > MOST_I64 ? MOST_I64 : i64(x);
}

// An Element has the Bits that memory holds, and the Value that they are read as. This one is for float,
// double and float2.
template <class Type>
struct Element {
  using Bits = Type;
  using Value = Type;
  static DEVICE Value lowest() { return -infinity(); }
  static DEVICE Value decode(Bits bits) { return bits; }
  template <class Any>
  static DEVICE Bits encode(Any x) {
    return Bits(x);
  }
};

template <class Type>
struct IntegerElement {
  static constexpr bool IS_SIGNED = Type(-1) < Type(1);
  static constexpr i64 HIGHEST = ~0ULL >> (64 - 8 * sizeof(Type) + IS_SIGNED);
  static constexpr i64 LOWEST = IS_SIGNED ? -HIGHEST - 1 : 0;
  using Bits = Type;
  using Value = Type;
  static DEVICE Value lowest() { return LOWEST; }
  static DEVICE Value decode(Bits bits) { return bits; }
  template <class Any>
  static DEVICE Bits encode(Any x) {
    return Bits(min(max(truncated(x), i64(LOWEST)), i64(HIGHEST)));
  }
};

// u64 is the one integer type whose values an i64 cannot carry.
template <>
struct Element<u64> {
  using Bits = u64;
  using Value = u64;
  static DEVICE Value lowest() { return 0; }
  static DEVICE Value decode(Bits bits) { return bits; }
  template <class Any>
  static DEVICE Bits encode(Any x) {
    if constexpr (IS_FLOATING<Any>)
      return x > 0 ? __double2ull_rz(x) : 0;
    else
      return x > 0 ? u64(x) : 0;
  }
};

template <class Format>
struct HalfElement : Element<float> {
  using Bits = u16;
  static DEVICE float decode(Bits bits) { return unpack_pair<Format>(bits).x; }
  template <class Any>
  static DEVICE Bits encode(Any x) {
    return Bits(pack_pair<Format>(before_rounding(x), 0));
  }
  static DEVICE u32 encode_word(const float (&x)[2]) { return pack_pair<Format>(x[0], x[1]); }
};

// The code after LARGEST is infinity or, in e4m3, NaN.
template <class Format, int FRACTION, int BIAS, u32 LARGEST>
struct ByteElement : Element<float> {
  using Bits = u8;
  static DEVICE float decode(Bits bits) {
    return unpack_pair<format::f16>(widen_to_f16<Format, false>(bits).x).x;
  }
  template <class Any>
  static DEVICE Bits encode(Any any) {
    float x = before_rounding(any);
    return Bits(saturated_pair(x, 0) + (fabsf(x) == infinity()));
  }

  // Infinities are rare, so all four share one test.
  static DEVICE u32 encode_word(const float (&x)[4]) {
    u32 bytes = __byte_perm(saturated_pair(x[0], x[1]), saturated_pair(x[2], x[3]), 0x5410);
    if (LIKELY(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))) != infinity()))
      return bytes;
#pragma unroll
    for (int i = 0; i < 4; i++) bytes += u32(fabsf(x[i]) == infinity()) << 8 * i;
    return bytes;
  }

private:
  // Two codes, in which an infinity has become LARGEST.
  static DEVICE u32 saturated_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (SAME<Format, format::e4m3>)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return saturated(low) | saturated(high) << 8;
#endif
  }

  static DEVICE u32 saturated(float x) {
    constexpr int DROPPED = 23 - FRACTION;
    constexpr float STEPS_IN_ONE = 1 << (BIAS - 1 + FRACTION); // of the subnormals
    u32 bits = __float_as_uint(fabsf(x)) - ((127 - BIAS) << 23);
    u32 normal = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    float steps = fabsf(x) * STEPS_IN_ONE;
    u32 code = steps < (1 << FRACTION) ? u32(rintf(steps)) : min(normal, LARGEST);
    return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
  }
};

template <>
struct Element<format::e8m0> : Element<float> {
  using Bits = u8;
  static DEVICE float lowest() { return decode(0); }
  static DEVICE float decode(Bits bits) { return float(firt_decode_exponent(bits)); }
  template <class Any>
  static DEVICE Bits encode(Any x) {
    return Bits(firt_encode_exponent(double(x)));
  }
  static DEVICE u32 encode_word(const float (&x)[4]) {
    return encode(x[0]) | encode(x[1]) << 8 | encode(x[2]) << 16 | u32(encode(x[3])) << 24;
  }
};

template <>
struct Element<bool> {
  using Bits = u8;
  using Value = bool;
  static DEVICE Value lowest() { return false; }
  static DEVICE Value decode(Bits bits) { return bits != 0; }
  template <class Any>
  static DEVICE Bits encode(Any x) {
    return bool(x);
  }
};

// clang-format off
template <> struct Element<format::f16> : HalfElement<format::f16> {};
template <> struct Element<format::bf16> : HalfElement<format::bf16> {};
template <> struct Element<format::e4m3> : ByteElement<format::e4m3, 3, 7, 0x7e> {};
template <> struct Element<format::e5m2> : ByteElement<format::e5m2, 2, 15, 0x7b> {};
template <> struct Element<signed char> : IntegerElement<signed char> {};
template <> struct Element<short> : IntegerElement<short> {};
template <> struct Element<int> : IntegerElement<int> {};
template <> struct Element<i64> : IntegerElement<i64> {};
template <> struct Element<u8> : IntegerElement<u8> {};
template <> struct Element<u16> : IntegerElement<u16> {};
template <> struct Element<u32> : IntegerElement<u32> {};
// clang-format on

template <class Type>
DEVICE float read_float(const char *address) {
  return Element<Type>::decode(*reinterpret_cast<const typename Element<Type>::Bits *>(address));
}
