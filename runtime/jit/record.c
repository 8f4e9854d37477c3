#include "jit/record.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/error.h"
#include "jit/files.h"
#include "jit/settings.h"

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
  firt_path here = {0};
  bool is_relative = *path != '/' && access(path, F_OK) == 0 && getcwd(here.text, sizeof here.text);
  firt_path whole = firt_path_of("%s%s%s", is_relative ? here.text : "", is_relative ? "/" : "", path);
  write_string(stream, whole.text);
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

static void write_kernel(FILE *stream, const firt_source *source) {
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

// By one write, so that processes can share a list.
static bool append_once(const char *path, const char *text, size_t size) {
  size_t known = 0;
  char *list = firt_read_file(path, SIZE_MAX, &known);
  bool is_there = list && strstr(list, text);
  free(list);
  if (is_there) return true;
  int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (file < 0) return false;
  bool written = write(file, text, size) == (ssize_t)size;
  return close(file) == 0 && written;
}

void firt_record(const firt_source *source) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  const char *path = firt_setting("FIRT_RECORD");
  if (!path) return;
  char *text = NULL;
  size_t size = 0;
  FILE *stream = open_memstream(&text, &size);
  if (stream) write_kernel(stream, source);
  bool recorded = stream && fclose(stream) == 0 && append_once(path, text, size);
  if (!recorded && !atomic_flag_test_and_set(&warned))
    firt_log(FIRT_LOG_WARNING, "cannot write to %s (from FIRT_RECORD): %s", path, strerror(errno));
  free(text);
}
