// RoPE's inv_freq and amplitude under each rope_type. They are those of Hugging Face's transformers, but in
// float64.
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/layers/layers.h"

// Wide enough for any model, and narrow enough that no frequency or amplitude overflows.
#define LEAST_SETTING 1e-30
#define MOST_SETTING 1e30

static double value_or(firt_number number, double absent) { return number.given ? number.value : absent; }

static firt_status check_positive(const char *name, double value) {
  if (value >= LEAST_SETTING && value <= MOST_SETTING) return FIRT_OK;
  return firt_refuse("%s is %g, but must be from %g to %g", name, value, LEAST_SETTING, MOST_SETTING);
}

static firt_status check_needed(const char *name, firt_number number, const char *type) {
  if (!number.given) return firt_refuse("scaling has no %s, which rope_type \"%s\" needs", name, type);
  return check_positive(name, number.value);
}

// Checks a length, which a configuration may have outside its scaling table.
static firt_status check_length(const char *name, firt_number length, const char *user) {
  if (length.given) return check_positive(name, length.value);
  return firt_refuse("scaling has no %s, which %s needs; give the configuration's, in scaling or beside it",
                     name, user);
}

static firt_status count_frequencies(const firt_rotation *rotation, int64_t channels, int *frequencies) {
  int64_t rotary_dim = rotation->rotary_dim ? rotation->rotary_dim : channels;
  double part = value_or(rotation->partial_rotary_factor, 1);
  if (!(part > 0 && part <= 1))
    return firt_refuse("partial_rotary_factor is %g, but must be above 0 and at most 1", part);
  if (rotation->type == FIRT_ROPE_PROPORTIONAL) {
    if (rotary_dim != channels)
      return firt_refuse("rotary_dim is %d, but rope_type \"proportional\" pairs all of a head's %" PRId64
                         " channels; partial_rotary_factor says how many turn",
                         rotation->rotary_dim, channels);
  } else if (rotation->partial_rotary_factor.given) {
    rotary_dim = (int64_t)((double)channels * part);
    if (rotation->rotary_dim && rotation->rotary_dim != rotary_dim)
      return firt_refuse("rotary_dim is %d, but partial_rotary_factor makes it %" PRId64,
                         rotation->rotary_dim, rotary_dim);
  }
  int most = 2 * FIRT_MOST_FREQUENCIES;
  if (rotary_dim < 2 || rotary_dim % 2 != 0 || rotary_dim > channels || rotary_dim > most)
    return firt_refuse("rotary_dim is %" PRId64
                       ", but must be even, from 2 to %d, and within a head's %" PRId64 " channels",
                       rotary_dim, most, channels);
  *frequencies = (int)(rotary_dim / 2);
  return FIRT_OK;
}

static firt_status scale_linearly(const firt_rotation *rotation, const char *type, firt_inv_freq *inv_freq) {
  FIRT_TRY(check_needed("factor", rotation->factor, type));
  inv_freq->slowed = 1 / rotation->factor.value;
  return FIRT_OK;
}

// A frequency is slowed if it makes fewer than low_freq_factor cycles in the original context, and is kept
// if it makes more than high_freq_factor.
static firt_status scale_as_llama3(const firt_rotation *rotation, firt_inv_freq *inv_freq) {
  FIRT_TRY(scale_linearly(rotation, "llama3", inv_freq));
  FIRT_TRY(check_length("original_max_position_embeddings", rotation->original_max_position_embeddings,
                        "rope_type \"llama3\""));
  FIRT_TRY(check_needed("low_freq_factor", rotation->low_freq_factor, "llama3"));
  FIRT_TRY(check_needed("high_freq_factor", rotation->high_freq_factor, "llama3"));
  double low = rotation->low_freq_factor.value, high = rotation->high_freq_factor.value;
  if (high < low)
    return firt_refuse("high_freq_factor is %g, but must be at least low_freq_factor's %g", high, low);
  double span = fmax(high - low, low * 1e-12); // equal factors make a step
  inv_freq->share = -low / span;
  inv_freq->share_by_frequency = rotation->original_max_position_embeddings.value / span;
  return FIRT_OK;
}

// A YaRN setting of 0 counts as absent.
static double nonzero_or(firt_number number, double absent) {
  return number.given && number.value != 0 ? number.value : absent;
}

static double yarn_amplitude(const firt_rotation *rotation) {
  double growth = 0.1 * log(fmax(rotation->factor.value, 1));
  double mscale = nonzero_or(rotation->mscale, 0), all_dim = nonzero_or(rotation->mscale_all_dim, 0);
  double derived = mscale != 0 && all_dim != 0 ? (1 + growth * mscale) / (1 + growth * all_dim) : 1 + growth;
  return value_or(rotation->attention_factor, derived);
}

