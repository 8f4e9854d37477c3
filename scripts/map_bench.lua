-- Times the tensor methods against a copy. Given a peer, it first times fi.map against cub::DeviceTransform, lse_from_md
-- against the plain way to write it, and the layouts that are not dense. docs/map.md says how to build the peer.
package.path = (arg[0]:match("(.*)/") or ".") .. "/lib/?.lua;" .. package.path

local argparse = require "argparse"
local fi = require "fi"
local shell = require "bench.shell"
local timing = require "bench.timing"

local MOST_RATIO = 1.03
local LEAST_SHARE, LEAST_PERMUTED_SHARE = 0.9, 0.7 -- of a copy's bandwidth
local WIDTH = 4096 -- of a row

local parser = argparse(
  "./fi scripts/map_bench.lua",
  "Exits with 1 if fi.map takes over 1.03 times as long as CUB, or a method has under 90% of a copy's bandwidth; a permuted copy, 70%."
)
parser:argument("peer", "the program built from map_peer.cu"):args "?"
parser:option("--mib", "the size of each tensor", "1024", tonumber)
local options = parser:parse()
local mib = math.tointeger(options.mib)
if not mib or mib < 1 then parser:error "--mib must be a positive integer" end
if fi.device() == "cpu" then parser:error "it needs a GPU" end
local bytes = mib << 20

---@param launch fun()
---@return number microseconds
local function measure(launch)
  launch()
  fi.sync()
  return timing.measure(fi.stream(), { true }, launch)
end

