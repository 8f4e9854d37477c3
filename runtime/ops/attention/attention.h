// What the files of attention share. A call goes through them in this order:
//
//   check.c, cache.c, mods.c    arguments become a problem
//   tables.c, broadcast.c       tables of any form become a batch, which bias and mask must fit
//   capacity.c                  bounds the batches that may follow
//   heuristics.c                chooses one or two passes; mma.c and wgmma.c describe the families
//   scheduler.c                 cuts the batch into work items, and balances them over the SMs
//   gpu.c, workspace.c          compile the kernels, and load the items
//   operands.c                  checks a run's tensors against the problem, unless last_run.c knows them
//   launch.c or reference.c     run; copies.c first copies what the kernels cannot address
//
// plan.c has the public calls, and tuning.c those for a tuner. cascade.c joins two plans.
#ifndef FIRT_OPS_ATTENTION_H
#define FIRT_OPS_ATTENTION_H

#include <pthread.h>

#include "base/text.h"
#include "core/core.h"
#include "ops/attention/cache.h"
#include "ops/attention/fields.h"
#include "ops/attention/tables.h"
#include "ops/op.h"

#define FIRT_MAX_DIM 576
#define FIRT_MAX_V_DIM 512
#define FIRT_NARROW_DIM 256  // the most channels that one warp's registers hold
#define FIRT_MAX_SPLITS 1024 // of one range of keys

// The problem: all that planning fixes

// What planning fixes of a mod's param.
typedef struct firt_param_kind {
  char name[48];
  firt_dtype dtype; // of a tensor; 0 for a number
  int dims;
  bool is_integer, in_mask;
  bool captured; // a graph holds its planned value
} firt_param_kind;

// A value for each param, and the tensor that it points into.
typedef struct firt_param_values {
  firt_mod_value values[FIRT_MAX_PARAMS];
  firt_tensor *tensors[FIRT_MAX_PARAMS];
} firt_param_values;

typedef struct firt_mods {
  firt_device device;
  char *score, *mask; // either may be NULL
  bool mask_by_head;
  int count;
  firt_param_kind kinds[FIRT_MAX_PARAMS];
  firt_param_values planned; // it retains the tensors of score_mod alone: the workspace copies mask_mod's
} firt_mods;

typedef struct firt_problem {
  firt_device device;
  firt_dtype q_dtype, out_dtype, bias_dtype;
  firt_kv_encoding k, v;
  int q_heads, kv_heads, dim, v_dim; // `dim` includes k_rope
  int page;                          // tokens in a page; 0 if KV is not paged
  bool mla;                          // a latent cache: V is K's first channels, and is loaded with it
  int window_left, window_right;     // FIRT_MAX_LENGTH if off; causal is a right window of 0
  int kv_step;
  int index_block, places; // with indices: the keys that an entry names, and that a query's entries do
  bool all_slots;          // with indices, pages came with no tables: their slots are one request's keys
  bool scale_tensors;      // a run may give q_scale, k_scale and v_scale as tensors
  bool is_of_prefixes;     // the plan is a cascade's second
  bool flat_mask;          // the mask is one of the tables, which the plan copies
  bool hides_by_head;      // the planned bias or mask differs from head to head
  uint64_t fields;         // a FIRT_BIT for each row of fields.h whose member is not zero
  firt_attention_options options; // for its numbers; its pointers last only while planning
  firt_config config;
  firt_mods *mods; // the plan's, or NULL
} firt_problem;

_Static_assert(FIRT_FIELD_COUNT <= 64, "a problem's fields are one word");
#define FIRT_BIT(id) (UINT64_C(1) << FIRT_FIELD_##id)
#define FIRT_HAS(problem, id) (((problem)->fields & FIRT_BIT(id)) != 0)

// The query heads that share a KV head, as in GQA.
static inline int firt_group(const firt_problem *problem) { return problem->q_heads / problem->kv_heads; }

