#include "sweep.h"

#include <execinfo.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/digest.h"
#include "base/files.h"
#include "core/core.h"
#include "heap.h"

enum { MOST_POINTS = 1 << 17, FRAMES = 6, DRIVER_FRAMES = 2, MOST_REPORTS = 12, SECONDS_FOR_A_RUN = 120 };

#ifdef __SANITIZE_ADDRESS__
enum { STRIDE = 3 }; // a run takes three times as long
#else
enum { STRIDE = 1 };
#endif

// What a run leaves: these may be fewer than without a failure, but no more.
#define REMAINS(X)                                                                                           \
  X(heap_blocks, heap_blocks())                                                                              \
  X(handles, firt_object_count())                                                                            \
  X(allocations, driver->allocations)                                                                        \
  X(pinned_bytes, driver->pinned_bytes)                                                                      \
  X(streams, driver->streams)                                                                                \
  X(events, driver->events)                                                                                  \
  X(graphs, driver->graphs)                                                                                  \
  X(modules, driver->modules)                                                                                \
  X(descriptors, driver->descriptors)                                                                        \
  X(primary_references, driver->primary_references)

// A call that can fail.
typedef struct point {
  const char *function;
  bool in_driver;
  void *frames[FRAMES];
} point;

// What the run with no failure tells the others, and they tell the sweep.
typedef struct record {
#define FIELD(name, value) int64_t name;
  REMAINS(FIELD)
  firt_digest results;
  int64_t injected[2], reported; // the first is of the host's
  int count;
  point points[MOST_POINTS];
} record;

typedef struct failure {
  int point;  // -1 for none
  bool lasts; // memory stays short until the step ends
} failure;

static record *usual;
static double_state *driver;
static firt_path folder;

static struct {
  failure failure;
  int calls;
  bool in_step, has_failed;      // in this step
  int64_t launches, open_scopes; // before it
  firt_digest results;
} run;

// Failing

static bool fails(const char *function, bool in_driver) {
  if (!run.in_step) return false;
  if (run.failure.point < 0) {
    run.in_step = false;
    CHECK(usual->count < MOST_POINTS);
    point *next = &usual->points[usual->count++];
    *next = (point){.function = function, .in_driver = in_driver};
    heap_backtrace(next->frames, FRAMES);
    run.in_step = true;
    return false;
  }
  const point *chosen = &usual->points[run.failure.point];
  if (run.has_failed)
    return run.failure.lasts && in_driver == chosen->in_driver &&
           (!in_driver || function == chosen->function);
  if (run.calls++ != run.failure.point) return false;
  usual->injected[in_driver]++;
  return run.has_failed = true;
}

static bool refuses_memory(const char *function) { return fails(function, false); }

