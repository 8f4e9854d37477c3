// What the JIT and the ops use of core: handles, dtypes, tensors, and the ways to put work on a stream.
#ifndef FIRT_CORE_CORE_H
#define FIRT_CORE_CORE_H

#include <stdatomic.h>

#include "common/async_error.h"
#include "core/device.h"
#include "core/dtype_table.h"

// Handles (object.c)

typedef enum firt_kind {
  FIRT_TENSOR,
  FIRT_STREAM,
  FIRT_EVENT,
  FIRT_GRAPH,
  FIRT_PLAN,
  FIRT_CASCADE,
  FIRT_USER_KERNEL,
  FIRT_TMA_MAP,
  FIRT_COMM,
  FIRT_KINDS
} firt_kind;

// The counted header that starts every handle, so that a graph can keep any of them alive, and so that a
// handle of the wrong kind, or one that was released, is told from a good one.
typedef struct firt_object {
  firt_kind kind;   // of every object that is ever at this address
  atomic_bool held; // by whoever made it, as a handle
  atomic_int references;
  firt_epoch epoch;                      // set by whoever gives it something on a GPU
  void (*destroy)(struct firt_object *); // releases what the object owns, but not its own memory
  struct firt_object *next_free;
} firt_object;

// A zeroed object whose one reference is its handle; NULL, with a message, if memory is short. All objects
// of a kind have one `size`.
void *firt_object_new(firt_kind kind, size_t size, void (*destroy)(firt_object *));
int64_t firt_object_count(void); // of those that are alive

// References inside the library. Both accept NULL, and retaining returns its argument. What is retained is
// given up by firt_release, never by a public release function, which ends the host's handle.
void *firt_retain(void *object);
void firt_release(void *object);

// Refuses NULL, a handle of another kind, one that was released or lost, and a tensor that was withdrawn.
firt_status firt_check_handle(const char *name, const void *handle, firt_kind kind);

static inline firt_status firt_check_optional(const char *name, const void *handle, firt_kind kind) {
  return handle ? firt_check_handle(name, handle, kind) : FIRT_OK;
}

// The check for calls that have no status. It sets no message, and is true of a withdrawn tensor.
static inline bool firt_is_handle(const void *handle, firt_kind kind) {
  const firt_object *object = handle;
  return object && object->kind == kind && object->held;
}

// The whole of a public release function. It ignores what is no live handle of that kind.
void firt_release_handle(void *handle, firt_kind kind);

// Elements on the CPU, and the names that kernels have for dtypes (dtype.c)

// `index` counts elements from `data`. A store rounds once, to nearest even.
double firt_load(firt_dtype dtype, const void *data, int64_t index);
void firt_store(firt_dtype dtype, void *data, int64_t index, double value);

// One element. Within a dtype the bits are kept; between two the value is rounded once.
void firt_convert_element(firt_dtype to_dtype, void *to, firt_dtype from_dtype, const void *from);

// In CUDA: the argument of Element in kernels/common/types.cuh, and the type that elements are read as.
const char *firt_element_type(firt_dtype dtype);
const char *firt_value_type(firt_dtype dtype);

// f32 for a narrower float, and otherwise `dtype`.
firt_dtype firt_working_dtype(firt_dtype dtype);

// Tensors (tensor.c)

// Far beyond any memory, and small enough that sums of byte offsets cannot overflow.
#define FIRT_MOST_BYTES (INT64_C(1) << 56)

typedef struct firt_storage firt_storage;

struct firt_tensor {
  firt_object object;
  firt_storage *storage;
  char *data; // the first element; the library's own storage is aligned to 256 bytes
  firt_layout layout;
};

typedef struct firt_shape_text {
  char text[24 * FIRT_MAX_DIMS];
} firt_shape_text;

// "[2, 3]", for messages.
firt_shape_text firt_format_shape(int dims, const int64_t *shape);

// Checks a shape and fills in the strides of a dense tensor.
firt_status firt_dense_layout(firt_device device, firt_dtype dtype, int dims, const int64_t *shape,
                              firt_layout *layout);
// A tensor on the storage of `tensor`, from its byte `offset`. The layout is not checked.
firt_status firt_tensor_alias(firt_tensor *tensor, int64_t offset, const firt_layout *layout,
                              firt_tensor **view);

// Refuses a bad handle, read-only memory, and strides by which two indices lead to one element.
firt_status firt_check_writable(const char *name, const firt_tensor *tensor);

