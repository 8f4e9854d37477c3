-- Runs ops at ten times the benchmark's sizes, on tensors past 2^31 elements or 4 GiB, where 32-bit offsets would wrap.
-- The far end of each result is held to the CPU's reference, which gets just the inputs of that part.
local argparse = require "argparse"
local fi = require "fi"

local parser = argparse("large.lua", "Checks ops on very large tensors. A case takes up to 20 GiB of a GPU.")
parser:argument("cases", "The cases to run; by default all."):args "*"
parser:flag("--small", "Takes tiny sizes, which check only this script.")
local arguments = parser:parse()

local CPU, ROUNDING = { device = "cpu" }, 1.5e-2

---@param large integer
---@param small integer
---@return integer
local function size(large, small) return arguments.small and small or large end

---The last `count` positions along `dim`, on the CPU.
---@param x fi.Tensor
---@param dim integer
---@param count integer
---@return fi.Tensor
local function tail(x, dim, count) return x:narrow(dim, x.shape[dim] - count + 1, count):to "cpu" end

---The last head of the last `count` tokens, on the CPU.
---@param x fi.Tensor
---@param count integer
---@return fi.Tensor
local function last_head(x, count) return tail(x:narrow(2, x.shape[2], 1), 1, count) end

---@param got fi.Tensor
---@param want fi.Tensor
---@param bound number of the relative L2 error
local function check(got, want, bound)
  got, want = got:to("f64", "cpu"), want:to "f64"
  local distance = (got - want):norm():item() / want:norm():item()
  if distance ~= distance or distance > bound then error(("the error is %g, over %g"):format(distance, bound), 2) end
end

---@param requests integer
---@param each integer
---@return fi.Tensor
local function indptr(requests, each) return fi.arange(0, requests * each + 1, each, "i32") end

