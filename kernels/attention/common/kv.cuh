// Where keys and values are, and how a tile of them is copied to shared memory.

constexpr int K_PANELS = KPart::PANELS + KTail::PANELS, V_PANELS = VPart::PANELS + VTail::PANELS;
constexpr int TAIL_OFFSET = KPart::PANELS * TILE_KV * PANEL;
constexpr int K_TILE_BYTES = K_PANELS * TILE_KV * PANEL;
constexpr int V_TILE_BYTES = MLA ? 0 : V_PANELS * TILE_KV * PANEL;

// Beside a tile of stored bytes are its scales, in rows of whole words. A latent's V has K's.
template <class Part>
constexpr int SCALE_ROW_BYTES = CONVERTS ? 0 : divide_up(Part::SCALES *Part::SCALE_BYTES, 4) * 4;
constexpr int K_SCALE_ROW_BYTES = SCALE_ROW_BYTES<KPart>,
              V_SCALE_ROW_BYTES = MLA ? K_SCALE_ROW_BYTES : SCALE_ROW_BYTES<VPart>;

// A key's place in the cache. Without pages, `token` counts from the start of the tensor.
struct Place {
  int page, token;

  DEVICE const char *in(const firt_strided &kv, const char *head) const {
    return head + offset(token, kv.token) + (PAGED ? offset(page, kv.page) : 0);
  }
};

DEVICE const char *head_of(const firt_strided &kv, int head) { return kv.data + offset(head, kv.head); }

DEVICE Place place_of_key(const Params &p, const unsigned &kv_begin, int key) {
  if constexpr (!PAGED) return {0, int(kv_begin) + key};
  int entry = key / p.page;
  return {ALL_SLOTS ? entry : p.page_ids[kv_begin + entry], key - entry * p.page.value};
}

// The place of NO_KEY is never read.
DEVICE Place place_of_gathered(const Params &p, const Gather &gather, int key) {
  return key == NO_KEY ? Place{} : place_of_key(p, gather.kv_begin, key);
}

// Keys past the item's last stand for the last, so that no table is read beyond the request. A loader that
// does not zero their rows must have the REAL ones, up to the request's end: a hidden key's NaN is looked for
// only in its own row.
template <bool REAL = false>
DEVICE Place place_of(const Params &p, const Item &item, int key) {
  return place_of_key(p, item.kv_begin, min(key, (REAL ? item.kv_len : Walk::key_limit(item)) - 1));
}

// Of the LANES threads that copy a row.
template <int LANES = PANEL_CHUNKS>
DEVICE int own_chunk() {
  return threadIdx.x % LANES;
}

// One thread's part in copying a row: a chunk of each panel, the first of which `to` and `from` point at. A
// GEMM reads 32 bytes at a time, so a row is padded to that with zeros.
template <int ROWS, int ROW_BYTES, int ALIGNMENT = KV_ALIGNMENT, int LANES = PANEL_CHUNKS>
DEVICE void copy_row(u32 to, const char *from, bool real, u64 policy) {
  constexpr int PIECE = ROW_BYTES % 8       ? 4
                        : ROW_BYTES % CHUNK ? 8
                                            : ALIGNMENT,
                PADDED = divide_up(ROW_BYTES, 32) * 32;
  // Before 13.4, ptxas makes an illegal instruction of a hinted cp.async whose address it has split into a
  // uniform part and a thread's. It cannot split this one, and blockIdx.z is 0.
  if (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1304) to |= blockIdx.z;
#pragma unroll
  for (int panel = 0; panel * PANEL < PADDED; panel++)
#pragma unroll
    for (int piece = 0; piece < CHUNK; piece += PIECE) {
      bool whole = (panel + 1) * PANEL <= ROW_BYTES;
      int byte = panel * PANEL + own_chunk<LANES>() * CHUNK + piece;
      if (whole || PADDED == LANES * CHUNK || byte < PADDED)
        copy_async<PIECE>(to + panel * ROWS * PANEL + piece, from + panel * PANEL + piece,
                          real && (whole || ROW_BYTES == LANES * CHUNK || byte < ROW_BYTES), policy);
    }
}

