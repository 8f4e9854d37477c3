// The module firt._bridge: the type of Lua's values, a call of one, and the start of the state.
#include "python/bridge.h"

#include <lualib.h>
#include <structmember.h>

#include "firt_lua.h"

enum { WATCH_INSTRUCTIONS = 1000, WATCH_NANOSECONDS = 20000000, GRACE_NANOSECONDS = 500000000 };

// Ctrl-C

static int interruption = LUA_NOREF; // the call ends with it, even if a script catches it

static int set_interruption(lua_State *L) {
  firt_py_push_exception(L);
  interruption = luaL_ref(L, LUA_REGISTRYINDEX);
  return 0;
}

static void ask_python(lua_State *L) {
  PyGILState_STATE gil = PyGILState_Ensure();
  if (firt_py_is_closed_to_thread()) PyErr_SetNone(PyExc_SystemExit);
  if (PyErr_Occurred() || PyErr_CheckSignals() < 0) {
    lua_pushcfunction(L, set_interruption);
    lua_pcall(L, 0, 0, 0);
  }
  PyGILState_Release(gil);
}

// Python's handler of a signal runs only with the GIL, which may be slow to get.
static void watch(lua_State *L, lua_Debug *where) {
  (void)where; // any place will do
  static int64_t asked_at;
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
  if (interruption == LUA_NOREF) {
    lua_sethook(L, watch, LUA_MASKCOUNT, WATCH_INSTRUCTIONS); // a coroutine may have outlived the last one
    if (now - asked_at < WATCH_NANOSECONDS) return;
    ask_python(L);
    asked_at = now;
    if (interruption == LUA_NOREF) return;
  } else {
    // The script has had time to clean up. Raising at every instruction ends even a loop around pcall.
    if (now - asked_at < GRACE_NANOSECONDS) return;
    lua_sethook(L, watch, LUA_MASKCOUNT, 1);
  }
  lua_rawgeti(L, LUA_REGISTRYINDEX, interruption);
  lua_error(L);
}

// Calls

typedef struct request {
  const firt_py_value *function;
  PyObject *const *values; // the arguments, and then those of the keywords
  Py_ssize_t count;        // of the arguments
  PyObject *names;         // of the keywords, or NULL
  PyObject *result;
  PyThreadState *thread; // while Lua runs
  bool starts_watch;
} request;

static int runner; // a reference to run(), as a closure of the state

static bool push_arguments(firt_call *call, const request *r) {
  const firt_py_value *function = r->function;
  Py_ssize_t count = r->count, end = count;
  if (r->names) end = (count > function->options_at ? count : function->options_at) + 1;
  if (function->too_many && end >= function->too_many)
    return PyErr_Format(PyExc_TypeError, "%R takes at most %d arguments, where all its options count as one",
                        function, function->too_many - 1);
  if (!firt_py_push_arguments(call, r->values, (int)count, (int)end, r->names)) return false;
  // torch's own waits do not report what fi's kernels have found.
  return !firt_py_current.has_tensors || firt_device_check(firt_py_current.device) == FIRT_OK ||
         firt_py_raise(firt_last_error());
}

// Brief calls leave only garbage, which is reused while it is still in the cache if minor collections come
// often. A script's arguments would grow old in those, and then need a full one.
static void pace_collector(lua_State *L, bool is_brief) {
  enum { BRIEF_PERCENT = 2, USUAL_PERCENT = 20 }; // of the heap, between minor collections
  static bool was_brief;
  if (is_brief == was_brief || lua_gethook(L)) return; // a script keeps its pace while it calls Python
  lua_gc(L, LUA_GCGEN, is_brief ? BRIEF_PERCENT : USUAL_PERCENT, 0);
  was_brief = is_brief;
}

static void release_gil(lua_State *L, request *r) {
  pace_collector(L, r->function->is_brief);
  r->starts_watch = !r->function->is_brief && !lua_gethook(L);
  if (r->starts_watch) lua_sethook(L, watch, LUA_MASKCOUNT, WATCH_INSTRUCTIONS);
  r->thread = PyEval_SaveThread();
}

