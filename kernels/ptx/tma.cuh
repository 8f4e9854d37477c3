// Hopper's barriers in shared memory, and the tensor copies that complete on them.
#pragma once
#include "ptx/copy.cuh"

struct Barrier {
  u32 address;

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives, and holds the phase open until tensor copies have delivered `bytes`.
  DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's copy_async calls so far have finished.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Returns when the phase of this parity is over.
  DEVICE void wait(u32 parity) const {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                 "@!over bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
  }
};

// TMA and wgmma reach shared memory by another path than ordinary accesses, and this orders the two.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_tensor_map(const void *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Copies the box at `corner` of a four-dimensional tensor. What lies outside the tensor becomes zeros.
DEVICE void copy_box(u32 to, const void *map, int4 corner, Barrier done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
               "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(done.address)
               : "memory");
}

// Copies neighbouring bytes. The addresses and the size are multiples of 16.
DEVICE void copy_bulk(u32 to, const void *from, int bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

// The same, with a cache_policy(). On sm_120, a destination in the cluster's space would cost a call.
DEVICE void copy_bulk(u32 to, const void *from, int bytes, Barrier done, u64 policy) {
#define COPY(space)                                                                                          \
  asm volatile("cp.async.bulk.shared::" space                                                                \
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),    \
               "l"(from), "r"(bytes), "r"(done.address), "l"(policy)                                         \
               : "memory")
#if __CUDA_ARCH__ >= 1200
  COPY("cta");
#else
  COPY("cluster");
#endif
#undef COPY
}

// True in one lane of the warp. Unlike a test of the lane's number, it lets operands stay uniform.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}
