// The product of a few rows x with weights [n, k], which is bound by reading the weights.
//
// A block has an SM and an equal share of the weights' rows, which it takes a tile at a time. Its warps
// divide k: in each step a warp multiplies one 128-byte line of each row of the tile and of x, by mma.sync.
// Each warp streams those lines through its own STAGES buffers in shared memory, and keeps its sums in
// registers. At a tile's end the sums meet in shared memory, and are added in the order of the warps. So an
// element's bits depend only on its two rows.
//
// While the kernel before is still running, the first weights are fetched into L2. They are not read until it
// has ended, so it may even write them.
#pragma once

#include "common/tile.cuh"
#include "common/types.cuh"
#include "matmul/gemv.h"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

constexpr int WARPS = FIRT_GEMV_WARPS, TILE = FIRT_GEMV_TILE, GROUP = FIRT_GEMV_GROUP, LINE = FIRT_GEMV_LINE;
constexpr int STEP = WARPS * LINE, CHUNKS = LINE / FIRT_WIDE;
constexpr int PREFETCHED_STEPS = 6;
static_assert(TILE * FIRT_GEMV_MOST_ROWS <= WARPS * WARP, "a thread for each result of a tile");

using Arguments = firt_gemv_arguments;

// A step of the block's work.
struct Cursor {
  int row, end_row, byte = 0;

  DEVICE explicit Cursor(const Arguments &a) {
    int block = blockIdx.x;
    row = block * a.block_rows + min(block, a.longer_blocks);
    end_row = row + a.block_rows + (block < a.longer_blocks);
  }

  DEVICE int rows_left() const { return end_row - row; }
  DEVICE const char *weights(const Arguments &a) const { return a.weights.data + row * a.weights.stride; }

  DEVICE void advance(const Arguments &a) {
    byte += STEP;
    if (byte >= a.row_bytes) byte = 0, row += TILE;
  }
};

DEVICE void prefetch_weights(const Arguments &a, const Cursor &at, int warp) {
#pragma unroll
  for (int row = warp; row < warp + TILE; row += WARPS)
    if (row < at.rows_left())
      prefetch_to_l2(at.weights(a) + row * a.weights.stride + at.byte, min(STEP, a.row_bytes - at.byte));
}

// The swizzle lets ldmatrix read a chunk of eight lines from different banks. It comes last, or NVRTC 12.4
// would keep `lines` in a uniform register, and make an illegal cp.async of it.
DEVICE u32 chunk_at(u32 lines, int row, int chunk) {
  return (lines + row * LINE + chunk * FIRT_WIDE) ^ row % CHUNKS * FIRT_WIDE;
}

// A lane's part in copying the lines of some rows: one chunk of every fourth row.
template <int MOST>
struct Copier {
  static constexpr int APART = WARP / CHUNKS;
  const char *first; // of its rows
  i64 stride;

  DEVICE explicit Copier(const firt_gemv_rows &rows)
      : first(pinned(rows.data + lane_index() / CHUNKS * rows.stride)), stride(rows.stride) {}

  // Calls copy(to, from) for its chunks among `count` rows, from `offset` bytes into the matrix.
  template <class Copy>
  DEVICE void for_each(u32 lines, i64 offset, int count, Copy copy) const {
    const char *from = first + offset;
    const int row = lane_index() / CHUNKS;
    const u32 to = pinned(chunk_at(lines, row, lane_index() % CHUNKS));
#pragma unroll
    for (int i = 0; i < MOST; i += APART, from = pinned(from + APART * stride))
      if (row < count - i) copy((to ^ i % CHUNKS * FIRT_WIDE) + i * LINE, from);
  }
};

// A warp's buffers. Each has the lines of a tile, and then those of x. Lines of rows that a tile lacks keep
// old bytes, which reach only sums that are not stored.
template <int GROUPS, int STAGES>
struct Pipeline {
  const Arguments &a;
  const Copier<TILE> of_weights;
  const Copier<GROUPS * GROUP> of_x;
  Cursor next; // to load
  int own_byte, stage = 0;
  u32 first_buffer;
  u64 policy = cache_policy(true);

  DEVICE Pipeline(const Arguments &a, int warp)
      : a(a), of_weights(a.weights), of_x(a.x), next(a),
        own_byte(pinned(warp * LINE + lane_index() % CHUNKS * FIRT_WIDE)),
        first_buffer(pinned(shared_address(shared_memory()) + warp * (TILE + a.x.count) * LINE)) {}

  DEVICE u32 weights() const { return first_buffer + stage * firt_gemv_stage_bytes(a.x.count); }
  DEVICE u32 x() const { return weights() + TILE * LINE; }

