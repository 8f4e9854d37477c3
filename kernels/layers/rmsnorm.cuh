// The root-mean-square norm of each row, after an optional residual add.
//
// The threads along x share a row: a power of two within a warp, or whole warps. Each asks for HELD vectors of
// the row and of the weights at once and keeps them in registers, so a row costs one trip to memory. Only what
// is beyond the reach of a full block is read twice. Shared memory holds one sum for each warp. A vector is read
// and written by the same thread, so the result may replace x.
#pragma once

#include "layers/vector.cuh"

// Over `lanes` neighbouring threads of a warp, which all get the same bits.
DEVICE float sum_in_warp(float x, int lanes) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2)
    if (distance < lanes) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

DEVICE float sum_in_row(float x) {
  __shared__ float sums[FIRT_MOST_NORM_THREADS / WARP];
  x = sum_in_warp(x, blockDim.x);
  if (blockDim.x <= WARP) return x;
  u32 warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
  float *of_row = sums + threadIdx.y * warps;
  if (lane == 0) of_row[threadIdx.x / WARP] = x;
  __syncthreads();
  return sum_in_warp(lane < warps ? of_row[lane] : 0, WARP);
}

template <class Type, class Weight, int WIDTH>
struct NormRow {
  using Values = Vector<Type, WIDTH>;
  using Weights = Vector<Weight, WIDTH>;

  const firt_norm_arguments &arguments;
  typename Values::Bits *starts[FIRT_NORM_TENSORS];
  i64 channels; // 0 past the last row

  DEVICE explicit NormRow(const firt_norm_arguments &arguments) : arguments(arguments) {
    i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
    channels = row < arguments.rows ? arguments.channels : 0;
#pragma unroll
    for (int i = 0; i < FIRT_NORM_TENSORS; i++)
      starts[i] = static_cast<typename Values::Bits *>(arguments.tensors[i].data);
    int axis = 0;
    auto step = [&](i64 position) {
#pragma unroll
      for (int i = 0; i < FIRT_NORM_TENSORS; i++) starts[i] += position * arguments.tensors[i].strides[axis];
    };
#pragma unroll 1
    for (; axis + 1 < arguments.dims; axis++) {
      i64 outer = firt_divide(row, &arguments.sizes[axis]);
      step(row - outer * arguments.sizes[axis].value);
      row = outer;
    }
    step(row);
  }

  DEVICE Values load(int tensor, i64 channel) const {
    Values values;
    if (channel < channels)
      values.load(starts[tensor], offset_in_row<WIDTH>(channel, arguments.tensors[tensor].channel));
    return values;
  }

  DEVICE Weights load_weights(i64 channel) const {
    Weights weights;
    if (channel < channels) weights.load(arguments.weight, offset_in_row<WIDTH>(channel, arguments.weight_stride));
    return weights;
  }

  DEVICE void store(int tensor, i64 channel, const Values &values) const {
    if (channel < channels)
      values.store(starts[tensor], offset_in_row<WIDTH>(channel, arguments.tensors[tensor].channel));
  }

  DEVICE Values add_to_residual(i64 channel, const Values &x, const Values &residual) const {
    Values sums = Values::of([&](int i) { return x[i] + residual[i]; });
    store(FIRT_NORM_RESIDUAL, channel, sums);
    return sums;
  }

  static DEVICE float squares_of(const Values &x) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) squares += x[i] * x[i];
    return squares;
  }

  DEVICE void store_result(i64 channel, const Values &x, const Weights &weights, float scale) const {
    store(FIRT_NORM_OUT, channel,
          Values::of([&](int i) { return x[i] * scale * (weights[i] + arguments.weight_offset); }));
  }
};

template <class Type, class Weight, int WIDTH, int HELD, bool ADDS>
__global__ void __launch_bounds__(FIRT_MOST_NORM_THREADS)
    rmsnorm(const __grid_constant__ firt_norm_arguments arguments) {
  const NormRow<Type, Weight, WIDTH> row(arguments);
  const u32 first = threadIdx.x * WIDTH, step = blockDim.x * WIDTH;
  wait_for_predecessor();
  release_successor();

  Vector<Type, WIDTH> x[HELD], residuals[HELD];
  Vector<Weight, WIDTH> weights[HELD];
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    x[i] = row.load(FIRT_NORM_X, first + i * step);
    if (ADDS) residuals[i] = row.load(FIRT_NORM_RESIDUAL, first + i * step);
  }
#pragma unroll
  for (int i = 0; i < HELD; i++) weights[i] = row.load_weights(first + i * step);

  float squares = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if (ADDS) x[i] = row.add_to_residual(first + i * step, x[i], residuals[i]);
    squares += row.squares_of(x[i]);
  }
#pragma unroll 1
  for (i64 channel = first + HELD * step; channel < row.channels; channel += step) {
    auto more = row.load(FIRT_NORM_X, channel);
    if (ADDS) more = row.add_to_residual(channel, more, row.load(FIRT_NORM_RESIDUAL, channel));
    squares += row.squares_of(more);
  }

  float scale = rsqrtf(sum_in_row(squares) * arguments.share + arguments.eps);
#pragma unroll
  for (int i = 0; i < HELD; i++) row.store_result(first + i * step, x[i].pinned(), weights[i].pinned(), scale);
#pragma unroll 1
  for (i64 channel = first + HELD * step; channel < row.channels; channel += step)
    row.store_result(channel, row.load(ADDS ? FIRT_NORM_RESIDUAL : FIRT_NORM_X, channel),
                     row.load_weights(channel), scale);
}
