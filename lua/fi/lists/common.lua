-- The kernels that `make kernels` compiles unless it is given a list. A list is a script that makes the calls
-- whose kernels are wanted. It runs once for each target, as a dry run on the null driver: the planner makes the
-- choices that it would make there, nothing is launched, and tensors take no memory.
local fi = require "fi"

local HALVES = { "f16", "bf16" }
local PAGE = 16

-- Query tokens times the group size choose a kernel's tile of rows, so these shapes stand for all head counts.
local BATCHES = {}
for _, rows in ipairs { 16, 32, 64, 4096 } do
  table.insert(BATCHES, { requests = 1, rows = rows, keys = 64 }) -- brief launches have kernels of their own
  table.insert(BATCHES, { requests = 64, rows = rows, keys = 8192 })
end
for _, rows in ipairs { 16, 32, 64, 128, 4096 } do
  table.insert(BATCHES, { requests = 64, rows = rows, keys = 65536 }) -- long contexts are summed in segments
end
table.insert(BATCHES, { requests = 64, rows = 4096, keys = 256 }) -- short prompts take narrower tiles of keys
table.insert(BATCHES, { requests = 64, rows = 128, keys = 8192 }) -- and few rows take two consumers, not three

---@param count integer
---@param step integer
---@return integer[] indptr
local function multiples(count, step)
  local list = {}
  for i = 0, count do
    list[i + 1] = i * step
  end
  return list
end

