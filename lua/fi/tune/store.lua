-- A search's part of the tuning file: the trials that it may take from there, and which of its own replace them.
--
-- Until the search ends, its times carry its stamp in place of a reason. Only such times are ever resumed.
local Timer = require "fi.bench.timer"
local call = require "fi.internal.call"
local fi = require "fi"
local native = require "fi.native"
local text = require "fi.internal.text"
local tuning = require "fi.native.tuning"

---@class fi.tune.Store
---@field file? string
---@field key fi.TuningKey
---@field stamp fi.tune.Stamp
---@field ranked fi.Trial[] what the file had at the start, the best first
---@field saved table<string, fi.Trial> the same by name
---@field seen_ns table<string, integer> the file's times, as this search last read or wrote them
---@field outdated table<string, fi.Trial> those with times that are not this search's
---@field pending table<string, table> changes that are not yet written
---@field held table<string, table> failures that wait for the script to be trusted
---@field is_trusted? boolean a candidate has worked, so the script does
---@field due_at number
local Store = {}
Store.__index = Store

local UNFINISHED, FAULT_STAMP = "of the unfinished search ", " (search %s)"
local OUTDATED = "it was timed before the latest search"
local MOST_AT_ONCE = 50000 -- trials are passed on Lua's stack
-- A save rewrites the whole file. Past this size, saves are spaced so that they take a tenth of the time.
local LARGE_BYTES, SAVES_APART = 256 << 10, 10

---@param job fi.tune.Job
---@return fi.tune.Store
function Store.open(job)
  local self = { file = job.file, key = job.key, stamp = job.stamp, due_at = -math.huge }
  self.saved, self.seen_ns, self.outdated, self.pending, self.held = {}, {}, {}, {}, {}
  self.ranked = job.file and tuning.read(job.file, job.key) or {}
  for _, trial in ipairs(self.ranked) do
    self.saved[trial.name], self.seen_ns[trial.name] = trial, trial.ns
    if trial.ns and trial.reason ~= OUTDATED then self.outdated[trial.name] = trial end
  end
  return setmetatable(self, Store)
end

---What a stopped run of this search timed, or a fault of the same code. What was wrong or failed gets another chance.
---@param name string
---@return fi.Trial?
function Store:resume(name)
  local saved = self.saved[name] or {}
  if saved.outcome == "faulted" then
    local reason, code = (saved.reason or ""):match "^(.-) ?%(search (%x+)%)$"
    if code and code ~= self.stamp.code then return nil end
    reason = "in an earlier search: " .. (reason or saved.reason or "a fault")
    return { name = name, outcome = "faulted", reason = reason, resumed = true }
  end
  if not saved.ns or saved.reason ~= UNFINISHED .. self.stamp.whole then return nil end
  self:spare(name)
  return { name = name, outcome = saved.outcome, ns = saved.ns, resumed = true }
end

---Keeps a row of the file as it is, since the search will come to it.
---@param name string
function Store:spare(name) self.outdated[name] = nil end

---Takes back a time that `resume` gave.
---@param name string
function Store:revoke(name)
  self.outdated[name] = self.saved[name]
  self:retire()
end

