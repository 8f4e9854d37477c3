// Barriers among some of a block's warps, and counters between blocks.
#pragma once
#include "ptx/base.cuh"

// Barrier 0 is __syncthreads'.
template <int THREADS>
DEVICE void sync_threads(int barrier) {
  if constexpr (THREADS == WARP)
    __syncwarp();
  else
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// The same, for warps that reach the barrier at different places in the code.
template <int THREADS>
DEVICE void sync_threads_apart(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Counts toward a barrier of THREADS threads without waiting for it.
template <int THREADS>
DEVICE void signal_threads(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// A barrier that also tells every thread how many of them passed true.
template <int THREADS>
DEVICE int sync_threads_count(int barrier, bool mine) {
  int count;
  asm volatile("{ .reg .pred mine; setp.ne.u32 mine, %1, 0; bar.red.popc.u32 %0, %2, %3, mine; }"
               : "=r"(count)
               : "r"(u32(mine)), "r"(barrier), "n"(THREADS)
               : "memory");
  return count;
}

// True for the last of `count` arrivals, which sees what the others wrote before theirs. That arrival
// leaves the counter at 0 for the next launch.
DEVICE bool arrive_last(u32 *counter, u32 count) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

// These two see what other blocks wrote before their own add_in_order() on the same word.
DEVICE u64 add_in_order(u64 *word, u64 amount) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(word), "l"(amount)
               : "memory");
  return before;
}

DEVICE u64 load_in_order(const u64 *word) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// These two pass one word between running blocks, and order nothing else.
DEVICE void store_relaxed(u64 *word, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE u64 load_relaxed(const u64 *word) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// These two wait for no answer, as atomicAdd() and atomicOr() may even where it is not used.
DEVICE void post_add(u64 *word, u64 amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}

DEVICE void post_or(u64 *word, u64 bits) {
  asm volatile("red.relaxed.gpu.global.or.b64 [%0], %1;" ::"l"(word), "l"(bits) : "memory");
}
