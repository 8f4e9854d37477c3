// A row of logits, which warps read a segment at a time: 16 bytes to a load where memory allows, and else
// element by element. Either way a lane gets the same elements, so results do not depend on the layout.
#pragma once
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "sample/rules.h"

using format::bf16;
using format::f16;
using f32 = float;

constexpr int FRAGMENT = FIRT_SEGMENT / WARP; // a lane's elements of a segment

DEVICE int own_warp() { return threadIdx.x / WARP; } // without the shuffle of warp_index()

template <class Format>
struct Fragment {
  static constexpr int CHUNK = WIDEST<Format>;
  Vector<Format, CHUNK> chunks[FRAGMENT / CHUNK];

  // Where element i is in the segment.
  static DEVICE int place(int i) { return (i / CHUNK * WARP + lane_index()) * CHUNK + i % CHUNK; }

  DEVICE float operator[](int i) const { return chunks[i / CHUNK][i % CHUNK]; }
};

template <class Format>
struct Row {
  static constexpr int CHUNK = Fragment<Format>::CHUNK;
  using Chunk = Vector<Format, CHUNK>;
  using Bits = typename Chunk::Bits;
  static constexpr u32 MINUS_INFINITY = SAME<Format, f16> ? 0xfc00 : SAME<Format, bf16> ? 0xff80 : 0xff800000;

  char *data;
  i64 length, stride;

  DEVICE Row(const void *base, i64 first, i64 length, i64 stride)
      : data((char *)base + first * sizeof(Bits)), length(length), stride(stride) {}

  DEVICE bool has_chunk_at(i64 index) const {
    return stride == 1 && u64(data) % FIRT_WIDE == 0 && index + CHUNK <= length;
  }

  // Past its end, a row holds -inf.
  DEVICE Vector<Format, 1> element(i64 index) const {
    Vector<Format, 1> one = {MINUS_INFINITY};
    if (index < length) one.load((const Bits *)data + index * stride);
    return one;
  }

  DEVICE float operator[](i64 index) const { return element(index)[0]; }

  DEVICE Chunk load_chunk(i64 index) const {
    if (!LIKELY(has_chunk_at(index)))
      return Chunk::of_bits([&](int i) { return element(index + i).bits(0); });
    Chunk chunk;
    chunk.load(data + index * sizeof(Bits));
    return chunk;
  }

  DEVICE Fragment<Format> load(i64 segment) const {
    Fragment<Format> fragment;
#pragma unroll
    for (int i = 0; i < FRAGMENT; i += CHUNK)
      fragment.chunks[i / CHUNK] = load_chunk(segment * FIRT_SEGMENT + fragment.place(i));
    return fragment;
  }

  DEVICE void store_chunk(i64 index, const float *values) const {
    Chunk chunk = Chunk::of([&](int i) { return values[i]; });
    if (LIKELY(has_chunk_at(index))) return chunk.store(data + index * sizeof(Bits));
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      if (index + i >= length) break;
      ((Bits *)data)[(index + i) * stride] = chunk.bits(i);
    }
  }
};
