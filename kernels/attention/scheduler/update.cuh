// Updates a plan from tables on the device, so that the host need not wait for them.
//
// Each block checks some requests and copies their page ids. The last block to finish balances the work.
// The host's way, a work tile at a time to the emptiest block, is serial. Here the work tiles are laid end to
// end in time by a prefix sum, and the line is cut into an equal stretch for each block.
#include "attention/scheduler/check_tables.cuh"
#include "common/warp.cuh"
#include "ptx/sync.cuh"

using Update = firt_update_params;
constexpr int THREADS = FIRT_UPDATE_THREADS;

DEVICE i64 read_number(const Update &u, const Checker &checker, int table, int index) {
  return checker.has(table) ? entry_of(u.tables[table], index, 0) : u.starts[table - FIRT_Q_START];
}

// The start of `span` positions.
DEVICE int read_start(const Update &u, Checker &checker, int table, int index, i64 span) {
  i64 start = read_number(u, checker, table, index);
  if (start < -FIRT_MAX_POSITION) checker.refuse(FIRT_BELOW, table, index, start, -FIRT_MAX_POSITION);
  if (start > FIRT_MAX_POSITION - span)
    checker.refuse(FIRT_ABOVE, table, index, start, FIRT_MAX_POSITION - span);
  return checker.fault.cause ? 0 : start;
}

// The whole block records one request, and copies its page ids to the room that the capacity gives it.
DEVICE void record_request(const Update &u, int index) {
  __shared__ int first_bad, last_page;
  Checker checker = {u.tables, u.page, u.kv_size};
  i64 q_begin, kv_begin = 0, q_len = checker.queries(index, u.q_rows, q_begin);
  if (q_len > u.q_len) checker.refuse(FIRT_OVER_Q_LEN, FIRT_QO_INDPTR, index, q_len, u.q_len);
  i64 kv_len = checker.keys(index, kv_begin);
  if (kv_len > u.kv_len) checker.refuse(FIRT_OVER_KV_LEN, checker.lengths_table(), index, kv_len, u.kv_len);
  firt_request request = {int(q_begin), int(q_len), checker.fault.cause ? 0 : int(kv_len), kv_begin};
  const firt_window &window = u.scheduler[0].window;
  if (u.positions) {
    int q_start = read_start(u, checker, FIRT_Q_START, index, u.has_q_start ? request.q_len : 0);
    int kv_start = read_start(u, checker, FIRT_KV_START, index,
                              u.has_q_start ? i64(request.kv_len) * window.kv_step : 0);
    i64 skip = read_number(u, checker, FIRT_KV_SKIP, index);
    if (skip < 0) checker.refuse(FIRT_BELOW, FIRT_KV_SKIP, index, skip, 0);
    firt_place_request(&request, &window, u.has_q_start ? &q_start : nullptr, kv_start,
                       checker.fault.cause ? 0 : skip);
    if (threadIdx.x == 0)
      reinterpret_cast<firt_position *>(reinterpret_cast<int *>(u.header) + u.positions)[index] = request.at;
  }
  if (!firt_mask_fits(u.mask_shape, &request))
    checker.refuse(FIRT_MASK_MISSHAPEN, 0, index, request.q_len, firt_kept_keys(&request));
  int count = u.page ? firt_divide_up(request.kv_len, u.page) : 0;
  int behind = u.page ? firt_pages_behind_window(&request, &window, u.page) : 0;
  i64 first_page = u.page ? u.pages + index * firt_divide_up(u.kv_len, u.page) : request.kv_begin;

  if (threadIdx.x == 0) first_bad = count, last_page = -1;
  __syncthreads();
  int highest = -1;
  for (int n = threadIdx.x; n < count && behind < count && !checker.fault.cause; n += FIRT_UPDATE_THREADS) {
    int id = checker.page_id(index, kv_begin, max(n, behind)); // an aligned tile may start behind the window
    reinterpret_cast<int *>(u.header)[first_page + n] = id;
    highest = max(highest, id);
    if (checker.fault.cause) atomicMin(&first_bad, n);
  }
  highest = __reduce_max_sync(ALL_LANES, highest);
  if (threadIdx.x % WARP == 0) atomicMax(&last_page, highest);
  __syncthreads();
  int reach = u.page ? last_page + 1 : request.kv_begin + request.kv_len;
  request.kv_begin = first_page;
  if (threadIdx.x == first_bad % FIRT_UPDATE_THREADS) u.records[index] = {request, checker.fault, reach};
  __syncthreads();
}

