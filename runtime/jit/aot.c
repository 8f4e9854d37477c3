#include "jit/aot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "core/driver.h"

// The folder

static firt_path path_of(const char *folder, int arch, firt_digest key) {
  return firt_path_of("%s/%s/%s.kernel", folder, firt_target_of(arch).name, firt_digest_digits(key).text);
}

static firt_status explain_absence(const char *folder, const firt_source *source) {
  firt_target target = firt_target_of(source->arch);
  const char *profile = firt_profile_name(source->profile);
  return firt_fail(
      FIRT_NOT_FOUND,
      "%s (FIRT_KERNELS) %s this variant of %s for %s and the %s profile; where there is NVRTC, "
      "`firt --compile-kernels FOLDER --archs %s --profile %s SCRIPT` adds the kernels of a script, "
      "or of a list that `firt --record` wrote",
      folder, firt_is_folder(folder) ? "lacks" : "is not a folder, and so lacks", source->name, target.name,
      profile, target.name + strlen("sm_"), profile);
}

firt_status firt_aot_load(const char *folder, const firt_source *source, firt_key key, firt_entry **entry) {
  firt_path path = path_of(folder, source->arch, key.digest);
  firt_entry *found = key.complete ? firt_entry_read(path.text) : NULL;
  if (key.complete && !found && errno == ENOMEM) return firt_out_of_host_memory();
  if (!found || !firt_digest_equal(firt_entry_key(found), key.digest)) {
    free(found);
    return explain_absence(folder, source);
  }
  int major = firt_entry_binary(found).nvrtc_version / 1000, driver_major = source->driver / 1000;
  if (source->driver && major > driver_major) {
    free(found);
    return firt_fail(FIRT_NOT_FOUND,
                     "%s in %s (FIRT_KERNELS) is from NVRTC %d, which this driver, for CUDA %d, cannot run; "
                     "compile the folder again with FIRT_NVRTC set to a libnvrtc.so.%d",
                     source->name, folder, major, driver_major, driver_major);
  }
  *entry = found;
  return FIRT_OK;
}

firt_status firt_aot_store(const char *folder, const firt_translation_unit *unit, const firt_binary *binary) {
  firt_key key;
  firt_entry *entry = NULL;
  FIRT_TRY(firt_unit_portable_key(unit, &key));
  if (!key.complete)
    return firt_refuse("a macro names a header of %s, so it cannot be compiled ahead of time", binary->name);
  FIRT_TRY(firt_entry_create(key.digest, unit->toolchain, binary, &entry));
  firt_status status = FIRT_OK;
  if (!firt_entry_write(entry, path_of(folder, binary->arch, key.digest).text, firt_save_file))
    status = firt_refuse("cannot write to %s: %s", folder, strerror(errno));
  free(entry);
  return status;
}

// Recorded lists, which are Lua scripts for `firt --compile-kernels`

// In Lua's syntax, with the text's own line breaks.
static void write_string(FILE *stream, const char *text) {
  (void)fputc('"', stream);
  for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
    const char *format = strchr("\"\\\n", *at) ? "\\%c" : "%c";
    (void)fprintf(stream, *at < ' ' && *at != '\n' ? "\\%03d" : format, *at);
  }
  (void)fputc('"', stream);
}

static void write_path(FILE *stream, const char *path) {
  write_string(stream, access(path, F_OK) == 0 ? firt_path_absolute(path).text : path);
}

typedef void writer(FILE *stream, const char *text);

static void write_field(FILE *stream, const char *name, const char *value, writer *write_value) {
  if (!value) return;
  (void)fprintf(stream, "  %s = ", name);
  write_value(stream, value);
  (void)fputs(",\n", stream);
}

static void write_list(FILE *stream, const char *name, const char *const *list, writer *write_value) {
  if (!list || !*list) return;
  (void)fprintf(stream, "  %s = { ", name);
  for (; *list; list++) {
    write_value(stream, *list);
    (void)fputs(list[1] ? ", " : " },\n", stream);
  }
}

static void write_kernel(FILE *stream, const void *subject) {
  const firt_source *source = subject;
  (void)fputs("recorded {\n", stream);
  write_field(stream, "name", source->name, write_string);
  if (source->for_one_arch) (void)fprintf(stream, "  arch = %d,\n", source->arch);
  write_field(stream, "profile", firt_profile_name(source->profile), write_string);
  if (source->wants_ptx) (void)fputs("  ptx = true,\n", stream);
  if (source->stays_optimised) (void)fputs("  optimised = true,\n", stream);
  write_list(stream, "flags", source->options, write_string);
  write_list(stream, "include", source->folders, write_path);
  write_field(stream, "file", source->file, write_path);
  write_field(stream, "source", source->text, write_string);
  (void)fputs("}\n", stream);
}

static bool is_listed(const char *path, const char *text) {
  size_t size = 0;
  char *list = firt_read_file(path, SIZE_MAX, &size);
  bool is_there = list && strstr(list, text);
  free(list);
  return is_there;
}

