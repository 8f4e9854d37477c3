// The memory of a graph's temporaries: its reuse within a capture, and the pools by which graphs share it.
//
// A temporary is storage that the captured work writes before it reads. One that finds no room gets a block,
// as any storage does. Once its last tensor is released, later temporaries become parts of that block, on
// streams that come after all its uses. A kernel that starts early writes nothing until it has waited for its
// predecessor, so that order is enough for programmatic dependent launches too.
//
// Which temporaries are the graph's results is known only at the end. A part that is still held then moves to
// a block of its own, to which the graph copies it. So a pool's blocks hold nothing between replays: each
// capture may use all of them, and its graph only has to take turns with the others.
#include <stdlib.h>

#include "core/internal.h"

enum { ALIGNMENT = 256 };

// A stretch of a block. Those of one block are neighbours in the list, by rising address.
typedef struct firt_stretch {
  struct firt_stretch *next;
  firt_storage *block;
  size_t begin, end;
  const firt_temporary *tenant; // the last in this capture, or NULL
} firt_stretch;

// Order within a capture

static firt_status note_moment(firt_moments *moments, firt_moment moment) {
  for (int i = 0; i < moments->count; i++) {
    firt_moment *each = &moments->items[i];
    if (each->stream != moment.stream || each->waiter != moment.waiter) continue;
    if (moment.step > each->step) each->step = moment.step;
    return FIRT_OK;
  }
  firt_moment *items = realloc(moments->items, (size_t)(moments->count + 1) * sizeof *items);
  if (!items) return firt_out_of_host_memory();
  moments->items = items;
  items[moments->count++] = moment;
  return FIRT_OK;
}

firt_status firt_reuse_note_wait(firt_reuse *reuse, firt_moment awaited) {
  return note_moment(&reuse->waits, awaited);
}

firt_status firt_temporary_use(firt_temporary *temporary, const firt_reuse *reuse,
                               const firt_stream *stream) {
  if (reuse == temporary->reuse)
    return note_moment(&temporary->uses, (firt_moment){.stream = stream, .step = reuse->step});
  temporary->is_kept = true;
  return FIRT_OK;
}

// Only direct waits count. To miss a longer chain costs memory, and nothing else.
static bool comes_after(const firt_reuse *reuse, const firt_stream *stream, const firt_moment *use) {
  bool after = use->stream == stream;
  for (int i = 0; !after && i < reuse->waits.count; i++) {
    const firt_moment *wait = &reuse->waits.items[i];
    after = wait->waiter == stream && wait->stream == use->stream && wait->step >= use->step;
  }
  return after;
}

const firt_stream *firt_temporary_maker_ahead(const firt_temporary *temporary, const firt_stream *stream) {
  if (!temporary->storage->whole || temporary->reuse != &stream->capture->reuse) return NULL;
  for (int i = 0; i < temporary->uses.count; i++)
    if (temporary->uses.items[i].stream == stream) return NULL;
  return comes_after(temporary->reuse, stream, &temporary->birth) ? NULL : temporary->birth.stream;
}

// A temporary's tensors

firt_status firt_temporary_add_view(firt_tensor *view) {
  FIRT_LOCK(firt_order_lock);
  firt_temporary *temporary = view->storage->temporary;
  if (!temporary) return FIRT_OK;
  firt_tensor **views = (firt_tensor **)realloc((void *)temporary->views,
                                                (size_t)(temporary->view_count + 1) * sizeof(firt_tensor *));
  if (!views) return firt_out_of_host_memory();
  if (temporary->view_count == 0) temporary->reuse->held += (int64_t)view->storage->bytes;
  temporary->views = views;
  views[temporary->view_count++] = view;
  return FIRT_OK;
}

void firt_temporary_remove_view(const firt_tensor *view) {
  FIRT_LOCK(firt_order_lock);
  firt_temporary *temporary = view->storage->temporary;
  for (int i = 0; temporary && i < temporary->view_count; i++) {
    if (temporary->views[i] != view) continue;
    temporary->views[i] = temporary->views[--temporary->view_count];
    if (temporary->view_count == 0) temporary->reuse->held -= (int64_t)view->storage->bytes;
  }
}

static bool is_held(const firt_temporary *temporary) {
  return temporary->view_count > 0 || temporary->is_kept;
}

// Whether anything but this capture's work and the tensors themselves may know the address. A plan or a
// tensor map does while it has a reference beside the handle's.
static bool is_pinned(const firt_temporary *temporary) {
  const firt_storage *storage = temporary->storage;
  bool pinned = temporary->is_kept || storage->exposed || storage->serialized || storage->user_count > 1;
  for (int i = 0; i < temporary->view_count; i++)
    pinned |= temporary->views[i]->object.references > (int)temporary->views[i]->object.held;
  return pinned;
}

