-- The terminal: its size, its colours, and a canvas of braille dots.
local screen = {}

---@class fi.plot.Screen
---@field width integer
---@field height integer
---@field color boolean

---Lua has no call for either question, so the shell is asked.
---@return fi.plot.Screen
function screen.detect()
  local on_terminal, rows, columns = os.execute "test -t 1" == true, nil, nil
  if on_terminal then
    local pipe <close> = io.popen "stty size 2>/dev/null </dev/tty"
    rows, columns = (pipe and pipe:read "a" or ""):match "^([1-9]%d*) ([1-9]%d*)"
  end
  local function size(measured, variable, default)
    return math.tointeger(tonumber(measured or os.getenv(variable) or "")) or default
  end
  return {
    width = math.min(math.max(size(columns, "COLUMNS", 80) - 1, 30), 140),
    height = math.min(math.max(size(rows, "LINES", 24) - 2, 10), 30),
    color = on_terminal and not os.getenv "NO_COLOR" and os.getenv "TERM" ~= "dumb",
  }
end

---The nearest in the cube of 216 colours, which more terminals have than true colour.
---@param rgb integer
---@return integer
local function color_code(rgb)
  local code = 0
  for shift = 16, 0, -8 do
    local level = rgb >> shift & 0xFF
    code = code * 6 + (level < 48 and 0 or math.max((level - 35) // 40, 1))
  end
  return 16 + code
end

---@param on fi.plot.Screen
---@param clean string
---@param rgb? integer
---@param ground? integer
---@return string
function screen.paint(on, clean, rgb, ground)
  if not (on.color and rgb) or clean == "" then return clean end
  return ("\27[38;5;%d%sm%s\27[0m"):format(color_code(rgb), ground and ";48;5;" .. color_code(ground) or "", clean)
end

---Cells of 2 by 4 dots. Positions are fractions, from the bottom left.
---@class fi.plot.Canvas
---@field columns integer
---@field rows integer
---@field cells table<integer, { dots: integer, mark: string?, rgb: integer? }>
local Canvas = {}
Canvas.__index = Canvas

local BRAILLE = 0x2800
local DOTS = { [0] = 0x01, 0x08, 0x02, 0x10, 0x04, 0x20, 0x40, 0x80 } -- by rows, from the top left

---@param columns integer
---@param rows integer
---@return fi.plot.Canvas
function screen.canvas(columns, rows) return setmetatable({ columns = columns, rows = rows, cells = {} }, Canvas) end

---@param x number
---@param y number
---@return integer column from 1
---@return integer row from 1, at the top
---@return integer dot
function Canvas:locate(x, y)
  local across = math.floor(x * (self.columns * 2 - 1) + 0.5)
  local down = math.floor((1 - y) * (self.rows * 4 - 1) + 0.5)
  return across // 2 + 1, down // 4 + 1, DOTS[down % 4 * 2 + across % 2]
end

---@param x number
---@param y number
---@return { dots: integer, mark: string?, rgb: integer? } cell
---@return integer dot
function Canvas:cell(x, y)
  local column, row, dot = self:locate(x, y)
  local index = (row - 1) * self.columns + column
  self.cells[index] = self.cells[index] or { dots = 0 }
  return self.cells[index], dot
end

---@param x1 number
---@param y1 number
---@param x2 number
---@param y2 number
---@param rgb? integer
function Canvas:line(x1, y1, x2, y2, rgb)
  local steps = math.ceil(math.max(math.abs(x2 - x1) * self.columns * 2, math.abs(y2 - y1) * self.rows * 4, 1))
  for step = 0, steps do
    local cell, dot = self:cell(x1 + (x2 - x1) * step / steps, y1 + (y2 - y1) * step / steps)
    cell.dots, cell.rgb = cell.dots | dot, rgb
  end
end

---@param row integer
---@param on fi.plot.Screen
---@return string
function Canvas:row(row, on)
  local parts = {}
  for column = 1, self.columns do
    local cell = self.cells[(row - 1) * self.columns + column]
    parts[column] = cell and screen.paint(on, cell.mark or utf8.char(BRAILLE + cell.dots), cell.rgb) or " "
  end
  return table.concat(parts)
end

return screen
