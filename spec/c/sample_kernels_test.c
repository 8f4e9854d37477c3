// The kernels of sampling and softmax, compiled by NVRTC for each target. It needs no GPU.
#include <string.h>

#include "jit_support.h"

enum { FIRST_NVRTC_FOR_BLACKWELL = 12080 };

static const firt_binary *compile(const char *text, const char *name, int arch) {
  firt_source source = firt_stub_source(text, name, arch);
  const firt_binary *binary = NULL;
  jit_ok(firt_compile(&source, &binary));
  return binary;
}

// `kernels` ends with NULL.
static void expect_to_compile(int arch, const char *const *kernels) {
  if (arch >= 100 &&
      compile("extern \"C\" __global__ void k() {}", "k", 80)->nvrtc_version < FIRST_NVRTC_FOR_BLACKWELL)
    SKIP("this target needs NVRTC 12.8");
  for (; *kernels; kernels++) {
    bool samples = strstr(*kernels, "survey") || strstr(*kernels, "draw");
    const char *stub = samples ? "#include \"sample/sample.cuh\"\n" : "#include \"sample/softmax.cuh\"\n";
    const char *log = compile(stub, *kernels, arch)->log;
    CHECK_CONTAINS(log, firt_target_of(arch).name);
    if (arch == 90) CHECK_CONTAINS(log, " 0 bytes spill stores");
  }
}

TEST(they_compile_for_sm_80) {
  expect_to_compile(80, (const char *[]){"survey<f16>", "draw<f16>", "softmax<f16, f16>", NULL});
}

TEST(they_compile_for_sm_89) {
  expect_to_compile(89, (const char *[]){"survey<bf16>", "draw<bf16>", "logsumexp<f16>", NULL});
}

TEST(they_spill_nothing_on_sm_90) {
  expect_to_compile(90,
                    (const char *[]){"survey<f32>", "draw<f32>", "draw<bf16>", "softmax<f32, f32>", NULL});
}

TEST(they_compile_for_sm_100) {
  expect_to_compile(100, (const char *[]){"survey<f32>", "draw<f32>", "softmax<bf16, f32>", NULL});
}

TEST(they_compile_for_sm_120) {
  expect_to_compile(120, (const char *[]){"survey<bf16>", "draw<bf16>", "logsumexp<f32>", NULL});
}
