// Python's values as Lua's, and back. Data is copied; functions and objects cross as references.
#include "python/bridge.h"

#define OBJECT "firt.object" // the metatable of a loan's userdata
#define CLASS_OF "firt.class_of"

enum { DEEPEST = 64 };

PyTypeObject *firt_py_value_type;

// Python's objects in Lua: callables, and exceptions on their way through

static int release_object(lua_State *L) {
  firt_py_loan **loan = luaL_checkudata(L, 1, OBJECT);
  if (*loan) (*loan)->loan.release(&(*loan)->loan);
  *loan = NULL;
  return 0;
}

static int describe_object(lua_State *L) {
  luaL_checkudata(L, 1, OBJECT);
  lua_getiuservalue(L, 1, 1);
  return 1;
}

static bool push_object(lua_State *L, PyObject *object) {
  firt_py_loan **loan = (firt_py_loan **)lua_newuserdatauv(L, sizeof *loan, 1);
  *loan = firt_py_lend(object);
  luaL_setmetatable(L, OBJECT);
  return *loan != NULL;
}

static PyObject *object_at(lua_State *L, int index) {
  firt_py_loan **loan = luaL_testudata(L, index, OBJECT);
  return loan && *loan ? (*loan)->object : NULL;
}

void firt_py_push_exception(lua_State *L) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback) PyException_SetTraceback(exception, traceback);
  PyObject *text = PyObject_Repr(exception);
  push_object(L, exception);
  const char *bytes = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
  PyErr_Clear();
  lua_pushstring(L, bytes ? bytes : "an exception");
  lua_setiuservalue(L, -2, 1);
  Py_XDECREF(text);
  Py_XDECREF(type);
  Py_XDECREF(exception);
  Py_XDECREF(traceback);
}

static int call_tostring(lua_State *L) {
  luaL_tolstring(L, 1, NULL);
  return 1;
}

void firt_py_raise_top(lua_State *L) {
  PyObject *exception = object_at(L, -1);
  if (exception) {
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), Py_NewRef(exception),
                  PyException_GetTraceback(exception));
    return;
  }
  lua_pushcfunction(L, call_tostring);
  lua_insert(L, -2);
  lua_pcall(L, 1, 1, 0);
  firt_py_raise(lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "Lua raised an error");
}

static PyObject *tuple_from(firt_call *call, int first) {
  int count = lua_gettop(call->L) - first + 1;
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = firt_py_from_lua(call, first + i);
    if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

// The callable is the first argument. A tuple that it returns is several results.
static int call_with_gil(lua_State *L) {
  firt_call call;
  firt_call_begin(&call, L, NULL, LUA_MULTRET);
  PyObject *callable = object_at(L, 1);
  if (!callable) return luaL_error(L, "a Python function was called after it was collected");
  PyObject *arguments = tuple_from(&call, 2);
  PyObject *result = arguments ? PyObject_Call(callable, arguments, NULL) : NULL;
  bool is_tuple = result && PyTuple_CheckExact(result), pushed = result != NULL;
  int count = is_tuple ? (int)PyTuple_Size(result) : result != Py_None;
  firt_py_frame outer = firt_py_current;
  for (int i = 0; pushed && i < count; i++)
    pushed = firt_py_push(&call, is_tuple ? PyTuple_GetItem(result, i) : result);
  firt_py_current = outer;
  if (!pushed) firt_py_push_exception(L);
  Py_XDECREF(arguments);
  Py_XDECREF(result);
  return pushed ? count : lua_error(L);
}

// The upvalues are the state and the callable. An error must not jump past the release of the GIL.
static int call_python(lua_State *L) {
  lua_pushvalue(L, FIRT_STATE_UPVALUE);
  lua_pushcclosure(L, call_with_gil, 1);
  lua_pushvalue(L, lua_upvalueindex(2));
  lua_rotate(L, 1, 2);
  PyGILState_STATE gil = PyGILState_Ensure();
  int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
  PyGILState_Release(gil);
  return status == LUA_OK ? lua_gettop(L) : lua_error(L);
}

// From Python
// NOLINTBEGIN(misc-no-recursion): as deep as a value nests, up to DEEPEST

static bool has_room(lua_State *L, int depth) {
  if (depth < DEEPEST && lua_checkstack(L, LUA_MINSTACK)) return true;
  PyErr_SetString(firt_py.Error, "a value is nested too deeply, or contains itself");
  return false;
}

static bool push(firt_call *call, PyObject *object, int depth);

// The item is held, since converting it may run Python code that changes its container.
static bool push_item(firt_call *call, PyObject *item, int depth) {
  if (!item) return false;
  Py_INCREF(item);
  bool pushed = push(call, item, depth + 1);
  Py_DECREF(item);
  return pushed;
}

static bool push_array(firt_call *call, PyObject *items, Py_ssize_t count,
                       PyObject *(*get)(PyObject *, Py_ssize_t), int depth) {
  lua_createtable(call->L, count < INT_MAX ? (int)count : 0, 0);
  for (Py_ssize_t i = 0; i < count; i++) {
    if (!push_item(call, get(items, i), depth)) return false;
    lua_rawseti(call->L, -2, i + 1);
  }
  return true;
}

static bool push_string(lua_State *L, PyObject *text) {
  Py_ssize_t size = 0;
  const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
  if (bytes && strlen(bytes) == (size_t)size) return lua_pushstring(L, bytes); // which has a cache by address
  return bytes && lua_pushlstring(L, bytes, (size_t)size);
}

static bool push_dict(firt_call *call, PyObject *dict, int depth) {
  lua_createtable(call->L, 0, (int)PyDict_Size(dict));
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
    if (value == Py_None) continue;
    if (!PyUnicode_Check(key) && !PyLong_Check(key))
      return PyErr_Format(PyExc_TypeError, "a dict has the key %R, but Lua takes only str and int keys", key);
    if (!(PyUnicode_Check(key) ? push_string(call->L, key) : push(call, key, depth)) ||
        !push_item(call, value, depth))
      return false;
    lua_rawset(call->L, -3);
  }
  return true;
}

