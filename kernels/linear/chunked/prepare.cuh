// Writes the record of each chunk and head: all of the chunked form that does not depend on the state.
//
// A block takes one chunk, for HEADS heads that share their keys, with K, Q and any decays by channel in
// shared memory. A warp makes a diagonal block of A and of P, and a share of the others. Those then take the
// tiles' place, and the warp solves a column of T and of P T.
#include "linear/chunked/dots.cuh"

constexpr int THREADS = BLOCKS * WARP;
using PackedTriangle = uint4[BLOCKS * (BLOCKS + 1) / 2][WARP];
static_assert(HEADS * sizeof(System) + BY_CHANNEL * sizeof(PackedTriangle) <= LOGS_OFFSET,
              "they take the place of K and Q");

// A log of a decay, in base 2. Below the bound its power is 0 anyway, and differences of -inf would be NaN.
DEVICE float log2_decay(float g) {
  constexpr float LEAST = -160;
  return g * LOG2_E < LEAST ? LEAST : g * LOG2_E;
}

// A number of each kind for every token. Those that are read by columns are at their place_of().
struct Gates {
  float beta[HEADS][CHUNK];
  float log[HEADS][CHUNK]; // of the decay from the chunk's start, if that is one for a head

  // One warp's work.
  DEVICE void load(const firt_delta_arguments &a, int index, int head, firt_chunk chunk) {
    auto at = [&](const firt_delta_operand &x, int token) {
      return x.data + head * x.head + (chunk.begin + token) * x.token;
    };
    float logs[CHUNK / WARP], betas[CHUNK / WARP], before = 0;
#pragma unroll
    for (int i = 0; i < CHUNK / WARP; i++) {
      int token = min(i * WARP + lane_index(), chunk.length - 1);
      logs[i] = BY_CHANNEL ? 0 : read_float<GateType>(at(a.g, token));
      betas[i] = read_float<BetaType>(at(a.beta, token));
    }
#pragma unroll
    for (int i = 0; i < CHUNK / WARP; i++) {
      bool real = i * WARP + lane_index() < chunk.length;
      beta[index][i * WARP + lane_index()] = real ? betas[i] : 0;
      if (BY_CHANNEL) continue;
      float sum = before + scan_warp(real ? log2_decay(logs[i]) : 0);
      log[index][place_of(i * WARP + lane_index())] = sum;
      before = __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
  }
};

DEVICE float decay(float log) { return BY_CHANNEL ? 1 : exp2_approx(log); }

// Likewise.
struct Units {
  float k[CHUNK], q[CHUNK];    // which normalise and scale
  float column[CHUNK];         // the factors of the columns of dots
  float row[HEADS + 1][CHUNK]; // and of their rows, for each head's -A and last for P

  DEVICE void set(const firt_chunked_arguments &all, const Gates &gates, const Dots &dots, int block) {
    if (lane_index() % 4 > 1) return;
    bool half = lane_index() % 2, normalize = all.delta.normalize;
    int token = 16 * block + fragment_row(half), place = place_of(token);
    float k_square = half ? dots.k_square[1] : dots.k_square[0],
          q_square = half ? dots.q_square[1] : dots.q_square[0];
    k[place] = normalize && !all.unit_keys ? rsqrtf(k_square + 1e-6f) : 1;
    q[place] = (normalize ? rsqrtf(q_square + 1e-6f) : 1) * all.delta.scale;
    column[place] = k[place] * reciprocal_approx(rescaling(k_square));
    row[HEADS][token] = q[place] * reciprocal_approx(rescaling(q_square));
#pragma unroll
    for (int head = 0; head < HEADS; head++) row[head][token] = -gates.beta[head][token] * column[place];
  }

  DEVICE void write_factors(const float *log, Factors &to) const {
    u32 place = threadIdx.x;
    if (place >= CHUNK) return;
    to.k_in[place] = k[place] * decay(log[place]);
    to.q_in[place] = q[place] * decay(log[place]);
    if (!BY_CHANNEL && place < WARP) to.decay[place] = decay(log[CHUNK - 1]);
  }

