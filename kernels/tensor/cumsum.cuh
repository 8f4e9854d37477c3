// Running sums along each row of a tensor, in 64 bits and in one pass.
//
// A block loads a tile, which is one segment of some rows, into registers. Up to eight teams share a row, one
// after another, and pass their totals through shared memory. ALONG a row, a team is up to a warp, whose
// lanes hold vectors of WIDTH neighbours and pass sums by shuffles. Otherwise it is one thread, and a vector
// has an element of each of WIDTH neighbouring rows.
//
// If rows are SPLIT into several segments, a block takes one tile after another. It posts a tile's totals for
// other blocks, parks it in shared memory, and scans it only after loading the next. By then the totals of
// earlier segments have come, so it seldom waits.
//
// A thread stores only what it loaded, so the result may replace the input.
#pragma once

#include "ptx/sync.cuh"
#include "tensor/accumulators.cuh"

// 2^bits neighbouring lanes of a warp. All of the warp must take part in each call.
struct Team {
  int lane, bits;

  // The sum of this lane's value and those of the lanes before it.
  template <class Wide>
  DEVICE Wide scan(Wide x) const {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      Wide earlier = __shfl_up_sync(ALL_LANES, x, distance);
      if (lane >= distance) x += earlier;
    }
    return x;
  }

  template <class Wide>
  DEVICE Wide last(Wide x) const {
    return __shfl_sync(ALL_LANES, x, (1 << bits) - 1, 1 << bits);
  }

  // Not a subtraction from the scan, which an infinity would turn into NaN.
  template <class Wide>
  DEVICE Wide previous(Wide x) const {
    x = __shfl_up_sync(ALL_LANES, x, 1);
    return lane > 0 ? x : 0;
  }
};

// A sum that other blocks wait for, in memory that starts as zeros. Its inverted bits are also the sign that
// it has come, so no fence is needed. Those of the integer -1 are zeros, so it sets a second word.
template <class Wide>
struct Posted {
  static constexpr int LAST = IS_FLOATING<Wide> ? 0 : 1;
  u64 words[LAST + 1];

  DEVICE void post(Wide sum) {
    u64 bits;
    memcpy(&bits, &sum, sizeof bits);
    store_relaxed(words + (~bits ? 0 : LAST), ~bits ? ~bits : 1); // a NaN stays one
  }

  // Adds to `sums` the COLUMNS posts, `spacing` apart, at each address that is not null, once all have come.
  template <int COUNT, int COLUMNS>
  static DEVICE void add_all(Wide (&sums)[COLUMNS], const Posted *(&posts)[COUNT], int spacing) {
    auto words = [&](int i) { return posts[i / COLUMNS][i % COLUMNS * spacing].words; };
    u64 bits[COUNT * COLUMNS];
    for (bool has_all = false; !has_all;) {
#pragma unroll
      for (int i = 0; i < COUNT * COLUMNS; i++) bits[i] = posts[i / COLUMNS] ? load_relaxed(words(i)) : ~0ULL;
      has_all = true;
#pragma unroll
      for (int i = 0; i < COUNT * COLUMNS; i++)
        has_all &= bits[i] || (LAST > 0 && load_relaxed(words(i) + LAST));
    }
#pragma unroll
    for (int i = 0; i < COUNT * COLUMNS; i++) {
      Wide sum;
      bits[i] = ~bits[i];
      memcpy(&sum, &bits[i], sizeof sum);
      sums[i % COLUMNS] += sum;
    }
  }
};

// One thread's part in the steps of a tile. It looks back at up to LOOKS segments.
template <class Type, class Out, int WIDTH, int HELD, bool ALONG, int LOOKS>
struct Scan {
  static constexpr bool SPLIT = LOOKS > 0;
  using Wide = decltype(Total<Type>::widened(0));
  using Held = Vector<Type, WIDTH>;
  static constexpr int RUN = ALONG ? WIDTH : 1, COLUMNS = WIDTH / RUN, TEAMS = FIRT_THREADS / WARP;
  static constexpr int BUNCHED = sizeof(Held) < FIRT_WIDE ? FIRT_WIDE / sizeof(Held) : 1;
  using Shared = Wide[COLUMNS][FIRT_THREADS];

  struct alignas(FIRT_WIDE) Bunch { // what one instruction parks
    Held vectors[BUNCHED];
  };

