// Users' kernels: fi.kernel, a kernel's methods, and fi.tensor_map.
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bind/bind.h"

enum { DEFINES, INCLUDE, FLAGS, PROFILE, ARCH, SOURCE_FILE };
static const firt_own_options compiling = {
    [DEFINES] = "defines", [INCLUDE] = "include", [FLAGS] = "flags", [PROFILE] = "profile", [ARCH] = "arch"};
static const firt_own_options locating = {[SOURCE_FILE] = "file"};

enum { CALLERS_SEARCHED = 8, LARGEST_SCRIPT = 16 << 20 };

// The source

static bool is_path(const char *text) {
  const char *extension = strrchr(text, '.');
  return extension && (strcmp(extension, ".cu") == 0 || strcmp(extension, ".cuh") == 0) &&
         !strpbrk(text, "\n{;");
}

// The line on which `text` starts in `script`: its last place up to line `near`, or else its first. 0 for
// none.
static int line_in(const char *script, const char *text, int near) {
  int found = 0, line = 1;
  const char *counted = script;
  for (const char *at = strstr(script, text); at; at = strstr(at + 1, text)) {
    for (; counted < at; counted++) line += *counted == '\n';
    if (!found || line <= near) found = line;
  }
  return found;
}

// Lua's lexer drops them from a long string too.
static void drop_carriage_returns(char *text) {
  for (const char *from = text; (*text = *from); from++) text += from[0] != '\r' || from[1] != '\n';
}

static int line_in_file(const char *path, const char *text, int near) {
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  long size = fseek(file, 0, SEEK_END) == 0 ? ftell(file) : 0;
  char *script = size > 0 && size <= LARGEST_SCRIPT ? calloc((size_t)size + 1, 1) : NULL;
  bool is_read = script && fseek(file, 0, SEEK_SET) == 0 && fread(script, 1, (size_t)size, file) > 0;
  if (is_read) drop_carriage_returns(script);
  int line = is_read ? line_in(script, text, near) : 0;
  free(script);
  (void)fclose(file);
  return line;
}

// Lua does not know where a string was written, so the callers' files are searched for it.
static void find_origin(lua_State *L, firt_kernel_source *source) {
  lua_Debug caller;
  for (int level = 1; level <= CALLERS_SEARCHED && !source->origin_line && lua_getstack(L, level, &caller);
       level++) {
    if (!lua_getinfo(L, "Sl", &caller) || *caller.source != '@') continue;
    source->origin = caller.source + 1;
    source->origin_line = line_in_file(source->origin, source->text, caller.currentline);
  }
}

static void read_source(firt_call *call, int index, firt_kernel_source *source) {
  if (lua_istable(call->L, index)) {
    firt_options_read_own(call, index, "source", 0, locating);
    source->file = firt_option_string(call, SOURCE_FILE);
    if (!source->file) firt_call_fail(call, "source is a table, so it must have a file");
    return;
  }
  if (lua_type(call->L, index) != LUA_TSTRING)
    firt_call_reject(call, index, "source", "CUDA C++, a path or {file = path}");
  const char *text = firt_arg_string(call, index, "source");
  *(is_path(text) ? &source->file : &source->text) = text;
  if (source->text && *text) find_origin(call->L, source);
}

// Compiling

// Pushes a list of the strings in the table at the top, which must be the call's own.
static const char *const *push_list(lua_State *L) {
  size_t count = lua_rawlen(L, -1);
  const char **list = (const char **)lua_newuserdatauv(L, (count + 1) * sizeof *list, 0);
  for (size_t i = 0; i <= count; i++) {
    lua_rawgeti(L, -2, (lua_Integer)i + 1);
    list[i] = lua_tostring(L, -1);
    lua_pop(L, 1);
  }
  return list;
}

