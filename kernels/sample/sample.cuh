// Sampling, in two kernels. `survey` reads all logits on the whole GPU, a warp to a segment, and notes each
// segment's extremes. `draw` has a block for each row. Every filter comes down to a floor on the logit, which
// selection finds with no sort, and each pass skips the segments that lie below the floor so far. So a greedy
// row is never read again, and one with top-k only in about k segments.
#pragma once
#include "sample/select.cuh"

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

// A NaN gives the largest key of all. The least is of the logits above -inf.
template <class Format>
__global__ void survey(const __grid_constant__ firt_sample_arguments sample) {
  u32 index = blockIdx.x * (blockDim.x / WARP) + warp_index();
  u32 row = index / sample.segment_count, segment = index % sample.segment_count;
  wait_for_predecessor();
  release_successor();
  if (row >= sample.rows) return;

  Portion<Format> portion = row_of<Format>(sample, row).load(segment);
  float most = -infinity(), least = infinity();
  int most_at = 0;
#pragma unroll
  for (int i = PORTION - 1; i >= 0; i--) {
    most = max_or_nan(most, portion[i]);
    if (portion[i] == most) most_at = portion.place(i);
    if (portion[i] > -infinity()) least = fminf(least, portion[i]);
  }
  Extremes all = Extremes{Keys<Format>::of(most), Keys<Format>::of(least), most_at}.of_warp();
  if (lane_index() == 0)
    sample.segments[index] = {all.most, all.least, int(segment) * FIRT_SEGMENT + all.most_at, 0};
}

DEVICE Extremes extremes_of(const firt_segment *segments, int count) {
  __shared__ Extremes of_warps[WARP];
  Extremes mine = {-LAST_INT, LAST_INT, 0};
  for (int i = threadIdx.x; i < count; i += FIRT_DRAW_THREADS) {
    firt_segment segment = segments[i];
    mine = {max(mine.most, segment.most), min(mine.least, segment.least),
            segment.most > mine.most ? segment.most_at : mine.most_at};
  }
  mine = mine.of_warp();
  if (lane_index() == 0) of_warps[warp_index()] = mine;
  __syncthreads();
  return of_warps[lane_index()].of_warp();
}

// For sums below 2^43.
DEVICE u64 sum_warp(u64 value) {
  return (u64(__reduce_add_sync(ALL_LANES, u32(value >> 16))) << 16) +
         __reduce_add_sync(ALL_LANES, u32(value & 0xffff));
}

// From 1 to `total`.
DEVICE u64 share_of(u64 total, double share) { return max(1ull, min(total, u64(ceil(share * total)))); }

// The two sources of values for select_key().
template <class Format>
struct Logits {
  Row<Format> row;
  firt_segment *segments;
  int count; // of segments

  // Warps take segments in turn, each with the loads of its next one in flight.
  template <class Use>
  DEVICE void for_segments_from(int floor, Use use) const {
    for (int first = warp_index(); first < count; first += FIRT_DRAW_THREADS) {
      int mine = first + lane_index() * WARP, segment = -1;
      u32 waiting = __ballot_sync(ALL_LANES, mine < count && segments[mine].most >= floor);
      Portion<Format> portion = {}, ahead = {};
      for (; waiting || segment >= 0; waiting &= waiting - 1) {
        int next = waiting ? first + (__ffs(waiting) - 1) * WARP : -1;
        if (next >= 0) ahead = row.load(next);
        if (segment >= 0) use(segment, portion);
        segment = next;
        portion = ahead;
      }
    }
  }

  template <class Use>
  DEVICE void for_each(int floor, Use use) const {
    for_segments_from(floor, [&](int, const Portion<Format> &portion) {
#pragma unroll
      for (int i = 0; i < PORTION; i++) use(portion[i]);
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
  DEVICE int top_k_floor(int floor, int k) const {
    auto one = [](float) { return 1u; };
    auto wanted = [&](u64) { return u64(k); };
    if (k <= logits.count) floor = select_key(histogram, Maxima<Format>{logits}, floor, top, one, wanted);
    return select_key(histogram, logits, floor, top, one, wanted);
  }

  DEVICE int top_p_floor(int floor, double p) const {
    auto mass = [&](float x) { return mass_of(x); };
    return select_key(histogram, logits, floor, top, mass, [&](u64 total) { return share_of(total, p); });
  }

  // The first id at which the running mass reaches the share `uniform`: its segment, and then its place.
  DEVICE int pick(int floor, double uniform) const {
    float least = Key::value(floor);
    auto kept_mass = [&](float x) { return x >= least ? mass_of(x) : 0; };
    logits.for_segments_from(floor, [&](int segment, const Portion<Format> &portion) {
      u64 mass = 0;
#pragma unroll
      for (int i = 0; i < PORTION; i++) mass += kept_mass(portion[i]);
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

  DEVICE int floor_of(const firt_filters &filters, int least) const {
    constexpr double WEIGHTLESS = -23; // exp of this rounds to no mass
    double largest = Key::value(top);
    int floor = max(least, Key::first_from(largest + WEIGHTLESS * filters.temperature));
    if (filters.top_k > 0 && filters.top_k < logits.row.length)
      floor = top_k_floor(floor, int(filters.top_k));
    if (filters.top_p < 1) floor = top_p_floor(floor, filters.top_p);
    if (filters.min_p > 0) floor = max(floor, Key::first_from(firt_min_p_floor(&filters, largest)));
    return floor;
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
    int floor = sampler.floor_of(filters, all.least);
    id = sampler.pick(floor, firt_uniform_for(&sample, row));
  }
  if (threadIdx.x == 0) firt_give_id(&sample, row, id);
}
