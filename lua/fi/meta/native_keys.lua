---@meta fi.native.keys
-- What the bindings give to caches of plans. This module is no part of the API.
-- luacheck: no unused (declarations have no bodies)

local keys = {}

---A string that stands for the arguments, the current stream of q's device, and that stream's open capture.
---A tensor counts by its device, dtype, shape and strides.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options table of tensors, numbers and booleans; one that was filled in another order may give another key
---@return string
function keys.of(q, k, v, options) end

return keys
