// The bounds of a plan: what they are by default, and whether a batch is within them.
#ifndef FIRT_ATTENTION_CAPACITY_H
#define FIRT_ATTENTION_CAPACITY_H

#include "ops/attention/problem.h"

// Completes `declared` from what the first batch needs, and from the rows of the q that came with it.
firt_status firt_choose_bounds(const firt_problem *problem, const firt_capacity *declared,
                               const firt_bounds *needs, int64_t q_rows, firt_bounds *bounds);
firt_status firt_check_bounds(const firt_bounds *needs, const firt_bounds *bounds);

#endif
