-- Checks and times attention's variants, each beside what it is to be compared with. The method is in
-- lib/bench/timing.lua. See --help.
local folder = arg[0]:match("(.*)/") or "."
package.path = folder .. "/lib/?.lua;" .. package.path

local argparse = require "argparse"
local check = require "bench.check"
local fi = require "fi"
local inputs = require "bench.inputs"
local json = require "dkjson"
local timing = require "bench.timing"
local workload = require "bench.workload"

local merge = inputs.merge

local Q_HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
local DOCUMENT_TOKENS, SHORTEST_DOCUMENT, LONGEST_DOCUMENT = 16384, 100, 4000
local REQUESTS, PREFIX_KEYS, OWN_KEYS = 64, 8192, 256
local SAMPLES = 3

local parser =
  argparse("./fi scripts/variants.lua", "Checks and times mods, masks, a bias, hard scores and the cascade.")
parser:argument("names", "Run the rows whose names contain one of these, such as alibi, decode or cascade."):args("*")
parser:option("--json", "Also write the results to this file."):argname("OUT")
local arguments = parser:parse()
if fi.device() == "cpu" then parser:error("it needs a GPU") end

---@param requests integer[][] each a count, q_len and kv_len
---@param more table
---@return bench.Workload
local function describe(requests, more)
  local row = { name = "variant", q_heads = Q_HEADS, kv_heads = KV_HEADS, head_dim = DIM, requests = requests }
  return workload.parse(merge(row, more))
end

---@param plan fi.Plan|fi.Cascade
---@param sets bench.Set[]
---@param verify fun(set: bench.Set) raises an error if the results are wrong
---@param mask? fi.Tensor for each run
---@return number microseconds
local function measure(plan, sets, verify, mask)
  local function launch(set) plan:run(set.q, set.k, set.v, { out = set.out, lse = set.lse, mask = mask }) end
  check.poison(sets[1])
  launch(sets[1])
  verify(sets[1])
  return timing.measure(fi.current_stream(), sets, launch)
end

---@param work bench.Workload
---@param tables bench.Tables
---@param set bench.Set
---@param options table beyond the workload's own
---@return fun(set: bench.Set)
local function by_reference(work, tables, set, options)
  local samples = check.samples(work, tables, set, options, SAMPLES)
  return function(result) check.verify(work, result, samples) end
end

-- Mods against the built-in options

---@param lse fi.Tensor
---@param set bench.Set
local function check_lse(lse, set)
  if not fi.allclose(set.lse, lse, { rtol = 0, atol = 2e-3 }) then error("wrong result: the LSEs differ", 0) end
end

---@param rule string
---@return table built_in
---@return table mod
local function options_of(rule)
  if rule == "causal" then return { causal = true }, { causal = false, mask_mod = "kv_pos <= q_pos" } end
  if rule == "soft-cap" then
    return { soft_cap = 30 }, { score_mod = "cap * tanhf(score / cap)", params = { cap = 30.0 } }
  end
  local slopes = {}
  for head = 1, Q_HEADS do
    slopes[head] = 2 ^ (-8 * head / Q_HEADS)
  end
  return { alibi_slopes = slopes }, {
    score_mod = "score - slopes[head] * abs(q_pos - kv_pos)",
    params = { slopes = slopes },
  }
end

-- The sampled reference knows no ALiBi, so there the built-in option, which the specs check, is the judge.
---@param rule string
---@param work bench.Workload
---@return table
local function compare_mod(rule, work)
  local tables, sets = inputs.tables(work), inputs.sets(work)
  local built_in, mod = options_of(rule)
  local first, options = sets[1], inputs.options(work, tables)
  local plan = fi.plan(first.q, first.k, first.v, merge(options, built_in))
  local out, lse = plan:run(first.q, first.k, first.v)
  local sampled = rule ~= "alibi" and by_reference(work, tables, first, { soft_cap = built_in.soft_cap })
  local function verify(set)
    if sampled then sampled(set) end
    check_lse(lse, set)
    if not fi.allclose(set.out, out, { rtol = 1e-2, atol = 1e-2 }) then error("wrong result: the outputs differ", 0) end
  end
  local modded = fi.plan(first.q, first.k, first.v, merge(options, mod))
  return { against = "built in", against_us = measure(plan, sets, verify), us = measure(modded, sets, verify) }
end

-- Scores that work against the softmax's lazy maximum, against normal ones

---Scores of this deviation.
---@param deviation number
---@return fun(set: bench.Set)
local function spread_by(deviation)
  return function(set) set.q:copy(set.q * deviation) end
end

