-- Times fi.index_scores and fi.topk, apart and together, and then fi.topk on rows that are hard to select from.
-- The scores are causal, of e4m3 queries and keys with a scale for each key.
package.path = (arg[0]:match "(.*)/" or ".") .. "/lib/?.lua;" .. package.path

local fi = require "fi"
local indices = require "bench.indices"

local DIM, TOP = 128, 2048
local COLD = 256 << 20 -- bytes of inputs that take turns, far beyond the L2 cache

---@class indexer_bench.Workload
---@field name string
---@field heads integer
---@field requests integer
---@field q_len integer
---@field kv_len integer
---@field page? integer

---@type indexer_bench.Workload[]
local WORKLOADS = {
  { name = "indexer-prefill", heads = 64, requests = 1, q_len = 4096, kv_len = 32768 },
  { name = "indexer-decode-b64", heads = 64, requests = 64, q_len = 1, kv_len = 32768, page = 64 },
  { name = "indexer-decode-b4", heads = 32, requests = 4, q_len = 2, kv_len = 131072, page = 64 },
}

---@param w indexer_bench.Workload
---@return table inputs
local function inputs_of(w)
  local tokens, keys = w.requests * w.q_len, w.requests * w.kv_len
  local options = { causal = true, out = fi.empty { tokens, w.kv_len } }
  options.qo_indptr = indices(w.requests + 1, function(i) return i * w.q_len end)
  local k, scales = fi.randn({ keys, 1, DIM }, "e4m3"), fi.randn({ keys, 1, 1 }):abs() + 0.5
  if w.page then
    local pages = keys // w.page
    k, scales = k:view { pages, w.page, 1, DIM }, scales:view { pages, w.page, 1, 1 }
    options.block_table = indices(pages, function(i) return i * 7919 % pages end):view { w.requests, -1 }
    options.kv_lens = indices(w.requests, function() return w.kv_len end)
  else
    options.kv_indptr = indices(w.requests + 1, function(i) return i * w.kv_len end)
  end
  options.k_block_scales = scales
  return {
    q = fi.randn({ tokens, w.heads, DIM }, "e4m3"),
    k = k,
    weights = fi.randn { tokens, w.heads },
    options = options,
    results = { out = fi.empty { tokens, TOP }, ids = fi.empty({ tokens, TOP }, "i32") },
  }
end

---@param set table
local function score(set) fi.index_scores(set.q, set.k, set.weights, set.options) end

---@param set table
local function choose(set) fi.topk(set.options.out, TOP, set.results) end

---@param set table
local function both(set)
  score(set)
  choose(set)
end

---@param launch fun(set: table)
---@param sets table[]
---@return number microseconds
local function measure(launch, sets)
  launch(sets[1])
  fi.sync()
  local method = { sets = sets, graph = true, prime = false, sample_ms = 2, warmup = 2, samples = 7, pause_ms = 20 }
  return fi.bench(launch, method).us
end

assert(fi.device() ~= "cpu", "this needs a GPU")
print(fi.device_info().name .. ", in microseconds")
print(("%-20s %8s %8s %8s   top-k of: %8s %8s %8s"):format("", "both", "scores", "top-k", "equal", "sorted", "narrow"))
for _, w in ipairs(WORKLOADS) do
  local sets = {}
  for i = 1, math.ceil(COLD / (w.requests * w.kv_len * (DIM + 4 * w.q_len))) do
    sets[i] = inputs_of(w)
  end
  local times = { measure(both, sets), measure(score, sets), measure(choose, sets) }
  local column = indices(w.kv_len, function(i) return i end):to "f32"
  for _, row in ipairs { column * 0, column, fi.randn { w.kv_len } * 1e-5 + 1 } do
    for _, set in ipairs(sets) do
      set.options.out:copy(set.options.out:fill(0) + row)
    end
    table.insert(times, measure(choose, sets))
  end
  print(("%-20s %8.1f %8.1f %8.1f             %8.1f %8.1f %8.1f"):format(w.name, table.unpack(times)))
  collectgarbage()
end
