// The GPU side of a plan: its kernels, and the batches that it loads for them.
#include <math.h>
#include <stdlib.h>

#include "attention/scheduler/block_mask.h"
#include "base/error.h"
#include "core/core.h"
#include "jit/module.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

static firt_small_divisor divisor(int value) {
  int shift = 0;
  while ((INT64_C(1) << shift) < value) shift++;
  return (firt_small_divisor){value, shift, (unsigned)firt_divide_up(INT64_C(1) << (31 + shift), value)};
}

static firt_attention_params fixed_params(const firt_gpu_plan *plan, int index) {
  const firt_problem *problem = &plan->problem;
  const firt_workspace *workspace = &plan->workspace;
  const firt_pass *pass = &plan->passes.each[index];
  char *memory = workspace->memory->data;
  char *partials = workspace->temporary ? workspace->temporary->data : memory + workspace->partials[0];
  return (firt_attention_params){
      .tables = (int *)memory,
      .page_ids = (int *)memory,
      .mask = {.data = memory + workspace->mask,
               .begin = memory + workspace->mask,
               .end = memory + workspace->mask + workspace->mask_bytes,
               .key = 1,
               .requests = 1,
               .q_len = 1,
               .kv_len = 1,
               .is_flat = true},
      .last_word = (unsigned)firt_min(workspace->bytes / (int64_t)sizeof(int32_t) - 1, INT32_MAX),
      .mailbox = plan->mailbox,
      .planned = (firt_mod_value *)(memory + workspace->values),
      .partials = partials + (workspace->partials[index] - workspace->partials[0]),
      .partial_rows = pass->partial_rows,
      .group = divisor(firt_group(problem)),
      .page = divisor(problem->page ? problem->page : 1),
      .chunk = divisor(firt_given_or(firt_window_of(problem).chunk, 1)),
      .q_heads = problem->q_heads,
      .window_left = problem->window_left,
      .window_right = problem->window_right,
      .soft_cap = (float)(problem->options.soft_cap * M_LOG2E),
      .lse_unit = FIRT_HAS(problem, NATURAL_LOG) ? (float)M_LN2 : 1,
      .out_is_f32 = problem->out_dtype == FIRT_F32,
      .read_once = pass->scheduler.reads_once,
      .device_updates = FIRT_HAS(problem, DEVICE_UPDATES),
  };
}

static firt_status choose(firt_gpu_plan *plan, const firt_bounds *bounds, const firt_batch *batch) {
  FIRT_TRY(firt_device_lookup(plan->problem.device, &plan->device));
  FIRT_TRY(firt_choose_passes(&plan->problem, bounds, plan->device, &plan->passes));
  FIRT_TRY(firt_schedule_init(&plan->schedule, bounds, &plan->passes));
  FIRT_TRY(firt_schedule_batch(&plan->schedule, &plan->passes, batch, NULL, NULL));
  const firt_schedule_size *size =
      bounds->fixed && !FIRT_HAS(&plan->problem, MASK_MOD) ? &plan->schedule.size : &plan->schedule.limit;
  return firt_workspace_lay_out(&plan->workspace, &plan->problem, bounds, &plan->passes, size);
}

firt_status firt_gpu_plan_create(const firt_problem *problem, const firt_bounds *bounds,
                                 const firt_batch *batch, firt_gpu_plan **created) {
  firt_gpu_plan *plan = calloc(1, sizeof *plan);
  if (!plan) return firt_fail(FIRT_OUT_OF_MEMORY, "out of host memory for a plan");
  plan->problem = *problem;
  plan->bounds = *bounds;
  firt_status status = choose(plan, bounds, batch);
  if (status == FIRT_OK)
    *created = plan;
  else
    firt_gpu_plan_destroy(plan);
  return status;
}

// Stubs: the sources that the JIT compiles, each a configuration, some #includes, and the user's mods

static firt_text new_source(const firt_problem *problem) {
  size_t capacity = 4096 + firt_mods_size(problem->mods);
  char *data = malloc(capacity);
  if (!data) firt_set_error("out of host memory for a kernel's source");
  return firt_text_start(data, data ? capacity : 0);
}

