local devices = require "spec.support.devices"
local fi = require "fi"
local layouts = require "spec.support.layouts"
local scratch_folders = require "spec.support.scratch"
local shell = require "spec.support.shell"

local LINEAR = { transpose_b = true }

devices.gpu(function()
  local seed = 0

  -- Small integers, whose sums are exact in any order.
  local function random(shape, dtype)
    seed = seed + 1
    return (fi.randn(shape, "f32", { seed = seed, device = "cpu" }) * 1.5):to("i32"):to(dtype or "bf16"):to "cuda"
  end

  local function check_same(wanted, got)
    assert.is_true(fi.allclose(got:to "cpu", wanted:to "cpu", { rtol = 0, atol = 0 }))
  end

  -- A graph loads the weights early, and a plain call does not.
  local function check(x, weights, options)
    options.transpose_b = true
    local got = fi.matmul(x, weights, options)
    local on_cpu = { transpose_b = true, bias = options.bias and options.bias:to "cpu", out_dtype = got.dtype }
    local wanted = fi.matmul(x:to "cpu", weights:to "cpu", on_cpu)
    check_same(wanted, got)
    options.out = got:fill(0 / 0)
    fi.capture(function() fi.matmul(x, weights, options) end):replay()
    check_same(wanted, got)
  end

  -- A copy in the middle of a larger matrix of NaN.
  local function among_nan(matrix)
    local rows, columns = table.unpack(matrix.shape)
    local whole = fi.full({ rows + 2, columns + 16 }, 0 / 0, matrix.dtype, { device = "cuda" })
    return whole:narrow(1, 2, rows):narrow(2, 9, columns):copy(matrix), whole
  end

  describe("a product of a few rows", function()
    it("is exact for sizes that leave tails, and touches nothing around its tensors", function()
      local sizes =
        { { 1, 512, 1 }, { 1, 520, 7001 }, { 2, 4616, 131 }, { 8, 1000, 2200 }, { 5, 16384, 5 }, { 4, 1032, 9001 } }
      for _, size in ipairs(sizes) do
        local m, k, n = table.unpack(size)
        local out, whole = among_nan(random { m, n })
        check(among_nan(random { m, k }), among_nan(random { n, k }), { out = out })
        assert.equal(m * n, whole:to("cpu"):isfinite():sum():item())
      end
    end)

    for _, dtype in ipairs { "bf16", "f16" } do
      it("takes each option in " .. dtype, function()
        local x, weights = random({ 3, 640 }, dtype), random({ 300, 640 }, dtype)
        check(x, weights, { out_dtype = "f32", pdl = false })
        check(x, weights, { bias = random({ 300 }, dtype) })
        check(x, weights, { bias = random({ 300 }, dtype), out_dtype = "f32" })
        check(x, weights, { bias = random({ 300 }, "f32"), out_dtype = "f32" })
        check_same(fi.matmul(x, weights, LINEAR), fi.matmul(x, weights:transpose(1, 2)))
        check(x:view { 3, 1, 640 }, weights, {})
      end)
    end

    it("takes any layout of each tensor", function()
      local x, weights, bias = random { 3, 512 }, random { 40, 512 }, random { 1, 40 }
      for _, each in layouts.of(x) do
        check(each, weights, {})
      end
      for _, each in layouts.of(weights) do
        check(x, each, {})
      end
      for _, each in layouts.of(bias) do
        check(x, weights, { bias = each:select(1, 1) })
      end
      for _, out in layouts.of(random { 3, 40 }) do
        check(x, weights, { bias = bias:select(1, 1), out = out })
      end
    end)

    it("gives an element the same bits whatever the other rows are", function()
      local on = { device = "cuda" }
      local x, weights = fi.randn({ 8, 4104 }, "bf16", on), fi.randn({ 3000, 4104 }, "bf16", on)
      local wide = { transpose_b = true, out_dtype = "f32" }
      x:select(1, 1):fill(0 / 0)
      weights:select(1, 7):fill(math.huge)
      local all = fi.matmul(x, weights, wide):narrow(2, 8, 501)
      for _, rows in ipairs { 1, 4, 5 } do
        check_same(all:narrow(1, 4, rows), fi.matmul(x:narrow(1, 4, rows), weights:narrow(1, 8, 501), wide))
      end
    end)

    it("sees what the kernel before it writes after letting it start", function()
      local late_fill = fi.kernel(
        [[
          #include "ptx/base.cuh"
          __global__ void late_fill(u16 *all, int count, u16 bits) {
            release_successor();
            for (i64 start = clock64(); clock64() - start < 1000000;) {}
            for (int i = threadIdx.x; i < count; i += blockDim.x) all[i] = bits;
          }]],
        "late_fill"
      )
      local all, ONE, TWO = fi.zeros({ 66, 512 }, "bf16", { device = "cuda" }), 0x3f80, 0x4000
      local options = { transpose_b = true, out_dtype = "f32", bias = all:select(1, 1):narrow(1, 1, 64) }
      local function multiply(bits)
        late_fill:launch({ grid = 1, block = 256 }, all, 66 * 512, bits)
        return fi.matmul(all:narrow(1, 2, 1), all:narrow(1, 3, 64), options)
      end
      local function check_both(ones, twos)
        check_same(fi.full({ 1, 64 }, 513, "f32", { device = "cpu" }), ones)
        check_same(fi.full({ 1, 64 }, 2050, "f32", { device = "cpu" }), twos)
      end
      local function both() return multiply(ONE), multiply(TWO) end
      check_both(both())
      local graph, ones, twos = fi.capture(both)
      graph:replay()
      graph:replay()
      check_both(ones, twos)
    end)
  end)
end)

