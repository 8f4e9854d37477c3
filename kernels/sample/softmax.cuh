// Softmax and logsumexp, by the online softmax. A block takes a row, and its warps
// stream segments of it through registers. Each thread keeps a running maximum and sum, which the block then
// reduces through shared memory. Softmax reads the row again, mostly from cache.
#pragma once
#include "sample/row.cuh"

// The sum of exp(x - shift()). A NaN is carried by the sum alone.
struct OnlineSoftmax {
  float row_max = -infinity(), row_sum = 0;

  DEVICE float shift() const { return fabsf(row_max) == infinity() ? 0 : row_max; }
  DEVICE float term(float x) const { return exp2_approx((x - shift()) * LOG2_E); }

  DEVICE void raise_to(float x) {
    float before = row_max;
    row_max = fmaxf(row_max, x);
    row_sum *= term(before);
  }

  template <class Format>
  DEVICE void add(const Fragment<Format> &fragment) {
    float most = fragment[0], terms = 0;
#pragma unroll
    for (int i = 1; i < FRAGMENT; i++) most = fmaxf(most, fragment[i]);
    raise_to(most);
#pragma unroll
    for (int i = 0; i < FRAGMENT; i++) terms += term(fragment[i]);
    row_sum += terms;
  }
};

// Calls `use` for each of the warp's segments, with the next one's loads in flight.
template <class Format, class Use>
DEVICE void for_own_segments(const Row<Format> &row, Use use) {
  int warps = blockDim.x / WARP;
  Fragment<Format> ahead = row.load(own_warp());
  for (i64 segment = own_warp(); segment * FIRT_SEGMENT < row.length; segment += warps) {
    Fragment<Format> fragment = ahead;
    if ((segment + warps) * FIRT_SEGMENT < row.length) ahead = row.load(segment + warps);
    use(segment, fragment);
  }
}

template <class Format>
DEVICE OnlineSoftmax online_softmax(const Row<Format> &row) {
  __shared__ float maxima[WARP], sums[WARP];
  OnlineSoftmax all;
  for_own_segments(row, [&](i64, const Fragment<Format> &fragment) { all.add(fragment); });
  all.raise_to(block_reduce<Max>(all.row_max, maxima));
  all.row_sum = block_reduce<Add>(all.row_sum, sums);
  return all;
}

template <class Format>
__global__ void __launch_bounds__(1024) logsumexp(const __grid_constant__ firt_softmax_arguments arguments) {
  wait_for_predecessor();
  release_successor();
  for (i64 index = blockIdx.x; index < arguments.rows.count; index += gridDim.x) {
    firt_offsets at = firt_walk_to(&arguments.rows, index);
    OnlineSoftmax all = online_softmax(Row<Format>(arguments.x, at.a, arguments.length, arguments.stride));
    if (threadIdx.x == 0)
      ((float *)arguments.out)[at.b] = (all.shift() + logf(all.row_sum)) * arguments.log_scale;
  }
}

template <class In, class Out>
__global__ void __launch_bounds__(1024) softmax(const __grid_constant__ firt_softmax_arguments arguments) {
  wait_for_predecessor();
  release_successor();
  for (i64 index = blockIdx.x; index < arguments.rows.count; index += gridDim.x) {
    firt_offsets at = firt_walk_to(&arguments.rows, index);
    Row<In> x(arguments.x, at.a, arguments.length, arguments.stride);
    Row<Out> out(arguments.out, at.b, arguments.length, arguments.out_stride);
    OnlineSoftmax all = online_softmax(x);
    float scale = all.row_sum == 0            ? 0
                  : all.row_sum == infinity() ? __int_as_float(0x7fffffff)
                                              : 1 / all.row_sum;
    for_own_segments(x, [&](i64 segment, const Fragment<In> &fragment) {
      float shares[FRAGMENT];
#pragma unroll
      for (int i = 0; i < FRAGMENT; i++) shares[i] = all.term(fragment[i]) * scale;
#pragma unroll
      for (int i = 0; i < FRAGMENT; i += out.CHUNK)
        out.store_chunk(segment * FIRT_SEGMENT + fragment.place(i), shares + i);
    });
  }
}
