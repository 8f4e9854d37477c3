// Attention's kernels as the planner chooses them, compiled by NVRTC for each target. It needs no GPU.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jit_support.h"
#include "ops/attention/attention.h"

enum { KIB = 1024, RESERVED_SHARED = KIB, FIRST_NVRTC_FOR_BLACKWELL = 12080 };

static firt_device_info card(int arch, int sms, int shared_kib) {
  return (firt_device_info){.arch = arch,
                            .sms = sms,
                            .shared_per_block = shared_kib * KIB - RESERVED_SHARED,
                            .shared_per_sm = shared_kib * KIB,
                            .bandwidth = 2e12,
                            .clock = 1.8e9};
}

// A batch of 64 equal requests of 4,096 keys. Fields that the problem leaves out give ragged bf16 KV, with
// 32 query heads on 8 of size 128.
typedef struct variant {
  const char *name;
  firt_family family; // that the planner must choose
  int q_len;
  firt_problem problem;
} variant;

enum { MIXED = 0 }; // a q_len that stands for prompts and decode in one plan

#define MLA(heads) .mla = true, .q_heads = (heads), .kv_heads = 1, .dim = 576, .v_dim = 512, .page = 64

static firt_problem completed(firt_problem problem) {
  if (!problem.q_dtype) problem.q_dtype = FIRT_BF16;
  if (!problem.k.dtype) problem.k.dtype = problem.q_dtype;
  if (!problem.q_heads) problem.q_heads = 32, problem.kv_heads = 8;
  if (!problem.dim) problem.dim = 128;
  if (!problem.v_dim) problem.v_dim = problem.dim;
  problem.k.channels = problem.dim;
  problem.v = problem.k;
  problem.v.channels = problem.v_dim;
  problem.kv_step = problem.index_block = 1;
  problem.out_dtype = firt_wide_dtype(&problem);
  problem.window_left = FIRT_MAX_LENGTH;
  return problem;
}

static firt_passes choose(const firt_problem *problem, int q_len, const firt_device_info *device) {
  enum { REQUESTS = 64, KV_LEN = 4096 };
  bool mixes = q_len == MIXED;
  if (mixes) q_len = 1024;
  firt_bounds bounds = {.capacity = {.requests = REQUESTS,
                                     .q_tokens = (int64_t)REQUESTS * q_len,
                                     .q_len = q_len,
                                     .kv_len = KV_LEN},
                        .declared = mixes};
  firt_passes passes;
  jit_ok(firt_choose_passes(problem, &bounds, device, &passes));
  CHECK_EQUAL(passes.count, 1 + mixes);
  return passes;
}

static const firt_binary *compile(const char *text, const char *name, int arch) {
  firt_source source = firt_plan_source(text, name, arch);
  const firt_binary *binary = NULL;
  jit_ok(firt_compile(&source, &binary));
  return binary;
}

// The number before `tile` in ptxas's report, or 0 if it has none.
static long reported(const char *log, const char *tile) {
  const char *at = strstr(log, tile);
  if (!at) return 0;
  while (at > log && at[-1] != ' ') at--;
  return strtol(at, NULL, 10);
}

// Compiles the variant, checks that a launch of it fits the card, and returns ptxas's report.
static const char *build(const variant *v, const firt_device_info *device) {
  firt_problem problem = completed(v->problem);
  firt_passes passes = choose(&problem, v->q_len, device);
  firt_tiling tiling = passes.each[0].tiling;
  if (tiling.family->id != v->family) FAIL("%s went to the %s family", v->name, tiling.family->name);
  char *stub = firt_attention_stub(&problem, &passes);
  CHECK(stub);
  const char *log = compile(stub, "attention", device->arch)->log;
  free(stub);
  CHECK_CONTAINS(log, firt_target_of(device->arch).name);
  long shared = passes.shared + reported(log, " bytes smem"), registers = reported(log, " registers");
  if (shared > device->shared_per_block ||
      (shared + RESERVED_SHARED) * tiling.blocks_per_sm > device->shared_per_sm)
    FAIL("%s needs %ld bytes of shared memory for each of %d blocks", v->name, shared, tiling.blocks_per_sm);
  if (registers == 0 || registers * passes.threads * tiling.blocks_per_sm > 64L * KIB)
    FAIL("%s needs %ld registers for each of %d threads", v->name, registers, passes.threads);
  return log;
}