  struct Target {
    Out *to;
    int left; // elements of the row from there on, or enough for all vectors
  };

  const firt_cumsum_arguments &arguments;
  const int thread = threadIdx.x,
            bits = !SPLIT  ? arguments.lane_bits
                   : ALONG ? 8
                           : 3,
            rows = FIRT_THREADS >> bits;
  const int row = ALONG ? thread >> bits : thread &(rows - 1); // in the tile
  const int place =
      ALONG ? thread & ((1 << bits) - 1) : (thread << bits) / FIRT_THREADS; // among the row's threads
  const Team team = ALONG ? Team{place % WARP, min(bits, 5)} : Team{0, 0};
  const int rank = place >> team.bits, teams = 1 << (bits - team.bits), step = RUN << team.bits;

  // Across rows a warp reads only 128 bytes at each address, and another block soon wants the next ones.
  static DEVICE void load_vector(Held &vector, const void *from) {
    if constexpr (COLUMNS > 1 && Held::BYTES == 4)
      asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(vector.words[0]) : "l"(from));
    else
      vector.load(from);
  }

  // The zeros past a row's end only reach sums that are past it too.
  DEVICE Target load(Bunch (&held)[HELD / BUNCHED], int tile) const {
    i64 split = SPLIT ? firt_divide(tile, &arguments.groups) : 0;
    i64 number = (tile - split * arguments.groups.value) * rows + row;
    i64 first = ((split << bits) + (rank << team.bits)) * (HELD * RUN) + team.lane * RUN;
    firt_offsets at = firt_walk_to(&arguments.rows, number);
    auto *from = static_cast<const typename Held::Bits *>(arguments.from) + at.a + first * steps().a;
    int left = number < arguments.rows.count ? min(arguments.length - first, i64(HELD * step)) : 0;
#pragma unroll
    for (int i = 0; i < HELD; i++, from += step * steps().a)
      if (i * step < left) load_vector(held[i / BUNCHED].vectors[i % BUNCHED], from);
    return {static_cast<Out *>(arguments.to) + at.b + first * steps().b, left};
  }

  DEVICE firt_offsets steps() const { return RUN > 1 ? firt_offsets{1, 1} : arguments.step; }

  // Leaves the sums of the team's `values` for the other teams.
  DEVICE void share(Shared &shared, const Wide (&values)[COLUMNS]) const {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) shared[i][thread] = ALONG ? team.last(team.scan(values[i])) : values[i];
  }

  DEVICE void share_totals(Shared &shared, const Bunch (&held)[HELD / BUNCHED]) const {
    Wide totals[COLUMNS] = {};
#pragma unroll
    for (int i = 0; i < HELD * WIDTH; i++)
      totals[i % COLUMNS] +=
          Total<Type>::widened(held[i / WIDTH / BUNCHED].vectors[i / WIDTH % BUNCHED][i % WIDTH]);
    share(shared, totals);
  }

  // The sum of what the row's first `count` teams have shared.
  DEVICE Wide gather(const Wide (&shared)[FIRT_THREADS], int count) const {
    Wide sum = 0;
#pragma unroll
    for (int each = 0; each < TEAMS; each++)
      if (each < count) sum += shared[thread + (each - rank) * (ALONG ? WARP : rows)];
    return sum;
  }

  // A tile posts the totals of its own segment, and later the running ones, up to its end. A thread's
  // columns are `rows` apart, so that a warp reads and writes whole sectors.
  DEVICE Posted<Wide> *posts_of(int tile, bool running) const {
    return static_cast<Posted<Wide> *>(arguments.posts) +
           (i64(running ? arguments.tiles : 0) + tile) * rows * COLUMNS + row;
  }

  // Merrill and Garland's decoupled look-back stops at the first running total that is ready, so its rounding
  // depends on timing. This one always takes that of `window` segments back, and the own totals since.
  DEVICE void share_look_back(Shared &shared, int tile) const {
    const Posted<Wide> *posts[LOOKS];
#pragma unroll
    for (int i = 0; i < LOOKS; i++) {
      int back = 1 + place + (i << bits),
          earlier = tile - min(back, arguments.window) * int(arguments.groups.value);
      posts[i] =
          back <= arguments.window && earlier >= 0 ? posts_of(earlier, back == arguments.window) : nullptr;
    }
    Wide sums[COLUMNS] = {};
    Posted<Wide>::add_all(sums, posts, rows);
    share(shared, sums);
  }

  // `held` is in registers or parked; its bunches are `spacing` apart.
  DEVICE void store(Target target, const Bunch *held, int spacing, Wide (&carries)[COLUMNS]) const {
    Out *to = target.to;
    __builtin_assume(__isGlobal(to)); // which the compiler forgets in a parked target
    Bunch bunch;
#pragma unroll
    for (int i = 0; i < HELD; i++, to += step * steps().b) {
      if (!SPLIT && ALONG && i % FIRT_IN_FLIGHT == 0 && i * step >= arguments.length) return;
      if (i % BUNCHED == 0) bunch = held[i / BUNCHED * spacing];
      const Held vector = bunch.vectors[i % BUNCHED].pinned();
      Wide sums[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; j++) sums[j] = Total<Type>::widened(vector[j]);
      if constexpr (ALONG) {
#pragma unroll
        for (int j = 1; j < WIDTH; j++) sums[j] += sums[j - 1];
        Wide through = team.scan(sums[WIDTH - 1]), before = carries[0] + team.previous(through);
#pragma unroll
        for (Wide &sum : sums) sum += before;
        carries[0] += team.last(through);
      } else {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) sums[j] = carries[j] += sums[j];
      }
      auto result = Vector<Out, WIDTH>::of_bits([&](int j) { return Out(sums[j]); });
      if (i * step < target.left) result.store(to);
    }
  }

  DEVICE void run_whole() const {
    __shared__ Shared totals;
    Bunch held[HELD / BUNCHED] = {};
    Target target = load(held, blockIdx.x);
    Wide carries[COLUMNS] = {};
    if (teams > 1) {
      share_totals(totals, held);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) carries[i] = gather(totals[i], rank);
    }
    store(target, held, 1, carries);
  }

  // Tiles go by tickets, so that no block waits for one that is not running. A ticket that was drawn any
  // earlier would hold up the blocks with later ones.
  DEVICE void run_split() const {
    __shared__ Shared totals, windows;
    __shared__ Bunch parked[HELD / BUNCHED][FIRT_THREADS];
    __shared__ int ticket;
    const bool posts = place + 1 == 1 << bits;
    Wide before[COLUMNS] = {},
         through[COLUMNS] = {}; // in the parked tile: up to the team's start, and its end
    Target target = {};
#pragma unroll 1
    for (int old = -1;;) {
      if (thread == 0) ticket = atomicInc(arguments.tickets, 0x7fffffff);
      __syncthreads();
      const int next = ticket;
      const bool has_next = next < arguments.tiles;
      Bunch held[HELD / BUNCHED] = {};
      const Target coming = has_next ? load(held, next) : Target{};
      share_look_back(windows, old);
      share_totals(totals, held);
      __syncthreads();

      Wide carries[COLUMNS];
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) {
        Wide earlier = gather(windows[i], TEAMS);
        if (posts && old >= 0) posts_of(old, true)[i * rows].post(earlier + through[i]);
        carries[i] = earlier + before[i];
        before[i] = gather(totals[i], rank), through[i] = before[i] + totals[i][thread];
        if (posts && has_next) posts_of(next, false)[i * rows].post(through[i]);
      }
      if (old >= 0) store(target, &parked[0][thread], FIRT_THREADS, carries);
      if (!has_next) return;
#pragma unroll
      for (int i = 0; i < HELD / BUNCHED; i++) parked[i][thread] = held[i];
      old = next, target = coming;
    }
  }
};

template <class Type, class Out, int WIDTH, int HELD, bool ALONG, int LOOKS>
__global__ void __launch_bounds__(FIRT_THREADS, LOOKS == 0                                 ? 4
                                                : ALONG || WIDTH * LOOKS <= FIRT_IN_FLIGHT ? 3
                                                                                           : 2)
    cumsum(const __grid_constant__ firt_cumsum_arguments arguments) {
  const Scan<Type, Out, WIDTH, HELD, ALONG, LOOKS> scan = {arguments};
  wait_for_predecessor();
  release_successor();
  if constexpr (LOOKS > 0)
    scan.run_split();
  else
    scan.run_whole();
}
