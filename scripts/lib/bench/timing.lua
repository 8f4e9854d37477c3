-- Times launches as the peers were timed. One graph of about 2 ms visits every input set. It is replayed 17 times,
-- 20 ms apart, which keeps the card below its power limit; the figure is the median of the last 15.
local Timer = require "fi.bench.timer"
local fi = require "fi"

local timing = {}

---@param values number[]
---@return number
function timing.median(values) return (Timer.median(values)) end

---@generic Set
---@param stream fi.Stream
---@param sets Set[]
---@param launch fun(set: Set) queues the work on the current stream; its kernels must be compiled already
---@param sustained boolean? replay with no pause, and first long enough for the card to meet its power limit
---@return number microseconds for each launch
function timing.measure(stream, sets, launch, sustained)
  local method = {
    stream = stream,
    sets = sets,
    graph = true,
    prime = false,
    sample_ms = 2,
    warmup = sustained and 600 or 2,
    samples = sustained and 200 or 15,
    pause_ms = sustained and 0 or 20,
  }
  return fi.bench(launch, method).us
end

return timing