// The arguments of Part in kernels/attention/common/encoding.cuh.
static void define_parts(firt_text *source, char name, const firt_kv_encoding *e) {
  firt_text_add(source, "#define %c_PART %s, %d", name, firt_kv_type(e->dtype), e->channels);
  if (e->block) firt_text_add(source, ", %s, %d", firt_kv_type(e->scale_dtype), e->block);
  firt_text_add(source, "\n#define %c_TAIL %s, %d\n", name, firt_kv_type(e->tail_dtype), e->tail);
}

typedef struct macro {
  const char *name;
  int value;
} macro;

// The start of a stub: the macros that hold for all its passes, and the code that they share.
static firt_text describe_problem(const firt_problem *problem, int passes, int blocks_per_sm) {
  firt_kv_format format = problem->options.kv_format;
  firt_dtype out = problem->out_dtype == FIRT_F32 ? firt_wide_dtype(problem) : problem->out_dtype;
  const macro numbers[] = {{"PASSES", passes},
                           {"BLOCKS_PER_SM", blocks_per_sm},
                           {"DIM", problem->dim},
                           {"V_DIM", problem->v_dim},
                           {"PAGED", problem->page > 0},
                           {"MLA", problem->mla},
                           {"KV_STEP", problem->kv_step},
                           {"INDEX_BLOCK", problem->index_block},
                           {"ALL_SLOTS", problem->all_slots},
                           {"SCALE_TENSORS", problem->scale_tensors},
                           {"PACKED", firt_is_packed(format)},
                           {"KV_ALIGNMENT", firt_kv_alignment(format, problem->page)}};
  firt_text source = new_source(problem);
  firt_text_add(&source, "#define Q_FORMAT %s\n#define OUT_FORMAT %s\n#define BIAS_TYPE %s\n",
                firt_dtype_name(problem->q_dtype), firt_dtype_name(out),
                firt_element_type(firt_bias_operand(problem)));
  define_parts(&source, 'K', &problem->k);
  define_parts(&source, 'V', &problem->v);
  for (int i = 0; i < FIRT_COUNT(numbers); i++)
    firt_text_add(&source, "#define %s %d\n", numbers[i].name, numbers[i].value);
  for (int i = 0; i < FIRT_FIELD_COUNT; i++)
    if (firt_fields[i].macro)
      firt_text_add(&source, "#define %s %d\n", firt_fields[i].id, (int)(problem->fields >> i & 1));
  firt_text_add(&source, "#include \"attention/common/base.cuh\"\n");
  return source;
}

// Includes `folder`'s `file` under a tiling's macros.
static void add_tiled(firt_text *source, const firt_problem *problem, const firt_tiling *t,
                      const char *folder, const char *file) {
  const macro numbers[] = {
      {"SEGMENTS", t->segments},   {"LISTS_TILES", t->lists_tiles}, {"TILE_Q", t->tile_q},
      {"TILE_KV", t->tile_kv},     {"STAGES", t->stages},           {"TEAMS", t->teams},
      {"DEPTH", t->depth},         {"BOX_KEYS", t->box_keys},       {"EIGHT_ROWS", t->eight_rows},
      {"SHARED_BYTES", t->shared}, {"CONVERTS", t->converts},       {"LANDINGS", t->landings}};
  const char *walk = FIRT_HAS(problem, GATHERS)                      ? "GatherWalk"
                     : FIRT_HAS(problem, MASK_MOD) || t->lists_tiles ? "BlockMaskWalk"
                                                                     : "RangeWalk";
  firt_text_add(source,
                "using QkFormat = format::%s;\nusing PFormat = format::%s;\nusing Walk = struct %s;\n",
                firt_dtype_name(t->qk), firt_dtype_name(t->p), walk);
  for (int i = 0; i < FIRT_COUNT(numbers); i++)
    firt_text_add(source, "#define %s %d\n", numbers[i].name, numbers[i].value);
  firt_text_add(source, "#include \"attention/%s/%s\"\n", folder, file);
  for (int i = 0; i < FIRT_COUNT(numbers); i++) firt_text_add(source, "#undef %s\n", numbers[i].name);
}

