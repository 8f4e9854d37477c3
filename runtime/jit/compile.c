// A kernel is looked for in the AOT folder, in memory and on disk, and else compiled by NVRTC.
#include "jit/compile.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "jit/aot.h"

enum { ATTEMPTS = 3 };

// The cache in memory has a slot for each key that was ever asked for. Its lock is held while it is filled.
typedef struct slot {
  firt_memo memo;
  firt_entry *entry; // NULL until then
  firt_binary binary;
} slot;

static _Atomic int64_t compiles, cache_hits;

static firt_compile_fn compile_now;

firt_status firt_jit_count(firt_jit_counts *counts) {
  firt_jit_counts now = {.compiled = compiles, .cache_hits = cache_hits};
  return firt_write_info("counts", &now, counts, sizeof now);
}

static firt_status make_unit(const firt_source *source, firt_translation_unit *unit) {
  FIRT_TRY(firt_parse_cache_limit("FIRT_CACHE_LIMIT", firt_setting("FIRT_CACHE_LIMIT"), &(int64_t){0}));
  FIRT_TRY(firt_check_record());
  return firt_unit_make(source, unit);
}

firt_status firt_source_digest(const firt_source *source, firt_digest *digest) {
  firt_profile profile;
  firt_translation_unit unit;
  firt_key key;
  firt_source bare = {.text = source->text,
                      .name = source->name,
                      .folders = source->folders,
                      .file = source->file,
                      .profile = FIRT_RELEASE};
  FIRT_TRY(make_unit(&bare, &unit));
  FIRT_TRY(firt_default_profile(&profile));
  if (profile == FIRT_DEBUG) unit.source.profile = profile;
  FIRT_TRY(firt_unit_portable_key(&unit, &key));
  *digest = key.digest;
  return FIRT_OK;
}

// Slots

// `variant` parts kernels that have the same key: by their toolchains, or for AOT ones by their drivers.
static firt_status lock_slot(firt_digest key, int64_t variant, slot **locked) {
  static firt_memo_table slots;
  firt_digest_add_number(&key, variant);
  *locked = firt_memo_lock(&slots, key, sizeof **locked);
  return *locked ? FIRT_OK : firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a compiled kernel");
}

static void unlock_slot(slot *slot, const firt_binary **binary) {
  if (slot->entry) *binary = &slot->binary;
  pthread_mutex_unlock(&slot->memo.lock);
}

static void note_hit(slot *slot, const firt_source *source) {
  cache_hits++;
  slot->binary = firt_entry_binary(slot->entry);
  firt_dump(source, firt_entry_key(slot->entry), &slot->binary, NULL);
}

// NVRTC reads the headers for itself. If one was edited meanwhile, the cubin may belong to either version,
// so it is dropped and the slot stays empty.
static firt_status fill_from_nvrtc(slot *slot, const firt_translation_unit *unit, firt_key key,
                                   firt_digest name, firt_arena *arena) {
  firt_binary binary;
  firt_future *notice = firt_progress_begin(&unit->source);
  firt_status status = firt_nvrtc_compile(unit, arena, &binary);
  firt_progress_end(notice);
  FIRT_TRY(status);
  compiles++;
  firt_key after;
  FIRT_TRY(firt_unit_key(unit, &after));
  if (!firt_digest_equal(key.digest, after.digest)) return FIRT_OK;
  const char *ptx = binary.ptx;
  if (!unit->source.wants_ptx) binary.ptx = "";
  FIRT_TRY(firt_entry_create(name, unit->toolchain, &binary, &slot->entry));
  slot->binary = firt_entry_binary(slot->entry);
  slot->binary.is_degraded = binary.is_degraded;
  firt_dump(&unit->source, name, &slot->binary, ptx);
  if (key.complete && !binary.is_degraded) firt_cache_store(slot->entry);
  return FIRT_OK;
}

