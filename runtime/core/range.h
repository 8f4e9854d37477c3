// NVTX ranges. With no tool attached, each end of one is a test of a pointer.
#ifndef FIRT_CORE_RANGE_H
#define FIRT_CORE_RANGE_H

#include "firt.h"

static inline void firt_range_leave(const int *marker) {
  (void)marker; // it only has a scope
  firt_range_pop();
}

// Marks the rest of the enclosing block.
#define FIRT_MARK(name)                                                                                      \
  __attribute__((cleanup(firt_range_leave), unused)) const int marker_ = (firt_range_push(name), 0)

#endif
