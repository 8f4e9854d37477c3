// Which products kernels/matmul/gemv.cuh takes, and its launch.
#include "ops/matmul/gemv.h"

#include "jit/module.h"
#include "matmul/gemv.h"

enum {
  HALF = 2,                         // bytes
  SHORTEST = FIRT_GEMV_STEP / HALF, // k; less would leave warps idle
  LARGEST = 1 << 29,                // n and k, for the kernel's ints
  // Weights with few and long rows need k split among blocks, as cuBLASLt does.
  MANY = 1024,
  LONGEST_OF_FEW = 16384,
};

static firt_gemv_rows rows_of(const firt_tensor *matrix, int k_dim) {
  const firt_layout *layout = &matrix->layout;
  return (firt_gemv_rows){matrix->data, layout->strides[!k_dim] * HALF, (int)layout->shape[!k_dim]};
}

static bool has_wide_rows(const firt_tensor *matrix, int k_dim) {
  firt_gemv_rows rows = rows_of(matrix, k_dim);
  return matrix->layout.strides[k_dim] == 1 && (uintptr_t)rows.data % FIRT_WIDE == 0 &&
         (rows.count == 1 || rows.stride % FIRT_WIDE == 0);
}

bool firt_is_gemv(const firt_product *p) {
  bool has_sizes = p->m <= FIRT_GEMV_MOST_ROWS && p->n <= LARGEST && p->k >= SHORTEST &&
                   p->k <= (p->n < MANY ? LONGEST_OF_FEW : LARGEST) && p->k * HALF % FIRT_WIDE == 0;
  return has_sizes && p->a->layout.dtype != FIRT_F32 && has_wide_rows(p->a, 1) &&
         has_wide_rows(p->b, p->transpose_b);
}

// Shares the rows out, in tiles of even size, and returns the number of blocks. A few SMs are left to the
// small kernel before, or else two blocks would land on one SM, and be the last to end.
static int share_rows(firt_gemv_arguments *arguments, int sms) {
  int rows = arguments->weights.count, blocks = (int)firt_min(sms - sms / 32, rows);
  int64_t most = firt_divide_up(rows, blocks);
  arguments->block_rows = rows / blocks;
  arguments->longer_blocks = rows % blocks;
  arguments->tile_rows = (int)firt_divide_up(most, firt_divide_up(most, FIRT_GEMV_TILE));
  return blocks;
}

// Returns a block's shared memory. Where two stages fit in half an SM, the next kernel can start in the other
// half.
static int choose_stages(firt_gemv_arguments *arguments, const firt_device_info *device) {
  enum { RESERVED = 1024 }; // by the system, for each block
  int stage = firt_gemv_stage_bytes(arguments), tail = firt_gemv_tail_bytes(arguments);
  int room = device->shared_per_sm / 2 - RESERVED - tail;
  arguments->stages = (int)firt_min(FIRT_GEMV_MOST_STAGES, firt_max(2, room / stage));
  return arguments->stages * stage + tail;
}

static void choose_early_steps(firt_gemv_arguments *arguments, bool is_settled) {
  arguments->preloaded = is_settled ? (int)firt_min(arguments->stages, 4) : 0;
  arguments->prefetched = is_settled ? 0 : 2;
  arguments->release_at = 8;
}

firt_status firt_launch_gemv(const firt_op *op, const firt_product *p) {
  const firt_device_info *device = NULL;
  FIRT_TRY(firt_device_lookup(op->device, &device));
  const firt_layout *out = &p->out->layout;
  firt_gemv_arguments arguments = {.x = rows_of(p->a, 1),
                                   .weights = rows_of(p->b, p->transpose_b),
                                   .row_bytes = (int)p->k * HALF,
                                   .bias_is_f32 = p->bias && p->bias->layout.dtype == FIRT_F32,
                                   .out_is_f32 = out->dtype == FIRT_F32,
                                   .bias = p->bias ? p->bias->data : NULL,
                                   .out = p->out->data,
                                   .bias_stride = p->bias ? p->bias->layout.strides[0] : 0,
                                   .out_row = out->strides[0],
                                   .out_column = out->strides[1]};
  int green_sms = firt_stream_sms(op->stream);
  firt_launch_config launch = {FIRT_STUB("matmul/gemv.cuh"), &arguments, .items_per_block = 1,
                               .block_x = FIRT_GEMV_WARPS * FIRT_WARP};
  launch.items = share_rows(&arguments, green_sms ? green_sms : device->sms);
  launch.shared = choose_stages(&arguments, device);
  if (op->pdl && device->arch >= FIRT_FIRST_WITH_CLUSTERS)
    choose_early_steps(&arguments, firt_is_settled(p->b, op->stream));
  firt_kernel_name kernel = firt_instance("gemv<%s, %d>", firt_element_type(p->a->layout.dtype),
                                          1 << firt_lane_bits(p->m, FIRT_GEMV_GROUP, FIRT_WARP_BITS));
  return firt_op_launch(op, kernel.text, &launch);
}
