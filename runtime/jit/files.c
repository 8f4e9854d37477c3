#include "jit/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

firt_path firt_path_of(const char *format, ...) {
  firt_path path;
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(path.text, sizeof path.text, format, arguments);
  va_end(arguments);
  if (length < 0 || (size_t)length >= sizeof path.text) path.text[0] = '\0';
  return path;
}

firt_path firt_path_parent(const char *path) {
  const char *slash = strrchr(path, '/');
  if (!slash) return firt_path_of(".");
  return firt_path_of("%.*s", slash == path ? 1 : (int)(slash - path), path);
}

bool firt_is_file(const char *path) {
  struct stat about;
  return stat(path, &about) == 0 && S_ISREG(about.st_mode);
}

bool firt_is_folder(const char *path) {
  struct stat about;
  return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

static char *read_start(int file, size_t limit, size_t *size) {
  struct stat about;
  if (fstat(file, &about) != 0 || !S_ISREG(about.st_mode)) return NULL;
  size_t wanted = (size_t)about.st_size < limit ? (size_t)about.st_size : limit;
  char *data = malloc(wanted + 1);
  if (!data) return NULL;
  for (*size = 0; *size < wanted;) {
    ssize_t got = read(file, data + *size, wanted - *size);
    if (got > 0)
      *size += (size_t)got;
    else if (got == 0 || errno != EINTR)
      break;
  }
  data[*size] = '\0';
  return data;
}

char *firt_read_file(const char *path, size_t limit, size_t *size) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // opening a pipe would otherwise wait
  if (file < 0) return NULL;
  char *data = read_start(file, limit, size);
  close(file);
  return data;
}

bool firt_make_folder(const char *folder) {
  if (firt_is_folder(folder)) return true;
  firt_path path = firt_path_of("%s/", folder);
  for (char *slash = strchr(path.text, '/'); slash; slash = strchr(slash + 1, '/')) {
    if (slash == path.text) continue;
    *slash = '\0';
    if (mkdir(path.text, 0777) != 0 && errno != EEXIST) return false;
    *slash = '/';
  }
  return true;
}

static bool write_and_close(int file, const char *data, size_t size) {
  while (size > 0) {
    ssize_t written = write(file, data, size);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) break;
    data += written;
    size -= (size_t)written;
  }
  return close(file) == 0 && size == 0;
}

bool firt_publish_file(const char *path, const void *data, size_t size) {
  // Containers that share a folder can have the same thread ids. mkstemp would ignore the umask.
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  firt_path draft = firt_path_of("%s.%d-%ld.tmp", path, (int)gettid(), now.tv_nsec);
  int file = open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return false;
  if (write_and_close(file, data, size) && rename(draft.text, path) == 0) return true;
  int reason = errno;
  unlink(draft.text);
  errno = reason;
  return false;
}
