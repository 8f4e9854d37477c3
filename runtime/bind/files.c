// fi.load and fi.save check their arguments here. The formats are in lua/fi/, over the module fi.native.
#include <errno.h>
#include <fnmatch.h>
#include <locale.h>
#include <pthread.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>
#include <wchar.h>

#include "bind/bind.h"
#include "core/dtype_table.h"

static bool ends_in(const char *path, const char *ending) {
  const char *extension = strrchr(path, '.');
  return extension && strcasecmp(extension, ending) == 0;
}

// Hands the first `arguments` values, of which the path is the first, to the module's function.
static int call_format(firt_call *call, const char *module, const char *path, int arguments) {
  lua_State *L = call->L;
  lua_settop(L, arguments);
  firt_push_lua_function(L, module, call->name);
  for (int i = 1; i <= arguments; i++) lua_pushvalue(L, i);
  if (lua_pcall(L, arguments, LUA_MULTRET, 0) == LUA_OK) return lua_gettop(L) - arguments;
  if (lua_type(L, -1) == LUA_TSTRING) lua_pushfstring(L, "%s: %s", path, lua_tostring(L, -1));
  firt_call_raise(call);
}

enum { ONLY, MAX_UNPACKED, COMPRESS };
static const firt_own_options loading = {[ONLY] = "only", [MAX_UNPACKED] = "max_unpacked"};
static const firt_own_options packing = {[COMPRESS] = "compress"};

// Pushes a table whose keys are the names in the array at `index`.
static void push_name_set(firt_call *call, int index) {
  lua_State *L = call->L;
  if (!lua_istable(L, index)) firt_call_reject(call, index, "only", "an array of names");
  lua_newtable(L);
  for (lua_pushnil(L); lua_next(L, index);) {
    if (!lua_isinteger(L, -2))
      firt_call_reject(call, -2, "a key of only", "an integer, since it is an array of names");
    firt_arg_expect(call, -1, "a name in only", LUA_TSTRING);
    lua_pushboolean(L, true);
    lua_rawset(L, -4);
  }
}

static int fi_load(firt_call *call) {
  lua_State *L = call->L;
  const char *path = firt_arg_string(call, 1, "the path");
  firt_call_outside_capture(call, "load a file");
  const char *device = firt_device_name(firt_option_device(call));
  lua_newtable(L); // an fi.file.Request
  firt_set_string(L, "device", device);
  if (firt_option_index(call, MAX_UNPACKED))
    firt_set_integer(L, "max_unpacked", firt_option_integer(call, MAX_UNPACKED, 0, INT64_MAX));
  if (firt_option_index(call, ONLY)) {
    push_name_set(call, firt_option_index(call, ONLY));
    lua_setfield(L, -2, "only");
  }
  lua_replace(L, 2);
  return call_format(call, "fi.formats.any", path, 2);
}

// Checks that the table at `index` maps strings to tensors, or else to strings.
static void check_entries(firt_call *call, int index, const char *name, bool tensors) {
  lua_State *L = call->L;
  if (!lua_istable(L, index)) firt_call_reject(call, index, name, "a table with names for keys");
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 2)) {
    firt_arg_expect(call, -2, tensors ? "a tensor's name" : "a key of the metadata", LUA_TSTRING);
    const char *entry = lua_pushfstring(L, "%s[\"%s\"]", name, lua_tostring(L, -2));
    if (tensors)
      firt_arg_tensor(call, -2, entry);
    else
      firt_arg_expect(call, -2, entry, LUA_TSTRING);
  }
}

// The format refuses the name of a sharded checkpoint's index in its own words.
static void check_name(firt_call *call, const char *path) {
  if (fnmatch("*.index.json", path, 0) != 0 && firt_file_check_name(path, "safetensors", ".safetensors"))
    firt_call_fail(call, "%s: %s or .npz, or in .npy for one tensor", path, firt_last_error());
}

static int fi_save(firt_call *call) {
  const char *path = firt_arg_string(call, 1, "the path");
  firt_call_outside_capture(call, "read values");
  if (ends_in(path, ".npy")) {
    firt_arg_tensor(call, 2, "what a .npy file holds");
    if (!lua_isnil(call->L, 3) && !firt_is_second_result(call, 3))
      firt_call_fail(call, "a .npy file holds no metadata");
    return call_format(call, "fi.formats.npy", path, 2);
  }
  if (ends_in(path, ".npz")) {
    check_entries(call, 2, "tensors", true);
    firt_options_read_own(call, 3, NULL, 0, packing);
    lua_pushboolean(call->L, firt_option_boolean(call, COMPRESS, false));
    lua_replace(call->L, 3);
    return call_format(call, "fi.formats.npz", path, 3);
  }
  check_name(call, path);
  check_entries(call, 2, "tensors", true);
  if (!lua_isnil(call->L, 3)) check_entries(call, 3, "metadata", false);
  return call_format(call, "fi.formats.safetensors", path, 3);
}