// The most rows that read the same keys, and the most keys that they walk over. With indices, a query's keys
// are its own.
static inline int64_t firt_sharing_rows(const firt_problem *problem, const firt_capacity *capacity) {
  return (FIRT_HAS(problem, GATHERS) ? 1 : firt_max(1, capacity->q_len)) * firt_group(problem);
}
static inline int64_t firt_most_keys(const firt_problem *problem, const firt_capacity *capacity) {
  return FIRT_HAS(problem, GATHERS) ? problem->places : capacity->kv_len;
}

// No two positions are so far apart that a chunk longer than FIRT_MAX_LENGTH would differ from it.
static inline firt_window firt_window_of(const firt_problem *problem) {
  return (firt_window){problem->window_left, problem->window_right,
                       (int)firt_min(problem->options.attention_chunk, FIRT_MAX_LENGTH), problem->kv_step};
}

// Whether the tables hold a firt_position for each request.
static inline bool firt_has_positions(const firt_problem *problem) {
  return FIRT_HAS(problem, Q_START) || FIRT_HAS(problem, KV_SKIP);
}

// What tables count k's first dimension in: pages of so many tokens, or with 0 tokens.
static inline int firt_table_page(const firt_problem *problem) {
  return problem->all_slots ? 0 : problem->page;
}
static inline int64_t firt_kv_size(const firt_problem *problem, const firt_tensor *k) {
  return k->layout.shape[0] * (problem->all_slots ? problem->page : 1);
}

// Whether a tensor may hide any key.
static inline bool firt_has_mask_or_bias(const firt_problem *problem) {
  return FIRT_HAS(problem, MASK) || FIRT_HAS(problem, BIAS);
}

static inline bool firt_hides_keys(const firt_problem *problem) {
  return firt_has_mask_or_bias(problem) || FIRT_HAS(problem, MASK_MOD);
}

// What the kernels read a bias or sinks as. Rarer dtypes are copied to that.
static inline firt_dtype firt_float_operand(firt_dtype dtype) {
  return dtype == FIRT_F16 || dtype == FIRT_BF16 ? dtype : FIRT_F32;
}
static inline firt_dtype firt_bias_operand(const firt_problem *problem) {
  return firt_float_operand(problem->bias_dtype);
}

// Which of k's and v's dimensions count heads and tokens.
static inline int firt_kv_head_dim(const firt_problem *problem) {
  return problem->page && !FIRT_HAS(problem, HEADS_FIRST) ? 2 : 1;
}
static inline int firt_kv_token_dim(const firt_problem *problem) {
  return problem->page ? 3 - firt_kv_head_dim(problem) : 0;
}

// The warps that share 16 rows in decode, each with part of their channels.
static inline int firt_depth(const firt_problem *problem) {
  if (problem->dim <= FIRT_NARROW_DIM && problem->v_dim <= FIRT_NARROW_DIM) return 1;
  return problem->dim + 2 * problem->v_dim <= 4 * FIRT_NARROW_DIM ? 2 : 4;
}

// The most rows that take tiles which are built for decode: those of a short draft, or of one query.
enum { FIRT_FEW_ROWS = 32 }; // with more, wgmma is the quicker family
static inline int firt_decode_rows(const firt_problem *problem) {
  return (int)firt_min(64 / firt_depth(problem), firt_group(problem) > FIRT_FEW_ROWS ? 64 : FIRT_FEW_ROWS);
}

// The 16-bit type that goes with the queries.
static inline firt_dtype firt_wide_dtype(const firt_problem *problem) {
  return problem->q_dtype == FIRT_E4M3 ? FIRT_BF16 : problem->q_dtype;
}

// The 16-bit operand that K or V is cheapest to turn into. That is f16 where it holds every value exactly:
// FP8 becomes f16 in one instruction a pair, and bf16 in four.
static inline firt_dtype firt_operand_dtype(const firt_problem *problem, const firt_kv_encoding *e) {
  bool is_exact =
      e->block ? e->dtype == FIRT_E2M1 && e->scale_dtype == FIRT_E4M3 : firt_kv_bits(e->dtype) == 8;
  return is_exact && (!e->tail || firt_kv_bits(e->tail_dtype) == 8) ? FIRT_F16 : firt_wide_dtype(problem);
}

