// The CUDA driver, opened on first use. Only types come from cuda.h; nothing links against it.
#ifndef FIRT_CORE_DRIVER_H
#define FIRT_CORE_DRIVER_H

#include <cuda.h>

#include "firt.h"

// A newer header declares only the next version, which an older driver lacks.
// NOLINTNEXTLINE(readability-redundant-declaration)
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies, size_t *count);

// Each function, and the suffix of the symbol that has its signature in every driver from 12.0 on. The
// header's own macros will not do: a newer one picks symbols that an older driver lacks.
#define FIRT_DRIVER_FUNCTIONS(X)                                                                             \
  X(cuInit, "")                                                                                              \
  X(cuDriverGetVersion, "")                                                                                  \
  X(cuGetErrorName, "")                                                                                      \
  X(cuGetErrorString, "")                                                                                    \
  X(cuDeviceGetCount, "")                                                                                    \
  X(cuDeviceGet, "")                                                                                         \
  X(cuDeviceGetName, "")                                                                                     \
  X(cuDeviceGetAttribute, "")                                                                                \
  X(cuDeviceTotalMem, "_v2")                                                                                 \
  X(cuDevicePrimaryCtxRetain, "")                                                                            \
  X(cuDevicePrimaryCtxRelease, "_v2")                                                                        \
  X(cuDevicePrimaryCtxReset, "_v2")                                                                          \
  X(cuDevicePrimaryCtxGetState, "")                                                                          \
  X(cuCtxGetDevice, "")                                                                                      \
  X(cuCtxGetCurrent, "")                                                                                     \
  X(cuCtxPushCurrent, "_v2")                                                                                 \
  X(cuCtxPopCurrent, "_v2")                                                                                  \
  X(cuCtxSynchronize, "")                                                                                    \
  X(cuCtxGetStreamPriorityRange, "")                                                                         \
  X(cuCtxFromGreenCtx, "")                                                                                   \
  X(cuGreenCtxGetDevResource, "")                                                                            \
  X(cuStreamCreateWithPriority, "")                                                                          \
  X(cuStreamDestroy, "_v2")                                                                                  \
  X(cuStreamQuery, "")                                                                                       \
  X(cuStreamSynchronize, "")                                                                                 \
  X(cuStreamWaitEvent, "")                                                                                   \
  X(cuStreamBeginCapture, "_v2")                                                                             \
  X(cuStreamEndCapture, "")                                                                                  \
  X(cuStreamGetCtx, "")                                                                                      \
  X(cuStreamGetGreenCtx, "")                                                                                 \
  X(cuStreamGetCaptureInfo_v2, "")                                                                           \
  X(cuThreadExchangeStreamCaptureMode, "")                                                                   \
  X(cuEventCreate, "")                                                                                       \
  X(cuEventDestroy, "_v2")                                                                                   \
  X(cuEventRecord, "")                                                                                       \
  X(cuEventQuery, "")                                                                                        \
  X(cuEventSynchronize, "")                                                                                  \
  X(cuEventElapsedTime, "")                                                                                  \
  X(cuGraphInstantiateWithFlags, "")                                                                         \
  X(cuGraphLaunch, "")                                                                                       \
  X(cuGraphDestroy, "")                                                                                      \
  X(cuGraphExecDestroy, "")                                                                                  \
  X(cuGraphRetainUserObject, "")                                                                             \
  X(cuUserObjectCreate, "")                                                                                  \
  X(cuUserObjectRelease, "")                                                                                 \
  X(cuPointerGetAttributes, "")                                                                              \
  X(cuMemGetInfo, "_v2")                                                                                     \
  X(cuMemPoolCreate, "")                                                                                     \
  X(cuMemPoolDestroy, "")                                                                                    \
  X(cuMemPoolGetAttribute, "")                                                                               \
  X(cuMemPoolSetAttribute, "")                                                                               \
  X(cuMemPoolTrimTo, "")                                                                                     \
  X(cuMemAlloc, "_v2")                                                                                       \
  X(cuMemAllocFromPoolAsync, "")                                                                             \
  X(cuMemFree, "_v2")                                                                                        \
  X(cuMemFreeAsync, "")                                                                                      \
  X(cuMemHostAlloc, "")                                                                                      \
  X(cuMemcpyHtoDAsync, "_v2")                                                                                \
  X(cuMemcpyDtoHAsync, "_v2")                                                                                \
  X(cuMemcpyDtoDAsync, "_v2")                                                                                \
  X(cuMemsetD8Async, "")                                                                                     \
  X(cuMemsetD16Async, "")                                                                                    \
  X(cuMemsetD32Async, "")                                                                                    \
  X(cuModuleLoadData, "")                                                                                    \
  X(cuModuleUnload, "")                                                                                      \
  X(cuModuleGetFunction, "")                                                                                 \
  X(cuFuncSetAttribute, "")                                                                                  \
  X(cuFuncGetAttribute, "")                                                                                  \
  X(cuLaunchKernelEx, "")                                                                                    \
  X(cuTensorMapEncodeTiled, "")

typedef struct firt_driver {
#define FIRT_DRIVER_FIELD(name, suffix) __typeof__(name) *(name);
  FIRT_DRIVER_FUNCTIONS(FIRT_DRIVER_FIELD)
#undef FIRT_DRIVER_FIELD
  int version;      // such as 12040 for CUDA 12.4
  const char *path; // of the library
} firt_driver;

// Filled once firt_driver_open has succeeded, as it has wherever a GPU's stream, tensor or info exists.
extern firt_driver firt_cuda;

// Opens and starts the driver, once. That there is none, or no GPU, is remembered; after any other failure
// the next call tries again.
firt_status firt_driver_open(void);
// Makes a copy of `driver` the open one, unless it is too late for that.
firt_status firt_driver_replace(const firt_driver *driver);

// A common card of one of firt_targets().
typedef struct firt_card {
  int arch, sms, shared_per_block, shared_per_sm, gigabytes_per_second;
} firt_card;

// `arch` is such as "80", and `what` names it in the error.
firt_status firt_find_card(const char *what, const char *arch, firt_card *card);

// Opens the null driver, with a GPU of this arch. The real driver must not have been looked for yet.
firt_status firt_use_null_driver(int arch);
// Whether the driver is in this process already, by anyone's doing.
bool firt_driver_is_loaded(void);

static inline CUdeviceptr firt_gpu_address(const void *data) { return (uintptr_t)data; }

// Whether a query that failed with `result` has told nothing, and may yet succeed.
static inline bool firt_is_transient(CUresult result) {
  return result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_UNKNOWN;
}

// Whether the error is sticky: it invalidates the context, so that all later calls repeat it.
bool firt_is_fault(CUresult result);

// The history of launches, for the message of a fault. `name` lives as long as the process.
void firt_remember_launch(const char *name);
void firt_blame_launch(const char *name); // this one is known to have faulted
void firt_forget_launches(void);

// Sets a message that names `function` and the driver's reason, and after a fault the last launches.
void firt_driver_explain(CUresult result, const char *function);

static inline firt_status firt_driver_check(CUresult result, const char *function) {
  if (result == CUDA_SUCCESS) return FIRT_OK;
  firt_driver_explain(result, function);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? FIRT_OUT_OF_MEMORY : FIRT_DRIVER_FAILED;
}

// Calls the driver and gives a status: FIRT_TRY(FIRT_CUDA(cuEventRecord, event, stream)).
#define FIRT_CUDA(function, ...) firt_driver_check(firt_cuda.function(__VA_ARGS__), #function)

#endif
