// The stages that compile.c puts together, from the lowest up. Each calls only those before it.
#ifndef FIRT_JIT_STAGES_H
#define FIRT_JIT_STAGES_H

#include "jit/source.h"
#include "jit/toolchain.h"

// cache.c: compiled kernels on disk

// Each item in the cache is named by a digest and one of these.
#define FIRT_KERNEL_SUFFIX ".kernel"
#define FIRT_SOURCES_SUFFIX ".sources"

// A compiled kernel as the bytes of one checksummed file. Release it with free().
typedef struct firt_entry firt_entry;

firt_status firt_entry_create(firt_digest key, const firt_toolchain *toolchain, const firt_binary *binary,
                              firt_entry **entry);
firt_binary firt_entry_binary(const firt_entry *entry); // which points into the entry
firt_digest firt_entry_key(const firt_entry *entry);
// NULL if the file is missing or damaged, or if memory is short; only then is errno ENOMEM.
firt_entry *firt_entry_read(const char *path);
// `write` is firt_publish_file or firt_save_file. Makes the file's folder too. A failure leaves the reason in
// errno.
bool firt_entry_write(const firt_entry *entry, const char *path,
                      bool write(const char *, const void *, size_t));

firt_path firt_cache_path(firt_digest digest, const char *suffix); // empty if no setting names a cache
void firt_cache_note_use(const char *path);
// Leaves `*entry` alone if it is missing, damaged, or from another NVRTC or CCCL.
firt_status firt_cache_load(firt_digest key, const firt_toolchain *toolchain, firt_entry **entry);
// The first failure in a process is a warning, and the others are silent.
void firt_cache_store(const firt_entry *entry);
// The cache's folder, which may not exist yet. It fails, and names the setting, if that cannot be written.
firt_status firt_cache_check(firt_path *folder);
// `text` is such as "4096", "500M" or "2G", or NULL for the default. `what` names it in the message.
firt_status firt_parse_cache_limit(const char *what, const char *text, int64_t *bytes);

// debug.c: files for profilers, debuggers and people

// Each writes under the cache what is missing there, and gives an absolute path that the contents decide.
// It is empty if the cache cannot be written.
firt_path firt_copy_embedded_kernels(void); // a folder named kernels
firt_path firt_copy_source(const firt_source *source);
// Writes NAME-TARGET-KEY.cu, .cubin, .log and, unless `ptx` is NULL, .ptx in FIRT_DUMP_DIR.
void firt_dump(const firt_source *source, firt_digest key, const firt_binary *binary, const char *ptx);

// key.c: a source together with all else that decides what it compiles to

typedef struct firt_translation_unit {
  firt_source source; // its lists are never NULL, and its profile is never the default
  const firt_toolchain *toolchain;
  const char *kernel_path; // stands in for the embedded kernels; or NULL
  bool in_file;            // whether the source's `file` exists
  // Where line tables are to find the text and the embedded kernels; empty if there are none to name.
  firt_path own_file, embedded_folder;
} firt_translation_unit;

// Checks a source and its settings, and fills all but the toolchain.
firt_status firt_unit_make(const firt_source *source, firt_translation_unit *unit);
const char *firt_unit_file(const firt_translation_unit *unit); // the text's name for NVRTC, or NULL

typedef struct firt_key {
  firt_digest digest;
  bool complete; // false if a macro names a header, which hides it from the digest
} firt_key;

// Hashes the text, name, target and options, and the contents of each header that the text can reach. No
// file's time is part of it, and paths are only where line tables hold them.
firt_status firt_unit_key(const firt_translation_unit *unit, firt_key *key);
// The same without the toolchain or any path, so that a machine with no NVRTC gets it too.
firt_status firt_unit_portable_key(const firt_translation_unit *unit, firt_key *key);

// Visits each include that the key follows and that leads to a file, with the name that it is written as.
typedef void firt_include_fn(void *context, const char *name, const char *path);
firt_status firt_unit_visit_includes(const firt_translation_unit *unit, firt_include_fn *visit,
                                     void *context);

// nvrtc.c: the compiler, loaded by the first compile that misses the cache

firt_status firt_nvrtc_version(const firt_toolchain *toolchain, int *version); // such as 12040
// Fails if a driver for CUDA `driver` cannot load what NVRTC `version` makes. 0 stands for no driver.
firt_status firt_nvrtc_check_driver(const firt_toolchain *toolchain, int version, int driver);
// All that the binary points to is in `arena`. It has its PTX, whether or not the source wants it.
firt_status firt_nvrtc_compile(const firt_translation_unit *unit, firt_arena *arena, firt_binary *binary);

// pool.c: every thread that the JIT starts

typedef struct firt_future firt_future;
// What a future runs. `folder` is one of AOT kernels, or NULL.
typedef firt_status firt_compile_fn(const firt_source *source, const char *folder,
                                    const firt_binary **binary);

// Runs `compile` to its end, or until the flag of firt_set_interrupt() is set.
firt_status firt_pool_run(firt_compile_fn *compile, const firt_source *source, const char *folder,
                          const firt_binary **binary);
// Runs `compile` on all cores for each source up to the first NULL, and stops at a failure.
firt_status firt_pool_run_all(firt_compile_fn *compile, const firt_source *source_at(size_t index),
                              const char *folder, int64_t *count);

bool firt_compiles_async(void); // on this thread, which is between firt_deferral_begin() and its end
// FIRT_DEFERRED while the async compile with this key is under way, its error if it failed, else FIRT_OK.
firt_status firt_pool_poll(firt_digest key);
// Queues an async compile. FIRT_DEFERRED means that it did.
firt_status firt_pool_submit(firt_compile_fn *compile, const firt_source *source, const char *folder,
                             firt_digest key);

// Tells the host's log of a compile if it is still running after a second. The future may be NULL.
firt_future *firt_progress_begin(const firt_source *source);
void firt_progress_end(firt_future *notice);

#endif
