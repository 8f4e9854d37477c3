// A batch as units: a tile of a request's rows, for some KV heads, with all the keys that it sees.
#ifndef FIRT_ATTENTION_UNITS_H
#define FIRT_ATTENTION_UNITS_H

#include "ops/attention/strategy.h"

typedef struct firt_unit {
  int request, first_row, rows, first_head, heads, first_key, end_key;
  int section; // units of one section read the same few megabytes
} firt_unit;

// The requests of one pass.
typedef struct firt_selection {
  const firt_problem *problem;
  const firt_strategy *strategy;
  const firt_batch *batch;
  int pass;
} firt_selection;

// The most units that a pass can have.
int64_t firt_unit_limit(const firt_problem *problem, const firt_capacity *capacity, const firt_pass *pass);

// The keys of all the units, each head counted.
int64_t firt_count_keys(const firt_selection *selection);

// Lists the units in the order in which they should start, and returns their number. A unit takes several
// heads only while that keeps it within `most_keys`. `order` is scratch for each request.
int firt_list_units(const firt_selection *selection, int64_t most_keys, uint64_t *order, firt_unit *units);

#endif
