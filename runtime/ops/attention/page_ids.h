// Copying a batch's page ids and finding the largest, in one pass of vectors.
#ifndef FIRT_OPS_ATTENTION_PAGE_IDS_H
#define FIRT_OPS_ATTENTION_PAGE_IDS_H

#include <stdint.h>

enum { ID_LANES = 8 };

// An update spends its time here. The vectors are spelled out because gcc splits the plain loop in two.
typedef uint32_t lanes __attribute__((vector_size(4 * ID_LANES), aligned(4), may_alias));

__attribute__((always_inline)) static inline uint32_t copy_lanes(lanes *to, const lanes *from,
                                                                 int64_t count) {
  uint32_t most[ID_LANES] = {0}, largest = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i++) {
    lanes ids = to[i] = from[i];
    for (int lane = 0; lane < ID_LANES; lane++) most[lane] = ids[lane] > most[lane] ? ids[lane] : most[lane];
  }
  for (int lane = 0; lane < ID_LANES; lane++) largest = most[lane] > largest ? most[lane] : largest;
  return largest;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static inline uint32_t copy_with_avx2(lanes *to, const lanes *from,
                                                                      int64_t count) {
  return copy_lanes(to, from, count);
}
#endif

// `count` is a multiple of ID_LANES. Returns the largest id as unsigned, so a negative one is beyond any
// pool.
static inline uint32_t copy_page_ids(int32_t *to, const void *from, int64_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return copy_with_avx2((lanes *)to, from, count / ID_LANES);
#endif
  return copy_lanes((lanes *)to, from, count / ID_LANES);
}

#endif
