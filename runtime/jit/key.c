// Translation units and their keys. Includes are followed as NVRTC follows them, but with no regard for
// comments and conditions: hashing a header too many costs microseconds, and one too few runs stale code.
#include <ctype.h>
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/embedded.h"
#include "base/environment.h"
#include "base/error.h"
#include "jit/stages.h"

// Raise the first when the layout of an entry, or an option that nvrtc.c adds, changes. The second retires
// only the cache's entries, and leaves tuning results and AOT kernels.
enum { FORMAT_VERSION = 3, CACHE_VERSION = 1 };

// Making a unit

// These options would reach headers that the key does not see.
static bool affects_includes(const char *option) {
  static const char *const names[] = {"I", "include", "pre-include", "no-source-include"};
  option += strspn(option, " -");
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (strncmp(option, names[i], strlen(names[i])) == 0) return true;
  return false;
}

static firt_status check_nameable(const char *path) {
  if (!strchr(path, '"')) return FIRT_OK;
  return firt_refuse("ptxas cannot put %s in a line table, since it has a double quote; move it, or use the "
                     "release profile",
                     path);
}

// The .h files hold the structs and rules that the host and the kernels must agree on.
static firt_status check_shared_headers(const char *folder) {
  for (const firt_embedded_file *file = firt_kernel_files; file->name; file++) {
    const char *suffix = strrchr(file->name, '.');
    if (!suffix || strcmp(suffix, ".h") != 0) continue;
    firt_path path = firt_path_of("%s/%s", folder, file->name);
    if (firt_file_differs(path.text, firt_kernel_text(file), file->size, false))
      return firt_refuse(
          "%s (FIRT_KERNEL_PATH) is not the one that fi was built with, and the host reads it too; "
          "rebuild fi",
          path.text);
  }
  return FIRT_OK;
}

firt_status firt_unit_make(const firt_source *source, firt_translation_unit *unit) {
  static const char *const none[] = {NULL};
  if (!source->text) return firt_refuse("the source is NULL");
  if (!source->name || !*source->name) return firt_refuse("the kernel's name is missing");
  *unit = (firt_translation_unit){.source = *source, .kernel_path = firt_setting("FIRT_KERNEL_PATH")};
  FIRT_TRY(firt_profile_resolve(&unit->source.profile));
  if (source->stays_optimised && unit->source.profile == FIRT_DEBUG)
    unit->source.profile = FIRT_RELWITHDEBINFO;
  unit->in_file = source->file && firt_is_file(source->file);
  if (!source->options) unit->source.options = none;
  if (!source->folders) unit->source.folders = none;
  for (const char *const *option = unit->source.options; *option; option++)
    if (affects_includes(*option))
      return firt_refuse("option '%s' would hide headers from the cache; list include folders apart from the "
                         "options, and use #include",
                         *option);
  if (unit->kernel_path && !firt_is_folder(unit->kernel_path))
    return firt_fail(FIRT_NOT_FOUND, "FIRT_KERNEL_PATH is %s, which is not a folder", unit->kernel_path);
  if (unit->kernel_path) FIRT_TRY(check_shared_headers(unit->kernel_path));
  if (unit->source.profile == FIRT_RELEASE) return FIRT_OK;
  if (!unit->kernel_path) unit->embedded_folder = firt_copy_embedded_kernels();
  unit->own_file = unit->in_file ? firt_path_in_real_folder(source->file) : firt_copy_source(source);
  FIRT_TRY(check_nameable(unit->embedded_folder.text));
  return check_nameable(unit->own_file.text);
}

const char *firt_unit_file(const firt_translation_unit *unit) {
  if (unit->own_file.text[0]) return unit->own_file.text;
  return unit->in_file ? unit->source.file : NULL;
}

// Finding a header

typedef struct header {
  const firt_embedded_file *embedded; // or else:
  char *path;
  struct stat file, folder; // a link's neighbours are not those of its target
  bool system;              // CCCL's or the toolkit's
} header;

typedef struct scan {
  const firt_translation_unit *unit;
  firt_key key;
  header *headers; // those reached so far
  size_t count, capacity;
  bool enters_system, out_of_memory;
  firt_include_fn *visit; // or NULL
  void *context;
} scan;

static bool find_embedded(const char *name, header *found) {
  for (const firt_embedded_file *file = firt_kernel_files; file->name && !found->embedded; file++)
    if (strcmp(file->name, name) == 0) found->embedded = file;
  return found->embedded != NULL;
}

