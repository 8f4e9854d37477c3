// LSEs from (max, sum) pairs.
//
// A block takes one tile of rows, straight from global memory through registers. A thread starts all of its
// loads before its first store. In a dense tile they are 16 bytes each, at fixed distances from one
// address; any other tile, the last of a dense tensor included, follows the walk.
#pragma once

#include "ptx/base.cuh"
#include "shared/arguments.h"

DEVICE float lse_of(float maximum, float sum, const firt_md_arguments &arguments) {
  return fmaf(maximum, arguments.max_scale, log2_approx(sum) * arguments.log2_scale);
}

DEVICE void reduce_wide_tile(const firt_md_arguments &arguments) {
  i64 first = i64(blockIdx.x) * FIRT_TILE + threadIdx.x;
  const float4 *from = reinterpret_cast<const float4 *>(arguments.md) + first;
  float2 *to = reinterpret_cast<float2 *>(arguments.lse) + first;
  float4 pairs[FIRT_IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++) pairs[i] = from[i * FIRT_THREADS];
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++)
    to[i * FIRT_THREADS] =
        float2{lse_of(pairs[i].x, pairs[i].y, arguments), lse_of(pairs[i].z, pairs[i].w, arguments)};
}

// FIRT_IN_FLIGHT rows, a block's width apart.
DEVICE void reduce_strided_rows(const firt_md_arguments &arguments, i64 first) {
  float2 pairs[FIRT_IN_FLIGHT];
  i64 places[FIRT_IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++) {
    i64 row = first + i * FIRT_THREADS;
    if (row >= arguments.walk.count) break;
    firt_offsets at = firt_walk_to(&arguments.walk, row);
    places[i] = at.a;
    pairs[i] = float2{arguments.md[at.b], arguments.md[at.b + arguments.to_sum]};
  }
#pragma unroll
  for (int i = 0; i < FIRT_IN_FLIGHT; i++)
    if (first + i * FIRT_THREADS < arguments.walk.count)
      arguments.lse[places[i]] = lse_of(pairs[i].x, pairs[i].y, arguments);
}

extern "C" __global__ void __launch_bounds__(FIRT_THREADS)
    lse_from_md(const __grid_constant__ firt_md_arguments arguments) {
  wait_for_predecessor();
  release_successor();
  if (blockIdx.x < arguments.wide_tiles) return reduce_wide_tile(arguments);
#pragma unroll 1
  for (int row = threadIdx.x; row < FIRT_MD_TILE; row += FIRT_TILE)
    reduce_strided_rows(arguments, i64(blockIdx.x) * FIRT_MD_TILE + row);
}
