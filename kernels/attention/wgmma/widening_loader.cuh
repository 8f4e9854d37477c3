// The widening loader, a producer for FP8 keys and values under 16-bit GEMMs.
//
// Each warp has a quarter of a tile's rows. It fetches their bytes to a landing place, LANDINGS tiles ahead,
// and widens them from there into the pipeline, a row for each lane. No warp waits for another.
#include "attention/wgmma/warp_rows.cuh"

constexpr int WARP_KEYS = TILE_KV / 4;
static_assert(WARP % WARP_KEYS == 0, "the lanes must share a warp's rows evenly");

// The next tile to fetch, in this item or a later one.
struct Lookahead {
  const Item *item;
  int first_row, place, end, head;
  Place own; // of the lane's row
  bool is_real;

  DEVICE Lookahead(const Params &p, const Item *first, int warp) : first_row(warp * WARP_KEYS) {
    enter(p, first);
  }

  DEVICE void advance(const Params &p) {
    if (!item) return;
    place += TILE_KV;
    place < end ? locate(p) : enter(p, next_item(p, *item));
  }

private:
  DEVICE void enter(const Params &p, const Item *next) {
    item = skip_keyless(p, next);
    if (!item) return;
    place = uniform(item->first_key), end = uniform(item->end_key), head = uniform(item->first_head);
    locate(p);
  }

  DEVICE void locate(const Params &p) {
    int key = Walk::tile_at(p, *item, place).key + first_row + lane_index() % WARP_KEYS;
    own = place_of<(BOX_KEYS > 0)>(p, *item, key);
    is_real = key < Walk::key_limit(*item) && (!BATCH_INVARIANT || key >= window_start(p, *item));
  }
};

// One warp's landing places for K or for V.
template <class Part, class To, bool IS_V>
struct Landing {
  static constexpr int PANELS = divide_up(Part::BYTES, PANEL), CHUNKS = Part::BYTES / CHUNK;
  int warp;

  DEVICE u32 tile(int stage) const {
    return KPipeline::base() + LANDING_OFFSET + stage * LANDING_BYTES +
           IS_V * divide_up(DIM, PANEL) * TILE_KV * PANEL;
  }
  DEVICE Barrier landed(int stage) const {
    return {KPipeline::base() + BARRIER_OFFSET + PIPELINE_BARRIER_BYTES +
            ((stage * 2 + IS_V) * 4 + warp) * 8};
  }

