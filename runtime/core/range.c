#include "core/range.h"

#include <nvtx3/nvToolsExt.h>

void firt_range_push(const char *name) { nvtxRangePushA(name ? name : ""); }
void firt_range_pop(void) { nvtxRangePop(); }
