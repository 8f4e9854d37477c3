// A user's kernel as a source for the JIT: a checked copy of its options, and the two compiles that it needs.
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/files.h"
#include "core/device.h"
#include "ops/user_kernel/user_kernel.h"

enum { OLDEST_ARCH = 50, DEFAULT_ARCH = 90, LAST_ARCH = 999, FIRST_WITH_SUFFIXES = 100 };

// Options

static firt_status parse_arch(const char *name, firt_source *source, char *chosen_suffix) {
  const char *digits = strncmp(name, "sm_", 3) == 0 ? name + 3 : name;
  char *suffix = NULL;
  long number = strtol(digits, &suffix, 10);
  if (!isdigit((unsigned char)*digits) || number < OLDEST_ARCH || number > LAST_ARCH)
    return firt_refuse("arch is '%s', but must be a compute capability such as 80, 90a or sm_120", name);
  if (number / 10 != source->arch / 10 || *suffix) source->real_arch = 0;
  source->arch = (int)number;
  firt_target target = firt_target_of(source->arch);
  if (!*suffix || strcmp(digits, target.name + strlen("sm_")) == 0) return FIRT_OK;
  if (number < FIRST_WITH_SUFFIXES)
    return firt_refuse("arch is '%s', but the target for that GPU is %s", name, target.name);
  if (strcmp(suffix, "a") != 0 && strcmp(suffix, "f") != 0)
    return firt_refuse("arch is '%s', but its suffix must be a, f or none", name);
  *chosen_suffix = *suffix;
  source->for_one_arch = true;
  return FIRT_OK;
}

static firt_status choose_target(firt_device device, const char *arch, firt_source *source, char *suffix) {
  source->arch = DEFAULT_ARCH;
  if (device != FIRT_CPU) {
    const firt_device_info *info = NULL;
    FIRT_TRY(firt_device_lookup(device, &info));
    source->arch = info->arch;
    source->real_arch = firt_device_real_arch(device);
    source->driver = firt_cuda.version;
  }
  return arch ? parse_arch(arch, source, suffix) : FIRT_OK;
}

static firt_status check_define(const char *define) {
  size_t length = 0;
  while (isalnum((unsigned char)define[length]) || define[length] == '_') length++;
  if (length == 0 || isdigit((unsigned char)*define) || !strchr("=(", define[length]))
    return firt_refuse("defines has '%s', which does not start with a macro's name", define);
  if (strpbrk(define, "\r\n")) return firt_refuse("the define of %.*s must be one line", (int)length, define);
  return FIRT_OK;
}

