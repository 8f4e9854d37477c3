// Paths and whole files. A function that fails leaves the reason in errno.
#ifndef FIRT_JIT_FILES_H
#define FIRT_JIT_FILES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct firt_path {
  char text[PATH_MAX];
} firt_path;

// A path that would be too long comes back empty, so that it names no file rather than another one.
__attribute__((format(printf, 1, 2))) firt_path firt_path_of(const char *format, ...);
// The folder that holds `path`: "." for a bare name, and "/" for the root.
firt_path firt_path_parent(const char *path);

bool firt_is_file(const char *path);
bool firt_is_folder(const char *path);

// At most the first `limit` bytes of a regular file, and a NUL after them. The caller frees the result.
char *firt_read_file(const char *path, size_t limit, size_t *size);

// Makes `folder` and its parents where they are missing.
bool firt_make_folder(const char *folder);

// Readers see the old file or the whole new one, even if this process is killed.
bool firt_publish_file(const char *path, const void *data, size_t size);

#endif
