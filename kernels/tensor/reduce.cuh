// Reduces each row of a tensor, by one of the accumulators of accumulators.cuh.
//
// The threads that share a row stride along it, and stream it through registers, in 16-byte chunks if it
// is dense. Where neighbouring rows are neighbours in memory, a thread takes COLUMNS of them at once. The
// threads of one block then combine their accumulators, by a tree in shared memory and shuffles. Where rows
// are too few to fill a GPU, several blocks share each, and a second launch combines their results in the
// same way. There are no atomics, so the order of the additions is always the same.
#pragma once

#include "tensor/accumulators.cuh"

// One of the `count` threads that share a row.
struct Lane {
  int index, count;
};

// Adds the thread's share of the `chunks` chunks of WIDTH elements that start at element `first`. `locate`
// gives an element's offset.
template <class Type, int WIDTH, int IN_FLIGHT, class Accumulator, class Locate>
DEVICE void add_chunks(Accumulator &acc, const Row<Type> &row, i64 first, i64 chunks, Lane lane,
                       Locate locate) {
#pragma unroll 1
  for (i64 chunk = lane.index; chunk < chunks; chunk += i64(lane.count) * IN_FLIGHT) {
    Vector<Type, WIDTH> held[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) // without the test, ptxas delays a load until the same test below
      if (chunk + i * lane.count < chunks)
        held[i].load(row.data + locate(first + (chunk + i * lane.count) * WIDTH));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (chunk + i * lane.count < chunks)
        acc.template add<WIDTH>(held[i], first + (chunk + i * lane.count) * WIDTH);
  }
}

// A dense row may start and end anywhere, so single elements come before and after its aligned chunks.
template <class Type, class Accumulator>
DEVICE void add_row(Accumulator &acc, const firt_reduce_arguments &arguments, const Row<Type> &row,
                    Lane lane) {
  constexpr int WIDTH = WIDEST<Type>;
  const firt_walk &walk = row.walk;
  auto strided = [&](i64 index) { return index * walk.axes[0].stride.b; };
  auto walked = [&](i64 index) { return firt_walk_to(&walk, index).b; };
  auto pieces = [&](i64 index) { // a walk's loop would be slower than the memory, and two axes are usual
    const firt_axis *axes = walk.axes;
    return walk.dims > 2
               ? walked(index)
               : index + firt_divide(index, &axes[0].size) * (axes[1].stride.b - axes[0].size.value);
  };
  auto dense = [](i64 index) { return index; };
  if (arguments.has_wide_rows)
    return add_chunks<Type, WIDTH, FIRT_IN_FLIGHT>(acc, row, 0, walk.count / WIDTH, lane, pieces);
  if (walk.dims > 1) return add_chunks<Type, 1, 2>(acc, row, 0, walk.count, lane, walked);
  if (!arguments.has_dense_rows)
    return add_chunks<Type, 1, FIRT_NARROW_IN_FLIGHT>(acc, row, 0, walk.count, lane, strided);
  i64 head = min(i64(-u64(row.data) % FIRT_WIDE / sizeof *row.data), walk.count);
  i64 chunks = (walk.count - head) / WIDTH, tail = head + chunks * WIDTH;
  add_chunks<Type, 1, 1>(acc, row, 0, head, lane, dense);
  add_chunks<Type, WIDTH, FIRT_IN_FLIGHT>(acc, row, head, chunks, lane, dense);
  add_chunks<Type, 1, 1>(acc, row, tail, walk.count - tail, lane, dense);
}

// One element of each of several vectors, as a run.
template <class Held>
struct Column {
  const Held *held;
  int column;

  DEVICE auto operator[](int i) const { return held[i][column]; }
};

// Adds the thread's share of `runs` runs of DEPTH elements, from element `first` of `row` and of its
// neighbours.
template <int DEPTH, class Type, class Accumulator, int COLUMNS>
DEVICE void add_runs(Accumulator (&accs)[COLUMNS], const Row<Type> &row, i64 first, i64 runs, Lane lane) {
  using Held = Vector<Type, COLUMNS>;
#pragma unroll 1
  for (i64 run = lane.index; run < runs; run += lane.count) {
    Held held[DEPTH];
    i64 at = first + run * DEPTH;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) held[i].load(row.data + (at + i) * row.walk.axes[0].stride.b);
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) accs[i].template add<DEPTH>(Column<Held>{held, i}, at);
  }
}

