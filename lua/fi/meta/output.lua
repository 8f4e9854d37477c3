---@meta
-- Tables and plots, which annotate themselves.
-- luacheck: no unused (nothing reads a declaration)

---@class fi
local fi = {}

fi.table = require "fi.table"
fi.plot = require "fi.plot"
