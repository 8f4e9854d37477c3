// The indexer's scores on tensor cores: sum over h of weights[t, h] * max(0, dot(q[t, h], k[j])).
//
// A block is one warpgroup. It keeps the heads of TOKENS queries in shared memory, as the COLUMNS of a
// product whose rows are a tile of keys. Keys go from global memory straight into the registers of that
// product, 16 bytes at a time, so the mainloop has no barrier; the queries' channels are permuted to match. A
// thread holds a quarter of the heads for two keys, with their weights, and two shuffles finish each sum. The
// blocks of an SM drift apart, so that one sums while another multiplies.
//
// The product is in Operand, to which e4m3 is widened if need be, by wgmma if USES_WGMMA and else by
// mma.sync.
#pragma once
#include "common/tile.cuh"
#include "indexer/requests.cuh"
#include "ptx/copy.cuh"
#if USES_WGMMA
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#else
#include "ptx/mma.cuh"
#endif

constexpr int TILE = FIRT_SCORE_TILE, PANEL = 128;
constexpr int PADDED_HEADS = (HEADS + 7) / 8 * 8;

// A piece is the channels in 16 bytes of a key. Lane t of a quad loads pieces t, t + 4, and so on.
constexpr int PIECE = 16 / KFormat::BYTES, PIECES = DIM / PIECE, LOADS = (PIECES + 3) / 4;
constexpr int PIECE_WORDS = PIECE * Operand::BYTES / 4;
constexpr int STEPS = LOADS * PIECE_WORDS / 2;               // of the product, each over 32 bytes of operand
constexpr int STAGES = STEPS <= 4 && COLUMNS <= 128 ? 2 : 1; // tiles on their way
using Fragments = u32[STEPS][4];

// The widest product is made and summed in parts, which leaves Hopper registers for a third block.
constexpr int PART = COLUMNS > 128 ? 64 : COLUMNS, PARTS = COLUMNS / PART;
using Dots = Fragment<PART / 8>;

// Queries

template <bool WIDE>
DEVICE void read_piece(const Arguments &a, const char *from, u32 (&words)[PIECE_WORDS]) {
  constexpr int IN_WORD = 4 / Operand::BYTES;
  if constexpr (WIDE) {
#pragma unroll
    for (int i = 0; i < PIECE_WORDS; i += 4) {
      uint4 four = reinterpret_cast<const uint4 *>(from)[i / 4];
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int c = 0; c < PIECE; c++) {
      u32 bits = *reinterpret_cast<const Element<QFormat>::Bits *>(from + c * a.q.channel);
      if constexpr (!SAME<QFormat, Operand>) bits = Element<Operand>::encode(Element<QFormat>::decode(bits));
      words[c / IN_WORD] |= bits << c % IN_WORD * Operand::BITS;
    }
  }
}

// The product pairs word t of chunk i with the i-th word that lane t holds of a key.
template <bool WIDE>
DEVICE void stage_queries(const Arguments &a, int first_token, char *queries) {
  constexpr int ROUNDS = COLUMNS * LOADS * 4 / THREADS;
#pragma unroll(WIDE ? 8 : 1)
  for (int round = 0; round < ROUNDS; round++) {
    u32 item = round * THREADS + threadIdx.x, column = item / (4 * LOADS), piece = item % (4 * LOADS);
    int token = first_token + column / PADDED_HEADS, head = column % PADDED_HEADS;
    u32 words[PIECE_WORDS] = {};
    if (token < a.tokens && head < HEADS && piece < PIECES)
      read_piece<WIDE>(a, a.q.data + token * a.q.token + head * a.q.head + piece * PIECE * a.q.channel,
                       words);
#pragma unroll
    for (int i = 0; i < PIECE_WORDS; i++)
      reinterpret_cast<u32 *>(
          queries + tile_offset<COLUMNS>(column, piece / 4 * PIECE_WORDS + i))[piece % 4] = words[i];
  }
}

DEVICE int own_head(int group, int i) { return group * 8 % PADDED_HEADS + fragment_column() + i; }

// For this lane's two of each 8 columns.
struct Weights {
  static constexpr int GROUPS = TOKENS * PADDED_HEADS / 8;
  float of[GROUPS][2];

