// A row of logits, which warps read a segment at a time: 16 bytes to a load where memory allows, and else
// element by element. Either way a lane gets the same elements, so results do not depend on the layout.
#pragma once
#include "ptx/formats.cuh"
#include "sample/rules.h"

using format::bf16;
using format::f16;
struct f32 {
  static constexpr int BYTES = 4;
};

constexpr int PORTION = FIRT_SEGMENT / WARP; // a lane's elements of a segment

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }

template <class Format>
struct Portion {
  static constexpr int PIECE = 16 / Format::BYTES, PIECES = PORTION / PIECE;
  uint4 pieces[PIECES];

  // Where element i is in the segment.
  static DEVICE int place(int i) { return (i / PIECE * WARP + lane_index()) * PIECE + i % PIECE; }

  DEVICE float operator[](int i) const {
    const uint4 &piece = pieces[i / PIECE];
    const u32 words[] = {piece.x, piece.y, piece.z, piece.w};
    if constexpr (SAME<Format, f32>) {
      return __uint_as_float(words[i % PIECE]);
    } else {
      float2 pair = unpack_pair<Format>(words[i % PIECE / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

template <class Format>
struct Row {
  static constexpr int PIECE = Portion<Format>::PIECE;
  static constexpr u32 MINUS_INFINITY = SAME<Format, f32> ? 0xff800000 : SAME<Format, f16> ? 0xfc00 : 0xff80;
  char *data;
  i64 length, stride;

  DEVICE Row(const void *base, i64 first, i64 length, i64 stride)
      : data((char *)base + first * Format::BYTES), length(length), stride(stride) {}

  DEVICE bool has_piece_at(i64 index) const {
    return stride == 1 && u64(data) % sizeof(uint4) == 0 && index + PIECE <= length;
  }

  // Past its end, a row holds -inf.
  DEVICE u32 bits_at(i64 index) const {
    if (index >= length) return MINUS_INFINITY;
    return SAME<Format, f32> ? ((const u32 *)data)[index * stride] : ((const u16 *)data)[index * stride];
  }

  DEVICE float operator[](i64 index) const {
    if constexpr (SAME<Format, f32>)
      return __uint_as_float(bits_at(index));
    else
      return unpack_pair<Format>(bits_at(index)).x;
  }

  DEVICE uint4 load_piece(i64 index) const {
    if (LIKELY(has_piece_at(index))) return *(const uint4 *)(data + index * Format::BYTES);
    auto word = [&](int i) {
      return SAME<Format, f32> ? bits_at(index + i)
                               : bits_at(index + 2 * i) | bits_at(index + 2 * i + 1) << 16;
    };
    return {word(0), word(1), word(2), word(3)};
  }

  DEVICE Portion<Format> load(i64 segment) const {
    Portion<Format> portion;
#pragma unroll
    for (int i = 0; i < PORTION; i += PIECE)
      portion.pieces[i / PIECE] = load_piece(segment * FIRT_SEGMENT + portion.place(i));
    return portion;
  }

  DEVICE void store_piece(i64 index, const float *values) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (SAME<Format, f32>)
        words[i] = __float_as_uint(values[i]);
      else
        words[i] = pack_pair<Format>(values[2 * i], values[2 * i + 1]);
    }
    if (LIKELY(has_piece_at(index))) {
      *(uint4 *)(data + index * Format::BYTES) = {words[0], words[1], words[2], words[3]};
      return;
    }
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
      if (index + i >= length) break;
      if constexpr (SAME<Format, f32>)
        ((u32 *)data)[(index + i) * stride] = words[i];
      else
        ((u16 *)data)[(index + i) * stride] = u16(words[i / 2] >> i % 2 * 16);
    }
  }
};
