// A run on a GPU: its tensors as the kernels' arguments, and their launches.
#include <math.h>
#include <string.h>

#include "attention/scheduler/tile_lists.h"
#include "base/environment.h"
#include "base/error.h"
#include "jit/module.h"
#include "ops/attention/attention.h"
#include "ops/op.h"

static firt_status narrow(const char *name, firt_kv_part part, firt_strided *operand) {
  if ((uint64_t)(part.page | part.token | part.head) > UINT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED, "%s has a stride of 4 GiB or more, which a GPU does not take", name);
  *operand = (firt_strided){part.data, (unsigned)part.page, (unsigned)part.token, (unsigned)part.head};
  return FIRT_OK;
}

static int64_t stride_of(const firt_tensor *tensor, int dim) {
  return dim >= 0 && tensor->layout.shape[dim] > 1 ? tensor->layout.strides[dim] : 0;
}

// For a tensor of [tokens, heads, ...], or of [heads]. It may be NULL.
static firt_status locate(const char *name, const firt_tensor *tensor, firt_strided *operand) {
  if (!tensor) return FIRT_OK;
  int head = tensor->layout.dims > 1, size = firt_element_size(tensor->layout.dtype);
  return narrow(name,
                (firt_kv_part){tensor->data, 0, stride_of(tensor, head - 1) * size,
                               stride_of(tensor, head) * size, size},
                operand);
}

static firt_status locate_scale(const char *name, const firt_tensor *scale, firt_scale_tensor *operand) {
  if (!scale) return FIRT_OK;
  int64_t request = stride_of(scale, scale->layout.dims - 2), head = stride_of(scale, scale->layout.dims - 1);
  if ((uint64_t)(request | head) > INT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED, "%s has a stride of 2^31 or more, which a GPU does not take", name);
  *operand = (firt_scale_tensor){(const float *)scale->data, (int)request, (int)head};
  return FIRT_OK;
}

static firt_status locate_broadcast(const char *name, const firt_tensor *tensor, firt_broadcast *operand) {
  if (!tensor) return FIRT_OK;
  *operand = firt_view_broadcast(tensor);
  if (operand->key == (int)operand->key) return FIRT_OK;
  return firt_fail(FIRT_UNSUPPORTED, "%s has 2 GiB or more between keys, which a GPU does not take", name);
}

static firt_status complete_params(const firt_problem *problem, const firt_operands *o,
                                   const firt_copies *made, firt_attention_params *p) {
  const firt_layer *layer = &o->layer;
  FIRT_TRY(locate("q", o->q, &p->q));
  FIRT_TRY(narrow("k", o->k_view.values, &p->k));
  FIRT_TRY(narrow("v", o->v_view.values, &p->v));
  FIRT_TRY(locate("out", o->out, &p->out));
  FIRT_TRY(locate("lse", o->lse, &p->lse));
  FIRT_TRY(locate("sinks", layer->sinks, &p->sinks));
  FIRT_TRY(locate("alibi_slopes", layer->alibi_slopes, &p->slopes));
  FIRT_TRY(narrow("k_rope", o->k_view.tail, &p->k_rope));
  FIRT_TRY(narrow("k_block_scales", o->k_view.scales, &p->k_scales));
  FIRT_TRY(narrow("v_block_scales", o->v_view.scales, &p->v_scales));
  p->q_rope = p->q; // a packed format has a tail, though q is whole
  p->q_rope.data += (ptrdiff_t)problem->k.channels * firt_element_size(problem->q_dtype);
  FIRT_TRY(locate("q_rope", layer->q_rope, &p->q_rope));
  FIRT_TRY(locate_scale("q_scale", layer->q_scales, &p->q_scale_tensor));
  FIRT_TRY(locate_scale("k_scale", layer->k_scales, &p->k_scale_tensor));
  FIRT_TRY(locate_scale("v_scale", layer->v_scales, &p->v_scale_tensor));
  if (o->q->layout.shape[0] > INT32_MAX / problem->q_heads)
    return firt_fail(FIRT_UNSUPPORTED, "q's tokens times its heads pass the 2^31 rows that a GPU takes");
  p->q_tokens = (int)o->q->layout.shape[0];
  p->kv_size = (int)made->kv_size;
  if (made->page_ids) p->page_ids = (const int *)made->page_ids->data, p->device_updates = true;
  p->sinks_are_f32 = layer->sinks && layer->sinks->layout.dtype == FIRT_F32;
  p->sinks_are_f16 = layer->sinks && layer->sinks->layout.dtype == FIRT_F16;
  p->scale_rows = (int)firt_scale_rows(layer);
  p->scale = (float)(o->scale * M_LOG2E);
  p->v_scale = (float)o->v_scale;
  FIRT_TRY(locate_broadcast("bias", layer->bias, &p->bias));
  FIRT_TRY(locate_broadcast("mask", layer->mask, &p->mask));
  if (layer->indices) p->indices = firt_view_indices(problem, layer->indices);
  if (o->params) memcpy(p->given, o->params->values, sizeof p->given);
  return FIRT_OK;
}

