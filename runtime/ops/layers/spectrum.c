// The scalings give the frequencies and amplitudes of Hugging Face's transformers, but in float64.
#include "ops/layers/spectrum.h"

#include <inttypes.h>
#include <math.h>

#include "core/error.h"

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

static firt_status count_frequencies(const firt_rotation *rotation, int64_t channels, int *frequencies) {
  int64_t turning = rotation->rotary_dim ? rotation->rotary_dim : channels;
  if (rotation->partial_rotary_factor.given) {
    double part = rotation->partial_rotary_factor.value;
    if (!(part > 0 && part <= 1))
      return firt_refuse("partial_rotary_factor is %g, but must be above 0 and at most 1", part);
    turning = (int64_t)((double)channels * part);
    if (rotation->rotary_dim && rotation->rotary_dim != turning)
      return firt_refuse("rotary_dim is %d, but partial_rotary_factor makes it %" PRId64,
                         rotation->rotary_dim, turning);
  }
  int most = 2 * FIRT_MOST_FREQUENCIES;
  if (turning < 2 || turning % 2 != 0 || turning > channels || turning > most)
    return firt_refuse("rotary_dim is %" PRId64
                       ", but must be even, from 2 to %d, and within a head's %" PRId64 " channels",
                       turning, most, channels);
  *frequencies = (int)(turning / 2);
  return FIRT_OK;
}

static firt_status scale_linearly(const firt_rotation *rotation, const char *type, firt_spectrum *spectrum) {
  FIRT_TRY(check_needed("factor", rotation->factor, type));
  spectrum->slowed = 1 / rotation->factor.value;
  return FIRT_OK;
}

// A frequency is slowed if it makes fewer than low_freq_factor turns in the original context, and is kept
// if it makes more than high_freq_factor.
static firt_status scale_as_llama3(const firt_rotation *rotation, firt_spectrum *spectrum) {
  FIRT_TRY(scale_linearly(rotation, "llama3", spectrum));
  FIRT_TRY(
      check_needed("original_max_position_embeddings", rotation->original_max_position_embeddings, "llama3"));
  FIRT_TRY(check_needed("low_freq_factor", rotation->low_freq_factor, "llama3"));
  FIRT_TRY(check_needed("high_freq_factor", rotation->high_freq_factor, "llama3"));
  double low = rotation->low_freq_factor.value, high = rotation->high_freq_factor.value;
  if (high < low)
    return firt_refuse("high_freq_factor is %g, but must be at least low_freq_factor's %g", high, low);
  double span = fmax(high - low, low * 1e-12); // equal factors make a step
  spectrum->share = -low / span;
  spectrum->share_by_turns = rotation->original_max_position_embeddings.value / span;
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

// The index, not a whole number, of the frequency that makes `turns` turns in the original context.
static double index_with_turns(const firt_rotation *rotation, const firt_spectrum *spectrum, double turns) {
  return log2(2 * M_PI * turns / rotation->original_max_position_embeddings.value) / spectrum->log2_step;
}

// Between the frequencies that make beta_fast and beta_slow turns, the blend is linear in the index.
static firt_status scale_as_yarn(const firt_rotation *rotation, firt_spectrum *spectrum) {
  double fast = nonzero_or(rotation->beta_fast, 32), slow = nonzero_or(rotation->beta_slow, 1);
  FIRT_TRY(scale_linearly(rotation, "yarn", spectrum));
  FIRT_TRY(
      check_needed("original_max_position_embeddings", rotation->original_max_position_embeddings, "yarn"));
  FIRT_TRY(check_positive("beta_fast", fast));
  FIRT_TRY(check_positive("beta_slow", slow));
  if (spectrum->log2_step >= 0)
    return firt_refuse("theta is %g, but must be above 1 for rope_type \"yarn\"", rotation->theta.value);
  double low = index_with_turns(rotation, spectrum, fast), high = index_with_turns(rotation, spectrum, slow);
  low = fmax(rotation->no_truncate ? low : floor(low), 0);
  high = fmin(rotation->no_truncate ? high : ceil(high), 2 * spectrum->frequencies - 1);
  double span = high == low ? 0.001 : high - low;
  spectrum->share = 1 + low / span;
  spectrum->share_by_index = -1 / span;
  spectrum->amplitude = yarn_amplitude(rotation);
  return check_positive("attention_factor", spectrum->amplitude);
}

firt_status firt_spectrum_of(const firt_rotation *rotation, int64_t channels, firt_spectrum *spectrum) {
  double theta = value_or(rotation->theta, 1e4);
  *spectrum = (firt_spectrum){.slowed = 1, .amplitude = 1};
  FIRT_TRY(check_positive("theta", theta));
  FIRT_TRY(count_frequencies(rotation, channels, &spectrum->frequencies));
  spectrum->log2_step = -log2(theta) / spectrum->frequencies;
  switch (rotation->type) {
  case FIRT_ROPE_DEFAULT:
    if (value_or(rotation->factor, 1) == 1) return FIRT_OK;
    return firt_refuse("scaling has a factor of %g, but no rope_type that uses one", rotation->factor.value);
  case FIRT_ROPE_LINEAR: return scale_linearly(rotation, "linear", spectrum);
  case FIRT_ROPE_LLAMA3: return scale_as_llama3(rotation, spectrum);
  case FIRT_ROPE_YARN: return scale_as_yarn(rotation, spectrum);
  }
  return firt_refuse("type is %d, which is not a firt_rope_type", (int)rotation->type);
}
