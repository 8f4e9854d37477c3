// The converting loader, a producer for all that the widening one cannot take: FP4, block scales, FP8
// latents and gathered keys.
//
// A tile goes from global memory through registers, since the GEMMs leave shared memory no bandwidth for a
// second pass. Registers hold too little to hide the latency of DRAM, so L2 is asked for the next tile.
#include "attention/wgmma/convert.cuh"

DEVICE void produce(const firt_mapped_params &all, const Item *items, int) {
  const Params &p = all.params;
  KPipeline keys;
  VPipeline values;
  QueryLoader queries;
  for_each_item(p, items, [&](const Item &item, int first, int end) {
    int head = uniform(item.first_head);
    auto rows_at = [&](int place) { return WarpRows::at(p, item, place); };
    WarpRows rows = rows_at(first), next = rows_at(first + TILE_KV);
    prefetch_tile(p, head, rows);
#pragma unroll 1
    for (int place = first; place < end; place += TILE_KV) {
      prefetch_tile(p, head, next);
      convert_part<KPart, QkFormat>(keys, 0, p.k, p.k_scales, head, rows);
      if constexpr (KTail::CHANNELS > 0)
        convert_part<KTail, QkFormat>(keys, TAIL_OFFSET, p.k_rope, p.k_scales, head, rows);
      hand_over(keys);
      if (place == first) queries.load(p, item);
      __syncwarp();
      WarpRows after = rows_at(place + 2 * TILE_KV);
      if (!MLA) convert_part<VPart, PFormat>(values, 0, p.v, p.v_scales, head, rows), hand_over(values);
      rows = next, next = after;
    }
  });
  queries.finish(p);
}
