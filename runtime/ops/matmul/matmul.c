// Matrix products: a float64 reference on the CPU. On a GPU gemv.c takes those of a few rows, and cuBLASLt
// the rest, for which strided tensors become column-major matrices and only what it cannot reach in place is
// copied.
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "core/core.h"
#include "jit/aot.h"
#include "ops/matmul/cublaslt.h"
#include "ops/matmul/gemv.h"

// The caller's leading dimensions are cut into runs. The matrices of one run are evenly spaced, and its
// product has views with them along a third dimension.
enum { BATCH = 2 };

typedef firt_product product;

static int64_t batch_of(const firt_tensor *tensor) {
  return tensor->layout.dims > BATCH ? tensor->layout.shape[BATCH] : 1;
}

static int64_t batch_stride(const firt_tensor *tensor) {
  return batch_of(tensor) > 1 ? tensor->layout.strides[BATCH] : 0;
}

// The reference. Whole models run on it, so it converts each element only once.

static double from_bf16(uint16_t code) {
  uint32_t bits = (uint32_t)code << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Loads the elements of a matrix that have `index` in dimension `dim`.
static void load_line(const firt_tensor *matrix, int64_t batch, int dim, int64_t index, double *line) {
  const firt_layout *layout = &matrix->layout;
  const void *data = matrix->data;
  int64_t first = batch * batch_stride(matrix) + index * layout->strides[dim];
  int64_t step = layout->strides[!dim], count = layout->shape[!dim];
  if (layout->dtype == FIRT_F32)
    for (int64_t i = 0; i < count; i++) line[i] = ((const float *)data)[first + i * step];
  else if (layout->dtype == FIRT_BF16)
    for (int64_t i = 0; i < count; i++) line[i] = from_bf16(((const uint16_t *)data)[first + i * step]);
  else
    for (int64_t i = 0; i < count; i++) line[i] = firt_load(layout->dtype, data, first + i * step);
}

// Sums that do not wait for each other are what lets the compiler use vectors.
static double dot(const double *x, const double *y, int64_t count) {
  enum { SUMS = 8 };
  double sums[SUMS] = {0}, total = 0;
  int64_t at = 0;
  for (; at + SUMS <= count; at += SUMS) {
#pragma GCC unroll 8
    for (int i = 0; i < SUMS; i++) sums[i] += x[at + i] * y[at + i];
  }
  for (; at < count; at++) total += x[at] * y[at];
  for (int i = 0; i < SUMS; i++) total += sums[i];
  return total;
}

// `column` has room for one column of b, and then for all of a.
static void multiply_one(const product *p, int64_t batch, double *column) {
  const firt_layout *out = &p->out->layout;
  double *rows = column + p->k;
  int64_t first = batch * batch_stride(p->out);
  for (int64_t i = 0; i < p->m; i++) load_line(p->a, batch, 0, i, rows + i * p->k);
  for (int64_t j = 0; j < p->n; j++) {
    load_line(p->b, batch, !p->transpose_b, j, column);
    double bias =
        p->bias ? firt_load(p->bias->layout.dtype, p->bias->data, j * p->bias->layout.strides[0]) : 0;
    for (int64_t i = 0; i < p->m; i++)
      firt_store(out->dtype, p->out->data, first + i * out->strides[0] + j * out->strides[1],
                 dot(rows + i * p->k, column, p->k) + bias);
  }
}

static firt_status matmul_reference(const void *arguments) {
  const product *p = arguments;
  double *column = calloc((size_t)((1 + p->m) * p->k) + 1, sizeof *column);
  if (!column) return firt_out_of_host_memory();
  for (int64_t batch = 0; batch < batch_of(p->out); batch++) multiply_one(p, batch, column);
  free(column);
  return FIRT_OK;
}

// A GEMM as cuBLASLt sees it: D = op(A) op(B) + bias, in column-major order

enum { MOST_WORKSPACE = 32 << 20, BEST_ALIGNMENT = 256, REMEMBERED = 1024 };

// The sizes are of what is stored, before it is transposed.
typedef struct matrix {
  firt_tensor *tensor;
  int64_t rows, columns, leading;
  bool transposed;
} matrix;

typedef struct gemm {
  matrix a, b, d;    // d is not transposed
  firt_tensor *bias; // dense, aligned to 16 bytes, of d's dtype, with a value for each of its rows; or NULL
} gemm;

// Descriptors are cheap to make, and one that is kept could not hold the biases of two threads.
typedef struct call {
  const gemm *gemm;
  int sms; // of the stream's green context, or 0
  firt_lt_handle handle;
  firt_lt_operation operation;
  firt_lt_layout a, b, d;
} call;

static firt_status describe_matrix(const matrix *matrix, firt_lt_layout *layout) {
  firt_dtype dtype = matrix->tensor->layout.dtype;
  unsigned type = dtype == FIRT_F16    ? FIRT_CUDA_R_16F
                  : dtype == FIRT_BF16 ? FIRT_CUDA_R_16BF
                                       : FIRT_CUDA_R_32F;
  FIRT_TRY(FIRT_LT(cublasLtMatrixLayoutCreate, layout, type, matrix->rows, matrix->columns, matrix->leading));
  int32_t count = (int32_t)batch_of(matrix->tensor);
  int64_t stride = batch_stride(matrix->tensor);
  if (count == 1) return FIRT_OK;
  FIRT_TRY(FIRT_LT(cublasLtMatrixLayoutSetAttribute, *layout, FIRT_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                   sizeof count));
  return FIRT_LT(cublasLtMatrixLayoutSetAttribute, *layout, FIRT_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                 &stride, sizeof stride);
}

static firt_status set(const call *call, unsigned attribute, int32_t value) {
  return FIRT_LT(cublasLtMatmulDescSetAttribute, call->operation, attribute, &value, sizeof value);
}

static firt_status describe(call *call) {
  const gemm *gemm = call->gemm;
  FIRT_TRY(describe_matrix(&gemm->a, &call->a));
  FIRT_TRY(describe_matrix(&gemm->b, &call->b));
  FIRT_TRY(describe_matrix(&gemm->d, &call->d));
  FIRT_TRY(FIRT_LT(cublasLtMatmulDescCreate, &call->operation, FIRT_CUBLAS_COMPUTE_32F, FIRT_CUDA_R_32F));
  FIRT_TRY(
      set(call, FIRT_CUBLASLT_MATMUL_DESC_TRANSA, gemm->a.transposed ? FIRT_CUBLAS_OP_T : FIRT_CUBLAS_OP_N));
  FIRT_TRY(
      set(call, FIRT_CUBLASLT_MATMUL_DESC_TRANSB, gemm->b.transposed ? FIRT_CUBLAS_OP_T : FIRT_CUBLAS_OP_N));
  if (call->sms) FIRT_TRY(set(call, FIRT_CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, call->sms));
  if (!gemm->bias) return FIRT_OK;
  FIRT_TRY(set(call, FIRT_CUBLASLT_MATMUL_DESC_EPILOGUE, FIRT_CUBLASLT_EPILOGUE_BIAS));
  return FIRT_LT(cublasLtMatmulDescSetAttribute, call->operation, FIRT_CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                 (const void *)&gemm->bias->data, sizeof gemm->bias->data);
}

static void forget(const call *call) {
  if (call->operation) firt_lt.cublasLtMatmulDescDestroy(call->operation);
  if (call->a) firt_lt.cublasLtMatrixLayoutDestroy(call->a);
  if (call->b) firt_lt.cublasLtMatrixLayoutDestroy(call->b);
  if (call->d) firt_lt.cublasLtMatrixLayoutDestroy(call->d);
}

// The choice of an algorithm

static uint32_t alignment_of(const firt_tensor *tensor) {
  uintptr_t spacing = (uintptr_t)(batch_stride(tensor) * firt_dtype_size(tensor->layout.dtype));
  uintptr_t bits = (uintptr_t)tensor->data | spacing | BEST_ALIGNMENT;
  return (uint32_t)(bits & -bits);
}

static firt_status prefer(firt_lt_preference preference, unsigned attribute, uint32_t value) {
  return FIRT_LT(cublasLtMatmulPreferenceSetAttribute, preference, attribute, &value, sizeof value);
}

// The heuristic sees no matrix's address, and would take each to be aligned. Its other ways to
// join the parts of a split sum round them to the result's dtype.
static firt_status state_preference(const gemm *gemm, firt_lt_preference preference) {
  uint64_t workspace = MOST_WORKSPACE;
  FIRT_TRY(FIRT_LT(cublasLtMatmulPreferenceSetAttribute, preference,
                   FIRT_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace));
  FIRT_TRY(prefer(preference, FIRT_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm->a.tensor)));
  FIRT_TRY(prefer(preference, FIRT_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm->b.tensor)));
  FIRT_TRY(prefer(preference, FIRT_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(gemm->d.tensor)));
  FIRT_TRY(prefer(preference, FIRT_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm->d.tensor)));
  return prefer(preference, FIRT_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                FIRT_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

static firt_status ask_heuristic(const call *call, firt_lt_choice *choice) {
  firt_lt_preference preference = NULL;
  FIRT_TRY(FIRT_LT(cublasLtMatmulPreferenceCreate, &preference));
  int found = 0;
  firt_status status = state_preference(call->gemm, preference);
  if (status == FIRT_OK)
    status = FIRT_LT(cublasLtMatmulAlgoGetHeuristic, call->handle, call->operation, call->a, call->b, call->d,
                     call->d, preference, 1, choice, &found);
  firt_lt.cublasLtMatmulPreferenceDestroy(preference);
  if (status != FIRT_OK || (found > 0 && choice->status == FIRT_CUBLAS_STATUS_SUCCESS)) return status;
  return firt_fail(FIRT_UNSUPPORTED, "cuBLASLt has no algorithm for these sizes and dtypes");
}

static void digest_matrix(firt_digest *digest, const matrix *matrix) {
  const firt_tensor *tensor = matrix->tensor;
  int64_t facts[] = {tensor->layout.device, tensor->layout.dtype, alignment_of(tensor),
                     matrix->rows,          matrix->columns,      matrix->leading,
                     matrix->transposed,    batch_of(tensor),     batch_stride(tensor)};
  firt_digest_add(digest, facts, sizeof facts);
}

// A digest of all that the heuristic is told.
static firt_digest key_of(const call *call) {
  const gemm *gemm = call->gemm;
  firt_digest key = {0};
  digest_matrix(&key, &gemm->a);
  digest_matrix(&key, &gemm->b);
  digest_matrix(&key, &gemm->d);
  uint32_t rest[] = {gemm->bias ? alignment_of(gemm->bias) : 0, (uint32_t)call->sms};
  firt_digest_add(&key, rest, sizeof rest);
  return key;
}

// The heuristic takes longer than a small product does. Problems that share a slot only ask it again.
static firt_status choose(const call *call, firt_lt_choice *choice) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static struct {
    firt_digest key;
    firt_epoch epoch;
    firt_lt_choice choice;
  } slots[REMEMBERED];
  firt_digest key = key_of(call);
  size_t slot = key.low % REMEMBERED;
  pthread_mutex_lock(&lock);
  *choice = slots[slot].choice;
  bool is_known = firt_digest_equal(slots[slot].key, key) && !firt_is_lost(slots[slot].epoch);
  firt_status status = is_known ? FIRT_OK : ask_heuristic(call, choice);
  if (status == FIRT_OK) {
    slots[slot].key = key;
    slots[slot].epoch = firt_epoch_of(call->gemm->d.tensor->layout.device);
    slots[slot].choice = *choice;
  }
  pthread_mutex_unlock(&lock);
  return status;
}

