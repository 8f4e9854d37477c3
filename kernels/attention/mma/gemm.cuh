// One warp's two GEMMs in the mma.sync family: 16 query rows against a tile of keys and values.
//
// The tile is read in blocks of 16 keys by 32 bytes, one ldmatrix each. Where DEPTH warps share the
// channels, warp `depth` takes every DEPTH-th block of a row. FP8 and FP4 are widened, and scaled, in
// registers.

constexpr int KEY_BLOCKS = TILE_KV / 16, ROW_HALVES = EIGHT_ROWS ? 1 : 2;

// Adjacent registers make one right operand: they run along the channels of K, and along the keys of V.
template <bool IS_V>
DEVICE uint4 load_block(u32 tile, int key_block, int block) {
  int inner = lane_index() / 8 % 2, outer = lane_index() / 16;
  int row = lane_index() % 8 + 8 * (IS_V ? inner : outer), chunk = 2 * block + (IS_V ? outer : inner);
  return ldmatrix<IS_V>(tile + tile_offset<TILE_KV>(row, chunk) + key_block * 16 * PANEL);
}

// One warp's share of a part's channels.
template <class Part>
struct Share {
  static constexpr int PAIRS = Part::PAIRS, CHUNK_CHANNELS = 8 * PAIRS;
  static constexpr int ALL_BLOCKS = divide_up(Part::CHANNELS, 2 * CHUNK_CHANNELS);
  static constexpr int BLOCKS = divide_up(ALL_BLOCKS, DEPTH), STEPS = BLOCKS * PAIRS; // of 16 channels
  static constexpr bool RAGGED = STEPS * 16 * DEPTH != Part::CHANNELS;

  static DEVICE bool has(int block, int depth) {
    return (block + 1) * DEPTH <= ALL_BLOCKS || block * DEPTH + depth < ALL_BLOCKS;
  }

  static DEVICE int chunk_start(int chunk, int depth) {
    return ((chunk / 2 * DEPTH + depth) * 2 + chunk % 2) * CHUNK_CHANNELS;
  }

  // ldmatrix gives a lane a register of adjacent channels from each chunk. This is the first of them.
  static DEVICE int lane_start(int chunk, int depth) {
    return chunk_start(chunk, depth) + PAIRS * fragment_column();
  }
};

// In NVFP4 a key's block has one word of scales, from which a lane takes all of its own at once.
template <class Part, class To>
constexpr bool HAS_SCALE_WORDS = IS_NVFP4<Part, To> &&Part::BLOCK == 16 && Part::CHANNELS % 64 == 0;

DEVICE u32 scale_word(const char *row, int block) { return reinterpret_cast<const u32 *>(row)[block]; }

// One scale for each key is applied to S, which has fewer elements than K.
constexpr bool SCALES_S = KPart::SCALES == 1 && !KTail::CHANNELS && IS_FP8<KPart::Format>;
template <bool UNSCALED>
struct KeysFor : KPart {};
template <>
struct KeysFor<true> : Part<KPart::Format, KPart::CHANNELS> {};

// Q in registers, and S = Q K^T.
struct Queries {
  using Fp8Word = Part<format::e4m3, 4>;

  static constexpr int TAIL_STEP = Share<KPart>::STEPS, STEPS = TAIL_STEP + Share<KTail>::STEPS;
  u32 pairs[STEPS][4]; // the left operand of each 16 channels