static int compare_words(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

// Defines are sorted, so that their order is no part of the cache's key.
static firt_status copy_options(const firt_kernel_source *given, char suffix, firt_arena *arena,
                                firt_source *source) {
  size_t defines = firt_list_length(given->defines), count = defines + firt_list_length(given->flags);
  const char **options = firt_arena_take(arena, count + 2, sizeof *options);
  if (!options) return firt_out_of_host_memory();
  source->options = options;
  if (suffix) *options++ = firt_arena_print(arena, "-arch=sm_%d%c", source->arch, suffix);
  for (size_t i = 0; i < count; i++) {
    if (i < defines) FIRT_TRY(check_define(given->defines[i]));
    options[i] = i < defines ? firt_arena_print(arena, "-D%s", given->defines[i])
                             : firt_arena_print(arena, "%s", given->flags[i - defines]);
  }
  if (arena->has_failed) return firt_out_of_host_memory();
  qsort(options, defines, sizeof *options, compare_words);
  return FIRT_OK;
}

// A path is made absolute, since it is read again at each refresh, when the working folder may be another.
static const char *copy_path(const char *path, firt_arena *arena) {
  firt_path whole = firt_path_absolute(path);
  return firt_arena_print(arena, "%s", whole.text[0] ? whole.text : path);
}

firt_status firt_user_source_make(firt_device device, const firt_kernel_source *given, firt_arena *arena,
                                  firt_source *source) {
  if (!given->name || !*given->name || strpbrk(given->name, "\r\n"))
    return firt_refuse("name must be that of a kernel, such as scale or sum<128>, on one line");
  *source = (firt_source){.name = firt_arena_print(arena, "%s", given->name),
                          .origin = "",
                          .profile = given->profile,
                          .wants_ptx = true};
  FIRT_TRY(firt_profile_resolve(&source->profile));
  char suffix = '\0';
  FIRT_TRY(choose_target(device, given->arch, source, &suffix));
  FIRT_TRY(copy_options(given, suffix, arena, source));
  size_t count = firt_list_length(given->include);
  const char **folders = firt_arena_take(arena, count + 1, sizeof *folders);
  for (size_t i = 0; folders && i < count; i++) folders[i] = copy_path(given->include[i], arena);
  source->folders = folders;
  if (!given->text == !given->file) return firt_refuse("the source needs either a text or a file");
  if (given->file) {
    source->file = copy_path(given->file, arena);
  } else {
    bool placed = given->origin && given->origin_line > 0 && !strpbrk(given->origin, "\"\\\r\n");
    source->text = firt_arena_print(arena, "%s", given->text + firt_byte_order_mark(given->text));
    source->origin = firt_arena_print(arena, "#line %d \"%s\"\n", placed ? given->origin_line : 1,
                                      placed ? given->origin : "source");
  }
  return arena->has_failed ? firt_out_of_host_memory() : FIRT_OK;
}

// Compiling

firt_status firt_user_source_read(const firt_source *source, firt_arena *arena, const char **text) {
  const char *file = source->file;
  *text = source->text;
  if (!file) return FIRT_OK;
  size_t size = 0;
  char *contents = firt_read_file(file, SIZE_MAX, &size);
  if (!contents) return firt_refuse_read(file);
  bool is_text = strlen(contents) == size;
  *text = firt_arena_print(arena, "%s", contents + firt_byte_order_mark(contents));
  free(contents);
  if (!is_text) return firt_refuse("%s has a zero byte, so it is no CUDA source", file);
  return *text ? FIRT_OK : firt_out_of_host_memory();
}

__attribute__((format(printf, 3, 4))) static firt_status
compile_text(firt_source source, const firt_binary **binary, const char *format, ...) {
  char *text = NULL;
  va_list arguments;
  va_start(arguments, format);
  int length = vasprintf(&text, format, arguments);
  va_end(arguments);
  if (length < 0) return firt_out_of_host_memory();
  source.text = text;
  firt_status status = firt_compile(&source, binary);
  free(text);
  return status;
}

// The user's text comes first and unchanged, so that line tables are right, and has no #line, so that every
// script shares its cache entry. A failure is repeated without the probe and with the #line, for its message.
firt_status firt_compile_kernel(const firt_source *source, const char *text, const firt_binary **binary) {
  firt_status status =
      compile_text(*source, binary, "%s\n\n#include \"user/signature.cuh\"\nFIRT_RECORD_SIGNATURE(%s)\n",
                   text, source->name);
  if (status != FIRT_COMPILE_FAILED) return status;
  const firt_binary *alone = NULL;
  FIRT_TRY(compile_text(*source, &alone, "%s%s", source->origin, text));
  return firt_fail(status, "the source compiles, but the signature of %s cannot be taken; %s", source->name,
                   firt_last_error());
}

// By an option and not by the debug profile, which is for debuggers, and so puts paths in the cache's key.
firt_status firt_compile_layout(const firt_source *kernel, const char *text, const firt_binary **binary) {
  firt_arena scratch = {0};
  firt_source source = *kernel;
  size_t count = firt_list_length(source.options);
  const char **options = firt_arena_take(&scratch, count + 2, sizeof *options);
  source.name = firt_arena_print(&scratch, "firt_layout<decltype(&%s)>", source.name);
  firt_status status = options && source.name ? FIRT_OK : firt_out_of_host_memory();
  if (status == FIRT_OK) {
    memcpy(options, source.options, count * sizeof *options);
    options[count] = "--device-debug";
    source.options = options;
    source.profile = FIRT_RELEASE;
    source.wants_ptx = false;
    status = compile_text(source, binary, "#include \"user/layout.cuh\"\n#line 1\n%s\n", text);
  }
  firt_arena_free(&scratch);
  return status;
}
