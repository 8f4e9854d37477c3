// The public calls of attention: making a plan, running it, and giving it new tables.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "core/core.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

// Batches

static firt_status check_plan(const firt_plan *plan, const firt_stream *stream) {
  FIRT_TRY(firt_check_handle("plan", plan, FIRT_PLAN));
  return firt_check_stream(stream, plan->problem.device);
}

// Refuses rows of q that tables without qo_indptr could never use, unless the capacity asked for such rows.
static firt_status check_plan_rows(const firt_plan *plan, bool row_each, firt_extent q) {
  if (!row_each || q.size <= plan->bounds.capacity.requests + plan->bounds.spare_rows) return FIRT_OK;
  return firt_check_spare_rows(q, plan->bounds.capacity.requests,
                               ", or capacity.q_tokens if they are padding");
}

static firt_status check_scores(const firt_plan *plan, const firt_layer *layer, const firt_batch *batch) {
  return firt_check_scores(
      layer, (firt_scores_shape){batch->count, plan->problem.q_heads, batch->q_len, batch->kv_len});
}

static firt_status snapshot_mask(firt_plan *plan, firt_batch *batch, firt_stream *stream) {
  if (!batch->mask) return FIRT_OK;
  // A captured one-off call reads its mask at each replay, like any other input. A plan reads it now.
  if (!plan->bounds.fixed && batch->mask->layout.device == FIRT_CPU) stream = NULL;
  FIRT_TRY(firt_dense_copy(batch->mask, FIRT_CPU, stream, &batch->mask));
  firt_tensor_release(plan->mask);
  plan->mask = batch->mask;
  return FIRT_OK;
}

// The spare batch, as a GPU is to load it.
static firt_batch batch_to_load(firt_plan *plan, const firt_param_values *params) {
  firt_batch batch = plan->spare.batch;
  batch.params = params;
  bool host_checks_each_run = !FIRT_HAS(&plan->problem, DEVICE_UPDATES) && !plan->smaller_kv_captured;
  if (host_checks_each_run) batch.kv_reach = 0;
  return batch;
}

// Makes the spare batch, which was read from `tables`, the current one. On a GPU it is already loaded.
static firt_status adopt_batch(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  firt_owned_batch *next = &plan->spare;
  if (plan->gpu)
    next->batch.mask = NULL, next->batch.pages = NULL; // they were only borrowed, or may have been
  else
    FIRT_TRY(snapshot_mask(plan, &next->batch, stream));
  firt_owned_batch previous = plan->current;
  plan->current = *next;
  plan->spare = previous;
  plan->whole = !firt_tables_have_lengths(tables);
  plan->row_each = firt_tables_have_row_each(tables);
  plan->refusal[0] = '\0';
  return FIRT_OK;
}

// Planning

static void destroy(firt_object *object) {
  firt_plan *plan = (firt_plan *)object;
  if (plan->gpu) firt_gpu_plan_destroy(plan->gpu);
  firt_workspace_release(&plan->unused);
  firt_mods_destroy(plan->problem.mods);
  firt_inputs held;
  firt_list_inputs(&(firt_operands){.layer = plan->layer}, &held);
  for (int i = 0; i < held.count; i++) firt_release(held.each[i].tensor);
  for (int i = 0; i < FIRT_COUNT(plan->companions); i++) firt_release(plan->companions[i]);
  firt_tensor_release(plan->mask);
  firt_batch_free(&plan->current);
  firt_batch_free(&plan->spare);
  pthread_mutex_destroy(&plan->mutex);
}

// A scale for each request may have spare rows only for later batches, or else it is likely a mistake.
static firt_status check_first_scales(const firt_layer *layer, int64_t requests, int64_t capacity) {
  for (const firt_field *field = firt_fields; field->owner == FIRT_OWNER_LAYER; field++) {
    const firt_tensor *scale = field->type == FIRT_TYPE_SCALE ? FIRT_SCALE_TENSOR(layer, field) : NULL;
    int64_t rows = scale && scale->layout.dims == 2 ? scale->layout.shape[0] : requests;
    if (rows < requests || rows > capacity)
      return firt_refuse("%s has %" PRId64 " rows, but the batch has %" PRId64 " requests", field->name, rows,
                         requests);
  }
  return FIRT_OK;
}

static bool has_heads(const firt_tensor *tensor) { return tensor && firt_view_broadcast(tensor).head; }

