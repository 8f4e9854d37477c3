// Merging the pieces of a split KV range, inside the kernel that computed them.
//
// The last block to finish a piece merges them all, in the order of their keys; a second launch would cost
// more than that. Large results are more than one SM reads quickly, so their rows are dealt out in slices,
// and a block with nothing left to do lingers to merge its own. It gives the slice up if the others take
// long, so no block depends on another being resident, and who merges a slice changes none of its bits.
#pragma once
#include "attention/output.cuh"
#include "ptx/sync.cuh"

DEVICE float4 scaled_sum(float4 a, float scale, float4 b) {
  return {fmaf(a.x, scale, b.x), fmaf(a.y, scale, b.y), fmaf(a.z, scale, b.z), fmaf(a.w, scale, b.w)};
}

// The time goes in round trips to L2, so each thread has VECTORS x SLOTS loads in flight.
template <int THREADS, int VECTORS, int SLOTS>
DEVICE void merge_slots(const Params &p, const Item &item, const firt_merge &merge, int2 rows, int thread) {
  constexpr int ROW_VECTORS = V_DIM / 4, ROW_THREADS = divide_up(ROW_VECTORS, VECTORS);
#pragma unroll 1
  for (int i = rows.x * ROW_THREADS + thread; i < rows.y * ROW_THREADS; i += THREADS) {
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

// A firt_merge's state is a bit for each slice that was given up, the arrivals, and a count of launches.
constexpr u64 ONE_ARRIVAL = u64(1) << 32, ONE_LAUNCH = u64(1) << 48;
constexpr int MOST_POLLS = 32; // each is a round trip to L2

// One thread reports a finished piece. Returns a bit for each slice that its block must now merge.
DEVICE u32 arrive(firt_merge *at, const firt_merge &merge, int piece, bool is_idle) {
  u32 own = piece < merge.slices ? 1u << piece : 0;
  bool lingers = own && is_idle && merge.slices > 1;
  u64 mine = ONE_ARRIVAL + (lingers ? 0 : own), state = add_in_order(&at->state, mine) + mine;
  auto arrivals = [](u64 state) { return int(state % ONE_LAUNCH / ONE_ARRIVAL); };
  if (arrivals(state) == merge.count) {
    atomicAdd(&at->state, ONE_LAUNCH - state % ONE_LAUNCH); // ready for the next launch
    return u32(state) | own;
  }
#pragma unroll 1
  for (int polls = 0; lingers; polls++) {
    u64 now = load_in_order(&at->state);
    if (now / ONE_LAUNCH != state / ONE_LAUNCH || arrivals(now) == merge.count) return own;
    lingers = polls < MOST_POLLS || atomicCAS(&at->state, now, now | own) != now;
  }
  return 0;
}

// The threads that wrote an item's result, with a barrier and a word of shared memory that are theirs alone.
struct Crew {
  int thread, barrier;
  u32 *word;
};

template <int THREADS>
DEVICE void merge_upward(const Params &p, const Item &item, Crew crew) {
  auto *merges = reinterpret_cast<firt_merge *>(reinterpret_cast<char *>(p.tables) + header(p).merges);
  int slot = item.slot, index = item.merge, rows = item.heads * item.rows;
  while (slot >= 0) {
    firt_merge *at = merges + index, merge = {0, at->first_slot, at->count, at->slices, at->slot, at->merge};
    sync_threads<THREADS>(crew.barrier);
    if (crew.thread == 0) *crew.word = arrive(at, merge, slot - merge.first_slot, item.next == 0);
    sync_threads<THREADS>(crew.barrier);
    u32 slices = *crew.word;
    sync_threads<THREADS>(crew.barrier);
    if (!slices) return;
#pragma unroll 1
    for (; slices; slices &= slices - 1) {
      int slice = __ffs(slices) - 1;
      int2 range = {slice * rows / merge.slices, (slice + 1) * rows / merge.slices};
      if ((range.y - range.x) * (V_DIM / 4) > 2 * THREADS)
        merge_slots<THREADS, 4, 3>(p, item, merge, range, crew.thread);
      else
        merge_slots<THREADS, 1, 8>(p, item, merge, range, crew.thread);
    }
    slot = merge.slot, index = merge.merge;
  }
}

// `slot` is the item's, which a caller may have loaded early.
template <int THREADS>
DEVICE void merge_if_due(const Params &p, const Item &item, int slot, Crew crew) {
  if (slot >= 0) merge_upward<THREADS>(p, item, crew);
  __syncwarp(); // else the compiler takes all later items for divergent, and spills
}
