// The type of a TMA tensor map. The toolkit declares it in <cuda.h>, which NVRTC cannot compile.
#pragma once

struct alignas(64) CUtensorMap_st {
  unsigned long long opaque[16];
};
using CUtensorMap = CUtensorMap_st;
