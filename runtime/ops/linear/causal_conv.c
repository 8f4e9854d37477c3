// The depthwise causal convolution that comes before the delta rule.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ops/linear/linear.h"

enum { MOST_WIDTH = 8 };

typedef struct conv_call {
  firt_conv_arguments arguments;
  firt_dtype dtype, weight_dtype, bias_dtype, state_dtype; // those of absent tensors are x's
  int width;
  bool silu;
} conv_call;

// The reference

static char *row_element(const firt_delta_operand *x, int token, int channel) {
  return x->data + token * x->token + channel * x->channel;
}

static char *matrix_element(const firt_linear_state *x, int slot, int channel, int column) {
  return x->data + slot * x->slot + channel * x->row + column * x->column;
}

static double filter(const conv_call *call, int channel, const double *window) {
  const firt_conv_arguments *a = &call->arguments;
  double sum = a->bias.data ? firt_load(call->bias_dtype, matrix_element(&a->bias, 0, channel, 0), 0) : 0;
  for (int n = 0; n < call->width; n++)
    sum += window[n] * firt_load(call->weight_dtype, matrix_element(&a->weight, 0, channel, n), 0);
  return call->silu ? sum / (1 + exp(-sum)) : sum;
}

static void run_channel(const conv_call *call, int index, const firt_linear_request *request, int channel) {
  const firt_conv_arguments *a = &call->arguments;
  int past = call->width - 1;
  double window[MOST_WIDTH] = {0};
  for (int n = 0; request->from >= 0 && n < past; n++)
    window[n] = firt_load(call->state_dtype, matrix_element(&a->state, request->from, channel, n), 0);
  for (int position = 0; position < request->length; position++) {
    int token = request->begin + position, slot = firt_slot_after(&a->tables, index, request, position);
    window[past] = firt_load(call->dtype, row_element(&a->x, token, channel), 0);
    firt_store(call->dtype, row_element(&a->out, token, channel), 0, filter(call, channel, window));
    memmove(window, window + 1, (size_t)past * sizeof *window);
    for (int n = 0; slot >= 0 && n < past; n++)
      firt_store(call->state_dtype, matrix_element(&a->state, slot, channel, n), 0, window[n]);
  }
}

static firt_status conv_reference(const void *arguments) {
  const conv_call *call = arguments;
  const firt_conv_arguments *a = &call->arguments;
  firt_batch_outline outline;
  FIRT_TRY(firt_check_batch(&a->tables, &outline));
  for (int token = 0; !outline.is_whole && token < a->tables.tokens; token++)
    for (int channel = 0; channel < a->channels; channel++)
      firt_store(call->dtype, row_element(&a->out, token, channel), 0, 0);
  for (int index = 0; index < a->tables.requests; index++) {
    firt_linear_request request = firt_read_request(&a->tables, index);
    for (int channel = 0; request.runs && channel < a->channels; channel++)
      run_channel(call, index, &request, channel);
  }
  return FIRT_OK;
}

// The launch

static firt_fours fours_of(firt_linear_state x, firt_dtype dtype, int channels, int columns) {
  int64_t size = firt_dtype_size(dtype);
  if (firt_has_fours(x.data, dtype, channels, x.row, x.slot | x.column)) return FIRT_FOUR_ROWS;
  bool is_dense = x.row == columns * size && firt_has_fours(x.data, dtype, channels, x.column, x.slot);
  return is_dense || !x.data ? FIRT_FOUR_COLUMNS : FIRT_NO_FOURS;
}