// THREADS threads copy tiles with cp.async, eight to a row, so that each request is a whole cache line, or
// four to a row of half that. Rows outside the item's keys become zeros: a stale NaN there would survive its
// zero weight.
//
// Where BOX_KEYS says that runs of keys lie in one page, a row's threads take a run of as many rows, and each
// the scales of one. A thread then looks up one page for them all.
template <int THREADS>
struct TileCopier {
  static constexpr bool IS_NARROW =
      KPart::BYTES <= PANEL / 2 && KTail::BYTES <= PANEL / 2 && VPart::BYTES <= PANEL / 2;
  static constexpr int LANES = IS_NARROW && 4 * TILE_KV % THREADS == 0 ? 4 : PANEL_CHUNKS;
  static constexpr int ROWS_AT_ONCE = THREADS / LANES, ROUNDS = TILE_KV / ROWS_AT_ONCE;
  static constexpr int SCALE_ROUNDS = divide_up(TILE_KV, THREADS); // a thread copies a whole row of scales
  static_assert(ROUNDS * ROWS_AT_ONCE == TILE_KV, "the threads must share a tile's rows evenly");

  static constexpr int RUN = BOX_KEYS ? LANES : 1;
  static_assert(ROUNDS % RUN == 0 && BOX_KEYS % RUN == 0, "the host promised runs that do not fit");

  const char *k_chunk, *v_chunk; // the thread's, in the first row of its head
  const char *k_first_scale, *v_first_scale;
  int head, first_key;
  // With runs, whose loop has registers to spare: where the thread's first row is in a tile, and its chunk of
  // it.
  int run_row = RUN > 1 ? pinned(u32(row(0))) : 0;
  u32 run_offset = RUN > 1 ? pinned(u32(tile_offset<TILE_KV>(row(0), own_chunk<LANES>()))) : 0;
  Place places[ROUNDS / RUN], scale_places[SCALE_ROUNDS];
  u32 gathered_rows, gathered_scales; // a bit for each round that has a key

  DEVICE TileCopier(const Params &p, int head)
      : k_chunk(pinned(head_of(p.k, head) + own_chunk<LANES>() * CHUNK)),
        v_chunk(pinned(head_of(p.v, head) + own_chunk<LANES>() * CHUNK)),
        k_first_scale(first_scale(p.k_scales, head)), v_first_scale(first_scale(p.v_scales, head)),
        head(head) {}

  static DEVICE const char *first_scale(const firt_strided &scales, int head) {
    return RUN > 1 ? pinned(head_of(scales, head) + offset(own_chunk<LANES>(), scales.token))
                   : head_of(scales, head);
  }

  static DEVICE int row(int round) {
    return (threadIdx.x % THREADS / LANES + round / RUN * ROWS_AT_ONCE) * RUN + round % RUN;
  }

  static DEVICE int scale_row(int round) { return threadIdx.x % THREADS + round * THREADS; }

  // Call it a tile ahead, so that the page ids arrive behind other work.
  DEVICE void locate(const Params &p, const Item &item, int key) {
    if constexpr (GATHERS) {
      gathered_rows = locate_gathered<false>(p, item, key, places);
      if (KPart::SCALES || VPart::SCALES) gathered_scales = locate_gathered<true>(p, item, key, scale_places);
      return;
    }
    first_key = key;
#pragma unroll
    for (int run = 0; run < ROUNDS / RUN; run++) places[run] = place_of(p, item, key + row(run * RUN));
#pragma unroll
    for (int round = 0; round < SCALE_ROUNDS; round++)
      if (RUN > 1)
        scale_places[round] = places[round];
      else if (KPart::SCALES || VPart::SCALES)
        scale_places[round] = place_of(p, item, key + scale_row(round));
  }

