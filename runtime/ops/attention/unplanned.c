#include "ops/attention/unplanned.h"

firt_status firt_check_table_devices(const firt_tables *tables, firt_named user) {
  firt_table_list list = firt_list_tables(tables);
  for (int i = 0; i < FIRT_TABLES; i++) {
    firt_named table = {firt_table_names[i], list.tensors[i]};
    FIRT_TRY(firt_check_optional(table.name, table.tensor, FIRT_TENSOR));
    if (table.tensor && table.tensor->layout.device != FIRT_CPU)
      FIRT_TRY(firt_check_same_device(table, user));
  }
  return FIRT_OK;
}

bool firt_has_host_table(const firt_tables *tables) {
  firt_table_list list = firt_list_tables(tables);
  for (int i = 0; i < FIRT_TABLES; i++)
    if (list.tensors[i] && list.tensors[i]->layout.device == FIRT_CPU) return true;
  return false;
}

firt_status firt_locate_any_tables(const firt_tables *tables, firt_table_limits limits, firt_device device,
                                   firt_update_params *located) {
  static const firt_bounds any = {.capacity = {.requests = FIRT_MAX_LENGTH, .q_tokens = FIRT_MAX_LENGTH}};
  limits.bounds = &any;
  return firt_locate_tables(tables, &limits, device, located);
}

firt_status firt_read_kept_tables(const firt_tables *tables, const firt_table_limits *limits,
                                  firt_stream *stream, firt_owned_batch *owned) {
  firt_tables views = {.origin = tables->origin};
  firt_tensor **fields[] = {&views.qo_indptr,   &views.kv_indptr, &views.kv_indices, &views.kv_last_page_len,
                            &views.block_table, &views.kv_lens,   &views.q_start,    &views.kv_start};
  firt_table_list list = firt_list_tables(tables);
  firt_status status = FIRT_OK;
  for (int i = 0; i < FIRT_COUNT(fields) && status == FIRT_OK; i++)
    if (list.tensors[i]) status = firt_tensor_alias(list.tensors[i], 0, &list.tensors[i]->layout, fields[i]);
  if (status == FIRT_OK) status = firt_read_tables(&views, limits, stream, owned);
  for (int i = 0; i < FIRT_COUNT(fields); i++) firt_tensor_release(*fields[i]);
  return status;
}
