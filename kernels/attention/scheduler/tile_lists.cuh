// Lists the tiles of keys in which `mask` and `bias` show anything, before a run, so that attention skips
// the others. The host never sees the lists, and so never waits for them.
//
// The first launch classifies tiles, a warp to each. The second compacts each tile of rows' classes into a
// list, and makes a copy of each item that walks it. A split takes the same share of the list as it had of
// the keys, so the planned balance holds wherever rows see about as much as each other.
// clang-format off
#include "attention/scheduler/tile_lists.h"
#include "attention/common/work.cuh"
#include "attention/common/broadcast.cuh"
#include "attention/common/logits.cuh"
// clang-format on

using Lists = firt_tile_lists_params;
constexpr int WARPS = FIRT_TILE_LISTS_WARPS;
// A class is HIDDEN, or SHOWN with the flags of a list's entry.
constexpr int HIDDEN = 0, SHOWN = 4, UNKNOWN = -1;

// An item's part of the tiles of keys that its rows see.
struct Stretch {
  int first_key, tiles; // of the whole work tile
  int first, end;       // the item's tiles among those
  i64 list;             // the index of the first class, and of the first entry

  DEVICE Stretch(const Lists &l, const Item &item) {
    const firt_request request = {
        item.q_begin, item.q_len, item.kv_len, 0, 0, position_of(l.attention, item)};
    int end_row = item.first_row + item.rows;
    firt_work_tile whole = firt_work_tile_ending_at(&l.scheduler, &request, end_row);
    first_key = whole.first_key, tiles = divide_up(firt_keys(&whole), TILE_KV);
    first = (item.first_key - first_key) / TILE_KV, end = divide_up(item.end_key - first_key, TILE_KV);
    list = firt_list_number(&l.scheduler, item.request, item.q_begin * l.scheduler.group + end_row - 1);
    list = (l.by_head ? list * l.scheduler.kv_heads + item.first_head : list) * l.length;
  }
};

// A tile's class, from what each lane has found.
DEVICE int class_of(bool shows, bool hides, bool has_unseen) {
  return __reduce_or_sync(ALL_LANES,
                          shows * SHOWN | hides * FIRT_TILE_PARTIAL | has_unseen * FIRT_TILE_HAS_UNSEEN);
}

// The class of a tile for one KV head, with FIRT_TILE_HAS_UNSEEN even if it is hidden. It stops reading once
// nothing more can change, which for a random mask or a finite bias is after 16 rows.
DEVICE int classify(const Params &p, const Item &item, int kv_head, int key, bool by_head) {
  int last_row = item.first_row + item.rows - 1, step = by_head ? 1 : p.group.value;
  int rows = by_head ? item.rows : last_row / p.group - item.first_row / p.group + 1;
  Columns real = columns_before(item.kv_len - key - fragment_column()), seen = 0;
  bool hides = false, has_unseen = true;
#pragma unroll 1
  for (int first = 0; first < rows && (has_unseen || (MASK && !hides)); first += 16) {
    TileLogits logits(p, item, kv_head, first, step);
    KeyTile at = {key, true};
    logits.read(p, item, at);
    logits.arrange(p, item, at);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Columns columns = logits.columns_in_range(p, half, key + fragment_column());
      if (MASK) hides |= (columns & ~logits.visible[half]) != 0, columns = logits.visible[half];
#pragma unroll
      for (int bit = 0; BIAS && bit < TILE_KV / 4; bit++)
        if (logits.bias.at(half, column_of_bit(bit)) == -infinity()) columns &= ~(Columns(1) << bit);
      seen |= columns;
    }
#pragma unroll
    for (int distance = 4; distance < WARP; distance *= 2)
      seen |= TILE_KV <= 128 ? __shfl_xor_sync(ALL_LANES, u32(seen), distance)
                             : __shfl_xor_sync(ALL_LANES, seen, distance);
    hides = __any_sync(ALL_LANES, hides), has_unseen = __any_sync(ALL_LANES, (real & ~seen) != 0);
  }
  return class_of(seen != 0, hides, has_unseen);
}

