// Zip archives for .npz, by minizip and zlib. The Makefile joins both to this object, and hides their names.
#include <errno.h>
#include <fcntl.h>
#include <minizip/unzip.h>
#include <minizip/zip.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "bind/bind.h"

enum { LONGEST_NAME = UINT16_MAX, LARGEST_PIECE = 1 << 30, UTF8_NAMES = 1 << 11 };

// Reading

// minizip lists the members, but zlib alone reads them: minizip would cut one at its stated size and say
// nothing, and its version 1.1 cannot find one past 2 GiB.
typedef struct archive {
  unzFile file;
  FILE *input;   // which minizip borrows
  uint64_t left; // of the open member's bytes in the archive
  bool is_deflated, has_ended;
  z_stream inflater;
  uLong checksum;
  Bytef packed[1 << 16];
} archive;

#define ARCHIVE "fi.archive"

static int close_archive(lua_State *L) {
  archive *a = luaL_checkudata(L, 1, ARCHIVE);
  if (a->file) unzClose(a->file);
  if (a->input) (void)fclose(a->input);
  inflateEnd(&a->inflater);
  a->file = a->input = NULL;
  return 0;
}

static archive *check_archive(lua_State *L) {
  archive *a = luaL_checkudata(L, 1, ARCHIVE);
  luaL_argcheck(L, a->file, 1, "the archive is closed");
  return a;
}

static int fail(lua_State *L, const char *why) {
  lua_pushstring(L, why);
  return lua_error(L);
}

// Each step checks the archive again, since a finalizer may have closed it.
static int list_members(lua_State *L) {
  unz_global_info64 whole;
  unzGetGlobalInfo64(check_archive(L)->file, &whole);
  char *name = lua_newuserdatauv(L, LONGEST_NAME, 0);
  lua_newtable(L);
  for (ZPOS64_T i = 0; i < whole.number_entry; i++) {
    unzFile file = check_archive(L)->file;
    unz_file_info64 member;
    if ((i == 0 ? unzGoToFirstFile(file) : unzGoToNextFile(file)) != UNZ_OK ||
        unzGetCurrentFileInfo64(file, &member, name, LONGEST_NAME, NULL, 0, NULL, 0) != UNZ_OK)
      return fail(L, "the archive's list of members is damaged");
    ZPOS64_T place = unzGetOffset64(file);
    lua_newtable(L);
    lua_pushlstring(L, name, member.size_filename);
    lua_setfield(L, -2, "name");
    firt_set_integer(L, "place", (int64_t)place);
    firt_set_integer(L, "checksum", (int64_t)member.crc);
    firt_set_integer(L, "flags", (int64_t)member.flag);
    firt_set_integer(L, "method", (int64_t)member.compression_method);
    firt_append(L, -2);
  }
  return 1;
}

static int open_member(lua_State *L) {
  archive *a = check_archive(L);
  if (fseeko(a->input, luaL_checkinteger(L, 2), SEEK_SET) != 0) return fail(L, strerror(errno));
  a->left = (uint64_t)luaL_checkinteger(L, 3);
  a->is_deflated = lua_toboolean(L, 4);
  inflateReset(&a->inflater);
  a->inflater.avail_in = 0;
  a->has_ended = false;
  a->checksum = 0;
  return 0;
}

static uInt read_packed(archive *a, Bytef *to, unsigned most) {
  size_t got = fread(to, 1, most < a->left ? most : a->left, a->input);
  a->left -= got;
  return (uInt)got;
}

// The number of bytes that were read, which is less than `count` only at the member's end; or -1.
static int unpack(archive *a, Bytef *to, unsigned count) {
  if (!a->is_deflated) return (int)read_packed(a, to, count);
  z_stream *inflater = &a->inflater;
  inflater->next_out = to;
  inflater->avail_out = count;
  while (inflater->avail_out > 0 && !a->has_ended) {
    if (inflater->avail_in == 0) {
      inflater->next_in = a->packed;
      inflater->avail_in = read_packed(a, a->packed, sizeof a->packed);
    }
    int status = inflate(inflater, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) return -1;
    a->has_ended = status == Z_STREAM_END;
  }
  return (int)(count - inflater->avail_out);
}

static int read_member(lua_State *L) {
  lua_Integer count = luaL_checkinteger(L, 2);
  luaL_argcheck(L, count >= 0 && count <= LARGEST_PIECE, 2, "out of range");
  luaL_Buffer bytes;
  Bytef *to = (Bytef *)luaL_buffinitsize(L, &bytes, (size_t)count);
  archive *a = check_archive(L);
  int got = unpack(a, to, (unsigned)count);
  if (got < 0) return fail(L, "its bytes in the archive are damaged");
  a->checksum = crc32(a->checksum, to, (uInt)got);
  luaL_pushresultsize(&bytes, (size_t)got);
  return 1;
}

static int get_checksum(lua_State *L) {
  lua_pushinteger(L, (lua_Integer)check_archive(L)->checksum);
  return 1;
}

// If minizip owned the stream, it would leak it when memory is short.
static voidpf lend_stream(voidpf stream, const void *path, int mode) {
  (void)path, (void)mode;
  return stream;
}

static int keep_stream(voidpf unused, voidpf stream) {
  (void)unused, (void)stream;
  return 0;
}