static firt_status launch_conv(firt_op *op, conv_call *call, const firt_state_tables *given) {
  enum { MOST_TURNS = 4 }; // slabs of a lead's warp, which takes as few as let all leads run at once
  firt_conv_arguments *a = &call->arguments;
  const firt_linear_tables *t = &a->tables;
  firt_batch_outline outline;
  FIRT_TRY(firt_send_batch(op, given, &a->tables, &outline));
  if (t->tokens == 0) return FIRT_OK;
  a->lead = t->columns > call->width - 1 ? t->columns : call->width - 1;
  a->slabs = firt_divisor_of(firt_divide_up(a->channels, FIRT_CONV_SLAB));
  bool has_runs = given->qo_indptr ? !outline.is_whole || outline.longest > a->lead : t->each > a->lead;
  bool is_staged = has_runs && a->x.token > 0 && a->x.token < a->x.channel;
  const firt_device_info *info = NULL;
  FIRT_TRY(firt_device_lookup(op->device, &info));
  int64_t groups = firt_divide_up(t->requests, FIRT_CONV_WARPS);
  int64_t turns =
      firt_divide_up(groups * a->slabs.value + 1, (int64_t)info->sms * FIRT_CONV_RESIDENT(has_runs));
  a->shares = firt_divisor_of(firt_divide_up(a->slabs.value, firt_min(turns, MOST_TURNS)));
  int64_t lead_blocks = groups * a->shares.value; // the launch refuses more than an int holds
  a->lead_blocks = (int)lead_blocks;
  int64_t tiles = has_runs ? firt_divide_up(t->tokens, (int64_t)FIRT_CONV_WARPS * FIRT_CONV_RUN) : 0;
  char stub[640];
  (void)snprintf(
      stub, sizeof stub,
      "#include \"ptx/formats.cuh\"\n"
      "using Input = %s;\nusing Weight = %s;\nusing Bias = %s;\nusing Stored = %s;\n"
      "#define TAPS %d\n#define SILU %d\n#define HAS_RUNS %d\n#define IS_STAGED %d\n#define X_FOURS %d\n"
      "#define OUT_FOURS %d\n#define WEIGHT_FOURS %d\n#define BIAS_FOURS %d\n#define STATE_FOURS %d\n"
      "#define TOKEN_FOURS %d\n#include \"linear/conv.cuh\"\n",
      firt_element_type(call->dtype), firt_element_type(call->weight_dtype),
      firt_element_type(call->bias_dtype), firt_element_type(call->state_dtype), call->width, call->silu,
      has_runs, is_staged, firt_has_fours(a->x.data, call->dtype, a->channels, a->x.channel, a->x.token),
      firt_has_fours(a->out.data, call->dtype, a->channels, a->out.channel, a->out.token),
      fours_of(a->weight, call->weight_dtype, a->channels, call->width),
      !a->bias.data || firt_has_fours(a->bias.data, call->bias_dtype, a->channels, a->bias.row, 0),
      fours_of(a->state, call->state_dtype, a->channels, call->width - 1),
      is_staged && firt_has_fours(a->x.data, call->dtype, t->tokens, a->x.token, a->x.channel));
  firt_launch_config launch = {stub, a, .items = 1 + lead_blocks + tiles * a->slabs.value,
                               .items_per_block = 1, .block_x = FIRT_CONV_WARPS * FIRT_WARP};
  return firt_op_launch(op, "causal_conv", &launch);
}

// The checks

static firt_status check_beside(firt_named tensor, firt_tensor *x) {
  FIRT_TRY(firt_check_floats(tensor.name, tensor.tensor, true));
  return firt_check_same_device(tensor, (firt_named){"x", x});
}

