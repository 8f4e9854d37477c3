// The consumers' mainloop for MLA and other wide heads, where 64 rows are too many for one warpgroup.
//
// As in FlashMLA's first kernel, both consumers take the same rows, and half of O's channels each. The leader
// computes S and P, and passes P to the follower through shared memory.
//
// Only two tiles fit, be they latents or one K and one V. A whole tile is therefore released before the next
// is begun, or no buffer would be left to load into, and the tensor cores idle during the softmax. Of a tile
// in two parts, only the leader's is released so early. The follower's P V is held back to fill the gap:
//
//   tensor cores   | Q K_j^T | follower's P V_(j-1) | leader's P V_j | Q K_(j+1)^T | ...
//   leader                   | softmax of S_j       |
//
// That leaves the follower's part half a round in which to reload, so Q K^T takes this late part last.
#include "attention/wgmma/consumer.cuh"

// What the leader tells the follower. A thread writes to, or reads from, the thread in the same place of the
// other warpgroup.
struct Exchange {
  // Both consumers meet before the leader writes, and again before the follower reads. For P, the first time
  // is when the leader has started its Q K^T.
  static DEVICE void meet() { sync_threads_apart<CONSUMER_THREADS>(FIRST_PINGPONG_BARRIER); }

  static DEVICE void write_p(const FragmentP &P, const OnlineSoftmax &softmax, bool must_rescale) {
#pragma unroll
    for (int i = 0; i < KEY_STEPS; i++) cell(i) = {P[i][0], P[i][1], P[i][2], P[i][3]};
    note() = {softmax.correction[0], softmax.correction[1], float(must_rescale)};
  }

  // Returns whether O must be rescaled.
  static DEVICE bool read_p(FragmentP &P, OnlineSoftmax &softmax) {
    float4 told = note();
#pragma unroll
    for (int i = 0; i < KEY_STEPS; i++) {
      uint4 step = cell(i);
      P[i][0] = step.x, P[i][1] = step.y, P[i][2] = step.z, P[i][3] = step.w;
    }
    softmax.correction[0] = told.x, softmax.correction[1] = told.y;
    return told.z != 0;
  }

  // Finishes the softmax for both.
  static DEVICE void share_states(bool leads, OnlineSoftmax &softmax) {
    SoftmaxState(&states)[2] = softmax.states;
    if (leads) {
      softmax.finish();
      meet();
      note() = {states[0].row_max, states[0].row_sum, states[1].row_max, states[1].row_sum};
      meet();
    } else {
      meet(), meet();
      float4 told = note();
      states[0] = {told.x, told.y}, states[1] = {told.z, told.w};
    }
  }

  // From an item's last share_states() to the next meet(), each warp has eight rows of a panel where P was.
  static DEVICE u32 scratch() {
    return shared_address(shared_memory() + EXCHANGE_OFFSET) + (threadIdx.x - WARPGROUP) / WARP * 8 * PANEL;
  }

private:
  static DEVICE uint4 &cell(int index) {
    return reinterpret_cast<uint4 *>(shared_memory() +
                                     EXCHANGE_OFFSET)[index * WARPGROUP + threadIdx.x % WARPGROUP];
  }
  static DEVICE float4 &note() { return reinterpret_cast<float4 &>(cell(KEY_STEPS)); }
};

constexpr int FOLLOWER_PANEL = V_PANELS - OUT_PANELS; // of an odd number, both take the middle one

template <class Pipeline>
DEVICE void wait_for_tile(const Pipeline &pipeline) {
  pipeline.wait_until_full();
  if (KEYS_ARRIVE_UNFENCED) fence_async_proxy();
}

// Starts those steps of S = Q K^T, from FIRST up to END, that lie in one part of the tile.
template <bool LATE, int FIRST = 0, int END = Q_STEPS>
DEVICE void issue_qk_part(FragmentS &S, const Queries &Q, u32 k_tile) {
  // Unless its address is pinned, all of Q's descriptors are computed before the loop, and spill.
  SharedMatrix q(pinned(Q.pipeline.tile()), TILE_Q * PANEL), k(k_tile, TILE_KV * PANEL);
  wgmma_fence();
  if (!LATE && FIRST == 0) multiply_async<QkFormat, false, false>(S, q, k);
#pragma unroll
  for (int step = FIRST + !FIRST; step < END; step++)
    if (is_late(step_offset<1>(step) / PANEL) == LATE)
      multiply_async<QkFormat, true, false>(S, q + step_offset<TILE_Q>(step), k + step_offset<TILE_KV>(step));
  wgmma_commit();
}

// A consumer's work on one item, up to its epilogue.
struct ItemWork {
  const Params &p;
  const Item &item;
  int first, end; // places
  int2 seen;      // the range of keys that the request's queries see
  Logits logits;
  OnlineSoftmax softmax;
  FragmentO O = {};
  Segments<OUT_COLUMNS / 8> segments;
  DirectGemm pv;

