// What the kernels of the indexer's scores share: finding a query's keys in tables that the host may not have
// seen, checking those tables, and writing -inf where there is no key.
//
// PAGE is the tokens in a page, or 0.
#pragma once
#include "attention/scheduler/check_tables.cuh"
#include "common/types.cuh"
#include "indexer/arguments.h"
#include "ptx/copy.cuh"

using Arguments = firt_score_arguments;
constexpr int THREADS = FIRT_SCORE_THREADS;

DEVICE float &score_at(const Arguments &a, int token, int key) {
  return *reinterpret_cast<float *>(a.out.data + token * a.out.token + key * a.out.channel);
}

// Right in a batch of equal lengths.
DEVICE int guess_request(const Arguments &a, int token) { return token / max(a.tokens / a.requests, 1); }

// A request's entries are read one after another, so L2 fetches them all first.
DEVICE void prefetch_tables(const Arguments &a, int token) {
  if (threadIdx.x >= FIRT_Q_START || a.requests == 0) return;
  const firt_table &table = a.tables[threadIdx.x];
  i64 row = guess_request(a, token);
  if (table.data && row < table.count) prefetch_line(table.data + row * table.step);
}

// The last request that starts at or before the token.
DEVICE int request_of(const Arguments &a, int token) {
  const firt_table &starts = a.tables[FIRT_QO_INDPTR];
  if (!starts.data) return token;
  int low = guess_request(a, token);
  if (low < a.requests && (entry_of(starts, low) <= token) & (token < entry_of(starts, low + 1))) return low;
  return bisect(starts, a.requests, token);
}

// The request of a query. A row of q that has none, or whose entries are bad, stands alone and has no keys.
struct Request {
  int q_end, keys = 0;
  i64 first = 0;   // its first token of k or, with pages, entry of kv_indices
  const char *ids; // of its pages
  i64 id_step;

  DEVICE Request(const Arguments &a, int token) : q_end(token + 1) {
    if (!a.has_lengths) q_end = a.tokens, keys = a.kv_size;
    if (!a.has_lengths || a.requests == 0) return;
    Checker checker = {a.tables, PAGE, a.kv_size};
    int index = request_of(a, token);
    i64 begin, queries = checker.queries(index, a.tokens, begin), length = checker.keys(index, first);
    if (checker.fault.cause || token < begin || token >= begin + queries) return;
    q_end = begin + queries;
    keys = length <= a.width && a.kv_size > 0 ? length : 0;
    const firt_table &list = a.tables[FIRT_KV_INDICES], &rows = a.tables[FIRT_BLOCK_TABLE];
    ids = list.data ? list.data + first * list.step : rows.data + index * rows.step;
    id_step = list.data ? list.step : rows.along;
  }

  // How many keys the token sees; it may be negative.
  DEVICE int visible(const Arguments &a, int token) const {
    return a.causal ? keys - (q_end - 1 - token) : keys;
  }

  // The low word of an entry, unchecked, so that nothing waits for the load.
  DEVICE u32 page_of(u32 key) const {
    if constexpr (PAGE) return *reinterpret_cast<const u32 *>(ids + key / PAGE * id_step);
    return 0;
  }

  // A bad page becomes the last one here, and check_tables() reports it.
  DEVICE const char *row_of(const Arguments &a, const firt_score_operand &x, u32 page, u32 key) const {
    if constexpr (PAGE)
      return x.data + min(page, u32(min(a.kv_size - 1, i64(0x7fffffff)))) * x.page + key % PAGE * x.token;
    return x.data + (first + key) * x.token;
  }
};

// The blocks that share a token's keys also share the rest of its row, from `key` on.
DEVICE void hide_rest(const Arguments &a, int token, int key) {
  for (key += blockIdx.x % a.splits * THREADS + threadIdx.x; key < a.width; key += a.splits * THREADS)
    score_at(a, token, key) = -infinity();
}

// All blocks share out a check of every request, and of its pages.
DEVICE void check_tables(const Arguments &a) {
  if (!a.has_lengths || a.requests == 0) return;
  Checker checker = {a.tables, PAGE, a.kv_size};
  int parts = min(max(gridDim.x / a.requests, 1u), 1u << 16); // so that their threads fit an int
#pragma unroll 1
  for (u32 item = blockIdx.x; item < a.requests * parts; item += gridDim.x) {
    int index = item / parts;
    i64 begin, first = 0;
    checker.queries(index, a.tokens, begin);
    i64 keys = checker.keys(index, first);
    if (keys > a.width)
      return report(a.mailbox, "in index_scores, request % has % keys, but out has % columns",
                    i64(index + a.origin), keys, i64(a.width));
#pragma unroll 1
    for (i64 n = item % parts * THREADS + threadIdx.x; PAGE && n * PAGE < keys; n += parts * THREADS)
      checker.page_id(index, first, n);
  }
  if (checker.fault.cause)
    post_error(a.mailbox, [&] { describe_fault(a.mailbox, "in index_scores, ", checker.fault, a.origin); });
}
