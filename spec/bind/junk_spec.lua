-- Whatever a function of ours is given, it returns or raises a string, and the state stays usable.
-- JUNK_SEED, JUNK_COUNT and JUNK_ONLY choose the calls. JUNK_REPORT=1 prints how many were made.
local common = require "spec.support.common"
local fi = require "fi"
local lfs = require "lfs"
local new_scratch = require "spec.support.scratch"
local shell = require "spec.support.shell"
local tables = require "spec.support.junk.tables"

local SEED, COUNT = os.getenv "JUNK_SEED" or "1", os.getenv "JUNK_COUNT" or "4000"
local SCRIPT = lfs.currentdir() .. "/spec/support/junk.lua"
local FINDS_SUPPORT = { LUA_PATH = lfs.currentdir() .. "/?.lua", LUA_PATH_5_4 = false }
-- A call that needs a kernel which was not compiled beforehand gets through its checks, and then is refused.
local COMPILES_NOTHING =
  { FIRT_NVRTC = "none", FIRT_CUBLASLT = "none", FIRT_NCCL = "none", FIRT_NVDISASM = "none", FIRT_TUNING = false }

local function has_no_valid_call(refusal)
  return refusal:find "peer is 0, which is this rank" or refusal:find "^tensor:__newindex"
end

describe("junk leaves the state usable", function()
  local scratch = new_scratch()

  -- Gives the lines about valid calls that were refused.
  local function survive(label, command)
    command.env = common.merge(FINDS_SUPPORT, COMPILES_NOTHING, command.env)
    table.move({ SCRIPT, SEED, command.count or COUNT, "trace" }, 1, 4, #command + 1, command)
    local result = scratch.try(command)
    local ending = result.err:match ".*\n(call %d+: .*)" or result.err
    local refusals, report = result.out:match "^(.-)(%d+ functions, [^\n]*)\n$"
    local survived = report and result.code == (command.code or 0)
    assert(survived, ("seed %s ended with %d at %s"):format(SEED, result.code, ending))

    if os.getenv "JUNK_REPORT" then print(("%s: %s"):format(label, report)) end
    local calls, returned = report:match "(%d+) calls, (%d+) returned"
    assert.is_true(tonumber(calls) > 0.9 * tonumber(command.count or COUNT), report)
    assert.is_true(tonumber(returned) > 0.1 * tonumber(calls) and tonumber(returned) < 0.9 * tonumber(calls), report)
    return refusals:gmatch "refused ([^\n]*)"
  end

  it("on the CPU", function()
    for refusal in survive("cpu", { env = { FIRT_DEVICE = "cpu" } }) do
      assert(
        has_no_valid_call(refusal)
          or refusal:find "^kernel"
          or refusal:find "^tensor.map"
          or refusal:find "^map"
          or refusal:find "^limits",
        refusal
      )
    end
  end)

  it("through the double", function()
    scratch.run { "--compile-kernels", "kernels", "--archs", "90", SCRIPT, SEED, "0", env = FINDS_SUPPORT }
    local env = { FIRT_DEVICE = "cuda", FIRT_DOUBLE_ARCH = 90, FIRT_DOUBLE_MEMORY = 1 << 28, FIRT_DOUBLE_LEAKS = 1 }
    env.FIRT_NCCL, env.FIRT_DOUBLE_NCCL = shell.build .. "/double/nccl.so", "."
    env.JUNK_PEER = shell.quote(shell.fi) .. [[ -e "fi.comm { rank = 1, size = 2, file = 'ranks' }"]]
    for refusal in survive("double", { "--kernels", "kernels", env = env }) do
      local lacks_tool = refusal:find "NVRTC" or refusal:find "cuBLASLt" or refusal:find "nvdisasm"
      assert(
        lacks_tool
          or has_no_valid_call(refusal)
          or refusal:find "^limits.* memory"
          or refusal:find "^tune.attention.* not all written",
        refusal
      )
    end
  end)

  it(
    "in a rehearsal, which then fails for want of NVRTC",
    function()
      survive(
        "rehearsal",
        { "--compile-kernels", "kernels", "--archs", "90", count = tostring(COUNT // 5 | 0), code = 1 }
      )
    end
  )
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

  it("as rows that are all one table", function()
    local q, empty_rows = zeros(1, 1, 64), tables.shared({}, 7)
    common.refuses("values has more than 268435456 empty rows", fi.tensor, empty_rows)
    common.refuses("params.name has more than", fi.attention, q, q, q, { params = { name = empty_rows } })
  end)

  it("as an array with gaps", function()
    local q = zeros(1, 1, 64)
    common.refuses("too large", fi.attention, q, q, q, { params = { name = tables.sparse(1) } })
  end)

  it("as sequences or packed lists with gaps", function()
    local pool, q = fi.pages { pages = 4 }, zeros(1, 1, 64)
    common.refuses("sequences[5] must be a sequence", pool.grow, pool, tables.sparse(pool:sequence()), 1)
    local ids = setmetatable({}, { __packed = tables.sparse(require("fi.native").pack(nil, 1, { 0 }, 1, 1)) })
    common.refuses("too many parts", fi.attention, q, zeros(1, 1, 1, 64), zeros(1, 1, 1, 64), { kv_indices = ids })
  end)

  it("as tokens with no elements", function()
    local vast, wanted = 1 << 44, "but a token must have 1 to"
    common.refuses(wanted, fi.append_kv, zeros(1, vast, 0), nil, zeros(1, 1, vast, 0), nil, { slots = { 0 } })
    local batch = { block_table = { { 0 } }, kv_lens = { 1 } }
    common.refuses(wanted, fi.append_kv, zeros(vast, 0, 8), nil, zeros(1, 1, 0, 8), nil, batch)
  end)
end)

describe("a script", function()
  local scratch = new_scratch()

  local function run(code, ...)
    local command = { env = FINDS_SUPPORT, ... }
    table.move({ "-l", "tables=spec.support.junk.tables", "-e", code }, 1, 4, #command + 1, command)
    return scratch.try(command)
  end

  it("may inherit several tables of options, at any height of the stack", function()
    local result = run [[
      local q, heir_of = fi.zeros({ 1, 1, 8 }, { device = "cpu" }), tables.heir_of
      local options = heir_of({ config = heir_of({}, 15), capacity = heir_of({}, 15) }, 15)
      for height = 0, 200 do
        coroutine.wrap(function(...) fi.workspace_size(q, q, q, options) end)(table.unpack({}, 1, height))
      end
      collectgarbage()]]
    assert.same({ out = "", err = "", code = 0 }, result)
  end)

  it("finds a handle that a failed call left empty freed", function()
    local result = run [[
      local metatable, seen = getmetatable(fi.zeros({}, { device = "cpu" }))
      collectgarbage()
      metatable.__gc = function(handle) seen = handle end
      pcall(fi.empty, { 1 << 60 })
      collectgarbage()
      print(seen, pcall(metatable.fields.shape, seen))]]
    assert.equal("tensor (freed)\tfalse\tshape: the tensor has been freed\n", result.out)
  end)

  it("cannot finalize a current stream", function()
    local result = run [[
      local s = fi.current_stream()
      getmetatable(s).__gc(s)
      fi.capture(function() getmetatable(s).__gc(s) end)
      print(fi.tensor(7):item())]]
    assert.same({ out = "7.0\n", err = "", code = 0 }, result)
  end)

  it("is refused lists with gaps by the command", function()
    local recorded = run("recorded { flags = tables.sparse '-DA' }", "--compile-kernels", "k", "--archs", "90")
    assert.matches("recorded: flags must be an array of strings", recorded.err)
    scratch.folder:write("empty.lua", "")
    local command = { "-e", "arg = require('spec.support.junk.tables').sparse 'a'", "empty.lua", env = FINDS_SUPPORT }
    assert.matches("too many arguments to the script", scratch.refusal(command))
  end)
end)