// The index, not a whole number, of the frequency that makes `cycles` cycles in the original context.
static double index_with_cycles(const firt_rotation *rotation, const firt_inv_freq *inv_freq, double cycles) {
  return log2(2 * M_PI * cycles / rotation->original_max_position_embeddings.value) / inv_freq->log2_step;
}

// Between the frequencies that make beta_fast and beta_slow cycles, the blend is linear in the index.
static firt_status scale_as_yarn(const firt_rotation *rotation, firt_inv_freq *inv_freq) {
  double fast = nonzero_or(rotation->beta_fast, 32), slow = nonzero_or(rotation->beta_slow, 1);
  FIRT_TRY(scale_linearly(rotation, "yarn", inv_freq));
  FIRT_TRY(check_length("original_max_position_embeddings", rotation->original_max_position_embeddings,
                        "rope_type \"yarn\""));
  FIRT_TRY(check_positive("beta_fast", fast));
  FIRT_TRY(check_positive("beta_slow", slow));
  if (inv_freq->log2_step >= 0)
    return firt_refuse("theta is %g, but must be above 1 for rope_type \"yarn\"", rotation->theta.value);
  double low = index_with_cycles(rotation, inv_freq, fast),
         high = index_with_cycles(rotation, inv_freq, slow);
  low = fmax(rotation->no_truncate ? low : floor(low), 0);
  high = fmin(rotation->no_truncate ? high : ceil(high), 2 * inv_freq->frequencies - 1);
  double span = high == low ? 0.001 : high - low;
  inv_freq->share = 1 + low / span;
  inv_freq->share_by_index = -1 / span;
  inv_freq->amplitude = yarn_amplitude(rotation);
  return check_positive("attention_factor", inv_freq->amplitude);
}

// The first frequencies are those of a whole head, and the rest are 0.
static firt_status scale_proportionally(const firt_rotation *rotation, firt_inv_freq *inv_freq) {
  double factor = value_or(rotation->factor, 1);
  FIRT_TRY(check_positive("factor", factor));
  inv_freq->first /= factor;
  inv_freq->slowed = 0;
  inv_freq->share = floor(value_or(rotation->partial_rotary_factor, 1) * inv_freq->frequencies);
  inv_freq->share_by_index = -1;
  return FIRT_OK;
}

// NTK scaling raises theta so that the lowest frequency is divided by alpha, or by what the length asks for.
static firt_status scale_dynamically(const firt_rotation *rotation, firt_rotary *rotary) {
  firt_inv_freq *inv_freq = &rotary->inv_freq;
  if (nonzero_or(rotation->alpha, 0) != 0) {
    FIRT_TRY(check_positive("alpha", rotation->alpha.value));
    inv_freq->log2_step -= log2(rotation->alpha.value) / fmax(inv_freq->frequencies - 1, 1);
    return FIRT_OK;
  }
  FIRT_TRY(check_needed("factor", rotation->factor, "dynamic"));
  FIRT_TRY(
      check_length("max_position_embeddings", rotation->max_position_embeddings, "rope_type \"dynamic\""));
  rotary->extras.short_length = rotation->max_position_embeddings.value;
  rotary->extras.stretch = rotation->factor.value / rotation->max_position_embeddings.value;
  return FIRT_OK;
}

static firt_status scale_as_longrope(const firt_rotation *rotation, firt_rotary *rotary) {
  const char *user = "rope_type \"longrope\"";
  rotary->lists[0] = (firt_named){"short_factor", rotation->short_factor};
  rotary->lists[1] = (firt_named){"long_factor", rotation->long_factor};
  for (int i = 0; i < FIRT_COUNT(rotary->lists); i++)
    if (!rotary->lists[i].tensor)
      return firt_refuse("scaling has no %s, which %s needs", rotary->lists[i].name, user);
  FIRT_TRY(
      check_length("original_max_position_embeddings", rotation->original_max_position_embeddings, user));
  double original = rotary->extras.short_length = rotation->original_max_position_embeddings.value;
  double *amplitude = &rotary->inv_freq.amplitude;
  if (rotation->attention_factor.given) {
    *amplitude = rotation->attention_factor.value;
  } else {
    FIRT_TRY(rotation->factor.given
                 ? check_positive("factor", rotation->factor.value)
                 : check_length("max_position_embeddings", rotation->max_position_embeddings, user));
    double factor = value_or(rotation->factor, rotation->max_position_embeddings.value / original);
    if (factor > 1) *amplitude = sqrt(1 + log(factor) / log(original));
  }
  return check_positive("attention_factor", *amplitude);
}

