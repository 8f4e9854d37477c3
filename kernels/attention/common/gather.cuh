// Sparse attention: the keys that `indices` names for an item's one query.
//
// Loaders and consumers each read the indices for themselves, and agree on which places hold a key. A loader
// fills the others with zeros and reads nothing for them, and a consumer hides their scores.

constexpr int NO_KEY = -1;

struct Gather {
  const int *entries;
  unsigned kv_begin;
  int kv_head, end_place;
  int skip;               // entries count from the first key that kv_skip keeps
  int first_key, end_key; // that the query sees by its position

  DEVICE Gather(const Params &p, const Item &item, int kv_head)
      : kv_begin(item.kv_begin), kv_head(kv_head), end_place(min(item.end_key, p.indices.places)) {
    int query = item.first_row / p.group, position = first_query(p, item) + query;
    Window window(p, item);
    entries = p.indices.data + (item.q_begin + query) * p.indices.token + kv_head * p.indices.head;
    skip = window.skip;
    first_key = max(key_from(window.first(p, position)), 0);
    end_key = max(min(key_from(window.last(p, position) + 1), item.kv_len), 0);
  }

  DEVICE Gather made_uniform() const {
    Gather same = *this;
    same.entries = reinterpret_cast<const int *>(__shfl_sync(ALL_LANES, u64(entries), 0));
    same.kv_begin = uniform(kv_begin), same.end_place = uniform(end_place);
    same.first_key = uniform(first_key), same.end_key = uniform(end_key);
    return same;
  }

  DEVICE const int *address_of(const Params &p, int place) const {
    return entries + u32(place) / INDEX_BLOCK * p.indices.entry;
  }

  // A key takes two steps, so that other work can hide the latency of the first.
  DEVICE int entry_at(const Params &p, int place) const {
    return place < end_place ? *address_of(p, place) : NO_KEY;
  }

  DEVICE int key_of(int entry, int place) const {
    int key = u32(entry) * INDEX_BLOCK + u32(place) % INDEX_BLOCK + skip;
    bool is_inside = INDEX_BLOCK == 1 || u32(entry) <= u32(end_key) / INDEX_BLOCK; // so `key` has not wrapped
    return is_inside && key >= first_key && key < end_key ? key : NO_KEY;
  }

  // A NaN in a value that mask or bias hides from every row would survive its zero weights.
  DEVICE int key_to_load(const Params &p, const Item &item, int entry, int place) const {
    int key = key_of(entry, place);
    return !HIDES_KEYS || key == NO_KEY || any_row_sees(p, item, kv_head, key) ? key : NO_KEY;
  }
};

// The logits of a tile of places. Each lane looks up one key in 32, and tells those that hold its scores.
struct GatheredLogits : TileLogits {
  static constexpr int EACH = divide_up(TILE_KV, WARP);
  static constexpr bool NEEDS_KEYS = ALIBI || SCORE_MOD || HIDES_KEYS;

  Gather gather;
  int entries[EACH], keys[EACH]; // of the tiles that were last fetched, and last classified
  u32 holes[EACH];               // a bit for each place with no key

  DEVICE GatheredLogits(const Params &p, const Item &item, int kv_head, int first)
      : TileLogits(p, item, kv_head, first), gather(p, item, kv_head) {}

  DEVICE KeyTile fetch(const Params &p, const Item &, int place) {
#pragma unroll
    for (int i = 0; i < EACH; i++) entries[i] = gather.entry_at(p, place + i * WARP + lane_index());
    return {place, false};
  }

  DEVICE KeyTile classify(const Params &, const Item &, KeyTile at) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      int column = i * WARP + lane_index();
      keys[i] = gather.key_of(entries[i], at.key + column);
      holes[i] = __ballot_sync(ALL_LANES, keys[i] == NO_KEY && (TILE_KV % WARP == 0 || column < TILE_KV));
      at.partial |= holes[i] != 0;
    }
    return at;
  }

  DEVICE bool sees_any(const Params &, int) const { return true; }
  DEVICE bool may_hide_keys(const Params &, KeyTile) const { return false; } // the loader left them out
  DEVICE bool is_plain(const Params &, KeyTile at) const {
    return !NEEDS_KEYS & !scales_here() & !at.partial;
  }

  template <int N>
  DEVICE void apply(const Params &p, const Item &item, Fragment<N> &S, KeyTile at) const {
    if (scales_here()) for_each(S, [&](float &x, int half, int) { x = scaled(x, half); });
    if constexpr (NEEDS_KEYS)
      apply_by_key(p, item, S);
    else if (at.partial)
      for_each(S, [&](float &x, int, int column) {
        if (holes[column / WARP] >> fragment_column() & 1u << column % WARP) x = -infinity();
      });
  }

private:
  template <int N>
  DEVICE void apply_by_key(const Params &p, const Item &item, Fragment<N> &S) const {
    [[maybe_unused]] int stray_param = 0, stray_half = 0, stray_key = 0;
    for_each(S, [&](float &x, int half, int column) {
      int key = __shfl_sync(ALL_LANES, keys[column / WARP], column % WARP + fragment_column());
      auto in = [&](const firt_broadcast &tensor) {
        return row_in(tensor, item, window.skip, item.first_row / p.group, head[half]) + key * tensor.key;
      };
      bool sees = key != NO_KEY;
      if (MASK && sees) sees = *in(p.mask);
      float added = BIAS && sees ? BiasTile::value_at(in(p.bias)) : 0;
      sees &= added != -infinity();
      if (ALIBI) x -= slope[half] * UNIT * fabsf(float(position[half] - key * KV_STEP));
      if (BIAS) x = with_bias(x, added);
#if SCORE_MOD
      int stray;
      x = score_mod(p, x, half, key, stray);
      if (stray && sees) stray_param = stray, stray_half = half, stray_key = key;
#endif
      if (!sees) x = -infinity();
    });
#if SCORE_MOD
    if (stray_param)
      mods::report_stray(p.mailbox, "score_mod", stray_param,
                         stray_half ? site_at(1, stray_key) : site_at(0, stray_key));
    __syncwarp();
#endif
  }
};

#if GATHERS
using Logits = GatheredLogits;
#else
using Logits = TileLogits;
#endif