  // The transpose of a block of T, with the factors of K^ in its rows.
  DEVICE Block weigh_for_state(Block T, const float *log, u32 block_row) const {
    Columns<16> units(column + 16 * block_row), logs(log + 16 * block_row);
    for_each(T.at, [&](float &x, int half, int c) { x *= units[c] * decay(log[CHUNK - 1] - logs[c]); });
    return T;
  }

  // A block of -A or of P, from its dots. It is right only where the column's token is not the later one.
  DEVICE Block weigh(Block dots, const float *log, int which, u32 block_row, u32 block_column) const {
    Columns<16> units(column + 16 * block_column), logs(log + 16 * block_column);
    for_each(dots.at, [&](float &x, int half, int c) {
      u32 token = 16 * block_row + fragment_row(half);
      x *= decay(log[place_of(token)] - logs[c]) * units[c];
      x *= row[which][token];
    });
    return dots;
  }
};

DEVICE Block lower(Block x, bool with_diagonal) {
  for_each(x.at, [&](float &y, int half, int c) {
    y = fragment_row(half) + with_diagonal > c + fragment_column() ? y : 0;
  });
  return x;
}

// Writes T^T K^, a warp taking some of the channels. The tile's keys are decayed to their own block's end,
// and Horner's rule takes them on to the chunk's.
DEVICE void fold_keys(const PackedTriangle &packed, const BlockDecays &decays, const Units &units, u32 tile,
                      int warp, char *to) {
#pragma unroll
  for (int step = warp; step < STEPS; step += BLOCKS) {
    Block sums[BLOCKS] = {};
#pragma unroll
    for (int row = 0; row < BLOCKS; row++) {
      uint4 keys = ldmatrix<true>(Cells(tile, row)[step]);
      Columns<16> decay(decays.within[row] + 16 * step);
#pragma unroll
      for (int column = 0; column <= row; column++) {
        if (column < row) for_each(sums[column].at, [&](float &x, int half, int c) { x *= decay[c]; });
        uint4 T = packed[row * (row + 1) / 2 + column][lane_index()];
        multiply_add<DotType>(sums[column].at[0], {T.x, T.y, T.z, T.w}, {keys.x, keys.y});
        multiply_add<DotType>(sums[column].at[1], {T.x, T.y, T.z, T.w}, {keys.z, keys.w});
      }
    }
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      uint4 cores = pack_step(0, [&](int half, int c) {
        return entry(sums[block].at, half, c) * -units.row[0][16 * block + fragment_row(half)];
      });
      store_cores(to + 2 * block * TOKEN_CORES + 2 * step * CORE, cores, TOKEN_CORES, CORE);
    }
  }
}

