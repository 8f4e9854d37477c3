// The part of the C interface for tuning. firt.h includes it.
#ifndef FIRT_TUNE_H
#define FIRT_TUNE_H

#include "firt.h"

#ifdef __cplusplus
extern "C" {
#endif

// Lines on each kernel that the plan chose: its tiles, its pieces, their balance over the SMs, and why.
// Cut to fit `capacity`, as by snprintf.
firt_status firt_plan_explain(firt_plan *plan, char *text, size_t capacity);

// Configs that the plan's problem takes: every tiling that fits the device, and then the planner's own with
// each number of splits and heads. It writes the first `capacity`, and counts them all. The CPU has none.
firt_status firt_plan_configs(firt_plan *plan, firt_config *configs, int capacity, int *count);

// One line that is the same for plans that the same config suits: the problem, and its sizes rounded up to
// powers of two.
firt_status firt_plan_key(firt_plan *plan, char *key, size_t capacity);

#ifdef __cplusplus
}
#endif
#endif
