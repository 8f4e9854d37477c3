#include "ops/attention/stub.h"

#include <stdio.h>

const char *firt_family_name(firt_family family) { return family == FIRT_WGMMA ? "wgmma" : "mma"; }

firt_stub firt_attention_stub(const firt_problem *problem, const firt_tiling *tiling) {
  const struct {
    const char *name;
    int value;
  } numbers[] = {
      {"DIM", problem->dim},
      {"V_DIM", problem->v_dim},
      {"PAGED", problem->page > 0},
      {"LATENT", problem->latent},
      {"SOFT_CAP", problem->soft_cap > 0},
      {"ALIBI", problem->has_alibi},
      {"MASK", problem->has_mask},
      {"HALF_SCORES", problem->half_scores},
      {"TILE_Q", tiling->tile_q},
      {"TILE_KV", tiling->tile_kv},
      {"STAGES", tiling->stages},
      {"TEAMS", tiling->teams},
      {"DEPTH", tiling->depth},
      {"BOX_KEYS", tiling->box_keys},
      {"BLOCKS_PER_SM", tiling->blocks_per_sm},
      {"SHARED_BYTES", tiling->shared},
  };
  firt_stub stub;
  char *at = stub.text, *end = stub.text + sizeof stub.text;
  at += snprintf(at, (size_t)(end - at), "#define Q_FORMAT %s\n#define KV_FORMAT %s\n",
                 firt_dtype_name(problem->q_dtype), firt_dtype_name(problem->k_dtype));
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
    at += snprintf(at, (size_t)(end - at), "#define %s %d\n", numbers[i].name, numbers[i].value);
  snprintf(at, (size_t)(end - at), "#include \"attention/%s.cuh\"\n", firt_family_name(tiling->family));
  return stub;
}
