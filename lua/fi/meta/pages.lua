---@meta
-- The page allocator, which annotates itself.

---@class fi
local fi = {}

fi.pages = require "fi.pages"
