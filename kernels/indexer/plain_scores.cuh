// The indexer's scores without tensor cores, for the operands that scores.cuh does not take.
//
// A block takes one query, and each thread a key at a time. BLOCK is the channels of one scale.
#pragma once
#include "indexer/requests.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    plain_index_scores(const __grid_constant__ Arguments a) {
  wait_for_predecessor();
  release_successor();
  int token = blockIdx.x / a.splits;
  Request request(a, token);
  int end = max(request.visible(a, token), 0);
  for (int key = blockIdx.x % a.splits * THREADS + threadIdx.x; key < end; key += a.splits * THREADS) {
    u32 page = request.page_of(key);
    const char *k = request.row_of(a, a.k, page, key), *scales = request.row_of(a, a.scales, page, key);
    float score = 0;
#pragma unroll 1
    for (int head = 0; head < HEADS; head++) {
      const char *q = a.q.data + token * a.q.token + head * a.q.head;
      float dot = 0;
#pragma unroll 8
      for (int c = 0; c < DIM; c++) {
        float scale = SCALED ? read_float<Scale>(scales + c / BLOCK * a.scales.channel) : 1;
        dot = fmaf(read_float<QFormat>(q + c * a.q.channel), read_float<KFormat>(k + c * a.k.channel) * scale,
                   dot);
      }
      float weight = read_float<Weight>(a.weights.data + token * a.weights.token + head * a.weights.head);
      score = fmaf(weight, dot < 0 ? 0 : dot, score);
    }
    score_at(a, token, key) = score;
  }
  hide_rest(a, token, end);
  check_tables(a);
}
