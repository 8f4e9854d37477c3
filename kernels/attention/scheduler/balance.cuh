// The tile scheduler on the device: one block makes the items of one pass.
//
// The host's way, a work tile at a time to the emptiest block, is serial. Here prefill's work tiles are dealt
// a round at a time, the longest to the emptiest blocks. Those that would overload a block, and all of
// decode's, are then laid end to end by a prefix sum, and that line is cut to fit the room that the blocks
// have left. Time is counted in keys of one head.
#pragma once
#include "attention/scheduler/request.cuh"

DEVICE int row_tiles(const firt_scheduler &scheduler, const firt_request &request) {
  if (scheduler.gathers) return request.q_len * firt_tiles_of_query(&scheduler);
  return firt_quotient(firt_rows_in_pass(&scheduler, &request) + scheduler.tile_q - 1, scheduler.tile_q);
}

DEVICE firt_work_tile row_tile(const firt_scheduler &scheduler, const firt_request &request, int from_last) {
  int queries = request.q_len;
  if (scheduler.gathers) {
    int each = firt_tiles_of_query(&scheduler), later = firt_quotient(from_last, each);
    queries -= later, from_last -= later * each;
  }
  return firt_work_tile_ending_at(&scheduler, &request,
                                  max(queries * scheduler.group - from_last * scheduler.tile_q, 1));
}

// The mean firt_weight of a request's work tiles, from three that are evenly spread among them. It is exact
// where their keys grow steadily, as under a causal mask.
DEVICE int mean_weight(const firt_scheduler &scheduler, const firt_request &request, int tiles) {
  int samples = min(tiles, 3);
  u32 sum = 0;
#pragma unroll 1
  for (int i = 0; i < samples; i++) {
    firt_work_tile tile = row_tile(scheduler, request, tiles > 3 ? (2 * i + 1) * tiles / 6 : i);
    sum += firt_weight(&scheduler, &tile);
  }
  return samples == 3 ? sum / 3 : samples == 2 ? sum / 2 : sum;
}

// A block's static shared memory. Scratch that fits here is spared the round trips to L2.
struct Shared {
  static constexpr int REQUESTS = 256, TILES = 1024;
  firt_request_record requests[REQUESTS];
  int2 tilings[REQUESTS];
  i64 lengths[TILES];
  struct Totals {
    i64 weights[2], length;
    float longest;
    int extra_items, merges, partials;
  } totals;
};

struct Balancer {
  const Update &u;
  Shared &shared;
  const int pass;
  const firt_scheduler &scheduler = u.scheduler[pass];
  Shared::Totals &totals = shared.totals;
  // For each request: itself; and its tiles of rows with their mean weight, and later its first work tile
  // with the heads of each.
  firt_request_record *const kept = u.records + pass * u.requests; // for the next update too
  firt_request_record *const records = u.requests <= Shared::REQUESTS ? shared.requests : kept;
  int2 *const tilings = u.requests <= Shared::REQUESTS
                            ? shared.tilings
                            : reinterpret_cast<int2 *>(u.tilings) + pass * u.requests;
  firt_item *const items = reinterpret_cast<firt_item *>(u.header + 1);
  const int first_slot = u.first_slots[pass]; // work tile i becomes the item after so many
  const int all_blocks = u.sms * scheduler.blocks_per_sm;

  // For each block: its load, the last and first items that it was dealt, and its first on the line. `open`
  // lists the blocks that the line passes through, and `ends` where their parts of it end.
  i64 *const ends = reinterpret_cast<i64 *>(shared_memory()), *const times = ends + all_blocks + 1;
  int *const last_dealt = reinterpret_cast<int *>(times + all_blocks);
  int *const first_dealt = last_dealt + all_blocks, *const first_cut = first_dealt + all_blocks;
  int *const open = first_cut + all_blocks;
  static_assert(2 * sizeof(i64) + 4 * sizeof(int) == FIRT_UPDATE_BYTES_PER_BLOCK, "the host gives this much");

