-- Work that only reads memory, or only multiplies. The kernels are in kernels/bench/limits.cuh.
local fi = require "fi"

local probes = { SOURCE = '#include "bench/limits.cuh"\n' }

local THREADS, BLOCK_BYTES = 256, 16 << 10
local FLUSH_BYTES = 256 << 20 -- twice the largest L2
local FLOPS_PER_ROUND, ROUNDS = 2 * 128 * 256 * 64, 1000

---@param device fi.Device
---@param bytes integer
---@param make fun(shape: integer[], dtype: fi.Dtype, options: table): fi.Tensor
---@return fun() queue
local function reader(device, bytes, make)
  local where = { device = device }
  local kernel = fi.kernel(probes.SOURCE, "read_memory", { device = device, profile = "release" })
  local data, sink = make({ bytes // 4 }, "f32", where), fi.empty({ 1 }, "f32", where)
  return function() kernel:launch({ grid = bytes // BLOCK_BYTES, block = THREADS }, data, sink) end
end

local flushers = setmetatable({}, { __mode = "v" }) -- their memory lasts only while a timer has them

---@param device fi.Device
---@return fun() flush queues work that leaves nothing useful in the device's caches
function probes.flusher(device)
  local flush = flushers[device]
  if not flush and device == "cpu" then
    local data = fi.empty({ FLUSH_BYTES // 4 // 8 }, "i64", { device = device })
    flush = function() data:fill(0) end
  end
  flush = flush or reader(device, FLUSH_BYTES, fi.empty)
  flushers[device] = flush
  return flush
end

---@param device fi.Device
---@param bytes integer a multiple of 16 KiB
---@return fun() queue
function probes.read(device, bytes)
  return reader(device, bytes, function(shape, dtype) return fi.randn(shape, dtype, { device = device, seed = 1 }) end)
end

---@param device fi.Device
---@return integer flops of what probes.multiply queues
function probes.flops(device) return 2 * fi.device_info(device).sms * ROUNDS * FLOPS_PER_ROUND end

---@param device fi.Device
---@return fun() queue
function probes.multiply(device)
  local kernel = fi.kernel(probes.SOURCE, "multiply", { device = device, profile = "release" })
  local data = fi.randn({ 24 << 10 }, "bf16", { device = device, seed = 1 })
  local sink, blocks = fi.empty({ 1 }, "f32", { device = device }), 2 * fi.device_info(device).sms
  return function() kernel:launch({ grid = blocks, block = THREADS }, data, ROUNDS, sink) end
end

return probes
