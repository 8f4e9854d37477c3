// Updates a plan from tables on the device, so that the host need not wait for them.
//
// The first blocks balance the work, one for each pass. Meanwhile the others check the tables and copy the
// page ids, and the last of them writes the header. If that holds a refusal, a run reads no item.
#include "attention/scheduler/balance.cuh"
#include "ptx/sync.cuh"

constexpr int IDS_AT_ONCE = FIRT_UPDATE_IDS_PER_WARP / WARP;

// Faults are ordered by request, and then by page. The header keeps the greatest of these, which is the
// first.
DEVICE u64 fault_order(int request, int page) { return ~(u64(request) << 32 | u32(page)); }

// One of `warps` warps takes its share of a request. Returns what k must have for it, in pages or tokens.
DEVICE int check_request(const Update &u, Request &request, int index, int warp, int warps) {
  int *words = reinterpret_cast<int *>(u.header);
  if (warp == 0 && lane_index() == 0) {
    if (request.checker.fault.cause) atomicMax(&u.header->first_fault, fault_order(index, 0));
    if (u.positions) reinterpret_cast<firt_position *>(words + u.positions)[index] = request.at;
  }
  if (!u.page) return request.kv_begin + request.kv_len;

  int count = firt_pages_of(&request, u.page), reach = 0;
  int behind = firt_pages_behind_window(&request, &u.scheduler[0].window, u.page);
  if (warp == 0 && lane_index() == 0)
    reinterpret_cast<firt_page_range *>(words + u.ranges)[index] = {int(request.kv_begin), behind, count};
  if (behind == count) return 0;
#pragma unroll 1
  for (int first = warp * IDS_AT_ONCE * WARP + lane_index(); first < count;
       first += warps * IDS_AT_ONCE * WARP) {
    auto page = [&](int i) {
      return min(max(first + i * WARP, behind), count - 1);
    }; // a tile may start behind
    i64 ids[IDS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < IDS_AT_ONCE; i++)
      ids[i] = request.checker.unchecked_page_id(index, request.first_entry, page(i));
#pragma unroll
    for (int i = 0; i < IDS_AT_ONCE; i++) {
      if (first + i * WARP < count) words[request.kv_begin + first + i * WARP] = ids[i];
      if (u64(ids[i]) < request.checker.pages())
        reach = max(reach, int(ids[i]) + 1);
      else
        atomicMax(&u.header->first_fault, fault_order(index, page(i)));
    }
  }
  return reach;
}

// Joins a request's length to the one that all requests with queries share.
DEVICE void share_length(int &shared, int own) {
  if (firt_common_length(atomicCAS(&shared, FIRT_ANY_LENGTH, own), own) == FIRT_MIXED_LENGTHS)
    atomicExch(&shared, FIRT_MIXED_LENGTHS);
}

__device__ __noinline__ void refuse(const Update &u, u64 order, i64 keys, i64 mask_entries) {
  firt_fault fault = {mask_entries, u.mask_bytes, 0, 0, FIRT_MASK_TOO_SHORT};
  if (keys > u.kv_tokens) fault = {keys, u.kv_tokens, 0, 0, FIRT_OVER_KV_TOKENS};
  if (order) {
    int index = ~order >> 32;
    Request request(u, index);
    request.checker.page_id(index, request.first_entry, u32(~order));
    fault = request.checker.fault;
  }
  describe_fault(&u.header->refusal, "in an update on the device, ", fault, u.origin);
  u.header->refusal.state = FIRT_ERROR_CLAIMED; // as the mailbox must stay until the copy is whole
  post_error(u.mailbox, [&] { *u.mailbox = u.header->refusal; });
}

DEVICE void write_header(const Update &u, i64 keys) {
  __shared__ int q_len, kv_len;
  __shared__ i64 mask_entries;
  if (threadIdx.x == 0) q_len = kv_len = FIRT_ANY_LENGTH, mask_entries = 0;
  if (u.shares_lengths) {
    __syncthreads();
    i64 entries = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < u.requests; i += THREADS) {
      Request request(u, i);
      entries += firt_mask_entries(&request);
      if (request.q_len) share_length(q_len, request.q_len), share_length(kv_len, firt_kept_keys(&request));
    }
    add_to(mask_entries, entries);
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  firt_tables_header &header = *u.header;
  const firt_table &rows = u.tables[FIRT_QO_INDPTR];
  bool has_rows = rows.data && u.requests > 0;
  u64 first_fault = __ldcg(&header.first_fault);
  int kv_reach = __ldcg(&header.reach_so_far);
  int q_begin = has_rows ? entry_of(rows, 0) : 0, q_end = has_rows ? entry_of(rows, u.requests) : u.requests;
  // `balanced` is the balancers' to write.
  header.q_begin = q_begin, header.q_end = q_end, header.kv_reach = kv_reach;
  header.requests = u.requests, header.positions = u.positions, header.q_len = q_len, header.kv_len = kv_len;
  header.ranges = u.ranges;
  header.reach_so_far = header.first_fault = header.refusal.state = 0;
  for (auto &pass : header.listed) pass[0] = pass[1] = 0;
  if (first_fault || keys > u.kv_tokens || (u.mask_bytes >= 0 && mask_entries > u.mask_bytes))
    refuse(u, first_fault, keys, mask_entries);
}

// Each request has as many warps.
DEVICE int check_spaced(const Update &u, int warp, int warps) {
  int each = max(warps / max(u.requests, 1), 1), reach = 0;
#pragma unroll 1
  for (int i = warp; i < u.requests * each; i += warps) {
    Request request(u, i / each);
    reach = max(reach, check_request(u, request, i / each, i % each, each));
  }
  return reach;
}

// One request may have most of the ids, so a warp takes a run of them at a time. Each request has one at
// least.
DEVICE int check_packed(const Update &u, int warp, int warps) {
  auto pages_of = [&](int index) {
    Request request(u, index);
    return firt_pages_of(&request, u.page);
  };
  auto first_run = [](int index, i64 pages) { return pages / FIRT_UPDATE_IDS_PER_WARP + index; };
  int reach = 0;
  share_requests(u.requests, warp, warps, pages_of, first_run, [&](int index, i64 before, int run) {
    Request request(u, index);
    request.kv_begin = u.pages + before;
    reach = max(reach, check_request(u, request, index, run, u.pages_each / FIRT_UPDATE_IDS_PER_WARP + 1));
  });
  return reach;
}

DEVICE void check_tables(const Update &u, int block, int blocks) {
  int warp = block * WARPS + threadIdx.x / WARP, warps = blocks * WARPS;
  i64 keys = u.packs ? sum_of(u.requests, [&](int i) { return Request(u, i).kv_len; }) : 0;
  int reach = keys > u.kv_tokens  ? 0
              : u.packs && u.page ? check_packed(u, warp, warps)
                                  : check_spaced(u, warp, warps);
  reach = __reduce_max_sync(ALL_LANES, reach);
  if (lane_index() == 0 && reach) atomicMax(&u.header->reach_so_far, reach);
  __syncthreads();
  if (sync_threads_count<THREADS>(0, threadIdx.x == 0 && arrive_last(&u.header->arrived, blocks)))
    write_header(u, keys);
}

extern "C" __global__ void __launch_bounds__(THREADS) update(const __grid_constant__ Update u) {
  __shared__ Shared shared;
  wait_for_predecessor();
  release_successor();
  if (blockIdx.x < u.passes)
    Balancer{u, shared, int(blockIdx.x)}.run();
  else
    check_tables(u, blockIdx.x - u.passes, gridDim.x - u.passes);
}
