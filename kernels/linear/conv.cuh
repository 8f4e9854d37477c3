// The depthwise causal convolution. A warp takes a slab of channels, and each lane four of them, with their
// weights and a sliding window of inputs in registers. Blocks are of three kinds:
//
// - Block 0 checks the tables.
// - In the next, each warp takes the lead of a request: its first tokens, which need the state or leave
//   drafts. It also writes the last state, from x, so that no other warp touches those channels of the slot.
// - In the rest, each warp takes a run of x's rows, whichever requests they are of. It loads them all, with
//   the rows before them, and stores those that are past a lead, or zeros for those of no request. An x that
//   is dense along the tokens is transposed on the way, in shared memory.
//
// The stub defines the types Input, Weight, Bias and Stored; TAPS, which is W; SILU; the fours of each
// tensor; IS_STAGED for that transposition, and TOKEN_FOURS if it loads vectors; and HAS_RUNS, which is false
// if the leads cover every row.
#pragma once

#include "common/warp.cuh"
#include "linear/four.cuh"
#include "linear/request.cuh"

using Arguments = firt_conv_arguments;
constexpr int PAST = TAPS - 1, RUN = FIRT_CONV_RUN, SLAB = FIRT_CONV_SLAB;
constexpr int THREADS = FIRT_CONV_WARPS * WARP, TILE = FIRT_CONV_WARPS * RUN;
static_assert(SLAB == 4 * WARP && RUN <= WARP);

// This lane's channels. A lane with none repeats the first four, and stores nothing.
struct Channels {
  int slab, first, count;

  DEVICE Channels(const Arguments &a, int slab) : slab(slab), first(slab + 4 * lane_index()) {
    count = a.channels - first;
    if (count <= 0) first = 0;
  }

  template <class Type, bool IS_WIDE>
  DEVICE Four<Type> load(const char *row, i64 step) const {
    return load_four<Type, IS_WIDE>(row + first * (IS_WIDE ? SIZE<Type> : step), step, IS_WIDE ? 4 : count);
  }

  template <bool IS_WIDE, class Type>
  DEVICE void store(char *row, i64 step, const Four<Type> &four) const {
    store_four<IS_WIDE>(row + first * (IS_WIDE ? SIZE<Type> : step), step, count, four);
  }
};

// The first COLUMNS columns of a matrix whose rows are the channels.
template <class Type, int FOURS, int COLUMNS>
DEVICE void load_columns(const firt_linear_state &x, int slot, const Channels &own, float (*columns)[4]) {
  const char *matrix = x.data + slot * x.slot;
#pragma unroll
  for (int n = 0; n < COLUMNS; n++) {
    Four<Type> four =
        FOURS == FIRT_FOUR_COLUMNS
            ? load_four<Type, true>(matrix + (i64(own.first) * COLUMNS + 4 * n) * SIZE<Type>, 0, 4)
            : own.load<Type, FOURS == FIRT_FOUR_ROWS>(matrix + n * x.column, x.row);
#pragma unroll
    for (int i = 0; i < 4; i++)
      (FOURS == FIRT_FOUR_COLUMNS ? columns[(4 * n + i) % COLUMNS][(4 * n + i) / COLUMNS] : columns[n][i]) =
          four[i];
  }
}

DEVICE Four<Input> load_row(const Arguments &a, const Channels &own, int token) {
  return own.load<Input, X_FOURS>(a.x.data + token * a.x.token, a.x.channel);
}

DEVICE void store_row(const Arguments &a, const Channels &own, int token, const Four<Input> &four) {
  own.store<OUT_FOURS>(a.out.data + token * a.out.token, a.out.channel, four);
}

struct Filter {
  float weights[TAPS][4], bias[1][4] = {};
  float window[TAPS][4] = {}; // the newest is last

  DEVICE Filter(const Arguments &a, const Channels &own) {
    load_columns<Weight, WEIGHT_FOURS, TAPS>(a.weight, 0, own, weights);
    if (a.bias.data) load_columns<Bias, BIAS_FOURS, 1>(a.bias, 0, own, bias);
  }

  DEVICE void push(const Four<Input> &row) {
#pragma unroll
    for (int n = 0; n < 4 * TAPS; n++)
      window[n / 4][n % 4] = n / 4 < PAST ? window[n / 4 + 1][n % 4] : row[n % 4];
  }

  DEVICE Four<Input> result() const {
    return Four<Input>::of([&](int i) {
      float sum = bias[0][i];
#pragma unroll
      for (int n = 0; n < TAPS; n++) sum = fmaf(weights[n][i], window[n][i], sum);
      return SILU ? sum * reciprocal_approx(1 + exp2_approx(-LOG2_E * sum)) : sum;
    });
  }