// What in ptxas's report makes a kernel slow, or "".
static const char *flaw_in(const char *log) {
  CHECK_CONTAINS(log, " bytes spill stores");
  if (strstr(log, "instructions are serialized")) return "serialises wgmma";
  if (strstr(log, "'setmaxnreg' ignored")) return "ignores setmaxnreg";
  if (reported(log, " bytes spill stores") || reported(log, " bytes spill loads")) return "spills registers";
  return strstr(log, "Potential Performance Loss") ? "draws a warning about its speed" : "";
}

static int nvrtc_version(void) {
  return compile("extern \"C\" __global__ void k() {}", "k", 80)->nvrtc_version;
}

// Lists end with a variant that has no name.
static void expect_flawless_on_hopper(const variant *variants) {
  firt_device_info hopper = card(90, 132, 228);
  int flawed = 0;
  for (const variant *v = variants; v->name; v++) {
    const char *log = build(v, &hopper), *flaw = flaw_in(log);
    if (*flaw) fprintf(stderr, "%s %s:\n%s\n", v->name, flaw, log);
    flawed += *flaw != 0;
  }
  CHECK_EQUAL(flawed, 0);
}

static void expect_to_fit(firt_device_info device, const variant *variants) {
  if (device.arch >= 100 && nvrtc_version() < FIRST_NVRTC_FOR_BLACKWELL) SKIP("this target needs NVRTC 12.8");
  for (const variant *v = variants; v->name; v++) build(v, &device);
}

TEST(hopper_decode_is_flawless) {
  expect_flawless_on_hopper((const variant[]){
      {"decode at D 64", FIRT_MMA, 1, {.dim = 64, .page = 16}},
      {"decode at D 128", FIRT_MMA, 1, {.page = 16}},
      {"decode at D 256", FIRT_MMA, 1, {.dim = 256, .page = 16}},
      {"decode of e4m3", FIRT_MMA, 1, {.k.dtype = FIRT_E4M3, .page = 16}},
      {"decode of NVFP4", FIRT_MMA, 1, {.k = {FIRT_E2M1, FIRT_E4M3, .block = 16}, .page = 16}},
      {"decode at D 512", FIRT_MMA, 1, {.dim = 512, .page = 16}},
      {0},
  });
}

TEST(hopper_mla_is_flawless) {
  expect_flawless_on_hopper((const variant[]){
      {"MLA of 16 heads", FIRT_MMA, 1, {MLA(16)}},
      {"MLA of 128 heads", FIRT_WGMMA, 1, {MLA(128)}},
      {0},
  });
}

TEST(hopper_prefill_is_flawless) {
  expect_flawless_on_hopper((const variant[]){
      {"prefill at D 64", FIRT_WGMMA, 1024, {.dim = 64}},
      {"prefill at D 128", FIRT_WGMMA, 1024, {.dim = 128}},
      {"prefill at D 192 and Dv 128", FIRT_WGMMA, 1024, {.dim = 192, .v_dim = 128}},
      {"prefill at D 256", FIRT_WGMMA, 1024, {.dim = 256}},
      {"prefill in pages of 16", FIRT_WGMMA, 1024, {.page = 16}},
      {"f16 prefill in pages of 1", FIRT_WGMMA, 1024, {.q_dtype = FIRT_F16, .page = 1}},
      {"prefill by mma.sync", FIRT_MMA, 1024, {.config.family = FIRT_MMA}},
      {0},
  });
}

TEST(hopper_prefill_without_tma_or_with_a_cap_is_flawless) {
  expect_flawless_on_hopper((const variant[]){
      {"prefill of e4m3 at D 64", FIRT_WGMMA, 1024, {.dim = 64, .k.dtype = FIRT_E4M3, .page = 16}},
      {"prefill of e4m3 at D 128", FIRT_WGMMA, 1024, {.k.dtype = FIRT_E4M3, .page = 16}},
      {"MLA of e4m3", FIRT_WGMMA, 1, {MLA(128), .k.dtype = FIRT_E4M3}},
      {"prefill with a soft cap", FIRT_WGMMA, 1024, {.fields = FIRT_BIT(SOFT_CAP)}},
      {0},
  });
}

