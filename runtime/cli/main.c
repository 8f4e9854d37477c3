// The fi command: Lua, with the module `fi` in a global.
#include <getopt.h>
#include <lauxlib.h>
#include <limits.h>
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "firt.h"
#include "firt_lua.h"

#define PREFIX "fi: "

// The command line

static const char USAGE[] =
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
    "  FIRT_ACT_AS       a target such as 80, whose kernels, tiles and shared memory the GPU then uses\n"
    "  FIRT_CACHE_DIR    where compiled kernels are kept; else $XDG_CACHE_HOME/fi or ~/.cache/fi\n"
    "  FIRT_CACHE_LIMIT  the cache's size, such as 500M; 1G by default, and 0 for no limit\n"
    "  FIRT_PROFILE, FIRT_KERNELS, FIRT_RECORD, FIRT_SYNC=1  as the options of those names\n"
    "  FIRT_HISTORY      the REPL's history; else $XDG_STATE_HOME/fi/history or ~/.local/state/fi/history\n"
    "  FIRT_CUBLASLT     the cuBLASLt library to use, or its folder\n"
    "  FIRT_NVRTC        the NVRTC library to use, or its folder\n"
    "  FIRT_CCCL         a folder that holds CCCL's cub/ and cuda/\n"
    "  FIRT_KERNEL_PATH  a folder that stands in for the built-in kernel sources\n"
    "  FIRT_DUMP_DIR     a folder for each kernel's source, PTX, cubin and ptxas report\n";

static bool refuse(const char *before, const char *word, const char *after) {
  fprintf(stderr, PREFIX "%s'%s'%s\n%s", before, word, after, USAGE);
  return false;
}

// If the options are bad, says why on stderr and returns false.
static bool parse(firt_cli_options *options) {
  const char **values[] = {&options->profile, &options->kernels, &options->record, &options->compile_kernels,
                           &options->archs};
  const struct option long_options[] = {
      {"profile", required_argument, NULL, '='}, // these five are in the order of `values`
      {"kernels", required_argument, NULL, '='},
      {"record", required_argument, NULL, '='},
      {"compile-kernels", required_argument, NULL, '='},
      {"archs", required_argument, NULL, '='},
      {"version", no_argument, NULL, 'v'},
      {"help", no_argument, NULL, 'h'},
      {"sync", no_argument, &options->sync, true},
      {"info", no_argument, &options->info, true},
      {"list-cache", no_argument, &options->list_cache, true},
      {"clear-cache", no_argument, &options->clear_cache, true},
      {0},
  };
  // The + stops at the script, whose own arguments follow it. The : leaves the messages to us.
  int word = 1, which = 0, actions = 0;
  for (int letter;
       (letter = getopt_long(options->argc, options->argv, "+:e:l:Wivh", long_options, &which)) != -1;
       word = optind) {
    if (letter == '?') return refuse("unrecognized option ", options->argv[word], "");
    if (letter == ':' || (letter == '=' && !*optarg))
      return refuse("", options->argv[word], " needs an argument");
    if (letter == '=') *values[which] = optarg;
    // Repeats of -W count once, so a word gives at most two actions, as -Wecode does.
    bool warns = letter == 'W' && (actions == 0 || options->actions[actions - 1].letter != 'W');
    if (letter == 'e' || letter == 'l' || warns)
      options->actions[actions++] = (struct firt_cli_action){letter, optarg};
    options->has_code |= letter == 'e';
    options->interactive |= letter == 'i';
    options->version |= letter == 'v';
    options->help |= letter == 'h';
  }
  options->end = optind;
  bool after_dashes = optind > word; // "--" makes "-" the name of a file
  options->from_stdin = !after_dashes && optind < options->argc && strcmp(options->argv[optind], "-") == 0;
  if (options->archs && !options->compile_kernels) return refuse("", "--archs", " needs --compile-kernels");
  if (options->compile_kernels && (options->interactive || options->from_stdin))
    return refuse("", "--compile-kernels", " runs its script once for each target, so it cannot read stdin");
  return true;
}

// Running Lua

// Whether `status` is LUA_OK. If not, pops the error and writes it to stderr.
static bool check(lua_State *L, int status) {
  if (status == LUA_OK) return true;
  const char *message = lua_tostring(L, -1);
  fflush(stdout);
  fprintf(stderr, PREFIX "%s\n", message ? message : "(error object is not a string)");
  lua_pop(L, 1);
  return false;
}

static void print_info(void) {
  static char report[16384];
  firt_report(report, sizeof report);
  fputs(report, stdout);
}

static bool has_script(const firt_cli_options *options) { return options->end < options->argc; }

// Index 0 is the script or, with none, the command.
static void set_arg(lua_State *L, const firt_cli_options *options) {
  int zero = has_script(options) ? options->end : 0;
  lua_newtable(L);
  for (int i = 0; i < options->argc; i++) {
    lua_pushstring(L, options->argv[i]);
    lua_rawseti(L, -2, i - zero);
  }
  lua_setglobal(L, "arg");
}

static bool call(lua_State *L, int arguments, int results) {
  return check(L, firt_cli_call(L, arguments, results));
}

static bool run_code(lua_State *L, const char *code) {
  return check(L, luaL_loadbuffer(L, code, strlen(code), "=(command line)")) && call(L, 0, 0);
}