  // A lane's rows of a dense state are no whole sectors, so the warp trades them through shared memory.
  template <int COLUMNS>
  DEVICE void store_state(const Arguments &a, int slot, const Channels &own) const {
    const firt_linear_state &x = a.state;
    char *matrix = x.data + slot * x.slot;
    if constexpr (STATE_FOURS == FIRT_FOUR_COLUMNS && COLUMNS <= 4) { // more would not fit beside a Stage
      __shared__ __align__(16) Four<Stored> traded[FIRT_CONV_WARPS][WARP * COLUMNS];
      Four<Stored> *fours = traded[threadIdx.x / WARP];
#pragma unroll
      for (int n = 0; n < COLUMNS; n++)
        fours[lane_index() * COLUMNS + n] =
            Four<Stored>::of([&](int i) { return window[1 + (4 * n + i) % COLUMNS][(4 * n + i) / COLUMNS]; });
      __syncwarp();
      char *first = matrix + (i64(own.slab) * COLUMNS + 4 * lane_index()) * SIZE<Stored>;
      int count = min(a.channels - own.slab, SLAB) / 4 * COLUMNS - lane_index();
#pragma unroll
      for (int n = 0; n < WARP * COLUMNS; n += WARP)
        store_four<true>(first + 4 * n * SIZE<Stored>, 0, count - n, fours[n + lane_index()]);
      __syncwarp();
    } else {
#pragma unroll
      for (int n = 0; n < COLUMNS; n++)
        own.store<STATE_FOURS == FIRT_FOUR_ROWS>(matrix + n * x.column, x.row,
                                                 Four<Stored>::of([&](int i) { return window[1 + n][i]; }));
    }
  }
};

// IS_SINGLE tells the compiler that the request has one token, which halves the instructions of a decode.
template <int COLUMNS, bool IS_SINGLE>
DEVICE void take_lead(const Arguments &a, const Channels &own, int index, Request request) {
  if (IS_SINGLE) request.length = 1;
  int lead = IS_SINGLE ? 1 : min(request.length, a.lead);
  Four<Input> row = load_row(a, own, request.begin);
  Filter filter(a, own);
  if constexpr (COLUMNS > 0)
    if (request.from >= 0)
      load_columns<Stored, STATE_FOURS, COLUMNS>(a.state, request.from, own, filter.window + 1);
#pragma unroll 1
  for (int position = 0; position < request.length;) {
    int next = position + 1 == lead ? max(lead, request.length - COLUMNS) : position + 1;
    filter.push(row);
    if (next < request.length) row = load_row(a, own, request.begin + next);
    if (position < lead) store_row(a, own, request.begin + position, filter.result());
    int slot = firt_slot_after(&a.tables, index, &request, position);
    if constexpr (COLUMNS > 0)
      if (slot >= 0) filter.store_state<COLUMNS>(a, slot, own);
    if (IS_SINGLE) break;
    position = next;
  }
}

DEVICE void zero_lead(const Arguments &a, const Channels &own, const Request &request) {
#pragma unroll 1
  for (int position = 0; position < min(request.length, a.lead); position++)
    store_row(a, own, request.begin + position, {});
}

// A tile of x and the rows before it. A thread loads squares of four tokens of four channels, and turns them.
struct Stage {
  __align__(16) Four<Input> rows[PAST + TILE][WARP + 1];

  DEVICE void fill(const Arguments &a, int slab, int first) {
    constexpr int ALONG = TILE / 4, APART = THREADS / ALONG, SQUARES = WARP / APART;
    int row = threadIdx.x % ALONG * 4, column = threadIdx.x / ALONG, channels = a.channels - slab;
    int tokens = a.tables.tokens - first - row;
    const char *from = a.x.data + slab * a.x.channel + first * a.x.token;
    const char *own = from + 4 * column * a.x.channel + row * a.x.token;
    Four<Input> fours[SQUARES][4];
#pragma unroll
    for (int n = 0; n < 4 * SQUARES; n++) {
      int channel = n / 4 * 4 * APART + n % 4;
      fours[n / 4][n % 4] = load_four<Input, TOKEN_FOURS>(own + channel * a.x.channel, a.x.token,
                                                          4 * column + channel < channels ? tokens : 0);
    }
#pragma unroll
    for (int n = threadIdx.x / WARP; n < PAST; n += FIRT_CONV_WARPS)
      rows[n][lane_index()] = load_row(a, Channels(a, slab), max(first - PAST + n, 0));
#pragma unroll
    for (int n = 0; n < 4 * SQUARES; n++)
      rows[PAST + row + n % 4][column + n / 4 * APART] =
          Four<Input>::of_bits([&](int i) { return fours[n / 4][i].bits(n % 4); });
    __syncthreads();
  }
};

