// GPUs: their names and descriptions, the context in which the library works on each, and its reset.
#include "core/device.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "core/lock.h"

enum { OLDEST_ARCH = 80, HOPPER = 90 };

// The description and the context are written under the lock, and read without it once `known` or `started`
// is set. Only a reset clears a flag.
typedef struct gpu_state {
  atomic_bool known, started;
  atomic_bool shared; // with the host
  CUdevice handle;
  firt_device_info info;
  CUcontext context;
  firt_green green; // that the host wants new streams in
  CUstream side;
  int resets;
  int real_arch; // if `info` is that of another GPU; else 0
} gpu_state;

static gpu_state states[FIRT_MAX_GPUS];
static pthread_mutex_t states_lock = PTHREAD_MUTEX_INITIALIZER;

// Names

static char gpu_names[FIRT_MAX_GPUS][24];

static void write_names(void) {
  for (int i = 0; i < FIRT_MAX_GPUS; i++) snprintf(gpu_names[i], sizeof gpu_names[i], "cuda:%d", i);
}

static bool is_ordinal(firt_device device) { return device >= 0 && device < FIRT_MAX_GPUS; }

const char *firt_device_name(firt_device device) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!is_ordinal(device)) return device == FIRT_CPU ? "cpu" : "no device";
  pthread_once(&once, write_names);
  return gpu_names[device];
}

firt_status firt_device_parse(const char *name, firt_device *device) {
  FIRT_REQUIRE(name);
  FIRT_REQUIRE(device);
  const char *full_name = strcmp(name, "cuda") == 0 ? "cuda:0" : name;
  for (firt_device each = FIRT_CPU; each < FIRT_MAX_GPUS; each++) {
    if (strcmp(full_name, firt_device_name(each)) == 0) {
      *device = each;
      return FIRT_OK;
    }
  }
  return firt_refuse("unknown device '%.64s' (use cpu, cuda, or cuda:N with N below %d)", name,
                     FIRT_MAX_GPUS);
}

// Descriptions

firt_status firt_device_count(int *gpus) {
  FIRT_REQUIRE(gpus);
  *gpus = 0;
  FIRT_TRY(firt_driver_open());
  FIRT_TRY(FIRT_CUDA(cuDeviceGetCount, gpus));
  if (*gpus > FIRT_MAX_GPUS) *gpus = FIRT_MAX_GPUS;
  return FIRT_OK;
}

static firt_status read_info(CUdevice handle, firt_device_info *info) {
  int major = 0, minor = 0, kilohertz = 0, memory_kilohertz = 0, bus_bits = 0;
  const struct {
    CUdevice_attribute attribute;
    int *value;
  } queries[] = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &info->sms},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &info->shared_per_block},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, &info->shared_per_sm},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, &kilohertz},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, &memory_kilohertz},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, &bus_bits},
  };
  for (size_t i = 0; i < sizeof queries / sizeof *queries; i++)
    FIRT_TRY(FIRT_CUDA(cuDeviceGetAttribute, queries[i].value, queries[i].attribute, handle));
  size_t memory;
  FIRT_TRY(FIRT_CUDA(cuDeviceTotalMem, &memory, handle));
  FIRT_TRY(FIRT_CUDA(cuDeviceGetName, info->name, sizeof info->name, handle));
  info->size = sizeof *info;
  info->arch = 10 * major + minor;
  info->memory = (int64_t)memory;
  info->clock = 1e3 * kilohertz;
  info->bandwidth = 2e3 * memory_kilohertz * bus_bits / 8; // two transfers a cycle
  return FIRT_OK;
}