// Only sources under FIRT_KERNEL_PATH can have been edited.
static firt_status catch_up(firt_gpu_plan *plan) {
  if (firt_setting("FIRT_KERNEL_PATH")) return firt_gpu_plan_compile(plan);
  plan->generation = firt_jit_generation();
  return FIRT_OK;
}

// A workspace that was lent may be part of a tensor that the run also takes.
static firt_status declare_uses(const firt_gpu_plan *plan, const firt_operands *o, const firt_copies *made,
                                firt_stream *stream) {
  firt_inputs inputs;
  firt_list_inputs(o, &inputs);
  const firt_named workspace = {"the plan's workspace", plan->workspace.memory};
  firt_use uses[5 + FIRT_INPUTS + FIRT_MAX_PARAMS];
  int count = 0;
  uses[count++] = (firt_use){o->out, true};
  uses[count++] = (firt_use){o->lse, firt_base_of(FIRT_HAS(&plan->problem, NATURAL_LOG))};
  uses[count++] = (firt_use){workspace.tensor, true};
  if (plan->workspace.temporary) uses[count++] = (firt_use){plan->workspace.temporary, true};
  if (made->page_ids) uses[count++] = (firt_use){made->page_ids, false};
  for (int i = 0; i < inputs.count; i++) {
    uses[count++] = (firt_use){inputs.each[i].tensor, false};
    if (plan->workspace.is_lent) FIRT_TRY(firt_check_apart(inputs.each[i], workspace));
  }
  if (plan->workspace.is_lent) FIRT_TRY(firt_check_apart((firt_named){"out", o->out}, workspace));
  if (plan->workspace.is_lent) FIRT_TRY(firt_check_apart((firt_named){"lse", o->lse}, workspace));
  for (int i = 0; o->params && i < FIRT_MAX_PARAMS; i++)
    uses[count++] = (firt_use){o->params->tensors[i], false};
  return firt_queue_uses(stream, uses, count);
}

// Queues the two launches of kernels/attention/scheduler/tile_lists.cuh, and points the pass at the items
// that they leave.
static firt_status list_tiles(const firt_gpu_plan *plan, int index, bool pdl, firt_attention_params *params,
                              firt_stream *stream) {
  unsigned sharers = FIRT_TILE_LISTS_BLOCKS - FIRT_HAS(&plan->problem, BIAS);
  const firt_pass *pass = &plan->passes.each[index];
  const firt_workspace *workspace = &plan->workspace;
  params->copies = (int)(((size_t)workspace->copies - sizeof(firt_tables_header)) / sizeof(firt_item));
  firt_tile_lists_params lists = {
      .attention = *params,
      .scheduler = pass->scheduler,
      .classes = (unsigned char *)workspace->memory->data + workspace->classes[index],
      .first_entry = (unsigned)(workspace->entries[index] / (int64_t)sizeof(int32_t)),
      .length = (int)pass->list_length,
      .by_head = plan->problem.hides_by_head,
      .pass = index};
  for (; lists.compacts < 2; lists.compacts++) {
    firt_geometry geometry = {.grid = {(unsigned)plan->passes.blocks, lists.compacts ? 1 : sharers, 1},
                              .block = {FIRT_TILE_LISTS_WARPS * FIRT_WARP, 1, 1},
                              .pdl = pdl};
    FIRT_TRY(firt_kernel_launch_any(plan->listers[index], &geometry, (void *[]){&lists}, stream));
  }
  return FIRT_OK;
}

