// The product of a few rows x with weights [n, k], which is bound by reading the weights.
//
// A block has an equal share of the weights' rows, which it takes a tile at a time, in steps along k. A stage
// in shared memory holds one step of each row of the tile and of x. Each warp has its own 128-byte line of
// all those rows: it loads them by cp.async, multiplies them by mma.sync, and keeps its sums in registers. At
// a tile's end the sums meet in shared memory, and are added in the order of the warps. So an element's bits
// depend only on its two rows.
//
// The kernel starts while earlier ones still run. If the host knows that none of them writes the weights, it
// fills its first stages with them before it waits. Otherwise it only fetches them into L2, which is
// coherent.
#pragma once

#include "common/tile.cuh"
#include "common/types.cuh"
#include "matmul/gemv.h"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"

constexpr int WARPS = FIRT_GEMV_WARPS, TILE = FIRT_GEMV_TILE, GROUP = FIRT_GEMV_GROUP, STEP = FIRT_GEMV_STEP;
constexpr int LINE = STEP / WARPS, CHUNKS = LINE / FIRT_WIDE;
constexpr int RELEASE_AT = 4; // steps before a block's end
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

  // Of the tile; none past the end.
  DEVICE int rows(const Arguments &a) const { return min(end_row - row, a.tile_rows); }

  DEVICE void advance(const Arguments &a) {
    byte += STEP;
    if (byte >= a.row_bytes) byte = 0, row += a.tile_rows;
  }
};

// Before the wait

// Calls fetch(step, row in the tile, address, bytes) for this warp's rows of the block's first steps.
template <class Fetch>
DEVICE void for_first_steps(const Arguments &a, int warp, int steps, Fetch fetch) {
  Cursor at(a);
#pragma unroll 1
  for (int step = 0; step < steps; step++, at.advance(a))
#pragma unroll 1
    for (int row = warp; row < at.rows(a); row += WARPS)
      fetch(step, row, a.weights.data + (at.row + row) * a.weights.stride + at.byte,
            min(STEP, a.row_bytes - at.byte));
}

// An SM's ordinary loads return in order, so cp.async would hold up the kernel that is still running there.
// Bulk copies take another path.
DEVICE void fetch_early(const Arguments &a, int warp, Barrier preloaded) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0) preloaded.init(WARPS), fence_async_proxy();
  __syncthreads();
  if (!elect_one()) return;
  int total = 0;
  for_first_steps(a, warp, a.preloaded, [&](int step, int row, const char *from, int bytes) {
    u32 to = shared_address(shared_memory()) + step * firt_gemv_stage_bytes(&a) + row * STEP;
    copy_bulk(to, from, bytes, preloaded, cache_policy(true));
    total += bytes;
  });
  preloaded.arrive_expecting(total);
  for_first_steps(a, warp, a.prefetched,
                  [](int, int, const char *from, int bytes) { prefetch_to_l2(from, bytes); });
#endif
}

DEVICE void wait_for_preload(Barrier preloaded) {
#if __CUDA_ARCH__ >= 900
  preloaded.wait(0);
#endif
}

// The pipeline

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
  DEVICE void for_each(u32 to, i64 offset, int count, Copy copy) const {
    const char *from = first + offset;
#pragma unroll
    for (int i = 0; i < MOST; i += APART, from = pinned(from + APART * stride))
      if (lane_index() / CHUNKS < count - i) copy(to + i * STEP, from);
  }
};

// cp.async.wait_group takes only constants, so this waits for each depth down to `groups`.
template <int DEPTH = FIRT_GEMV_MOST_STAGES>
DEVICE void wait_for_oldest_of(int groups) {
  wait_for_copies<DEPTH - 1>();
  if constexpr (DEPTH > 2)
    if (groups < DEPTH) wait_for_oldest_of<DEPTH - 1>(groups);
}

// A warp's lines of the stages. Rows that a tile lacks keep old bytes, which reach only sums that are not
// stored.
template <int GROUPS>
struct Pipeline {
  const Arguments &a;
  const Copier<TILE> of_weights;
  const Copier<GROUPS * GROUP> of_x;
  const u32 own_byte, own_offset; // of this lane's first chunk: in a row, and from the warp's first line
  Cursor next;                    // to load
  // That chunk in the current stage. Each lane steps its own address, since NVRTC 12.4 makes an illegal
  // cp.async of one that has a uniform part.
  u32 to, end;

  DEVICE Pipeline(const Arguments &a, int warp)
      : a(a), of_weights(a.weights), of_x(a.x),
        own_byte(pinned(warp * LINE + lane_index() % CHUNKS * FIRT_WIDE)),
        own_offset(pinned(lane_index() / CHUNKS * STEP + lane_index() % CHUNKS * FIRT_WIDE)), next(a),
        to(shared_address(shared_memory()) + warp * LINE + own_offset),
        end(shared_address(shared_memory()) + a.stages * firt_gemv_stage_bytes(&a)) {}

  DEVICE u32 lines() const { return to - own_offset; }

