-- Builds attention problems from descriptions, with NaN wherever a result must not look.
--
-- A target is {device = , config = , skip = }. A description has any of the fields of `defaults`, and:
--   q_lens          by default one query for each request, and then no qo_indptr
--   kv_dtype, v_dtype, v_dim, layout
--   latent          v is a view of k's first v_dim channels, as it always is at a dim of 576
--   rope, rope_dtype  the channels of q_rope and k_rope, beside `dim`
--   block, scale_dtype  block scales; kv_format, which may need them
--   head_scales     the dimensions of q_scale, k_scale and v_scale as tensors: 1 or 2
--   q_start, kv_start  lists
--   kv_skip         a list: keys before those of kv_lens, which the tables count too
--   spare           a list: ragged tokens after a request's keys, which the table kv_lens leaves out
--   options         passed on as they are
--   sinks, alibi    true for made-up values, or a list
--   mask            the share of pairs that are visible, or function(request, i, j), with i and j from 0
--   bias, broadcast_mask  { over =, dtype =, value =, layout = }. `over` has a letter of "bhqk" for each dimension
--                   that is not 1, and value(request, head, i, j) counts from 0. Its layout may be "transposed", or
--                   "odd" for rows that are not aligned.
--   indices         { count =, by_head =, choose = }: so many entries for each query, and each KV head if by_head. They
--                   are choose(request, i, kv_head), with the last two from 0, or by default random, with some that
--                   are to be skipped. A key that none of them names is unused.
--   query           the value of all of q; by default random
--   key, value      function(j, kv_head, request), the value of all of a row; by default random
--   first_row, rows where the requests start in q, and how many rows q has
--   pool, page_ids  the pages or tokens of k and v, and the order in which the requests take pages
--   index_dtype, index_device   to give the tables as tensors
local common = require "spec.support.common"
local fi = require "fi"
local formats = require "spec.support.formats"
local random = require "spec.support.random"

local list, merge = common.list, common.merge

local problems = {
  forms = { "single", "ragged", "paged", "block" },
  batch_forms = { "ragged", "paged", "block" },
}

local defaults = {
  form = "paged", -- FlashInfer's; "block" is vLLM's, and "slots" has pages but no tables
  kv_lens = { 4 },
  dtype = "f16",
  q_heads = 1,
  kv_heads = 1,
  dim = 64,
  page = 16,
  unused = 0 / 0, -- what fills the slots of k and v that no request has
  seed = 1,
}

local function running_sums(lengths, first)
  local totals = { first }
  for i, length in ipairs(lengths) do
    totals[i + 1] = totals[i] + length
  end
  return totals
end

