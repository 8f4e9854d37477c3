// Lists the tiles of keys in which `mask` and `bias` show anything, before each run, so that attention skips
// the others. The host never sees the lists, and so never waits for them.
//
// The first launch classifies tiles, a warp to each. The second compacts each tile of rows' classes into a
// list, and makes a copy of each item that walks it. A split takes the same share of the list as it had of
// the keys, so the planned balance holds wherever rows see about as much as each other.
#include "attention/common/logits.cuh"
#include "attention/scheduler/tile_lists.h"

using Lists = firt_tile_lists_params;
constexpr int WARPS = FIRT_TILE_LISTS_WARPS;
constexpr int HIDDEN = 0, SHOWN = 4; // a class is one of these, the second with the flags of a list's entry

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

// The class of a tile for one KV head, with FIRT_TILE_HAS_UNSEEN even if it is hidden. It stops reading once
// nothing more can change, which for a random mask or a finite bias is after 16 rows.
DEVICE int classify(const Params &p, const Item &item, int kv_head, int key, bool by_head) {
  int last_row = item.first_row + item.rows - 1, step = by_head ? 1 : p.group.value;
  int rows = by_head ? item.rows : last_row / p.group - item.first_row / p.group + 1;
  Columns real = columns_before(item.kv_len - key - fragment_column()), seen = 0;
  bool hides = false, has_unseen = true;
#pragma unroll 1
  for (int first = 0; first < rows && (has_unseen || (MASK && !hides)); first += 16) {
    Logits logits(p, item, kv_head, first, step);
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
  return __any_sync(ALL_LANES, seen != 0) * SHOWN | hides * FIRT_TILE_PARTIAL |
         has_unseen * FIRT_TILE_HAS_UNSEEN;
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
    int found = 0;
#pragma unroll 1
    for (int head = first_head; head < first_head + (by_head ? heads : 1); head++)
      found |= classify(p, item, head, stretch.first_key + tile * TILE_KV, by_head);
    if (lane_index() == 0) l.classes[stretch.list + tile] = found & SHOWN ? found : HIDDEN;
  }
}

// A bit for each of the 16 tiles from `first` that is shown.
DEVICE u32 shown_tiles(const Lists &l, const Stretch &stretch, int first) {
  if (first >= stretch.tiles) return 0;
  u32 bits =
      append_booleans(0, to_booleans(*reinterpret_cast<const uint4 *>(l.classes + stretch.list + first)));
  return bits & ((1 << min(stretch.tiles - first, VECTOR)) - 1);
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
  if (copy.next) copy.next += l.copies;
  if (lane_index() == 0) const_cast<Item *>(item)[l.copies] = copy;
}

// A column of the grid takes the chain of items of one of attention's blocks. Its warps take turns along the
// chain, and those that are to spare share items.
extern "C" __global__ void __launch_bounds__(WARPS *WARP, FIRT_TILE_LISTS_BLOCKS - BIAS)
    tile_lists(const __grid_constant__ Lists l) {
  const Params &p = l.attention;
  wait_for_predecessor();
  release_successor();
  const Item *item = first_item(p);
  if (!item->rows || !batch_fits(p)) {
    if (l.compacts && threadIdx.x == 0) const_cast<Item *>(item)[l.copies] = {};
    return;
  }
  int warp = warp_index() * gridDim.y + blockIdx.y, warps = gridDim.y * WARPS, turns = 0;
  for (const Item *each = item; each && turns < warps; each = next_item(p, *each)) turns++;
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
