-- Every kernel family compiles for each target, with the oldest NVRTC too, and its launches fit the card. The driver's
-- test double stands for the cards, and refuses a launch whose threads, registers or shared memory are too many.
--
-- By default each target takes a few of the cases. With FIRT_EVERY_TARGET=1 it takes all, in some minutes, and they must
-- reach every kernel that there is.
local shell = require "spec.support.shell"

local function real_path(path)
  local pipe <close> = assert(io.popen("realpath --canonicalize-existing --quiet " .. shell.quote(path)))
  return pipe:read "l"
end

local CASES = real_path "spec/support/kernel_cases.lua"
local OLDEST_NVRTC = real_path ".deps/oldest-cuda/lib" -- from `scripts/setup.sh oldest-cuda`

-- `kib` is the most shared memory of a block. The lists have patterns of the cases' names, for each NVRTC.
local TARGETS = {
  {
    80,
    kib = 163,
    newest = { "RoPE.* f16", "maps.* e4m3", "delta rule: KDA" },
    oldest = {
      "decode of e4m3",
      "gathered blocks",
      "RoPE.* bf16",
      "products.* f16",
      "scores: FP8 decode",
      "convolution: a",
    },
  },
  {
    86,
    kib = 99,
    newest = { "MLA of 16", "sampling.* bf16", "rule: KDA's prefill", "marks", "products.* bf16" },
    oldest = { "merges.* bf16", "fills" },
  },
  { 87, kib = 163, newest = { "brief decode", "norms.* f16" }, oldest = { "norms.* bf16", "top.k.* f32" } },
  { 89, kib = 99, newest = { "RoPE.* bf16", "normalizes f16" }, oldest = { "e5m2 pages", "sampling.* f16" } },
  {
    90,
    kib = 227,
    newest = { "norms.* f32", "RoPE.* f32" },
    oldest = {
      "MLA of 128",
      "gathered latents",
      "prefill of e4m3",
      "prefill with mods",
      "prefill beside decode",
      "device updates",
      "maps.* e5m2",
      "CUB",
      "scores: FP8 prefill",
      "DeltaNet's prefill",
      "convolution: decode",
    },
  },
  { 100, kib = 227, newest = { "norms.* bf16", "RoPE.* f16", "sampling.* f32" } },
  { 103, kib = 227, newest = { "prefill beside decode", "device updates", "merges.* f32" } },
  {
    120,
    kib = 99,
    newest = { "norms.* f16", "decode of NVFP4", "sampling.* f16", "DeltaNet's prefill", "products.* f16" },
  },
  { 121, kib = 99, newest = { "64 rows", "maps.* bf16" } },
}

local RUN_CASES = [[
  local cases = dofile(arg[1])
  for _, pattern in ipairs { table.unpack(arg, 2) } do
    local found
    for _, case in ipairs(cases) do
      if case.name:find(pattern) then
        local ok, why = pcall(case.run)
        found = ok or error(case.name .. ": " .. why, 0)
      end
    end
    assert(found, "no case matches " .. pattern)
  end
  fi.sync()
  io.write(fi.kernel("__global__ void nothing() {}", "nothing"):info().target)
]]

-- But for those whose names the host chooses.
local function kernel_names()
  local pipe <close> = assert(io.popen "find kernels -name '*.cuh' ! -path 'kernels/user/*' -exec cat {} +")
  local names = {}
  for name in pipe:read("a"):gsub("__launch_bounds__%b()", ""):gmatch "__global__%s+void%s+([%l_]+)%(" do
    table.insert(names, name)
  end
  assert.is_true(#names > 30)
  return names
end

local function check(target, patterns, env)
  local folder, arch = shell.folder(), target[1]
  finally(function() folder:remove() end)
  folder:write("run.lua", RUN_CASES)
  env.FIRT_DEVICE, env.FIRT_DRIVER, env.FIRT_DOUBLE_ARCH, env.FIRT_DOUBLE_TRACE = "cuda", shell.double, arch, 1
  if os.getenv "FIRT_EVERY_TARGET" then patterns = { "" } end
  local result = folder:run { env = env, "run.lua", CASES, table.unpack(patterns) }
  local too_old = not env.FIRT_NVRTC and result.err:match "NVRTC 12%.%d+ cannot compile for sm_%d+"
  if too_old then return pending(too_old) end
  assert.equal(0, result.code, result.err)
  assert.equal(arch == 90 and "sm_90a" or "sm_" .. arch, result.out)

  local launches = 0
  for name, shared in result.err:gmatch "launch (%S+) [^\n]* shared=(%d+)" do
    launches = launches + 1
    assert.is_true(tonumber(shared) <= target.kib << 10, name)
  end
  assert.is_true(launches >= #patterns)
  for _, name in ipairs(patterns[1] == "" and kernel_names() or {}) do
    assert.truthy(result.err:find("launch %S*" .. name), "no case launches " .. name)
  end
end

describe("the kernels", function()
  for _, target in ipairs(TARGETS) do
    it(("compile for sm_%d, and fit it"):format(target[1]), function() check(target, target.newest, {}) end)

    if target.oldest then
      local test = OLDEST_NVRTC and it or pending
      test(("compile for sm_%d with NVRTC 12.4, and fit it"):format(target[1]), function()
        -- In one cache, each NVRTC would replace the other's entries.
        local cache = shell.build .. "/oldest-cache"
        check(target, target.oldest, { FIRT_NVRTC = OLDEST_NVRTC, FIRT_CACHE_DIR = cache, FIRT_DOUBLE_VERSION = 12040 })
      end)
    end
  end

  -- On sm_90 an instruction is 16 bytes, and starts with 12 bits that name it and the kinds of its operands.
  local with_oldest = OLDEST_NVRTC and it or pending
  with_oldest("avoid the cp.async with a uniform address, which an old NVRTC makes illegal", function()
    local PLAIN, UNIFORM = 0xfae, 0xdae
    local dump = shell.folder()
    local env = { FIRT_NVRTC = OLDEST_NVRTC, FIRT_CACHE_DIR = dump.path .. "/cache", FIRT_DOUBLE_VERSION = 12040 }
    env.FIRT_DUMP_DIR = dump.path
    check({ 90, kib = 227 }, { "decode of NVFP4", "products" }, env)
    local pipe <close> = assert(io.popen(("cd %s && cat attention*.cubin gemv*.cubin"):format(shell.quote(dump.path))))
    local cubin, counts = pipe:read "a", { [PLAIN] = 0, [UNIFORM] = 0 }
    dump:remove()
    for at = 1, #cubin - 15, 16 do
      local opcode, rest = string.unpack("<I2xxxxxxI2", cubin, at)
      local is_wide = rest & 0x600 == 0x400 -- only copies of 16 bytes have a hint
      if counts[opcode & 0xfff] and is_wide then counts[opcode & 0xfff] = counts[opcode & 0xfff] + 1 end
    end
    assert.is_true(counts[PLAIN] > 0)
    assert.equal(0, counts[UNIFORM])
  end)
end)