// One string, or a list of them.
static const char *const *read_strings(firt_call *call, firt_option option) {
  lua_State *L = call->L;
  int index = firt_option_index(call, option);
  if (!index) return NULL;
  const char *name = firt_option_name(call, option);
  lua_newtable(L);
  int copy = lua_gettop(L);
  if (lua_type(L, index) == LUA_TSTRING) {
    lua_pushstring(L, firt_arg_string(call, index, name));
    firt_append(L, copy);
    return push_list(L);
  }
  if (!lua_istable(L, index)) firt_call_reject(call, index, name, "a string or a list of strings");
  lua_Integer entries = 0;
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) entries++;
  for (lua_Integer i = 1; i <= entries; i++) {
    if (lua_rawgeti(L, index, i) != LUA_TSTRING)
      firt_call_fail(call, "%s must be a list of strings, but %s[%lld] is %s", name, name, i,
                     luaL_typename(L, -1));
    firt_arg_string(call, -1, name);
    firt_append(L, copy);
  }
  return push_list(L);
}

// The literal has every digit, and never reads as an integer.
static void push_float_literal(lua_State *L, double number) {
  char digits[32];
  (void)snprintf(digits, sizeof digits, "%.15g", number);
  if (strtod(digits, NULL) != number) (void)snprintf(digits, sizeof digits, "%.17g", number);
  char *comma = strchr(digits, ','); // the host's locale
  if (comma) *comma = '.';
  lua_pushfstring(L, strpbrk(digits, ".e") ? "%s" : "%s.0", digits);
}

static void push_macro_body(firt_call *call, int index, const char *name) {
  lua_State *L = call->L;
  if (lua_type(L, index) == LUA_TSTRING)
    lua_pushstring(L, firt_arg_string(call, index, name));
  else if (lua_isboolean(L, index))
    lua_pushstring(L, lua_toboolean(L, index) ? "1" : "0");
  else if (lua_isinteger(L, index))
    lua_pushfstring(L, "%I", lua_tointeger(L, index));
  else if (lua_isnumber(L, index) && isfinite(lua_tonumber(L, index)))
    push_float_literal(L, lua_tonumber(L, index));
  else
    firt_call_reject(call, index, lua_pushfstring(L, "defines.%s", name),
                     "a string, a finite number or a boolean");
}

static const char *const *read_defines(firt_call *call) {
  lua_State *L = call->L;
  int index = firt_option_index(call, DEFINES);
  if (!index) return NULL;
  firt_arg_expect(call, index, "defines", LUA_TTABLE);
  lua_newtable(L);
  int copy = lua_gettop(L);
  for (lua_pushnil(L); lua_next(L, index); lua_settop(L, copy + 1)) {
    const char *name = firt_arg_string(call, copy + 1, "a name in defines");
    push_macro_body(call, copy + 2, name);
    lua_pushfstring(L, "%s=%s", name, lua_tostring(L, -1));
    firt_append(L, copy);
  }
  return push_list(L);
}

static const char *read_arch(firt_call *call) {
  int index = firt_option_index(call, ARCH);
  if (!index) return NULL;
  if (lua_type(call->L, index) == LUA_TSTRING) return firt_arg_string(call, index, "arch");
  return lua_pushfstring(call->L, "%I",
                         (lua_Integer)firt_arg_integer(call, index, "arch", INT64_MIN, INT64_MAX));
}

static firt_profile read_profile(firt_call *call) {
  firt_profile profile = FIRT_DEFAULT_PROFILE;
  const char *name = firt_option_string(call, PROFILE);
  if (name) FIRT_CALL(call, firt_profile_parse(name, &profile));
  return profile;
}

static int fi_kernel(firt_call *call) {
  firt_kernel_source source = {.size = sizeof source};
  read_source(call, 1, &source);
  source.name = firt_arg_string(call, 2, "name");
  firt_options_read_own(call, 3, NULL, FIRT_ONLY(DEVICE), compiling);
  luaL_checkstack(call->L, 2 * LUA_MINSTACK, NULL);
  source.defines = read_defines(call);
  source.include = read_strings(call, INCLUDE);
  source.flags = read_strings(call, FLAGS);
  source.arch = read_arch(call);
  source.profile = read_profile(call);
  firt_device device = firt_option_device(call);

  firt_handle *handle = firt_handle_push(call, FIRT_LUA_KERNEL);
  FIRT_CALL(call, firt_user_kernel_create(device, &source, &handle->kernel));
  handle->device = device;
  return 1;
}

// Inspecting

// A finalizer that runs meanwhile may free the kernel, and with it `text`.
static void set_text(firt_call *call, const char *name, const char *text) {
  firt_call_verify(call);
  firt_set_string(call->L, name, text);
}