// The module fi.native

static size_t byte_count(const firt_tensor *tensor) {
  return (size_t)firt_tensor_count(tensor) * (size_t)firt_dtype_size(firt_tensor_layout(tensor)->dtype);
}

static int native_get_bytes(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, "the tensor");
  const firt_tensor *host = firt_host_copy(call, tensor, firt_tensor_layout(tensor)->dtype);
  lua_pushlstring(call->L, firt_tensor_data(host), byte_count(host));
  return 1;
}

static void decode(firt_tensor *host, const char *bytes, bool big_endian) {
  firt_dtype dtype = firt_tensor_layout(host)->dtype;
  char *data = firt_tensor_data(host);
  size_t count = byte_count(host), reversal = (size_t)firt_dtype_size(dtype) - 1;
  if (dtype == FIRT_BOOL)
    for (size_t i = 0; i < count; i++) data[i] = (char)(bytes[i] != 0);
  else if (big_endian)
    for (size_t i = 0; i < count; i++) data[i] = bytes[i ^ reversal];
  else if (count > 0)
    memcpy(data, bytes, count);
}

// Takes the bytes and their order from arguments 2 and 3. A new tensor on the CPU has no work to wait for,
// and so is written directly.
static void write_bytes(firt_call *call, firt_tensor *tensor, bool is_new) {
  lua_State *L = call->L;
  firt_layout layout = *firt_tensor_layout(tensor);
  firt_arg_expect(call, 2, "bytes", LUA_TSTRING);
  if (lua_rawlen(L, 2) != byte_count(tensor))
    firt_call_fail(call, "the tensor takes %zu bytes, but got %zu", byte_count(tensor),
                   (size_t)lua_rawlen(L, 2));
  bool is_direct = is_new && layout.device == FIRT_CPU;
  firt_stream *stream = is_direct ? NULL : firt_call_stream(call, layout.device);
  firt_tensor *host = is_direct ? tensor : firt_host_temporary(call, layout.dtype, layout.dims, layout.shape);
  decode(host, lua_tostring(L, 2), lua_toboolean(L, 3));
  if (!is_direct) FIRT_CALL(call, firt_copy(tensor, host, stream));
}

static int native_set_bytes(firt_call *call) {
  write_bytes(call, firt_arg_tensor(call, 1, "the tensor"), false);
  return 0;
}

static int native_from_bytes(firt_call *call) {
  int64_t shape[FIRT_MAX_DIMS];
  int dims = firt_arg_shape(call, 1, 0, shape);
  firt_dtype dtype = firt_arg_dtype(call, 4, "dtype");
  firt_device device = firt_arg_device(call, 5, "device");
  firt_stream *stream = firt_call_stream(call, device);
  firt_handle *handle = firt_handle_push(call, FIRT_LUA_TENSOR);
  int result = lua_gettop(call->L);
  FIRT_CALL(call, firt_tensor_make(device, dtype, dims, shape, stream, &handle->tensor));
  write_bytes(call, handle->tensor, true);
  lua_pushvalue(call->L, result);
  return 1;
}

static int native_dtype_size(firt_call *call) {
  lua_pushinteger(call->L, firt_dtype_size(firt_arg_dtype(call, 1, "dtype")));
  return 1;
}

static locale_t utf8;

static void open_utf8(void) { utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL); }

// A code point that libc does not know takes one cell.
static int native_width(firt_call *call) {
  static pthread_once_t opened = PTHREAD_ONCE_INIT;
  wchar_t code = (wchar_t)firt_arg_integer(call, 1, "the code point", 0, 0x10FFFF);
  pthread_once(&opened, open_utf8);
  locale_t hosts = uselocale(utf8);
  int cells = wcwidth(code);
  uselocale(hosts);
  lua_pushinteger(call->L, cells < 0 ? 1 : cells);
  return 1;
}

static int native_nearest(firt_call *call) {
  firt_arg_expect(call, 1, "the word", LUA_TSTRING);
  firt_arg_expect(call, 2, "names", LUA_TTABLE);
  bool is_near = false;
  lua_pushinteger(call->L, firt_nearest_name(call, 2, lua_tostring(call->L, 1), false, &is_near));
  lua_pushboolean(call->L, is_near);
  return 2;
}