---@param write fun(path: string, key: fi.TuningKey, ...: table)
---@param changes table[]
function Store:write(write, changes)
  for first = 1, #changes, MOST_AT_ONCE do
    write(self.file, self.key, table.unpack(changes, first, math.min(first + MOST_AT_ONCE - 1, #changes)))
  end
end

---What this search has checked replaces anything. Its other changes yield to a time that another process has saved.
function Store:flush()
  if not next(self.pending) then return end
  local began, checked, yielding = fi.now(), {}, {}
  for name, change in pairs(self.pending) do
    change.seen_ns = self.seen_ns[name]
    table.insert(change.yields and yielding or checked, change)
  end
  self:write(tuning.save, checked)
  self:write(tuning.amend, yielding)
  for name, change in pairs(self.pending) do
    self.seen_ns[name] = change.ns
  end
  self.pending = {} -- only now, so that closing repeats a flush that Ctrl-C cut short
  local stream <close> = io.open(self.file)
  local is_large = stream and stream:seek "end" > LARGE_BYTES
  self.due_at = is_large and began + SAVES_APART * (fi.now() - began) or began
end

function Store:flush_if_due()
  if fi.now() >= self.due_at then self:flush() end
end

---@param cause any the error that ends the search, which a second one must not hide
function Store:__close(cause)
  if cause == nil then return self:flush() end
  local saved, why = pcall(self.flush, self)
  if not saved and why ~= cause then io.stderr:write("fi: the last results are not kept: ", tostring(why), "\n") end
end

---Older rows keep their times, but can no longer win. That waits for the first verdict on a candidate, so that a
---mistake in the script changes nothing.
function Store:retire()
  for name, trial in pairs(self.outdated) do
    self.pending[name] = { name = name, outcome = "slow", ns = trial.ns, reason = OUTDATED, yields = true }
  end
  self.outdated = {}
end

---An error may be the script's and not the kernel's, so it replaces a time or a fault only once a candidate has worked.
---@param trial fi.Trial
function Store:note(trial)
  local name, saved = trial.name, self.saved[trial.name] or {}
  local change = { name = name, outcome = trial.outcome, ns = trial.ns, reason = trial.reason }
  if trial.ns or trial.outcome == "wrong" then self:retire() end
  if trial.ns then
    change.reason, self.is_trusted = UNFINISHED .. self.stamp.whole, true
    for other, failure in pairs(self.held) do
      self.pending[other], self.held[other] = failure, nil
    end
  elseif trial.outcome == "faulted" then
    change.reason = trial.reason .. FAULT_STAMP:format(self.stamp.code)
  end
  change.yields = trial.outcome == "failed"
  if change.yields and not self.is_trusted and (saved.ns or saved.outcome == "faulted") then
    self.held[name] = change
  else
    self.pending[name], self.held[name], self.outdated[name] = change, nil, nil
  end
end

---@param ... fi.Trial
function Store:save(...)
  if not self.file then return end
  for _, trial in ipairs { ... } do
    self:note(trial)
  end
  self:flush_if_due()
end

---Takes the stamp off, so that the next search measures all again.
---@param trials fi.Trial[]
function Store:finish(trials)
  if not self.file then return end
  for _, trial in ipairs(trials) do
    if trial.ns then self.pending[trial.name] = { name = trial.name, outcome = trial.outcome, ns = trial.ns } end
  end
end

-- A stamp is a digest of what a search launches. The key is what a later lookup can name, but a time also depends on
-- the exact lengths and on whatever `prepare` does. So a function counts with its code, upvalues and named globals.

---@class fi.tune.Stamp
---@field code string of the functions, and the tensors' layouts
---@field whole string of those, and all other values

---@class fi.tune.Walk
---@field code integer
---@field values integer
---@field seen table<any, boolean>
---@field reads_tables? boolean the entries of tensors that are not of floats count too
local Walk = {}
Walk.__index = Walk

local DEEPEST, MOST_ENTRIES = 32, 1 << 20
local KEY_TYPES = { string = true, number = true, boolean = true }
local debug = package.loaded.debug -- which a host may leave out

---FNV-1a by words, with a shift that brings the high bits down.
---@param part "code"|"values"
---@param bytes string
function Walk:add(part, bytes)
  local digest, padded = self[part] ~ #bytes, bytes .. ("\0"):rep(8)
  for at = 1, #bytes + 1, 8 do
    digest = (digest ~ string.unpack("<i8", padded, at)) * 0x100000001b3
    digest = digest ~ digest >> 29
  end
  self[part] = digest
end

---Makes the stamp unique, since what cannot be read may have changed.
function Walk:give_up() self:add("values", text.exact(fi.now())) end

---@param tensor fi.Tensor
function Walk:tensor(tensor)
  local layout = "%s %s %s"
  self:add("code", layout:format(tensor.dtype, table.concat(tensor.shape, ","), table.concat(tensor.strides, ",")))
  if self.reads_tables and native.dtypes[tensor.dtype].kind ~= "float" then
    self:add("values", native.get_bytes(tensor))
  end
end

---@param record table
---@param depth integer
---@param code? string keeps only the names that occur in it
function Walk:fields(record, depth, code)
  local keys = {}
  for key in next, record do
    if KEY_TYPES[type(key)] and (not code or code:find(tostring(key), 1, true)) then keys[#keys + 1] = key end
  end
  if #keys > MOST_ENTRIES then return self:give_up() end
  table.sort(keys, text.before)
  for _, key in ipairs(keys) do
    self:value(key, depth)
    self:value(rawget(record, key), depth)
  end
end

---@param fn function
---@param depth integer
function Walk:closure(fn, depth)
  local is_lua, code = pcall(string.dump, fn, true)
  if not is_lua then return end
  self:add("code", code)
  if not debug then return self:give_up() end
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    if name == "_ENV" and type(value) == "table" then
      self:fields(value, depth, code)
    else
      self:value(value, depth)
    end
  end
end

---@param value any
---@param depth integer
function Walk:value(value, depth)
  local kind = type(value)
  self:add("values", kind == "number" and text.exact(value) or KEY_TYPES[kind] and tostring(value) or kind)
  if KEY_TYPES[kind] or value == nil or self.seen[value] then return end
  if depth == DEEPEST then return self:give_up() end
  self.seen[value] = true
  if kind == "function" then
    self:closure(value, depth + 1)
  elseif kind == "table" then
    local unpack = rawget(debug.getmetatable(value) or {}, "__unpack") -- the page ids of fi.pages
    self:fields(unpack and unpack() or value, depth + 1)
    self:value(getmetatable(value), depth + 1)
  elseif call.is_a(value, "tensor") then
    local ok, failure = pcall(self.tensor, self, value) -- it may have been freed
    if not ok and Timer.is_interruption(failure) then error(failure, 0) end
  end
end

---@param subject table all that decides the work
---@param reads_tables? boolean
---@return fi.tune.Stamp
function Store.stamp_of(subject, reads_tables)
  local seen = { [_G] = true, [package] = true }
  for name, module in pairs(package.loaded) do -- our own, which fill up as they are used
    if type(name) == "string" and (name .. "."):find "^fi%." then seen[module] = true end
  end
  local walk = setmetatable({ code = 0, values = 0, seen = seen, reads_tables = reads_tables }, Walk)
  walk:value(subject, 0)
  return { code = ("%012x"):format(walk.code >> 16), whole = ("%012x"):format((walk.code ~ walk.values) >> 16) }
end

return Store
