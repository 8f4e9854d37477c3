// Finding requests in tables that the host may not have seen, and checking those tables.
#pragma once

#include "linear/arguments.h"
#include "ptx/copy.cuh"

using Request = firt_linear_request;

// It reports nothing: check_tables() does. Every warp of a decode comes here, so plain tables have a path on
// which the compiler knows their form.
DEVICE Request request_at(const firt_linear_tables &t, int index) {
  if (!t.is_plain) return firt_read_request(&t, index);
  firt_linear_tables plain = t;
  plain.qo_indptr = {t.qo_indptr.data, sizeof(int)};
  plain.state_indices = {t.state_indices.data, sizeof(int)};
  plain.accepted = {};
  plain.columns = 1;
  return firt_read_request(&plain, index);
}

DEVICE int position_in(const Request &request, int token) {
  return request.runs && u32(token - request.begin) < request.length ? token - request.begin : -1;
}

// Whether qo_indptr never falls. The lanes of a warp share the work.
DEVICE bool is_sorted(const firt_linear_tables &t) {
  bool falls = false;
#pragma unroll 1
  for (int index = threadIdx.x % WARP; index < t.requests; index += WARP)
    falls |= entry_of(t.qo_indptr, index) > entry_of(t.qo_indptr, index + 1);
  return !__any_sync(ALL_LANES, falls);
}

// A token's place in its request; -1 if no request that runs has it, and 0 if it is past the tensors. A whole
// warp calls this. A bad entry can mislead the bisection, so a miss in such a table tries every request.
DEVICE int position_of(const firt_linear_tables &t, int token) {
  int position = token < t.tokens ? -1 : 0;
  if (position < 0 && t.requests > 0) {
    int index = t.qo_indptr.data ? bisect(t.qo_indptr, t.requests, token) : token / t.each;
    position = position_in(request_at(t, index), token);
  }
  if (!t.qo_indptr.data || __all_sync(ALL_LANES, position >= 0) || is_sorted(t)) return position;
#pragma unroll 1
  for (int index = 0; position < 0 && index < t.requests; index++)
    position = position_in(firt_read_request(&t, index), token);
  return position;
}

// For hints to L2 while the kernel before this one runs. It has L2 fetch the request's entries, and gives its
// likely slot, or -1. The load bypasses L1, where a stale entry could outlast the wait.
DEVICE int guess_slot(const firt_linear_tables &t, int index) {
  if (t.qo_indptr.data) prefetch_line(t.qo_indptr.data + index * t.qo_indptr.step);
  if (t.has_state.data) prefetch_line(t.has_state.data + index * t.has_state.step);
  const firt_table &slots = t.state_indices;
  int slot = slots.data ? __ldcg(reinterpret_cast<const int *>(slots.data + index * slots.step)) : index;
  return slot < t.slots ? slot : -1;
}

// One block checks the whole batch. A bitmap finds a slot that is used twice, for a range of slots at a time.
DEVICE void check_tables(const firt_linear_tables &t, const char *call) {
  constexpr int WORDS = 512, RANGE = 32 * WORDS;
  __shared__ u32 used[WORDS];
  firt_linear_fault fault = FIRT_GOOD_REQUEST;
  int at = 0, pool = t.state_indices.data ? t.slots : 0;
  i64 culprit = 0;
#pragma unroll 1
  for (int low = 0; low < max(pool, 1); low += RANGE) {
#pragma unroll 1
    for (int word = threadIdx.x; word < WORDS; word += blockDim.x) used[word] = 0;
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < t.requests && !fault; index += blockDim.x) {
      Request request = request_at(t, index);
      at = index, fault = request.fault, culprit = request.culprit;
#pragma unroll 1
      for (int column = 0; pool && column < t.columns; column++) {
        int slot = firt_slot_in_use(&t, index, &request, column);
        u32 bit = 1u << (slot & 31);
        if (u32(slot - low) < RANGE && atomicOr(&used[(slot - low) / 32], bit) & bit)
          fault = FIRT_SHARED_SLOT, culprit = slot;
      }
    }
    __syncthreads();
  }
  if (fault)
    post_error(t.mailbox, [&] {
      describe(t.mailbox, call, firt_describe_request(&t, at, fault, culprit, t.mailbox->numbers));
    });
}