static bool find_in(const char *folder, const char *name, bool system, header *found) {
  if (!folder || !*folder) return false;
  firt_path path = firt_path_of("%s/%s", folder, name);
  if (stat(path.text, &found->file) != 0 || !S_ISREG(found->file.st_mode)) return false;
  firt_path parent = firt_path_parent(path.text);
  if (stat(parent.text, &found->folder) != 0) return false;
  found->path = strdup(path.text);
  found->system = system;
  return true;
}

static bool find_beside(const header *includer, const char *name, header *found) {
  firt_path folder = firt_path_parent(includer->embedded ? includer->embedded->name : includer->path);
  return find_in(folder.text, name, includer->system, found);
}

// `quoted_by` is the includer if the name is in quotes, and NULL for a source that is in no file.
static bool find_header(const firt_translation_unit *unit, const header *quoted_by, const char *name,
                        header *found) {
  if (!unit->kernel_path && find_embedded(name, found)) return true;
  if (name[0] == '/') return find_in("/", name, false, found);
  if (quoted_by && find_beside(quoted_by, name, found)) return true;
  if (find_in(unit->kernel_path, name, false, found)) return true;
  if (find_in(unit->toolchain->cccl.text, name, true, found)) return true;
  for (const char *const *folder = unit->source.folders; *folder; folder++)
    if (find_in(*folder, name, false, found)) return true;
  return find_in(unit->toolchain->headers.text, name, true, found);
}

static bool same_file(const struct stat *a, const struct stat *b) {
  return a->st_ino == b->st_ino && a->st_dev == b->st_dev;
}

static bool same_header(const header *a, const header *b) {
  if (a->embedded || b->embedded) return a->embedded == b->embedded;
  return same_file(&a->file, &b->file) && same_file(&a->folder, &b->folder);
}

static bool append(scan *scan, header found) {
  header *headers = firt_make_room(scan->headers, scan->count, &scan->capacity, sizeof found);
  if (!headers) return false;
  scan->headers = headers;
  headers[scan->count++] = found;
  return true;
}

// Puts a header on the list, once, and hashes its place there.
static void reach(scan *scan, const header *quoted_by, const char *name) {
  header found = {0};
  if (!find_header(scan->unit, quoted_by, name, &found)) {
    firt_digest_add_number(&scan->key.digest, -1);
    return;
  }
  if (scan->visit && found.path) scan->visit(scan->context, name, found.path);
  size_t index = 0;
  while (index < scan->count && !same_header(&scan->headers[index], &found)) index++;
  firt_digest_add_number(&scan->key.digest, (int64_t)index);
  if (index == scan->count) {
    if ((found.embedded || found.path) && append(scan, found)) return;
    scan->out_of_memory = true;
  }
  free(found.path);
}

// Reading directives

// Skips what may stand between the words of a directive.
static const char *skip_blanks(const char *at) {
  for (;;) {
    at += strspn(at, " \t\f\v\r");
    const char *comment_end = strncmp(at, "/*", 2) == 0 ? strstr(at + 2, "*/") : NULL;
    if (comment_end)
      at = comment_end + 2;
    else if (strncmp(at, "\\\n", 2) == 0)
      at += 2;
    else if (strncmp(at, "\\\r\n", 3) == 0)
      at += 3;
    else
      return at;
  }
}

// What follows `word`, or NULL if it is not next.
static const char *skip_word(const char *at, const char *word) {
  at = skip_blanks(at);
  return strncmp(at, word, strlen(word)) == 0 ? skip_blanks(at + strlen(word)) : NULL;
}

// Whether `at` can start a directive: only blanks, a comment or a byte order mark precede it on its line.
static bool starts_line(const char *text, const char *at) {
  while (at > text && (isblank((unsigned char)at[-1]) || (unsigned char)at[-1] > 0x7f)) at--;
  return at == text || at[-1] == '\n' || (at - text >= 2 && strncmp(at - 2, "*/", 2) == 0);
}

// False if `operand` is not a name in quotes or angle brackets.
static bool follow(scan *scan, const header *includer, const char *operand) {
  if (*operand != '"' && *operand != '<') return false;
  bool quoted = *operand == '"';
  firt_path name = firt_path_of("%.*s", (int)strcspn(operand + 1, quoted ? "\"\n" : ">\n"), operand + 1);
  reach(scan, quoted ? includer : NULL, name.text);
  return true;
}

