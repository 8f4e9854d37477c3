// Rotary position embeddings, as a move of each token's heads that may rotate and scale them on the way. The
// append is the same move into a cache, so it shares these checks, this reference and this launch.
#include <inttypes.h>
#include <math.h>

#include "core/core.h"
#include "ops/layers/layers.h"

// The checks

firt_status firt_check_heads(firt_named x, firt_named first) {
  enum { MOST_ELEMENTS = 1 << 28 }; // of a token, so that the kernel can count those of three in 32 bits
  FIRT_TRY(firt_check_activations(x));
  const firt_layout *layout = &x.tensor->layout;
  if (layout->dims != 3)
    return firt_refuse("%s has shape %s, but must be [tokens, heads, D]", x.name, FIRT_SHAPE(layout));
  // Tokens with no elements take no memory, so nothing would bound the loops over them and their heads.
  if (layout->shape[1] == 0 || layout->shape[2] == 0 || layout->shape[1] > MOST_ELEMENTS / layout->shape[2])
    return firt_refuse("%s has shape %s, but a token must have 1 to %d elements", x.name, FIRT_SHAPE(layout),
                       MOST_ELEMENTS);
  FIRT_TRY(firt_check_same_kind(x, first));
  if (layout->shape[0] == first.tensor->layout.shape[0]) return FIRT_OK;
  return firt_refuse("%s has %" PRId64 " tokens, but %s has %" PRId64, x.name, layout->shape[0], first.name,
                     first.tensor->layout.shape[0]);
}

static firt_status check_token_count(firt_named indices, firt_named first) {
  int64_t count = firt_channels_of(indices.tensor), tokens = first.tensor->layout.shape[0];
  if (count == tokens) return FIRT_OK;
  return firt_refuse("%s has %" PRId64 " entries%s, but %s has %" PRId64 " tokens", indices.name, count,
                     indices.tensor->layout.dims > 1 ? " in a row" : "", first.name, tokens);
}

firt_status firt_check_token_indices(firt_named indices, firt_named first) {
  FIRT_TRY(firt_check_list(indices, FIRT_INDICES, first));
  return check_token_count(indices, first);
}

static firt_status check_positions(const firt_rope_call *call, firt_named first) {
  firt_named positions = {"positions", call->positions};
  if (!positions.tensor) return FIRT_OK;
  FIRT_TRY(firt_check_list(positions, FIRT_POSITIONS, first));
  const int *sections = call->rotary.extras.sections;
  if (positions.tensor->layout.dims > 1 && !sections[0] && !sections[1] && !sections[2])
    return firt_refuse(
        "positions has 3 rows, but scaling has no mrope_section; without one it must have 1 dimension");
  return check_token_count(positions, first);
}

static firt_status set_lengths(firt_rope_call *call, const firt_rotation *rotation, firt_named first) {
  if (rotation->seq_len < 0)
    return firt_refuse("seq_len is %" PRId64 ", but must not be negative", rotation->seq_len);
  if (rotation->seq_len && rotation->seq_lens)
    return firt_refuse("seq_len and seq_lens are both given, but only one may be");
  if (rotation->seq_lens)
    FIRT_TRY(firt_check_token_indices((firt_named){"seq_len", rotation->seq_lens}, first));
  if (call->rotary.extras.short_length == 0) return FIRT_OK;
  call->length = rotation->seq_len;
  call->lengths = rotation->seq_lens;
  return FIRT_OK;
}

