// What the launches of a chunked prefill pass to each other, and the sizes that the host needs.
#pragma once

#include "common/tensor_map.h"
#include "linear/arguments.h"

enum {
  FIRT_LIST_THREADS = 1024,
  FIRT_SCAN_THREADS = 256,
  FIRT_SCAN_SLICE = 64, // the channels of v that a warpgroup takes
};

typedef struct firt_chunk {
  int begin, length;
} firt_chunk;

typedef struct firt_long_request {
  int begin, length, from, to; // as in a Request
  int first_chunk;
} firt_long_request;

typedef struct firt_chunk_counts {
  int requests, chunks;
} firt_chunk_counts;

typedef struct firt_chunked_arguments {
  firt_delta_arguments delta;
  firt_chunk_counts most;
  int *count; // of the requests
  firt_long_request *requests;
  firt_chunk *chunks; // those to spare have no length
  char *records;      // [chunks, v_heads] of what prepare.cuh leaves for scan.cuh
  char *unit_keys;    // dense, if normalize.cuh writes them
  int sms;
} firt_chunked_arguments;

typedef struct firt_scan_arguments {
  firt_chunked_arguments chunked;
  bool has_maps;
  firt_tensor_map q_map, k_map, v_map; // [head, token, channel]
} firt_scan_arguments;

// Sizes in bytes. A triangle keeps a lower triangular matrix's squares of 32 x 32 that are not all zeros.
#define FIRT_TILE_BYTES(chunk, dim) (2 * (chunk) * (dim))
#define FIRT_TRIANGLE_BYTES(chunk) ((chunk) * ((chunk) + 32))
#define FIRT_FACTOR_BYTES(chunk, dim, by_channel) (8 * (chunk) + ((by_channel) ? 4 * (dim) : 128))
#define FIRT_RECORD_BYTES(chunk, dim, by_channel)                                                            \
  (((by_channel) ? 3 * FIRT_TILE_BYTES(chunk, dim) : FIRT_TRIANGLE_BYTES(chunk)) +                           \
   FIRT_TRIANGLE_BYTES(chunk) + FIRT_FACTOR_BYTES(chunk, dim, by_channel))
#define FIRT_STAGE_BYTES(chunk, dim, by_channel)                                                             \
  ((2 * FIRT_TILE_BYTES(chunk, FIRT_SCAN_SLICE + ((by_channel) ? 0 : (dim))) +                               \
    FIRT_RECORD_BYTES(chunk, dim, by_channel) + 1023) /                                                      \
   1024 * 1024)
#define FIRT_STAGING_BYTES(chunk)                                                                            \
  (2 * FIRT_TILE_BYTES(chunk, FIRT_SCAN_SLICE) + 32) // of out, with the barriers
// The tiles of K and Q, or the triangles that take their place, and any tile of logs.
#define FIRT_PREPARE_BYTES(chunk, dim, by_channel, heads)                                                    \
  (FIRT_LARGER(2 * FIRT_TILE_BYTES(chunk, dim), (4 * (heads) + (by_channel)) * FIRT_TRIANGLE_BYTES(chunk)) + \
   (by_channel)*FIRT_TILE_BYTES(chunk, dim))
#define FIRT_LARGER(a, b) ((a) > (b) ? (a) : (b))
