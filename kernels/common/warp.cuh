// Reductions and scans across the lanes of a warp, and across warps. Every lane must take part.
#pragma once

#include "ptx/base.cuh"

DEVICE int lane_index() { return threadIdx.x % WARP; }

// Tells the compiler that a warp agrees on a value, which keeps what depends on it in uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / WARP); }

struct Add {
  static DEVICE float neutral() { return 0; }
  static DEVICE float of(float a, float b) { return a + b; }
};

struct Max {
  static DEVICE float neutral() { return -infinity(); }
  static DEVICE float of(float a, float b) { return fmaxf(a, b); }
};

// Reduces over each run of `lanes` lanes, a power of two. They all get the same bits.
template <class Reduction>
DEVICE float warp_reduce(float x, int lanes = WARP) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2)
    if (distance < lanes) x = Reduction::of(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Reduces over a block's threads along x: a power of two within a warp, or whole warps. `slots` is shared
// memory for each warp of the block, and may be used again after the block's next barrier.
template <class Reduction>
DEVICE float block_reduce(float x, float *slots) {
  x = warp_reduce<Reduction>(x, blockDim.x);
  if (blockDim.x <= WARP) return x;
  u32 warps = blockDim.x / WARP, lane = lane_index();
  float *own = slots + threadIdx.y * warps;
  if (lane == 0) own[threadIdx.x / WARP] = x;
  __syncthreads();
  return warp_reduce<Reduction>(lane < warps ? own[lane] : Reduction::neutral());
}

// The sum of this lane's value and those of the lanes before it.
template <class Integer>
DEVICE Integer scan_warp(Integer value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    Integer earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}
