// How a producer takes rows through registers and converts them, and asks L2 for later ones.
#include "attention/wgmma/warp_rows.cuh"

constexpr int LOADING_REGISTERS = PRODUCER_REGISTERS - 40;

// Eight channels as they are stored, which become one chunk of the tile.
template <class Part>
struct Eight {
  using From = typename Part::Format;
  static constexpr int WORDS = 4 / Part::PAIRS;
  u32 words[WORDS], scale;

  DEVICE void load(const char *row, const char *scales, int channel, bool real) {
    const char *from = row + channel / 8 * 4 * WORDS;
    uint4 loaded = {};
    auto two_at = [&](int index) { return __ldcg(reinterpret_cast<const uint2 *>(from) + index); };
    if (real && WORDS == 1) loaded = {__ldcg(reinterpret_cast<const u32 *>(from))};
    if (real && WORDS == 4 && KV_ALIGNMENT == CHUNK) {
      loaded = __ldcg(reinterpret_cast<const uint4 *>(from));
    } else if (real && WORDS > 1) {
      uint2 low = two_at(0), high = WORDS == 4 ? two_at(1) : low;
      loaded = {low.x, low.y, high.x, high.y};
    }
#pragma unroll
    for (int i = 0; i < WORDS; i++)
      words[i] = i == 0 ? loaded.x : i == 1 ? loaded.y : i == 2 ? loaded.z : loaded.w;
    scale = real ? Part::scale_of(scales, channel) : 0;
  }

  template <class To>
  DEVICE uint4 convert() const {
    auto pair = [&](int i) {
      if constexpr (IS_FP8<From> && SAME<typename Part::Scale, format::e8m0> && SAME<To, format::bf16>)
        return scaled_in_bf16(i);
      else
        return Operand<Part, To, false>(words[i / Part::PAIRS], scale, scale).pairs[i % Part::PAIRS];
    };
    if (WORDS > 1) return {pair(0), pair(1), pair(2), pair(3)};
    return {__byte_perm(pair(0), pair(1), 0x5410), __byte_perm(pair(2), pair(3), 0x5410),
            __byte_perm(pair(0), pair(1), 0x7632), __byte_perm(pair(2), pair(3), 0x7632)};
  }

private:
  // bf16 holds both an FP8 value and a power of two exactly, so one product scales a pair.
  DEVICE u32 scaled_in_bf16(int i) const {
    auto tops = [](float2 both) {
      return __byte_perm(__float_as_uint(both.x), __float_as_uint(both.y), 0x7632);
    };
    uint2 wide = widen_to_f16<From, false>(words[i / 2]);
    float power = decode_scale<format::e8m0>(scale);
    return multiply_pairs<format::bf16>(tops(unpack_pair<format::f16>(i % 2 ? wide.y : wide.x)),
                                        tops({power, power}));
  }
};

// Keeps as many loads in flight as the registers hold. The first loads need no free buffer.
template <class Part, class To, class Pipeline>
DEVICE void convert_part(const Pipeline &pipeline, int offset, const firt_strided &kv,
                         const firt_strided &scales, int head, const WarpRows &rows) {
  constexpr int PANELS = Part::PANELS, CHUNKS = ROUNDS * PANELS;
  constexpr int FIT = LOADING_REGISTERS / (Eight<Part>::WORDS + (Part::SCALES > 0)),
                BATCH = FIT > 2 ? FIT : 2;
  u32 to = pipeline.tile() + offset + tile_offset<TILE_KV>(own_row(), own_chunk());
  const char *row, *scale_row = nullptr;
  Eight<Part> ring[BATCH];
  auto load = [&](int i) {
    int round = i / PANELS, panel = i % PANELS, channel = 64 * panel + 8 * own_chunk();
    if (panel == 0) row = rows.in(kv, head, round);
    if (panel == 0 && Part::SCALES) scale_row = rows.in(scales, head, round);
    bool inside = 64 * (panel + 1) <= Part::CHANNELS || channel < Part::CHANNELS;
    ring[i % BATCH].load(row, scale_row, channel, inside && rows.is_real(round));
  };
#pragma unroll
  for (int i = 0; i < BATCH && i < CHUNKS; i++) load(i);
  if (offset == 0) pipeline.wait_until_empty();
#pragma unroll
  for (int i = 0; i < CHUNKS; i++) {
    *shared_pointer<uint4>(to + (i % PANELS * TILE_KV + i / PANELS * ROWS_AT_ONCE) * PANEL) =
        ring[i % BATCH].template convert<To>();
    if (i + BATCH < CHUNKS) load(i + BATCH);
  }
}

template <int BYTES>
DEVICE void prefetch_rows(const firt_strided &kv, int head, const WarpRows &rows) {
#pragma unroll
  for (int i = 0; i < WarpRows::EACH; i++) {
    if (GATHERS && !(rows.reals[i] >> lane_index() & 1)) continue;
    const char *row = rows.places[i].in(kv, head_of(kv, head));
#pragma unroll
    for (int byte = 0; byte < BYTES; byte += 128) prefetch_line(row + byte);
    if (GATHERS && BYTES) prefetch_line(row + BYTES - 1); // no neighbour brings the line in which it ends
  }
}

DEVICE void prefetch_tile(const Params &p, int head, const WarpRows &rows) {
  prefetch_rows<KPart::BYTES>(p.k, head, rows);
  prefetch_rows<KPart::SCALES>(p.k_scales, head, rows);
  prefetch_rows<KTail::BYTES>(p.k_rope, head, rows);
  prefetch_rows<MLA ? 0 : VPart::BYTES>(p.v, head, rows);
  prefetch_rows<MLA ? 0 : VPart::SCALES>(p.v_scales, head, rows);
  if (GATHERS) __syncwarp();
}
