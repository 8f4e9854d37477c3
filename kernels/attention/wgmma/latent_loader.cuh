// The latent loader, a producer that gathers wide latents, as they are or from a packed format.
//
// Only two tiles fit in shared memory, so no trip to memory may lie between a buffer's release and its refill
// that could have come earlier. A row's index, its page and its bytes therefore each load a tile before the
// next step needs them. 16-bit rows then come by cp.async, which tells the consumers itself. Packed rows are
// converted in registers.
#include "attention/wgmma/convert.cuh"

// Has L2 fetch the whole line. The next panel's load then needs no trip to DRAM of its own.
DEVICE uint2 load_with_line(const char *from) {
  uint2 two;
  asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(two.x), "=r"(two.y) : "l"(from) : "memory");
  return two;
}

// A packed row as one of its eight lanes holds it. The lanes have a word of its scales each.
struct PackedRow {
  Eight<KPart> values[KPart::PANELS];
  u32 scales;

  DEVICE void load(const Params &p, int head, const WarpRows &rows, int round) {
    const char *row = rows.in(p.k, head, round), *scale_row = rows.in(p.k_scales, head, round);
    bool real = rows.is_real(round);
    scales = real && has_scale_word() ? __ldca(reinterpret_cast<const u32 *>(scale_row) + own_chunk()) : 0;
#pragma unroll
    for (int panel = 0; panel < KPart::PANELS; panel++) {
      const char *from = row + (panel * PANEL_CHUNKS + own_chunk()) * PIECE;
      u32 *words = values[panel].words;
      if constexpr (Eight<KPart>::WORDS == 1) {
        words[0] = real ? __ldca(reinterpret_cast<const u32 *>(from)) : 0;
      } else {
        uint2 two = {};
        if (real) two = load_with_line(from);
        words[0] = two.x, words[Eight<KPart>::WORDS - 1] = two.y;
      }
    }
  }

  // Copies the row, as it is stored, to the start of its own place in the tile, and its scales to the end.
  static DEVICE void land(const Params &p, int head, const WarpRows &rows, u32 tile, int round) {
    bool real = rows.is_real(round);
    copy_row<TILE_KV, KPart::BYTES>(landing(tile, round, own_chunk() * CHUNK),
                                    rows.in(p.k, head, round) + own_chunk() * CHUNK, real,
                                    cache_policy(false));
    copy_async<4>(scale_landing(tile, round), rows.in(p.k_scales, head, round) + 4 * own_chunk(),
                  real && has_scale_word(), 0);
  }

  // Takes a row that has landed, which convert() may then overwrite.
  DEVICE void read(u32 tile, int round) {
    __syncwarp();
    scales = *shared_pointer<u32>(scale_landing(tile, round));
#pragma unroll
    for (int panel = 0; panel < KPart::PANELS; panel++) {
      int first = panel * PANEL_CHUNKS * PIECE;
      u32 from = landing(tile, round, first % PANEL + own_chunk() * PIECE) + first / PANEL * TILE_KV * PANEL;
      uint2 two = PIECE == 8 ? *shared_pointer<uint2>(from) : uint2{*shared_pointer<u32>(from)};
      values[panel].words[PIECE / 4 - 1] = two.y, values[panel].words[0] = two.x;
    }
    __syncwarp();
  }

  DEVICE void convert(u32 tile, int round) {
    u32 to = tile + tile_offset<TILE_KV>(own_row(), own_chunk()) + round * ROWS_AT_ONCE * PANEL, word;
    u32 own_block = 8u * own_chunk() / KPart::BLOCK; // within a panel
#pragma unroll
    for (int panel = 0; panel < KPart::PANELS; panel++) {
      constexpr int WORD_CHANNELS = 4 / KPart::SCALE_BYTES * KPart::BLOCK;
      if (64 * panel % WORD_CHANNELS == 0)
        word = __shfl_sync(ALL_LANES, scales, 64 * panel / WORD_CHANNELS, PANEL_CHUNKS) >> 8 * own_block;
      values[panel].scale = KPart::SCALE_BYTES == 4 ? word : u8(word >> 64 * panel / KPart::BLOCK % 4 * 8);
      *shared_pointer<uint4>(to + panel * TILE_KV * PANEL) = values[panel].template convert<QkFormat>();
    }
  }

private:
  static constexpr int PIECE = sizeof(Eight<KPart>::words);

  static DEVICE bool has_scale_word() { return 4 * own_chunk() < KPart::SCALES * KPart::SCALE_BYTES; }
  static DEVICE u32 row_in(u32 tile, int round) { return tile + (own_row() + round * ROWS_AT_ONCE) * PANEL; }

  // Odd rows swap their halves, so that neighbours read from different banks.
  static DEVICE u32 landing(u32 tile, int round, int byte) {
    return row_in(tile, round) + (byte ^ own_row() % 2u * (PANEL / 2));
  }
  static DEVICE u32 scale_landing(u32 tile, int round) {
    return row_in(tile, round) + (KPart::PANELS - 1) * TILE_KV * PANEL + 4 * lane_index();
  }
};

