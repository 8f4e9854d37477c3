// Sampling on the CPU, in float64 and by sorting: what the kernels must agree with.
#ifndef FIRT_OPS_SAMPLE_REFERENCE_H
#define FIRT_OPS_SAMPLE_REFERENCE_H

#include "firt.h"
#include "sample/rules.h"

typedef struct firt_sampling {
  firt_dtype dtype; // of the logits
  firt_sample_arguments arguments;
} firt_sampling;

firt_status firt_sample_reference(const void *sampling);

#endif
