// The kernels that a rehearsal has asked for. firt_jit.h says what a rehearsal is.
#ifndef FIRT_JIT_REHEARSAL_H
#define FIRT_JIT_REHEARSAL_H

#include "jit/compile.h"

bool firt_is_rehearsing(void);
// Copies the source, unless an equal one is there.
firt_status firt_rehearsal_add(const firt_source *source);

#endif