// It is false if Ctrl-C came, whose exception then replaces all above `top`.
static bool regain_gil(lua_State *L, request *r, int top) {
  PyEval_RestoreThread(r->thread);
  r->thread = NULL;
  if (r->starts_watch) lua_sethook(L, NULL, 0, 0);
  if (interruption == LUA_NOREF) return true;
  lua_settop(L, top);
  lua_rawgeti(L, LUA_REGISTRYINDEX, interruption);
  luaL_unref(L, LUA_REGISTRYINDEX, interruption);
  interruption = LUA_NOREF;
  return false;
}

static int run(lua_State *L) {
  request *r = lua_touserdata(L, 1);
  firt_call call;
  firt_call_begin(&call, L, NULL, 0);
  lua_rawgeti(L, LUA_REGISTRYINDEX, r->function->reference);
  if (!push_arguments(&call, r)) return 0;
  firt_py_current.reuses_handles = false;
  if (firt_py_current.has_objects || !r->function->is_brief) firt_py_check_kept(); // else it can reach none
  release_gil(L, r);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET); // after an error, call_lua() regains the GIL
  if (!regain_gil(L, r, 0)) return lua_error(L);
  r->result = firt_py_from_results(&call, 1);
  if (r->function->is_brief && firt_py_current.has_allocated) firt_py_free_results(&call);
  return 0;
}

static PyObject *call_lua(request r) {
  const firt_py_value *function = r.function;
  if (!firt_py_enter()) return NULL;
  lua_State *L = firt_py_state;
  firt_py_frame outer = firt_py_current;
  firt_py_current = (firt_py_frame){
      .is_brief = function->is_brief, .reuses_handles = function->is_brief, .handles = outer.handles};
  int top = lua_gettop(L);
  if (lua_checkstack(L, LUA_MINSTACK)) {
    lua_rawgeti(L, LUA_REGISTRYINDEX, runner);
    lua_pushlightuserdata(L, &r);
    if (lua_pcall(L, 1, 0, 0) != LUA_OK) {
      if (r.thread) regain_gil(L, &r, top);
      firt_py_raise_top(L);
      lua_settop(L, top);
    }
  } else {
    PyErr_NoMemory();
  }
  firt_py_end_frame(outer);
  firt_py_leave(!function->is_brief);
  return r.result;
}

static bool needs_arranging(firt_py_value *function, PyObject *names) {
  if (names == function->plain_names) return false;
  if (function->options_at < 0) return true;
  for (Py_ssize_t i = 0; function->named && i < Py_SIZE(names); i++)
    if (PySet_Contains(function->named, PyTuple_GetItem(names, i)) != 0) return true;
  PyObject *replaced = function->plain_names;
  function->plain_names = Py_NewRef(names);
  Py_XDECREF(replaced);
  return false;
}

// The type of Lua's values

// The vectorcall protocol spares a call its tuple and its dict. It has not changed since Python 3.9, but the
// limited API names it only from 3.12.
enum { HAS_VECTORCALL = 1 << 11 };
PyAPI_FUNC(PyObject *) PyVectorcall_Call(PyObject *callable, PyObject *arguments, PyObject *keywords);

static PyObject *function_call(PyObject *self, PyObject *const *values, size_t count, PyObject *names) {
  request r = {(firt_py_value *)self, values, (Py_ssize_t)(count & PY_SSIZE_T_MAX), // the top bit is a flag
               .names = names && Py_SIZE(names) > 0 ? names : NULL};
  if (!r.names || !needs_arranging((firt_py_value *)self, names)) return call_lua(r);
  PyObject *given = PyTuple_New(r.count + Py_SIZE(names));
  for (Py_ssize_t i = 0; given && i < Py_SIZE(given); i++) PyTuple_SetItem(given, i, Py_NewRef(values[i]));
  PyObject *arranged = given ? PyObject_CallFunctionObjArgs(firt_py.arrange, self, given, names, NULL) : NULL;
  PyObject *result = arranged ? PyObject_Call(self, arranged, NULL) : NULL;
  Py_XDECREF(given);
  Py_XDECREF(arranged);
  return result;
}

