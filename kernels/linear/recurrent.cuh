// The delta rule, token by token: for decode, drafts, and whatever the chunked kernels do not take.
//
// The columns of a state do not depend on each other, so each team of warps takes a slice of them. A lane
// holds four columns of up to 16 rows in registers, as squares of 4 by 4, which load as vectors from a plain
// state and from a transposed one. A team is a whole block for the first, and adds its sums through shared
// memory; otherwise it is one warp. Every layout does the same arithmetic. A lane writes only the elements
// that it read, so a request may end in the slot that it started from.
//
// Block 0 checks the tables, and the next few zero the rows of no request.
//
// The stub defines the types Input, Gate, Beta and Stored; DIM; BY_CHANNEL for KDA; STATE_FOURS; and
// WIDE_ROWS if the rows of q, k and such a g are made of aligned fours.
#pragma once

#include "common/warp.cuh"
#include "linear/four.cuh"
#include "linear/request.cuh"

constexpr int TEAM = FIRT_TEAM(STATE_FOURS);
constexpr int ROW_LANES = FIRT_ROW_LANES(DIM), COLUMN_LANES = TEAM * WARP / ROW_LANES;
constexpr int SPAN = 4 * ROW_LANES, SQUARES = (DIM + SPAN - 1) / SPAN; // a lane's squares are SPAN rows apart
constexpr bool IS_TRANSPOSED = STATE_FOURS == FIRT_FOUR_ROWS, IS_WIDE = STATE_FOURS != FIRT_NO_FOURS;

// What a team works on, and this lane's part of it. Neighbouring lanes have neighbouring bytes of the state.
struct Place {
  int request, head, k_head;
  int row, column; // the first
  int columns;     // that exist; a lane with none repeats the first four, and stores nothing

  DEVICE Place(const firt_recurrent_arguments &a, i64 team) {
    i64 heads = firt_divide(team, &a.slices), requests = firt_divide(heads, &a.heads);
    request = requests;
    head = heads - requests * a.heads.value;
    k_head = firt_divide(head, &a.group);
    int lane = threadIdx.x % (TEAM * WARP), slice = team - heads * a.slices.value;
    row = 4 * (IS_TRANSPOSED ? lane % ROW_LANES : lane / COLUMN_LANES);
    column = 4 * (slice * COLUMN_LANES + (IS_TRANSPOSED ? lane / ROW_LANES : lane % COLUMN_LANES));
    columns = a.v_dim - column;
    if (columns <= 0) column = 0;
  }

  DEVICE int rows(int square) const { return DIM % SPAN ? DIM - square * SPAN - row : 4; }
};

// S^T x for this lane's columns, and then the sum of x's squares.
using Sums = float[5];

// Adds up the lanes that share columns, in the same order for any TEAM. Uses of one PHASE must be a barrier
// apart.
template <int PHASE>
DEVICE void sum_over_rows(Sums &sums) {
#pragma unroll
  for (int distance = 1; distance < ROW_LANES / TEAM; distance *= 2)
#pragma unroll
    for (float &sum : sums)
      sum += __shfl_xor_sync(ALL_LANES, sum, IS_TRANSPOSED ? distance : distance * COLUMN_LANES);
  if constexpr (TEAM > 1) {
    __shared__ Sums shares[TEAM][COLUMN_LANES];
    if (lane_index() < COLUMN_LANES) memcpy(shares[threadIdx.x / WARP][lane_index()], sums, sizeof sums);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 5; j++) {
      float parts[TEAM];
#pragma unroll
      for (int i = 0; i < TEAM; i++) parts[i] = shares[i][lane_index() % COLUMN_LANES][j];
#pragma unroll
      for (int count = TEAM / 2; count; count /= 2)
#pragma unroll
        for (int i = 0; i < count; i++) parts[i] = parts[2 * i] + parts[2 * i + 1];
      sums[j] = parts[0];
    }
  }
}

DEVICE float inverse_norm(const Sums &sums, bool normalize) {
  return normalize ? rsqrtf(sums[4] + 1e-6f) : 1;
}

DEVICE char *row_of(const firt_delta_operand &x, int token, int head) {
  return x.data + token * x.token + head * x.head;
}

// A token's inputs, as they are in memory.
struct Token {
  Four<Input> q[SQUARES], k[SQUARES], v;
  Four<Gate> g[BY_CHANNEL ? SQUARES : 1];
  Four<Beta> beta;

