// Compiled kernels on disk: a checksummed file for each, published by rename, with no locks. Other processes
// may be clearing or evicting too, so an item that has gone is never a failure.
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "jit/stages.h"

enum { LARGEST_ENTRY = 1 << 30, DEFAULT_LIMIT = 1 << 30, OPEN_FOLDERS = 8 };

// Entries

enum { CUBIN, NAME, SYMBOL, LOG, PTX, PARTS };

struct firt_entry {
  firt_digest checksum; // of all that follows
  firt_digest key, nvrtc_build;
  int32_t nvrtc_version, cccl_version, arch, profile;
  uint64_t sizes[PARTS];
  char data[]; // the parts; the strings end with NUL
};

static size_t offset_of(const firt_entry *entry, int part) {
  size_t offset = 0;
  for (int i = 0; i < part; i++) offset += entry->sizes[i];
  return offset;
}

static size_t size_of(const firt_entry *entry) { return sizeof *entry + offset_of(entry, PARTS); }

static firt_digest checksum_of(const firt_entry *entry, size_t size) {
  firt_digest checksum = {0};
  firt_digest_add(&checksum, (const char *)entry + sizeof checksum, size - sizeof checksum);
  return checksum;
}

firt_status firt_entry_create(firt_digest key, const firt_toolchain *toolchain, const firt_binary *binary,
                              firt_entry **entry) {
  const char *parts[PARTS] = {binary->cubin, binary->name, binary->symbol, binary->log, binary->ptx};
  firt_entry head = {.key = key,
                     .nvrtc_build = toolchain->nvrtc_build,
                     .nvrtc_version = binary->nvrtc_version,
                     .cccl_version = toolchain->cccl_version,
                     .arch = binary->arch,
                     .profile = (int32_t)binary->profile};
  for (int i = 0; i < PARTS; i++) head.sizes[i] = i == CUBIN ? binary->size : strlen(parts[i]) + 1;
  firt_entry *made = malloc(size_of(&head));
  if (!made) return firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a compiled kernel");
  *made = head;
  for (int i = 0; i < PARTS; i++) memcpy(made->data + offset_of(&head, i), parts[i], head.sizes[i]);
  made->checksum = checksum_of(made, size_of(made));
  *entry = made;
  return FIRT_OK;
}

firt_binary firt_entry_binary(const firt_entry *entry) {
  return (firt_binary){.cubin = entry->data,
                       .size = entry->sizes[CUBIN],
                       .name = entry->data + offset_of(entry, NAME),
                       .symbol = entry->data + offset_of(entry, SYMBOL),
                       .log = entry->data + offset_of(entry, LOG),
                       .ptx = entry->data + offset_of(entry, PTX),
                       .nvrtc_version = entry->nvrtc_version,
                       .arch = entry->arch,
                       .profile = (firt_profile)entry->profile};
}

firt_digest firt_entry_key(const firt_entry *entry) { return entry->key; }

static bool parts_fill(const firt_entry *entry, size_t size) {
  size_t end = 0;
  for (int i = 0; i < PARTS; i++) {
    const char *part = entry->data + end;
    if (entry->sizes[i] > size - end) return false;
    if (i != CUBIN && strnlen(part, entry->sizes[i]) + 1 != entry->sizes[i]) return false;
    end += entry->sizes[i];
  }
  return end == size;
}

// The checksum does not vouch for the layout: a version of fi with another may share the cache.
static bool is_intact(const firt_entry *entry, size_t size) {
  return size >= sizeof *entry && firt_digest_equal(entry->checksum, checksum_of(entry, size)) &&
         parts_fill(entry, size - sizeof *entry) && firt_profile_name((firt_profile)entry->profile);
}

firt_entry *firt_entry_read(const char *path) {
  size_t size = 0;
  errno = 0;
  void *bytes = firt_read_file(path, LARGEST_ENTRY, &size);
  if (bytes && is_intact(bytes, size)) return bytes;
  free(bytes);
  return NULL;
}