// A mask that the first batch has not kept as one of its tables goes with the layer, as bias does.
static firt_status settle_mask(firt_plan *plan, firt_tensor *mask, firt_stream *stream) {
  firt_problem *problem = &plan->problem;
  problem->flat_mask = plan->spare.batch.mask;
  if (mask && !problem->flat_mask) {
    if (mask->layout.device == problem->device)
      plan->layer.mask = firt_retain(mask);
    else
      FIRT_TRY(firt_dense_copy(mask, problem->device, stream, &plan->layer.mask));
  }
  problem->hides_by_head = has_heads(plan->layer.mask) || has_heads(plan->layer.bias);
  return check_scores(plan, &plan->layer, &plan->spare.batch);
}

static firt_status read_first_batch(firt_plan *plan, int64_t q_rows, int64_t kv_size,
                                    const firt_attention_options *options, bool fixed, firt_stream *stream) {
  FIRT_TRY(check_plan(plan, stream));
  plan->limits = (firt_table_limits){.page = firt_table_page(&plan->problem),
                                     .window = firt_window_of(&plan->problem),
                                     .takes_lists = true,
                                     .q = {q_rows, "q"},
                                     .kv = {kv_size, plan->problem.page ? "the cache" : "k"}};
  firt_tensor *mask = options->tables->mask;
  FIRT_TRY(firt_check_optional("mask", mask, FIRT_TENSOR));
  firt_table_limits first = plan->limits;
  first.mask_heads = plan->problem.q_heads;
  first.mask_in_place = fixed && mask && mask->layout.device == plan->problem.device && !options->mask_mod;
  FIRT_TRY(firt_read_tables(options->tables, &first, stream, &plan->spare));
  FIRT_TRY(settle_mask(plan, mask, stream));
  FIRT_TRY(firt_choose_bounds(&plan->problem, &plan->spare.needs, q_rows, &plan->bounds));
  FIRT_TRY(check_first_scales(options->layer, plan->spare.batch.count, plan->bounds.capacity.requests));
  if (fixed && !options->capacity.q_tokens) plan->bounds.spare_rows = 0; // no later batch could fill them
  FIRT_TRY(check_plan_rows(plan, firt_tables_have_row_each(options->tables), plan->limits.q));
  if (fixed) {
    plan->bounds = plan->spare.needs;
    plan->bounds.spare_rows = q_rows;
    plan->bounds.capacity.q_tokens = q_rows;
    plan->bounds.fixed = true;
  }
  plan->limits.bounds = &plan->bounds;
  if (firt_tables_have_lengths(options->tables))
    plan->limits.q.size = FIRT_MAX_LENGTH; // each run brings its q
  if (firt_tables_have_lengths(options->tables) && kv_size == 0)
    plan->limits.kv.size = INT32_MAX; // k only stood in for the caches of the runs, which are checked there
  if (plan->problem.device == FIRT_CPU) return FIRT_OK;
  if (!options->config) FIRT_TRY(firt_plan_from_tuning(plan));
  if (plan->tuned) return FIRT_OK;
  return firt_gpu_plan_create(&plan->problem, &plan->bounds, &plan->spare.batch, &plan->gpu);
}

static firt_plan *new_plan(const firt_problem *problem, const firt_layer *layer) {
  firt_plan *plan = firt_object_new(FIRT_PLAN, sizeof *plan, destroy);
  if (!plan) return NULL;
  plan->object.epoch = firt_epoch_of(problem->device);
  plan->problem = *problem;
  plan->layer = *layer;
  plan->layer.params = NULL; // the mods keep them
  plan->layer.param_count = 0;
  firt_inputs held;
  firt_list_inputs(&(firt_operands){.layer = *layer}, &held);
  for (int i = 0; i < held.count; i++) firt_retain(held.each[i].tensor);
  pthread_mutexattr_t recursive;
  pthread_mutexattr_init(&recursive);
  pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
  pthread_mutex_init(&plan->mutex, &recursive);
  pthread_mutexattr_destroy(&recursive);
  return plan;
}

static firt_status start(firt_plan *plan, const firt_attention_options *options,
                         const firt_param_values *params, firt_stream *stream) {
  firt_batch batch = batch_to_load(plan, params);
  if (plan->gpu) FIRT_TRY(firt_gpu_plan_start(plan->gpu, &batch, options->workspace, stream));
  if (!plan->gpu && options->workspace)
    FIRT_TRY(firt_workspace_claim_unused(&plan->unused, options->workspace));
  return adopt_batch(plan, options->tables, stream);
}

