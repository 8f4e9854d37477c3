-- Times what a serving engine asks of a plan, with Llama 3 8B's heads in bf16. It needs a GPU.
local argparse = require "argparse"
local fi = require "fi"

local PAGE, CPU = 16, { device = "cpu" }

---@param base table
---@param more table
---@return table
local function with(base, more) return setmetatable(more, { __index = base }) end

---Decode tables, in which each request has pages of its own.
---@param requests integer
---@param keys integer
---@param device? table
---@return table
local function tables_of(requests, keys, device)
  local rows = {}
  for i = 1, requests do
    rows[i] = {}
    for page = 1, keys // PAGE do
      rows[i][page] = (page - 1) * requests + i - 1
    end
  end
  return { block_table = fi.tensor(rows, "i32", device), kv_lens = fi.full({ requests }, keys, "i32", device) }
end

---@param pages integer
---@return fi.Tensor
local function cache(pages) return fi.randn({ pages, PAGE, 8, 128 }, "bf16") end

---Layers take turns, so that L2 is cold and each launch follows another as in a model.
---@param plan fi.Plan
---@param q fi.Tensor
---@param layers fi.Tensor[][] k and v of each
---@return number microseconds of one run, in a graph
local function time_runs(plan, q, layers)
  local out, lse = plan:run(q, layers[1][1], layers[1][2])
  local function step()
    for _, layer in ipairs(layers) do
      plan:run(q, layer[1], layer[2], { out = out, lse = lse })
    end
  end
  return fi.bench(step, { cache = "warm", seconds = 0.05 }).us / #layers
end

local rows, NAMES = {}, { "mixed", "copied", "update", "pages" }

function rows.mixed()
  for _, batch in ipairs { { 1, 4096 }, { 16, 16 }, { 16, 128 }, { 16, 512 }, { 16, 4096 }, { 64, 128 }, { 256, 512 } } do
    local requests, keys = table.unpack(batch)
    local q, tables, layers = fi.randn({ requests, 32, 128 }, "bf16"), tables_of(requests, keys, CPU), {}
    for i = 1, math.max(2, math.min(256, (1 << 17) // (requests * keys))) do
      layers[i] = { cache(requests * keys // PAGE), cache(requests * keys // PAGE) }
    end
    local function time_with(q_len, more)
      local capacity = { requests = 256, q_tokens = 255 + q_len, q_len = q_len, kv_len = 8192 }
      local options = with(with(tables, more), { causal = true, capacity = capacity })
      local plan <close> = fi.plan(q, layers[1][1], layers[1][2], options)
      return time_runs(plan, q, layers)
    end
    for _, more in ipairs { {}, { device_updates = true } } do
      local alone, mixed = time_with(1, more), time_with(2048, more)
      local line = "%3d requests of %4d keys%s: %6.1f us in a plan for decode, %6.1f in a mixed one (%.3f)"
      print(line:format(requests, keys, more.device_updates and ", device_updates" or "", alone, mixed, mixed / alone))
    end
  end
end

function rows.copied()
  local pool = 1 << 15
  local k, v = cache(pool):view { pool, 8, PAGE, 128 }, cache(pool):view({ pool, 8, 128, PAGE }):transpose(3, 4)
  for _, batch in ipairs { { 1, 16 }, { 16, 2048 }, { 64, 4096 }, { 64, 8192 } } do
    local requests, keys = table.unpack(batch)
    local q = fi.randn({ requests, 32, 128 }, "bf16")
    local plan <close> = fi.plan(q, k, v, with(tables_of(requests, keys, CPU), { layout = "HND" }))
    local copied, plain =
      time_runs(plan, q, { { k, v } }), time_runs(plan, q, { { k, v:transpose(3, 4):view(k.shape) } })
    local line = "%3d requests of %4d keys, of a cache of 2 GiB: %6.1f us with V as [pages, heads, D, page], else %.1f"
    print(line:format(requests, keys, copied, plain))
  end
end

function rows.update()
  local q, k, tables =
    fi.empty({ 256, 32, 128 }, "bf16"), fi.empty({ 1 << 17, PAGE, 8, 128 }, "bf16"), tables_of(256, 8192, CPU)
  local lengths = {}
  for i = 1, 256 do
    lengths[i] = 8192 - i * 37 % 100
  end
  tables.kv_lens = fi.tensor(lengths, "i32", CPU)
  for _, q_len in ipairs { 1, 2048 } do
    local capacity = { requests = 256, q_tokens = 255 + q_len, q_len = q_len, kv_len = 8192 }
    local plan <close> = fi.plan(q, k, k, with(tables, { causal = true, capacity = capacity }))
    local times = {}
    for i = 1, 101 do
      fi.sync()
      local start = fi.now()
      plan:update(tables)
      times[i] = fi.now() - start
    end
    table.sort(times)
    print(
      ("plan:update of 256 requests of 8k, with a q_len of %d: %.0f us of the host's"):format(q_len, times[51] * 1e6)
    )
  end
end

function rows.pages()
  local q, k = fi.empty({ 256, 32, 128 }, "bf16"), fi.empty({ 1 << 18, PAGE, 8, 128 }, "bf16")
  for _, form in ipairs { "flashinfer", "vllm" } do
    local pool, sequences, lengths, STEPS = fi.pages { pages = k.shape[1], page_size = PAGE }, {}, {}, 1000
    for i = 1, 256 do
      sequences[i], lengths[i] = pool:sequence(), 8192 - i * 37 % 100
    end
    pool:grow(sequences, lengths)
    local options = { causal = true, capacity = { kv_len = 8192 + STEPS } }
    local plan <close> = fi.plan(q, k, k, with(pool:tables(sequences), options))
    local seconds = 0 -- a sum, so that the collector's share counts
    collectgarbage()
    for _ = 1, STEPS do
      fi.sync()
      local start = fi.now()
      pool:grow(sequences, 1)
      plan:update(pool:tables(sequences, { form = form }) --[[@as table]])
      seconds = seconds + fi.now() - start
    end
    local line = "pool:grow, pool:tables and plan:update of 256 requests of 8k, as %s: %.0f us of the host's"
    print(line:format(form, seconds / STEPS * 1e6))
  end
end

local parser =
  argparse("./fi scripts/plan_bench.lua", "Times decode in mixed plans, copied caches, updates and fi.pages.")
parser:argument("rows", "Those to run; by default all."):choices(NAMES):args("*")
local names = parser:parse().rows
print(fi.device_info().name)
for _, name in ipairs(#names > 0 and names or NAMES) do
  rows[name]()
end