static firt_status take_frequencies(const firt_rotation *rotation, firt_rotary *rotary) {
  if (rotation->theta.given || rotation->type != FIRT_ROPE_DEFAULT)
    return firt_refuse("inv_freq and %s are both given, but only one may set the frequencies",
                       rotation->theta.given ? "theta" : "a rope_type");
  rotary->lists[0] = (firt_named){"inv_freq", rotation->inv_freq};
  rotary->extras.multiplies = true;
  rotary->inv_freq.log2_step = 0;
  rotary->inv_freq.amplitude = value_or(rotation->attention_factor, 1);
  return check_positive("attention_factor", rotary->inv_freq.amplitude);
}

static firt_status scale(const firt_rotation *rotation, firt_rotary *rotary) {
  if (rotation->type != FIRT_ROPE_LONGROPE && (rotation->short_factor || rotation->long_factor))
    return firt_refuse("scaling has a short_factor or long_factor, but its rope_type is not \"longrope\"");
  if (rotation->type != FIRT_ROPE_DYNAMIC && rotation->alpha.given)
    return firt_refuse("scaling has an alpha, but its rope_type is not \"dynamic\"");
  if (rotation->inv_freq) FIRT_TRY(take_frequencies(rotation, rotary));
  switch (rotation->type) {
  case FIRT_ROPE_DEFAULT:
    if (value_or(rotation->factor, 1) == 1) return FIRT_OK;
    return firt_refuse("scaling has a factor of %g, but no rope_type that uses one", rotation->factor.value);
  case FIRT_ROPE_LINEAR: return scale_linearly(rotation, "linear", &rotary->inv_freq);
  case FIRT_ROPE_LLAMA3: return scale_as_llama3(rotation, &rotary->inv_freq);
  case FIRT_ROPE_YARN: return scale_as_yarn(rotation, &rotary->inv_freq);
  case FIRT_ROPE_DYNAMIC: return scale_dynamically(rotation, rotary);
  case FIRT_ROPE_LONGROPE: return scale_as_longrope(rotation, rotary);
  case FIRT_ROPE_PROPORTIONAL: return scale_proportionally(rotation, &rotary->inv_freq);
  }
  return firt_refuse("type is %d, which is not a firt_rope_type", (int)rotation->type);
}

// Settings that go with any rope_type

// transformers cuts interleaved sections off at the last pair. Too few pairs mean a wrong rotary_dim.
static firt_status set_sections(const firt_rotation *rotation, firt_rotary *rotary) {
  const int *sections = rotation->mrope_section, frequencies = rotary->inv_freq.frequencies;
  if (!sections[0] && !sections[1] && !sections[2])
    return rotation->mrope_interleaved ? firt_refuse("scaling has mrope_interleaved, but no mrope_section")
                                       : FIRT_OK;
  int64_t sum = (int64_t)sections[0] + sections[1] + sections[2];
  if (sections[0] < 0 || sections[1] < 0 || sections[2] < 0 || sum < frequencies ||
      (sum > frequencies && !rotation->mrope_interleaved))
    return firt_refuse(
        "mrope_section is [%d, %d, %d], but must share out the %d pairs that turn; rotary_dim or "
        "partial_rotary_factor says how many do",
        sections[0], sections[1], sections[2], frequencies);
  memcpy(rotary->extras.sections, sections, sizeof rotary->extras.sections);
  rotary->extras.sections_interleave = rotation->mrope_interleaved;
  return FIRT_OK;
}

static firt_status set_temperature(const firt_rotation *rotation, firt_rope_extras *extras) {
  extras->beta = value_or(rotation->llama_4_scaling_beta, 0);
  extras->period = rotation->original_max_position_embeddings.value;
  if (extras->beta == 0) return FIRT_OK;
  FIRT_TRY(check_positive("llama_4_scaling_beta", extras->beta));
  return check_length("original_max_position_embeddings", rotation->original_max_position_embeddings,
                      "llama_4_scaling_beta");
}

static firt_status check_list_shape(firt_named list, firt_named x, int frequencies) {
  if (!list.tensor) return FIRT_OK;
  FIRT_TRY(firt_check_list(list, FIRT_NUMBERS, x));
  if (list.tensor->layout.shape[0] == frequencies) return FIRT_OK;
  return firt_refuse("%s has %" PRId64
                     " entries, but must have one for each of the %d pairs that turn; rotary_dim or "
                     "partial_rotary_factor says how many do",
                     list.name, list.tensor->layout.shape[0], frequencies);
}

