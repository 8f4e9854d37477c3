---@meta
-- Matrix products.
-- luacheck: no unused (declarations have no bodies)

---@class fi
local fi = {}

---@class fi.MatmulOptions: fi.OutOptions, fi.LaunchOptions
---@field transpose_b? boolean b is [n, k], as weights are stored
---@field bias? fi.Tensor [n], of a's dtype or the result's
---@field out_dtype? fi.Dtype a's or f32; the default is out's, else a's

---The product of two matrices, with sums in f32. On a GPU it is by cuBLASLt, which the first call opens.
---
---    local x, weight = fi.randn({ 4, 64 }, "bf16"), fi.randn({ 256, 64 }, "bf16")
---    local y = fi.matmul(x, weight, { transpose_b = true })
---@param a fi.Tensor [m, k], f16, bf16 or f32
---@param b fi.Tensor [k, n], of a's dtype
---@param options? fi.MatmulOptions
---@return fi.Tensor out [m, n]
function fi.matmul(a, b, options) end

return fi