// Leaves `*binary` alone if a header changed during the compile.
static firt_status attempt(const firt_translation_unit *unit, const firt_binary **binary) {
  static _Atomic int64_t uncached;
  firt_key key;
  FIRT_TRY(firt_unit_key(unit, &key));
  firt_digest name = key.digest;
  if (!key.complete) firt_digest_add_number(&name, uncached++); // a slot that nothing will find again
  bool is_async = firt_compiles_async() && key.complete;
  if (is_async) FIRT_TRY(firt_pool_poll(name));
  slot *slot = NULL;
  FIRT_TRY(lock_slot(name, (int64_t)(uintptr_t)unit->toolchain, &slot));
  firt_status status = FIRT_OK;
  if (!slot->entry) {
    status = firt_cache_load(name, unit->toolchain, &slot->entry);
    if (slot->entry) note_hit(slot, &unit->source);
  }
  firt_arena arena = {0};
  if (status == FIRT_OK && !slot->entry)
    status = is_async ? firt_pool_submit(compile_now, &unit->source, firt_setting("FIRT_KERNELS"), name)
                      : fill_from_nvrtc(slot, unit, key, name, &arena);
  firt_arena_free(&arena);
  unlock_slot(slot, binary);
  return status;
}

static firt_status compile(firt_translation_unit *unit, const firt_binary **binary) {
  const firt_source *source = &unit->source;
  FIRT_TRY(firt_toolchain_get(source->driver, firt_machine_arch(source), &unit->toolchain));
  *binary = NULL;
  for (int i = 0; i < ATTEMPTS && !*binary; i++) FIRT_TRY(attempt(unit, binary));
  if (!*binary)
    return firt_fail(FIRT_COMPILE_FAILED, "the headers of %s keep changing while it compiles", source->name);
  return firt_nvrtc_check_driver(unit->toolchain, (*binary)->nvrtc_version, source->driver);
}

// AOT kernels

static firt_status find_aot(const char *folder, const firt_translation_unit *unit,
                            const firt_binary **binary) {
  firt_key key;
  slot *slot = NULL;
  FIRT_TRY(firt_unit_portable_key(unit, &key));
  FIRT_TRY(lock_slot(key.digest, unit->source.driver, &slot));
  firt_status status = FIRT_OK;
  if (!slot->entry) {
    status = firt_aot_load(folder, &unit->source, key, &slot->entry);
    if (status == FIRT_OK) note_hit(slot, &unit->source);
  }
  unlock_slot(slot, binary);
  return status;
}

static firt_status find_aot_or_compile(const char *folder, firt_translation_unit *unit,
                                       const firt_binary **binary) {
  firt_status status = find_aot(folder, unit, binary);
  if (status != FIRT_NOT_FOUND) return status;
  firt_path absence = firt_path_of("%s", firt_last_error());
  static atomic_bool warned;
  if (access(folder, F_OK) != 0 && !atomic_exchange(&warned, true))
    firt_log(FIRT_LOG_WARNING, "%s (FIRT_KERNELS) does not exist, so kernels are compiled", folder);
  status = compile(unit, binary);
  return status == FIRT_NOT_FOUND ? firt_fail(status, "%s\n%s", absence.text, firt_last_error()) : status;
}

// Entry points

static firt_status compile_now(const firt_source *source, const char *folder, const firt_binary **binary) {
  firt_translation_unit unit;
  FIRT_TRY(make_unit(source, &unit));
  firt_status status = folder ? find_aot_or_compile(folder, &unit, binary) : compile(&unit, binary);
  if (status == FIRT_OK || status == FIRT_NOT_FOUND) firt_record(source); // recording needs no NVRTC
  return status == FIRT_OK && firt_is_dry_run() ? firt_dry_run_note(source) : status;
}

firt_status firt_compile(const firt_source *source, const firt_binary **binary) {
  return firt_pool_run(compile_now, source, firt_setting("FIRT_KERNELS"), binary);
}

static firt_status compile_into(const firt_source *source, const char *folder, const firt_binary **binary) {
  firt_translation_unit unit;
  FIRT_TRY(make_unit(source, &unit));
  FIRT_TRY(compile(&unit, binary));
  if ((*binary)->is_degraded)
    return firt_fail(FIRT_UNSUPPORTED,
                     "%s would be slower than it should, since no second copy of NVRTC could be loaded for a "
                     "debug kernel or a struct's fields; with those in the cache, a second run gets further",
                     source->name);
  return firt_aot_store(folder, &unit, *binary);
}

firt_status firt_rehearsal_compile(const char *folder, int64_t *kernels) {
  FIRT_TRY(firt_check_dry_run());
  FIRT_REQUIRE(folder);
  FIRT_REQUIRE(kernels);
  if (!*folder) return firt_refuse("the folder's name is empty");
  return firt_pool_run_all(compile_into, firt_dry_run_source, folder, kernels);
}