firt_status firt_set_rotation(firt_rope_call *call, const firt_rotation *rotation) {
  firt_move *q = &call->moves[FIRT_MOVE_Q], *k = &call->moves[FIRT_MOVE_K];
  firt_named first = {q->from ? "q" : "k", q->from ? q->from : k->from};
  firt_rotation given;
  FIRT_TRY(firt_read_options("rotation", rotation, &given, sizeof given));
  int64_t channels = firt_channels_of(first.tensor);
  int64_t k_channels = q->from && k->from ? firt_channels_of(k->from) : channels;
  if (k_channels != channels && !given.trailing)
    return firt_refuse("q has heads of %" PRId64 " channels, but k has %" PRId64 "; they must be the same",
                       channels, k_channels);
  FIRT_TRY(firt_rotary_of(&given, first, &call->rotary));
  int rotary_dim = 2 * call->rotary.inv_freq.frequencies;
  if (rotary_dim > k_channels)
    return firt_refuse("rotary_dim is %d, but k has heads of %" PRId64 " channels", rotary_dim, k_channels);
  call->interleaved = given.interleaved;
  call->trailing = given.trailing;
  q->rotates = k->rotates = true;
  q->has_temperature = q->from && call->rotary.extras.beta != 0;
  FIRT_TRY(check_positions(call, first));
  return set_lengths(call, &given, first);
}

void firt_declare_rope(firt_op *op, const firt_rope_call *call) {
  for (int i = 0; i < FIRT_MOVES; i++) {
    firt_op_use(op, call->moves[i].from, false);
    firt_op_use(op, call->moves[i].to, true);
  }
  firt_op_use(op, call->positions, false);
  firt_op_use(op, call->lengths, false);
  firt_op_use(op, call->rotary.cos, false);
  firt_op_use(op, call->rotary.sin, false);
  for (int i = 0; i < FIRT_COUNT(call->rotary.lists); i++)
    firt_op_use(op, call->rotary.lists[i].tensor, false);
}

// Lengths, channels and strides

bool firt_lacks_length(const firt_rope_call *call) {
  return call->rotary.extras.short_length > 0 && !call->length && !call->lengths;
}

// The length of a sequence that holds all these positions, which are on the CPU.
static int64_t length_of(const firt_tensor *positions) {
  int64_t greatest = 0, count = firt_tensor_count(positions);
  for (int64_t i = 0; i < count; i++) greatest = firt_max(greatest, firt_index_at(positions, i));
  return firt_length_through(greatest);
}

typedef struct channel_span {
  int first, count;
} channel_span;

static channel_span rotary_channels(const firt_rope_call *call, const firt_move *move) {
  int count = move->rotates ? 2 * call->rotary.inv_freq.frequencies : 0;
  return (channel_span){call->trailing ? (int)firt_channels_of(move->from) - count : 0, count};
}

static channel_span passthrough_channels(const firt_rope_call *call, const firt_move *move) {
  int rotary_dim = rotary_channels(call, move).count;
  return (channel_span){call->trailing ? 0 : rotary_dim, (int)firt_channels_of(move->from) - rotary_dim};
}

static int64_t bytes_along(const firt_tensor *tensor, int dim) {
  return tensor->layout.strides[dim] * firt_dtype_size(tensor->layout.dtype);
}

static firt_heads heads_of(const firt_tensor *tensor) {
  return (firt_heads){.data = tensor->data,
                      .token = bytes_along(tensor, 0),
                      .head = bytes_along(tensor, 1),
                      .channel = bytes_along(tensor, 2)};
}

static firt_heads destination_of(const firt_rope_call *call, const firt_move *move) {
  if (move->destination == FIRT_TO_TOKENS) return heads_of(move->to);
  return (firt_heads){.data = move->to->data,
                      .page = bytes_along(move->to, 0),
                      .token = bytes_along(move->to, call->heads_first ? 2 : 1),
                      .head = bytes_along(move->to, call->heads_first ? 1 : 2),
                      .channel = bytes_along(move->to, 3)};
}

int64_t firt_page_size(const firt_rope_call *call) {
  const firt_move *k = &call->moves[FIRT_MOVE_K];
  return k->destination == FIRT_TO_TOKENS ? 1 : k->to->layout.shape[call->heads_first ? 2 : 1];
}

// The reference

// One token's heads.
typedef struct token_view {
  firt_heads heads;
  firt_dtype dtype;
  int64_t start;
} token_view;

static void *element_at(const token_view *view, int64_t head, int64_t channel) {
  return view->heads.data + view->start + head * view->heads.head + channel * view->heads.channel;
}

static double load(const token_view *view, int64_t head, int64_t channel) {
  return firt_load(view->dtype, element_at(view, head, channel), 0);
}