  const firt_scheduler *costs;   // of each pass, in this batch
  i64 *lengths;                  // of each work tile, or 0 once it is dealt
  int blocks, count, open_count; // of this pass; work tiles
  int item_keys, least;          // an item's fixed cost; the shortest split
  float keys_per_ns, share;      // of the time, for each block
  float stretch = 0; // each block's part of the line, if nothing was dealt; `open` and `ends` are then unused

  DEVICE int full_rows() const {
    return costs[pass].reads_once || scheduler.gathers ? min(scheduler.group, scheduler.tile_q)
                                                       : scheduler.tile_q;
  }
  DEVICE float slack() const {
    return firt_slack_ns(costs + pass, full_rows(), share / keys_per_ns) * keys_per_ns;
  }

  // Returns whether there is work to do. Bad tables leave none, since the checkers refuse them and nobody
  // then reads the items. Nor does a batch that the items already hold, as it is for all of a model's layers
  // but the first.
  DEVICE bool record_requests() {
    int &balanced = u.header->balanced[pass];
    bool is_new = balanced != u.requests + 1, is_bad = false;
#pragma unroll 1
    for (int i = threadIdx.x; i < u.requests; i += THREADS) {
      firt_request_record before = is_new ? firt_request_record{} : kept[i];
      Request request(u, i);
      is_bad |= request.checker.fault.cause;
      is_new |= !request.is_like(before.request);
      if (records != kept) records[i] = {request};
      if (is_new) kept[i] = {request};
    }
    if (!__syncthreads_or(is_new | is_bad)) return false;
    is_bad = __syncthreads_or(is_bad);
    if (u.packs) is_bad |= sum_of(u.requests, [&](int i) { return records[i].request.kv_len; }) > u.kv_tokens;
    if (threadIdx.x == 0) balanced = is_bad ? 0 : u.requests + 1;
    return !is_bad;
  }

  DEVICE void weigh_requests() {
    if (threadIdx.x == 0) totals = {};
    for (int block = threadIdx.x; block < all_blocks; block += THREADS)
      times[block] = last_dealt[block] = first_dealt[block] = first_cut[block] = 0;
    i64 weights[2] = {};
    bool rereads = false;
#pragma unroll 1
    for (int i = threadIdx.x; i < u.requests; i += THREADS) {
      const firt_request_record record = records[i];
#pragma unroll 1
      for (int each = 0; each < u.passes; each++) {
        int tiles = row_tiles(u.scheduler[each], record.request);
        int mean = mean_weight(u.scheduler[each], record.request, tiles);
        i64 weight = i64(mean) * tiles * scheduler.kv_heads;
        if (each == pass) tilings[i] = {tiles, mean};
        rereads |= tiles > 1;
        weights[0] += each ? 0 : weight, weights[1] += each ? weight : 0;
      }
    }
    costs = __syncthreads_or(rereads) ? u.scheduler : u.streaming;
    add_to(totals.weights[0], weights[0]);
    if (u.passes > 1) add_to(totals.weights[1], weights[1]);
    if (u.packs && u.page)
      scan(
          u.requests, [&](int i) { return firt_pages_of(&records[i].request, u.page); },
          [&](int i, i64 before) { records[i].request.kv_begin = u.pages + before; });
    if (u.mask_bytes >= 0)
      scan(
          u.requests, [&](int i) { return firt_mask_entries(&records[i].request); },
          [&](int i, i64 before) { records[i].request.mask_begin = before; });
    __syncthreads();
  }