// Half of a tile's rows wait in registers, and the others land in the tile while those are converted. A warp
// can wait only for whole groups of loads to registers, so it has one group, for which the hand-over waits.
struct PackedTile {
  static_assert(!CONVERTS || ROUNDS == 4, "only tiles of 64 packed latents fit");
  static constexpr bool COPIES_TAIL = SAME<KTail::Format, QkFormat>;
  PackedRow held[2];

  DEVICE void load_first_half(const Params &p, int head, const WarpRows &rows) {
    held[0].load(p, head, rows, 0), held[1].load(p, head, rows, 1);
  }

  DEVICE void convert_first_half(const Params &p, int head, const KPipeline &keys, const WarpRows &rows) {
    keys.wait_until_empty();
    PackedRow::land(p, head, rows, keys.tile(), 2), commit_copies();
    PackedRow::land(p, head, rows, keys.tile(), 3);
    __syncwarp();                    // these keep ptxas from mixing the steps
    held[0].convert(keys.tile(), 0); // which frees registers for the tail
    if (COPIES_TAIL) copy_part<KTail>(keys.tile() + TAIL_OFFSET, p.k_rope, head, rows);
    commit_copies();
    held[1].convert(keys.tile(), 1);
    if constexpr (!COPIES_TAIL && KTail::CHANNELS > 0)
      convert_part<KTail, QkFormat>(keys, TAIL_OFFSET, p.k_rope, p.k_scales, head, rows);
    __syncwarp();
  }

  static DEVICE void convert_second_half(KPipeline &keys) {
    PackedRow landed;
    __syncwarp();
    wait_for_copies<1>(), landed.read(keys.tile(), 2), landed.convert(keys.tile(), 2);
    wait_for_copies<0>(), landed.read(keys.tile(), 3), landed.convert(keys.tile(), 3);
    hand_over(keys);
  }
};

// Copies a tile of 16-bit rows, part by part. The wait for the second leaves time for other work.
template <class Work>
DEVICE void copy_latents(const Params &p, int head, KPipeline &keys, WarpRows rows, Work meanwhile) {
  const char *starts[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) starts[round] = rows.in(p.k, head, round);
  auto row_at = [&](int round) { return starts[round]; };
  keys.wait_until_empty();
  copy_panels<KPart, 0, FIRST_LATE_PANEL>(keys.tile(), rows, row_at);
  copy_panels<KPart, V_PANELS, KPart::PANELS>(keys.tile(), rows, row_at);
  copy_part<KTail>(keys.tile() + TAIL_OFFSET, p.k_rope, head, rows);
  keys.full().arrive_after_copies();
  meanwhile();
  if (HAS_LATE_PART) {
    VPipeline late = {keys.stage, keys.phase};
    late.wait_until_empty();
    copy_panels<KPart, FIRST_LATE_PANEL, V_PANELS>(late.tile(), rows, row_at);
    late.full().arrive_after_copies();
  }
  keys.advance();
}

// Asks L2 for an item's rows of Q and its first indices. Items are short, and would otherwise each start with
// several trips to DRAM. `item` is a copy, so that it is read in one trip.
DEVICE void prefetch_item(const Params &p, Item item) {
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

DEVICE void produce(const firt_mapped_params &all, const Item *items, int) {
  const Params &p = all.params;
  KPipeline keys;
  QueryLoader queries;
  // Where several blocks share a query's heads, most of their loads hit L2 anyway, and asking only costs
  // time.
  [[maybe_unused]] bool prefetches = p.group.value <= TILE_Q;
  bool is_first = true; // a later item's Q must wait for its buffer, and so comes after a tile of keys
  for_each_item(p, items, [&](const Item &item, int first, int end) {
    int head = PACKED ? 0 : uniform(item.first_head);
    const Gather gather = Gather(p, item, head).made_uniform();
    int coming = uniform(item.next);
    auto entries_at = [&](int place) { return RowEntries(p, gather, place); };
    RowEntries starts[2] = {entries_at(first), entries_at(first + TILE_KV)},
               ahead = entries_at(first + 2 * TILE_KV);
    if (is_first) queries.load(p, item);
    __syncwarp();
    WarpRows rows(p, item, gather, starts[0]), next(p, item, gather, starts[1]);
#if CONVERTS
    PackedTile tile;
    tile.load_first_half(p, head, rows);
    if (prefetches) prefetch_tile(p, head, rows);
#endif
#pragma unroll 1
    for (int place = first; place < end; place += TILE_KV) {
      auto prefetch_coming = [&] {
        int tiles_left = divide_up(end - place, TILE_KV);
        if (coming && tiles_left == 3) prefetch_line(item_at(p, coming));
        if (coming && tiles_left == 2) prefetch_item(p, *item_at(p, coming));
      };
      auto advance = [&] {
        rows = next, next = {p, item, gather, ahead}, ahead = entries_at(place + 3 * TILE_KV);
      };
#if CONVERTS
      prefetch_coming();
      if (prefetches) prefetch_tile(p, head, next);
      tile.convert_first_half(p, head, keys, rows);
      advance(), tile.load_first_half(p, head, rows);
      tile.convert_second_half(keys);
#else
      copy_latents(p, head, keys, rows, [&] { prefetch_coming(), advance(); });
#endif
      if (place == first && !is_first) queries.load(p, item);
      is_first = false;
      __syncwarp();
    }
  });
  queries.finish(p);
}
