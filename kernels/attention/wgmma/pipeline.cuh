// Shared memory in the wgmma family: pipelines of Q, K and V tiles between a producer and its consumers.
//
// BOX_KEYS are the keys in one TMA copy, or 0 if K and V come another way. The stub also defines
// LANDINGS, the stages in which FP8 waits for the widening loader, or 0 for another loader.

#define LATENT_LOADER (GATHERS && MLA && DEPTH > 1 && (!CONVERTS || PACKED))

static_assert(!HALF_SCORES, "f16 scores belong to the mma family");

constexpr bool FP8_GEMMS = IS_FP8<QkFormat>, TMA_LOADER = BOX_KEYS && !CONVERTS;
// Each thread's cp.async arrives for itself, which leaves the fence to the consumers.
constexpr bool KEYS_ARRIVE_UNFENCED = LATENT_LOADER && !CONVERTS;

// For mainloop_wide.cuh, a wide latent's tile comes in two parts. The late one is the second consumer's
// panels of V, and has V's barriers.
constexpr bool HAS_LATE_PART = DEPTH > 1 && MLA &&V_PANELS > 1 && (TMA_LOADER || KEYS_ARRIVE_UNFENCED);
constexpr int LATE_PANELS = HAS_LATE_PART ? divide_up(V_PANELS, 2) : 0,
              FIRST_LATE_PANEL = V_PANELS - LATE_PANELS;
DEVICE bool is_late(int panel) { return panel >= FIRST_LATE_PANEL && panel < V_PANELS; }
constexpr bool V_HAS_BARRIERS = !MLA || HAS_LATE_PART;

constexpr int WARPGROUP_ROWS = 64;
constexpr int CONSUMERS = TILE_Q / WARPGROUP_ROWS * DEPTH, CONSUMER_THREADS = CONSUMERS * WARPGROUP;
constexpr int THREADS = CONSUMER_THREADS + WARPGROUP;
constexpr int Q_THREADS = TMA_LOADER ? 2 * WARP : WARPGROUP; // of the producer
constexpr int Q_TILE_BYTES = K_PANELS * TILE_Q * PANEL;

// The exchange of P between consumers that share rows: its fragment, and 16 bytes more, for each thread.
constexpr int EXCHANGE_BYTES = DEPTH > 1 ? WARPGROUP *(TILE_KV + 16) : 0;
constexpr int BARRIER_BYTES = 512;

constexpr int K_OFFSET = 0, V_OFFSET = STAGES * K_TILE_BYTES,
              LANDING_OFFSET = V_OFFSET + STAGES * V_TILE_BYTES;
constexpr int LANDING_BYTES = (divide_up(DIM, PANEL) + divide_up(V_DIM, PANEL)) * TILE_KV * PANEL;
constexpr int Q_OFFSET = LANDING_OFFSET + FP8_GEMMS * STAGES * V_TILE_BYTES + LANDINGS * LANDING_BYTES;
constexpr int BARRIER_OFFSET = SHARED_BYTES - BARRIER_BYTES,
              EXCHANGE_OFFSET = BARRIER_OFFSET - EXCHANGE_BYTES;
constexpr int Q_STAGES = (EXCHANGE_OFFSET - Q_OFFSET) / Q_TILE_BYTES;
static_assert(Q_STAGES >= 1, "the host launches with too little shared memory");
constexpr int PIPELINE_BARRIER_BYTES = (Q_STAGES + (2 + FP8_GEMMS) * STAGES) * 16;
static_assert(PIPELINE_BARRIER_BYTES + LANDINGS * 64 <= BARRIER_BYTES, "too many stages for their barriers");

// A producer's or a consumer's place in a circular buffer of COUNT tiles, as in CUTLASS's PipelineState. Each
// tile has an mbarrier for "full" and one for "empty".
template <int COUNT, int OFFSET, int TILE_BYTES, int FIRST_BARRIER>
struct Pipeline {
  int stage = 0;
  u32 phase = 0;

  static DEVICE u32 base() { return shared_address(shared_memory()); }
  DEVICE u32 tile() const { return base() + OFFSET + stage * TILE_BYTES; }
  DEVICE Barrier full() const { return {base() + BARRIER_OFFSET + (FIRST_BARRIER + stage) * 16}; }
  DEVICE Barrier empty() const { return {full().address + 8}; }

  DEVICE void advance() {
    if (++stage == COUNT) stage = 0, phase ^= 1;
  }

  DEVICE void init(int producers, int consumers = CONSUMER_THREADS / WARP) {
    do {
      full().init(producers);
      empty().init(consumers);
      advance();
    } while (stage);
  }

  DEVICE void wait_until_empty() const { empty().wait(phase ^ 1); }
  DEVICE void wait_until_full() const { full().wait(phase); }