// No kernel of a run lets the next start before the tables are complete. So in a graph, as for all of a
// model's layers but the first, a run that follows another need not wait to read them.
static uint64_t capture_to_follow(const firt_gpu_plan *plan, const firt_stream *stream) {
  bool gains = FIRT_HAS(&plan->problem, DEVICE_UPDATES) && firt_stream_was_capturing(stream);
  return gains ? firt_stream_capture_id(stream) : 0;
}

static firt_status launch_passes(firt_gpu_plan *plan, const firt_operands *o, const firt_copies *made,
                                 bool repeats, bool is_known, firt_stream *stream) {
  if (plan->generation != firt_jit_generation()) FIRT_TRY(catch_up(plan));
  const firt_passes *passes = &plan->passes;
  firt_mixed_params both; // of which a kernel of one pass takes the start
  firt_mapped_params *arguments = both.each;
  for (int i = 0; i < passes->count; i++) {
    const firt_tiling *tiling = &passes->each[i].tiling;
    // Stale bytes in the maps and the padding before them could pass for pointers. Other kernels take
    // neither.
    if (tiling->family->prepare || passes->count == 2) memset(&arguments[i], 0, sizeof arguments[i]);
    if (repeats) {
      firt_recall_params(&plan->last_run, i, o, &arguments[i].params);
    } else {
      arguments[i].params = plan->params[i];
      FIRT_TRY(complete_params(&plan->problem, o, made, &arguments[i].params));
    }
    if (tiling->family->prepare) FIRT_TRY(tiling->family->prepare(&plan->problem, tiling, o, &arguments[i]));
  }
  if (!repeats && made->count == 0 && !plan->bounds.fixed)
    firt_remember_run(&plan->last_run, o, arguments, passes->count);
  FIRT_TRY(declare_uses(plan, o, made, stream));
  uint64_t capture = capture_to_follow(plan, stream);
  bool may_change = !is_known || firt_stream_was_capturing(stream);
  for (int i = 0; i < passes->count; i++) {
    firt_attention_params *params = &arguments[i].params;
    if (capture && capture == plan->run_capture && !made->page_ids) params->device_updates = false;
    if (plan->listers[i] && (plan->schedule.blocks[i] || may_change))
      FIRT_TRY(list_tiles(plan, i, !o->layer.no_pdl, params, stream));
  }
  firt_launch launch = {.grid = (unsigned)(passes->sms * passes->each[0].tiling.blocks_per_sm),
                        .block = (unsigned)passes->threads,
                        .pdl = !o->layer.no_pdl};
  for (int first = 0; first < passes->blocks; first += (int)launch.grid) {
    arguments[0].params.first_item = arguments[1].params.first_item = first;
    FIRT_TRY(firt_kernel_launch(plan->kernel, &launch, &both, stream));
  }
  plan->run_capture = capture;
  return FIRT_OK;
}

firt_status firt_gpu_plan_run(firt_gpu_plan *plan, firt_operands *operands, bool is_known,
                              firt_stream *stream) {
  if (plan->workspace.invalidated)
    return firt_refuse("the plan's last update failed midway; update it again");
  firt_tensor *out = operands->out;
  firt_copies made;
  made.count = 0, made.page_ids = NULL;
  bool repeats = firt_repeats_run(&plan->last_run, operands);
  firt_status status = repeats ? FIRT_OK : firt_copy_operands(plan, operands, is_known, &made, stream);
  if (status == FIRT_OK) status = launch_passes(plan, operands, &made, repeats, is_known, stream);
  if (status == FIRT_OK && operands->out != out) status = firt_copy(out, operands->out, stream);
  operands->out = out;
  while (made.count > 0) firt_tensor_release(made.each[--made.count]);
  return status;
}