// The same, several times sooner, for the usual tile of a mask: one that all heads share, with aligned rows,
// and which no other rule cuts. A lane takes 16 columns of some rows. It gives UNKNOWN for any other tile.
DEVICE int classify_plain(const Params &p, const Item &item, int key) {
  constexpr int LANES = TILE_KV / VECTOR, ROWS = WARP / LANES, LOADS = 8;
  if (!MASK || BIAS || WARP % LANES) return UNKNOWN;
  Window window(p, item);
  int first = item.first_row / p.group, last = (item.first_row + item.rows - 1) / p.group;
  int start = first_query(p, item);
  const char *tile = row_in(p.mask, item, window.skip, first, 0) + key;
  i64 stride = p.mask.is_flat ? item.kv_len - window.skip : p.mask.query;
  if (p.mask.key != 1 || p.mask.head || (u64(tile) | stride) % VECTOR || key + TILE_KV > item.kv_len ||
      key * KV_STEP < window.first(p, start + last) ||
      (key + TILE_KV - 1) * KV_STEP > window.last(p, start + first))
    return UNKNOWN;

  auto zeros = [](u32 word) { return (word - 0x01010101) & ~word & 0x80808080; }; // not 0 if a byte is
  u32 seen[4] = {}, hides = 0;
  tile += lane_index() % LANES * VECTOR;
#pragma unroll 1
  for (int row = 0; row <= last - first; row += LOADS * ROWS) {
    uint4 vectors[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      vectors[i] = *reinterpret_cast<const uint4 *>(
          tile + min(row + i * ROWS + lane_index() / LANES, last - first) * stride);
#pragma unroll
    for (uint4 v : vectors) {
      seen[0] |= v.x, seen[1] |= v.y, seen[2] |= v.z, seen[3] |= v.w;
      hides |= zeros(v.x) | zeros(v.y) | zeros(v.z) | zeros(v.w);
    }
  }
  u32 shows = 0, unseen = 0;
#pragma unroll
  for (u32 &word : seen) {
#pragma unroll
    for (int distance = LANES; distance < WARP; distance *= 2)
      word |= __shfl_xor_sync(ALL_LANES, word, distance);
    shows |= word, unseen |= zeros(word);
  }
  return class_of(shows != 0, hides != 0, unseen != 0);
}

// One of `warps` warps' part of an item. Heads that share a list divide its tiles.
DEVICE void classify_tiles(const Lists &l, const Item &item, int warp, int warps) {
  const Params &p = l.attention;
  Stretch stretch(l, item);
  int first = stretch.first, end = stretch.end, first_head = item.first_head, heads = item.heads;
  if (!l.by_head) {
    int each = divide_up(stretch.tiles, l.scheduler.kv_heads);
    first = max(first, first_head * each), end = min(end, (first_head + heads) * each);
    first_head = 0, heads = l.scheduler.kv_heads;
  }
  bool by_head = (MASK && p.mask.head) || (BIAS && p.bias.head);
#pragma unroll 1
  for (int tile = first + warp; tile < end; tile += warps) {
    int key = stretch.first_key + tile * TILE_KV, found = classify_plain(p, item, key);
    if (found == UNKNOWN) {
      found = 0;
#pragma unroll 1
      for (int head = first_head; head < first_head + (by_head ? heads : 1); head++)
        found |= classify(p, item, head, key, by_head);
    }
    if (lane_index() == 0) l.classes[stretch.list + tile] = found & SHOWN ? found : HIDDEN;
  }
}

// A bit for each of the 16 tiles from `first` that is shown.
DEVICE u32 shown_tiles(const Lists &l, const Stretch &stretch, int first) {
  const u8 *classes = l.classes + stretch.list + first;
  if (first + VECTOR <= stretch.tiles)
    return append_booleans(0, to_booleans(*reinterpret_cast<const uint4 *>(classes)));
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < VECTOR - 1; i++) bits |= u32(first + i < stretch.tiles && classes[i] != HIDDEN) << i;
  return bits;
}