typedef enum purpose { TO_KEEP, FOR_PREFIXES, TO_RUN_ONCE, TO_MEASURE } purpose;

static firt_status create(firt_tensor *q, firt_tensor *k, firt_tensor *v, const firt_attention_options *given,
                          purpose why, firt_stream *stream, firt_plan **created) {
  FIRT_MARK("plan");
  firt_attention_options options;
  firt_tables tables;
  firt_layer layer;
  FIRT_TRY(firt_read_options("options", given, &options, sizeof options));
  FIRT_TRY(firt_read_options("tables", options.tables, &tables, sizeof tables));
  FIRT_TRY(firt_read_options("layer", options.layer, &layer, sizeof layer));
  options.tables = &tables;
  options.layer = &layer;
  int green_sms = firt_stream_sms(stream);
  if (green_sms && (!options.sms || options.sms > green_sms)) options.sms = green_sms;
  options.device_updates &= why != TO_RUN_ONCE;
  FIRT_TRY(firt_check_optional("workspace", options.workspace, FIRT_TENSOR));
  firt_problem problem;
  FIRT_TRY(firt_check_problem(q, k, v, &options, &problem));
  problem.is_of_prefixes = why == FOR_PREFIXES;

  firt_plan *plan = new_plan(&problem, &layer);
  if (!plan) return FIRT_OUT_OF_MEMORY;
  plan->companions[0] = layer.q_rope ? q : NULL;
  plan->companions[1] = layer.k_rope || layer.k_block_scales ? k : NULL;
  plan->companions[2] = layer.v_block_scales ? v : NULL;
  for (int i = 0; i < FIRT_COUNT(plan->companions); i++) firt_retain(plan->companions[i]);
  firt_param_values params = {0};
  firt_status status = firt_mods_create(&options, problem.device, &plan->problem.mods, &params);
  if (status == FIRT_OK)
    status = read_first_batch(plan, q->layout.shape[0], firt_kv_size(&problem, k), &options,
                              why == TO_RUN_ONCE, stream);
  if (status == FIRT_OK && why != TO_MEASURE) status = start(plan, &options, &params, stream);
  if (status == FIRT_OK)
    *created = plan;
  else
    firt_plan_release(plan);
  return status;
}

firt_status firt_plan_create(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                             const firt_attention_options *options, firt_stream *stream, firt_plan **plan) {
  FIRT_REQUIRE(plan);
  return create(q, k, v, options, TO_KEEP, stream, plan);
}

firt_status firt_plan_prefixes(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                               const firt_attention_options *options, firt_stream *stream, firt_plan **plan) {
  return create(q, k, v, options, FOR_PREFIXES, stream, plan);
}

firt_status firt_plan_workspace_size(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                                     const firt_attention_options *options, firt_stream *stream,
                                     int64_t *bytes) {
  FIRT_REQUIRE(bytes);
  firt_plan *plan = NULL;
  firt_plan_info info = {.size = sizeof info};
  FIRT_TRY(create(q, k, v, options, TO_MEASURE, stream, &plan));
  firt_status status = firt_plan_describe(plan, &info);
  firt_plan_release(plan);
  *bytes = info.workspace;
  return status;
}

firt_status firt_attention(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                           const firt_attention_options *options, firt_stream *stream, firt_tensor **out,
                           firt_tensor **lse) {
  firt_plan *plan = NULL;
  FIRT_TRY(create(q, k, v, options, TO_RUN_ONCE, stream, &plan));
  firt_status status = firt_plan_run(plan, q, k, v, NULL, stream, out, lse);
  firt_plan_release(plan);
  return status;
}

// The handle

firt_device firt_plan_device(const firt_plan *plan) {
  return firt_is_handle(plan, FIRT_PLAN) ? plan->problem.device : FIRT_CPU;
}

static void describe_kernels(const firt_gpu_plan *gpu, firt_plan_info *info) {
  info->workspace = gpu->workspace.bytes;
  firt_text text = firt_text_start(info->kernels, sizeof info->kernels);
  for (int i = 0; i < gpu->passes.count; i++) {
    const firt_tiling *t = &gpu->passes.each[i].tiling;
    firt_text_add(&text, "%s%s: tile_q %d, tile_kv %d, stages %d, teams %d, blocks %d", i ? "; " : "",
                  t->family->name, t->tile_q, t->tile_kv, t->stages, t->teams, t->blocks_per_sm);
  }
}

