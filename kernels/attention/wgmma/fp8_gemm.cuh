// P V on the FP8 tensor cores, summed in two levels.
//
// Hopper's FP8 accumulator keeps some 13 bits, and falls 0.2% short for each tile that it sums. So it sums
// only one, which is then added to O in f32. Each tile's P can then have a scale of its own, which suits
// e4m3's narrow range. Scaled by the row's maximum, a long context behind one dominant key would round to
// zero.
#pragma once
#include "attention/wgmma/consumer.cuh"

// Each row of a tile is scaled by its own maximum, which e4m3 then holds exactly.
//
// `row_max` is only the origin of the sums here, and rises only when a tile would take them far above it.
struct TileSoftmax : OnlineSoftmax {
  static constexpr float LOG2_TOP = 8, TOP = 0x1p8f, LOG2_HEADROOM = 24, HEADROOM = 0x1p24f;
  static constexpr int COLUMNS = TILE_KV / 4; // of a row, in one thread
  float weight[2];                            // of this tile's P in the sums

  template <class Correct>
  DEVICE void update(const Logits &logits, FragmentS &S, FragmentP &P, Correct correct) {
    float scale[2] = {logits.remaining_scale(0), logits.remaining_scale(1)}, sums[2];
    if (!LIKELY(settled && try_overlapped(S, scale, P, sums))) {
      find_maxima_first(S, scale, P, sums, correct);
      settled = !BATCH_INVARIANT && !ALIBI &&
                __all_sync(ALL_LANES, fmaxf(fabsf(states[0].row_max), fabsf(states[1].row_max)) <= MOST_MAX);
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
      states[half].row_sum = fmaf(sums[half], weight[half], states[half].row_sum);
  }

private:
  using Weights = float[COLUMNS];

  static DEVICE float at(const FragmentS &S, int half, int i) { return S[i / 2][2 * half + i % 2]; }

  static DEVICE void exponentiate_row(const FragmentS &S, int half, float scale, float origin, Weights &row) {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) row[i] = exp2_approx(fmaf(at(S, half, i), scale, -origin));
  }

  // Returns the sum, before the factor.
  static DEVICE float pack_row(const Weights &row, float factor, int half, FragmentP &P) {
    float sum;
#pragma unroll
    for (int n = 0; n < COLUMNS / 4; n++) {
      const float *x = row + 4 * n;
      float four = (x[0] + x[1]) + (x[2] + x[3]);
      sum = n ? sum + four : four;
      P[n / 2][n % 2 * 2 + half] = pack_e4m3({x[0] * factor, x[1] * factor}, {x[2] * factor, x[3] * factor});
    }
    return sum;
  }

  // Waiting for the maxima lengthens a round by a fifth. So both are sought while the thread's first row is
  // exponentiated against `row_max`, and that row is scaled afterwards. Fails if a `row_max` must rise.
  DEVICE bool try_overlapped(const FragmentS &S, const float (&scale)[2], FragmentP &P, float (&sums)[2]) {
    Weights first, second;
    exponentiate_row(S, 0, scale[0], states[0].row_max, first);
    float most = 0x1p-100f, top = -infinity();
#pragma unroll
    for (int i = 0; i < COLUMNS; i += 2) {
      most = fmaxf(most, fmaxf(first[i], first[i + 1]));
      // The product adds nothing, but keeps the compiler from running this search before the exponentials.
      top = fmaxf(top, fmaxf(fmaf(first[i * 5 / 8], 0, at(S, 1, i)), at(S, 1, i + 1)));
    }
    float rise = fmaxf(fmaf(quad_max(top), scale[1], -states[1].row_max), -100);
    exponentiate_row(S, 1, scale[1], states[1].row_max + (rise - LOG2_TOP), second);
    weight[0] = quad_max(most) / TOP, weight[1] = exp2_approx(rise - LOG2_TOP);
    float factor = reciprocal_approx(weight[0]), unscaled = pack_row(first, factor, 0, P);
    sums[0] = unscaled * factor, sums[1] = pack_row(second, 1, 1, P);
    return __all_sync(ALL_LANES, unscaled <= HEADROOM && rise <= LOG2_HEADROOM);
  }

  template <class Correct>
  DEVICE void find_maxima_first(FragmentS &S, float (&scale)[2], FragmentP &P, float (&sums)[2],
                                Correct correct) {
    float top[2], origin[2];
    bool rises[2], is_huge[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      top[half] = __fmul_rn(row_maximum(S, half), scale[half]);
      origin[half] = top[half] == -infinity() ? 0 : top[half] - LOG2_TOP;
      rises[half] = top[half] > states[half].row_max + LOG2_HEADROOM;
      is_huge[half] = fabsf(origin[half]) > MOST_MAX;
    }
    if (!LIKELY(__all_sync(ALL_LANES, !(rises[0] | rises[1] | is_huge[0] | is_huge[1])))) {
      for_each(S, [&](float &x, int half, int) {
        if (is_huge[half]) x = __fmul_rn(x, scale[half]) - top[half];
      });
#pragma unroll
      for (int half = 0; half < 2; half++) {
        SoftmaxState &state = states[half];
        if (is_huge[half]) scale[half] = 1, origin[half] = -LOG2_TOP;
        correction[half] = rises[half] ? exp2_approx(state.row_max - top[half]) : 1;
        if (rises[half]) state = {top[half], state.row_sum * correction[half]};
      }
      correct();
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Weights row;
      exponentiate_row(S, half, scale[half], origin[half], row);
      sums[half] = pack_row(row, 1, half, P);
      weight[half] = exp2_approx(top[half] - states[half].origin() - LOG2_TOP);
    }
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
