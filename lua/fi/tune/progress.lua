-- One line on stderr that shows how far a sweep is. Closing it clears the line.
local Timing = require "fi.bench.timing"
local fi = require "fi"

---@class fi.tune.Progress
---@field shown boolean
---@field began number
---@field drawn number when it last was
---@field width integer of the line
local Progress = {}
Progress.__index = Progress

local INTERVAL = 0.1

---@param shown boolean
---@return fi.tune.Progress
function Progress.new(shown) return setmetatable({ shown = shown, began = fi.now(), drawn = 0, width = 0 }, Progress) end

---@param seconds number
---@return string
local function clock(seconds) return ("%d:%02d"):format(math.ceil(seconds) // 60, math.ceil(seconds) % 60) end

---@param done integer
---@param left integer
---@param best_us number?
function Progress:update(done, left, best_us)
  local now = fi.now()
  if not self.shown or now - self.drawn < INTERVAL then return end
  local spent = now - self.began
  local line = ("tuning: %d of %d in %s"):format(done, done + left, clock(spent))
    .. (done > 0 and (", about %s left"):format(clock(spent / done * left)) or ", compiling")
    .. (best_us and ", best " .. Timing.duration(best_us) or "")
  io.stderr:write("\r", line, (" "):rep(self.width - #line))
  self.drawn, self.width = now, #line
end

function Progress:__close()
  if self.width > 0 then io.stderr:write("\r", (" "):rep(self.width + #"^C"), "\r") end
end

return Progress
