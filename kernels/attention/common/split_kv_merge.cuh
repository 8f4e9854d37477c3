// The merge of split-KV (as in Flash-Decoding; FlashAttention's "combine"), inside the kernel that computed
// the splits.
//
// The last block to finish a split merges them all, in the order of their keys; a second launch would cost
// more than that. Large results are more than one SM reads quickly, so their rows are dealt out in slices,
// and a block with nothing left to do lingers to merge its own. It gives the slice up if the others take
// long, so no block depends on another being resident, and who merges a slice changes none of its bits.

DEVICE float4 scaled_sum(float4 a, float scale, float4 b) {
  return {fmaf(a.x, scale, b.x), fmaf(a.y, scale, b.y), fmaf(a.z, scale, b.z), fmaf(a.w, scale, b.w)};
}

// Partial results of the same rows, in the workspace or in shared memory.
struct Partials {
  char *first;
  int count, rows; // of each

  DEVICE char *row(int partial, int index) const {
    return first + offset(partial * rows + index, PARTIAL_BYTES);
  }
};

// A merge's time goes in round trips, so each thread has VECTORS x PARTIALS loads in flight. With FEW, there
// are no more partials than that. Where threads are to spare, 2^`spread` adjacent lanes take turns along
// them.
template <int THREADS, int VECTORS, int PARTIALS, bool FEW = false>
DEVICE void merge_vectors(const Params &p, const Item &item, Partials from, int to_partial, int2 rows,
                          int thread, int spread = 0) {
  constexpr int ROW_VECTORS = V_DIM / 4, ROW_THREADS = divide_up(ROW_VECTORS, VECTORS);
  int turns = 1 << spread, turn = thread & turns - 1, end = rows.y * ROW_THREADS;
#pragma unroll 1
  for (int i = rows.x * ROW_THREADS + (thread >> spread); __any_sync(ALL_LANES, i < end); i += THREADS) {
    int row = u32(min(i, end - 1)) / ROW_THREADS, first_vector = u32(i) % ROW_THREADS;
    auto after_first = [&](int v) {
      return ROW_VECTORS % VECTORS ? min(v * ROW_THREADS, ROW_VECTORS - 1 - first_vector) : v * ROW_THREADS;
    };
    char *first_row = from.row(0, row), *first_part = first_row + first_vector * sizeof(float4);
    SoftmaxState state = SoftmaxState::empty();
    float4 sums[VECTORS] = {};
    int done = 0;
#pragma unroll 1
    do {
      SoftmaxState states[PARTIALS];
      float4 parts[PARTIALS][VECTORS];
#pragma unroll
      for (int s = 0; s < PARTIALS; s++) {
        u64 at = offset(min(done + turn + s * turns, from.count - 1), from.rows * PARTIAL_BYTES);
        states[s] = state_in(first_row + at);
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
          parts[s][v] = reinterpret_cast<const float4 *>(first_part + at)[after_first(v)];
      }
      float highest = -infinity();
#pragma unroll
      for (int s = 0; s < PARTIALS; s++) highest = fmaxf(highest, states[s].row_max);
      if (FEW) {
        state.row_max = highest;
      } else {
        float kept = state.absorb({highest, 0}).x;
#pragma unroll
        for (int v = 0; v < VECTORS; v++) sums[v] = scaled_sum(sums[v], kept, {});
      }
#pragma unroll
      for (int s = 0; s < PARTIALS; s++) {
        float weight =
            done + turn + s * turns < from.count ? exp2_approx(states[s].row_max - state.origin()) : 0;
        state.row_sum += weight * states[s].row_sum;
#pragma unroll
        for (int v = 0; v < VECTORS; v++) sums[v] = scaled_sum(parts[s][v], weight, sums[v]);
      }
      done += PARTIALS * turns;
    } while (!FEW && done < from.count);
#pragma unroll 1
    for (int apart = 1; apart < turns; apart *= 2) {
      auto other = [&](float x) { return __shfl_xor_sync(ALL_LANES, x, apart); };
      float2 weights = state.absorb({other(state.row_max), other(state.row_sum)});
      float4 theirs = {other(sums[0].x), other(sums[0].y), other(sums[0].z), other(sums[0].w)};
      sums[0] = scaled_sum(theirs, weights.y, scaled_sum(sums[0], weights.x, {}));
    }
    if (turn || i >= end) continue;
    int head = to_partial < 0 ? small_quotient(row, item.rows) : 0;
    auto to = Destination::of(p, item, to_partial, head, row - head * item.rows, state, first_vector == 0);
    to.write<2 * VECTORS, ROW_VECTORS % VECTORS != 0>(
        [&](int n) { return 4 * (first_vector + n / 2 * ROW_THREADS) + n % 2 * 2; },
        [&](int n) {
          return n % 2 ? float2{sums[n / 2].z, sums[n / 2].w} : float2{sums[n / 2].x, sums[n / 2].y};
        });
  }
}