// Asks L2 for a chunk's rows, so that the block which takes them later need not wait for memory.
template <int ROW_BYTES>
DEVICE void prefetch_tokens(const firt_delta_operand &x, int head, firt_chunk chunk) {
  int token = threadIdx.x / 2;
  const char *row = x.data + head * x.head + (chunk.begin + token) * x.token;
#pragma unroll
  for (int first = 0; first < ROW_BYTES; first += 256)
    if (int byte = first + threadIdx.x % 2 * 128; token < chunk.length && byte < ROW_BYTES)
      prefetch_line(row + byte);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    prepare_chunks(const __grid_constant__ firt_chunked_arguments all) {
  const firt_delta_arguments &a = all.delta;
  __shared__ __align__(16) Gates gates;
  __shared__ __align__(16) Units units;
  __shared__ __align__(16) BlockDecays decays; // which takes no room unless it is used
  u32 groups = a.v_heads / HEADS, first_head = blockIdx.x % groups * HEADS;
  u32 k_head = first_head / u32(a.v_heads / a.k_heads), k_tile = shared_address(shared_memory());
  // The first column of T is the most work, so it moves among the SM's four schedulers.
  int block = u32(uniform(threadIdx.x / WARP + blockIdx.x + blockIdx.x / groups)) % BLOCKS;
  wait_for_predecessor();
  release_successor();
  // The scan starts with the first chunks, so those are the ones to leave in L2.
  int index = all.most.chunks - 1 - blockIdx.x / groups;
  int later = index - 1 - all.sms / groups; // whose blocks start soon after this one
  firt_chunk chunk = all.chunks[index], next = later < 0 ? firt_chunk{} : all.chunks[later];
  if (chunk.length == 0) return;
  char *records = record_of(all, index, first_head);

  copy_tokens<THREADS, DIM / 64>(k_tile, a.k, k_head, 0, chunk);
  copy_tokens<THREADS, DIM / 64>(k_tile + TILE_BYTES, a.q, k_head, 0, chunk);
  commit_copies();
  if (BY_CHANNEL) decays.load(k_tile + LOGS_OFFSET, a.g, first_head, chunk, block);
  if (block < HEADS) gates.load(a, block, first_head + block, chunk);
  wait_for_copies<0>();
  prefetch_tokens<2 * DIM>(a.k, k_head, next), prefetch_tokens<2 * DIM>(a.q, k_head, next);
  if (BY_CHANNEL) prefetch_tokens<DIM * sizeof(Element<GateType>::Bits)>(a.g, first_head, next);
  __syncthreads();

  Dots dots;
  dots.within_block(k_tile, block);
  if (BY_CHANNEL) {
    decays.tabulate(block, reinterpret_cast<Factors *>(records + FACTORS_OFFSET)->decay);
    dots.decay_by_channel(k_tile, block, decays, records);
    __syncthreads();
  }
  units.set(all, gates, dots, block);
  Share share(block);
  dots.between_blocks(k_tile, share, decays);
  __syncthreads();

  System *systems = reinterpret_cast<System *>(shared_memory());
  PackedTriangle &packed_T = reinterpret_cast<PackedTriangle &>(systems[1]);
#pragma unroll
  for (int head = 0; head < HEADS; head++) {
    System &system = systems[head];
    const float *log = gates.log[head];
    lower(units.weigh(dots.queries, log, HEADS, block, block), true).store(system.P.at(block, block));
    Inverse inverse(lower(units.weigh(dots.keys, log, head, block, block), false));
    inverse.plain.store(system.N.at(block, block));
    inverse.transposed.store(system.transposed[block]);
#pragma unroll
    for (int i = 0; i < Share::COUNT; i++)
      units.weigh(dots.shared[i], log, share.of_queries ? HEADS : head, share.row(i), share.column(i))
          .store((share.of_queries ? system.P : system.N).at(share.row(i), share.column(i)));
  }
  __syncthreads();

  // The first column is the longest, so a second head's are dealt out the other way round.
#pragma unroll 1
  for (int head = 0; head < HEADS; head++) {
    char *record = records + head * RECORD_BYTES;
    int column = head ? BLOCKS - 1 - block : block;
    const float betas[] = {gates.beta[head][16 * column + fragment_row(0)],
                           gates.beta[head][16 * column + fragment_row(1)]};
    systems[head].solve(column, [&](int row, const Block &T, const Block &PT) {
      auto write = [&](int triangle, const Block &x) {
        uint4 cores = pack_step(0, [&](int half, int c) { return entry(x.at, half, c) * betas[half]; });
        store_cores(record + triangle + block_offset(row, column), cores, CORE, 2 * CORE);
      };
      write(P_OFFSET, PT);
      Block weighed = units.weigh_for_state(T, gates.log[head], row);
      if (!BY_CHANNEL) return write(T_OFFSET, weighed);
      // Without its own columns' factors it fits f16, whatever the keys' norms.
      packed_T[row * (row + 1) / 2 + column][lane_index()] = pack_step<DotType>(0, [&](int half, int c) {
        return entry(weighed.at, half, c) *
               reciprocal_approx(units.column[place_of(16 * column + fragment_row(half))]);
      });
    });
    units.write_factors(gates.log[head], *reinterpret_cast<Factors *>(record + FACTORS_OFFSET));
  }
  if (!BY_CHANNEL) return;
  __syncthreads();
  fold_keys(packed_T, decays, units, k_tile + LOGS_OFFSET, block, records + K_OUT);
}
