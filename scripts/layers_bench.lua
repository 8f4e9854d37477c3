-- Prints each layer's share of a copy's bandwidth on large inputs, and its time at one token in a graph.
-- The shapes are those of Llama 3 8B, in bf16. Bytes count what is read and what is written.
package.path = (arg[0]:match "(.*)/" or ".") .. "/lib/?.lua;" .. package.path

local Timer = require "fi.bench.timer"
local fi = require "fi"
local indices = require "bench.indices"

local HIDDEN, INNER, Q_HEADS, KV_HEADS, DIM, LATENT, PAGE = 4096, 14336, 32, 8, 128, 576, 16
local LARGE = 1 << 30 -- bytes that a launch moves, far beyond the L2 cache
local REQUEST = 1024 -- new tokens of each request, on large inputs

local function random(...) return fi.randn({ ... }, "bf16", { seed = 1 }) end

-- Pages are scattered, and one token is a step of decoding. `tokens` is a power of two.
local function tables_for(tokens)
  local length = math.min(tokens, REQUEST)
  local requests, width = tokens // length, (length + PAGE - 1) // PAGE
  local pages = requests * width
  return pages,
    {
      qo_indptr = tokens > 1 and indices(requests + 1, function(i) return i * length end) or nil,
      block_table = indices(pages, function(i) return i * 7919 % pages end):view { requests, width },
      kv_lens = indices(requests, function() return length end),
    }
end

local function norm(has_residual)
  return function(tokens)
    local x, weight = random(tokens, HIDDEN), random(HIDDEN)
    local options = { out = random(tokens, HIDDEN), residual = has_residual and random(tokens, HIDDEN) or nil }
    return function() fi.rmsnorm(x, weight, options) end
  end
end

local function gate(op, approximate)
  return function(tokens)
    local both, options = random(tokens, 2 * INNER), { out = random(tokens, INNER), approximate = approximate }
    return function() op(both, nil, options) end
  end
end

local function gather(tokens)
  local rows, options = random(tokens, HIDDEN), { out = random(tokens, HIDDEN) }
  local ids = indices(tokens, function(i) return i * 7919 % tokens end)
  return function() fi.gather(rows, ids, options) end
end

local function rope(options)
  return function(tokens)
    local q, k = random(tokens, Q_HEADS, DIM), random(tokens, KV_HEADS, DIM)
    local positions = indices(tokens, function(i) return i end)
    return function() fi.rope(q, k, positions, options) end
  end
end

local function append(how)
  return function(tokens)
    local pages, options = tables_for(tokens)
    local shape = how.layout == "HND" and { pages, KV_HEADS, PAGE, DIM } or { pages, PAGE, KV_HEADS, DIM }
    local k, v = random(tokens, KV_HEADS, DIM), random(tokens, KV_HEADS, DIM)
    local k_cache, v_cache = fi.empty(shape, how.dtype or "bf16"), fi.empty(shape, how.dtype or "bf16")
    options.layout, options.k_scale, options.v_scale = how.layout, how.scale, how.scale
    options.rope = how.rope and { q = random(tokens, Q_HEADS, DIM), theta = 5e5 }
    return function() fi.append_kv(k, v, k_cache, v_cache, options) end
  end
end

local function append_latent(tokens)
  local pages, options = tables_for(tokens)
  local k, cache = random(tokens, 1, LATENT), fi.empty({ pages, PAGE, 1, LATENT }, "bf16")
  return function() fi.append_kv(k, nil, cache, nil, options) end
end

local Q, KV = Q_HEADS * DIM, KV_HEADS * DIM

-- A name, the bytes moved for each token, and what makes a launch for a number of tokens.
---@type [string, integer, fun(tokens: integer): fun()][]
local CASES = {
  { "rmsnorm", 4 * HIDDEN, norm(false) },
  { "rmsnorm, residual", 8 * HIDDEN, norm(true) },
  { "silu_mul", 6 * INNER, gate(fi.silu_mul) },
  { "gelu_mul", 6 * INNER, gate(fi.gelu_mul) },
  { "gelu_mul, tanh", 6 * INNER, gate(fi.gelu_mul, "tanh") },
  { "gather", 4 * HIDDEN, gather },
  { "rope", 4 * (Q + KV), rope { theta = 5e5 } },
  { "rope, interleaved", 4 * (Q + KV), rope { theta = 5e5, interleaved = true } },
  {
    "rope, dynamic",
    4 * (Q + KV),
    rope { scaling = { type = "dynamic", factor = 2, max_position_embeddings = 4096 } },
  },
  { "append_kv", 8 * KV, append {} },
  { "append_kv, HND", 8 * KV, append { layout = "HND" } },
  { "append_kv, MLA", 4 * LATENT, append_latent },
  { "append_kv, e4m3", 6 * KV, append { dtype = "e4m3" } },
  { "append_kv, e4m3 scaled", 6 * KV, append { dtype = "e4m3", scale = 0.02 } },
  { "append_kv, rope", 4 * Q + 8 * KV, append { rope = true } },
}

---@param launch fun()
---@return number microseconds
local function measure(launch)
  launch()
  fi.sync()
  local method = { sets = { true }, graph = true, prime = false, sample_ms = 2, warmup = 2, samples = 9, pause_ms = 5 }
  return fi.bench(launch, method).us
end

-- Not in a graph, where the driver would give the copy to the slower copy engines.
---@return number rate in GB/s
local function copy_rate()
  local from, to, stream, times = random(LARGE // 2), random(LARGE // 2), fi.current_stream(), {}
  for i = 1, 15 do
    stream:sleep(0.5)
    local start = stream:record()
    to:copy(from)
    times[i] = start:elapsed(stream:record())
  end
  return 2 * LARGE / Timer.median(times) / 1e6
end

assert(fi.device() ~= "cpu", "this needs a GPU")
local copy = copy_rate()
print(("%s: a copy moves %.0f GB/s"):format(fi.device_info().name, copy))
print(("%-24s %8s %8s %10s %14s"):format("op", "tokens", "GB/s", "of a copy", "one token, us"))
for _, case in ipairs(CASES) do
  local name, bytes, prepare = table.unpack(case)
  local tokens = 1 << math.ceil(math.log(LARGE / bytes, 2))
  local rate = tokens * bytes / measure(prepare(tokens)) / 1e3
  collectgarbage()
  print(("%-24s %8d %8.0f %9.1f%% %14.2f"):format(name, tokens, rate, 100 * rate / copy, measure(prepare(1))))
end