  DEVICE void fetch(const firt_strided &kv, const firt_tensor_map &map, const Lookahead &at,
                    int stage) const {
    if constexpr (BOX_KEYS > 0) {
      if (!at.item) return;
      if (elect_one()) landed(stage).arrive_expecting(PANELS * WARP_KEYS * PANEL);
#pragma unroll
      for (int row = 0; row < WARP_KEYS; row += BOX_KEYS) {
        int page = __shfl_sync(ALL_LANES, at.own.page, row),
            token = __shfl_sync(ALL_LANES, at.own.token, row);
        if (PAGED) token &= -BOX_KEYS;
        if (!elect_one()) continue;
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
          copy_box(tile(stage) + (panel * TILE_KV + at.first_row + row) * PANEL, &map,
                   {panel * PANEL / 2, token, at.head, page}, landed(stage));
      }
    } else {
      u64 own = u64(at.own.in(kv, head_of(kv, at.head)));
      u32 real_rows = __ballot_sync(ALL_LANES, at.is_real);
#pragma unroll
      for (int round = 0; at.item && round < WARP_KEYS / WARP_ROWS; round++) {
        int row = round * WARP_ROWS + lane_index() / PANEL_CHUNKS;
        copy_row<TILE_KV, Part::BYTES>(tile(stage) + tile_offset<TILE_KV>(at.first_row + row, own_chunk()),
                                       reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, row)) +
                                           own_chunk() * CHUNK,
                                       real_rows >> row & 1, cache_policy(false));
      }
      commit_copies();
    }
  }

  // `count` tiles have been widened before this one. Rows for which is_stale(row) become zeros.
  template <class Pipeline, class IsStale>
  DEVICE void widen(Pipeline &pipeline, u32 count, IsStale is_stale) const {
    constexpr int SHARERS = WARP / WARP_KEYS, EACH = divide_up(CHUNKS, SHARERS),
                  BATCH = CONSUMERS == 3   ? 2
                          : CONSUMERS == 2 ? 4
                                           : 8;
    int row = warp * WARP_KEYS + lane_index() % WARP_KEYS, sharer = lane_index() / WARP_KEYS;
    u32 from = pinned(tile(count % LANDINGS) + tile_offset<TILE_KV>(row, sharer)),
        to = pipeline.tile() + tile_offset<TILE_KV>(row, 2 * sharer);
    auto at = [](u32 first, int chunk) {
      return shared_pointer<uint4>((first ^ chunk % PANEL_CHUNKS * CHUNK) +
                                   chunk / PANEL_CHUNKS * TILE_KV * PANEL);
    };
    if (BOX_KEYS)
      landed(count % LANDINGS).wait(count / LANDINGS % 2);
    else
      wait_for_copies<2 * LANDINGS - 1>(), __syncwarp();
    pipeline.wait_until_empty();
#pragma unroll
    for (int first = 0; first < EACH; first += BATCH) {
      uint4 bytes[BATCH];
#pragma unroll
      for (int i = first; i < first + BATCH && i < EACH; i++) bytes[i - first] = *at(from, i * SHARERS);
#pragma unroll
      for (int i = first; i < first + BATCH && i < EACH; i++) {
        uint4 b = bytes[i - first];
        *at(to, 2 * i * SHARERS) = widen_eight<To, typename Part::Format>({b.x, b.y});
        *at(to, 2 * i * SHARERS + 1) = widen_eight<To, typename Part::Format>({b.z, b.w});
      }
    }
    if (!LIKELY(!is_stale(row)))
#pragma unroll
      for (int i = 0; i < 2 * EACH; i++) *at(to, i / 2 * 2 * SHARERS + i % 2) = {};
    hand_over(pipeline);
  }
};

DEVICE void produce(const firt_mapped_params &all, const Item *item, int warp) {
  const Params &p = all.params;
  KPipeline keys;
  VPipeline values;
  QueryLoader queries;
  Landing<KPart, QkFormat, false> k = {warp};
  Landing<VPart, PFormat, true> v = {warp};
  if (BOX_KEYS && lane_index() < LANDINGS) k.landed(lane_index()).init(1), v.landed(lane_index()).init(1);
  fence_async_proxy();
  __syncwarp();
  Lookahead ahead(p, item, warp);
#pragma unroll 1
  for (int stage = 0; stage < LANDINGS; stage++)
    k.fetch(p.k, all.k_map, ahead, stage), v.fetch(p.v, all.v_map, ahead, stage), ahead.advance(p);
  for (u32 count = 0; item; item = next_item(p, *item)) {
    int keys_left = uniform(item->end_key - item->first_key);
    if (keys_left == 0) queries.write_empty_rows(p, *item);
    __syncwarp(); // else the compiler takes all that follows for divergent
#pragma unroll 1
    for (bool is_first = true; keys_left > 0; keys_left -= TILE_KV, count++, is_first = false) {
      k.widen(keys, count, [](int) { return false; });
      k.fetch(p.k, all.k_map, ahead, count % LANDINGS);
      if (is_first) queries.load(p, *item);
      __syncwarp();
      // TMA brings any bytes outside the keys that the request sees, and a NaN would survive its zero weight.
      v.widen(values, count, [&](int row) {
        if (!BOX_KEYS || LIKELY(!is_first && keys_left > TILE_KV)) return false;
        int key = Walk::tile_at(p, *item, item->end_key - keys_left).key + row;
        return key < window_start(p, *item) || key >= window_end(p, *item);
      });
      v.fetch(p.v, all.v_map, ahead, count % LANDINGS);
      ahead.advance(p);
    }
  }
  queries.finish(p);
}