static inline int firt_partial_row_bytes(const firt_problem *problem) {
  return problem->v_dim * (int)sizeof(float) + FIRT_PARTIAL_TAIL_BYTES;
}

// One run's tensors and scalars.
typedef struct firt_operands {
  firt_tensor *q, *k, *v, *out, *lse; // v is NULL in a packed format, and lse if it is not wanted
  firt_kv_view k_view, v_view;
  const firt_layer *given;         // by the run
  firt_layer layer;                // that, over the planned one
  double scale, v_scale;           // with their defaults; `scale` includes the numbers q_scale and k_scale
  const firt_param_values *params; // NULL without mods
  int64_t repeats;                 // the number of the firt_last_run that they are like, or 0
} firt_operands;

// check.c

// `options`, its tables and its layer are all present and whole, as firt_read_options leaves them.
firt_status firt_check_problem(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                               const firt_attention_options *options, firt_problem *problem);

// capacity.c

// Completes the problem's capacity from what the first batch needs, and from the rows of its q.
firt_status firt_choose_bounds(const firt_problem *problem, const firt_bounds *needs, int64_t q_rows,
                               firt_bounds *bounds);

// operands.c

static inline int firt_q_channels(const firt_problem *problem) {
  return FIRT_HAS(problem, K_ROPE) ? problem->k.channels : problem->dim;
}

// What planning and runs both check.
firt_status firt_check_ranks(const firt_tensor *q, firt_tensor *k, firt_tensor *v, firt_kv_format format);
firt_status firt_check_q_rope(const firt_problem *problem, const firt_operands *o);
firt_status firt_check_indices(const firt_problem *problem, const firt_operands *o);
firt_status firt_check_field(const firt_problem *problem, const firt_field *field, const void *owner);
firt_status firt_resolve_scales(const firt_problem *problem, firt_operands *operands);
bool firt_is_set(const firt_field *field, const void *owner);
bool firt_is_latent(const firt_operands *o); // whose k_view is set

// Whether a run's q, k and v can stand in for those of the plan, whatever their first sizes. Sets the rest of
// the operands, but for the results and the params.
firt_status firt_check_run(const firt_plan *plan, const firt_layer *given, firt_operands *operands);
// The layer's indices, which firt_check_run() or firt_check_problem() has passed.
firt_index_list firt_view_indices(const firt_problem *problem, const firt_tensor *indices);
// Sets the views from the tensors.
firt_status firt_view_operands(const firt_problem *problem, firt_operands *operands);

// All the tensors that a run reads, but for its params.
enum { FIRT_INPUTS = 15 };
typedef struct firt_inputs {
  int count;
  firt_named each[FIRT_INPUTS];
} firt_inputs;
void firt_list_inputs(const firt_operands *operands, firt_inputs *inputs);

// The most requests that the layer's scale tensors have entries for.
int64_t firt_scale_rows(const firt_layer *layer);
// Checks or allocates `out`, and `lse` if it is wanted. What it allocated is the caller's to release, even
// after a failure.
firt_status firt_check_results(const firt_problem *problem, firt_operands *operands, bool wants_lse,
                               firt_stream *stream);

// mods.c, whose functions all take NULL for no mods

// Leaves `*mods` NULL if the options have none. `first` gets all the values, with their tensors borrowed.
firt_status firt_mods_create(const firt_attention_options *options, firt_device device, firt_mods **mods,
                             firt_param_values *first);
// The end of the word's first mention in `expression`, or NULL.
const char *firt_mentions(const char *expression, const char *word);
void firt_mods_destroy(firt_mods *mods);
// The planned values, with those of `params` in their place.
firt_status firt_mods_read(const firt_mods *mods, const firt_param *params, int count, bool is_update,
                           firt_param_values *values);
// Makes `values` the planned ones.
void firt_mods_keep(firt_mods *mods, const firt_param_values *values);
// Notes the params whose planned values a captured run holds, which no update may then change.
void firt_mods_note_capture(firt_mods *mods, const firt_param *given, int count);
// Adds the definitions that kernels/attention/common/mods.cuh declares, in at most firt_mods_size() bytes.
void firt_mods_write(const firt_mods *mods, bool with_score, firt_text *source);
size_t firt_mods_size(const firt_mods *mods);

