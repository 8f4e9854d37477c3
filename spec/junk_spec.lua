-- Whatever a binding is given, it returns or raises a string, and the state stays usable.
-- JUNK_SEED and JUNK_COUNT choose the calls. JUNK_REPORT=1 prints how many were made.
local common = require "spec.support.common"
local fi = require "fi"
local lfs = require "lfs"
local new_scratch = require "spec.support.scratch"

local SEED, COUNT = os.getenv "JUNK_SEED" or "1", os.getenv "JUNK_COUNT" or "5000"
local SCRIPT = lfs.currentdir() .. "/spec/support/junk.lua"
local FINDS_SUPPORT = { LUA_PATH = lfs.currentdir() .. "/?.lua", LUA_PATH_5_4 = false }
-- A call that needs a kernel which was not compiled beforehand gets through its checks, and then is refused.
local COMPILES_NOTHING = { FIRT_NVRTC = "none", FIRT_CUBLASLT = "none", FIRT_NVDISASM = "none", FIRT_TUNING = false }

describe("junk leaves the state usable", function()
  local scratch = new_scratch()

  -- Gives the lines about valid calls that were refused.
  local function survive(env, ...)
    local command = { env = common.merge(FINDS_SUPPORT, COMPILES_NOTHING, env), ... }
    table.move({ SCRIPT, SEED, COUNT, "trace" }, 1, 4, #command + 1, command)
    local result = scratch.try(command)
    local ending = result.err:match ".*\n(call %d+: .*)" or result.err
    assert(result.code == 0, ("seed %s ended with %d at %s"):format(SEED, result.code, ending))

    local refusals, report = result.out:match "^(.-)(%d+ bindings, [^\n]*)\n$"
    if os.getenv "JUNK_REPORT" then print(("%s: %s"):format(env.FIRT_DEVICE, report)) end
    local calls, returned = report:match "(%d+) calls, (%d+) returned"
    assert.is_true(tonumber(calls) > 0.9 * tonumber(COUNT), report)
    assert.is_true(tonumber(returned) > 0.1 * tonumber(calls) and tonumber(returned) < 0.9 * tonumber(calls), report)
    return refusals:gmatch "refused ([^\n]*)"
  end

  it("on the CPU", function()
    for refusal in survive { FIRT_DEVICE = "cpu" } do
      assert(refusal:find "^kernel" or refusal:find "^tensor.map" or refusal:find "^map", refusal)
    end
  end)

  it("through the double", function()
    scratch.run { "--compile-kernels", "kernels", "--archs", "90", SCRIPT, SEED, "0", env = FINDS_SUPPORT }
    local env = { FIRT_DEVICE = "cuda", FIRT_DOUBLE_ARCH = 90, FIRT_DOUBLE_MEMORY = 1 << 28, FIRT_DOUBLE_LEAKS = 1 }
    for refusal in survive(env, "--kernels", "kernels") do
      assert(refusal:find "NVRTC" or refusal:find "cuBLASLt" or refusal:find "nvdisasm", refusal)
    end
  end)
end)

describe("what is small in memory but vast to walk is refused at once", function()
  local function zeros(...) return fi.zeros({ ... }, "f32", { device = "cpu" }) end

  it("as params that hold themselves", function()
    local q, cycle = zeros(1, 1, 64), {}
    for i = 1, 64 do
      cycle[i] = cycle
    end
    common.refuses("params.name is nested more than 8 deep", fi.attention, q, q, q, { params = { name = cycle } })
  end)

  it("as tokens with no elements", function()
    local vast, wanted = 1 << 44, "but a token must have 1 to"
    common.refuses(wanted, fi.append_kv, zeros(1, vast, 0), nil, zeros(1, 1, vast, 0), nil, { slots = { 0 } })
    local tables = { block_table = { { 0 } }, kv_lens = { 1 } }
    common.refuses(wanted, fi.append_kv, zeros(vast, 0, 8), nil, zeros(1, 1, 0, 8), nil, tables)
  end)
end)