firt_status firt_plan_describe(const firt_plan *plan, firt_plan_info *info) {
  FIRT_TRY(firt_check_handle("plan", plan, FIRT_PLAN));
  firt_plan_info whole = {.capacity = plan->bounds.capacity,
                          .kernels = "float64 reference",
                          .kv_tokens = plan->bounds.own_kv_tokens ? plan->bounds.kv_tokens : 0,
                          .mask_entries = plan->bounds.limits_mask ? plan->bounds.mask_bytes : 0,
                          .kv_step = plan->problem.kv_step};
  if (plan->gpu) describe_kernels(plan->gpu, &whole);
  return firt_write_info("info", &whole, info, sizeof whole);
}

void firt_plan_release(firt_plan *plan) { firt_release_handle(plan, FIRT_PLAN); }

// Runs

static firt_status check_kv_size(firt_plan *plan, int64_t kv_size) {
  if (kv_size >= plan->limits.kv.size || kv_size >= plan->current.batch.kv_reach) return FIRT_OK;
  return firt_refuse("k has %" PRId64 " %s, but the plan's tables need %" PRId64, kv_size,
                     plan->problem.page ? "pages" : "tokens", plan->current.batch.kv_reach);
}

static firt_status check_batch_fits(firt_plan *plan, const firt_operands *o) {
  int64_t q_rows = o->q->layout.shape[0], kv_size = firt_kv_size(&plan->problem, o->k);
  if (firt_scale_rows(&o->layer) < plan->current.batch.count)
    return firt_refuse("q_scale, k_scale or v_scale has %" PRId64 " rows, but the plan's tables need %d",
                       firt_scale_rows(&o->layer), plan->current.batch.count);
  FIRT_TRY(check_scores(plan, &o->layer, &plan->current.batch));
  if (q_rows >= plan->current.batch.q_end) return check_kv_size(plan, kv_size);
  return firt_refuse("q has %" PRId64 " rows, but the plan's tables need %d", q_rows,
                     plan->current.batch.q_end);
}

// Where the host cannot know the batch that a run will meet, the run itself checks that it fits.
static firt_status check_sizes(firt_plan *plan, const firt_operands *o, const firt_stream *stream) {
  int64_t q_rows = o->q->layout.shape[0], kv_size = firt_kv_size(&plan->problem, o->k);
  const firt_batch *batch = &plan->current.batch;
  if (plan->whole && (q_rows != batch->q_end || kv_size != batch->requests[0].kv_len))
    return firt_refuse("q and k have %" PRId64 " and %" PRId64
                       " tokens, but a plan with no tables is for exactly %d and %d",
                       q_rows, kv_size, batch->q_end, batch->requests[0].kv_len);
  FIRT_TRY(check_plan_rows(plan, plan->row_each, (firt_extent){q_rows, "q"}));
  if (plan->updated_on_device) return FIRT_OK;
  bool is_for_other_batch =
      q_rows < batch->q_end || (q_rows > batch->q_end && (o->layer.mask || o->layer.bias));
  if (is_for_other_batch && firt_stream_is_capturing(stream)) return check_kv_size(plan, kv_size);
  return check_batch_fits(plan, o);
}

static void note_capture(firt_plan *plan, const firt_layer *layer, int64_t q_rows, int64_t kv_size) {
  plan->most_captured_rows = firt_max(plan->most_captured_rows, q_rows);
  plan->smaller_kv_captured |= kv_size < plan->limits.kv.size;
  firt_mods_note_capture(plan->problem.mods, layer->params, layer->param_count);
}

typedef struct host_run {
  firt_plan *plan;
  firt_operands operands;
} host_run;

static firt_status run_reference(const void *arguments) {
  const host_run *run = arguments;
  const firt_operands *o = &run->operands;
  firt_plan *plan = run->plan;
  pthread_mutex_lock(&plan->mutex);
  firt_status status = check_batch_fits(plan, o);
  if (status == FIRT_OK) status = firt_attention_reference(&plan->problem, &plan->current.batch, o);
  pthread_mutex_unlock(&plan->mutex);
  return status;
}