// Calls visit(i, sum of value_of before i) for each i below `count`, and returns the whole sum.
template <class ValueOf, class Visit>
DEVICE i64 scan(int count, ValueOf value_of, Visit visit) {
  __shared__ i64 warp_sums[THREADS / WARP];
  i64 total = 0;
  for (int first = 0; first < count; first += THREADS) {
    int i = first + threadIdx.x;
    i64 own = i < count ? value_of(i) : 0, through = scan_warp(own);
    if (lane_index() == WARP - 1) warp_sums[threadIdx.x / WARP] = through;
    __syncthreads();
    i64 before = total + through - own;
    for (int warp = 0; warp < THREADS / WARP; warp++) {
      if (warp < threadIdx.x / WARP) before += warp_sums[warp];
      total += warp_sums[warp];
    }
    if (i < count) visit(i, before);
    __syncthreads();
  }
  return total;
}

template <class ValueOf>
DEVICE i64 sum(int count, ValueOf value_of) {
  return scan(count, value_of, [](int, i64) {});
}

// The work tiles of one pass, numbered by request, then KV head, then tile.
struct WorkTiles {
  const Update &u;
  const firt_scheduler &scheduler;
  int count;
  i64 most_keys = 0; // see firt_heads_at_once

  DEVICE WorkTiles(const Update &u, int pass) : u(u), scheduler(u.scheduler[pass]) {
    auto record = [&](int i, i64 before) { u.records[i].tiles_before = before; };
    count = scan(
                u.requests, [&](int i) { return tiles_of(u.records[i].request); }, record) *
            scheduler.kv_heads;
  }

  DEVICE int tiles_of(const firt_request &request) const {
    return (u32(firt_rows_in_pass(&scheduler, &request)) + scheduler.tile_q - 1) / scheduler.tile_q;
  }

  // A work tile that another has taken along has no heads.
  __device__ __noinline__ firt_work_tile at(int index, firt_request &request) const {
    int low = 0;
    for (int high = u.requests; high - low > 1;) {
      int middle = (low + high) / 2;
      (u.records[middle].tiles_before * scheduler.kv_heads <= index ? low : high) = middle;
    }
    request = u.records[low].request;
    int tiles = tiles_of(request), within = index - u.records[low].tiles_before * scheduler.kv_heads;
    firt_work_tile tile = firt_work_tile_ending_at(
        &scheduler, &request, request.q_len * scheduler.group - within % tiles * scheduler.tile_q);
    int heads = firt_heads_at_once(&scheduler, firt_keys(&tile), most_keys);
    tile.request = low;
    tile.first_head = within / tiles;
    tile.heads = tile.first_head % heads ? 0 : heads;
    return tile;
  }

  DEVICE firt_work_tile at(int index) const {
    firt_request unused;
    return at(index, unused);
  }

  DEVICE i64 weight() const {
    return sum(count, [&](int i) {
      firt_work_tile tile = at(i);
      return firt_weight(&scheduler, &tile) * tile.heads;
    });
  }
};

struct Counts {
  int items, merges, partials[2];
};

// Cuts the line of one pass's work tiles. Time is counted in keys of one head.
struct Line {
  const Update &u;
  const firt_scheduler &scheduler;
  Counts &counts;
  int pass, first_item, blocks;
  int item_keys;     // an item's fixed cost
  i64 stretch, snap; // a block's part of the line, and the shortest split that a cut may leave