bool firt_tensor_is_withdrawn(const firt_tensor *tensor);
bool firt_tensor_is_dense(const firt_tensor *tensor);
// Whether an element of one is an element of the other. Disjoint slices of one tensor do not overlap.
bool firt_tensors_overlap(const firt_tensor *a, const firt_tensor *b);

// Checks the handle and `*dim`, and makes that count from 0 if it counted from -1 at the end.
firt_status firt_check_dim(const firt_tensor *tensor, int *dim);

// `count` elements of `dtype`, from byte `offset` of a dense tensor.
firt_status firt_tensor_reinterpret(firt_tensor *tensor, int64_t offset, firt_dtype dtype, int64_t count,
                                    firt_tensor **view);

// Checks that an op's destination `*result` is writable and has the device, dtype and shape of `wanted`,
// or allocates it.
firt_status firt_tensor_result(const char *name, const firt_layout *wanted, firt_stream *stream,
                               firt_tensor **result);

// From now on each use of this tensor's memory waits for the previous one, whatever their streams, and
// in graph replays too. It is for workspaces.
void firt_tensor_serialize(firt_tensor *tensor);

// Streams (stream.c)

// NULL for a CPU stream.
CUstream firt_stream_handle(const firt_stream *stream);
// Enters the context in which that handle names the stream: its device's, unless it is the default stream of
// a green context. The first is as firt_device_enter, and the second as firt_context_enter. What is to last,
// such as an event, is made outside them.
firt_status firt_stream_enter(const firt_stream *stream, firt_scope *scope);
firt_status firt_stream_enter_context(const firt_stream *stream, firt_scope *scope);

// Evaluates `call`, which gives a status, in that context.
#define FIRT_ON_STREAM(stream, call)                                                                         \
  __extension__({                                                                                            \
    FIRT_SCOPE stream_scope_;                                                                                \
    firt_status stream_entered_ = firt_stream_enter(stream, &stream_scope_);                                 \
    stream_entered_ == FIRT_OK ? (call) : stream_entered_;                                                   \
  })

// Refuses NULL, and a stream of any other device than this GPU.
firt_status firt_stream_check(const firt_stream *stream, firt_device device);

// Whether the stream is being captured; false for NULL. For a stream of the host's it asks the driver, and
// says yes if the driver fails.
bool firt_stream_is_capturing(const firt_stream *stream);
// The same, but a failure of the driver comes back. It is for where a wrong yes would do harm.
firt_status firt_stream_ask_capturing(const firt_stream *stream, bool *capturing);
// The same with no driver call, for an op that has just declared its uses on the stream.
bool firt_stream_was_capturing(const firt_stream *stream);
// Refuses a stream that is being captured with this message, or gives the driver's failure to say.
__attribute__((format(printf, 2, 3))) firt_status firt_refuse_capture(const firt_stream *stream,
                                                                      const char *format, ...);

// Queueing work (queue.c)

// What a write leaves in a tensor, if that is LSEs. Any other write is `true`.
typedef enum firt_lse_base { FIRT_BASE_2 = 2, FIRT_BASE_E } firt_lse_base;
// A write in place that may leave any element as it was, and so does not change what the tensor holds.
enum { FIRT_KEEPS_BASES = FIRT_BASE_E + 1 };

static inline firt_lse_base firt_base_of(bool natural_log) { return natural_log ? FIRT_BASE_E : FIRT_BASE_2; }

typedef struct firt_use {
  firt_tensor *tensor; // NULL is skipped
  int written;         // false, true, a firt_lse_base or FIRT_KEEPS_BASES
} firt_use;

// Declares the GPU tensors that the work queued next will touch, so that their memory outlives it and
// host reads wait for it. It refuses a stream of another device. When nothing changed streams it
// allocates nothing, and its only driver call asks whether the host is capturing a stream that it shares.
firt_status firt_queue_uses(firt_stream *stream, const firt_use *uses, int count);

// Runs a CPU op now or, if `stream` is capturing, at each replay: the graph then keeps a copy of the
// `size` bytes at `arguments`, and a reference to each of `objects` (NULLs are skipped). It is refused in a
// capture of the host's.
typedef firt_status firt_host_op(const void *arguments);
firt_status firt_queue_host_op(firt_stream *stream, firt_host_op *op, const void *arguments, size_t size,
                               void *const *objects, int count);

// These go around each launch that is not captured. `name` lives as long as the process. Unless launches are
// synchronised, the pair costs a few loads and stores.
firt_status firt_launch_begin(firt_stream *stream);
firt_status firt_launch_end(const char *name, firt_stream *stream);

