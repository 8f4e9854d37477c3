---@meta
-- Ranges on a profiler's timeline.
-- luacheck: no unused (declarations have no bodies)

---@class fi
local fi = {}

---A range that ends when it is closed.
---@class fi.Range

---Calls `fn` inside an NVTX range, and gives its results; errors pass through. With no `fn` it gives a range
---to keep in a `<close>` variable.
---@param name string
---@param fn? function
---@param ... any the arguments of `fn`
---@return any ...
function fi.range(name, fn, ...) end
