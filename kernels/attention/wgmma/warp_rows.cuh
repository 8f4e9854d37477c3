// How the four warps of a producer that does without TMA share the rows of a tile.
#include "attention/wgmma/q_loader.cuh"

constexpr int WARP_ROWS = WARP / PANEL_CHUNKS, ROWS_AT_ONCE = 4 * WARP_ROWS, ROUNDS = TILE_KV / ROWS_AT_ONCE;
static_assert(ROUNDS * ROWS_AT_ONCE == TILE_KV, "the threads must share a tile's rows evenly");

// A thread's row in the first round.
DEVICE int own_row() { return threadIdx.x / PANEL_CHUNKS; }

// The first step in finding a warp's gathered rows of a tile: each lane starts to read the index of one.
struct RowEntries {
  static constexpr int EACH = divide_up(ROUNDS * WARP_ROWS, WARP);
  int place, entries[EACH];

  static DEVICE int row(int i) {
    int index = i * WARP + lane_index();
    return index / WARP_ROWS * ROWS_AT_ONCE + threadIdx.x / WARP * WARP_ROWS + index % WARP_ROWS;
  }

  DEVICE RowEntries(const Params &p, const Gather &gather, int place) : place(place) {
#pragma unroll
    for (int i = 0; i < EACH; i++)
      entries[i] = row(i) < TILE_KV ? gather.entry_at(p, place + row(i)) : NO_KEY;
  }
};

// The rows of a tile that a warp copies. Each lane looks up one, and tells the lanes that copy it. Rows that
// are not real become zeros.
struct WarpRows {
  static constexpr int EACH = RowEntries::EACH;
  Place places[EACH];
  int first_real, end_real; // rows of the tile
  u32 reals[EACH];          // with indices, a bit for each lane instead

  DEVICE WarpRows(const Params &p, const Item &item, int key)
      : first_real(BATCH_INVARIANT ? uniform(window_start(p, item)) - key : 0),
        end_real(uniform(Walk::key_limit(item)) - key) {
#pragma unroll
    for (int i = 0; i < EACH; i++) places[i] = place_of(p, item, key + RowEntries::row(i));
  }

  DEVICE WarpRows(const Params &p, const Item &item, const Gather &gather, const RowEntries &at) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      int key = gather.key_to_load(p, item, at.entries[i], at.place + at.row(i));
      reals[i] = __ballot_sync(ALL_LANES, key != NO_KEY);
      places[i] = place_of_gathered(p, gather, key);
    }
  }

  static DEVICE WarpRows at(const Params &p, const Item &item, int place) {
    if (!GATHERS) return {p, item, Walk::tile_at(p, item, place).key};
    Gather gather(p, item, item.first_head);
    return {p, item, gather, {p, gather, place}};
  }

  // The lane that looked up the thread's row.
  static DEVICE int finder(int round) { return round * WARP_ROWS % WARP + lane_index() / PANEL_CHUNKS; }

  DEVICE bool is_real(int round) const {
    if (GATHERS) return reals[round * WARP_ROWS / WARP] >> finder(0) & 1u << round * WARP_ROWS % WARP;
    int row = own_row() + round * ROWS_AT_ONCE;
    return row < end_real && (!BATCH_INVARIANT || row >= first_real);
  }

  DEVICE const char *in(const firt_strided &kv, int head, int round) const {
    u64 own = u64(places[round * WARP_ROWS / WARP].in(kv, head_of(kv, head)));
    return reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, finder(round)));
  }
};

// Copies a part's panels from FIRST up to END. row_at(round) is where the thread's row starts.
template <class Part, int FIRST, int END, class RowAt>
DEVICE void copy_panels(u32 tile, const WarpRows &rows, RowAt row_at) {
  constexpr int BYTES = (END * PANEL < Part::BYTES ? END * PANEL : Part::BYTES) - FIRST * PANEL;
  u32 to = tile + FIRST * TILE_KV * PANEL + tile_offset<TILE_KV>(own_row(), own_chunk());
#pragma unroll
  for (int round = 0; FIRST < END && round < ROUNDS; round++)
    copy_row<TILE_KV, BYTES>(to + round * ROWS_AT_ONCE * PANEL,
                             row_at(round) + FIRST * PANEL + own_chunk() * CHUNK, rows.is_real(round),
                             cache_policy(false));
}

template <class Part>
DEVICE void copy_part(u32 tile, const firt_strided &kv, int head, const WarpRows &rows) {
  copy_panels<Part, 0, Part::PANELS>(tile, rows, [&](int round) { return rows.in(kv, head, round); });
}

// Tells the consumers that a warp's rows of the tile are in shared memory.
template <class Pipeline>
DEVICE void hand_over(Pipeline &pipeline) {
  fence_async_proxy();
  __syncwarp();
  if (lane_index() == 0) pipeline.full().arrive();
  pipeline.advance();
}

// Calls load(item, first key, end key) for each item that has keys, and writes the rows of the others.
template <class Load>
DEVICE void for_each_item(const Params &p, const Item *item, Load load) {
  for (; item; item = next_item(p, *item)) {
    int first = uniform(item->first_key), end = uniform(item->end_key);
    if (first == end) QueryLoader::write_empty_rows(p, *item);
    __syncwarp(); // else the compiler takes all that follows for divergent
    if (first != end) load(*item, first, end);
  }
}
