// From Q K^T to logits: the scale, the soft cap, ALiBi, bias, score_mod, and every rule of visibility.

// Every rule of visibility, for the rare cases that can afford one score at a time.
DEVICE bool is_visible(const Params &p, const Item &item, int query, int head, int key) {
  int position = query + first_query(p, item), key_position = key * KV_STEP;
  Window window(p, item);
  bool sees = key < item.kv_len && key_position >= window.first(p, position) &&
              key_position <= window.last(p, position);
  if (MASK && sees) sees = row_in(p.mask, item, window.skip, query, head)[key * p.mask.key];
  if (BIAS && sees)
    sees =
        BiasTile::value_at(row_in(p.bias, item, window.skip, query, head) + key * p.bias.key) != -infinity();
#if MASK_MOD
  int stray = 0, origin = position_of(p, item).kv_start;
  sees &= mods::mask_mod({item.request, head, origin + position, origin + key_position, item.q_begin,
                          item.q_len, item.kv_len - window.skip, origin + position - query},
                         {p.given, p.planned}, stray);
#endif
  return sees;
}

DEVICE bool any_row_sees(const Params &p, const Item &item, int kv_head, int key) {
  bool sees = false;
#pragma unroll 1
  for (int index = 0; index < item.rows && !sees; index++) {
    Row row = row_of(p, item, kv_head, index);
    sees = is_visible(p, item, row.token - item.q_begin, row.head, key);
  }
  return sees;
}

// Unlike fmaxf(), it keeps a NaN.
DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Transforms and masks a warp's 16 rows of S, for a tile of consecutive keys.
struct TileLogits {
  static constexpr float UNIT = SCORE_MOD ? LN_2 : 1; // a mod sees natural scores
  static constexpr bool ONLY_CAPS =
      SOFT_CAP && !ALIBI && !BIAS && !SCORE_MOD; // so the cap is the remaining scale
  // Beside 256 channels of O, no registers are free in which mask and bias could wait.
  static constexpr bool READS_LATE = V_DIM > 192;

  int position[2], head[2];
  float scale[2], slope[2], cap;
  MaskTile mask; // these three are of the tile that was last fetched
  BiasTile bias;
  Columns visible[2];
  int end_key;
  Window window;
  int kv_head, first_row, step;
  mods::Site site;                   // of the request's first key, with no head or query
  bool is_positive;                  // the scale
  int first_position, last_position; // of the warp's rows

