// The layers that work on each row of their activations: RMSNorm, layer norm, and the gates of a feed-forward
// block. Rows lie along the last dimension, and are numbered in row-major order.
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "common/activations.h"
#include "core/core.h"
#include "ops/layers/layers.h"

// Rows

firt_status firt_check_activations(firt_named x) {
  FIRT_TRY(firt_check_handle(x.name, x.tensor, FIRT_TENSOR));
  if (x.tensor->layout.dims == 0)
    return firt_refuse("%s has no dimensions, but must have at least one", x.name);
  return firt_check_floats(x.name, x.tensor, true);
}

static int64_t row_count(const firt_tensor *tensor) {
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < tensor->layout.dims; dim++) rows *= tensor->layout.shape[dim];
  return rows;
}

static int64_t offset_of(const firt_layout *layout, int64_t row, int64_t channel) {
  int64_t offset = channel * layout->strides[layout->dims - 1];
  for (int dim = layout->dims - 2; dim >= 0; row /= layout->shape[dim--])
    offset += row % layout->shape[dim] * layout->strides[dim];
  return offset;
}

static double row_load(const firt_tensor *tensor, int64_t row, int64_t channel) {
  return firt_load(tensor->layout.dtype, tensor->data, offset_of(&tensor->layout, row, channel));
}

static void row_store(firt_tensor *tensor, int64_t row, int64_t channel, double value) {
  firt_store(tensor->layout.dtype, tensor->data, offset_of(&tensor->layout, row, channel), value);
}

// Lays out tensors that have one shape and are not empty, with as few axes as their strides allow.
static firt_rows rows_of(const firt_tensor *x, const firt_tensor *second, const firt_tensor *out) {
  const firt_tensor *tensors[FIRT_ROW_TENSORS] = {x, second, out};
  firt_rows rows = {.count = row_count(x), .channels = firt_channels_of(x)};
  int last = x->layout.dims - 1;
  for (int i = 0; i < FIRT_ROW_TENSORS; i++)
    rows.tensors[i] =
        (firt_row_tensor){.data = tensors[i]->data, .channel = tensors[i]->layout.strides[last]};
  firt_axes axes = {.count = last};
  for (int axis = 0; axis < last; axis++) {
    axes.dims[axis] = last - 1 - axis;
    axes.sizes[axis] = x->layout.shape[last - 1 - axis];
  }
  const int64_t *strides[FIRT_ROW_TENSORS] = {x->layout.strides, second->layout.strides, out->layout.strides};
  axes = firt_join_axes(axes, strides, FIRT_ROW_TENSORS);
  rows.dims = axes.count;
  for (int axis = 0; axis < axes.count; axis++) {
    rows.sizes[axis].value = axes.sizes[axis];
    for (int i = 0; i < FIRT_ROW_TENSORS; i++) rows.tensors[i].strides[axis] = strides[i][axes.dims[axis]];
  }
  for (int axis = 0; axis + 1 < rows.dims; axis++) rows.sizes[axis] = firt_divisor_of(rows.sizes[axis].value);
  return rows;
}

firt_divisor firt_slice_rows(firt_launch_config *launch, int64_t rows, int64_t threads, int most_rows) {
  enum { GROUP = 8 }; // threads whose vectors fill a cache line
  int64_t slices = firt_divide_up(threads, FIRT_THREADS);
  launch->block_x = (int)firt_divide_up(threads, slices * GROUP) * GROUP;
  launch->block_y = (int)firt_min(firt_min(FIRT_THREADS / launch->block_x, most_rows), rows);
  launch->items = firt_divide_up(rows, launch->block_y) * slices;
  launch->items_per_block = 1;
  return firt_divisor_of(slices);
}

// Norms: RMSNorm, after an optional residual add, and layer norm

typedef struct norm_call {
  firt_tensor *x, *weight, *residual, *out;
  double eps, weight_offset;
  bool is_centred;   // a layer norm, which may lack the weight
  firt_tensor *bias; // likewise
} norm_call;

