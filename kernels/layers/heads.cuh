// RoPE and the append: moves the heads of each token, and may turn and scale them on the way.
//
// The threads along x share a token, or a slice of one. Each first asks for its pairs of vectors. While those
// travel, one thread for each token looks up its position and its page, and the block works out the
// frequencies and then a cosine and sine for each token and frequency. These sit in shared memory, for all
// heads. Both channels of a turn are read and written by the same thread, so it can work in place.
#pragma once

#include "layers/indices.cuh"
#include "layers/vector.cuh"

// Where the two channels of a turn are: in the two vectors of a pair, or side by side in one.
enum class Turns { NONE, ACROSS, WITHIN };

// Angles

// A cosine and a sine for each token of the block and each frequency, both times the amplitude.
struct alignas(FIRT_WIDE) Angles {
  // Threads read runs of up to eight, which without the gaps would all start in the same two banks.
  static constexpr int RUN = 8, GAP = 2;
  float2 padded[FIRT_MOST_FREQUENCIES / RUN * (RUN + GAP)];

  DEVICE float2 &operator[](u32 i) { return padded[i + i / RUN * GAP]; }

  // `first` is a multiple of COUNT.
  template <int COUNT>
  DEVICE void read(u32 first, float2 (&run)[COUNT]) {
    const float2 *start = &(*this)[first];
    if constexpr (COUNT == 1) run[0] = *start;
#pragma unroll
    for (int i = 0; i + 1 < COUNT; i += 2) {
      float4 two = *reinterpret_cast<const float4 *>(start + i);
      run[i] = {two.x, two.y}, run[i + 1] = {two.z, two.w};
    }
  }
};

// Whole turns are dropped in float64. In f32 the angle at a position of a million would be off by 0.03.
DEVICE float2 angle_of(double frequency, i64 position, float amplitude) {
  double turns = frequency * double(position);
  float sine, cosine;
  sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
  return {amplitude * cosine, amplitude * sine};
}

DEVICE void turn(float &x, float &y, float2 angle) {
  float turned = x * angle.x - y * angle.y;
  y = y * angle.x + x * angle.y;
  x = turned;
}

// Scales

// x / scale, as a float that `To` rounds as it would round the float64 quotient. With scales such as 0.1 many
// quotients are exact ties in FP8, so a product in f32 would often differ from the reference by a whole step.
template <class To>
DEVICE float quotient(float x, const firt_part &part) {
  double estimate = x * part.inverse_scale;
  double exact = fma(-fma(estimate, part.scale, -double(x)), part.inverse_scale, estimate);
  constexpr u32 LOST_BITS = (1 << 29) - 1;
  u32 odd = __float_as_uint(__double2float_rz(exact)) | ((__double2loint(exact) & LOST_BITS) != 0);
  return fabsf(x) == infinity() ? x : SAME<To, float> ? float(exact) : __uint_as_float(odd);
}

// Pairs

template <class Type, int WIDTH, Turns TURNS>
struct Pair {
  const firt_part *part;
  int head, number; // within the head
  bool exists;
  Vector<Type, WIDTH> vectors[2];

  DEVICE void locate(const firt_heads_arguments &arguments, i64 token, int pair) {
    int index = 0;
#pragma unroll
    for (int i = 1; i < FIRT_MOST_PARTS; i++) index += pair >= arguments.parts[i].first_pair;
    part = &arguments.parts[index];
    exists = token < arguments.tokens && pair < arguments.pairs;
    u32 in_part = pair - part->first_pair;
    head = int(firt_divide(in_part, &part->head_pairs));
    number = in_part - head * int(part->head_pairs.value);
  }

  DEVICE int channel(int half) const { return number * (WIDTH > 1 ? WIDTH : part->step) + half * part->gap; }
  DEVICE bool has(int half) const { return exists && (half == 0 || channel(half) < part->channels); }

  DEVICE i64 offset_in(const firt_heads &heads, int half) const {
    return head * heads.head + offset_in_row<WIDTH>(channel(half), heads.channel);
  }

  DEVICE void load(i64 token) {
    const firt_heads &from = part->from;
#pragma unroll
    for (int half = 0; half < 2; half++)
      if (has(half)) vectors[half].load(from.data, token * from.token + offset_in(from, half));
  }

