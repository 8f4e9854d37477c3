// Reads `mask` and `bias` for a warp's 16 rows by TILE_KV keys, into the layout of S.
//
// The four lanes of a row read it in whole vectors, and then exchange what they got. Rows that are not dense,
// and tiles that reach outside the tensor, are read an entry at a time.

constexpr int VECTOR = sizeof(uint4);

// A bit for each of a thread's columns of one row: bit 2n + i is column 8n + fragment_column() + i.
using Columns = u64;

// Those before `end`, which leaves out the thread's fragment_column().
DEVICE Columns columns_before(int end) {
  u32 rounded = min(max(end + 6, 0), TILE_KV + 6);
  return (Columns(1) << ((rounded + 1) / 8 + rounded / 8)) - 1; // the even columns, and the odd ones
}

DEVICE int bit_of_column(int column) { return column / 8 * 2 + column % 2; }
DEVICE int column_of_bit(int bit) { return bit / 2 * 8 + bit % 2; }

// Four lanes that each hold a pair from each of four blocks of 8 columns come to hold one block each, or the
// other way round.
DEVICE uint4 transpose_in_quad(uint4 m) {
  auto swap = [](u32 &low, u32 &high, int distance) {
    bool upper = lane_index() & distance;
    u32 theirs = __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
    low = upper ? theirs : low;
    high = upper ? high : theirs;
  };
  swap(m.x, m.y, 1), swap(m.z, m.w, 1);
  swap(m.x, m.z, 2), swap(m.y, m.w, 2);
  return m;
}

// Makes each byte 1 if it is not 0.
DEVICE uint4 to_booleans(uint4 bytes) {
  auto of = [](u32 word) { return (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) >> 7 & 0x01010101; };
  return {of(bytes.x), of(bytes.y), of(bytes.z), of(bytes.w)};
}

// Appends 16 bytes of 0 or 1 below `bits`, a bit each. A product gathers those of two words in its top byte.
DEVICE u32 append_booleans(u32 bits, uint4 bytes) {
  bits = __funnelshift_l((bytes.z + bytes.w * 16) * 0x01020408, bits, 8);
  return __funnelshift_l((bytes.x + bytes.y * 16) * 0x01020408, bits, 8);
}

// Where a row's entry for the request's key 0 lies, or would if kv_skip did not leave it out.
DEVICE const char *row_in(const firt_broadcast &t, const Item &item, int skip, int query, int head) {
  if (t.is_flat) return t.data + item.mask_begin + i64(query) * (item.kv_len - skip) - skip;
  return t.data + item.request * t.request + head * t.head + query * t.query - skip * t.key;
}

// A thread's two rows of a tensor.
struct BroadcastRows {
  const char *rows[2];

  // Whether the warp may read the BYTES from each of `starts` in pieces of ALIGNMENT.
  template <int ENTRY_BYTES, int BYTES, int ALIGNMENT>
  static DEVICE bool can_read_wide(const firt_broadcast &t, const char *const (&starts)[2]) {
    auto fits = [&](const char *start) {
      return (start >= t.begin) & (start + BYTES <= t.end) & (u64(start) % ALIGNMENT == 0);
    };
    return __all_sync(ALL_LANES, (t.key == ENTRY_BYTES) & fits(starts[0]) & fits(starts[1]));
  }

  // Asks L2 for a tile.
  template <int ENTRY_BYTES>
  DEVICE void prefetch(const firt_broadcast &t, int key) const {
#pragma unroll
    for (const char *row : rows) {
      const char *own = row + (key + lane_index() % 4 * (TILE_KV - 1) / 3) * ENTRY_BYTES;
      if (own >= t.begin && own < t.end) prefetch_line(own);
    }
  }

  // Keys that the request lacks stand for its nearest.
  template <class Entry>
  DEVICE Entry entry(const firt_broadcast &t, int half, int key, int first_key, int end_key) const {
    return *reinterpret_cast<const Entry *>(rows[half] +
                                            i64(max(min(key, end_key - 1), first_key)) * int(t.key));
  }
};

// Here and for bias, read() starts the loads of a tile, and arrange() waits for them.
struct MaskTile : BroadcastRows {
  static constexpr int VECTORS = TILE_KV / VECTOR + 1; // since a row may start anywhere in the first
  static constexpr int WORDS = divide_up(VECTORS, 2);  // of their bits: a lane makes every fourth
  static constexpr int OWN = VECTORS / 8 * 2 + (VECTORS % 8 < 2 ? VECTORS % 8 : 2);
  uint4 vectors[2][OWN];
  bool is_wide;
  Columns shown[2];

  DEVICE void read(const Params &p, int key, bool is_needed) {
    const char *starts[2] = {rows[0] + key, rows[1] + key};
    is_wide = is_needed && can_read_wide<1, VECTORS * VECTOR, 1>(p.mask, starts);
    if (!is_wide) return each_vector([](uint4 &v) { v = {}; }); // or the last tile's would stay in registers
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) {
      const char *start = starts[i % 2];
      int n = i / 2, vector = min(n / 2 * 8 + lane_index() % 4 * 2 + n % 2, VECTORS - 1);
      vectors[i % 2][n] = reinterpret_cast<const uint4 *>(start - u64(start) % VECTOR)[vector];
    }
  }

  DEVICE void arrange(const Params &p, int key, int first_key, int end_key) {
    if (LIKELY(is_wide)) {
      u32 all = 0;
      each_vector([&](uint4 &v) { all |= v.x | v.y | v.z | v.w; });
      if (!LIKELY(__all_sync(ALL_LANES, !(all & ~0x01010101))))
        each_vector([](uint4 &v) { v = to_booleans(v); });
      shown[0] = gather(0, key), shown[1] = gather(1, key);
    } else {
      shown[0] = shown[1] = 0;
#pragma unroll 4
      for (int bit = 0; bit < TILE_KV / 4; bit++) {
        int own_key = key + fragment_column() + column_of_bit(bit);
#pragma unroll
        for (int half = 0; half < 2; half++)
          shown[half] |= Columns(entry<u8>(p.mask, half, own_key, first_key, end_key) != 0) << bit;
      }
    }
    shown[0] &= columns_before(TILE_KV), shown[1] &= columns_before(TILE_KV);
  }

  DEVICE bool hides_any() const {
    return __any_sync(ALL_LANES, (shown[0] & shown[1]) != columns_before(TILE_KV));
  }

