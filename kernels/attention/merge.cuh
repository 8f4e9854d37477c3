// Merging the pieces of a split KV range, inside the kernel that computed them.
//
// The last block to finish a piece merges them all, in the order of their keys. No block waits for
// another, so the grid need not be resident at once, and a second launch would cost more than the merge.
#pragma once
#include "attention/output.cuh"
#include "ptx/sync.cuh"

DEVICE float4 scaled_sum(float4 a, float scale, float4 b) {
  return {fmaf(a.x, scale, b.x), fmaf(a.y, scale, b.y), fmaf(a.z, scale, b.z), fmaf(a.w, scale, b.w)};
}

// The time goes in round trips to L2, so each thread has VECTORS x SLOTS loads in flight.
template <int THREADS, int VECTORS, int SLOTS>
DEVICE void merge_slots(const Params &p, const Item &item, const firt_merge &merge, int thread) {
  constexpr int ROW_VECTORS = V_DIM / 4, ROW_THREADS = divide_up(ROW_VECTORS, VECTORS);
#pragma unroll 1
  for (int i = thread; i < item.heads * item.rows * ROW_THREADS; i += THREADS) {
    int row = i / ROW_THREADS, first_vector = i % ROW_THREADS;
    auto vector = [&](int v) {
      int index = first_vector + v * ROW_THREADS;
      return ROW_VECTORS % VECTORS ? min(index, ROW_VECTORS - 1) : index;
    };
    Total total = Total::empty();
    float4 sums[VECTORS] = {};
#pragma unroll 1
    for (int done = 0; done < merge.count; done += SLOTS) {
      float2 totals[SLOTS];
      float4 parts[SLOTS][VECTORS];
#pragma unroll
      for (int s = 0; s < SLOTS; s++) {
        u64 from = u32((merge.first_slot + min(done + s, merge.count - 1)) * p.slot_rows + row);
        totals[s] = __ldcg(reinterpret_cast<const float2 *>(p.partial_totals) + from);
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
          parts[s][v] = __ldcg(reinterpret_cast<const float4 *>(p.partial_out + from * V_DIM) + vector(v));
      }
      float highest = -infinity();
#pragma unroll
      for (int s = 0; s < SLOTS; s++) highest = fmaxf(highest, totals[s].x);
      float kept = total.absorb({highest, 0}).x;
#pragma unroll
      for (int v = 0; v < VECTORS; v++) sums[v] = scaled_sum(sums[v], kept, {});
#pragma unroll
      for (int s = 0; s < SLOTS; s++) {
        float weight = done + s < merge.count ? exp2_approx(totals[s].x - total.origin()) : 0;
        total.sum += weight * totals[s].y;
#pragma unroll
        for (int v = 0; v < VECTORS; v++) sums[v] = scaled_sum(parts[s][v], weight, sums[v]);
      }
    }
    Destination to(p, item, merge.slot, row / item.rows, row % item.rows, total, first_vector == 0);
    to.write<2 * VECTORS, ROW_VECTORS % VECTORS != 0>(
        [&](int n) { return 4 * (first_vector + n / 2 * ROW_THREADS) + n % 2 * 2; },
        [&](int n) {
          return n % 2 ? float2{sums[n / 2].z, sums[n / 2].w} : float2{sums[n / 2].x, sums[n / 2].y};
        });
  }
}

template <int THREADS>
DEVICE void merge_while_last(const Params &p, const Item &item, int thread, int barrier) {
  auto *merges = reinterpret_cast<firt_merge *>(reinterpret_cast<char *>(p.tables) + header(p).merges);
  firt_merge merge = {0, 0, item.slot, item.merge};
  while (merge.slot >= 0) {
    firt_merge *at = merges + merge.merge;
    merge = {at->first_slot, at->count, at->slot, at->merge};
    sync_threads<THREADS>(barrier);
    if (!sync_threads_or<THREADS>(barrier, thread == 0 && arrive_last(&at->arrived, merge.count))) return;
    if (item.heads * item.rows * (V_DIM / 4) > 2 * THREADS)
      merge_slots<THREADS, 4, 3>(p, item, merge, thread);
    else
      merge_slots<THREADS, 1, 8>(p, item, merge, thread);
  }
}

// All THREADS threads that wrote an item's result call this, with a barrier that is theirs alone. `slot` is
// the item's, which a caller may have loaded early.
template <int THREADS>
DEVICE void merge_if_last(const Params &p, const Item &item, int slot, int thread, int barrier) {
  if (slot >= 0) merge_while_last<THREADS>(p, item, thread, barrier);
  __syncwarp(); // else the compiler takes all later items for divergent, and spills
}
