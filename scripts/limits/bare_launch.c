// The least that the driver costs, as a baseline for scripts/limits.lua.
//
// usage: bare_launch context    creates a context and exits
//        bare_launch launch     prints the host's microseconds for one cuLaunchKernel of an empty kernel
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// As in scripts/limits/host.lua. A burst is far shorter than the driver's queue, so no launch has to wait.
enum { BURSTS = 101, LAUNCHES = 100 };

// PTX, so that this program needs nothing but the driver.
static const char EMPTY_KERNEL[] = ".version 7.0\n.target sm_80\n.address_size 64\n"
                                   ".visible .entry empty() { ret; }\n";

static _Noreturn void die(const char *reason) {
  fprintf(stderr, "bare_launch: %s\n", reason);
  exit(EXIT_FAILURE);
}

static void *find(const char *name) {
  static void *driver;
  const char *path = getenv("FIRT_DRIVER");
  if (!driver) driver = dlopen(path && *path ? path : "libcuda.so.1", RTLD_NOW);
  void *symbol = driver ? dlsym(driver, name) : NULL;
  if (!symbol) die(dlerror());
  return symbol;
}

static void check(const char *name, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  fprintf(stderr, "bare_launch: %s failed with code %d\n", name, result);
  exit(EXIT_FAILURE);
}

// The second expansion turns a name into the versioned one that cuda.h gives it.
#define TEXT(name) #name
#define FIND(name) ((__typeof__(name) *)find(TEXT(name)))
#define CALL(name, ...) check(#name, FIND(name)(__VA_ARGS__))

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static void create_context(void) {
  CUdevice device;
  CUcontext context;
  CALL(cuInit, 0);
  CALL(cuDeviceGet, &device, 0);
  CALL(cuDevicePrimaryCtxRetain, &context, device);
  CALL(cuCtxPushCurrent, context);
}

static double time_launch(void) {
  CUmodule module;
  CUfunction kernel;
  CUstream stream;
  CALL(cuModuleLoadData, &module, EMPTY_KERNEL);
  CALL(cuModuleGetFunction, &kernel, module, "empty");
  CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);

  __typeof__(cuLaunchKernel) *launch = FIND(cuLaunchKernel);
  double times[BURSTS];
  for (int burst = 0; burst < BURSTS; burst++) {
    double start = microseconds();
    for (int i = 0; i < LAUNCHES; i++)
      check("cuLaunchKernel", launch(kernel, 1, 1, 1, 32, 1, 1, 0, stream, NULL, NULL));
    times[burst] = (microseconds() - start) / LAUNCHES;
    CALL(cuStreamSynchronize, stream);
  }
  qsort(times, BURSTS, sizeof times[0], compare);
  return times[BURSTS / 2];
}

int main(int argc, char **argv) {
  const char *mode = argc == 2 ? argv[1] : "";
  if (strcmp(mode, "context") != 0 && strcmp(mode, "launch") != 0) die("say 'context' or 'launch'");
  create_context();
  if (strcmp(mode, "launch") == 0) printf("%.3f\n", time_launch());
  return EXIT_SUCCESS;
}