// One warp's work. The items of heads that share a list may split it differently, so each writes the entries
// that it walks, and those that they have in common get the same values.
DEVICE Item list_tiles(const Lists &l, Item item) {
  Stretch stretch(l, item);
  if (stretch.tiles == 0) return item;
  int count = 0;
  for (int first = lane_index() * VECTOR; first < stretch.tiles; first += WARP * VECTOR)
    count += __popc(shown_tiles(l, stretch, first));
  count = __reduce_add_sync(ALL_LANES, count);
  int begin = i64(stretch.first) * count / stretch.tiles, end = i64(stretch.end) * count / stretch.tiles;

  item.list = l.first_entry + stretch.list;
  u32 *entries = reinterpret_cast<u32 *>(l.attention.tables) + item.list;
  for (int first = lane_index() * VECTOR, before = 0; before < end; first += WARP * VECTOR) {
    u32 shown = shown_tiles(l, stretch, first);
    int through = before + scan_warp(__popc(shown));
    for (int index = through - __popc(shown); shown && index < end; shown &= shown - 1, index++) {
      int tile = first + __ffs(shown) - 1;
      if (index >= begin)
        entries[index] =
            firt_list_entry(stretch.first_key + tile * TILE_KV, l.classes[stretch.list + tile] - SHOWN);
    }
    before = __shfl_sync(ALL_LANES, through, WARP - 1);
  }
  // A merge waits for every split, and items with no keys skip it, so such a split gets a tile past the last
  // key.
  if (begin == end && item.partial >= 0) {
    begin = count, end = count + 1;
    if (lane_index() == 0) entries[count] = firt_list_entry(item.kv_len, 0);
  }
  item.first_key = begin * TILE_KV, item.end_key = end * TILE_KV;
  return item;
}

DEVICE void copy_item(const Lists &l, const Item *item) {
  Item copy = list_tiles(l, *item);
  if (copy.next) copy.next += l.attention.copies;
  if (lane_index() == 0) const_cast<Item *>(item)[l.attention.copies] = copy;
}

// The plan's own copy of a mask changes only at an update, which clears the header. So its lists serve until
// then, or until a run brings another mask. Each launch reads one flag and writes the other, so that none
// races with itself.
DEVICE bool is_up_to_date(const Lists &l, bool is_planned) {
  int *listed = const_cast<int *>(header(l.attention).listed[l.pass]);
  bool is_listed = is_planned && __ldcg(&listed[l.compacts]);
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0)
    listed[!l.compacts] = l.compacts ? is_planned && batch_fits(l.attention) : is_listed;
  return is_listed;
}

// A column of the grid takes the chain of items of one of attention's blocks. Its warps take turns along the
// chain, and those that are to spare share items.
extern "C" __global__ void __launch_bounds__(WARPS *WARP, FIRT_TILE_LISTS_BLOCKS - BIAS)
    tile_lists(const __grid_constant__ Lists l) {
  const Params &p = l.attention;
  // The second launch starts only once the first has waited, so it may follow the chain before it waits
  // itself.
  bool is_planned = !BIAS && p.mask.is_flat;
  if (is_planned || !l.compacts) wait_for_predecessor(), release_successor();
  if (is_up_to_date(l, is_planned)) return;
  const Item *item = planned_item(p);
  bool is_own = firt_pass_takes(&l.scheduler, max(item->q_len * l.scheduler.group, 1));
  if (!is_own || !item->rows || !batch_fits(p)) {
    if (is_own && l.compacts && threadIdx.x == 0) const_cast<Item *>(item)[p.copies] = {};
    return wait_for_predecessor();
  }
  int warp = warp_index() * gridDim.y + blockIdx.y, warps = gridDim.y * WARPS, turns = 0;
  for (const Item *each = item; each && turns < warps; each = next_item(p, *each)) turns++;
  wait_for_predecessor();
  release_successor();
  int turn = warp % turns, sharer = warp / turns, sharers = divide_up(warps - turn, turns);
#pragma unroll 1
  for (int wait = turn; item; item = next_item(p, *item)) {
    if (wait-- > 0) continue;
    wait = turns - 1;
    if (!l.compacts)
      classify_tiles(l, *item, sharer, sharers);
    else if (sharer == 0)
      copy_item(l, item);
  }
}
