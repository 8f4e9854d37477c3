// The part of the C interface for the JIT. firt.h includes it.
#ifndef FIRT_JIT_H
#define FIRT_JIT_H

#include "firt.h"

#ifdef __cplusplus
extern "C" {
#endif

// Build profiles

typedef enum firt_profile {
  FIRT_DEFAULT_PROFILE, // the one that firt_default_profile() gives
  FIRT_RELEASE,
  FIRT_RELWITHDEBINFO, // adds line tables, for profilers
  FIRT_DEBUG,          // adds device debug information too, and does not optimise
} firt_profile;

firt_status firt_profile_parse(const char *name, firt_profile *profile); // in any letter case
const char *firt_profile_name(firt_profile profile);                     // NULL if it is none of the three
// That of firt_jit_settings, else of FIRT_PROFILE, else of the library's build.
firt_status firt_default_profile(firt_profile *profile);

#ifdef __cplusplus
}
#endif
#endif