// The launch

// Each call has its own workspace, if it needs any, so no stream waits for another.
static firt_status queue_gemm(call *call, firt_stream *stream) {
  firt_device device = firt_stream_device(stream);
  firt_lt_choice choice;
  FIRT_TRY(firt_lt_open(device, &call->handle));
  FIRT_TRY(describe(call));
  FIRT_TRY(choose(call, &choice));
  FIRT_TEMPORARY firt_tensor *workspace = NULL;
  int64_t bytes = (int64_t)choice.workspace;
  if (bytes > 0) FIRT_TRY(firt_tensor_make_temporary(device, FIRT_U8, 1, &bytes, stream, &workspace));
  const gemm *gemm = call->gemm;
  firt_tensor *a = gemm->a.tensor, *b = gemm->b.tensor, *d = gemm->d.tensor;
  firt_use uses[] = {{a, false}, {b, false}, {gemm->bias, false}, {d, true}, {workspace, true}};
  FIRT_TRY(firt_queue_uses(stream, uses, FIRT_COUNT(uses)));
  const float one = 1, zero = 0; // by which D's old contents are not read
  FIRT_TRY(firt_launch_begin(stream));
  FIRT_SCOPE scope;
  FIRT_TRY(firt_stream_enter_context(stream, &scope));
  FIRT_TRY(FIRT_LT(cublasLtMatmul, call->handle, call->operation, &one, a->data, call->a, b->data, call->b,
                   &zero, d->data, call->d, d->data, call->d, &choice.algorithm,
                   workspace ? workspace->data : NULL, choice.workspace, firt_stream_handle(stream)));
  return firt_launch_end("matmul", stream);
}