TEST(hopper_prefill_that_hides_keys_is_flawless) {
  expect_flawless_on_hopper((const variant[]){
      {"prefill with a mask", FIRT_WGMMA, 1024, {.fields = FIRT_BIT(MASK)}},
      {"prefill with a bias", FIRT_WGMMA, 1024, {.fields = FIRT_BIT(BIAS), .bias_dtype = FIRT_BF16}},
      {"prefill in chunks, with skipped keys",
       FIRT_WGMMA,
       1024,
       {.fields = FIRT_BIT(KV_SKIP) | FIRT_BIT(ATTENTION_CHUNK), .page = 16}},
      {0},
  });
}

TEST(hopper_kernels_of_two_passes_are_flawless) {
  expect_flawless_on_hopper((const variant[]){
      {"both at D 64", FIRT_WGMMA, MIXED, {.dim = 64, .page = 16}},
      {"both at D 128", FIRT_WGMMA, MIXED, {.page = 16}},
      {"both of e4m3", FIRT_WGMMA, MIXED, {.k.dtype = FIRT_E4M3, .page = 16}},
      {"both for MLA of 16 heads", FIRT_WGMMA, MIXED, {MLA(16)}},
      {"both by wgmma", FIRT_WGMMA, MIXED, {.q_heads = 64, .kv_heads = 1, .k.dtype = FIRT_E4M3, .page = 16}},
      {"both by mma.sync", FIRT_MMA, MIXED, {.config.family = FIRT_MMA}},
      {0},
  });
}

TEST(variants_fit_sm_80) {
  expect_to_fit(card(80, 108, 164), (const variant[]){
                                        {"decode of e4m3", FIRT_MMA, 1, {.k.dtype = FIRT_E4M3, .page = 16}},
                                        {"prefill at D 128", FIRT_MMA, 1024, {.dim = 128}},
                                        {"MLA of 16 heads", FIRT_MMA, 1, {MLA(16)}},
                                        {"both at D 128", FIRT_MMA, MIXED, {.page = 16}},
                                        {0},
                                    });
}

TEST(variants_fit_sm_89) {
  firt_problem half_scores = {
      .q_dtype = FIRT_F16, .k.dtype = FIRT_E5M2, .fields = FIRT_BIT(HALF_SCORES), .page = 16};
  expect_to_fit(card(89, 58, 100), (const variant[]){
                                       {"f16 scores over e5m2 pages", FIRT_MMA, 64, half_scores},
                                       {"decode at D 256", FIRT_MMA, 1, {.dim = 256, .page = 16}},
                                       {"MLA of 128 heads", FIRT_MMA, 1, {MLA(128)}},
                                       {0},
                                   });
}

TEST(variants_fit_sm_100) {
  firt_problem every_step = {.dim = 72, .fields = FIRT_BIT(SOFT_CAP) | FIRT_BIT(ALIBI) | FIRT_BIT(MASK)};
  expect_to_fit(card(100, 148, 228), (const variant[]){
                                         {"decode at D 128", FIRT_MMA, 1, {.page = 16}},
                                         {"prefill with every score step", FIRT_MMA, 1024, every_step},
                                         {0},
                                     });
}

TEST(variants_fit_sm_120) {
  expect_to_fit(card(120, 170, 100), (const variant[]){
                                         {"decode of e4m3", FIRT_MMA, 1, {.k.dtype = FIRT_E4M3, .page = 1}},
                                         {"prefill at D 256", FIRT_MMA, 1024, {.dim = 256}},
                                         {0},
                                     });
}

// Every problem, by the planner alone. The kernels assert that what it gives them is enough.

static void expect_tiles_to_fit(const firt_problem *problem, const firt_device_info *device) {
  static const int64_t rows[] = {1, 16, 17, 33, 65, 129, 192, INT32_MAX};
  for (size_t i = 0; i < 8 * sizeof rows / sizeof *rows; i++) {
    firt_workload workload = {.rows = rows[i / 8], .is_long = i & 1, .is_small = i & 2, .is_brief = i & 4};
    firt_tiling tiling;
    jit_ok(firt_choose_tiling(problem, device, workload, &tiling));
    if (tiling.shared <= 0 ||
        (tiling.shared + RESERVED_SHARED) * tiling.blocks_per_sm > device->shared_per_sm)
      FAIL("%lld rows at D %d and Dv %d take %d bytes on sm_%d", (long long)workload.rows, problem->dim,
           problem->v_dim, tiling.shared, device->arch);
  }
}

