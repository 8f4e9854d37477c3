// Carries the state through a request's chunks, and writes the output.
//
// The channels of v do not mix, so a warp keeps 16 of them, as rows of S^T, in registers from the first chunk
// to the last. With all of record.cuh's products transposed, each result is the next one's left operand, and
// never leaves the registers. Records, and any inputs, come through the stages of loader.cuh.
//
// A block has two warpgroups, each with a slice of 64 channels. While there are SMs to spare, a block takes
// only one slice. The bits are the same either way.
#include "linear/chunked/gemm.cuh"
#include "linear/chunked/loader.cuh"

// The 16 bytes that a lane names to load or store the transpose of its warp's channels of 16 tokens.
DEVICE u32 transposing_cell(u32 tile, int step) {
  u32 lane = lane_index();
  return tile + swizzled(lane / 16 * 8 + lane % 8, threadIdx.x / WARP * 2 + lane / 8 % 2) + step * 16 * 128;
}

// A warp turns its part of O^T round in shared memory, and writes whole sectors.
DEVICE void write_output(Fragment<CHUNK / 8> &O, char *to, i64 stride, int tokens) {
  u32 staging = Loader::address(STAGES), vector = threadIdx.x / WARP * 2, lane = lane_index();
  __syncwarp();
#if __CUDA_ARCH__ >= 900
#pragma unroll
  for (int step = 0; step < BLOCKS; step++)
    stmatrix<true>(transposing_cell(staging, step), pack_fragment(O, step));
#else
  for_each(O, [&](float x, int half, int c) {
    *shared_pointer<u16>(staging + swizzled(c + fragment_column(), vector + half) + fragment_row(0) * 2) =
        Element<InputType>::encode(x);
  });
#endif
  __syncwarp();
  uint4 rows[BLOCKS];
#pragma unroll
  for (int i = 0; i < BLOCKS; i++)
    rows[i] = *shared_pointer<uint4>(staging + swizzled(lane / 2, vector + lane % 2) + i * 16 * 128);
#pragma unroll
  for (int i = 0; i < BLOCKS; i++, to += 16 * stride)
    if (16 * i + int(lane / 2) < tokens) *reinterpret_cast<uint4 *>(to) = rows[i];
}

// A warp's rows of S^T.
struct State {
  // The steps of it that registers hold in 16 bits at once. The widest has two such parts.
  static constexpr int PART = STEPS < 8 ? STEPS : 8, LAST_PART = STEPS - PART;
  Fragment<DIM / 8> S;

  DEVICE void pack(uint4 (&part)[PART], int first) const {
#pragma unroll
    for (int step = 0; step < PART; step++) part[step] = pack_fragment(S, first + step);
  }

  template <class Visit>
  DEVICE void visit_slot(const firt_linear_state &state, const Work &work, int slot, Visit visit) {
    char *first =
        state.data + slot * state.slot + work.head * state.head + fragment_column() * state.row +
        (work.first_slice * FIRT_SCAN_SLICE + threadIdx.x / WARP * 16 + fragment_row(0)) * state.column;
#pragma unroll
    for (int i = 0; i < DIM / 2; i++)
      visit(S[i / 4][i % 4], first + (i / 4 * 8 + i % 2) * state.row + i % 4 / 2 * 8 * state.column);
  }

