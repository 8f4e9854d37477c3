// A list or a matrix of i32 or i64 indices in device memory.
#pragma once

enum { FIRT_POSITION_ROWS = 3 }; // of M-RoPE: time, height and width

typedef struct firt_table {
  const char *data;      // null if it was not given
  long long step, along; // bytes between rows, and between a block table's columns
  long long count, width;
  int wide; // i64
} firt_table;

#ifdef __CUDACC__
#include "ptx/base.cuh"

DEVICE i64 entry_of(const firt_table &table, i64 row, i64 column = 0) {
  const char *at = table.data + row * table.step + column * table.along;
  return table.wide ? *reinterpret_cast<const i64 *>(at) : *reinterpret_cast<const int *>(at);
}

// The last of `count` requests that starts at or before the token, or else the first.
DEVICE int bisect(const firt_table &indptr, int count, i64 token) {
  int low = 0;
#pragma unroll 1
  for (; count > 1; count -= count / 2)
    if (entry_of(indptr, low + count / 2) <= token) low += count / 2;
  return low;
}
#endif
