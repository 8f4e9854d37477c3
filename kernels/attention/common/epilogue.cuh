// The epilogue of both families: it writes finished rows, the partial ones of a split, and the empty rows of
// padding.

DEVICE float sink_of(const Params &p, Row row) {
  if (p.sinks_are_f32) return *row.in<float>(p.sinks);
  u32 bits = *row.in<u16>(p.sinks);
  return p.sinks_are_f16 ? unpack_pair<format::f16>(bits).x : unpack_pair<format::bf16>(bits).x;
}

// Adds the sink and writes the LSE, if asked. Returns what the row's output must be multiplied by.
DEVICE float finish_row(const Params &p, Row row, SoftmaxState state, bool write_lse) {
  float weight = p.v_scale;
  if (p.sinks.data) weight *= state.absorb({LOG2_E * sink_of(p, row), 1}).x;
  if (write_lse && p.lse.data)
    *row.in<float>(p.lse) = (state.row_max + log2_approx(state.row_sum)) * p.lse_unit;
  return state.row_sum == 0 ? 0 : weight * reciprocal_approx(state.row_sum);
}

constexpr int PARTIAL_BYTES = V_DIM * sizeof(float) + FIRT_PARTIAL_TAIL_BYTES;

// A partial row ends with its softmax state.
DEVICE SoftmaxState &state_in(char *row) {
  return *reinterpret_cast<SoftmaxState *>(row + V_DIM * sizeof(float));
}

DEVICE char *partial_at(const Params &p, int partial) {
  return p.partials + offset(partial, p.partial_rows * PARTIAL_BYTES);
}

// Where one row of an item's or a merge's result goes: to `out`, or to a partial row. One thread of the row
// passes `leads`.
struct Destination {
  char *data;
  float weight;
  bool is_f32;

  static DEVICE Destination to_partial(char *row, SoftmaxState state, bool leads) {
    if (leads) state_in(row) = state;
    return {row, 1, true};
  }

  // `head` and `index` count from the item's first.
  static DEVICE Destination of(const Params &p, const Item &item, int partial, int head, int index,
                               SoftmaxState state, bool leads) {
    if (partial >= 0)
      return to_partial(partial_at(p, partial) + (head * item.rows + index) * PARTIAL_BYTES, state, leads);
    Row row = row_of(p, item, item.first_head + head, index);
    float v_scale = scale_at(p.v_scale_tensor, item, item.first_head + head);
    return {row.in<char>(p.out), v_scale * finish_row(p, row, state, leads), bool(p.out_is_f32)};
  }

  DEVICE float2 scaled(float2 pair) const { return {pair.x * weight, pair.y * weight}; }
  DEVICE u32 packed(float2 pair) const { return pack_pair<OutFormat>(pair.x * weight, pair.y * weight); }

  // Writes pair_of(n) at column_of(n) for each n below N. With RAGGED, columns may lie past the row's end.
  template <int N, bool RAGGED, class ColumnOf, class PairOf>
  DEVICE void write(ColumnOf column_of, PairOf pair_of) const {
    if (is_f32)
      write_as<true, N, RAGGED>(column_of, pair_of);
    else
      write_as<false, N, RAGGED>(column_of, pair_of);
  }

  template <bool F32, int N, bool RAGGED, class ColumnOf, class PairOf>
  DEVICE void write_as(ColumnOf column_of, PairOf pair_of) const {
#pragma unroll
    for (int n = 0; n < N; n++) {
      if (RAGGED && column_of(n) >= V_DIM) continue;
      if (F32)
        *reinterpret_cast<float2 *>(data + column_of(n) * 4) = scaled(pair_of(n));
      else
        *reinterpret_cast<u32 *>(data + column_of(n) * 2) = packed(pair_of(n));
    }
  }
};

// One warp writes a row that sees no key.
DEVICE void write_empty_row(const Params &p, Row row) {
  finish_row(p, row, SoftmaxState::empty(), lane_index() == 0);
#pragma unroll 1
  for (int word = lane_index(); word < (p.out_is_f32 ? V_DIM : V_DIM / 2); word += WARP)
    row.in<u32>(p.out)[word] = 0;
}

DEVICE bool has_padding(const Params &p) {
  return !batch_fits(p) | (header(p).q_end - header(p).q_begin != p.q_tokens);
}

// The blocks take turns along the rows that no request owns: all of them, if the batch does not fit. In a
// block `warps` warps share those, of which this is number `warp`.
DEVICE void write_padding(const Params &p, int warp, int warps) {
  bool fits = batch_fits(p);
  int begin = fits ? header(p).q_begin : 0, used = fits ? header(p).q_end - begin : 0;
  if (LIKELY(used == p.q_tokens)) return; // a brief launch cannot afford to fetch the code below
  u32 first = warp * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (u32 i = first; i < u32(p.q_tokens - used) * p.q_heads; i += warps * gridDim.x) {
    int token = i / p.q_heads;
    write_empty_row(p, {token < begin ? token : token + used, int(i % p.q_heads)});
  }
  if (fits || header(p).refusal.state || first > 0 || lane_index() > 0) return;
  if (SCALE_TENSORS && header(p).requests > p.scale_rows)
    return report(p.mailbox,
                  "in a plan's run, q_scale, k_scale or v_scale has % rows, but the plan's tables need %",
                  p.scale_rows, header(p).requests);
  bool mask_fails = MASK && !broadcast_fits(p, p.mask);
  if (mask_fails || (BIAS && !broadcast_fits(p, p.bias))) {
    const firt_broadcast &t = mask_fails ? p.mask : p.bias;
    return report(p.mailbox, "in a plan's run, ", mask_fails ? "mask" : "bias",
                  " has a batch, Lq and Lk of %, % and %, but must broadcast to %, % and %", t.requests,
                  t.q_len, t.kv_len, header(p).requests, header(p).q_len < 0 ? 1 : header(p).q_len,
                  header(p).kv_len < 0 ? 1 : header(p).kv_len);
  }
  bool rows = header(p).q_end > p.q_tokens;
  const char *size = rows ? "q has % rows" : PAGED ? "k has % pages" : "k has % tokens";
  report(p.mailbox, "in a plan's run, ", size, ", but the plan's tables need %",
         rows ? p.q_tokens : p.kv_size, rows ? header(p).q_end : header(p).kv_reach);
}