// The function that a save gives to its writer. Its second upvalue is the descriptor, for as long as it is
// open.
static int put_bytes(lua_State *L) {
  firt_call call;
  firt_call_begin(&call, L, "put", 1);
  firt_arg_expect(&call, 1, "bytes", LUA_TSTRING);
  int file = *(const int *)lua_touserdata(L, lua_upvalueindex(2));
  const char *bytes = lua_tostring(L, 1);
  for (size_t left = lua_rawlen(L, 1); left > 0;) {
    ssize_t written = write(file, bytes, left);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return luaL_fileresult(L, false, NULL);
    bytes += written;
    left -= (size_t)written;
  }
  return luaL_fileresult(L, true, NULL);
}

typedef struct writing {
  lua_State *L; // with the writer and its argument on top
  int *file;
  bool raised;
} writing;

// The call is protected, since no error may jump through the library.
static bool run_writer(void *context, int file) {
  writing *w = context;
  *w->file = file;
  w->raised = lua_pcall(w->L, 1, 0, 0) != LUA_OK;
  *w->file = -1;
  return !w->raised;
}

static int native_save(firt_call *call) {
  lua_State *L = call->L;
  const char *path = firt_arg_string(call, 1, "the path");
  firt_arg_expect(call, 2, "the writer", LUA_TFUNCTION);
  writing w = {.L = L, .file = lua_newuserdatauv(L, sizeof(int), 0)};
  *w.file = -1;
  lua_pushvalue(L, 2);
  lua_pushvalue(L, FIRT_STATE_UPVALUE);
  lua_pushvalue(L, 3);
  lua_pushcclosure(L, put_bytes, 2);
  if (firt_file_save(path, run_writer, &w) == FIRT_OK) return 0;
  if (!w.raised) lua_pushstring(L, firt_last_error());
  return lua_error(L);
}

// native.dtypes, whose fields lua/fi/meta/native.lua describes.
static void push_dtypes(lua_State *L) {
  lua_newtable(L);
  FIRT_EACH_DTYPE(dtype) {
    const firt_dtype_traits *traits = &FIRT_DTYPES[dtype];
    const firt_format *format = &traits->format;
    lua_newtable(L);
    firt_set_integer(L, "bits", format->bits);
    firt_set_string(L, "kind",
                    firt_is_floating(dtype) ? "float"
                    : dtype == FIRT_BOOL    ? "bool"
                    : format->lowest < 0    ? "signed"
                                            : "unsigned");
    firt_set_string(L, "safetensors", traits->safetensors);
    firt_set_string(L, "numpy", traits->numpy);
    firt_set_integer(L, "digits", traits->digits);
    firt_set_number(L, "tolerance", traits->tolerance);
    firt_set_number(L, "least_step",
                    format->encoding == FIRT_SMALL_FLOAT ? ldexp(1, 1 - format->bias - format->fraction_bits)
                                                         : 0);
    lua_setfield(L, -2, traits->name);
  }
}

static int fill_native(lua_State *L) {
  static const firt_binding functions[] = {
      {"get_bytes", native_get_bytes, .arguments = 1},
      {"set_bytes", native_set_bytes, .arguments = 3},
      {"from_bytes", native_from_bytes, .arguments = 5},
      {"dtype_size", native_dtype_size, .arguments = 1},
      {"save", native_save, .arguments = 2},
      {"open_zip", firt_bind_open_zip, .arguments = 1},
      {"save_zip", firt_bind_save_zip, .arguments = 3},
      {"decode_json", firt_bind_decode_json, .arguments = 4},
      {"pack", firt_bind_pack, .arguments = 5},
      {"unpack", firt_bind_unpack, .arguments = 2},
      {"nearest", native_nearest, .arguments = 2},
      {"width", native_width, .arguments = 1},
      {0},
  };
  firt_register(L, functions);
  firt_options_list(L);
  push_dtypes(L);
  lua_setfield(L, FIRT_MODULE_INDEX, "dtypes");
  const firt_state *state = lua_touserdata(L, FIRT_STATE_INDEX);
  lua_newtable(L);
  for (firt_lua_kind kind = FIRT_LUA_TENSOR; kind < FIRT_LUA_KINDS; kind++) {
    firt_state_fetch(L, FIRT_STATE_INDEX, state->metatables[kind]);
    lua_setfield(L, -2, firt_kind_name(kind));
  }
  lua_setfield(L, FIRT_MODULE_INDEX, "metatables");
  return 0;
}

void firt_open_files(lua_State *L) {
  static const firt_binding functions[] = {
      {"load", fi_load, .arguments = 2, .options = FIRT_ONLY(DEVICE), .own = loading},
      {"save", fi_save, .arguments = 3},
      {0},
  };
  firt_register(L, functions);
  firt_options_declare(L, packing);
  firt_preload(L, "fi.native", fill_native);
}
