---@meta
-- Tables and plots, which annotate themselves.

---@class fi
local fi = {}

fi.table = require "fi.table"
fi.plot = require "fi.plot"