---@param dtype "f32"|"bf16"
---@param seed integer
---@return fi.Tensor
local function random(dtype, seed)
  return fi.randn({ bytes // (dtype == "f32" and 4 or 2) // WIDTH, WIDTH }, dtype, { seed = seed })
end

---@param name string
---@param tensors number how many times `bytes` are read and written
---@param us number
---@return string
local function describe(name, tensors, us)
  return ("%-30s %8.1f us %6.0f GB/s"):format(name, us, tensors * bytes / us / 1e3)
end

---@param name string of the peer's workload
---@param dtype "f32"|"bf16"
---@param expression string
---@return number ratio of the times
local function race(name, dtype, expression)
  local x <close> = random(dtype, 1)
  local y <close> = expression:find "y" and random(dtype, 2) or nil
  local out <close> = random(dtype, 3)
  local inputs = { a = 2.5, x = x, y = y }
  local us = measure(function() fi.map(expression, inputs, { out = out }) end)
  local peer_us = assert(tonumber(shell.run(shell.words(options.peer, name, bytes))), "the peer printed no time")
  local line = describe(dtype .. " " .. expression, y and 3 or 2, us)
  print(("%s   CUB %8.1f us   ratio %.3f"):format(line, peer_us, us / peer_us))
  return us / peer_us
end

local function compare_lse()
  local md <close> = fi.randn({ bytes // 8, 2 }, "f32", { seed = 1 })
  local lse <close> = fi.empty({ bytes // 8 }, "f32")
  local columns = { m = md:select(2, 1), d = md:select(2, 2):fill(3) }
  local function by_columns() fi.map("m * LOG2_E + log2_approx(d)", columns, { out = lse }) end
  print(describe("lse_from_md", 1.5, measure(function() fi.lse_from_md(md, { out = lse }) end)))
  print(describe("the same, as a map of columns", 1.5, measure(by_columns)))
end

local function time_layouts()
  local x, out = random("f32", 1), random("f32", 2)
  local function add(name, a, b, result)
    print(describe(name, 2, measure(function() fi.map("a + b", { a = a, b = b }, { out = result }) end)))
  end
  add("f32 rows + one row", x, x:select(1, 1), out)
  add("f32 rows + one column", x, x:narrow(2, 1, 1):clone(), out)
  add("f32 rows off alignment + one", x:narrow(2, 2, WIDTH - 1), fi.zeros { 1 }, out:narrow(2, 2, WIDTH - 1))
end

---@param launch fun()
---@return number microseconds the least of a few runs, of which each is long enough for events to time
local function time_briefly(launch)
  local RUNS, stream, least = 4, fi.current_stream(), math.huge
  launch()
  for _ = 1, 3 do
    launch() -- so that the GPU is busy when the clock starts
    local start = stream:record()
    for _ = 1, RUNS do
      launch()
    end
    least = math.min(least, start:elapsed(stream:record()) * 1e3 / RUNS)
  end
  return least
end

---@param dtype "f32"|"bf16"
---@return integer misses
local function time_methods(dtype)
  local x <close>, y = random(dtype, 1), random(dtype, 2)
  local share_of_byte, misses = dtype == "f32" and 1 / 4 or 1 / 2, 0
  local copy_us = time_briefly(function() y:copy(x) end)
  print(describe(dtype .. " copy", 2, copy_us))

  ---@param name string
  ---@param tensors number as for describe()
  ---@param compute fun(options: table): fi.Tensor
  ---@param least? number
  local function row(name, tensors, compute, least)
    local out <close> = compute {}
    local us = time_briefly(function() compute { out = out } end)
    local share = tensors / us / (2 / copy_us)
    local is_miss = share < (least or LEAST_SHARE)
    print(
      ("%s %4.0f%%%s"):format(describe(dtype .. " " .. name, tensors, us), 100 * share, is_miss and "  too slow" or "")
    )
    misses = misses + (is_miss and 1 or 0)
  end

  local positive, mask = x:abs(), x:gt(0)
  for name in ("exp log log2 sqrt rsqrt tanh sigmoid relu gelu silu floor round"):gmatch "%S+" do
    local input = (name:find "^log" or name:find "sqrt") and positive or x
    row(name, 2, function(into) return input[name](input, into) end)
  end
  for _, case in ipairs { { "e4m3", 1 }, { "f16", 2 }, dtype == "f32" and { "bf16", 2 } or { "f32", 4 } } do
    local function convert(into) return into.out and into.out:copy(x) or x:to(case[1]) end
    row("to " .. case[1], 1 + case[2] * share_of_byte, convert)
  end
  row("clamp", 2, function(into) return x:clamp(-1, 1, into) end)
  row("maximum", 3, function(into) return x:maximum(y, into) end)
  row("isnan", 1 + share_of_byte, function(into) return x:isnan(into) end)
  row("lt", 2 + share_of_byte, function(into) return x:lt(y, into) end)
  row("where", 3 + share_of_byte, function(into) return fi.where(mask, x, y, into) end)
  for name in ("sum mean var norm min argmax any"):gmatch "%S+" do
    for _, case in ipairs { { "all" }, { "each row", { 2 } }, { "each column", { 1 } } } do
      row(name .. " of " .. case[1], 1, function(into) return x[name](x, case[2], into) end)
    end
  end
  local heads = x:view { -1, 32, 128 }
  row("max of each head", 1, function(into) return heads:max({ 1, 3 }, into) end)
  row("max of rows of 128", 1, function(into) return heads:max(3, into) end)
  row("sum of rows of 128", 1, function(into) return heads:sum(3, into) end)
  for _, case in ipairs { { "each row", x, 2 }, { "each column", x, 1 }, { "all", x:flatten(), 1 } } do
    row("cumsum of " .. case[1], 1 + 4 * share_of_byte, function(into) return case[2]:cumsum(case[3], into) end)
  end
  for dim = 1, 2 do
    row("cat along " .. dim, 4, function(into) return fi.cat({ x, y }, dim, into) end)
  end
  local ids = fi.randperm(#x)
  row("index_select", 2, function(into) return x:index_select(1, ids, into) end, 0) -- it has no target
  for _, order in ipairs { { 2, 1, 3 }, { 1, 3, 2 }, { 2, 3, 1 }, { 3, 2, 1 } } do
    local from = heads:permute(order)
    local function copy(into) return into.out and into.out:copy(from) or from:contiguous() end
    row("permuted " .. table.concat(order, " "), 2, copy, LEAST_PERMUTED_SHARE)
  end
  return misses
end

io.stdout:setvbuf("line")
print(("%s, %d MiB in each tensor"):format(fi.device_info().name, mib))
local worst = 0
if options.peer then
  worst =
    math.max(race("triad", "f32", "a * x + y"), race("add", "bf16", "x + y"), race("relu", "f32", "fmaxf(x, 0.0f)"))
  compare_lse()
  time_layouts()
  print(("the worst ratio is %.3f, and may be %.2f"):format(worst, MOST_RATIO))
end
local misses = time_methods "f32" + time_methods "bf16"
print(("%d methods are too slow"):format(misses))
os.exit(worst <= MOST_RATIO and misses == 0, true)
