// Copies of slices from, or to, the positions of a dimension that a list of ids names.
#include "tensor/index.h"

#include <inttypes.h>
#include <string.h>

#include "ops/list.h"

typedef struct index_call {
  firt_tensor *listed, *indexed, *ids; // the first two as in firt_index_arguments
  int dim, origin;
  bool selects;
} index_call;

static firt_status check_ids(const index_call *call) {
  int64_t size = call->indexed->layout.shape[call->dim];
  for (int64_t i = 0; i < call->ids->layout.shape[0]; i++) {
    int64_t id = firt_index_at(call->ids, i);
    if (id < 0 || id >= size)
      return firt_refuse("ids[%" PRId64 "] is %" PRId64 ", but the dimension has size %" PRId64
                         " (ids count from 0)",
                         i + call->origin, id, size);
  }
  return FIRT_OK;
}

// Over dimensions `first` to before `end`.
static firt_walk walk_between(const index_call *call, int first, int end) {
  firt_layout part = call->listed->layout;
  for (int dim = 0; dim < part.dims; dim++)
    if (dim < first || dim >= end) part.shape[dim] = 1;
  return firt_walk_of(&part, &call->indexed->layout);
}

// Turns strides into bytes, and gives a number with the bits of all of them.
static uintptr_t scale_strides(firt_walk *walk, int bytes) {
  uintptr_t bits = 0;
  for (int i = 0; i < walk->dims; i++) {
    firt_offsets *stride = &walk->axes[i].stride;
    *stride = (firt_offsets){stride->a * bytes, stride->b * bytes};
    if (walk->axes[i].size.value > 1) bits |= (uintptr_t)(stride->a | stride->b);
  }
  return bits;
}

// The listed tensor is not empty.
static firt_index_arguments lay_out(const index_call *call) {
  const firt_layout *listed = &call->listed->layout, *indexed = &call->indexed->layout;
  int dim = call->dim, size = firt_dtype_size(listed->dtype);
  firt_index_arguments plan = {.listed = call->listed->data,
                               .indexed = call->indexed->data,
                               .inner = walk_between(call, dim + 1, listed->dims),
                               .outer = walk_between(call, 0, dim),
                               .id_count = firt_divisor_of(listed->shape[dim]),
                               .step = {listed->strides[dim] * size, indexed->strides[dim] * size},
                               .size = indexed->shape[dim],
                               .origin = call->origin};
  uintptr_t steps = scale_strides(&plan.outer, size) | (uintptr_t)(plan.step.a | plan.step.b);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the steps limit the word as an address does
  plan.word =
      firt_walk_widen(&plan.inner, size, (const void *)((uintptr_t)plan.listed | steps), plan.indexed);
  scale_strides(&plan.inner, plan.word);
  plan.inner_count = firt_divisor_of(plan.inner.count);
  plan.words = plan.outer.count * listed->shape[dim] * plan.inner.count;
  return plan;
}

static firt_status index_reference(const void *arguments) {
  const index_call *call = arguments;
  FIRT_TRY(check_ids(call));
  if (firt_tensor_count(call->listed) == 0) return FIRT_OK;
  firt_index_arguments plan = lay_out(call);
  for (long long n = 0, place = 0; n < plan.words; n++) {
    firt_offsets at = firt_locate_word(&plan, n, &place);
    char *listed = plan.listed + at.a,
         *indexed = plan.indexed + at.b + firt_index_at(call->ids, place) * plan.step.b;
    memcpy(call->selects ? listed : indexed, call->selects ? indexed : listed, (size_t)plan.word);
  }
  return FIRT_OK;
}

static firt_status launch_index(firt_op *op, const index_call *call) {
  static const char *const words[] = {[1] = "u8", [2] = "u16", [4] = "u32", [8] = "uint2", [16] = "uint4"};
  if (firt_tensor_count(call->listed) == 0) return FIRT_OK;
  firt_index_arguments arguments = lay_out(call);
  FIRT_TRY(firt_list_for_kernel(op, call->ids, &arguments.ids));
  FIRT_TRY(firt_mailbox(op->device, &arguments.mailbox));
  firt_kernel_name kernel = firt_instance("move_by_ids<%s>", words[arguments.word]);
  firt_launch_config launch = {FIRT_STUB("tensor/index.cuh"), &arguments, .items = arguments.id_count.value,
                               .items_per_block = FIRT_TILE};
  if (!call->selects) {
    firt_tensor *claims = NULL;
    FIRT_TRY(firt_op_scratch(op, FIRT_U32, arguments.size, true, &claims));
    arguments.claims = (unsigned *)claims->data;
    for (arguments.pass = FIRT_CLEAR_CLAIMS; arguments.pass != FIRT_SCATTER; arguments.pass++)
      FIRT_TRY(firt_op_launch(op, kernel.text, &launch));
  }
  launch.items = arguments.words;
  return firt_op_launch(op, kernel.text, &launch);
}

