// The gather of a table's rows by a list of ids.
#include <inttypes.h>
#include <string.h>

#include "layers/arguments.h"
#include "ops/list.h"

typedef struct gather_call {
  firt_tensor *table, *ids, *out;
  firt_gather_options options;
} gather_call;

static firt_status check_ids(const gather_call *gather) {
  int64_t rows = gather->table->layout.shape[0];
  for (int64_t i = 0; i < gather->ids->layout.shape[0]; i++) {
    int64_t id = firt_index_at(gather->ids, i);
    if (id < 0 || id >= rows)
      return firt_refuse("ids[%" PRId64 "] is %" PRId64 ", but table has %" PRId64 " rows (ids count from 0)",
                         i + gather->options.origin, id, rows);
  }
  return FIRT_OK;
}

static char *element_at(const firt_tensor *matrix, int64_t row, int64_t column) {
  const firt_layout *layout = &matrix->layout;
  return matrix->data +
         (row * layout->strides[0] + column * layout->strides[1]) * firt_dtype_size(layout->dtype);
}

static firt_status gather_reference(const void *arguments) {
  const gather_call *gather = arguments;
  const firt_layout *out = &gather->out->layout;
  FIRT_TRY(check_ids(gather));
  for (int64_t row = 0; row < out->shape[0]; row++)
    for (int64_t i = 0; i < out->shape[1]; i++)
      memcpy(element_at(gather->out, row, i), element_at(gather->table, firt_index_at(gather->ids, row), i),
             (size_t)firt_dtype_size(out->dtype));
  return FIRT_OK;
}

static firt_status launch_gather(firt_op *op, const gather_call *gather) {
  if (gather->ids->layout.device == FIRT_CPU) FIRT_TRY(check_ids(gather));
  if (firt_tensor_count(gather->out) == 0) return FIRT_OK;
  const firt_layout *table = &gather->table->layout, *out = &gather->out->layout;
  int width = FIRT_VECTOR_WIDTH(table->dtype, gather->table, gather->out);
  firt_gather_arguments arguments = {.table = gather->table->data,
                                     .out = gather->out->data,
                                     .rows = table->shape[0],
                                     .words = firt_tensor_count(gather->out) / width,
                                     .width = firt_divisor_of(out->shape[1] / width),
                                     .row = {table->strides[0] / width, out->strides[0] / width},
                                     .column = {table->strides[1], out->strides[1]},
                                     .origin = gather->options.origin};
  FIRT_TRY(firt_list_for_kernel(op, gather->ids, &arguments.ids));
  FIRT_TRY(firt_mailbox(table->device, &arguments.mailbox));
  firt_launch_config launch = {FIRT_STUB("layers/gather.cuh"), &arguments, .items = arguments.words,
                               .items_per_block = FIRT_TILE};
  return firt_op_launch(op, firt_instance("gather<%d>", width * firt_dtype_size(table->dtype)).text, &launch);
}

firt_status firt_gather(firt_tensor *table, firt_tensor *ids, const firt_gather_options *options,
                        firt_stream *stream, firt_tensor **out) {
  FIRT_MARK("gather");
  FIRT_REQUIRE(out);
  gather_call gather = {.table = table, .ids = ids};
  FIRT_TRY(firt_read_options("options", options, &gather.options, sizeof gather.options));
  FIRT_TRY(firt_check_handle("table", table, FIRT_TENSOR));
  if (table->layout.dims != 2)
    return firt_refuse("table has shape %s, but must be [rows, width]", FIRT_SHAPE(&table->layout));
  FIRT_TRY(firt_check_list((firt_named){"ids", ids}, FIRT_INDICES, (firt_named){"table", table}));
  FIRT_BEGIN_OP(op, table->layout.device, stream, !gather.options.no_pdl);
  firt_op_input(&op, "table", table, FIRT_APART);
  firt_op_input(&op, "ids", ids, FIRT_APART);
  firt_layout wanted = {op.device, table->layout.dtype, 2,
                        .shape = {ids->layout.shape[0], table->layout.shape[1]}};
  FIRT_TRY(firt_op_result(&op, "out", &wanted, true, out));
  gather.out = *out;
  FIRT_TRY(
      FIRT_DISPATCH_OP(&op, &gather, gather_reference, launch_gather)); // an empty one still checks its ids
  if (!firt_op_is_empty(&op) && firt_tensor_count(table) > 0) FIRT_TRY(firt_note_gather(stream, *out, table));
  return firt_op_end(&op, FIRT_OK);
}
