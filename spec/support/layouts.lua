-- Tensors that hold the same values in different ways, for ops that take any strides.
local fi = require "fi"

local layouts = {}

local function empty_like(tensor, shape) return fi.empty(shape, tensor.dtype, { device = tensor.device }) end

-- Each gives a view with the shape [rows, columns], and whatever values.
local VIEWS = {
  { "dense", function(like, rows, columns) return empty_like(like, { rows, columns }) end },
  { "padded", function(like, rows, columns) return empty_like(like, { rows, columns + 16 }):narrow(2, 1, columns) end },
  {
    "off alignment",
    function(like, rows, columns)
      return empty_like(like, { rows * columns + 1 }):narrow(1, 2, rows * columns):view { rows, columns }
    end,
  },
  { "transposed", function(like, rows, columns) return empty_like(like, { columns, rows }):transpose(1, 2) end },
  { "every other", function(like, rows, columns) return empty_like(like, { rows, columns, 2 }):select(3, 2) end },
}

-- Iterates over names and copies of a matrix.
function layouts.of(matrix)
  local i = 0
  return function()
    i = i + 1
    if VIEWS[i] then return VIEWS[i][1], VIEWS[i][2](matrix, table.unpack(matrix.shape)):copy(matrix) end
  end
end

return layouts
