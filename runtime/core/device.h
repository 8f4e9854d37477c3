// GPUs: what they are, their contexts, and their resets.
#ifndef FIRT_CORE_DEVICE_H
#define FIRT_CORE_DEVICE_H

#include "core/driver.h"

#define FIRT_MAX_GPUS 32

// A description that lives as long as the process; `free_memory` is 0. Only a GPU's first call asks the
// driver, and none makes a context. It fails for a GPU that is missing or too old.
firt_status firt_device_lookup(firt_device device, const firt_device_info **info);
// The compute capability of a GPU that was looked up, if FIRT_ACT_AS describes it as another; else 0.
int firt_device_real_arch(firt_device device);

typedef struct firt_scope {
  bool pushed, relaxed;
  int mode; // the thread's capture mode before it was relaxed
} firt_scope;

// Makes a GPU's context current, starting it on first use, and relaxes the thread's capture mode, so that
// allocating, loading and waiting break no capture of the host's. Each success is matched by a leave, which
// restores both. Scopes nest. For the CPU all do nothing.
firt_status firt_device_enter(firt_device device, firt_scope *scope);
// Enters the context alone, for hot paths whose calls are safe in any capture, as launches are. If it is
// current already, this costs a single thread-local read in the driver.
firt_status firt_context_enter(firt_device device, firt_scope *scope);
// As these two, for a green context of a started GPU.
firt_status firt_green_enter(CUcontext green, bool relaxes, firt_scope *scope);
// Enters a started GPU to destroy something. That has no second chance, so it is tried even if this fails.
firt_scope firt_device_enter_anyway(firt_device device);
void firt_device_leave(firt_scope scope);

static inline void firt_scope_end(const firt_scope *scope) { firt_device_leave(*scope); }

// The type of a firt_scope that is left at the end of the enclosing block.
#define FIRT_SCOPE __attribute__((cleanup(firt_scope_end), unused)) firt_scope

// Evaluates `call`, which gives a status, in the device's context.
#define FIRT_ON_DEVICE(device, call)                                                                         \
  __extension__({                                                                                            \
    FIRT_SCOPE scope_;                                                                                       \
    firt_status entered_ = firt_device_enter(device, &scope_);                                               \
    entered_ == FIRT_OK ? (call) : entered_;                                                                 \
  })

// Whether this library has entered the GPU's context yet.
bool firt_device_started(firt_device device);
// A stream of a started GPU that is never captured, for brief work that the host waits for at once.
CUstream firt_side_stream(firt_device device);

// A green context. It is zeroed for none.
typedef struct firt_green {
  CUcontext context;
  int sms;
} firt_green;

// Starts the GPU in the context of a CUstream of the host's, or refuses one of another context than it is in.
firt_status firt_device_adopt_stream(firt_device device, void *stream, firt_green *green);
// Makes a stream of a GPU that has been entered, in the green context that the host gave it, if any.
firt_status firt_device_create_stream(firt_device device, int priority, CUstream *stream, int *sms);

static inline bool firt_is_default_stream(const void *stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}
// Notes that the host uses a GPU's context too, which forbids a reset.
void firt_device_share(firt_device device);
bool firt_device_is_shared(firt_device device);

// Each reset of a GPU ends an epoch, and with it all that the driver had made there. An object keeps the
// epoch in which it was made. A zeroed one is of the CPU, and is never lost.
typedef struct firt_epoch {
  const int *resets; // its GPU's count of them
  int before;        // that count at the time
} firt_epoch;

firt_epoch firt_epoch_of(firt_device device);

static inline bool firt_is_lost(firt_epoch epoch) { return epoch.resets && *epoch.resets != epoch.before; }

// Waits for a GPU's work, and tells whether its context is invalidated.
firt_status firt_device_probe(firt_device device, bool *faulted);
// Ends the epoch, and starts a new context if the driver allows it.
firt_status firt_device_reset(firt_device device);

#endif
