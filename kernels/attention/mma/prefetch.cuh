// While the kernel before this one ends, a block asks L2 for its first rows of Q, K and V.
//
// That kernel may be writing the tables. They mostly stay as they were, as in all of a model's layers but the
// first, so the prefetch reads them anyway: past L1, which must not keep them, and checking each index.

template <class T>
DEVICE T peek(const Params &p, const T *at) {
  return p.device_updates ? __ldcg(at) : *at;
}

// A bulk prefetch would go a lane at a time, and take 2 us.
template <int BYTES>
DEVICE void prefetch_row(const char *row) {
#pragma unroll
  for (int byte = 0; byte < BYTES; byte += PANEL) prefetch_line(row + byte);
}

// These two count the rows of all the item's heads.
DEVICE void prefetch_query(const Params &p, const Item &item, int index) {
  if (index >= item.rows * item.heads) return;
  int head = small_quotient(index, item.rows);
  Row row = row_of(p, item, item.first_head + head, index - head * item.rows);
  if (row.token < p.q_tokens && row.head < p.q_heads)
    prefetch_row<KPart::CHANNELS * QFormat::BYTES>(row.in<char>(p.q));
}

DEVICE void prefetch_key(const Params &p, const Item &item, int index) {
  int key = item.first_key + (index >> __ffs(item.heads) - 1),
      head = item.first_head + (index & item.heads - 1);
  if (key >= item.end_key || head * p.group.value >= p.q_heads) return;
  Place place = {0, int(item.kv_begin) + key};
  if (PAGED) {
    int entry = key / p.page;
    place = {peek(p, p.tables + min(item.kv_begin + entry, p.last_word)), key - entry * p.page.value};
  }
  if (u32(PAGED ? place.page : place.token) >= p.kv_size) return;
  prefetch_row<KPart::BYTES>(place.in(p.k, head_of(p.k, head)));
  if (!MLA) prefetch_row<VPart::BYTES>(place.in(p.v, head_of(p.v, head)));
}

// A quarter of an item's rows of K and V, within 64 to 192 KiB. The block's own loads queue behind them,
// which a short item cannot afford.
DEVICE int rows_to_prefetch(const Item &item) {
  constexpr int LEAST = 64 * 1024 / (KPart::BYTES + (MLA ? 0 : VPart::BYTES));
  return max(min(min(item.end_key - item.first_key, 12 * LEAST) * item.heads / 4, 3 * LEAST), LEAST);
}

// A thread takes two rows at most: ptxas would take a load past L1 in a loop for a spin, and all later code
// for divergent.
template <int THREADS>
DEVICE void prefetch_first_item(const Params &p) {
  if (__CUDA_ARCH__ < 900 || LISTS_TILES || !p.read_once) return;
  Item item;
#pragma unroll
  for (int i = 0; i < sizeof item / sizeof(int4); i++)
    reinterpret_cast<int4 *>(&item)[i] = peek(p, reinterpret_cast<const int4 *>(first_item(p)) + i);
  if (PASSES > 1 && item.rows > TILE_Q) return;
  if (Walk::IS_DENSE && p.page_ids == p.tables) {
    int rows = rows_to_prefetch(item);
    if (threadIdx.x < rows) prefetch_key(p, item, threadIdx.x);
    if (THREADS + threadIdx.x < rows) prefetch_key(p, item, THREADS + threadIdx.x);
  }
  prefetch_query(p, item, THREADS - 1 - threadIdx.x);
}
