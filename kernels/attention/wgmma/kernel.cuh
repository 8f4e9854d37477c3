// Attention by wgmma, for sm_90a: a persistent, warp-specialised kernel, as in FlashAttention-3.
//
// A producer warpgroup streams tiles of Q, K and V through pipelines in shared memory. Each of one to three
// consumer warpgroups takes 64 of the TILE_Q rows, and keeps their S, P and O in registers.
#include "attention/common/pass.cuh"
#include "attention/wgmma/pipeline.cuh"

#if DEPTH > 1
#include "attention/wgmma/mainloop_wide.cuh"
#else
#include "attention/wgmma/mainloop.cuh"
#endif

#if LATENT_LOADER
#include "attention/wgmma/latent_loader.cuh"
#elif LANDINGS
#include "attention/wgmma/widening_loader.cuh"
#elif BOX_KEYS
#include "attention/wgmma/tma_loader.cuh"
#elif CONVERTS
#include "attention/wgmma/converting_loader.cuh"
#else
#include "attention/wgmma/cp_async_loader.cuh"
#endif

using Arguments = firt_mapped_params;

DEVICE void prefetch(const Params &) {} // the producer runs ahead instead

DEVICE void run(const Arguments &all) {
  const Params &p = all.params;
  wait_for_tables(p);
  const Item *item = first_item(p);
  if (threadIdx.x == 0) init_pipelines();
  if (BOX_KEYS && threadIdx.x == WARP && item->first_key < item->end_key) {
    prefetch_tensor_map(&all.k_map);
    if (KTail::CHANNELS) prefetch_tensor_map(&all.rope_map);
    if (!MLA) prefetch_tensor_map(&all.v_map);
  }
  if (!uniform(item->rows * batch_fits(p))) item = nullptr;
  sync_threads<THREADS>(0);
  begin_pass();
  int warp = warp_index();
  if (warp < 4) {
    if (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    produce(all, item, warp);
  } else {
    if (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    mainloop(p, item, warp - 4);
  }
}
