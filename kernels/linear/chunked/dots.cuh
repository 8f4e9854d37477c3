// The dot products of a warp's 16 keys and queries with a chunk's keys, before they are normalised.
//
// A decay for each channel must enter the products themselves. The decay from j to i is split at the highest
// bit in which the two differ: from j to the end of the lower half, and from the start of the upper half to
// i. Neither part can overflow, however strong the decay. Each of a block's four bits takes one product, and
// pairs in different blocks a fifth. The tensor cores also sum the logs, by a matrix that picks each run.
#pragma once
#include "common/vector.cuh"
#include "linear/chunked/invert.cuh"

// In shared memory, the tile of logs comes after those of K and Q, and after what takes their place.
constexpr int LOGS_OFFSET = FIRT_PREPARE_BYTES(CHUNK, DIM, BY_CHANNEL, HEADS) - BY_CHANNEL * TILE_BYTES;

// A lane's 16 bytes of a step of 16 channels, in a swizzled tile.
struct Cells {
  u32 first;

  DEVICE Cells(u32 tile, u32 token, u32 half) : first(tile + swizzled(token, half)) {}
  // Those that it names in ldmatrix for a left operand. Once they are read, it may keep a fragment there.
  DEVICE Cells(u32 tile, u32 block) : Cells(tile, 16 * block + lane_index() % 16, lane_index() / 16) {}
  DEVICE u32 operator[](u32 step) const { return (first ^ step % 4 * 32) + step / 4 * PANEL_BYTES; }
};

// Where keys are alike, the rounding of decayed ones adds up over a chunk. So bf16 rows become f16 first,
// each times a power of two that brings its norm near 1.
constexpr bool RESCALES = BY_CHANNEL && SAME<InputType, format::bf16>;
#if BY_CHANNEL
using DotType = format::f16;
#else
using DotType = InputType;
#endif

template <class Type>
DEVICE uint4 times(uint4 a, uint4 b) {
  return {multiply_pairs<Type>(a.x, b.x), multiply_pairs<Type>(a.y, b.y), multiply_pairs<Type>(a.z, b.z),
          multiply_pairs<Type>(a.w, b.w)};
}

DEVICE float rescaling(float square) {
  return RESCALES ? __uint_as_float(__float_as_uint(rsqrtf(square + 1e-30f)) & 0x7f800000) : 1;
}

DEVICE uint4 rescaled(uint4 x, const float (&squares)[2]) {
  if (!RESCALES) return x;
  auto pair = [](float square) { return pack_pair<InputType>(rescaling(square), rescaling(square)); };
  x = times<InputType>(x, {pair(squares[0]), pair(squares[1]), pair(squares[0]), pair(squares[1])});
  return pack_step<DotType>(0, [&](int half, int c) { return unpack_step(x, half, c); });
}

// A square of 8 x 8: the dots of keys in [0] and [1], and of queries in [2] and [3].
using Square = float[4];

// The keys and queries of a block of 16 tokens and 16 channels.
template <class Type>
struct Operands {
  uint4 k, q;

  // Keys and queries are loaded in the pairs that add_dots() multiplies.
  static DEVICE Cells cells(u32 k_tile, u32 block) {
    u32 lane = lane_index();
    return {k_tile + lane / 8 % 2 * TILE_BYTES, 16 * block + lane % 8, lane / 16};
  }
  static DEVICE Operands load(u32 at) {
    uint4 first = ldmatrix<false>(at), second = ldmatrix<false>(at + 8 * 128);
    return {{first.x, second.x, first.z, second.z}, {first.y, second.y, first.w, second.w}};
  }

  DEVICE Operands decayed(uint4 decay) const { return {times<Type>(k, decay), times<Type>(q, decay)}; }

  template <int ROWS, int COLUMNS> // each the first or the second half of the block
  DEVICE void add_dots(Square &sums, uint4 others) const {
    multiply_add<Type>(sums, ROWS ? uint2{k.y, q.y} : uint2{k.x, q.x}, COLUMNS ? others.y : others.x);
    multiply_add<Type>(sums, ROWS ? uint2{k.w, q.w} : uint2{k.z, q.z}, COLUMNS ? others.w : others.z);
  }