// reference.c

firt_status firt_attention_reference(const firt_problem *problem, const firt_batch *batch,
                                     const firt_operands *operands);

// Kernel families

typedef struct firt_kernel_family firt_kernel_family;

// What the capacity says of the work, as far as a choice of tiles depends on it.
typedef struct firt_workload {
  int64_t rows;  // of the largest request; INT32_MAX for any
  bool is_long;  // rows see thousands of keys
  bool is_small; // the batch has rows for only a tile or two on each SM
  bool is_brief; // a launch takes only microseconds
  bool is_short; // no row sees more than the narrowest tile of keys
} firt_workload;

// The compile-time shape of a pass. kernels/attention/common/work.cuh says what each part means.
typedef struct firt_tiling {
  const firt_kernel_family *family;
  firt_dtype qk, p; // the operands of Q K^T, and of P V
  int tile_q, tile_kv, stages, teams, depth;
  int blocks_per_sm;
  int box_keys;        // copied from one address, as by TMA, which in a page is at a multiple of it; or 0
  int landings;        // stages in which FP8 waits to be converted; 0 if it passes through registers
  int threads, shared; // of a block
  bool converts;       // the loader turns K and V into 16-bit operands; otherwise tiles are as stored
  bool eight_rows;     // no item has more
  bool segments;       // a row may see more than FIRT_SEGMENT_KEYS keys
  bool lists_tiles;    // each run first lists the tiles that its mask and bias show
} firt_tiling;

typedef void firt_config_visitor(void *context, firt_config config);

// All that the rest of the host knows of a family. Its code is kernels/attention/NAME/kernel.cuh.
struct firt_kernel_family {
  firt_family id;
  const char *name;
  double flops_per_clock; // of an SM, as measured on Hopper; it only balances work
  bool decodes;           // it has tiles for the few rows of decode
  bool stays_optimised;   // a debug build would leave nothing of its design
  // Why it cannot take the problem, or NULL.
  const char *(*obstacle)(const firt_problem *problem, const firt_device_info *device);
  // Fills in a tiling, within the problem's config and the device's limits.
  firt_status (*choose)(const firt_problem *problem, const firt_device_info *device, firt_workload workload,
                        firt_tiling *tiling);
  // Visits configs for a tuner to try, of which some may not fit.
  void (*list_configs)(const firt_problem *problem, int64_t rows, firt_config_visitor *visit, void *context);
  // These two may be NULL. One adds to a plan's explanation, and the other to a launch's arguments.
  void (*explain)(const firt_problem *problem, const firt_tiling *tiling, firt_text *text);
  firt_status (*prepare)(const firt_problem *problem, const firt_tiling *tiling,
                         const firt_operands *operands, firt_mapped_params *arguments);
};

#define FIRT_DECLARE_FAMILY(name) extern const firt_kernel_family firt_##name##_family;
FIRT_FAMILIES(FIRT_DECLARE_FAMILY)

static inline int firt_given_or(int given, int64_t otherwise) { return given ? given : (int)otherwise; }

// A row of K or V in shared memory. Its values and its tail are each padded to whole panels of 128 bytes, and
// its scales to words.
static inline int firt_tile_row_bytes(const firt_kv_encoding *e, const firt_tiling *tiling) {
  int64_t values = (int64_t)e->channels * (tiling->converts ? 16 : firt_kv_bits(e->dtype)) / 8;
  int64_t tail = !e->tail ? 0 : (int64_t)e->tail * (tiling->converts ? 2 : firt_dtype_size(e->tail_dtype));
  int64_t scales = tiling->converts ? 0 : firt_kv_scale_bytes(e);
  return (int)((firt_divide_up(values, 128) + firt_divide_up(tail, 128)) * 128 +
               firt_divide_up(scales, 4) * 4);
}

// Of K and V in shared memory, for one key.
static inline int firt_tile_key_bytes(const firt_problem *problem, const firt_tiling *tiling) {
  return firt_tile_row_bytes(&problem->k, tiling) +
         (problem->mla ? 0 : firt_tile_row_bytes(&problem->v, tiling));
}