// THREADS threads merge some of an item's rows, all its heads counted.
template <int THREADS>
DEVICE void merge_rows(const Params &p, const Item &item, Partials from, int to_partial, int2 rows,
                       int thread) {
  constexpr int AT_ONCE = 8;
  int vectors = (rows.y - rows.x) * (V_DIM / 4);
  if (vectors > 2 * THREADS) return merge_vectors<THREADS, 4, 3>(p, item, from, to_partial, rows, thread);
  auto gains = [&](int turns) { return 2 * turns * vectors <= THREADS && from.count > turns * AT_ONCE; };
  merge_vectors<THREADS, 1, AT_ONCE>(p, item, from, to_partial, rows, thread, gains(1) + gains(2));
}

// A firt_merge's state is a bit for each slice that was given up, the arrivals, and a count of launches.
// Slices that are 32 apart share a bit, so one may be merged twice, to the same bits.
constexpr u64 ONE_ARRIVAL = u64(1) << 32, ONE_LAUNCH = u64(1) << 48;
constexpr int MOST_POLLS = 32; // each is a round trip to L2

// One thread reports a finished split. Returns a bit for each slice that its block must now merge.
DEVICE u64 arrive(firt_merge *at, const firt_merge &merge, int split, bool is_idle) {
  u64 own = merge.slices > 1 && split < merge.slices ? u64(1) << split : 0, bit = u32(own | own >> 32);
  if (own && !is_idle) post_or(&at->state, bit);
  u64 state = add_in_order(&at->state, ONE_ARRIVAL) + ONE_ARRIVAL;
  auto arrivals = [](u64 state) { return int(state % ONE_LAUNCH / ONE_ARRIVAL); };
  if (arrivals(state) == merge.count) {
    post_add(&at->state, ONE_LAUNCH - state % ONE_LAUNCH); // ready for the next launch
    return merge.slices == 1 ? 1 : (u32(state) | state << 32) & ~u64(0) >> (64 - merge.slices) | own;
  }
  bool lingers = own && is_idle;
#pragma unroll 1
  for (int polls = 0; lingers; polls++) {
    u64 now = load_in_order(&at->state);
    if (now / ONE_LAUNCH != state / ONE_LAUNCH || arrivals(now) == merge.count) return own;
    lingers = polls < MOST_POLLS || atomicCAS(&at->state, now, now | bit) != now;
  }
  return 0;
}

// The threads that wrote an item's result, with a barrier that is theirs alone.
struct MergeThreads {
  int thread, barrier;
};

// Takes an item's partial result up its tree of merges. Constructing it before that result is ready hides a
// round trip to memory.
struct SplitKvMerge {
  firt_merge *at, merge;
  int partial;

  // `partial` is the item's, which a caller may have loaded early.
  DEVICE SplitKvMerge(const Params &p, const Item &item, int partial) { go_to(p, partial, item.merge); }

  template <int THREADS>
  DEVICE void run(const Params &p, const Item &item, MergeThreads threads) {
    int rows = item.heads * item.rows;
    while (partial >= 0) {
      threads.thread =
          pinned(u32(threads.thread)); // else what follows from it takes registers in the mainloop
      sync_threads<THREADS>(threads.barrier);
      u64 due = threads.thread == 0 ? arrive(at, merge, partial - merge.first_partial, item.next == 0) : 0;
      __syncwarp();
      int slices = merge.slices, slice = share_lowest<THREADS>(due, slices, threads);
      if (slice < 0) break;
      Partials from = {partial_at(p, merge.first_partial), merge.count, p.partial_rows};
      go_to(p, merge.partial, merge.merge);
      do {
        int2 own = {0, rows};
        if (slices > 1)
          own = {small_quotient(slice * rows, slices), small_quotient((slice + 1) * rows, slices)};
        merge_rows<THREADS>(p, item, from, partial, own, threads.thread);
        due &= due - 1;
        if (BATCH_INVARIANT) sync_threads<THREADS>(threads.barrier); // the next item may reuse the partials
      } while (slices > 1 && (slice = share_lowest<THREADS>(due, slices, threads)) >= 0);
    }
    __syncwarp(); // else the compiler takes all later items for divergent, and spills
  }

private:
  DEVICE void go_to(const Params &p, int next, const int &index) {
    partial = uniform(next); // else decode at D 256 spills
    if (partial < 0) return;
    at = reinterpret_cast<firt_merge *>(p.tables) + index;
    merge = {0, at->first_partial, at->count, at->slices, at->partial, at->merge};
  }

  // Tells all threads the lowest of the first one's bits, or -1, by the counts of a barrier.
  template <int THREADS>
  static DEVICE int share_lowest(u64 bits, int slices, MergeThreads threads) {
    auto count = [&](bool mine) { return sync_threads_count<THREADS>(threads.barrier, mine); };
    int before = uniform(__ffsll(bits)) - threads.thread; // 0 or less beyond the first warp
    int sum = count(before > 0);
    if (slices > WARP) sum += count(before > WARP);
    return uniform(sum) - 1;
  }
};
