// Sampling, in two kernels. `segment_extremes` reads all logits on the whole GPU, a warp to a segment,
// through registers, and writes each segment's extremes. `draw` has a block for each row. Every filter comes
// down to a threshold on the logit, which a radix select finds with no sort, by a histogram in shared memory.
// Each pass skips the segments that lie below the threshold so far. So a greedy row is never read again, and
// one with top-k only in about k segments.
//
// With penalties, `penalize` takes the first kernel's place. A block tallies the earlier ids that fall in its
// slice of a row in shared memory, and writes the slice anew in f32, which `draw` then reads.
#pragma once

#include "sample/row.cuh"

// Radix select, by a block of FIRT_DRAW_THREADS. All weights are integers, so the order in which threads add
// them changes nothing.

// Integers in the order of the logits, without the low bits that a format leaves 0. Both zeros have key 0.
template <class Format>
struct Keys {
  static constexpr int SPARE_BITS = SAME<Format, f32> ? 0 : SAME<Format, f16> ? 13 : 16;
  static constexpr u32 SIGN = 0x80000000;

  // Between a sign with a magnitude and two's complement, either way.
  static DEVICE int flip(int bits) { return bits < 0 ? int(SIGN - u32(bits)) : bits; }
  static DEVICE int of(float x) { return flip(__float_as_int(x)) >> SPARE_BITS; }
  static DEVICE float value(int key) { return __int_as_float(flip(int(u32(key) << SPARE_BITS))); }
  static DEVICE int first_from(double x) {
    return (flip(__float_as_int(__double2float_ru(x))) + (1 << SPARE_BITS) - 1) >> SPARE_BITS;
  }
};

// Where a running sum reaches what was wanted, and how much of that was still wanted before that item.
struct Crossing {
  int index; // -1 if the sum falls short
  u64 rest;
};

// Sums `weight_of` over `count` items, up to `wanted_of` their total, which is at least 1.
template <class Weight, class Wanted>
DEVICE Crossing find_crossing(int count, Weight weight_of, Wanted wanted_of) {
  __shared__ u64 warp_sums[WARP];
  __shared__ Crossing crossing;
  int each = (count - 1) / FIRT_DRAW_THREADS + 1, first = threadIdx.x * each;
  u64 mine = 0;
  for (int i = first; i < min(first + each, count); i++) mine += weight_of(i);
  u64 in_warp = scan_warp(mine);
  if (lane_index() == WARP - 1) warp_sums[own_warp()] = in_warp;
  __syncthreads();

  u64 of_warps = scan_warp(warp_sums[lane_index()]);
  u64 total = __shfl_sync(ALL_LANES, of_warps, WARP - 1), wanted = wanted_of(total);
  u64 before = __shfl_sync(ALL_LANES, of_warps, own_warp()) - warp_sums[own_warp()] + in_warp - mine;
  if (before < wanted && wanted <= before + mine) {
    Crossing at = {first, wanted - before};
    while (at.index < first + each - 1 && weight_of(at.index) < at.rest) at.rest -= weight_of(at.index++);
    crossing = at;
  }
  __syncthreads();
  return wanted <= total ? crossing : Crossing{-1, 0};
}

constexpr int BIN_BITS = 12, BINS = 1 << BIN_BITS, SHORTLIST = 3584;

// Shared memory adds 64-bit integers only in a loop of compare-and-swap, so a bin is two words and a carry.
struct Histogram {
  u32 low[BINS], high[BINS];
  float shortlist[SHORTLIST];
  int listed; // more than SHORTLIST if they did not all fit

  DEVICE void clear() {
    for (int bin = threadIdx.x; bin < BINS; bin += FIRT_DRAW_THREADS) low[bin] = high[bin] = 0;
    if (threadIdx.x == 0) listed = 0;
  }
  DEVICE void add(u32 bin, u32 weight) {
    if (atomicAdd(&low[bin], weight) > ~weight) atomicAdd(&high[bin], 1u);
  }
  DEVICE void list(float x) {
    int at = atomicAdd(&listed, 1);
    if (at < SHORTLIST) shortlist[at] = x;
  }
  DEVICE u64 operator[](int bin) const { return u64(high[bin]) << 32 | low[bin]; }
};

