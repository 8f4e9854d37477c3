-- A bounded cache of plans and the tensors that go with them, which drops the least recently used.
-- Dropping is safe at any time: queued work and graphs keep the memory that they use.
local plan_cache = {}

local MOST_ENTRIES, MOST_BYTES = 64, 256 << 20

---@class fi.CacheEntry
---@field owned (fi.Plan|fi.Tensor)[] freed with the entry
---@field bytes integer
---@field used? integer

---@type table<string, fi.CacheEntry>
local entries = {}
local count, bytes, clock = 0, 0, 0

local function drop_oldest()
  local oldest
  for key, entry in pairs(entries) do
    if not oldest or entry.used < entries[oldest].used then oldest = key end
  end
  local entry = entries[oldest]
  entries[oldest], count, bytes = nil, count - 1, bytes - entry.bytes
  for _, handle in ipairs(entry.owned) do
    handle:free()
  end
end

---@param key string
---@return fi.CacheEntry?
function plan_cache.find(key)
  local entry = entries[key]
  if not entry then return nil end
  clock = clock + 1
  entry.used = clock
  return entry
end

---The entry of `key`, which `make(...)` gives if there is none. It is valid until the next call.
---@generic Entry: fi.CacheEntry
---@param key string
---@param make fun(...): Entry
---@param ... any
---@return Entry
function plan_cache.get(key, make, ...)
  if not entries[key] then
    local entry = make(...)
    while count >= MOST_ENTRIES or (count > 0 and bytes + entry.bytes > MOST_BYTES) do
      drop_oldest()
    end
    entries[key], count, bytes = entry, count + 1, bytes + entry.bytes
  end
  return assert(plan_cache.find(key))
end

return plan_cache
