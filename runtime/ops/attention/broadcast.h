// `bias` and `mask` as tensors that broadcast to [batch, Hq, Lq, Lk].
#ifndef FIRT_ATTENTION_BROADCAST_H
#define FIRT_ATTENTION_BROADCAST_H

#include "attention/common/params.h"
#include "firt.h"

// What they broadcast to. The lengths are as in firt_tables_header.
typedef struct firt_scores_shape {
  int requests, heads, q_len, kv_len;
} firt_scores_shape;

// The tensor has at most four dimensions.
firt_broadcast firt_view_broadcast(const firt_tensor *tensor);

bool firt_broadcasts(const firt_tensor *tensor, firt_scores_shape to);

// Says to what a tensor must broadcast, as the end of a message.
typedef struct firt_scores_text {
  char text[160];
} firt_scores_text;
firt_scores_text firt_format_scores(firt_scores_shape shape);

// `tensor` may be NULL.
firt_status firt_check_broadcast(const char *name, const firt_tensor *tensor, firt_scores_shape to);

#endif
