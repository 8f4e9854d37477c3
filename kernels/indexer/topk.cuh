// Exact top-k, by radix select.
//
// A block takes a row, or a slice of one, and keeps it in registers as keys: integers in the order of the
// floats. Up to three histograms in shared memory, each of the next bits, find the k-th largest. Shuffles
// then give each thread a mask of neighbouring entries, and a scan of the masks puts the chosen in order of
// id. No step's work depends on how many entries are near the k-th. A row that outgrows the registers is read
// again, chunk by chunk, for each step.
#pragma once
#include "common/types.cuh"
#include "common/warp.cuh"
#include "indexer/arguments.h"
#include "ptx/copy.cuh"

constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
constexpr u32 LOWEST_KEY = 0x00800000; // of a finite float
constexpr int ALL_TIES = 0x7fffffff;

// Adding zero turns -0 into 0, and every NaN into the one that lies above infinity.
DEVICE u32 key_of(float x) {
  u32 bits = __float_as_uint(__fadd_rn(x, 0));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

template <class T>
struct Row {
  T *data;
  i64 stride;

  DEVICE Row(const firt_topk_rows &rows, i64 row, i64 first = 0)
      : data(static_cast<T *>(rows.data) + firt_walk_to(&rows.walk, row).b + first * rows.stride),
        stride(rows.stride) {}

  DEVICE T &operator[](int i) const { return data[i * stride]; }
};

// The sum over the threads before this one, and over all. `sums` is free again after the next barrier.
template <int THREADS>
DEVICE int scan_block(int value, int *sums, int &total) {
  int through = scan_warp(value), warp = threadIdx.x / WARP;
  if (lane_index() == WARP - 1) sums[warp] = through;
  __syncthreads();
  int of_warp = lane_index() < THREADS / WARP ? sums[lane_index()] : 0;
  total = __reduce_add_sync(ALL_LANES, of_warp);
  return __reduce_add_sync(ALL_LANES, lane_index() < warp ? of_warp : 0) + through - value;
}

// What is chosen: every key above `key`, and the first `ties` that equal it.
struct Threshold {
  u32 key;
  int ties;
};

// A warp holds ITEMS runs of 32 neighbours. Entries past the end are -inf.
template <class Type, int THREADS, int ITEMS>
struct Chunk {
  using Bits = typename Element<Type>::Bits;
  static constexpr int SIZE = THREADS * ITEMS;
  u32 keys[ITEMS];

  static DEVICE int warp_start() { return threadIdx.x / WARP * WARP * ITEMS; }

  DEVICE void load(const Row<const Bits> &x, int start, int length) {
    start += warp_start();
    int first = start + lane_index();
    if (x.stride == 1 && start + WARP * ITEMS <= length) {
      const Bits *from = x.data + first;
#pragma unroll
      for (int i = 0; i < ITEMS; i++) keys[i] = bits_of(from[i * WARP]);
    } else {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        u32 index = pinned(first + i * WARP);
        keys[i] = index < length ? bits_of(x.data[index * x.stride]) : __float_as_uint(-infinity());
      }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[i] = key_of(__uint_as_float(keys[i]));
  }

  // Counts the `digits` values of (key - base) >> shift. Other keys go to a spare bin, which is quicker than
  // a branch.
  DEVICE void count(u32 base, int shift, u32 digits, int *histogram) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) atomicAdd(&histogram[min((keys[i] - base) >> shift, digits)], 1);
  }

  // Lane i gets a bit for each entry of the warp's run i, by transposing the lanes' own bits.
  template <class Test>
  DEVICE u32 mask_of(Test test) const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (test(keys[i])) bits |= 1u << i;
#pragma unroll
    for (int gap = 1; gap < WARP; gap *= 2) {
      u32 low = ALL_LANES / ((1u << gap) + 1), other = __shfl_xor_sync(ALL_LANES, bits, gap);
      bits = lane_index() & gap ? (bits & ~low) | (other >> gap & low) : (bits & low) | (other << gap & ~low);
    }
    return bits;
  }

