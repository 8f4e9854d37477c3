// The units of a pass, in the order in which they should start.
#ifndef FIRT_ATTENTION_UNITS_H
#define FIRT_ATTENTION_UNITS_H

#include "ops/attention/problem.h"

typedef struct firt_listed_unit {
  firt_unit unit;
  int section; // units of one section read the same few megabytes
} firt_listed_unit;

// The most units that a pass can have.
int64_t firt_unit_limit(const firt_rules *rules, const firt_capacity *capacity);

// The firt_weight of all the units, each head counted.
int64_t firt_total_weight(const firt_rules *rules, const firt_batch *batch);

// Returns the number of units. One takes several heads only while that keeps it within `most_keys`.
// `order` is scratch for each request.
int firt_list_units(const firt_rules *rules, const firt_batch *batch, int64_t most_keys, uint64_t *order,
                    firt_listed_unit *units);

// Puts listed units in their final order.
void firt_sort_units(const firt_rules *rules, firt_listed_unit *units, int count);

#endif
