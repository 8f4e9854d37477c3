// The source that the JIT compiles for an attention kernel: its configuration and one #include.
#ifndef FIRT_ATTENTION_STUB_H
#define FIRT_ATTENTION_STUB_H

#include "ops/attention/strategy.h"

typedef struct firt_stub {
  char text[768];
} firt_stub;

firt_stub firt_attention_stub(const firt_problem *problem, const firt_tiling *tiling);
const char *firt_family_name(firt_family family);

#endif