  DEVICE void load(const firt_delta_arguments &a, const Place &at, int token) {
    load_rows(a.k, token, at.k_head, at, k);
    if constexpr (BY_CHANNEL)
      load_rows(a.g, token, at.head, at, g);
    else
      g[0] = load_four<Gate, false>(row_of(a.g, token, at.head), 0, 1);
    beta = load_four<Beta, false>(row_of(a.beta, token, at.head), 0, 1);
    v = load_four<Input, WIDE_ROWS>(row_of(a.v, token, at.head) + at.column * a.v.channel, a.v.channel,
                                    WIDE_ROWS ? 4 : at.columns);
    load_rows(a.q, token, at.k_head, at, q);
  }

  // Each lane asks L2 for a part of one input.
  static DEVICE void prefetch(const firt_delta_arguments &a, const Place &at, int token) {
    int row = lane_index() * DIM / WARP;
    prefetch_line(row_of(a.q, token, at.k_head) + row * a.q.channel);
    prefetch_line(row_of(a.k, token, at.k_head) + row * a.k.channel);
    prefetch_line(row_of(a.g, token, at.head) + row * a.g.channel);
    prefetch_line(row_of(a.v, token, at.head) + at.column * a.v.channel);
    prefetch_line(row_of(a.beta, token, at.head));
  }

private:
  template <class Type>
  static DEVICE void load_rows(const firt_delta_operand &x, int token, int head, const Place &at,
                               Four<Type> *fours) {
    i64 step = WIDE_ROWS ? SIZE<Type> : x.channel;
    const char *first = row_of(x, token, head) + at.row * step;
#pragma unroll
    for (int square = 0; square < SQUARES; square++)
      fours[square] = load_four<Type, WIDE_ROWS>(first + square * SPAN * step, step, at.rows(square));
  }
};

struct State {
  float s[4 * SQUARES][4] = {};

  // Calls visit(address, stride, count, square, i) for each four in memory: row i of a square, or column i.
  template <class Visit>
  static DEVICE void for_each_four(const firt_linear_state &x, int slot, const Place &at, int columns,
                                   Visit visit) {
    i64 row = IS_TRANSPOSED ? SIZE<Stored> : x.row;
    char *first = x.data + slot * x.slot + at.head * x.head + at.row * row + at.column * x.column;
#pragma unroll
    for (int n = 0; n < 4 * SQUARES; n++) {
      int square = IS_TRANSPOSED ? n % SQUARES : n / 4, i = IS_TRANSPOSED ? n / SQUARES : n % 4;
      visit(first + square * SPAN * row + i * (IS_TRANSPOSED ? x.column : row), x.column,
            i < at.rows(square) ? columns : 0, square, i);
    }
  }

  DEVICE float &element(int square, int i, int j) {
    return IS_TRANSPOSED ? s[4 * square + j][i] : s[4 * square + i][j];
  }

  DEVICE void load(const firt_linear_state &x, int slot, const Place &at) {
    for_each_four(x, slot, at, IS_WIDE ? 4 : at.columns,
                  [&](char *from, i64 step, int count, int square, int i) {
                    Four<Stored> four = load_four<Stored, IS_WIDE>(from, step, count);
#pragma unroll
                    for (int j = 0; j < 4; j++) element(square, i, j) = four[j];
                  });
  }

  DEVICE void store(const firt_linear_state &x, int slot, const Place &at) {
    for_each_four(x, slot, at, at.columns, [&](char *to, i64 step, int count, int square, int i) {
      store_four<IS_WIDE>(to, step, count, Four<Stored>::of([&](int j) { return element(square, i, j); }));
    });
  }

  template <int PHASE>
  DEVICE void read(const Four<Input> (&x)[SQUARES], Sums &sums) const {
#pragma unroll
    for (int j = 0; j < 5; j++) {
      sums[j] = 0;
#pragma unroll
      for (int i = 0; i < 4 * SQUARES; i++)
        sums[j] = fmaf(j < 4 ? s[i][j % 4] : x[i / 4][i % 4], x[i / 4][i % 4], sums[j]);
    }
    sum_over_rows<PHASE>(sums);
  }

  // The norm of k is applied to four sums, in place of k's many channels.
  DEVICE void update(const Token &token, bool normalize) {
#pragma unroll
    for (int i = 0; i < 4 * SQUARES; i++) {
      float decay = exp2_approx(LOG2_E * (BY_CHANNEL ? token.g[i / 4][i % 4] : token.g[0][0]));
#pragma unroll
      for (int j = 0; j < 4; j++) s[i][j] = __fmul_rn(s[i][j], decay);
    }
    Sums held;
    read<0>(token.k, held);
    float norm = inverse_norm(held, normalize);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      float change = token.beta[0] * norm * fmaf(-norm, held[j], token.v[j]);
#pragma unroll
      for (int i = 0; i < 4 * SQUARES; i++) s[i][j] = fmaf(token.k[i / 4][i % 4], change, s[i][j]);
    }
  }
};

