-- Seeded random attention problems. A seed means the same problem everywhere.
local common = require "spec.support.common"
local formats = require "spec.support.formats"
local problems = require "spec.support.problems"
local random = require "spec.support.random"
local verify = require "spec.support.verify"

-- Consecutive seeds, from 0, share what is compiled into a kernel.
local sweep = { SEEDS_PER_VARIANT = 8, FIRST_ENCODED = 1 << 20, FIRST_RESTRICTED = 1 << 21, FIRST_GATHERED = 1 << 22 }

-- A seed plus a multiple of this is a variation on it. That has the same heads and nearly the same lengths, and so
-- shares most kernels, which cost far more than a problem does. Its data and most options are drawn anew.
sweep.VARIATION = 1 << 32

-- These lists are cycled through. Their lengths are coprime, so every entry comes up, in changing company.
-- stylua: ignore
local head_sizes = {
  { 128, 128 }, { 64, 64 }, { 256, 256 }, { 192, 128 }, { 72, 72 }, { 128, 128 }, { 32, 32 }, { 576, 512 }, { 96, 96 },
  { 64, 64 }, { 8, 16 }, { 80, 80 }, { 128, 128 }, { 40, 248 }, { 224, 224 }, { 112, 24 }, { 160, 64 },
}
-- stylua: ignore
local dtypes = {
  { "f16", "f16" }, { "bf16", "bf16" }, { "f16", "e4m3" }, { "bf16", "bf16" }, { "bf16", "e5m2" }, { "f16", "f16" },
  { "bf16", "e4m3" }, { "f16", "f16" }, { "f16", "e5m2" },
}

-- Seeds from FIRST_ENCODED on take these in turn, in place of the head sizes and some of the dtypes.
-- stylua: ignore
local encodings = {
  { dtype = "e4m3", kv_dtype = "e4m3", dim = 128, mask = false },
  { dim = 512 },
  { kv_format = "fp4", dim = 128, block = 16, scale_dtype = "e4m3" },
  { dim = 320, v_dim = 256, latent = true },
  { kv_dtype = "e4m3", dim = 128, block = true },
  { dim = 512, rope = 64, latent = true },
  { kv_format = "deepseek-v3.2", dim = 576 },
  { dtype = "e4m3", kv_dtype = "e4m3", dim = 64, mask = false },
  { dim = 288, v_dim = 256, latent = true },
  { kv_format = "deepseek-v4", dim = 512 },
  { kv_dtype = "e4m3", v_dtype = "e5m2", dim = 96, block = 32, scale_dtype = "e8m0" },
  { dim = 72, v_dim = 440, rope = 24 },
  { kv_format = "fp4", dim = 72, v_dim = 48, block = 24 },
  { dtype = "e4m3", kv_dtype = "e4m3", dim = 128, v_dim = 96, rope = 64, mask = false },
  { kv_format = "deepseek-v4.1", dim = 512 },
  { dim = 512, latent = true },
  { dtype = "e4m3", kv_dtype = "e4m3", dim = 200, v_dim = 256 },
  { kv_format = "deepseek-v4.1-fp4", dim = 512 },
  { dim = 400, v_dim = 56 },
  { kv_dtype = "e4m3", dim = 256, v_dim = 256, rope = 32, block = 64, latent = true },
  { dim = 128 },
  { kv_dtype = "e4m3", dim = 128, v_dim = 80, block = 32, latent = true },
  { dim = 576, latent = false },
  { kv_dtype = "e5m2", dim = 264, v_dim = 264 },
}

sweep.ENCODED_SEEDS = #encodings * sweep.SEEDS_PER_VARIANT -- which take each once

-- Seeds from FIRST_RESTRICTED on add one of these in turn. Every third variant of theirs is an encoded one.
local restrictions = {
  { skip = true },
  { broadcast_mask = true },
  { chunk = true },
  { bias = "bf16" },
  { skip = true, chunk = true, kv_step = 1 },
  { broadcast_mask = true, skip = true, kv_step = 1 },
  { bias = "f32", chunk = true },
  { skip = true, chunk = true },
  { broadcast_mask = true, bias = "f16" },
  { skip = true, chunk = true, kv_step = 3 },
  { bias = "f16", skip = true },
}

