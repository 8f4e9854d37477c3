// What the files of this folder share. Calls go one way: append_kv.c, quantise.c, rope.c, inv_freq.c, then
// rows.c.
#ifndef FIRT_OPS_LAYERS_LAYERS_H
#define FIRT_OPS_LAYERS_LAYERS_H

#include "layers/arguments.h"
#include "ops/attention/cache.h"
#include "ops/list.h"

// rows.c

// Refuses all but floats of at least one dimension.
firt_status firt_check_activations(firt_named x);

// Shapes the blocks for `rows` rows that each need `threads` threads: a block takes up to `most_rows` short
// rows, or an even slice of a long one. It gives the number of slices.
firt_divisor firt_slice_rows(firt_launch_config *launch, int64_t rows, int64_t threads, int most_rows);

// inv_freq.c

typedef struct firt_rotary {
  firt_inv_freq inv_freq;
  firt_rope_extras extras; // with no addresses in its lists
  firt_named lists[2];     // those lists
  firt_tensor *cos, *sin;  // if given, they stand for all of the above but the number of frequencies
} firt_rotary;

// Checks a rotation of the heads of `x`, all but the entries of its lists.
firt_status firt_rotary_of(const firt_rotation *rotation, firt_named x, firt_rotary *rotary);
// Checks the entries of the lists that are on the CPU.
firt_status firt_check_rotary_lists(const firt_rotary *rotary);

// rope.c: RoPE and the append are one op, which moves each token's heads, and may rotate and scale them

enum { FIRT_MOVE_Q, FIRT_MOVE_K, FIRT_MOVE_V, FIRT_MOVES };

typedef struct firt_move {
  firt_tensor *from, *to; // NULL if there is no such move; the same in place
  firt_destination destination;
  double scale;
  bool rotates, has_temperature;
} firt_move;

typedef struct firt_rope_call {
  firt_move moves[FIRT_MOVES];
  int64_t tokens;
  firt_tensor *positions; // NULL if the tables give them, or nothing rotates
  firt_rotary rotary;
  firt_tensor *lengths; // of each token's sequence, where the rotation depends on that
  int64_t length;       // or of all; with neither, it follows from the positions or the tables
  bool interleaved, trailing, heads_first;
} firt_rope_call;

// What the host reads from an append's tables: these lists one after the other, with an entry for each token.
// Tokens of no request have a slot of -1 and FIRT_NO_POSITION.
enum { FIRT_FOUND_SLOTS, FIRT_FOUND_POSITIONS, FIRT_FOUND_LENGTHS, FIRT_FOUND_LISTS };

// Checks [tokens, heads, D], and that it has the device, dtype and tokens of `first`, which may be itself.
firt_status firt_check_heads(firt_named x, firt_named first);
// Checks a list of indices, and that it has one for each token of `first`.
firt_status firt_check_token_indices(firt_named indices, firt_named first);
// Checks a rotation of q and k, and the call's positions if it has any, and puts it in the call.
firt_status firt_set_rotation(firt_rope_call *call, const firt_rotation *rotation);
// Whether the rotation depends on a sequence's length that was not given.
bool firt_lacks_length(const firt_rope_call *call);
int64_t firt_page_size(const firt_rope_call *call); // 1 with no cache
// Declares the tensors of the moves and the rotation.
void firt_declare_rope(firt_op *op, const firt_rope_call *call);
// The reference. `found` is NULL with no cache.
firt_status firt_rope_reference(const firt_rope_call *call, const int64_t *found);
// `arguments` are zeros, but for an append's paging and the positions and lengths that the host found.
firt_status firt_launch_rope(firt_op *op, const firt_rope_call *call, firt_rope_arguments *arguments);

// quantise.c

// K or V on its way into a cache that rope.c cannot write.
typedef struct firt_quantised {
  firt_tensor *from; // NULL if there is none
  firt_kv_tensors cache;
  firt_named head_scales; // or else `scale`
  double scale;
  firt_kv_view view;
} firt_quantised;

// Checks the cache against `x`, its source, and sets the view.
firt_status firt_check_quantised(firt_quantised *quantised, firt_named x, firt_kv_format format,
                                 bool heads_first);
void firt_quantise_reference(const firt_quantised *quantised, const int64_t *slots, int64_t page);
firt_status firt_launch_quantise(firt_op *op, const firt_quantised *quantised, const firt_paging *paging);

#endif