// Fills in the defaults of transformers. LongRoPE gets none, since Phi keeps its original length outside the
// table.
static firt_rotation with_defaults(firt_rotation rotation) {
  firt_number *original = &rotation.original_max_position_embeddings,
              longest = rotation.max_position_embeddings;
  if (rotation.type == FIRT_ROPE_YARN && !rotation.factor.given && original->given && longest.given)
    rotation.factor = (firt_number){true, longest.value / original->value};
  if ((rotation.type == FIRT_ROPE_YARN || rotation.type == FIRT_ROPE_LLAMA3) && !original->given)
    *original = longest;
  return rotation;
}

// Tables of cosines and sines

static firt_status check_angle_table(firt_named table, firt_named x) {
  if (!table.tensor) return firt_refuse("%s is missing, but cos and sin go together", table.name);
  FIRT_TRY(firt_check_handle(table.name, table.tensor, FIRT_TENSOR));
  FIRT_TRY(firt_check_same_device(table, x));
  const firt_layout *layout = &table.tensor->layout;
  if (layout->dtype != FIRT_E4M3) FIRT_TRY(firt_check_floats(table.name, table.tensor, true));
  if (layout->dims == 2 && layout->shape[1] >= 1 && layout->shape[1] <= FIRT_MOST_FREQUENCIES) return FIRT_OK;
  return firt_refuse("%s has shape %s, but must be [positions, pairs], with 1 to %d pairs", table.name,
                     FIRT_SHAPE(layout), FIRT_MOST_FREQUENCIES);
}

// Checks the tables, and gives the rotation the rotary_dim that they imply.
static firt_status take_angle_tables(firt_rotation *rotation, firt_named x) {
  firt_named cosines = {"cos", rotation->cos}, sines = {"sin", rotation->sin};
  FIRT_TRY(check_angle_table(cosines, x));
  FIRT_TRY(check_angle_table(sines, x));
  FIRT_TRY(firt_check_same_kind(sines, cosines));
  FIRT_TRY(firt_check_same_shape("sin", rotation->sin, "cos", rotation->cos));
  const int *sections = rotation->mrope_section;
  if (rotation->theta.given || rotation->type != FIRT_ROPE_DEFAULT || rotation->inv_freq ||
      rotation->llama_4_scaling_beta.given || sections[0] || sections[1] || sections[2])
    return firt_refuse(
        "cos and sin give the whole rotation, so theta, inv_freq and a scaling cannot go with them");
  int rotary_dim = 2 * (int)firt_channels_of(rotation->cos);
  if (rotation->rotary_dim && rotation->rotary_dim != rotary_dim)
    return firt_refuse("rotary_dim is %d, but cos makes it %d", rotation->rotary_dim, rotary_dim);
  rotation->rotary_dim = rotary_dim;
  return FIRT_OK;
}

firt_status firt_rotary_of(const firt_rotation *rotation, firt_named x, firt_rotary *rotary) {
  firt_rotation whole = with_defaults(*rotation);
  if (whole.cos || whole.sin) FIRT_TRY(take_angle_tables(&whole, x));
  firt_inv_freq *inv_freq = &rotary->inv_freq;
  double theta = value_or(whole.theta, 1e4);
  *rotary = (firt_rotary){
      .inv_freq = {.first = 1 / (2 * M_PI), .slowed = 1, .amplitude = 1}, .cos = whole.cos, .sin = whole.sin};
  FIRT_TRY(check_positive("theta", theta));
  FIRT_TRY(count_frequencies(&whole, firt_channels_of(x.tensor), &inv_freq->frequencies));
  inv_freq->log2_step = -log2(theta) / inv_freq->frequencies;
  FIRT_TRY(scale(&whole, rotary));
  for (int i = 0; i < FIRT_COUNT(rotary->lists); i++)
    FIRT_TRY(check_list_shape(rotary->lists[i], x, inv_freq->frequencies));
  FIRT_TRY(set_sections(&whole, rotary));
  return set_temperature(&whole, &rotary->extras);
}

firt_status firt_check_rotary_lists(const firt_rotary *rotary) {
  double least = rotary->extras.multiplies ? -MOST_SETTING : LEAST_SETTING;
  for (const firt_named *list = rotary->lists; list < rotary->lists + FIRT_COUNT(rotary->lists); list++) {
    if (!list->tensor || list->tensor->layout.device != FIRT_CPU) continue;
    firt_table numbers = firt_table_of(list->tensor);
    for (int i = 0; i < numbers.count; i++) {
      double number = firt_number_at(&numbers, i);
      if (!(number >= least && number <= MOST_SETTING))
        return firt_refuse("%s has %g for pair %d (from 0), but must have numbers from %g to %g", list->name,
                           number, i, least, MOST_SETTING);
    }
  }
  return FIRT_OK;
}
