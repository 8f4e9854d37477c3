// Elements of every dtype as float64, for the CPU references.
#ifndef FIRT_CORE_DTYPE_H
#define FIRT_CORE_DTYPE_H

#include "firt.h"

// `index` counts elements from `data`. A store rounds once, to nearest even.
double firt_load(firt_dtype dtype, const void *data, int64_t index);
void firt_store(firt_dtype dtype, void *data, int64_t index, double value);

#endif