// Checks all but the listed tensor, and gives the layout that it must have.
static firt_status check_call(index_call *call, const firt_index_options *options, firt_layout *listed) {
  firt_index_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  call->origin = given.origin;
  FIRT_TRY(firt_check_dim(call->indexed, &call->dim));
  FIRT_TRY(firt_check_list((firt_named){"ids", call->ids}, FIRT_INDICES,
                           (firt_named){"the tensor", call->indexed}));
  *listed = call->indexed->layout;
  listed->shape[call->dim] = call->ids->layout.shape[0];
  bool are_read_now = call->ids->layout.device == FIRT_CPU && listed->device != FIRT_CPU;
  return are_read_now ? check_ids(call) : FIRT_OK;
}

static firt_status run(firt_op *op, const index_call *call) {
  firt_tensor *to = call->selects ? call->listed : call->indexed,
              *from = call->selects ? call->indexed : call->listed;
  FIRT_TRY(FIRT_DISPATCH_OP(op, call, index_reference, launch_index)); // an empty one still checks its ids
  if (firt_tensor_count(to) > 0 && firt_tensor_count(from) > 0)
    FIRT_TRY((call->selects ? firt_note_gather : firt_note_gather_more)(op->stream, to, from));
  return firt_op_end(op, FIRT_OK);
}

firt_status firt_index_select(firt_tensor *tensor, int dim, firt_tensor *ids,
                              const firt_index_options *options, firt_stream *stream, firt_tensor **out) {
  FIRT_REQUIRE(out);
  index_call call = {.indexed = tensor, .ids = ids, .dim = dim, .selects = true};
  firt_layout wanted;
  FIRT_TRY(check_call(&call, options, &wanted));
  FIRT_BEGIN_OP(op, wanted.device, stream, true);
  firt_op_input(&op, "the tensor", tensor, FIRT_APART);
  firt_op_input(&op, "ids", ids, FIRT_APART);
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  call.listed = *out;
  return run(&op, &call);
}

firt_status firt_index_copy(firt_tensor *tensor, int dim, firt_tensor *ids, firt_tensor *source,
                            const firt_index_options *options, firt_stream *stream, firt_tensor **out) {
  FIRT_REQUIRE(out);
  index_call call = {source, tensor, ids, .dim = dim};
  firt_layout wanted;
  FIRT_TRY(check_call(&call, options, &wanted));
  FIRT_TRY(firt_check_same_kind((firt_named){"source", source}, (firt_named){"the tensor", tensor}));
  if (source->layout.dims != wanted.dims ||
      memcmp(source->layout.shape, wanted.shape, (size_t)wanted.dims * sizeof *wanted.shape) != 0)
    return firt_refuse("source has shape %s, but must be %s, with a slice for each id",
                       FIRT_SHAPE(&source->layout), FIRT_SHAPE(&wanted));
  if (wanted.shape[call.dim] > UINT32_MAX)
    return firt_fail(FIRT_UNSUPPORTED, "there are %" PRId64 " ids, but the most is %" PRIu32,
                     wanted.shape[call.dim], UINT32_MAX);
  FIRT_BEGIN_OP(op, wanted.device, stream, true);
  firt_op_input(&op, "the tensor", tensor, FIRT_APART_OR_SAME);
  firt_op_input(&op, "ids", ids, FIRT_APART);
  firt_op_input(&op, "source", source, FIRT_APART);
  FIRT_TRY(firt_op_result(&op, "out", &tensor->layout, FIRT_KEEPS_BASES, out));
  FIRT_TRY(firt_copy(*out, tensor, stream));
  call.indexed = *out;
  return run(&op, &call);
}
