// Strided copies and fills that keep every bit.
//
// A thread loads a few words into registers, then stores them. The host has made the words as wide as the
// strides allow, and ordered the walk so that neighbouring threads write neighbouring words.
#pragma once

#include "element.cuh"

template <typename Word>
DEVICE void move_tile(const firt_move_arguments &arguments, Word pattern) {
  Word words[FIRT_IN_FLIGHT];
  i64 places[FIRT_IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++) {
    firt_offsets at = firt_walk_to(&arguments.walk, min(tile_element(i), arguments.walk.count - 1));
    places[i] = at.a;
    words[i] = arguments.from ? static_cast<const Word *>(arguments.from)[at.b] : pattern;
  }
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++)
    if (tile_element(i) < arguments.walk.count) static_cast<Word *>(arguments.to)[places[i]] = words[i];
}

extern "C" __global__
__launch_bounds__(FIRT_THREADS) void move(const __grid_constant__ firt_move_arguments arguments) {
  const u32 *pattern = arguments.pattern;
  switch (arguments.word) {
  case 1: return move_tile(arguments, u8(pattern[0]));
  case 2: return move_tile(arguments, u16(pattern[0]));
  case 4: return move_tile(arguments, pattern[0]);
  case 8: return move_tile(arguments, uint2{pattern[0], pattern[1]});
  default: return move_tile(arguments, uint4{pattern[0], pattern[1], pattern[2], pattern[3]});
  }
}