static PyObject *function_alloc(PyTypeObject *type, Py_ssize_t items) {
  firt_py_value *function = (firt_py_value *)PyType_GenericAlloc(type, items);
  if (function) function->call = function_call;
  return (PyObject *)function;
}

static void value_dealloc(PyObject *self) {
  firt_py_value value = *(firt_py_value *)self;
  if (value.weak_references) PyObject_ClearWeakRefs(self);
  PyTypeObject *type = Py_TYPE(self);
  (PyType_GetFlags(type) & Py_TPFLAGS_HAVE_GC ? PyObject_GC_Del : PyObject_Free)(self);
  Py_DECREF(type);
  Py_XDECREF(value.named);
  Py_XDECREF(value.plain_names);
  Py_XDECREF(value.attributes);
  if (value.reference) firt_py_drop(value.reference, value.holds_memory);
}

// help() takes only a descriptor for a function.
static PyObject *function_get(PyObject *self, PyObject *instance, PyObject *type) {
  (void)instance, (void)type; // it binds nothing, like a built-in function
  return Py_NewRef(self);
}

static PyMemberDef function_members[] = {
    {"_is_brief", T_BOOL, offsetof(firt_py_value, is_brief), 0, NULL},
    {"_options_at", T_INT, offsetof(firt_py_value, options_at), 0, NULL},
    {"_too_many", T_INT, offsetof(firt_py_value, too_many), 0, NULL},
    {"_named", T_OBJECT, offsetof(firt_py_value, named), 0, NULL},
    {"__dictoffset__", T_PYSSIZET, offsetof(firt_py_value, attributes), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(firt_py_value, weak_references), READONLY, NULL},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(firt_py_value, call), READONLY, NULL},
    {0},
};

static PyGetSetDef function_fields[] = {{"__dict__", .get = PyObject_GenericGetDict}, {0}};

enum { FLAGS = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION };

static PyType_Spec value_spec = {"firt._bridge.Value", sizeof(firt_py_value), 0, FLAGS | Py_TPFLAGS_BASETYPE,
                                 (PyType_Slot[]){{Py_tp_dealloc, value_dealloc}, {0}}};
static PyType_Spec function_spec = {"firt._bridge.Function", sizeof(firt_py_value), 0, FLAGS | HAS_VECTORCALL,
                                    (PyType_Slot[]){{Py_tp_dealloc, value_dealloc},
                                                    {Py_tp_alloc, function_alloc},
                                                    {Py_tp_call, PyVectorcall_Call},
                                                    {Py_tp_getset, function_fields},
                                                    {Py_tp_descr_get, function_get},
                                                    {Py_tp_members, function_members},
                                                    {0}}};

// Lua's heap

enum { SMALL_BYTES = 256, MOST_SPARE = 1024 };

// A collection frees more small blocks at once than malloc keeps at hand, so they wait here, by their size.
static void *reallocate(void *unused, void *block, size_t old_size, size_t size) {
  (void)unused;                    // there is one state
  static void *spare[SMALL_BYTES]; // each holds the next
  static int counts[SMALL_BYTES];
  if (!block && size < SMALL_BYTES && spare[size]) {
    block = spare[size];
    spare[size] = *(void **)block;
    counts[size]--;
    return block;
  }
  if (size) return realloc(block, size);
  if (block && old_size >= sizeof block && old_size < SMALL_BYTES && counts[old_size] < MOST_SPARE) {
    *(void **)block = spare[old_size];
    spare[old_size] = block;
    counts[old_size]++;
  } else {
    free(block);
  }
  return NULL;
}

// The module's functions

static void write_warning(void *context, firt_log_level level, const char *message) {
  (void)context; // it may come on any thread, with the library's locks held, so it stays out of Python
  if (level == FIRT_LOG_WARNING) (void)fprintf(stderr, "fi: %s\n", message);
}

