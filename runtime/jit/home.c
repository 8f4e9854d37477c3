#include "jit/home.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "firt.h"

// realpath() would fail once a rebuild has replaced the running program.
static firt_path program_folder(void) {
  firt_path path = {0};
  return readlink("/proc/self/exe", path.text, sizeof path.text - 1) > 0 ? firt_path_parent(path.text) : path;
}

// The name may be relative to a working folder that has since changed; the origin is not.
static firt_path library_folder(struct link_map *library) {
  firt_path origin = {0}, real;
  if (dlinfo(library, RTLD_DI_ORIGIN, origin.text) != 0) return origin;
  firt_path file = firt_path_of("%s/%s", origin.text, basename(library->l_name));
  return realpath(file.text, real.text) ? firt_path_parent(real.text) : origin;
}

firt_path firt_own_folder(void) {
  static const char marker;
  Dl_info info;
  struct link_map *map = NULL;
  bool in_library = dladdr1(&marker, &info, (void **)&map, RTLD_DL_LINKMAP) && map->l_name[0];
  return in_library ? library_folder(map) : program_folder();
}

static bool is_home(const firt_path *folder) {
  firt_path cccl = firt_path_of("%s/cccl", folder->text);
  return firt_is_folder(cccl.text);
}

// One that a stranger left in a shared parent does not count.
static bool is_trusted(const firt_path *folder, const struct stat *own) {
  struct stat about;
  return lstat(folder->text, &about) == 0 && (about.st_uid == own->st_uid || about.st_uid == geteuid());
}

static bool find_above_own_folder(firt_path *home) {
  // Of a checkout, an install, and LuaRocks, which moves the program and the module out of the rock's folder.
  static const char *const names[] = {".deps", "lib/firt",
                                      ("lib/luarocks/rocks-5.4/fi/" FIRT_VERSION "-1/firt")};
  firt_path folder = firt_own_folder();
  struct stat own;
  if (folder.text[0] != '/' || stat(folder.text, &own) != 0) return false;
  for (;; folder = firt_path_parent(folder.text)) {
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
      *home = firt_path_of("%s/%s", folder.text, names[i]);
      if (is_home(home) && is_trusted(home, &own)) return true;
    }
    if (strcmp(folder.text, "/") == 0) return false;
  }
}

// The caller frees the result.
static Dl_serinfo *list_loader_path(void *program) {
  Dl_serinfo size;
  if (dlinfo(program, RTLD_DI_SERINFOSIZE, &size) != 0) return NULL;
  Dl_serinfo *list = malloc(size.dls_size > sizeof size ? size.dls_size : sizeof size);
  if (!list) return NULL;
  *list = size;
  if (dlinfo(program, RTLD_DI_SERINFO, list) == 0) return list;
  free(list);
  return NULL;
}

// A program that links libfirt.a may be anywhere, so firt.pc and the CMake package put lib/ in its run path.
static bool find_in_loader_path(firt_path *home) {
  void *program = dlopen(NULL, RTLD_LAZY);
  if (!program) return false;
  Dl_serinfo *list = list_loader_path(program);
  bool found = false;
  for (unsigned i = 0; list && i < list->dls_cnt && !found; i++) {
    *home = firt_path_of("%s/firt", list->dls_serpath[i].dls_name);
    found = is_home(home);
  }
  free(list);
  dlclose(program);
  return found;
}

bool firt_find_home(firt_path *home) { return find_above_own_folder(home) || find_in_loader_path(home); }