static void normalize_row(const norm_call *norm, int64_t row) {
  int64_t channels = firt_channels_of(norm->x);
  const firt_tensor *input = norm->residual ? norm->residual : norm->x;
  for (int64_t i = 0; norm->residual && i < channels; i++)
    row_store(norm->residual, row, i, row_load(input, row, i) + row_load(norm->x, row, i));

  long double squares = 0; // whose range holds the square of any f64
  long double first = norm->is_centred ? row_load(input, row, 0) : 0, mean = 0;
  for (int64_t i = 0; norm->is_centred && i < channels; i++) mean += row_load(input, row, i) - first;
  mean = first + mean / (long double)channels;
  for (int64_t i = 0; i < channels; i++) {
    long double x = row_load(input, row, i) - mean;
    squares += x * x;
  }
  long double root = sqrtl(squares / (long double)channels + norm->eps);
  for (int64_t i = 0; i < channels; i++) {
    double weight = norm->weight_offset + (norm->weight ? row_load(norm->weight, 0, i) : 0);
    long double scaled = (row_load(input, row, i) - mean) / root * weight;
    row_store(norm->out, row, i, (double)(norm->bias ? scaled + row_load(norm->bias, 0, i) : scaled));
  }
}

static firt_status norm_reference(const void *arguments) {
  const norm_call *norm = arguments;
  for (int64_t row = 0; row < row_count(norm->x); row++) normalize_row(norm, row);
  return FIRT_OK;
}

// A row's lanes are a power of two within a warp, or whole warps. They do not depend on the number of rows,
// and so neither do a row's bits.
static int lanes_for(int64_t wanted) {
  if (wanted > FIRT_MOST_NORM_THREADS) return FIRT_MOST_NORM_THREADS;
  if (wanted > FIRT_WARP) return (int)firt_divide_up(wanted, FIRT_WARP) * FIRT_WARP;
  return 1 << firt_lane_bits(wanted, 1, FIRT_WARP_BITS);
}

static firt_status launch_norm(const firt_op *op, const norm_call *norm) {
  enum { LEAST_THREADS = 128 }; // in a block; more would make more rows wait for each other
  int64_t rows = row_count(norm->x), channels = firt_channels_of(norm->x);
  firt_norm_arguments arguments = {
      .weight = norm->weight ? norm->weight->data : NULL,
      .weight_stride = norm->weight ? norm->weight->layout.strides[0] : 0,
      .bias = norm->bias ? norm->bias->data : NULL,
      .bias_stride = norm->bias ? norm->bias->layout.strides[0] : 0,
      .eps = (float)norm->eps,
      .exact_eps = norm->eps,
      .share = (float)(1 / (double)channels),
      .weight_offset = (float)norm->weight_offset,
      .rows = rows_of(norm->x, norm->residual ? norm->residual : norm->x, norm->out)};

  int width =
      FIRT_VECTOR_WIDTH(norm->x->layout.dtype, norm->x, norm->weight, norm->bias, norm->residual, norm->out);
  int held = norm->residual ? FIRT_IN_FLIGHT / 2 : FIRT_IN_FLIGHT;
  int lanes = lanes_for(firt_divide_up(channels / width, held));
  int block_rows = (int)firt_divide_up(LEAST_THREADS, lanes);
  const firt_tensor *weights = norm->weight ? norm->weight : norm->bias ? norm->bias : norm->x;
  const char *type = firt_element_type(norm->x->layout.dtype),
             *weight_type = firt_element_type(weights->layout.dtype);
  firt_kernel_name kernel = norm->is_centred
                                ? firt_instance("layernorm<%s, %s, %d>", type, weight_type, width)
                                : firt_instance("rmsnorm<%s, %s, %d, %d, %s>", type, weight_type, width, held,
                                                norm->residual ? "true" : "false");
  const char *stub = norm->is_centred ? FIRT_STUB("layers/layernorm.cuh") : FIRT_STUB("layers/rmsnorm.cuh");
  firt_launch_config launch = {stub,
                               &arguments,
                               .items = rows,
                               .items_per_block = block_rows,
                               .block_x = lanes,
                               .block_y = block_rows};
  return firt_op_launch(op, kernel.text, &launch);
}