  DEVICE void release(bool by_every_lane = false) {
    if (by_every_lane || lane_index() == 0) empty().arrive();
    advance();
  }
};

using KPipeline = Pipeline<STAGES, K_OFFSET, K_TILE_BYTES, 0>;
using VPipeline = Pipeline<STAGES, MLA ? K_OFFSET : V_OFFSET, MLA ? K_TILE_BYTES : V_TILE_BYTES,
                           V_HAS_BARRIERS ? STAGES : 0>;
using QPipeline = Pipeline<Q_STAGES, Q_OFFSET, Q_TILE_BYTES, 2 * STAGES>;
using LandingPipeline =
    Pipeline<STAGES, LANDING_OFFSET, V_TILE_BYTES, 2 * STAGES + Q_STAGES>; // FP8 V, to be transposed

// Steps of Q K^T whose Q a consumer holds in registers, where the plainest softmax leaves room.
constexpr int HELD_STEPS =
    LANDINGS && CONSUMERS == 2 && DIM == 128 && V_DIM <= 128 && !HIDES_KEYS && !SCORE_MOD ? 6 : 0;
// A thread that itself reads or writes a tile of Q releases it for itself.
constexpr bool LANES_RELEASE_Q = NARROWS_Q || HELD_STEPS;

// A latent's tile is V too, so it is released as that.
DEVICE void release_keys(KPipeline &pipeline) { MLA ? pipeline.advance() : pipeline.release(); }

DEVICE void init_pipelines() {
  constexpr int LOADERS = TMA_LOADER ? 1 : KEYS_ARRIVE_UNFENCED ? WARPGROUP : 4;
  constexpr int QK_THREADS = CONSUMER_THREADS / DEPTH;
  KPipeline().init(LOADERS, (V_HAS_BARRIERS ? QK_THREADS : CONSUMER_THREADS) / WARP);
  if (V_HAS_BARRIERS) VPipeline().init(FP8_GEMMS ? 2 : LOADERS);
  if (FP8_GEMMS) LandingPipeline().init(1, 2);
  QPipeline().init(Q_THREADS, LANES_RELEASE_Q ? QK_THREADS : QK_THREADS / WARP);
  fence_async_proxy();
}

// Of an SM's 512 registers for each thread of a warpgroup, the producer keeps few, unless tiles pass through
// them.
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3                      ? 160
                                   : TMA_LOADER                        ? 240
                                   : KEYS_ARRIVE_UNFENCED              ? 224
                                   : !CONVERTS                         ? 232
                                   : HELD_STEPS                        ? 224
                                   : DEPTH > 1                         ? 208
                                   : V_DIM / 2 + TILE_KV * 3 / 4 > 160 ? 224
                                                                       : 216;
constexpr int PRODUCER_REGISTERS =
    CONSUMERS == 1 ? 128 : (CONSUMERS == 3 ? 512 : 504) - CONSUMERS * CONSUMER_REGISTERS;

// Named barriers.
constexpr int MERGE_BARRIER = 1, FIRST_PINGPONG_BARRIER = 2,
              FIRST_OWN_BARRIER = FIRST_PINGPONG_BARRIER + CONSUMERS;

// Items with no keys never enter the pipelines: the producer writes their rows itself.
// Registers are short in this family, so items stay in memory and are passed as pointers.
DEVICE const Item *skip_keyless(const Params &p, const Item *item) {
  while (item && uniform(item->first_key == item->end_key)) item = next_item(p, *item);
  return item;
}

// The order of an item's tiles. Scores tend to rise towards the query, as under ALiBi, and the softmax is
// quickest if its first maximum lasts. So a long item starts at its queries, and then goes round to its first
// key. Going backwards from there takes 1% longer, since blocks then seldom read the same tile at once.
struct TileOrder {
  static constexpr bool ROTATES =
      Walk::IS_DENSE && TMA_LOADER && !FP8_GEMMS && DEPTH == 1 && !BATCH_INVARIANT;
  static constexpr int LEAST_KEYS = ALIBI ? 0 : 1024;
  int first, end, start; // places

  DEVICE TileOrder(const Params &p, const Item &item)
      : first(uniform(item.first_key)), end(uniform(item.end_key)), start(first) {
    if (!ROTATES || end - first <= LEAST_KEYS) return;
    int position = first_query(p, item) + item.first_row / p.group;
    int key = key_from(ALIBI ? position : Window(p, item).last(p, position));
    start += uniform(u32(max(min(key, end - 1) - first, 0)) / TILE_KV * TILE_KV);
  }

  DEVICE bool reaches_end(int place) const { return place + TILE_KV >= end; }
  DEVICE int after(int place) const { return ROTATES && reaches_end(place) ? first : place + TILE_KV; }
  DEVICE bool is_last(int place) const { return ROTATES ? after(place) == start : reaches_end(place); }
};