// `simplify` gives a value of a type that push() knows, or the object itself if it is to be called.
static bool push_other(firt_call *call, PyObject *object, int depth) {
  PyObject *simpler = PyObject_CallFunctionObjArgs(firt_py.simplify, object, NULL);
  bool pushed = false;
  if (simpler == object) {
    lua_pushvalue(call->L, FIRT_STATE_UPVALUE);
    pushed = push_object(call->L, object);
    lua_pushcclosure(call->L, call_python, 2);
  } else if (simpler) {
    pushed = push(call, simpler, depth + 1);
  }
  Py_XDECREF(simpler);
  return pushed;
}

static bool push(firt_call *call, PyObject *object, int depth) {
  lua_State *L = call->L;
  if (!has_room(L, depth)) return false;
  if (object == Py_None) {
    lua_pushnil(L);
  } else if (PyBool_Check(object)) {
    lua_pushboolean(L, object == Py_True);
  } else if (PyObject_TypeCheck(object, firt_py_value_type)) {
    lua_rawgeti(L, LUA_REGISTRYINDEX, ((firt_py_value *)object)->reference);
    firt_py_current.has_objects = true;
  } else if (PyLong_Check(object)) {
    lua_pushinteger(L, PyLong_AsLongLong(object));
    return !PyErr_Occurred();
  } else if (PyUnicode_Check(object)) {
    return push_string(L, object);
  } else if (PyDict_Check(object)) {
    return push_dict(call, object, depth);
  } else if (PyList_Check(object)) {
    return push_array(call, object, PyList_Size(object), PyList_GetItem, depth);
  } else if (PyTuple_Check(object)) {
    return push_array(call, object, PyTuple_Size(object), PyTuple_GetItem, depth);
  } else if (PyFloat_Check(object)) {
    lua_pushnumber(L, PyFloat_AsDouble(object));
  } else if (PyObject_TypeCheck(object, (PyTypeObject *)firt_py.Tensor)) {
    return firt_py_push_tensor(call, object);
  } else if (PyBytes_Check(object)) {
    lua_pushlstring(L, PyBytes_AsString(object), (size_t)PyBytes_Size(object));
  } else if (PyObject_TypeCheck(object, (PyTypeObject *)firt_py.Stream)) {
    return firt_py_push_stream(call, object);
  } else {
    return push_other(call, object, depth);
  }
  return true;
}

