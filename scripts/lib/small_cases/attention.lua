-- Small problems that together take every path through attention's kernels.
local common = require "spec.support.common"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local decode = { kv_lens = { 700, 0, 33 }, q_heads = 8, kv_heads = 2, dim = 128, rows = 4 }
local prefill = { q_lens = { 70, 1, 9 }, kv_lens = { 300, 0, 5 }, q_heads = 4, kv_heads = 2, dim = 128 }
local alike = common.merge(prefill, { q_lens = { 70, 70 }, kv_lens = { 600, 600 }, options = { sms = 1 } })
local mla = { q_lens = { 2, 1 }, kv_lens = { 200, 7 }, q_heads = 20, dim = 576 }

---@param shape table
---@param config table
---@param changes table?
---@param beside table? options for the GPU alone, which must not change the result
---@return fun()
local function case(shape, config, changes, beside)
  local description = common.merge(shape, changes)
  description.options = common.merge({ causal = true, scale = 0.05, config = config }, description.options)
  return function()
    local problem = problems.build({ device = fi.device() }, description)
    if description.v_transposed then problem.v = problem.v:transpose(2, 4):clone():transpose(2, 4) end
    local plan = problem:plan(beside)
    if beside and beside.device_updates then plan:update(problem:device_tables(), { on_device = true }) end
    verify.by_reference(problem, problem:run_plan(plan))
  end
end

---@param shown number
---@param hidden number
---@return fun(request: integer, head: integer, i: integer, j: integer): number
local function banded(shown, hidden)
  return function(_, _, i, j) return j - i > 290 and j - i < 500 and shown or hidden end
end

local ON_DEVICE = { device_updates = true }
local INVARIANT = { batch_invariant = true, sms = 1 }
local mods = { causal = false, mask_mod = "kv_pos <= q_pos", score_mod = "score + zero[0]", params = { zero = { 0 } } }

