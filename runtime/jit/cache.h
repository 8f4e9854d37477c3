// Compiled kernels on disk: a checksummed file for each, published by rename, with no locks.
#ifndef FIRT_JIT_CACHE_H
#define FIRT_JIT_CACHE_H

#include "jit/entry.h"

// Each item in the cache is named by a digest and one of these.
#define FIRT_KERNEL_SUFFIX ".kernel"
#define FIRT_SOURCES_SUFFIX ".sources"

// Both are empty if no setting names a cache. Neither need exist.
firt_path firt_cache_folder(void);
firt_path firt_cache_path(firt_digest digest, const char *suffix);

// NULL if the entry is missing, damaged, or from another NVRTC or CCCL.
firt_entry *firt_cache_load(firt_digest key, const firt_toolchain *toolchain);
// The first failure in a process is a warning, and the others are silent.
void firt_cache_store(const firt_entry *entry);

// The cache's folder, which may not exist yet. It fails, and names the setting, if that cannot be written.
firt_status firt_cache_check(firt_path *folder);

#endif
