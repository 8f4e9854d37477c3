// P V on the FP8 tensor cores, summed in two levels.
//
// Hopper's FP8 accumulator keeps some 13 bits, and falls 0.2% short for each tile that it sums. So it sums
// only one, which is then added to O in f32. Each tile's P can then have a scale of its own, which suits
// e4m3's narrow range. Scaled by the row's maximum, a long context behind one dominant key would round to
// zero.
#include "attention/wgmma/consumer.cuh"

// Each row of a tile is scaled by its own maximum, which e4m3 then holds exactly. What is rare is looked for
// only afterwards, so that the exponentials wait for no vote.
//
// `row_max` is only the origin of the sums here, and rises only when a tile would take them far above it.
struct TileSoftmax : OnlineSoftmax {
  static constexpr float LOG2_TOP = 8, LOG2_HEADROOM = 24;
  float weight[2]; // of this tile's P in the sums

  template <class Correct>
  DEVICE void update(const Logits &logits, FragmentS &S, FragmentP &P, Correct correct) {
    float top[2], sums[2];
    bool rises[2], is_huge[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float scale = logits.remaining_scale(half);
      top[half] = __fmul_rn(row_maximum(S, half), scale);
      float origin = top[half] == -infinity() ? 0 : top[half] - LOG2_TOP;
      sums[half] = exponentiate_row(S, half, P, [&](float x) { return fmaf(x, scale, -origin); });
      rises[half] = top[half] > states[half].row_max + LOG2_HEADROOM;
      is_huge[half] = fabsf(origin) > MOST_MAX;
    }
    if (!LIKELY(__all_sync(ALL_LANES, !(rises[0] | rises[1] | is_huge[0] | is_huge[1])))) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        SoftmaxState &state = states[half];
        if (is_huge[half])
          sums[half] = exponentiate_row(S, half, P, [&](float x) {
            return __fmul_rn(x, logits.remaining_scale(half)) - top[half] + LOG2_TOP;
          });
        correction[half] = rises[half] ? exp2_approx(state.row_max - top[half]) : 1;
        if (rises[half]) state = {top[half], state.row_sum * correction[half]};
      }
      __syncwarp();
      correct();
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      weight[half] = exp2_approx(top[half] - states[half].origin() - LOG2_TOP);
      states[half].row_sum = fmaf(sums[half], weight[half], states[half].row_sum);
    }
  }

private:
  // Returns the lane's part of the row's sum.
  template <class Exponent>
  static DEVICE float exponentiate_row(const FragmentS &S, int half, FragmentP &P, Exponent exponent) {
    auto pair = [&](int n) {
      return float2{exp2_approx(exponent(S[n][2 * half])), exp2_approx(exponent(S[n][2 * half + 1]))};
    };
    float sum;
#pragma unroll
    for (int n = 0; n < TILE_KV / 8; n += 2) {
      float2 low = pair(n), high = pair(n + 1);
      float four = (low.x + low.y) + (high.x + high.y);
      sum = n ? sum + four : four;
      P[n / 4][n / 2 % 2 * 2 + half] = pack_e4m3(low, high);
    }
    return sum;
  }
};

// As DirectGemm. The tile is V transposed, by attention/wgmma/transposer.cuh.
struct TwoLevelGemm {
  using Softmax = TileSoftmax;
  FragmentO tile_sums;

  template <class Format = PFormat>
  DEVICE void issue(FragmentO &, const FragmentP &P, u32 v_tile) {
    SharedMatrix v(v_tile, OUT_COLUMNS * PANEL);
    wgmma_fence();
    multiply_async<Format, false, false>(tile_sums, P[0], v);
#pragma unroll
    for (int step = 1; step < KEY_STEPS; step++)
      multiply_async<Format, true, false>(tile_sums, P[step], v + step * 32);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void wait(FragmentO &O, const Softmax &softmax) {
    wgmma_wait<PENDING>(tile_sums);
    for_each(O, [&](float &x, int half, int column) {
      x = fmaf(tile_sums[column / 8][2 * half + column % 2], softmax.weight[half], x);
    });
    hold(O); // so that the sums are made while the next GEMM runs
  }
};
