---@meta
-- The page allocator, which annotates itself.
-- luacheck: no unused (only editors read this)

---@class fi
local fi = {}

fi.pages = require "fi.pages"
