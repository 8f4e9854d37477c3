// What every kernel needs: integer types, fast logarithms, and programmatic dependent launch.
//
// The toolkit's and CCCL's headers would add up to a second to each compile, so the files of this folder
// name the few instructions that the kernels use.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define LIKELY(condition) __builtin_expect(condition, true)

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

DEVICE float infinity() { return __int_as_float(0x7f800000); }

DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float log2_approx(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// PTX promises 2^-11. Over all normal floats on an H100, the largest relative error is 1.1e-5.
DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// max(x, 0), which unlike fmaxf lets NaN through.
DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// Hides where a value came from, so that it stays in a register and is not recomputed inside a loop.
DEVICE u32 pinned(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE const char *pinned(const char *value) {
  asm volatile("" : "+l"(value));
  return value;
}

DEVICE void end_thread() {
  asm volatile("exit;");
  __builtin_unreachable();
}

// Until this returns, the kernel before this one in the stream may still be running.
DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel in the stream may start.
DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
