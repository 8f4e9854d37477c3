// Attention's kernel. The stub has included a family's kernel.cuh in the namespace of each pass.
//
// With two passes, a block runs the one that its first item belongs to, as in POD-Attention (Kamath et al.,
// 2025). A launch for each would cost decode a microsecond or two even where there is nothing to prefill.

#if PASSES == 1

extern "C" __global__ void __launch_bounds__(first_pass::THREADS, BLOCKS_PER_SM)
    attention(const __grid_constant__ first_pass::Arguments arguments) {
  first_pass::prefetch(reinterpret_cast<const firt_attention_params &>(arguments));
  first_pass::run(arguments);
}

#else

constexpr int THREADS =
    first_pass::THREADS > second_pass::THREADS ? first_pass::THREADS : second_pass::THREADS;

// Ends all but the USED first threads. A block of over two warpgroups starts with too few registers for each
// thread of decode, so the spare warpgroups give up theirs. After a return, ptxas might take decode to follow
// the shrinking.
template <int USED>
DEVICE void keep_threads() {
  constexpr int GROUPS = THREADS / WARPGROUP, KEPT = (USED + WARPGROUP - 1) / WARPGROUP, FEWEST = 24;
  static_assert(KEPT <= 2 || USED == THREADS,
                "a pass that moves registers itself counts on the whole block's");
  if constexpr (GROUPS > 2 && KEPT < GROUPS) {
    constexpr int POOL = 512 / GROUPS / 8 * 8 * GROUPS,
                  SHARE = (POOL - (GROUPS - KEPT) * FEWEST) / KEPT / 8 * 8;
    if (warp_index() >= KEPT * WARPGROUP / WARP) shrink_registers<FEWEST>(), end_thread();
    grow_registers<(SHARE < 256 ? SHARE : 256)>();
  }
  if (USED < THREADS && (GROUPS <= 2 || USED % WARPGROUP) && warp_index() >= USED / WARP) end_thread();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attention(const __grid_constant__ firt_mixed_params both) {
  const firt_attention_params &p = both.each[1].params;
  if (threadIdx.x < second_pass::THREADS) second_pass::prefetch(p);
  if (p.device_updates) wait_for_predecessor();
  if (LIKELY(!uniform(second_pass::is_for_first_pass(p)))) {
    keep_threads<second_pass::THREADS>();
    second_pass::run(reinterpret_cast<const second_pass::Arguments &>(both.each[1]));
  } else if (first_pass::THREADS == THREADS || warp_index() < first_pass::THREADS / WARP) {
    first_pass::run(reinterpret_cast<const first_pass::Arguments &>(both.each[0]));
  }
}

#endif
