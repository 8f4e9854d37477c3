local fi = require "fi"

---An i32 table on the default device.
---@param count integer
---@param entry fun(i: integer): integer from 0
---@return fi.Tensor
return function(count, entry)
  local list = {}
  for i = 1, count do
    list[i] = entry(i - 1)
  end
  return fi.tensor(list, "i32")
end
