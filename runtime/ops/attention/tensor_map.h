// Descriptions of k and v for TMA.
#ifndef FIRT_ATTENTION_TENSOR_MAP_H
#define FIRT_ATTENTION_TENSOR_MAP_H

#include "attention/params.h"
#include "ops/attention/problem.h"

// Boxes are 128 bytes of `box_keys` keys. An empty tensor, which no item reads, leaves `map` as it is.
firt_status firt_map_kv(const firt_problem *problem, const firt_tensor *kv, const firt_strided *operand,
                        int box_keys, firt_tensor_map *map);

#endif
