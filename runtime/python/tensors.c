// PyTorch's tensors and streams as the library's, through the table of C functions that DLPack defines.
//
// A tensor is lent for the length of a call, on torch's current stream, so it needs no event. Results are
// made by torch itself: a tensor that only wraps torch's memory could not be resized, and its record_stream
// would do nothing.
#include "python/bridge.h"

#include "core/dtype_table.h"

static const DLPackExchangeAPI *exchange;
firt_py_frame firt_py_current;

static bool check(firt_status status) { return status == FIRT_OK || firt_py_raise(firt_last_error()); }

// Streams

typedef struct known_stream {
  struct known_stream *next;
  void *native;
  uint64_t green_id;
  firt_stream *stream;
} known_stream;

static known_stream *streams[FIRT_LUA_GPUS]; // the latest used is first

// torch never destroys an ordinary stream, so its address is enough.
static bool is_named(const known_stream *known, firt_device gpu, void *native) {
  return known->native == native &&
         ((native && !known->green_id) || known->green_id == firt_green_stream_id(gpu, native));
}

static firt_status find_stream(firt_device gpu, void *native, firt_stream **stream) {
  known_stream **place = &streams[gpu];
  while (*place) {
    known_stream *each = *place;
    if (each->green_id && firt_stream_validate(each->stream, NULL) != FIRT_OK) {
      // Its green context is destroyed, and a new one may get the same addresses. Lua may still have the
      // handle.
      *place = each->next;
      free(each);
    } else if (is_named(each, gpu, native)) {
      break;
    } else {
      place = &each->next;
    }
  }
  known_stream *found = *place;
  if (found) {
    *place = found->next;
  } else {
    found = calloc(1, sizeof *found);
    firt_set_last_error("out of host memory");
    firt_status status = found ? firt_stream_adopt(gpu, native, &found->stream) : FIRT_OUT_OF_MEMORY;
    if (status != FIRT_OK) {
      free(found);
      return status;
    }
    found->green_id = firt_green_stream_id(gpu, native);
  }
  *found = (known_stream){streams[gpu], native, found->green_id, found->stream};
  streams[gpu] = found;
  *stream = found->stream;
  return FIRT_OK;
}

// It needs the GIL, since torch reports a failure as an exception.
static firt_status torch_stream(firt_device device, firt_stream **stream) {
  void *native = NULL;
  *stream = NULL;
  if (device == FIRT_CPU) return FIRT_OK;
  firt_py_frame *frame = &firt_py_current;
  if (!frame->is_brief || !frame->stream || frame->stream_device != device) {
    if (exchange->current_work_stream(kDLCUDA, device, &native) != 0) return firt_py_fail(FIRT_NOT_FOUND);
    firt_status status = find_stream(device, native, &frame->stream);
    if (status != FIRT_OK) return status;
    frame->stream_device = device;
    frame->is_on_current_gpu = false;
  }
  *stream = frame->stream;
  return FIRT_OK;
}

static bool is_gpu(long ordinal) {
  if (ordinal >= 0 && ordinal < FIRT_LUA_GPUS) return true;
  if (!PyErr_Occurred()) PyErr_Format(firt_py.Error, "only the first %d GPUs can be used", FIRT_LUA_GPUS);
  return false;
}

bool firt_py_push_stream(firt_call *call, PyObject *stream) {
  PyObject *index = PyObject_GetAttrString(stream, "device_index");
  PyObject *address = index ? PyObject_GetAttrString(stream, "cuda_stream") : NULL;
  long gpu = address ? PyLong_AsLong(index) : -1;
  void *native = is_gpu(gpu) ? PyLong_AsVoidPtr(address) : NULL;
  Py_XDECREF(index);
  Py_XDECREF(address);
  firt_stream *found = NULL;
  if (PyErr_Occurred() || !check(find_stream((firt_device)gpu, native, &found))) return false;
  firt_push_framework_stream(call, found);
  return true;
}

// From Python

static bool refuse(PyObject *tensor, const char *attribute, const char *format) {
  PyObject *value = PyObject_GetAttrString(tensor, attribute);
  if (value) PyErr_Format(firt_py.Error, format, value);
  Py_XDECREF(value);
  return false;
}

static firt_dtype dtype_of(DLDataType type) {
  FIRT_EACH_DTYPE(each) {
    if (FIRT_DTYPES[each].dlpack == type.code && firt_format_of(each)->bits == type.bits && type.lanes == 1)
      return each;
  }
  return 0;
}