// Notes that the work queued next may write memory that it has not declared.
void firt_note_unknown_writes(const firt_stream *stream);
// Whether it is certain that no kernel which may still run when the next one starts writes the tensor.
bool firt_is_settled(const firt_tensor *tensor, const firt_stream *stream);

static inline void firt_range_leave(const int *marker) {
  (void)marker; // it only has a scope
  firt_range_pop();
}

// Makes the rest of the enclosing block an NVTX range. With no tool attached, each end tests a pointer.
#define FIRT_MARK(name)                                                                                      \
  __attribute__((cleanup(firt_range_leave), unused)) const int marker_ = (firt_range_push(name), 0)

// The bases of LSEs (lse_base.c)

// Memory remembers the base of the LSEs in it. firt_queue_uses() notes a GPU's writes; a CPU op notes each of
// its own, with `written` as in a firt_use, before it is queued. A NULL tensor is skipped.
firt_status firt_note_write(const firt_stream *stream, const firt_tensor *tensor, int written);
// Notes a copy between tensors that lie apart, and are not empty.
firt_status firt_note_copy(const firt_stream *stream, const firt_tensor *to, const firt_tensor *from);
// Notes a gather of rows of `table`.
firt_status firt_note_gather(const firt_stream *stream, const firt_tensor *to, const firt_tensor *table);
// The same, where `to` also keeps elements of those that were noted before.
firt_status firt_note_gather_more(const firt_stream *stream, const firt_tensor *to, const firt_tensor *table);
// Chooses the base for a merge of the LSEs in `a` and `b`, which may be NULL. `*base` is the caller's, or 0
// to follow theirs. A conflict is refused.
firt_status firt_choose_lse_base(const firt_stream *stream, const firt_tensor *a, const firt_tensor *b,
                                 firt_lse_base *base);

// Bad input that a kernel finds (fault.c)

// Each device has a mailbox for the first bad input since it was last emptied. This gives a GPU's, to pass to
// a kernel.
firt_status firt_mailbox(firt_device device, firt_async_error **mailbox);
// Puts this thread's last error in the CPU's, for an op that must behave there as it does on a GPU.
void firt_post_last_error(void);
// Fails with what the mailbox holds, and empties it. Every sync and read ends with this, which costs a load.
firt_status firt_raise_async_error(firt_device device);
// Makes that also ask `check`, for work that fails in other ways. There is one for the process.
void firt_set_device_check(firt_status (*check)(firt_device device));
firt_status firt_refuse_with(const firt_async_error *error);

// Copies (transfer.c). Tensors here are on a GPU, and bytes count from their first element, whatever their
// strides. Each call declares its own uses, and 0 bytes is no work.

// Makes what is queued on `stream` from now on wait for the work that writes the tensor's memory, on any
// stream. Call it before a kernel whose result the host will read. It is refused on a capturing stream, or if
// a capture that is still open wrote the tensor. A CPU tensor is allowed, and never waits.
firt_status firt_tensor_await(firt_tensor *tensor, firt_stream *stream);

// Waits for the work that wrote `from`, and has filled `to` on return. `stream` may be NULL or of any
// device. The read is refused during its capture, and waits for it if the host may have written there.
firt_status firt_download(void *to, firt_tensor *from, size_t bytes, firt_stream *stream);

// Copies in the order of `stream`, of `to`'s GPU, and has read `from` on return. It cannot be captured.
firt_status firt_upload(firt_tensor *to, const void *from, size_t bytes, firt_stream *stream);

// Copies in the order of `stream`, which is of `to`'s GPU. The two must not overlap. Within one GPU it can be
// captured; from another GPU it passes through the host, and cannot.
firt_status firt_transfer(firt_tensor *to, firt_tensor *from, size_t bytes, firt_stream *stream);

// Repeats one element of 1, 2 or 4 bytes over the first `bytes`, with no kernel. It can be captured.
firt_status firt_memset(firt_tensor *to, const void *element, int element_size, size_t bytes,
                        firt_stream *stream);

// Pinned memory on its way to a GPU. It is not handed out again until its copy is done.
typedef struct firt_staging firt_staging;

// Pins more memory when all buffers are in flight, and waits only once that is 64 MiB of one size.
firt_status firt_staging_acquire(firt_device device, size_t bytes, firt_staging **staging);
void *firt_staging_data(firt_staging *staging);
// Queues a copy of the first `bytes` to the start of `to`, and gives the memory back even if that fails.
// On a capturing stream the copy is done at once, outside the graph.
firt_status firt_staging_send(firt_staging *staging, size_t bytes, firt_tensor *to, firt_stream *stream);
void firt_staging_discard(firt_staging *staging);

#endif