  DEVICE void load(const Params &p, const Item &item, int kv_head, int first, int depth) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int index = first + fragment_row(half);
      Row row = row_of(p, item, kv_head, index);
      load_row<KPart, 0>(row.in<u16>(p.q), half, index < item.rows, depth);
      load_row<KTail, TAIL_STEP>(row.in<u16>(p.q_rope), half, index < item.rows, depth);
    }
  }

  // A dot product does not mind the order of its channels, so the queries are loaded in the one that K's
  // operands come in.
  template <class Part, int FIRST_STEP>
  DEVICE void load_row(const u16 *row, int half, bool real, int depth) {
    constexpr bool IS_FP4 = Part::PAIRS == 4;
    uint4 eight = {}; // FP4's channels, which come in the order of channels_apart()
#pragma unroll
    for (int i = 0; i < 2 * Share<Part>::STEPS; i++) {
      int at = Share<Part>::lane_start(i / Part::PAIRS, depth) + (IS_FP4 ? 0 : i % Part::PAIRS * 2);
      u32 &pair = pairs[FIRST_STEP + i / 2][i % 2 * 2 + half];
      bool is_padding = !real || (Share<Part>::RAGGED && at >= Part::CHANNELS);
      if (IS_FP4 && i % 4 == 0) eight = is_padding ? uint4{} : *reinterpret_cast<const uint4 *>(row + at);
      if (IS_FP4)
        pair = channels_apart(eight, i % 4);
      else if (is_padding)
        pair = 0;
      else
        pair = IS_HALF<QFormat> ? reinterpret_cast<const u32 *>(row)[at / 2] : row[at / 2];
      if constexpr (IS_FP8<QFormat>) pair = Operand<Fp8Word, QkFormat, false>(pair, 0, 0).pairs[0];
    }
  }

  // Channels i and i + 4 of eight.
  static DEVICE u32 channels_apart(uint4 eight, int i) {
    return __byte_perm(i < 2 ? eight.x : eight.y, i < 2 ? eight.z : eight.w, i % 2 ? 0x7632 : 0x5410);
  }

  // Returns the unit that the row is then in.
  DEVICE float narrow_to_f16(int half) {
    Narrowing row;
#pragma unroll
    for (auto &step : pairs) row.see(step[half]), row.see(step[2 + half]);
    float unit = row.choose();
#pragma unroll
    for (auto &step : pairs) step[half] = row.narrow(step[half]), step[2 + half] = row.narrow(step[2 + half]);
    return unit;
  }

  template <class Part, int FIRST_STEP, class Sums>
  DEVICE void add_part(Sums &sums, u32 tile, u32 scales, int depth) const {
    constexpr int PAIRS = Part::PAIRS;
#pragma unroll
    for (int b = 0; b < Share<Part>::BLOCKS; b++) {
      if (!Share<Part>::has(b, depth)) break;
#pragma unroll
      for (int j = 0; j < KEY_BLOCKS; j++) {
        uint4 block = load_block<false>(tile, j, b * DEPTH + depth);
        auto operand = [&](u32 stored, int half, int chunk) {
          const char *row = shared_pointer<char>(scales + (16 * j + fragment_row(half)) * K_SCALE_ROW_BYTES);
          if constexpr (HAS_SCALE_WORDS<Part, QkFormat>) {
            u32 own = __byte_perm(scale_word(row, b * DEPTH + depth), 0, lane_index() & 2 ? 0x31 : 0x20);
            u32 of_chunks = widen_to_f16<format::e4m3, false>(own).x;
            return Operand<Part, QkFormat, false>(stored, repeat_half(of_chunks, chunk));
          }
          u32 scale = Part::scale_of(row, Share<Part>::lane_start(2 * b + chunk, depth));
          return Operand<Part, QkFormat, false>(stored, scale, scale);
        };
        Operand<Part, QkFormat, false> k[2][2] = {{operand(block.x, 0, 0), operand(block.y, 0, 1)},
                                                  {operand(block.z, 1, 0), operand(block.w, 1, 1)}};
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
          auto pair = [&](int n) { return k[i % 2][n / PAIRS].pairs[n % PAIRS]; };
          multiply_add<QkFormat>(sums[2 * j + i % 2], pairs[FIRST_STEP + b * PAIRS + i / 2],
                                 {pair(i / 2 * 2), pair(i / 2 * 2 + 1)});
        }
      }
    }
  }

  template <class Sums>
  DEVICE void accumulate(Sums &sums, u32 k_tile, u32 scales, int depth) const {
    add_part<KeysFor<SCALES_S>, 0>(sums, k_tile, scales, depth);
    add_part<KTail, TAIL_STEP>(sums, k_tile + TAIL_OFFSET, 0, depth);
  }

  template <int N>
  DEVICE void gemm_qk(Fragment<N> &S, u32 k_tile, u32 scales, int depth) const {
    if constexpr (HALF_SCORES) {
      u32 sums[N][2] = {};
      accumulate(sums, k_tile, scales, depth);
      for_each(S, [&](float &x, int half, int column) {
        float2 pair = unpack_pair<format::f16>(sums[column / 8][half]);
        x = column % 2 ? pair.y : pair.x;
      });
    } else {
      for_each(S, [](float &x, int, int) { x = 0; });
      accumulate(S, k_tile, scales, depth);
    }
    if constexpr (SCALES_S)
      for_each(S, [&](float &x, int, int column) {
        const char *row = shared_pointer<char>(scales + (column + fragment_column()) * K_SCALE_ROW_BYTES);
        x *= decode_scale<KPart::Scale>(KPart::scale_of(row, 0));
      });
  }
};

// O in registers, and O += P V.
struct Output {
  static constexpr int TAIL_N = 2 * Share<VPart>::STEPS, N = TAIL_N + 2 * Share<VTail>::STEPS;
  static constexpr bool RAGGED = 8 * N * DEPTH != V_DIM;
  // Eight rows fit the right operand, so O^T = V^T P^T takes half as many instructions. Until pair_up(), each
  // even one of the sums then holds itself and the next, transposed.
  static constexpr bool TRANSPOSED = EIGHT_ROWS && VPart::PAIRS > 1 && !VTail::CHANNELS && !SEGMENTS;
  Fragment<N> sums = {};

