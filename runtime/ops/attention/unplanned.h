// Attention's tables in the ops that have no plan: the append and the indexer. The host reads them if any is
// on the CPU, and otherwise leaves them to a kernel.
#ifndef FIRT_ATTENTION_UNPLANNED_H
#define FIRT_ATTENTION_UNPLANNED_H

#include "ops/attention/tables.h"

// Refuses a bad handle, and a table that is neither on the CPU nor on the device of `user`.
firt_status firt_check_table_devices(const firt_tables *tables, firt_named user);
bool firt_has_host_table(const firt_tables *tables);

// firt_locate_tables(), for a batch of any size.
firt_status firt_locate_any_tables(const firt_tables *tables, firt_table_limits limits, firt_device device,
                                   firt_update_params *located);
// firt_read_tables() through views of their own, since a graph may replay it after the handles are gone.
firt_status firt_read_kept_tables(const firt_tables *tables, const firt_table_limits *limits,
                                  firt_stream *stream, firt_owned_batch *owned);

#endif