int firt_bind_open_zip(firt_call *call) {
  static const luaL_Reg methods[] = {{"members", list_members},
                                     {"open", open_member},
                                     {"read", read_member},
                                     {"checksum", get_checksum},
                                     {"__close", close_archive},
                                     {"__gc", close_archive},
                                     {0}};
  lua_State *L = call->L;
  const char *path = firt_arg_string(call, 1, "the path");
  archive *a = memset(lua_newuserdatauv(L, sizeof *a, 0), 0, sizeof *a);
  if (luaL_getmetatable(L, ARCHIVE) == LUA_TNIL) { // it is registered only once it is whole
    lua_pop(L, 1);
    luaL_newlib(L, methods);
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, ARCHIVE);
  }
  lua_setmetatable(L, -2);
  if (inflateInit2(&a->inflater, -MAX_WBITS) != Z_OK) return fail(L, "not enough memory");
  a->input = fopen(path, "rbe");
  if (!a->input) return fail(L, strerror(errno));
  zlib_filefunc64_def functions;
  fill_fopen64_filefunc(&functions);
  functions.zopen64_file = lend_stream;
  functions.zclose_file = keep_stream;
  functions.opaque = a->input;
  errno = 0;
  a->file = unzOpen2_64(path, &functions);
  if (!a->file && errno == ENOMEM) return fail(L, "not enough memory");
  return a->file ? 1 : fail(L, "the archive is cut short or damaged: it has no list of members");
}

// Writing

typedef struct packing {
  lua_State *L; // with the writer and its argument on top
  zipFile file; // while the writer runs
  int method;
  bool raised, has_member;
  size_t left;            // of `room`, while a member is being started
  uint64_t room[1 << 16]; // for a member's record and the state of its deflate
} packing;

// minizip crashes or leaks if an allocation fails as it starts a member, so the Makefile sends its calls
// here, and those come from `room`. `saving` is set while minizip starts or ends a member.
static _Thread_local packing *saving;

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker chooses the names
void *__real_malloc(size_t size), *__wrap_malloc(size_t size);
void __real_free(void *block), __wrap_free(void *block);

void *__wrap_malloc(size_t size) {
  size_t units = size / sizeof(uint64_t) + 1;
  return saving && units <= saving->left ? saving->room + (saving->left -= units) : __real_malloc(size);
}

void __wrap_free(void *block) {
  if (!saving || (uintptr_t)block - (uintptr_t)saving->room >= sizeof saving->room) __real_free(block);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)

static bool start_member(packing *p, const char *name, bool is_large) {
  static const zip_fileinfo fixed = {
      .tmz_date = {.tm_mday = 1, .tm_year = 1980}}; // so that saves repeat exactly
  int level = p->method ? Z_DEFAULT_COMPRESSION : Z_NO_COMPRESSION;
  saving = p;
  bool has_ended = !p->has_member || zipCloseFileInZip(p->file) == ZIP_OK;
  p->left = sizeof p->room / sizeof *p->room;
  p->has_member =
      has_ended && zipOpenNewFileInZip4_64(p->file, name, &fixed, NULL, 0, NULL, 0, NULL, p->method, level,
                                           false, -MAX_WBITS, DEF_MEM_LEVEL, Z_DEFAULT_STRATEGY, NULL, 0, 0,
                                           UTF8_NAMES, is_large) == ZIP_OK;
  p->left = 0;
  saving = NULL;
  return p->has_member;
}

// The function that a save gives to its writer. With a name, the bytes start a new member of `size` bytes.
static int put_bytes(lua_State *L) {
  size_t count = 0, length = 0;
  const char *bytes = luaL_checklstring(L, 1, &count), *name = luaL_optlstring(L, 2, NULL, &length);
  lua_Integer size = luaL_optinteger(L, 3, 0);
  packing *p = lua_touserdata(L, lua_upvalueindex(1));
  luaL_argcheck(L, p->file && count <= LARGEST_PIECE && length <= LONGEST_NAME, 1, "out of range");
  bool ok = !name || start_member(p, name, size > INT32_MAX);
  return luaL_fileresult(L, ok && zipWriteInFileInZip(p->file, bytes, (unsigned)count) == ZIP_OK, NULL);
}

// minizip closes what it opens, but the descriptor belongs to the save.
static voidpf open_descriptor(voidpf unused, const void *descriptor, int mode) {
  (void)unused, (void)mode;
  int copy = fcntl(*(const int *)descriptor, F_DUPFD_CLOEXEC, 0);
  FILE *stream = copy < 0 ? NULL : fdopen(copy, "wb");
  if (!stream && copy >= 0) close(copy);
  return stream;
}

// The call is protected, since no error may jump through the library.
static bool run_writer(void *context, int descriptor) {
  packing *p = context;
  zlib_filefunc64_def functions;
  fill_fopen64_filefunc(&functions);
  functions.zopen64_file = open_descriptor;
  p->file = zipOpen2_64(&descriptor, APPEND_STATUS_CREATE, NULL, &functions);
  if (!p->file) return false;
  p->raised = lua_pcall(p->L, 1, 0, 0) != LUA_OK;
  saving = p;
  bool closed = zipClose(p->file, NULL) == ZIP_OK;
  saving = NULL;
  p->file = NULL;
  return closed && !p->raised;
}

int firt_bind_save_zip(firt_call *call) {
  lua_State *L = call->L;
  const char *path = firt_arg_string(call, 1, "the path");
  firt_arg_expect(call, 2, "the writer", LUA_TFUNCTION);
  packing *p = memset(lua_newuserdatauv(L, sizeof *p, 0), 0, offsetof(packing, room));
  p->L = L;
  p->method = lua_toboolean(L, 3) ? Z_DEFLATED : 0;
  lua_pushvalue(L, 2);
  lua_pushvalue(L, -2);
  lua_pushcclosure(L, put_bytes, 1);
  if (firt_file_save(path, run_writer, p) == FIRT_OK) return 0;
  return p->raised ? lua_error(L) : fail(L, firt_last_error());
}
