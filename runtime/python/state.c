// The one Lua state: who may enter it, and how long it holds Python's objects.
//
// Only Lua's collector knows whether a script has kept an argument. So its call ends with a minor
// collection, which looks at little but what the call made, and with a full one if a loan outlives that.
#include <pthread.h>
#include <stdatomic.h>

#include "python/bridge.h"

enum { POLL_NANOSECONDS = 50000000, SECOND = 1000000000, LEAST_HEAP_KIB = 1024 };

// A call frees its temporaries as it ends, so only a script that allocates more than this needs pacing.
#define UNCOUNTED_BYTES ((int64_t)512 << 20)

firt_py_hooks firt_py;
lua_State *firt_py_state;

// Errors

static PyObject *set_aside, *set_aside_text;

firt_status firt_py_fail(firt_status status) {
  PyObject *type, *traceback;
  Py_CLEAR(set_aside);
  Py_CLEAR(set_aside_text);
  PyErr_Fetch(&type, &set_aside, &traceback);
  PyErr_NormalizeException(&type, &set_aside, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  set_aside_text = PyUnicode_FromFormat("%.400S", set_aside);
  const char *text = set_aside_text ? PyUnicode_AsUTF8AndSize(set_aside_text, NULL) : NULL;
  firt_set_last_error(text ? text : "Python raised an exception");
  PyErr_Clear();
  return status;
}

// A line of the embedded files means nothing to a Python programmer.
static const char *without_place(const char *message) {
  const char *end = strncmp(message, "fi/", 3) == 0 ? strstr(message, ": ") : NULL;
  return end ? end + 2 : message;
}

PyObject *firt_py_raise(const char *message) {
  message = without_place(message);
  PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
  if (text && set_aside_text && PyUnicode_Contains(text, set_aside_text) == 1)
    PyErr_SetObject((PyObject *)Py_TYPE(set_aside), set_aside);
  else if (text)
    PyErr_SetObject(firt_py.Error, text);
  Py_XDECREF(text);
  return NULL;
}

// Loans

static int depth;                       // of the calls in progress, which are all on the owner's thread
static LIST_HEAD(, firt_py_loan) fresh; // that those calls made, the newest first
static LIST_HEAD(, firt_py_loan) kept;
static _Atomic(firt_py_loan *) ended; // a stack, since any thread may release a tensor
static _Atomic int64_t allocated;
static firt_py_loan *unused[16]; // for the next call
static size_t unused_count;

static void end_loan(firt_loan *base) {
  firt_py_loan *loan = (firt_py_loan *)base;
  if (loan->bytes) allocated -= loan->bytes;
  loan->next_ended = ended;
  while (!atomic_compare_exchange_weak(&ended, &loan->next_ended, loan)) continue;
}

firt_py_loan *firt_py_lend(PyObject *object) {
  firt_py_loan *loan = unused_count ? unused[--unused_count] : PyMem_Malloc(sizeof *loan);
  if (!loan) return (firt_py_loan *)PyErr_NoMemory();
  // Clearing the whole struct shows in the time of a call.
  loan->loan = (firt_loan){sizeof loan->loan, .release = end_loan};
  loan->object = Py_NewRef(object);
  loan->layout.dtype = 0;
  loan->bytes = 0;
  loan->noted_base = 0;
  loan->depth = depth;
  LIST_INSERT_HEAD(&fresh, loan, entry);
  return loan;
}

void firt_py_count_bytes(firt_py_loan *loan, int64_t bytes) {
  loan->bytes = bytes;
  allocated += bytes;
}

int64_t firt_py_bytes_in_use(void) { return allocated > UNCOUNTED_BYTES ? allocated - UNCOUNTED_BYTES : 0; }

// firt/_torch.py keeps the marks. Until there are natural LSEs, all are False and need no call of Python.
static bool has_natural_lses;

char firt_py_base_of(PyObject *tensor) {
  if (!has_natural_lses) {
    PyObject *attributes = PyObject_GenericGetDict(tensor, NULL); // a failed look-up would build an exception
    bool is_marked = attributes && PyDict_GetItem(attributes, firt_py.LSE_BASE) == Py_False;
    if (!attributes) PyErr_Clear();
    Py_XDECREF(attributes);
    return is_marked ? '2' : 0;
  }
  PyObject *answer = PyObject_CallFunctionObjArgs(firt_py.base_of, tensor, NULL);
  const char *text = answer ? PyUnicode_AsUTF8AndSize(answer, NULL) : NULL;
  char base = (char)(text ? *text : '?');
  if (!text) PyErr_Clear();
  Py_XDECREF(answer);
  return base;
}

void firt_py_set_base(PyObject *tensor, char base) {
  has_natural_lses |= base && base != '2';
  if (has_natural_lses)
    Py_XDECREF(PyObject_CallFunction(firt_py.set_base, "Os", tensor, (char[]){base, '\0'}));
  else
    PyObject_SetAttr(tensor, firt_py.LSE_BASE, base ? Py_False : NULL);
  PyErr_Clear();
}

void firt_py_note_base(firt_py_loan *loan) {
  if (loan->loan.lse_base != loan->noted_base) firt_py_set_base(loan->object, loan->loan.lse_base);
  loan->noted_base = loan->loan.lse_base;
}

// Dropping an object can run Python code that calls in again, so each loan first leaves both lists.
void firt_py_settle(void) {
  for (firt_py_loan *next = NULL; next || ended;) {
    firt_py_loan *loan = next ? next : atomic_exchange(&ended, NULL);
    next = loan->next_ended;
    LIST_REMOVE(loan, entry);
    firt_py_note_base(loan);
    Py_DECREF(loan->object);
    if (unused_count < sizeof unused / sizeof *unused)
      unused[unused_count++] = loan;
    else
      PyMem_Free(loan);
  }
}

// An alias holds the memory even if the tensor is later given other data, as Module.to() does.
static void keep(firt_py_loan *loan) {
  LIST_REMOVE(loan, entry);
  LIST_INSERT_HEAD(&kept, loan, entry);
  loan->loan.is_kept = true;
  if (!loan->layout.dtype) return;
  firt_py_note_base(loan);
  PyObject *lent = loan->object, *alias = PyObject_CallMethod(lent, "detach", NULL);
  if (alias) {
    loan->object = alias;
    if (loan->noted_base) firt_py_set_base(alias, loan->noted_base);
    Py_DECREF(lent);
  }
  PyErr_Clear();
}

void firt_py_check_kept(void) {
  static PyObject *data_ptr;
  for (firt_py_loan *loan = LIST_FIRST(&kept); loan; loan = LIST_NEXT(loan, entry)) {
    if (!loan->layout.dtype || !loan->data || loan->loan.is_withdrawn) continue;
    if (!data_ptr) data_ptr = PyUnicode_InternFromString("data_ptr");
    PyObject *address = PyObject_CallMethodObjArgs(loan->object, data_ptr, NULL);
    loan->loan.is_withdrawn = !address || PyLong_AsVoidPtr(address) != loan->data;
    if (!address) PyErr_Clear();
    Py_XDECREF(address);
  }
}

static bool has_fresh_loan(void) { return !LIST_EMPTY(&fresh) && LIST_FIRST(&fresh)->depth >= depth; }

// Collections

static int *dropped, dropped_count; // references that wait for the state; the GIL guards them
static bool must_collect;

static void collect_all(void) {
  must_collect = false;
  lua_gc(firt_py_state, LUA_GCCOLLECT);
  firt_bytes_in_use(); // which frees what was waiting for a stream or a graph
}

// Lua starts no major collection while it is stepped by hand.
static void collect_if_heap_doubled(void) {
  static int limit = LEAST_HEAP_KIB;
  int size = lua_gc(firt_py_state, LUA_GCCOUNT);
  if (size > limit) collect_all();
  if (size > limit || size < limit / 4) limit = LEAST_HEAP_KIB + 2 * lua_gc(firt_py_state, LUA_GCCOUNT);
}

static void end_call(bool collect) {
  firt_py_settle();
  if (collect || has_fresh_loan()) {
    lua_gc(firt_py_state, LUA_GCSTEP, 0);
    collect_if_heap_doubled();
    firt_py_settle();
  }
  must_collect |= has_fresh_loan();
  do {
    while (dropped_count > 0 && lua_checkstack(firt_py_state, 2))
      luaL_unref(firt_py_state, LUA_REGISTRYINDEX, dropped[--dropped_count]);
    if (must_collect) collect_all();
    firt_py_settle();
  } while (must_collect);
  while (has_fresh_loan()) keep(LIST_FIRST(&fresh));
  Py_CLEAR(set_aside);
  Py_CLEAR(set_aside_text);
}

// Entering

// A thread waits for `lock` while it holds `turn`, so one that calls in a loop cannot get ahead of it.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, turn = PTHREAD_MUTEX_INITIALIZER;
static pthread_t owner, closer; // the GIL guards these, and all below
static int waiting;
static bool is_closed, has_company; // the latter once a second thread has called

bool firt_py_is_inside(void) { return depth > 0 && pthread_equal(owner, pthread_self()); }

bool firt_py_is_closed_to_thread(void) { return is_closed && !pthread_equal(closer, pthread_self()); }

void firt_py_forget_other_threads(void) {
  pthread_mutex_init(&turn, NULL);
  waiting = 0;
}

static bool lock_now(void) { return waiting == 0 && pthread_mutex_trylock(&lock) == 0; }

static bool lock_soon(void) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += (deadline.tv_nsec + POLL_NANOSECONDS) / SECOND;
  deadline.tv_nsec = (deadline.tv_nsec + POLL_NANOSECONDS) % SECOND;
  waiting++;
  PyThreadState *thread = PyEval_SaveThread();
  bool has_turn = pthread_mutex_timedlock(&turn, &deadline) == 0;
  bool locked = has_turn && pthread_mutex_timedlock(&lock, &deadline) == 0;
  if (has_turn) pthread_mutex_unlock(&turn);
  PyEval_RestoreThread(thread);
  waiting--;
  return locked;
}

