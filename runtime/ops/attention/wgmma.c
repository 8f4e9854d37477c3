// The wgmma family: Hopper's warp-specialised kernel, for prefill and for decode with many rows.
#include "base/error.h"
#include "core/device.h"
#include "ops/attention/attention.h"
#include "ops/op.h"
#include "ops/user_kernel/user_kernel.h"

enum { WARPGROUP = 128, WARPGROUP_ROWS = 64, BARRIER_BYTES = 512 };
enum { LEAST_BOX_KEYS = 16 }; // TMA can take 8, but cp.async is then quicker

static const int TILE_KEYS[] = {176, 160, 128, 96, 80, 64};

// The consumers that share 64 rows: one cannot hold a wider O, nor shared memory two such tiles of Q.
static int depth_of(const firt_problem *problem) {
  return problem->v_dim > 256 || problem->dim > 320 ? 2 : 1;
}

static const char *obstacle(const firt_problem *problem, const firt_device_info *device) {
  const firt_config *config = &problem->config;
  if (device->arch != 90) return "it needs a Hopper GPU (sm_90)";
  if (FIRT_HAS(problem, HALF_SCORES)) return "qk_accum is f16";
  if (config->teams > 1 || config->heads > 1 || config->blocks > 1)
    return "config has teams, heads or blocks above 1";
  bool tile_fits =
      config->tile_q == 64 || (depth_of(problem) == 1 && (config->tile_q == 128 || config->tile_q == 192));
  return !config->tile_q || tile_fits
             ? NULL
             : "config.tile_q must be 64, 128 or 192, and 64 for MLA and other wide heads";
}

// Mirrors the layout in kernels/attention/wgmma/pipeline.cuh, which gives the room that is left to Q.
static int64_t shared_bytes(const firt_problem *problem, const firt_tiling *t, int q_tiles) {
  return (int64_t)t->stages * t->tile_kv * (firt_tile_key_bytes(problem, t) + (t->p == FIRT_E4M3 ? 128 : 0)) +
         (int64_t)q_tiles * t->tile_q * firt_tile_row_bytes(&problem->k, t) +
         (int64_t)t->landings * t->tile_kv * 128 *
             (firt_divide_up(problem->dim, 128) + firt_divide_up(problem->v_dim, 128)) +
         (t->depth > 1 ? WARPGROUP * (t->tile_kv + 16) : 0) + BARRIER_BYTES;
}

// A consumer's output, scores and weights must leave some 40 of its registers for all else.
static bool fits(const firt_problem *problem, const firt_device_info *device, const firt_tiling *t) {
  int registers = (int)firt_divide_up(problem->v_dim, 64L * t->depth) * 32 + t->tile_kv * 3 / 4;
  return registers <= (t->tile_q == 192 ? 128 : 196) &&
         shared_bytes(problem, t, 1) <= device->shared_per_block;
}

static int box_keys(const firt_problem *problem, int tile_kv) {
  int keys = FIRT_HAS(problem, GATHERS) ? 0 : tile_kv;
  while (keys && (problem->page % keys || tile_kv % keys)) keys -= LEAST_BOX_KEYS;
  return keys;
}

static bool is_stored_as(const firt_kv_encoding *e, firt_dtype dtype) {
  return e->dtype == dtype && !e->block && (!e->tail || e->tail_dtype == dtype);
}

// The FP8 GEMMs take tiles of 128 keys by TMA, and need registers for two accumulators. Clearing the values
// that a mask hides would have to come before their transpose.
static bool suits_fp8_gemms(const firt_problem *problem) {
  const firt_config *config = &problem->config;
  return problem->q_dtype == FIRT_E4M3 && !problem->k.block && !problem->v.block && !problem->mla &&
         firt_tile_row_bytes(&problem->k, &(firt_tiling){0}) <= 256 && problem->v_dim <= 128 &&
         (problem->k.channels | problem->k.tail | problem->v_dim) % 16 == 0 && box_keys(problem, 128) &&
         !firt_hides_keys(problem) && firt_given_or(config->tile_kv, 128) == 128 && config->tile_q <= 128 &&
         config->stages <= 4;
}

static bool is_plain_fp8(const firt_kv_encoding *e) {
  return firt_kv_bits(e->dtype) == 8 && !e->block && !e->tail && e->channels % 16 == 0;
}

// The widening loader is the quicker of the two that convert, but needs room for the bytes to land in.
static bool may_land(const firt_problem *problem, const firt_tiling *t) {
  return t->converts && !problem->mla && !FIRT_HAS(problem, GATHERS) && is_plain_fp8(&problem->k) &&
         is_plain_fp8(&problem->v);
}

