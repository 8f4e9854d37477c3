-- Times plan:update on the device, for batches of decode and of prefill in pages of 16. It needs a GPU.
local fi = require "fi"

local PAGE = 16

---@param requests integer
---@param q_len integer the most queries of a request
---@param kv_len integer the most keys; each request has at least half as many, and of the queries too
local function time_update(requests, q_len, kv_len)
  local qo_indptr, kv_lens = { 0 }, {}
  for i = 1, requests do
    qo_indptr[i + 1] = qo_indptr[i] + math.random((q_len + 1) // 2, q_len)
    kv_lens[i] = math.random(kv_len // 2, kv_len)
  end
  local q, k = fi.empty({ qo_indptr[requests + 1], 32, 128 }, "bf16"), fi.empty({ 1, PAGE, 8, 128 }, "bf16")
  local tables = {
    qo_indptr = fi.tensor(qo_indptr, "i32"),
    kv_lens = fi.tensor(kv_lens, "i32"),
    block_table = fi.zeros({ requests, kv_len // PAGE }, "i32"),
  }
  local plan = fi.plan(q, k, k, setmetatable({ causal = true, device_updates = true }, { __index = tables }))
  local timing = fi.bench(function() plan:update(tables, { on_device = true }) end, { cache = "warm", seconds = 0.1 })
  plan:check()
  print(("%5d requests of up to %5d queries and %6d keys: %6.1f us"):format(requests, q_len, kv_len, timing.us))
end

math.randomseed(1)
print(fi.device_info().name)
for _, requests in ipairs { 1, 16, 256, 4096 } do
  time_update(requests, 1, 4096)
end
time_update(1, 4096, 4096)
time_update(256, 64, 4096)
time_update(4096, 16, 4096)
