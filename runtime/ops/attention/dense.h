// Dense copies of tensors that cannot be used where they lie.
#ifndef FIRT_ATTENTION_DENSE_H
#define FIRT_ATTENTION_DENSE_H

#include "ops/attention/gpu.h"

firt_status firt_dense_copy(firt_tensor *tensor, firt_device device, firt_stream *stream, firt_tensor **copy);

// firt_gpu_plan_run for operands of any strides and alignment.
firt_status firt_run_any_layout(firt_gpu_plan *plan, const firt_problem *problem,
                                const firt_operands *operands, firt_stream *stream);

#endif
