---@meta
-- Timing and tuning.
-- luacheck: no unused (declarations have no bodies)

---@class fi
local fi = {}

---@class fi.Plan
local Plan = {}

fi.bench = require "fi.bench"
fi.compare = require "fi.compare"
fi.limits = require "fi.limits"
fi.tune = require "fi.tune"

---Makes plans that have no `config`, and are not batch_invariant, take their problem's winner from a file of tuning
---results. It holds for the whole process, in place of FIRT_TUNING.
---@param path string|false false stops it
function fi.use_tuning(path) end

---The kernels that were chosen: their tiles, splits and balance over the SMs, and why.
---@return string
function Plan:explain() end

---The configs that the plan's problem takes: each tiling that fits the device, and then each number of splits and heads
---for its own tiling. The CPU has none.
---@return fi.Config[]
function Plan:configs() end