---Plans each batch, with 16 query heads on one KV head. Masking by position, sinks and scales need no kernels
---of their own.
---@param problem { dtype: fi.Dtype, dim: integer, kv_dtype?: fi.Dtype, v_dim?: integer, page?: integer, mla?: boolean }
local function attention(problem)
  local dim, v_dim, page = problem.dim, problem.v_dim or problem.dim, problem.page
  for _, batch in ipairs(BATCHES) do
    local requests, q_len = batch.requests, batch.rows // 16
    local options = { qo_indptr = multiples(requests, q_len), scale = 1, causal = true }

    ---@param channels integer
    ---@return fi.Tensor
    local function cache(channels)
      local shape = page and { 1, page, 1, channels } or { requests * batch.keys, 1, channels }
      return fi.empty(shape, problem.kv_dtype or problem.dtype)
    end

    if page then
      options.block_table = fi.zeros({ requests, batch.keys // page }, "i32", { device = "cpu" })
      options.kv_lens = fi.full({ requests }, batch.keys, "i32", { device = "cpu" })
    else
      options.kv_indptr = multiples(requests, batch.keys)
    end
    local k = cache(dim)
    local v = problem.mla and k:narrow(4, 1, v_dim) or cache(v_dim)
    local q = fi.empty({ requests * q_len, 16, dim }, problem.dtype)
    fi.plan(q, k, v, options)
    options.capacity = { requests = requests } -- for any such batch, so with a pass for decode too
    fi.plan(q, k, v, options)
  end
end

for _, dtype in ipairs(HALVES) do
  for _, dim in ipairs { 64, 128 } do
    attention { dtype = dtype, dim = dim }
    attention { dtype = dtype, dim = dim, page = PAGE }
  end
end
attention { dtype = "bf16", dim = 256, page = PAGE }
attention { dtype = "bf16", dim = 128, page = PAGE, kv_dtype = "e4m3" }
attention { dtype = "bf16", dim = 192, v_dim = 128 }
attention { dtype = "bf16", dim = 576, v_dim = 512, page = 64, mla = true }

-- Plans that are updated on the device share one more kernel.
local row = fi.empty({ 1, 1, 64 }, "f16")
fi.plan(row, row, row, { kv_indptr = { 0, 1 }, device_updates = true })

-- So do runs on pages that must be copied.
local page = fi.empty({ 1, 1, 64, PAGE }, "f16"):transpose(3, 4)
fi.attention(row, page, page, { block_table = { { 0 } }, kv_lens = { 1 }, layout = "HND" })

-- The small ops, on dense and on strided tensors.
local FLOATS = { "f16", "bf16", "f32" }
for _, dtype in ipairs(FLOATS) do
  local dense = fi.randn({ 64, 8, 128 }, dtype)
  for _, x in ipairs { dense, dense:transpose(1, 3) } do
    x:fill(1)
    fi.allclose(x, x:clone())
  end

  local lse = fi.empty { 64, 8 }
  fi.merge_state(dense, lse, dense, lse)
  for _, states in ipairs { 2, 64 } do
    fi.merge_states(dense:view { -1, states, 8, 128 }, lse:view { -1, states, 8 })
  end
end
local CONVERTED = { "e4m3", "i32", "i64", table.unpack(FLOATS) }
for _, from in ipairs(CONVERTED) do
  for _, to in ipairs(CONVERTED) do
    fi.empty({ 1 }, from):to(to)
  end
end
for _, base in ipairs { "2", "e" } do
  fi.lse_from_md(fi.empty { 1024, 2 }, { lse_base = base })
end

-- The rest of a transformer, on the fast path.
local SLOTS = { 0, 1, 2, 3 }
for _, dtype in ipairs(HALVES) do
  local x = fi.gather(fi.empty({ 4, 512 }, dtype), SLOTS)
  for _, weight in ipairs { fi.empty({ 512 }, dtype), fi.empty({ 512 }, "f32") } do
    fi.rmsnorm(x, weight)
    fi.rmsnorm(x, weight, { residual = x:clone() })
  end
  fi.silu_mul(x)
  fi.gelu_mul(x)
  fi.gelu_mul(x, nil, { approximate = "tanh" })
  for _, rows in ipairs { 4, 8 } do
    fi.matmul(fi.empty({ rows, 512 }, dtype), x, { transpose_b = true })
  end

  local k = x:view { 4, 4, 128 }
  for _, interleaved in ipairs { false, true } do
    fi.rope(nil, k, SLOTS, { interleaved = interleaved })
  end
  for _, cache in ipairs { { dtype, 1 }, { "e4m3", 1 }, { "e4m3", 0.5 } } do
    local k_cache, v_cache = fi.empty({ 1, PAGE, 4, 128 }, cache[1]), fi.empty({ 1, PAGE, 4, 128 }, cache[1])
    fi.append_kv(k, k, k_cache, v_cache, { slots = SLOTS, k_scale = cache[2] })
    fi.append_kv(k, k, k_cache, v_cache, { slots = SLOTS, k_scale = cache[2], rope = { positions = SLOTS } })
  end
end
for _, dtype in ipairs(FLOATS) do
  local logits = fi.empty({ 4, 512 }, dtype)
  fi.sample(logits)
  fi.softmax(logits)
  fi.softmax(logits, { out_dtype = "f32" })
  fi.logsumexp(logits)
end

-- DeepSeek V3.2's indexer, in decode and prefill, and the choice among short and long rows of its scores.
for _, tokens in ipairs { 1, 2, 64 } do
  local options = { qo_indptr = { 0, tokens }, block_table = { { 0 } }, kv_lens = { 64 } }
  options.k_block_scales = fi.empty { 1, 64, 1, 1 }
  local q, k = fi.empty({ tokens, 64, 128 }, "e4m3"), fi.empty({ 1, 64, 1, 128 }, "e4m3")
  fi.index_scores(q, k, fi.empty { tokens, 64 }, options)
end
for _, length in ipairs { 2048, 1 << 17 } do
  fi.topk(fi.empty { 1, length }, 2048)
end

-- The linear layers of Qwen3.5, in decode and prefill.
for _, tokens in ipairs { 1, 64 } do
  local x, inputs = fi.empty({ tokens, 4, 128 }, "bf16"), fi.empty({ 1, 512, 3 }, "bf16")
  fi.causal_conv(x:view { tokens, -1 }, fi.empty({ 512, 4 }, "bf16"), { state = inputs, activation = "silu" })
  local q, options = x:narrow(2, 1, 2), { state = fi.empty { 1, 4, 128, 128 } }
  fi.delta_rule(q, q, x, fi.empty { tokens, 4 }, fi.empty({ tokens, 4 }, "bf16"), options)
end