  DEVICE void add_diagonal_dots(Square (&sums)[2], uint4 others) const {
    add_dots<0, 0>(sums[0], others), add_dots<1, 1>(sums[1], others);
  }
};

// The blocks below the diagonal that a warp makes. Even warps take those of A and odd ones those of P: one
// warp the last row's, and another the rest.
struct Share {
  static constexpr int COUNT = BLOCKS - 1;
  bool of_queries, is_rest;

  DEVICE Share(int warp) : of_queries(warp % 2), is_rest(warp / 2) {}
  DEVICE int row(int i) const { return is_rest ? (i + 3) / 2 : BLOCKS - 1; }
  DEVICE int column(int i) const { return is_rest ? i / 2 : i; }
};

// The decays by channel of a chunk, over whole blocks. Each is at its channel's place_of().
struct BlockDecays {
  float before[BLOCKS][DIM]; // from the chunk's start to a block
  float within[BLOCKS][DIM];
  u32 between[BLOCKS][DIM / 2]; // the row and the column of each share's first two blocks

  // Puts a block's logs in a tile as finite f16, since 0 times -inf is NaN, and its decay here.
  DEVICE void load(u32 tile, const firt_delta_operand &g, int head, firt_chunk chunk, int block) {
    constexpr int LANES = DIM / 8, AT_ONCE = WARP / LANES, BATCH = DIM == 64 ? 4 : 8;
    using Eight = Vector<GateType, 8>;
    int vector = lane_index() % LANES;
    float sums[8] = {};
#pragma unroll 1
    for (int first = 16 * block + lane_index() / LANES; first < 16 * block + 16; first += BATCH * AT_ONCE) {
      Eight rows[BATCH] = {};
      u32 to = tile + swizzled(first, vector);
      const char *from = g.data + head * g.head + (chunk.begin + first) * g.token + vector * Eight::BYTES;
#pragma unroll
      for (int i = 0; i < BATCH; i++, from += AT_ONCE * g.token)
        if (first + i * AT_ONCE < chunk.length) rows[i].load(from);
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        auto pair = [&](int c) {
          float low = rows[i][c], high = rows[i][c + 1];
          sums[c] += low, sums[c + 1] += high;
          return pack_finite_f16(low, high);
        };
        *shared_pointer<uint4>((to ^ i * AT_ONCE % 8 * 16) + i * AT_ONCE * 128) = {pair(0), pair(2), pair(4),
                                                                                   pair(6)};
      }
    }
#pragma unroll
    for (int c = 0; c < 8; c++) {
#pragma unroll
      for (int distance = LANES; distance < WARP; distance *= 2)
        sums[c] += __shfl_xor_sync(ALL_LANES, sums[c], distance);
      if (lane_index() < LANES)
        within[block][place_of(8 * vector) + place_of(c)] = exp2_approx(sums[c] * LOG2_E);
    }
  }

  // A warp's part, once all have loaded.
  DEVICE void tabulate(int block, float *whole) {
    Share share(block);
#pragma unroll
    for (int place = 4 * lane_index(); place < DIM; place += 4 * WARP) {
      float4 all[BLOCKS];
#pragma unroll
      for (int i = 0; i < BLOCKS; i++) all[i] = reinterpret_cast<float4 &>(within[i][place]);
      auto over = [&](int first, int end) {
        float4 x = {1, 1, 1, 1};
#pragma unroll
        for (int i = 0; i < BLOCKS; i++)
          if (i >= first && i < end) x = {x.x * all[i].x, x.y * all[i].y, x.z * all[i].z, x.w * all[i].w};
        return x;
      };
      reinterpret_cast<float4 &>(before[block][place]) = over(0, block);
      if (block == 0) reinterpret_cast<float4 &>(whole[place]) = over(0, BLOCKS);
      float4 x = over(share.column(block % 2) + 1, share.row(block % 2));
      reinterpret_cast<uint2 &>(between[block][place / 2]) = {pack_pair<DotType>(x.x, x.y),
                                                              pack_pair<DotType>(x.z, x.w)};
    }
    __syncwarp();
  }
};