static int kernel_info(firt_call *call) {
  lua_State *L = call->L;
  firt_user_kernel *kernel = firt_arg_handle(call, 1, "the kernel", FIRT_LUA_KERNEL)->kernel;
  firt_kernel_info info = {.size = sizeof info};
  FIRT_CALL(call, firt_user_kernel_describe(kernel, &info));
  lua_newtable(L);
  set_text(call, "signature", info.signature);
  set_text(call, "symbol", info.symbol);
  set_text(call, "target", info.target);
  set_text(call, "log", info.log);
  set_text(call, "profile", firt_profile_name(info.profile));
  firt_set_integer(L, "registers", info.registers);
  firt_set_integer(L, "shared", info.shared);
  firt_set_integer(L, "stack", info.stack);
  firt_set_integer(L, "spills", info.spill_stores + info.spill_loads);
  firt_set_integer(L, "spill_stores", info.spill_stores);
  firt_set_integer(L, "spill_loads", info.spill_loads);
  return 1;
}

enum { PTX, SASS };

static int kernel_code(firt_call *call) {
  firt_user_kernel *kernel = firt_arg_handle(call, 1, "the kernel", FIRT_LUA_KERNEL)->kernel;
  const char *code = NULL;
  FIRT_CALL(call, (call->variant == PTX ? firt_user_kernel_ptx : firt_user_kernel_sass)(kernel, &code));
  lua_pushstring(call->L, code);
  return 1;
}

// Launching

enum { GRID, BLOCK, CLUSTER, SHARED, STRIDED };
static const firt_own_options launching = {
    [GRID] = "grid", [BLOCK] = "block", [CLUSTER] = "cluster", [SHARED] = "shared", [STRIDED] = "strided"};

enum { BOX, SWIZZLE, PROMOTION, FILL };
static const firt_own_options mapping = {
    [BOX] = "box", [SWIZZLE] = "swizzle", [PROMOTION] = "promotion", [FILL] = "fill"};

// A kernel's parameters have at most 32 KiB, so these bound no table that could be right.
enum { DEEPEST = 32, MOST_VALUES = 1 << 17 };
enum { VALUES_ON_STACK = 64 };

// Reads an integer, or a list of 1 to `most`, and gives their number.
static int read_sizes(firt_call *call, firt_option option, const char *name, int64_t least, int most,
                      int64_t *sizes) {
  lua_State *L = call->L;
  int index = firt_option_index(call, option), count = 0;
  if (!index) firt_call_fail(call, "%s must be given, as an integer or a list of up to %d", name, most);
  if (!lua_istable(L, index)) {
    sizes[0] = firt_arg_integer(call, index, name, least, INT64_MAX);
    return 1;
  }
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) count++;
  if (count < 1 || count > most || lua_rawlen(L, index) != (size_t)count)
    firt_call_fail(call, "%s must be an integer or a list of 1 to %d, but it is another table", name, most);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, index, i + 1);
    sizes[i] = firt_arg_integer(call, -1, name, least, INT64_MAX);
    lua_pop(L, 1);
  }
  return count;
}

static firt_launch_options read_launch(firt_call *call, int index) {
  firt_launch_options options = {.size = sizeof options};
  firt_arg_expect(call, index, "options", LUA_TTABLE);
  firt_options_read_own(call, index, NULL, FIRT_ONLY(STREAM) | FIRT_ONLY(PDL), launching);
  for (int axis = read_sizes(call, GRID, "grid", 0, 3, options.grid) - 1; axis > 0; axis--)
    if (options.grid[axis] == 0) options.grid[0] = 0; // the library's way to say that it is empty
  read_sizes(call, BLOCK, "block", 1, 3, options.block);
  if (firt_option_index(call, CLUSTER)) read_sizes(call, CLUSTER, "cluster", 1, 3, options.cluster);
  options.shared = firt_option_integer(call, SHARED, 0, INT64_MAX);
  options.pdl = firt_option_boolean(call, FIRT_OPTION_PDL, false);
  options.strided = firt_option_boolean(call, STRIDED, false);
  return options;
}

// Arguments
//
// Values are only described here; the library knows what the kernel takes. Describing them allocates nothing
// in Lua, so no finalizer can change a table, or collect what was read from it, before the launch. If the
// room runs out, more is made and all are described again.

