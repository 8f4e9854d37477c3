-- Times the model example's own loop by the host's clock, with sampling and reading the tokens back.
local Batch = require "llama.batch"
local fi = require "fi"

---@param model llama.Model
---@param prompts integer[][]
---@param skipped integer tokens that arrive before the clock starts
---@param timed integer
---@return number seconds for each step
return function(model, prompts, skipped, timed)
  local arrivals = {}
  Batch.new(model, prompts, { tokens = skipped + timed, stops = {} }):generate(function(row)
    if row == 1 then table.insert(arrivals, fi.now()) end
  end)
  return (arrivals[#arrivals] - arrivals[skipped]) / timed
end
