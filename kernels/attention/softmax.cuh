// The online softmax, in base 2.
#pragma once
#include "attention/scores.cuh"

// A row's denominator, sum * 2^top. The two stay apart because one f32 LSE of large scores is too coarse
// to weigh partial results by.
struct __align__(8) Total {
  float top, sum;

  static DEVICE Total empty() { return {-infinity(), 0}; }

  // What scores are measured from; a row that has seen nothing must not compute -inf + inf.
  DEVICE float origin() const { return top == -infinity() ? 0 : top; }

  // Adds `other`. Returns the weights of what went with this total, and of what went with that one.
  DEVICE float2 absorb(Total other) {
    float before = top;
    top = fmaxf(top, other.top);
    float2 weights = {exp2_approx(before - origin()), exp2_approx(other.top - origin())};
    sum = sum * weights.x + other.sum * weights.y;
    return weights;
  }
};

// The four lanes that share a row.
DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

struct Softmax {
  // `top` follows a row's maximum only when that has grown by this much, so that the output is rarely
  // rescaled. Weights then reach 2^SLACK, which f16 holds.
  static constexpr float SLACK = 6;
  // Past this, the rounding of `top` would show in a fused x * scale - top.
  static constexpr float FUSED_LIMIT = 256;

  Total totals[2] = {Total::empty(), Total::empty()}; // each lane sums its own columns until finish()
  float correction[2];

  // Replaces a tile's scores by their weights. rescale() must follow before they are added to the output.
  template <int N>
  DEVICE void weigh(const Params &p, const Scorer &scorer, Fragment<N> &tile) {
    float scale[2], highest[2] = {-infinity(), -infinity()};
    for_each(tile, [&](float x, int half, int) { highest[half] = fmaxf(highest[half], x); });
#pragma unroll
    for (int half = 0; half < 2; half++) {
      scale[half] = scorer.remaining_scale(p, half);
      raise(half, __fmul_rn(row_max(highest[half]), scale[half]));
    }
    float origin[2] = {totals[0].origin(), totals[1].origin()};
    if (__any_sync(ALL_LANES, fmaxf(fabsf(origin[0]), fabsf(origin[1])) > FUSED_LIMIT)) {
      for_each(tile, [&](float &x, int half, int) { x = __fmul_rn(x, scale[half]); });
      scale[0] = scale[1] = 1;
    }
    for_each(tile, [&](float &x, int half, int) {
      x = exp2_approx(fmaf(x, scale[half], -origin[half]));
      totals[half].sum += x;
    });
  }

  DEVICE void raise(int half, float highest) {
    Total &total = totals[half];
    bool grew = highest > total.top + SLACK;
    correction[half] = grew ? exp2_approx(total.top - highest) : 1;
    total = {grew ? highest : total.top, total.sum * correction[half]};
  }

  DEVICE bool must_rescale() const { return __any_sync(ALL_LANES, correction[0] != 1 || correction[1] != 1); }

  template <int N>
  DEVICE void rescale(Fragment<N> &out) const {
    for_each(out, [&](float &x, int half, int) { x *= correction[half]; });
  }

  DEVICE void finish() {
    totals[0].sum = row_sum(totals[0].sum);
    totals[1].sum = row_sum(totals[1].sum);
  }
};

// Weights as the left operands of products with V, one for each 16 keys.
template <class Format, int N>
DEVICE void pack_weights(const Fragment<N> &tile, u32 (&packed)[N / 2][4]) {
#pragma unroll
  for (int n = 0; n < N; n++) {
    packed[n / 2][n % 2 * 2] = pack_pair<Format>(tile[n][0], tile[n][1]);
    packed[n / 2][n % 2 * 2 + 1] = pack_pair<Format>(tile[n][2], tile[n][3]);
  }
}
