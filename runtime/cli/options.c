#include "cli/options.h"

#include <string.h>

void firt_cli_usage(FILE *file) {
  fputs(
      "usage: fi [options] [script [args]]\n"
      "Runs Lua 5.4 with the module `fi` in a global. With no script it reads stdin, or starts a REPL.\n"
      "\n"
      "  -e code        run `code`\n"
      "  -l module      require `module` into a global of that name; -l name=module picks the name\n"
      "  -i             start a REPL after the script\n"
      "  -W             turn Lua's warnings on\n"
      "  -v, --version  show the version\n"
      "  --info         show the driver, GPUs, NVRTC, CCCL and cache that were found\n"
      "  -h, --help     show this help\n"
      "  --             end the options\n"
      "  -              end the options, and run stdin as the script\n"
      "\n"
      "Kernels:\n"
      "  --profile name         release, relwithdebinfo (line tables) or debug (device debugging)\n"
      "  --sync                 wait for each launch, so that a fault names its kernel\n"
      "  --list-cache           list the compiled kernels in the cache\n"
      "  --clear-cache          remove them\n"
      "  --compile-kernels dir  compile the kernels that the script uses, or common ones, into `dir`\n"
      "  --archs list           the targets for that, such as '80 90a'; all, for release\n"
      "  --kernels dir          take kernels from such a folder, which needs no NVRTC\n"
      "  --record file          note the kernels that this run uses, as a script for --compile-kernels\n"
      "\n"
      "Environment:\n"
      "  FIRT_DEVICE       cuda makes a missing GPU an error; cpu skips the GPU\n"
      "  FIRT_CACHE_DIR    where compiled kernels are kept; else $XDG_CACHE_HOME/fi or ~/.cache/fi\n"
      "  FIRT_CACHE_LIMIT  the cache's size, such as 500M; 1G by default, and 0 for no limit\n"
      "  FIRT_PROFILE, FIRT_KERNELS, FIRT_RECORD, FIRT_SYNC=1  as the options of those names\n"
      "  FIRT_HISTORY      the REPL's history; else $XDG_STATE_HOME/fi/history or ~/.local/state/fi/history\n"
      "  FIRT_CUBLASLT     the cuBLASLt library to use, or its folder\n"
      "  FIRT_NVRTC        the NVRTC library to use, or its folder\n"
      "  FIRT_CCCL         a folder that holds CCCL's cub/ and cuda/\n"
      "  FIRT_KERNEL_PATH  a folder that stands in for the built-in kernel sources\n"
      "  FIRT_DUMP_DIR     a folder for each kernel's source, PTX, cubin and ptxas report\n",
      file);
}

const char *firt_cli_argument(const firt_cli_options *options, int *index) {
  const char *attached = options->argv[*index] + 2;
  if (*attached) return attached;
  return ++*index < options->argc ? options->argv[*index] : NULL;
}

static bool is(const char *word, const char *name) { return strcmp(word, name) == 0; }

static bool refuse(const char *before, const char *word, const char *after) {
  fprintf(stderr, "fi: %s'%s'%s\n", before, word, after);
  firt_cli_usage(stderr);
  return false;
}

// Where the value of `word` goes, if it is such as --profile or --profile=debug; else NULL.
static const char **find_value(firt_cli_options *options, const char *word) {
  const struct {
    const char *name, **value;
  } valued[] = {{"--profile", &options->profile},
                {"--kernels", &options->kernels},
                {"--record", &options->record},
                {"--compile-kernels", &options->compile_kernels},
                {"--archs", &options->archs}};
  size_t length = strcspn(word, "=");
  for (size_t i = 0; i < sizeof valued / sizeof *valued; i++)
    if (strlen(valued[i].name) == length && strncmp(word, valued[i].name, length) == 0)
      return valued[i].value;
  return NULL;
}

bool firt_cli_takes_next(const char *word) {
  firt_cli_options unused;
  return find_value(&unused, word) && !strchr(word, '=');
}

static bool take_value(firt_cli_options *options, int *index, const char **value) {
  const char *word = options->argv[*index], *equals = strchr(word, '=');
  *value = equals ? equals + 1 : options->argv[++*index];
  return (*value && **value) || refuse("", word, " needs an argument");
}

static bool take_option(firt_cli_options *options, int *index) {
  const char *word = options->argv[*index], **value = find_value(options, word);
  if (value) return take_value(options, index, value);
  if (word[1] == 'e' || word[1] == 'l') {
    if (word[1] == 'e') options->has_code = true;
    return firt_cli_argument(options, index) || refuse("", word, " needs an argument");
  }
  if (is(word, "-i"))
    options->interactive = true;
  else if (is(word, "-v") || is(word, "--version"))
    options->version = true;
  else if (is(word, "-h") || is(word, "--help"))
    options->help = true;
  else if (is(word, "--sync"))
    options->sync = true;
  else if (is(word, "--info"))
    options->info = true;
  else if (is(word, "--list-cache"))
    options->list_cache = true;
  else if (is(word, "--clear-cache"))
    options->clear_cache = true;
  else if (!is(word, "-W"))
    return refuse("unrecognized option ", word, "");
  return true;
}

bool firt_cli_parse(int argc, char **argv, firt_cli_options *options) {
  *options = (firt_cli_options){.argc = argc, .argv = argv};
  int index = 1;
  for (; index < argc && argv[index][0] == '-'; index++) {
    options->from_stdin = is(argv[index], "-");
    if (options->from_stdin) break;
    if (is(argv[index], "--")) {
      index++;
      break;
    }
    if (!take_option(options, &index)) return false;
  }
  options->end = index;
  if (options->archs && !options->compile_kernels) return refuse("", "--archs", " needs --compile-kernels");
  if (options->compile_kernels && (options->interactive || options->from_stdin))
    return refuse("", "--compile-kernels", " runs its script once for each target, so it cannot read stdin");
  return true;
}
