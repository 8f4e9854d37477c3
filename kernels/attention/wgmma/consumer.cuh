// A consumer warpgroup's steps: its two GEMMs, clearing values that no query may see, and its epilogue.

// The channels of V that one consumer takes, rounded up to a width that ptx/wgmma.cuh has.
constexpr int OUT_PANELS = divide_up(V_DIM, 64 * DEPTH), OUT_COLUMNS = DEPTH == 1 && V_DIM > 64 && V_DIM <= 96
                                                                           ? divide_up(V_DIM, 16) * 16
                                                                           : OUT_PANELS * 64;
constexpr int KEY_STEPS = TILE_KV * PFormat::BYTES / 32;

using FragmentO = Fragment<OUT_COLUMNS / 8>;

// A step of a GEMM takes 32 bytes of each row.
template <class Part>
constexpr int STEPS_OF = divide_up(Part::CHANNELS *QkFormat::BYTES, 32);
constexpr int Q_STEPS = STEPS_OF<KPart> + STEPS_OF<KTail>;

// Where a step starts, in a tile of ROWS rows of Q or K.
template <int ROWS>
DEVICE int step_offset(int step) {
  if (step >= STEPS_OF<KPart>) step += 4 * KPart::PANELS - STEPS_OF<KPart>;
  return step / 4 * ROWS * PANEL + step % 4 * 32;
}

// Q stays in shared memory. In registers it gains 2% on long requests, and a wider tile of keys, for which
// there would then be no room, gains 4%. But widening takes so much of shared memory's bandwidth that the
// first HELD_STEPS are worth holding.
struct Queries {
  QPipeline pipeline;
  int first_row;          // of the warpgroup
  float unit[2] = {1, 1}; // of the thread's rows, as the tile holds them
  u32 held[HELD_STEPS + !HELD_STEPS][4];

  DEVICE void acquire() {
    pipeline.wait_until_full();
    if (NARROWS_Q) narrow();
    fence_async_proxy(); // cp.async wrote it, outside the path by which wgmma reads
    if (NARROWS_Q) sync_threads<WARPGROUP>(FIRST_OWN_BARRIER + first_row / WARPGROUP_ROWS);
    int row = first_row + threadIdx.x % WARPGROUP / WARP * 16 + lane_index() % 16;
#pragma unroll
    for (int step = 0; step < HELD_STEPS; step++) {
      uint4 m = ldmatrix<false>(pipeline.tile() + tile_offset<TILE_Q>(row, 2 * step + lane_index() / 16));
      held[step][0] = m.x, held[step][1] = m.y, held[step][2] = m.z, held[step][3] = m.w;
    }
  }

  DEVICE void release() { pipeline.release(LANES_RELEASE_Q); }

  DEVICE void scale(Logits &logits) const { logits.scale[0] *= unit[0], logits.scale[1] *= unit[1]; }

private:
  template <class Visit>
  DEVICE void visit_chunks(Narrowing (&rows)[2], Visit visit) const {
    int row = first_row + threadIdx.x % WARPGROUP / WARP * 16 + fragment_row(0);
#pragma unroll 2
    for (int first = 0; first < 2 * Q_STEPS; first += 4) {
      int i = first + lane_index() % 4;
      int chunk = i < 2 * STEPS_OF<KPart> ? i : i - 2 * STEPS_OF<KPart> + KPart::PANELS * PANEL_CHUNKS;
      uint4 *upper = shared_pointer<uint4>(pipeline.tile() + tile_offset<TILE_Q>(row, chunk));
      if (Q_STEPS % 2 == 0 || i < 2 * Q_STEPS)
        visit(rows[0], upper[0]), visit(rows[1], upper[8 * PANEL_CHUNKS]);
    }
    __syncwarp();
  }

  DEVICE void narrow() {
    Narrowing rows[2];
    visit_chunks(rows,
                 [](Narrowing &row, uint4 c) { row.see(c.x), row.see(c.y), row.see(c.z), row.see(c.w); });
    unit[0] = rows[0].choose(), unit[1] = rows[1].choose();
    visit_chunks(rows, [](Narrowing &row, uint4 &chunk) {
      uint4 c = chunk;
      chunk = {row.narrow(c.x), row.narrow(c.y), row.narrow(c.z), row.narrow(c.w)};
    });
  }
};

// Starts S = Q K^T.
DEVICE void issue_qk(FragmentS &S, const Queries &Q, u32 k_tile) {
  SharedMatrix q(Q.pipeline.tile() + Q.first_row * PANEL, TILE_Q * PANEL), k(k_tile, TILE_KV * PANEL);
  wgmma_fence();
  if (HELD_STEPS)
    multiply_async<QkFormat, false, false>(S, Q.held[0], k);
  else
    multiply_async<QkFormat, false, false>(S, q, k);
#pragma unroll
  for (int step = 1; step < HELD_STEPS; step++)
    multiply_async<QkFormat, true, false>(S, Q.held[step], k + step_offset<TILE_KV>(step));
#pragma unroll
  for (int step = HELD_STEPS + !HELD_STEPS; step < Q_STEPS; step++)
    multiply_async<QkFormat, true, false>(S, q + step_offset<TILE_Q>(step), k + step_offset<TILE_KV>(step));
  wgmma_commit();
}

// O += P V, summed by the tensor cores.
struct DirectGemm {
  using Softmax = OnlineSoftmax;

