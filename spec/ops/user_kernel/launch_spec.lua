-- Launches of users' kernels: what reaches the driver's double, and what a GPU computes.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local tracing = require "spec.support.tracing"

local ONE = { grid = 1, block = 1 }

local STRUCTS = [[
  #include <cuda_fp16.h>
  enum class Mode : short { BACK = -1, FORTH = 1 };
  struct Base { char tag; };
  class Pair { int first; float second; public: __device__ float sum() const { return first + second; } };
  struct Params : Base {
    float *out;
    Pair pairs[2];
    unsigned char grid[2][3];
    Mode mode;
    half scale;
    unsigned low : 3;
    int high : 5;
    bool on;
    float2 offset;
  };
  __global__ void __launch_bounds__(32) unpack(const __grid_constant__ Params p) {
    const float values[] = {float(p.tag), p.pairs[1].sum(), float(p.grid[1][2]), float(p.mode), float(p.scale),
                            float(p.low), float(p.high), float(p.on), p.offset.y};
    for (int i = 0; i < 9; i++) p.out[i] = values[i];
  }]]
local PARAMS = {
  tag = 7,
  pairs = { { 1, 2.5 }, { first = 3, second = 4.5 } },
  grid = { { 1, 2, 3 }, { 4, 5, 6 } },
  mode = -1,
  scale = 1.5,
  low = 5,
  high = -2,
  on = true,
  offset = { x = 8, y = 9 },
}

local TILE = [[
  #include "ptx/tma.cuh"
  #include "user/tensor_map.cuh"
  struct Source { int row, column; CUtensorMap map; };

  __device__ void copy_tile(float *out, const CUtensorMap *map, int row, int column) {
    __shared__ alignas(128) float tile[2 * 4];
    __shared__ u64 word;
    const Barrier done{u32(__cvta_generic_to_shared(&word))};
    done.init(1);
    fence_async_proxy();
    done.arrive_expecting(sizeof tile);
    copy_box(u32(__cvta_generic_to_shared(tile)), map, {column, row, 0, 0}, done);
    done.wait(0);
    for (int i = 0; i < 8; i++) out[i] = tile[i];
  }

  __global__ void tiles(float *out, const __grid_constant__ CUtensorMap map, const __grid_constant__ Source source) {
    blockIdx.x ? copy_tile(out + 8, &source.map, source.row, source.column) : copy_tile(out, &map, 1, 4);
  }]]