char *firt_attention_stub(const firt_problem *problem, const firt_passes *passes) {
  firt_text source = describe_problem(problem, passes->count, passes->each[0].tiling.blocks_per_sm);
  for (int i = 0; i < passes->count; i++) {
    const firt_tiling *tiling = &passes->each[i].tiling;
    firt_text_add(&source, "namespace %s_pass {\n", i ? "second" : "first");
    add_tiled(&source, problem, tiling, tiling->family->name, "kernel.cuh");
    firt_text_add(&source, "}\n");
  }
  firt_text_add(&source, "#include \"attention/entry.cuh\"\n");
  firt_mods_write(problem->mods, true, &source);
  return source.data;
}

// Of all of a pass, only the rules of visibility and the keys in a tile matter here, so many passes share a
// kernel.
static char *tile_lists_stub(const firt_problem *problem, const firt_tiling *t) {
  const firt_kv_encoding any = {.dtype = FIRT_BF16};
  const firt_problem rules = {.q_dtype = FIRT_BF16,
                              .out_dtype = FIRT_BF16,
                              .bias_dtype = problem->bias_dtype,
                              .k = any,
                              .v = any,
                              .kv_step = problem->kv_step,
                              .index_block = 1,
                              .fields =
                                  problem->fields & (FIRT_BIT(MASK) | FIRT_BIT(BIAS) | FIRT_BIT(Q_START) |
                                                     FIRT_BIT(KV_SKIP) | FIRT_BIT(ATTENTION_CHUNK))};
  const firt_tiling tiling = {.qk = FIRT_BF16, .p = FIRT_BF16, .tile_kv = t->tile_kv, .lists_tiles = true};
  firt_text source = describe_problem(&rules, 1, 1);
  add_tiled(&source, &rules, &tiling, "scheduler", "tile_lists.cuh");
  return source.data;
}

static char *block_mask_stub(const firt_problem *problem) {
  firt_text source = new_source(problem);
  firt_text_add(&source, "#include \"attention/scheduler/block_mask.cuh\"\n");
  firt_mods_write(problem->mods, false, &source);
  return source.data;
}

// Takes over `stub`. `passes` is NULL for a kernel that is of no family.
static firt_status compile(const firt_gpu_plan *plan, char *stub, const char *name, const firt_passes *passes,
                           firt_kernel **kernel) {
  if (!stub) return FIRT_OUT_OF_MEMORY;
  firt_status status =
      firt_kernel_get_fresh(plan->problem.device, stub, name, passes ? passes->shared : 0,
                            passes && passes->each[0].tiling.family->stays_optimised, kernel);
  free(stub);
  return status;
}

firt_status firt_gpu_plan_compile(firt_gpu_plan *plan) {
  const firt_problem *problem = &plan->problem;
  int64_t generation = firt_jit_generation();
  if (FIRT_HAS(problem, MASK_MOD))
    FIRT_TRY(compile(plan, block_mask_stub(problem), "block_mask", NULL, &plan->block_mask));
  FIRT_TRY(
      compile(plan, firt_attention_stub(problem, &plan->passes), "attention", &plan->passes, &plan->kernel));
  for (int i = 0; i < plan->passes.count; i++) {
    const firt_tiling *tiling = &plan->passes.each[i].tiling;
    if (tiling->lists_tiles)
      FIRT_TRY(compile(plan, tile_lists_stub(problem, tiling), "tile_lists", NULL, &plan->listers[i]));
  }
  if (FIRT_HAS(problem, DEVICE_UPDATES))
    FIRT_TRY(firt_kernel_get_fresh(problem->device, "#include \"attention/scheduler/update.cuh\"\n", "update",
                                   (plan->passes.blocks + 1) * FIRT_UPDATE_BYTES_PER_BLOCK, false,
                                   &plan->updater));
  plan->generation = generation;
  return FIRT_OK;
}