// `request` is "module" or "name=module".
static bool require_module(lua_State *L, const char *request) {
  const char *equals = strchr(request, '=');
  const char *name = lua_pushlstring(L, request, strcspn(request, "="));
  lua_getglobal(L, "require");
  lua_pushstring(L, equals ? equals + 1 : request);
  bool loaded = call(L, 1, 1);
  if (loaded) lua_setglobal(L, name);
  lua_pop(L, 1);
  return loaded;
}

static bool run_actions(lua_State *L, const firt_cli_options *options) {
  for (const struct firt_cli_action *action = options->actions; action->letter; action++) {
    if (action->letter == 'e' && !run_code(L, action->argument)) return false;
    if (action->letter == 'l' && !require_module(L, action->argument)) return false;
    if (action->letter == 'W') lua_warning(L, "@on", 0);
  }
  return true;
}

// The script's arguments come from the global `arg`, which an -e may have changed.
static int push_arguments(lua_State *L) {
  if (lua_getglobal(L, "arg") != LUA_TTABLE) luaL_error(L, "'arg' is not a table");
  int table = lua_gettop(L), count = lua_rawlen(L, table) < INT_MAX ? (int)lua_rawlen(L, table) : INT_MAX;
  luaL_checkstack(L, count, "too many arguments to the script");
  for (int i = 1; i <= count; i++) lua_rawgeti(L, table, i);
  lua_remove(L, table);
  luaL_checkstack(L, LUA_MINSTACK, "too many arguments to the script");
  return count;
}

static bool run_script(lua_State *L, const firt_cli_options *options) {
  const char *path = options->from_stdin ? NULL : options->argv[options->end];
  return check(L, luaL_loadfile(L, path)) && call(L, push_arguments(L), 0);
}

static bool dry_run(lua_State *L, const firt_cli_options *options) {
  firt_cli_open_records(L);
  if (!run_actions(L, options)) return false;
  if (has_script(options)) return run_script(L, options);
  return options->has_code || run_code(L, "require 'fi.lists.common'");
}

static bool run(lua_State *L, const firt_cli_options *options) {
  bool has_task = has_script(options) || options->has_code || options->version || options->info ||
                  options->list_cache || options->clear_cache;
  bool interactive = options->interactive || (!has_task && isatty(STDIN_FILENO));
  if (options->version || options->info || interactive) puts("fi " FIRT_VERSION " (" LUA_RELEASE ")");
  if (options->info) print_info();
  if (!run_actions(L, options) || (has_script(options) && !run_script(L, options))) return false;
  if (interactive) firt_cli_repl(L);
  return has_task || interactive || (check(L, luaL_loadfile(L, NULL)) && call(L, 0, 0));
}

// This runs under lua_pcall, so that running out of memory is an error like any other.
static int start(lua_State *L) {
  const firt_cli_options *options = lua_touserdata(L, 1);
  luaL_checkversion(L);
  luaL_openlibs(L);
  luaL_requiref(L, "fi", luaopen_fi, true);
  lua_pop(L, 1);
  set_arg(L, options);
  lua_pushboolean(L, options->compile_kernels ? dry_run(L, options) : run(L, options));
  return 1;
}

static bool run_in_new_state(const firt_cli_options *options) {
  lua_State *L = luaL_newstate();
  if (!L) {
    fputs(PREFIX "not enough memory\n", stderr);
    return false;
  }
  lua_pushcfunction(L, start);
  lua_pushlightuserdata(L, (void *)options);
  bool ran = check(L, lua_pcall(L, 1, 1, 0)) && lua_toboolean(L, -1);
  lua_close(L);
  return ran;
}

// The process

static void write_notice(void *context, firt_log_level level, const char *message) {
  (void)context; // there is only stderr
  if (level == FIRT_LOG_PROGRESS && (!isatty(STDERR_FILENO) || firt_cli_is_prompting())) return;
  fprintf(stderr, PREFIX "%s\n", message);
}

static bool succeeded(firt_status status) {
  if (status != FIRT_OK) fprintf(stderr, PREFIX "%s\n", firt_last_error());
  return status == FIRT_OK;
}

// A bad FIRT_PROFILE is refused now and not at the first kernel, unless --info is to show it.
static bool prepare(const firt_cli_options *options) {
  firt_jit_settings settings = {.size = sizeof settings,
                                .profile = options->profile,
                                .kernels = options->kernels,
                                .record = options->record};
  firt_profile profile;
  if (options->sync) firt_set_sync_launches(true);
  return succeeded(firt_jit_configure(&settings)) &&
         (options->info || succeeded(firt_default_profile(&profile))) &&
         (!options->clear_cache || succeeded(firt_cli_clear_cache())) &&
         (!options->list_cache || succeeded(firt_cli_list_cache()));
}

int main(int argc, char **argv) {
  static firt_cli_options options;
  options = (firt_cli_options){argc, argv, .actions = calloc(2 * (size_t)argc + 1, sizeof *options.actions)};
  if (!options.actions) fputs(PREFIX "not enough memory\n", stderr);
  if (!options.actions || !parse(&options)) return EXIT_FAILURE;
  if (options.help) {
    fputs(USAGE, stdout);
    return EXIT_SUCCESS;
  }
  firt_set_log(write_notice, NULL);
  if (!prepare(&options)) return EXIT_FAILURE;
  bool ran = options.compile_kernels ? firt_cli_compile_kernels(&options, run_in_new_state)
                                     : run_in_new_state(&options);
  firt_cli_exit(ran ? EXIT_SUCCESS : EXIT_FAILURE);
}