// The largest key from `low` to `high` such that the values from it up weigh `wanted_of` what all in that
// range do, or else `low`. `values.for_each(key, use)` passes this thread's, and may omit those below `key`.
//
// Each round spreads the range that is left over all the bins. Fixed digits would put most logits in the few
// bins of their common exponents, whose atomics would then queue. The second round meets few values, and
// lists them so that a third need not read the row.
template <class Format, template <class> class Source, class Weight, class Wanted>
DEVICE int radix_select(Histogram &histogram, const Source<Format> &values, int low, int high,
                        Weight weight_of, Wanted wanted_of) {
  u64 rest = 0;
  int listed = 0;
  for (int round = 0; low < high; round++) {
    int shift = max(0, 32 - BIN_BITS - __clz(u32(high) - u32(low)));
    float least = Keys<Format>::value(low), most = Keys<Format>::value(high);
    bool lists = SAME<Format, f32> && round == 1 && shift > 0;
    auto tally = [&](float x) {
      if (x < least || x > most) return;
      histogram.add((u32(high) - u32(Keys<Format>::of(x))) >> shift, weight_of(x));
      if (lists) histogram.list(x);
    };
    histogram.clear();
    __syncthreads();
    if (listed > 0 && listed <= SHORTLIST)
      for (int i = threadIdx.x; i < listed; i += FIRT_DRAW_THREADS) tally(histogram.shortlist[i]);
    else
      values.for_each(low, tally);
    __syncthreads();
    listed = histogram.listed;

    Crossing bin = find_crossing(
        BINS, [&](int i) { return histogram[i]; },
        [&](u64 total) { return round ? rest : wanted_of(total); });
    if (bin.index < 0) break;
    rest = bin.rest;
    high = int(u32(high) - (u32(bin.index) << shift));
    low = max(low, high - (1 << shift) + 1);
  }
  return low;
}

// The first kernel

constexpr int LAST_INT = 0x7fffffff;

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

struct Extremes {
  int most, least, most_at; // as in firt_segment

  DEVICE Extremes of_warp() const {
    int all_most = __reduce_max_sync(ALL_LANES, most);
    return {all_most, __reduce_min_sync(ALL_LANES, least),
            __reduce_min_sync(ALL_LANES, most == all_most ? most_at : LAST_INT)};
  }
};

template <class Format>
DEVICE Row<Format> row_of(const firt_sample_arguments &sample, i64 row) {
  return {sample.logits, row * sample.row_stride, sample.vocab, sample.stride};
}

// Of a warp's `values`, which lie as in a Fragment<Layout>. A NaN gives the largest key of all. The least is
// of the logits above -inf.
template <class Format, class Layout, class Values>
DEVICE void note_extremes(const Values &values, int segment, firt_segment *noted) {
  float most = -infinity(), least = infinity();
  int most_at = 0;
#pragma unroll
  for (int i = FRAGMENT - 1; i >= 0; i--) {
    most = max_or_nan(most, values[i]);
    if (values[i] == most) most_at = Fragment<Layout>::place(i);
    if (values[i] > -infinity()) least = fminf(least, values[i]);
  }
  Extremes all = Extremes{Keys<Format>::of(most), Keys<Format>::of(least), most_at}.of_warp();
  if (lane_index() == 0) *noted = {all.most, all.least, segment * FIRT_SEGMENT + all.most_at, 0};
}

template <class Format>
__global__ void segment_extremes(const __grid_constant__ firt_sample_arguments sample) {
  u32 index = blockIdx.x * (blockDim.x / WARP) + own_warp();
  u32 row = index / sample.segment_count, segment = index % sample.segment_count;
  wait_for_predecessor();
  release_successor();
  if (row >= sample.rows) return;
  note_extremes<Format, Format>(row_of<Format>(sample, row).load(segment), segment, sample.segments + index);
}

constexpr int SLICE = FIRT_PENALIZED_SEGMENTS * FIRT_SEGMENT;

// Calls `note` with the place of each id in the slice from `first`. False if this thread met one past
// `vocab`.
template <class Note>
DEVICE bool for_ids_in_slice(const firt_id_rows &ids, i64 row, int first, int vocab, Note note) {
  bool good = true;
#pragma unroll 4
  for (i64 i = threadIdx.x; i < ids.length; i += FIRT_THREADS) {
    i64 id = firt_id_at(&ids, row, i);
    good &= id < vocab;
    if (id >= first && id < first + SLICE) note(int(id) - first);
  }
  return good;
}

