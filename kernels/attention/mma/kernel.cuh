// Attention by mma.sync and cp.async, for sm_80 and later: a persistent kernel around FlashAttention-2's
// mainloop (Dao, 2023).
//
// A block is TEAMS teams of warps. Each team streams KV tiles through its own pipeline of STAGES buffers in
// shared memory, and every thread both copies and computes. A warp keeps 16 rows of Q and O, and their
// softmax state, in registers. The same mainloop serves three shapes of team:
//   prefill  one team, with a warp for each 16 of TILE_Q rows;
//   decode   teams of one warp, which never wait for each other. They take different KV heads, or take turns
//            along the keys and merge their outputs in the epilogue;
//   wide     DEPTH warps for each 16 rows, since one warp cannot hold over 256 channels. Each takes part of
//            the channels, and they add up their S for every tile.
#include "attention/common/pass.cuh"
#include "attention/mma/gemm.cuh"
#include "attention/mma/prefetch.cuh"

constexpr int TEAM_WARPS = TILE_Q / 16 * DEPTH, TEAM_THREADS = TEAM_WARPS * WARP;
constexpr int THREADS = TEAMS * TEAM_THREADS;
constexpr int K_SCALES_OFFSET = K_TILE_BYTES + V_TILE_BYTES,
              V_SCALES_OFFSET = K_SCALES_OFFSET + (MLA ? 0 : TILE_KV * K_SCALE_ROW_BYTES);
constexpr int V_CHUNKS = VTail::CHANNELS ? K_PANELS * PANEL_CHUNKS : divide_up(VPart::BYTES, CHUNK);
constexpr int STAGE_BYTES = V_SCALES_OFFSET + TILE_KV * V_SCALE_ROW_BYTES,
              PIPELINES_BYTES = TEAMS * STAGES * STAGE_BYTES;
constexpr int DEPTH_SUM_BYTES = DEPTH > 1 ? THREADS * sizeof(FragmentS) : 0;
constexpr int HANDOVER_BYTES = (TEAMS > 1 ? TEAMS : 0) * TILE_Q * PARTIAL_BYTES;
static_assert(PIPELINES_BYTES + DEPTH_SUM_BYTES <= SHARED_BYTES && HANDOVER_BYTES <= SHARED_BYTES,
              "the host launches with too little shared memory");

// Beside 256 channels of O, no registers are free to keep what only the end of an item or a block needs.
constexpr bool RECOMPUTES = V_DIM > 192;

// A warp's part in an item.
struct Role {
  int team, depth;
  int first_row;
  int head, turn, turns; // the team takes KV head `head` of the item, and one tile in `turns`

  DEVICE Role(const Item &item) {
    int warp = warp_index(), heads = TEAMS > 1 ? int(item.heads) : 1, log2_heads = __ffs(heads) - 1;
    team = TEAMS > 1 ? warp / TEAM_WARPS : 0;
    depth = warp % DEPTH;
    first_row = warp % TEAM_WARPS / DEPTH * 16;
    head = team & (heads - 1);
    turn = team >> log2_heads;
    turns = TEAMS >> log2_heads;
  }

  DEVICE void sync_team() const { sync_threads<TEAM_THREADS>(1 + team); }
};

// A team's pipeline of KV tiles. A buffer is refilled as soon as it has been used, so all STAGES are in
// flight while the team waits, which in decode is most of the time.
struct Pipeline {
  // The first two tiles are located at once, which spares a round trip. With runs of keys, ptxas would then
  // make the mainloop wait early for each page id, which costs NVFP4 a tenth.
  static constexpr int EARLY_TILES = BOX_KEYS ? 0 : 1;

  TileCopier<TEAM_THREADS> first_copier, copier;
  u32 first_buffer;
  int stage = 0, place; // of the next tile to load, in the item's keys
  u64 policy;

  DEVICE Pipeline(const Params &p, const Item &item, const Role &role)
      : first_copier(p, item.first_head + role.head), copier(first_copier),
        policy(cache_policy(p.read_once)) {
    first_buffer = pinned(shared_address(shared_memory()) + role.team * STAGES * STAGE_BYTES);
    place = item.first_key + role.turn * TILE_KV;
    if (item.first_key == item.end_key) return;
    if (EARLY_TILES) first_copier.locate(p, item, Walk::tile_at(p, item, place).key);
    copier.locate(p, item, Walk::tile_at(p, item, place + EARLY_TILES * role.turns * TILE_KV).key);
  }