  // `first` is the warp's first row in the item, of which only every `step`th counts.
  DEVICE TileLogits(const Params &p, const Item &item, int kv_head, int first, int step = 1)
      : cap(p.soft_cap), end_key(uniform(Walk::key_limit(item))), window(p, item), kv_head(kv_head),
        first_row(first), step(step) {
    if (KV_SKIP) window.skip = uniform(window.skip);
    if (ATTENTION_CHUNK) window.phase = uniform(window.phase);
    if (SCORE_MOD || MASK_MOD) site = first_site(p, item);
    float whole_scale =
        p.scale * scale_at(p.q_scale_tensor, item, kv_head) * scale_at(p.k_scale_tensor, item, kv_head);
    is_positive = SCALE_TENSORS ? uniform(whole_scale > 0) : whole_scale > 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Row row = row_of(p, item, kv_head, (first + fragment_row(half)) * step);
      int query = row.token - item.q_begin;
      position[half] = query + first_query(p, item);
      head[half] = row.head;
      scale[half] = whole_scale;
      if (ALIBI) slope[half] = LOG2_E * *row.in<float>(p.slopes);
    }
    if (MASK && !READS_LATE) locate(p, item, p.mask, mask);
    if (BIAS && !READS_LATE) locate(p, item, p.bias, bias);
    first_position = __shfl_sync(ALL_LANES, position[0], 0);
    last_position = __shfl_sync(ALL_LANES, position[1], WARP - 1);
  }

  static DEVICE mods::Site first_site(const Params &p, const Item &item) {
    int q_len = uniform(item.q_len), kv_len = uniform(item.kv_len);
    firt_position at = position_of(p, item);
    if (Q_START || KV_SKIP) at = {uniform(at.shift), uniform(at.kv_start), KV_SKIP ? uniform(at.skip) : 0};
    return {uniform(item.request),
            0,
            0,
            at.kv_start,
            uniform(item.q_begin),
            q_len,
            kv_len - at.skip,
            at.kv_start + kv_len - q_len + at.shift};
  }

  DEVICE void locate(const Params &p, const Item &item, const firt_broadcast &tensor,
                     BroadcastRows &to) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int index = (first_row + fragment_row(half)) * step;
      Row row = row_of(p, item, kv_head, READS_LATE ? pinned(u32(index)) : index);
      to.rows[half] = row_in(tensor, item, window.skip, row.token - item.q_begin, row.head);
    }
  }

  DEVICE int kv_len(const Item &item) const { return Walk::IS_DENSE ? item.kv_len : end_key; }

  DEVICE void read(const Params &p, const Item &item, KeyTile at) {
    if (MASK && READS_LATE) locate(p, item, p.mask, mask);
    if (BIAS && READS_LATE) locate(p, item, p.bias, bias);
    if (BIAS) bias.read(p, at.key, window.skip, kv_len(item));
    if (MASK) mask.read(p, at.key, at.partial);
  }

  // With a mask, it also leaves in `visible` all that apply_mask() needs.
  DEVICE void arrange(const Params &p, const Item &item, KeyTile &at) {
    if (BIAS) bias.arrange();
    if (!MASK) return;
    visible[0] = visible[1] = columns_before(TILE_KV);
    if (at.partial) {
      mask.arrange(p, at.key, window.skip, kv_len(item));
      visible[0] = mask.shown[0], visible[1] = mask.shown[1];
      if (!LISTS_TILES && !MASK_MOD) at.partial = mask.hides_any();
    }
    if (sees_all(p, {at.key})) return;
#pragma unroll
    for (int half = 0; half < 2; half++)
      visible[half] &= columns_in_range(p, half, at.key + fragment_column());
  }

  // A tile takes two steps before apply(), so that other work can hide the latency of its mask and bias.
  DEVICE KeyTile fetch(const Params &p, const Item &item, int place) {
    KeyTile at = Walk::tile_at(p, item, place);
    at.partial |= MASK && !LISTS_TILES;
    if (!READS_LATE) read(p, item, at);
    if (BIAS && READS_LATE) locate(p, item, p.bias, bias), bias.prefetch<BiasTile::BYTES>(p.bias, at.key);
    return at;
  }

  DEVICE KeyTile classify(const Params &p, const Item &item, KeyTile at) {
    if (!READS_LATE) arrange(p, item, at);
    return at;
  }

  DEVICE bool sees_any(const Params &p, int key) const {
    return key * KV_STEP <= window.last(p, last_position) &&
           (key + TILE_KV) * KV_STEP > window.first(p, first_position);
  }

  DEVICE bool sees_all(const Params &p, KeyTile at) const {
    int key = at.key, last = key + TILE_KV - 1;
    return !at.partial & (last < end_key) & (last * KV_STEP <= window.last(p, first_position)) &
           (key * KV_STEP >= window.first(p, last_position));
  }

  // Whether the tile may hold a key that no row of the item sees. If it does, every warp says so.
  DEVICE bool may_hide_keys(const Params &p, KeyTile at) const {
    return LISTS_TILES ? at.has_unseen : BIAS || !sees_all(p, at);
  }

  // A plain positive scale is left to the softmax, which gets it for free in a fused multiply-add.
  DEVICE bool scales_here() const { return SOFT_CAP || ALIBI || BIAS || SCORE_MOD || !is_positive; }
  DEVICE float remaining_scale(int half) const {
    return SCORE_MOD ? LOG2_E : ONLY_CAPS ? cap : scales_here() ? 1 : scale[half];
  }

  DEVICE bool is_plain(const Params &p, KeyTile at) const { return !scales_here() & sees_all(p, at); }

  // Turns the tile of Q K^T that was last classified into base-2 logits, but for remaining_scale(). It does
  // nothing to a tile that is_plain().
  template <int N>
  DEVICE void apply(const Params &p, const Item &item, Fragment<N> &S, KeyTile at) {
    int key = at.key + fragment_column();
    if (READS_LATE) read(p, item, at), arrange(p, item, at);
    if (ALIBI && !BATCH_INVARIANT && (at.key + TILE_KV - 1) * KV_STEP <= first_position)
      transform<true>(S, key);
    else if (scales_here())
      transform<false>(S, key);
#if SCORE_MOD
    check_indices(p, item, S, key);
    int stray;
    for_each(S, [&](float &x, int half, int column) { x = score_mod(p, x, half, key + column, stray); });
#endif
    if (BIAS)
      for_each(S, [&](float &x, int half, int column) {
        if (bias.at(half, column) == -infinity()) x = -infinity(); // even if its key is NaN
      });
    if (!sees_all(p, at)) apply_mask(p, S, key);
  }

