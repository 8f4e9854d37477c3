-- Judges attention's results. Each function raises an error that names the first wrong row.
local common = require "spec.support.common"
local fi = require "fi"
local formulas = require "spec.support.formulas"
local random = require "spec.support.random"

local verify = {}

-- `out` bounds a row's relative L2 error, since long requests have tiny outputs. A row is taken to be at least as
-- large as one of `tiny`, below which the dtype itself loses digits.
local bounds = {
  f32 = { out = 1e-6, lse = 1e-5, tiny = 2 ^ -126 },
  f16 = { out = 2e-3, lse = 2e-3, tiny = 2 ^ -14 },
  bf16 = { out = 1e-2, lse = 2e-3, tiny = 2 ^ -100 },
  e4m3 = { out = 5e-2, lse = 5e-3, tiny = 2 ^ -100 }, -- P has 3 bits of fraction, and the sums of Q K^T some 13
  scaled_bf16 = { out = 1.5e-2, lse = 2e-2, tiny = 2 ^ -100 }, -- keys and values are rounded again after their block scales
  half_scores = { out = 1e-2, lse = 1e-2, tiny = 2 ^ -14 },
}

-- Multiply-adds that the reference may spend on one problem before rows are sampled.
local BUDGET = 6e7

local function bound_for(problem)
  local options, dtype = problem.options, problem.q.dtype
  local is_scaled = options.k_block_scales or options.kv_format
  if is_scaled and dtype ~= "f16" and problem.q.device ~= "cpu" then return bounds.scaled_bf16 end
  return problem.options.qk_accum == "f16" and bounds.half_scores or bounds[problem.q.dtype]
end