  DEVICE ItemWork(const Params &p, const Item &item, int first_row, Carry<OUT_COLUMNS / 8> &carry)
      : p(p), item(item), first(uniform(item.first_key)),
        end(uniform(item.end_key)), seen{uniform(window_start(p, item)), uniform(window_end(p, item))},
        logits(p, item, item.first_head, first_row), segments(carry, Walk::IS_DENSE ? first : 0) {}

  DEVICE void lead(Queries &Q, KPipeline &keys, VPipeline &values) {
    if (GATHERS) logits.fetch(p, item, first);
    Q.acquire();
    Q.scale(logits);
    if constexpr (HAS_LATE_PART)
      lead_in_parts(Q, keys, values);
    else
      lead_whole(Q, keys, values);
  }

  DEVICE void follow(VPipeline &values) {
    if (HAS_LATE_PART) Exchange::meet();
    for (int place = first; place < end; place += TILE_KV) {
      KeyTile at = GATHERS ? KeyTile{place} : tile_at(place);
      u32 v_tile = values.tile() + FOLLOWER_PANEL * TILE_KV * PANEL;
      FragmentP P;
      enter_segment(false, at);
      if (!HAS_LATE_PART) Exchange::meet(), wait_for_tile(values);
      Exchange::meet();
      if (HAS_LATE_PART && place + TILE_KV >= end) Exchange::meet();
      if (Exchange::read_p(P, softmax)) softmax.rescale(O);
      if (HAS_LATE_PART) wait_for_tile(values);
      clear_values(at, v_tile, 1);
      if (HAS_LATE_PART) Exchange::meet(); // behind the next Q K^T
      pv.issue(O, P, v_tile);
      if (place + TILE_KV >= end) Exchange::share_states(false, softmax);
      pv.wait<0>(O, softmax);
      values.release();
    }
  }

private:
  // Gathered keys are fetched a tile ahead.
  DEVICE KeyTile tile_at(int place) {
    KeyTile at = logits.classify(p, item, GATHERS ? KeyTile{place} : logits.fetch(p, item, place));
    if (GATHERS) logits.fetch(p, item, place + TILE_KV);
    return at;
  }

  DEVICE void enter_segment(bool leads, KeyTile at) {
    if (!segments.ends_before(at.key)) return;
    Exchange::share_states(leads, softmax);
    Exchange::meet();
    segments.start_next(at.key, O, softmax);
  }

  DEVICE bool has_stale_values(KeyTile at) const {
    return BOX_KEYS && (at.key < seen.x) | (at.key > seen.y - TILE_KV);
  }

  DEVICE void clear_values(KeyTile at, u32 v_tile, int consumer) const {
    if (!LIKELY(!has_stale_values(at))) {
      clear_behind_window(p, item, at.key, v_tile, consumer);
      clear_past_end(p, item, at.key, v_tile, consumer);
    }
    clear_masked(p, item, logits, at, v_tile, consumer);
    if (HIDES_KEYS) sync_threads<WARPGROUP>(FIRST_OWN_BARRIER + consumer);
  }

  // Returns whether O was rescaled.
  DEVICE bool compute_p(FragmentP &P, FragmentS &S) {
    bool rescaled = false;
    softmax.update(logits, S, P, [&] { softmax.rescale(O), rescaled = true; });
    return rescaled;
  }

  DEVICE void lead_whole(Queries &Q, KPipeline &keys, VPipeline &values) {
    // The leader starts its P V before it tells the follower of P. The follower's then keeps the tensor cores
    // busy until the next Q K^T.
    constexpr bool STAGGERS = GATHERS;
    for (int place = first; place < end; place += TILE_KV) {
      KeyTile at = GATHERS ? KeyTile{place} : tile_at(place);
      FragmentS S;
      FragmentP P;
      enter_segment(true, at);
      wait_for_tile(keys);
      issue_qk_part<false>(S, Q, keys.tile());
      if (GATHERS) at = tile_at(place);
      bool is_plain = pinned(u32(!HIDES_KEYS && logits.is_plain(p, at)));
      Exchange::meet();
      wgmma_wait<0>(S);
      release_keys(keys);
      if (place + TILE_KV >= end) Q.release();
      if (!LIKELY(is_plain)) logits.apply(p, item, S, at);
      Exchange::write_p(P, softmax, compute_p(P, S));
      if (!STAGGERS) Exchange::meet();
      if (!MLA) values.wait_until_full();
      clear_values(at, values.tile(), 0);
      pv.issue(O, P, values.tile());
      if (STAGGERS) Exchange::meet();
      pv.wait<0>(O, softmax);
      values.release();
    }
    Exchange::share_states(true, softmax);
  }