bool firt_py_push(firt_call *call, PyObject *object) { return push(call, object, 0); }

// Most are plain tensors, and the stack has room for them.
static bool push_argument(firt_call *call, PyObject *object) {
  bool is_tensor = Py_IS_TYPE(object, (PyTypeObject *)firt_py.Tensor);
  return is_tensor ? firt_py_push_tensor(call, object) : push(call, object, 0);
}

// Keywords that are all tensors come in the same handles each time, so a loop's table of them stays right.
typedef struct keywords {
  PyObject *names; // whose table the registry has under this struct's address
  int first_handle;
} keywords;

static bool push_keywords(firt_call *call, PyObject *const *values, PyObject *names) {
  static keywords remembered[31];
  lua_State *L = call->L;
  keywords *last = &remembered[(uintptr_t)names % (sizeof remembered / sizeof *remembered)];
  int count = (int)Py_SIZE(names), first = lua_gettop(L) + 1, first_handle = firt_py_current.handles;
  bool are_tensors = true;
  for (int i = 0; i < count; i++) {
    are_tensors &= Py_IS_TYPE(values[i], (PyTypeObject *)firt_py.Tensor);
    if (!push_argument(call, values[i])) return false;
  }
  bool are_reused = are_tensors && firt_py_current.handles == first_handle + count;
  if (are_reused && last->names == names && last->first_handle == first_handle) {
    lua_settop(L, first - 1);
    lua_rawgetp(L, LUA_REGISTRYINDEX, last);
    return true;
  }
  lua_createtable(L, 0, count);
  lua_insert(L, first);
  for (int i = count - 1; i >= 0; i--) {
    if (!push_string(L, PyTuple_GetItem(names, i))) return false;
    lua_insert(L, -2);
    lua_rawset(L, first);
  }
  if (!are_reused) return true;
  lua_pushvalue(L, first);
  lua_rawsetp(L, LUA_REGISTRYINDEX, last);
  PyObject *replaced = last->names;
  *last = (keywords){Py_NewRef(names), first_handle};
  Py_XDECREF(replaced);
  return true;
}

bool firt_py_push_arguments(firt_call *call, PyObject *const *values, int count, int places,
                            PyObject *names) {
  luaL_checkstack(call->L, places + (names ? (int)Py_SIZE(names) : 0) + 2 * LUA_MINSTACK,
                  "too many arguments");
  for (int i = 0; i < places - (names != NULL); i++)
    if (!push_argument(call, i < count ? values[i] : Py_None)) return false;
  return !names || push_keywords(call, values + count, names);
}

// To Python

static PyObject *from_string(lua_State *L, int index) {
  size_t size = 0;
  const char *bytes = lua_tolstring(L, index, &size);
  PyObject *text = PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)size, NULL);
  if (text) return text;
  PyErr_Clear();
  return PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size);
}

// The instance's class is named by fi.python.host.
static PyObject *proxy_of(lua_State *L, int index) {
  lua_getfield(L, LUA_REGISTRYINDEX, CLASS_OF);
  lua_pushvalue(L, index);
  if (lua_pcall(L, 1, 2, 0) != LUA_OK) {
    firt_py_raise_top(L);
    return NULL;
  }
  PyObject *type = PyObject_CallFunction(firt_py.class_named, "s", lua_tostring(L, -2));
  allocfunc allocate = type ? (allocfunc)PyType_GetSlot((PyTypeObject *)type, Py_tp_alloc) : NULL;
  firt_py_value *value = allocate ? (firt_py_value *)allocate((PyTypeObject *)type, 0) : NULL;
  Py_XDECREF(type);
  if (value) {
    value->holds_memory = (char)lua_toboolean(L, -1);
    lua_pushvalue(L, index);
    value->reference = luaL_ref(L, LUA_REGISTRYINDEX);
  }
  lua_pop(L, 2);
  return (PyObject *)value;
}

// So that the page ids of fi.pages are a list, however many they are.
static bool unpack_array(lua_State *L, int index) {
  if (luaL_getmetafield(L, index, "__unpack") == LUA_TNIL) return true;
  if (lua_pcall(L, 0, 0, 0) == LUA_OK) return true;
  firt_py_raise_top(L);
  return false;
}

