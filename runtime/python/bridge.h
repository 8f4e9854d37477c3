// The bridge between Python and the Lua module: what its files share, from the lowest to the highest.
//
// The process has one Lua state, which one thread at a time enters. That thread holds the GIL while it
// converts values, and not while Lua runs.
#ifndef FIRT_PYTHON_BRIDGE_H
#define FIRT_PYTHON_BRIDGE_H

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>

#include "bind/bind.h"

// state.c

// What firt/_lua.py gives to the bridge, by these names.
// clang-format off
#define FIRT_PY_HOOKS(HOOK)                                                                                  \
  HOOK(Error) HOOK(GradientError) HOOK(arrange) HOOK(class_named) HOOK(simplify)                             \
  HOOK(Tensor) HOOK(Stream) HOOK(DTYPES) HOOK(LSE_BASE) HOOK(exchange) HOOK(is_grad_enabled) HOOK(view)      \
  HOOK(forward_ad) HOOK(check_no_tangent) HOOK(base_of) HOOK(set_base)                                       \
  HOOK(default_gpu) HOOK(current_gpu) HOOK(empty_on_cpu) HOOK(empty_on_current_gpu) HOOK(empty_on_gpu)
// clang-format on

typedef struct firt_py_hooks {
#define FIRT_PY_HOOK(name) PyObject *name;
  FIRT_PY_HOOKS(FIRT_PY_HOOK)
} firt_py_hooks;

extern firt_py_hooks firt_py;
extern lua_State *firt_py_state;

// A Python object that Lua or the library holds.
typedef struct firt_py_loan {
  firt_loan loan;
  PyObject *object;
  firt_layout layout; // of a tensor, as are the next four
  void *data;
  bool is_new;     // the call allocated it
  int64_t bytes;   // if so
  char noted_base; // the lse_base that `object` remembers
  int depth;       // of the call that made the loan
  LIST_ENTRY(firt_py_loan) entry;
  struct firt_py_loan *next_ended;
} firt_py_loan;

// Takes the state, which may nest. It is false, with an exception, if the wait was interrupted.
bool firt_py_enter(void);
// With `collect`, Lua's collector runs even if no loan waits for it.
void firt_py_leave(bool collect);
bool firt_py_is_inside(void);
void firt_py_forget_other_threads(void); // after a fork
// Waits for the call in progress, and ends every other thread at its next one.
bool firt_py_close(void);
bool firt_py_is_closed_to_thread(void);

// NULL, with an exception, if memory is short. The loan has its own reference.
firt_py_loan *firt_py_lend(PyObject *object);
// Gives back to Python what Lua has let go of. It needs the GIL.
void firt_py_settle(void);
// A torch tensor remembers the base of its LSEs, which the library forgets when the loan ends.
char firt_py_base_of(PyObject *tensor);
void firt_py_set_base(PyObject *tensor, char base);
void firt_py_note_base(firt_py_loan *loan);
// Withdraws the kept tensors whose memory torch has moved or freed, as resize_() does.
void firt_py_check_kept(void);
void firt_py_count_bytes(firt_py_loan *loan, int64_t bytes);
int64_t firt_py_bytes_in_use(void);
// Drops a reference in Lua's registry, now or when the state is free; `collect` frees at once what it kept.
void firt_py_drop(int reference, bool collect);

// Sets aside the exception of a hook that must give a status. The call raises it, if it fails with that.
firt_status firt_py_fail(firt_status status);
// Raises a Lua error's text as Python's exception, and gives NULL.
PyObject *firt_py_raise(const char *message);

// tensors.c

bool firt_py_open_tensors(firt_state *state);

// What is known of the innermost call.
typedef struct firt_py_frame {
  bool has_objects; // of Lua's, among its arguments
  bool has_no_tangents;
  bool has_tensors;
  firt_device device; // theirs, which is the default device
  bool is_brief, has_allocated;
  firt_stream *stream; // that torch last gave; a brief call asks only once
  firt_device stream_device;
  bool is_on_current_gpu; // that stream is known to be
  bool reuses_handles;    // for the tensors that are pushed now
  int handles;            // that this call and those around it reuse
} firt_py_frame;
extern firt_py_frame firt_py_current;

// Frees the new tensors that a brief call has left on the stack, which then need no collection.
void firt_py_free_results(firt_call *call);
// Empties the reused handles of the innermost call, and goes back to the one around it.
void firt_py_end_frame(firt_py_frame outer);

// These three give false or NULL, with an exception, if they fail.
bool firt_py_push_tensor(firt_call *call, PyObject *tensor);
bool firt_py_push_stream(firt_call *call, PyObject *stream);
PyObject *firt_py_from_tensor(firt_tensor *tensor);

// values.c

// A Lua value that Python holds.
typedef struct firt_py_value {
  PyObject_HEAD int reference;
  char holds_memory; // so it is collected when it is dropped
  // Of a function
  PyObject *(*call)(PyObject *self, PyObject *const *values, size_t count, PyObject *names);
  PyObject *attributes, *weak_references;
  char is_brief;   // it ends soon, and keeps no handle of a torch tensor, though it may keep a view
  int options_at;  // the first place for the table of keywords, from 0; if negative, `arrange` places it
  int too_many;    // the least number of arguments that is refused, or 0
  PyObject *named; // a set of the parameters that a keyword may name, or NULL
  PyObject *plain_names; // the last keywords that named none
} firt_py_value;

extern PyTypeObject *firt_py_value_type;

void firt_py_open_values(lua_State *L);
// These run under lua_pcall, in a closure of the state, with the GIL. They fail as those above do.
bool firt_py_push(firt_call *call, PyObject *object);
// Fills `places`: `count` values, then nils, and last a table of the tuple `names`, if any, and of the values
// that follow.
bool firt_py_push_arguments(firt_call *call, PyObject *const *values, int count, int places, PyObject *names);
PyObject *firt_py_from_lua(firt_call *call, int index);
// None, one value or a tuple, for the values from `first` to the top.
PyObject *firt_py_from_results(firt_call *call, int first);
// Turns the pending exception into a Lua value, and the Lua error at the top into an exception.
void firt_py_push_exception(lua_State *L);
void firt_py_raise_top(lua_State *L);

#endif