firt_status firt_gpu_plan_start(firt_gpu_plan *plan, const firt_batch *batch, firt_tensor *lent,
                                firt_stream *stream) {
  const firt_problem *problem = &plan->problem;
  if (FIRT_HAS(problem, MASK_MOD))
    FIRT_TRY(firt_refuse_capture(
        stream, "the stream is capturing, but planning with mask_mod waits for the GPU; plan first, "
                "and capture the run"));
  FIRT_TRY(plan->bounds.fixed && !lent && firt_stream_is_capturing(stream)
               ? firt_workspace_acquire_apart(&plan->workspace, problem->device, stream)
               : firt_workspace_acquire(&plan->workspace, problem->device, lent, stream));
  if (plan->workspace.mask_bytes > (batch->mask ? firt_tensor_count(batch->mask) : 0))
    FIRT_TRY(firt_workspace_clear_mask(&plan->workspace, stream));
  FIRT_TRY(firt_mailbox(problem->device, &plan->mailbox));
  FIRT_TRY(firt_gpu_plan_compile(plan));
  for (int i = 0; i < plan->passes.count; i++) plan->params[i] = fixed_params(plan, i);
  if (plan->block_mask) return firt_gpu_plan_update(plan, batch, stream);
  return firt_workspace_load(&plan->workspace, problem, batch, &plan->schedule, stream);
}

// The block mask of a mask_mod: for each work tile, the tiles of keys in which the mod shows anything

enum { PROBE_BYTES = sizeof(firt_item) + sizeof(firt_position) }; // all the items come first

typedef struct block_mask_job {
  const firt_gpu_plan *plan;
  const firt_batch *batch;
  firt_stream *stream;
  int64_t next_list; // in entries of the tables
} block_mask_job;

// A tile's work tiles are listed together, and share the list of the first unless the mod tells heads apart.
static bool has_own_list(const block_mask_job *context, const firt_work_tile *tile) {
  return tile->first_head == 0 || context->plan->problem.mods->mask_by_head;
}

static firt_status evaluate(const block_mask_job *context, const firt_scheduler *scheduler,
                            firt_tensor *on_gpu, firt_item *probes, int count) {
  const firt_workspace *workspace = &context->plan->workspace;
  size_t bytes = (size_t)count * sizeof *probes;
  firt_position *positions = (firt_position *)(probes + count);
  for (int i = 0; i < count; i++) positions[i] = context->batch->requests[probes[i].request].at;
  firt_block_mask_params params = {.tiles = (firt_item *)on_gpu->data,
                                   .positions = (firt_position *)(on_gpu->data + bytes),
                                   .tables = (int *)workspace->memory->data,
                                   .planned = (firt_mod_value *)(workspace->memory->data + workspace->values),
                                   .mask = context->batch->mask ? context->plan->params[0].mask.data : NULL,
                                   .mailbox = context->plan->mailbox,
                                   .group = scheduler->group,
                                   .tile_kv = scheduler->tile_kv,
                                   .window = scheduler->window,
                                   .by_head = context->plan->problem.mods->mask_by_head};
  const firt_use uses[] = {{on_gpu, true}, {workspace->memory, true}};
  firt_launch launch = {.grid = (unsigned)count, .block = FIRT_BLOCK_MASK_THREADS};
  FIRT_TRY(firt_upload(on_gpu, probes, (size_t)count * PROBE_BYTES, context->stream));
  FIRT_TRY(firt_queue_uses(context->stream, uses, 2));
  FIRT_TRY(firt_kernel_launch(context->plan->block_mask, &launch, &params, context->stream));
  return firt_download(probes, on_gpu, bytes, context->stream);
}

static firt_status probe(block_mask_job *context, const firt_scheduler *scheduler, firt_listed_tile *tiles,
                         int count, firt_item *probes) {
  int probed = 0;
  for (int i = 0; i < count; i++) {
    firt_work_tile tile = tiles[i].tile;
    if (!has_own_list(context, &tile)) continue;
    tile.list = (unsigned)context->next_list;
    context->next_list += firt_divide_up(firt_keys(&tile), scheduler->tile_kv);
    probes[probed++] = firt_take_split(&context->batch->requests[tile.request], &tile, firt_keys(&tile));
  }
  firt_tensor *on_gpu = NULL;
  int64_t bytes = (int64_t)probed * PROBE_BYTES;
  FIRT_TRY(firt_tensor_create(context->plan->problem.device, FIRT_U8, 1, &bytes, context->stream, &on_gpu));
  firt_status status = evaluate(context, scheduler, on_gpu, probes, probed);
  firt_tensor_release(on_gpu);
  return status;
}

