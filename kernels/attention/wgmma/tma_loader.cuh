// The TMA loader: one warp streams K, one V, and two Q, so that no pipeline waits behind another.
#include "attention/wgmma/q_loader.cuh"
#include "attention/wgmma/transposer.cuh"

// A tile is a box for each panel of each run of keys that a page holds. Each lane looks up one run. Boxes
// past the request's end repeat its last, and may bring any bytes. The maps count 16-bit words, whatever the
// format.
template <int PANELS, int TAIL_PANELS, bool LATE, class Pipeline>
DEVICE void load_boxes(const Params &p, const firt_tensor_map &map, const firt_tensor_map *tail_map,
                       const Item &item, int key, const Pipeline &pipeline) {
  constexpr int OWN_PANELS = LATE ? LATE_PANELS : PANELS + TAIL_PANELS - LATE_PANELS;
  Place place = place_of<true>(p, item, key + lane_index() * BOX_KEYS);
  if (PAGED) place.token -= place.token % BOX_KEYS;
  pipeline.wait_until_empty();
  if (elect_one()) pipeline.full().arrive_expecting(OWN_PANELS * TILE_KV * PANEL);
#pragma unroll 1
  for (int box = 0; box < TILE_KV / BOX_KEYS; box++) {
    int page = __shfl_sync(ALL_LANES, place.page, box), token = __shfl_sync(ALL_LANES, place.token, box);
    if (!elect_one()) continue;
#pragma unroll
    for (int panel = 0; panel < PANELS + TAIL_PANELS; panel++)
      if (is_late(panel) == LATE)
        copy_box(pipeline.tile() + (panel * TILE_KV + box * BOX_KEYS) * PANEL,
                 panel < PANELS ? &map : tail_map,
                 {(panel < PANELS ? panel : panel - PANELS) * PANEL / 2, token, item.first_head, page},
                 pipeline.full());
  }
}

template <class Pipeline, int PANELS, int TAIL_PANELS = 0, bool LATE = false>
DEVICE void stream_tiles(const Params &p, const Item *item, const firt_tensor_map &map,
                         const firt_tensor_map *tail_map = nullptr) {
  Pipeline pipeline;
  for (; item; item = next_item(p, *item)) {
    TileOrder order(p, *item);
    if (order.first == order.end) continue;
#pragma unroll 1
    for (int place = order.start;; place = order.after(place)) {
      load_boxes<PANELS, TAIL_PANELS, LATE>(p, map, tail_map, *item, Walk::tile_at(p, *item, place).key,
                                            pipeline);
      pipeline.advance();
      if (order.is_last(place)) break;
    }
  }
}

DEVICE void produce(const firt_mapped_params &all, const Item *item, int warp) {
  const Params &p = all.params;
  if (warp == 0) {
    stream_tiles<KPipeline, KPart::PANELS, KTail::PANELS>(p, item, all.k_map, &all.rope_map);
  } else if (warp == 1) {
    if (FP8_GEMMS)
      stream_tiles<LandingPipeline, V_PANELS>(p, item, all.v_map);
    else if (!MLA)
      stream_tiles<VPipeline, V_PANELS>(p, item, all.v_map);
    else if (HAS_LATE_PART)
      stream_tiles<VPipeline, V_PANELS, 0, true>(p, item, all.k_map);
  } else {
    QueryLoader queries;
    Transposer values;
    for (; item; item = next_item(p, *item)) {
      if (uniform(item->first_key == item->end_key))
        queries.write_empty_rows(p, *item);
      else
        queries.load(p, *item);
      __syncwarp(); // else the compiler takes all that follows for divergent
      if constexpr (FP8_GEMMS) values.transpose(p, *item);
    }
    queries.finish(p);
  }
}
