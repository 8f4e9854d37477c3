// Attention by wgmma and TMA, for sm_90a.
//
// A producer warpgroup streams tiles of Q, K and V into rings in shared memory. Each of two or three
// consumer warpgroups takes 64 of the TILE_Q rows, and keeps their scores, weights and output in registers.
//
// The tensor cores must never wait for a softmax. So a consumer starts the next tile's Q K^T together with
// this tile's P V, and the consumers take turns at that: while one's products run, another does its
// softmax. The overlap carries on from one item to the next, which is what makes short requests fast.
#include "attention/wgmma_consumer.cuh"
#include "attention/wgmma_producer.cuh"

#if LATENT
#include "attention/wgmma_latent.cuh"
#else

// The order in which consumers start their products.
struct Turns {
  int own, next;

  DEVICE Turns(int consumer) : own(consumer), next(consumer + 1 < CONSUMERS ? consumer + 1 : 0) {
    if (next == 0) pass();
  }
  DEVICE void wait() const { sync_threads<2 * WARPGROUP>(FIRST_TURN_BARRIER + own); }
  DEVICE void pass() const { signal_threads<2 * WARPGROUP>(FIRST_TURN_BARRIER + next); }
};

DEVICE void consume(const Params &p, Item item, int warp) {
  int consumer = warp / 4, first_row = warp * 16;
  item = skip_keyless(p, item);
  if (!item.rows) return;
  Turns turns(consumer);
  Queries queries = {{}, consumer * WARPGROUP_ROWS};
  KRing keys;
  VRing values;
  Scores scores;
  Weights weights;

  queries.acquire();
  wait_for_kv(keys);
  turns.wait();
  queries.start_product(scores, keys.tile());
  turns.pass();
  wait_for_products<0>(scores);
  keys.release();

  // Each round starts with the products of an item's first tile in `scores`.
  while (true) {
    queries.after_first();
    Scorer scorer(p, item, item.first_head, first_row);
    Softmax softmax;
    Output out = {};
    int key = item.first_key;
    scorer.apply(p, scores, key);
    softmax.weigh(p, scorer, scores);
    pack_weights<QFormat>(scores, weights);

    while (key + TILE_KV < item.end_key) {
      key += TILE_KV;
      wait_for_kv(keys);
      turns.wait();
      queries.start_product(scores, keys.tile());
      wait_for_kv(values);
      start_output(out, weights, values.tile());
      turns.pass();

      wait_for_products<1>(scores);
      keys.release();
      scorer.apply(p, scores, key);
      softmax.weigh(p, scorer, scores);
      hold(scores);

      // Without a branch before it, the assembler would hoist the wait above the softmax.
      if (softmax.must_rescale()) {
        wait_for_products<0>(out);
        softmax.rescale(out);
      }
      wait_for_products<0>(out);
      values.release();
      pack_weights<QFormat>(scores, weights);
    }

    queries.release();
    Item next = skip_keyless(p, next_item(p, item));
    wait_for_kv(values);
    clear_stale_values(values.tile(), item.kv_len - key, consumer);
    turns.wait();
    start_output(out, weights, values.tile());
    if (next.rows) {
      queries.acquire();
      wait_for_kv(keys);
    }
    queries.start_product(scores, keys.tile()); // after the last item, on stale tiles and to no end
    turns.pass();

    softmax.finish();
    wait_for_products<1>(out);
    values.release();
    write_output(p, item, first_row, 0, out, softmax.totals);
    wait_for_products<0>(scores);
    keys.release();
    if (!next.rows) return;
    item = next;
  }
}
#endif

// Of an SM's 512 registers for each thread of a warpgroup, the producer keeps few.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention(const __grid_constant__ firt_mapped_params all) {
  const Params &p = all.params;
  Item item = first_item(p);
  if (threadIdx.x == 0) init_rings();
  if (BOX_KEYS && threadIdx.x == WARP && item.first_key < item.end_key) {
    prefetch_tensor_map(&all.k_map);
    if (!LATENT) prefetch_tensor_map(&all.v_map);
  }
  __syncthreads();
  begin_pass(p);
  int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(all, item, warp);
    end_pass(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, item, warp - 4);
  }
}