static void expect_options_to_fit(firt_problem problem, const firt_device_info *device) {
  static const int pages[] = {0, 1, 16};
  static firt_mods mods = {.mask = "true"};
  for (int i = 0; i < 8 * 3; i++) {
    problem.k.dtype = i & 1 ? FIRT_E4M3 : FIRT_BF16;
    problem.fields = (i & 2 ? FIRT_BIT(MASK) : 0) | (i & 4 ? FIRT_BIT(MASK_MOD) : 0);
    problem.mods = i & 4 ? &mods : NULL;
    problem.page = pages[i / 8];
    firt_problem whole = completed(problem);
    expect_tiles_to_fit(&whole, device);
  }
}

TEST(every_problem_fits_the_shared_memory_of_every_card) {
  const firt_device_info cards[] = {card(80, 108, 164),  card(86, 82, 100),   card(87, 16, 164),
                                    card(89, 58, 100),   card(90, 132, 228),  card(100, 148, 228),
                                    card(103, 160, 228), card(120, 170, 100), card(121, 48, 100)};
  for (const firt_device_info *device = cards; device < cards + sizeof cards / sizeof *cards; device++) {
    expect_options_to_fit((firt_problem){MLA(128)}, device);
    for (int dim = 8; dim <= 256; dim += 8)
      for (int v_dim = 8; v_dim <= 256; v_dim += 8)
        expect_options_to_fit((firt_problem){.dim = dim, .v_dim = v_dim}, device);
  }
}

// Kernels with each flaw keep the check in step with ptxas's wording.

static const char *flaw_of(const char *text) { return flaw_in(compile(text, "k", 90)->log); }

TEST(a_spill_is_noticed) {
  CHECK_TEXT(flaw_of("extern \"C\" __global__ void __launch_bounds__(1024, 2) k(volatile float *data) {\n"
                     "  float kept[64];\n"
                     "#pragma unroll\n"
                     "  for (int i = 0; i < 64; i++) kept[i] = data[i];\n"
                     "#pragma unroll\n"
                     "  for (int i = 0; i < 64; i++) data[i] = kept[63 - i];\n"
                     "}\n"),
             "spills registers");
}

TEST(serialised_wgmma_is_noticed) {
  CHECK_TEXT(flaw_of("#include \"ptx/wgmma.cuh\"\n"
                     "extern \"C\" __global__ void k(float *data) {\n"
                     "  float sums[8][4] = {};\n"
                     "  wgmma_fence();\n"
                     "  multiply_async<format::f16, true, false>(sums, SharedMatrix(0, 0), {0, 0});\n"
                     "  sums[0][0] *= data[0];\n"
                     "  multiply_async<format::f16, true, false>(sums, SharedMatrix(0, 0), {0, 0});\n"
                     "  wgmma_commit();\n"
                     "  wgmma_wait<0>(sums);\n"
                     "  data[0] = sums[0][0];\n"
                     "}\n"),
             "serialises wgmma");
}

TEST(tensor_cores_refuse_an_operand_type_that_they_would_misread) {
  static const char *const uses[] = {
      "#include \"ptx/mma.cuh\"\n__global__ void k(u32 (&a)[4], float (&c)[4]) { "
      "multiply_add<format::e4m3>(c, a, {}); }",
      "#include \"ptx/wgmma.cuh\"\n__global__ void k(u32 (&a)[4], float (&c)[8][4]) {\n"
      "  multiply_async<format::e5m2, true, false>(c, a, {0, 0});\n}",
      "#include \"ptx/formats.cuh\"\n__global__ void k(u32 *pair) { *pair = pack_pair<format::e5m2>(0, 1); "
      "}"};
  for (size_t i = 0; i < sizeof uses / sizeof *uses; i++) {
    firt_source source = firt_plan_source(uses[i], "k", 90);
    const firt_binary *binary = NULL;
    CHECK_EQUAL(firt_compile(&source, &binary), FIRT_COMPILE_FAILED);
    CHECK_CONTAINS(firt_last_error(), "bf16");
  }
}

TEST(an_ignored_setmaxnreg_is_noticed) {
  CHECK_TEXT(flaw_of("#include \"ptx/wgmma.cuh\"\n"
                     "extern \"C\" __global__ void k() { grow_registers<232>(); }\n"),
             "ignores setmaxnreg");
}
