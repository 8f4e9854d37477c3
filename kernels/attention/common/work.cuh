// A persistent block's list of work items, an item's query rows, and the walk over its keys.
//
// The host's stub defines, for the whole kernel:
//   PASSES, BLOCKS_PER_SM            of the launch
//   Q_FORMAT, OUT_FORMAT             q as it is stored, and the output unless it is f32
//   K_PART, K_TAIL, V_PART, V_TAIL   K and V as they are stored: attention/common/encoding.cuh
//   DIM, V_DIM                       head sizes
//   PAGED, MLA                       whether KV is paged; v starts k
//   ALL_SLOTS                        the pages have no table, and are one request's in order
//   KV_STEP, INDEX_BLOCK             as the options
//   SCALE_TENSORS                    whether a run may give scales as tensors
// and a flag for each option that runtime/ops/attention/fields.h marks as a macro. For each pass it defines:
//   QkFormat, PFormat                the operands of Q K^T and of P V
//   Walk                             one of the policies below
//   TILE_Q, TILE_KV                  the query rows and keys of a tile
//   STAGES, SHARED_BYTES             the depth of the pipeline, and the shared memory that it may use
//   TEAMS, DEPTH                     groups of warps on different keys; warps that share a row's channels
//   BOX_KEYS                         a tile's keys come in runs of so many from one page; or 0
//   EIGHT_ROWS                       no item has more, so a thread's second row is padding
//   SEGMENTS                         a row may pass FIRT_SEGMENT_KEYS
//   LISTS_TILES                      attention/scheduler/tile_lists.cuh runs first

using Params = firt_attention_params;
using Item = firt_item;
using QFormat = format::Q_FORMAT;
using OutFormat = format::OUT_FORMAT;

// Whether any key may be hidden, and not just those outside a range.
#define HIDES_KEYS (MASK || MASK_MOD || BIAS)

__host__ __device__ constexpr int divide_up(int n, int by) { return (n + by - 1) / by; }

DEVICE int operator/(int n, const firt_small_divisor &by) {
  return __umulhi(2 * u32(n), by.magic) >> by.shift;
}

// For numbers below 2^16, in a third of the time of a division.
DEVICE int small_quotient(int n, int by) { return int((n + 0.5f) * reciprocal_approx(by)); }

DEVICE const firt_tables_header &header(const Params &p) {
  return *reinterpret_cast<const firt_tables_header *>(p.tables);
}

DEVICE bool broadcast_fits(const Params &p, const firt_broadcast &tensor) {
  return firt_broadcast_fits(&tensor, header(p).requests, header(p).q_len, header(p).kv_len);
}

// One plan's graphs may hold tensors of several sizes, so only the launch can tell whether a batch fits its
// own.
DEVICE bool batch_fits(const Params &p) {
  return !header(p).refusal.state & (header(p).q_end <= p.q_tokens) & (header(p).kv_reach <= p.kv_size) &
         (!SCALE_TENSORS || header(p).requests <= p.scale_rows) & (!MASK || broadcast_fits(p, p.mask)) &
         (!BIAS || broadcast_fits(p, p.bias));
}

DEVICE const Item *item_at(const Params &p, int index) {
  return reinterpret_cast<const Item *>(&header(p) + 1) + index;
}
DEVICE const Item *planned_item(const Params &p) { return item_at(p, p.first_item + blockIdx.x); }
DEVICE const Item *first_item(const Params &p) { return planned_item(p) + (LISTS_TILES ? p.copies : 0); }
DEVICE const Item *next_item(const Params &p, const Item &item) {
  int next = uniform(item.next);
  return next ? item_at(p, next) : nullptr;
}

// In the second pass: whether the block's requests have more rows than that takes. It reads from every sector
// of the item and the header that decode starts with, which so need no round trip of their own.
DEVICE bool is_for_first_pass(const Params &p) {
  const Item &item = *planned_item(p);
  return (item.rows > 0) & (item.q_len * p.group.value > TILE_Q) & batch_fits(p);
}

// Tables that only copies write are complete before any kernel starts, and may be read early.
DEVICE void wait_for_tables(const Params &p) {
  if (LISTS_TILES || p.device_updates) wait_for_predecessor();
}

// Calls after the first change nothing.
DEVICE void begin_pass() {
  wait_for_predecessor();
  release_successor();
}

struct KeyTile {
  int key;                 // its first
  bool partial;            // a mask or mask_mod may hide some of it
  bool has_unseen = false; // as tile_lists.cuh found
};