static firt_status check_weights(firt_named weights, firt_named x) {
  FIRT_TRY(firt_check_activations(weights));
  FIRT_TRY(firt_check_same_device(weights, x));
  const firt_layout *given = &weights.tensor->layout;
  if (given->dims == 1 && given->shape[0] == firt_channels_of(x.tensor)) return FIRT_OK;
  return firt_refuse("%s has shape %s, but must be [%" PRId64 "], as the last dimension of x", weights.name,
                     FIRT_SHAPE(given), firt_channels_of(x.tensor));
}

static firt_status check_norm(const norm_call *norm) {
  firt_named x = {"x", norm->x}, weight = {"weight", norm->weight}, residual = {"residual", norm->residual};
  firt_named bias = {"bias", norm->bias};
  FIRT_TRY(firt_check_activations(x));
  if (norm->weight) FIRT_TRY(check_weights(weight, x));
  if (norm->bias) FIRT_TRY(check_weights(bias, x));
  if (norm->bias && norm->weight) FIRT_TRY(firt_check_same_kind(bias, weight));
  if (!(norm->eps >= 0 && norm->eps <= FLT_MAX))
    return firt_refuse("eps is %g, but must be finite in f32, and not negative", norm->eps);
  if (!norm->residual) return FIRT_OK;
  FIRT_TRY(firt_check_writable("residual", norm->residual));
  FIRT_TRY(firt_check_same_kind(residual, x));
  FIRT_TRY(firt_check_same_shape("residual", norm->residual, "x", norm->x));
  FIRT_TRY(firt_check_apart(residual, x));
  return firt_check_apart(residual, weight);
}

static firt_status run_norm(norm_call *norm, bool pdl, firt_stream *stream, firt_tensor **out) {
  FIRT_REQUIRE(out);
  FIRT_TRY(check_norm(norm));
  FIRT_BEGIN_OP(op, norm->x->layout.device, stream, pdl);
  firt_op_input(&op, "x", norm->x, FIRT_APART_OR_SAME);
  firt_op_input(&op, "weight", norm->weight, FIRT_APART);
  firt_op_input(&op, "bias", norm->bias, FIRT_APART);
  firt_op_use(&op, norm->residual, true);
  FIRT_TRY(firt_op_result(&op, "out", &norm->x->layout, true, out));
  FIRT_TRY(firt_check_apart((firt_named){"out", *out}, (firt_named){"residual", norm->residual}));
  norm->out = *out;
  return FIRT_RUN_OP(&op, norm, norm_reference, launch_norm);
}

firt_status firt_rmsnorm(firt_tensor *x, firt_tensor *weight, const firt_rmsnorm_options *options,
                         firt_stream *stream, firt_tensor **out) {
  FIRT_MARK("rmsnorm");
  FIRT_TRY(firt_check_handle("x", x, FIRT_TENSOR));
  FIRT_TRY(firt_check_handle("weight", weight, FIRT_TENSOR));
  firt_rmsnorm_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  norm_call norm = {.x = x,
                    .weight = weight,
                    .residual = given.residual,
                    .eps = given.eps.given ? given.eps.value : 1e-6,
                    .weight_offset = given.gemma ? 1 : 0};
  return run_norm(&norm, !given.no_pdl, stream, out);
}

firt_status firt_layernorm(firt_tensor *x, firt_tensor *weight, firt_tensor *bias,
                           const firt_layernorm_options *options, firt_stream *stream, firt_tensor **out) {
  FIRT_MARK("layernorm");
  firt_layernorm_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  norm_call norm = {.x = x,
                    .weight = weight,
                    .eps = given.eps.given ? given.eps.value : 1e-5,
                    .weight_offset = weight ? 0 : 1,
                    .is_centred = true,
                    .bias = bias};
  return run_norm(&norm, !given.no_pdl, stream, out);
}