  // Only a team's FIRST tiles can start behind the window, and only if they were aligned.
  template <bool FIRST>
  DEVICE void copy(const Params &p, const Item &item, u32 k_tile, u32 v_tile, u32 k_scales, u32 v_scales,
                   u64 policy) const {
    constexpr bool IS_ALIGNED = BATCH_INVARIANT || (PAGED && BOX_KEYS);
    auto is_real = [&](int row, int after = 0) {
      int key = first_key + row;
      return key < Walk::key_limit(item) - after &&
             (!(FIRST && IS_ALIGNED) || key + after >= window_start(p, item));
    };
    copy_rows<KPart>(p.k, k_chunk, k_tile, is_real, policy);
    copy_rows<KTail>(p.k_rope, head_of(p.k_rope, head) + own_chunk<LANES>() * CHUNK, k_tile + TAIL_OFFSET,
                     is_real, policy);
    copy_scales<KPart>(p.k_scales, k_first_scale, k_scales, is_real);
    if (MLA) return;
    copy_rows<VPart>(p.v, v_chunk, v_tile, is_real, policy);
    copy_scales<VPart>(p.v_scales, v_first_scale, v_scales, is_real);
  }

private:
  // Returns a bit for each round that has a key.
  template <bool SCALES, int COUNT>
  DEVICE u32 locate_gathered(const Params &p, const Item &item, int first_place,
                             Place (&found)[COUNT]) const {
    static_assert(COUNT <= 32, "each round has a bit");
    auto place = [&](int round) { return first_place + (SCALES ? scale_row(round) : row(round)); };
    Gather gather(p, item, head);
    int entries[COUNT];
    u32 reals = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) entries[i] = gather.entry_at(p, place(i));
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      int key = gather.key_to_load(p, item, entries[i], place(i));
      found[i] = place_of_gathered(p, gather, key);
      reals |= u32(key != NO_KEY) << i;
    }
    __syncwarp();
    return reals;
  }

  template <class Part, class IsReal>
  DEVICE void copy_rows(const firt_strided &kv, const char *chunk, u32 tile, IsReal is_real,
                        u64 policy) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      int step = round % RUN, after = round / RUN * THREADS + step;
      u32 to = RUN > 1 ? ((tile + run_offset) ^ step * CHUNK) + after * PANEL
                       : tile + tile_offset<TILE_KV>(row(round), own_chunk<LANES>());
      copy_row<TILE_KV, Part::BYTES, KV_ALIGNMENT, LANES>(
          to, places[round / RUN].in(kv, chunk) + offset(step, kv.token),
          GATHERS   ? gathered_rows >> round & 1
          : RUN > 1 ? is_real(run_row, after)
                    : is_real(row(round)),
          policy);
    }
  }

  // cp.async moves no less than a word, so rows of odd sizes go through registers.
  template <class Part, class IsReal>
  DEVICE void copy_scales(const firt_strided &scales, const char *first, u32 to, IsReal is_real) const {
    constexpr int BYTES = Part::SCALES * Part::SCALE_BYTES, PIECE = PACKED           ? 4
                                                                    : BYTES % 8 == 0 ? 8
                                                                    : BYTES % 4 == 0 ? 4
                                                                                     : 1;
#pragma unroll
    for (int round = 0; BYTES && round < SCALE_ROUNDS; round++) {
      int row = scale_row(round);
      if (TILE_KV % THREADS && row >= TILE_KV) break;
      const char *from = scale_places[round].in(scales, first);
      u32 at = to + row * SCALE_ROW_BYTES<Part>;
      bool real = GATHERS ? gathered_scales >> round & 1 : is_real(row);
#pragma unroll
      for (int byte = 0; byte < BYTES; byte += PIECE)
        if constexpr (PIECE > 1)
          copy_async<PIECE>(at + byte, from + byte, real, 0);
        else
          *shared_pointer<char>(at + byte) = real ? from[byte] : 0;
    }
  }
};

// A mask may hide a key from every query, and a NaN or infinity in its value would survive the zero weights.
// THREADS threads, a row each, zero such rows of a V tile, of which they take CHUNKS. Returns whether this
// thread looked at its row.
//
// The tests go from cheap to dear. Most masks show a key to the query at its position, or to the last one.
// Most values are finite: read as f16, one that is not, in any of the formats, turns a product with zero into
// NaN. Values that have yet to be scaled get no such test.
template <int THREADS, int CHUNKS>
DEVICE bool clear_hidden_values(const Params &p, const Item &item, int kv_head, int first_key, u32 v_tile,
                                u32 scales = 0) {
  bool looked = false;
#pragma unroll 1
  for (int row = threadIdx.x % THREADS; row < TILE_KV; row += THREADS) {
    int key = first_key + row, last = item.q_len - 1, head = kv_head * p.group.value;
    int own_query = max(min(key * KV_STEP - first_query(p, item), last), 0);
    if (LIKELY(is_visible(p, item, own_query, head, key)) || is_visible(p, item, last, head, key)) continue;
    looked = true;
    auto chunk = [&](int index) { return shared_pointer<uint4>(v_tile + tile_offset<TILE_KV>(row, index)); };
    u32 nans = 0;
    auto probe = [&](u32 pair) {
      if (!CONVERTS && IS_FP8<VPart::Format>) nans = multiply_add_f16x2(pair << 8, 0, nans);
      nans = multiply_add_f16x2(pair, 0, nans);
    };
#pragma unroll 4
    for (int index = 0; index < CHUNKS; index++) {
      uint4 words = *chunk(index);
      probe(words.x), probe(words.y), probe(words.z), probe(words.w);
    }
    if ((!V_SCALE_ROW_BYTES && LIKELY(!nans)) || any_row_sees(p, item, kv_head, key)) continue;
#pragma unroll 1
    for (int index = 0; index < CHUNKS; index++) *chunk(index) = {};
    for (int byte = 0; byte < V_SCALE_ROW_BYTES; byte += 4)
      *shared_pointer<u32>(scales + row * V_SCALE_ROW_BYTES + byte) = 0;
  }
  __syncwarp();
  return looked;
}