describe("the choice of a product's kernel", function()
  local scratch = scratch_folders()

  -- What each call launches on the driver's double.
  local function launches(calls)
    local script = [[
      local function e(rows, k, dtype) return fi.empty({ rows, k }, dtype or "bf16") end
      local T = { transpose_b = true }]] .. calls
    local env = { FIRT_CUBLASLT = shell.double, FIRT_DOUBLE_TRACE = 1, FIRT_DOUBLE_TRACE_LT = 1 }
    local _, trace = scratch.run { "-e", script .. " fi.sync()", env = env }
    local names = {}
    for line in trace:gmatch "[^\n]+" do
      table.insert(names, line:match "multiply" and "cuBLASLt" or line:match "launch .*gemv.*")
    end
    return names
  end

  it("is ours for up to 8 rows, launched early unless pdl is false", function()
    local names = launches [[
      fi.matmul(e(8, 512), e(64, 512), T)
      fi.matmul(e(8, 512), e(64, 512):transpose(1, 2), { pdl = false })
      fi.matmul(e(8, 512):view { 2, 4, 512 }, e(64, 512), T)
      fi.matmul(e(8, 32768), e(1024, 32768), T)]]
    assert.equal(4, #names)
    for i, line in ipairs(names) do
      assert.matches(i == 2 and "gemv.* pdl=0" or "gemv.* pdl=1", line)
    end
  end)

  it("is cuBLASLt for the rest", function()
    local names = launches [[
      fi.matmul(e(9, 512), e(64, 512), T)
      fi.matmul(e(1, 504), e(64, 504), T)
      fi.matmul(e(1, 516), e(1, 516), T)
      fi.matmul(e(1, 32768), e(64, 32768), T)
      fi.matmul(e(1, 512, "f32"), e(64, 512, "f32"), T)
      fi.matmul(e(1, 512), e(512, 64))
      fi.matmul(e(1, 520):narrow(2, 2, 512), e(64, 512), T)
      fi.matmul(e(1, 512), e(64, 516):narrow(2, 1, 512), T)
      fi.matmul(e(2, 512):view { 2, 1, 512 }, e(128, 512):view { 2, 64, 512 }, T)]]
    assert.equal(("cuBLASLt"):rep(9, " "), table.concat(names, " "))
  end)
end)
