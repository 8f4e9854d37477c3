#include "jit/cache.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/error.h"
#include "jit/settings.h"

#define LARGEST_ENTRY ((size_t)1 << 30)

struct firt_entry {
  firt_digest checksum; // of all that follows
  firt_digest key, nvrtc_build;
  int32_t nvrtc_version, cccl_version;
  uint64_t cubin_size, symbol_size, log_size, ptx_size;
  char data[]; // those four; the strings end with NUL
};

// Entries

static size_t size_of(const firt_entry *entry) {
  return sizeof *entry + entry->cubin_size + entry->symbol_size + entry->log_size + entry->ptx_size;
}

static firt_digest checksum_of(const firt_entry *entry, size_t size) {
  firt_digest checksum = {0};
  firt_digest_add(&checksum, (const char *)entry + sizeof checksum, size - sizeof checksum);
  return checksum;
}

firt_status firt_entry_create(firt_digest key, const firt_toolchain *toolchain, const firt_binary *binary,
                              firt_entry **entry) {
  firt_entry head = {.key = key,
                     .nvrtc_build = toolchain->nvrtc_build,
                     .nvrtc_version = binary->nvrtc_version,
                     .cccl_version = toolchain->cccl_version,
                     .cubin_size = binary->size,
                     .symbol_size = strlen(binary->symbol) + 1,
                     .log_size = strlen(binary->log) + 1,
                     .ptx_size = strlen(binary->ptx) + 1};
  firt_entry *made = malloc(size_of(&head));
  if (!made) return firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a compiled kernel");
  *made = head;
  char *end = mempcpy(made->data, binary->cubin, head.cubin_size);
  end = mempcpy(end, binary->symbol, head.symbol_size);
  end = mempcpy(end, binary->log, head.log_size);
  memcpy(end, binary->ptx, head.ptx_size);
  made->checksum = checksum_of(made, size_of(made));
  *entry = made;
  return FIRT_OK;
}

firt_binary firt_entry_binary(const firt_entry *entry) {
  const char *symbol = entry->data + entry->cubin_size;
  return (firt_binary){.cubin = entry->data,
                       .size = entry->cubin_size,
                       .symbol = symbol,
                       .log = symbol + entry->symbol_size,
                       .ptx = symbol + entry->symbol_size + entry->log_size,
                       .nvrtc_version = entry->nvrtc_version};
}

static bool is_intact(const firt_entry *entry, size_t size) {
  return size >= sizeof *entry && size == size_of(entry) &&
         firt_digest_equal(entry->checksum, checksum_of(entry, size));
}

static bool is_from(const firt_entry *entry, const firt_toolchain *toolchain) {
  return firt_digest_equal(entry->nvrtc_build, toolchain->nvrtc_build) &&
         entry->cccl_version == toolchain->cccl_version;
}

// The folder

typedef struct place {
  const char *setting; // the one that chose it; NULL if none is set
  firt_path folder;
} place;

static place find_place(void) {
  static const struct {
    const char *setting, *inside;
  } choices[] = {{"FIRT_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "/fi"}, {"HOME", "/.cache/fi"}};
  for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
    const char *root = firt_setting(choices[i].setting);
    if (root) return (place){choices[i].setting, firt_path_of("%s%s", root, choices[i].inside)};
  }
  return (place){0};
}

static firt_path path_of(const place *place, firt_digest key) {
  if (!place->folder.text[0]) return place->folder;
  return firt_path_of("%s/%016" PRIx64 "%016" PRIx64 ".kernel", place->folder.text, key.high, key.low);
}

static firt_status explain_unwritable(const place *place, int reason) {
  static const char outcome[] = "compiled kernels last only until the process ends; set FIRT_CACHE_DIR to a "
                                "folder that can be written";
  if (!place->setting)
    return firt_fail(FIRT_NOT_FOUND, "neither XDG_CACHE_HOME nor HOME is set, so %s", outcome);
  return firt_fail(FIRT_NOT_FOUND, "cannot write to the cache %s (from %s): %s, so %s", place->folder.text,
                   place->setting, strerror(reason), outcome);
}

firt_entry *firt_cache_load(firt_digest key, const firt_toolchain *toolchain) {
  place place = find_place();
  firt_path path = path_of(&place, key);
  size_t size = 0;
  void *bytes = firt_read_file(path.text, LARGEST_ENTRY, &size);
  firt_entry *entry = bytes;
  if (entry && is_intact(entry, size) && firt_digest_equal(entry->key, key) && is_from(entry, toolchain))
    return entry;
  free(bytes);
  return NULL;
}

void firt_cache_store(const firt_entry *entry) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  place place = find_place();
  firt_path path = path_of(&place, entry->key);
  errno = ENAMETOOLONG; // the reason if the path is empty
  if (path.text[0] && firt_make_folder(place.folder.text) &&
      firt_publish_file(path.text, entry, size_of(entry)))
    return;
  if (atomic_flag_test_and_set(&warned)) return;
  (void)explain_unwritable(&place, errno);
  firt_log(FIRT_LOG_WARNING, "%s", firt_last_error());
}

firt_status firt_cache_check(firt_path *folder) {
  place place = find_place();
  *folder = place.folder;
  if (!folder->text[0]) return explain_unwritable(&place, ENAMETOOLONG);
  for (firt_path nearest = *folder;;) {
    firt_path inside = firt_path_of("%s/.", nearest.text), parent = firt_path_parent(nearest.text);
    if (access(inside.text, W_OK) == 0) return FIRT_OK;
    if (errno != ENOENT || strcmp(parent.text, nearest.text) == 0) return explain_unwritable(&place, errno);
    nearest = parent;
  }
}
