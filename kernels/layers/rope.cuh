// RoPE and the append: moves the heads of each token, and may rotate and scale them on the way.
//
// A thread has one pair of vectors of one head, at the same place in FIRT_THREAD_TOKENS tokens, and first
// asks for those. While they travel, one thread for each token looks up its position and its page, and the
// block works out the frequencies and then a cosine and sine for each token and frequency. These sit in
// shared memory, for all heads. Both channels of a rotation are read and written by the same thread, so it
// can work in place.
//
// Kernels with EXTRAS also follow a firt_rope_extras, at some cost for each angle. The others do not read it.
// Those with a type of Table look the cosines and sines up, and work out no angle.
#pragma once

#include "common/vector.cuh"
#include "layers/indices.cuh"

// Where the two channels of a rotation are: in the two vectors of a pair, or side by side in one.
enum class Rotary { NONE, ACROSS, WITHIN };

// Angles

// A cosine and a sine for each token of the block and each frequency, both times the amplitude.
struct alignas(FIRT_WIDE) Angles {
  // Threads read runs of up to eight, which without the gaps would all start in the same two banks.
  static constexpr int RUN = 8, GAP = 2;
  float2 padded[FIRT_MOST_ANGLES / RUN * (RUN + GAP)];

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

// Whole cycles are dropped in float64. In f32 the angle at a position of a million would be off by 0.03.
DEVICE float2 angle_of(double cycles, float amplitude) {
  float sine, cosine;
  sincospif(2 * float(cycles - rint(cycles)), &sine, &cosine);
  return {amplitude * cosine, amplitude * sine};
}

DEVICE void rotate(float &x, float &y, float2 angle) {
  float rotated = x * angle.x - y * angle.y;
  y = y * angle.x + x * angle.y;
  x = rotated;
}

// Scales

// x / scale, rounded to f32. With scales such as 0.1 many quotients are ties in FP8, so a bare product with
// the inverse would often be off by a whole step. One correction mends that wherever FP8 can tell, in a third
// of a division's instructions.
template <class To>
DEVICE float quotient(float x, const firt_part &part) {
  if constexpr (sizeof(typename Element<To>::Bits) > 1) return __fdiv_rn(x, part.scale);
  float estimate = x * part.inverse_scale;
  float corrected = fmaf(-fmaf(estimate, part.scale, -x), part.inverse_scale, estimate);
  return fabsf(estimate) == infinity() ? estimate : corrected;
}

// Pairs

// What a block shares.
struct Tokens {
  Angles angles;
  double frequencies[FIRT_MOST_FREQUENCIES];
  Place places[FIRT_MOST_BLOCK_TOKENS];
};

// Keys and Values are the types of the caches, or void if there are none.
template <class Type, int WIDTH, Rotary ROTARY, class Keys, class Values, bool SCALES, bool EXTRAS>
struct Pair {
  static constexpr bool HAS_CACHE = !SAME<Keys, void>;

  const firt_part &part;
  const char *from; // in the thread's first token
  char *to;         // in the first token of all, or the first slot
  int number;       // within the head
  int halves = 0;   // the vectors that it has
  Vector<Type, WIDTH> vectors[FIRT_THREAD_TOKENS][2] = {};

  static DEVICE const firt_part &part_of(const firt_rope_arguments &arguments, int pair) {
    int index = 0;
#pragma unroll
    for (int i = 1; i < FIRT_MOST_PARTS - !EXTRAS; i++) index += pair >= arguments.parts[i].first_pair;
    return arguments.parts[index];
  }

  DEVICE Pair(const firt_rope_arguments &arguments, i64 token, int pair) : part(part_of(arguments, pair)) {
    if (pair >= arguments.pairs) return;
    u32 in_part = pair - part.first_pair, head = u32(firt_divide(in_part, &part.head_pairs));
    number = in_part - head * u32(part.head_pairs.value);
    u32 channel = number * part.step;
    halves = channel + part.gap < part.channels ? 2 : 1;
    from = part.from.data + token * part.from.token + head * part.from.head + channel * part.from.channel;
    to = part.to.data + head * part.to.head + channel * part.to.channel;
  }

  // The bytes between a pair's vectors. Wide vectors lie only in dense rows.
  template <class Of>
  DEVICE i64 gap_in(const firt_heads &heads) const {
    return WIDTH > 1 ? u32(part.gap * sizeof(typename Element<Of>::Bits)) : part.gap * heads.channel;
  }

  DEVICE void load(int token) {
    if (halves == 0) return;
    const char *first = from + token * part.from.token;
    vectors[token][0].load(first);
    if (halves == 2) vectors[token][1].load(first + gap_in<Type>(part.from));
  }

  template <class To>
  DEVICE void store(const Vector<To, WIDTH> (&both)[2], char *first) const {
    both[0].store(first);
    if (halves == 2) both[1].store(first + gap_in<To>(part.to));
  }

