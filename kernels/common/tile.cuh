// How tensor cores lay out a tile: a result in a warp's registers, and an operand in shared memory.
#pragma once
#include "common/warp.cuh"

// A warp's 16 rows by 8N columns: [n][2 * half + i] is column 8n + fragment_column() + i of
// fragment_row(half). mma.sync and wgmma both give their results so.
template <int N>
using Fragment = float[N][4];

DEVICE int fragment_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int fragment_column() { return lane_index() % 4 * 2; }

// Here and below, `column` leaves out the thread's fragment_column().
template <int N>
DEVICE float entry(const Fragment<N> &S, int half, int column) {
  return S[column / 8][2 * half + column % 2];
}

// Calls visit(element, half, column).
template <int N, class Visit>
DEVICE void for_each(Fragment<N> &S, Visit visit) {
#pragma unroll
  for (int n = 0; n < N; n++)
#pragma unroll
    for (int e = 0; e < 4; e++) visit(S[n][e], e / 2, 8 * n + e % 2);
}

// An operand is a run of panels, each 128 bytes of every row. The 16-byte chunks of a panel's row are
// permuted by its number, so that a column of chunks covers all banks. TMA and wgmma know this as the
// 128-byte swizzle.
template <int ROWS, class Index = int>
DEVICE int tile_offset(int row, int chunk) {
  return Index(chunk) / 8 * (ROWS * 128) + Index(row) * 128 + ((chunk ^ row) & 7) * 16;
}
