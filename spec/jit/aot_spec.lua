-- Kernels that are compiled ahead of time, and machines with no NVRTC.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local lfs = require "lfs"
local new_scratch = require "spec.support.scratch"
local shell = require "spec.support.shell"

local HIDDEN = { FIRT_NVRTC = "none", FIRT_CCCL = "none", CUDA_HOME = "none", FIRT_CACHE_DIR = "empty" }
local REPORT = [[
  local loaded = io.open("/proc/self/maps"):read("a"):find "libnvrtc" ~= nil
  print(fi.jit_counts().compiled, loaded)
]]

-- A built-in op, attention, and a user's kernel with a header of its own and one of CCCL's.
local MODEL = [[
  local q, kv = fi.zeros({ 1, 1, 64 }, "f16"), fi.randn({ 8, 1, 64 }, "f16")
  local _, lse = fi.attention(q, kv, kv)
  fi.kernel({ file = "add.cu" }, "add"):launch({ grid = 1, block = 1 }, lse)
  print(("lse %.2f"):format(lse:item()))
]]
local ADD = '#include <cuda/std/cstdint>\n#include "add.h"\nextern "C" __global__ void add(float *x) { *x += N; }\n'

describe("a folder of kernels", function()
  local scratch = new_scratch()

  local function write_model()
    scratch.folder:write("model.lua", MODEL .. REPORT)
    scratch.folder:write("add.cu", ADD)
    scratch.folder:write("add.h", "#define N 10\n")
  end

  local function compile(archs, ...) return scratch.run { "--compile-kernels", "out", "--archs", archs, ... } end

  local function run_hidden(env, ...) return scratch.run { "--kernels", "out", env = common.merge(HIDDEN, env), ... } end

  it("runs a script with NVRTC hidden, on each target and from anywhere", function()
    write_model()
    assert.matches("sm_80: %d+ kernels in out\n.*sm_90a: %d+ kernels in out\n$", (compile("sm_80, 90", "model.lua")))
    scratch.sh "mkdir moved && mv add.* model.lua out moved && rm -r cache"
    for _, arch in ipairs { "80", "90" } do
      local env = common.merge(HIDDEN, { FIRT_DOUBLE_ARCH = arch, FIRT_KERNELS = "out" })
      assert.matches(
        "\n0\tfalse\n$",
        (scratch.run { program = "env", "-C", "moved", shell.fi, "model.lua", env = env })
      )
    end
  end)

  it("takes what a run recorded, and tells of what suits another target", function()
    write_model()
    scratch.run { "--record", "used.lua", "model.lua" }
    local list = scratch.folder:read "used.lua"
    scratch.run { "model.lua", env = { FIRT_RECORD = "used.lua" } }
    assert.equal(list, scratch.folder:read "used.lua")
    assert.matches("^fi: sm_80 lacks 1 attention kernel recorded", select(2, compile("80 90a", "used.lua")))
    assert.matches("\n0\tfalse\n$", (run_hidden({}, "model.lua")))
    run_hidden({ FIRT_DOUBLE_ARCH = "80" }, "-e", "fi.randn({ 8 }, 'f16')")

    scratch.folder:write("add.h", "#define N 11\n")
    assert.matches("lacks this variant of add", scratch.refusal { "--kernels", "out", "model.lua", env = HIDDEN })
  end)

  it("says to record again a list that names a header which has moved", function()
    local list = [[recorded { name = "randn", source = '#include "randn.cuh"' }]]
    local refusal = scratch.refusal { "--compile-kernels", "out", "--archs", "90", "-e", list }
    assert.matches('open source file "randn.cuh".*record it again', refusal)
  end)

  it("leaves a missing or damaged kernel to NVRTC, or says how to add it", function()
    local code = "fi.randn { 4 }" .. REPORT
    local function expect_missing(command)
      assert.matches("lacks this variant of randn.*%-%-compile%-kernels.*cannot find NVRTC", scratch.refusal(command))
    end
    compile("90a", "-e", code)
    assert.equal("0\tfalse\n", (run_hidden({}, "-e", code)))
    expect_missing { "--kernels", "out", "--profile", "debug", "-e", code, env = HIDDEN }
    expect_missing { "--kernels", "out", "-e", code, env = common.merge(HIDDEN, { FIRT_DOUBLE_ARCH = "89" }) }
    scratch.sh "truncate -s 500 out/*/* && rm -r cache"
    expect_missing { "--kernels", "out", "-e", code, env = HIDDEN }
    assert.equal("1\ttrue\n", (scratch.run { "--kernels", "out", "-e", code }))
  end)

  it("draws a warning if it does not exist", function()
    local _, warning = scratch.run { "--kernels", "mistyped", "-e", "fi.randn { 4 }" }
    assert.matches("mistyped (FIRT_KERNELS) does not exist", warning, 1, true)
  end)

  it("is for every target by default, in release alone", function()
    local out, err = scratch.run { "--compile-kernels", "out", "-e", "io.write(fi.device_info().arch, ' ')" }
    assert.equal("", err)
    assert.equal("80 86 87 89 90 100 103 120 121 ", (out:gsub("sm_.-\n", "")))
    local refusal = scratch.refusal { "--compile-kernels", "out", "--profile", "debug", "--archs", " " }
    assert.matches("needs %-%-archs.*huge", refusal)
  end)

  it("is not made from a bad request", function()
    local function refusal(archs, code) return scratch.refusal { "--compile-kernels=out", "--archs", archs, "-e", code } end
    assert.matches("'75' is not a supported target; those are 80 86 87 89 90a 100 103 120 121", refusal("80 75", ""))
    assert.matches("exited", refusal("80", "fi.randn { 4 } os.exit()"))
    assert.matches("not today", refusal("80", "error 'not today'"))
    assert.matches("cannot compile k for sm_80", refusal("80", "recorded { name = 'k', source = '?' }"))
    assert.matches("flags must be an array of strings", refusal("80", "recorded { flags = { 1 } }"))
    assert.same({}, scratch.files "out")
    scratch.folder:write("out", "")
    assert.matches("cannot write to out", refusal("80", "fi.randn { 4 }"))
    assert.matches("needs %-%-compile%-kernels", scratch.refusal { "--archs", "80" })
  end)

  -- Compiling all of the default list takes minutes, so it ends with the status of a finished dry run.
  it("has a default list that plans on every target", function()
    local code = "require 'fi.lists.common' io.write(fi.device_info().arch) os.exit(100)"
    assert.equal("8086878990100103120121", (scratch.run { "--compile-kernels", "out", "-e", code }))
  end)

  it("has a default list with the passes of an engine's plans", function()
    local code = [[
      local plan, listed = fi.plan, {}
      function fi.plan(...) listed[plan(...).kernels] = true end
      require "fi.lists.common"
      local q, k = fi.empty({ 1, 32, 128 }, "bf16"), fi.empty({ 1, 16, 8, 128 }, "bf16")
      for _, q_len in ipairs { 1, 16, 2048 } do
        local capacity = { requests = 256, q_tokens = 4096, q_len = q_len, kv_len = 8192 }
        local kernels = plan(q, k, k, { block_table = { { 0 } }, kv_lens = { 1 }, capacity = capacity }).kernels
        print(listed[kernels] or kernels)
      end
      os.exit(100)]]
    assert.equal(("true\n"):rep(6), (compile("80 90a", "-e", code)))
  end)

  local with_makefile = lfs.attributes "Makefile" and it or pending
  with_makefile("needs ARCHS from a debugging build's make", function()
    local function refusal(...)
      return scratch.refusal {
        program = "make",
        env = { MAKEFLAGS = false, ARCHS = false },
        "-nC",
        lfs.currentdir(),
        ...,
      }
    end
    assert.matches("BUILD=Debug needs ARCHS.*huge", refusal("kernels", "BUILD=Debug"))
    assert.matches("needs ARCHS", refusal("kernels", "BUILD=relwithdebinfo", "ARCHS= "))
    assert.matches("must be Release, RelWithDebInfo or Debug", refusal "BUILD=fast")
  end)

  devices.gpu(function()
    it("runs a script with NVRTC hidden", function()
      write_model()
      compile(tostring(fi.device_info().arch), "model.lua")
      assert.equal(
        "lse 13.00\n0\tfalse\n",
        (run_hidden({ FIRT_DRIVER = os.getenv "FIRT_DRIVER" or false }, "model.lua"))
      )
    end)
  end)
end)
