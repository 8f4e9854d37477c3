// Runs a plan, by the reference or on its GPU.
#include <inttypes.h>

#include "core/error.h"
#include "core/queue.h"
#include "core/tensor.h"
#include "ops/attention/check.h"
#include "ops/attention/dense.h"
#include "ops/attention/plan.h"
#include "ops/attention/reference.h"

static firt_status check_reach(firt_plan *plan, int64_t q_rows, int64_t kv_size) {
  const firt_batch *batch = &plan->current.batch;
  if (plan->whole && (q_rows != batch->q_end || kv_size != batch->requests[0].kv_len))
    return firt_refuse("q and k have %" PRId64 " and %" PRId64
                       " tokens, but a plan with no tables is for exactly %d and %d",
                       q_rows, kv_size, batch->q_end, batch->requests[0].kv_len);
  if (q_rows < plan->unseen_q_rows || kv_size < plan->unseen_kv_size)
    return firt_refuse("q and k have sizes of %" PRId64 " and %" PRId64
                       ", but tables on the device may reach %" PRId64 " and %" PRId64
                       ": the plan's capacity.q_tokens and its k",
                       q_rows, kv_size, plan->unseen_q_rows, plan->unseen_kv_size);
  if (plan->unseen_q_rows && !plan->update_captured) return FIRT_OK; // the host's batch is no longer current
  if (q_rows < batch->q_end)
    return firt_refuse("q has %" PRId64 " rows, but the plan's tables need %d", q_rows, batch->q_end);
  if (kv_size >= plan->limits.kv.size || kv_size >= firt_batch_reach(&plan->current)) return FIRT_OK;
  return firt_refuse("k has %" PRId64 " %s, but the plan's tables need %" PRId64, kv_size,
                     plan->problem.page ? "pages" : "tokens", firt_batch_reach(&plan->current));
}

// A graph keeps the tensors that it captured, so no later tables may reach past them.
static void confine(firt_table_limits *limits, int64_t q_rows, int64_t kv_size) {
  if (q_rows < limits->q.size) limits->q = (firt_extent){q_rows, "the q of a captured run"};
  if (kv_size < limits->kv.size) limits->kv = (firt_extent){kv_size, "the k of a captured run"};
}

typedef struct host_run {
  firt_plan *plan;
  firt_operands operands;
} host_run;

static firt_status run_reference(const void *arguments) {
  const host_run *run = arguments;
  firt_plan *plan = run->plan;
  pthread_mutex_lock(&plan->mutex);
  firt_status status = firt_attention_reference(&plan->problem, &plan->current.batch, &run->operands);
  pthread_mutex_unlock(&plan->mutex);
  return status;
}

static firt_status queue_run(firt_plan *plan, const firt_operands *o, firt_stream *stream) {
  if (o->q->layout.shape[0] == 0) return FIRT_OK;
  if (plan->gpu) return firt_run_any_layout(plan->gpu, &plan->problem, o, stream);
  host_run run = {plan, *o};
  void *objects[] = {plan, o->q, o->k, o->v, o->out, o->lse, o->sinks, o->alibi_slopes};
  return firt_queue_host_op(stream, run_reference, &run, sizeof run, objects,
                            sizeof objects / sizeof *objects);
}

static firt_status run(firt_plan *plan, const firt_layer *layer, firt_operands *operands,
                       firt_stream *stream) {
  int64_t q_rows = operands->q->layout.shape[0], kv_size = operands->k->layout.shape[0];
  FIRT_TRY(check_reach(plan, q_rows, kv_size));
  FIRT_TRY(firt_check_results(&plan->problem, operands, stream));
  firt_param_values params;
  firt_operands complete = *operands;
  FIRT_TRY(firt_mods_read(plan->problem.mods, layer->params, layer->param_count, false, &params));
  if (plan->problem.mods) complete.params = &params;
  FIRT_TRY(queue_run(plan, &complete, stream));
  if (q_rows && firt_stream_was_capturing(stream)) confine(&plan->limits, q_rows, kv_size);
  return FIRT_OK;
}

firt_status firt_plan_run(firt_plan *plan, firt_tensor *q, firt_tensor *k, firt_tensor *v,
                          const firt_layer *layer, firt_stream *stream, firt_tensor **out,
                          firt_tensor **lse) {
  FIRT_TRY(firt_check_plan(plan, stream));
  FIRT_REQUIRE(out);
  FIRT_REQUIRE(lse);
  firt_layer read;
  firt_operands operands = {.q = q, .k = k, .v = v, .out = *out, .lse = *lse};
  FIRT_TRY(firt_read_options("layer", layer, &read, sizeof read));
  FIRT_TRY(firt_check_inputs(&plan->problem, q, k, v));
  FIRT_TRY(firt_check_layer(&plan->problem, &plan->layer, &read, &operands));

  pthread_mutex_lock(&plan->mutex);
  firt_status status = run(plan, &read, &operands, stream);
  pthread_mutex_unlock(&plan->mutex);
  if (status == FIRT_OK) {
    *out = operands.out;
    *lse = operands.lse;
  } else {
    if (!*out) firt_tensor_release(operands.out);
    if (!*lse) firt_tensor_release(operands.lse);
  }
  return status;
}
