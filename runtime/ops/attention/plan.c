// Attention's entry points. A plan holds a checked problem and its current batch, and hands each run to the
// reference or to the GPU side.
#include <inttypes.h>
#include <pthread.h>

#include "core/error.h"
#include "core/queue.h"
#include "core/tensor.h"
#include "ops/attention/capacity.h"
#include "ops/attention/check.h"
#include "ops/attention/dense.h"
#include "ops/attention/gpu.h"
#include "ops/attention/reference.h"
#include "ops/attention/tables.h"

struct firt_plan {
  firt_object object;
  firt_problem problem;
  firt_layer layer; // as planned, with its tensors retained
  firt_bounds bounds;
  pthread_mutex_t mutex; // guards the rest; recursive, since a CPU run takes it whether called or replayed
  firt_table_limits limits;
  firt_owned_batch current, spare; // an update reads into the spare one, so a failure changes nothing
  bool whole;                      // the current batch came from q's and k's sizes, not from tables
  firt_tensor *mask;               // on the CPU, the current batch's own copy
  firt_gpu_plan *gpu;              // NULL on the CPU
};

static void destroy(firt_object *object) {
  firt_plan *plan = (firt_plan *)object;
  if (plan->gpu) firt_gpu_plan_destroy(plan->gpu);
  firt_release(plan->layer.sinks);
  firt_release(plan->layer.alibi_slopes);
  firt_tensor_release(plan->mask);
  firt_batch_free(&plan->current);
  firt_batch_free(&plan->spare);
  pthread_mutex_destroy(&plan->mutex);
}

static firt_status check_stream(const firt_plan *plan, const firt_stream *stream) {
  firt_device device = plan->problem.device;
  if (device == FIRT_CPU || (stream && firt_stream_device(stream) == device)) return FIRT_OK;
  return firt_refuse("stream is %s%s, but q is on %s", stream ? "on " : "missing",
                     stream ? firt_device_name(firt_stream_device(stream)) : "", firt_device_name(device));
}

// Planning

static firt_status snapshot_mask(firt_plan *plan, firt_batch *batch, firt_stream *stream) {
  if (!batch->mask) return FIRT_OK;
  // A captured one-off call reads its mask at each replay, like any other input. A plan reads it now.
  if (!plan->bounds.fixed && batch->mask->layout.device == FIRT_CPU) stream = NULL;
  FIRT_TRY(firt_dense_copy(batch->mask, FIRT_CPU, stream, &batch->mask));
  firt_tensor_release(plan->mask);
  plan->mask = batch->mask;
  return FIRT_OK;
}

// Makes the spare batch the current one.
static firt_status load_batch(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  firt_owned_batch *next = &plan->spare;
  if (plan->problem.device == FIRT_CPU) {
    FIRT_TRY(snapshot_mask(plan, &next->batch, stream));
  } else {
    FIRT_TRY(plan->gpu
                 ? firt_gpu_plan_update(plan->gpu, &next->batch, stream)
                 : firt_gpu_plan_create(&plan->problem, &plan->bounds, &next->batch, stream, &plan->gpu));
    next->batch.mask = NULL; // it was only borrowed
  }
  firt_owned_batch previous = plan->current;
  plan->current = *next;
  plan->spare = previous;
  plan->whole = !firt_tables_have_lengths(tables);
  return FIRT_OK;
}

static firt_status load_first_batch(firt_plan *plan, int64_t q_rows, int64_t kv_size,
                                    const firt_attention_options *options, bool fixed, firt_stream *stream) {
  FIRT_TRY(check_stream(plan, stream));
  plan->limits = (firt_table_limits){.page = plan->problem.page,
                                     .q = {q_rows, "q"},
                                     .kv = {kv_size, plan->problem.page ? "the cache" : "k"}};
  FIRT_TRY(firt_read_tables(options->tables, &plan->limits, stream, &plan->spare));
  FIRT_TRY(firt_choose_bounds(&plan->problem, &options->capacity, &plan->spare.needs, q_rows, &plan->bounds));
  if (fixed) {
    plan->bounds = plan->spare.needs;
    plan->bounds.capacity.q_tokens = q_rows;
    plan->bounds.fixed = true;
  }
  plan->limits.bounds = &plan->bounds;
  if (firt_tables_have_lengths(options->tables))
    plan->limits.q.size = FIRT_MAX_LENGTH; // each run brings its q
  return load_batch(plan, options->tables, stream);
}

static firt_plan *new_plan(const firt_problem *problem, const firt_layer *layer) {
  firt_plan *plan = firt_object_new(FIRT_PLAN, sizeof *plan, destroy);
  if (!plan) return NULL;
  plan->problem = *problem;
  plan->layer = *layer;
  firt_retain(layer->sinks);
  firt_retain(layer->alibi_slopes);
  pthread_mutexattr_t recursive;
  pthread_mutexattr_init(&recursive);
  pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
  pthread_mutex_init(&plan->mutex, &recursive);
  pthread_mutexattr_destroy(&recursive);
  return plan;
}

