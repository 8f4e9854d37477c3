#include "jit/module.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/environment.h"
#include "base/error.h"
#include "core/core.h"
#include "jit/aot.h"

enum { ANY_SHARED = -1 };

struct firt_kernel {
  CUfunction function;
  firt_epoch epoch; // of `function`
  firt_device device;
  int shared;        // dynamic, in bytes; ANY_SHARED if each launch says
  bool has_clusters; // and programmatic dependent launch, which came with them
  const firt_binary *binary;
  firt_kernel *older; // from earlier sources; plans and graphs may still launch it
};

// One set of arguments to firt_kernel_get(), and the kernels that it has given.
typedef struct request {
  firt_memo memo;     // whose lock is held while its kernel is compiled and loaded
  int64_t generation; // when its sources were last hashed
  firt_kernel *current, *newest;
} request;

static firt_memo_table requests;
static _Atomic int64_t generation;

void firt_jit_refresh(void) { generation++; }
int64_t firt_jit_generation(void) { return generation; }

// Loading

static firt_status allow_any_launch(const firt_kernel *kernel) {
  // A GPU that refuses this refuses clusters of more than 8 at their launch.
  if (kernel->has_clusters)
    firt_cuda.cuFuncSetAttribute(kernel->function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  const firt_device_info *info = NULL;
  int fixed = 0;
  FIRT_TRY(firt_device_lookup(kernel->device, &info));
  FIRT_TRY(FIRT_CUDA(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel->function));
  return FIRT_CUDA(cuFuncSetAttribute, kernel->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   info->shared_per_block - fixed);
}

static firt_status prepare_function(CUmodule module, firt_kernel *kernel) {
  FIRT_TRY(FIRT_CUDA(cuModuleGetFunction, &kernel->function, module, kernel->binary->symbol));
  if (kernel->shared == 0) return FIRT_OK;
  if (kernel->shared == ANY_SHARED) return allow_any_launch(kernel);
  FIRT_TRY(FIRT_CUDA(cuFuncSetAttribute, kernel->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                     kernel->shared));
  return FIRT_CUDA(cuFuncSetAttribute, kernel->function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                   CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
}

static firt_status load_function(firt_kernel *kernel) {
  firt_scope scope;
  FIRT_TRY(firt_device_enter(kernel->device, &scope));
  CUmodule module = NULL;
  firt_status status = FIRT_CUDA(cuModuleLoadData, &module, kernel->binary->cubin);
  if (status == FIRT_OK) {
    status = prepare_function(module, kernel);
    if (status != FIRT_OK) firt_cuda.cuModuleUnload(module);
  }
  firt_device_leave(scope);
  if (status == FIRT_OK) kernel->epoch = firt_epoch_of(kernel->device);
  return status;
}

// After a reset, each kernel is loaded again when it is first wanted.
static firt_status reload_if_lost(firt_kernel *kernel) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  if (!firt_is_lost(kernel->epoch)) return FIRT_OK;
  pthread_mutex_lock(&lock);
  firt_status status = firt_is_lost(kernel->epoch) ? load_function(kernel) : FIRT_OK;
  pthread_mutex_unlock(&lock);
  return status;
}

// Makes `wanted` the request's current kernel, and loads it unless it has been that before.
static firt_status adopt(request *request, firt_kernel wanted) {
  firt_kernel *kernel = request->newest;
  while (kernel && kernel->binary != wanted.binary) kernel = kernel->older;
  if (!kernel) {
    kernel = malloc(sizeof *kernel);
    if (!kernel) return firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a kernel");
    firt_status status = load_function(&wanted);
    if (status != FIRT_OK) {
      free(kernel);
      return status;
    }
    *kernel = wanted;
    kernel->older = request->newest;
    request->newest = kernel;
  }
  request->current = kernel;
  return reload_if_lost(kernel);
}

// A dry run only notes the source, and compiles at its end, when it can keep every core busy.
static firt_status renew(request *request, firt_device device, firt_source source, int shared) {
  static const firt_binary placeholder = {.name = "", .symbol = ""};
  const char *name = source.name;
  if (device == FIRT_CPU) return firt_refuse("%s is a CUDA kernel, which the CPU cannot run", name);
  const firt_device_info *info = NULL;
  FIRT_TRY(firt_device_lookup(device, &info));
  if (shared < 0 || shared > info->shared_per_block)
    return firt_fail(FIRT_UNSUPPORTED,
                     "%s needs %d bytes of shared memory, but a block on %s can have 0 to %d", name, shared,
                     firt_device_name(device), info->shared_per_block);
  source.arch = info->arch;
  source.real_arch = firt_device_real_arch(device);
  source.driver = firt_cuda.version;
  firt_kernel wanted = {.device = device,
                        .shared = shared,
                        .has_clusters = info->arch >= FIRT_FIRST_WITH_CLUSTERS,
                        .binary = &placeholder};
  FIRT_TRY(firt_is_dry_run() ? firt_dry_run_note(&source) : firt_compile(&source, &wanted.binary));
  return adopt(request, wanted);
}

static firt_status get(firt_device device, const firt_source *source, int shared, bool hash_again,
                       firt_kernel **kernel) {
  firt_digest digest = {(uint64_t)device << 32 | (uint32_t)shared, source->for_one_arch};
  firt_digest_add_string(&digest, source->text);
  firt_digest_add_string(&digest, source->name);
  request *request = firt_memo_lock(&requests, digest, sizeof *request);
  if (!request) return firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a kernel");
  int64_t now = generation;
  bool known = request->current && request->generation == now && !hash_again;
  firt_status status = known ? FIRT_OK : renew(request, device, *source, shared);
  if (status == FIRT_OK) {
    request->generation = now;
    *kernel = request->current;
  }
  pthread_mutex_unlock(&request->memo.lock);
  return status;
}

firt_status firt_kernel_get(firt_device device, const char *stub, const char *name, int shared,
                            firt_kernel **kernel) {
  firt_source source = firt_stub_source(stub, name, 0);
  return get(device, &source, shared, false, kernel);
}

firt_status firt_kernel_get_fresh(firt_device device, const char *stub, const char *name, int shared,
                                  bool stays_optimised, firt_kernel **kernel) {
  firt_source source = firt_plan_source(stub, name, 0);
  source.stays_optimised = stays_optimised;
  return get(device, &source, shared, firt_setting("FIRT_KERNEL_PATH") != NULL, kernel);
}

firt_status firt_kernel_load(firt_device device, const firt_binary *binary, firt_kernel **kernel) {
  if (device == FIRT_CPU) return firt_refuse("the CPU cannot run a CUDA kernel");
  const firt_device_info *info = NULL;
  FIRT_TRY(firt_device_lookup(device, &info));
  firt_digest digest = {(uint64_t)device, 0};
  firt_digest_add_number(&digest, (int64_t)(uintptr_t)binary);
  request *request = firt_memo_lock(&requests, digest, sizeof *request);
  if (!request) return firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a kernel");
  firt_status status = adopt(request, (firt_kernel){.device = device,
                                                    .shared = ANY_SHARED,
                                                    .has_clusters = info->arch >= FIRT_FIRST_WITH_CLUSTERS,
                                                    .binary = binary});
  if (status == FIRT_OK) *kernel = request->current;
  pthread_mutex_unlock(&request->memo.lock);
  return status;
}

void *firt_kernel_function(const firt_kernel *kernel) { return kernel->function; }

// Launching

static unsigned list_attributes(const firt_geometry *geometry, CUlaunchAttribute attributes[2]) {
  const unsigned *cluster = geometry->cluster;
  unsigned count = 0;
  if (geometry->pdl)
    attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                              .value.programmaticStreamSerializationAllowed = 1};
  if (cluster[0] > 0)
    attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                              .value.clusterDim = {cluster[0], cluster[1], cluster[2]}};
  return count;
}