  DEVICE void refill() {
    if (next.rows_left() > 0) {
      bool real = next.byte + own_byte < a.row_bytes; // and otherwise zeros
      u32 byte = real ? next.byte + own_byte : 0;
      of_weights.for_each(weights(), next.row * a.weights.stride + byte, next.rows_left(),
                          [&](u32 to, const char *from) { copy_async<FIRT_WIDE>(to, from, real, policy); });
      of_x.for_each(x(), byte, a.x.count, [&](u32 to, const char *from) { copy_async(to, from, real); });
      next.advance(a);
    }
    commit_copies();
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  DEVICE void wait() const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
  }
};

// A warp's part of a tile's results, with a row for each of the weights and a column for each of x.
template <class Type, int GROUPS>
struct Sums {
  Fragment<GROUPS> fragment = {};

  // Tensor cores truncate as they accumulate, so each step starts from 0.
  DEVICE void add_step(u32 weights, u32 x, int x_rows) {
    const int lane = lane_index();
    Fragment<GROUPS> step = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
      uint4 low = ldmatrix<false>(chunk_at(weights, lane % TILE, chunk + lane / TILE));
      uint4 high = ldmatrix<false>(chunk_at(weights, lane % TILE, chunk + 2 + lane / TILE));
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        uint4 b =
            ldmatrix<false>(chunk_at(x, min(group * GROUP + lane % GROUP, x_rows - 1), chunk + lane / GROUP));
        multiply_add<Type>(step[group], {low.x, low.y, low.z, low.w}, {b.x, b.y});
        multiply_add<Type>(step[group], {high.x, high.y, high.z, high.w}, {b.z, b.w});
      }
    }
    for_each(fragment, [&](float &sum, int half, int column) { sum += entry(step, half, column); });
  }

  // `to` is [x_rows, TILE].
  DEVICE void store(float *to, int x_rows) {
    for_each(fragment, [&](float sum, int half, int column) {
      int x_row = column + fragment_column();
      if (x_row < x_rows) to[x_row * TILE + fragment_row(half)] = sum;
    });
  }
};

template <class Type>
DEVICE float bias_at(const Arguments &a, i64 column) {
  if (a.bias_is_f32) return static_cast<const float *>(a.bias)[column * a.bias_stride];
  return Element<Type>::decode(static_cast<const u16 *>(a.bias)[column * a.bias_stride]);
}

template <class Type>
DEVICE void store_result(const Arguments &a, i64 row, i64 column, float value) {
  i64 at = row * a.out_row + column * a.out_column;
  if (a.out_is_f32)
    static_cast<float *>(a.out)[at] = value;
  else
    static_cast<u16 *>(a.out)[at] = Element<Type>::encode(value);
}

template <class Type, int GROUPS, int STAGES>
__global__ void __launch_bounds__(WARPS *WARP, 2) gemv(const __grid_constant__ Arguments a) {
  const int warp = warp_index(), x_rows = a.x.count, results = x_rows * TILE;
  Pipeline<GROUPS, STAGES> pipeline(a, warp);
  Cursor ahead(a);
#pragma unroll 1
  for (int i = 0; i < PREFETCHED_STEPS; i++, ahead.advance(a)) prefetch_weights(a, ahead, warp);
  wait_for_predecessor();
  release_successor();
#pragma unroll 1
  for (int i = 0; i < STAGES; i++) pipeline.refill();

  // Tiles take turns with two sets of sums, so that one barrier for each is enough.
  float *sets = reinterpret_cast<float *>(shared_memory() + STAGES * firt_gemv_stage_bytes(x_rows));
  int set = 0;
  for (Cursor tile(a); tile.rows_left() > 0; tile.row += TILE, set ^= 1) {
    int column = tile.row + threadIdx.x % TILE;
    bool has_result = threadIdx.x < results && column < tile.end_row;
    float bias = has_result && a.bias ? bias_at<Type>(a, column) : 0;
    Sums<Type, GROUPS> sums;
#pragma unroll 1
    for (int byte = 0; byte < a.row_bytes; byte += STEP) {
      pipeline.wait();
      sums.add_step(pipeline.weights(), pipeline.x(), x_rows);
      __syncwarp();
      pipeline.refill();
    }
    float *of_warps = sets + set * WARPS * results, total = 0;
    sums.store(of_warps + warp * results, x_rows);
    __syncthreads();
    if (!has_result) continue;
#pragma unroll
    for (int i = 0; i < WARPS; i++) total += of_warps[i * results + threadIdx.x];
    store_result<Type>(a, threadIdx.x / TILE, column, total + bias);
  }
}