return {
  decode = case(decode, {}),
  decode_heads = case(decode, { teams = 8, heads = 2, splits = 3 }),
  decode_tree = case(decode, { splits = 40 }, { q_heads = 30 }),
  decode_fp8 = case(decode, {}, { dtype = "bf16", kv_dtype = "e4m3", dim = 72, page = 5 }),
  decode_mask = case(decode, {}, { q_lens = { 2, 1, 1 }, mask = 0.7, sinks = true, alibi = true }),
  device_update = case(decode, {}, {}, ON_DEVICE),
  device_update_packed = case(
    decode,
    {},
    { page = 1 },
    { device_updates = true, capacity = { kv_tokens = 733, q_tokens = 4 } }
  ),
  copied_pages = case(decode, {}, { pool = 400, v_transposed = true, options = { window_left = 300 } }, ON_DEVICE),
  reused_partials = case(decode, {}, { kv_lens = { 1100, 2400, 1030 }, options = INVARIANT }, ON_DEVICE),
  wgmma_reused_partials = case(mla, {}, { q_lens = { 1, 1, 1 }, kv_lens = { 1100, 1200, 1030 }, options = INVARIANT }),
  mma_prefill = case(prefill, { family = "mma", splits = 2 }, { form = "ragged" }),
  mma_mla = case(mla, { family = "mma", splits = 2 }),
  two_passes = case(prefill, {}, { kv_lens = { 300, 200, 5 }, options = { batch_invariant = true } }),
  two_passes_listed = case(
    prefill,
    {},
    { kv_lens = { 300, 200, 5 }, mask = 0.7, rows = 90, options = { batch_invariant = true, sms = 1 } }
  ),
  two_passes_wide = case(prefill, {}, { kv_lens = { 300, 200, 5 }, dim = 256, options = { sms = 4 } }, ON_DEVICE),
  two_passes_wgmma = case(prefill, {}, { kv_lens = { 300, 200, 5 }, q_heads = 80, options = { sms = 8 } }, ON_DEVICE),
  wgmma_ragged = case(prefill, { family = "wgmma" }, { form = "ragged", dim = 64, options = { sms = 2 } }),
  wgmma_pages = case(prefill, { family = "wgmma", splits = 2 }, { options = { sms = 2 } }),
  wgmma_rows = case(prefill, { family = "wgmma" }, { page = 1, options = { sms = 2 } }),
  wgmma_fp8 = case(
    prefill,
    { family = "wgmma" },
    { dtype = "bf16", kv_dtype = "e4m3", dim = 136, options = { sms = 2 } }
  ),
  wgmma_mask = case(prefill, { family = "wgmma" }, { mask = 0.9999 }),
  wgmma_window = case(prefill, { family = "wgmma" }, { options = { window_left = 41, batch_invariant = true } }),
  decode_skip = case(decode, {}, { kv_skip = { 21, 5, 0 }, options = { attention_chunk = 300 } }, ON_DEVICE),
  wgmma_skip = case(prefill, { family = "wgmma" }, { kv_skip = { 21, 5, 0 }, options = { attention_chunk = 50 } }),
  wgmma_used_keys = case(prefill, { family = "wgmma" }, { form = "ragged", spare = { 9, 2, 0 } }, ON_DEVICE),
  wgmma_listed_mask = case(
    alike,
    { family = "wgmma", splits = 2 },
    { broadcast_mask = { over = "bqk", value = banded(1, 0) } }
  ),
  wgmma_bias = case(
    alike,
    { family = "wgmma" },
    { bias = { over = "hqk", dtype = "bf16", value = banded(0.5, -math.huge) } }
  ),
  decode_bias = case(
    alike,
    { splits = 3 },
    { q_lens = { 1, 1 }, bias = { over = "k", layout = "odd", value = banded(0.5, -math.huge) } }
  ),
  segments = case(prefill, { splits = 1 }, { kv_lens = { 33000, 33000, 5 }, dim = 8, options = { sms = 4 } }),
  wgmma_mods = case(prefill, { family = "wgmma" }, {}, mods),
  wgmma_mla_fp8 = case(mla, { family = "wgmma" }, { kv_dtype = "e5m2", options = { sms = 2 } }),
  decode_nvfp4 = case(
    decode,
    {},
    { dtype = "bf16", kv_format = "fp4", block = 16, scale_dtype = "e4m3", head_scales = 2 }
  ),
  decode_odd_scales = case(decode, {}, { kv_dtype = "e4m3", dim = 72, block = 24, scale_dtype = "e8m0", mask = 0.7 }),
  decode_packed = case(mla, { family = "mma" }, { dtype = "bf16", kv_format = "deepseek-v4", dim = 512, page = 3 }),
  decode_wide = case(decode, {}, { dim = 512, q_start = { 2000, 0, 5 }, options = { kv_step = 3 } }, ON_DEVICE),
  wgmma_fp8_gemms = case(prefill, { family = "wgmma" }, { dtype = "e4m3", options = { sms = 2 } }),
  wgmma_widening = case(prefill, { family = "wgmma" }, { dtype = "bf16", kv_dtype = "e4m3", options = { sms = 2 } }),
  wgmma_widening_rows = case(prefill, { family = "wgmma" }, { kv_dtype = "e4m3", page = 1, options = { sms = 2 } }),
  wgmma_packed = case(
    mla,
    { family = "wgmma" },
    { dtype = "bf16", kv_format = "deepseek-v3.2", options = { sms = 2 } }
  ),
  wgmma_wide = case(prefill, { family = "wgmma" }, { dim = 512, q_start = { 100, 0, 5 }, options = { sms = 2 } }),
  wgmma_latent = case(prefill, { family = "wgmma" }, { dim = 256, rope = 64, latent = true, options = { sms = 2 } }),
  gathered_blocks = case(
    prefill,
    {},
    { indices = { count = 9, by_head = true }, options = { index_block = 16 } },
    ON_DEVICE
  ),
  gathered_packed = case(
    mla,
    { family = "mma" },
    { dtype = "bf16", kv_format = "deepseek-v3.2", indices = { count = 70 } }
  ),
  wgmma_gathered = case(mla, { splits = 2 }, { indices = { count = 400 }, options = { sms = 2 } }),
  wgmma_gathered_packed = case(
    mla,
    {},
    { dtype = "bf16", kv_format = "deepseek-v3.2", indices = { count = 200 }, options = { sms = 2 } }
  ),
  wgmma_mla = case(mla, { family = "wgmma", splits = 2 }, { options = { sms = 2 } }),
}
