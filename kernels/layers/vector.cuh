// WIDTH neighbouring elements as they are in memory, held in registers and converted a word at a time.
#pragma once

#include "layers/arguments.h"
#include "map/types.cuh"

// Two FP8 codes, in which an infinity has become the largest finite value.
template <class Format>
DEVICE u32 pack_saturated(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  if constexpr (SAME<Format, format::e4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return Element<Format>::saturated(low) | Element<Format>::saturated(high) << 8;
#endif
}

// An infinity's code follows the largest finite one. They are rare, so all four share one test.
template <class Format>
DEVICE u32 pack_bytes(const float *x) {
  u32 bytes = __byte_perm(pack_saturated<Format>(x[0], x[1]), pack_saturated<Format>(x[2], x[3]), 0x5410);
  if (LIKELY(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))) != infinity()))
    return bytes;
#pragma unroll
  for (int i = 0; i < 4; i++) bytes += u32(fabsf(x[i]) == infinity()) << 8 * i;
  return bytes;
}

// WIDTH is 1, or fills whole words. FP8 can only be written.
template <class Type, int WIDTH>
struct Vector {
  using Bits = typename Element<Type>::Bits;
  static constexpr int BYTES = WIDTH * sizeof(Bits), WORDS = (BYTES + 3) / 4, PER_WORD = WIDTH / WORDS;
  using Transfer = typename Access<(BYTES < FIRT_WIDE ? BYTES : FIRT_WIDE)>::Word;
  static constexpr int TRANSFERS = BYTES / sizeof(Transfer);

  u32 words[WORDS] = {};

  DEVICE void load(const void *address) {
    auto *from = static_cast<const Transfer *>(address);
#pragma unroll
    for (int i = 0; i < TRANSFERS; i++) {
      Transfer transfer = from[i];
      if constexpr (WIDTH == 1)
        words[0] = transfer;
      else
        memcpy(words + i * WORDS / TRANSFERS, &transfer, sizeof transfer);
    }
  }

  DEVICE void store(void *address) const {
    auto *to = static_cast<Transfer *>(address);
#pragma unroll
    for (int i = 0; i < TRANSFERS; i++) {
      Transfer transfer;
      memcpy(&transfer, words + i * WORDS / TRANSFERS, sizeof transfer);
      to[i] = transfer;
    }
  }

  DEVICE float operator[](int i) const {
    if constexpr (SAME<Type, float>) {
      return __uint_as_float(words[i]);
    } else {
      float2 pair = unpack_pair<Type>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  // Keeps the compiler from holding the floats of an earlier use, which take twice the registers.
  DEVICE Vector pinned() const {
    Vector same;
#pragma unroll
    for (int i = 0; i < WORDS; i++) same.words[i] = ::pinned(words[i]);
    return same;
  }

  // Of `value_at(i)`, each rounded once.
  template <class ValueAt>
  static DEVICE Vector of(ValueAt value_at) {
    Vector vector;
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      float x[PER_WORD];
#pragma unroll
      for (int i = 0; i < PER_WORD; i++) x[i] = value_at(word * PER_WORD + i);
      if constexpr (SAME<Type, float>)
        vector.words[word] = __float_as_uint(x[0]);
      else if constexpr (PER_WORD == 1)
        vector.words[word] = Element<Type>::encode(x[0]);
      else if constexpr (PER_WORD == 2)
        vector.words[word] = pack_pair<Type>(x[0], x[1]);
      else
        vector.words[word] = pack_bytes<Type>(x);
    }
    return vector;
  }
};