  // Shared memory is slow to answer while wgmma reads it, so each load starts well before its use.
  template <class Write>
  DEVICE void advance(u32 stage, Write write) {
    const Factors &factors = *shared_pointer<Factors>(stage + RECORD_OFFSET + FACTORS_OFFSET);
    u32 keys = stage + KEYS_OFFSET;
    Fragment<CHUNK / 8> X, O, U;
    uint4 V[BLOCKS], state[PART], residuals[BLOCKS], updates[BLOCKS];
#pragma unroll
    for (int step = 0; step < BLOCKS; step++) V[step] = ldmatrix<true>(transposing_cell(stage, step));
    Columns<CHUNK> k_in(factors.k_in);
    if (LAST_PART) {
      pack(state, 0);
      issue<false>(X, state, Keys<false>{keys + K_IN}), issue<false>(O, state, Keys<false>{keys + Q_IN});
      await<0>(X), await<0>(O);
    }
    pack(state, LAST_PART);
    Columns<BY_CHANNEL ? DIM : 16> decay(factors.decay);
    auto forget = [&] {
      for_each(S, [&](float &x, int half, int c) { x *= BY_CHANNEL ? decay[c] : decay[0]; });
    };
    if (BY_CHANNEL) forget();
    issue<(LAST_PART > 0)>(X, state, Keys<false>{keys + K_IN}, LAST_PART);
    await<1>(S); // which is over, but ptxas would otherwise wait for X before S changes
    if (!BY_CHANNEL) forget();
    issue<(LAST_PART > 0)>(O, state, Keys<false>{keys + Q_IN}, LAST_PART);
    Columns<CHUNK> q_in(factors.q_in);

    await<1>(X);
#pragma unroll
    for (int step = 0; step < BLOCKS; step++)
      residuals[step] = pack_step(
          step, [&](int half, int c) { return unpack_step(V[step], half, c) - k_in[c] * entry(X, half, c); });
    u32 record = stage + RECORD_OFFSET;
    if (BY_CHANNEL)
      issue<true>(S, residuals, Keys<true>{keys + K_OUT});
    else
      issue_triangle<false>(U, residuals, record + T_OFFSET);
    await<1>(O);
    for_each(O, [&](float &x, int half, int c) { x *= q_in[c]; });
    issue_triangle<true>(O, residuals, record + P_OFFSET);
    if (!BY_CHANNEL) {
      await<1>(U);
#pragma unroll
      for (int step = 0; step < BLOCKS; step++) updates[step] = pack_fragment(U, step);
      issue<true>(S, updates, Keys<true>{keys + K_IN});
    }
    await<!BY_CHANNEL>(O);
    write(O);
    await<0>(S);
  }
};

extern "C" __global__ void __launch_bounds__(FIRT_SCAN_THREADS, 1)
    scan_chunks(const __grid_constant__ firt_scan_arguments arguments) {
  const firt_chunked_arguments &all = arguments.chunked;
  const firt_delta_arguments &a = all.delta;
  Loader::init();
  wait_for_predecessor();
  release_successor();
  int requests = *all.count;
  bool is_paired = SLICES % 2 == 0 && i64(requests) * a.v_heads * SLICES > all.sms;
  u32 blocks = is_paired ? SLICES / 2 : SLICES, unit = blockIdx.x / blocks; // for each head
  if (unit / a.v_heads >= requests) return;
  Work work = {all.requests[unit / a.v_heads], int(unit % a.v_heads)};
  work.k_head = work.head / (a.v_heads / a.k_heads);
  work.slices = 1 + is_paired, work.first_slice = blockIdx.x % blocks * work.slices;
  work.chunks = (work.request.length - 1) / CHUNK + 1;

  int warp = warp_index();
  Loader loader(arguments, work, warp);
  bool computes = warp / 4 < work.slices;
  char *out = a.out.data + work.head * a.out.head + (work.request.begin + lane_index() / 2) * a.out.token +
              2 * (work.first_slice * FIRT_SCAN_SLICE + 16 * warp + lane_index() % 2 * 8);
  State state = {};
  if (computes && work.request.from >= 0)
    state.visit_slot(a.state, work, work.request.from,
                     [](float &x, char *at) { x = read_float<StateType>(at); });
#pragma unroll 1
  for (int index = 0; index < work.chunks; index++, out += CHUNK * a.out.token) {
    u32 stage = loader.acquire(index);
    if (computes)
      state.advance(stage, [&](Fragment<CHUNK / 8> &O) {
        write_output(O, out, a.out.token, work.chunk(index).length);
      });
  }
  if (computes && work.request.to >= 0)
    state.visit_slot(a.state, work, work.request.to, [](float x, char *at) {
      *reinterpret_cast<Element<StateType>::Bits *>(at) = Element<StateType>::encode(x);
    });
}
