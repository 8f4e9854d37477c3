// What the bindings share, by the file that defines it.
#ifndef FIRT_BIND_BIND_H
#define FIRT_BIND_BIND_H

#include "bind/options.h"

// register.c

// A function that Lua can call. A list of them ends with {0}.
typedef struct firt_binding {
  const char *key;                  // in its table
  int (*function)(firt_call *call); // gives the number of its results
  int arguments;                    // as for firt_call_begin
  const char *name;                 // in errors, if that is not the key
  firt_option_set options;          // the last argument is read as options, if it takes these or its own
  const char *const *own;           // a firt_own_options
  int variant;                      // tells apart bindings that share a function
} firt_binding;

// The members of a kind of handle, which also gets `free`, __close and __gc. Each may be NULL.
typedef struct firt_class {
  const firt_binding *methods;
  const firt_binding *fields; // called with the handle when their name is read
  const firt_binding *operators;
  int (*describe)(firt_call *call); // __tostring, until the handle is freed
  const firt_binding *element;      // called with the handle and a key that is a number
  const firt_binding *more_methods[2];
} firt_class;

// These run while a module opens. The first sets `bindings` in it.
void firt_register(lua_State *L, const firt_binding *bindings);
void firt_define_class(lua_State *L, firt_lua_kind kind, firt_class members);
// Lets `require` find a module, which `fill` then opens.
void firt_preload(lua_State *L, const char *name, lua_CFunction fill);

// stream.c

// The `stream` option, or else the current stream for work on `device`.
firt_stream *firt_call_stream(firt_call *call, firt_device device);
// The `stream` option, or else the stream that fi.current_stream() gives.
firt_handle *firt_call_any_stream(firt_call *call);
// Does the work of firt_lua_set_stream.
void firt_call_borrow_stream(firt_call *call, firt_stream *stream);
// Pushes the one handle that stands for a stream of the state's framework.
firt_handle *firt_push_framework_stream(firt_call *call, firt_stream *stream);
// Refuses `action` while a capture is open.
void firt_call_outside_capture(firt_call *call, const char *action);
int firt_bind_enclose(firt_call *call); // of fi.native.tuning

// array.c

typedef struct firt_array_form {
  firt_dtype dtype; // 0 is f32 if any value is a float, and else i32
  bool no_booleans; // otherwise they stand for 0 and 1
  bool uneven_rows; // it has two dimensions, and short rows are padded with -1
} firt_array_form;

// One element, in a type that loses nothing of it.
typedef struct firt_element {
  firt_dtype dtype; // FIRT_I64, FIRT_U64 or FIRT_F64
  union {
    int64_t integer;
    double number;
  } value;
} firt_element;

// The value at `index`, which `dtype` must be able to hold.
firt_element firt_arg_element(firt_call *call, int index, const char *name, firt_dtype dtype);
// Fills `shape` from an array of sizes that are `least` or more, and gives their number.
int firt_arg_shape(firt_call *call, int index, int64_t least, int64_t shape[FIRT_MAX_DIMS]);

// The array (or bare value) at `index`, as a dense CPU tensor that lasts until the call ends. It is written
// at once, even inside a capture.
firt_tensor *firt_array_to_tensor(firt_call *call, int index, const char *name, firt_array_form form);
// A tensor as it is, or an array as a tensor on `device` that lasts until the call ends.
firt_tensor *firt_arg_array(firt_call *call, int index, const char *name, firt_array_form form,
                            firt_device device);
firt_tensor *firt_option_array(firt_call *call, firt_option option, firt_array_form form, firt_device device);
// Pushes the values of `tensor`, an argument of the call.
void firt_array_push(firt_call *call, firt_tensor *tensor);

// These two give a dense CPU tensor that lasts until the call ends. The copy is refused inside a capture.
firt_tensor *firt_host_temporary(firt_call *call, firt_dtype dtype, int dims, const int64_t *shape);
firt_tensor *firt_host_copy(firt_call *call, firt_tensor *tensor, firt_dtype dtype);
// Pushes a dense tensor on `device` with the values of `host`, a temporary. Inside a capture too, it has
// them at once.
firt_tensor *firt_push_upload(firt_call *call, firt_tensor *host, firt_device device);
// Pushes a dense copy of `from`, whose layout is `layout` but for the dtype and device that are wanted.
firt_tensor *firt_push_copy(firt_call *call, firt_tensor *from, const firt_layout *layout,
                            firt_stream *stream);

// packed.c: the arrays of lua/fi/internal/packed.lua, and two functions of fi.native

// Pushes the lists of such an array, or gives NULL if the value is none.
const firt_page_list *firt_push_page_lists(firt_call *call, int index, bool has_rows, int64_t *count);
// The raw length of a table, which it first makes a plain array if it is packed.
int64_t firt_unpacked_length(lua_State *L, int index);
int firt_bind_pack(firt_call *call);
int firt_bind_unpack(firt_call *call);

// shapes.c and math.c: the members of tensors that tensor.c does not have

#define FIRT_SELF "the tensor"
#define FIRT_METHOD_OPTIONS (FIRT_ONLY(OUT) | FIRT_ONLY(STREAM))

// One of `dims` dimensions, which Lua counts from 1 or from -1 at the end, as the C API counts it.
int firt_arg_dim(firt_call *call, int index, const char *name, int dims);
// Fills `list` from an array of the same, and gives its length.
int firt_arg_dims(firt_call *call, int index, const char *name, int dims, int list[FIRT_MAX_DIMS]);
// Refuses a table at `index` that names dim, as PyTorch's keywords do.
void firt_refuse_dim_option(firt_call *call, int index);
// Options may come in the place of any optional argument from `first` on. This moves them to `last`, their
// own.
void firt_move_options(firt_call *call, int first, int last);
extern const firt_binding firt_shape_functions[], firt_shape_methods[], firt_tensor_element;
extern const firt_binding firt_math_methods[], firt_math_operators[];

// attention.c: indices, and the tables of a batch. Arrays become CPU tensors that last until the call ends.

firt_tensor *firt_arg_indices(firt_call *call, int index, const char *name);
firt_tensor *firt_option_indices(firt_call *call, firt_option option);
// The options from `qo_indptr` to `mask`.
firt_tables firt_option_tables(firt_call *call);
firt_layer firt_option_layer(firt_call *call, firt_device device); // without params
int firt_bind_comm_attention(firt_call *call);

// json.c and zip.c: functions of fi.native

int firt_bind_decode_json(firt_call *call);
int firt_bind_open_zip(firt_call *call);
int firt_bind_save_zip(firt_call *call);

// Each of these adds the bindings of one file to the module.
void firt_open_handles(lua_State *L);
void firt_open_devices(lua_State *L);
void firt_open_streams(lua_State *L);
void firt_open_tensors(lua_State *L);
void firt_open_math(lua_State *L);
void firt_open_attention(lua_State *L);
void firt_open_ops(lua_State *L);
void firt_open_rope(lua_State *L);
void firt_open_linear(lua_State *L);
void firt_open_comm(lua_State *L);
void firt_open_kernels(lua_State *L);
void firt_open_tuning(lua_State *L);
void firt_open_files(lua_State *L);
void firt_open_cached(lua_State *L);

#endif
