// Attention in float64 on the CPU: the definition that the kernels are tested against.
#ifndef FIRT_ATTENTION_REFERENCE_H
#define FIRT_ATTENTION_REFERENCE_H

#include "ops/attention/problem.h"

// The batch's mask, if it has one, is dense and on the CPU.
firt_status firt_attention_reference(const firt_problem *problem, const firt_batch *batch,
                                     const firt_operands *operands);

#endif