static void store(const token_view *view, int64_t head, int64_t channel, double value) {
  firt_store(view->dtype, element_at(view, head, channel), 0, value);
}

// The quotient is in f32, as engines have it.
static double scaled(double x, const firt_move *move) {
  return move->scale == 1 ? x : (float)(x / (float)move->scale);
}

static double angle_entry(const firt_tensor *table, int64_t position, int pair) {
  return firt_load(table->layout.dtype, table->data,
                   position * table->layout.strides[0] + pair * table->layout.strides[1]);
}

static void rotate_channels(const firt_rope_call *call, const firt_move *move, const token_view *from,
                            const token_view *to, const firt_token_extras *token_extras) {
  const firt_inv_freq *inv_freq = &call->rotary.inv_freq;
  firt_rope_extras extras = call->rotary.extras;
  for (int i = 0; i < FIRT_COUNT(extras.lists); i++)
    extras.lists[i] = firt_table_of(call->rotary.lists[i].tensor);
  double amplitude = inv_freq->amplitude * (move->has_temperature ? token_extras->temperature : 1);
  for (int i = 0; i < inv_freq->frequencies; i++) {
    double angle = 2 * M_PI * firt_token_cycles(&extras, token_extras, i, firt_inv_freq_at(inv_freq, i));
    double cosine = amplitude * cos(angle), sine = amplitude * sin(angle);
    if (call->rotary.cos) {
      cosine = angle_entry(call->rotary.cos, token_extras->positions[0], i);
      sine = angle_entry(call->rotary.sin, token_extras->positions[0], i);
    }
    int first = rotary_channels(call, move).first + (call->interleaved ? 2 * i : i),
        second = first + (call->interleaved ? 1 : inv_freq->frequencies);
    for (int64_t head = 0; head < move->from->layout.shape[1]; head++) {
      double x = load(from, head, first), y = load(from, head, second);
      store(to, head, first, scaled(x * cosine - y * sine, move));
      store(to, head, second, scaled(y * cosine + x * sine, move));
    }
  }
}

static void copy_channels(const firt_move *move, const token_view *from, const token_view *to,
                          channel_span channels, double temperature) {
  for (int64_t head = 0; head < move->from->layout.shape[1]; head++) {
    for (int i = channels.first; i < channels.first + channels.count; i++) {
      if (move->scale == 1 && temperature == 1)
        firt_convert_element(to->dtype, element_at(to, head, i), from->dtype, element_at(from, head, i));
      else
        store(to, head, i, scaled(temperature * load(from, head, i), move));
    }
  }
}

// A negative slot skips the caches, and FIRT_NO_POSITION all that rotates.
static void move_token(const firt_rope_call *call, int64_t token, int64_t slot,
                       const firt_token_extras *token_extras) {
  int64_t page = firt_page_size(call);
  for (const firt_move *move = call->moves; move < call->moves + FIRT_MOVES; move++) {
    bool is_cached = move->destination != FIRT_TO_TOKENS;
    if (!move->from || (is_cached && slot < 0)) continue;
    token_view from = {heads_of(move->from), move->from->layout.dtype, 0};
    token_view to = {destination_of(call, move), move->to->layout.dtype, 0};
    from.start = token * from.heads.token;
    to.start =
        is_cached ? slot / page * to.heads.page + slot % page * to.heads.token : token * to.heads.token;
    if (move->rotates && token_extras->positions[0] != FIRT_NO_POSITION)
      rotate_channels(call, move, &from, &to, token_extras);
    double temperature = move->has_temperature ? token_extras->temperature : 1;
    if (move->to != move->from || temperature != 1)
      copy_channels(move, &from, &to, passthrough_channels(call, move), temperature);
  }
}

// Checks positions that the host can read against the rows of cos and sin.
static firt_status check_angle_rows(const firt_rope_call *call, const int64_t *found) {
  for (int64_t token = 0; call->rotary.cos && token < call->tokens; token++) {
    int64_t rows = call->rotary.cos->layout.shape[0];
    int64_t position = call->positions ? firt_index_at(call->positions, token)
                                       : found[FIRT_FOUND_POSITIONS * call->tokens + token];
    if (position != FIRT_NO_POSITION && (position < 0 || position >= rows))
      return firt_refuse("a position is %" PRId64 ", but cos has %" PRId64 " rows (positions count from 0)",
                         position, rows);
  }
  return FIRT_OK;
}