static bool take_lock(void) {
  bool locked = lock_now();
  while (!locked && !firt_py_is_closed_to_thread()) {
    locked = lock_soon();
    if (!locked && PyErr_CheckSignals() < 0) return false;
  }
  if (!firt_py_is_closed_to_thread()) return true;
  if (locked) pthread_mutex_unlock(&lock);
  PyErr_SetNone(PyExc_SystemExit); // which ends a thread quietly
  return false;
}

bool firt_py_enter(void) {
  if (!firt_py_is_inside() && !take_lock()) return false;
  has_company |= owner && !pthread_equal(owner, pthread_self());
  owner = pthread_self();
  depth++;
  return true;
}

void firt_py_leave(bool collect) {
  PyObject *type = NULL, *exception, *traceback;
  if (PyErr_Occurred()) PyErr_Fetch(&type, &exception, &traceback);
  end_call(collect);
  if (type) PyErr_Restore(type, exception, traceback);
  if (--depth == 0) pthread_mutex_unlock(&lock);
}

// exit() would destroy the compiler and the driver under a daemon thread that is still in a call. Such a
// thread also gets time to drop its results, since torch aborts if Python ends a thread that is doing so.
bool firt_py_close(void) {
  closer = pthread_self();
  is_closed = true;
  if (!firt_py_enter()) return false;
  firt_py_leave(false);
  PyThreadState *thread = PyEval_SaveThread();
  if (has_company) nanosleep(&(struct timespec){.tv_nsec = 2L * POLL_NANOSECONDS}, NULL);
  PyEval_RestoreThread(thread);
  return true;
}

void firt_py_drop(int reference, bool collect) {
  int *longer = PyMem_Realloc(dropped, (size_t)(dropped_count + 1) * sizeof *dropped);
  if (!longer) return;
  dropped = longer;
  if (reference != LUA_NOREF) dropped[dropped_count++] = reference;
  must_collect |= collect;
  if (!collect || !lock_now()) return; // the end of a call does it
  owner = pthread_self();
  depth++;
  firt_py_leave(false);
}