typedef enum table_form { ARRAY, RECORD, LIVE } table_form;

// A table with a metatable or a function has behaviour, which a copy would lose.
static table_form form_of(lua_State *L, int index) {
  int top = lua_gettop(L);
  table_form form = lua_getmetatable(L, index) ? LIVE : ARRAY;
  lua_Unsigned length = lua_rawlen(L, index);
  for (lua_pushnil(L); form != LIVE && lua_next(L, index); lua_pop(L, 1)) {
    if (!lua_isinteger(L, -2) || (lua_Unsigned)lua_tointeger(L, -2) - 1 >= length) form = RECORD;
    if (lua_isfunction(L, -1)) form = LIVE;
  }
  lua_settop(L, top);
  return form;
}

static PyObject *from_lua(firt_call *call, int index, int depth);

static PyObject *from_array(firt_call *call, int index, int depth) {
  lua_State *L = call->L;
  Py_ssize_t count = (Py_ssize_t)lua_rawlen(L, index);
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    lua_rawgeti(L, index, i + 1);
    PyObject *item = from_lua(call, lua_gettop(L), depth + 1);
    if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
    lua_pop(L, 1);
  }
  return list;
}

static PyObject *from_record(firt_call *call, int index, int depth) {
  lua_State *L = call->L;
  PyObject *dict = PyDict_New();
  for (lua_pushnil(L); dict && lua_next(L, index); lua_pop(L, 1)) {
    PyObject *key = from_lua(call, lua_gettop(L) - 1, depth + 1);
    PyObject *value = key ? from_lua(call, lua_gettop(L), depth + 1) : NULL;
    if (!value || PyDict_SetItem(dict, key, value) < 0) Py_CLEAR(dict);
    Py_XDECREF(key);
    Py_XDECREF(value);
  }
  return dict;
}

static PyObject *from_lua(firt_call *call, int index, int depth) {
  lua_State *L = call->L;
  if (!has_room(L, depth)) return NULL;
  PyObject *object = NULL;
  switch (lua_type(L, index)) {
  case LUA_TNIL: return Py_NewRef(Py_None);
  case LUA_TBOOLEAN: return PyBool_FromLong(lua_toboolean(L, index));
  case LUA_TNUMBER:
    return lua_isinteger(L, index) ? PyLong_FromLongLong(lua_tointeger(L, index))
                                   : PyFloat_FromDouble(lua_tonumber(L, index));
  case LUA_TSTRING: return from_string(L, index);
  case LUA_TTABLE: {
    if (!unpack_array(L, index)) return NULL;
    table_form form = form_of(L, index);
    if (form != LIVE) return (form == ARRAY ? from_array : from_record)(call, index, depth);
    break;
  }
  case LUA_TFUNCTION:
    if (lua_tocfunction(L, index) != call_python) break;
    lua_getupvalue(L, index, 2);
    object = object_at(L, -1);
    lua_pop(L, 1);
    break;
  default:
    if (firt_handle_kind(call, index) == FIRT_LUA_TENSOR) {
      const firt_handle *handle = lua_touserdata(L, index);
      return firt_handle_is_gone(handle) ? firt_py_raise("a result is a tensor that has been freed")
                                         : firt_py_from_tensor(handle->tensor);
    }
    object = object_at(L, index);
  }
  return object ? Py_NewRef(object) : proxy_of(L, index);
}

// NOLINTEND(misc-no-recursion)

PyObject *firt_py_from_lua(firt_call *call, int index) { return from_lua(call, index, 0); }

PyObject *firt_py_from_results(firt_call *call, int first) {
  int count = lua_gettop(call->L) - first + 1;
  return count == 0 ? Py_NewRef(Py_None) : count == 1 ? from_lua(call, first, 0) : tuple_from(call, first);
}

void firt_py_open_values(lua_State *L) {
  static const luaL_Reg metamethods[] = {{"__gc", release_object}, {"__tostring", describe_object}, {0}};
  luaL_newmetatable(L, OBJECT);
  luaL_setfuncs(L, metamethods, 0);
  firt_push_lua_function(L, "fi.python.host", "class_of");
  lua_setfield(L, LUA_REGISTRYINDEX, CLASS_OF);
  lua_pop(L, 1);
}