// Every choice follows the description, so to change it is to run another GPU's kernels and tiles. Hopper's
// kernels run nowhere else, and those for later GPUs use nothing that Hopper lacks.
static firt_status act_as(const char *arch, gpu_state *gpu) {
  firt_device_info *info = &gpu->info;
  firt_card card;
  FIRT_TRY(firt_find_card("FIRT_ACT_AS", arch, &card));
  if (card.arch == info->arch) return FIRT_OK;
  bool has_instructions = card.arch != HOPPER && (info->arch >= HOPPER || info->arch > card.arch);
  if (!has_instructions || card.shared_per_block > info->shared_per_block)
    return firt_fail(FIRT_UNSUPPORTED, "FIRT_ACT_AS is %s, but %s is sm_%d, and lacks that GPU's %s", arch,
                     info->name, info->arch, has_instructions ? "shared memory" : "instructions");
  size_t length = strlen(info->name);
  (void)snprintf(info->name + length, sizeof info->name - length, " as sm_%s", arch);
  gpu->real_arch = info->arch;
  info->arch = card.arch;
  info->shared_per_block = card.shared_per_block;
  info->shared_per_sm = card.shared_per_sm;
  return FIRT_OK;
}

static firt_status examine(firt_device device) {
  gpu_state *gpu = &states[device];
  FIRT_LOCK(states_lock);
  if (gpu->known) return FIRT_OK;
  int count;
  FIRT_TRY(firt_device_count(&count));
  if (device >= count)
    return firt_fail(FIRT_NOT_FOUND, "there is no cuda:%d: the driver sees %d GPU%s, numbered from 0", device,
                     count, count == 1 ? "" : "s");
  FIRT_TRY(FIRT_CUDA(cuDeviceGet, &gpu->handle, device));
  FIRT_TRY(read_info(gpu->handle, &gpu->info));
  if (gpu->info.arch < OLDEST_ARCH)
    return firt_fail(FIRT_UNSUPPORTED, "cuda:%d (%s) is sm_%d, but sm_%d or later is needed", device,
                     gpu->info.name, gpu->info.arch, OLDEST_ARCH);
  const char *other = firt_setting("FIRT_ACT_AS");
  if (other) FIRT_TRY(act_as(other, gpu));
  gpu->known = true;
  return FIRT_OK;
}

firt_status firt_device_lookup(firt_device device, const firt_device_info **info) {
  static const firt_device_info cpu = {.size = sizeof cpu, .name = "CPU"};
  *info = &cpu;
  if (device == FIRT_CPU) return FIRT_OK;
  if (!is_ordinal(device))
    return firt_refuse("device is %d, but should be FIRT_CPU or a GPU's ordinal", device);
  if (!states[device].known) FIRT_TRY(examine(device));
  *info = &states[device].info;
  return FIRT_OK;
}

int firt_device_real_arch(firt_device device) { return states[device].real_arch; }

firt_status firt_default_device(firt_device *device) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  FIRT_REQUIRE(device);
  const char *name = getenv("FIRT_DEVICE");
  const firt_device_info *info;
  if (name && *name) {
    firt_status status = firt_device_parse(name, device);
    if (status == FIRT_OK) status = firt_device_lookup(*device, &info);
    return status == FIRT_OK ? FIRT_OK : firt_fail(status, "FIRT_DEVICE: %s", firt_last_error());
  }
  firt_status status = firt_device_lookup(0, &info);
  *device = status == FIRT_OK ? 0 : FIRT_CPU;
  if (firt_setting("FIRT_ACT_AS")) return status; // or a check of a GPU's kernels would pass on the CPU
  if (*device == FIRT_CPU && !atomic_flag_test_and_set(&warned))
    firt_log(FIRT_LOG_WARNING, "no GPU, so using the CPU (FIRT_DEVICE=cpu skips the search): %s",
             firt_last_error());
  return FIRT_OK;
}

// Contexts

static firt_status push(CUcontext context, firt_scope *scope) {
  CUcontext current;
  if (firt_cuda.cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == context) return FIRT_OK;
  FIRT_TRY(FIRT_CUDA(cuCtxPushCurrent, context));
  scope->pushed = true;
  return FIRT_OK;
}