template <bool STAGES>
DEVICE void take_run(const Arguments &a, const Channels &own, int tile) {
  int offset = warp_index() * RUN, first = tile * TILE + offset, tokens = a.tables.tokens;
  Four<Input> rows[PAST + RUN];
  if constexpr (STAGES) {
    __shared__ Stage stage;
    stage.fill(a, own.slab, tile * TILE);
#pragma unroll
    for (int n = 0; n < PAST + RUN; n++) rows[n] = stage.rows[offset + n][lane_index()];
  }
  int position = position_of(a.tables, lane_index() < RUN ? first + lane_index() : tokens);
  u32 idle = __ballot_sync(ALL_LANES, position < 0), due = __ballot_sync(ALL_LANES, position >= a.lead);
#pragma unroll 1
  for (; idle; idle &= idle - 1) store_row(a, own, first + __ffs(idle) - 1, {});
  if (!due) return;
  if constexpr (!STAGES) {
#pragma unroll
    for (int n = 0; n < PAST + RUN; n++)
      rows[n] = load_row(a, own, min(max(first - PAST + n, 0), tokens - 1));
  }
  Filter filter(a, own);
#pragma unroll
  for (int n = 0; n < PAST + RUN; n++) {
    filter.push(rows[n]);
    if (n < PAST) continue;
    Four<Input> result = filter.result();
    if (due >> (n - PAST) & 1) store_row(a, own, first + n - PAST, result);
  }
}

// Has L2 fetch what a lead will read. It may be called before the kernel ahead has ended.
DEVICE void prefetch_lead(const Arguments &a, const Channels &own, int token, int slot) {
  i64 row =
      STATE_FOURS == FIRT_NO_FOURS ? a.state.row : SIZE<Stored> * (STATE_FOURS == FIRT_FOUR_ROWS ? 1 : PAST);
  prefetch_line(a.x.data + token * a.x.token + own.first * (X_FOURS ? SIZE<Input> : a.x.channel));
  if (token == 0) prefetch_line(a.weight.data + own.first * a.weight.row);
#pragma unroll
  for (int n = 0; n < (STATE_FOURS == FIRT_FOUR_ROWS ? PAST : min(PAST, 1)); n++)
    if (slot >= 0) prefetch_line(a.state.data + slot * a.state.slot + own.first * row + n * a.state.column);
}

template <class Visit>
DEVICE void for_each_slab(const Arguments &a, int slab, int step, Visit visit) {
#pragma unroll 1
  do visit(Channels(a, slab));
  while ((slab += step) < a.channels);
}

// A slab is too little work to pay for reading the tables, so a warp takes several in a large batch.
DEVICE void take_leads(const Arguments &a, int block) {
  int group = firt_divide(block, &a.shares), index = group * FIRT_CONV_WARPS + warp_index();
  if (index >= a.tables.requests) return;
  int step = a.shares.value * SLAB, first = block * u32(SLAB) - group * u32(step);
  int token = min(index * max(a.tables.each, 1), a.tables.tokens - 1), slot = guess_slot(a.tables, index);
  for_each_slab(a, first, step, [&](Channels own) { prefetch_lead(a, own, token, slot); });
  wait_for_predecessor();
  release_successor();
  Request request = request_at(a.tables, index);
  if (!request.runs)
    for_each_slab(a, first, step, [&](Channels own) { zero_lead(a, own, request); });
  else if (request.length == 1)
    for_each_slab(a, first, step, [&](Channels own) { take_lead<PAST, true>(a, own, index, request); });
  else
    for_each_slab(a, first, step, [&](Channels own) { take_lead<PAST, false>(a, own, index, request); });
}

constexpr int RESIDENT = TAPS > 4 || SIZE < Input >> 2 ? 2 : FIRT_CONV_RESIDENT(HAS_RUNS);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    causal_conv(const __grid_constant__ Arguments a) {
  int block = int(blockIdx.x) - 1;
  if (block >= 0 && block < a.lead_blocks) return take_leads(a, block);
  wait_for_predecessor();
  release_successor();
  if (block < 0) return check_tables(a.tables, "in causal_conv, ");
  if (!HAS_RUNS) return;
  block -= a.lead_blocks;
  int tile = firt_divide(block, &a.slabs);
  take_run<IS_STAGED>(a, Channels(a, (block - tile * int(a.slabs.value)) * SLAB), tile);
}