static firt_status check_filter(conv_call *call, firt_tensor *x, firt_tensor *weight, firt_tensor *bias) {
  int channels = call->arguments.channels;
  FIRT_TRY(check_beside((firt_named){"weight", weight}, x));
  const firt_layout *layout = &weight->layout;
  if (layout->dims != 2 || layout->shape[0] != channels || layout->shape[1] < 1 ||
      layout->shape[1] > MOST_WIDTH)
    return firt_refuse("weight has shape %s, but must be [%d, W], with a W from 1 to %d", FIRT_SHAPE(layout),
                       channels, MOST_WIDTH);
  call->width = (int)layout->shape[1];
  call->weight_dtype = layout->dtype;
  call->arguments.weight = (firt_linear_state){weight->data, .row = firt_byte_stride(weight, 0),
                                               .column = firt_byte_stride(weight, 1)};
  if (!bias) return FIRT_OK;
  FIRT_TRY(check_beside((firt_named){"bias", bias}, x));
  if (bias->layout.dims != 1 || bias->layout.shape[0] != channels)
    return firt_refuse("bias has shape %s, but must be [%d], the channels of x", FIRT_SHAPE(&bias->layout),
                       channels);
  call->bias_dtype = bias->layout.dtype;
  call->arguments.bias = (firt_linear_state){bias->data, .row = firt_byte_stride(bias, 0)};
  return FIRT_OK;
}

static firt_status check_state(conv_call *call, firt_tensor *x, firt_tensor *state) {
  FIRT_TRY(check_beside((firt_named){"state", state}, x));
  FIRT_TRY(firt_check_writable("state", state));
  const firt_layout *layout = &state->layout;
  if (layout->dims != 3 || layout->shape[1] != call->arguments.channels ||
      layout->shape[2] != call->width - 1)
    return firt_refuse("state has shape %s, but must be [slots, C, W - 1], which is [slots, %d, %d]",
                       FIRT_SHAPE(layout), call->arguments.channels, call->width - 1);
  call->state_dtype = layout->dtype;
  call->arguments.state = (firt_linear_state){state->data, firt_byte_stride(state, 0), 0,
                                              firt_byte_stride(state, 1), firt_byte_stride(state, 2)};
  return FIRT_OK;
}

static firt_delta_operand operand_of(const firt_tensor *x) {
  return (firt_delta_operand){x->data, .token = firt_byte_stride(x, 0), .channel = firt_byte_stride(x, 1)};
}

firt_status firt_causal_conv(firt_tensor *x, firt_tensor *weight, const firt_causal_conv_options *options,
                             firt_stream *stream, firt_tensor **out) {
  FIRT_MARK("causal_conv");
  FIRT_REQUIRE(out);
  firt_causal_conv_options given;
  firt_state_tables tables;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  FIRT_TRY(firt_read_options("tables", given.tables, &tables, sizeof tables));
  FIRT_TRY(firt_check_floats("x", x, true));
  const firt_layout *layout = &x->layout;
  if (layout->dims != 2 || layout->shape[1] < 1 || layout->shape[1] > FIRT_MAX_LENGTH)
    return firt_refuse("x has shape %s, but must be [tokens, C], with 1 to %d channels", FIRT_SHAPE(layout),
                       FIRT_MAX_LENGTH);
  conv_call call = {{.x = operand_of(x), .channels = (int)layout->shape[1]},
                    .dtype = layout->dtype,
                    .bias_dtype = layout->dtype,
                    .state_dtype = layout->dtype,
                    .silu = given.silu};
  FIRT_TRY(check_filter(&call, x, weight, given.bias));
  if (given.state) FIRT_TRY(check_state(&call, x, given.state));
  FIRT_TRY(firt_locate_batch(&tables, (firt_named){"x", x}, given.state, &call.arguments.tables));

  FIRT_BEGIN_OP(op, layout->device, stream, !given.no_pdl);
  firt_op_input(&op, "x", x, FIRT_APART);
  firt_op_input(&op, "weight", weight, FIRT_APART);
  firt_op_input(&op, "bias", given.bias, FIRT_APART);
  FIRT_TRY(firt_declare_batch(&op, &tables, given.state));
  FIRT_TRY(firt_op_result(&op, "out", layout, true, out));
  call.arguments.out = operand_of(*out);
  return firt_op_end(&op, op.device == FIRT_CPU
                              ? firt_op_queue_reference(&op, conv_reference, &call, sizeof call)
                              : launch_conv(&op, &call, &tables));
}