static firt_status relax(firt_scope *scope) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  FIRT_TRY(FIRT_CUDA(cuThreadExchangeStreamCaptureMode, &mode));
  scope->relaxed = mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  scope->mode = (int)mode;
  return FIRT_OK;
}

// The context is kept until the process ends or resets it, since loaded kernels and pools live in it.
static firt_status start_in(gpu_state *gpu, CUcontext context) {
  FIRT_SCOPE scope = {0};
  FIRT_TRY(push(context, &scope));
  FIRT_TRY(relax(&scope));
  FIRT_TRY(FIRT_CUDA(cuStreamCreateWithPriority, &gpu->side, CU_STREAM_NON_BLOCKING, 0));
  gpu->context = context;
  gpu->started = true;
  return FIRT_OK;
}

// Starts in `context`, or for NULL in the primary one. The primary context is retained while it is in use, so
// that it outlives the host's reference.
static firt_status start_holding_primary(gpu_state *gpu, CUcontext context) {
  CUcontext primary;
  FIRT_TRY(FIRT_CUDA(cuDevicePrimaryCtxRetain, &primary, gpu->handle));
  firt_status status = start_in(gpu, context ? context : primary);
  if (status != FIRT_OK || gpu->context != primary) firt_cuda.cuDevicePrimaryCtxRelease(gpu->handle);
  return status;
}

static firt_status ask_if_primary_is_active(const gpu_state *gpu, int *active) {
  unsigned flags;
  *active = false;
  return FIRT_CUDA(cuDevicePrimaryCtxGetState, gpu->handle, &flags, active);
}

static firt_status start(firt_device device) {
  gpu_state *gpu = &states[device];
  FIRT_LOCK(states_lock);
  if (gpu->started) return FIRT_OK;
  if (gpu->resets > 0)
    return firt_fail(FIRT_DRIVER_FAILED,
                     "%s has faulted and could not be reset, so it needs a new process; the CPU still works",
                     firt_device_name(device));
  int active;
  FIRT_TRY(ask_if_primary_is_active(gpu, &active));
  if (active) gpu->shared = true;
  return start_holding_primary(gpu, NULL);
}

bool firt_device_started(firt_device device) { return is_ordinal(device) && states[device].started; }

CUstream firt_side_stream(firt_device device) { return states[device].side; }

firt_status firt_context_enter(firt_device device, firt_scope *scope) {
  *scope = (firt_scope){0};
  if (device == FIRT_CPU) return FIRT_OK;
  if (!firt_device_started(device)) {
    const firt_device_info *info;
    FIRT_TRY(firt_device_lookup(device, &info));
    FIRT_TRY(start(device));
  }
  return push(states[device].context, scope);
}

static firt_status relax_or_leave(firt_scope *scope) {
  firt_status status = relax(scope);
  if (status == FIRT_OK) return FIRT_OK;
  firt_device_leave(*scope);
  *scope = (firt_scope){0};
  return status;
}

firt_status firt_device_enter(firt_device device, firt_scope *scope) {
  FIRT_TRY(firt_context_enter(device, scope));
  return device == FIRT_CPU ? FIRT_OK : relax_or_leave(scope);
}

firt_status firt_green_enter(CUcontext green, bool relaxes, firt_scope *scope) {
  *scope = (firt_scope){0};
  FIRT_TRY(push(green, scope));
  return relaxes ? relax_or_leave(scope) : FIRT_OK;
}

firt_scope firt_device_enter_anyway(firt_device device) {
  firt_scope scope = {0};
  if (!firt_device_started(device)) return scope;
  push(states[device].context, &scope);
  relax(&scope);
  return scope;
}

void firt_device_leave(firt_scope scope) {
  CUstreamCaptureMode mode = (CUstreamCaptureMode)scope.mode;
  CUcontext popped;
  if (scope.relaxed) firt_cuda.cuThreadExchangeStreamCaptureMode(&mode);
  if (scope.pushed) firt_cuda.cuCtxPopCurrent(&popped);
}

// Resets

