-- Checks of a tensor's elements that rely on no op but reading it.
local assert = require "luassert"

local values = {}

local function append(list, nested)
  if type(nested) ~= "table" then
    list[#list + 1] = nested
    return list
  end
  for _, inner in ipairs(nested) do
    append(list, inner)
  end
  return list
end

-- The elements in row-major order.
function values.flat(tensor) return append({}, tensor:totable()) end

local function is_near(want, got, rtol, atol)
  if want ~= want then return got ~= got end
  return got == want or math.abs(want) < math.huge and math.abs(got - want) <= atol + rtol * math.abs(want)
end

-- `want` is a flat list, or one number for every element. NaN is right only where it is wanted.
function values.check_near(want, tensor, rtol, atol)
  local got, is_list = values.flat(tensor), type(want) == "table"
  assert.equal(is_list and #want or #got, #got)
  for i, value in ipairs(got) do
    local wanted = is_list and want[i] or want
    if not is_near(wanted, value, rtol, atol) then
      error(("element %d is %.17g, not %.17g"):format(i, value, wanted), 2)
    end
  end
end

return values
