// Loading NVRTC, and running it on a translation unit.
#include <dlfcn.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/embedded.h"
#include "base/environment.h"
#include "base/error.h"
#include "jit/stages.h"

// clang-format off
#define FUNCTIONS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs) \
  X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcAddNameExpression) X(nvrtcCompileProgram) \
  X(nvrtcGetLoweredName) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

enum { FIRST_WITH_OWN_CACHE = 12090 };
enum { LONGEST_ADVISED_LOG = 5000 }; // so that a message has room for advice after the log

// A quoted include is first looked for beside the program. No such folder exists, and so the working
// folder has no say in a compile.
#define PROGRAM_NAME "/<fi>/kernel.cu"

typedef struct compiler {
  firt_memo memo; // keyed by the library's build, and by whether it serves unoptimised compiles
#define FIELD(name) __typeof__(name) *(name);
  FUNCTIONS(FIELD)
#undef FIELD
  int version;
  bool is_loaded;
} compiler;

static atomic_bool degraded; // an unoptimised compile had no instance of its own

static int major_of(int version) { return version / 1000; }
static int minor_of(int version) { return version % 1000 / 10; }

static firt_status out_of_memory(void) {
  return firt_fail(FIRT_OUT_OF_MEMORY, "out of memory for a compile");
}

static firt_status check(const compiler *nvrtc, nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return FIRT_OK;
  if (result == NVRTC_ERROR_OUT_OF_MEMORY) return out_of_memory();
  return firt_fail(FIRT_COMPILE_FAILED, "NVRTC failed with %s", nvrtc->nvrtcGetErrorString(result));
}

// Loading

// NVRTC asks the loader for this library by name, which fails outside the loader's path unless it is
// already loaded.
static firt_status load_builtins(const char *nvrtc_path, int version) {
  firt_path folder = firt_path_parent(nvrtc_path);
  firt_path path =
      firt_path_of("%s/libnvrtc-builtins.so.%d.%d", folder.text, major_of(version), minor_of(version));
  void *library = NULL;
  return firt_library_open("NVRTC's builtins library", (const char *[]){path.text}, 1,
                           "it comes with NVRTC, and must lie beside it", &library);
}