// Gates: activation(gate) * up

typedef struct gate_call {
  firt_activation activation;
  firt_tensor *gate, *up, *out;
} gate_call;

static double activate(firt_activation activation, double x) {
  return activation == FIRT_SILU ? firt_silu(x) : activation == FIRT_GELU ? firt_gelu(x) : firt_gelu_tanh(x);
}

static firt_status gate_reference(const void *arguments) {
  const gate_call *call = arguments;
  int64_t rows = row_count(call->out), channels = firt_channels_of(call->out);
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t i = 0; i < channels; i++) {
      double opening = activate(call->activation, row_load(call->gate, row, i));
      row_store(call->out, row, i, opening * row_load(call->up, row, i));
    }
  }
  return FIRT_OK;
}

static firt_status launch_gate(const firt_op *op, const gate_call *call) {
  static const char *const names[] = {
      [FIRT_SILU] = "SILU", [FIRT_GELU] = "GELU", [FIRT_GELU_TANH] = "GELU_TANH"};
  firt_dtype dtype = call->out->layout.dtype;
  int width = FIRT_VECTOR_WIDTH(dtype, call->gate, call->up, call->out);
  firt_kernel_name kernel =
      firt_instance("gate<%s, %d, Activation::%s>", firt_element_type(dtype), width, names[call->activation]);
  firt_gate_arguments arguments = {.rows = rows_of(call->gate, call->up, call->out)};
  firt_launch_config launch = {.stub = FIRT_STUB("layers/gates.cuh"), .arguments = &arguments};
  int64_t threads = firt_divide_up(arguments.rows.channels / width, FIRT_GATE_VECTORS);
  arguments.slices = firt_slice_rows(&launch, arguments.rows.count, threads, FIRT_THREADS);
  return firt_op_launch(op, kernel.text, &launch);
}

// The caller releases both halves, even after a failure.
static firt_status split_in_halves(firt_tensor *both, firt_tensor **gate, firt_tensor **up) {
  int last = both->layout.dims - 1;
  int64_t channels = firt_channels_of(both), half = channels / 2;
  if (channels % 2 != 0)
    return firt_refuse("gate has a last dimension of %" PRId64 ", which must be even if up is not given",
                       channels);
  FIRT_TRY(firt_tensor_narrow(both, last, 0, half, gate));
  return firt_tensor_narrow(both, last, half, half, up);
}

firt_status firt_gate(firt_activation activation, firt_tensor *gate, firt_tensor *up,
                      const firt_gate_options *options, firt_stream *stream, firt_tensor **out) {
  FIRT_MARK(activation == FIRT_SILU ? "silu_mul" : "gelu_mul");
  FIRT_REQUIRE(out);
  if ((unsigned)activation > FIRT_GELU_TANH)
    return firt_refuse("activation is %d, which is not a firt_activation", (int)activation);
  firt_gate_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  FIRT_TRY(firt_check_activations((firt_named){"gate", gate}));
  FIRT_BEGIN_OP(op, gate->layout.device, stream, !given.no_pdl);
  FIRT_TEMPORARY firt_tensor *first_half = NULL;
  FIRT_TEMPORARY firt_tensor *second_half = NULL;
  if (!up) FIRT_TRY(split_in_halves(gate, &first_half, &second_half));
  gate_call call = {activation, .gate = up ? gate : first_half, .up = up ? up : second_half};
  FIRT_TRY(firt_check_same_kind((firt_named){"up", call.up}, (firt_named){"gate", call.gate}));
  FIRT_TRY(firt_check_same_shape("up", call.up, "gate", call.gate));
  firt_op_input(&op, "gate", call.gate, FIRT_APART_OR_SAME);
  firt_op_input(&op, "up", call.up, FIRT_APART_OR_SAME);
  FIRT_TRY(firt_op_result(&op, "out", &call.gate->layout, true, out));
  call.out = *out;
  return FIRT_RUN_OP(&op, &call, gate_reference, launch_gate);
}
