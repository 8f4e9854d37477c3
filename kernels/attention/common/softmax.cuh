// The online softmax, in base 2, and the two-level accumulation of long ranges.

// A row's denominator, row_sum * 2^row_max. The two stay apart because one f32 LSE of large scores is too
// coarse to weigh partial results by.
struct __align__(8) SoftmaxState {
  float row_max, row_sum;

  static DEVICE SoftmaxState empty() { return {-infinity(), 0}; }

  // What scores are measured from; a row that has seen nothing must not compute -inf + inf.
  DEVICE float origin() const { return row_max == -infinity() ? 0 : row_max; }

  // Adds `other`. Returns the weights of what went with this state, and of what went with that one.
  DEVICE float2 absorb(SoftmaxState other) {
    float before = row_max;
    row_max = fmaxf(row_max, other.row_max);
    float2 weights = {exp2_approx(before - origin()), exp2_approx(other.row_max - origin())};
    row_sum = fmaf(row_sum, weights.x, other.row_sum * weights.y);
    return weights;
  }
};

// The four lanes that share a row.
DEVICE float quad_max(float x) { return warp_reduce<Max>(x, 4); }
DEVICE float quad_sum(float x) { return warp_reduce<Add>(x, 4); }

using FragmentS = Fragment<TILE_KV / 8>;
using FragmentP = u32[TILE_KV * PFormat::BYTES / 32][4]; // the left operands of P V, one for each step

// FlashAttention's online softmax, with a lazy maximum. `row_max` need only be near enough to the true one
// that no entry of P overflows, and after the first tile it nearly always is. So a tile is first
// exponentiated against the old one, and only if P comes out too large again with the true one. Finding the
// maximum first, as is usual, puts a third more on the softmax, and the tensor cores then wait for it.
//
// A warp's rows decide that together, unless BATCH_INVARIANT: a row's `row_max` then follows from its own
// scores.
struct OnlineSoftmax {
  // bf16 has the range for scores 32 above the maximum. `row_max` is then raised by half of that, so that the
  // products with V neither overflow nor vanish. f16 holds a sum of 2^15.
  static constexpr float LOG2_MARGIN = SAME<PFormat, format::bf16> ? 16 : 0;
  static constexpr float MOST_SUM = LOG2_MARGIN ? 0x1p16f : 0x1p15f; // in one lane's part of a tile
  static constexpr float MOST_MAX = 16384; // beyond, its rounding would show in a fused x * scale - maximum
  static constexpr float LEAST_CORRECTION = LOG2_MARGIN ? 0x1p-12f : 0x1p-6f;

  // Each lane sums its own columns until finish().
  SoftmaxState states[2] = {SoftmaxState::empty(), SoftmaxState::empty()};
  float correction[2] = {};
  bool settled = false; // every row of the warp has a maximum to try

  // Turns S into P. Calls correct() if O must be rescaled before P V is added to it.
  template <class Correct>
  DEVICE void update(const Logits &logits, FragmentS &S, FragmentP &P, Correct correct) {
    float scale[2] = {logits.remaining_scale(0), logits.remaining_scale(1)}, sums[2];
    bool keeps[2] = {}; // its row_max
    if (LIKELY(settled)) {
      exponentiate(S, scale, {states[0].row_max, states[1].row_max}, P, sums);
      auto fits = [&](int half) { return sums[half] <= MOST_SUM && fabsf(states[half].row_max) <= MOST_MAX; };
      if (LIKELY(__all_sync(ALL_LANES, BATCH_INVARIANT ? fits(0) && fits(1) : sums[0] + sums[1] <= MOST_SUM)))
        return add(sums);
      if (BATCH_INVARIANT) keeps[0] = quad_max(!fits(0)) == 0, keeps[1] = quad_max(!fits(1)) == 0;
    }
    bool was_empty =
        __all_sync(ALL_LANES, states[0].row_max == -infinity() && states[1].row_max == -infinity());
    raise_maxima(S, scale, keeps);
    float origin[2] = {states[0].origin(), states[1].origin()};
    if (!LIKELY(__all_sync(ALL_LANES, fmaxf(fabsf(origin[0]), fabsf(origin[1])) <= MOST_MAX))) {
      float early[2] = {1, 1};
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (!BATCH_INVARIANT || fabsf(origin[half]) > MOST_MAX) early[half] = scale[half], scale[half] = 1;
      for_each(S, [&](float &x, int half, int) { x = __fmul_rn(x, early[half]); });
    }
    exponentiate(S, scale, origin, P, sums);
    add(sums);
    // Scores that climb from tile to tile would make each try a waste.
    bool is_level = was_empty || fminf(correction[0], correction[1]) > LEAST_CORRECTION;
    settled = BATCH_INVARIANT ||
              __all_sync(ALL_LANES,
                         is_level && fmaxf(fabsf(states[0].row_max), fabsf(states[1].row_max)) <= MOST_MAX);
    if (!was_empty) correct();
  }