// A row with a bad id or penalty becomes NaN, which `draw` refuses.
template <class Format>
__global__ void __launch_bounds__(FIRT_THREADS)
    penalize(const __grid_constant__ firt_penalty_arguments given) {
  constexpr int WARPS = FIRT_THREADS / WARP, TURNS = FIRT_PENALIZED_SEGMENTS / WARPS;
  __shared__ __align__(FIRT_WIDE) u32 tallies[SLICE];
  const firt_sample_arguments &sample = given.sample;
  u32 slices = (sample.segment_count - 1) / FIRT_PENALIZED_SEGMENTS + 1;
  i64 row = blockIdx.x / slices;
  int first_segment = blockIdx.x % slices * FIRT_PENALIZED_SEGMENTS, first = first_segment * FIRT_SEGMENT;
  for (int i = threadIdx.x; i < SLICE; i += FIRT_THREADS) tallies[i] = 0;
  wait_for_predecessor();
  release_successor();
  Fragment<Format> fragments[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++)
    fragments[turn] = row_of<Format>(sample, row).load(first_segment + turn * WARPS + own_warp());
  firt_penalties penalties = firt_penalties_for(&given, row);
  __syncthreads();

  bool good = firt_penalties_are_valid(&penalties);
  good &= for_ids_in_slice(given.prompt, row, first, sample.vocab,
                           [&](int at) { atomicOr(&tallies[at], u32(FIRT_IN_PROMPT)); });
  good &= for_ids_in_slice(given.output, row, first, sample.vocab,
                           [&](int at) { atomicAdd(&tallies[at], u32(FIRT_IN_OUTPUT)); });
  good = __syncthreads_and(good);

#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    int in_slice = turn * WARPS + own_warp(), segment = first_segment + in_slice;
    if (segment >= sample.segment_count) break;
    i64 index = row * sample.segment_count + segment;
    float values[FRAGMENT];
#pragma unroll
    for (int i = 0; i < FRAGMENT; i++) {
      u32 tally = tallies[in_slice * FIRT_SEGMENT + Fragment<Format>::place(i)];
      values[i] = good ? firt_penalize(&penalties, fragments[turn][i], tally) : __int_as_float(LAST_INT);
    }
#pragma unroll
    for (int i = 0; i < FRAGMENT; i += WIDEST<f32>)
      Row<f32>::Chunk::of([&](int j) {
        return values[i + j];
      }).store(given.penalized + index * FIRT_SEGMENT + Fragment<Format>::place(i));
    note_extremes<f32, Format>(values, segment, sample.segments + index);
  }
}

// The second kernel

DEVICE Extremes extremes_of(const firt_segment *segments, int count) {
  __shared__ Extremes of_warps[WARP];
  Extremes mine = {-LAST_INT, LAST_INT, 0};
  for (int i = threadIdx.x; i < count; i += FIRT_DRAW_THREADS) {
    firt_segment segment = segments[i];
    mine = {max(mine.most, segment.most), min(mine.least, segment.least),
            segment.most > mine.most ? segment.most_at : mine.most_at};
  }
  mine = mine.of_warp();
  if (lane_index() == 0) of_warps[own_warp()] = mine;
  __syncthreads();
  return of_warps[lane_index()].of_warp();
}

// Sums over a warp, where the sum is below 2^43.
DEVICE u64 sum_warp(u64 value) {
  return (u64(__reduce_add_sync(ALL_LANES, u32(value >> 16))) << 16) +
         __reduce_add_sync(ALL_LANES, u32(value & 0xffff));
}

// A share of `total`, rounded up and at least 1.
DEVICE u64 share_of(u64 total, double share) { return max(1ull, min(total, u64(ceil(share * total)))); }

// The two sources of values for radix_select().
template <class Format>
struct Logits {
  Row<Format> row;
  firt_segment *segments;
  int count; // of segments

  // Warps take segments in turn, each with the loads of its next one in flight.
  template <class Use>
  DEVICE void for_segments_from(int threshold, Use use) const {
    for (int first = own_warp(); first < count; first += FIRT_DRAW_THREADS) {
      int mine = first + lane_index() * WARP, segment = -1;
      u32 waiting = __ballot_sync(ALL_LANES, mine < count && segments[mine].most >= threshold);
      Fragment<Format> fragment = {}, ahead = {};
      for (; waiting || segment >= 0; waiting &= waiting - 1) {
        int next = waiting ? first + (__ffs(waiting) - 1) * WARP : -1;
        if (next >= 0) ahead = row.load(next);
        if (segment >= 0) use(segment, fragment);
        segment = next;
        fragment = ahead;
      }
    }
  }

