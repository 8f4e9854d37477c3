// From an element's number to its place in memory. The headers of this folder are both C and CUDA.
#pragma once

#ifdef __CUDACC__
#define FIRT_SHARED __device__ __forceinline__
#else
#define FIRT_SHARED static inline
#endif

FIRT_SHARED long long firt_min(long long a, long long b) { return a < b ? a : b; }
FIRT_SHARED long long firt_max(long long a, long long b) { return a > b ? a : b; }
FIRT_SHARED long long firt_divide_up(long long n, long long by) { return (n + by - 1) / by; }

// A GPU divides 64-bit integers in about a hundred instructions, so the host turns each divisor into a
// multiplier and a shift.
typedef struct firt_divisor {
  long long value;
  unsigned long long multiplier;
  long long shift; // as wide as the rest, so that no stale bytes of padding pass for a pointer
} firt_divisor;

// Exact for every n >= 0.
FIRT_SHARED long long firt_divide(long long n, const firt_divisor *divisor) {
#ifdef __CUDACC__
  unsigned long long high = __umul64hi(n, divisor->multiplier);
#else
  unsigned long long high = __extension__((unsigned __int128)n * divisor->multiplier >> 64);
#endif
  return (long long)((high + n) >> divisor->shift);
}

// Strides or offsets in each of two tensors.
typedef struct firt_offsets {
  long long a, b;
} firt_offsets;

typedef struct firt_axis {
  firt_divisor size;
  firt_offsets stride;
} firt_axis;

enum { FIRT_MAX_AXES = 8 };

// An order in which to visit two tensors of one shape. It has at least one axis, and the first is innermost.
typedef struct firt_walk {
  long long count;
  int dims;
  firt_axis axes[FIRT_MAX_AXES];
} firt_walk;

FIRT_SHARED firt_offsets firt_walk_to(const firt_walk *walk, long long index) {
  firt_offsets at = {0, 0};
  const firt_axis *axis = walk->axes;
#ifdef __CUDACC__
#pragma unroll 1
#endif
  for (int dim = 1; dim < walk->dims; dim++, axis++) {
    long long outer = firt_divide(index, &axis->size);
    long long position = index - outer * axis->size.value;
    at.a += position * axis->stride.a;
    at.b += position * axis->stride.b;
    index = outer;
  }
  at.a += index * axis->stride.a;
  at.b += index * axis->stride.b;
  return at;
}

#ifdef __CUDACC__
// For kernels that step several tensors at once: calls step(axis, position) for element `index`, from the
// innermost axis outward. The outermost needs no size.
template <class Step>
FIRT_SHARED void for_each_axis(long long index, int dims, const firt_divisor *sizes, Step step) {
  int axis = 0;
#pragma unroll 1
  for (; axis + 1 < dims; axis++) {
    long long outer = firt_divide(index, &sizes[axis]);
    step(axis, index - outer * sizes[axis].value);
    index = outer;
  }
  step(axis, index);
}
#endif