  // The try of update() for a whole tile that lacks only its soft cap. In one stretch of code, tanh and exp2
  // keep their unit busier. If it fails, update() must follow.
  template <class Format = PFormat>
  DEVICE bool try_with_cap(const Logits &logits, bool is_whole, const FragmentS &S, FragmentP &P) {
    if (!LIKELY(is_whole & settled)) return settled = false;
    FragmentS capped;
#pragma unroll
    for (int i = 0; i < TILE_KV / 2; i++) capped[i / 4][i % 4] = logits.scaled(S[i / 4][i % 4], i / 2 % 2);
    float sums[2];
    exponentiate<Format>(capped, {logits.cap, logits.cap}, {states[0].row_max, states[1].row_max}, P, sums);
    settled = __all_sync(ALL_LANES, sums[0] + sums[1] <= MOST_SUM);
    if (LIKELY(settled)) add(sums);
    return settled;
  }

  template <int N>
  DEVICE void rescale(Fragment<N> &O) const {
    for_each(O, [&](float &x, int half, int) { x *= correction[half]; });
  }

  DEVICE void finish() {
    states[0].row_sum = quad_sum(states[0].row_sum);
    states[1].row_sum = quad_sum(states[1].row_sum);
  }

protected:
  template <class Format = PFormat>
  static DEVICE void exponentiate(const FragmentS &S, const float (&scale)[2], const float (&origin)[2],
                                  FragmentP &P, float (&sums)[2]) {
#pragma unroll
    for (int i = 0; i < TILE_KV / 4; i++) {
      int n = i / 2, half = i % 2;
      float low = exp2_approx(fmaf(S[n][2 * half], scale[half], -origin[half]));
      float high = exp2_approx(fmaf(S[n][2 * half + 1], scale[half], -origin[half]));
      if (half && EIGHT_ROWS) low = high = 0;
      sums[half] = n ? sums[half] + (low + high) : low + high;
      P[i / 4][i % 4] = pack_pair<Format>(low, high);
    }
  }

  // The maximum runs in four chains, since one would wait on every step.
  static DEVICE float row_maximum(const FragmentS &S, int half) {
    float chains[4];
#pragma unroll
    for (int i = 0; i < TILE_KV / 4; i++) {
      float x = S[i / 2][2 * half + i % 2];
      chains[i % 4] = i < 4 ? x : fmaxf(chains[i % 4], x);
    }
    return quad_max(fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])));
  }

  DEVICE void raise_maxima(const FragmentS &S, const float (&scale)[2], const bool (&keeps)[2]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      SoftmaxState &state = states[half];
      float before = state.row_max, top = __fmul_rn(row_maximum(S, half), scale[half]);
      float raised = fmaxf(before, LOG2_MARGIN ? top + LOG2_MARGIN : top);
      state.row_max = keeps[half] ? before : raised;
      correction[half] = exp2_approx(before - state.origin());
      state.row_sum *= correction[half];
    }
  }

  DEVICE void add(const float (&sums)[2]) { states[0].row_sum += sums[0], states[1].row_sum += sums[1]; }
};

// Tensor cores truncate as they accumulate, which loses 0.4% of a sum over a million keys. So a long range is
// summed in segments, as FlashAttention-3 does for FP8, and the earlier ones wait here, in local memory.
// Segments start at multiples of their length, so a row's bits do not depend on where its item starts.
template <int N>
struct Carry {
  Fragment<N> sums;
  SoftmaxState states[2];
};

template <int N>
struct Segments {
  Carry<N> &carry;
  u32 current;
  bool carries = false;

  DEVICE Segments(Carry<N> &carry, int first_key)
      : carry(carry), current(u32(first_key) / FIRT_SEGMENT_KEYS) {}

  DEVICE bool ends_before(int key) const { return SEGMENTS && u32(key) / FIRT_SEGMENT_KEYS != current; }
  DEVICE bool has_carry() const { return SEGMENTS && carries; }

  // start_next() and add_carry() come after the softmax's finish().
  DEVICE void start_next(int key, Fragment<N> &O, OnlineSoftmax &softmax) {
    if (has_carry()) add_carry(O, softmax.states);
    Carry<N> &kept = in_memory();
    kept.states[0] = softmax.states[0], kept.states[1] = softmax.states[1];
    for_each(O, [&](float &x, int half, int column) {
      kept.sums[column / 8][2 * half + column % 2] = x;
      x = 0;
    });
    softmax = {};
    current = u32(key) / FIRT_SEGMENT_KEYS, carries = true;
  }

  DEVICE void add_carry(Fragment<N> &O, SoftmaxState (&states)[2]) const {
    const Carry<N> &kept = in_memory();
    float2 weights[2] = {states[0].absorb(kept.states[0]), states[1].absorb(kept.states[1])};
    for_each(O, [&](float &x, int half, int column) {
      x = fmaf(x, weights[half].x, kept.sums[column / 8][2 * half + column % 2] * weights[half].y);
    });
  }

private:
  // With its address hidden, the compiler cannot give the carry registers.
  DEVICE Carry<N> &in_memory() const { return *(Carry<N> *)pinned(reinterpret_cast<const char *>(&carry)); }
};