firt_status firt_rope_reference(const firt_rope_call *call, const int64_t *found) {
  FIRT_TRY(firt_check_rotary_lists(&call->rotary));
  FIRT_TRY(check_angle_rows(call, found));
  const firt_tensor *positions = call->positions;
  int64_t tokens = call->tokens;
  int64_t common_length = positions && firt_lacks_length(call) ? length_of(positions) : call->length;
  for (int64_t token = 0; token < tokens; token++) {
    int64_t slot = -1, implied = FIRT_NO_POSITION, length = common_length;
    if (found) {
      slot = found[token];
      implied = found[FIRT_FOUND_POSITIONS * tokens + token];
      if (!length) length = found[FIRT_FOUND_LENGTHS * tokens + token];
    }
    if (call->lengths) length = firt_index_at(call->lengths, token);
    firt_token_extras token_extras;
    for (int row = 0; row < FIRT_POSITION_ROWS; row++)
      token_extras.positions[row] =
          positions ? firt_index_at(positions, (positions->layout.dims > 1 ? row * tokens : 0) + token)
                    : implied;
    firt_set_token_extras(&call->rotary.extras, call->rotary.inv_freq.frequencies, length, &token_extras);
    move_token(call, token, slot, &token_extras);
  }
  return FIRT_OK;
}

// The launch cuts the moves into parts, and each token's parts among threads

static int vector_width(const firt_rope_call *call, firt_dtype dtype) {
  const firt_move *q = &call->moves[FIRT_MOVE_Q], *k = &call->moves[FIRT_MOVE_K],
                  *v = &call->moves[FIRT_MOVE_V];
  int width = FIRT_VECTOR_WIDTH(dtype, q->from, q->to, k->from, k->to, v->from, v->to);
  return call->rotary.inv_freq.frequencies % width == 0 ? width : 1;
}

static firt_heads from_channel(firt_heads heads, int channel) {
  heads.data += channel * heads.channel;
  return heads;
}

typedef struct cutter {
  const firt_rope_call *call;
  firt_rope_arguments *arguments;
  int width, parts;
} cutter;

// The vectors of a pair are half a part apart, so that neighbouring threads touch neighbouring bytes. Only
// single elements that rotate with their neighbours pair otherwise.
static void add_part(cutter *cut, const firt_move *move, channel_span span, bool rotates) {
  int heads = (int)move->from->layout.shape[1], first = span.first, channels = span.count;
  if (channels == 0) return;
  int head_pairs = (int)firt_divide_up(channels / cut->width, 2);
  if (!rotates && head_pairs > 8) head_pairs = (int)firt_divide_up(head_pairs, 8) * 8; // whole cache lines
  bool neighbours = rotates && cut->call->interleaved && cut->width == 1;
  cut->arguments->parts[cut->parts++] =
      (firt_part){.from = from_channel(heads_of(move->from), first),
                  .to = from_channel(destination_of(cut->call, move), first),
                  .head_pairs = firt_divisor_of(head_pairs),
                  .scale = (float)move->scale,
                  .inverse_scale = 1 / (float)move->scale,
                  .first_pair = cut->arguments->pairs,
                  .channels = channels,
                  .step = neighbours ? 2 : cut->width,
                  .gap = neighbours ? 1 : head_pairs * cut->width,
                  .destination = move->destination,
                  .rotates = rotates,
                  .has_temperature = move->has_temperature};
  cut->arguments->pairs += heads * head_pairs;
}

static void cut_into_parts(const firt_rope_call *call, int width, firt_rope_arguments *arguments) {
  cutter cut = {.call = call, .arguments = arguments, .width = width};
  for (const firt_move *move = call->moves; move < call->moves + FIRT_MOVES; move++) {
    if (!move->from) continue;
    add_part(&cut, move, rotary_channels(call, move), true);
    if (move->to != move->from || move->has_temperature)
      add_part(&cut, move, passthrough_channels(call, move), false);
  }
  for (int i = cut.parts; i < FIRT_MOST_PARTS; i++) arguments->parts[i].first_pair = arguments->pairs;
}

