// The GPU side of a plan: its kernels, its workspace, and their launch.
#ifndef FIRT_ATTENTION_GPU_H
#define FIRT_ATTENTION_GPU_H

#include "ops/attention/problem.h"

typedef struct firt_gpu_plan firt_gpu_plan;

// Chooses and compiles kernels for `bounds`, guided by the first batch, and loads that batch.
firt_status firt_gpu_plan_create(const firt_problem *problem, const firt_bounds *bounds,
                                 const firt_batch *batch, firt_stream *stream, firt_gpu_plan **plan);
// Loads a batch that is within the bounds, its mask included. Keeps nothing of `batch`.
firt_status firt_gpu_plan_update(firt_gpu_plan *plan, const firt_batch *batch, firt_stream *stream);
// q, k, v and out must pass firt_gpu_can_address; lse, sinks and alibi_slopes may have any strides.
firt_status firt_gpu_plan_run(firt_gpu_plan *plan, const firt_operands *operands, firt_stream *stream);
// Fills `workspace` and `kernels`.
void firt_gpu_plan_describe(const firt_gpu_plan *plan, firt_plan_info *info);
void firt_gpu_plan_destroy(firt_gpu_plan *plan);

// Whether the kernels' vector accesses fit this tensor's strides and alignment. A dense one always does.
bool firt_gpu_can_address(const firt_tensor *tensor);

#endif