// For the length of its first compile NVRTC takes over three signals, and exits on Ctrl-C; then it puts the
// host's handlers back without their flags. So the first compile is one that ends at once. NVRTC
// leaves an ignored SIGINT alone, and to lose a Ctrl-C in those milliseconds is better than to exit.
static void prime(const compiler *nvrtc) {
  static const int signals[] = {SIGINT, SIGTERM, SIGXFSZ};
  enum { COUNT = sizeof signals / sizeof *signals };
  nvrtcProgram program = NULL;
  if (nvrtc->nvrtcCreateProgram(&program, "#error\n", PROGRAM_NAME, 0, NULL, NULL) != NVRTC_SUCCESS) return;
  struct sigaction actions[COUNT];
  for (int i = 0; i < COUNT; i++) sigaction(signals[i], NULL, &actions[i]);
  if (actions[0].sa_handler != SIG_DFL) sigaction(SIGINT, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
  nvrtc->nvrtcCompileProgram(program, 1, (const char *[]){"--minimal"});
  for (int i = 0; i < COUNT; i++) sigaction(signals[i], &actions[i], NULL);
  nvrtc->nvrtcDestroyProgram(&program);
}

// The limit holds for files in memory too, and passing it kills the process.
static bool is_within_size_limit(int file) {
  struct stat about;
  struct rlimit limit;
  return fstat(file, &about) == 0 && getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
         (rlim_t)about.st_size < limit.rlim_cur;
}

// One unoptimised compile turns passes off for all that NVRTC does later, and those worse kernels would stay
// in the cache. So such compiles get a second instance of the library, which the loader gives only to another
// file. The copy stays open, since the loader knows it by its number. NULL if the system allows none.
static void *open_copy(const char *path) {
  int from = open(path, O_RDONLY | O_CLOEXEC), copy = memfd_create("libnvrtc", MFD_CLOEXEC);
  ssize_t moved = from >= 0 && copy >= 0 && is_within_size_limit(from) ? 1 : -1;
  while (moved > 0) moved = sendfile(copy, from, NULL, 1 << 30);
  firt_path name = firt_path_of("/proc/self/fd/%d", copy);
  void *library = moved == 0 ? dlopen(name.text, RTLD_NOW | RTLD_LOCAL) : NULL;
  if (from >= 0) close(from);
  if (copy >= 0 && !library) close(copy);
  if (library) return library;
  firt_log(FIRT_LOG_WARNING,
           "cannot load a second copy of %s, so later kernels may be slower, and are not kept", path);
  degraded = true;
  return NULL;
}

static firt_status load(const char *path, bool unoptimised, compiler *nvrtc) {
  void *library = unoptimised ? open_copy(path) : NULL;
  if (!library) FIRT_TRY(firt_library_open("NVRTC", &path, 1, "FIRT_NVRTC picks another copy", &library));
#define FIND(name) FIRT_TRY(firt_library_function(library, #name, (void *)&nvrtc->name));
  FUNCTIONS(FIND)
#undef FIND
  int major = 0, minor = 0;
  FIRT_TRY(check(nvrtc, nvrtc->nvrtcVersion(&major, &minor)));
  nvrtc->version = 1000 * major + 10 * minor;
  if (nvrtc->version < FIRT_OLDEST_NVRTC)
    return firt_fail(FIRT_UNSUPPORTED,
                     "%s is NVRTC %d.%d, but 12.4 or later is needed; FIRT_NVRTC picks another copy", path,
                     major, minor);
  FIRT_TRY(load_builtins(path, nvrtc->version));
  prime(nvrtc);
  return FIRT_OK;
}

static firt_status get_compiler(const firt_toolchain *toolchain, bool unoptimised, const compiler **nvrtc) {
  static firt_memo_table compilers;
  static pthread_mutex_t signals_lock = PTHREAD_MUTEX_INITIALIZER; // since prime() swaps the handlers
  firt_digest key = toolchain->nvrtc_build;
  firt_digest_add_number(&key, unoptimised);
  compiler *found = firt_memo_lock(&compilers, key, sizeof *found);
  if (!found) return out_of_memory();
  pthread_mutex_lock(&signals_lock);
  firt_status status = found->is_loaded ? FIRT_OK : load(toolchain->nvrtc.text, unoptimised, found);
  found->is_loaded = status == FIRT_OK;
  pthread_mutex_unlock(&signals_lock);
  pthread_mutex_unlock(&found->memo.lock);
  *nvrtc = found;
  return status;
}

firt_status firt_nvrtc_version(const firt_toolchain *toolchain, int *version) {
  const compiler *nvrtc = NULL;
  FIRT_TRY(get_compiler(toolchain, false, &nvrtc));
  *version = nvrtc->version;
  return FIRT_OK;
}

firt_status firt_nvrtc_check_driver(const firt_toolchain *toolchain, int version, int driver) {
  if (driver == 0 || major_of(version) <= major_of(driver)) return FIRT_OK;
  return firt_fail(
      FIRT_UNSUPPORTED,
      "NVRTC %d.%d (%s) makes code that this driver, for CUDA %d.%d, cannot run; update the driver, "
      "or set FIRT_NVRTC to a libnvrtc.so.%d",
      major_of(version), minor_of(version), toolchain->nvrtc.text, major_of(driver), minor_of(driver),
      major_of(driver));
}

static firt_status check_target(const compiler *nvrtc, int arch) {
  int archs[128], count = 0;
  FIRT_TRY(check(nvrtc, nvrtc->nvrtcGetNumSupportedArchs(&count)));
  if ((size_t)count > sizeof archs / sizeof *archs) return FIRT_OK; // the compile will tell
  FIRT_TRY(check(nvrtc, nvrtc->nvrtcGetSupportedArchs(archs)));
  for (int i = 0; i < count; i++)
    if (archs[i] == arch) return FIRT_OK;
  return firt_fail(FIRT_UNSUPPORTED, "NVRTC %d.%d cannot compile for sm_%d; FIRT_NVRTC picks another copy",
                   major_of(nvrtc->version), minor_of(nvrtc->version), arch);
}

// The texts that NVRTC gets in memory, and takes before any file

typedef struct include {
  const char *name, *path;
  bool is_marked; // by a byte order mark
  struct include *next;
} include;

typedef struct inputs {
  firt_arena *arena;
  include *includes; // those that lead to files
  size_t marked;
  const char **names, **texts;
  int count;
} inputs;

// `text`, with its lines counted as those of `file` unless that is empty. NULL if memory is short.
static const char *attribute(const char *text, const char *file, firt_arena *arena) {
  text += firt_byte_order_mark(text);
  if (!*file) return text;
  char data[4 * PATH_MAX];
  firt_text name = firt_text_start(data, sizeof data);
  for (const char *at = file; *at; at++) firt_text_add(&name, strchr("\"\\\n\r", *at) ? "\\%03o" : "%c", *at);
  return firt_arena_print(arena, "#line 1 \"%s\"\n%s", data, text);
}

static void add_header(inputs *inputs, const char *name, const char *text) {
  for (int i = 0; i < inputs->count; i++)
    if (strcmp(inputs->names[i], name) == 0) return;
  inputs->names[inputs->count] = name;
  inputs->texts[inputs->count++] = text;
}

static void note_include(void *context, const char *name, const char *path) {
  inputs *inputs = context;
  include *noted = firt_arena_take(inputs->arena, 1, sizeof *noted);
  if (!noted) return;
  size_t size = 0;
  char *start = firt_read_file(path, strlen(FIRT_BYTE_ORDER_MARK), &size);
  *noted = (include){firt_arena_print(inputs->arena, "%s", name),
                     firt_arena_print(inputs->arena, "%s", firt_path_in_real_folder(path).text),
                     start && firt_byte_order_mark(start) > 0, inputs->includes};
  free(start);
  inputs->includes = noted;
  inputs->marked += noted->is_marked;
}

// NVRTC takes a byte order mark for code, so a header that has one is given in memory without it. It goes by
// its absolute path, from which its own includes are found, and each name for it includes that path. A name
// that also leads to another file is left out, since it would hide that file.
static firt_status add_marked_header(inputs *inputs, const include *marked) {
  for (const include *each = inputs->includes; each; each = each->next)
    if (strcmp(each->name, marked->name) == 0 && strcmp(each->path, marked->path) != 0) return FIRT_OK;
  size_t size = 0;
  char *text = firt_read_file(marked->path, SIZE_MAX, &size);
  if (!text) return firt_refuse_read(marked->path);
  add_header(inputs, marked->path, firt_arena_print(inputs->arena, "%s", text + firt_byte_order_mark(text)));
  add_header(inputs, marked->name, firt_arena_print(inputs->arena, "#include \"%s\"\n", marked->path));
  free(text);
  return FIRT_OK;
}

// Embedded headers stay in memory under every profile, so that no profile changes which header a name finds.
static firt_status create_program(const compiler *nvrtc, const firt_translation_unit *unit, firt_arena *arena,
                                  nvrtcProgram *program) {
  inputs inputs = {.arena = arena};
  FIRT_TRY(firt_unit_visit_includes(unit, note_include, &inputs));
  size_t embedded = 0;
  while (!unit->kernel_path && firt_kernel_files[embedded].name) embedded++;
  inputs.names = firt_arena_take(arena, embedded + 2 * inputs.marked, sizeof(char *));
  inputs.texts = firt_arena_take(arena, embedded + 2 * inputs.marked, sizeof(char *));
  if (arena->has_failed) return firt_out_of_host_memory();
  const char *folder = unit->embedded_folder.text, *name = firt_unit_file(unit);
  for (const firt_embedded_file *file = firt_kernel_files; file < firt_kernel_files + embedded; file++) {
    firt_path copy = firt_path_of("%s/%s", folder, file->name);
    add_header(&inputs, file->name, attribute(firt_kernel_text(file), *folder ? copy.text : "", arena));
  }
  for (const include *each = inputs.includes; each; each = each->next)
    if (each->is_marked) FIRT_TRY(add_marked_header(&inputs, each));
  const char *text = attribute(unit->source.text, !name && unit->source.file ? unit->source.file : "", arena);
  if (text && unit->source.real_arch)
    text = firt_arena_print(arena, "#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ %d0\n#line 1\n%s",
                            unit->source.arch, text);
  if (arena->has_failed) return firt_out_of_host_memory();
  return check(nvrtc, nvrtc->nvrtcCreateProgram(program, text, name ? name : PROGRAM_NAME, inputs.count,
                                                inputs.texts, inputs.names));
}

// Compiling

static bool has_option(const firt_source *source, const char *start) {
  for (const char *const *option = source->options; *option; option++)
    if (strncmp(*option + strspn(*option, " -"), start, strlen(start)) == 0) return true;
  return false;
}

static bool is_unoptimised(const firt_source *source) {
  bool hurries = (has_option(source, "Ofc") && !has_option(source, "Ofc=0")) ||
                 (has_option(source, "Ofast-compile") && !has_option(source, "Ofast-compile=0")) ||
                 (has_option(source, "Xnvvm=-opt") && !has_option(source, "Xnvvm=-opt=3"));
  return source->profile == FIRT_DEBUG || has_option(source, "G") || has_option(source, "device-debug") ||
         hurries;
}

static void add_folder(const char ***end, const char *folder) {
  if (!folder || !*folder) return;
  *(*end)++ = "-I";
  *(*end)++ = folder;
}

static nvrtcResult run(const compiler *nvrtc, const firt_translation_unit *unit, firt_arena *arena,
                       nvrtcProgram program) {
  enum { OWN_WORDS = 14 };
  const firt_source *source = &unit->source;
  size_t most = OWN_WORDS + firt_list_length(source->options) + 2 * firt_list_length(source->folders);
  const char **words = firt_arena_take(arena, most, sizeof *words), **end = words;
  // A GPU that acts as another takes no suffix, so that ptxas refuses a stray wgmma.
  const char *target = source->real_arch
                           ? firt_arena_print(arena, "-arch=sm_%d", source->real_arch)
                           : firt_arena_print(arena, "-arch=%s", firt_target_of(source->arch).name);
  if (!words || !target) return NVRTC_ERROR_OUT_OF_MEMORY;
  if (!firt_target_option(source)) *end++ = target;
  *end++ = "--ptxas-options=-v";
  if (source->profile == FIRT_RELWITHDEBINFO) *end++ = "--generate-line-info";
  if (source->profile == FIRT_DEBUG) *end++ = "--device-debug"; // which includes line info
  if (!has_option(source, "std")) *end++ = "--std=c++17";
  // NVRTC's own cache would start the driver, and keep a second copy of each kernel in ~/.nv.
  if (nvrtc->version >= FIRST_WITH_OWN_CACHE) *end++ = "--no-cache";
  add_folder(&end, unit->kernel_path);
  add_folder(&end, unit->toolchain->cccl.text);
  for (const char *const *folder = source->folders; *folder; folder++) add_folder(&end, *folder);
  add_folder(&end, unit->toolchain->headers.text);
  // NVIDIA's wheel has CCCL's nv/ beside the rest.
  firt_path above = firt_path_parent(unit->toolchain->cccl.text);
  if (firt_is_folder(firt_path_of("%s/nv", above.text).text)) add_folder(&end, above.text);
  for (const char *const *option = source->options; *option; option++) *end++ = *option;
  return nvrtc->nvrtcCompileProgram(program, (int)(end - words), words);
}

static firt_status fetch(const compiler *nvrtc, nvrtcProgram program,
                         nvrtcResult (*measure)(nvrtcProgram, size_t *),
                         nvrtcResult (*copy)(nvrtcProgram, char *), firt_arena *arena, char **data,
                         size_t *size) {
  FIRT_TRY(check(nvrtc, measure(program, size)));
  *data = firt_arena_take(arena, *size + 1, 1);
  if (!*data) return out_of_memory();
  return *size ? check(nvrtc, copy(program, *data)) : FIRT_OK;
}

static void list_include_order(const firt_translation_unit *unit, firt_text *text) {
  const char *toolkit = unit->toolchain->headers.text;
  firt_text_add(text, "\nheaders are looked for in this order:");
  if (!unit->kernel_path) firt_text_add(text, "\n  the built-in kernels");
  firt_text_add(text, "\n  the folder of the file that includes them, for names in quotes");
  if (unit->kernel_path) firt_text_add(text, "\n  %s (FIRT_KERNEL_PATH)", unit->kernel_path);
  firt_text_add(text, "\n  %s (CCCL)", unit->toolchain->cccl.text);
  for (const char *const *folder = unit->source.folders; *folder; folder++)
    firt_text_add(text, "\n  %s%s", *folder, firt_is_folder(*folder) ? "" : " (not a folder)");
  if (*toolkit) firt_text_add(text, "\n  %s (the toolkit)", toolkit);
}

static void note_foreign_headers(const compiler *nvrtc, const firt_toolchain *toolchain, firt_text *text) {
  int version = firt_headers_version(toolchain);
  if (version == 0 || major_of(version) == major_of(nvrtc->version)) return;
  firt_text_add(
      text, "\nthe headers in %s are those of CUDA %d.%d, but NVRTC is %d.%d; put its own in %s/../include",
      toolchain->headers.text, major_of(version), minor_of(version), major_of(nvrtc->version),
      minor_of(nvrtc->version), firt_path_parent(toolchain->nvrtc.text).text);
}

static firt_status explain_failure(const compiler *nvrtc, const firt_translation_unit *unit,
                                   nvrtcResult result, const char *log) {
  const firt_source *source = &unit->source;
  if (result == NVRTC_ERROR_OUT_OF_MEMORY) return out_of_memory();
  firt_target target = firt_source_target(source);
  int length = (int)strlen(log);
  while (length > 0 && log[length - 1] == '\n') length--;
  char data[2048];
  firt_text advice = firt_text_start(data, sizeof data);
  const char *toolkit = unit->toolchain->headers.text;
  if (*toolkit && strstr(log, toolkit)) note_foreign_headers(nvrtc, unit->toolchain, &advice);
  if (strstr(log, "open source file")) list_include_order(unit, &advice);
  if (strstr(log, FIRT_BYTE_ORDER_MARK))
    firt_text_add(&advice,
                  "\na header with a byte order mark must be included by a name that is no other file's, "
                  "and not through a macro");
  if (*data && length > LONGEST_ADVISED_LOG) length = LONGEST_ADVISED_LOG;
  return firt_fail(FIRT_COMPILE_FAILED, "cannot compile %s for %s (%s):\n%.*s%s", source->name, target.name,
                   nvrtc->nvrtcGetErrorString(result), length, log, data);
}

static firt_status build(const compiler *nvrtc, const firt_translation_unit *unit, nvrtcProgram program,
                         firt_arena *arena, firt_binary *binary) {
  const firt_source *source = &unit->source;
  char *log = NULL, *ptx = NULL, *cubin = NULL;
  const char *symbol = NULL;
  size_t size = 0;
  FIRT_TRY(check(nvrtc, nvrtc->nvrtcAddNameExpression(program, source->name)));
  nvrtcResult result = run(nvrtc, unit, arena, program);
  FIRT_TRY(
      fetch(nvrtc, program, nvrtc->nvrtcGetProgramLogSize, nvrtc->nvrtcGetProgramLog, arena, &log, &size));
  for (size_t i = 0; i + 1 < size; i++) // a NUL parts ptxas's report from its errors and warnings
    if (!log[i]) log[i] = '\n';
  if (result != NVRTC_SUCCESS) return explain_failure(nvrtc, unit, result, log);
  FIRT_TRY(fetch(nvrtc, program, nvrtc->nvrtcGetPTXSize, nvrtc->nvrtcGetPTX, arena, &ptx, &size));
  FIRT_TRY(fetch(nvrtc, program, nvrtc->nvrtcGetCUBINSize, nvrtc->nvrtcGetCUBIN, arena, &cubin, &size));
  if (size == 0) return firt_refuse("the options of %s keep NVRTC from making a cubin", source->name);
  FIRT_TRY(check(nvrtc, nvrtc->nvrtcGetLoweredName(program, source->name, &symbol)));
  *binary = (firt_binary){.cubin = cubin,
                          .size = size,
                          .name = source->name,
                          .symbol = firt_arena_print(arena, "%s", symbol),
                          .log = log,
                          .ptx = ptx,
                          .nvrtc_version = nvrtc->version,
                          .arch = source->arch,
                          .profile = source->profile,
                          .is_degraded = degraded && !is_unoptimised(source)};
  return binary->symbol ? FIRT_OK : out_of_memory();
}

firt_status firt_nvrtc_compile(const firt_translation_unit *unit, firt_arena *arena, firt_binary *binary) {
  const compiler *nvrtc = NULL;
  nvrtcProgram program = NULL;
  FIRT_TRY(get_compiler(unit->toolchain, is_unoptimised(&unit->source), &nvrtc));
  FIRT_TRY(firt_nvrtc_check_driver(unit->toolchain, nvrtc->version, unit->source.driver));
  FIRT_TRY(check_target(nvrtc, firt_machine_arch(&unit->source)));
  FIRT_TRY(create_program(nvrtc, unit, arena, &program));
  firt_status status = build(nvrtc, unit, program, arena, binary);
  nvrtc->nvrtcDestroyProgram(&program);
  return status;
}