---Scores that change by so much from the first key to the last, through one channel.
---@param rise number
---@return fun(set: bench.Set)
local function rising_by(rise)
  return function(set)
    local keys = set.k.shape[1]
    local ramp = fi.arange(keys):to("f32") * (rise / keys)
    set.q:narrow(3, 1, 1):fill(DIM ^ 0.5)
    set.k:narrow(3, 1, 1):copy(ramp:view({ keys, 1, 1 }):expand { keys, KV_HEADS, 1 })
  end
end

---@param change fun(set: bench.Set)
---@param work bench.Workload
---@return table
local function compare_scores(change, work)
  local tables, sets = inputs.tables(work), inputs.sets(work)
  local plan = fi.plan(sets[1].q, sets[1].k, sets[1].v, inputs.options(work, tables))
  local normal_us = measure(plan, sets, by_reference(work, tables, sets[1], {}))
  for _, set in ipairs(sets) do
    change(set)
  end
  return {
    against = "normal",
    against_us = normal_us,
    us = measure(plan, sets, by_reference(work, tables, sets[1], {})),
  }
end

-- Documents in one sequence, against the same as a ragged batch

---@return integer[]
local function document_lengths()
  math.randomseed(DOCUMENT_TOKENS)
  local lengths, left = {}, DOCUMENT_TOKENS
  while left > 0 do
    table.insert(lengths, math.min(left, math.random(SHORTEST_DOCUMENT, LONGEST_DOCUMENT)))
    left = left - lengths[#lengths]
  end
  return lengths
end

---@return table
local function compare_documents()
  local lengths, requests, document = document_lengths(), {}, {}
  for id, length in ipairs(lengths) do
    requests[id] = { 1, length, length }
    for _ = 1, length do
      table.insert(document, id)
    end
  end
  local work = describe(requests, { causal = true })
  local tables, sets = inputs.tables(work), inputs.sets(work)
  local q, k, v = sets[1].q, sets[1].k, assert(sets[1].v)
  local ragged = fi.plan(q, k, v, inputs.options(work, tables))
  local packed = fi.plan(q, k, v, {
    causal = true,
    mask_mod = "document[q_pos] == document[kv_pos]",
    params = { document = document },
  })
  local sampled, lse = by_reference(work, tables, sets[1], {}), select(2, ragged:run(q, k, v))
  local function verify(set)
    sampled(set)
    check_lse(lse, set)
  end
  local against_us, us = measure(ragged, sets, verify), measure(packed, sets, verify)
  return { against = "ragged batch", against_us = against_us, us = us, lengths = lengths }
end

-- Masks and a bias as tensors

---A mask of 8 blocks over one request, against the blocks as a ragged batch.
---@param each_run boolean the mask comes with each run, and not with the plan
---@return table
local function compare_block_diagonal(each_run)
  local blocks, q_len, kv_len = 8, 256, 2048
  local work = describe({ { blocks, q_len, kv_len } }, {})
  local tables, sets = inputs.tables(work), inputs.sets(work)
  local q, k, v = sets[1].q, sets[1].k, assert(sets[1].v)
  local mask = fi.zeros({ 1, 1, blocks * q_len, blocks * kv_len }, "bool")
  for block = 0, blocks - 1 do
    mask:narrow(3, block * q_len + 1, q_len):narrow(4, block * kv_len + 1, kv_len):fill(1)
  end
  local ragged, masked = fi.plan(q, k, v, inputs.options(work, tables)), fi.plan(q, k, v, { mask = mask })
  local verify = by_reference(work, tables, sets[1], {})
  local against_us, us = measure(ragged, sets, verify), measure(masked, sets, verify, each_run and mask or nil)
  return { against = "ragged batch", against_us = against_us, us = us }
end

---Against a mod that reads the same tensor, and so is the judge; the time is set beside that with no tensor.
---@param name "mask"|"bias"
---@param work bench.Workload of one request
---@return table
local function compare_tensor(name, work)
  local tables, sets = inputs.tables(work), inputs.sets(work)
  local q, k, v, options = sets[1].q, sets[1].k, sets[1].v, inputs.options(work, tables)
  local noise = fi.randn({ q.shape[1], k.shape[1] }, "bf16", { seed = 1 })
  local tensor = name == "bias" and noise or fi.map("x > 0", { x = noise }, { dtype = "bool" })
  local mod = name == "bias" and { score_mod = "score + t(q_idx, kv_pos)" } or { mask_mod = "t(q_idx, kv_pos)" }
  local want = fi.attention(q, k, v, merge(merge(options, mod), { params = { t = tensor } }))
  local function verify(set)
    if not fi.allclose(set.out, want, { rtol = 1e-2, atol = 1e-2 }) then
      error("wrong result: the outputs differ", 0)
    end
  end
  local plain_us = measure(fi.plan(q, k, v, options), sets, by_reference(work, tables, sets[1], {}))
  local plan = fi.plan(q, k, v, merge(options, { [name] = tensor }))
  return { against = "no " .. name, against_us = plain_us, us = measure(plan, sets, verify) }
end

-- The cascade, against plain decode over the same shared pages

---@return table
local function compare_cascade()
  local stored = describe({ { 1, 1, PREFIX_KEYS }, { REQUESTS, 1, OWN_KEYS } }, { page_size = PAGE })
  stored.q_tokens = REQUESTS -- the prefix has no query
  local sets, pages = inputs.sets(stored), assert(inputs.tables(stored).kv_indices)

  local work = describe({ { REQUESTS, 1, PREFIX_KEYS + OWN_KEYS } }, { page_size = PAGE })
  local tables, prefix_pages, own_pages = inputs.tables(work), PREFIX_KEYS // PAGE, OWN_KEYS // PAGE
  local prefix, own = table.move(pages, 1, prefix_pages, 1, {}), { block_table = {}, kv_lens = {} }
  for i, request in ipairs(work.requests) do
    local last = prefix_pages + i * own_pages
    own.block_table[i], own.kv_lens[i] = table.move(pages, last - own_pages + 1, last, 1, {}), OWN_KEYS
    table.move(prefix, 1, prefix_pages, request.first_kv + 1, tables.kv_indices)
    table.move(own.block_table[i], 1, own_pages, request.first_kv + prefix_pages + 1, tables.kv_indices)
  end

  local q, k, v = sets[1].q, sets[1].k, assert(sets[1].v)
  local plain = fi.plan(q, k, v, inputs.options(work, tables))
  local cascade = fi.cascade(q, k, v, merge(own, { prefix = { block_table = { prefix }, kv_lens = { PREFIX_KEYS } } }))
  local sampled, lse = by_reference(work, tables, sets[1], {}), select(2, plain:run(q, k, v))
  local function verify(set)
    sampled(set)
    check_lse(lse, set)
  end
  local against_us, us = measure(plain, sets, verify), measure(cascade, sets, verify)
  return { against = "plain decode", against_us = against_us, us = us, kernels = cascade.kernels }
end

-- The rows

local rows = {}
for _, shape in ipairs {
  { "prefill-4k", describe({ { 1, 4096, 4096 } }, { causal = true }) },
  { "decode-b64-4k", describe({ { 64, 1, 4096 } }, { page_size = PAGE }) },
} do
  for _, rule in ipairs { "causal", "alibi", "soft-cap" } do
    table.insert(rows, { name = rule .. "-" .. shape[1], run = function() return compare_mod(rule, shape[2]) end })
  end
end
for _, dtype in ipairs { "bf16", "f16" } do
  local work = describe({ { 1, 4096, 4096 } }, { causal = true, dtype = dtype })
  for _, scores in ipairs { { "spread", spread_by(8) }, { "rising", rising_by(100) }, { "falling", rising_by(-100) } } do
    table.insert(
      rows,
      { name = scores[1] .. "-" .. dtype, run = function() return compare_scores(scores[2], work) end }
    )
  end
end
table.insert(rows, { name = "documents", run = compare_documents })
table.insert(rows, { name = "block-diagonal-planned", run = function() return compare_block_diagonal(false) end })
table.insert(rows, { name = "block-diagonal-each-run", run = function() return compare_block_diagonal(true) end })
for _, name in ipairs { "mask", "bias" } do
  local work = describe({ { 1, 4096, 4096 } }, { causal = true })
  table.insert(rows, { name = "random-" .. name, run = function() return compare_tensor(name, work) end })
end
table.insert(rows, { name = "cascade", run = compare_cascade })

---@param name string
---@return boolean
local function is_chosen(name)
  for _, part in ipairs(arguments.names) do
    if name:find(part, 1, true) then return true end
  end
  return #arguments.names == 0
end

io.stdout:setvbuf("line")
local results, failed = {}, false
print(fi.device_info().name)
for _, row in ipairs(rows) do
  if is_chosen(row.name) then
    local ok, result = pcall(row.run)
    if ok then
      results[row.name] = result
      local line = "%-24s %9.2f us   %-12s %9.2f us   %.3f times its time"
      print(line:format(row.name, result.us, result.against, result.against_us, result.us / result.against_us))
      if result.kernels then print("  " .. result.kernels) end
    else
      failed = true
      print(("%-24s FAILED: %s"):format(row.name, result))
    end
    collectgarbage()
  end
end
if not failed and not next(results) then parser:error("no row has such a name") end
if arguments.json then
  local file <close> = assert(io.open(arguments.json, "w"))
  assert(file:write(json.encode({ device = fi.device_info().name, rows = results }, { indent = true }) .. "\n"))
end
os.exit(not failed, true)
