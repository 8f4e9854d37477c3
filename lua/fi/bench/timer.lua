-- Takes samples of the time of queued work, and sums them up.
local call = require "fi.internal.call"
local fi = require "fi"
local probes = require "fi.bench.probes"
local text = require "fi.internal.text"
local tuning = require "fi.native.tuning"

---@class fi.Timer
---@field times number[] microseconds for one call, of each sample
---@field settings fi.BenchOptions
---@field stream fi.Stream
---@field cache "cold"|"warm"
---@field flush? fun()
---@field queue fun() one sample's work
---@field calls integer in one sample
---@field spin_ms number
---@field uses_cpu? boolean some of the work is the CPU's
local Timer = {}
Timer.__index = Timer

-- The GPU spins while the host queues the events and the work, so that the host's time is not measured.
local SPIN_MS, LONGEST_SPIN_MS = 0.5, 20
local MOST_PLAIN_CALLS = 200 -- in one sample; the driver's queue holds only so many launches
local WARMUP_SECONDS = 0.025
local LEAST_SAMPLES, ENOUGH_SAMPLES = 3, 10

local kinds = call.kinds
local COUNT = call.integer(1, 1 << 30)
local POSITIVE = { "a positive number", function(value) return text.is_finite(value) and value > 0 end }
Timer.NOT_NEGATIVE = { "a number of 0 or more", function(value) return value == 0 or POSITIVE[2](value) end }

---@type table<string, fi.call.Kind>
Timer.OPTIONS = {
  bytes = POSITIVE,
  flops = POSITIVE,
  cache = { "'cold' or 'warm'", function(value) return value == "cold" or value == "warm" end },
  sets = { "a list that is not empty", function(value) return type(value) == "table" and value[1] ~= nil end },
  graph = kinds.boolean,
  prime = kinds.boolean,
  warmup = call.integer(0, 1 << 30),
  samples = COUNT,
  noise = POSITIVE,
  seconds = POSITIVE,
  sample_ms = POSITIVE,
  pause_ms = Timer.NOT_NEGATIVE,
  device = kinds.string,
  stream = { "a stream", function(value) return call.is_a(value, "stream") end },
}

---@param failure any what pcall caught
---@return boolean
function Timer.is_interruption(failure) return tostring(failure):match("[^\n]*"):find "interrupted!?$" ~= nil end

-- Statistics