static bool read_layout(PyObject *tensor, firt_layout *layout, void **data) {
  DLTensor view;
  if (exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0) return false;
  bool on_cpu = view.device.device_type == kDLCPU;
  if (!on_cpu && view.device.device_type != kDLCUDA)
    return refuse(tensor, "device", "a tensor is on %S, but must be on the CPU or a CUDA device");
  if (!on_cpu && !is_gpu(view.device.device_id)) return false;
  if (view.ndim > FIRT_MAX_DIMS)
    return refuse(tensor, "ndim", "a tensor has %S dimensions, but the most is 8");
  layout->device = on_cpu ? FIRT_CPU : view.device.device_id;
  layout->dims = view.ndim;
  layout->dtype = dtype_of(view.dtype);
  if (!layout->dtype)
    return refuse(tensor, "dtype", "a tensor is %S, which fi does not have; convert or view it");
  for (int i = 0; i < view.ndim; i++) {
    layout->shape[i] = view.shape[i];
    layout->strides[i] = view.strides[i];
  }
  *data = view.data ? (char *)view.data + view.byte_offset : NULL;
  return true;
}

// Takes over the reference to `answer`. It is -1 for an exception.
static int is_true(PyObject *answer) {
  Py_XDECREF(answer);
  return answer ? answer == Py_True : -1;
}

static PyObject *requires_grad; // the descriptor, which is quicker to call than to look up
static descrgetfunc read_descriptor;

// Forward-mode differentiation has a level of -1 unless it is in use.
static bool check_no_tangent(PyObject *tensor) {
  static PyObject *name;
  if (firt_py_current.has_no_tangents) return true;
  if (!name) name = PyUnicode_InternFromString("_current_level");
  PyObject *level = name ? PyDict_GetItem(firt_py.forward_ad, name) : NULL;
  firt_py_current.has_no_tangents = level && PyLong_AsLong(level) < 0;
  if (firt_py_current.has_no_tangents) return true;
  return is_true(PyObject_CallFunctionObjArgs(firt_py.check_no_tangent, tensor, NULL)) >= 0;
}

static bool check_no_gradient(PyObject *tensor) {
  if (!check_no_tangent(tensor)) return false;
  int needs = is_true(read_descriptor(requires_grad, tensor, NULL));
  if (needs == 1) needs = is_true(PyObject_CallNoArgs(firt_py.is_grad_enabled));
  if (needs == 1)
    PyErr_SetString(firt_py.GradientError,
                    "a tensor requires a gradient, but fi has no backward pass; call it under "
                    "torch.no_grad() or torch.inference_mode(), or detach the tensor");
  return needs == 0;
}

// DLPack drops the sign that torch has put off, as in z.conj().imag. No such view has a stride of 1.
static bool check_not_negated(PyObject *tensor, const firt_layout *layout) {
  for (int i = 0; i < layout->dims; i++)
    if (layout->strides[i] == 1) return true;
  int is_negated = is_true(PyObject_CallMethod(tensor, "is_neg", NULL));
  if (is_negated == 1) PyErr_SetString(firt_py.Error, "a tensor is a negated view; call resolve_neg() on it");
  return is_negated == 0;
}

// Tensors whose loans are over, for the next loans. A call that repeats finds its own layouts in them.
enum { MOST_REUSED = 32 };
static firt_tensor *spare[MOST_REUSED];
static int spare_count;

static void take_back(firt_tensor *tensor) {
  if (spare_count < MOST_REUSED && firt_tensor_return(tensor))
    spare[spare_count++] = tensor;
  else
    firt_tensor_release(tensor);
}

static firt_py_loan *lend(PyObject *object, bool is_new, firt_tensor **tensor) {
  firt_py_loan *loan = firt_py_lend(object);
  if (!loan) return NULL;
  loan->is_new = is_new;
  firt_stream *stream = NULL;
  if (read_layout(object, &loan->layout, &loan->data) && check_not_negated(object, &loan->layout) &&
      check(torch_stream(loan->layout.device, &stream))) {
    if (!is_new && loan->layout.dtype == FIRT_F32)
      loan->loan.lse_base = loan->noted_base = firt_py_base_of(object);
    *tensor = spare_count > 0 ? spare[--spare_count] : NULL;
    if (check(firt_tensor_borrow(&loan->layout, loan->data, stream, &loan->loan, tensor))) return loan;
    firt_tensor_release(*tensor);
    *tensor = NULL;
  }
  loan->loan.release(&loan->loan);
  return NULL;
}

// The arguments of a brief call come in the same handles each time.
static struct {
  firt_handle *handle;
  int reference;
} reused[MOST_REUSED];

