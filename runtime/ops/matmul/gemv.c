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

// A few SMs are left to the small kernel before, or else two blocks would land on one SM, and be the last to
// end. Several rows of x make a step slow enough that a long product gains from two blocks on each.
static int count_blocks(const firt_product *p, int sms) {
  enum { LONG_SHARE = 4 * FIRT_GEMV_TILE };
  int blocks = (int)firt_min(sms - sms / 32, p->n);
  return p->m > 1 && p->n / blocks >= LONG_SHARE ? 2 * blocks : blocks;
}

// Gives the blocks equal shares, in tiles of even size.
static void share_rows(firt_gemv_arguments *arguments, int blocks) {
  int rows = arguments->weights.count;
  int64_t most = firt_divide_up(rows, blocks);
  arguments->block_rows = rows / blocks;
  arguments->longer_blocks = rows % blocks;
  arguments->tile_rows = (int)firt_divide_up(most, firt_divide_up(most, FIRT_GEMV_TILE));
}

// Returns a block's shared memory, which is too much for three to land on one SM. The sizes were tuned on an
// H200. Only half of the stages are filled early, so that the rest are on their way while those are used.
static int choose_stages(firt_gemv_arguments *arguments, const firt_op *op, const firt_device_info *device,
                         firt_tensor *weights) {
  enum { ALL_BYTES = 70 << 10, EARLY_BYTES = 36 << 10 };
  int stage = firt_gemv_stage_bytes(arguments);
  arguments->stages = (int)firt_min(FIRT_GEMV_MOST_STAGES, ALL_BYTES / stage);
  if (op->pdl && device->arch >= FIRT_FIRST_WITH_CLUSTERS) {
    int *early = firt_is_settled(weights, op->stream) ? &arguments->preloaded : &arguments->prefetched;
    *early = (int)firt_min(arguments->stages, EARLY_BYTES / stage);
  }
  return (int)firt_max(arguments->stages * stage + firt_gemv_tail_bytes(arguments),
                       device->shared_per_sm / 3);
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
  int green_sms = firt_stream_sms(op->stream), blocks = count_blocks(p, green_sms ? green_sms : device->sms);
  share_rows(&arguments, blocks);
  firt_launch_config launch = {FIRT_STUB("matmul/gemv.cuh"), &arguments, .items = blocks,
                               .items_per_block = 1, .block_x = FIRT_GEMV_WARPS * FIRT_WARP};
  launch.shared = choose_stages(&arguments, op, device, p->b);
  firt_kernel_name kernel = firt_instance("gemv<%s, %d>", firt_element_type(p->a->layout.dtype),
                                          (int)firt_divide_up(p->m, FIRT_GEMV_GROUP));
  return firt_op_launch(op, kernel.text, &launch);
}