// Each of a block's tokens has a run of tokens within its span: rising, from the span's start up to it, or
// falling, from just after it to the span's end. For each bit, the runs that rise are those of the upper
// half.
enum Runs { BIT_0, BIT_1, BIT_2, BIT_3, RISING, FALLING, KINDS_OF_RUNS };

// The left operands that sum natural logs over runs, into base 2. If it saw their constant and equal
// registers, ptxas would rebuild them for every product, so they come from memory.
struct __align__(16) RunMatrices {
  u32 words[KINDS_OF_RUNS][WARP][4] = {};

  __host__ __device__ constexpr RunMatrices() {
    constexpr u32 LOG2_E_IN_F16 = 0x3dc5;
    for (int runs = 0; runs < KINDS_OF_RUNS; runs++)
      for (int own = 0, span = runs < RISING ? 1 << runs : 16; own < 16; own++)
        for (int other = own & -span; other <= (own | (span - 1)); other++)
          if ((other <= own) == (runs == RISING || own & span))
            words[runs][own % 8 * 4 + other % 8 / 2][own / 8 + other / 8 * 2] |= LOG2_E_IN_F16
                                                                                 << other % 2 * 16;
  }
};
static __device__ const RunMatrices RUN_MATRICES;

DEVICE Block decays_over(uint4 runs, uint4 logs) {
  Block sums = {};
  multiply_add<format::f16>(sums.at[0], {runs.x, runs.y, runs.z, runs.w}, {logs.x, logs.y});
  multiply_add<format::f16>(sums.at[1], {runs.x, runs.y, runs.z, runs.w}, {logs.z, logs.w});
  for_each(sums.at, [](float &x, int, int) { x = exp2_approx(x); });
  return sums;
}

struct Dots {
  Block keys, queries; // with the keys of their own block
  Block shared[Share::COUNT] = {};
  float k_square[2], q_square[2]; // of the thread's two rows

