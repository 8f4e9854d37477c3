// What is shared by those who put compiles off: rehearsals and the pool of threads.
#ifndef FIRT_JIT_SOURCE_H
#define FIRT_JIT_SOURCE_H

#include "jit/compile.h"

// One block for free(), with all that the source points to. NULL if memory is short.
firt_source *firt_source_copy(const firt_source *source);

// Those that this process may use.
int firt_count_cores(void);

#endif
