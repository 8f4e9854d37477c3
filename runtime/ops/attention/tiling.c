// The tile sizes of a kernel: defaults that fit the device, and checks of those that a config asks for.
#include "core/error.h"
#include "ops/attention/strategy.h"

enum {
  WARP = 32,
  WARP_ROWS = 16,
  PANEL = 128,                 // bytes; rows in shared memory are padded to it
  RESERVED_SHARED = 1024,      // what the system takes from an SM for each block
  MLA_DEPTH = 4,               // warps that share MLA's channels
  MAX_WARPS = 8,               // more would leave a thread under 255 registers
  STREAMING_BYTES = 96 * 1024, // in flight for each SM: ample, and two such blocks fit on Hopper
};

static int row_bytes(const firt_problem *problem, int dim) {
  return (int)firt_divide_up((int64_t)dim * firt_dtype_size(problem->k_dtype), PANEL) * PANEL;
}

static int key_bytes(const firt_problem *problem) {
  return row_bytes(problem, problem->dim) + (problem->latent ? 0 : row_bytes(problem, problem->v_dim));
}

static int given_or(int given, int64_t otherwise) { return given ? given : (int)otherwise; }
static bool is_power_of_two(int n) { return n > 0 && (n & (n - 1)) == 0; }

int firt_short_rows(const firt_problem *problem) { return problem->latent ? 2 * WARP_ROWS : 4 * WARP_ROWS; }

// Mirrors the layout in kernels/attention/mma.cuh, which asserts that this is enough.
static int64_t mma_shared(const firt_problem *problem, const firt_tiling *t) {
  int64_t rings = (int64_t)t->teams * t->stages * t->tile_kv * key_bytes(problem);
  int64_t products = t->depth > 1 ? (int64_t)t->threads * t->tile_kv * 2 : 0;
  int64_t sums = firt_divide_up(problem->v_dim, 32) * 32 / t->depth * 2;
  int64_t handover = t->teams > 1 ? t->threads * (sums + 16) : 0;
  return firt_max(rings + products, handover);
}

static int default_tile_q(const firt_problem *problem, int64_t rows) {
  int most = problem->latent ? MAX_WARPS / MLA_DEPTH * WARP_ROWS : MAX_WARPS * WARP_ROWS, tile = WARP_ROWS;
  while (tile < rows && tile < most) tile *= 2;
  return tile;
}

// About 8 KiB for each warp amortises a tile's fixed costs. Wide heads leave registers for few scores.
static int default_tile_kv(const firt_problem *problem, int team_warps) {
  int most = problem->dim + problem->v_dim > 320 ? 32 : 64, keys = 16;
  while (keys < most && 2 * keys * key_bytes(problem) <= 8192 * team_warps) keys *= 2;
  return (int)firt_max(keys, problem->latent ? 32 : 4 * team_warps);
}

static firt_status check_mma(const firt_problem *problem, const firt_tiling *t) {
  int team_warps = t->tile_q / WARP_ROWS * t->depth;
  if (!is_power_of_two(t->tile_q) || t->tile_q < WARP_ROWS || t->tile_q > MAX_WARPS / t->depth * WARP_ROWS)
    return firt_refuse("config.tile_q is %d, but the mma family takes a power of two from 16 to %d here",
                       t->tile_q, MAX_WARPS / t->depth * WARP_ROWS);
  if (!is_power_of_two(t->teams) || t->teams > MAX_WARPS / team_warps)
    return firt_refuse("config.teams is %d, but tiles of %d rows take a power of two up to %d", t->teams,
                       t->tile_q, MAX_WARPS / team_warps);
  int step = (int)firt_max(16, 4 * (int64_t)team_warps);
  if (t->tile_kv % step || t->tile_kv > 128)
    return firt_refuse("config.tile_kv is %d, but tiles of %d rows take a multiple of %d up to 128",
                       t->tile_kv, t->tile_q, step);
  if (problem->config.stages > 16)
    return firt_refuse("config.stages is %d, but at most 16 are supported", problem->config.stages);
  if (t->blocks_per_sm > 4)
    return firt_refuse("config.blocks is %d, but at most 4 are supported", t->blocks_per_sm);
  return FIRT_OK;
}

static firt_status choose_mma(const firt_problem *problem, const firt_device_info *device, int64_t rows,
                              firt_tiling *t) {
  const firt_config *config = &problem->config;
  *t = (firt_tiling){.family = FIRT_MMA, .depth = problem->latent ? MLA_DEPTH : 1};
  t->tile_q = given_or(config->tile_q, default_tile_q(problem, rows));
  int team_warps = (int)firt_max(1, firt_min(t->tile_q / WARP_ROWS, MAX_WARPS) * t->depth);
  t->teams = given_or(config->teams, firt_max(1, 4 / team_warps));
  t->tile_kv = given_or(config->tile_kv, default_tile_kv(problem, team_warps));
  t->blocks_per_sm = given_or(config->blocks, 1);
  FIRT_TRY(check_mma(problem, t));

  int64_t room = firt_min(device->shared_per_block, device->shared_per_sm / t->blocks_per_sm - RESERVED_SHARED);
  int64_t stage = (int64_t)t->tile_kv * key_bytes(problem);
  while (!config->teams && t->teams > 1 && 2 * stage * t->teams > room) t->teams /= 2;
  t->threads = t->teams * team_warps * WARP;
  t->stages = given_or(config->stages, firt_min(6, firt_max(3, STREAMING_BYTES / (stage * t->teams))));
  while (!config->stages && t->stages > 1 && mma_shared(problem, t) > room) t->stages--;
  if (mma_shared(problem, t) > room)
    return firt_refuse("config needs %lld bytes of shared memory for a block, but %s has %lld: lower "
                       "tile_kv, stages, teams or blocks",
                       (long long)mma_shared(problem, t), device->name, (long long)room);
  t->shared = (int)mma_shared(problem, t);
  return FIRT_OK;
}

firt_status firt_choose_tiling(const firt_problem *problem, const firt_device_info *device, int64_t rows,
                               firt_tiling *tiling) {
  if (problem->config.family == FIRT_WGMMA)
    return firt_fail(FIRT_UNSUPPORTED, "the wgmma family cannot take this problem: it is not built yet");
  return choose_mma(problem, device, rows, tiling);
}
