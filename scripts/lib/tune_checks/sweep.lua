-- A cold sweep of 32 configs, one of which has a fault planted in its softmax.
local common = require "tune_checks.common"
local fi = require "fi"
local inputs = require "bench.inputs"

local GOAL_SECONDS, CONFIGS = 20, 32
-- Speculative decoding: 32 rows for each KV head leave a real choice of tiles.
local ROW = {
  name = "sweep",
  q_heads = 64,
  kv_heads = 8,
  head_dim = 128,
  requests = { { 16, 4, 4096 } },
  page_size = 16,
  causal = true,
}
local PLANTED = { family = "mma", tile_q = 16, tile_kv = 32, stages = 2, teams = 4, blocks = 1 }
local FAULT = "#if TILE_Q == 16 && TILE_KV == 32 && STAGES == 2 && TEAMS == 4\n  low *= 0.9f;\n#endif"

---@param config table
---@return boolean
local function is_planted(config)
  for name, value in pairs(PLANTED) do
    if config[name] ~= value then return false end
  end
  return true
end

---Configs that each need a kernel of their own. The planner's choice is timed beside them.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options table
---@return table[]
local function choose_configs(q, k, v, options)
  local mma, wgmma = {}, {}
  for _, config in ipairs(fi.plan(q, k, v, options):configs()) do
    if config.family then table.insert(config.family == "mma" and mma or wgmma, config) end
  end
  local configs = table.move(wgmma, 1, #wgmma, #mma + 1, mma)
  assert(#configs >= CONFIGS, "this card takes too few configs")
  return table.move(configs, 1, CONFIGS, 1, {})
end

---@param config table
---@return string
local function label(config)
  if not config.family then return "the planner's" end
  local tiles = ("%s %dx%d, %d stages"):format(config.family, config.tile_q, config.tile_kv, config.stages)
  return config.teams and ("%s, %d teams x %d"):format(tiles, config.teams, config.blocks) or tiles
end

---@param tuning fi.Tuning
---@param folder string
local function save(tuning, folder)
  local bars = {}
  for _, trial in ipairs(tuning.trials) do
    if trial.us then table.insert(bars, { config = label(trial.config), us = trial.us }) end
  end
  local title = "16 requests of 4 queries and 4,096 keys, on " .. fi.device_info().name
  fi.plot.bar(bars, { x = "config", y = "us", title = title }):save(folder .. "/sweep.svg")
  tuning:table():save(folder .. "/sweep.json")
end

---@param arguments { scratch: string, out: string }
---@return boolean met
return function(arguments)
  common.edit(arguments.scratch .. "/kernels/attention/common/softmax.cuh", "float high = exp2_approx(", FAULT)
  local work, options, sets = common.problem(ROW)
  local q, k, v = sets[1].q, sets[1].k, assert(sets[1].v)
  local began, before = fi.now(), fi.jit_counts().compiled
  local search = {
    space = choose_configs(q, k, v, options),
    bench = { sets = sets },
    file = arguments.out .. "/sweep.txt",
    fresh = true,
  }
  local tuning = fi.tune.attention(q, k, v, inputs.merge(options, search))
  local seconds, compiled = fi.now() - began, fi.jit_counts().compiled - before

  print(tuning)
  print(
    ("the best moves %.0f GB/s, of a measured limit of %.0f"):format(work.bytes / tuning.us / 1e3, fi.limits().gbps)
  )
  print(("the tensor cores' measured limit is %.0f TFLOP/s"):format(fi.limits().tflops))
  save(tuning, arguments.out)
  local caught, others = false, 0
  for _, trial in ipairs(tuning.trials) do
    caught = caught or is_planted(trial.config) and trial.outcome == "wrong"
    if not trial.us and not is_planted(trial.config) then others = others + 1 end
  end
  local claim = "%d configs, with %d compiles, took %.1f s; the goal is %d"
  local quick = common.verdict(seconds < GOAL_SECONDS, claim:format(CONFIGS, compiled, seconds, GOAL_SECONDS))
  return common.verdict(caught and others == 0, "the planted config is rejected, and no other") and quick
end