// After a fault on the GPU, cuBLASLt says only that it failed. The driver's error names the last launches.
static firt_status queue_or_explain(call *call, firt_stream *stream) {
  firt_status status = queue_gemm(call, stream);
  if (status != FIRT_DRIVER_FAILED) return status;
  CUresult result = firt_cuda.cuStreamQuery(firt_side_stream(firt_stream_device(stream)));
  return firt_is_fault(result) ? firt_driver_check(result, "cuBLASLt") : status;
}

static firt_status launch_gemm(const gemm *gemm, firt_stream *stream) {
  if (firt_is_dry_run()) return FIRT_OK; // there is no GPU, and no kernel of ours to compile
  call call = {.gemm = gemm, .sms = firt_stream_sms(stream)};
  firt_status status = FIRT_ON_DEVICE(firt_stream_device(stream), queue_or_explain(&call, stream));
  forget(&call);
  return status;
}

// From strided tensors to matrices

// Whether the tensor is stored with dimension `inner` as a matrix's columns.
static bool is_stored_along(const firt_layout *layout, int inner) {
  int64_t length = layout->shape[inner], leading = layout->strides[!inner];
  return (length == 1 || layout->strides[inner] == 1) &&
         (layout->shape[!inner] == 1 || (leading >= length && leading <= INT32_MAX));
}

