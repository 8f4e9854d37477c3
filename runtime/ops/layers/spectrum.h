// The frequencies of RoPE, under each scaling.
#ifndef FIRT_OPS_LAYERS_SPECTRUM_H
#define FIRT_OPS_LAYERS_SPECTRUM_H

#include "firt.h"
#include "layers/arguments.h"

// Checks a rotation of heads that have `channels` channels.
firt_status firt_spectrum_of(const firt_rotation *rotation, int64_t channels, firt_spectrum *spectrum);

#endif
