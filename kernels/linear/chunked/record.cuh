// The chunked form of the delta rule (Yang et al., 2024), and the record that it needs of a chunk and a head.
//
// Let S be the state before the chunk, and let k and q be normalised. Row i of K~ and Q~ is k_i and q_i
// decayed from the chunk's start, and row j of K^ is k_j decayed to its end. Below the diagonal, A_ij is
// beta_i dot(k_i, k_j), and from the diagonal down P_ij is dot(q_i, k_j), both with the decay from j to i.
// With T = (I + A)^-1 diag(beta):
//
//   R = V - K~ S;   O = Q~ S + P T R;   S = diag(the chunk's decay) S + K^^T T R.
//
// The record holds what does not depend on S: P T, and a factor for each row of K~ and Q~. With one decay for
// a head, keys and queries are the inputs themselves times such factors, and the record has T, with those of
// K^ in it. With one for each channel, it has K~, Q~ and T^T K^. Where keys are nearly parallel, most of a
// product with T cancels, so each is made before any rounding to bf16. Every decay is over a run of tokens,
// so none is above 1 or is divided by.
//
// The stub defines InputType, CHUNK, DIM and BY_CHANNEL.
#pragma once
#include "common/tile.cuh"
#include "common/types.cuh"
#include "linear/chunked/layout.h"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

constexpr int BLOCKS = CHUNK / 16, STEPS = DIM / 16; // of 16 tokens, and of 16 channels
constexpr int TILE_BYTES = FIRT_TILE_BYTES(CHUNK, DIM), TRIANGLE_BYTES = FIRT_TRIANGLE_BYTES(CHUNK),
              RECORD_BYTES = FIRT_RECORD_BYTES(CHUNK, DIM, BY_CHANNEL);
constexpr int K_IN = 0, Q_IN = TILE_BYTES, K_OUT = 2 * TILE_BYTES; // K~, Q~ and T^T K^
constexpr int TRIANGLES = BY_CHANNEL ? 1 : 2, TRIANGLES_OFFSET = BY_CHANNEL ? 3 * TILE_BYTES : 0;
constexpr int P_OFFSET = TRIANGLES_OFFSET, T_OFFSET = P_OFFSET + TRIANGLE_BYTES;
constexpr int FACTORS_OFFSET = TRIANGLES_OFFSET + TRIANGLES * TRIANGLE_BYTES;

// Each is at the place_of() its token or channel.
struct Factors {
  float k_in[CHUNK], q_in[CHUNK];
  float decay[BY_CHANNEL ? DIM : WARP]; // a head's is repeated, so that records are whole lines
};
static_assert(FACTORS_OFFSET + sizeof(Factors) == RECORD_BYTES, "the host sizes a record otherwise");

DEVICE char *record_of(const firt_chunked_arguments &all, int chunk, int head) {
  return all.records + (i64(chunk) * all.delta.v_heads + head) * RECORD_BYTES;
}

// A record's matrices are made of cores of 8 x 8. A warp stores one from a register of a product's result,
// and the tensor cores read it as it is.
constexpr int CORE = 128, TOKEN_CORES = DIM / 8 * CORE; // a tile's cores for 8 tokens

// Stores a block of 16 x 16, with these steps from its first 8 rows and columns to the others.
DEVICE void store_cores(char *to, uint4 x, int row_step, int column_step) {
  auto at = [&](int offset) -> u32 & { return reinterpret_cast<u32 *>(to + offset)[lane_index()]; };
  at(0) = x.x, at(row_step) = x.y, at(column_step) = x.z, at(row_step + column_step) = x.w;
}

// A triangle is blocks of 16 x 16, paired into 32 rows. Those above the diagonal are never written.
constexpr int BLOCK_BYTES = 4 * CORE;
DEVICE int block_offset(u32 row, u32 column) { return ((row / 2 * 2 + column) * 2 + row % 2) * BLOCK_BYTES; }
DEVICE bool is_above_diagonal(int offset) { return offset / BLOCK_BYTES % 8 == 2; }

// Inputs lie in shared memory in swizzled panels of 64 channels.
constexpr int PANEL_BYTES = CHUNK * 128;
DEVICE int swizzled(u32 token, u32 vector) { return tile_offset<CHUNK, u32>(token, vector); }

// THREADS threads copy a chunk's tokens. Those past its length become zeros.
template <int THREADS, int PANELS>
DEVICE void copy_tokens(u32 tile, const firt_delta_operand &x, int head, int first_panel, firt_chunk chunk) {
  constexpr int AT_ONCE = THREADS / 8;
  int vector = threadIdx.x % 8, token = threadIdx.x / 8;
  const char *from =
      x.data + head * x.head + (chunk.begin + token) * x.token + first_panel * 128 + vector * 16;
  u32 to = tile + swizzled(token, vector);
#pragma unroll
  for (int i = 0; i < CHUNK; i += AT_ONCE, from += AT_ONCE * x.token)
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      copy_async(to + panel * PANEL_BYTES + i * 128, from + panel * 128, token + i < chunk.length);
}

// A number for each column is stored so that those of a thread, among 16, are one vector.
DEVICE u32 place_of(u32 column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

template <int COUNT>
struct Columns {
  float4 own[COUNT / 16];

  DEVICE Columns(const float *all) {
#pragma unroll
    for (int i = 0; i < COUNT / 16; i++)
      own[i] = reinterpret_cast<const float4 *>(all)[4 * i + lane_index() % 4];
  }
  DEVICE float operator[](int column) const {
    float4 x = own[column / 16];
    return column & 8 ? (column % 2 ? x.w : x.z) : (column % 2 ? x.y : x.x);
  }
};

// Columns 16 * step and on, of value(half, column), as the left operand of another product.
template <class To = InputType, class Value>
DEVICE uint4 pack_step(int step, Value value) {
  auto pair = [&](int half, int column) {
    return pack_pair<To>(value(half, column), value(half, column + 1));
  };
  return {pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8), pair(1, 16 * step + 8)};
}

template <class To = InputType, int N>
DEVICE uint4 pack_fragment(const Fragment<N> &x, int step = 0) {
  return pack_step<To>(step, [&](int half, int column) { return entry(x, half, column); });
}

// The reverse, for one entry.
DEVICE float unpack_step(uint4 x, int half, int column) {
  float2 pair = unpack_pair<InputType>(column & 8 ? (half ? x.w : x.z) : (half ? x.y : x.x));
  return column % 2 ? pair.y : pair.x;
}