  DEVICE void rotate_all(float (&x)[2][WIDTH], Angles &angles, u32 first_angle) const {
    if constexpr (ROTARY == Rotary::ACROSS) {
      float2 run[WIDTH];
      angles.read(first_angle + number * WIDTH, run);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) rotate(x[0][i], x[1][i], run[i]);
    } else if constexpr (ROTARY == Rotary::WITHIN) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float2 run[WIDTH / 2];
        angles.read(first_angle + (number * WIDTH + half * part.gap) / 2, run);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) rotate(x[half][2 * i], x[half][2 * i + 1], run[i]);
      }
    }
  }

  template <class To, bool SCALED>
  DEVICE void store_as(const float (&x)[2][WIDTH], char *first) const {
    auto convert = [&](const float *half) {
      return Vector<To, WIDTH>::of([&](int i) { return SCALED ? quotient<To>(half[i], part) : half[i]; });
    };
    store<To>({convert(x[0]), convert(x[1])}, first);
  }

  DEVICE void transform_and_store(const Vector<Type, WIDTH> (&both)[2], i64 token, const Place &place,
                                  Angles &angles, u32 first_angle, float temperature) const {
    if (halves == 0) return;
    bool is_cached = HAS_CACHE && (ROTARY == Rotary::NONE || part.destination != FIRT_TO_TOKENS);
    bool rotates = ROTARY != Rotary::NONE && part.rotates, has_temperature = EXTRAS && part.has_temperature;
    if ((is_cached && place.page < 0) || ((rotates || has_temperature) && place.position == FIRT_NO_POSITION))
      return;
    char *first =
        to + (is_cached ? place.page * part.to.page : 0) + (is_cached ? place.offset : token) * part.to.token;
    bool is_value = part.destination == FIRT_TO_V_CACHE;
    bool keeps_type = !is_cached || (!SCALES && (is_value ? SAME<Values, Type> : SAME<Keys, Type>));
    if (keeps_type && !rotates && !has_temperature) return store(both, first);

    float x[2][WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) x[0][i] = both[0][i], x[1][i] = both[1][i];
    if (rotates) rotate_all(x, angles, first_angle);
    if (has_temperature) {
#pragma unroll
      for (int i = 0; i < WIDTH; i++) x[0][i] *= temperature, x[1][i] *= temperature;
    }
    if (keeps_type) return store_as<Type, false>(x, first);
    if constexpr (HAS_CACHE) {
      if (SAME<Keys, Values> || !is_value)
        store_as<Keys, SCALES>(x, first);
      else
        store_as<Values, SCALES>(x, first);
    }
  }
};

// The block

template <bool HAS_CACHE>
DEVICE Place place_of(const firt_rope_arguments &arguments, i64 token) {
  i64 given = arguments.positions.data ? entry_of(arguments.positions, token) : 0;
  Place place = HAS_CACHE ? place_in_cache(arguments.paging, token, arguments.tokens) : nowhere();
  if (arguments.positions.data) place.position = given;
  return place;
}

DEVICE void find_token_extras(const firt_rope_arguments &arguments, i64 token, const Place &place,
                              firt_token_extras &token_extras) {
#pragma unroll
  for (int row = 0; row < FIRT_POSITION_ROWS; row++)
    token_extras.positions[row] =
        row < arguments.positions.width ? entry_of(arguments.positions, token, row) : place.position;
  i64 length = arguments.length ? arguments.length : place.keys;
  if (arguments.lengths.data) length = entry_of(arguments.lengths, token);
  firt_set_token_extras(&arguments.extras, arguments.inv_freq.frequencies, length, &token_extras);
}

// Finds the angles of the `count` tokens of the threads along x, which are the block's from `first` on.
template <bool EXTRAS>
DEVICE void find_angles(const firt_rope_arguments &arguments, Tokens &tokens,
                        const firt_token_extras *token_extras, u32 first, int count) {
  const firt_inv_freq &inv_freq = arguments.inv_freq;
  const int frequencies = inv_freq.frequencies;
#pragma unroll 1
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < frequencies; i += blockDim.x * blockDim.y)
    tokens.frequencies[i] = firt_inv_freq_at(&inv_freq, i);
  __syncthreads();
  static_assert(FIRT_THREAD_TOKENS == 2, "one comparison finds an angle's token");
#pragma unroll 1
  for (int i = threadIdx.x; i < count * frequencies; i += blockDim.x) {
    int token = i >= frequencies, index = i - token * frequencies;
    double frequency = tokens.frequencies[index];
    double cycles = EXTRAS
                        ? firt_token_cycles(&arguments.extras, &token_extras[first + token], index, frequency)
                        : frequency * double(tokens.places[first + token].position);
    tokens.angles[first * frequencies + i] = angle_of(cycles, inv_freq.amplitude);
  }
}

template <class Table>
DEVICE float angle_entry(const firt_table &table, i64 position, int index) {
  const char *at = table.data + position * table.step + index * table.along;
  return Element<Table>::decode(*reinterpret_cast<const typename Element<Table>::Bits *>(at));
}

