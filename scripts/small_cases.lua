-- Small attention problems that together take every path through the kernels, for scripts/sanitize.sh.
-- usage: fi scripts/small_cases.lua [NAME...]     with no name, it lists them
package.path = (arg[0]:match "^(.*)/" or ".") .. "/../?.lua;" .. package.path

local common = require "spec.support.common"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local decode = { kv_lens = { 700, 0, 33 }, q_heads = 8, kv_heads = 2, dim = 128, rows = 4 }
local prefill = { q_lens = { 70, 1, 9 }, kv_lens = { 300, 0, 5 }, q_heads = 4, kv_heads = 2, dim = 128 }
local mla = { q_lens = { 2, 1 }, kv_lens = { 200, 7 }, q_heads = 20, dim = 576 }

---@param shape table
---@param config table
---@param changes table?
---@return table
local function case(shape, config, changes)
  local description = common.merge(shape, changes)
  description.options = common.merge({ causal = true, scale = 0.05, config = config }, description.options)
  return description
end

local cases = {
  decode = case(decode, {}),
  decode_heads = case(decode, { teams = 8, heads = 2, splits = 3 }),
  decode_tree = case(decode, { splits = 40 }, { q_heads = 30 }),
  decode_fp8 = case(decode, {}, { dtype = "bf16", kv_dtype = "e4m3", dim = 72, page = 5 }),
  decode_mask = case(decode, {}, { q_lens = { 2, 1, 1 }, mask = 0.7, sinks = true, alibi = true }),
  device_update = case(decode, {}, { options = { device_updates = true } }),
  mma_prefill = case(prefill, { family = "mma", splits = 2 }, { form = "ragged" }),
  mma_mla = case(mla, { family = "mma", splits = 2 }),
  two_passes = case(prefill, {}, { kv_lens = { 300, 200, 5 }, options = { batch_invariant = true } }),
  wgmma_ragged = case(prefill, { family = "wgmma" }, { form = "ragged", dim = 64, options = { sms = 2 } }),
  wgmma_pages = case(prefill, { family = "wgmma", splits = 2 }, { options = { sms = 2 } }),
  wgmma_rows = case(prefill, { family = "wgmma" }, { page = 1, options = { sms = 2 } }),
  wgmma_mla = case(mla, { family = "wgmma", splits = 2 }, { options = { sms = 2 } }),
}

if #arg == 0 then
  for name in pairs(cases) do
    print(name)
  end
end
for _, name in ipairs(arg) do
  local description = assert(cases[name], "there is no case named " .. name)
  local problem = problems.build({ device = fi.device() }, description)
  local plan = problem:plan()
  if description.options.device_updates then plan:update(problem:device_tables(), { on_device = true }) end
  problem.options.device_updates = nil -- the reference takes the rest
  verify.by_reference(problem, problem:run_plan(plan))
end
