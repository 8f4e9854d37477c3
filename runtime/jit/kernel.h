// Kernels that are compiled, loaded and ready to launch.
#ifndef FIRT_JIT_KERNEL_H
#define FIRT_JIT_KERNEL_H

#include "firt.h"

typedef struct firt_kernel firt_kernel; // lives as long as the process

// The kernel `name` of `stub`, a configuration and one #include of a file under kernels/. `name` is an
// extern "C" function or a template instance. Sources are hashed once for each stub, and again after
// firt_jit_refresh(); in between this is a look-up in memory. `shared` is its dynamic shared memory.
firt_status firt_kernel_get(firt_device device, const char *stub, const char *name, int shared,
                            firt_kernel **kernel);
// The same for a plan, which must see every edit made before it: sources on disk are hashed by each call.
firt_status firt_kernel_get_fresh(firt_device device, const char *stub, const char *name, int shared,
                                  firt_kernel **kernel);

typedef struct firt_launch {
  unsigned grid, block;
  unsigned cluster; // blocks in a cluster; 0 for none
  bool pdl;         // may start before its predecessor ends; ignored before sm_90
} firt_launch;

// Every built-in kernel takes one struct by value. Declare its tensors with firt_queue_uses() first.
firt_status firt_kernel_launch(const firt_kernel *kernel, const firt_launch *launch, const void *arguments,
                               firt_stream *stream);

#endif