private:
  static DEVICE u32 bits_of(Bits bits) { return __float_as_uint(Element<Type>::decode(bits)); }
};

// Padded, since it is loaded as 16 bytes, and racecheck would see a race with its neighbour.
struct alignas(16) Digit {
  int value;
  int above, count; // keys with a larger digit, and with this one
};

// Finds the digit of the `rank`-th largest key, from 1, and clears the histogram.
template <int THREADS>
DEVICE Digit find_digit(int *histogram, int digits, int rank, int *sums) {
  constexpr int EACH = BINS / THREADS;
  __shared__ Digit found;
  int counts[EACH], own = 0, total, top = BINS - 1 - threadIdx.x * EACH;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    own += counts[i] = top - i < digits ? histogram[top - i] : 0;
    histogram[top - i] = 0;
  }
  int above = scan_block<THREADS>(own, sums, total);
#pragma unroll
  for (int i = 0; i < EACH; above += counts[i++])
    if (above < rank && rank <= above + counts[i]) found = {top - i, above, counts[i]};
  __syncthreads();
  return found;
}

// The lowest `count` bits of those that are set.
DEVICE u32 first_bits(u32 mask, int count) {
  if (count <= 0) return 0;
  while (__popc(mask) > count) mask ^= 0x80000000 >> __clz(mask);
  return mask;
}

// Has L2 fetch the slice of the block that is likely to follow this one on its SM.
template <class Bits>
DEVICE void prefetch_next(const firt_topk_arguments &a) {
  u32 block = blockIdx.x + a.resident;
  if (threadIdx.x >= WARP || block >= gridDim.x || a.x.stride != 1) return;
  int first = block % a.slices * a.slice, each = min(a.slice, a.length - first) / WARP;
  u64 begin = u64(&Row<const Bits>(a.x, block / a.slices, first)[threadIdx.x * each]);
  u64 end = (begin + each * sizeof(Bits)) / 16 * 16;
  begin = (begin + 15) / 16 * 16;
  if (begin < end) prefetch_to_l2(reinterpret_cast<const void *>(begin), end - begin);
}