typedef struct room {
  firt_argument *values;
  int taken, capacity;
} room;

static bool describe(firt_call *call, int index, int depth, room *room, firt_argument *value);

static firt_argument *take(room *room, int count) {
  if (count > room->capacity - room->taken) return NULL;
  room->taken += count;
  return room->values + room->taken - count;
}

static firt_argument other(const char *words) {
  return (firt_argument){.kind = FIRT_ARGUMENT_OTHER, .words = words};
}

// The last position and the number of names in a table. False if it has any other key.
static bool measure(lua_State *L, int index, int *positions, int *names) {
  firt_unpacked_length(L, index);
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    lua_Integer key = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
    if (lua_type(L, -2) == LUA_TSTRING) {
      ++*names;
    } else if (key < 1 || key > MOST_VALUES) {
      lua_pop(L, 2);
      return false;
    } else if (key > *positions) {
      *positions = (int)key;
    }
  }
  return true;
}

static bool describe_table(firt_call *call, int index, int depth, room *room, firt_argument *value) {
  lua_State *L = call->L;
  int positions = 0, names = 0;
  if (depth == DEEPEST)
    firt_call_fail(call, "an argument has tables nested %d deep, or holds itself", DEEPEST);
  if (!measure(L, index, &positions, &names)) {
    *value = other("a table with a key that is neither a name nor a position");
    return true;
  }
  firt_argument *items = take(room, positions + names);
  if (!items) return false;
  *value = (firt_argument){.kind = FIRT_ARGUMENT_LIST, .count = positions + names, .items = items};
  for (int i = 0; i < positions; i++) items[i] = (firt_argument){.kind = FIRT_ARGUMENT_NIL};
  firt_argument *named = items + positions;
  int key = lua_gettop(L) + 1;
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    bool has_name = lua_type(L, key) == LUA_TSTRING;
    firt_argument *item = has_name ? named++ : &items[lua_tointeger(L, key) - 1];
    if (!describe(call, key + 1, depth + 1, room, item)) return false;
    if (has_name) item->name = lua_tostring(L, key);
  }
  return true;
}

static firt_argument describe_userdata(firt_call *call, int index) {
  const firt_handle *handle = lua_touserdata(call->L, index);
  switch (firt_handle_kind(call, index)) {
  case FIRT_LUA_TENSOR:
    if (handle->freed) return other("a tensor that has been freed");
    return (firt_argument){.kind = FIRT_ARGUMENT_TENSOR, .tensor = handle->tensor};
  case FIRT_LUA_TENSOR_MAP:
    if (handle->freed) return other("a tensor map that has been freed");
    return (firt_argument){.kind = FIRT_ARGUMENT_TMA_MAP, .map = handle->map};
  case FIRT_LUA_STREAM: return other("a stream");
  default: return other("a userdata");
  }
}

static firt_argument describe_number(lua_State *L, int index) {
  if (lua_isinteger(L, index))
    return (firt_argument){.kind = FIRT_ARGUMENT_INTEGER, .integer = lua_tointeger(L, index)};
  return (firt_argument){.kind = FIRT_ARGUMENT_NUMBER, .number = lua_tonumber(L, index)};
}

static firt_argument describe_string(lua_State *L, int index) {
  size_t length = 0;
  const char *bytes = lua_tolstring(L, index, &length);
  if (length > INT_MAX) return other("a long string");
  return (firt_argument){.kind = FIRT_ARGUMENT_BYTES, .count = (int)length, .bytes = bytes};
}

// False if the room ran out, which leaves values on the stack.
static bool describe(firt_call *call, int index, int depth, room *room, firt_argument *value) {
  lua_State *L = call->L;
  switch (lua_type(L, index)) {
  case LUA_TTABLE: return describe_table(call, index, depth, room, value);
  case LUA_TNIL: *value = (firt_argument){.kind = FIRT_ARGUMENT_NIL}; break;
  case LUA_TBOOLEAN:
    *value = (firt_argument){.kind = FIRT_ARGUMENT_BOOLEAN, .boolean = lua_toboolean(L, index)};
    break;
  case LUA_TNUMBER: *value = describe_number(L, index); break;
  case LUA_TSTRING: *value = describe_string(L, index); break;
  case LUA_TFUNCTION: *value = other("a function"); break;
  case LUA_TTHREAD: *value = other("a coroutine"); break;
  default: *value = describe_userdata(call, index); break;
  }
  return true;
}