static bool is_matrix(const firt_tensor *tensor) {
  return is_stored_along(&tensor->layout, 0) || is_stored_along(&tensor->layout, 1);
}

static matrix stored_along(firt_tensor *tensor, int inner, bool transposed) {
  const firt_layout *layout = &tensor->layout;
  int64_t rows = layout->shape[inner], columns = layout->shape[!inner];
  return (matrix){tensor, rows, columns, columns == 1 ? rows : layout->strides[!inner], transposed};
}

// The factor whose rows are counted by dimension `dim`. A vector is stored both ways, and is read quicker as
// one long column.
static matrix factor(firt_tensor *tensor, int dim) {
  int longer = tensor->layout.shape[1] >= tensor->layout.shape[0];
  int inner = is_stored_along(&tensor->layout, longer) ? longer : !longer;
  return stored_along(tensor, inner, inner != dim);
}

// A row-major result is the column-major product of the transposes, in the other order.
static gemm gemm_of(const product *p) {
  int b_k = p->transpose_b, b_n = !b_k;
  if (is_stored_along(&p->out->layout, 1))
    return (gemm){factor(p->b, b_n), factor(p->a, 1), stored_along(p->out, 1, false), p->bias};
  return (gemm){factor(p->a, 0), factor(p->b, b_k), stored_along(p->out, 0, false), NULL};
}

// A tensor of the same shape, each of whose matrices is dense.
static firt_status create_dense(const firt_tensor *like, firt_dtype dtype, firt_stream *stream,
                                firt_tensor **made) {
  const firt_layout *layout = &like->layout;
  if (layout->dims <= BATCH) return firt_create_like(like, layout->device, dtype, stream, made);
  FIRT_TEMPORARY firt_tensor *stack = NULL;
  int64_t shape[] = {layout->shape[BATCH], layout->shape[0], layout->shape[1]};
  FIRT_TRY(firt_tensor_make_temporary(layout->device, dtype, FIRT_COUNT(shape), shape, stream, &stack));
  return firt_tensor_permute(stack, FIRT_COUNT(shape), (const int[]){1, 2, 0}, made);
}

static firt_status copy_to_dense(firt_tensor *tensor, firt_dtype dtype, firt_stream *stream,
                                 firt_tensor **copy) {
  FIRT_TRY(create_dense(tensor, dtype, stream, copy));
  return firt_copy(*copy, tensor, stream);
}