// FITS says that a slice is no longer than a chunk.
template <class Type, int THREADS, int ITEMS, bool FITS>
__global__ void __launch_bounds__(THREADS, FIRT_TOPK_THREADS / THREADS)
    topk(const __grid_constant__ firt_topk_arguments a) {
  using Keys = Chunk<Type, THREADS, ITEMS>;
  using Bits = typename Keys::Bits;
  __shared__ int histogram[BINS + 1], sums[2][WARP];
  for (int i = threadIdx.x; i < BINS; i += THREADS) histogram[i] = 0;
  int row = blockIdx.x / a.slices, slice = blockIdx.x % a.slices;
  int first = slice * a.slice, length = min(a.slice, a.length - first);
  Row<const Bits> x(a.x, row, first);
  wait_for_predecessor();
  release_successor();

  Keys chunk;
  if (FITS) chunk.load(x, 0, length);
  __syncthreads();
  if (FITS && ITEMS == WARP) prefetch_next<Bits>(a);
  int end = FITS ? 1 : length; // of the chunks' starts

  // The search ends early at a digit whose keys are all wanted, or at that of -inf.
  Threshold threshold = {0, length > a.k ? a.k : ALL_TIES};
#pragma unroll(FITS ? 3 : 1)
  for (int bits = 32; bits > 0; bits -= DIGIT_BITS) {
    if (threshold.ties == ALL_TIES) break;
    int shift = max(bits - DIGIT_BITS, 0), digits = 1 << (bits - shift);
#pragma unroll 1
    for (int start = 0; start < end; start += Keys::SIZE) {
      if (!FITS) chunk.load(x, start, length);
      chunk.count(threshold.key, shift, digits, histogram);
    }
    Digit digit = find_digit<THREADS>(histogram, digits, threshold.ties, sums[0]);
    threshold = {threshold.key + (u32(digit.value) << shift), threshold.ties - digit.above};
    if (threshold.ties == digit.count || threshold.key < LOWEST_KEY) threshold.ties = ALL_TIES;
  }
  threshold.key = max(threshold.key, LOWEST_KEY);

  // The chosen pass through shared memory, so that all threads share the writing however they cluster.
  int *chosen = histogram, written = 0;
  Row<Bits> values(a.values, row, i64(slice) * a.k);
  Row<int> ids(a.ids, row, i64(slice) * a.k);
#pragma unroll 1
  for (int start = 0; start < end; start += Keys::SIZE) {
    if (!FITS) chunk.load(x, start, length);
    u32 mask = chunk.mask_of([&](u32 key) { return key >= threshold.key; });
    int count;
    if (threshold.ties != ALL_TIES) {
      u32 ties = chunk.mask_of([&](u32 key) { return key == threshold.key; });
      int before = scan_block<THREADS>(__popc(ties), sums[0], count);
      mask = (mask ^ ties) | first_bits(ties, threshold.ties - before);
      threshold.ties -= count;
    }
    int place = scan_block<THREADS>(__popc(mask), sums[1], count);
    int run = start + Keys::warp_start() + lane_index() * WARP;
#pragma unroll 1
    for (int done = 0; done == 0 || done < count; done += BINS) {
      for (; mask && place < done + BINS; mask &= mask - 1) chosen[place++ - done] = run + __ffs(mask) - 1;
      __syncthreads();
#pragma unroll 2
      for (int i = threadIdx.x; i < min(count - done, BINS); i += THREADS) {
        int at = chosen[i], id = a.x_ids ? a.x_ids[i64(row) * a.length + at] : first + at;
        values[written + done + i] = x[at];
        ids[written + done + i] = id;
      }
      __syncthreads();
    }
    written += count;
  }
  for (int i = written + threadIdx.x; i < a.k; i += THREADS) {
    values[i] = Element<Type>::encode(-infinity());
    ids[i] = -1;
  }
}

// Puts a row's results in falling order, by a bitonic sort of each key joined to its id's complement.
template <class Type>
__global__ void __launch_bounds__(FIRT_TOPK_THREADS)
    sort_topk(const __grid_constant__ firt_topk_arguments a) {
  using Bits = typename Element<Type>::Bits;
  __shared__ u64 shared_pairs[FIRT_TOPK_SHARED_SORT];
  u64 *pairs = a.pairs ? a.pairs + i64(blockIdx.x) * a.padded : shared_pairs;
  Row<const Bits> x(a.x, blockIdx.x);
  Row<Bits> values(a.values, blockIdx.x);
  Row<int> ids(a.ids, blockIdx.x);
  wait_for_predecessor();
  release_successor();
  for (int i = threadIdx.x; i < a.padded; i += blockDim.x)
    pairs[i] = i < a.k ? u64(key_of(Element<Type>::decode(values[i]))) << 32 | ~u32(ids[i]) : 0;
  __syncthreads();
  for (int size = 2; size <= a.padded; size *= 2)
    for (int gap = size / 2; gap > 0; gap /= 2) {
      for (int i = threadIdx.x; i < a.padded / 2; i += blockDim.x) {
        int low = 2 * i - (i & (gap - 1));
        u64 left = pairs[low], right = pairs[low + gap];
        if ((left < right) == !(low & size)) pairs[low] = right, pairs[low + gap] = left;
      }
      __syncthreads();
    }
  for (int i = threadIdx.x; i < a.k; i += blockDim.x) {
    int id = ids[i] = ~u32(pairs[i]);
    if (id >= 0) values[i] = x[id];
  }
}