static firt_status queue_run(firt_plan *plan, firt_operands *o, firt_stream *stream) {
  if (o->q->layout.shape[0] == 0) return FIRT_OK;
  if (plan->gpu) return firt_gpu_plan_run(plan->gpu, o, !plan->updated_on_device, stream);
  FIRT_TRY(firt_note_write(stream, o->out, true));
  FIRT_TRY(firt_note_write(stream, o->lse, firt_base_of(FIRT_HAS(&plan->problem, NATURAL_LOG))));
  host_run run = {plan, *o};
  void *objects[FIRT_INPUTS + 3] = {plan, o->out, o->lse};
  firt_inputs inputs;
  firt_list_inputs(o, &inputs);
  for (int i = 0; i < inputs.count; i++) objects[i + 3] = inputs.each[i].tensor;
  return firt_queue_host_op(stream, run_reference, &run, sizeof run, objects, FIRT_COUNT(objects));
}

static firt_status run(firt_plan *plan, const firt_layer *layer, firt_operands *operands, bool wants_lse,
                       firt_stream *stream) {
  if (!plan->gpu || !firt_recall_inputs(&plan->gpu->last_run, operands))
    FIRT_TRY(firt_check_run(plan, layer, operands));
  int64_t q_rows = operands->q->layout.shape[0], kv_size = firt_kv_size(&plan->problem, operands->k);
  FIRT_TRY(check_sizes(plan, operands, stream));
  FIRT_TRY(firt_check_results(&plan->problem, operands, wants_lse, stream));
  firt_param_values params;
  FIRT_TRY(firt_mods_read(plan->problem.mods, layer->params, layer->param_count, false, &params));
  operands->params = plan->problem.mods ? &params : NULL;
  firt_status status = queue_run(plan, operands, stream);
  operands->params = NULL;
  FIRT_TRY(status);
  if (q_rows && firt_stream_was_capturing(stream)) note_capture(plan, layer, q_rows, kv_size);
  return FIRT_OK;
}

firt_status firt_plan_run(firt_plan *plan, firt_tensor *q, firt_tensor *k, firt_tensor *v,
                          const firt_layer *layer, firt_stream *stream, firt_tensor **out,
                          firt_tensor **lse) {
  FIRT_TRY(check_plan(plan, stream));
  FIRT_REQUIRE(out);
  firt_layer read;
  firt_operands operands; // firt_check_run() sets the rest
  operands.q = q, operands.k = k, operands.v = v, operands.out = *out, operands.lse = lse ? *lse : NULL;
  operands.given = &read, operands.repeats = 0;
  FIRT_TRY(firt_read_options("layer", layer, &read, sizeof read));

  pthread_mutex_lock(&plan->mutex);
  firt_status status = run(plan, &read, &operands, lse != NULL, stream);
  pthread_mutex_unlock(&plan->mutex);
  if (status == FIRT_OK) {
    *out = operands.out;
    if (lse) *lse = operands.lse;
  } else {
    if (!*out) firt_tensor_release(operands.out);
    if (lse && !*lse) firt_tensor_release(operands.lse);
  }
  return status;
}

// Makes `*tensor` a view of [tokens, heads, D], if it has four dimensions. Work on a GPU holds only storage,
// so there the view is `local` and no object. Otherwise it is `*made`.
static firt_status fold(const char *name, firt_tensor **tensor, firt_tensor *local, firt_tensor **made) {
  FIRT_TRY(firt_check_optional(name, *tensor, FIRT_TENSOR));
  if (!*tensor || (*tensor)->layout.dims != 4) return FIRT_OK;
  const firt_layout *from = &(*tensor)->layout;
  const int64_t *shape = from->shape, *strides = from->strides;
  if (shape[0] > 1 && shape[1] > 1 && strides[0] != shape[1] * strides[1])
    return firt_refuse("%s is %s, but its batch and length cannot be seen as one dimension", name,
                       FIRT_SHAPE(from));
  local->object = (firt_object){FIRT_TENSOR, .held = true, .references = 1, .epoch = (*tensor)->object.epoch};
  local->storage = (*tensor)->storage;
  local->data = (*tensor)->data;
  local->layout = (firt_layout){from->device,
                                from->dtype,
                                3,
                                {shape[0] * shape[1], shape[2], shape[3]},
                                {strides[shape[1] > 1], strides[2], strides[3]}};
  if (from->device == FIRT_CPU) FIRT_TRY(firt_tensor_alias(*tensor, 0, &local->layout, made));
  *tensor = *made ? *made : local;
  return FIRT_OK;
}