// Gives a module's members as names and values in turn, since Python would hold the module itself by
// reference.
static int list_module(lua_State *L) {
  lua_getglobal(L, "require");
  lua_insert(L, 1);
  lua_call(L, lua_gettop(L) - 1, 1);
  luaL_checktype(L, 1, LUA_TTABLE);
  int count = 0;
  for (lua_pushnil(L); lua_next(L, 1); lua_pushvalue(L, -2), count += 2)
    luaL_checkstack(L, LUA_MINSTACK, NULL);
  return count;
}

// Leaves a reference to list_module(), and the module's firt_state.
static int open_state(lua_State *L) {
  luaL_openlibs(L);
  luaL_requiref(L, "fi", luaopen_fi, true);
  firt_py_open_values(L);
  lua_pushcfunction(L, list_module);
  lua_pushinteger(L, luaL_ref(L, LUA_REGISTRYINDEX));
  lua_getfield(L, LUA_REGISTRYINDEX, FIRT_STATE_KEY);
  lua_pushvalue(L, -1);
  lua_pushcclosure(L, run, 1);
  runner = luaL_ref(L, LUA_REGISTRYINDEX);
  lua_gc(L, LUA_GCGEN, 0, 0);
  return 2;
}

static PyObject *start(PyObject *module, PyObject *hooks) {
  if (firt_py_state) return PyErr_Format(PyExc_ImportError, "firt can be started only once in a process");
#define READ_HOOK(name)                                                                                      \
  if (!(firt_py.name = PyObject_GetAttrString(hooks, #name))) return NULL;
  FIRT_PY_HOOKS(READ_HOOK)
  lua_State *L = luaL_newstate();
  if (!L) return PyErr_NoMemory();
  lua_setallocf(L, reallocate, NULL);
  lua_pushcfunction(L, open_state);
  if (lua_pcall(L, 0, 2, 0) != LUA_OK) return firt_py_raise(lua_tostring(L, -1));
  if (!firt_py_open_tensors(lua_touserdata(L, 2))) return NULL;
  firt_set_log(write_warning, NULL);
  firt_py_state = L;
  PyObject *type = PyObject_GetAttrString(module, "Function");
  firt_py_value *require = type ? (firt_py_value *)function_alloc((PyTypeObject *)type, 0) : NULL;
  Py_XDECREF(type);
  if (require) require->reference = (int)lua_tointeger(L, 1);
  lua_settop(L, 0);
  return (PyObject *)require;
}

static PyObject *enter(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  return firt_py_enter() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *leave(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  if (firt_py_is_inside()) firt_py_leave(false); // Ctrl-C may have stopped the entry
  return Py_NewRef(Py_None);
}

static PyObject *leave_in_child(PyObject *module, PyObject *nothing) {
  firt_py_forget_other_threads();
  return leave(module, nothing);
}

static PyObject *collect(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  firt_py_drop(LUA_NOREF, true);
  return Py_NewRef(Py_None);
}

static PyObject *close_to_others(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  return firt_py_close() ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"start", start, METH_O, NULL},
    {"enter", enter, METH_NOARGS, NULL},
    {"leave", leave, METH_NOARGS, NULL},
    {"leave_in_child", leave_in_child, METH_NOARGS, NULL},
    {"collect", collect, METH_NOARGS, NULL},
    {"close", close_to_others, METH_NOARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__bridge(void) { // NOLINT(bugprone-reserved-identifier): Python chooses the name
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "firt._bridge", .m_size = -1,
                                   .m_methods = functions};
  PyObject *module = PyModule_Create(&definition);
  PyObject *value = module ? PyType_FromSpec(&value_spec) : NULL;
  PyObject *function = value ? PyType_FromSpecWithBases(&function_spec, value) : NULL;
  firt_py_value_type = (PyTypeObject *)value;
  if (!function || PyModule_AddObjectRef(module, "Value", value) < 0 ||
      PyModule_AddObjectRef(module, "Function", function) < 0)
    Py_CLEAR(module);
  Py_XDECREF(function);
  return module;
}