static bool has_extras(const firt_rope_call *call) {
  return call->rotary.lists[0].tensor || call->rotary.extras.short_length > 0 ||
         call->moves[FIRT_MOVE_Q].has_temperature || (call->positions && call->positions->layout.dims > 1);
}

static firt_kernel_name name_kernel(const firt_rope_call *call, firt_dtype dtype, int width, bool is_append) {
  const firt_move *k = &call->moves[FIRT_MOVE_K], *v = &call->moves[FIRT_MOVE_V];
  const char *pairing = !call->rotary.inv_freq.frequencies ? "NONE"
                        : call->interleaved && width > 1   ? "WITHIN"
                                                           : "ACROSS";
  const char *extras = has_extras(call) ? "true" : "false";
  const char *table = call->rotary.cos ? firt_element_type(call->rotary.cos->layout.dtype) : "void";
  if (!is_append)
    return firt_instance("rope<%s, %d, Rotary::%s, %s, %s>", firt_element_type(dtype), width, pairing, extras,
                         table);
  return firt_instance("append_kv<%s, %d, Rotary::%s, %s, %s, %s, %s, %s>", firt_element_type(dtype), width,
                       pairing, extras, table, firt_element_type(k->to->layout.dtype),
                       firt_element_type((v->to ? v : k)->to->layout.dtype),
                       k->scale != 1 || (v->to && v->scale != 1) ? "true" : "false");
}

// The host does not wait for positions that are on the GPU, so a kernel finds the length that they imply.
static firt_status launch_length(firt_op *op, firt_rope_arguments *rope) {
  firt_tensor *length = NULL;
  FIRT_TRY(firt_op_scratch(op, FIRT_I64, 1, true, &length));
  rope->lengths = firt_table_of(length);
  firt_length_arguments arguments = {rope->positions, (void *)length->data};
  firt_launch_config launch = {FIRT_STUB("layers/rope.cuh"), &arguments, .items = 1, .items_per_block = 1,
                               .block_x = FIRT_LENGTH_THREADS};
  return firt_op_launch(
      op, rope->positions.width ? "sequence_length<FIRT_POSITION_ROWS>" : "sequence_length<1>", &launch);
}

static firt_table angle_table(const firt_tensor *table) {
  return (firt_table){.data = table->data,
                      .step = bytes_along(table, 0),
                      .along = bytes_along(table, 1),
                      .count = table->layout.shape[0]};
}

// Fills in what the kernel reads beside the heads.
static firt_status set_rotation_arguments(firt_op *op, const firt_rope_call *call,
                                          firt_rope_arguments *arguments) {
  arguments->inv_freq = call->rotary.inv_freq;
  arguments->extras = call->rotary.extras;
  arguments->length = call->length;
  if (call->rotary.cos) {
    if (call->positions && call->positions->layout.device == FIRT_CPU) FIRT_TRY(check_angle_rows(call, NULL));
    arguments->cos = angle_table(call->rotary.cos);
    arguments->sin = angle_table(call->rotary.sin);
    FIRT_TRY(firt_mailbox(op->device, &arguments->paging.mailbox));
  }
  FIRT_TRY(firt_list_for_kernel(op, call->positions, &arguments->positions));
  FIRT_TRY(firt_list_for_kernel(op, call->lengths, &arguments->lengths));
  for (int i = 0; i < FIRT_COUNT(call->rotary.lists); i++)
    FIRT_TRY(firt_list_for_kernel(op, call->rotary.lists[i].tensor, &arguments->extras.lists[i]));
  if (call->positions && firt_lacks_length(call)) {
    if (call->positions->layout.device == FIRT_CPU)
      arguments->length = length_of(call->positions);
    else
      FIRT_TRY(launch_length(op, arguments));
  }
  if (arguments->lengths.count == 1) arguments->lengths.step = 0; // one length serves all tokens
  return FIRT_OK;
}