// cuBLASLt can be told each matrix's alignment, but not the bias's, which its kernels load 16 bytes at a
// time.
static bool is_usable_bias(const firt_tensor *bias, firt_dtype dtype) {
  return bias->layout.dtype == dtype && firt_tensor_is_dense(bias) && (uintptr_t)bias->data % 16 == 0;
}

// Puts dense tensors in `staged`, for all of the product's or for those that need it.
static firt_status stage(const product *p, bool all, product *staged, firt_stream *stream) {
  const firt_layout *out = &p->out->layout;
  if (all || !is_matrix(p->a)) FIRT_TRY(copy_to_dense(p->a, p->a->layout.dtype, stream, &staged->a));
  if (all || !is_matrix(p->b)) FIRT_TRY(copy_to_dense(p->b, p->b->layout.dtype, stream, &staged->b));
  if (p->bias && (all || !is_usable_bias(p->bias, out->dtype)))
    FIRT_TRY(copy_to_dense(p->bias, out->dtype, stream, &staged->bias));
  // cuBLASLt adds a bias only along the dimension that is dense.
  if (all || !(p->bias ? is_stored_along(out, 1) : is_matrix(p->out)))
    FIRT_TRY(create_dense(p->out, out->dtype, stream, &staged->out));
  return FIRT_OK;
}

// FIRT_UNSUPPORTED means that cuBLASLt has no algorithm for the product.
static firt_status multiply(const product *p, bool copies_all, firt_stream *stream) {
  product staged = *p;
  firt_status status = stage(p, copies_all, &staged, stream);
  if (status == FIRT_OK) {
    gemm gemm = gemm_of(&staged);
    status = launch_gemm(&gemm, stream);
  }
  if (status == FIRT_OK && staged.out != p->out) status = firt_copy(p->out, staged.out, stream);
  if (staged.a != p->a) firt_tensor_release(staged.a);
  if (staged.b != p->b) firt_tensor_release(staged.b);
  if (staged.bias != p->bias) firt_tensor_release(staged.bias);
  if (staged.out != p->out) firt_tensor_release(staged.out);
  return status;
}

// A sum of no terms leaves the bias, or zeros.
static firt_status fill_with_bias(const product *p, firt_stream *stream) {
  if (!p->bias) return firt_fill(p->out, FIRT_F32, &(float){0}, stream);
  const firt_layout *bias = &p->bias->layout;
  firt_layout repeated = {
      bias->device, bias->dtype, p->out->layout.dims, {p->m, p->n, batch_of(p->out)}, {0, bias->strides[0]}};
  FIRT_TEMPORARY firt_tensor *rows = NULL;
  FIRT_TRY(firt_tensor_alias(p->bias, 0, &repeated, &rows));
  return firt_copy(p->out, rows, stream);
}

static firt_status launch_matmul(const firt_op *op, const product *product) {
  if (product->k == 0) return fill_with_bias(product, op->stream);
  if (batch_of(product->out) == 1 && firt_is_gemv(product)) return firt_launch_gemv(op, product);
  firt_status status = multiply(product, false, op->stream);
  // Odd addresses and strides can leave cuBLASLt with no algorithm.
  return status == FIRT_UNSUPPORTED ? multiply(product, true, op->stream) : status;
}

// Batches

enum { A, B, OUT, TENSORS };

// Where the matrices of a product's tensors lie.
typedef struct batches {
  firt_tensor *tensors[TENSORS];
  int64_t strides[TENSORS][FIRT_MAX_DIMS]; // along the result's leading dimensions; 0 where a factor repeats
  firt_axes axes;                          // of those, with the longest first
} batches;

static batches batches_of(const product *p) {
  batches all = {.tensors = {p->a, p->b, p->out}};
  firt_layout leading = p->out->layout;
  leading.dims -= 2;
  for (int i = 0; i < TENSORS; i++) {
    const firt_layout *layout = &all.tensors[i]->layout;
    for (int dim = 0; dim < layout->dims - 2; dim++)
      if (layout->shape[dim] > 1)
        all.strides[i][dim + p->out->layout.dims - layout->dims] = layout->strides[dim];
  }
  firt_axes axes =
      firt_join_axes(firt_axes_by_stride(&leading),
                     (const int64_t *[]){all.strides[A], all.strides[B], all.strides[OUT]}, TENSORS);
  if (axes.count == 0) axes = (firt_axes){.count = 1, .sizes = {1}};
  int longest = 0;
  for (int axis = 1; axis < axes.count; axis++)
    if (axes.sizes[axis] > axes.sizes[longest]) longest = axis;
  all.axes.count = axes.count;
  for (int axis = 0; axis < axes.count; axis++) {
    all.axes.dims[axis] = axes.dims[(longest + axis) % axes.count];
    all.axes.sizes[axis] = axes.sizes[(longest + axis) % axes.count];
  }
  return all;
}

