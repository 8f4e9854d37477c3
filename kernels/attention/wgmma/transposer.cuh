// Two warps of the producer transpose each tile of FP8 values, since wgmma transposes only 16-bit operands.
//
// Of 16 keys, a lane's part of S is 2t, 2t + 1, 2t + 8 and 2t + 9, where the left operand of P V has 4t to 4t
// + 3. ldmatrix leaves V's keys in the first order too, so P needs no shuffle.

struct Transposer {
  static constexpr int WARP_KEYS = TILE_KV / 2, CHUNKS = V_DIM / CHUNK;
  static_assert(!FP8_GEMMS || (TILE_KV == PANEL && V_PANELS == 1), "a tile and its transpose are one panel");
  LandingPipeline from;

  DEVICE void transpose(const Params &p, const Item &item) {
    int lane = lane_index(), first_row = warp_index() % 2 * WARP_KEYS;
    int first_real = uniform(window_start(p, item)), end_real = uniform(window_end(p, item));
    // A lane gets two channels. The upper lanes store the odd one first, so that eight rows cover all banks.
    u32 first = pinned(lane < 16 ? 0x6420 : 0x7531), second = pinned(first ^ 0x1111);
    u32 source = pinned(tile_offset<TILE_KV>(first_row + lane, 0));
    u32 target =
        pinned(tile_offset<PANEL>(lane % 8 * 2 + (lane / 4 + lane / 8) % 2, first_row / 16 + lane / 16));
#pragma unroll 1
    for (int key = uniform(item.first_key), end = uniform(item.end_key); key < end; key += TILE_KV) {
      VPipeline to = {from.stage, from.phase};
      from.wait_until_full();
      clear_stale_rows(first_row, first_real - key, end_real - key);
      to.wait_until_empty();
      u32 from_row = pinned(from.tile() + source), to_row = pinned(to.tile() + target);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++) {
        u32 column = from_row ^ chunk * CHUNK;
        uint4 both[2] = {ldmatrix<true>(column), ldmatrix<true>(column + WARP * PANEL)};
#pragma unroll
        for (int i = 0; i < 2; i++) {
          uint4 m = both[i];
          stmatrix((to_row ^ 2 * i * CHUNK) + chunk * CHUNK * PANEL,
                   {__byte_perm(m.x, m.y, first), __byte_perm(m.x, m.y, second), __byte_perm(m.z, m.w, first),
                    __byte_perm(m.z, m.w, second)});
        }
      }
      fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) to.full().arrive();
      from.release();
    }
  }

private:
  // TMA brings any bytes outside the keys that the request sees, and a NaN would survive its zero weight.
  DEVICE void clear_stale_rows(int first_row, int first_real, int end_real) const {
    if (LIKELY(first_real <= 0 && end_real >= TILE_KV)) return;
#pragma unroll 1
    for (int chunk = first_row * PANEL_CHUNKS + lane_index(); chunk < (first_row + WARP_KEYS) * PANEL_CHUNKS;
         chunk += WARP)
      if (chunk / PANEL_CHUNKS < first_real || chunk / PANEL_CHUNKS >= end_real)
        shared_pointer<uint4>(from.tile())[chunk] = {};
    __syncwarp();
  }
};