  DEVICE firt_item *items() const { return reinterpret_cast<firt_item *>(u.header + 1); }
  DEVICE int block_at(i64 time) const { return min(i64(blocks - 1), (time + snap) / stretch); }

  DEVICE i64 length_of(const firt_work_tile &tile) const {
    return tile.heads ? item_keys + i64(firt_whole_tiles(&scheduler, firt_keys(&tile))) * tile.heads : 0;
  }

  DEVICE int next_split(const firt_work_tile &tile, i64 time, int fixed, int done) const {
    if (fixed) return firt_equal_split(&scheduler, &tile, fixed - done);
    int block = block_at(time), rest = firt_keys(&tile);
    i64 room = firt_divide_up((block + 1) * stretch - time, tile.heads);
    if (block == blocks - 1 || room >= rest) return rest;
    int keys = firt_whole_tiles(&scheduler, room);
    return i64(rest - keys) * tile.heads < snap ? rest : keys;
  }

  // Calls visit(item, number, block) for each split, and returns how many there are.
  template <class Visit>
  DEVICE int cut(const firt_request &request, firt_work_tile tile, i64 time, Visit visit) const {
    int done = 0, fixed = firt_fixed_splits(&scheduler, request.q_len * scheduler.group, firt_keys(&tile));
    time += item_keys;
    do {
      int keys = next_split(tile, time, fixed, done);
      visit(firt_take_split(&request, &tile, keys), done++, block_at(time));
      time += i64(keys) * tile.heads;
    } while (tile.first_key < tile.end_key);
    return done;
  }

  // Until balance() ends, a block's first item holds only the head of its list.
  DEVICE void place(const firt_request &request, const firt_work_tile &tile, i64 time) const {
    firt_tree tree =
        firt_tree_for(&scheduler, &tile, cut(request, tile, time, [](const firt_item &, int, int) {}));
    if (tree.splits > 1) {
      tree.first_partial = atomicAdd(&counts.partials[pass], tree.splits + tree.groups);
      tree.root = atomicAdd(&counts.merges, 1 + tree.groups);
      firt_write_tree(&tree, reinterpret_cast<firt_merge *>(u.header));
    }
    int first = atomicAdd(&counts.items, tree.splits);
    cut(request, tile, time, [&](firt_item item, int split, int block) {
      if (tree.splits > 1) firt_join_tree(&tree, split, &item);
      item.next = atomicExch(&items()[first_item + block].next, first + split);
      items()[first + split] = item;
    });
  }
};

DEVICE void balance_pass(const Update &u, int pass, int sms, i64 weight, Counts &counts) {
  WorkTiles tiles(u, pass);
  const firt_scheduler &scheduler = u.scheduler[pass];
  Line line = {u,
               scheduler,
               counts,
               pass,
               pass ? u.sms * u.scheduler[0].blocks_per_sm : 0,
               sms * scheduler.blocks_per_sm};
  double key_ns = firt_key_ns(&scheduler, line.blocks), share = weight * key_ns / line.blocks;
  tiles.most_keys = (share + firt_slack_ns(&scheduler, 0, share)) / key_ns;
  line.item_keys = FIRT_ITEM_NS / key_ns;
  auto length_of = [&](int i) { return line.length_of(tiles.at(i)); };
  double least = firt_least_split(&scheduler, scheduler.reads_once ? scheduler.group : scheduler.tile_q);
  line.stretch = max(firt_divide_up(sum(tiles.count, length_of), line.blocks), i64(least) + 1);
  line.snap = min(line.stretch / 4, i64(least));
  scan(tiles.count, length_of, [&](int i, i64 time) {
    firt_request request;
    firt_work_tile tile = tiles.at(i, request);
    if (tile.heads) line.place(request, tile, time);
  });
}