firt_status firt_launch_rope(firt_op *op, const firt_rope_call *call, firt_rope_arguments *arguments) {
  FIRT_TRY(firt_check_rotary_lists(&call->rotary));
  if (call->tokens == 0) return FIRT_OK;
  arguments->tokens = call->tokens;
  FIRT_TRY(set_rotation_arguments(op, call, arguments));
  firt_dtype dtype =
      call->moves[call->moves[FIRT_MOVE_K].from ? FIRT_MOVE_K : FIRT_MOVE_Q].from->layout.dtype;
  int width = vector_width(call, dtype);
  cut_into_parts(call, width, arguments);

  firt_launch_config launch = {.stub = FIRT_STUB("layers/rope.cuh"), .arguments = arguments};
  int frequencies = arguments->inv_freq.frequencies;
  int most_tokens = (int)firt_min(FIRT_MOST_BLOCK_TOKENS, FIRT_MOST_ANGLES / firt_max(frequencies, 1));
  arguments->slices = firt_slice_rows(&launch, firt_divide_up(arguments->tokens, FIRT_THREAD_TOKENS),
                                      arguments->pairs, most_tokens / FIRT_THREAD_TOKENS);
  return firt_op_launch(op, name_kernel(call, dtype, width, arguments->paging.page.value > 0).text, &launch);
}

// firt_rope

static firt_status rope_reference(const void *arguments) { return firt_rope_reference(arguments, NULL); }

static firt_status launch_rope(firt_op *op, const firt_rope_call *call) {
  return firt_launch_rope(op, call, &(firt_rope_arguments){0});
}

static firt_status add_move(firt_move *move, firt_named from, firt_named to, firt_named first) {
  if (!from.tensor)
    return to.tensor ? firt_refuse("%s is given, but %s is not", to.name, from.name) : FIRT_OK;
  FIRT_TRY(firt_check_heads(from, first));
  if (to.tensor) {
    FIRT_TRY(firt_tensor_result(to.name, &from.tensor->layout, NULL, &to.tensor));
    FIRT_TRY(firt_check_apart_or_same(to, from));
  } else {
    FIRT_TRY(firt_check_writable(from.name, from.tensor));
  }
  bool in_place = !to.tensor || firt_same_view(to.tensor, from.tensor);
  *move = (firt_move){.from = from.tensor, .to = in_place ? from.tensor : to.tensor, .scale = 1};
  return FIRT_OK;
}

static firt_status add_moves(firt_rope_call *call, firt_named q, firt_named k,
                             const firt_rope_options *options) {
  firt_named first = q.tensor ? q : k, q_out = {"q's out", options->q_out},
             k_out = {"k's out", options->k_out};
  FIRT_TRY(add_move(&call->moves[FIRT_MOVE_Q], q, q_out, first));
  FIRT_TRY(add_move(&call->moves[FIRT_MOVE_K], k, k_out, first));
  FIRT_TRY(firt_check_handle("positions", call->positions, FIRT_TENSOR));
  call->tokens = first.tensor->layout.shape[0];
  FIRT_TRY(firt_check_apart(q_out, k));
  FIRT_TRY(firt_check_apart(k_out, q));
  return firt_check_apart(q_out.tensor ? q_out : q, k_out.tensor ? k_out : k);
}

firt_status firt_rope(firt_tensor *q, firt_tensor *k, firt_tensor *positions,
                      const firt_rope_options *options, firt_stream *stream) {
  FIRT_MARK("rope");
  if (!q && !k) return firt_refuse("q and k are both missing, but at least one must be a tensor");
  firt_rope_options given;
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  firt_rope_call call = {.positions = positions};
  FIRT_TRY(add_moves(&call, (firt_named){"q", q}, (firt_named){"k", k}, &given));
  FIRT_TRY(firt_set_rotation(&call, given.rotation));
  FIRT_BEGIN_OP(op, (q ? q : k)->layout.device, stream, !given.no_pdl);
  firt_declare_rope(&op, &call);
  return FIRT_DISPATCH_OP(&op, &call, rope_reference, launch_rope);
}