// heuristics.c, which is pure: it is tested with no GPU

// The part of a kernel that takes requests of some sizes.
typedef struct firt_pass {
  firt_tiling tiling;
  firt_scheduler scheduler;
  int64_t lists, list_length; // with lists_tiles
  int partial_rows;           // the most rows that a split has, all its heads counted
  int64_t splits, partials;   // the most results that merges read, and the room for those
} firt_pass;

// Decode wants small tiles of rows and prefill large ones, so a mixed batch takes two passes.
typedef struct firt_passes {
  int count;
  firt_pass each[2];   // the larger tiles first
  int sms;             // that a launch may use
  int blocks;          // which the passes divide. Each needs one, so on a single SM they take two launches.
  int threads, shared; // of a block
} firt_passes;

extern const firt_kernel_family *const firt_families[]; // the preferred last, and then NULL

firt_status firt_choose_tiling(const firt_problem *problem, const firt_device_info *device,
                               firt_workload workload, firt_tiling *tiling);
firt_status firt_choose_passes(const firt_problem *problem, const firt_bounds *bounds,
                               const firt_device_info *device, firt_passes *passes);

// scheduler.c, which is pure too

typedef struct firt_listed_tile {
  firt_work_tile tile;
  int section; // the work tiles of one section read the same few megabytes
  int rank;    // among equal ones of a request, before their rows
} firt_listed_tile;

typedef struct firt_schedule_size {
  int64_t items, merges;
  int64_t partials[2]; // of each pass
} firt_schedule_size;

typedef struct firt_schedule {
  firt_item *items; // the first item of each block, then all the others
  firt_merge *merges;
  firt_schedule_size size;  // of the last batch
  firt_schedule_size limit; // of any batch within the bounds
  int blocks[2];            // that each pass has in the last batch
  firt_listed_tile *tiles;  // the rest is scratch memory
  int *last_items;
  uint64_t *order, *heap;
} firt_schedule;

// Changes the keys of work tiles as they were listed.
typedef firt_status firt_tile_filter(void *context, const firt_scheduler *scheduler, firt_listed_tile *tiles,
                                     int count);

// The most work tiles that a pass can have.
int64_t firt_work_tile_limit(const firt_scheduler *scheduler, const firt_capacity *capacity);
// Sets the pass's `splits` and `partials`, and its scheduler's `own_partials`.
void firt_limit_splits(firt_pass *pass, const firt_bounds *bounds, int64_t blocks);
firt_status firt_schedule_init(firt_schedule *schedule, const firt_bounds *bounds, const firt_passes *passes);
// For a batch within the bounds. It allocates nothing, and only `filter`, which may be NULL, can fail.
firt_status firt_schedule_batch(firt_schedule *schedule, const firt_passes *passes, const firt_batch *batch,
                                firt_tile_filter *filter, void *context);
void firt_schedule_free(firt_schedule *schedule);

// workspace.c

// A plan's device memory: its tables, its copy of the mask, and room for partial results.
typedef struct firt_workspace {
  firt_tensor *memory;
  firt_tensor *temporary; // the partial results, if they are not in `memory`
  int64_t bytes, mask_bytes;
  int64_t records, mask, partials[2];              // offsets; the tables come first
  int64_t lists, values, tensors[FIRT_MAX_PARAMS]; // likewise, for mask_mod
  int64_t copies, entries[2], classes[2];          // likewise, for each pass that lists its tiles
  int64_t loaded_words, loaded_pages; // of the host's last tables: their ints, and the pages that can be seen
  firt_staging *staging;              // of the next load, if that has begun
  bool is_lent;
  struct firt_workspace *next_lent;
  bool invalidated; // the mask, or mask_mod's params and lists, may be of another batch than the tables
} firt_workspace;

// The indices at which merges and page ids start in the tables. After the ids come, for each request, its
// firt_position with q_start or kv_skip, and then its firt_page_range with pages.
int64_t firt_first_merge(const firt_schedule_size *size);
int64_t firt_first_page(const firt_schedule_size *size);
int64_t firt_first_range(const firt_problem *problem, int64_t first_position, int64_t requests);