local function sums(lengths, more)
  return more and list(#lengths, function(i) return lengths[i] + more[i] end) or lengths
end

-- Each of these lays the requests out in a pool. It returns the tables, the pool's size in pages or tokens, and
-- a function that gives the slot of a request's key j.

local function place_tokens(d, lengths)
  local indptr = running_sums(sums(lengths, d.spare), d.form == "ragged" and 3 or 0)
  local function slot_of(request, j) return indptr[request] + j end
  if d.form == "single" then return {}, lengths[1], slot_of end
  return { kv_indptr = indptr, kv_lens = d.spare and lengths }, d.pool or indptr[#indptr] + 5, slot_of
end

local function place_pages(d, lengths)
  local counts = list(#lengths, function(request) return (lengths[request] + d.page - 1) // d.page end)
  local starts = running_sums(counts, 0)
  local pool = d.pool or starts[#starts] + 3
  local ids = d.page_ids or random(d.seed):shuffle(list(pool, function(i) return i - 1 end))
  local function slot_of(request, j) return ids[starts[request] + j // d.page + 1] * d.page + j % d.page end

  -- Entries that no length reaches are wild, since they must not be read or checked.
  if d.form == "block" then
    local width = math.max(0, table.unpack(counts)) + 1
    local block_table = list(#counts, function(request)
      return list(
        width,
        function(i) return i <= counts[request] and ids[starts[request] + i] or i % 2 == 0 and -1 or 1 << 30 end
      )
    end)
    return { block_table = block_table, kv_lens = lengths }, pool, slot_of
  end
  local tables = {
    kv_indptr = running_sums(counts, 1),
    kv_indices = list(
      starts[#starts] + 2,
      function(i) return i > 1 and i <= starts[#starts] + 1 and ids[i - 1] or -1 end
    ),
    kv_last_page_len = list(
      #counts,
      function(request) return counts[request] > 0 and (lengths[request] - 1) % d.page + 1 or -1 end
    ),
  }
  return tables, pool, slot_of
end

local function place_slots(d, lengths)
  return {}, lengths[1] // d.page, function(_, j) return j end
end

local function random_entries(draw, count, blocks)
  local entries, taken = {}, {}
  local skipped = draw:pick { 0, 0, 0.2, 0.9 }
  for n = 1, count do
    local entry = draw:between(0, blocks - 1)
    for _ = 1, 8 do
      if taken[entry] then entry = (entry + 1) % math.max(blocks, 1) end
    end
    if taken[entry] or draw:chance(skipped) then
      entry = draw:pick { -1, -1, -7, blocks, (1 << 31) - 1, -(1 << 31), 1 << 28 }
    end
    entries[n], taken[entry] = entry, true
  end
  return entries
end

-- Also notes in `d.named` the entries that each request has.
local function make_indices(d, device, qo_indptr)
  local draw, form, entries = random(d.seed + 2), d.indices, {}
  local heads, block = form.by_head and d.kv_heads or 1, d.options and d.options.index_block or 1
  local rows = d.rows or qo_indptr[#qo_indptr]
  d.named = list(#d.kv_lens, function() return {} end)
  for at = 1, rows * heads * form.count do
    entries[at] = 0
  end
  for request, kv_len in ipairs(d.kv_lens) do
    for n = 0, d.q_lens[request] * heads - 1 do
      local own = form.choose and form.choose(request, n // heads, n % heads)
        or random_entries(draw, form.count, (kv_len + block - 1) // block)
      table.move(own, 1, form.count, (qo_indptr[request] * heads + n) * form.count + 1, entries)
      for _, entry in ipairs(own) do
        d.named[request][entry] = true
      end
    end
  end
  local shape = form.by_head and { rows, heads, form.count } or { rows, form.count }
  return fi.tensor(entries, "i32", { device = device }):view(shape)
end

local function slot_owners(d, slot_of)
  local requests, keys, block = {}, {}, d.options and d.options.index_block or 1
  for request, length in ipairs(d.kv_lens) do
    for j = 0, length - 1 do
      local slot = slot_of(request, j) + 1
      if not d.named or d.named[request][j // block] then
        requests[slot], keys[slot] = request, j
      end
    end
  end
  return requests, keys
end

-- [slots, Hkv, channels]
local function make_slots(d, device, count, slot_of, part)
  local channels, dtype, value, seed = part.channels, part.dtype, part.value, 3 * d.seed + part.seed
  local requests, keys = slot_owners(d, slot_of)
  if value and count > 0 then
    local rows = list(count, function(slot)
      return list(
        d.kv_heads,
        function(head) return list(channels, keys[slot] and value(keys[slot], head - 1, requests[slot]) or d.unused) end
      )
    end)
    return fi.tensor(rows, dtype, { device = device })
  end
  local slots = (part.draw or fi.randn)({ count, d.kv_heads, channels }, dtype, { device = device, seed = seed })
  local first = 1
  for slot = 1, count + 1 do
    if keys[slot] or slot > count then
      if slot > first then slots:narrow(1, first, slot - first):fill(dtype == "u8" and 255 or d.unused) end
      first = slot + 1
    end
  end
  return slots
end

-- A part has `channels`, `dtype` and `seed`, and may have `value`, or `draw` in place of fi.randn.
local function make_part(d, device, pool, slot_of, part)
  if not d.paged then return make_slots(d, device, pool, slot_of, part) end
  local pages = make_slots(d, device, pool * d.page, slot_of, part):view { pool, d.page, d.kv_heads, part.channels }
  return d.layout == "HND" and pages:transpose(2, 3):clone() or pages
end

-- k, v, and the options that go with them.
local function make_cache(d, make)
  local packing = formats.packings[d.kv_format]
  if packing then return formats.pack(packing, d.layout, make), nil, {} end
  local per_element, extras = d.kv_format and 2 or 1, {}
  local function values(name, channels, dtype, value, seed)
    if d.block then
      local blocks = channels // (d.block == true and channels or d.block)
      extras[name] = make { channels = blocks, dtype = d.scale_dtype, seed = seed + 7, draw = formats.draw_scales }
    end
    if d.kv_format then
      return make { channels = channels // 2, dtype = "u8", seed = seed, draw = formats.draw_bytes }
    end
    return make { channels = channels, dtype = dtype, value = value, seed = seed }
  end
  local k = values("k_block_scales", d.dim, d.kv_dtype, d.key, 1)
  extras.k_rope = d.rope and make { channels = d.rope, dtype = d.rope_dtype or d.dtype, seed = 5 }
  if d.latent then return k, k:narrow(#k.shape, 1, d.v_dim // per_element), extras end
  return k, values("v_block_scales", d.v_dim, d.v_dtype or d.kv_dtype, d.value, 2), extras
end

local function make_q(d, device, indptr, channels)
  local last = indptr[#indptr]
  local shape = { d.rows or last, d.q_heads, channels }
  local q = d.query and fi.full(shape, d.query, d.dtype, { device = device })
    or fi.randn(shape, d.dtype, { device = device, seed = 3 * d.seed + d.dim - channels })
  if d.first_row > 0 then q:narrow(1, 1, d.first_row):fill(0 / 0) end
  if shape[1] > last then q:narrow(1, last + 1, shape[1] - last):fill(0 / 0) end
  return q
end

local function make_mask(d, device)
  local draw, entries = random(d.seed + 1), {}
  local visible = type(d.mask) == "function" and d.mask or function() return draw:chance(d.mask) end
  for request, kv_len in ipairs(d.kv_lens) do
    for i = 0, d.q_lens[request] - 1 do
      for j = 0, kv_len - 1 do
        entries[#entries + 1] = visible(request, i, j) and 1 or 0
      end
    end
  end
  return fi.tensor(entries, "bool", { device = device })
end

local function make_broadcast(d, device, form, usual_dtype)
  if not form then return nil end
  local shape, entries = { #d.kv_lens, d.q_heads, math.max(table.unpack(d.q_lens)), d.kv_lens[1] }, {}
  for dim, letter in ipairs { "b", "h", "q", "k" } do
    shape[dim] = form.over:find(letter) and shape[dim] or 1
  end
  for row = 0, shape[1] * shape[2] * shape[3] - 1 do
    for j = 0, shape[4] - 1 do
      entries[#entries + 1] = form.value(row // shape[3] // shape[2], row // shape[3] % shape[2], row % shape[3], j)
    end
  end
  local dtype, on = form.dtype or usual_dtype, { device = device }
  if #entries == 0 then return fi.empty(shape, dtype, on) end
  local dense = fi.tensor(entries, dtype, on):view(shape)
  if form.layout == "transposed" then return dense:transpose(3, 4):clone():transpose(3, 4) end
  if form.layout ~= "odd" then return dense end
  local wider = fi.full({ shape[1], shape[2], shape[3], shape[4] + 3 }, usual_dtype == "bool" and 1 or 0 / 0, dtype, on)
  return wider:narrow(4, 2, shape[4]):copy(dense)
end

local function make_per_head(d, device, given, made_up)
  return given and fi.tensor(given == true and list(d.q_heads, made_up) or given, "f32", { device = device }) or nil
end

local function make_head_scales(d, device, seed)
  local shape = ({ { d.kv_heads }, { #d.kv_lens, d.kv_heads } })[d.head_scales]
  return shape and formats.draw_scales(shape, "f32", { device = device, seed = d.seed + seed })
end

local function make_options(d, device)
  return merge(d.options, {
    kv_format = d.kv_format,
    q_scale = make_head_scales(d, device, 11),
    k_scale = make_head_scales(d, device, 12),
    v_scale = make_head_scales(d, device, 13),
    layout = d.layout,
    bias = make_broadcast(d, device, d.bias, "f32"),
    mask = make_broadcast(d, device, d.broadcast_mask, "bool"),
    sinks = make_per_head(d, device, d.sinks, function(head) return 3 * math.sin(head + d.seed) end),
    alibi_slopes = make_per_head(d, device, d.alibi, function(head) return 2 ^ (-1 - 7 * head / d.q_heads) end),
  })
end

local function complete(description)
  local d = merge(defaults, description)
  d.paged = d.form == "paged" or d.form == "block" or d.form == "slots"
  d.q_lens = d.q_lens or list(#d.kv_lens, 1)
  d.first_row = d.first_row or 0
  d.kv_dtype = d.kv_dtype or d.dtype
  if d.latent == nil then d.latent = d.dim == 576 end
  d.v_dim = d.dim == 576 and 512 or d.v_dim or d.dim
  d.scale_dtype = d.scale_dtype or "f32"
  return d
end

local Problem = {}
Problem.__index = Problem

-- A problem has q, k, v, `tables` (a flat mask among them), the other `options`, and its completed description.
function problems.build(target, description)
  local d, device = complete(description), target.device
  local place = d.form == "slots" and place_slots or d.paged and place_pages or place_tokens
  local lists, pool, stored_slot = place(d, sums(d.kv_lens, d.kv_skip))
  local function slot_of(request, j) return stored_slot(request, j + (d.kv_skip and d.kv_skip[request] or 0)) end
  local qo_indptr = running_sums(d.q_lens, d.first_row)
  if d.form ~= "single" and d.form ~= "slots" and (description.q_lens or d.first_row > 0) then
    lists.qo_indptr = qo_indptr
  end
  lists.q_start, lists.kv_start, lists.kv_skip = d.q_start, d.kv_start, d.kv_skip
  local tables = { mask = d.mask and make_mask(d, d.index_device or device) or nil }
  for name, entries in pairs(lists) do
    tables[name] = d.index_dtype and fi.tensor(entries, d.index_dtype, { device = d.index_device or device }) or entries
  end
  local indices = d.indices and make_indices(d, device, qo_indptr)
  local k, v, extras = make_cache(d, function(part) return make_part(d, device, pool, slot_of, part) end)
  extras.q_rope = d.rope and make_q(d, device, qo_indptr, d.rope)
  return setmetatable({
    target = target,
    description = d,
    qo_indptr = qo_indptr,
    latent = d.latent,
    q = make_q(d, device, qo_indptr, d.dim),
    k = k,
    v = v,
    tables = tables,
    options = merge(make_options(d, device), extras, { indices = indices }),
  }, Problem)
end

-- q is 0 and v's row j is j, so `out` is the mean of the visible keys' indices and `lse` the log of their count.
function problems.uniform(target, description)
  local function index(j) return j end
  return problems.build(target, merge({ query = 0, value = index }, description))
end

-- `out` and `lse` full of NaN, so that a row that is not written shows.
function Problem:poisoned()
  local d, rows, on = self.description, self.q.shape[1], { device = self.q.device }
  return fi.full(
    { rows, d.q_heads, d.v_dim },
    0 / 0,
    self.options.out_dtype or d.dtype == "e4m3" and "bf16" or d.dtype,
    on
  ),
    fi.full({ rows, d.q_heads }, 0 / 0, "f32", on)
end

local function call(problem, fn, extra)
  local target, options = problem.target, merge(problem.tables, problem.options, extra)
  local d = problem.description
  if d.rows and not options.qo_indptr and not options.capacity then
    options.capacity = { q_tokens = math.max(d.rows, 1) }
  end
  options.config = (target.config or options.config) and merge(options.config, target.config, extra and extra.config)
  local results = table.pack(pcall(fn, problem.q, problem.k, problem.v, options))
  if results[1] then return table.unpack(results, 2, results.n) end
  if target.skip and target.config and tostring(results[2]):find "family cannot take" then target.skip(results[2]) end
  error(results[2], 0)
end

function Problem:run(extra)
  local out, lse = self:poisoned()
  return call(self, fi.attention, merge({ out = out, lse = lse }, extra))
end

function Problem:plan(extra) return call(self, fi.plan, extra) end

-- The tables as tensors on the problem's device.
function Problem:device_tables(dtype)
  local tables, device = {}, self.q.device
  for name, entries in pairs(self.tables) do
    tables[name] = type(entries) == "table" and fi.tensor(entries, dtype or "i32", { device = device })
      or entries:to(device)
  end
  return tables
end

-- A mask of four dimensions is one of the tables too, if it happens to hold just each request's [Lq, Lk].
function Problem:update_on_device(plan)
  local tables, mask, d = self:device_tables(), self.options.mask, self.description
  if mask and mask.shape[2] == 1 then
    local entries = mask.shape[1] * mask.shape[3] * mask.shape[4]
    if entries == #d.kv_lens * d.q_lens[1] * d.kv_lens[1] then tables.mask = mask end
  end
  plan:update(tables, { on_device = true })
end

-- Runs `plan` on this problem's tensors.
function Problem:run_plan(plan, extra)
  local out, lse = self:poisoned()
  return plan:run(self.q, self.k, self.v, merge({ out = out, lse = lse }, extra))
end

-- Overwrites q, k and v with another problem's, as an engine does between the replays of a graph.
function Problem:take_data(other)
  self.q:copy(other.q)
  self.k:copy(other.k)
  self.v:copy(other.v)
end

return problems