#if SCORE_MOD
  DEVICE float score_mod(const Params &p, float score, int half, int key, int &stray) const {
    stray = 0;
    return mods::score_mod(score, site_at(half, key), {p.given, p.planned}, stray);
  }

  // Reports an index outside a tensor, unless its key is hidden. Only the mod's indices are used here, so the
  // compiler drops the rest of it.
  template <int N>
  DEVICE void check_indices(const Params &p, const Item &item, Fragment<N> &S, int key) const {
    int stray, param = 0;
    bool strays = false;
    for_each(S, [&](float x, int half, int column) {
      score_mod(p, x, half, key + column, stray), strays |= stray;
    });
    if (!LIKELY(!strays)) {
      Columns columns[2] = {};
      for_each(S, [&](float x, int half, int column) {
        score_mod(p, x, half, key + column, stray);
        if (stray) columns[half] |= Columns(1) << bit_of_column(column), param = stray;
      });
#pragma unroll
      for (int half = 0; half < 2; half++)
#pragma unroll 1
        for (Columns left = columns[half] & columns_in_range(p, half, key); left; left &= left - 1) {
          int stray_key = key + column_of_bit(__ffsll(left) - 1);
          if (!is_visible(p, item, position[half] - first_query(p, item), head[half], stray_key)) continue;
          score_mod(p, 0, half, stray_key, stray); // another param may stray at a hidden key
          mods::report_stray(p.mailbox, "score_mod", stray ? stray : param, site_at(half, stray_key));
          break;
        }
    }
    __syncwarp();
  }
#endif

  DEVICE mods::Site site_at(int half, int key) const {
    return {site.request,
            head[half],
            site.kv_pos + position[half],
            site.kv_pos + key * KV_STEP,
            site.q_begin,
            site.q_len,
            site.kv_len,
            site.q_start};
  }

  DEVICE float scaled(float x, int half) const {
    if (!SOFT_CAP) return x * (scale[half] * UNIT);
    return (ONLY_CAPS ? 1 : cap * UNIT) * tanh_approx(x * (scale[half] * reciprocal_approx(cap)));
  }

  static DEVICE float with_bias(float x, float bias) {
    return fmaf(max_or_nan(bias, FIRT_LEAST_BIAS), SCORE_MOD ? 1 : LOG2_E, x);
  }

  // Where no key of the tile is after a query, ALiBi is linear, and takes an instruction less.
  template <bool IS_BEHIND, int N>
  DEVICE void transform(Fragment<N> &S, int key) const {
    for_each(S, [&](float &x, int half, int column) {
      x = scaled(x, half);
      float distance = position[half] - key * KV_STEP, step = ALIBI ? slope[half] * UNIT : 0;
      if (ALIBI && IS_BEHIND) x += fmaf(step, column * KV_STEP, -step * distance);
      if (ALIBI && !IS_BEHIND) x -= step * fabsf(distance - column * KV_STEP);
      if (BIAS) x = with_bias(x, bias.at(half, column));
    });
  }

  // Testing bits takes a third of the instructions that comparing each column with both bounds does.
  DEVICE Columns columns_in_range(const Params &p, int half, int key) const {
    return columns_before(min(key_from(window.last(p, position[half]) + 1), end_key) - key) &
           ~columns_before(key_from(window.first(p, position[half])) - key);
  }

  template <int N>
  DEVICE void apply_mask(const Params &p, Fragment<N> &S, int key) const {
    Columns in_range[2] = {MASK ? visible[0] : columns_in_range(p, 0, key),
                           MASK ? visible[1] : columns_in_range(p, 1, key)};
    for_each(S, [&](float &x, int half, int column) {
      int bit = bit_of_column(column);
      bool sees = u32(in_range[half] >> bit / 32 * 32) & 1u << bit % 32;
#if MASK_MOD
      int stray = 0; // planning has reported those
      sees &= mods::mask_mod(site_at(half, key + column), {p.given, p.planned}, stray);
#endif
      if (!sees) x = -infinity();
    });
  }
};