static bool is_spent(const firt_temporary *temporary) { return !is_held(temporary) && !is_pinned(temporary); }

// Finding room

static bool is_free(const firt_reuse *reuse, const firt_stretch *stretch, const firt_stream *stream) {
  const firt_temporary *tenant = stretch->tenant;
  bool usable = !tenant || is_spent(tenant);
  for (int i = 0; tenant && usable && i < tenant->uses.count; i++)
    usable = comes_after(reuse, stream, &tenant->uses.items[i]);
  return usable;
}

// The start of the smallest run of free stretches that has `bytes`, or NULL.
static firt_stretch *best_fit(const firt_reuse *reuse, size_t bytes, const firt_stream *stream) {
  firt_stretch *best = NULL;
  size_t least = SIZE_MAX;
  for (firt_stretch *each = reuse->stretches; each && least != bytes; each = each->next) {
    if (!is_free(reuse, each, stream)) continue;
    firt_stretch *first = each;
    while (each->next && each->next->block == first->block && is_free(reuse, each->next, stream))
      each = each->next;
    size_t room = each->end - first->begin;
    if (room < bytes || room >= least) continue;
    best = first;
    least = room;
  }
  return best;
}

// Gives the start of a run to `tenant`. Earlier tenants are forgotten, since what comes after this one comes
// after them too. It takes over `spare`.
static void occupy(firt_stretch *first, const firt_temporary *tenant, firt_stretch *spare) {
  size_t end = first->begin + (tenant->storage->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  if (end > first->block->bytes) end = first->block->bytes;
  while (first->end < end) {
    firt_stretch *next = first->next;
    *first = (firt_stretch){next->next, first->block, first->begin, next->end, next->tenant};
    free(next);
  }
  if (first->end > end) {
    *spare = (firt_stretch){first->next, first->block, end, first->end, first->tenant};
    first->next = spare;
  } else {
    free(spare);
  }
  first->end = end;
  first->tenant = tenant;
}

static void add_block(firt_reuse *reuse, firt_storage *block, const firt_temporary *tenant,
                      firt_stretch *stretch) {
  *stretch = (firt_stretch){reuse->stretches, block, 0, block->bytes, tenant};
  reuse->stretches = stretch;
}

// Making temporaries

static firt_status make_part(firt_graph *capture, const firt_stretch *room, size_t bytes, firt_stream *stream,
                             firt_storage **part) {
  firt_storage *block = room->block;
  if (!firt_graph_uses_find(&capture->uses, block)) { // so it is the pool's, and replays must take turns
    FIRT_TRY(firt_graph_uses_add(&capture->uses, (firt_graph_use){block, true, .latest = stream}));
    block->serialized = true;
  }
  *part = firt_storage_new(block->device, bytes);
  if (!*part) return FIRT_OUT_OF_MEMORY;
  (*part)->whole = block;
  (*part)->data = block->data + room->begin;
  return firt_storage_set_producer(*part, stream);
}

static firt_status fill_in(firt_temporary *made, firt_stretch *spare, size_t bytes, firt_stream *stream) {
  FIRT_LOCK(firt_order_lock);
  firt_graph *capture = stream->capture;
  firt_reuse *reuse = made->reuse = &capture->reuse;
  made->birth = (firt_moment){.stream = stream, .step = reuse->step};
  FIRT_TRY(firt_temporary_use(made, reuse, stream));
  firt_stretch *room = best_fit(reuse, bytes, stream);
  if (room) {
    FIRT_TRY(make_part(capture, room, bytes, stream, &made->storage));
  } else {
    pthread_mutex_unlock(&firt_order_lock);
    firt_status status = firt_storage_create(stream->device, bytes, stream, &made->storage);
    pthread_mutex_lock(&firt_order_lock);
    FIRT_TRY(status);
  }
  FIRT_TRY(firt_graph_uses_add(&capture->uses, (firt_graph_use){made->storage, true, .latest = stream}));
  if (room)
    occupy(room, made, spare);
  else
    add_block(reuse, made->storage, made, spare);
  made->storage->temporary = made;
  made->next = reuse->temporaries;
  reuse->temporaries = made;
  return FIRT_OK;
}

static void free_temporary(firt_temporary *temporary) {
  free(temporary->uses.items);
  free((void *)temporary->views);
  free(temporary);
}

firt_status firt_temporary_create(size_t bytes, firt_stream *stream, firt_storage **storage) {
  firt_temporary *made = calloc(1, sizeof *made);
  if (!made) return firt_out_of_host_memory();
  firt_stretch *spare = malloc(sizeof *spare);
  firt_status status = spare ? fill_in(made, spare, bytes, stream) : firt_out_of_host_memory();
  if (status == FIRT_OK) {
    *storage = made->storage;
    return FIRT_OK;
  }
  firt_storage_release(made->storage);
  free_temporary(made);
  free(spare);
  return status;
}

int64_t firt_capture_bytes_held(const firt_stream *stream) {
  FIRT_LOCK(firt_order_lock);
  const firt_graph *capture = firt_is_handle(stream, FIRT_STREAM) ? stream->capture : NULL;
  return capture ? capture->reuse.held : 0;
}

// The end of a capture

static firt_status move_out(firt_temporary *part) {
  firt_storage *storage = part->storage;
  FIRT_TRY(firt_storage_take_block(storage));
  FIRT_LOCK(firt_order_lock);
  for (int i = 0; i < part->view_count; i++)
    part->views[i]->data = (char *)storage->block.data + (part->views[i]->data - storage->data);
  storage->data = storage->block.data;
  storage->whole = NULL;
  return FIRT_OK;
}

static void release_block(void *block) { firt_storage_release(block); }

// The part keeps its block, which no other graph then gets. It cannot stay in one that another has already.
static firt_status stay(firt_storage *part) {
  FIRT_LOCK(firt_order_lock);
  part->release = release_block;
  part->release_context = firt_storage_retain(part->whole);
  part->freed_when_idle = true;
  firt_temporary *first_tenant = part->whole->temporary;
  if (first_tenant) first_tenant->is_kept = true;
  part->withdrawn = !first_tenant;
  return first_tenant ? FIRT_OK : FIRT_BAD_ARGUMENT;
}

firt_status firt_temporary_settle(firt_temporary *temporary) {
  firt_storage *storage = temporary->storage;
  if (!storage->whole || !FIRT_LOCKED(firt_order_lock, is_held(temporary))) return FIRT_OK;
  if (!FIRT_LOCKED(firt_order_lock, is_pinned(temporary))) {
    firt_status status = move_out(temporary);
    if (status != FIRT_OK) stay(storage);
    return status;
  }
  if (stay(storage) == FIRT_OK) return FIRT_OK;
  return firt_refuse("a result that is still held must leave the pool's memory, but a plan, a tensor map, "
                     "another stream or the host was given its address during the capture; make that tensor "
                     "before the capture, or leave out pool");
}

firt_status firt_reuse_give_blocks(const firt_reuse *reuse) {
  for (const firt_temporary *each = reuse->temporaries; each; each = each->next)
    if (!each->storage->whole && is_spent(each))
      FIRT_TRY(firt_graph_uses_add(&reuse->pool->blocks, (firt_graph_use){.storage = each->storage}));
  return FIRT_OK;
}

// Lifetime

static firt_status join_pool(firt_reuse *reuse, firt_graph_pool *pool) {
  FIRT_LOCK(firt_order_lock);
  reuse->pool = pool;
  pool->references++;
  for (int i = 0; i < pool->blocks.count; i++) {
    firt_stretch *stretch = malloc(sizeof *stretch);
    if (!stretch) return firt_out_of_host_memory();
    add_block(reuse, pool->blocks.items[i].storage, NULL, stretch);
  }
  return FIRT_OK;
}

firt_status firt_reuse_begin(firt_reuse *reuse, firt_graph_pool *pool) {
  if (!pool) {
    pool = calloc(1, sizeof *pool);
    if (!pool) return firt_out_of_host_memory();
    pthread_mutex_init(&pool->replay_lock, NULL);
  }
  return join_pool(reuse, pool);
}

void firt_reuse_end(firt_reuse *reuse) {
  for (firt_temporary *each = reuse->temporaries, *next; each; each = next) {
    next = each->next;
    each->storage->temporary = NULL;
    free_temporary(each);
  }
  for (firt_stretch *each = reuse->stretches, *next; each; each = next) {
    next = each->next;
    free(each);
  }
  free(reuse->waits.items);
  *reuse = (firt_reuse){.pool = reuse->pool};
}

void firt_graph_pool_release(firt_graph_pool *pool) {
  if (!pool || --pool->references > 0) return;
  firt_graph_uses_release(&pool->blocks);
  pthread_mutex_destroy(&pool->replay_lock);
  free(pool);
}
