// Storage: memory that remembers the streams that use it, so that it outlives their work.
#include <stdlib.h>

#include "core/device.h"
#include "core/error.h"
#include "core/memory.h"
#include "core/order.h"

static _Atomic int64_t bytes_in_use;
static firt_storage *deferred; // released while a capture was open on their GPU

int64_t firt_bytes_in_use(void) { return bytes_in_use; }

// Uses

static firt_status add_user(firt_storage *storage, firt_stream *stream) {
  firt_user *users = realloc(storage->users, (size_t)(storage->user_count + 1) * sizeof *users);
  if (!users) return firt_out_of_host_memory();
  storage->users = users;
  storage->latest = storage->user_count++;
  users[storage->latest] = (firt_user){.stream = firt_retain(stream)};
  return FIRT_OK;
}

// Or long-lived weights would keep every short-lived stream. Users keep their order, and the first stays.
static void forget_spent_users(firt_storage *storage) {
  int kept = 1, latest = 0;
  for (int i = 1; i < storage->user_count; i++) {
    if (firt_stream_is_spent(storage->users[i].stream)) {
      firt_release(storage->users[i].stream);
      continue;
    }
    if (i == storage->latest) latest = kept;
    storage->users[kept++] = storage->users[i];
  }
  storage->user_count = kept;
  storage->latest = latest;
}

static firt_status change_user(firt_storage *storage, firt_stream *stream) {
  if (storage->serialized)
    FIRT_TRY(firt_stream_follow(storage->users[storage->latest].stream, stream->handle));
  for (int i = 0; i < storage->user_count; i++) {
    if (storage->users[i].stream == stream) {
      storage->latest = i;
      return FIRT_OK;
    }
  }
  FIRT_TRY(firt_stream_follow(storage->users[0].stream, stream->handle));
  forget_spent_users(storage);
  return add_user(storage, stream);
}

firt_status firt_storage_use(firt_storage *storage, firt_stream *stream, bool written) {
  if (storage->users[storage->latest].stream != stream) FIRT_TRY(change_user(storage, stream));
  storage->users[storage->latest].wrote |= written;
  return FIRT_OK;
}

firt_status firt_storage_follow(firt_storage *storage, CUstream waiter) {
  for (int i = 0; i < storage->user_count; i++)
    FIRT_TRY(firt_stream_follow(storage->users[i].stream, waiter));
  return FIRT_OK;
}

// Lifetime

static void discard(firt_storage *storage) {
  for (int i = 0; i < storage->user_count; i++) firt_release(storage->users[i].stream);
  free(storage->users);
  free(storage);
}

// A capture's memory comes from outside its graph: a graph with allocation nodes could not be launched
// again while its results are alive.
static firt_status allocate_outside_capture(firt_storage *storage) {
  CUstream side = firt_side_stream(storage->device);
  FIRT_TRY(firt_gpu_allocate(storage->device, storage->bytes, side, &storage->allocation));
  firt_status status = FIRT_CUDA(cuStreamSynchronize, side);
  if (status != FIRT_OK) firt_gpu_free(storage->device, storage->allocation, storage->bytes, side);
  return status;
}

static firt_status allocate_on_gpu(firt_storage *storage, firt_stream *stream) {
  FIRT_TRY(firt_stream_check(stream, storage->device));
  FIRT_TRY(add_user(storage, stream));
  FIRT_TRY(stream->capture
               ? allocate_outside_capture(storage)
               : firt_gpu_allocate(storage->device, storage->bytes, stream->handle, &storage->allocation));
  storage->data = storage->allocation;
  return FIRT_OK;
}

firt_status firt_storage_create(firt_device device, size_t bytes, firt_stream *stream,
                                firt_storage **storage) {
  firt_storage *made = calloc(1, sizeof *made);
  if (!made) return firt_out_of_host_memory();
  atomic_init(&made->references, 1);
  made->device = device;
  made->bytes = bytes ? bytes : 1; // so that an empty tensor is no special case

  firt_status status;
  if (device == FIRT_CPU)
    status = firt_host_allocate(made->bytes, &made->allocation, &made->data);
  else
    FIRT_ON_DEVICE(status, device, allocate_on_gpu(made, stream));
  if (status != FIRT_OK) {
    discard(made);
    return status;
  }
  bytes_in_use += (int64_t)made->bytes;
  *storage = made;
  return FIRT_OK;
}

// On the stream that allocated it, which can then reuse it at once, however far the host runs ahead. If
// the free cannot be ordered, a leak is the lesser harm.
static void free_on_gpu(firt_storage *storage) {
  CUstream home = storage->users[0].stream->handle;
  firt_scope scope;
  if (firt_device_enter(storage->device, &scope) == FIRT_OK && firt_storage_follow(storage, home) == FIRT_OK)
    firt_gpu_free(storage->device, storage->allocation, storage->bytes, home);
  firt_device_leave(scope);
  discard(storage);
}

static void free_or_defer(firt_storage *storage) {
  if (firt_capture_is_open(storage->device)) {
    storage->next_deferred = deferred;
    deferred = storage;
  } else {
    free_on_gpu(storage);
  }
}

void firt_storage_free_deferred(void) {
  firt_storage *waiting = deferred;
  deferred = NULL;
  while (waiting) {
    firt_storage *storage = waiting;
    waiting = storage->next_deferred;
    free_or_defer(storage);
  }
}

firt_storage *firt_storage_retain(firt_storage *storage) {
  atomic_fetch_add_explicit(&storage->references, 1, memory_order_relaxed);
  return storage;
}

void firt_storage_release(firt_storage *storage) {
  if (!storage || atomic_fetch_sub_explicit(&storage->references, 1, memory_order_acq_rel) != 1) return;
  bytes_in_use -= (int64_t)storage->bytes;
  if (storage->device == FIRT_CPU) {
    firt_host_free(storage->allocation, storage->bytes);
    discard(storage);
    return;
  }
  pthread_mutex_lock(&firt_order_lock);
  free_or_defer(storage);
  pthread_mutex_unlock(&firt_order_lock);
}
