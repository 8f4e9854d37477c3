// The counted header that starts every handle, so that a graph can keep any of them alive.
#ifndef FIRT_CORE_OBJECT_H
#define FIRT_CORE_OBJECT_H

#include <stdatomic.h>

#include "firt.h"

typedef struct firt_object {
  atomic_int references;
  void (*destroy)(struct firt_object *); // releases what the object owns, but not its own memory
} firt_object;

// A zeroed object of `size` bytes with one reference; NULL, with a message, if memory is short.
void *firt_object_new(size_t size, void (*destroy)(firt_object *));
// Both accept NULL. Retaining returns its argument.
void *firt_retain(void *object);
void firt_release(void *object);

#endif