describe("through the double, a launch", function()
  local folder

  -- Gives each launch's line of the trace, and its parameters.
  local function launches(script, env)
    local prelude = "local ONE, refuses = { grid = 1, block = 1 }, dofile('common.lua').refuses "
    local trace = tracing.run(folder, prelude .. script .. " fi.sync()", env)
    local lines, parameters = {}, {}
    for line, hex in trace:gmatch "double: launch %S+ ([^\n]*) parameters=%d+\ndouble: bytes (%x*)" do
      table.insert(lines, line)
      table.insert(parameters, (hex:gsub("..", function(byte) return string.char(tonumber(byte, 16)) end)))
    end
    return lines, parameters
  end

  before_each(function() folder = tracing.folder() end)
  after_each(function() folder:remove() end)

  it("keeps the later products of its graph from loading their weights early", function()
    local _, parameters = launches [[
      local k = fi.kernel("__global__ void k(short *const *table) { *table[0] = 1; }", "k")
      local x, weights = fi.empty({ 1, 512 }, "bf16"), fi.empty({ 64, 512 }, "bf16")
      local function multiply() fi.matmul(x, weights, { transpose_b = true }) end
      local table = fi.empty({ 1 }, "i64")
      fi.capture(function()
        multiply()
        k:launch(ONE, table)
        multiply()
      end):replay()
      fi.capture(multiply):replay()
    ]]
    local PRELOADED = 69 -- where that field of firt_gemv_arguments starts; prefetched follows
    for launch, is_early in pairs { [1] = true, [3] = false, [4] = true } do
      local preloaded, prefetched = ("<i4i4"):unpack(parameters[launch], PRELOADED)
      assert.same({ is_early, not is_early }, { preloaded > 0, prefetched > 0 })
    end
  end)

  it("takes the page ids of fi.pages as an array", function()
    local _, parameters = launches [[
      local pool = fi.pages { pages = 1024, page_size = 1 }
      local batch = { pool:sequence() }
      pool:grow(batch, 1024)
      local k = fi.kernel("struct S { short ids[1024]; }; __global__ void k(S s) {}", "k")
      k:launch(ONE, { ids = pool:tables(batch).kv_indices })
    ]]
    assert.equal(1023, (("<i2"):unpack(parameters[1], 2047)))
  end)

  it("refuses a view that is not dense, wherever its pointer is, unless it says strided", function()
    local lines = launches [[
      local k = fi.kernel("struct S { const float *p[2]; }; __global__ void k(void *out, S s) {}", "k")
      local t = fi.empty { 4, 6 }
      local views = { t:transpose(1, 2), t:select(2, 1), t:narrow(2, 1, 5) }
      for _, view in ipairs(views) do
        refuses("argument 1 (void *) must be dense", k.launch, k, ONE, view, { p = {} })
        refuses("element 2 (const float *) must be dense", k.launch, k, ONE, t, { p = { t, view } })
        refuses("say strided = true", k.launch, k, { grid = 1, block = 1, strided = false }, view, { p = {} })
        k:launch({ grid = 1, block = 2, strided = true }, view, { p = { view } })
      end
      refuses("shape [6, 4] and strides [1, 6]", k.launch, k, ONE, views[1], { p = {} })
      local dense = { t:select(1, 2), t:narrow(1, 2, 2), t:narrow(1, 2, 1):transpose(1, 2), views[1]:narrow(1, 1, 0) }
      for _, view in ipairs(dense) do k:launch(ONE, view, { p = {} }) end]]
    assert.equal(3 + 4, #lines)
  end)

  it("on Blackwell, gets maps that assume 128 KiB of memory only where the tensor spans it", function()
    local script = [[
      local k = fi.kernel([=[#include "user/tensor_map.cuh"
        __global__ void k(const __grid_constant__ CUtensorMap map) {}]=], "k")
      local t = fi.empty { 512, 64 }
      for _, view in ipairs { t:narrow(1, 1, 4):narrow(2, 1, 8), t:narrow(2, 1, 60), t:select(1, 1), t } do
        k:launch(ONE, fi.tensor_map(view, { box = #view.shape == 2 and { 4, 4 } or 4 }))
      end]]
    for arch, wanted in pairs { [90] = { 1, 1, 1, 1 }, [100] = { 0, 0, 0, 1 }, [120] = { 0, 0, 0, 1 } } do
      local bits = {}
      for i, map in ipairs(select(2, launches(script, { FIRT_DOUBLE_ARCH = arch }))) do
        bits[i] = string.unpack("<i8", map:sub(-128), 9) >> 21 & 1
      end
      assert.same(wanted, bits)
    end
  end)

  it("gives 2 and 2.0 the same bits, and a bad argument launches nothing", function()
    local _, parameters = launches [[
      local k, out = fi.kernel("__global__ void k(float *out, float a, int n) {}", "k"), fi.empty({ 4 }, "f32")
      k:launch(ONE, out, 2.0, 4)
      refuses("argument 3", k.launch, k, ONE, out, 2, 1 << 31)
      refuses("argument 3", k.launch, k, ONE, out, 2)
      refuses("argument 1", k.launch, k, ONE, fi.empty({ 4 }, "f64"), 2, 4)
      refuses("is on cpu, but the kernel is on cuda:0", k.launch, k, ONE, out:to "cpu", 2, 4)
      k:launch(ONE, out, 2, 4.0)
      k:launch(ONE, out:narrow(1, 3, 2), 2, 4)
      k:launch(ONE, nil, 2, 4)]]
    local address = string.unpack("i8", parameters[1])
    local function bytes(pointer) return string.pack("i8 f i4", pointer, 2, 4) end
    assert.same({ bytes(address), bytes(address), bytes(address + 8), bytes(0) }, parameters)
  end)

  it("converts every kind of scalar", function()
    folder:write(
      "k.cu",
      [[#include <cuda_fp8.h>
        enum Side : unsigned char { LEFT, RIGHT };
        __global__ void k(bool, signed char, Side, __nv_fp8_e4m3, half, nv_bfloat16, unsigned, short, double,
                          long long, size_t) {}]]
    )
    local _, parameters = launches [[
      fi.kernel("k.cu", "k"):launch(ONE, true, -128, 1, 1, 1, -2, 0xffffffff, -3, 0.1, math.mininteger, 2 ^ 63)]]
    local form, top = "!8 B b B B I2 I2 I4 i2 d i8 i8", math.mininteger
    assert.same({ form:pack(1, -128, 1, 0x38, 0x3c00, 0xc000, 0xffffffff, -3, 0.1, top, top) }, parameters)
  end)

  it("lays a struct out as the compiler does, by name and by position", function()
    folder:write("k.cu", STRUCTS)
    local _, parameters = launches(([[
      local k, p = fi.kernel("k.cu", "unpack"), %s
      k:launch(ONE, p)
      k:launch(ONE, { p.tag, nil, p.pairs, p.grid, p.mode, p.scale, p.low, p.high, p.on, { 8, 9 } })
    ]]):format(common.show(PARAMS)))
    local form = "!8 b i8 i4 f i4 f c6 i2 I2 B B Xi8 f f"
    local expected = form:pack(7, 0, 1, 2.5, 3, 4.5, "\1\2\3\4\5\6", -1, 0x3e00, 5 | 30 << 3, 1, 8, 9)
    assert.same({ expected, expected }, parameters)
  end)

  it("passes a class with a copy constructor as its bytes", function()
    folder:write("k.cu", "#include <cuda_fp16.h>\nstruct Wrap { half2 h; int n; }; __global__ void k(half2, Wrap) {}")
    local _, parameters = launches [[fi.kernel("k.cu", "k"):launch(ONE, { 1, 2 }, { h = { x = 2, y = 1 }, n = 3 })]]
    assert.same({ string.pack("I2 I2 I2 I2 i4", 0x3c00, 0x4000, 0x4000, 0x3c00, 3) }, parameters)
  end)

  it("takes a tensor map, alone or in a struct, which keeps its tensor", function()
    folder:write("k.cu", TILE)
    local _, parameters = launches [[
      local k, x = fi.kernel("k.cu", "tiles"), fi.empty({ 1, 1, 4, 8 }, "f32")
      local map = fi.tensor_map(x, { box = { 1, 1, 2, 4 }, swizzle = 32, promotion = 128, fill = "nan" })
      k:launch(ONE, x, map, { 2, 3, map })
      refuses("argument 2 (CUtensorMap) must be a tensor map, but it is a tensor", k.launch, k, ONE, x, x, {})
      x:free()
      fi.sync()
      k:launch(ONE, nil, map, { 2, 3, map })]]
    local address = parameters[1]:sub(1, 8) -- which the double puts first in a map
    assert.equal(2, select(2, parameters[2]:gsub(address:gsub("%W", "%%%0"), "")))
    assert.equal(address, parameters[2]:sub(-128, -121))
  end)

  it("has the geometry that was asked for, within the kernel's limits", function()
    folder:write(
      "k.cu",
      [[__global__ void __launch_bounds__(256) k(int *x) { __shared__ int s[256]; s[*x] = 1; *x = s[x[1] + 1]; }
        __global__ void __cluster_dims__(2, 1, 1) pairs() {}]]
    )
    local lines = launches [[
      local k, most = fi.kernel("k.cu", "k"), fi.device_info().shared_per_block - 1024
      k:launch({ grid = { 4, 3, 2 }, block = { 16, 16 } }, nil)
      k:launch({ grid = { 4, 0 }, block = 1 }, nil)
      k:launch({ grid = 16, block = 1, cluster = 16, shared = most, pdl = true }, nil)
      refuses("can have 0 to " .. most .. " bytes", k.launch, k, { grid = 1, block = 1, shared = most + 1 }, nil)
      refuses("can have 1 to 256", k.launch, k, { grid = 1, block = 257 }, nil)
      local pairs = fi.kernel("k.cu", "pairs")
      refuses("no multiple of the cluster's 2", pairs.launch, pairs, ONE)
      refuses("__cluster_dims__ has 2", pairs.launch, pairs, { grid = 4, block = 1, cluster = 4 })
      local old = fi.kernel("__global__ void k() {}", "k", { arch = 80 })
      refuses("compiled for sm_80, which cuda:0 cannot run", old.launch, old, ONE)]]
    assert.same({
      "grid=24 block=256 cluster=0 shared=0 pdl=0",
      "grid=16 block=1 cluster=16 shared=231424 pdl=1",
    }, lines)
  end)

  it("refuses clusters and tensor maps before sm_90", function()
    local script = [[
      local k = fi.kernel("__global__ void k() {}", "k", { arch = 80 })
      refuses("need sm_90", k.launch, k, { grid = 2, block = 1, cluster = 2 })
      refuses("TMA needs sm_90", fi.tensor_map, fi.empty({ 4 }, "f32"), { box = 4 })
      k:launch { grid = 2, block = 1, pdl = true }]]
    assert.same({ "grid=2 block=1 cluster=0 shared=0 pdl=0" }, (launches(script, { FIRT_DOUBLE_ARCH = 89 })))
  end)

  it("is waited for by a read of what it may write, and of nothing else", function()
    local script = [[
      local k = fi.kernel("__global__ void k(float *, const float *) {}", "k")
      local written, read = fi.zeros({ 1 }, "f32"), fi.zeros({ 1 }, "f32")
      fi.sync()
      k:launch({ grid = 1, block = 1, stream = fi.stream() }, written, read)
      %s:item()
      os.exit(0)]]
    assert.equal(1, #launches(script:format "written"))
    assert.equal(0, #launches(script:format "read"))
  end)

  it("can be captured, and the graph outlives the kernel and its tensors", function()
    local lines = launches [[
      local k, out = fi.kernel("__global__ void k(float *) {}", "k"), fi.empty({ 1 }, "f32")
      local graph = fi.capture(function() k:launch(ONE, out) end)
      k:free()
      out:free()
      fi.sync()
      graph:replay()
      graph:replay()]]
    assert.equal(2, #lines)
  end)
end)

describe("a user's kernel", function()
  devices.gpu(function()
    local function skip_before_hopper()
      if fi.device_info().arch < 90 then pending "it needs sm_90" end
    end

    it("takes 2.0 and 2 for a float, in a graph too", function()
      local fill = fi.kernel("__global__ void k(float *out, float a, int n) { out[n] += a; }", "k")
      local out = fi.zeros({ 3 }, "f32")
      fill:launch(ONE, out, 2.0, 0)
      fill:launch(ONE, out, 2, 1)
      local graph = fi.capture(function() fill:launch(ONE, out, 3, 2) end)
      graph:replay()
      graph:replay()
      assert.same({ 2, 2, 6 }, out:totable())
    end)

    it("reads a struct's fields", function()
      local out = fi.zeros({ 9 }, "f32")
      fi.kernel(STRUCTS, "unpack"):launch(ONE, common.merge(PARAMS, { out = out }))
      assert.same({ 7, 7.5, 6, -1, 1.5, 5, -2, 1, 9 }, out:totable())
    end)

    it("has a grid of three dimensions, and all of a block's shared memory", function()
      local source = [[
        __global__ void k(int *out, int last) {
          extern __shared__ volatile int words[];
          words[last] = 100 * blockIdx.z + 10 * blockIdx.y + blockIdx.x;
          out[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = words[last];
        }]]
      local out, bytes = fi.zeros({ 12 }, "i32"), fi.device_info().shared_per_block
      fi.kernel(source, "k"):launch({ grid = { 3, 2, 2 }, block = 1, shared = bytes }, out, bytes // 4 - 1)
      assert.same({ 0, 1, 2, 10, 11, 12, 100, 101, 102, 110, 111, 112 }, out:totable())
    end)

    it("writes a column only if it says that it follows the strides", function()
      local k = fi.kernel("__global__ void k(int *out, int step) { out[threadIdx.x * step] = 7; }", "k")
      local out = fi.zeros({ 2, 3 }, "i32")
      local column = out:select(2, 2)
      common.refuses("must be dense", k.launch, k, { grid = 1, block = 2 }, column, 1)
      k:launch({ grid = 1, block = 2, strided = true }, column, column.strides[1])
      assert.same({ { 0, 7, 0 }, { 0, 7, 0 } }, out:totable())
    end)

    it("reduces with CUB and libcu++", function()
      local source = [[
        #include <cub/block/block_reduce.cuh>
        #include <cub/warp/warp_scan.cuh>
        #include <cuda/std/cstdint>
        template <int N> __global__ void sum(const cuda::std::int32_t *x, int *out) {
          __shared__ typename cub::BlockReduce<int, N>::TempStorage block;
          __shared__ cub::WarpScan<int>::TempStorage warps[N / 32];
          int total = cub::BlockReduce<int, N>(block).Sum(x[threadIdx.x]), prefix;
          cub::WarpScan<int>(warps[threadIdx.x / 32]).InclusiveSum(x[threadIdx.x], prefix);
          if (threadIdx.x == 0) out[0] = total;
          if (threadIdx.x == 9) out[1] = prefix;
        }]]
      local x, out = fi.tensor(common.list(128, function(i) return i end), "i32"), fi.zeros({ 2 }, "i32")
      fi.kernel(source, "sum<128>"):launch({ grid = 1, block = 128 }, x, out)
      assert.same({ 128 * 129 // 2, 55 }, out:totable())
    end)

    it("runs in clusters of the launch's size, or of its own", function()
      skip_before_hopper()
      local source = [[
        #include "ptx/base.cuh"
        __device__ void write_rank(int *out) {
          wait_for_predecessor();
          asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
        }
        __global__ void free_size(int *out) { write_rank(out); }
        __global__ void __cluster_dims__(2, 1, 1) two(int *out) { write_rank(out); }]]
      local out, two = fi.zeros({ 8 }, "i32"), fi.kernel(source, "two")
      fi.kernel(source, "free_size"):launch({ grid = 8, block = 1, cluster = 4, pdl = true }, out)
      assert.same({ 0, 1, 2, 3, 0, 1, 2, 3 }, out:totable())
      two:launch({ grid = 8, block = 1 }, out)
      assert.same({ 0, 1, 0, 1, 0, 1, 0, 1 }, out:totable())
      common.refuses("no multiple of the cluster's 2", two.launch, two, ONE, out)
    end)

    it("copies tiles with TMA, and zeros from beyond the tensor", function()
      skip_before_hopper()
      local x = fi.tensor(common.list(32, function(i) return i end)):view { 1, 1, 4, 8 }
      local map, out = fi.tensor_map(x, { box = { 1, 1, 2, 4 } }), fi.full({ 2, 8 }, -1, "f32")
      fi.kernel(TILE, "tiles"):launch({ grid = 2, block = 1 }, out, map, { row = 3, column = 0, map = map })
      assert.same({ { 13, 14, 15, 16, 21, 22, 23, 24 }, { 25, 26, 27, 28, 0, 0, 0, 0 } }, out:totable())
    end)
  end)
end)
