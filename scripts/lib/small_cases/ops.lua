-- Small calls of the other ops, in sizes that are whole vectors and in sizes that leave tails.
local fi = require "fi"

---@alias small_cases.Maker fun(dtype: string, ...: integer): fi.Tensor

---A case that holds the default device's results to the CPU's.
---@param calls fun(random: small_cases.Maker, width: integer): fi.Tensor[]
---@param widths integer[]
---@return fun()
local function case(calls, widths)
  local function results_on(device, width)
    local seed = 0
    return calls(function(dtype, ...)
      seed = seed + 1
      return fi.randn({ ... }, dtype, { device = "cpu", seed = seed }):to(device)
    end, width)
  end
  return function()
    for _, width in ipairs(widths) do
      local wanted = results_on("cpu", width)
      for i, got in ipairs(results_on(fi.device(), width)) do
        local is_near = fi.allclose(got:to "f32", wanted[i]:to("f32"):to(got.device), { rtol = 8e-3, atol = 1e-3 })
        assert(is_near, ("result %d is wrong at a width of %d"):format(i, width))
      end
    end
  end
end

return {
  tensors = case(function(random, width)
    local x = random("f32", 5, width)
    local filled = x:clone()
    filled:narrow(2, 2, 3):fill(7)
    local drawn = fi.randn({ width }, "f32", { device = x.device, seed = 1 })
    return { filled, drawn, x:to "e4m3", x:transpose(1, 2):clone(), x * x:narrow(2, 1, 1) + 1 }
  end, { 256, 1001 }),

  reductions = case(function(random, width)
    local x = random("f32", 3, width)
    return { x:abs():sum(), x:max(1), x:argmax(2) }
  end, { 64, 70001 }),

  statistics = case(function(random, width)
    local x = random("bf16", 3, width)
    return { x:var(2), x:norm { 1 }, x:gt(0):any(2), x:cumsum(1), x:abs():cumsum(2), fi.layernorm(x, x[1], x[2]) }
  end, { 64, 70001 }),

  indexing = case(function(random, width)
    local x, on = random("f16", 70, width), { device = random("f32").device, seed = 1 }
    local ids = fi.randperm(width, "i32", on):narrow(1, 1, 9)
    local copied = x:index_copy(1, { 69, 0, 69 }, random("f16", 3, width))
    return { x:index_select(2, ids), copied, x:transpose(1, 2):contiguous(), fi.rand({ width }, "f32", on) }
  end, { 256, 101 }),

  merges = case(function(random, width)
    local v, s = random("f16", 3, 9, 2, width), random("f32", 3, 9, 2)
    local two, two_lse = fi.merge_state(v:select(2, 1), s:select(2, 1), v:select(2, 2), s:select(2, 2))
    return { two, two_lse, fi.lse_from_md(s:abs()), fi.merge_states(v, s) }
  end, { 128, 20 }),

  layers = case(function(random, width)
    local x, residual = random("bf16", 3, width), random("bf16", 3, width)
    local normed = fi.rmsnorm(x, random("bf16", width), { residual = residual })
    return { normed, residual, fi.silu_mul(x), fi.gelu_mul(x, x), fi.gather(x, { 2, 0 }) }
  end, { 4096, 30 }),

  rope = case(function(random, width)
    local q, scaling = random("f16", 3, 2, width), { type = "dynamic", factor = 2, max_position_embeddings = 2 }
    return { (fi.rope(q, nil, fi.tensor({ 0, 9, 4 }, "i32", { device = q.device }), { scaling = scaling })) }
  end, { 128, 12 }),

  append_fp4 = case(function(random, width)
    local k, cache, scales =
      random("f16", 3, 2, width), random("f16", 4, 5, 2, width // 2):to "u8", random("f32", 4, 5, 2, width // 8)
    fi.append_kv(k, nil, cache, nil, { slots = { 7, -1, 19 }, kv_format = "fp4", k_block_scales = scales })
    return { cache, scales }
  end, { 128, 24 }),

  append_packed = case(function(random, page)
    local k, cache = random("bf16", 3, 1, 512), random("f16", 4, page, 1, 584):to "u8"
    fi.append_kv(k, nil, cache, nil, { slots = { 7, -1, 11 }, kv_format = "deepseek-v4" })
    return { cache }
  end, { 4, 3 }),

  append = case(function(random, width)
    local q, k, cache = random("f16", 3, 4, width), random("f16", 3, 2, width), random("f16", 2, 4, 5, 2, width)
    local tables = { qo_indptr = { 0, 2, 3 }, block_table = { { 3, 1 }, { 0 } }, kv_lens = { 6, 4 }, rope = { q = q } }
    fi.append_kv(k, k, cache:select(1, 1), cache:select(1, 2), tables)
    return { q, cache }
  end, { 128, 12 }),

  topk = case(function(random, width)
    local x = random("f32", 3, width)
    return { fi.topk(x, 5000, { sorted = true }), (fi.topk(x, 9000)), fi.topk(x, 70, { sorted = true }) }
  end, { 1000, 40001 }),

  index_scores = case(function(random, width)
    local k, weights = random("e4m3", 4, 40, 1, width), random("f32", 7, 32) / 1000
    local options =
      { qo_indptr = { 0, 6, 7 }, block_table = { { 3, 1, 2 }, { 0 } }, kv_lens = { 101, 4 }, causal = true }
    options.k_block_scales = random("f32", 4, 40, 1, 1)
    local function scores(dtype) return fi.index_scores(random(dtype, 7, 32, width), k, weights, options) end
    return { scores "e4m3", scores "bf16" }
  end, { 128, 24 }),

  delta_rule = case(function(random, width)
    local options = { qo_indptr = { 0, 2, 5, 75, 76 }, state_indices = { { 0, 4 }, { -1 }, { 2 }, { 1, 3 } } }
    local q, v, beta = random("f16", 78, 1, width), random("f16", 78, 2, width), random("f32", 78, 2):abs() / 4
    local plain, turned = random("f32", 5, 2, width, width), random("f32", 5, 2, width, width):transpose(3, 4)
    local function run(g, state)
      options.accepted, options.normalize, options.state = { 2, 1, 1, 1 }, true, state
      return fi.delta_rule(q, q, v, g:abs() / -8, beta, options)
    end
    return { run(beta, plain), run(v, turned), plain, turned }
  end, { 128, 21 }),

  delta_rule_bf16 = case(function(random, width)
    local k, v, beta = random("bf16", 70, 1, width), random("bf16", 70, 2, 64), random("f32", 70, 2):abs() / 4
    local function run(g) return fi.delta_rule(k, k, v, g:abs() / -8, beta, { normalize = true }) end
    return { run(beta), run(random("f32", 70, 2, width)) }
  end, { 64, 256 }),

  causal_conv = case(function(random, width)
    local state, weight = random("bf16", 4, width, 3), random("bf16", width, 4)
    local options = { qo_indptr = { 0, 2, 5, 75 }, state_indices = { 3, -1, 0 }, state = state, activation = "silu" }
    local function run(x) return fi.causal_conv(x, weight, options) end
    return { run(random("bf16", 77, width)), run(random("bf16", width, 77):transpose(1, 2)), state }
  end, { 200, 31 }),

  products = case(function(random, width)
    local weights, bias, results = random("bf16", 2300, width), random("bf16", 2300), {}
    for i, rows in ipairs { 1, 7 } do
      local x = random("bf16", rows, width)
      local graph, result = fi.capture(function() return fi.matmul(x, weights, { transpose_b = true, bias = bias }) end)
      graph:replay()
      results[i] = result
    end
    return results
  end, { 512, 1608 }),

  sampling = case(function(random, width)
    local logits = random("f32", 3, width)
    local greedy = fi.sample(logits, { temperature = 0 })
    local top = fi.sample(logits, { top_k = 5, top_p = 0.9, min_p = 0.01, seed = 1 })
    local earlier = { greedy:totable(), {}, { width - 1, width - 1 } }
    local penalized = fi.sample(logits, { temperature = 0, frequency_penalty = -9, output_ids = earlier })
    return { greedy, top, penalized, fi.softmax(logits) * width, fi.logsumexp(logits) }
  end, { 1000, 50257 }),
}
