-- Block selection in the manner of Quest (Tang et al., 2024), for an ordinary GQA model. The range of each channel in a
-- block of keys bounds the block's scores, and each KV head attends to the blocks with the highest bounds.
--
-- usage: fi block_selection.lua [PLOT.svg]
local fi = require "fi"

local QUERIES, KV_HEADS, GROUP, DIM, BLOCKS, BLOCK = 4, 2, 4, 64, 256, 16

-- The keys are made up: those of a block lie around a topic, as neighbours in a text do.
local topics = fi.randn({ BLOCKS, 1, KV_HEADS, DIM }, "f32", { seed = 1 })
local blocks = (topics * 3 + fi.randn({ BLOCKS, BLOCK, KV_HEADS, DIM }, "f32", { seed = 2 })):to "f16"
local k, v = blocks:view { -1, KV_HEADS, DIM }, fi.randn({ BLOCKS * BLOCK, KV_HEADS, DIM }, "f16", { seed = 3 })
local q = fi.randn({ QUERIES, KV_HEADS * GROUP, DIM }, "f16", { seed = 4 })

-- dot(q, k) is at most dot(q, middle) + dot(|q|, radius). A server would keep these two beside its cache.
local high, low = blocks:max(2):to("f32"):transpose(1, 2), -(-blocks):max(2):to("f32"):transpose(1, 2)
local middle, radius = (high + low) / 2, (high - low) / 2
local grouped = q:to("f32"):view({ QUERIES, KV_HEADS, GROUP, 1, DIM }):transpose(2, 3)
local bounds = (grouped * middle + grouped:abs() * radius):sum(5):max(2) -- [QUERIES, KV_HEADS, BLOCKS]

local function norm(x) return math.sqrt((x * x):sum():item()) end

local dense, rows = fi.attention(q, k, v):to "f32", {}

local function measure(choice, scores, kept)
  local _, indices = fi.topk(scores, kept)
  local out = fi.attention(q, k, v, { indices = indices, index_block = BLOCK })
  table.insert(rows, { choice = choice, share = kept / BLOCKS, error = norm(out - dense) / norm(dense) })
  return rows[#rows].error
end

for _, kept in ipairs { 4, 8, 16, 32, 64, 128, BLOCKS } do
  local by_bounds = measure("by bounds", bounds, kept)
  local at_random = measure("at random", fi.randn(bounds.shape, "f32", { seed = 5 }), kept)
  assert(by_bounds < (kept < BLOCKS and at_random or 1e-2))
end

local plot = fi.plot.line(rows, { x = "share", y = "error", series = "choice", log_x = true })
print(plot)
if arg[1] then plot:save(arg[1]) end
print("on " .. fi.device() .. " the bounds beat chance, and all blocks match dense attention")
