#include "core/object.h"

#include <stdlib.h>

#include "core/error.h"

void *firt_object_new(size_t size, void (*destroy)(firt_object *)) {
  firt_object *object = calloc(1, size);
  if (!object) {
    firt_set_error("out of host memory");
    return NULL;
  }
  atomic_init(&object->references, 1);
  object->destroy = destroy;
  return object;
}

void *firt_retain(void *object) {
  firt_object *header = object;
  if (header) atomic_fetch_add_explicit(&header->references, 1, memory_order_relaxed);
  return object;
}

void firt_release(void *object) {
  firt_object *header = object;
  if (!header || atomic_fetch_sub_explicit(&header->references, 1, memory_order_acq_rel) != 1) return;
  if (header->destroy) header->destroy(header);
  free(header);
}