static firt_status create(firt_tensor *q, firt_tensor *k, firt_tensor *v, const firt_attention_options *given,
                          bool fixed, firt_stream *stream, firt_plan **created) {
  firt_attention_options options;
  firt_tables tables;
  firt_layer layer;
  FIRT_TRY(firt_read_options("options", given, &options, sizeof options));
  FIRT_TRY(firt_read_options("tables", options.tables, &tables, sizeof tables));
  FIRT_TRY(firt_read_options("layer", options.layer, &layer, sizeof layer));
  options.tables = &tables;
  options.layer = &layer;
  firt_problem problem;
  FIRT_TRY(firt_check_problem(q, k, v, &options, &problem));

  firt_plan *plan = new_plan(&problem, &layer);
  if (!plan) return FIRT_OUT_OF_MEMORY;
  firt_status status =
      load_first_batch(plan, q->layout.shape[0], k->layout.shape[0], &options, fixed, stream);
  if (status == FIRT_OK)
    *created = plan;
  else
    firt_release(plan);
  return status;
}

firt_status firt_plan_create(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                             const firt_attention_options *options, firt_stream *stream, firt_plan **plan) {
  FIRT_REQUIRE(plan);
  return create(q, k, v, options, false, stream, plan);
}

static firt_status update(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  if (!plan->problem.page && !plan->whole && !tables->kv_indptr)
    return firt_refuse("kv_indptr is missing, but the plan is for ragged KV, which needs it at each update");
  if (plan->problem.has_mask && !tables->mask)
    return firt_refuse("mask is missing, but a plan that was made with one needs one at each update");
  if (!plan->problem.has_mask && tables->mask)
    return firt_refuse("mask is given, but the plan was made without one; give it there too");
  FIRT_TRY(firt_read_tables(tables, &plan->limits, stream, &plan->spare));
  return load_batch(plan, tables, stream);
}

firt_status firt_plan_update(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  FIRT_REQUIRE(plan);
  FIRT_TRY(check_stream(plan, stream));
  if (firt_stream_is_capturing(stream))
    return firt_refuse("the stream is capturing, but an update cannot be captured; update between replays");
  firt_tables read;
  FIRT_TRY(firt_read_options("tables", tables, &read, sizeof read));
  pthread_mutex_lock(&plan->mutex);
  firt_status status = update(plan, &read, stream);
  pthread_mutex_unlock(&plan->mutex);
  return status;
}

// Running

static firt_status check_reach(firt_plan *plan, int64_t q_rows, int64_t kv_size) {
  const firt_batch *batch = &plan->current.batch;
  if (plan->whole && (q_rows != batch->q_end || kv_size != batch->requests[0].kv_len))
    return firt_refuse("q and k have %" PRId64 " and %" PRId64
                       " tokens, but a plan with no tables is for exactly %d and %d",
                       q_rows, kv_size, batch->q_end, batch->requests[0].kv_len);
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

static firt_status run(firt_plan *plan, firt_operands *operands, firt_stream *stream) {
  int64_t q_rows = operands->q->layout.shape[0], kv_size = operands->k->layout.shape[0];
  FIRT_TRY(check_reach(plan, q_rows, kv_size));
  FIRT_TRY(firt_check_results(&plan->problem, operands, stream));
  FIRT_TRY(queue_run(plan, operands, stream));
  if (firt_stream_is_capturing(stream)) confine(&plan->limits, q_rows, kv_size);
  return FIRT_OK;
}

firt_status firt_plan_run(firt_plan *plan, firt_tensor *q, firt_tensor *k, firt_tensor *v,
                          const firt_layer *layer, firt_stream *stream, firt_tensor **out,
                          firt_tensor **lse) {
  FIRT_REQUIRE(plan);
  FIRT_REQUIRE(out);
  FIRT_REQUIRE(lse);
  firt_layer read;
  firt_operands operands = {.q = q, .k = k, .v = v, .out = *out, .lse = *lse};
  FIRT_TRY(firt_read_options("layer", layer, &read, sizeof read));
  FIRT_TRY(firt_check_inputs(&plan->problem, q, k, v));
  FIRT_TRY(firt_check_layer(&plan->problem, &plan->layer, &read, &operands));
  FIRT_TRY(check_stream(plan, stream));

  pthread_mutex_lock(&plan->mutex);
  firt_status status = run(plan, &operands, stream);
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

firt_status firt_attention(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                           const firt_attention_options *options, firt_stream *stream, firt_tensor **out,
                           firt_tensor **lse) {
  firt_plan *plan = NULL;
  FIRT_TRY(create(q, k, v, options, true, stream, &plan));
  firt_status status = firt_plan_run(plan, q, k, v, NULL, stream, out, lse);
  firt_release(plan);
  return status;
}

// The handle

firt_device firt_plan_device(const firt_plan *plan) { return plan ? plan->problem.device : FIRT_CPU; }

firt_status firt_plan_describe(const firt_plan *plan, firt_plan_info *info) {
  FIRT_REQUIRE(plan);
  firt_plan_info whole = {.capacity = plan->bounds.capacity, .kernels = "float64 reference"};
  if (plan->gpu) firt_gpu_plan_describe(plan->gpu, &whole);
  return firt_write_info("info", &whole, info, sizeof whole);
}

void firt_plan_release(firt_plan *plan) { firt_release(plan); }
