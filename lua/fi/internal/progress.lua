-- One line on stderr that shows how much of a large file has been moved, if stderr is a terminal. Closing it clears it.
local on_terminal = require("fi.native.tuning").on_terminal

---@class fi.file.Progress
---@field verb string
---@field total integer bytes
---@field done integer
---@field shown boolean
---@field line string what the terminal shows
local Progress = {}
Progress.__index = Progress

local LARGE = 64 << 20

---@param verb string
---@param total integer bytes
---@return fi.file.Progress
function Progress.new(verb, total)
  local shown = total >= LARGE and on_terminal()
  return setmetatable({ verb = verb, total = total, done = 0, shown = shown, line = "" }, Progress)
end

---@param bytes integer
function Progress:add(bytes)
  if not self.shown then return end
  self.done = self.done + bytes
  local line = ("%s %d MiB: %d%%"):format(self.verb, self.total >> 20, self.done * 100 // self.total)
  if line ~= self.line then io.stderr:write("\r", line) end
  self.line = line
end

function Progress:__close()
  if self.line ~= "" then io.stderr:write("\r", (" "):rep(#self.line + #"^C"), "\r") end
end

return Progress
