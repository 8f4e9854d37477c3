// Which products kernels/matmul/gemv.cuh takes, and its launch.
#include "ops/matmul/gemv.h"

#include "matmul/gemv.h"

enum {
  HALF = 2,                                           // bytes
  SHORTEST = FIRT_GEMV_WARPS * FIRT_GEMV_LINE / HALF, // k; less would leave warps idle
  LONGEST_OF_FEW = 16384,
  MANY = 1024,       // few and long rows of weights want k split among blocks
  LARGEST = 1 << 29, // n and k, for the kernel's ints
  MOST_STAGES = 4,
  RESERVED_SHARED = 1024, // what the system takes from an SM for each block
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

firt_status firt_launch_gemv(const firt_op *op, const firt_product *p) {
  const firt_device_info *device = NULL;
  FIRT_TRY(firt_device_lookup(op->device, &device));
  int green_sms = firt_stream_sms(op->stream), rows = (int)p->m;
  int blocks = (int)firt_min(green_sms ? green_sms : device->sms, p->n);
  const firt_layout *out = &p->out->layout;
  firt_gemv_arguments arguments = {.x = rows_of(p->a, 1),
                                   .weights = rows_of(p->b, p->transpose_b),
                                   .row_bytes = (int)p->k * HALF,
                                   .block_rows = (int)(p->n / blocks),
                                   .longer_blocks = (int)(p->n % blocks),
                                   .bias_is_f32 = p->bias && p->bias->layout.dtype == FIRT_F32,
                                   .out_is_f32 = out->dtype == FIRT_F32,
                                   .bias = p->bias ? p->bias->data : NULL,
                                   .out = p->out->data,
                                   .bias_stride = p->bias ? p->bias->layout.strides[0] : 0,
                                   .out_row = out->strides[0],
                                   .out_column = out->strides[1]};
  // Where two stages fit in half an SM, the other half is left for the next kernel to start in.
  int sums = 2 * firt_gemv_sum_bytes(rows), stage = firt_gemv_stage_bytes(rows);
  int room = device->shared_per_sm / 2 - RESERVED_SHARED - sums;
  int stages = (int)firt_min(MOST_STAGES, firt_max(2, room / stage));
  firt_kernel_name kernel = firt_instance("gemv<%s, %d, %d>", firt_element_type(p->a->layout.dtype),
                                          (int)firt_divide_up(rows, FIRT_GEMV_GROUP), stages);
  firt_launch_config launch = {FIRT_STUB("matmul/gemv.cuh"),
                               &arguments,
                               .items = blocks,
                               .items_per_block = 1,
                               .block_x = FIRT_GEMV_WARPS * FIRT_WARP,
                               .shared = stages * stage + sums};
  return firt_op_launch(op, kernel.text, &launch);
}
