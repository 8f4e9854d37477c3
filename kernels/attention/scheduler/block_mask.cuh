// Builds a block mask, as FlexAttention does: finds the tiles of keys in which mask_mod shows anything, so
// that attention skips the others.
//
// A block takes one work tile, and each of its warps a tile at a time. The tiles that remain become the work
// tile's list, each marked if the mod also hides something in it.
#include "attention/common/mods.cuh"
#include "attention/scheduler/block_mask.h"

constexpr int WARPS = FIRT_BLOCK_MASK_THREADS / WARP, HIDDEN = -1;

DEVICE int classify(const firt_block_mask_params &s, const firt_item &work, firt_position at, int first_key) {
  const firt_request request = {work.q_begin, work.q_len, work.kv_len, 0, 0, at};
  int start = firt_first_query(&request), kept = firt_kept_keys(&request);
  mods::Site site = {work.request, 0, 0, 0, work.q_begin, work.q_len, kept, at.kv_start + start};
  int end_row = work.first_row + work.rows;
  bool shows = false, hides = false;
  int param = 0;
  mods::Site strayed_at = site;
  for (int kv_head = work.first_head; kv_head < work.first_head + (s.by_head ? work.heads : 1); kv_head++)
    for (int row = work.first_row; row < end_row;) {
      int token = row / s.group;
      site.head = kv_head * s.group + row % s.group;
      site.q_pos = site.q_start + token;
      int first = max(first_key, firt_first_key(&s.window, &request, start + token));
      int end = min(first_key + s.tile_kv, firt_end_key(&s.window, &request, start + token));
      for (int key = first + threadIdx.x % WARP; key < end; key += WARP) {
        site.kv_pos = at.kv_start + key * s.window.kv_step;
        int stray = 0;
        (mods::mask_mod(site, {nullptr, s.planned}, stray) ? shows : hides) = true;
        if (stray && (!s.mask || s.mask[work.mask_begin + i64(token) * kept + key - at.skip]))
          param = stray, strayed_at = site;
      }
      row = s.by_head ? row + 1 : (token + 1) * s.group;
    }
  if (param) mods::report_stray(s.mailbox, "mask_mod", param, strayed_at);
  shows = __any_sync(ALL_LANES, shows), hides = __any_sync(ALL_LANES, hides);
  return shows ? firt_list_entry(first_key, hides * FIRT_TILE_PARTIAL) : HIDDEN;
}

extern "C" __global__ void __launch_bounds__(FIRT_BLOCK_MASK_THREADS, 2)
    block_mask(const __grid_constant__ firt_block_mask_params s) {
  const firt_item work = s.tiles[blockIdx.x];
  int *list = s.tables + work.list, tiles = (work.end_key - work.first_key + s.tile_kv - 1) / s.tile_kv;
  int lane = threadIdx.x % WARP;
  for (int tile = threadIdx.x / WARP; tile < tiles; tile += WARPS) {
    int entry = classify(s, work, s.positions[blockIdx.x], work.first_key + tile * s.tile_kv);
    if (lane == 0) list[tile] = entry;
  }
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  int kept = 0;
  for (int first = 0; first < tiles; first += WARP) {
    int entry = first + lane < tiles ? list[first + lane] : HIDDEN;
    u32 keeps = __ballot_sync(ALL_LANES, entry != HIDDEN);
    __syncwarp();
    if (entry != HIDDEN) list[kept + __popc(keeps & ((1u << lane) - 1))] = entry;
    kept += __popc(keeps);
  }
  if (lane == 0) s.tiles[blockIdx.x].end_key = kept * s.tile_kv;
}