  DEVICE void turn_all(float (&x)[2][WIDTH], Angles &angles, u32 first_angle) const {
    if constexpr (TURNS == Turns::ACROSS) {
      float2 run[WIDTH];
      angles.read(first_angle + number * WIDTH, run);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) turn(x[0][i], x[1][i], run[i]);
    } else if constexpr (TURNS == Turns::WITHIN) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float2 run[WIDTH / 2];
        angles.read(first_angle + channel(half) / 2, run);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) turn(x[half][2 * i], x[half][2 * i + 1], run[i]);
      }
    }
  }

  template <class To>
  DEVICE void store(const Vector<To, WIDTH> &vector, i64 start, int half) const {
    if (has(half)) vector.store(part->to.data, start + offset_in(part->to, half));
  }

  template <class To, bool MAY_SCALE>
  DEVICE void store_as(float (&x)[2][WIDTH], i64 start) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (MAY_SCALE && part->is_scaled)
        for (float &value : x[half]) value = quotient<To>(value, *part);
      store(Vector<To, WIDTH>::of([&](int i) { return x[half][i]; }), start, half);
    }
  }

  // Keys and Values are void if there is no cache.
  template <class Keys, class Values>
  DEVICE void deliver(i64 token, const Place &place, Angles &angles, u32 first_angle) const {
    constexpr bool HAS_CACHE = !SAME<Keys, void>;
    bool is_cached = HAS_CACHE && (TURNS == Turns::NONE || part->home != FIRT_TO_TOKENS);
    bool turns = TURNS != Turns::NONE && part->turns;
    if (!exists || (is_cached && place.page < 0) || (turns && place.position == FIRT_NO_POSITION)) return;
    i64 start = is_cached ? place.page * part->to.page + place.offset * part->to.token : token * part->to.token;
    bool is_value = part->home == FIRT_TO_V_CACHE;
    bool keeps_type = !is_cached || (is_value ? SAME<Values, Type> : SAME<Keys, Type>);
    if (keeps_type && !turns && !(HAS_CACHE && part->is_scaled)) {
      store(vectors[0], start, 0);
      store(vectors[1], start, 1);
      return;
    }

    float x[2][WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) x[0][i] = vectors[0][i], x[1][i] = vectors[1][i];
    if (turns) turn_all(x, angles, first_angle);
    if (!is_cached) return store_as<Type, false>(x, start);
    if constexpr (HAS_CACHE) {
      if (SAME<Keys, Values> || !is_value)
        store_as<Keys, true>(x, start);
      else
        store_as<Values, true>(x, start);
    }
  }
};

// The block

template <bool HAS_CACHE>
DEVICE Place place_of(const firt_heads_arguments &arguments, i64 token) {
  if (token >= arguments.tokens) return nowhere();
  i64 given = arguments.positions.data ? entry_of(arguments.positions, token) : 0;
  Place place = HAS_CACHE ? place_in_cache(arguments.paging, token) : nowhere();
  if (arguments.positions.data) place.position = given;
  return place;
}

template <class Type, int WIDTH, Turns TURNS, class Keys, class Values>
DEVICE void move_heads(const firt_heads_arguments &arguments) {
  __shared__ Place places[FIRT_MOST_BLOCK_TOKENS];
  __shared__ double frequencies[FIRT_MOST_FREQUENCIES];
  __shared__ Angles angles;
  const firt_spectrum &spectrum = arguments.spectrum;
  u32 group = u32(firt_divide(blockIdx.x, &arguments.slices));
  u32 slice = blockIdx.x - group * u32(arguments.slices.value), first_angle = threadIdx.y * spectrum.frequencies;
  i64 token = i64(group) * blockDim.y + threadIdx.y;
  Pair<Type, WIDTH, TURNS> pairs[FIRT_THREAD_PAIRS];
#pragma unroll
  for (int i = 0; i < FIRT_THREAD_PAIRS; i++)
    pairs[i].locate(arguments, token, (slice * FIRT_THREAD_PAIRS + i) * blockDim.x + threadIdx.x);
  wait_for_predecessor();
  release_successor();

#pragma unroll
  for (auto &pair : pairs) pair.load(token);
  if (threadIdx.x == blockDim.x - 1) // the first threads have the frequencies
    places[threadIdx.y] = place_of<!SAME<Keys, void>>(arguments, token);
  if constexpr (TURNS != Turns::NONE) {
#pragma unroll 1
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < spectrum.frequencies; i += blockDim.x * blockDim.y)
      frequencies[i] = firt_frequency(&spectrum, i);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < spectrum.frequencies; i += blockDim.x)
      angles[first_angle + i] = angle_of(frequencies[i], places[threadIdx.y].position, spectrum.amplitude);
  }
  __syncthreads();
#pragma unroll
  for (auto &pair : pairs) pair.template deliver<Keys, Values>(token, places[threadIdx.y], angles, first_angle);
}

template <class Type, int WIDTH, Turns TURNS>
__global__ void __launch_bounds__(FIRT_THREADS, 4) rope(const __grid_constant__ firt_heads_arguments arguments) {
  move_heads<Type, WIDTH, TURNS, void, void>(arguments);
}

template <class Type, int WIDTH, Turns TURNS, class Keys, class Values>
__global__ void __launch_bounds__(FIRT_THREADS, 4)
    append_kv(const __grid_constant__ firt_heads_arguments arguments) {
  move_heads<Type, WIDTH, TURNS, Keys, Values>(arguments);
}
