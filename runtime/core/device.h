// GPUs: what they are, and their contexts.
#ifndef FIRT_CORE_DEVICE_H
#define FIRT_CORE_DEVICE_H

#include "firt.h"

#define FIRT_MAX_GPUS 32

// A description that lives as long as the process; `free_memory` is 0. Only a GPU's first call asks the
// driver, and none makes a context. It fails for a GPU that is missing or too old.
firt_status firt_device_lookup(firt_device device, const firt_device_info **info);

typedef struct firt_scope {
  bool pushed;
} firt_scope;

// Makes a GPU's primary context current, creating it on first use. Each success is matched by a leave,
// which restores the caller's context. Scopes nest, and an inner one costs a single thread-local read in
// the driver. For the CPU both do nothing.
firt_status firt_device_enter(firt_device device, firt_scope *scope);
void firt_device_leave(firt_scope scope);

// Sets `status` to that of `call`, which is evaluated in the device's context.
#define FIRT_ON_DEVICE(status, device, call)                                                                 \
  do {                                                                                                       \
    firt_scope scope_;                                                                                       \
    (status) = firt_device_enter(device, &scope_);                                                           \
    if ((status) == FIRT_OK) (status) = (call);                                                              \
    firt_device_leave(scope_);                                                                               \
  } while (0)

// Whether this library has entered the GPU's context yet.
bool firt_device_started(firt_device device);

#endif
