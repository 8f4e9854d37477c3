// A plan's device memory: its tables, its copy of the mask, and room for partial results.
#ifndef FIRT_ATTENTION_WORKSPACE_H
#define FIRT_ATTENTION_WORKSPACE_H

#include "ops/attention/schedule.h"

typedef struct firt_workspace {
  firt_tensor *memory;
  int64_t bytes;
  int64_t mask, partial_out[2], partial_totals[2]; // offsets; the tables come first
} firt_workspace;

firt_status firt_workspace_create(firt_workspace *workspace, const firt_problem *problem,
                                  const firt_bounds *bounds, const firt_strategy *strategy,
                                  const firt_schedule_size *size, firt_stream *stream);

// Sends a batch and its schedule, in one copy but for the mask.
firt_status firt_workspace_load(firt_workspace *workspace, const firt_problem *problem,
                                const firt_batch *batch, const firt_schedule *schedule, firt_stream *stream);

#endif
