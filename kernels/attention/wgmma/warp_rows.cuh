// How the four warps of a producer that does without TMA share the rows of a tile.
#pragma once
#include "attention/wgmma/q_loader.cuh"

constexpr int WARP_ROWS = WARP / PANEL_CHUNKS, ROWS_AT_ONCE = 4 * WARP_ROWS, ROUNDS = TILE_KV / ROWS_AT_ONCE;
static_assert(ROUNDS * ROWS_AT_ONCE == TILE_KV, "the threads must share a tile's rows evenly");

// A thread's row in the first round.
DEVICE int own_row() { return threadIdx.x / PANEL_CHUNKS; }

// The first step in finding a warp's rows of a tile: with indices, each lane starts to read that of one row.
struct RowEntries {
  static constexpr int EACH = divide_up(ROUNDS * WARP_ROWS, WARP);
  int place, entries[EACH];

  static DEVICE int row(int i) {
    int index = i * WARP + lane_index();
    return index / WARP_ROWS * ROWS_AT_ONCE + threadIdx.x / WARP * WARP_ROWS + index % WARP_ROWS;
  }

  RowEntries() = default;
  DEVICE RowEntries(const Params &p, const Item &item, int place) : place(place) {
    if (!GATHERS) return;
    Gather gather(p, item, item.first_head);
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

  DEVICE WarpRows(const Params &p, const Item &item, const RowEntries &at) {
    if constexpr (GATHERS) {
      Gather gather(p, item, item.first_head);
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        int key = gather.key_to_load(p, item, at.entries[i], at.place + at.row(i));
        reals[i] = __ballot_sync(ALL_LANES, key != NO_KEY);
        places[i] = place_of_gathered(p, item, key);
      }
    } else {
      int key = Walk::tile_at(p, item, at.place).key;
      first_real = BATCH_INVARIANT ? uniform(window_start(p, item)) - key : 0;
      end_real = uniform(Walk::key_limit(item)) - key;
#pragma unroll
      for (int i = 0; i < EACH; i++) places[i] = place_of(p, item, key + at.row(i));
    }
  }

  // The lane that looked up the thread's row.
  static DEVICE int finder(int round) { return round * WARP_ROWS % WARP + lane_index() / PANEL_CHUNKS; }

  DEVICE bool is_real(int round) const {
    if (GATHERS) return reals[round * WARP_ROWS / WARP] >> finder(round) & 1;
    int row = own_row() + round * ROWS_AT_ONCE;
    return row < end_real && (!BATCH_INVARIANT || row >= first_real);
  }

  DEVICE const char *in(const firt_strided &kv, int head, int round) const {
    u64 own = u64(places[round * WARP_ROWS / WARP].in(kv, head_of(kv, head)));
    return reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, finder(round)));
  }
};

// Asks L2 for an item's rows of Q and its first indices. Items that gather are short, and would otherwise
// each start with several trips to DRAM.
DEVICE void prefetch_item(const Params &p, const Item &item) {
  auto fetch = [](const char *row, int bytes) {
    for (int byte = own_chunk() * PANEL; byte < bytes; byte += PANEL_CHUNKS * PANEL)
      prefetch_line(row + byte);
  };
  Gather gather(p, item, item.first_head);
  int place = item.first_key + threadIdx.x * (PANEL / 4) * INDEX_BLOCK;
  if (place < gather.end_place) prefetch_line(gather.address_of(p, place));
#pragma unroll 1
  for (int i = own_row(); i < item.rows; i += ROWS_AT_ONCE) {
    Row row = row_of(p, item, item.first_head, i);
    fetch(row.in<char>(p.q), KPart::CHANNELS * QFormat::BYTES);
    fetch(row.in<char>(p.q_rope), KTail::CHANNELS * QFormat::BYTES);
  }
  __syncwarp();
}

// Call it at each tile, with the places that the item has left. L2 is asked for the next item itself at the
// last tile but two, and a tile later for what that item reads.
DEVICE void prefetch_next_item(const Params &p, const Item &item, int left) {
  int tiles = divide_up(left, TILE_KV);
  const Item *next = GATHERS && (tiles == 3 || tiles == 2) ? next_item(p, item) : nullptr;
  if (next) tiles == 3 ? prefetch_line(next) : prefetch_item(p, *next);
}

// Tells the consumers that a warp's rows of the tile are in shared memory.
template <class Pipeline>
DEVICE void hand_over(Pipeline &pipeline) {
  fence_async_proxy();
  __syncwarp();
  if (lane_index() == 0) pipeline.full().arrive();
  pipeline.advance();
}