// The `count` matrices of one tensor from number `first` on, which lie along the first axis.
static firt_layout run_of(const batches *all, int which, int64_t first, int64_t count, int64_t *offset) {
  const firt_layout *whole = &all->tensors[which]->layout;
  const int64_t *shape = whole->shape + whole->dims - 2, *strides = whole->strides + whole->dims - 2;
  *offset = 0;
  for (int axis = 0; axis < all->axes.count; first /= all->axes.sizes[axis++])
    *offset += first % all->axes.sizes[axis] * all->strides[which][all->axes.dims[axis]] *
               firt_dtype_size(whole->dtype);
  return (firt_layout){whole->device,
                       whole->dtype,
                       BATCH + 1,
                       {shape[0], shape[1], count},
                       {strides[0], strides[1], all->strides[which][all->axes.dims[0]]}};
}

static bool continues_rows(const firt_layout *run) {
  return run->shape[0] == 1 || run->strides[BATCH] == run->shape[0] * run->strides[0];
}

// Matrices that share b, as a layer's inputs do, are one tall matrix if their rows are evenly spaced.
static void join_rows(firt_layout runs[TENSORS]) {
  if (runs[B].strides[BATCH] != 0 || !continues_rows(&runs[A]) || !continues_rows(&runs[OUT])) return;
  for (int i = 0; i < TENSORS; i++) {
    runs[i].dims = BATCH;
    if (i == B) continue;
    if (runs[i].shape[0] == 1) runs[i].strides[0] = runs[i].strides[BATCH];
    runs[i].shape[0] *= runs[i].shape[BATCH];
  }
}

static firt_status multiply_run(product part, const batches *all, int64_t first, int64_t count,
                                const firt_op *whole) {
  firt_layout runs[TENSORS];
  int64_t offsets[TENSORS];
  for (int i = 0; i < TENSORS; i++) runs[i] = run_of(all, i, first, count, &offsets[i]);
  join_rows(runs);
  FIRT_TEMPORARY firt_tensor *a = NULL;
  FIRT_TEMPORARY firt_tensor *b = NULL;
  FIRT_TEMPORARY firt_tensor *out = NULL;
  FIRT_TRY(firt_tensor_alias(part.a, offsets[A], &runs[A], &a));
  FIRT_TRY(firt_tensor_alias(part.b, offsets[B], &runs[B], &b));
  FIRT_TRY(firt_tensor_alias(part.out, offsets[OUT], &runs[OUT], &out));
  part = (product){a, b, part.bias, out, part.transpose_b, runs[A].shape[0], part.n, part.k};
  FIRT_BEGIN_OP(op, out->layout.device, whole->stream, whole->pdl);
  firt_op_use(&op, a, false);
  firt_op_use(&op, b, false);
  firt_op_use(&op, part.bias, false);
  firt_op_use(&op, out, true);
  return FIRT_RUN_OP(&op, &part, matmul_reference, launch_matmul);
}

static firt_status multiply_batches(const firt_op *op, const product *p) {
  enum { LONGEST_RUN = 65535 }; // a kernel of cuBLASLt's has its batch along a grid's z
  batches all = batches_of(p);
  int64_t total = firt_tensor_count(p->out) / (p->m * p->n), length = all.axes.sizes[0];
  for (int64_t first = 0, count; first < total; first += count) {
    count = length - first % length < LONGEST_RUN ? length - first % length : LONGEST_RUN;
    FIRT_TRY(multiply_run(*p, &all, first, count, op));
  }
  return FIRT_OK;
}

// The checks

