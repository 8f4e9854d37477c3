-- What the checks of tuning share.
local inputs = require "bench.inputs"
local workload = require "bench.workload"

local common = {}

---@param row table as in bench/workloads.json
---@return bench.Workload work
---@return table options of its plan
---@return bench.Set[] sets
function common.problem(row)
  local work = workload.parse(row)
  return work, inputs.options(work, inputs.tables(work)), inputs.sets(work)
end

---Puts `addition` on the line after the only one that holds `marker`.
---@param path string
---@param marker string
---@param addition string
function common.edit(path, marker, addition)
  local input <close> = assert(io.open(path))
  local source = input:read "a"
  local _, last = source:find(marker, 1, true)
  assert(last and not source:find(marker, last, true), ("%s must hold '%s' once"):format(path, marker))
  local line_end = assert(source:find("\n", last, true))
  local output <close> = assert(io.open(path, "w"))
  assert(output:write(source:sub(1, line_end), addition, "\n", source:sub(line_end + 1)))
end

---@param holds boolean
---@param claim string
---@return boolean holds
function common.verdict(holds, claim)
  print(("%s: %s"):format(holds and "met" or "MISSED", claim))
  return holds
end

return common