firt_status firt_plan_run_batched(firt_plan *plan, firt_tensor *q, firt_tensor *k, firt_tensor *v,
                                  const firt_layer *layer, firt_stream *stream, firt_tensor *out,
                                  firt_tensor *lse) {
  FIRT_TRY(firt_check_handle("plan", plan, FIRT_PLAN));
  FIRT_REQUIRE(out);
  firt_tensor local[4], *made[4] = {0};
  firt_status status = fold("q", &q, &local[0], &made[0]);
  if (status == FIRT_OK) status = fold("out", &out, &local[1], &made[1]);
  if (status == FIRT_OK && !plan->problem.page) status = fold("k", &k, &local[2], &made[2]);
  if (status == FIRT_OK && !plan->problem.page) status = fold("v", &v, &local[3], &made[3]);
  if (status == FIRT_OK) status = firt_plan_run(plan, q, k, v, layer, stream, &out, lse ? &lse : NULL);
  for (int i = 0; i < FIRT_COUNT(made); i++)
    if (made[i]) firt_tensor_release(made[i]);
  return status;
}

// Updates by the host

static firt_status check_form(const firt_plan *plan, const firt_tables *tables) {
  if (plan->problem.all_slots && firt_tables_have_requests(tables))
    return firt_refuse(
        "the tables have requests, but the plan was made for pages with none; give them there too");
  if (!plan->problem.page && !plan->whole && !tables->kv_indptr)
    return firt_refuse("kv_indptr is missing, but the plan is for ragged KV, which needs it at each update");
  if (tables->mask && plan->layer.mask)
    return firt_refuse(
        "mask is given, but the planned one broadcasts, and so is no table; give it to each run");
  for (int i = plan->layer.mask ? FIRT_FIELD_Q_START : FIRT_FIELD_MASK; i <= FIRT_FIELD_KV_SKIP; i++) {
    bool was_planned = plan->problem.fields >> i & 1,
         is_given = FIRT_MEMBER(firt_tensor *const, tables, &firt_fields[i]);
    if (was_planned && !is_given)
      return firt_refuse("%s is missing, but a plan that was made with one needs one at each update",
                         firt_fields[i].name);
    if (is_given && !was_planned)
      return firt_refuse("%s is given, but the plan was made without one; give it there too",
                         firt_fields[i].name);
  }
  return check_plan_rows(plan, firt_tables_have_row_each(tables),
                         (firt_extent){plan->most_captured_rows, "the q of a captured run"});
}

firt_status firt_plan_read_batch(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  FIRT_TRY(check_form(plan, tables));
  return firt_read_tables(tables, &plan->limits, stream, &plan->spare);
}

firt_status firt_plan_swap_batches(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  firt_param_values params;
  FIRT_TRY(firt_mods_read(plan->problem.mods, tables->params, tables->param_count, true, &params));
  firt_batch batch = batch_to_load(plan, &params);
  if (plan->gpu) FIRT_TRY(firt_gpu_plan_update(plan->gpu, &batch, stream));
  firt_mods_keep(plan->problem.mods, &params);
  FIRT_TRY(adopt_batch(plan, tables, stream));
  plan->updated_on_device = plan->update_captured;
  return FIRT_OK;
}

// Copying the page ids is much of an update, so they go straight to the memory that is sent. That needs the
// schedule, which a refused batch then gives back. A mask_mod's schedule needs the GPU.
static firt_status update(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  firt_gpu_plan *gpu = plan->gpu && !plan->gpu->block_mask ? plan->gpu : NULL;
  plan->limits.place_ids = gpu ? firt_gpu_plan_stage : NULL, plan->limits.context = gpu;
  firt_status status = firt_plan_read_batch(plan, tables, stream);
  plan->limits.place_ids = NULL;
  if (status == FIRT_OK) status = firt_plan_swap_batches(plan, tables, stream);
  if (status != FIRT_OK && gpu) firt_gpu_plan_unstage(gpu, &plan->current.batch);
  return status;
}

typedef firt_status updater(firt_plan *plan, const firt_tables *tables, firt_stream *stream);

