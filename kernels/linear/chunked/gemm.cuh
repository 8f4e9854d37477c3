// The scan's products, whose left operand is in registers: by wgmma if USES_WGMMA, and else by mma.sync.
//
// A right operand lies in shared memory with a row for each column of the product, or with ROWS_ARE_K one for
// each step of the sum. It gives wgmma a descriptor, and ldmatrix the address of a row of 8 x 8 entries.
#pragma once
#include "linear/chunked/record.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

template <bool K_ROWS>
struct SwizzledOperand {
  static constexpr bool ROWS_ARE_K = K_ROWS;
  u32 address;

  DEVICE SharedMatrix step(int i) const {
    return SharedMatrix(address, PANEL_BYTES) + (K_ROWS ? i * 16 * 128 : i / 4 * PANEL_BYTES + i % 4 * 32);
  }
  DEVICE u32 row(int k, int n, int i) const {
    return address + (K_ROWS ? swizzled(8 * k + i, n) : swizzled(8 * n + i, k));
  }
};

// The distances are between cores, along the sum and along the columns, and from one step to the next.
template <bool K_ROWS, int K_BYTES, int N_BYTES, int STEP_BYTES = 2 * K_BYTES>
struct CoreOperand {
  static constexpr bool ROWS_ARE_K = K_ROWS;
  u32 address;

  DEVICE SharedMatrix step(int i) const {
    return SharedMatrix::of_cores(address, K_BYTES, N_BYTES) + i * STEP_BYTES;
  }
  DEVICE u32 row(int k, int n, int i) const {
    return address + k / 2 * STEP_BYTES + k % 2 * K_BYTES + n * N_BYTES + i * 16;
  }
};

// A chunk's keys or queries, summed over their tokens or over their channels.
#if BY_CHANNEL
template <bool OVER_TOKENS>
using Keys = CoreOperand<OVER_TOKENS, OVER_TOKENS ? TOKEN_CORES : CORE, OVER_TOKENS ? CORE : TOKEN_CORES>;
#else
template <bool OVER_TOKENS>
using Keys = SwizzledOperand<OVER_TOKENS>;
#endif

template <bool ACCUMULATE, int N, class Operand>
DEVICE void multiply_step(Fragment<N> &sums, uint4 left, Operand right, int step) {
  const u32 a[] = {left.x, left.y, left.z, left.w};
  if constexpr (USES_WGMMA) {
    multiply_async<InputType, ACCUMULATE, Operand::ROWS_ARE_K>(sums, a, right.step(step));
  } else {
    if (!ACCUMULATE) for_each(sums, [](float &x, int, int) { x = 0; });
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      u32 lane = lane_index();
      uint4 b = ldmatrix<Operand::ROWS_ARE_K>(right.row(2 * step + lane / 8 % 2, n + lane / 16, lane % 8));
      multiply_add<InputType>(sums[n], a, {b.x, b.y}), multiply_add<InputType>(sums[n + 1], a, {b.z, b.w});
    }
  }
}

template <bool ACCUMULATE, int COUNT, int N, class Operand>
DEVICE void multiply_steps(Fragment<N> &sums, const uint4 *left, Operand right, int first = 0) {
  multiply_step<ACCUMULATE>(sums, left[0], right, first);
#pragma unroll
  for (int step = 1; step < COUNT; step++) multiply_step<true>(sums, left[step], right, first + step);
}

// If the compiler made an operand after the fence, ptxas would wait for each product in turn.
template <int COUNT, int N>
DEVICE void open_group(Fragment<N> &sums, uint4 (&left)[COUNT]) {
#pragma unroll
  for (uint4 &x : left) x = {pinned(x.x), pinned(x.y), pinned(x.z), pinned(x.w)};
  if (USES_WGMMA) hold(sums), wgmma_fence();
}

// Starts sums = left right, or sums += left right, from step `first` of `right`.
template <bool ACCUMULATE, int COUNT, int N, class Operand>
DEVICE void issue(Fragment<N> &sums, uint4 (&left)[COUNT], Operand right, int first = 0) {
  open_group(sums, left);
  multiply_steps<ACCUMULATE, COUNT>(sums, left, right, first);
  if (USES_WGMMA) wgmma_commit();
}

// The same with the transpose of a triangle, 32 of whose rows at a time end at the diagonal.
template <bool ACCUMULATE>
DEVICE void issue_triangle(Fragment<CHUNK / 8> &sums, uint4 (&left)[BLOCKS], u32 triangle) {
  using Rows = CoreOperand<true, CORE, 2 * CORE, 2 * BLOCK_BYTES>;
  auto *halves = reinterpret_cast<Fragment<4> *>(sums);
  open_group(sums, left);
  multiply_steps<ACCUMULATE, 2>(halves[0], left, Rows{triangle});
  if constexpr (CHUNK == 64)
    multiply_steps<ACCUMULATE, 4>(halves[1], left, Rows{triangle + block_offset(2, 0)});
  if (USES_WGMMA) wgmma_commit();
}

// Until at most PENDING later products are unfinished.
template <int PENDING, int N>
DEVICE void await(Fragment<N> &sums) {
  if (USES_WGMMA) wgmma_wait<PENDING>(sums);
}