firt_status firt_kernel_launch_any(const firt_kernel *kernel, const firt_geometry *geometry, void **arguments,
                                   firt_stream *stream) {
  const unsigned *grid = geometry->grid, *block = geometry->block, *cluster = geometry->cluster;
  FIRT_TRY(firt_stream_check(stream, kernel->device));
  if ((cluster[0] > 1 || cluster[1] > 1 || cluster[2] > 1) && !kernel->has_clusters)
    return firt_fail(FIRT_UNSUPPORTED, "clusters of blocks need sm_90 or later");
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return FIRT_OK;
  FIRT_MARK(kernel->binary->name);
  FIRT_TRY(reload_if_lost((firt_kernel *)kernel));
  FIRT_TRY(firt_launch_begin(stream));
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = {.gridDimX = grid[0],
                           .gridDimY = grid[1],
                           .gridDimZ = grid[2],
                           .blockDimX = block[0],
                           .blockDimY = block[1],
                           .blockDimZ = block[2],
                           .sharedMemBytes = geometry->shared,
                           .hStream = firt_stream_handle(stream),
                           .attrs = attributes,
                           .numAttrs = kernel->has_clusters ? list_attributes(geometry, attributes) : 0};
  firt_scope scope;
  FIRT_TRY(firt_stream_enter_context(stream, &scope));
  firt_status status = FIRT_CUDA(cuLaunchKernelEx, &config, kernel->function, arguments, NULL);
  firt_device_leave(scope);
  return status == FIRT_OK ? firt_launch_end(kernel->binary->name, stream) : status;
}

firt_status firt_kernel_launch(const firt_kernel *kernel, const firt_launch *launch, const void *arguments,
                               firt_stream *stream) {
  firt_geometry geometry = {.grid = {launch->grid, 1, 1},
                            .block = {launch->block, 1, 1},
                            .cluster = {launch->cluster, 1, 1},
                            .shared = (unsigned)kernel->shared,
                            .pdl = launch->pdl};
  return firt_kernel_launch_any(kernel, &geometry, (void *[]){(void *)arguments}, stream);
}