// Sets the shape of `wanted`, whose leading dimensions are those that the factors broadcast to.
static firt_status shape_result(const product *product, firt_layout *wanted) {
  const firt_layout *a = &product->a->layout, *b = &product->b->layout;
  wanted->dims = a->dims > b->dims ? a->dims : b->dims;
  for (int back = 3; back <= wanted->dims; back++) {
    int64_t of_a = back <= a->dims ? a->shape[a->dims - back] : 1,
            of_b = back <= b->dims ? b->shape[b->dims - back] : 1;
    if (of_a != of_b && of_a != 1 && of_b != 1)
      return firt_refuse("b has shape %s, whose leading dimensions do not broadcast with those of a's %s",
                         FIRT_SHAPE(b), FIRT_SHAPE(a));
    wanted->shape[wanted->dims - back] = of_a == 1 ? of_b : of_a;
  }
  wanted->shape[wanted->dims - 2] = product->m;
  wanted->shape[wanted->dims - 1] = product->n;
  return FIRT_OK;
}

static firt_status read_factors(product *product) {
  const firt_layout *a = &product->a->layout, *b = &product->b->layout;
  FIRT_TRY(firt_check_same_device((firt_named){"b", product->b}, (firt_named){"a", product->a}));
  if (b->dtype != a->dtype)
    return firt_refuse("b is %s, but must be %s as a is", firt_dtype_name(b->dtype),
                       firt_dtype_name(a->dtype));
  if (a->dims < 2)
    return firt_refuse("a has shape %s, but must be [m, k], or a batch of those", FIRT_SHAPE(a));
  bool transposed = product->transpose_b;
  product->m = a->shape[a->dims - 2];
  product->k = a->shape[a->dims - 1];
  if (b->dims < 2 || b->shape[b->dims - 2 + transposed] != product->k)
    return firt_refuse("b has shape %s, but must be [%s%s%" PRId64
                       "%s], since a has shape %s and transpose_b "
                       "is %s",
                       FIRT_SHAPE(b), b->dims > 2 ? "..., " : "", transposed ? "n, " : "", product->k,
                       transposed ? "" : ", n", FIRT_SHAPE(a), transposed ? "true" : "false");
  product->n = b->shape[b->dims - 1 - transposed];
  return FIRT_OK;
}

static firt_status check_bias(const product *product, firt_dtype out_dtype) {
  FIRT_TRY(firt_check_same_device((firt_named){"bias", product->bias}, (firt_named){"a", product->a}));
  const firt_layout *bias = &product->bias->layout;
  if (bias->dtype != product->a->layout.dtype && bias->dtype != out_dtype)
    return firt_refuse("bias is %s, but must have the dtype of a (%s) or of the result (%s)",
                       firt_dtype_name(bias->dtype), firt_dtype_name(product->a->layout.dtype),
                       firt_dtype_name(out_dtype));
  if (bias->dims == 1 && bias->shape[0] == product->n) return FIRT_OK;
  return firt_refuse("bias has shape %s, but must be [%" PRId64 "], with a value for each column",
                     FIRT_SHAPE(bias), product->n);
}

firt_status firt_matmul(firt_tensor *a, firt_tensor *b, const firt_matmul_options *options,
                        firt_stream *stream, firt_tensor **out) {
  FIRT_MARK("matmul");
  FIRT_TRY(firt_check_floats("a", a, false));
  FIRT_TRY(firt_check_handle("b", b, FIRT_TENSOR));
  FIRT_REQUIRE(out);
  firt_matmul_options chosen;
  FIRT_TRY(firt_read_options("options", options, &chosen, sizeof chosen));
  product product = {.a = a, .b = b, .bias = chosen.bias, .transpose_b = chosen.transpose_b};
  FIRT_TRY(read_factors(&product));
  FIRT_TRY(firt_choose_out_dtype("a", a, *out, &chosen.out_dtype));
  if (product.bias) FIRT_TRY(check_bias(&product, chosen.out_dtype));
  FIRT_BEGIN_OP(op, a->layout.device, stream, !chosen.no_pdl);
  firt_op_input(&op, "a", a, FIRT_APART);
  firt_op_input(&op, "b", b, FIRT_APART);
  firt_op_input(&op, "bias", product.bias, FIRT_APART);
  firt_layout wanted = {op.device, .dtype = chosen.out_dtype};
  FIRT_TRY(shape_result(&product, &wanted));
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  product.out = *out;
  if (wanted.dims > 2 && !firt_op_is_empty(&op)) return firt_op_end(&op, multiply_batches(&op, &product));
  return FIRT_RUN_OP(&op, &product, matmul_reference, launch_matmul);
}