static firt_handle *push_handle(firt_call *call) {
  lua_State *L = call->L;
  if (!firt_py_current.reuses_handles || firt_py_current.handles == MOST_REUSED)
    return firt_handle_push(call, FIRT_LUA_TENSOR);
  int at = firt_py_current.handles;
  if (!reused[at].handle) {
    firt_handle *made = firt_handle_push(call, FIRT_LUA_TENSOR);
    reused[at].reference = luaL_ref(L, LUA_REGISTRYINDEX);
    reused[at].handle = made;
  }
  firt_py_current.handles++;
  lua_rawgeti(L, LUA_REGISTRYINDEX, reused[at].reference);
  return reused[at].handle;
}

bool firt_py_push_tensor(firt_call *call, PyObject *tensor) {
  if (!check_no_gradient(tensor)) return false;
  const firt_py_loan *loan = lend(tensor, false, &push_handle(call)->tensor);
  if (loan && (!firt_py_current.has_tensors || firt_py_current.device == FIRT_CPU)) {
    firt_py_current.has_tensors = true;
    firt_py_current.device = loan->layout.device;
  }
  return loan != NULL;
}

void firt_py_free_results(firt_call *call) {
  for (int index = lua_gettop(call->L); index > 0; index--) {
    if (firt_handle_kind(call, index) != FIRT_LUA_TENSOR) continue;
    firt_handle *handle = lua_touserdata(call->L, index);
    const firt_py_loan *loan = handle->freed ? NULL : (firt_py_loan *)firt_tensor_loan(handle->tensor);
    if (!loan || !loan->is_new || loan->loan.is_kept) continue;
    take_back(handle->tensor);
    *handle = (firt_handle){.freed = true};
    lua_pushnil(call->L);
    lua_setmetatable(call->L, index); // which spares Lua the call of its finalizer
  }
}

void firt_py_end_frame(firt_py_frame outer) {
  for (int at = firt_py_current.handles - 1; at >= outer.handles; at--) {
    firt_handle *handle = reused[at].handle;
    if (!handle->freed) take_back(handle->tensor);
    *handle = (firt_handle){.owner = handle->owner, .kind = FIRT_LUA_TENSOR};
  }
  firt_py_current = outer;
}

// To Python