// A walk says which keys an item visits. The mainloops count `place` from item.first_key to item.end_key, a
// tile at a time, and ask it for the keys at each place.
struct RangeWalk {
  static constexpr bool IS_DENSE = true; // a place is a key

  static DEVICE KeyTile tile_at(const Params &, const Item &, int place) { return {place, false}; }
  // Keys from here on are not the item's.
  static DEVICE int key_limit(const Item &item) { return item.end_key; }
};

// Visits the tiles that attention/scheduler/block_mask.cuh or tile_lists.cuh has listed, as FlexAttention
// does.
struct BlockMaskWalk {
  static constexpr bool IS_DENSE = false;

  static DEVICE KeyTile tile_at(const Params &p, const Item &item, int place) {
    u32 entry = uniform(p.tables[item.list + u32(min(place, item.end_key - 1)) / TILE_KV]);
    return {int(entry >> 2), bool(entry & FIRT_TILE_PARTIAL), bool(entry & FIRT_TILE_HAS_UNSEEN)};
  }
  static DEVICE int key_limit(const Item &item) { return item.kv_len; }
};

// Visits the keys that `indices` names for the item's one query. Its tiles are of places in that list, and
// attention/common/gather.cuh finds the key at each.
struct GatherWalk : RangeWalk {
  static constexpr bool IS_DENSE = false;
};

DEVICE firt_position position_of(const Params &p, const Item &item) {
  if (!Q_START && !KV_SKIP) return {};
  return reinterpret_cast<const firt_position *>(p.tables + header(p).positions)[item.request];
}

// Kernels count positions from that of a request's first key, so key j is at j * KV_STEP. This is the first
// query's.
DEVICE int first_query(const Params &p, const Item &item) {
  return item.kv_len - item.q_len + (Q_START ? position_of(p, item).shift : 0);
}

// The first key at or after a position. It may be negative.
DEVICE int key_from(int position) { return KV_STEP == 1 ? position : divide_up(max(position, 0), KV_STEP); }

// The positions that a request's queries see, by the windows, attention_chunk and kv_skip. Both ends rise
// with the query's own position.
struct Window {
  int skip, phase;

  DEVICE Window(const Params &p, const Item &item)
      : skip(KV_SKIP ? position_of(p, item).skip : 0),
        phase(ATTENTION_CHUNK ? position_of(p, item).phase : 0) {}

  DEVICE int first(const Params &p, int position) const {
    int first = position - p.window_left;
    if (ATTENTION_CHUNK) first = max(first, chunk_start(p, position));
    return KV_SKIP ? max(first, skip * KV_STEP) : first;
  }

  DEVICE int last(const Params &p, int position) const {
    int last = position + p.window_right;
    return ATTENTION_CHUNK ? min(last, chunk_start(p, position) + p.chunk.value - 1) : last;
  }

private:
  // As firt_chunk_start().
  DEVICE int chunk_start(const Params &p, int position) const {
    return (position + phase < 0 ? -1 : (position + phase) / p.chunk) * p.chunk.value - phase;
  }
};

// No query of the request sees a key before the first of these, or from the second on.
DEVICE int window_start(const Params &p, const Item &item) {
  return key_from(Window(p, item).first(p, first_query(p, item)));
}
DEVICE int window_end(const Params &p, const Item &item) {
  if (!Q_START) return item.kv_len;
  return max(min(item.kv_len, key_from(Window(p, item).last(p, first_query(p, item) + item.q_len - 1) + 1)),
             0);
}

DEVICE float scale_at(const firt_scale_tensor &scale, const Item &item, int kv_head) {
  if (!SCALE_TENSORS || !scale.data) return 1;
  return scale.data[i64(item.request) * scale.request + i64(kv_head) * scale.head];
}

DEVICE u64 offset(int index, u32 stride) { return u64(u32(index)) * stride; }

struct Row {
  int token; // of q
  int head;  // of q

  template <class T>
  DEVICE T *in(const firt_strided &tensor) const {
    return reinterpret_cast<T *>(tensor.data + offset(token, tensor.token) + offset(head, tensor.head));
  }
};

// Rows past the item's last stand for the last, so that their addresses and positions are valid.
DEVICE Row row_of(const Params &p, const Item &item, int kv_head, int index) {
  int row = item.first_row + min(index, int(item.rows) - 1), token = row / p.group;
  return {item.q_begin + token, row + (kv_head - token) * p.group.value};
}
