// Reads lists of indices, and finds where an append puts a token. The host has not seen these entries, so
// each is checked before anything is reached through it.
#pragma once

#include "attention/scheduler/check_tables.cuh"
#include "layers/arguments.h"

DEVICE bool is_below(i64 index, i64 count) { return u64(index) < u64(count); }

constexpr i64 NO_PAGE = -1, BAD_PAGE = -2;

struct Place {
  i64 page; // negative if the token is skipped
  i64 offset, position;
  i64 keys; // of its request
};

DEVICE Place nowhere(i64 why = NO_PAGE) { return {why, 0, FIRT_NO_POSITION, 0}; }

DEVICE Place place_by_slot(const firt_paging &paging, i64 token) {
  i64 slot = entry_of(paging.slots, token);
  if (slot < 0) return nowhere();
  i64 page = firt_divide(slot, &paging.page);
  return {page, slot - page * paging.page.value, FIRT_NO_POSITION, 0};
}

DEVICE int request_of(const firt_paging &paging, i64 token) {
  return bisect(paging.tables[FIRT_QO_INDPTR], paging.requests, token);
}

// A request's page ids, in either form.
struct Pages {
  i64 keys; // 0 if its entries are bad
  i64 first, count;

  DEVICE Pages(const firt_paging &paging, int request) {
    const firt_table *tables = paging.tables;
    if (tables[FIRT_BLOCK_TABLE].data) {
      keys = entry_of(tables[FIRT_KV_LENS], request);
      first = request, count = tables[FIRT_BLOCK_TABLE].width;
      return;
    }
    first = entry_of(tables[FIRT_KV_INDPTR], request);
    i64 end = entry_of(tables[FIRT_KV_INDPTR], request + 1);
    bool has_lengths = tables[FIRT_KV_LENS].data;
    i64 last_keys = has_lengths ? 1 : entry_of(tables[FIRT_KV_LAST_PAGE_LEN], request);
    bool is_sound = first >= 0 && first < end && end <= tables[FIRT_KV_INDICES].count && last_keys > 0 &&
                    last_keys <= paging.page.value;
    count = is_sound ? end - first : 0;
    keys = !is_sound     ? 0
           : has_lengths ? entry_of(tables[FIRT_KV_LENS], request)
                         : (count - 1) * paging.page.value + last_keys;
  }

  DEVICE i64 id(const firt_paging &paging, i64 index) const {
    if (keys > count * paging.page.value) return BAD_PAGE;
    return paging.tables[FIRT_BLOCK_TABLE].data ? entry_of(paging.tables[FIRT_BLOCK_TABLE], first, index)
                                                : entry_of(paging.tables[FIRT_KV_INDICES], first + index);
  }
};

// A search of qo_indptr sees few of its entries, so the tokens share out a check of them all.
DEVICE bool is_rising(const firt_table &qo_indptr, i64 token, i64 tokens) {
  bool rises = true;
#pragma unroll 1
  for (i64 i = token; i < qo_indptr.count - 1; i += tokens) {
    i64 begin = entry_of(qo_indptr, i), end = entry_of(qo_indptr, i + 1);
    rises &= begin >= 0 && begin <= end && end <= tokens;
  }
  return rises;
}

DEVICE Place place_by_tables(const firt_paging &paging, i64 token, i64 tokens) {
  const firt_table &qo_indptr = paging.tables[FIRT_QO_INDPTR];
  i64 request = qo_indptr.data ? request_of(paging, token) : token, begin = token, end = token + 1;
  if (request >= paging.requests) return nowhere();
  if (qo_indptr.data) begin = entry_of(qo_indptr, request), end = entry_of(qo_indptr, request + 1);
  Pages pages(paging, int(request));
  if (token < begin || token >= end) return nowhere();
  if (begin < 0 || end > tokens || pages.keys < end - begin) return nowhere(BAD_PAGE);
  i64 position = pages.keys - (end - token), index = firt_divide(position, &paging.page);
  i64 id = pages.id(paging, index);
  return {id < 0 ? BAD_PAGE : id, position - index * paging.page.value, position, pages.keys};
}

DEVICE Place place_in_cache(const firt_paging &paging, i64 token, i64 tokens) {
  Place place = paging.slots.data ? place_by_slot(paging, token) : place_by_tables(paging, token, tokens);
  if (place.page >= paging.pages) place.page = BAD_PAGE;
  return place;
}

// The search above is short of registers, so only this second look keeps what a message needs.
DEVICE void report_bad_entry(const firt_paging &paging, const Place &place, i64 token, i64 tokens) {
  if (LIKELY(place.page != BAD_PAGE && is_rising(paging.tables[FIRT_QO_INDPTR], token, tokens))) return;
  i64 page = paging.page.value, begin, first = 0;
  if (paging.slots.data)
    return report(paging.mailbox,
                  "in append_kv, slots[%] is %, but k_cache has % pages of % (slots count from 0)",
                  token + paging.origin, entry_of(paging.slots, token), paging.pages, page);
  Checker checker = {paging.tables, page, paging.pages};
#pragma unroll 1
  for (i64 i = token; i < paging.requests; i += tokens) checker.queries(i, tokens, begin);
  int request = checker.has(FIRT_QO_INDPTR) ? request_of(paging, token) : token;
  i64 new_tokens = checker.queries(request, tokens, begin), keys = checker.keys(request, first);
  if (keys < new_tokens)
    checker.refuse(FIRT_TOO_FEW_KEYS, checker.lengths_table(), request, keys, new_tokens);
  checker.page_id(request, first,
                  firt_divide(max(keys - (begin + new_tokens - token), i64(0)), &paging.page));
  post_error(paging.mailbox,
             [&] { describe_fault(paging.mailbox, "in append_kv, ", checker.fault, paging.origin); });
}
