// The counted header that starts every handle, so that a graph can keep any of them alive, and so that a
// handle of the wrong kind, or one that was released, is told from a good one.
#ifndef FIRT_CORE_OBJECT_H
#define FIRT_CORE_OBJECT_H

#include <stdatomic.h>

#include "core/epoch.h"

typedef enum firt_kind {
  FIRT_TENSOR,
  FIRT_STREAM,
  FIRT_EVENT,
  FIRT_GRAPH,
  FIRT_PLAN,
  FIRT_USER_KERNEL,
  FIRT_TMA_MAP,
  FIRT_KINDS
} firt_kind;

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

// For calls that have no status. It sets no message, and is true of a withdrawn tensor.
static inline bool firt_is_handle(const void *handle, firt_kind kind) {
  const firt_object *object = handle;
  return object && object->kind == kind && object->held;
}

// Makes a handle stale. It is true once, and the caller then owns the handle's reference.
bool firt_end_handle(void *handle, firt_kind kind);
// The whole of a public release function. It ignores what is no live handle of that kind.
void firt_release_handle(void *handle, firt_kind kind);

#endif