static bool follow_includes(scan *scan, const header *includer, const char *text) {
  bool all = true;
  for (const char *at = strchr(text, '#'); at; at = strchr(at + 1, '#')) {
    const char *operand = skip_word(at + 1, "include");
    if (operand && !follow(scan, includer, operand) && starts_line(text, at)) all = false;
  }
  static const char test[] = "__has_include";
  for (const char *at = strstr(text, test); at; at = strstr(at + 1, test)) {
    const char *operand = skip_word(at + strlen(test), "(");
    if (operand && !follow(scan, includer, operand)) all = false;
  }
  return all;
}

// Hashing

static void add_text(scan *scan, const header *header, const char *text, size_t size) {
  firt_digest_add(&scan->key.digest, text, size);
  bool system = header && header->system;
  if (system && !scan->enters_system) return;
  if (!follow_includes(scan, header, text) && !system) scan->key.complete = false;
}

static void add_header(scan *scan, header header) { // a copy, since the list may move
  if (header.embedded) {
    add_text(scan, &header, firt_kernel_text(header.embedded), header.embedded->size);
    return;
  }
  firt_path real;
  if (scan->unit->own_file.text[0] && realpath(header.path, real.text))
    firt_digest_add_string(&scan->key.digest, real.text);
  size_t size = 0;
  char *text = firt_read_file(header.path, SIZE_MAX, &size);
  if (text)
    add_text(scan, &header, text, size);
  else
    scan->key.complete = false;
  free(text);
}

static bool shares_a_name(const char *folder, const char *other) {
  DIR *listing = opendir(folder);
  if (!listing) return false;
  bool shares = false;
  for (struct dirent *entry = readdir(listing); entry && !shares; entry = readdir(listing)) {
    firt_path twin = firt_path_of("%s/%s", other, entry->d_name);
    struct stat about;
    shares = entry->d_name[0] != '.' && stat(twin.text, &about) == 0;
  }
  closedir(listing);
  return shares;
}

// Versions stand for the hundreds of files behind a system header, unless a user's file may be among them.
static bool shadows_toolkit(const firt_translation_unit *unit) {
  const char *toolkit = unit->toolchain->headers.text;
  for (const char *const *folder = unit->source.folders; *folder; folder++)
    if (!*toolkit || shares_a_name(*folder, toolkit)) return true;
  return false;
}

static firt_status add_sources(scan *scan) {
  const firt_translation_unit *unit = scan->unit;
  header own = {.path = (char *)firt_unit_file(unit)};
  scan->enters_system = shadows_toolkit(unit);
  add_text(scan, unit->in_file ? &own : NULL, unit->source.text, strlen(unit->source.text));
  for (size_t i = 0; i < scan->count; i++) add_header(scan, scan->headers[i]);

  for (size_t i = 0; i < scan->count; i++) free(scan->headers[i].path);
  free(scan->headers);
  return scan->out_of_memory ? firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a kernel's headers")
                             : FIRT_OK;
}

firt_status firt_unit_visit_includes(const firt_translation_unit *unit, firt_include_fn *visit,
                                     void *context) {
  return add_sources(&(scan){.unit = unit, .visit = visit, .context = context});
}

firt_status firt_unit_key(const firt_translation_unit *unit, firt_key *key) {
  scan scan = {.unit = unit, .key.complete = true};
  firt_digest_add_number(&scan.key.digest, FORMAT_VERSION);
  if (unit->toolchain->nvrtc.text[0]) firt_digest_add_number(&scan.key.digest, CACHE_VERSION);
  firt_digest_add_number(&scan.key.digest, unit->source.arch);
  if (unit->source.real_arch) firt_digest_add_number(&scan.key.digest, unit->source.real_arch);
  firt_digest_add_string(&scan.key.digest, unit->source.name);
  for (const char *const *option = unit->source.options; *option; option++)
    firt_digest_add_string(&scan.key.digest, *option);
  firt_digest_add_number(&scan.key.digest, unit->source.profile);
  firt_digest_add_number(&scan.key.digest, unit->source.wants_ptx);
  firt_digest_add_string(&scan.key.digest, unit->own_file.text);
  firt_digest_add_string(&scan.key.digest, unit->embedded_folder.text);
  FIRT_TRY(add_sources(&scan));
  *key = scan.key;
  return FIRT_OK;
}

firt_status firt_unit_portable_key(const firt_translation_unit *unit, firt_key *key) {
  static firt_toolchain none; // const would put its 12 KiB of zeros in the binary
  firt_translation_unit bare = {
      .source = unit->source, .toolchain = &none, .kernel_path = unit->kernel_path, .in_file = unit->in_file};
  return firt_unit_key(&bare, key);
}
