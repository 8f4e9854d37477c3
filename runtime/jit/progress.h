// Tells the host's log of a compile that takes over a second, while it is still running.
#ifndef FIRT_JIT_PROGRESS_H
#define FIRT_JIT_PROGRESS_H

#include <pthread.h>
#include <semaphore.h>

#include "jit/compile.h"

typedef struct firt_progress {
  const firt_source *source;
  sem_t finished;
  pthread_t watcher;
  bool watched; // false in the pool, whose user shows progress, or if no thread could be had
} firt_progress;

void firt_progress_begin(firt_progress *progress, const firt_source *source);
void firt_progress_end(firt_progress *progress);

#endif