local function relative_error(got, want, tiny)
  local wrong, whole = 0, 0
  for c = 1, #want do
    wrong, whole = wrong + (got[c] - want[c]) ^ 2, whole + want[c] ^ 2
  end
  return wrong == 0 and 0 or math.sqrt(wrong / (whole == 0 and 0 or math.max(whole, #want * tiny ^ 2)))
end

local function within(distance, bound)
  return distance <= bound -- false for NaN
end

local function compare_row(bound, row, first_head, out, lse, want_out, want_lse)
  for i = 1, #want_lse do
    local distance = relative_error(out[i], want_out[i], bound.tiny)
    if not within(distance, bound.out) then
      error(("out[%d][%d] has a relative error of %g, over %g"):format(row, first_head + i - 1, distance, bound.out), 0)
    end
    if lse[i] ~= want_lse[i] and not within(math.abs(lse[i] - want_lse[i]), bound.lse) then
      error(("lse[%d][%d] is %.7g, not %.7g"):format(row, first_head + i - 1, lse[i], want_lse[i]), 0)
    end
  end
end

-- Against every row, given as nested lists.
function verify.rows(problem, want_out, want_lse, out, lse)
  out, lse = out:totable(), lse:totable()
  assert(#out == #want_out and #lse == #want_lse, "the results have the wrong number of rows")
  for row = 1, #want_lse do
    compare_row(bound_for(problem), row, 1, out[row], lse[row], want_out[row], want_lse[row])
  end
end

-- Against the Lua formulas, which only small problems can afford.
function verify.by_formulas(problem, out, lse)
  local want_out, want_lse = formulas(
    problem.q,
    problem.k,
    problem.v,
    common.merge(problem.tables, problem.options, { latent = problem.latent })
  )
  verify.rows(problem, want_out, want_lse, out, lse)
end

-- For each query head; reading a row into Lua counts too.
local function row_cost(d, request)
  local named = d.indices and d.indices.count * (d.options and d.options.index_block or 1) or math.huge
  return math.min(d.kv_lens[request], named) * (d.dim + d.v_dim) + 100 * d.v_dim
end

-- Chooses KV heads, and then the share of rows, that fit the budget.
local function choose_sample(d, draw)
  local head_cost = 1
  for request, q_len in ipairs(d.q_lens) do
    head_cost = head_cost + (q_len * d.q_heads // d.kv_heads + 8) * row_cost(d, request)
  end
  local count = math.max(1, math.min(d.kv_heads, math.floor(BUDGET / head_cost)))
  return draw:between(1, d.kv_heads - count + 1), count, BUDGET / head_cost
end

-- Keeps each request's first and last rows and a share of the rest. A mask hides all keys from the others, so
-- the reference skips them while every position stays what it was.
local function sample_rows(problem, given_mask, share, draw)
  local d, skipped, size = problem.description, {}, 0
  for request, q_len in ipairs(d.q_lens) do
    size = size + q_len * d.kv_lens[request]
  end
  local mask, at = fi.zeros({ size }, "bool", { device = "cpu" }), 1
  for request, q_len in ipairs(d.q_lens) do
    local kv_len = d.kv_lens[request]
    for i = 1, q_len do
      if i > 1 and i < q_len and not draw:chance(share) then
        skipped[problem.qo_indptr[request] + i] = true
      elseif kv_len > 0 and given_mask then
        mask:narrow(1, at, kv_len):copy(given_mask:narrow(1, at, kv_len))
      elseif kv_len > 0 then
        mask:narrow(1, at, kv_len):fill(1)
      end
      at = at + kv_len
    end
  end
  return mask, skipped
end

-- Against the CPU reference: every row if that is quick, else a sample, and then no other row may hold a NaN.
function verify.by_reference(problem, out, lse)
  local d, draw = problem.description, random(problem.description.seed)
  local first, count, share = choose_sample(d, draw)
  local group = d.q_heads // d.kv_heads
  local first_head = (first - 1) * group + 1
  local function query_heads(tensor, dim) return tensor and tensor:to("cpu"):narrow(dim, first_head, count * group) end
  local function kv_heads(tensor)
    return tensor and tensor:to("cpu"):narrow(d.paged and d.layout ~= "HND" and 3 or 2, first, count)
  end

  local options, skipped = { out_dtype = "f32", capacity = d.rows and { q_tokens = math.max(d.rows, 1) } }, {}
  for name, value in pairs(common.merge(problem.tables, problem.options, options)) do
    options[name] = type(value) == "userdata" and value:to "cpu" or value
  end
  options.sinks, options.alibi_slopes = query_heads(options.sinks, 1), query_heads(options.alibi_slopes, 1)
  options.q_rope, options.k_rope = query_heads(options.q_rope, 2), kv_heads(options.k_rope)
  options.k_block_scales, options.v_block_scales = kv_heads(options.k_block_scales), kv_heads(options.v_block_scales)
  for _, name in ipairs(d.head_scales and { "q_scale", "k_scale", "v_scale" } or {}) do
    options[name] = options[name]:narrow(d.head_scales, first, count)
  end
  for name, form in pairs { bias = d.bias, mask = d.broadcast_mask } do
    if form.over:find "h" then options[name] = query_heads(options[name], 2) end
  end
  if d.indices and d.indices.by_head then options.indices = options.indices:narrow(2, first, count) end
  local k = kv_heads(problem.k)
  local v = problem.v and (d.latent and k:narrow(#k.shape, 1, problem.v.shape[#k.shape]) or kv_heads(problem.v))
  if share < 1 and not d.broadcast_mask then
    options.mask, skipped = sample_rows(problem, options.mask, share, draw)
  end
  local want_out, want_lse = fi.attention(query_heads(problem.q, 2), k, v, options)

  local got_out, got_lse = query_heads(out, 2), query_heads(lse, 2):totable()
  want_lse = want_lse:totable()
  for row = 1, #want_lse do
    if not skipped[row] then
      local got, want = got_out:select(1, row):totable(), want_out:select(1, row):totable()
      compare_row(bound_for(problem), row, first_head, got, got_lse[row], want, want_lse[row])
    end
  end
  if share < 1 or count < d.kv_heads then
    assert(fi.allclose(out, out) and fi.allclose(lse, lse), "a row outside the sample holds NaN")
  end
end

-- Against something other than what computed the results: on the CPU, that is the formulas.
function verify.results(problem, out, lse)
  (problem.q.device == "cpu" and verify.by_formulas or verify.by_reference)(problem, out, lse)
end

function verify.run(problem) verify.results(problem, problem:run()) end

local function check_value(name, row, head, got, want, tolerance)
  want = type(want) == "table" and want[head] or want
  local exact = want == 0 and name == "out" or math.abs(want) == math.huge
  if got ~= want and (exact or not within(math.abs(got - want), tolerance(want))) then
    error(("%s[%d][%d] is %.7g, not %.7g"):format(name, row, head, got, want), 0)
  end
end

local function out_tolerance(want) return 2e-3 * math.abs(want) end

local function lse_tolerance(want)
  return math.max(2e-3, 1e-6 * math.abs(want)) -- a few of f32's steps, when it is huge
end

-- Against known values of f16 or f32 results, one for each row: a number for all its heads, or a list by head.
function verify.values(want_out, want_lse, out, lse)
  out, lse = out:totable(), lse:totable()
  assert(#out == #want_out and #lse == #want_lse, "the results have the wrong number of rows")
  for row = 1, #out do
    for head, channels in ipairs(out[row]) do
      for _, value in ipairs(channels) do
        check_value("out", row, head, value, want_out[row], out_tolerance)
      end
      check_value("lse", row, head, lse[row][head], want_lse[row], lse_tolerance)
    end
  end
end

function verify.identical(want_out, want_lse, out, lse)
  local exactly = { rtol = 0, atol = 0 }
  assert(fi.allclose(out, want_out, exactly), "out differs, or holds NaN")
  assert(fi.allclose(lse, want_lse, exactly), "lse differs, or holds NaN")
end

return verify
