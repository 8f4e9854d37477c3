// LSEs from the (max, sum) pairs of a softmax, whose max is in natural units.
#include <math.h>

#include "ops/op.h"
#include "ops/walk.h"
#include "shared/arguments.h"

typedef struct md_operands {
  firt_tensor *md, *lse;
  firt_lse_options options;
} md_operands;

static int64_t max_to_sum(const firt_tensor *md) { return md->layout.strides[md->layout.dims - 1]; }

static firt_status lse_reference(const void *arguments) {
  const md_operands *operands = arguments;
  const float *md = (const float *)operands->md->data;
  float *lse = (float *)operands->lse->data;
  firt_walk walk = firt_walk_of(&operands->lse->layout, &operands->md->layout);
  for (int64_t row = 0; row < walk.count; row++) {
    firt_offsets at = firt_walk_to(&walk, row);
    double maximum = md[at.b], sum = md[at.b + max_to_sum(operands->md)];
    lse[at.a] = (float)(operands->options.natural_log ? maximum + log(sum) : maximum * M_LOG2E + log2(sum));
  }
  return FIRT_OK;
}

static bool allows_wide_accesses(const firt_md_arguments *arguments) {
  firt_offsets stride = arguments->walk.axes[0].stride;
  return arguments->walk.dims == 1 && stride.a == 1 && stride.b == 2 && arguments->to_sum == 1 &&
         (uintptr_t)arguments->md % FIRT_WIDE == 0 && (uintptr_t)arguments->lse % (FIRT_WIDE / 2) == 0;
}

static firt_status lse_on_gpu(const md_operands *operands, firt_stream *stream) {
  firt_tensor *md = operands->md, *lse = operands->lse;
  bool natural = operands->options.natural_log;
  firt_md_arguments arguments = {.lse = (float *)lse->data,
                                 .md = (const float *)md->data,
                                 .to_sum = max_to_sum(md),
                                 .max_scale = natural ? 1 : (float)M_LOG2E,
                                 .log2_scale = natural ? (float)M_LN2 : 1,
                                 .walk = firt_walk_of(&lse->layout, &md->layout)};
  if (allows_wide_accesses(&arguments)) arguments.wide_tiles = arguments.walk.count / FIRT_MD_TILE;
  firt_use uses[] = {{md, false}, {lse, true}};
  firt_job job = {.stub = "#include \"lse_from_md.cuh\"\n",
                  .kernel = "lse_from_md",
                  .arguments = &arguments,
                  .items = arguments.walk.count,
                  .items_per_block = FIRT_MD_TILE,
                  .pdl = !operands->options.no_pdl,
                  .uses = uses,
                  .use_count = FIRT_COUNT(uses)};
  return firt_launch_job(&job, stream);
}

static firt_status check_md(const firt_layout *md) {
  if (md->dtype != FIRT_F32) return firt_refuse("md is %s, but must be f32", firt_dtype_name(md->dtype));
  if (md->dims == 0 || md->shape[md->dims - 1] != 2)
    return firt_refuse("md has shape %s, but must be [..., 2]: pairs of (max, sum)",
                       firt_format_shape(md->dims, md->shape).text);
  return FIRT_OK;
}

// Then each result replaces a part of its own pair, which nothing else reads.
static bool is_column_of(const firt_tensor *lse, const firt_tensor *md) {
  for (int dim = 0; dim < lse->layout.dims; dim++)
    if (lse->layout.shape[dim] > 1 && lse->layout.strides[dim] != md->layout.strides[dim]) return false;
  return lse->data == md->data || (const float *)lse->data == (const float *)md->data + max_to_sum(md);
}

static firt_status queue_lse(md_operands *operands, firt_stream *stream) {
  firt_tensor *md = operands->md;
  firt_layout wanted = md->layout;
  wanted.dims--;
  FIRT_TRY(firt_tensor_result("out", &wanted, stream, &operands->lse));
  if (firt_tensors_overlap(operands->lse, md) && !is_column_of(operands->lse, md))
    return firt_refuse("out overlaps md; it must be apart from it, or be its maxima or its sums");
  if (firt_tensor_count(md) == 0) return FIRT_OK;
  if (wanted.device != FIRT_CPU) return lse_on_gpu(operands, stream);
  void *objects[] = {md, operands->lse};
  return firt_queue_host_op(stream, lse_reference, operands, sizeof *operands, objects, FIRT_COUNT(objects));
}

firt_status firt_lse_from_md(firt_tensor *md, const firt_lse_options *options, firt_stream *stream,
                             firt_tensor **lse) {
  FIRT_TRY(firt_check_handle("md", md, FIRT_TENSOR));
  FIRT_REQUIRE(lse);
  md_operands operands = {.md = md, .lse = *lse};
  FIRT_TRY(firt_read_options("options", options, &operands.options, sizeof operands.options));
  FIRT_TRY(check_md(&md->layout));
  FIRT_TRY(firt_check_stream(stream, md->layout.device));
  firt_status status = queue_lse(&operands, stream);
  firt_settle_result(status, operands.lse, lse);
  return status;
}