static firt_status update_locked(updater *how, firt_plan *plan, const firt_tables *tables,
                                 firt_stream *stream) {
  firt_tables read;
  FIRT_TRY(firt_read_options("tables", tables, &read, sizeof read));
  pthread_mutex_lock(&plan->mutex);
  firt_status status = how(plan, &read, stream);
  pthread_mutex_unlock(&plan->mutex);
  return status;
}

firt_status firt_plan_update(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  FIRT_TRY(check_plan(plan, stream));
  FIRT_TRY(firt_refuse_capture(
      stream, "the stream is capturing, but this update cannot be captured; update between replays, "
              "or on the device"));
  return update_locked(update, plan, tables, stream);
}

// Updates on the device

typedef struct host_update {
  firt_plan *plan;
  firt_tables tables;
} host_update;

// The CPU is the device here, so bad tables empty the batch, and fail the next sync or read.
static firt_status update_on_cpu(const void *arguments) {
  const host_update *op = arguments;
  firt_plan *plan = op->plan;
  pthread_mutex_lock(&plan->mutex);
  firt_table_limits limits = plan->limits;
  limits.loose_mask = true;
  firt_status status = firt_read_tables(&op->tables, &limits, NULL, &plan->spare);
  if (status == FIRT_OK) status = adopt_batch(plan, &op->tables, NULL);
  if (status == FIRT_BAD_ARGUMENT) {
    firt_batch *batch = &plan->current.batch;
    batch->count = batch->q_begin = batch->q_end = 0;
    batch->q_len = batch->kv_len = FIRT_ANY_LENGTH;
    batch->page_count = batch->kv_reach = 0;
    firt_set_error("in an update on the device, %s", firt_last_error());
    firt_post_last_error();
    snprintf(plan->refusal, sizeof plan->refusal, "%s", firt_last_error());
    status = FIRT_OK;
  }
  pthread_mutex_unlock(&plan->mutex);
  return status;
}

static firt_status queue_on_cpu(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  host_update op = {plan, *tables};
  void *objects[FIRT_TABLES + 2] = {plan};
  for (int i = 0; i <= FIRT_TABLES; i++) objects[i + 1] = firt_list_tables(tables).tensors[i];
  return firt_queue_host_op(stream, update_on_cpu, &op, sizeof op, objects, FIRT_TABLES + 2);
}

static firt_status update_on_device(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  if (!FIRT_HAS(&plan->problem, DEVICE_UPDATES))
    return firt_refuse("the plan was made without device_updates, which an update on the device needs");
  if (!firt_tables_have_lengths(tables))
    return firt_refuse("an update on the device needs kv_indptr or kv_lens");
  if (tables->param_count)
    return firt_refuse("params cannot change in an update on the device; give them to the run");
  FIRT_TRY(check_form(plan, tables));
  firt_update_params located = {0};
  FIRT_TRY(firt_locate_tables(tables, &plan->limits, plan->problem.device, &located));
  FIRT_TRY(plan->gpu ? firt_gpu_plan_update_on_device(plan->gpu, tables, located, stream)
                     : queue_on_cpu(plan, tables, stream));
  plan->updated_on_device = true;
  plan->update_captured |= firt_stream_is_capturing(stream);
  plan->row_each = !tables->qo_indptr;
  plan->whole = false;
  return FIRT_OK;
}

firt_status firt_plan_update_on_device(firt_plan *plan, const firt_tables *tables, firt_stream *stream) {
  FIRT_TRY(check_plan(plan, stream));
  return update_locked(update_on_device, plan, tables, stream);
}

static firt_status check(firt_plan *plan, const firt_tables *none, firt_stream *stream) {
  (void)none; // it only shares the updates' lock
  firt_async_error refusal = {0};
  if (plan->gpu) FIRT_TRY(firt_gpu_plan_refusal(plan->gpu, stream, &refusal));
  FIRT_TRY(firt_raise_async_error(plan->problem.device));
  if (refusal.state != FIRT_NO_ERROR) return firt_refuse_with(&refusal);
  return plan->refusal[0] ? firt_refuse("%s", plan->refusal) : FIRT_OK;
}

firt_status firt_plan_check(firt_plan *plan, firt_stream *stream) {
  FIRT_TRY(check_plan(plan, stream));
  FIRT_TRY(firt_refuse_capture(stream, "the stream is capturing, but a check has to wait for the device"));
  return update_locked(check, plan, NULL, stream);
}
