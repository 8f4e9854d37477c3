-- Arrays of i32 that are held as packed lists. The bindings copy those at once, where an ordinary array costs them a
-- visit to each entry. Such an array becomes an ordinary one when a script first uses it.
local native = require "fi.native"

local packed = {}

local FEWEST = 1024 -- entries that are worth keeping packed

---Fills `array`, which is empty, with the entries of all `parts`.
---@param array table
---@param parts fi.native.Packed[]
---@param count integer of entries in all
---@param on_row? fun(row: integer[], i: integer) makes each part a row of its own, and sees it when it is made
function packed.hold(array, parts, count, on_row)
  local own = getmetatable(array)
  local function unpack()
    setmetatable(array, own)
    for i, part in ipairs(parts) do
      local row = native.unpack(part, on_row and {} or array)
      if on_row then
        array[i] = row
        on_row(row, i)
      end
    end
    return array
  end
  if count < FEWEST then
    unpack()
    return
  end
  local metatable = {
    [on_row and "__packed_rows" or "__packed"] = parts,
    __unpack = unpack,
    __index = function(_, key) return unpack()[key] end,
    __newindex = function(_, key, value) unpack()[key] = value end,
    __len = function() return #unpack() end,
    __pairs = function() return pairs(unpack()) end,
  }
  for name, method in pairs(own or {}) do
    metatable[name] = method
  end
  setmetatable(array, metatable)
end

return packed