  // Makes an item of each work tile, in the order of requests, then KV heads, then tiles from the last.
  DEVICE void list_work_tiles() {
    keys_per_ns = 1 / firt_key_ns(costs + pass, blocks);
    item_keys = max(int(FIRT_ITEM_NS * keys_per_ns), 1);
    least = max(int(firt_least_split(&scheduler, full_rows())), scheduler.tile_kv);
    share = float(totals.weights[pass]) / blocks;
    i64 most_keys = firt_most_for_heads(share, slack()), length = 0, longest = 0;
    int heads;
    auto tiles_of = [&](int i) {
      int2 tiling = tilings[i];
      heads = firt_heads_at_once(&scheduler, tiling.y - scheduler.item_keys, most_keys);
      return tiling.x * firt_quotient(scheduler.kv_heads, heads);
    };
    count = scan(u.requests, tiles_of, [&](int i, int before) { tilings[i] = {before, heads}; });
    lengths = count <= Shared::TILES ? shared.lengths : u.lengths + first_slot;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += THREADS) {
      int index = last_where(u.requests, [&](int request) { return tilings[request].x <= i; });
      const firt_request_record record = records[index];
      int tiles = row_tiles(scheduler, record.request), within = i - tilings[index].x;
      int head_group = firt_quotient(within, tiles);
      firt_work_tile tile = row_tile(scheduler, record.request, within - head_group * tiles);
      tile.request = index, tile.heads = tilings[index].y, tile.first_head = head_group * tile.heads;
      i64 own = item_keys + i64(firt_whole_tiles(&scheduler, firt_keys(&tile))) * tile.heads;
      items[first_slot + i] = firt_take_split(&record.request, &tile, firt_keys(&tile));
      lengths[i] = own, length += own, longest = max(longest, own);
    }
    add_to(totals.length, length);
    raise_to(totals.longest, longest);
    __syncthreads();
    share = float(totals.length) / blocks;
  }

  // Very many brief work tiles balance well on the line, and would take many rounds.
  DEVICE bool should_deal() const {
    return !costs[pass].reads_once && !scheduler.splits && !scheduler.invariant &&
           (count <= THREADS || totals.length >= i64(4) * item_keys * count);
  }

  struct Card {
    i64 length;
    int tile;
  };

  // A stable counting sort of a section of work tiles, a thread each, from the longest. Those of nearly one
  // length keep their order, so that tiles of one head run together and share its keys through L2.
  DEVICE void sort_section(int first, int size, Card *cards) const {
    constexpr int GRADES = THREADS / WARPS;
    __shared__ int starts[THREADS]; // for each grade and warp
    __shared__ float longest;
    Card own = {threadIdx.x < size ? lengths[first + threadIdx.x] : 0, first + int(threadIdx.x)};
    starts[threadIdx.x] = 0;
    if (threadIdx.x == 0) longest = 0;
    __syncthreads();
    raise_to(longest, own.length);
    __syncthreads();
    int grade = min(int(GRADES * (1 - __fdividef(own.length, longest))), GRADES - 1);
    u32 alike = __match_any_sync(ALL_LANES, grade), rank = __popc(alike & ((1u << lane_index()) - 1));
    int &start = starts[grade * WARPS + threadIdx.x / WARP];
    if (rank == 0) start = __popc(alike);
    __syncthreads();
    starts[threadIdx.x] = scan_block(starts[threadIdx.x]).x;
    __syncthreads();
    cards[start + rank] = own; // threads past the section come last
    __syncthreads();
  }

  // The emptiest blocks take a card each, but for those so far ahead that the very emptiest could take two.
  // Returns how many cards were used. One that would pass `most` is left for the line.
  DEVICE int deal_round(const Card *cards, int size, i64 most) const {
    constexpr int LANES = 2, BLOCK_BITS = 11;  // lanes that rank one block
    int *keys = reinterpret_cast<int *>(ends); // a block's load as a float, with its number in the last bits
    for (int block = threadIdx.x; block < blocks + 3; block += THREADS)
      keys[block] =
          block < blocks ? __float_as_int(times[block]) >> BLOCK_BITS << BLOCK_BITS | block : 0x7f000000;
    __syncthreads();
    int lowest = 0x7f000000, used = 0;
    for (int block = lane_index(); block < blocks; block += WARP) lowest = min(lowest, keys[block]);
    float reach = __int_as_float(__reduce_min_sync(ALL_LANES, lowest)) + float(cards[0].length);
#pragma unroll 1
    for (int first = 0; first < blocks; first += THREADS / LANES) {
      int block = first + threadIdx.x / LANES, own = keys[min(block, blocks)], rank = 0;
      auto is_before = [&](int key) { return u32(key - own) >> 31; };
#pragma unroll 4
      for (int other = threadIdx.x % LANES * 4; other < (block < blocks ? blocks : 0); other += LANES * 4) {
        int4 four = *reinterpret_cast<const int4 *>(keys + other);
        rank += is_before(four.x) + is_before(four.y) + is_before(four.z) + is_before(four.w);
      }
      rank += __shfl_xor_sync(ALL_LANES, rank, 1);
      bool takes = threadIdx.x % LANES == 0 && block < blocks && rank < size && __int_as_float(own) <= reach;
      if (takes && times[block] + cards[rank].length <= most) {
        int slot = first_slot + cards[rank].tile;
        times[block] += cards[rank].length;
        lengths[cards[rank].tile] = 0;
        (last_dealt[block] ? items[last_dealt[block]].next : first_dealt[block]) = slot;
        last_dealt[block] = slot;
      }
      used += __syncthreads_count(takes);
    }
    return used;
  }

  // The last section is a whole one, so that its short work tiles even out the loads.
  DEVICE void deal() const {
    __shared__ Card cards[THREADS];
    i64 most = share + slack() + item_keys;
#pragma unroll 1
    for (int first = 0, size = (count - 1) % THREADS + 1; first < count; first += size, size = THREADS) {
      sort_section(first, size, cards);
      for (int used = 0; used < size;) used += deal_round(cards + used, size - used, most);
    }
  }

  // Work tiles that are alike need no cuts but those that divide each evenly, if a few blocks may stay idle.
  // Returns the share of the others then, or 0.
  DEVICE float even_share() const {
    float mean = float(totals.length) / count;
    int each = (count + blocks - 1) / blocks, splits = max(min(blocks / count, int(mean / least)), 1);
    bool are_alike = totals.length > i64(totals.longest) * count - least * splits;
    float even = totals.longest * each / splits;
    return are_alike && even <= fmaxf(share, least) + slack() ? even : 0;
  }

  // Gives each block the room that dealing has left it.
  DEVICE void divide_line() {
    constexpr int COUNT_BITS = 16; // one scan adds up the rooms, and counts the blocks that have any
    auto room_of = [&](int block) {
      i64 room = i64(share) + 1 - times[block];
      return room < 0 ? 0 : max(room, i64(least)) << COUNT_BITS | 1;
    };
    i64 all = scan(blocks, room_of, [&](int block, i64 before) {
      int place = u16(before);
      if (i64 room = room_of(block)) open[place] = block, ends[place] = (before + room) >> COUNT_BITS;
    });
    open_count = u16(all);
  }

  // The place, among the open blocks, of the one that has this time of the line.
  DEVICE int place_at(i64 time) const {
    if (stretch) return min(int(time / stretch), blocks - 1);
    return last_where(open_count, [&](int place) { return ends[place - 1] <= time; });
  }

  DEVICE i64 end_of(int place) const { return stretch ? i64((place + 1) * stretch) : ends[place]; }

  // Returns the item that comes after this one in the block.
  DEVICE int give(int place, int slot) const {
    return atomicExch(&first_cut[stretch ? place : open[place]], slot);
  }

  // `lanes` threads cut a work tile that starts at `time`, and give each split to a block.
  DEVICE void place(int tile, i64 time, int lanes, i64 snap) const {
    i64 length = lengths[tile];
    if (!length) return;
    int slot = first_slot + tile, lane = lane_index() & (lanes - 1), extra = 0;
    int first = place_at(time + snap), last = place_at(time + length - snap);
    if (last <= first && !scheduler.splits && !scheduler.invariant) {
      if (lane == 0) items[slot].next = give(first, slot);
      return;
    }

    const firt_item whole = items[slot];
    int keys = whole.end_key - whole.first_key;
    int tiles = max(firt_quotient(keys + scheduler.tile_kv - 1, scheduler.tile_kv), 1);
    int fixed = firt_fixed_splits(&scheduler, whole.q_len * scheduler.group, keys);
    int splits = min(fixed ? fixed : last - first + 1, tiles);
    auto tiles_before = [&](int split) {
      if (split == 0 || split == splits) return split ? tiles : 0;
      if (fixed)
        return split * firt_quotient(tiles, splits) +
               min(split, tiles - firt_quotient(tiles, splits) * splits);
      float part = __saturatef(__fdividef(end_of(first + split - 1) - time, length));
      return split + __float2int_rn((tiles - splits) * part); // so that each split has a tile
    };

    firt_work_tile shape = {whole.first_row, whole.rows, whole.first_head, whole.heads};
    firt_tree tree = firt_tree_for(&scheduler, &shape, splits);
    bool stays =
        scheduler.own_partials && last <= first; // so each end of a block leaves at most one that does not
    if (splits > 1 && lane == 0) {
      extra = first_slot + count + atomicAdd(&totals.extra_items, splits - 1);
      tree.first_partial =
          stays ? first * scheduler.own_partials
                : all_blocks * scheduler.own_partials + atomicAdd(&totals.partials, splits + tree.groups);
      tree.root = u.first_merges[pass] + atomicAdd(&totals.merges, 1 + tree.groups);
      firt_write_tree(&tree, reinterpret_cast<firt_merge *>(u.header));
    }
    u32 group = ALL_LANES >> (WARP - lanes) << (lane_index() - lane);
    __syncwarp(group); // all have read the item that the first overwrites
    extra = __shfl_sync(group, extra, 0, lanes), tree.root = __shfl_sync(group, tree.root, 0, lanes);
    tree.first_partial = __shfl_sync(group, tree.first_partial, 0, lanes);
#pragma unroll 1
    for (int split = lane; split < splits; split += lanes) {
      firt_item item = whole;
      int from = tiles_before(split), to = tiles_before(split + 1), own = split ? extra + split - 1 : slot;
      item.first_key += from * scheduler.tile_kv;
      if (to < tiles) item.end_key = whole.first_key + to * scheduler.tile_kv;
      if (splits > 1) firt_join_tree(&tree, split, &item);
      float middle = __fdividef(from + to, 2 * tiles);
      int place = splits > 1 && !fixed ? first + split : place_at(time + i64(middle * length));
      item.next = !stays ? give(place, own) : split + 1 < splits ? extra + split : give(first, slot);
      items[own] = item;
    }
  }

  // Few work tiles mean many splits of each, so the threads that are to spare share those.
  DEVICE void cut_line(i64 snap) const {
    int shift = min(max(__clz(count - 1) - __clz(THREADS - 1), 0), 5), lanes = 1 << shift;
    scan(
        count * lanes, [&](int i) { return (i + 1) & (lanes - 1) ? 0 : lengths[i >> shift]; },
        [&](int i, i64 time) { place(i >> shift, time, lanes, snap); });
  }

  // Splits come last in a block, which can then linger to help with their merge.
  DEVICE void write_first_items() const {
    firt_item *firsts = items + (pass ? all_blocks - blocks : 0);
    for (int block = threadIdx.x; block < blocks; block += THREADS) {
      if (last_dealt[block]) items[last_dealt[block]].next = first_cut[block];
      int first = last_dealt[block] ? first_dealt[block] : first_cut[block];
      firsts[block] = first ? items[first] : firt_item{};
    }
  }

  DEVICE void run() {
    if (!record_requests()) return;
    weigh_requests();
    int first_blocks = firt_first_pass_sms(costs, totals.weights, u.sms) * scheduler.blocks_per_sm;
    blocks = pass ? all_blocks - first_blocks : first_blocks;
    if (blocks == 0) return;
    list_work_tiles();
    if (count > 0) {
      float even = even_share();
      if (should_deal() && !(even && even < totals.longest))
        deal(), divide_line();
      else
        stretch = even ? even : fmaxf(share, least);
      cut_line(fminf(fmaxf(stretch ? stretch : share, least) / 4, least));
    }
    write_first_items();
  }
};