// Also gives each request its place in the mask, and the header the batch's reach.
DEVICE firt_fault first_fault(const Update &u, int &kv_reach) {
  __shared__ int first;
  if (threadIdx.x == 0) first = u.requests, kv_reach = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < u.requests; i += THREADS) {
    if (u.records[i].fault.cause) atomicMin(&first, i);
    atomicMax(&kv_reach, u.records[i].kv_reach);
  }
  __syncthreads();
  if (first < u.requests) return u.records[first].fault;
  if (u.mask_bytes < 0) return {};
  i64 needed = scan(
      u.requests, [&](int i) { return firt_mask_entries(&u.records[i].request); },
      [&](int i, i64 before) { u.records[i].request.mask_begin = before; });
  return needed <= u.mask_bytes ? firt_fault{} : firt_fault{needed, u.mask_bytes, 0, 0, FIRT_MASK_TOO_SHORT};
}

// Gives the header a length that all requests with queries share.
template <class LengthOf>
DEVICE void share_length(const Update &u, int &shared, LengthOf length_of) {
  int own = FIRT_ANY_LENGTH;
  for (int i = threadIdx.x; i < u.requests; i += THREADS)
    if (u.records[i].request.q_len) own = firt_common_length(own, length_of(u.records[i].request));
  if (own == FIRT_ANY_LENGTH) return;
  if (firt_common_length(atomicCAS(&shared, FIRT_ANY_LENGTH, own), own) == FIRT_MIXED_LENGTHS)
    atomicExch(&shared, FIRT_MIXED_LENGTHS);
}

DEVICE void balance(const Update &u) {
  __shared__ Counts counts;
  __shared__ int kv_reach;
  firt_item *items = reinterpret_cast<firt_item *>(u.header + 1);
  int blocks = u.sms * (u.scheduler[0].blocks_per_sm + (u.passes > 1 ? u.scheduler[1].blocks_per_sm : 0));
  for (int block = threadIdx.x; block < blocks; block += THREADS) items[block] = {};
  firt_fault fault = first_fault(u, kv_reach);
  bool has_work = !fault.cause && u.requests > 0;
  if (threadIdx.x == 0) {
    counts = {blocks, u.merges};
    const firt_request &last = u.records[max(u.requests - 1, 0)].request;
    *u.header = {};
    if (has_work)
      *u.header = {
          u.records[0].request.q_begin, last.q_begin + last.q_len, kv_reach, 0, u.requests, u.positions};
    u.header->q_len = u.header->kv_len = FIRT_ANY_LENGTH;
    if (fault.cause) {
      describe_fault(&u.header->refusal, "in an update on the device, ", fault, u.origin);
      u.header->refusal.state = FIRT_ERROR_CLAIMED; // as the mailbox must stay until the copy is whole
      post_error(u.mailbox, [&] { *u.mailbox = u.header->refusal; });
    }
  }
  if (!has_work) return;
  if (u.shares_lengths) {
    __syncthreads();
    share_length(u, u.header->q_len, [](const firt_request &r) { return r.q_len; });
    share_length(u, u.header->kv_len, [](const firt_request &r) { return firt_kept_keys(&r); });
  }

  i64 weights[2] = {};
#pragma unroll 1
  for (int pass = 0; pass < u.passes; pass++) weights[pass] = WorkTiles(u, pass).weight();
  int first_sms = u.overlap ? firt_first_pass_sms(u.scheduler, weights, u.sms) : 0;
#pragma unroll 1
  for (int pass = 0; pass < u.passes; pass++)
    balance_pass(u, pass, pass == 0 && first_sms ? first_sms : u.sms - first_sms, weights[pass], counts);
  for (int block = threadIdx.x; block < blocks; block += THREADS)
    if (int head = __ldcg(&items[block].next)) items[block] = items[head];
}

extern "C" __global__ void __launch_bounds__(THREADS) update(const __grid_constant__ Update u) {
  for (int index = blockIdx.x; index < u.requests; index += gridDim.x) record_request(u, index);
  if (sync_threads_or<THREADS>(0, threadIdx.x == 0 && arrive_last(&u.header->arrived, gridDim.x))) balance(u);
}
