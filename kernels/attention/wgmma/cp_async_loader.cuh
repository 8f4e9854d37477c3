// The cp.async loader, a producer for pages of odd sizes and for gathered keys.
//
// One warp cannot issue a tile's copies in time, so all four share each tile, and take K, V and Q in the
// order in which the consumers need them. A tile is handed over a round after its copies began.
#include "attention/wgmma/warp_rows.cuh"

DEVICE void produce(const firt_mapped_params &all, const Item *items, int) {
  const Params &p = all.params;
  KPipeline keys;
  VPipeline values;
  QueryLoader queries;
  bool has_started = false;
  for_each_item(p, items, [&](const Item &item, int first, int end) {
    int head = uniform(item.first_head);
#pragma unroll 1
    for (int place = first; place < end; place += TILE_KV) {
      WarpRows rows = WarpRows::at(p, item, place);
      if (has_started) wait_for_copies<!MLA>(), hand_over(keys);
      keys.wait_until_empty();
      copy_part<KPart>(keys.tile(), p.k, head, rows);
      copy_part<KTail>(keys.tile() + TAIL_OFFSET, p.k_rope, head, rows);
      commit_copies();
      if (!MLA) {
        if (has_started) wait_for_copies<1>(), hand_over(values);
        values.wait_until_empty();
        copy_part<VPart>(values.tile(), p.v, head, rows);
        commit_copies();
      }
      if (place == first) queries.load(p, item);
      __syncwarp();
      has_started = true;
    }
  });
  if (has_started) wait_for_copies<!MLA>(), hand_over(keys);
  if (!MLA && has_started) wait_for_copies<0>(), hand_over(values);
  queries.finish(p);
}