firt_epoch firt_epoch_of(firt_device device) {
  return is_ordinal(device) ? (firt_epoch){&states[device].resets, states[device].resets} : (firt_epoch){0};
}

void firt_device_share(firt_device device) {
  if (is_ordinal(device)) states[device].shared = true;
}

bool firt_device_is_shared(firt_device device) { return states[device].shared; }

// Any call may report the fault, the entry to the context too.
firt_status firt_device_probe(firt_device device, bool *faulted) {
  *faulted = states[device].resets > 0; // if it has no context, its last reset failed
  if (!states[device].started) return FIRT_OK;
  const char *function = "cuCtxPushCurrent";
  CUresult result = firt_cuda.cuCtxPushCurrent(states[device].context);
  if (result == CUDA_SUCCESS) {
    FIRT_SCOPE scope = {.pushed = true};
    relax(&scope);
    function = "cuCtxSynchronize";
    result = firt_cuda.cuCtxSynchronize();
  }
  *faulted = firt_is_fault(result);
  return *faulted ? FIRT_OK : firt_driver_check(result, function);
}

// An invalidated context may fail to end, so only the new start tells whether the GPU is back.
firt_status firt_device_reset(firt_device device) {
  gpu_state *gpu = &states[device];
  FIRT_LOCK(states_lock);
  if (gpu->started) firt_cuda.cuDevicePrimaryCtxRelease(gpu->handle);
  firt_cuda.cuDevicePrimaryCtxReset(gpu->handle);
  gpu->started = false;
  gpu->resets++;
  if (start_holding_primary(gpu, NULL) == FIRT_OK) return FIRT_OK;
  const char *reason = firt_last_error();
  return firt_fail(FIRT_DRIVER_FAILED,
                   "the driver refused to reset %s: %.*s\nOnly a new process can use that GPU. The CPU still "
                   "works, so its tensors can be saved first.",
                   firt_device_name(device), (int)strcspn(reason, "\n"), reason);
}

// The host's contexts

static firt_status lookup_gpu(firt_device device) {
  const firt_device_info *info;
  if (device == FIRT_CPU)
    return firt_refuse("device is the CPU, but contexts and streams are adopted on a GPU");
  return firt_device_lookup(device, &info);
}

static firt_status check_context_is_of(const char *name, firt_device device, CUcontext context) {
  FIRT_SCOPE scope = {0};
  CUdevice handle;
  FIRT_TRY(push(context, &scope));
  FIRT_TRY(FIRT_CUDA(cuCtxGetDevice, &handle));
  if (handle == states[device].handle) return FIRT_OK;
  return firt_refuse("%s is of %s, but device is %s", name, firt_device_name(handle),
                     firt_device_name(device));
}

static bool works_in(firt_device device, CUcontext context) {
  return states[device].started && states[device].context == context;
}

static firt_status adopt(const char *name, firt_device device, CUcontext context) {
  gpu_state *gpu = &states[device];
  gpu->shared = true;
  if (works_in(device, context)) return FIRT_OK;
  FIRT_LOCK(states_lock);
  FIRT_TRY(check_context_is_of(name, device, context));
  if (!gpu->started) {
    int active;
    FIRT_TRY(ask_if_primary_is_active(gpu, &active));
    return active ? start_holding_primary(gpu, context) : start_in(gpu, context);
  }
  if (gpu->context == context) return FIRT_OK;
  return firt_refuse(
      "%s is not the one that the library already works in on %s; adopt it before all other work there", name,
      firt_device_name(device));
}