  DEVICE void load_first(const Params &p, const Item &item, const Role &role) {
    if (!EARLY_TILES) return;
    if (place < item.end_key)
      first_copier.copy<true>(p, item, k_tile(), v_tile(), k_scales(), v_scales(), policy);
    place += role.turns * TILE_KV;
    commit();
  }

  DEVICE void fill_rest(const Params &p, const Item &item, const Role &role) {
#pragma unroll 1
    for (int i = EARLY_TILES; i < STAGES; i++) refill<true>(p, item, role);
  }

  DEVICE u32 k_tile() const { return first_buffer + stage * STAGE_BYTES; }
  DEVICE u32 v_tile() const { return k_tile() + (MLA ? 0 : K_TILE_BYTES); }
  // Knowing the alignment, the compiler reads several scales at once.
  DEVICE u32 k_scales() const { return (k_tile() & -CHUNK) + K_SCALES_OFFSET; }
  DEVICE u32 v_scales() const { return (k_tile() & -CHUNK) + V_SCALES_OFFSET; }

  DEVICE void wait(const Role &role) const {
    wait_for_copies<STAGES - 1>();
    role.sync_team();
  }

  template <bool FIRST = false>
  DEVICE void refill(const Params &p, const Item &item, const Role &role) {
    if (place < item.end_key) {
      copier.copy<FIRST>(p, item, k_tile(), v_tile(), k_scales(), v_scales(), policy);
      place += role.turns * TILE_KV;
      copier.locate(p, item, Walk::tile_at(p, item, place).key);
    }
    commit();
  }

private:
  DEVICE void commit() {
    commit_copies();
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }
};

// A column of 16-byte cells for each thread, in which warps pass their parts of S around.
DEVICE float4 &cell(int index, int thread) {
  return reinterpret_cast<float4 *>(shared_memory() + PIPELINES_BYTES)[index * THREADS + thread];
}

// Gives each of the DEPTH warps of some rows the same sum of their parts of S.
template <int N>
DEVICE void add_across_depth(Fragment<N> &tile, const Role &role, const float (&unit)[2]) {
  for_each(tile, [&](float &x, int half, int) { x *= unit[half]; });
#pragma unroll
  for (int n = 0; n < N; n++) cell(n, threadIdx.x) = {tile[n][0], tile[n][1], tile[n][2], tile[n][3]};
  role.sync_team();
  for_each(tile, [](float &x, int, int) { x = 0; });
#pragma unroll
  for (int i = 0; i < N * DEPTH; i++) {
    float4 part = cell(i / DEPTH, threadIdx.x + (i % DEPTH - role.depth) * WARP);
    float(&sum)[4] = tile[i / DEPTH];
    sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
  }
}

// Writes a warp's rows, each to destination(index in the item, its state, whether this thread leads it).
template <class DestinationOf>
DEVICE void write_rows(const Item &item, const Role &role, const Output &O, const SoftmaxState (&states)[2],
                       DestinationOf destination) {
  auto column = [&](int n) { return Output::column(n, role.depth); };
#pragma unroll
  for (int half = 0; half < ROW_HALVES; half++) {
    int index = role.first_row + fragment_row(half);
    if (index >= item.rows) continue;
    Destination to = destination(index, states[half], column(0) == 0);
    to.write<Output::N, Output::RAGGED>(column, [&](int n) {
      return float2{O.sums[n][2 * half], O.sums[n][2 * half + 1]};
    });
  }
}