static int intercept(const char *function) {
  if (!fails(function, true)) return CUDA_SUCCESS;
  return run.failure.lasts ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

static bool allocates(const point *at) { return !at->in_driver || strstr(at->function, "Alloc"); }

bool lacks_memory(void) { return run.failure.point >= 0 && allocates(&usual->points[run.failure.point]); }

// Steps

void observe(const void *bytes, size_t size) { firt_digest_add(&run.results, bytes, size); }

void observe_text(const char *text) { firt_digest_add_string(&run.results, text); }

void step_begin(void) {
  firt_set_last_error("");
  run.launches = driver->launches;
  run.open_scopes = driver->open_scopes;
  run.in_step = true;
}

bool step_end(const char *step, const char *error) {
  bool has_failed = run.has_failed;
  run.in_step = run.has_failed = false;
  if (error && !has_failed) FAIL("%s failed, though no call did: %s", step, error);
  if (error && !*error) FAIL("%s failed with no message", step);
  if (error &&
      (strstr(error, "captured") || strstr(error, "is capturing") || strstr(error, "during a capture")))
    FAIL("%s blamed a capture for a call that failed: %s", step, error);
  if (driver->open_scopes != run.open_scopes) FAIL("%s left its context or capture mode in force", step);
  if (!error && driver->launches > run.launches) observe(&driver->last_launch, offsetof(double_launch, size));
  usual->reported += error != NULL;
  return error != NULL;
}

bool step_end_with(const char *step, firt_status status) {
  return step_end(step, status == FIRT_OK ? NULL : firt_last_error());
}

// Runs

const char *sweep_folder(void) { return folder.text; }

static void finish_run(void) {
  for (firt_device gpu = 0; gpu < driver->gpus; gpu++) CHECK_OK(firt_device_sync(gpu));
  CHECK_EQUAL(firt_bytes_in_use(), 0);
  CHECK_EQUAL(firt_object_count(), 0);
  if (rmdir(folder.text) != 0) FAIL("files are left in %s", folder.text);
  if (run.failure.point < 0) {
#define NOTE(name, value) usual->name = (value);
    REMAINS(NOTE)
    usual->results = run.results;
    return;
  }
  // A thread that has given its result may not have freed its memory yet.
  for (int tries = 0; tries < 2000 && heap_blocks() > usual->heap_blocks; tries++) usleep(1000);
#define COMPARE(name, value)                                                                                 \
  if ((value) > usual->name) FAIL("%" PRId64 " " #name " leaked", (value)-usual->name);
  REMAINS(COMPARE)
  if (!firt_digest_equal(run.results, usual->results)) FAIL("the results are not the usual ones");
}

static bool passes(void (*scenario)(void), failure failure) {
  const char *root = getenv("TMPDIR");
  folder = firt_path_of("%s/fi-failure-XXXXXX", root && *root ? root : "/tmp");
  CHECK(mkdtemp(folder.text));
  fflush(NULL);
  pid_t child = fork();
  if (child == 0) {
    if (failure.point >= 0) alarm(SECONDS_FOR_A_RUN);
    run.failure = failure;
    driver->intercept = intercept;
    heap_watch(refuses_memory);
    scenario();
    finish_run();
    _exit(EXIT_SUCCESS);
  }
  int status = 0;
  CHECK(child > 0 && waitpid(child, &status, 0) == child);
  if (WIFSIGNALED(status)) printf("  %s\n", strsignal(WTERMSIG(status)));
  rmdir(folder.text);
  return status == 0;
}

// The sweep

static bool is_repeat(int index) {
  const point *points = usual->points;
  // Lua's allocator lies deep, and every op reaches the driver through the same few functions.
  size_t size = (points[index].in_driver ? DRIVER_FRAMES : FRAMES) * sizeof(void *);
  for (int i = 0; i < index; i++)
    if (memcmp(points[i].frames, points[index].frames, size) == 0) return true;
  return false;
}

static void report(failure failure) {
  const point *at = &usual->points[failure.point];
  printf("  when call %d, of %s, %s, from:\n", failure.point, at->function,
         failure.lasts ? "finds memory short for the whole step" : "fails once");
  fflush(stdout);
  backtrace_symbols_fd(at->frames, FRAMES, STDOUT_FILENO);
}

void sweep(double_state *state, void (*scenario)(void)) {
  const char *extent = getenv("FIRT_FAILURES");
  bool takes_all = extent && strcmp(extent, "all") == 0;
  driver = state;
  usual = mmap(NULL, sizeof *usual, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(usual != MAP_FAILED);
  heap_prepare();
  for (int round = 0; round < 2; round++) { // the first fills the kernel cache
    usual->count = 0;
    CHECK(passes(scenario, (failure){.point = -1}));
  }
  int wrong = 0, sites = 0;
  for (int point = 0; point < usual->count && wrong < MOST_REPORTS; point++) {
    if (!takes_all && (is_repeat(point) || sites++ % STRIDE != 0)) continue;
    for (int lasts = 0; lasts < 2; lasts++) {
      if (!takes_all && lasts != allocates(&usual->points[point])) continue;
      if (passes(scenario, (failure){point, lasts})) continue;
      report((failure){point, lasts});
      wrong++;
      break;
    }
  }
  printf("  failed %" PRId64 " host allocations and %" PRId64 " driver calls; %" PRId64 " gave an error\n",
         usual->injected[0], usual->injected[1], usual->reported);
  CHECK(wrong == 0 && usual->injected[0] + usual->injected[1] > 0);
}