// Sets the size and the offsets.
firt_status firt_workspace_lay_out(firt_workspace *workspace, const firt_problem *problem,
                                   const firt_bounds *bounds, const firt_passes *passes,
                                   const firt_schedule_size *size);
// Takes `lent` if it is given, and else allocates.
firt_status firt_workspace_acquire(firt_workspace *workspace, firt_device device, firt_tensor *lent,
                                   firt_stream *stream);
// The same for a call that is captured once: the graph keeps its tables, and reuses its partial results.
firt_status firt_workspace_acquire_apart(firt_workspace *workspace, firt_device device, firt_stream *stream);
// For a plan on the CPU, which needs no workspace, but refuses what a GPU's would.
firt_status firt_workspace_claim_unused(firt_workspace *workspace, firt_tensor *lent);
void firt_workspace_release(firt_workspace *workspace);

// These two invalidate the workspace until tables follow. The first copies the params of mask_mod: every
// number, and the tensors that `params` has.
firt_status firt_workspace_load_params(firt_workspace *workspace, const firt_mods *mods,
                                       const firt_param_values *params, firt_stream *stream);
// Kernels read a mask in vectors that may reach past its end, so room that it does not fill is zeroed once.
firt_status firt_workspace_clear_mask(firt_workspace *workspace, firt_stream *stream);
firt_status firt_workspace_load_mask(firt_workspace *workspace, firt_tensor *mask, firt_stream *stream);
// Begins the next load, whose page ids the caller then writes to `*pages`.
firt_status firt_workspace_stage(firt_workspace *workspace, const firt_problem *problem,
                                 const firt_batch *batch, const firt_schedule *schedule, int32_t **pages);
// Sends a batch and its schedule, in one copy but for the mask.
firt_status firt_workspace_load(firt_workspace *workspace, const firt_problem *problem,
                                const firt_batch *batch, const firt_schedule *schedule, firt_stream *stream);

// last_run.c

typedef struct firt_last_run {
  int64_t number; // from 1; 0 while there is none
  bool v_starts_k;
  firt_layer given;
  firt_layout layouts[5]; // of q, k, v, out and lse
  firt_operands operands; // whose pointers are stale
  firt_attention_params params[2];
} firt_last_run;

// For a run that has copied nothing.
void firt_remember_run(firt_last_run *last, const firt_operands *o, const firt_mapped_params *arguments,
                       int passes);
// Does what firt_check_run() would, if the inputs are like the last run's.
bool firt_recall_inputs(const firt_last_run *last, firt_operands *o);
// Whether the results are too, so that the params can be recalled.
bool firt_repeats_run(const firt_last_run *last, const firt_operands *o);
void firt_recall_params(const firt_last_run *last, int pass, const firt_operands *o,
                        firt_attention_params *p);

// gpu.c and launch.c

typedef struct firt_gpu_plan {
  firt_problem problem;
  const firt_device_info *device;
  firt_bounds bounds;
  firt_passes passes;
  firt_schedule schedule;
  firt_workspace workspace;
  struct firt_kernel *kernel, *listers[2], *updater, *block_mask;
  int64_t generation;              // when their sources were last hashed
  firt_attention_params params[2]; // all that planning fixes; a run fills in the rest
  firt_async_error *mailbox;
  uint64_t run_capture; // the capture that has the last run, unless an update on the device came after; or 0
  firt_last_run last_run;
} firt_gpu_plan;

// The source of a kernel, for the caller to free; NULL, with a message, if memory is short.
char *firt_attention_stub(const firt_problem *problem, const firt_passes *passes);

// Chooses kernels for `bounds`, schedules the first batch, and sizes the workspace. It touches no GPU.
firt_status firt_gpu_plan_create(const firt_problem *problem, const firt_bounds *bounds,
                                 const firt_batch *batch, firt_gpu_plan **created);
// Takes the `lent` workspace or else allocates one, compiles, and loads that same first batch.
firt_status firt_gpu_plan_start(firt_gpu_plan *plan, const firt_batch *batch, firt_tensor *lent,
                                firt_stream *stream);
