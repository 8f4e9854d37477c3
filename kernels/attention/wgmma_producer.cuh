// The producer warpgroup: one warp streams K, one V, and two Q, so that no ring waits behind another.
#pragma once
#include "attention/output.cuh"
#include "attention/wgmma_pipeline.cuh"

// A tile by TMA, a box for each panel of each run of keys that a page holds. Each lane looks up one run.
// Boxes past the request's end repeat its last, and may bring any bytes.
template <int PANELS, class Ring>
DEVICE void load_boxes(const Params &p, const firt_tensor_map &map, const Item &item, int key,
                       const Ring &ring) {
  constexpr int BOX = BOX_KEYS ? BOX_KEYS : TILE_KV;
  Place place = place_of(p, item, key + lane_index() * BOX);
  if (PAGED) place.token -= place.token % BOX;
  ring.wait_until_empty();
  if (elect_one()) ring.full().arrive_expecting(PANELS * TILE_KV * PANEL);
#pragma unroll 1
  for (int box = 0; box < TILE_KV / BOX; box++) {
    int page = __shfl_sync(ALL_LANES, place.page, box), token = __shfl_sync(ALL_LANES, place.token, box);
    if (!elect_one()) continue;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      copy_box(ring.tile() + (panel * TILE_KV + box * BOX) * PANEL, &map,
               {panel * PANEL / KvFormat::BYTES, token, item.first_head, page}, ring.full());
  }
}

// A tile by cp.async, for pages of any size. Each lane looks up a row, and eight lanes copy it.
template <int ROW_BYTES, class Ring>
DEVICE void load_rows(const Params &p, const firt_strided &kv, const Item &item, int key, const Ring &ring) {
  constexpr int ROWS_AT_ONCE = WARP / PANEL_CHUNKS;
  Place next = place_of(p, item, key + lane_index());
  ring.wait_until_empty();
#pragma unroll 1
  for (int first = 0; first < TILE_KV; first += WARP) {
    u64 own_row = u64(next.in(kv, head_of(kv, item.first_head)));
    next = place_of(p, item, key + first + WARP + lane_index());
#pragma unroll 2
    for (int i = lane_index() / PANEL_CHUNKS; i < min(WARP, TILE_KV - first); i += ROWS_AT_ONCE) {
      const char *from = reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own_row, i));
      copy_row<TILE_KV, ROW_BYTES>(ring.tile() + tile_offset<TILE_KV>(first + i, own_chunk()),
                                   from + own_chunk() * CHUNK, key + first + i < key_limit(item),
                                   cache_policy(false));
    }
  }
  ring.full().arrive_after_copies();
}

template <int ROW_BYTES, class Ring>
DEVICE void stream_tiles(const Params &p, const firt_strided &kv, const firt_tensor_map &map,
                         const Item *item) {
  Ring ring;
  for (; item; item = next_item(p, *item))
#pragma unroll 1
    for (int place = item->first_key; place < item->end_key; place += TILE_KV) {
      int key = tile_at(p, *item, place).key;
      if constexpr (BOX_KEYS > 0)
        load_boxes<divide_up(ROW_BYTES, PANEL)>(p, map, *item, key, ring);
      else
        load_rows<ROW_BYTES>(p, kv, *item, key, ring);
      ring.advance();
    }
}

// Packed rows are no box of q unless the group divides the tile, so Q comes by cp.async.
DEVICE void stream_queries(const Params &p, const Item *item) {
  int thread = threadIdx.x % Q_THREADS;
  QRing ring;
  for (; item; item = next_item(p, *item)) {
    if (item->first_key == item->end_key) {
#pragma unroll 1
      for (int i = thread / WARP; i < item->rows; i += Q_THREADS / WARP)
        write_empty_row(p, row_of(p, *item, item->first_head, i));
      continue;
    }
    ring.wait_until_empty();
#pragma unroll 1
    for (int i = thread / PANEL_CHUNKS; i < TILE_Q; i += Q_THREADS / PANEL_CHUNKS)
      copy_row<TILE_Q, K_ROW_BYTES>(ring.tile() + tile_offset<TILE_Q>(i, own_chunk()),
                                    row_of(p, *item, item->first_head, i).in<char>(p.q) + own_chunk() * CHUNK,
                                    i < item->rows, cache_policy(true));
    ring.full().arrive_after_copies();
    ring.advance();
  }
  write_padding(p, (blockIdx.x * Q_THREADS + thread) / WARP, gridDim.x * (Q_THREADS / WARP));
}

DEVICE void produce(const firt_mapped_params &all, const Item *item, int warp) {
  const Params &p = all.params;
  if (warp == 0)
    stream_tiles<K_ROW_BYTES, KRing>(p, p.k, all.k_map, item);
  else if (warp > 1)
    stream_queries(p, item);
  else if (!LATENT)
    stream_tiles<V_ROW_BYTES, VRing>(p, p.v, all.v_map, item);
  commit_copies();
  wait_for_copies<0>(); // a thread must outlive its copies
}
