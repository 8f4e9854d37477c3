// Reads and checks the tables of any KV form, and gives a batch in one form. The append shares this.
#ifndef FIRT_ATTENTION_TABLES_H
#define FIRT_ATTENTION_TABLES_H

#include "attention/scheduler/update.h"
#include "firt.h"
#include "ops/attention/broadcast.h"
#include "ops/op.h"

// The batches that a plan must take.
typedef struct firt_bounds {
  firt_capacity capacity; // with no field left to default
  int64_t kv_tokens;
  int64_t own_kv_tokens; // as it was given, or a default that the rest does not imply; otherwise 0
  bool limits_mask;      // the same holds of mask_bytes
  bool is_of_prefixes;
  int64_t pages; // entries of firt_batch.pages
  int64_t mask_bytes;
  int64_t spare_rows; // that the capacity lets q have, beyond one for each request
  bool declared;      // the caller gave a capacity, so later batches may be unlike the first
  bool fixed;         // there will be no update
} firt_bounds;

// Tables of any of the four forms, checked and in one form.
typedef struct firt_batch {
  int count;
  firt_request *requests;
  int32_t *pages; // each request's page ids in turn, only those that its length reaches
  int64_t page_count;
  int q_begin, q_end; // rows of q outside these are padding
  int q_len, kv_len;  // as in firt_tables_header
  int64_t kv_reach;   // the pages or tokens that k and v must have
  firt_tensor
      *mask; // bool or u8, of any shape, strides and device, with exactly the batch's entries; or NULL
  const struct firt_param_values *params; // with mods, while the batch is being loaded
} firt_batch;

// How far tables may reach into a tensor, and what messages call that tensor.
typedef struct firt_extent {
  int64_t size;
  const char *name;
} firt_extent;

typedef struct firt_table_limits {
  int page;                  // tokens in a page; 0 if KV is not paged
  firt_window window;        // pages wholly behind it are not looked at
  firt_extent q, kv;         // in rows; in pages or tokens
  const firt_bounds *bounds; // NULL while planning
  bool takes_lists;          // page_lists, which only a plan reads at once
  bool loose_mask;           // it may have more entries than the batch needs
  // While planning, a mask that broadcasts over this many heads is left out of the batch, unless it is flat.
  // With `mask_in_place` it is even then, where both readings agree.
  int mask_heads;
  bool mask_in_place;
  // If set, it points `pages` at memory of its own, in a batch that lacks only its ids.
  firt_status (*place_ids)(void *context, firt_batch *batch);
  void *context;
} firt_table_limits;

// A batch with its memory, which one reading after another reuses. It starts zeroed.
typedef struct firt_owned_batch {
  firt_batch batch;
  firt_bounds needs; // the least that takes this batch
  int32_t *pages;
  size_t request_room, page_room;
} firt_owned_batch;

// The tables in the order of attention/scheduler/update.h, and then the mask.
typedef struct firt_table_list {
  firt_tensor *tensors[FIRT_TABLES + 1];
} firt_table_list;

extern const char *const firt_table_names[FIRT_TABLES + 1];
firt_table_list firt_list_tables(const firt_tables *tables);

// Whether any table says where requests lie.
static inline bool firt_tables_have_requests(const firt_tables *t) {
  return t->qo_indptr || t->kv_indptr || t->kv_indices || t->kv_last_page_len || t->block_table || t->kv_lens;
}

// Without lengths, q and k are one request, whole.
bool firt_tables_have_lengths(const firt_tables *tables);
static inline bool firt_tables_have_row_each(const firt_tables *tables) {
  return firt_tables_have_lengths(tables) && !tables->qo_indptr;
}

// Without qo_indptr each request has one row. Rows beyond all of `requests` then mean that it was forgotten.
firt_status firt_check_spare_rows(firt_extent q, int64_t requests, const char *other_way);

firt_status firt_check_bounds(const firt_bounds *needs, const firt_bounds *bounds);

// The batch borrows the mask of `tables`. After a failure it is fit only to be read into again, or freed.
firt_status firt_read_tables(const firt_tables *tables, const firt_table_limits *limits, firt_stream *stream,
                             firt_owned_batch *owned);
// Checks all that needs no entry read, and fills in the tables and sizes of an update on `device`.
firt_status firt_locate_tables(const firt_tables *tables, const firt_table_limits *limits, firt_device device,
                               firt_update_params *update);

void firt_batch_free(firt_owned_batch *owned);

#endif