static bool describe_all(firt_call *call, int first, int count, room *room) {
  room->taken = 0;
  if (!take(room, count)) return false;
  for (int i = 0; i < count; i++)
    if (!describe(call, first + i, 0, room, &room->values[i])) return false;
  return true;
}

static const firt_argument *read_arguments(firt_call *call, int first, int count, room *room) {
  lua_State *L = call->L;
  luaL_checkstack(L, 2 * DEEPEST + LUA_MINSTACK, NULL);
  for (int top = lua_gettop(L); !describe_all(call, first, count, room); top++) {
    if (room->capacity >= MOST_VALUES)
      firt_call_fail(call, "the arguments hold more values than any kernel takes");
    lua_settop(L, top);
    room->capacity *= 8;
    room->values = lua_newuserdatauv(L, (size_t)room->capacity * sizeof *room->values, 0);
    firt_call_verify(call);
  }
  return room->values;
}

static int kernel_launch(firt_call *call) {
  enum { FIRST_ARGUMENT = 3 };
  lua_State *L = call->L;
  if (lua_gettop(L) < FIRST_ARGUMENT - 1) lua_settop(L, FIRST_ARGUMENT - 1);
  int count = lua_gettop(L) - FIRST_ARGUMENT + 1;
  const firt_handle *kernel = firt_arg_handle(call, 1, "the kernel", FIRT_LUA_KERNEL);
  firt_launch_options options = read_launch(call, 2);
  firt_stream *stream = firt_call_stream(call, kernel->device);
  firt_argument values[VALUES_ON_STACK];
  room room = {.values = values, .capacity = VALUES_ON_STACK};
  FIRT_CALL(call, firt_user_kernel_launch(kernel->kernel, &options,
                                          read_arguments(call, FIRST_ARGUMENT, count, &room), count, stream));
  return 0;
}

// Tensor maps

static int fi_tensor_map(firt_call *call) {
  firt_tensor *tensor = firt_arg_tensor(call, 1, "tensor");
  firt_device device = firt_tensor_layout(tensor)->device;
  firt_tma_options options = {
      .size = sizeof options,
      .swizzle = (int)firt_option_integer(call, SWIZZLE, 0, 128),
      .promotion = (int)firt_option_integer(call, PROMOTION, 0, 256),
      .nan_fill = firt_option_either(call, FILL, "zero", "nan") == 2,
  };
  int64_t box[sizeof options.box / sizeof *options.box];
  int dims = read_sizes(call, BOX, "box", 1, sizeof box / sizeof *box, box);
  for (int dim = 0; dim < dims; dim++) options.box[dim] = box[dim] < INT_MAX ? (int)box[dim] : INT_MAX;

  firt_handle *handle = firt_handle_push(call, FIRT_LUA_TENSOR_MAP);
  FIRT_CALL(call, firt_tma_map_create(tensor, &options, &handle->map));
  handle->device = device;
  return 1;
}

void firt_open_kernels(lua_State *L) {
  static const firt_binding functions[] = {
      {"kernel", fi_kernel, .arguments = 3},
      {"tensor_map", fi_tensor_map, .arguments = 2, .own = mapping},
      {0},
  };
  static const firt_binding methods[] = {
      {"launch", kernel_launch, .arguments = LUA_MULTRET, .name = "kernel:launch"},
      {"info", kernel_info, .arguments = 1, .name = "kernel:info"},
      {"ptx", kernel_code, .arguments = 1, .name = "kernel:ptx", .variant = PTX},
      {"sass", kernel_code, .arguments = 1, .name = "kernel:sass", .variant = SASS},
      {0},
  };
  firt_options_declare(L, compiling);
  firt_options_declare(L, locating);
  firt_options_declare(L, launching);
  firt_register(L, functions);
  firt_define_class(L, FIRT_LUA_KERNEL, (firt_class){.methods = methods});
  firt_define_class(L, FIRT_LUA_TENSOR_MAP, (firt_class){0});
}