---@param requests integer
---@param keys integer
---@param page integer
---@return table tables of requests whose pages are scattered over a full cache
local function scattered(requests, keys, page)
  local block_table = fi.randperm(requests * keys // page, "i32"):view { requests, -1 }
  return { block_table = block_table, kv_lens = fi.full({ requests }, keys, "i32") }
end

---@param cache fi.Tensor
---@param tables table
---@return fi.Tensor keys of the last request, as one page on the CPU
local function last_request(cache, tables)
  local pages = cache:index_select(1, tables.block_table[#tables.block_table]):to "cpu"
  return pages:view { 1, -1, cache.shape[3], cache.shape[4] }
end

local cases = {} ---@type table<string, fun()>

-- Attention

function cases.fp8_prefill()
  local requests, each = 4, size(163840, 32)
  local q = fi.randn({ requests * each, 32, 128 }, "e4m3")
  local k, v = fi.randn({ #q, 8, 128 }, "e4m3"), fi.randn({ #q, 8, 128 }, "e4m3")
  local starts = indptr(requests, each)
  local out = fi.attention(q, k, v, { qo_indptr = starts, kv_indptr = starts, causal = true })
  check(last_head(out, 1), fi.attention(last_head(q, 1), last_head(k, each), last_head(v, each)), 5e-2)
end

function cases.mask_and_bias()
  local tokens = size(49152, 64)
  local q, k = fi.randn({ tokens, 2, 128 }, "bf16"), fi.randn({ tokens, 1, 128 }, "bf16")
  local bias = fi.randn({ tokens, tokens }, "bf16")
  local mask = bias:lt(1)
  mask:narrow(2, 1, tokens * 3 // 4):fill(false)
  local out = fi.attention(q, k, k, { bias = bias, mask = mask })
  k = k:to "cpu"
  check(
    tail(out, 1, 2),
    fi.attention(tail(q, 1, 2), k, k, { bias = tail(bias, 1, 2), mask = tail(mask, 1, 2) }),
    ROUNDING
  )
end

function cases.copied_pages()
  local requests, keys = size(640, 2), size(4096, 32)
  local q, tables = fi.randn({ requests, 32, 128 }, "bf16"), scattered(requests, keys, 16)
  local k = fi.randn({ requests * keys // 16, 16, 8, 128 }, "bf16")
  local v = fi.randn({ #k, 8, 128, 16 }, "bf16"):permute { 1, 4, 2, 3 }
  local out = fi.attention(q, k, v, tables)
  check(tail(out, 1, 1), fi.attention(tail(q, 1, 1), last_request(k, tables)[1], last_request(v, tables)[1]), ROUNDING)
end

---Fills a quantised cache by appends, and decodes through an update on the device.
---@param p { format: string, heads: integer, dim: integer, bytes: integer, scales?: integer, gathers?: integer }
local function quantised_decode(p)
  local PAGE, APPENDS = 64, 4
  local requests, keys = size(640, 4), size(16384, 64)

  local function serve(q, new, tables, indices)
    local on, share = { device = q.device }, #new // keys
    local function pages(channels, dtype) return fi.zeros({ #q * keys // PAGE, PAGE, p.heads, channels }, dtype, on) end
    local k, options =
      pages(p.bytes, "u8"), { kv_format = p.format, k_block_scales = p.scales and pages(p.scales, "e4m3") }
    for first = 1, #q, share do
      options.block_table, options.kv_lens =
        tables.block_table:narrow(1, first, share), tables.kv_lens:narrow(1, 1, share)
      options.qo_indptr = indptr(share, keys):to(q.device)
      fi.append_kv(new, nil, k, nil, options)
    end
    options.qo_indptr, options.block_table, options.kv_lens = nil, tables.block_table, tables.kv_lens
    options.v_block_scales, options.indices, options.scale = options.k_block_scales, indices, 0.1
    options.device_updates = true
    local v = p.scales and k or nil
    local plan = fi.plan(q, k, v, options)
    plan:update(tables, { on_device = true })
    return (plan:run(q, k, v))
  end

  local q, new =
    fi.randn({ requests, 32, p.dim }, "bf16"), fi.randn({ requests // APPENDS * keys, p.heads, p.dim }, "bf16")
  local indices = p.gathers and fi.randperm(keys, "i32"):narrow(1, 1, p.gathers):expand { requests, -1 }
  local out = serve(q, new, scattered(requests, keys, PAGE), indices)
  local alone = scattered(1, keys, PAGE)
  alone = { block_table = alone.block_table:to "cpu", kv_lens = alone.kv_lens:to "cpu" }
  check(tail(out, 1, 1), serve(tail(q, 1, 1), tail(new, 1, keys), alone, indices and tail(indices, 1, 1)), 2 * ROUNDING)
end

function cases.nvfp4_decode() quantised_decode { format = "fp4", heads = 8, dim = 128, bytes = 64, scales = 8 } end

function cases.sparse_decode()
  quantised_decode { format = "deepseek-v3.2", heads = 1, dim = 576, bytes = 656, gathers = size(2048, 16) }
end

function cases.sparse_prefill()
  local tokens, keys, chosen = size(40960, 2), size(327680, 64), size(2048, 16)
  local function attend(q, k, indices)
    return fi.attention(q, k, k:narrow(3, 1, 512), { indices = indices, scale = 0.05 })
  end
  local q, k = fi.randn({ tokens, 128, 576 }, "bf16"), fi.randn({ keys, 1, 576 }, "bf16")
  local indices = fi.randperm(keys, "i32"):narrow(1, 1, tokens // 2 + chosen):view { 1, -1 }
  indices = fi.cat { indices:narrow(2, 1, chosen):expand { tokens - 1, -1 }, indices:narrow(2, tokens // 2 + 1, chosen) }
  check(last_head(attend(q, k, indices), 2), attend(last_head(q, 2), k:to "cpu", tail(indices, 1, 2)), ROUNDING)
end

-- The indexer

function cases.indexer_prefill()
  local tokens, keys, chosen, sampled = size(8192, 2), size(327680, 64), size(2048, 8), size(512, 16)
  local q, k, weights =
    fi.randn({ tokens, 64, 128 }, "e4m3"), fi.randn({ keys, 1, 128 }, "e4m3"), fi.randn { tokens, 64 }
  local scores = fi.index_scores(q, k, weights)
  local row = tail(scores, 1, 1)
  check(tail(row, 2, sampled), fi.index_scores(tail(q, 1, 1), tail(k, 1, sampled), tail(weights, 1, 1)), ROUNDING)
  local _, ids = fi.topk(scores, chosen, { sorted = true })
  check(tail(ids, 1, 1), select(2, fi.topk(row, chosen, { sorted = true })), 0)
end

function cases.indexer_decode()
  local requests, keys, sampled = size(640, 2), size(65536, 64), size(512, 16)
  local q, weights, tables =
    fi.randn({ requests, 64, 128 }, "e4m3"), fi.randn { requests, 64 }, scattered(requests, keys, 64)
  local k = fi.randn({ requests * keys // 64, 64, 1, 128 }, "e4m3")
  local row = tail(fi.index_scores(q, k, weights, tables), 1, 1)
  local last_keys = tail(last_request(k, tables)[1], 1, sampled)
  check(tail(row, 2, sampled), fi.index_scores(tail(q, 1, 1), last_keys, tail(weights, 1, 1)), ROUNDING)
end

-- Linear attention

---The decay leaves nothing of a state after 256 tokens, so the reference starts that far from the end.
---@param requests integer
---@param each integer
---@param k_heads integer
---@param by_channel boolean
local function delta_prefill(requests, each, k_heads, by_channel)
  local tokens, sampled = requests * each, math.min(each, 256)
  local k, v = fi.randn({ tokens, k_heads, 128 }, "bf16"), fi.randn({ tokens, 32, 128 }, "bf16")
  local beta = fi.rand { tokens, 32 }
  local g = fi.full(by_channel and v.shape or beta.shape, -0.1, "bf16")
  local state, want = fi.zeros { requests, 32, 128, 128 }, fi.zeros({ 1, 1, 128, 128 }, CPU)
  local out = fi.delta_rule(k, k, v, g, beta, { qo_indptr = indptr(requests, each), state = state, normalize = true })
  k, v, g, beta = last_head(k, sampled), last_head(v, sampled), last_head(g, sampled), last_head(beta, sampled)
  check(last_head(out, 8), last_head(fi.delta_rule(k, k, v, g, beta, { state = want, normalize = true }), 8), ROUNDING)
  check(last_head(state, 1), want, ROUNDING)
end

function cases.gdn_prefill() delta_prefill(2, size(327680, 8), 16, false) end

function cases.kda_prefill() delta_prefill(size(80, 2), size(4096, 8), 32, true) end

function cases.gdn_decode()
  local requests, slots = size(1280, 2), size(4200, 3)
  local k, v, g =
    fi.randn({ requests, 16, 128 }, "bf16"), fi.randn({ requests, 32, 128 }, "bf16"), -fi.rand { requests, 32 }
  local state = fi.randn { slots, 32, 128, 128 }
  local want, used = tail(state, 1, 1), fi.arange(slots - requests, slots, 1, "i32")
  local out = fi.delta_rule(k, k, v, g, -g, { state = state, state_indices = used, normalize = true })
  k, v, g = tail(k, 1, 1), tail(v, 1, 1), tail(g, 1, 1)
  check(tail(out, 1, 1), fi.delta_rule(k, k, v, g, -g, { state = want, normalize = true }), ROUNDING)
  check(tail(state, 1, 1), want, 1e-4)
end

function cases.convolution()
  local x, weight = fi.randn({ size(327680, 16), 8192 }, "bf16"), fi.randn({ 8192, 4 }, "bf16")
  for _, layout in ipairs { x, x:view({ 8192, -1 }):transpose(1, 2) } do
    local state, want = fi.zeros({ 1, 8192, 3 }, "bf16"), fi.zeros({ 1, 8192, 3 }, "bf16", CPU)
    local out <close> = fi.causal_conv(layout, weight, { state = state, activation = "silu" })
    local wanted = fi.causal_conv(tail(layout, 1, 8), weight:to "cpu", { state = want, activation = "silu" })
    check(tail(out, 1, 4), tail(wanted, 1, 4), ROUNDING)
    check(state, want, 0)
  end
end

-- Tensor methods

---@return fi.Tensor
local function matrix() return fi.randn({ size(81920, 4), size(32768, 64) }, "bf16") end

---The last row of each result depends only on that of its argument.
---@param methods (fun(x: fi.Tensor): fi.Tensor)[]
local function by_rows(methods)
  local x = matrix()
  for _, method in ipairs(methods) do
    check(tail(method(x), 1, 1), method(tail(x, 1, 1)), ROUNDING)
    collectgarbage()
  end
end

function cases.elementwise()
  by_rows {
    function(x) return fi.where(x:gt(0), x, -1) end,
    function(x) return fi.cat({ x:narrow(2, 1, 8), x }, 2) end,
    function(x) return x:index_select(1, fi.arange(0, #x, 1, "i32", { device = x.device })) end,
    function(x) return x:index_copy(2, { 5, 0 }, x:narrow(2, 9, 2)) end,
    function(x) return x:transpose(1, 2):contiguous():transpose(1, 2) end,
    function(x) return fi.layernorm(x) end,
  }
  local count = size(5 << 29, 9)
  assert(fi.arange(0, count, 1, "u32")[count]:item() == count - 1, "the range ends wrongly")
end

function cases.reductions()
  by_rows { function(x) return x:var(2) end, function(x) return x:cumsum(2) end }
  local x = matrix()
  check(tail(x:norm { 1 }, 1, 8), tail(x, 2, 8):norm { 1 }, 1e-4)
  x[#x][2]:fill(-99)
  assert(x:argmin():item() == x:numel() - x.shape[2] + 1, "argmin is wrong")
end

function cases.graph()
  local x, weight = matrix():view { -1, size(512, 2), 64 }, fi.randn({ 64, 64 }, "bf16")
  local function layers(h, w)
    for _ = 1, 3 do
      h = fi.matmul(h, w:expand { #h, -1, -1 })
    end
    return h
  end
  local graph, out = fi.capture(function() return layers(x, weight):narrow(1, #x, 1):clone() end)
  graph:replay()
  check(out, layers(tail(x, 1, 1), weight:to "cpu"), ROUNDING)
end

local names, failed = arguments.cases, 0
if #names == 0 then
  for name in pairs(cases) do
    table.insert(names, name)
  end
  table.sort(names)
end
for _, name in ipairs(names) do
  local start = fi.now()
  local ok, why = pcall(cases[name] or error, "there is no such case")
  collectgarbage()
  print(("%-4s %-16s %4.1f s  %s"):format(ok and "ok" or "FAIL", name, fi.now() - start, why or ""))
  io.flush()
  failed = failed + (ok and 0 or 1)
end
os.exit(failed == 0, true)
