// Compiled kernels on disk: a checksummed file for each, published by rename, with no locks.
#ifndef FIRT_JIT_CACHE_H
#define FIRT_JIT_CACHE_H

#include "jit/compile.h"
#include "jit/toolchain.h"

// The bytes of one file. Release it with free().
typedef struct firt_entry firt_entry;

// Copies `binary`.
firt_status firt_entry_create(firt_digest key, const firt_toolchain *toolchain, const firt_binary *binary,
                              firt_entry **entry);
// The result points into the entry.
firt_binary firt_entry_binary(const firt_entry *entry);

// NULL if the entry is missing, damaged, or from another NVRTC or CCCL.
firt_entry *firt_cache_load(firt_digest key, const firt_toolchain *toolchain);
// The first failure in a process is a warning, and the others are silent.
void firt_cache_store(const firt_entry *entry);

// The cache's folder, which may not exist yet. It fails, and names the setting, if that cannot be written.
firt_status firt_cache_check(firt_path *folder);

#endif
