// Compiles that the caller can stop waiting for. NVRTC cannot be interrupted, so each runs on its own thread.
#ifndef FIRT_JIT_ASIDE_H
#define FIRT_JIT_ASIDE_H

#include "jit/compile.h"

// Whether this thread has a flag from firt_set_interrupt().
bool firt_is_interruptible(void);
// As firt_compile(), for such a thread.
firt_status firt_compile_aside(const firt_source *source, const firt_binary **binary);

#endif
