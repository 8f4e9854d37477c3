// Checks that turn a caller's tensors and options into a problem, and into one run's operands.
#ifndef FIRT_ATTENTION_CHECK_H
#define FIRT_ATTENTION_CHECK_H

#include "ops/attention/problem.h"

#define FIRT_MLA_DIM 576
#define FIRT_MLA_V_DIM 512

// `options`, its tables and its layer are all present and whole, as firt_read_options leaves them.
firt_status firt_check_problem(const firt_tensor *q, const firt_tensor *k, const firt_tensor *v,
                               const firt_attention_options *options, firt_problem *problem);

// Whether these can stand in for the tensors that were planned. Their first sizes are free.
firt_status firt_check_inputs(const firt_problem *problem, const firt_tensor *q, const firt_tensor *k,
                              const firt_tensor *v);

// Sets the scalars, sinks and slopes of `operands`, from `layer` where given and else from `planned`.
firt_status firt_check_layer(const firt_problem *problem, const firt_layer *planned, const firt_layer *layer,
                             firt_operands *operands);

// Checks or allocates `out` and `lse` of operands that are otherwise complete. What it allocated is the
// caller's to release, even after a failure.
firt_status firt_check_results(const firt_problem *problem, firt_operands *operands, firt_stream *stream);

#endif
