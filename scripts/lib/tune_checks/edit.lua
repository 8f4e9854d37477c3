-- The time from an edit of an attention kernel to its new time.
local common = require "tune_checks.common"
local fi = require "fi"

local GOAL_SECONDS = 5
local ROWS = {
  { name = "decode", q_heads = 32, kv_heads = 8, head_dim = 128, requests = { { 32, 1, 4096 } }, page_size = 16 },
  { name = "prefill", q_heads = 32, kv_heads = 8, head_dim = 128, requests = { { 1, 4096, 4096 } }, causal = true },
}

---@param row table
---@param path string
---@return boolean met
local function check(row, path)
  local work, options, sets = common.problem(row)
  local q, k, v = sets[1].q, sets[1].k, sets[1].v
  local results = { out = sets[1].out, lse = sets[1].lse }
  local function time()
    local plan = fi.plan(q, k, v, options)
    return fi.bench(function() plan:run(q, k, v, results) end, { bytes = work.bytes, flops = work.flops })
  end

  print(row.name .. " before:", time())
  local began, before = fi.now(), fi.jit_counts().compiled
  common.edit(path, "DEVICE float exp2_approx(float x) {", "  x = fminf(x, 126.0f);")
  print(row.name .. " after: ", time())
  local seconds, compiled = fi.now() - began, fi.jit_counts().compiled - before
  local claim = "the new time of %s came %.1f s after the edit, with %d compiles; the goal is %d"
  return common.verdict(
    seconds < GOAL_SECONDS and compiled > 0,
    claim:format(row.name, seconds, compiled, GOAL_SECONDS)
  )
end

---@param arguments { scratch: string }
---@return boolean met
return function(arguments)
  local met = true
  for _, row in ipairs(ROWS) do
    met = check(row, arguments.scratch .. "/kernels/ptx/base.cuh") and met
  end
  return met
end