// A firt_tile_filter. It waits for the GPU.
static firt_status apply_block_mask(void *context, const firt_scheduler *scheduler, firt_listed_tile *tiles,
                                    int count) {
  if (count == 0) return FIRT_OK;
  firt_item *probes = calloc((size_t)count, PROBE_BYTES);
  if (!probes) return firt_fail(FIRT_OUT_OF_MEMORY, "out of host memory for mask_mod's tiles");
  firt_status status = probe(context, scheduler, tiles, count, probes);
  for (int i = 0, probed = 0; status == FIRT_OK && i < count; i++) {
    firt_work_tile *tile = &tiles[i].tile;
    if (i > 0 && has_own_list(context, tile)) probed++;
    tile->list = probes[probed].list;
    tile->first_key = 0;
    tile->end_key = probes[probed].end_key;
  }
  free(probes);
  return status;
}

// Loading

static firt_status load_sparse(firt_gpu_plan *plan, const firt_batch *batch, firt_stream *stream) {
  block_mask_job context = {plan, batch, stream, plan->workspace.lists / (int64_t)sizeof(int32_t)};
  FIRT_TRY(firt_workspace_load_params(&plan->workspace, plan->problem.mods, batch->params, stream));
  FIRT_TRY(firt_workspace_load_mask(&plan->workspace, batch->mask, stream));
  FIRT_TRY(firt_schedule_batch(&plan->schedule, &plan->passes, batch, apply_block_mask, &context));
  firt_batch rest = *batch;
  rest.mask = NULL;
  return firt_workspace_load(&plan->workspace, &plan->problem, &rest, &plan->schedule, stream);
}

static firt_status load(firt_gpu_plan *plan, const firt_batch *batch, firt_stream *stream) {
  if (plan->block_mask) return load_sparse(plan, batch, stream);
  if (!plan->workspace.staging)
    FIRT_TRY(firt_schedule_batch(&plan->schedule, &plan->passes, batch, NULL, NULL));
  return firt_workspace_load(&plan->workspace, &plan->problem, batch, &plan->schedule, stream);
}

firt_status firt_gpu_plan_stage(void *gpu_plan, firt_batch *batch) {
  firt_gpu_plan *plan = gpu_plan;
  FIRT_TRY(firt_schedule_batch(&plan->schedule, &plan->passes, batch, NULL, NULL));
  return firt_workspace_stage(&plan->workspace, &plan->problem, batch, &plan->schedule, &batch->pages);
}

void firt_gpu_plan_unstage(firt_gpu_plan *plan, const firt_batch *loaded) {
  if (plan->workspace.staging) firt_staging_discard(plan->workspace.staging);
  plan->workspace.staging = NULL;
  firt_schedule_batch(&plan->schedule, &plan->passes, loaded, NULL, NULL);
}

// Zeros are a batch with no work, so a graph that still runs an invalidated plan gives empty rows.
static void blank(const firt_gpu_plan *plan, firt_stream *stream) {
  size_t items = (size_t)plan->passes.blocks;
  firt_memset(plan->workspace.memory, &(char){0}, 1, sizeof(firt_tables_header) + items * sizeof(firt_item),
              stream);
}

firt_status firt_gpu_plan_update(firt_gpu_plan *plan, const firt_batch *batch, firt_stream *stream) {
  // One entry to the context serves all the driver's calls.
  firt_status status = FIRT_ON_DEVICE(plan->problem.device, load(plan, batch, stream));
  if (plan->workspace.invalidated) blank(plan, stream);
  return status;
}

