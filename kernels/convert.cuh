// Strided copies from any dtype to any other.
//
// A thread loads the bits of a few elements, then turns each into a double and that into the new dtype.
// Branches on the dtypes go the same way in every thread, and cost far less than a compile for each pair.
#pragma once

#include "element.cuh"

extern "C" __global__
__launch_bounds__(FIRT_THREADS) void convert(const __grid_constant__ firt_convert_arguments arguments) {
  const firt_format &to = arguments.to_format, &from = arguments.from_format;
  u64 bits[FIRT_IN_FLIGHT];
  i64 places[FIRT_IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++) {
    firt_offsets at = firt_walk_to(&arguments.walk, min(tile_element(i), arguments.walk.count - 1));
    places[i] = at.a;
    bits[i] = load_bits(arguments.from, at.b, from.size);
  }
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++) {
    u64 converted = encode(decode(bits[i], from, to.encoding == FIRT_NARROW_FLOAT), to);
    if (tile_element(i) < arguments.walk.count) store_bits(arguments.to, places[i], to.size, converted);
  }
}