static PyObject *tuple_of(int count, const int64_t *values) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *value = PyLong_FromLongLong(values[i]);
    if (!value || PyTuple_SetItem(tuple, i, value) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

static bool same_view(const firt_layout *a, const firt_layout *b) {
  bool same = a->dims == b->dims;
  for (int i = 0; same && i < a->dims; i++)
    same = a->shape[i] == b->shape[i] && a->strides[i] == b->strides[i];
  return same;
}

// The library's own memory comes from a script's own stream, or from inside a capture.
static PyObject *export(firt_tensor *tensor) {
  firt_stream *stream = NULL;
  DLManagedTensorVersioned *managed = NULL;
  void *object = NULL;
  if (!check(torch_stream(firt_tensor_layout(tensor)->device, &stream)) ||
      !check(firt_tensor_to_dlpack(tensor, stream, &managed)))
    return NULL;
  return exchange->managed_tensor_to_py_object_no_sync(managed, &object) == 0 ? object : NULL;
}

static PyObject *view_of(const firt_py_loan *loan, const firt_layout *layout, const char *data) {
  long long offset = (data - (const char *)loan->data) / firt_dtype_size(layout->dtype);
  return PyObject_CallFunction(firt_py.view, "ONNL", loan->object, tuple_of(layout->dims, layout->shape),
                               tuple_of(layout->dims, layout->strides), offset);
}

PyObject *firt_py_from_tensor(firt_tensor *tensor) {
  if (!check(firt_tensor_validate(tensor, "a result"))) return NULL;
  const firt_layout *layout = firt_tensor_layout(tensor);
  firt_py_loan *loan = (firt_py_loan *)firt_tensor_loan(tensor);
  bool is_torchs = loan && layout->dtype == loan->layout.dtype;
  const char *data = firt_tensor_data(tensor);
  if (is_torchs && data == loan->data && same_view(layout, &loan->layout)) {
    firt_py_note_base(loan);
    return Py_NewRef(loan->object);
  }
  PyObject *made = is_torchs ? view_of(loan, layout, data) : export(tensor);
  char base = firt_tensor_lse_base(tensor);
  if (made && base) firt_py_set_base(made, base);
  return made;
}

// Results

static PyObject *torch_dtypes[FIRT_DTYPE_END];

// The arguments of empty_strided, borrowed. Those of the last result of each dtype are kept for the next.
static PyObject *arguments_for(const firt_layout *layout) {
  static firt_layout layouts[FIRT_DTYPE_END];
  static PyObject *arguments[FIRT_DTYPE_END];
  PyObject **last = &arguments[layout->dtype];
  if (*last && same_view(layout, &layouts[layout->dtype])) return *last;
  Py_XDECREF(*last);
  layouts[layout->dtype] = *layout;
  return *last = Py_BuildValue("NNO", tuple_of(layout->dims, layout->shape),
                               tuple_of(layout->dims, layout->strides), torch_dtypes[layout->dtype]);
}

static PyObject *call_empty(const firt_layout *layout) {
  bool on_cpu = layout->device == FIRT_CPU;
  firt_py_frame *frame = &firt_py_current;
  bool is_current = on_cpu || (frame->is_brief && frame->is_on_current_gpu);
  if (!is_current) {
    PyObject *gpu = PyObject_CallNoArgs(firt_py.current_gpu); // which also starts torch's CUDA
    if (!gpu) return NULL;
    is_current = frame->is_on_current_gpu = PyLong_AsLong(gpu) == layout->device;
    Py_DECREF(gpu);
  }
  PyObject *arguments = Py_XNewRef(arguments_for(layout));
  if (!arguments) return NULL;
  PyObject *made = is_current ? PyObject_Call(on_cpu ? firt_py.empty_on_cpu : firt_py.empty_on_current_gpu,
                                              arguments, NULL)
                              : PyObject_CallFunction(firt_py.empty_on_gpu, "Oi", arguments, layout->device);
  Py_DECREF(arguments);
  return made;
}

// torch's allocator orders memory on its current stream alone.
static firt_status make_with_gil(const firt_layout *layout, const firt_stream *stream, firt_tensor **tensor) {
  firt_stream *current = NULL;
  firt_status status = torch_stream(layout->device, &current);
  if (status != FIRT_OK || (current && current != stream)) return status;
  firt_py_settle();
  PyObject *made = call_empty(layout);
  firt_py_loan *loan = made ? lend(made, true, tensor) : NULL;
  Py_XDECREF(made);
  if (!loan)
    return firt_py_fail(PyErr_ExceptionMatches(PyExc_Exception) ? FIRT_OUT_OF_MEMORY : FIRT_DEFERRED);
  firt_py_current.has_allocated = true;
  firt_py_count_bytes(loan, firt_tensor_count(*tensor) * firt_dtype_size(layout->dtype));
  return FIRT_OK;
}

// What the library calls while Lua runs

#define WITH_GIL(call)                                                                                       \
  __extension__({                                                                                            \
    PyGILState_STATE gil_ = PyGILState_Ensure();                                                             \
    firt_status status_ = (call);                                                                            \
    PyGILState_Release(gil_);                                                                                \
    status_;                                                                                                 \
  })

static firt_status make_tensor(const firt_layout *layout, firt_stream *stream, firt_tensor **tensor) {
  return WITH_GIL(make_with_gil(layout, stream, tensor));
}

// Once torch has given a stream of a GPU, it cannot fail there, and so needs no GIL.
static firt_status current_stream(firt_device gpu, firt_stream **stream) {
  return streams[gpu] ? torch_stream(gpu, stream) : WITH_GIL(torch_stream(gpu, stream));
}

static firt_status ask_for_gpu(firt_device *device) {
  PyObject *answer = PyObject_CallFunction(firt_py.default_gpu, "i", *device);
  if (!answer) return firt_py_fail(FIRT_NOT_FOUND);
  *device = (firt_device)PyLong_AsLong(answer);
  Py_DECREF(answer);
  return FIRT_OK;
}

static firt_status default_device(firt_device *device) {
  *device = firt_py_current.device;
  if (firt_py_current.has_tensors) return FIRT_OK;
  firt_status status = firt_default_device(device);
  return status == FIRT_OK && *device != FIRT_CPU ? WITH_GIL(ask_for_gpu(device)) : status;
}

bool firt_py_open_tensors(firt_state *state) {
  static const firt_framework torch = {current_stream, default_device, firt_py_bytes_in_use};
  exchange = PyCapsule_GetPointer(firt_py.exchange, "dlpack_exchange_api");
  if (!exchange) return false;
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    PyErr_SetString(PyExc_ImportError, "this PyTorch has another major version of DLPack than firt");
    return false;
  }
  FIRT_EACH_DTYPE(each) {
    if (!(torch_dtypes[each] = PyMapping_GetItemString(firt_py.DTYPES, firt_dtype_name(each)))) return false;
  }
  requires_grad = PyObject_GetAttrString(firt_py.Tensor, "requires_grad");
  if (!requires_grad) return false;
  read_descriptor = (descrgetfunc)PyType_GetSlot(Py_TYPE(requires_grad), Py_tp_descr_get);
  state->framework = &torch;
  firt_set_tensor_maker(make_tensor);
  return true;
}