// A warp's slice of a dense transposed state is one stretch of memory, which DRAM serves best if asked at
// once.
DEVICE void prefetch_slice(const firt_linear_state &x, int slot, const Place &at) {
  constexpr int COLUMN = DIM * sizeof(float);
  if (!IS_TRANSPOSED || !SAME<Stored, float> || x.column != COLUMN || slot < 0 || lane_index() > 0) return;
  prefetch_to_l2(x.data + slot * x.slot + at.head * x.head + at.column * COLUMN,
                 min(at.columns, 4 * COLUMN_LANES) * COLUMN);
}

DEVICE void run_request(const firt_delta_arguments &a, const Place &at) {
  constexpr int AHEAD = 2; // tokens
  Request request = request_at(a.tables, at.request);
  if (!request.runs || request.length > a.longest_recurrent) return;
  prefetch_slice(a.state, request.from, at);
  Token token;
  State state;
  token.load(a, at, request.begin);
  if (request.from >= 0) state.load(a.state, request.from, at);
#pragma unroll 1
  for (int position = 0;; position++) {
    int row = request.begin + position, slot = firt_slot_after(&a.tables, at.request, &request, position);
    if (position + AHEAD < request.length) Token::prefetch(a, at, row + AHEAD);
    state.update(token, a.normalize);
    if (slot >= 0) state.store(a.state, slot, at);
    Sums out;
    state.read<1>(token.q, out);
    float scale = a.scale * inverse_norm(out, a.normalize);
    store_four<WIDE_ROWS>(row_of(a.out, row, at.head) + at.column * a.out.channel, a.out.channel,
                          at.row == 0 ? at.columns : 0,
                          Four<Input>::of([&](int j) { return scale * out[j]; }));
    if (position + 1 == request.length) return;
    token.load(a, at, row + 1);
  }
}

// A lane looks up each token, and its warp zeroes the row. Neighbouring tokens go to different warps, since
// padding comes in runs.
DEVICE void zero_idle_rows(const firt_recurrent_arguments &arguments) {
  const firt_delta_arguments &a = arguments.delta;
  int warps = arguments.sweepers * blockDim.x / WARP, fours = (arguments.v_dim + 3) / 4;
#pragma unroll 1
  for (int first = ((blockIdx.x - 1) * blockDim.x + threadIdx.x) / WARP; first < a.tables.tokens;
       first += WARP * warps) {
    int token = first + lane_index() * warps;
    u32 idle = __ballot_sync(ALL_LANES, position_of(a.tables, token) < 0);
#pragma unroll 1
    for (; idle; idle &= idle - 1)
#pragma unroll 1
      for (int i = lane_index(); i < a.v_heads * fours; i += WARP) {
        int column = i % fours * 4;
        char *row = row_of(a.out, first + (__ffs(idle) - 1) * warps, i / fours);
        store_four<WIDE_ROWS>(row + column * a.out.channel, a.out.channel, arguments.v_dim - column,
                              Four<Input>{});
      }
  }
}

// A small batch is bound by latency, so its states start for L2 before the kernel ahead has ended.
DEVICE void prefetch_request(const firt_delta_arguments &a, const Place &at) {
  if (a.tables.each == 1) Token::prefetch(a, at, at.request);
  int slot = guess_slot(a.tables, at.request);
  if (slot < 0) return;
  State::for_each_four(a.state, slot, at, at.columns, [](char *from, i64, int count, int, int) {
    if (count > 0) prefetch_line(from);
  });
}

constexpr int RESIDENT = IS_WIDE && WIDE_ROWS && SIZE<Input> == 2 ? 4 : 2;

extern "C" __global__ void __launch_bounds__(FIRT_RECURRENT_WARPS *WARP, RESIDENT)
    delta_recurrent(const __grid_constant__ firt_recurrent_arguments arguments) {
  constexpr int EARLY_BLOCKS = 512;
  const firt_delta_arguments &a = arguments.delta;
  int block = int(blockIdx.x) - 1 - arguments.sweepers;
  Place at(arguments, TEAM > 1 ? max(block, 0) : i64(max(block, 0)) * (blockDim.x / WARP) + warp_index());
  bool has_request = block >= 0 && at.request < a.tables.requests;
  if (has_request && block < EARLY_BLOCKS) prefetch_request(a, at);
  wait_for_predecessor();
  release_successor();
  if (has_request)
    run_request(a, at);
  else if (blockIdx.x == 0)
    check_tables(a.tables, "in delta_rule, ");
  else if (block < 0)
    zero_idle_rows(arguments);
}