  // The dots with no decay, of which the diagonal is right in any case.
  DEVICE void within_block(u32 k_tile, int block) {
    Cells pairs = Operands<InputType>::cells(k_tile, block);
    Square plain[2] = {}, with_queries[2] = {}, across = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      auto x = Operands<InputType>::load(pairs[step]);
      x.add_diagonal_dots(plain, x.k), x.add_diagonal_dots(with_queries, x.q);
      if (!BY_CHANNEL) x.add_dots<1, 0>(across, x.k);
    }
    bool is_odd = fragment_row(0) % 2;
    int owner = fragment_row(0) * 4 + fragment_row(0) / 2;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      k_square[half] = __shfl_sync(ALL_LANES, is_odd ? plain[half][1] : plain[half][0], owner);
      q_square[half] = __shfl_sync(ALL_LANES, is_odd ? with_queries[half][3] : with_queries[half][2], owner);
    }
    assign(across, [&](int n, int e) {
      return plain[n][e] * rescaling(k_square[n]) * rescaling(e < 2 ? k_square[n] : q_square[n]);
    });
  }

  // Replaces all but that diagonal. It also writes K~ and Q~. The first two tiles get fragments of keys and
  // queries that are decayed from their block's start, and the third rows of keys decayed to its end.
  DEVICE void decay_by_channel(u32 k_tile, int block, const BlockDecays &decays, char *record) {
    Cells own(k_tile, block), pairs = Operands<InputType>::cells(k_tile, block);
    Cells plain(k_tile + LOGS_OFFSET + lane_index() % 4 * 4, 16 * block + fragment_row(0), 0);
    Square by_bit[3][2] = {}, across = {};
    uint4 runs[KINDS_OF_RUNS];
#pragma unroll
    for (int i = 0; i < KINDS_OF_RUNS; i++)
      runs[i] = *reinterpret_cast<const uint4 *>(RUN_MATRICES.words[i][lane_index()]);
    char *cores = record + 2 * block * TOKEN_CORES;
#pragma unroll 1
    for (int step = 0; step < STEPS; step++, cores += 2 * CORE) {
      auto given = Operands<InputType>::load(pairs[step]);
      Operands<DotType> x = {rescaled(given.k, k_square), rescaled(given.q, q_square)};
      uint4 logs = ldmatrix<true>(own[step] + LOGS_OFFSET);
#pragma unroll
      for (int bit = BIT_0; bit <= BIT_3; bit++) {
        auto y = x.decayed(pack_fragment<DotType>(decays_over(runs[bit], logs).at));
        bit < BIT_3 ? y.add_diagonal_dots(by_bit[bit % 3], y.k) : y.add_dots<1, 0>(across, y.k);
      }

      Block from_start = decays_over(runs[RISING], logs), to_end = decays_over(runs[FALLING], logs);
      auto later = x.decayed(pack_fragment<DotType>(from_start.at));
      uint4 earlier = times<DotType>(x.k, pack_fragment<DotType>(to_end.at));
      __syncwarp();
      *shared_pointer<uint4>(own[step]) = later.k;
      *shared_pointer<uint4>(own[step] + TILE_BYTES) = later.q;
      u32 words[] = {earlier.x, earlier.y, earlier.z, earlier.w};
#pragma unroll
      for (int i = 0; i < 4; i++)
        *shared_pointer<u32>((plain[step] ^ i / 2 * 16) + i % 2 * 8 * 128) = words[i];
      Columns<16> before(decays.before[block] + 16 * step);
      auto in = given.decayed(
          pack_step(0, [&](int half, int c) { return entry(from_start.at, half, c) * before[c]; }));
      store_cores(cores + K_IN, in.k, TOKEN_CORES, CORE);
      store_cores(cores + Q_IN, in.q, TOKEN_CORES, CORE);
    }
    assign(across, [&](int n, int e) {
      int differ = fragment_row(0) ^ (fragment_column() + e % 2);
      return !differ      ? (e < 2 ? 0 : queries.at[n][2 * n + e % 2])
             : differ < 2 ? by_bit[0][n][e]
             : differ < 4 ? by_bit[1][n][e]
                          : by_bit[2][n][e];
    });
  }

  // From the square below the diagonal, and entry e of the nth on it.
  template <class Entry>
  DEVICE void assign(const Square &across, Entry diagonal) {
    for_each(keys.at, [&](float &x, int half, int c) {
      x = c / 8 == half ? diagonal(half, c % 2) : half ? across[c % 2] : 0;
    });
    for_each(queries.at, [&](float &x, int half, int c) {
      x = c / 8 == half ? diagonal(half, 2 + c % 2) : half ? across[2 + c % 2] : 0;
    });
  }

  DEVICE void between_blocks(u32 k_tile, Share share, const BlockDecays &decays) {
    u32 lane = lane_index();
#pragma unroll 4
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int i = 0; i < Share::COUNT; i++) {
        Cells rows(k_tile + share.of_queries * TILE_BYTES, share.row(i));
        // In this order, the two halves of the tokens are each a pair of registers.
        Cells columns(k_tile + BY_CHANNEL * LOGS_OFFSET, 16 * share.column(i) + lane / 16 * 8 + lane % 8,
                      lane / 8 % 2);
        uint4 a = BY_CHANNEL ? *shared_pointer<uint4>(rows[step]) : ldmatrix<false>(rows[step]);
        uint4 b = ldmatrix<false>(columns[step]);
        if (BY_CHANNEL && i + 1 < Share::COUNT) {
          uint2 decay =
              reinterpret_cast<const uint2 *>(decays.between[2 * share.is_rest + i])[4 * step + lane % 4];
          b = times<DotType>(b, {decay.x, decay.y, decay.x, decay.y});
        }
        multiply_add<DotType>(shared[i].at[0], {a.x, a.y, a.z, a.w}, {b.x, b.y});
        multiply_add<DotType>(shared[i].at[1], {a.x, a.y, a.z, a.w}, {b.z, b.w});
      }
  }
};