  DEVICE Weights(const Arguments &a, int first_token) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      int token = min(first_token + i / 2 * 8 / PADDED_HEADS, a.tokens - 1);
      int head = HEADS % 8 ? min(own_head(i / 2, i % 2), HEADS - 1) : own_head(i / 2, i % 2);
      of[i / 2][i % 2] = read_float<Weight>(a.weights.data + token * a.weights.token + head * a.weights.head);
    }
  }
};

// Keys

// A quad has two keys of the tile, rows g and g + 8 of its warp's 16. Each lane looks up and finishes one.
DEVICE int own_key() { return threadIdx.x / WARP * 16 + lane_index() / 4 + lane_index() % 2 * 8; }

struct Keys {
  uint4 pieces[2][LOADS] = {};
  Element<Scale>::Bits scale;
  u32 page; // of the key that is loaded next

  // Keys past `last` read that one again, so no load needs a condition.
  DEVICE void look_up(const Request &request, int key, int last) { page = request.page_of(min(key, last)); }

  DEVICE void load(const Arguments &a, const Request &request, int key, int last) {
    key = min(key, last);
    u64 own = u64(request.row_of(a, a.k, page, key));
    if (SCALED) scale = *reinterpret_cast<const decltype(scale) *>(request.row_of(a, a.scales, page, key));
#pragma unroll
    for (int half = 0; half < 2; half++) {
      auto *row = reinterpret_cast<const uint4 *>(__shfl_sync(ALL_LANES, own, half, 2)) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (4 * i + 3 < PIECES || 4 * i + lane_index() % 4 < PIECES)
          pieces[half][i] = load_past_l1(row + 4 * i);
    }
  }

  // Moves the keys to where the product takes them, and gives this lane's scale. A scale can be applied after
  // max(0, x) only if it is positive, so a negative one gives its key the sign. With a plain move in place of
  // that XOR, ptxas would move each word as soon as its load began, and wait there.
  DEVICE float take(const Arguments &a, Fragments &fragments) const {
    constexpr u32 SIGNS = KFormat::BYTES == 1 ? 0x80808080 : 0x80008000;
    float own = SCALED ? Element<Scale>::decode(scale) : a.one;
    u32 negative = __ballot_sync(ALL_LANES, own < 0) >> (lane_index() & ~1);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 flip = negative >> half & 1 ? SIGNS : 0;
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        uint4 piece = pieces[half][2 * step / PIECE_WORDS];
        u32 words[] = {piece.x ^ flip, piece.y ^ flip, piece.z ^ flip, piece.w ^ flip};
        uint2 pair = {words[step % 2 * 2], words[step % 2 * 2 + 1]};
        if constexpr (!SAME<KFormat, Operand>) pair = widen<Operand>(words[step % 4]);
        fragments[step][half] = pinned(pair.x), fragments[step][half + 2] = pinned(pair.y);
      }
    }
    return fabsf(own);
  }

private:
  template <class To, class From = KFormat>
  static DEVICE uint2 widen(u32 bytes) {
    if constexpr (IS_FP8<From>) {
      uint4 wide = widen_eight<To, From>({bytes, 0});
      return {wide.x, wide.y};
    }
    return {};
  }
};

// The product

#if USES_WGMMA
DEVICE void multiply(Dots &dots, int part, const Fragments &fragments, u32 queries) {
  SharedMatrix q(queries + part * PART * PANEL, COLUMNS * PANEL);
  wgmma_fence();
  multiply_async<Operand, false, false>(dots, fragments[0], q);
#pragma unroll
  for (int step = 1; step < STEPS; step++)
    multiply_async<Operand, true, false>(dots, fragments[step],
                                         q + (step / 4 * COLUMNS * PANEL + step % 4 * 32));
  wgmma_commit();
  wgmma_wait<0>(dots);
}
#else
DEVICE void multiply(Dots &dots, int part, const Fragments &fragments, u32 queries) {
#pragma unroll
  for (int step = 0; step < STEPS; step += 2) {
#pragma unroll
    for (int n = 0; n < PART / 8; n++) {
      int group = part * PART / 8 + n;
      if (group >= Weights::GROUPS) continue;
      float(&four)[4] = dots[n];
      if (step == 0) four[0] = four[1] = four[2] = four[3] = 0;
      uint4 q = ldmatrix<false>(
          queries + tile_offset<COLUMNS>(group * 8 + lane_index() % 8, 2 * step + lane_index() / 8));
      multiply_add<Operand>(four, fragments[step], {q.x, q.y});
      multiply_add<Operand>(four, fragments[step + 1], {q.z, q.w});
    }
  }
}
#endif