---@param values number[]
---@return number low the first quartile
---@return number median
---@return number high the third
function Timer.quartiles(values)
  local sorted = table.move(values, 1, #values, 1, {})
  table.sort(sorted)
  local function at(share)
    local place = 1 + share * (#sorted - 1)
    local below, above = sorted[math.floor(place)], sorted[math.ceil(place)]
    return below + (above - below) * (place % 1)
  end
  return at(0.25), at(0.5), at(0.75)
end

---The standard error comes from the quartiles, as for a normal distribution, so that outliers do not move it.
---@param values number[]
---@return number median
---@return number standard_error
function Timer.median(values)
  local low, median, high = Timer.quartiles(values)
  return median, 0.93 * (high - low) / math.sqrt(#values)
end

-- Streams

---@param settings fi.BenchOptions checked
---@return fi.Stream stream whose events time the work
function Timer.stream_of(settings)
  local stream, device = settings.stream, settings.device
  if stream and device and fi.current_stream(device).device ~= stream.device then
    call.refuse("stream is on %s, but device is %s; give one of them", stream.device, call.describe(device))
  end
  return stream or fi.current_stream(device)
end

---Calls `fn`, and puts its work, on whichever streams, between the earlier and the later work of `stream`.
---@param stream fi.Stream
---@param fn fun()
---@return boolean uses_cpu
function Timer.enclose(stream, fn)
  local start <close> = stream:record()
  local devices, own = { tuning.enclose(stream, start, fn) }, stream.device
  local is_astray = devices[1] and own ~= "cpu" -- the host's clock can time any device
  for _, device in ipairs(devices) do
    is_astray = is_astray and device ~= own
  end
  if is_astray then
    call.refuse('the work is on %s, but is timed on %s; give device = "%s"', devices[#devices], own, devices[#devices])
  end
  return devices[1] == "cpu"
end

-- Sampling

local RESUME_SYNC = setmetatable({}, { __close = function() fi.sync_launches(true) end })

---@param self fi.Timer
---@return number milliseconds
local function run(self)
  local stream, on_gpu = self.stream, self.stream.device ~= "cpu"
  local was_syncing <close> = fi.sync_launches() and RESUME_SYNC
  if was_syncing then fi.sync_launches(false) end -- so that the waits are not timed
  if on_gpu and not self.uses_cpu then stream:sleep(self.spin_ms) end
  if self.flush then self.flush() end
  if on_gpu and self.uses_cpu then stream:sync() end -- a busy GPU would hide the CPU's part
  local start <close> = stream:record()
  tuning.enclose(stream, start, self.queue)
  local finish <close> = stream:record()
  return math.max(start:elapsed(finish), 1e-6)
end

---@param queue fun()
---@return fun() replay
local function capture(queue)
  local captured, graph = pcall(fi.capture, queue)
  if captured then
    return function() graph:replay() end
  end
  if type(graph) ~= "string" or Timer.is_interruption(graph) then error(graph, 0) end
  error(graph .. "\nthis was while it was captured for timing; graph = false times plain launches", 0)
end

---With no set there is no argument, since a Python function would refuse a nil.
---@param fn fun(set: any)
---@param set any
local function call_on(fn, set)
  if set then return fn(set) end
  return fn()
end

---Makes a sample visit every set `rounds` times.
---@param self fi.Timer
---@param fn fun(set: any)
---@param sets any[]
---@param rounds integer
local function load_rounds(self, fn, sets, rounds)
  self.calls = rounds * #sets
  local function queue()
    for i = 0, self.calls - 1 do
      call_on(fn, sets[i % #sets + 1])
    end
  end
  local function enclosed() self.uses_cpu = Timer.enclose(self.stream, queue) end
  self.queue = self.settings.graph and capture(enclosed) or queue
  if not self.settings.graph and self.stream.device ~= "cpu" then
    local began = fi.now()
    enclosed()
    self.spin_ms = math.min(SPIN_MS + 1500 * (fi.now() - began), LONGEST_SPIN_MS)
  end
end

---@param self fi.Timer
---@param fn fun(set: any)
local function prepare(self, fn)
  local settings, on_gpu = self.settings, self.stream.device ~= "cpu"
  local sets = settings.sets or { false }
  self.cache = settings.cache or (on_gpu or settings.sets) and "cold" or "warm"
  if self.cache == "warm" then sets = { sets[1] } end
  if self.cache == "cold" and not settings.sets then self.flush = probes.flusher(self.stream.device) end
  if settings.graph == nil then settings.graph = on_gpu end
  if settings.prime ~= false then Timer.enclose(self.stream, function() call_on(fn, sets[1]) end) end

  load_rounds(self, fn, sets, 1)
  run(self) -- a graph's first replay also uploads it
  if self.flush then return end
  local rounds = math.floor((settings.sample_ms or 2) / math.max(run(self), 1e-3) + 0.5)
  if not settings.graph then rounds = math.min(rounds, MOST_PLAIN_CALLS // #sets) end
  if rounds > 1 then load_rounds(self, fn, sets, rounds) end
end

---@param fn fun(set: any)
---@param settings fi.BenchOptions checked
---@return fi.Timer
function Timer.new(fn, settings)
  local stream = Timer.stream_of(settings)
  local self = { times = {}, settings = setmetatable({}, { __index = settings }), stream = stream, spin_ms = SPIN_MS }
  fi.on(stream, prepare, setmetatable(self, Timer), fn)
  return self
end

---@return number microseconds for one call
function Timer:sample()
  local resume = fi.now() + (self.settings.pause_ms or 0) / 1e3
  repeat
  until fi.now() >= resume
  return fi.on(self.stream, run, self) * 1e3 / self.calls
end

---@param timers fi.Timer[]
---@param settings fi.BenchOptions
---@param seconds number spent so far
---@return boolean
local function has_enough(timers, settings, seconds)
  local count = #timers[1].times
  if settings.samples then return count >= settings.samples end
  if seconds >= (settings.seconds or 0.5) * #timers then return count >= LEAST_SAMPLES end
  if count < ENOUGH_SAMPLES then return false end
  for _, timer in ipairs(timers) do
    local median, standard_error = Timer.median(timer.times)
    if standard_error > (settings.noise or 0.002) * median then return false end
  end
  return true
end

---Samples the timers in turns, each turn starting one further on, so that drift and order favour none.
---@param timers fi.Timer[]
---@param settings fi.BenchOptions
function Timer.measure(timers, settings)
  local began, turns = fi.now(), 0
  while settings.warmup and turns < settings.warmup or not settings.warmup and fi.now() - began < WARMUP_SECONDS do
    for _, timer in ipairs(timers) do
      timer:sample()
    end
    turns = turns + 1
  end
  began = fi.now()
  repeat
    for i = 1, #timers do
      local timer = timers[(turns + i) % #timers + 1]
      table.insert(timer.times, timer:sample())
    end
    turns = turns + 1
  until has_enough(timers, settings, fi.now() - began)
end

return Timer
