// The consumers' mainloop: FlashAttention-3's (Shah et al., 2024), with ping-pong scheduling.
//
// For each tile j of keys, a consumer computes
//   S = Q K_j^T;   P = exp2(S - row_max), with O rescaled if row_max rose;   O += P V_j.
// The tensor cores must never wait for a softmax. So a consumer issues this tile's P V together with the next
// tile's Q K^T, and the consumers take turns at that: one's softmax overlaps another's GEMMs. The overlap
// carries on from one work item to the next, which is what makes short requests fast.
#include "attention/wgmma/fp8_gemm.cuh"

template <bool FP8>
struct GemmFor : DirectGemm {};
template <>
struct GemmFor<true> : TwoLevelGemm {};
using PvGemm = GemmFor<FP8_GEMMS>;

// When the loads of a tile's mask and bias start. A mask shrinks to bits, so the next one can load a whole
// round ahead. There are registers for only one tile of bias.
constexpr bool FETCHES_AHEAD = MASK && !BIAS && DIM <= 128 && !Logits::READS_LATE;
constexpr bool FETCHES_BEFORE_GEMMS = BIAS;

// The softmax then caps the scores of a tile that is otherwise plain.
constexpr bool TRIES_WITH_CAP =
    Logits::ONLY_CAPS && !HIDES_KEYS && !GATHERS && !BATCH_INVARIANT && !FP8_GEMMS;

// Named barriers that pass the tensor cores from each consumer to the next.
struct PingPong {
  int own, next;

  DEVICE PingPong(int consumer) : own(consumer), next(consumer + 1 < CONSUMERS ? consumer + 1 : 0) {
    if (next == 0) pass();
  }
  DEVICE void wait() const {
    if (CONSUMERS > 1) sync_threads<2 * WARPGROUP>(FIRST_PINGPONG_BARRIER + own);
    if (CONSUMERS == 1 && HIDES_KEYS) sync_threads<WARPGROUP>(FIRST_OWN_BARRIER); // for clear_masked()
  }
  DEVICE void pass() const {
    if (CONSUMERS > 1) signal_threads<2 * WARPGROUP>(FIRST_PINGPONG_BARRIER + next);
  }
};

DEVICE void mainloop(const Params &p, const Item *item, int warp) {
  int consumer = warp / 4, first_row = warp * 16;
  item = skip_keyless(p, item);
  if (!item) return;
  PingPong pingpong(consumer);
  Queries Q = {{}, consumer * WARPGROUP_ROWS};
  KPipeline k_pipeline;
  VPipeline v_pipeline;
  FragmentS S;
  FragmentP P;

  // The prologue: S of the first item's first tile.
  Q.acquire();
  k_pipeline.wait_until_full();
  pingpong.wait();
  issue_qk(S, Q, k_pipeline.tile());
  pingpong.pass();
  wgmma_wait<0>(S);
  release_keys(k_pipeline);

  while (item) {
    const Item opened = *item; // read once, and not again after each barrier
    Logits logits(p, opened, opened.first_head, first_row);
    Q.scale(logits);
    PvGemm::Softmax softmax;
    PvGemm pv;
    FragmentO O = {};
    TileOrder order(p, opened);
    int place = order.start;
    auto is_plain_at = [&](KeyTile at) {
      return TRIES_WITH_CAP ? logits.sees_all(p, at) : logits.is_plain(p, at);
    };
    KeyTile at = logits.classify(p, *item, logits.fetch(p, *item, place));
    KeyTile coming = FETCHES_AHEAD ? logits.fetch(p, *item, order.after(place)) : at;
    bool is_plain = is_plain_at(at);
    Carry<OUT_COLUMNS / 8> carry;
    Segments<OUT_COLUMNS / 8> segments(carry, at.key);
    v_pipeline.wait_until_full();
    clear_masked(p, *item, logits, at, v_pipeline.tile(), consumer);

    // Each round starts with the S of a tile, and ends with that of the next.
    while (true) {
      if (!LIKELY(!segments.ends_before(at.key))) softmax.finish(), segments.start_next(at.key, O, softmax);
      bool has_weights = false;
      if constexpr (TRIES_WITH_CAP) has_weights = softmax.try_with_cap(logits, is_plain, S, P);
      if (!TRIES_WITH_CAP || !LIKELY(has_weights)) {
        if (TRIES_WITH_CAP || !LIKELY(is_plain)) {
          if (place == order.first) clear_behind_window(p, *item, at.key, v_pipeline.tile(), consumer);
          if (order.reaches_end(place)) clear_past_end(p, *item, at.key, v_pipeline.tile(), consumer);
          logits.apply(p, *item, S, at);
        }
        softmax.update(logits, S, P, [&] { softmax.rescale(O); });
      }
      if (order.is_last(place)) break;

      if (FETCHES_BEFORE_GEMMS) coming = logits.fetch(p, *item, order.after(place));
      pingpong.wait();
      pv.issue(O, P, v_pipeline.tile());
      k_pipeline.wait_until_full();
      issue_qk(S, Q, k_pipeline.tile());
      pingpong.pass();

      // The next tile's bookkeeping hides behind the GEMMs: from their end to the next turn, every cycle
      // counts.
      place = order.after(place);
      at = logits.classify(p, *item,
                           FETCHES_AHEAD || FETCHES_BEFORE_GEMMS ? coming : logits.fetch(p, *item, place));
      if (FETCHES_AHEAD) coming = logits.fetch(p, *item, order.after(place));
      is_plain = pinned(u32(is_plain_at(at)));
      pv.wait<1>(O, softmax);
      v_pipeline.release();
      v_pipeline.wait_until_full();
      clear_masked(p, *item, logits, at, v_pipeline.tile(), consumer);
      wgmma_wait<0>(S);
      release_keys(k_pipeline);
    }

    // The last P V goes out with the next item's first Q K^T.
    Q.release();
    pingpong.wait();
    pv.issue(O, P, v_pipeline.tile());
    const Item *next = skip_keyless(p, next_item(p, *item));
    if (next) {
      Q.acquire();
      k_pipeline.wait_until_full();
    }
    issue_qk(S, Q, k_pipeline.tile()); // after the last item, on stale tiles and to no end
    pingpong.pass();

    // The epilogue, which also hides behind those GEMMs.
    softmax.finish();
    if (segments.has_carry()) {
      wgmma_wait<0>(O);
      segments.add_carry(O, softmax.states);
    }
    int partial = item->partial;
    if (FP8_GEMMS) pv.wait<1>(O, softmax); // which frees registers for the epilogue
    Epilogue epilogue(p, *item, first_row, 0, softmax.states);
    if (!FP8_GEMMS) pv.wait<1>(O, softmax);
    v_pipeline.release();
    epilogue.write(O);
    wgmma_wait<0>(S);
    if (next) release_keys(k_pipeline);
    merge_splits(p, *item, partial);
    item = next;
  }
}
