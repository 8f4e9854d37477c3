// How K and V are stored, and how their bytes become the operands of a GEMM.
//
// A token's K is a part, which blocks may scale, and then a tail that is stored apart: k_rope, or the bf16
// channels of a packed format. V has a tail only where it is a view of such a K. The stub also defines:
// - CONVERTS, if the loader makes operands of a tile, which otherwise holds the bytes as they are stored;
// - PACKED, if a token's scales start on a word and are padded to one;
// - KV_ALIGNMENT, 16 or 8, for a row whose size would allow more.

// A tile in shared memory is a run of panels, each 128 bytes of every row. A part starts a new panel.
constexpr int CHUNK = 16, PANEL = 128, PANEL_CHUNKS = PANEL / CHUNK;

template <class Values, int COUNT, class Scales = float, int EACH = 0>
struct Part {
  using Format = Values;
  using Scale = Scales; // float, e4m3 or e8m0
  static constexpr int CHANNELS = COUNT, BYTES = CHANNELS * Format::BITS / 8;
  static constexpr int PANELS = divide_up(CONVERTS ? 2 * CHANNELS : BYTES, PANEL);
  static constexpr int BLOCK = EACH ? EACH : 1; // the channels of one scale
  static constexpr int SCALES = EACH ? divide_up(CHANNELS, BLOCK) : 0,
                       SCALE_BYTES = SAME<Scale, float> ? 4 : 1;
  static constexpr int PAIRS = 16 / Format::BITS; // in a register

  // The bits of a channel's scale. Channels of padding take the last one.
  static DEVICE u32 scale_of(const char *row, u32 channel) {
    if constexpr (!SCALES) return 0;
    u32 index = SCALES == 1 ? 0 : CHANNELS % 256 ? min(channel / BLOCK, SCALES - 1) : channel / BLOCK;
    return SCALE_BYTES == 4 ? reinterpret_cast<const u32 *>(row)[index] : u8(row[index]);
  }
};

using KPart = Part<K_PART>;
using KTail = Part<K_TAIL>;
using VPart = Part<V_PART>;
using VTail = Part<V_TAIL>;

template <class Scale>
DEVICE float decode_scale(u32 bits) {
  if constexpr (SAME<Scale, format::e4m3>)
    return unpack_pair<format::f16>(widen_to_f16<Scale, false>(bits).x).x;
  if constexpr (SAME<Scale, float>) return __uint_as_float(bits);
  float power = __uint_as_float(max(bits << 23, 1u << 22));
  return fmaf(power, 0, power); // 255 is NaN, not infinity
}

// In NVFP4, f16 holds every product exactly.
template <class Part, class To>
constexpr bool IS_NVFP4 = SAME<typename Part::Format, format::e2m1> &&SAME<typename Part::Scale, format::e4m3>
    &&SAME<To, format::f16>;

// What a GEMM's result must be multiplied by. Leaving NVFP4 in the unit that e2m1_to_f16 gives it saves a
// product for each pair, and f16's subnormals still hold every value. Sums in f16 could not take that.
template <class Part, class To>
constexpr float UNIT = IS_NVFP4<Part, To> && !CONVERTS && !HALF_SCORES ? 1 / E2M1_IN_F16 : 1;

// A register of stored values as Part::PAIRS pairs of the format To. The first value of each pair is
// multiplied by one scale and the second by another, and rounded once.
//
// FP8 is paired as widen_to_f16<Format, CROSSED> does it, and FP4 as e2m1_to_f16 does.
template <class Part, class To, bool CROSSED>
struct Operand {
  using From = typename Part::Format;
  u32 pairs[Part::PAIRS];

  DEVICE Operand(u32 stored, u32 first_scale, u32 second_scale) {
    if constexpr (IS_NVFP4<Part, To>) {
      *this = {stored, widen_to_f16<format::e4m3, false>(first_scale | second_scale << 8).x};
    } else {
      widen(stored);
#pragma unroll
      for (u32 &pair : pairs) pair = scaled(pair, first_scale, second_scale);
    }
  }

  // NVFP4, with its two scales as f16.
  DEVICE Operand(u32 stored, u32 scales) {
    constexpr u32 TWO_TO_7 = 0x58005800;
    auto raised = [](u32 pair) { return UNIT<Part, To> == 1 ? multiply_f16x2(pair, TWO_TO_7) : pair; };
    widen(stored);
#pragma unroll
    for (u32 &pair : pairs) pair = raised(multiply_f16x2(pair, raised(scales)));
  }

private:
  DEVICE void widen(u32 stored) {
    if constexpr (IS_HALF<From>) {
      pairs[0] = stored;
    } else if constexpr (IS_FP8<From>) {
      uint2 wide = widen_to_f16<From, CROSSED>(stored);
      pairs[0] = wide.x, pairs[1] = wide.y;
    } else {
      uint4 wide = e2m1_to_f16(stored);
      pairs[0] = wide.x, pairs[1] = wide.y, pairs[2] = wide.z, pairs[3] = wide.w;
    }
  }

  static DEVICE u32 scaled(u32 pair, u32 first, u32 second) {
    using Scale = typename Part::Scale;
    constexpr bool IS_F16 = !SAME<From, format::bf16>;
    if constexpr (!Part::SCALES && IS_F16 == SAME<To, format::f16>) return pair;
    float2 both = IS_F16 ? unpack_pair<format::f16>(pair) : unpack_pair<format::bf16>(pair);
    if constexpr (Part::SCALES > 0) {
      constexpr float FACTOR = SAME<From, format::e2m1> ? 1 / E2M1_IN_F16 : 1;
      both.x *= FACTOR * decode_scale<Scale>(first), both.y *= FACTOR * decode_scale<Scale>(second);
    }
    return pack_pair<To>(both.x, both.y);
  }
};

// Where K is cheaper to make f16 than bf16, a row of bf16 queries becomes f16 too. It is scaled by a power of
// two that puts its largest element near 2^14, which loses nothing that the dot product would keep.
constexpr bool NARROWS_Q = SAME<QFormat, format::bf16> && SAME<QkFormat, format::f16>;

// Four lanes share a row.
struct Narrowing {
  float largest = 0, power;

  DEVICE void see(u32 pair) {
    float2 both = unpack_pair<format::bf16>(pair);
    largest = fmaxf(largest, fmaxf(fabsf(both.x), fabsf(both.y)));
  }

  // After the whole row was seen. Returns the inverse of the power.
  DEVICE float choose() {
    int exponent = max(int(__float_as_uint(warp_reduce<Max>(largest, 4)) >> 23) - 127 - 14, -64);
    power = __uint_as_float((127 - exponent) << 23);
    return __uint_as_float((127 + exponent) << 23);
  }

  DEVICE u32 narrow(u32 pair) const {
    float2 both = unpack_pair<format::bf16>(pair);
    return pack_pair<format::f16>(both.x * power, both.y * power);
  }
};