// As find_angles, from tables. A position outside them gives zeros.
template <class Table>
DEVICE void look_up_angles(const firt_rope_arguments &arguments, Tokens &tokens, u32 first, int count) {
  const int frequencies = arguments.inv_freq.frequencies;
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < count * frequencies; i += blockDim.x) {
    int token = i >= frequencies, index = i - token * frequencies;
    i64 position = tokens.places[first + token].position;
    float2 angle = {};
    if (is_below(position, arguments.cos.count))
      angle = {angle_entry<Table>(arguments.cos, position, index),
               angle_entry<Table>(arguments.sin, position, index)};
    tokens.angles[first * frequencies + i] = angle;
  }
}

DEVICE void report_bad_position(const firt_rope_arguments &arguments, i64 position) {
  if (position != FIRT_NO_POSITION && !is_below(position, arguments.cos.count))
    report(arguments.paging.mailbox,
           "in a rotation, a position is %, but cos has % rows (positions count from 0)", position,
           arguments.cos.count);
}

template <class Type, int WIDTH, Rotary ROTARY, class Keys, class Values, bool SCALES, bool EXTRAS,
          class Table>
DEVICE void move_heads(const firt_rope_arguments &arguments) {
  __shared__ Tokens tokens;
  __shared__ firt_token_extras token_extras[EXTRAS ? FIRT_MOST_BLOCK_TOKENS : 1];
  u32 group = u32(firt_divide(blockIdx.x, &arguments.slices));
  u32 slice = blockIdx.x - group * u32(arguments.slices.value), first = threadIdx.y * FIRT_THREAD_TOKENS;
  i64 token = i64(group) * (blockDim.y * FIRT_THREAD_TOKENS) + first;
  int count = int(min(arguments.tokens - token, i64(FIRT_THREAD_TOKENS)));
  Pair<Type, WIDTH, ROTARY, Keys, Values, SCALES, EXTRAS> pair(arguments, token,
                                                               slice * blockDim.x + threadIdx.x);
  wait_for_predecessor();
  release_successor();

#pragma unroll
  for (int i = 0; i < FIRT_THREAD_TOKENS; i++)
    if (i < count) pair.load(i);
  int looked_up = blockDim.x - 1 - threadIdx.x; // by the last threads, since the first have the frequencies
  if (looked_up < count) {
    Place &place = tokens.places[first + looked_up];
    place = place_of<!SAME<Keys, void>>(arguments, token + looked_up);
    if constexpr (EXTRAS)
      find_token_extras(arguments, token + looked_up, place, token_extras[first + looked_up]);
  }
  if constexpr (!SAME<Table, void>)
    look_up_angles<Table>(arguments, tokens, first, count);
  else if constexpr (ROTARY != Rotary::NONE)
    find_angles<EXTRAS>(arguments, tokens, token_extras, first, count);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < FIRT_THREAD_TOKENS; i++)
    if (i < count)
      pair.transform_and_store(pair.vectors[i], token + i, tokens.places[first + i], tokens.angles,
                               (first + i) * arguments.inv_freq.frequencies,
                               EXTRAS ? float(token_extras[first + i].temperature) : 1);
  if (!SAME<Keys, void> && looked_up < count)
    report_bad_entry(arguments.paging, tokens.places[first + looked_up], token + looked_up, arguments.tokens);
  if (!SAME<Table, void> && looked_up < count)
    report_bad_position(arguments, tokens.places[first + looked_up].position);
}

template <class Type, int WIDTH, Rotary ROTARY, bool EXTRAS, class Table>
__global__ void __launch_bounds__(FIRT_THREADS, 4)
    rope(const __grid_constant__ firt_rope_arguments arguments) {
  move_heads<Type, WIDTH, ROTARY, void, void, false, EXTRAS, Table>(arguments);
}

template <class Type, int WIDTH, Rotary ROTARY, bool EXTRAS, class Table, class Keys, class Values,
          bool SCALES>
__global__ void __launch_bounds__(FIRT_THREADS, ROTARY == Rotary::NONE && WIDTH > 1 ? 5 : 4)
    append_kv(const __grid_constant__ firt_rope_arguments arguments) {
  move_heads<Type, WIDTH, ROTARY, Keys, Values, SCALES, EXTRAS, Table>(arguments);
}

// Finds the greatest position plus 1, in one block. If each block of a rotation found it, the cost would be
// quadratic.
template <int ROWS>
__global__ void __launch_bounds__(FIRT_LENGTH_THREADS)
    sequence_length(const __grid_constant__ firt_length_arguments arguments) {
  __shared__ i64 greatest[FIRT_LENGTH_THREADS / WARP];
  wait_for_predecessor();
  release_successor();
  i64 own = 0;
#pragma unroll 4
  for (i64 token = threadIdx.x; token < arguments.positions.count; token += FIRT_LENGTH_THREADS)
    for (int row = 0; row < ROWS; row++) own = max(own, entry_of(arguments.positions, token, row));
  auto over_warp = [](i64 x) {
    for (int distance = 1; distance < WARP; distance *= 2)
      x = max(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
  };
  static_assert(FIRT_LENGTH_THREADS == WARP * WARP, "a lane for each warp");
  own = over_warp(own);
  if (threadIdx.x % WARP == 0) greatest[threadIdx.x / WARP] = own;
  __syncthreads();
  own = over_warp(greatest[threadIdx.x % WARP]);
  if (threadIdx.x == 0) *arguments.length = firt_length_through(own);
}