  template <class Use>
  DEVICE void for_each(int threshold, Use use) const {
    for_segments_from(threshold, [&](int, const Fragment<Format> &fragment) {
#pragma unroll
      for (int i = 0; i < FRAGMENT; i++) use(fragment[i]);
    });
  }
};

template <class Format>
struct Maxima {
  const Logits<Format> &of;

  template <class Use>
  DEVICE void for_each(int, Use use) const {
    for (int i = threadIdx.x; i < of.count; i += FIRT_DRAW_THREADS)
      use(Keys<Format>::value(of.segments[i].most));
  }
};

template <class Format>
struct Sampler {
  using Key = Keys<Format>;
  Logits<Format> logits;
  int top;     // the largest key
  float scale; // from logits to exponents of 2
  Histogram &histogram;

  // The likeliest id weighs 2^32 - 1.
  DEVICE u32 mass_of(float x) const {
    return __float2uint_rn(exp2_approx((x - Key::value(top)) * scale) * 0x1p32f);
  }

  // The k-th largest logit is at least the k-th largest of the segments' maxima.
  DEVICE int top_k_threshold(int threshold, int k) const {
    auto one = [](float) { return 1u; };
    auto wanted = [&](u64) { return u64(k); };
    if (k <= logits.count)
      threshold = radix_select(histogram, Maxima<Format>{logits}, threshold, top, one, wanted);
    return radix_select(histogram, logits, threshold, top, one, wanted);
  }

  DEVICE int top_p_threshold(int threshold, double p) const {
    auto mass = [&](float x) { return mass_of(x); };
    return radix_select(histogram, logits, threshold, top, mass,
                        [&](u64 total) { return share_of(total, p); });
  }

  // The first id at which the running mass reaches the share `uniform`: its segment, and then its place.
  DEVICE int pick(int threshold, double uniform) const {
    float least = Key::value(threshold);
    auto kept_mass = [&](float x) { return x >= least ? mass_of(x) : 0; };
    logits.for_segments_from(threshold, [&](int segment, const Fragment<Format> &fragment) {
      u64 mass = 0;
#pragma unroll
      for (int i = 0; i < FRAGMENT; i++) mass += kept_mass(fragment[i]);
      mass = sum_warp(mass);
      if (lane_index() == 0) logits.segments[segment].mass = mass;
    });
    __syncthreads();
    Crossing segment = find_crossing(
        logits.count, [&](int i) { return logits.segments[i].mass; },
        [&](u64 total) { return share_of(total, uniform); });
    int first = segment.index * FIRT_SEGMENT;
    Crossing place = find_crossing(
        FIRT_SEGMENT, [&](int i) { return kept_mass(logits.row[first + i]); },
        [&](u64) { return segment.rest; });
    return first + place.index;
  }

  DEVICE int threshold_of(const firt_filters &filters, int least) const {
    constexpr double WEIGHTLESS = -23; // exp of this rounds to no mass
    double largest = Key::value(top);
    int threshold = max(least, Key::first_from(largest + WEIGHTLESS * filters.temperature));
    if (filters.top_k > 0 && filters.top_k < logits.row.length)
      threshold = top_k_threshold(threshold, int(filters.top_k));
    if (filters.top_p < 1) threshold = top_p_threshold(threshold, filters.top_p);
    if (filters.min_p > 0)
      threshold = max(threshold, Key::first_from(firt_min_p_threshold(&filters, largest)));
    return threshold;
  }
};

template <class Format>
__global__ void __launch_bounds__(FIRT_DRAW_THREADS)
    draw(const __grid_constant__ firt_sample_arguments sample) {
  __shared__ Histogram histogram;
  i64 row = blockIdx.x;
  firt_segment *segments = sample.segments + row * sample.segment_count;
  wait_for_predecessor();
  release_successor();
  firt_filters filters = firt_filters_for(&sample, row);
  Extremes all = extremes_of(segments, sample.segment_count);

  int id = all.most_at;
  if (abs(all.most) >= Keys<Format>::of(infinity()) || !firt_filters_are_valid(&filters)) {
    id = -1;
  } else if (!firt_is_greedy(&filters)) {
    Logits<Format> logits = {row_of<Format>(sample, row), segments, sample.segment_count};
    Sampler<Format> sampler = {logits, all.most, LOG2_E / float(filters.temperature), histogram};
    int threshold = sampler.threshold_of(filters, all.least);
    id = sampler.pick(threshold, firt_uniform_for(&sample, row));
  }
  if (threadIdx.x == 0) firt_give_id(&sample, row, id);
}