  template <class Format = PFormat>
  DEVICE void issue(FragmentO &O, const FragmentP &P, u32 v_tile) {
    SharedMatrix v(v_tile, TILE_KV * PANEL);
    hold(O);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++)
      multiply_async<Format, true, true>(O, P[step], v + step * 16 * PANEL);
    wgmma_commit();
  }

  // Until at most PENDING later GEMMs are unfinished.
  template <int PENDING>
  DEVICE void wait(FragmentO &O, const Softmax &) {
    wgmma_wait<PENDING>(O);
  }
};

// Of the consumers that share a V tile, the first clears it: the ping-pong holds the others' P V behind its
// own.
DEVICE bool clears_values(int consumer) { return DEPTH > 1 || consumer == 0; }

// TMA fills the rows past a request's end, and those behind its window, with whatever lies there, and a NaN
// would survive its zero weight.
DEVICE void clear_stale_values(u32 v_tile, int first_row, int end_row, int consumer) {
  if (FP8_GEMMS || LANDINGS) return; // the producer, which rewrites the tile, has done it
  if (first_row >= end_row || !clears_values(consumer)) return;
  if (HIDES_KEYS) sync_threads<WARPGROUP>(FIRST_OWN_BARRIER + consumer); // after clear_masked()
#pragma unroll 1
  for (int chunk = first_row * PANEL_CHUNKS + threadIdx.x % WARPGROUP; chunk < end_row * PANEL_CHUNKS;
       chunk += WARPGROUP)
#pragma unroll
    for (int panel = 0; panel < OUT_PANELS; panel++)
      shared_pointer<uint4>(v_tile + panel * TILE_KV * PANEL)[chunk] = {};
  fence_async_proxy();
  sync_threads<WARPGROUP>(FIRST_OWN_BARRIER + consumer);
}

DEVICE void clear_past_end(const Params &p, const Item &item, int key, u32 v_tile, int consumer) {
  if (BOX_KEYS) clear_stale_values(v_tile, max(uniform(window_end(p, item)) - key, 0), TILE_KV, consumer);
}

// Only the tile of an item's first keys can start behind the window, and only if it was aligned.
DEVICE void clear_behind_window(const Params &p, const Item &item, int key, u32 v_tile, int consumer) {
  if (BOX_KEYS && (PAGED || BATCH_INVARIANT))
    clear_stale_values(v_tile, 0, uniform(window_start(p, item)) - key, consumer);
}

// If no row of the item sees a key, every warp knows it, and takes its share. A barrier of the
// warpgroup must follow.
DEVICE void clear_masked(const Params &p, const Item &item, const Logits &logits, KeyTile at, u32 v_tile,
                         int consumer) {
  constexpr int CHUNKS = (DEPTH == 1 ? V_DIM : OUT_COLUMNS) / 8;
  if (!HIDES_KEYS || !clears_values(consumer) || !logits.may_hide_keys(p, at)) return;
  if (clear_hidden_values<WARPGROUP, CHUNKS>(p, item, item.first_head, at.key, v_tile)) fence_async_proxy();
  __syncwarp();
}

// Scales and stores a warp's rows of O. Their destinations are worked out while the last GEMM runs.
struct Epilogue {
  Destination to[2];
  bool real[2];
  int first_column;

  // Even lanes work out the upper row's, and odd ones the lower's.
  DEVICE Epilogue(const Params &p, const Item &item, int first_row, int first_column,
                  const SoftmaxState (&states)[2])
      : first_column(first_column) {
    int half = lane_index() % 2, index = first_row + fragment_row(half), rows = item.rows;
    Destination own = Destination::of(p, item, item.partial, 0, index, half ? states[1] : states[0],
                                      index < rows && first_column == 0 && lane_index() % 4 < 2);
    __syncwarp();
#pragma unroll
    for (half = 0; half < 2; half++) {
      real[half] = first_row + fragment_row(half) < rows;
      to[half] = {reinterpret_cast<char *>(__shfl_sync(ALL_LANES, u64(own.data), half, 2)),
                  __shfl_sync(ALL_LANES, own.weight, half, 2), own.is_f32};
    }
  }

  // Pair by pair, 16-bit results would fill half of each sector that they touch, so they are gathered to
  // 16 bytes a lane.
  DEVICE void write(const FragmentO &O) const {
    constexpr int N = OUT_COLUMNS / 8;
    constexpr bool RAGGED = V_DIM % (DEPTH == 1 ? OUT_COLUMNS : 64) != 0;
    auto pair_of = [&](int n, int half) { return float2{O[n][2 * half], O[n][2 * half + 1]}; };
    if (to[0].is_f32) {
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (real[half]) {
          to[half].write_as<true, N, RAGGED>([&](int n) { return first_column + 8 * n + fragment_column(); },
                                             [&](int n) { return pair_of(n, half); });
        }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * divide_up(N, 4); i++) {
      int n = i / 2 * 4, half = i % 2, column = first_column + 8 * n + 4 * fragment_column();
      auto packed = [&](int n) { return to[half].packed(pair_of(n < N ? n : 0, half)); };
      uint4 block = transpose_in_quad({packed(n), packed(n + 1), packed(n + 2), packed(n + 3)});
      if (real[half] && ((!RAGGED && N % 4 == 0) || column < V_DIM))
        __stwb(reinterpret_cast<uint4 *>(to[half].data + 2 * column), block);
    }
  }
};

DEVICE void merge_splits(const Params &p, const Item &item, int partial) {
  SplitKvMerge(p, item, partial)
      .run<CONSUMER_THREADS>(p, item, {int(threadIdx.x) - WARPGROUP, MERGE_BARRIER});
}
