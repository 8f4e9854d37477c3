// What the host tells the kernel that evaluates mask_mod for a plan. C and CUDA include this.
#ifndef FIRT_ATTENTION_BLOCK_MASK_H
#define FIRT_ATTENTION_BLOCK_MASK_H

#include "attention/scheduler/scheduler.h"

enum { FIRT_BLOCK_MASK_THREADS = 256 };

typedef struct firt_block_mask_params {
  firt_item *tiles;               // each one's end_key becomes the keys of the tiles that it keeps
  const firt_position *positions; // of each one's request
  int *tables;
  const firt_mod_value *planned;
  const char *mask; // the flat one, or null
  firt_async_error *mailbox;
  firt_window window;
  int group, tile_kv;
  int by_head; // the mod depends on the head
} firt_block_mask_params;

#endif