// The rows have one axis.
template <class Type, class Accumulator, int COLUMNS>
DEVICE void add_columns(Accumulator (&accs)[COLUMNS], const Row<Type> &row, Lane lane) {
  constexpr int DEPTH = sizeof *row.data < 4 ? FIRT_NARROW_IN_FLIGHT : FIRT_IN_FLIGHT;
  i64 runs = row.walk.count / DEPTH;
  add_runs<DEPTH>(accs, row, 0, runs, lane);
  add_runs<1>(accs, row, runs * DEPTH, row.walk.count - runs * DEPTH, lane);
}

template <class Accumulator>
DEVICE Accumulator shuffle_down(Accumulator acc, int distance) {
  u32 words[sizeof acc / sizeof(u32)];
  memcpy(words, &acc, sizeof acc);
#pragma unroll
  for (u32 &word : words) word = __shfl_down_sync(ALL_LANES, word, distance);
  memcpy(&acc, words, sizeof acc);
  return acc;
}

// Leaves the results with lane 0. A row's lanes are `spacing` threads apart.
template <class Accumulator, int COLUMNS>
DEVICE void combine_lanes(Accumulator (&accs)[COLUMNS], int lane, int lanes, int spacing) {
  __shared__ Accumulator shared[COLUMNS][FIRT_THREADS];
  int half = lanes / 2;
#pragma unroll 1
  for (; half * spacing >= WARP; half /= 2) {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++)
      if (lane >= half && lane < 2 * half) shared[i][threadIdx.x] = accs[i]; // once for each thread
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COLUMNS; i++)
      if (lane < half) accs[i].combine(shared[i][threadIdx.x + half * spacing]);
  }
#pragma unroll 1
  for (; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) accs[i].combine(shuffle_down(accs[i], half * spacing));
  }
}

template <template <class> class Reduction, class Type, int COLUMNS>
__global__ void __launch_bounds__(FIRT_THREADS, COLUMNS > 1 ? 3 : 4)
    reduce(const __grid_constant__ firt_reduce_arguments arguments) {
  using Accumulator = Reduction<Type>;
  static_assert(sizeof(Accumulator) <= FIRT_PARTIAL_BYTES);
  int thread = threadIdx.x, lanes = 1 << arguments.lane_bits, rows = FIRT_THREADS >> arguments.lane_bits;
  int lane = arguments.along_rows ? thread & (lanes - 1) : thread * lanes / FIRT_THREADS;
  int splits = arguments.combines_splits ? 1 : arguments.splits, split = 0;
  u32 group = blockIdx.x;
  if (splits > 1) split = group / (gridDim.x / splits), group %= gridDim.x / splits;
  i64 row = i64(group) * rows + (arguments.along_rows ? thread >> arguments.lane_bits : thread & (rows - 1));
  bool exists = row < arguments.rows.count;
  firt_offsets at = firt_walk_to(&arguments.rows, exists ? row : 0);
  auto *from = static_cast<const typename Element<Type>::Bits *>(arguments.from) + at.a;
  auto *partials = static_cast<Accumulator *>(arguments.partials) + row * arguments.splits * COLUMNS;
  wait_for_predecessor();
  release_successor();

  Accumulator accs[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; i++) accs[i].start({from + i, arguments.row});
  if (exists && arguments.combines_splits) {
    for (int each = lane; each < arguments.splits; each += lanes) {
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) accs[i].combine(partials[each * COLUMNS + i]);
    }
  } else if (exists) {
    if constexpr (COLUMNS > 1)
      add_columns<Type>(accs, {from, arguments.row}, {split * lanes + lane, splits * lanes});
    else
      add_row<Type>(accs[0], arguments, {from, arguments.row}, {split * lanes + lane, splits * lanes});
  }
  combine_lanes(accs, lane, lanes, arguments.along_rows ? 1 : rows);

  if (!exists || lane > 0) return;
#pragma unroll
  for (int i = 0; i < COLUMNS; i++) {
    if (splits > 1)
      partials[split * COLUMNS + i] = accs[i];
    else
      accs[i].store(arguments, {from + i, arguments.row}, at.b + i * arguments.column_step);
  }
}
