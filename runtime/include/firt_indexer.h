// The indexer of sparse attention: scores for every key, and the choice of the best. Include firt.h.
//
// Tensors may have any strides. The same inputs give the same bits every time.
#ifndef FIRT_INDEXER_H
#define FIRT_INDEXER_H

#include "firt_attention.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct firt_index_scores_options {
  size_t size;
  const firt_tables *tables; // attention's, from qo_indptr to kv_lens
  firt_tensor *k_block_scales;
  bool causal;
  bool heads_first; // pages are [1, page, D]
  bool no_pdl;
} firt_index_scores_options;

// out[t, j] is the sum over h of weights[t, h] * max(0, dot(q[t, h], k[j])), where j counts the keys of t's
// request, and -inf where j is hidden or past them. `q` is [tokens, heads, D], and `k` has one head, in any
// KV form; each is e4m3, f16 or bf16. `*out` is f32 [tokens, the longest request's keys], or wider. If it is
// given, tables that are all on the GPU are read only there.
firt_status firt_index_scores(firt_tensor *q, firt_tensor *k, firt_tensor *weights,
                              const firt_index_scores_options *options, firt_stream *stream,
                              firt_tensor **out);

typedef struct firt_topk_options {
  size_t size;
  bool sorted; // from the largest, and not in rising order of id
  bool no_pdl;
} firt_topk_options;

// The k largest along the last dimension of `x`, which is f16, bf16 or f32, and their i32 ids. Ties go to the
// lower id, and NaN is above every number. -inf is never chosen: a row that runs out ends in -inf and -1.
firt_status firt_topk(firt_tensor *x, int64_t k, const firt_topk_options *options, firt_stream *stream,
                      firt_tensor **values, firt_tensor **ids);

#ifdef __cplusplus
}
#endif
#endif
