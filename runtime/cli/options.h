// The command line.
#ifndef FIRT_CLI_OPTIONS_H
#define FIRT_CLI_OPTIONS_H

#include <stdbool.h>
#include <stdio.h>

typedef struct firt_cli_options {
  int argc;
  char **argv;
  int end;         // the index after the last option: the script's, if that is less than argc
  bool from_stdin; // the script is "-"
  bool has_code;   // there is an -e
  bool interactive, sync, version, help, info, list_cache, clear_cache;
  // NULL if not given.
  const char *profile, *kernels, *record, *compile_kernels, *archs;
} firt_cli_options;

// If the options are bad, says why on stderr and returns false.
bool firt_cli_parse(int argc, char **argv, firt_cli_options *options);

// The argument of the -e or -l at `*index`, which moves on if that is a word of its own. NULL if it is
// missing.
const char *firt_cli_argument(const firt_cli_options *options, int *index);

// Whether the word after this option is its value.
bool firt_cli_takes_next(const char *word);

void firt_cli_usage(FILE *file);

#endif