  // Each round starts with the S of a tile, and ends with that of the next. From there to its P V every cycle
  // counts, so all that is rare lies behind one test.
  DEVICE void lead_in_parts(Queries &Q, KPipeline &early, VPipeline &late) {
    constexpr int FIRST_STEPS = 8; // which keep the tensor cores busy while the last tile is released
    FragmentS S;
    FragmentP P;
    KeyTile at;
    bool is_usual, rescaled;
    auto finish_qk = [&](int place) {
      wait_for_tile(late);
      issue_qk_part<true>(S, Q, late.tile());
      Exchange::meet();
      at = tile_at(place);
      is_usual = pinned(u32(!HIDES_KEYS & logits.is_plain(p, at) & !has_stale_values(at) &
                            !segments.ends_before(at.key) & (place + TILE_KV < end)));
      wgmma_wait<0>(S);
    };
    wait_for_tile(early);
    issue_qk_part<false>(S, Q, early.tile());
    finish_qk(first);
    for (int coming = first + TILE_KV;; coming += TILE_KV) {
      if (!LIKELY(is_usual)) {
        if (coming >= end) Q.release();
        enter_segment(true, at);
        logits.apply(p, item, S, at);
        clear_values(at, early.tile(), 0);
      }
      rescaled = compute_p(P, S);
      if (coming >= end) break;
      pv.issue(O, P, early.tile());
      // Q K^T takes all of shared memory's bandwidth, so P must pass before it.
      Exchange::write_p(P, softmax, rescaled), Exchange::meet();
      KPipeline next = early;
      next.advance();
      wait_for_tile(next);
      issue_qk_part<false, 0, FIRST_STEPS>(S, Q, next.tile());
      pv.wait<1>(O, softmax);
      early.release(), late.release();
      issue_qk_part<false, FIRST_STEPS>(S, Q, early.tile());
      finish_qk(coming);
    }
    pv.issue(O, P, early.tile());
    // racecheck loses a barrier that the writer follows at once with another, so this P passes by two.
    Exchange::write_p(P, softmax, rescaled), Exchange::meet(), Exchange::meet();
    Exchange::meet(); // the last P V has no Q K^T to wait for
    Exchange::share_states(true, softmax);
    pv.wait<0>(O, softmax);
    early.release(), late.release();
  }
};

// Nothing hides this epilogue, and rows so wide take much of a short item's time. They are turned in shared
// memory, 128 bytes of eight rows at a time, which takes half the instructions that shuffles do.
template <bool F32>
DEVICE void write_rows(const Epilogue &rows, const FragmentO &O) {
  constexpr int BYTES = F32 ? 4 : 2, COLUMNS = PANEL / BYTES;
  u32 lane = lane_index(), scratch = uniform(Exchange::scratch());
  // Neither eight rows of a chunk, nor four of two, share a bank.
  auto place = [&](u32 row, u32 chunk) {
    return scratch + row * PANEL + (chunk ^ (row % 4 * 2 + row / 4)) * CHUNK;
  };
  int own_column = rows.first_column + own_chunk() * CHUNK / BYTES;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Destination &to = rows.to[half];
    u64 own = rows.real[half] ? u64(to.data) : 0;
    u64 starts[2] = {__shfl_sync(ALL_LANES, own, lane / 8 * 4),
                     __shfl_sync(ALL_LANES, own, 16 + lane / 8 * 4)};
#pragma unroll
    for (int first = 0; first < OUT_COLUMNS; first += COLUMNS) {
      auto pair = [&](int n) { return float2{O[first / 8 + n][2 * half], O[first / 8 + n][2 * half + 1]}; };
      auto packed = [&](int n) { return to.packed(pair(n)); };
#pragma unroll
      for (int n = 0; n < COLUMNS / 8; n += F32 ? 1 : 4)
        if constexpr (F32)
          *shared_pointer<float2>(place(lane / 4, 2 * n + lane % 4 / 2) + lane % 2 * 8) = to.scaled(pair(n));
        else
          stmatrix(place(lane % 8, n + lane / 8), {packed(n), packed(n + 1), packed(n + 2), packed(n + 3)});
      __syncwarp();
      uint4 chunks[2] = {*shared_pointer<uint4>(place(lane / 8, lane % 8)),
                         *shared_pointer<uint4>(place(4 + lane / 8, lane % 8))};
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; i++)
        if (starts[i] && (V_DIM % 64 == 0 || own_column + first < V_DIM))
          __stwb(reinterpret_cast<uint4 *>(starts[i] + own_column * BYTES) + first / COLUMNS * PANEL_CHUNKS,
                 chunks[i]);
    }
  }
}

DEVICE void mainloop(const Params &p, const Item *item, int warp) {
  Queries Q = {};
  KPipeline keys;
  VPipeline values;
  for (item = skip_keyless(p, item); item;) {
    int first_row = uniform(warp) % 4u * 16; // found again for each item, since it would spill
    bool leads = uniform(warp) < 4;
    Carry<OUT_COLUMNS / 8> carry;
    ItemWork work(p, *item, first_row, carry);
    leads ? work.lead(Q, keys, values) : work.follow(values);
    if (work.segments.has_carry()) work.segments.add_carry(work.O, work.softmax.states);
    // Loads that came after the stores would wait for them all.
    const Item *next = skip_keyless(p, next_item(p, *item));
    int partial = uniform(item->partial);
    Epilogue rows(p, *item, first_row, leads ? 0 : FOLLOWER_PANEL * 64, work.softmax.states);
    rows.to[0].is_f32 ? write_rows<true>(rows, work.O) : write_rows<false>(rows, work.O);
    merge_splits(p, *item, partial);
    item = next;
  }
}
