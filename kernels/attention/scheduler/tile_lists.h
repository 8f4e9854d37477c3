// What the host tells the kernel that lists the tiles which a run's mask and bias show. C and CUDA include
// this.
#ifndef FIRT_ATTENTION_TILE_LISTS_H
#define FIRT_ATTENTION_TILE_LISTS_H

#include "attention/scheduler/scheduler.h"

// The warps of a block; and the blocks that fill an SM, which with a bias are one fewer.
enum { FIRT_TILE_LISTS_WARPS = 8, FIRT_TILE_LISTS_BLOCKS = 3 };

typedef struct firt_tile_lists_params {
  firt_attention_params attention;
  firt_scheduler scheduler;
  unsigned char *classes; // [lists, length]
  unsigned first_entry;   // in the tables, of the entries: [lists, length]
  int length;             // a multiple of 16
  int by_head;            // each KV head has lists of its own
  int pass;
  int compacts; // this is the second launch
} firt_tile_lists_params;

// A tile of rows has one list, or one for each KV head. Their numbers have gaps, so that no prefix sum is
// needed.
FIRT_SHARED long long firt_list_number(const firt_scheduler *r, long long request, long long last_row) {
  return r->reads_once ? request : request + last_row / r->tile_q;
}

#endif