static firt_status queue_update(firt_gpu_plan *plan, const firt_tables *tables, firt_update_params update,
                                firt_stream *stream) {
  const firt_passes *passes = &plan->passes;
  const firt_schedule_size *limit = &plan->schedule.limit;
  const firt_capacity *capacity = &plan->bounds.capacity;
  char *memory = plan->workspace.memory->data;
  update.page = plan->problem.page;
  update.q_len = (int)capacity->q_len;
  update.kv_len = (int)capacity->kv_len;
  update.pages_each = update.page ? (int)firt_divide_up(update.kv_len, update.page) : 0;
  int64_t slot = passes->blocks, merge = firt_first_merge(limit);
  for (int i = 0; i < passes->count; i++) {
    update.scheduler[i] = update.streaming[i] = passes->each[i].scheduler;
    update.streaming[i].reads_once = true;
    update.first_slots[i] = (int)slot, update.first_merges[i] = (int)merge;
    slot += firt_work_tile_limit(&update.scheduler[i], capacity) + passes->each[i].splits;
    merge += passes->each[i].splits / 2;
  }
  update.passes = passes->count;
  update.sms = passes->blocks / passes->each[0].tiling.blocks_per_sm;
  update.header = (firt_tables_header *)memory;
  update.pages = (int)firt_first_page(limit);
  update.has_q_start = FIRT_HAS(&plan->problem, Q_START);
  update.shares_lengths = firt_has_mask_or_bias(&plan->problem);
  update.kv_tokens = plan->bounds.kv_tokens;
  update.packs = update.requests * capacity->kv_len > update.kv_tokens;
  int after_ids =
      update.pages + (update.packs ? (int)plan->bounds.pages : update.requests * update.pages_each);
  update.positions = firt_has_positions(&plan->problem) ? after_ids : 0;
  update.ranges = (int)firt_first_range(&plan->problem, after_ids, update.requests);
  update.mailbox = plan->mailbox;
  update.records = (firt_request_record *)(memory + plan->workspace.records);
  update.tilings = (long long *)(update.records + capacity->requests * passes->count);
  update.lengths = update.tilings + capacity->requests * passes->count;

  FIRT_TRY(firt_workspace_load_mask(&plan->workspace, tables->mask, stream));
  firt_use uses[FIRT_TABLES + 1] = {{plan->workspace.memory, true}};
  for (int i = 0; i < FIRT_TABLES; i++) // a constant stays on the host
    uses[i + 1].tensor = update.tables[i].data ? firt_list_tables(tables).tensors[i] : NULL;
  FIRT_TRY(firt_queue_uses(stream, uses, FIRT_TABLES + 1));
  int64_t warps = update.requests * firt_max(1, firt_divide_up(update.pages_each, FIRT_UPDATE_IDS_PER_WARP));
  int64_t checkers = firt_min(firt_divide_up(warps * 32, FIRT_UPDATE_THREADS), passes->sms - passes->count);
  firt_launch launch = {.grid = (unsigned)(passes->count + firt_max(1, checkers)),
                        .block = FIRT_UPDATE_THREADS,
                        .pdl = !FIRT_HAS(&plan->problem, NO_PDL)};
  FIRT_TRY(firt_kernel_launch(plan->updater, &launch, &update, stream));
  plan->workspace.invalidated = false;
  return FIRT_OK;
}

firt_status firt_gpu_plan_update_on_device(firt_gpu_plan *plan, const firt_tables *tables,
                                           firt_update_params update, firt_stream *stream) {
  bool was_invalidated = plan->workspace.invalidated, capturing = false;
  if (stream) FIRT_TRY(firt_stream_ask_capturing(stream, &capturing));
  plan->run_capture = 0;
  firt_status status = queue_update(plan, tables, update, stream);
  if (capturing)
    plan->workspace.invalidated = was_invalidated; // nothing has run, and the graph may never do so
  else if (plan->workspace.invalidated)
    blank(plan, stream);
  return status;
}

firt_status firt_gpu_plan_refusal(firt_gpu_plan *plan, firt_stream *stream, firt_async_error *refusal) {
  firt_tables_header header;
  FIRT_TRY(firt_check_handle("workspace", plan->workspace.memory, FIRT_TENSOR));
  FIRT_TRY(firt_download(&header, plan->workspace.memory, sizeof header, stream));
  *refusal = header.refusal;
  return FIRT_OK;
}

void firt_gpu_plan_destroy(firt_gpu_plan *plan) {
  firt_schedule_free(&plan->schedule);
  firt_workspace_release(&plan->workspace);
  free(plan);
}