static bool rewrite_with(const char *path, const char *text) {
  size_t size = 0;
  char *list = firt_read_file(path, SIZE_MAX, &size);
  char *longer = list ? realloc(list, size + strlen(text) + sizeof "\n") : NULL;
  if (!longer) {
    free(list);
    return false;
  }
  if (size > 0 && longer[size - 1] != '\n') longer[size++] = '\n';
  bool saved = firt_save_file(path, longer, (size_t)(stpcpy(longer + size, text) - longer));
  free(longer);
  return saved;
}

// Half an entry would invalidate the whole list, so a file is replaced. Only a stream is appended to.
static bool add_to_list(const char *path, const char *text) {
  bool is_stream = firt_is_stream(path);
  int file = is_stream ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : firt_lock_file(path);
  if (file < 0) return false;
  bool added = is_stream ? write(file, text, strlen(text)) == (ssize_t)strlen(text)
                         : is_listed(path, text) || rewrite_with(path, text);
  return close(file) == 0 && added;
}

firt_status firt_check_record(void) {
  const char *path = firt_setting("FIRT_RECORD");
  if (!path || firt_file_check_name(path, "a Lua script", ".lua or .txt") == FIRT_OK) return FIRT_OK;
  return firt_refuse("FIRT_RECORD is '%s': %s", path, firt_last_error());
}

void firt_record(const firt_source *source) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  const char *path = firt_setting("FIRT_RECORD");
  if (!path) return;
  char *text = firt_print_to_memory(write_kernel, source);
  bool recorded = text && (is_listed(path, text) || add_to_list(path, text));
  if (!recorded && !atomic_flag_test_and_set(&warned))
    firt_log(FIRT_LOG_WARNING, "cannot write to %s (from FIRT_RECORD): %s", path, strerror(errno));
  free(text);
}

// Dry runs

// Notes last as long as the process.
typedef struct note {
  struct note *next;
  firt_digest digest;
  firt_source source;
} note;

static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;
static note *notes;
static _Atomic int dry_run_arch;

firt_status firt_rehearse(int arch) {
  FIRT_TRY(firt_use_null_driver(arch));
  dry_run_arch = arch;
  return FIRT_OK;
}

bool firt_is_dry_run(void) { return dry_run_arch != 0; }

firt_status firt_check_dry_run(void) {
  return firt_is_dry_run() ? FIRT_OK : firt_refuse("there is no rehearsal; firt_rehearse() begins one");
}

static void add_list(firt_digest *digest, const char *const *list) {
  size_t count = firt_list_length(list);
  for (size_t i = 0; i < count; i++) firt_digest_add_string(digest, list[i]);
  firt_digest_add_number(digest, (int64_t)count);
}

static firt_digest digest_of(const firt_source *source) {
  firt_digest digest = {(uint64_t)source->arch, 2 * (uint64_t)source->profile + source->wants_ptx};
  const char *const strings[] = {source->text, source->name, source->file};
  for (size_t i = 0; i < sizeof strings / sizeof *strings; i++)
    firt_digest_add_string(&digest, strings[i] ? strings[i] : "");
  add_list(&digest, source->options);
  add_list(&digest, source->folders);
  return digest;
}

static note *new_note(const firt_source *source, firt_digest digest) {
  firt_arena arena = {0};
  note *made = firt_arena_take(&arena, 1, sizeof *made);
  if (made) *made = (note){.digest = digest, .source = *source};
  if (made && firt_source_keep(&made->source, &arena) == FIRT_OK) return made;
  firt_arena_free(&arena);
  return NULL;
}

firt_status firt_dry_run_note(const firt_source *source) {
  firt_digest digest = digest_of(source);
  pthread_mutex_lock(&notes_lock);
  note **link = &notes;
  while (*link && !firt_digest_equal((*link)->digest, digest)) link = &(*link)->next;
  if (!*link) *link = new_note(source, digest);
  bool noted = *link != NULL;
  pthread_mutex_unlock(&notes_lock);
  return noted ? FIRT_OK : firt_out_of_host_memory();
}

const firt_source *firt_dry_run_source(size_t index) {
  pthread_mutex_lock(&notes_lock);
  const note *found = notes;
  for (; found && index > 0; index--) found = found->next;
  pthread_mutex_unlock(&notes_lock);
  return found ? &found->source : NULL;
}

firt_status firt_rehearsal_note(const firt_recorded_kernel *kernel) {
  firt_recorded_kernel given;
  FIRT_TRY(firt_check_dry_run());
  FIRT_REQUIRE(kernel);
  FIRT_TRY(firt_read_options("kernel", kernel, &given, sizeof given));
  FIRT_REQUIRE(kernel->name);
  FIRT_REQUIRE(kernel->source);
  return firt_dry_run_note(&(firt_source){.text = given.source,
                                          .name = given.name,
                                          .arch = dry_run_arch,
                                          .options = given.flags,
                                          .folders = given.include,
                                          .file = given.file,
                                          .profile = given.profile,
                                          .wants_ptx = given.ptx,
                                          .stays_optimised = given.optimised});
}