private:
  template <class Visit>
  DEVICE void each_vector(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) visit(vectors[i % 2][i / 2]);
  }

  // Each lane turns two vectors into a word of bits, and then takes its own columns from all the words.
  DEVICE Columns gather(int half, int key) const {
    u32 words[WORDS + 1] = {};
#pragma unroll
    for (int n = 0; n < OWN; n += 2) {
      u32 bits = n + 1 < OWN ? append_booleans(0, vectors[half][(n + 1) % OWN]) : 0;
      bits = append_booleans(bits, vectors[half][n]);
#pragma unroll
      for (int i = 2 * n; i < 2 * n + 4 && i < WORDS; i++) words[i] = __shfl_sync(ALL_LANES, bits, i % 4, 4);
    }
    int shift = u64(rows[half] + key) % VECTOR + fragment_column();
    Columns columns = 0;
#pragma unroll
    for (int i = 0; i < divide_up(TILE_KV, 32); i++) {
      u32 pairs = __funnelshift_r(words[i], words[i + 1], shift) & 0x03030303;
      columns |= Columns(pairs * 0x01041040 >> 24) << 8 * i; // the product gathers the four pairs
    }
    return columns;
  }
};

// The host's stub defines BIAS_TYPE: format::f16, format::bf16 or float. A template, so that only the code
// for that one is compiled.
template <class Type>
struct BiasTileOf : BroadcastRows {
  static constexpr int BYTES = IS_HALF<Type> ? 2 : 4, BLOCKS = TILE_KV / 8;
  // A 16-bit vector is read as a block of 8 columns, and an f32 one as the thread's pairs of two blocks.
  static constexpr int VECTORS = divide_up(BLOCKS, 8 / BYTES);
  uint4 vectors[2][VECTORS];

  static DEVICE float value_at(const char *address) {
    if constexpr (IS_HALF<Type>)
      return unpack_pair<Type>(*reinterpret_cast<const u16 *>(address)).x;
    else
      return *reinterpret_cast<const float *>(address);
  }

  DEVICE void read(const Params &p, int key, int first_key, int end_key) {
    const char *starts[2] = {rows[0] + key * BYTES, rows[1] + key * BYTES};
    if (LIKELY((can_read_wide < BYTES, TILE_KV * BYTES, IS_HALF<Type> ? VECTOR : 8 > (p.bias, starts)))) {
#pragma unroll
      for (int i = 0; i < 2 * VECTORS; i++) vectors[i % 2][i / 2] = read_wide(starts[i % 2], i / 2);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * VECTORS; i++) vectors[i % 2][i / 2] = {};
      // Unrolled, these loads would take more registers than are left, so the vectors move up in turn.
#pragma unroll 1
    for (int n = 0; n < VECTORS; n++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        auto word = [&](int i) -> u32 {
          int own = key + column_of(n, i);
          if (!IS_HALF<Type>) return entry<u32>(p.bias, half, own, first_key, end_key);
          return entry<u16>(p.bias, half, own, first_key, end_key) |
                 u32(entry<u16>(p.bias, half, own + 1, first_key, end_key)) << 16;
        };
#pragma unroll
        for (int i = 1; i < VECTORS; i++) vectors[half][i - 1] = vectors[half][i];
        vectors[half][VECTORS - 1] = {word(0), word(1), word(2), word(3)};
      }
  }

  DEVICE void arrange() {
#pragma unroll
    for (int i = 0; IS_HALF<Type> && i < 2 * VECTORS; i++)
      vectors[i % 2][i / 2] = transpose_in_quad(vectors[i % 2][i / 2]);
  }

  // `column` leaves out the thread's fragment_column().
  DEVICE float at(int half, int column) const {
    int index = IS_HALF<Type> ? column / 8 : bit_of_column(column);
    uint4 v = vectors[half][index / 4];
    u32 word = index % 4 == 0 ? v.x : index % 4 == 1 ? v.y : index % 4 == 2 ? v.z : v.w;
    if constexpr (IS_HALF<Type>)
      return column % 2 ? unpack_pair<Type>(word).y : unpack_pair<Type>(word).x;
    else
      return __uint_as_float(word);
  }

private:
  // Where a word of the thread's vector `n` starts.
  static DEVICE int column_of(int n, int word) {
    if (IS_HALF<Type>) return 8 * min(4 * n + lane_index() % 4, BLOCKS - 1) + 2 * word;
    return 16 * n + column_of_bit(word) + fragment_column();
  }

  static DEVICE uint4 read_wide(const char *start, int n) {
    if (IS_HALF<Type>) return *reinterpret_cast<const uint4 *>(start + column_of(n, 0) * BYTES);
    uint2 low = *reinterpret_cast<const uint2 *>(start + column_of(n, 0) * BYTES);
    uint2 high = *reinterpret_cast<const uint2 *>(start + column_of(n, 2) * BYTES);
    return {low.x, low.y, high.x, high.y};
  }
};

using BiasTile = BiasTileOf<BIAS_TYPE>;
