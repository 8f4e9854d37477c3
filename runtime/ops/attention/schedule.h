// A batch as work items, balanced over the blocks of each pass: a pure function, with no GPU in it.
#ifndef FIRT_ATTENTION_SCHEDULE_H
#define FIRT_ATTENTION_SCHEDULE_H

#include "ops/attention/strategy.h"
#include "ops/attention/units.h"

typedef struct firt_schedule_size {
  int64_t items, merges;
  int64_t slots[2]; // of each pass
} firt_schedule_size;

typedef struct firt_schedule {
  firt_item *items; // the first item of each block of each pass, then all the others
  firt_merge *merges;
  firt_schedule_size size;  // of the last batch
  firt_schedule_size limit; // of any batch within the bounds
  firt_listed_unit *units;  // the rest is scratch memory
  int *last_items;
  uint64_t *order, *heap;
} firt_schedule;

firt_status firt_schedule_init(firt_schedule *schedule, const firt_bounds *bounds,
                               const firt_strategy *strategy);
// Changes the keys of units as they were listed.
typedef firt_status firt_unit_filter(void *context, const firt_rules *rules, firt_listed_unit *units,
                                     int count);

// For a batch within the bounds. It allocates nothing, and only `filter`, which may be NULL, can fail.
firt_status firt_schedule_batch(firt_schedule *schedule, const firt_strategy *strategy,
                                const firt_batch *batch, firt_unit_filter *filter, void *context);
void firt_schedule_free(firt_schedule *schedule);

#endif
