// Build profiles: how much a kernel's code says about its source.
#ifndef FIRT_JIT_PROFILE_H
#define FIRT_JIT_PROFILE_H

#include "firt.h"

// Replaces FIRT_DEFAULT_PROFILE by the one that the host, FIRT_PROFILE or the build chose.
firt_status firt_profile_resolve(firt_profile *profile);

#endif
