// Takes the tiles that mask_mod hides out of a pass's units.
#ifndef FIRT_ATTENTION_SIEVE_H
#define FIRT_ATTENTION_SIEVE_H

#include "ops/attention/gpu_plan.h"

typedef struct firt_sieve {
  const firt_gpu_plan *plan;
  const firt_batch *batch;
  firt_stream *stream;
  int64_t next_list; // in entries of the tables
} firt_sieve;

// A firt_unit_filter, whose context is a firt_sieve. It waits for the GPU.
firt_status firt_sieve_units(void *context, const firt_rules *rules, firt_listed_unit *units, int count);

#endif
