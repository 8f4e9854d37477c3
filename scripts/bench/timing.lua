-- Times launches as the peers were timed. One graph of about 2 ms visits every input set. It is replayed 17 times,
-- 20 ms apart, which keeps the card below its power limit; the figure is the median of the last 15.
local fi = require "fi"

local timing = {}

local GRAPH_MS, PAUSE_SECONDS = 2, 0.02
local REPLAYS, DISCARDED = 17, 2
-- The GPU spins while the host queues the events and the graph, so that the host's time is not measured.
local SPIN_MS = 0.5

---@param values number[]
---@return number
function timing.median(values)
  local sorted = table.move(values, 1, #values, 1, {})
  table.sort(sorted)
  return (sorted[(#sorted + 1) // 2] + sorted[#sorted // 2 + 1]) / 2
end

local function pause()
  local finish = fi.now() + PAUSE_SECONDS
  repeat
  until fi.now() >= finish
end

---@param stream fi.Stream
---@param graph fi.Graph
---@return number milliseconds
local function replay(stream, graph)
  stream:sleep(SPIN_MS)
  local start = stream:record()
  graph:replay { stream = stream }
  return start:elapsed(stream:record())
end

---@generic Set
---@param stream fi.Stream
---@param sets Set[]
---@param launch fun(set: Set) queues the work on the current stream; its kernels must be compiled already
---@return number microseconds for each launch
function timing.measure(stream, sets, launch)
  local function capture(rounds)
    local graph
    fi.on(stream, function()
      graph = fi.capture(function()
        for i = 0, rounds * #sets - 1 do
          launch(sets[i % #sets + 1])
        end
      end)
    end)
    return graph
  end

  local graph = capture(1)
  replay(stream, graph) -- a graph's first replay also uploads it
  local rounds = math.max(1, math.floor(GRAPH_MS / math.max(replay(stream, graph), 1e-3) + 0.5))
  if rounds > 1 then graph = capture(rounds) end

  local times = {}
  for i = 1, REPLAYS do
    if i > 1 then pause() end
    local milliseconds = replay(stream, graph)
    if i > DISCARDED then table.insert(times, milliseconds) end
  end
  return timing.median(times) * 1e3 / (rounds * #sets)
end

return timing
