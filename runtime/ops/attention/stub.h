// The sources that the JIT compiles for a plan: a configuration, one #include, and the user's mods.
#ifndef FIRT_ATTENTION_STUB_H
#define FIRT_ATTENTION_STUB_H

#include "ops/attention/strategy.h"

// Each gives text for the caller to free, or NULL with a message if memory is short.
char *firt_attention_stub(const firt_problem *problem, const firt_tiling *tiling);
char *firt_sieve_stub(const firt_problem *problem);

const char *firt_family_name(firt_family family);

#endif