-- Seeds from FIRST_GATHERED on have indices, and take these in turn. After the first round they also take what
-- the seeds from FIRST_RESTRICTED do, and the entries here give only the group and the index_block.
local gatherings = {
  { group = 4, index_block = 16, dim = 128, paged = true },
  { group = 72, dim = 576, dtype = "bf16", kv_dtype = "bf16", paged = true },
  { group = 20, index_block = 3, dim = 64, kv_dtype = "e4m3", chunk = true, skip = true, kv_step = 3 },
  { group = 130, dim = 64, dtype = "f16", kv_dtype = "f16", kv_step = 1 },
  { group = 1, index_block = 64, dim = 80, soft_cap = true, skip = true },
}

sweep.GATHERED_SEEDS = #gatherings * sweep.SEEDS_PER_VARIANT -- which take each once

local function draw_variant(index)
  local draw, sizes, types = random(~index), head_sizes[index % #head_sizes + 1], dtypes[index % #dtypes + 1]
  local variant = {
    dim = sizes[1],
    v_dim = sizes[2],
    dtype = types[1],
    kv_dtype = types[2],
    paged = index % 10 < 7,
    soft_cap = draw:chance(0.25),
    alibi = draw:chance(0.25),
    mask = draw:chance(0.25),
    qk_accum = types[1] == "f16" and draw:chance(0.2) and "f16" or nil,
    out_dtype = draw:chance(0.15) and "f32" or nil,
  }
  local turn = index - sweep.FIRST_ENCODED // sweep.SEEDS_PER_VARIANT
  local restricted = index - sweep.FIRST_RESTRICTED // sweep.SEEDS_PER_VARIANT
  local restriction = restricted >= 0 and restrictions[restricted % #restrictions + 1] or nil
  variant = common.merge(variant, restriction, { is_restricted = restriction ~= nil })
  if restriction then turn = restricted % 3 == 2 and restricted // 3 or -1 end
  if turn < 0 then return variant end
  local encoding = encodings[turn % #encodings + 1]
  variant =
    common.merge(variant, encoding, { encoding = encoding, v_dim = encoding.v_dim or math.min(encoding.dim, 512) })
  variant.is_packed = formats.packings[encoding.kv_format] ~= nil
  if variant.is_packed then
    variant.paged, variant.dtype = true, "bf16"
  end
  variant.qk_accum, variant.kv_step = nil, draw:chance(0.6) and draw:pick { 1, 1, 3, 4 } or nil
  return variant
end

local function variant_of(seed)
  local turn = (seed - sweep.FIRST_GATHERED) // sweep.SEEDS_PER_VARIANT
  if turn < 0 then return draw_variant(seed // sweep.SEEDS_PER_VARIANT) end
  local own = gatherings[turn % #gatherings + 1]
  if turn < #gatherings then
    local usual = { dtype = "bf16", kv_dtype = "bf16", v_dim = math.min(own.dim, 512), is_restricted = true }
    return common.merge(usual, own)
  end
  local restricted = draw_variant(sweep.FIRST_RESTRICTED // sweep.SEEDS_PER_VARIANT + turn)
  return common.merge(restricted, { group = own.group, index_block = own.index_block })
end

local function draw_positions(draw, d, kv_step)
  d.q_start, d.kv_start, d.options.kv_step = {}, {}, kv_step
  for request, kv_len in ipairs(d.kv_lens) do
    local span, q_len = kv_len * kv_step, d.q_lens and d.q_lens[request] or 1
    d.kv_start[request] = draw:between(0, 1000)
    d.q_start[request] = d.kv_start[request] + draw:between(-q_len, span + 20)
  end
end

-- Often next to a multiple of a tile, where tails go wrong.
local function draw_length(draw, longest)
  local length = draw:between(0, draw:chance(0.3) and longest // 8 or longest)
  if draw:chance(0.3) then length = length // 64 * 64 + draw:between(-1, 1) end
  return math.max(0, math.min(length, longest))
end

-- stylua: ignore
local batches = {
  { requests = 48, q_len = 1, kv_len = 700 },    -- decode
  { requests = 6, q_len = 1, kv_len = 20000 },   -- long decode
  { requests = 12, q_len = 8, kv_len = 3000 },   -- speculative decode
  { requests = 4, q_len = 200, kv_len = 20000 }, -- append to a long context
  { requests = 3, q_len = 1500, kv_len = 2000, square = true }, -- prefill
  { requests = 10, q_len = 300, kv_len = 300 },  -- ragged, often with more queries than keys
  { requests = 24, q_len = 400, kv_len = 4000, mixed = true },  -- prefill among decode
}
local small_batches = { { requests = 4, q_len = 1, kv_len = 70 }, { requests = 3, q_len = 6, kv_len = 24 } }

-- Keys, and pairs of a query and a key, are rationed so that building and checking a problem stay quick.
local function draw_lengths(draw, d, batch, masked)
  local keys = (1 << 24) // (d.kv_heads * math.max(d.dim, d.v_dim))
  local pairs_left = masked and 300000 or math.min(4000000, 24000000 * d.kv_heads // d.q_heads)
  local q_lens, kv_lens = {}, {}
  for request = 1, d.form == "single" and 1 or draw:between(1, batch.requests) do
    local kv_len = math.min(draw_length(draw, batch.kv_len), keys)
    local q_len = batch.square and draw:chance(0.7) and kv_len or draw_length(draw, batch.q_len)
    if batch.q_len == 1 or batch.mixed and draw:chance(0.8) or request == 1 and q_len == 0 then q_len = 1 end
    q_len = math.min(q_len, math.max(1, pairs_left // math.max(kv_len, 1)))
    q_lens[request], kv_lens[request] = q_len, kv_len
    keys, pairs_left = keys - kv_len, pairs_left - q_len * kv_len
  end
  d.kv_lens = kv_lens
  d.q_lens = (batch.q_len > 1 or draw:chance(0.3)) and q_lens or nil
end

-- The most queries of a request stay, since they choose the tiles.
local function vary_lengths(draw, d)
  local function shorter(length) return draw:between(length - length // 4, length) end
  local most = d.q_lens and math.max(table.unpack(d.q_lens))
  for request, kv_len in ipairs(d.kv_lens) do
    d.kv_lens[request] = shorter(kv_len)
    if most and d.q_lens[request] < most then d.q_lens[request] = shorter(d.q_lens[request]) end
  end
end

local function draw_options(draw, variant, longest)
  local function sometimes(probability, value) return draw:chance(probability) and value or nil end
  local batch_invariant = sometimes(0.1, true)
  local config = not batch_invariant and sometimes(0.4, { splits = draw:pick { 1, 2, 3, 5, 16, 61 } }) or nil
  return {
    causal = sometimes(0.5, true),
    window_left = sometimes(0.3, draw_length(draw, longest)),
    window_right = sometimes(0.15, draw_length(draw, longest // 4)),
    scale = sometimes(variant.dim == 576 and 1 or 0.4, draw:pick { 0.5, 1.5, 2, 2, -1, 0 } / math.sqrt(variant.dim)),
    k_scale = sometimes(0.3, draw:pick { 0.25, 0.7, 1.25 }),
    v_scale = sometimes(0.3, draw:pick { 0.5, 3, -1.5 }),
    soft_cap = variant.soft_cap and draw:pick { 0.5, 2.5, 30 } or nil,
    lse_base = sometimes(0.25, "e"),
    qk_accum = variant.qk_accum,
    out_dtype = variant.out_dtype,
    batch_invariant = batch_invariant,
    sms = sometimes(0.2, draw:pick { 1, 3, 16, 50 }),
    pdl = draw:chance(0.85),
    config = config,
  }
end

-- Blocks that are hidden, shown or mixed, so that a kernel meets every class of tile.
local function draw_broadcast(draw, over, hidden, shown)
  local side, salt, share = draw:pick { 8, 32, 128, 200 }, draw:between(1, 1000), draw:pick { 0.1, 0.5, 0.8 }
  local function noise(a, b, c, e)
    return math.abs(43758.5 * math.sin(12.98 * a + 78.23 * b + 37.7 * c + 4.1 * e + salt)) % 1
  end
  local function value(request, head, i, j)
    local block, own = noise(request, head, i // side, j // side), noise(j, i, head, request)
    return (block < share or block > 0.9 and own < 0.5) and hidden or shown(own)
  end
  over = over:gsub(".", function(letter) return draw:chance(letter == "h" and 0.4 or 0.8) and letter or "" end)
  return { over = over, value = value, layout = draw:pick { "dense", "dense", "odd", "transposed" } }
end

-- Requests are made alike, and small enough for Lua to fill the tensors.
local function draw_broadcasts(draw, d, variant)
  local requests, longest = math.min(#d.kv_lens, 4), math.max(table.unpack(d.kv_lens))
  local entries = 600000 // (d.q_heads * requests)
  local q_len = d.q_lens and math.min(math.max(table.unpack(d.q_lens)), 300)
  d.q_lens = q_len and common.list(requests, q_len)
  d.kv_lens = common.list(requests, math.min(longest, 1 + entries // math.max(q_len or 1, 1)))
  if variant.bias then
    d.bias = draw_broadcast(draw, "bhqk", -math.huge, function(own) return 4 * own - 2 end)
    d.bias.dtype = variant.bias
  end
  if variant.broadcast_mask then
    local dtype = draw:pick { "bool", "u8" }
    d.broadcast_mask = draw_broadcast(
      draw,
      "bhqk",
      0,
      function(own) return dtype == "u8" and 1 << math.floor(8 * own) or 1 end
    )
    d.broadcast_mask.dtype = dtype
  end
end

local function draw_restrictions(draw, d, variant, longest)
  if (variant.bias or variant.mask or variant.broadcast_mask) and draw:chance(0.6) then
    d.options.sms = draw:pick { 1, 2, 3 } -- for which listing the tiles is worth its launches
  end
  local function lengths(most)
    return common.list(#d.kv_lens, function() return draw_length(draw, most) end)
  end
  d.spare = d.form == "ragged" and draw:chance(0.6) and lengths(70) or nil
  d.kv_skip = variant.skip and lengths(math.min(longest, 300)) or nil
  d.options.attention_chunk = variant.chunk and 1 + draw_length(draw, longest // 2) or nil
end

-- Entries are rationed, since Lua draws each.
local function draw_indices(draw, d, variant, small)
  local by_head, queries = draw:chance(0.5), 0
  for request = 1, #d.kv_lens do
    queries = queries + (d.q_lens and d.q_lens[request] or 1)
  end
  local most = math.min((small and 70 or 2100) // (variant.index_block or 1), 100000 // (queries * d.kv_heads + 1))
  d.indices = { count = math.max(draw_length(draw, most), 1), by_head = by_head }
  d.options.index_block = variant.index_block
  d.options.batch_invariant = nil -- it would double the kernels, and has specs of its own
  if d.options.config then d.options.config.splits = math.min(d.options.config.splits, 3) end
end

local function keep_kernels(d, theme)
  d.head_scales, d.options.batch_invariant, d.options.sms =
    theme.head_scales, theme.options.batch_invariant, theme.options.sms
  if d.options.batch_invariant then d.options.config = nil end
end

-- A description for problems.build. A small one is within reach of the Lua formulas.
function sweep.describe(seed, small)
  local theme = seed % sweep.VARIATION
  local variant, draw = variant_of(theme), random(theme)
  local d =
    { seed = seed, dim = variant.dim, v_dim = variant.v_dim, dtype = variant.dtype, kv_dtype = variant.kv_dtype }
  d = common.merge(d, variant.encoding)
  d.form = draw:pick(variant.paged and { "paged", "block" } or { "single", "ragged", "ragged" })
  d.kv_heads = (variant.dim == 576 or variant.is_packed) and 1 or draw:pick(small and { 1, 2 } or { 1, 1, 2, 3, 4, 8 })
  d.q_heads = d.kv_heads * draw:pick(small and { 1, 2, 3 } or { 1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 16, 20, 33 })
  if variant.group and not small then d.q_heads = d.kv_heads * variant.group end
  if variant.paged then
    d.page = draw:pick(small and { 1, 3, 16 } or { 1, 2, 5, 16, 16, 16, 32, 48, 64, 100, 128, 256 })
    d.layout = draw:chance(0.3) and "HND" or nil
  end
  local batch = draw:pick(small and small_batches or batches)
  if variant.group then batch = common.merge(batch, { q_len = math.min(batch.q_len, 40), square = false }) end
  draw_lengths(draw, d, batch, variant.mask)
  if seed ~= theme then
    draw = random(seed)
    vary_lengths(draw, d)
  end
  if variant.bias or variant.broadcast_mask then draw_broadcasts(draw, d, variant) end
  d.options = draw_options(draw, variant, batch.kv_len)
  if variant.kv_step then draw_positions(draw, d, variant.kv_step) end
  if d.rope then d.options.scale = d.options.scale or 0.05 end
  if variant.encoding and draw:chance(0.4) then d.head_scales = draw:between(1, 2) end
  d.sinks = draw:chance(0.25) or nil
  d.alibi = variant.alibi or nil
  d.mask = variant.mask and not variant.broadcast_mask and draw:pick { 0.02, 0.5, 0.95 } or nil
  d.index_dtype = draw:chance(0.5) and draw:pick { "i32", "i64" } or nil
  d.index_device = draw:chance(0.5) and "cpu" or nil
  if d.form ~= "single" and draw:chance(0.25) then
    d.first_row = draw:between(0, 3)
    d.rows = d.first_row + draw:between(0, 9)
    for request = 1, #d.kv_lens do
      d.rows = d.rows + (d.q_lens and d.q_lens[request] or 1)
    end
  end
  if variant.is_restricted then draw_restrictions(draw, d, variant, batch.kv_len) end
  if variant.group then draw_indices(draw, d, variant, small) end
  if seed ~= theme then keep_kernels(d, sweep.describe(theme, small)) end
  return d
end

-- Runs and checks one seed, half of them through a plan that may be updated on the device.
-- Returns nil, or a report of the failure.
function sweep.try(target, seed, small)
  local description = sweep.describe(seed, small)
  local ok, why = pcall(function()
    local problem = problems.build(target, description)
    local check = small and verify.by_formulas or verify.by_reference
    if seed % 2 == 0 then
      check(problem, problem:run())
    else
      local on_device = seed % 4 == 1 and description.form ~= "single"
      local plan = problem:plan { device_updates = on_device }
      if on_device then problem:update_on_device(plan) end
      check(problem, problem:run_plan(plan))
    end
  end)
  return not ok and ("seed %d: %s\n  %s"):format(seed, tostring(why), common.show(description)) or nil
end

-- Declares a test for each variant among these seeds, with busted's `it`.
function sweep.declare(it, target, first, count, small)
  for start = first, first + count - 1, sweep.SEEDS_PER_VARIANT do
    local last = start + sweep.SEEDS_PER_VARIANT - 1
    it(("matches on seeds %d to %d"):format(start, last), function()
      local failures = {}
      for seed = start, last do
        failures[#failures + 1] = sweep.try(target, seed, small)
      end
      assert(#failures == 0, table.concat(failures, "\n"))
    end)
  end
end

return sweep