  DEVICE void rescale(const OnlineSoftmax &softmax) {
    if (!TRANSPOSED) return softmax.rescale(sums);
    auto of_row = [&](int row) { return __shfl_sync(ALL_LANES, softmax.correction[0], 4 * row); };
    float corrections[2] = {of_row(fragment_column()), of_row(fragment_column() + 1)};
    for_each(sums, [&](float &x, int, int column) { x *= corrections[column % 2]; });
  }

  DEVICE void gemm_pv(const FragmentP &P, u32 v_tile, u32 scales, int depth) {
    add_part<VPart, 0>(P, v_tile, scales, depth);
    add_part<VTail, TAIL_N>(P, v_tile + TAIL_OFFSET, 0, depth);
  }

  // A transposed register holds PAIRS channels of two keys, and each of them goes to sums of its own.
  template <class Part, int FIRST_N>
  DEVICE void add_part(const FragmentP &P, u32 tile, u32 scales, int depth) {
    constexpr int PAIRS = Part::PAIRS;
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++)
#pragma unroll
      for (int b = 0; b < Share<Part>::BLOCKS; b++) {
        if (!Share<Part>::has(b, depth)) break;
        uint4 block = load_block<true>(tile, j, b * DEPTH + depth);
#pragma unroll
        for (int chunk = 2 * b; chunk < 2 * b + 2; chunk++) {
          auto operand = [&](u32 stored, int first_key) {
            const char *row =
                shared_pointer<char>(scales + (16 * j + first_key + fragment_column()) * V_SCALE_ROW_BYTES);
            if constexpr (HAS_SCALE_WORDS<Part, PFormat>) {
              uint2 of_chunks = widen_to_f16<format::e4m3, false>(__byte_perm(
                  scale_word(row, b * DEPTH + depth), scale_word(row + V_SCALE_ROW_BYTES, b * DEPTH + depth),
                  lane_index() & 16 ? 0x7351 : 0x6240));
              return Operand<Part, PFormat, true>(stored, chunk % 2 ? of_chunks.y : of_chunks.x);
            }
            int channel = Share<Part>::chunk_start(chunk, depth) + PAIRS * fragment_row(0);
            return Operand<Part, PFormat, true>(stored, Part::scale_of(row, channel),
                                                Part::scale_of(row + V_SCALE_ROW_BYTES, channel));
          };
          auto early = operand(chunk % 2 ? block.z : block.x, 0),
               late = operand(chunk % 2 ? block.w : block.y, 8);
#pragma unroll
          for (int i = 0; i < PAIRS; i += 1 + TRANSPOSED) {
            float(&sum)[4] = sums[FIRST_N + chunk * PAIRS + i];
            const u32 *a = early.pairs + i, *b = late.pairs + i;
            if constexpr (TRANSPOSED)
              multiply_add<PFormat>(sum, {a[0], a[1], b[0], b[1]}, {P[j][0], P[j][2]});
            else
              multiply_add<PFormat>(sum, P[j], {a[0], b[0]});
          }
        }
      }
  }

  // Takes the unit out of the sums, and makes each pair of them adjacent channels, the first of which is
  // column(n, depth). A tail has 16 bits, and is so already.
  DEVICE void pair_up() {
    constexpr int PAIRS = VPart::PAIRS;
    if constexpr (TRANSPOSED) transpose_back();
#pragma unroll
    for (int n = 0; n < TAIL_N; n += PAIRS)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float channels[2 * PAIRS];
#pragma unroll
        for (int c = 0; c < 2 * PAIRS; c++)
          channels[c] = sums[n + c % PAIRS][2 * half + c / PAIRS] * UNIT<VPart, PFormat>;
#pragma unroll
        for (int c = 0; c < 2 * PAIRS; c++) sums[n + c / 2][2 * half + c % 2] = channels[c];
      }
  }

  DEVICE void transpose_back() {
    int row = fragment_row(0);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      float held[4] = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int from = 4 * (fragment_column() + i % 2) + row / 2;
        float even = __shfl_sync(ALL_LANES, held[i / 2 * 2], from),
              odd = __shfl_sync(ALL_LANES, held[i / 2 * 2 + 1], from);
        sums[n + i / 2][i % 2] = row % 2 ? odd : even;
      }
    }
  }

  // V_DIM or more for padding.
  static DEVICE int column(int n, int depth) {
    if (n >= TAIL_N) return VPart::CHANNELS + Share<VTail>::lane_start(n - TAIL_N, depth);
    int channel = Share<VPart>::lane_start(n / VPart::PAIRS, depth) + n % VPart::PAIRS * 2;
    return VTail::CHANNELS && channel >= VPart::CHANNELS ? V_DIM : channel;
  }
};