// wgmma reads K and V from shared memory, in the format of the other operand.
static void choose_operands(const firt_problem *problem, firt_tiling *t) {
  t->qk = t->p = suits_fp8_gemms(problem) ? FIRT_E4M3 : firt_wide_dtype(problem);
  t->converts = !is_stored_as(&problem->k, t->qk) || !is_stored_as(&problem->v, t->p);
  if (!t->converts) return;
  t->qk = firt_operand_dtype(problem, &problem->k);
  t->p = problem->mla ? t->qk : firt_operand_dtype(problem, &problem->v);
}

// A third consumer keeps the tensor cores busier, where registers allow one and requests fill its rows.
static int default_consumers(const firt_problem *problem, firt_workload workload, const firt_tiling *t) {
  if (t->depth > 1) return 2;
  if (workload.rows <= WARPGROUP_ROWS) return 1;
  // The second accumulator, or the producer, needs the registers.
  if (t->p == FIRT_E4M3 || (t->converts && (!may_land(problem, t) || problem->v_dim > 64))) return 2;
  if (firt_has_mask_or_bias(problem)) return 2;         // a mask's blocks are likely to be powers of two
  if (workload.is_small && !workload.is_long) return 2; // fewer, larger items would balance badly
  if (problem->dim > 128 || problem->v_dim > 128) return 2;
  int64_t with_two = firt_divide_up(workload.rows, 128) * 128,
          with_three = firt_divide_up(workload.rows, 192) * 192;
  return with_three <= with_two + with_two / (problem->v_dim > 64 ? 10 : 4) ? 3 : 2;
}

// A wide tile spreads a round's fixed costs over more keys, and wastes more of them on a short request
// or a narrow window. Rewriting scores, and the widest heads, need the registers for other things.
static int widest_tile_kv(const firt_problem *problem, firt_workload workload, const firt_tiling *t) {
  int rewrites = FIRT_HAS(problem, SOFT_CAP) + FIRT_HAS(problem, ALIBI);
  bool is_built_in = !firt_has_mask_or_bias(problem) && !problem->mods, is_plain = is_built_in && !rewrites;
  bool may_widen = workload.is_long && is_built_in && problem->dim <= 128 && !t->converts;
  if (t->p == FIRT_E4M3) return 128;
  if (problem->v_dim > 192 || problem->dim > 256 || workload.is_short) return 64;
  if (FIRT_HAS(problem, BIAS) && (problem->v_dim > 128 || t->converts || FIRT_HAS(problem, MASK) ||
                                  firt_bias_operand(problem) == FIRT_F32))
    return 64;                                           // a tile of bias waits in registers
  if (FIRT_HAS(problem, MASK) && t->converts) return 64; // whose consumers have fewer registers
  if (t->tile_q < 192) return may_widen && is_plain && box_keys(problem, 160) ? 160 : 128;
  if (problem->v_dim > 64) return may_widen && rewrites < 2 ? 80 : 64;
  if (is_plain && problem->window_left + problem->window_right < 256) return 80;
  return firt_has_mask_or_bias(problem) ? 64 : 128;
}

// The consumers of wide heads finish with a K before they start on its V, so those two can take turns.
static int least_stages(const firt_problem *problem) {
  return depth_of(problem) > 1 && !problem->mla ? 1 : 2;
}

// Narrow tiles leave room for a third stage, beside two tiles of Q. A latent needs one more than that Q does,
// since the mainloop holds two tiles at a time.
static int default_stages(const firt_problem *problem, const firt_device_info *device, firt_tiling tiling) {
  tiling.stages = 3;
  tiling.landings = may_land(problem, &tiling) ? 2 : 0;
  if (shared_bytes(problem, &tiling, problem->mla ? 1 : 2) <= device->shared_per_block) return 3;
  tiling.stages = 2, tiling.landings = 0;
  return shared_bytes(problem, &tiling, 1) <= device->shared_per_block ? 2 : least_stages(problem);
}

// The widening loader gives each of its warps 16 or 32 rows. A second landing is worth less than a second Q.
static void choose_loader(const firt_problem *problem, const firt_device_info *device, firt_tiling *t) {
  t->landings = may_land(problem, t) && 128 % t->tile_kv == 0 ? 2 : 0;
  while (t->landings && shared_bytes(problem, t, t->landings) > device->shared_per_block) t->landings--;
  t->box_keys = t->landings   ? box_keys(problem, t->tile_kv / 4)
                : t->converts ? 0
                              : box_keys(problem, t->tile_kv);
}