// Makes the plan's kernels those of the sources as they are now. After a failure it is still out of date.
firt_status firt_gpu_plan_compile(firt_gpu_plan *plan);
// Loads a batch that is within the bounds, its mask included. Keeps nothing of `batch`.
firt_status firt_gpu_plan_update(firt_gpu_plan *plan, const firt_batch *batch, firt_stream *stream);
// The first may come before that, as firt_table_limits.place_ids. If the update fails, the second undoes it.
firt_status firt_gpu_plan_stage(void *gpu_plan, firt_batch *batch);
void firt_gpu_plan_unstage(firt_gpu_plan *plan, const firt_batch *loaded);
// An update from tables on the GPU, which `update` has from firt_locate_tables.
firt_status firt_gpu_plan_update_on_device(firt_gpu_plan *plan, const firt_tables *tables,
                                           firt_update_params update, firt_stream *stream);
// Waits for the updates so far, and gives what the last one refused.
firt_status firt_gpu_plan_refusal(firt_gpu_plan *plan, firt_stream *stream, firt_async_error *refusal);
// Tensors whose strides or alignment the kernels cannot take go through dense copies. Of the operands, only
// the results are valid afterwards. `is_known` says that no update on the device has followed the host's
// last.
firt_status firt_gpu_plan_run(firt_gpu_plan *plan, firt_operands *operands, bool is_known,
                              firt_stream *stream);
void firt_gpu_plan_destroy(firt_gpu_plan *plan);

// copies.c

// What a run has made, to release once its work is queued.
typedef struct firt_copies {
  firt_tensor *each[12];
  int count;
  firt_tensor
      *page_ids; // if the cache's pages have moved: their new ids, each at the old one's index in the tables
  int64_t kv_size; // of the run's own k
} firt_copies;

// Points the operands at copies of the inputs that the kernels cannot address, and at a dense `out`. `made`
// starts with none.
firt_status firt_copy_operands(const firt_gpu_plan *plan, firt_operands *operands, bool is_known,
                               firt_copies *made, firt_stream *stream);

// plan.c and tuning.c

struct firt_plan {
  firt_object object;
  firt_problem problem;
  firt_layer layer;           // as planned, with its tensors retained
  firt_tensor *companions[3]; // q, k and v, retained where the layer has a tensor that goes with them
  firt_bounds bounds;
  bool tuned;            // its config came from a tuning result
  pthread_mutex_t mutex; // guards the rest; recursive, since a CPU run takes it whether called or replayed
  firt_table_limits limits;
  firt_owned_batch current, spare; // an update reads into the spare one, so a failure changes nothing
  bool whole;                      // the current batch came from q's and k's sizes, not from tables
  bool row_each;                   // the last tables had lengths, but no qo_indptr
  firt_tensor *mask;               // on the CPU, the current batch's own copy
  firt_gpu_plan *gpu;              // NULL on the CPU
  firt_workspace unused;           // what a plan on the CPU was lent
  bool update_captured;
  bool updated_on_device;     // since the host's last update, or at any replay of a graph
  int64_t most_captured_rows; // of q, in a run that was captured
  bool smaller_kv_captured;   // than was planned
  char refusal[256];          // on the CPU, why the last update on the device failed
};

// As firt_plan_create(), but messages name a cascade's keys of the capacity.
firt_status firt_plan_prefixes(firt_tensor *q, firt_tensor *k, firt_tensor *v,
                               const firt_attention_options *options, firt_stream *stream, firt_plan **plan);
// The two steps of an update by the host, for a caller that holds the mutex. The first reads the spare batch,
// and changes nothing else. The second loads that, and makes it the current one.
firt_status firt_plan_read_batch(firt_plan *plan, const firt_tables *tables, firt_stream *stream);
firt_status firt_plan_swap_batches(firt_plan *plan, const firt_tables *tables, firt_stream *stream);

// Makes the GPU plan from the winner in the tuning file, if there is one that fits, and then sets `tuned`.
firt_status firt_plan_from_tuning(firt_plan *plan);

#endif
