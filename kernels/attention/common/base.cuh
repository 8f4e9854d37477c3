// What the passes of a kernel share. The stub includes it outside their namespaces.
#pragma once
#include "attention/common/mods.cuh"
#include "attention/common/params.h"
#include "common/tile.cuh"
#include "ptx/copy.cuh"
#include "ptx/formats.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
