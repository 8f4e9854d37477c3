// The checks and the reference that RoPE and the append share.
#include "ops/layers/heads.h"

#include <inttypes.h>
#include <math.h>

#include "core/dtype.h"
#include "ops/element.h"
#include "ops/layers/spectrum.h"

// The checks

firt_status firt_check_heads(firt_named x, firt_named first) {
  enum { MOST_ELEMENTS = 1 << 28 }; // of a token, so that the kernel can count those of three in 32 bits
  FIRT_TRY(firt_check_activations(x));
  const firt_layout *layout = &x.tensor->layout;
  if (layout->dims != 3)
    return firt_refuse("%s has shape %s, but must be [tokens, heads, D]", x.name,
                       firt_format_shape(layout->dims, layout->shape).text);
  // Tokens with no elements take no memory, so nothing would bound the loops over them and their heads.
  if (layout->shape[1] == 0 || layout->shape[2] == 0 || layout->shape[1] > MOST_ELEMENTS / layout->shape[2])
    return firt_refuse("%s has shape %s, but a token must have 1 to %d elements", x.name,
                       firt_format_shape(layout->dims, layout->shape).text, MOST_ELEMENTS);
  FIRT_TRY(firt_check_same_kind(x, first));
  if (layout->shape[0] == first.tensor->layout.shape[0]) return FIRT_OK;
  return firt_refuse("%s has %" PRId64 " tokens, but %s has %" PRId64, x.name, layout->shape[0], first.name,
                     first.tensor->layout.shape[0]);
}

firt_status firt_check_token_indices(firt_named indices, firt_named first) {
  FIRT_TRY(firt_check_indices(indices, first));
  int64_t count = indices.tensor->layout.shape[0], tokens = first.tensor->layout.shape[0];
  if (count == tokens) return FIRT_OK;
  return firt_refuse("%s has %" PRId64 " entries, but %s has %" PRId64 " tokens", indices.name, count,
                     first.name, tokens);
}

firt_status firt_set_rotation(firt_heads_call *call, const firt_rotation *rotation) {
  const firt_tensor *q = call->moves[FIRT_MOVE_Q].from, *k = call->moves[FIRT_MOVE_K].from;
  if (q && k && firt_channel_count(q) != firt_channel_count(k))
    return firt_refuse("q has heads of %" PRId64 " channels, but k has %" PRId64 "; they must be the same",
                       firt_channel_count(q), firt_channel_count(k));
  firt_rotation given;
  FIRT_TRY(firt_read_options("rotation", rotation, &given, sizeof given));
  call->interleaved = given.interleaved;
  call->moves[FIRT_MOVE_Q].turns = call->moves[FIRT_MOVE_K].turns = true;
  return firt_spectrum_of(&given, firt_channel_count(q ? q : k), &call->spectrum);
}

// Strides

static int64_t bytes_along(const firt_tensor *tensor, int dim) {
  return tensor->layout.strides[dim] * firt_dtype_size(tensor->layout.dtype);
}

static firt_heads heads_of(const firt_tensor *tensor) {
  return (firt_heads){.data = tensor->data,
                      .token = bytes_along(tensor, 0),
                      .head = bytes_along(tensor, 1),
                      .channel = bytes_along(tensor, 2)};
}

firt_heads firt_source_of(const firt_move *move) { return heads_of(move->from); }

firt_heads firt_destination_of(const firt_heads_call *call, const firt_move *move) {
  if (move->home == FIRT_TO_TOKENS) return heads_of(move->to);
  return (firt_heads){.data = move->to->data,
                      .page = bytes_along(move->to, 0),
                      .token = bytes_along(move->to, call->heads_first ? 2 : 1),
                      .head = bytes_along(move->to, call->heads_first ? 1 : 2),
                      .channel = bytes_along(move->to, 3)};
}

int64_t firt_page_size(const firt_heads_call *call) {
  const firt_move *k = &call->moves[FIRT_MOVE_K];
  return k->home == FIRT_TO_TOKENS ? 1 : k->to->layout.shape[call->heads_first ? 2 : 1];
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

static void turn_channels(const firt_heads_call *call, const firt_move *move, const token_view *from,
                          const token_view *to, int64_t position) {
  const firt_spectrum *spectrum = &call->spectrum;
  for (int i = 0; i < spectrum->frequencies; i++) {
    double angle = 2 * M_PI * firt_frequency(spectrum, i) * (double)position;
    double cosine = spectrum->amplitude * cos(angle), sine = spectrum->amplitude * sin(angle);
    int first = call->interleaved ? 2 * i : i,
        second = first + (call->interleaved ? 1 : spectrum->frequencies);
    for (int64_t head = 0; head < move->from->layout.shape[1]; head++) {
      double x = load(from, head, first), y = load(from, head, second);
      store(to, head, first, scaled(x * cosine - y * sine, move));
      store(to, head, second, scaled(y * cosine + x * sine, move));
    }
  }
}

static void copy_channels(const firt_move *move, const token_view *from, const token_view *to, int first) {
  for (int64_t head = 0; head < move->from->layout.shape[1]; head++) {
    for (int64_t i = first; i < firt_channel_count(move->from); i++) {
      if (move->scale == 1)
        firt_convert_element(to->dtype, element_at(to, head, i), from->dtype, element_at(from, head, i));
      else
        store(to, head, i, scaled(load(from, head, i), move));
    }
  }
}

void firt_move_token(const firt_heads_call *call, int64_t token, int64_t slot, int64_t position) {
  int64_t page = firt_page_size(call);
  for (const firt_move *move = call->moves; move < call->moves + FIRT_MOVES; move++) {
    bool is_cached = move->home != FIRT_TO_TOKENS;
    if (!move->from || (is_cached && slot < 0)) continue;
    token_view from = {firt_source_of(move), move->from->layout.dtype, 0};
    token_view to = {firt_destination_of(call, move), move->to->layout.dtype, 0};
    from.start = token * from.heads.token;
    to.start =
        is_cached ? slot / page * to.heads.page + slot % page * to.heads.token : token * to.heads.token;
    if (move->turns && position != FIRT_NO_POSITION) turn_channels(call, move, &from, &to, position);
    if (move->to != move->from)
      copy_channels(move, &from, &to, move->turns ? 2 * call->spectrum.frequencies : 0);
  }
}