// A green context is the primary one with fewer SMs: they share memory, modules and events, and it is a
// launch's stream that says where it runs. So the library works in the primary context, which also outlasts
// the green ones.
static firt_status adopt_green(const char *name, firt_device device, CUgreenCtx handle, firt_green *green) {
  const gpu_state *gpu = &states[device];
  CUcontext primary;
  CUdevResource resource = {0};
  FIRT_TRY(FIRT_CUDA(cuCtxFromGreenCtx, &green->context, handle));
  FIRT_TRY(check_context_is_of(name, device, green->context));
  FIRT_TRY(FIRT_CUDA(cuGreenCtxGetDevResource, handle, &resource, CU_DEV_RESOURCE_TYPE_SM));
  green->sms = (int)resource.sm.smCount;
  FIRT_TRY(FIRT_CUDA(cuDevicePrimaryCtxRetain, &primary, gpu->handle));
  firt_status status = adopt(name, device, primary);
  firt_cuda.cuDevicePrimaryCtxRelease(gpu->handle);
  return status;
}

// Gives NULL for an ordinary context.
static firt_status green_of(firt_device device, CUcontext context, CUgreenCtx *green) {
  *green = NULL;
  if (works_in(device, context)) return FIRT_OK;
  FIRT_SCOPE scope = {0};
  FIRT_TRY(push(context, &scope));
  return FIRT_CUDA(cuStreamGetGreenCtx, CU_STREAM_LEGACY, green);
}

firt_status firt_device_adopt(firt_device device, void *context) {
  FIRT_REQUIRE(context);
  FIRT_TRY(lookup_gpu(device));
  CUgreenCtx handle;
  firt_green green = {0};
  FIRT_TRY(green_of(device, context, &handle));
  FIRT_TRY(handle ? adopt_green("context", device, handle, &green) : adopt("context", device, context));
  FIRT_LOCK(states_lock);
  states[device].green = green;
  return FIRT_OK;
}

// A default stream is that of the caller's context, if it has one on this GPU.
firt_status firt_device_adopt_stream(firt_device device, void *stream, firt_green *green) {
  *green = (firt_green){0};
  FIRT_TRY(lookup_gpu(device));
  CUcontext context = NULL;
  CUgreenCtx handle = NULL;
  if (firt_is_default_stream(stream)) {
    CUdevice current;
    FIRT_TRY(FIRT_CUDA(cuCtxGetCurrent, &context));
    if (!context) return FIRT_OK;
    FIRT_TRY(FIRT_CUDA(cuCtxGetDevice, &current));
    if (current != states[device].handle) return FIRT_OK;
    FIRT_TRY(green_of(device, context, &handle));
  } else {
    FIRT_TRY(FIRT_CUDA(cuStreamGetGreenCtx, stream, &handle));
    if (!handle) FIRT_TRY(FIRT_CUDA(cuStreamGetCtx, stream, &context));
  }
  const char *name = "the stream's context";
  return handle ? adopt_green(name, device, handle, green) : adopt(name, device, context);
}

// It runs in every call on a framework's default stream, which then costs one thread-local read. It runs in
// the host's captures too, where cuStreamGetId may not be called.
uint64_t firt_green_stream_id(firt_device device, void *cuda_stream) {
  if (!is_ordinal(device) || (!states[device].started && firt_driver_open() != FIRT_OK)) return 0;
  if (firt_is_default_stream(cuda_stream)) {
    CUcontext context = NULL;
    if (firt_cuda.cuCtxGetCurrent(&context) != CUDA_SUCCESS || !context || works_in(device, context))
      return 0;
    cuda_stream = CU_STREAM_LEGACY;
  }
  CUgreenCtx green = NULL;
  return firt_cuda.cuStreamGetGreenCtx(cuda_stream, &green) == CUDA_SUCCESS ? (uintptr_t)green : 0;
}

// Streams

firt_status firt_device_create_stream(firt_device device, int priority, CUstream *stream, int *sms) {
  const gpu_state *gpu = &states[device];
  FIRT_LOCK(states_lock); // a green context may be current to only one thread
  FIRT_SCOPE scope = {0};
  if (gpu->green.context) FIRT_TRY(push(gpu->green.context, &scope));
  *sms = gpu->green.sms;
  return FIRT_CUDA(cuStreamCreateWithPriority, stream, CU_STREAM_NON_BLOCKING, priority);
}
