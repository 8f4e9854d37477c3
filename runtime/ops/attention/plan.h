// A plan: a checked problem and its current batch. plan.c makes it, update.c changes it, and run.c runs it.
#ifndef FIRT_ATTENTION_PLAN_H
#define FIRT_ATTENTION_PLAN_H

#include <pthread.h>

#include "core/object.h"
#include "ops/attention/gpu.h"

struct firt_plan {
  firt_object object;
  firt_problem problem;
  firt_layer layer; // as planned, with its tensors retained
  firt_bounds bounds;
  bool tuned;            // its config came from a tuning result
  pthread_mutex_t mutex; // guards the rest; recursive, since a CPU run takes it whether called or replayed
  firt_table_limits limits;
  firt_owned_batch current, spare; // an update reads into the spare one, so a failure changes nothing
  bool whole;                      // the current batch came from q's and k's sizes, not from tables
  firt_tensor *mask;               // on the CPU, the current batch's own copy
  firt_gpu_plan *gpu;              // NULL on the CPU
  // Updates on the device are out of the host's sight, so runs must bring tensors as large as they may reach.
  int64_t unseen_q_rows, unseen_kv_size;
  bool update_captured;
  int origin;      // of the last such update's tables
  char fault[256]; // on the CPU, why it failed
};

// Checks the plan's handle, and that the stream can run its work.
firt_status firt_check_plan(const firt_plan *plan, const firt_stream *stream);

// Makes the spare batch, which was read from `tables`, the current one. On a GPU it is already loaded.
firt_status firt_adopt_batch(firt_plan *plan, const firt_tables *tables, firt_stream *stream);

#endif