  DEVICE void refill(bool is_preloaded) {
    if (next.rows(a) > 0) {
      bool real = next.byte + own_byte < a.row_bytes; // and otherwise zeros
      u32 byte = real ? next.byte + own_byte : 0;
      of_weights.for_each(
          to, next.row * a.weights.stride + byte, is_preloaded && real ? 0 : next.rows(a),
          [&](u32 to, const char *from) { copy_async<FIRT_WIDE>(to, from, real, cache_policy(true)); });
      of_x.for_each(to + a.tile_rows * STEP, byte, a.x.count,
                    [&](u32 to, const char *from) { copy_async(to, from, real); });
      next.advance(a);
    }
    commit_copies();
    to += firt_gemv_stage_bytes(&a);
    if (lines() >= end) to -= a.stages * firt_gemv_stage_bytes(&a);
  }

  DEVICE void wait() const {
    wait_for_oldest_of(a.stages);
    __syncwarp();
  }
};

// The product

// A warp's part of a tile's results.
//
// Bulk copies cannot swizzle, so ldmatrix would find all rows in the same banks. Instead lane 4g + t reads
// chunks t and t + 4 of its rows. That is not mma.sync's order along k, but both operands have it. For odd g
// it reads them the other way round, and so from other banks. Each row of x is therefore two columns, one in
// either order, and a row of weights takes the sum with the column that matches.
template <class Type, int GROUPS>
struct Sums {
  u32 low, high, x[GROUPS]; // where the lane's first chunks are, from the warp's first line
  Fragment<GROUPS> fragment = {};

  DEVICE explicit Sums(const Arguments &a) {
    auto offset = [](int row) { return pinned(row * STEP + lane_index() % CHUNKS * FIRT_WIDE); };
    low = offset(min(fragment_row(0), a.tile_rows - 1)), high = offset(min(fragment_row(1), a.tile_rows - 1));
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      x[group] = offset(a.tile_rows + min(group * GROUP + fragment_row(0) / 2, a.x.count - 1));
  }

  // Tensor cores truncate as they accumulate, so each chunk starts from 0. The order of the two does not
  // show.
  DEVICE void add_step(u32 lines) {
    Fragment<GROUPS> parts[2] = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
      auto chunk = [&](u32 offset) { return *shared_pointer<uint4>((lines + offset) ^ i * LINE / 2); };
      const uint4 l = chunk(low), h = chunk(high);
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        const uint4 b = chunk(x[group]);
        multiply_add<Type>(parts[i][group], {l.x, h.x, l.y, h.y}, {b.x, b.y});
        multiply_add<Type>(parts[i][group], {l.z, h.z, l.w, h.w}, {b.z, b.w});
      }
    }
    for_each(fragment, [&](float &sum, int half, int column) {
      sum += entry(parts[0], half, column) + entry(parts[1], half, column);
    });
  }

  // Starts the next tile. `to` is [x_rows, TILE].
  DEVICE void move_to(float *to, int x_rows) {
    for_each(fragment, [&](float &sum, int half, int column) {
      int x_row = (column + fragment_column()) / 2, row = fragment_row(half);
      if (x_row < x_rows && column % 2 == row % 2) to[x_row * TILE + row] = sum;
      sum = 0;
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

template <class Type, int GROUPS>
__global__ void __launch_bounds__(WARPS *WARP, 2) gemv(const __grid_constant__ Arguments a) {
  const int warp = warp_index(), results = a.x.count * TILE;
  Pipeline<GROUPS> pipeline(a, warp);
  Sums<Type, GROUPS> sums(a);
  const Barrier preloaded = {pipeline.end + firt_gemv_sums_bytes(&a)};
  fetch_early(a, warp, preloaded);
  Cursor tile(a);
  i64 steps_left = i64((tile.end_row - tile.row - 1) / a.tile_rows + 1) * ((a.row_bytes - 1) / STEP + 1);
  wait_for_predecessor();
  if (steps_left <= RELEASE_AT) release_successor();
#pragma unroll 1
  for (int i = 0; i < a.stages; i++) pipeline.refill(i < a.preloaded);
  wait_for_preload(preloaded);

  // Tiles take turns with two sets of sums, so that one barrier for each is enough.
  for (int set = 0; tile.rows(a) > 0; tile.row += a.tile_rows, set ^= 1) {
    int row = threadIdx.x % TILE, column = tile.row + row;
    bool has_result = threadIdx.x < results && row < tile.rows(a);
    float bias = has_result && a.bias ? bias_at<Type>(a, column) : 0;
#pragma unroll 1
    for (int byte = 0; byte < a.row_bytes; byte += STEP) {
      pipeline.wait();
      sums.add_step(pipeline.lines());
      __syncwarp();
      pipeline.refill(false);
      if (--steps_left == RELEASE_AT) release_successor();
    }
    float *of_warps = shared_pointer<float>(pipeline.end) + set * WARPS * results, total = 0;
    sums.move_to(of_warps + warp * results, a.x.count);
    __syncthreads();
    if (!has_result) continue;
#pragma unroll
    for (int i = 0; i < WARPS; i++) total += of_warps[i * results + threadIdx.x];
    store_result<Type>(a, threadIdx.x / TILE, column, total + bias);
  }
}
