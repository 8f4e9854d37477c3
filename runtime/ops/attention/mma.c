// The mma family: mma.sync and cp.async, for every GPU from sm_80 on, and for decode on all of them.
#include "base/error.h"
#include "ops/attention/attention.h"

enum {
  WARP = 32,
  WARP_ROWS = 16,
  KEY_RUN = 8,
  RESERVED_SHARED = 1024,       // what the system takes from an SM for each block
  MAX_WARPS = 8,                // more would leave a thread under 255 registers
  STREAMING_BYTES = 128 * 1024, // in flight for each SM; more gains nothing
};

static bool is_power_of_two(int n) { return n > 0 && (n & (n - 1)) == 0; }

// A scale for each key is applied to S, so FP8 keys are then as exact in f16 as with none.
static firt_dtype qk_dtype(const firt_problem *problem) {
  const firt_kv_encoding *k = &problem->k;
  return k->block == k->channels && !k->tail && firt_kv_bits(k->dtype) == 8 ? FIRT_F16
                                                                            : firt_operand_dtype(problem, k);
}

static int block_threads(const firt_tiling *t) { return t->teams * t->tile_q / WARP_ROWS * t->depth * WARP; }

// Mirrors the layout in kernels/attention/mma/kernel.cuh, which asserts that this is enough.
static int64_t shared_bytes(const firt_problem *problem, const firt_tiling *t) {
  int64_t rings = (int64_t)t->teams * t->stages * t->tile_kv * firt_tile_key_bytes(problem, t);
  int64_t products = t->depth > 1 ? (int64_t)block_threads(t) * t->tile_kv * 2 : 0;
  int64_t handover = t->teams > 1 ? t->teams * t->tile_q * firt_partial_row_bytes(problem) : 0;
  return firt_max(rings + products, handover);
}

static int default_tile_q(const firt_problem *problem, int64_t rows) {
  int most = MAX_WARPS / firt_depth(problem) * WARP_ROWS, tile = WARP_ROWS;
  while (tile < rows && tile < most) tile *= 2;
  return tile;
}

// About 8 KiB for each warp amortises a tile's fixed costs. Wide heads leave registers for few scores.
static int default_tile_kv(const firt_problem *problem, const firt_tiling *t, int team_warps) {
  int channels = problem->dim + problem->v_dim, keys = 16;
  // 128 would spill, and a mask's blocks are likely to be powers of two.
  if (channels <= 256 && team_warps == MAX_WARPS && !firt_hides_keys(problem)) return 96;
  int most = channels > 320 ? 32 : 64;
  while (keys < most && 2 * keys * (firt_tile_key_bytes(problem, t) / 128 * 128) <= 8192 * team_warps)
    keys *= 2;
  return (int)firt_max(keys, problem->mla ? 32 : 4 * team_warps);
}

static firt_status check_tiling(const firt_problem *problem, const firt_tiling *t) {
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

// A block of eight warps has an SM to itself. Two smaller ones of a launch may land on one SM and leave
// another idle, which costs a long launch 5%. A brief launch gains more by taking half an SM, since its
// successor then starts beside it.
static firt_status choose(const firt_problem *problem, const firt_device_info *device, firt_workload workload,
                          firt_tiling *t) {
  const firt_config *config = &problem->config;
  *t = (firt_tiling){.family = &firt_mma_family,
                     .qk = qk_dtype(problem),
                     .p = firt_operand_dtype(problem, &problem->v),
                     .depth = firt_depth(problem)};
  t->tile_q = firt_given_or(config->tile_q, default_tile_q(problem, workload.rows));
  int team_warps = (int)firt_max(1, firt_min(t->tile_q / WARP_ROWS, MAX_WARPS) * t->depth);
  int parts = workload.is_brief || config->blocks > 1 ? 2 : 1; // of an SM
  // Teams take turns along a mask's list of tiles, which depends on a row's neighbours.
  bool is_alone =
      FIRT_HAS(problem, BATCH_INVARIANT) && firt_hides_keys(problem) && workload.rows == INT32_MAX;
  if (is_alone && config->teams > 1)
    return firt_refuse(
        "config.teams is %d, but batch_invariant prefill with a mask, mask_mod or bias takes 1",
        config->teams);
  t->teams = firt_given_or(config->teams, is_alone ? 1 : firt_max(1, MAX_WARPS / parts / team_warps));
  t->tile_kv = firt_given_or(config->tile_kv, default_tile_kv(problem, t, team_warps));
  t->blocks_per_sm = firt_given_or(config->blocks, 1);
  FIRT_TRY(check_tiling(problem, t));

  int64_t room =
      firt_min(device->shared_per_block, device->shared_per_sm / t->blocks_per_sm - RESERVED_SHARED);
  t->stages = 2;
  while (!config->teams && t->teams > 1 && shared_bytes(problem, t) > room) t->teams /= 2;
  while (!config->tile_kv && t->tile_kv > 32 && shared_bytes(problem, t) > room) t->tile_kv -= 32;
  int64_t stage = (int64_t)t->teams * t->tile_kv * firt_tile_key_bytes(problem, t);
  t->threads = block_threads(t);
  t->stages = firt_given_or(config->stages, firt_min(4, firt_max(2, STREAMING_BYTES / parts / stage)));
  while (!config->stages && t->stages > 1 && shared_bytes(problem, t) > room) t->stages--;
  if (shared_bytes(problem, t) > room)
    return firt_refuse("config needs %lld bytes of shared memory for a block, but %s has %lld: lower "
                       "tile_kv, stages, teams or blocks",
                       (long long)shared_bytes(problem, t), device->name, (long long)room);
  t->shared = (int)shared_bytes(problem, t);
  // Decode with block scales is bound by instructions, which makes these two worth a kernel of their own.
  if (problem->k.block && team_warps == 1) {
    t->box_keys =
        t->tile_kv % WARP == 0 && problem->page % KEY_RUN == 0 && !FIRT_HAS(problem, GATHERS) ? KEY_RUN : 0;
    t->eight_rows = workload.rows <= 8 && !FIRT_HAS(problem, BATCH_INVARIANT);
  }
  return FIRT_OK;
}

// Tiles with over twice the rows that a request has only waste work, and so do very many small ones.
static void list_configs(const firt_problem *problem, int64_t rows, firt_config_visitor *visit,
                         void *context) {
  int longest = MAX_WARPS / firt_depth(problem) * WARP_ROWS;
  for (int tile_q = 16; tile_q <= longest; tile_q *= 2) {
    if ((tile_q > 16 && tile_q >= 2 * rows) || 2 * (int64_t)tile_q < firt_min(rows, longest)) continue;
    int team_warps = tile_q / 16 * firt_depth(problem);
    for (int tile_kv = 16; tile_kv <= 128; tile_kv *= 2)
      for (int stages = 2; stages <= 4; stages++) {
        firt_config config = {.family = FIRT_MMA,
                              .tile_q = tile_q,
                              .tile_kv = tile_kv,
                              .stages = stages,
                              .teams = MAX_WARPS / team_warps,
                              .blocks = 1};
        visit(context, config);
        config.teams /= 2;
        for (; config.teams && config.blocks <= 2; config.blocks++) visit(context, config);
      }
  }
}

static const char *obstacle(const firt_problem *problem, const firt_device_info *device) {
  (void)problem, (void)device; // it takes everything
  return NULL;
}

const firt_kernel_family firt_mma_family = {.id = FIRT_MMA,
                                            .name = "mma",
                                            .flops_per_clock = 1300,
                                            .decodes = true,
                                            .obstacle = obstacle,
                                            .choose = choose,
                                            .list_configs = list_configs};