// Teams that took turns along the keys are merged as blocks are, through partials that overlay the pipelines.
// If one team added up the others' registers instead, all would wait a microsecond for it.
DEVICE void epilogue(const Params &p, const Item &item, const Role &role, const Output &O,
                     const SoftmaxState (&states)[2]) {
  SplitKvMerge merge(p, item, item.partial);
  if (role.turns > 1) {
    Partials turns = {shared_memory(), role.turns, item.heads * item.rows};
    sync_threads<THREADS>(0);
    write_rows(item, role, O, states, [&](int index, SoftmaxState state, bool leads) {
      return Destination::to_partial(turns.row(role.turn, role.head * item.rows + index), state, leads);
    });
    sync_threads<THREADS>(0);
    constexpr int VECTORS = TEAMS > 2 && DEPTH == 1 ? 1 : 4;
    merge_vectors<THREADS, VECTORS, TEAMS, true>(p, item, turns, merge.partial, {0, turns.rows}, threadIdx.x);
  } else {
    write_rows(item, role, O, states, [&](int index, SoftmaxState state, bool leads) {
      return Destination::of(p, item, item.partial, role.head, index, state, leads);
    });
  }
  merge.run<THREADS>(p, item, {int(threadIdx.x), 0});
  if (role.turns > 1 && item.next) sync_threads<THREADS>(0);
}

// For each tile j of keys: S = Q K_j^T;  P = exp2(S - row_max), with O rescaled if row_max rose;  O += P V_j.
DEVICE void mainloop(const Params &p, const Item &item) {
  Role role(item);
  int kv_head = item.first_head + role.head;
  if (GATHERS) begin_pass(); // the kernel before may have written the indices
  Pipeline pipeline(p, item, role);
  begin_pass(); // as late as can be, since a brief launch is a chain of round trips to memory
  pipeline.load_first(p, item, role);
  Queries Q;
  Q.load(p, item, kv_head, role.first_row, role.depth);
  pipeline.fill_rest(p, item, role);
  Logits logits(p, item, kv_head, role.first_row);
  float unit[2] = {1, 1}; // of the queries as they are held
  if constexpr (NARROWS_Q) {
#pragma unroll
    for (int half = 0; half < ROW_HALVES; half++)
      (DEPTH > 1 ? unit : logits.scale)[half] *= Q.narrow_to_f16(half);
  }

  for (float &scale : logits.scale) scale *= UNIT<KPart, QkFormat>;

  OnlineSoftmax softmax;
  Output O;
  Carry<Output::N> carry;
  Segments<Output::N> segments(carry, Walk::IS_DENSE ? item.first_key : 0);
  for (int place = item.first_key + role.turn * TILE_KV; place < item.end_key;
       place += role.turns * TILE_KV) {
    KeyTile at = logits.fetch(p, item, place);
    pipeline.wait(role);
    at = logits.classify(p, item, at);
    if (TILE_Q == 16 || DEPTH > 1 || (role.first_row < item.rows && logits.sees_any(p, at.key))) {
      FragmentS S;
      FragmentP P;
      if (segments.ends_before(at.key)) softmax.finish(), segments.start_next(at.key, O.sums, softmax);
      Q.gemm_qk(S, pipeline.k_tile(), pipeline.k_scales(), role.depth);
      if constexpr (DEPTH > 1) add_across_depth(S, role, unit);
      if (!logits.is_plain(p, at)) logits.apply(p, item, S, at);
      softmax.update(logits, S, P, [&] { O.rescale(softmax); });
      if (HIDES_KEYS && logits.may_hide_keys(p, at))
        clear_hidden_values<WARP, V_CHUNKS>(p, item, kv_head, at.key, pipeline.v_tile(), pipeline.v_scales());
      O.gemm_pv(P, pipeline.v_tile(), pipeline.v_scales(), role.depth);
    }
    role.sync_team();
    pipeline.refill(p, item, role);
  }

  softmax.finish();
  if (segments.has_carry()) segments.add_carry(O.sums, softmax.states);
  O.pair_up();
  epilogue(p, item, RECOMPUTES ? Role(item) : role, O, softmax.states);
}

using Arguments = Params;

DEVICE void prefetch(const Params &p) { prefetch_first_item<THREADS>(p); }

DEVICE void run(const Arguments &p) {
  wait_for_tables(p);
  Item item = *first_item(p);
  bool may_pad = RECOMPUTES || has_padding(p); // after a merge, L1 would no longer have the header
  if (!batch_fits(p)) item.rows = 0;
  if (!item.rows) begin_pass();
  for (; item.rows; item = item.next ? *item_at(p, item.next) : Item{}) mainloop(p, item);
  if (LIKELY(!may_pad)) return;
  write_padding(p, threadIdx.x / WARP, THREADS / WARP);
}
