// What goes into a compile and what comes out: sources, their targets and profiles, and binaries.
#ifndef FIRT_JIT_SOURCE_H
#define FIRT_JIT_SOURCE_H

#include "base/embedded.h"
#include "base/text.h"

// The text of one of firt_kernel_files, which ends with a NUL and lives as long as the process.
const char *firt_kernel_text(const firt_embedded_file *file);

typedef struct firt_source {
  const char *text;
  const char *name; // of the kernel: "scale", or "scale<float, 4>"
  int arch;         // compute capability; 90 is compiled as sm_90a
  int real_arch;    // 0, or that of a GPU that is to run the source's paths for `arch`
  int driver;       // CUDA version of the driver that is to load it, such as 12040; 0 for none
  // Each of these is NULL, or ends with NULL. Headers are looked for in kernels/, CCCL, `folders` and the
  // toolkit, in that order.
  const char *const *options;
  const char *const *folders;
  // NULL, or the name that errors and line tables show. If a file has that name, quoted includes are looked
  // for beside it. If none has, the debugging profiles write `text` to one under the cache, and show that.
  const char *file;
  const char *origin; // NULL, or a #line directive that says where a script has the text; for errors alone
  firt_profile profile;
  bool wants_ptx;
  bool for_one_arch;    // a planner chose the text for `arch`, and would choose another elsewhere
  bool stays_optimised; // takes relwithdebinfo in place of debug
} firt_source;

typedef struct firt_binary {
  const void *cubin;
  size_t size;
  const char *name;   // as the source gave it
  const char *symbol; // the kernel's name in the cubin
  const char *log;    // the compiler's warnings, and ptxas's report of registers and spills
  const char *ptx;    // empty unless the source wants it
  int nvrtc_version;  // such as 12040
  int arch;
  firt_profile profile;
  bool is_degraded; // another process would optimise it better, so it is not to be kept
} firt_binary;

// A built-in kernel's source. A stub is a configuration and one #include of a file under kernels/.
firt_source firt_stub_source(const char *stub, const char *name, int arch);
// The same for a stub that a planner chose for `arch`. Its divisions are approximate.
firt_source firt_plan_source(const char *stub, const char *name, int arch);

// Copies all that `source` points to into `arena`, and makes it point there.
firt_status firt_source_keep(firt_source *source, firt_arena *arena);

// Replaces FIRT_DEFAULT_PROFILE by the one that the host, FIRT_PROFILE or the build chose.
firt_status firt_profile_resolve(firt_profile *profile);

typedef struct firt_target {
  char name[16];
} firt_target;

static inline int firt_machine_arch(const firt_source *source) { // of the cubin
  return source->real_arch ? source->real_arch : source->arch;
}

firt_target firt_target_of(int arch); // "sm_80", "sm_90a"

// A source asks for a target with another suffix by its first option, such as "-arch=sm_100a", which keys and
// recorded lists then hold like any other. NULL if it does not.
const char *firt_target_option(const firt_source *source);
firt_target firt_source_target(const firt_source *source);

#endif
