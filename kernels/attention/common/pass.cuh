// The steps that every family takes, each building on those above it. They depend on the sizes of the tiles,
// so each pass includes them anew in its own namespace, and they have no include guards. Nor have a family's
// own files.
// clang-format off
#include "attention/common/work.cuh"
#include "attention/common/broadcast.cuh"
#include "attention/common/logits.cuh"
#include "attention/common/gather.cuh"
#include "attention/common/encoding.cuh"
#include "attention/common/kv.cuh"
#include "attention/common/softmax.cuh"
#include "attention/common/epilogue.cuh"
#include "attention/common/split_kv_merge.cuh"
// clang-format on
