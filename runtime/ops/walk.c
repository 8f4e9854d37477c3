#include "ops/walk.h"

#include "shared/arguments.h"

_Static_assert(FIRT_MAX_AXES == FIRT_MAX_DIMS, "a walk has room for every dimension");

// The round-up method of Granlund and Montgomery: the multiplier lacks its 65th bit, which firt_divide()
// adds back.
firt_divisor firt_divisor_of(int64_t value) {
  int shift = 0;
  while ((UINT64_C(1) << shift) < (uint64_t)value) shift++;
  uint64_t excess = (UINT64_C(1) << shift) - (uint64_t)value;
  uint64_t multiplier = __extension__(uint64_t)(((unsigned __int128)excess << 64) / (uint64_t)value) + 1;
  return (firt_divisor){.value = value, .multiplier = multiplier, .shift = shift};
}

static void insert_by_stride(firt_walk *walk, firt_axis axis) {
  int at = walk->dims++;
  for (; at > 0 && walk->axes[at - 1].stride.a > axis.stride.a; at--) walk->axes[at] = walk->axes[at - 1];
  walk->axes[at] = axis;
}

static bool continues(const firt_axis *inner, const firt_axis *outer) {
  return outer->stride.a == inner->stride.a * inner->size.value &&
         outer->stride.b == inner->stride.b * inner->size.value;
}

static void join_axes(firt_walk *walk) {
  int last = 0;
  for (int dim = 1; dim < walk->dims; dim++) {
    if (continues(&walk->axes[last], &walk->axes[dim]))
      walk->axes[last].size.value *= walk->axes[dim].size.value;
    else
      walk->axes[++last] = walk->axes[dim];
  }
  walk->dims = last + 1;
}

firt_walk firt_walk_of(const firt_layout *a, const firt_layout *b) {
  firt_walk walk = {.count = 1, .axes = {{.size.value = 1, .stride = {1, 1}}}};
  for (int dim = 0; dim < a->dims; dim++)
    if (a->shape[dim] == 0) walk.count = 0;
  for (int dim = 0; dim < a->dims && walk.count > 0; dim++) {
    if (a->shape[dim] == 1) continue;
    insert_by_stride(&walk,
                     (firt_axis){.size.value = a->shape[dim], .stride = {a->strides[dim], b->strides[dim]}});
    walk.count *= a->shape[dim];
  }
  join_axes(&walk);
  for (int dim = 0; dim < walk.dims; dim++) walk.axes[dim].size = firt_divisor_of(walk.axes[dim].size.value);
  return walk;
}

static bool has_dense_rows(const firt_walk *walk) {
  return walk->axes[0].stride.a == 1 && walk->axes[0].stride.b == 1;
}

bool firt_walk_is_dense(const firt_walk *walk) { return walk->dims == 1 && has_dense_rows(walk); }

int firt_walk_widen(firt_walk *walk, int size, const void *a, const void *b) {
  if (!has_dense_rows(walk)) return size;
  // The lowest bit that is set in any count of bytes is the widest word that divides them all.
  uint64_t bytes = FIRT_WIDE | (uintptr_t)a | (uintptr_t)b | (uint64_t)walk->axes[0].size.value * size;
  for (int dim = 1; dim < walk->dims; dim++)
    bytes |= (uint64_t)(walk->axes[dim].stride.a | walk->axes[dim].stride.b) * size;
  int word = (int)(bytes & -bytes), elements = word / size;

  walk->count /= elements;
  walk->axes[0].size = firt_divisor_of(walk->axes[0].size.value / elements);
  for (int dim = 1; dim < walk->dims; dim++) {
    walk->axes[dim].stride.a /= elements;
    walk->axes[dim].stride.b /= elements;
  }
  return word;
}