static firt_status choose(const firt_problem *problem, const firt_device_info *device, firt_workload workload,
                          firt_tiling *t) {
  const firt_config *config = &problem->config;
  *t =
      (firt_tiling){.family = &firt_wgmma_family, .teams = 1, .depth = depth_of(problem), .blocks_per_sm = 1};
  choose_operands(problem, t);
  int consumers = config->tile_kv ? 2 : default_consumers(problem, workload, t);
  t->tile_q = firt_given_or(config->tile_q, consumers / t->depth * (int64_t)WARPGROUP_ROWS);
  t->threads = (t->tile_q / WARPGROUP_ROWS * t->depth + 1) * WARPGROUP;
  if ((config->stages && config->stages < least_stages(problem)) || config->stages > 6)
    return firt_refuse("config.stages is %d, but the wgmma family takes %d to 6", config->stages,
                       least_stages(problem));
  for (int i = 0; i < FIRT_COUNT(TILE_KEYS); i++) {
    t->tile_kv = TILE_KEYS[i];
    t->stages = firt_given_or(config->stages, default_stages(problem, device, *t));
    if ((config->tile_kv ? t->tile_kv != config->tile_kv
                         : t->tile_kv > widest_tile_kv(problem, workload, t)) ||
        !fits(problem, device, t))
      continue;
    choose_loader(problem, device, t);
    t->shared =
        (int)shared_bytes(problem, t, shared_bytes(problem, t, 2) <= device->shared_per_block ? 2 : 1);
    return FIRT_OK;
  }
  return firt_refuse(
      "config's tiles do not fit the wgmma family at this head size: tile_kv is 64, 80, 96, 128, "
      "160 or 176, and wide heads take only the smaller tile_q, tile_kv and stages");
}

static void list_configs(const firt_problem *problem, int64_t rows, firt_config_visitor *visit,
                         void *context) {
  (void)problem, (void)rows; // choose() refuses those that do not fit
  for (int tile_q = 64; tile_q <= 192; tile_q += 64)
    for (int i = FIRT_COUNT(TILE_KEYS) - 1; i >= 0; i--)
      for (int stages = 2; stages <= 3; stages++)
        visit(
            context,
            (firt_config){.family = FIRT_WGMMA, .tile_q = tile_q, .tile_kv = TILE_KEYS[i], .stages = stages});
}

static void explain(const firt_problem *problem, const firt_tiling *tiling, firt_text *text) {
  if (tiling->p == FIRT_E4M3)
    firt_text_add(text, "; FP8 tensor cores");
  else if (tiling->converts)
    firt_text_add(text, "; K and V are widened to 16 bits as they are loaded");
  else if (FIRT_HAS(problem, GATHERS))
    firt_text_add(text, "; cp.async loads them");
  else if (!tiling->box_keys)
    firt_text_add(text, "; pages of %d do not suit TMA, so cp.async loads them", problem->page);
}

// Tensor maps

// Boxes are 128 bytes of `box_keys` keys. An empty tensor, which no item reads, needs no map.
static firt_status map_kv(const firt_problem *problem, const firt_tensor *kv, const firt_strided *operand,
                          int box_keys, firt_tensor_map *map) {
  if (firt_tensor_count(kv) == 0) return FIRT_OK;
  const int64_t *shape = kv->layout.shape;
  const int64_t sizes[] = {shape[kv->layout.dims - 1] * firt_dtype_size(kv->layout.dtype),
                           shape[firt_kv_token_dim(problem)], problem->kv_heads,
                           problem->page ? shape[0] : 1};
  const int64_t strides[] = {operand->token, operand->head, operand->page};
  return firt_tma_map_rows(problem->device, operand->data, sizes, strides, box_keys, map);
}

static firt_status prepare(const firt_problem *problem, const firt_tiling *tiling, const firt_operands *o,
                           firt_mapped_params *all) {
  if (!tiling->box_keys) return FIRT_OK;
  FIRT_TRY(map_kv(problem, o->k, &all->params.k, tiling->box_keys, &all->k_map));
  if (o->layer.k_rope)
    FIRT_TRY(map_kv(problem, o->layer.k_rope, &all->params.k_rope, tiling->box_keys, &all->rope_map));
  return problem->mla ? FIRT_OK : map_kv(problem, o->v, &all->params.v, tiling->box_keys, &all->v_map);
}

// Under -G, ptxas drops setmaxnreg, serialises each wgmma and moves its accumulators to the stack.
const firt_kernel_family firt_wgmma_family = {.id = FIRT_WGMMA,
                                              .name = "wgmma",
                                              .flops_per_clock = 3000,
                                              .stays_optimised = true,
                                              .obstacle = obstacle,
                                              .choose = choose,
                                              .list_configs = list_configs,
                                              .explain = explain,
                                              .prepare = prepare};