bool firt_entry_write(const firt_entry *entry, const char *path,
                      bool write(const char *, const void *, size_t)) {
  errno = ENAMETOOLONG; // the reason if the path is empty
  return *path && firt_make_folder(firt_path_parent(path).text) && write(path, entry, size_of(entry));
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

firt_path firt_cache_path(firt_digest digest, const char *suffix) {
  firt_path folder = find_place().folder;
  return folder.text[0] ? firt_path_of("%s/%s%s", folder.text, firt_digest_digits(digest).text, suffix)
                        : folder;
}

static firt_status explain_unwritable(const place *place, int reason) {
  static const char outcome[] = "compiled kernels last only until the process ends; set FIRT_CACHE_DIR to a "
                                "folder that can be written";
  if (!place->setting)
    return firt_fail(FIRT_NOT_FOUND, "neither XDG_CACHE_HOME nor HOME is set, so %s", outcome);
  return firt_fail(FIRT_NOT_FOUND, "cannot write to the cache %s (from %s): %s, so %s", place->folder.text,
                   place->setting, strerror(reason), outcome);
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

firt_status firt_cache_location(char *path, size_t capacity) {
  firt_path folder;
  FIRT_TRY(firt_cache_check(&folder));
  if (!firt_make_folder(folder.text))
    return firt_fail(FIRT_NOT_FOUND, "cannot make the cache %s: %s", folder.text, strerror(errno));
  return firt_give_text(folder.text, path, capacity);
}

// Items, in the order of their last use, which is their time of modification

void firt_cache_note_use(const char *path) { (void)utimensat(AT_FDCWD, path, NULL, 0); }

typedef struct item {
  char name[96];
  int64_t bytes;
  struct timespec last_use;
} item;

typedef struct inventory {
  firt_path folder;
  item *items; // the least recently used first
  size_t count, capacity;
  int64_t bytes;
} inventory;

static bool is_ours(const char *name, const struct stat *about) {
  size_t digits = strspn(name, "0123456789abcdef");
  const char *suffix = name + digits;
  if (digits != sizeof(firt_digits) - 1) return false;
  if (S_ISDIR(about->st_mode)) return strcmp(suffix, FIRT_SOURCES_SUFFIX) == 0;
  return S_ISREG(about->st_mode) &&
         (strcmp(suffix, FIRT_KERNEL_SUFFIX) == 0 || fnmatch(FIRT_KERNEL_SUFFIX ".*.tmp", suffix, 0) == 0);
}

static _Thread_local int64_t bytes_walked; // nftw passes no context

static int add_bytes(const char *path, const struct stat *about, int type, struct FTW *place) {
  (void)path, (void)place;
  if (type == FTW_F) bytes_walked += about->st_size;
  return 0;
}

static int64_t bytes_in(const char *path, const struct stat *about) {
  if (!S_ISDIR(about->st_mode)) return about->st_size;
  bytes_walked = 0;
  (void)nftw(path, add_bytes, OPEN_FOLDERS, FTW_PHYS);
  return bytes_walked;
}

static int remove_one(const char *path, const struct stat *about, int type, struct FTW *place) {
  (void)about, (void)type, (void)place;
  return remove(path) != 0 && errno != ENOENT;
}

static bool remove_item(const char *path) {
  return nftw(path, remove_one, OPEN_FOLDERS, FTW_PHYS | FTW_DEPTH) == 0 || errno == ENOENT;
}

static firt_status add_item(inventory *inventory, const char *name) {
  firt_path path = firt_path_of("%s/%s", inventory->folder.text, name);
  struct stat about;
  item found;
  if (strlen(name) >= sizeof found.name || lstat(path.text, &about) != 0 || !is_ours(name, &about))
    return FIRT_OK;
  item *items = firt_make_room(inventory->items, inventory->count, &inventory->capacity, sizeof found);
  if (!items) return firt_out_of_host_memory();
  inventory->items = items;
  found = (item){.bytes = bytes_in(path.text, &about), .last_use = about.st_mtim};
  memcpy(found.name, name, strlen(name));
  inventory->items[inventory->count++] = found;
  inventory->bytes += found.bytes;
  return FIRT_OK;
}

static int by_last_use(const void *first, const void *second) {
  struct timespec a = ((const item *)first)->last_use, b = ((const item *)second)->last_use;
  if (a.tv_sec != b.tv_sec) return a.tv_sec < b.tv_sec ? -1 : 1;
  return (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

// The caller frees the items, whatever the status.
static firt_status take_inventory(inventory *inventory) {
  *inventory = (struct inventory){.folder = find_place().folder};
  DIR *listing = opendir(inventory->folder.text);
  if (!listing && errno == ENOENT) return FIRT_OK;
  if (!listing)
    return firt_fail(FIRT_NOT_FOUND, "cannot read the cache %s: %s", inventory->folder.text, strerror(errno));
  firt_status status = FIRT_OK;
  for (struct dirent *entry = readdir(listing); entry && status == FIRT_OK; entry = readdir(listing))
    status = add_item(inventory, entry->d_name);
  closedir(listing);
  if (inventory->count) qsort(inventory->items, inventory->count, sizeof *inventory->items, by_last_use);
  return status;
}

static firt_status visit_item(const char *folder, const item *item, bool removes, firt_cache_visit_fn *visit,
                              void *context) {
  firt_path path = firt_path_of("%s/%s", folder, item->name);
  firt_entry *entry = visit ? firt_entry_read(path.text) : NULL;
  firt_binary binary = entry ? firt_entry_binary(entry) : (firt_binary){0};
  firt_target target = firt_target_of(binary.arch);
  firt_status status = FIRT_OK;
  if (removes && !remove_item(path.text))
    status = firt_fail(FIRT_NOT_FOUND, "cannot remove %s: %s", path.text, strerror(errno));
  else if (visit)
    visit(context, &(firt_cache_item){.path = path.text,
                                      .name = binary.name,
                                      .target = entry ? target.name : NULL,
                                      .profile = firt_profile_name(binary.profile),
                                      .bytes = item->bytes,
                                      .last_use = item->last_use.tv_sec});
  free(entry);
  return status;
}

static firt_status visit_all(bool removes, firt_cache_visit_fn *visit, void *context) {
  inventory inventory;
  firt_status status = take_inventory(&inventory);
  for (size_t i = 0; i < inventory.count && status == FIRT_OK; i++)
    status = visit_item(inventory.folder.text, &inventory.items[i], removes, visit, context);
  free(inventory.items);
  return status;
}

firt_status firt_cache_list(firt_cache_visit_fn *visit, void *context) {
  return visit_all(false, visit, context);
}
firt_status firt_cache_clear(firt_cache_visit_fn *visit, void *context) {
  return visit_all(true, visit, context);
}

// Eviction

firt_status firt_parse_cache_limit(const char *what, const char *text, int64_t *bytes) {
  static const char units[] = "KMGT";
  *bytes = DEFAULT_LIMIT;
  if (!text) return FIRT_OK;
  char *end = NULL;
  errno = 0;
  int64_t count = strtoll(text, &end, 10);
  const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
  int shift = unit ? 10 * (int)(unit - units + 1) : 0;
  if (!isdigit((unsigned char)*text) || errno || end[unit ? 1 : 0] || count > INT64_MAX >> shift)
    return firt_refuse(
        "%s is '%s', but must be a number of bytes such as 4096, 500M or 2G, or 0 for no limit", what, text);
  *bytes = count ? count << shift : INT64_MAX;
  return FIRT_OK;
}

// Removes the least recently used items until the rest fit. It reads the whole folder, so it follows a
// compile and never a hit.
static void evict(void) {
  int64_t limit = 0;
  if (firt_parse_cache_limit("FIRT_CACHE_LIMIT", firt_setting("FIRT_CACHE_LIMIT"), &limit) != FIRT_OK) return;
  inventory inventory;
  bool known = take_inventory(&inventory) == FIRT_OK;
  for (size_t i = 0; known && i < inventory.count && inventory.bytes > limit; i++) {
    firt_path path = firt_path_of("%s/%s", inventory.folder.text, inventory.items[i].name);
    if (remove_item(path.text)) inventory.bytes -= inventory.items[i].bytes;
  }
  free(inventory.items);
}

// Loading and storing

firt_status firt_cache_load(firt_digest key, const firt_toolchain *toolchain, firt_entry **entry) {
  firt_path path = firt_cache_path(key, FIRT_KERNEL_SUFFIX);
  firt_entry *found = firt_entry_read(path.text);
  if (!found) return errno == ENOMEM ? firt_out_of_host_memory() : FIRT_OK; // a compile would need far more
  if (firt_digest_equal(found->key, key) && found->cccl_version == toolchain->cccl_version &&
      firt_digest_equal(found->nvrtc_build, toolchain->nvrtc_build)) {
    firt_cache_note_use(path.text);
    *entry = found;
  } else {
    free(found);
  }
  return FIRT_OK;
}

void firt_cache_store(const firt_entry *entry) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  place place = find_place();
  if (firt_entry_write(entry, firt_cache_path(entry->key, FIRT_KERNEL_SUFFIX).text, firt_publish_file)) {
    evict();
  } else if (!atomic_flag_test_and_set(&warned)) {
    (void)explain_unwritable(&place, errno);
    firt_log(FIRT_LOG_WARNING, "%s", firt_last_error());
  }
}