// The sum over heads

using Sums = float[TOKENS][2]; // for each of the quad's keys

DEVICE void add_part(Sums &sums, const Dots &dots, int part, const Weights &weights) {
#pragma unroll
  for (int i = 0; i < PART / 2; i++) {
    int group = part * PART / 8 + i / 4;
    if (group >= Weights::GROUPS || (HEADS % 8 && own_head(group, i % 2) >= HEADS)) continue;
    float &sum = sums[group * 8 / PADDED_HEADS][i / 2 % 2];
    sum = fmaf(weights.of[group][i % 2], relu(dots[i / 4][i % 4]), sum);
  }
}

// Lanes that differ in `bit` each give one of two sums away, and finish the other.
DEVICE float exchange(float low, float high, int bit) {
  bool is_high = lane_index() & bit;
  return (is_high ? high : low) + __shfl_xor_sync(ALL_LANES, is_high ? low : high, bit);
}

// Scores the block's tiles of one request, for the tokens from `begin` to `end`.
DEVICE void score_request(const Arguments &a, const Request &request, int first_token, int begin, int end,
                          const Weights &weights, u32 queries) {
  int last = request.visible(a, end - 1) - 1, stride = a.splits * TILE;
  int tile = blockIdx.x % a.splits * TILE;
  if (tile > last) return;
  int own_token = first_token + lane_index() / 2 % 2; // of the first pair
  char *own_row = a.out.data + own_token * a.out.token;
  Keys stages[STAGES];
#pragma unroll
  for (int s = 0; s < STAGES; s++) stages[s].look_up(request, tile + s * stride + own_key(), last);
#pragma unroll
  for (int s = 0; s < STAGES; s++) {
    stages[s].load(a, request, tile + s * stride + own_key(), last);
    stages[s].look_up(request, tile + (s + STAGES) * stride + own_key(), last);
  }
  while (true) {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      Keys &keys = stages[s];
      int key = tile + own_key();
      Fragments fragments;
      float scale = keys.take(a, fragments);
      // With one stage and no branch, ptxas delays the loads to save registers.
      if (STAGES > 1 || tile + stride <= last) {
        keys.load(a, request, key + STAGES * stride, last);
        keys.look_up(request, key + 2 * STAGES * stride, last);
      }
      Sums sums = {};
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        Dots dots;
        multiply(dots, part, fragments, queries);
        add_part(sums, dots, part, weights);
#pragma unroll
        for (int i = 0; i < TOKENS; i += 2) {
          if ((min(i + 2, TOKENS) * PADDED_HEADS - 1) / PART != part) continue; // the pair ends in another
          float next = i + 1 < TOKENS ? exchange(sums[i + 1][0], sums[i + 1][1], 1) : 0;
          float score = exchange(exchange(sums[i][0], sums[i][1], 1), next, 2) * scale;
          int token = own_token + i;
          char *to = own_row + i * a.out.token + u32(key) * a.out.channel;
          if (token >= begin && token < end && key <= last)
            *reinterpret_cast<float *>(to) = key < request.visible(a, token) ? score : -infinity();
        }
      }
      tile += stride;
      if (tile > last) return;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    index_scores(const __grid_constant__ Arguments a) {
  __shared__ __align__(1024) char queries[(STEPS + 3) / 4 * COLUMNS * PANEL];
  static_assert(sizeof queries <= FIRT_SCORE_Q_BYTES && TOKENS * PADDED_HEADS <= COLUMNS, "too many columns");
  int first_token = blockIdx.x / a.splits * TOKENS, end_token = min(first_token + TOKENS, a.tokens);
  prefetch_tables(a, first_token);
  wait_for_predecessor();
  release_successor();
  Weights weights(a, first_token);
  if (SAME<QFormat, Operand> && a.has_wide_q)
    stage_queries<true>(a, first_token, queries);
  else
    stage_queries<false>(a, first_token, queries);
#if USES_WGMMA
  fence_async_proxy();
#endif
  __syncthreads();
#pragma unroll 1
  for (int token = first_token; token < end_token;) {
    Request request(a, token);
    int end = min(request.q_end, end_token), hidden = max(request.visible(a, end - 1), 0);
    for (int row = token; row < end; row++) hide_rest(a, row, hidden);
    __syncwarp();
    score_request(a, request, first_token, token, end, weights, shared_address(queries));
    token = end;
  }
  check_tables(a);
}
