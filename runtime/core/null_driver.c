// The null driver: one GPU that runs nothing, on which a dry run plans for a card that is not there.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "core/driver.h"

enum { KIB = 1024, BUS_BITS = 4096, ALIGNMENT = 512 };

// A common card of each target. Tiles depend on its shared memory; the rest only balances work.
// clang-format off
#define CARDS(X) \
  X(80, 108, 164, 2000) X(86, 84, 100, 940) X(87, 16, 164, 200) X(89, 128, 100, 1000) X(90, 132, 228, 3350) \
  X(100, 148, 228, 8000) X(103, 160, 228, 8000) X(120, 170, 100, 1790) X(121, 48, 100, 270)
// clang-format on

static firt_card chosen;

firt_status firt_find_card(const char *what, const char *arch, firt_card *card) {
#define CARD(arch, sms, kib, rate) {#arch, {arch, sms, ((kib)-1) * KIB, (kib)*KIB, rate}},
  static const struct {
    const char *arch;
    firt_card card;
  } cards[] = {CARDS(CARD)};
  for (size_t i = 0; i < sizeof cards / sizeof *cards; i++) {
    *card = cards[i].card;
    if (strcmp(cards[i].arch, arch) == 0) return FIRT_OK;
  }
#define NAME(arch, ...) " " #arch
  return firt_refuse("%s is %.64s, but must be one of" CARDS(NAME), what, arch);
}

const int *firt_targets(void) {
#define ARCH(arch, ...) arch,
  static const int archs[] = {CARDS(ARCH) 0};
  return archs;
}

// The device

static CUresult get_name(char *name, int size, CUdevice device) {
  (void)snprintf(name, (size_t)size, "null GPU %d for sm_%d", device, chosen.arch);
  return CUDA_SUCCESS;
}

static CUresult get_attribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  (void)device;
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = chosen.arch / 10; break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = chosen.arch % 10; break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = chosen.sms; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = chosen.shared_per_block; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = chosen.shared_per_sm; break;
  case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *value = 1800000; break;
  case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
    *value = chosen.gigabytes_per_second * (4000000 / BUS_BITS);
    break;
  case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = BUS_BITS; break;
  case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = true; break;
  default: *value = 0;
  }
  return CUDA_SUCCESS;
}

static CUresult get_function_attribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  (void)function;
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Memory and handles

static CUresult measure_memory(size_t *bytes) {
  *bytes = (size_t)80 << 30;
  return CUDA_SUCCESS;
}

static CUresult measure_free_memory(size_t *free_bytes, size_t *bytes) {
  measure_memory(free_bytes);
  return measure_memory(bytes);
}

// Gives addresses with no memory behind them.
static CUresult allocate(CUdeviceptr *address, size_t bytes) {
  static _Atomic CUdeviceptr next = (CUdeviceptr)1 << 40;
  *address = atomic_fetch_add(&next, (bytes / ALIGNMENT + 1) * ALIGNMENT);
  return CUDA_SUCCESS;
}

static CUresult make_handle(CUdeviceptr *handle) { return allocate(handle, 0); }

static CUresult end_capture(CUstream stream, CUdeviceptr *graph) {
  (void)stream;
  return make_handle(graph);
}

static CUresult allocate_pinned(void **memory, size_t bytes) {
  return posix_memalign(memory, ALIGNMENT, bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult download(void *to, CUdeviceptr from, size_t bytes) {
  (void)from;
  memset(to, 0, bytes);
  return CUDA_SUCCESS;
}

static CUresult give_zero(int *result) {
  *result = 0;
  return CUDA_SUCCESS;
}

static CUresult give_one(int *result) {
  *result = 1;
  return CUDA_SUCCESS;
}

static CUresult give_no_priorities(int *least, int *greatest) {
  *least = *greatest = 0;
  return CUDA_SUCCESS;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }

// The driver

// A function here declares only the leading arguments that it uses, which the platform's calling convention
// allows: the caller owns all that it passes.
#define USE(name, function) driver.name = (__typeof__(driver.name))(void (*)(void))(function);
#define SUCCEED(name, suffix) USE(name, succeed)

static firt_driver make_driver(void) {
  firt_driver driver = {.path = "the null driver"}; // of version 0, which takes code from any NVRTC
  FIRT_DRIVER_FUNCTIONS(SUCCEED)
  USE(cuDeviceGetCount, give_one)
  USE(cuDeviceGet, give_zero)
  USE(cuDeviceGetName, get_name)
  USE(cuDeviceGetAttribute, get_attribute)
  USE(cuDeviceTotalMem, measure_memory)
  USE(cuDevicePrimaryCtxRetain, make_handle)
  USE(cuCtxGetCurrent, make_handle)
  USE(cuCtxGetDevice, give_zero)
  USE(cuCtxGetStreamPriorityRange, give_no_priorities)
  USE(cuStreamCreateWithPriority, make_handle)
  USE(cuStreamEndCapture, end_capture)
  USE(cuEventCreate, make_handle)
  USE(cuEventElapsedTime, give_zero)
  USE(cuGraphInstantiateWithFlags, make_handle)
  USE(cuMemGetInfo, measure_free_memory)
  USE(cuMemPoolCreate, make_handle)
  USE(cuMemAllocFromPoolAsync, allocate)
  USE(cuMemHostAlloc, allocate_pinned)
  USE(cuMemcpyDtoHAsync, download)
  USE(cuModuleLoadData, make_handle)
  USE(cuModuleGetFunction, make_handle)
  USE(cuFuncGetAttribute, get_function_attribute)
  return driver;
}

firt_status firt_use_null_driver(int arch) {
  char name[16];
  firt_card card;
  (void)snprintf(name, sizeof name, "%d", arch);
  FIRT_TRY(firt_find_card("arch", name, &card));
  firt_driver driver = make_driver();
  FIRT_TRY(firt_driver_replace(&driver));
  chosen = card;
  return FIRT_OK;
}
