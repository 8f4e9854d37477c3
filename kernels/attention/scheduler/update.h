// What the host tells the kernel that updates a plan from tables on the device. C and CUDA include this.
#ifndef FIRT_ATTENTION_UPDATE_H
#define FIRT_ATTENTION_UPDATE_H

#include "attention/scheduler/scheduler.h"
#include "common/table.h"

enum {
  FIRT_UPDATE_THREADS = 512,
  FIRT_UPDATE_BYTES_PER_BLOCK = 32, // of shared memory, for each block of a pass, and one more
  FIRT_UPDATE_IDS_PER_WARP = 256,   // page ids that a warp has in flight
};

enum {
  FIRT_QO_INDPTR,
  FIRT_KV_INDPTR,
  FIRT_KV_INDICES,
  FIRT_KV_LAST_PAGE_LEN,
  FIRT_BLOCK_TABLE,
  FIRT_KV_LENS,
  FIRT_Q_START,
  FIRT_KV_START,
  FIRT_KV_SKIP,
  FIRT_TABLES
};

#define FIRT_TABLE_NAMES                                                                                     \
  "qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len", "block_table", "kv_lens", "q_start",           \
      "kv_start", "kv_skip"

// Causes of a firt_fault, and what its bound is.
enum {
  FIRT_NO_FAULT,
  FIRT_BELOW,          // the least that the entry may be
  FIRT_ABOVE,          // the most
  FIRT_OVER_Q_LEN,     // the capacity
  FIRT_OVER_KV_LEN,    // likewise
  FIRT_OVER_KV_TOKENS, // likewise; the value is the batch's keys
  FIRT_MASK_TOO_SHORT, // its entries; the value is what the batch needs
  FIRT_MASK_MISSHAPEN, // the request's keys; the value is its queries
  FIRT_TOO_FEW_KEYS,   // the request's new tokens, in an append
};

// What is wrong with an entry of tables on the device.
typedef struct firt_fault {
  long long value, bound, row, column;
  int cause, table;
} firt_fault;

// A request that moves as three vectors.
typedef struct __attribute__((aligned(16))) firt_request_record {
  firt_request request;
} firt_request_record;

typedef struct firt_update_params {
  firt_table tables[FIRT_TABLES];
  int requests, page;
  long long q_rows, kv_size, mask_bytes; // what the tables may reach; no mask is -1
  firt_mask_shape mask_shape;
  long long starts[3]; // q_start, kv_start and kv_skip, where they are constants and not tables
  int has_q_start;
  int shares_lengths; // the header needs its q_len and kv_len
  int origin;         // the number that messages give to a table's first entry
  int q_len, kv_len;  // the capacity
  long long kv_tokens;
  int packs; // the requests could pass kv_tokens, so keys are counted, and page ids lie end to end
  firt_scheduler scheduler[2];
  firt_scheduler streaming[2]; // the same, for a batch that reads its keys once
  int passes, sms;
  firt_tables_header *header;
  int pages, ranges, positions; // the index of the first of each; the last is 0 without q_start and kv_skip
  int pages_each;               // the room for a request's page ids, unless they are packed
  int first_slots[2],
      first_merges[2]; // where each pass's items start, after the blocks' first, and its merges
  // Scratch: the first two have an entry for each pass and request, and the third one for each item.
  firt_request_record *records;
  long long *tilings, *lengths;
  firt_async_error *mailbox;
} firt_update_params;

#endif
