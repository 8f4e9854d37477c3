-- Scripts in which spec/bind/failure_test.c fails each call in turn. `step(fn, ...)` calls `fn` until it succeeds,
-- and `fails(fn, ...)` once. `observe(value)` adds to the results, which must not depend on the failure.
local fi = require "fi"

local cached = require "fi.native.cached"

local sweep = ...
local step, fails, observe, lacks_memory = sweep.step, sweep.fails, sweep.observe, sweep.lacks_memory

local scenarios = {}

local function on_gpu() return fi.device() ~= "cpu" end

-- The double's kernels compute nothing, so only the CPU's results are read.
local function result(fn, ...)
  local tensor = step(fn, ...)
  observe(on_gpu() and tensor.shape or tensor:totable())
  return tensor
end

local function read(tensor) observe(step(tensor.totable, tensor)) end

local function input(shape, dtype) return fi.randn(shape, dtype, { seed = #shape, device = "cpu" }):to(fi.device()) end

function scenarios.tensors()
  local t = step(fi.tensor, { { 1, 2, 3 }, { 4, 5, 6 } }, "f16")
  read(step(t.clone, t))
  read(step(t.to, t, "f32", "cpu"))
  read(step(fi.zeros, { 3 }, "u8"))
  read(step(fi.full, { 3 }, 2.5, "bf16"))
  read(step(fi.full, { 3 }, 2.5, "f32"))
  read(step(function() return t:view({ 3, 2 }):narrow(1, 2, 2):select(1, 1) end))
  observe(step(tostring, t))
  observe(step(function() return t:select(1, 1):select(1, 2):item() end))
  observe(step(fi.allclose, t, t))
  observe(step(function() return { t.shape, t.strides, t.dtype, t.device, fi.devices(), fi.device_info().name } end))
  step(fi.empty, { 1 << 26 }, "u8"):free()
  step(function() return fi.jit_counts(), fi.bytes_in_use(), fi.now(), fi.range("range", t.clone, t) end)
  step(t.free, t)
end

function scenarios.copies()
  local t, wide = input({ 4, 4 }, "f16"), fi.zeros({ 1 << 17 }, { device = "cpu" })
  result(t.to, t, "f32")
  result(t.copy, t, t:transpose(1, 2))
  result(t.to, t:transpose(1, 2), "cpu")
  result(t.copy, t:transpose(1, 2), fi.full({ 4, 4 }, 1, { device = "cpu" }))
  result(t.fill, t:select(2, 1), 3)
  result(fi.randn, { 4 }, "f16", { seed = 1 })
  if not on_gpu() then return end
  wide = step(wide.to, wide, "cuda")
  observe(step(fi.allclose, wide, wide))
  read(step(t.to, fi.tensor { 1, 2 }, "cuda:1"))
end

function scenarios.streams()
  local t, s = fi.zeros { 4 }, step(fi.stream, { priority = -1 })
  step(function() s:wait(fi.current_stream()) end)
  local start = step(s.record, s)
  step(fi.on, s, t.fill, t, 1)
  step(s.sleep, s, 0)
  read(t)
  step(start.elapsed, start, s:record())
  step(s.sync, s)
  step(fi.sync)
  local copy = step(t.clone, t, { stream = s })
  step(t.free, t)
  step(s.free, s)
  read(copy)
  step(start.free, start)
end

function scenarios.graphs()
  local t, branch = fi.zeros { 4 }, fi.stream()
  local graph, copy, constant = step(fi.capture, function()
    branch:wait(fi.current_stream())
    return t:clone { stream = branch }, fi.tensor { 1, 2 }
  end)
  t:fill(2)
  step(graph.replay, graph)
  t:free()
  step(graph.replay, graph, { stream = branch })
  step(graph.free, graph)
  read(copy)
  read(constant)
end

function scenarios.pools()
  local t = fi.zeros { 4 }
  local function chain()
    step(t.clone, t):free()
    return step(t.clone, t)
  end
  local first, copy = step(fi.capture, chain)
  local second, other = step(fi.capture, chain, { pool = first })
  step(first.replay, first)
  step(second.replay, second, { stream = fi.stream() })
  step(first.free, first)
  read(copy)
  read(other)
end

-- The bindings repeat a call that lacks memory, which must not repeat a part of a replay.
function scenarios.replays()
  local count, a = fi.zeros({ 1 }, { device = "cpu" }), fi.zeros({ 2, 2 }, { device = "cpu" })
  local graph = fi.capture(function() return count:copy(count + 1), fi.matmul(a, a) end)
  local calls = 1
  while fails(graph.replay, graph) do
    calls = calls + 1
  end
  assert(count:item() <= calls, "a replay ran twice")
end

function scenarios.files(folder)
  local t, names = input({ 2, 3 }, "f32"), { "a.safetensors", "a.npy" }
  step(fi.save, folder .. names[1], { t = t }, { key = "value" })
  step(fi.save, folder .. names[2], t)
  read(step(fi.load, folder .. names[1]).t)
  read(step(fi.load, folder .. names[2]))
  for _, name in ipairs(names) do
    os.remove(folder .. name)
  end
end

function scenarios.archives(folder)
  local tensors, path = { a = input({ 2, 3 }, "f32"), b = input({ 4 }, "f16") }, folder .. "a.npz"
  for _, compress in ipairs { false, true } do
    step(fi.save, path, tensors, { compress = compress })
    local loaded = step(fi.load, path)
    read(loaded.a)
    read(loaded.b)
  end
  os.remove(path)
end

function scenarios.merges()
  local v, s = input({ 2, 2, 2, 8 }, "f16"), input({ 2, 2, 2 }, "f32")
  local v_a, s_a = v:select(2, 1), s:select(2, 1)
  result(fi.merge_states, v, s)
  result(fi.merge_state, v_a, s_a, v:select(2, 2), s:select(2, 2), { out = v_a, lse = s_a })
  result(fi.lse_from_md, fi.tensor { { 1, 2 } })
end

function scenarios.maps()
  local x, long = input({ 4, 8 }, "f32"), fi.zeros { on_gpu() and 1 << 20 or 4 }
  result(function() return x * 2 end)
  result(x.abs, x)
  result(x.sum, long)
  result(x.max, x, 1)
  result(x.argmax, x, 2)
  result(long.cumsum, long, 1)
  if on_gpu() then result(fi.map, "a * x + y", { a = 2.5, x = x, y = x }, { out = x }) end
end

function scenarios.methods()
  local x, long = input({ 4, 8 }, "f32"), fi.zeros { on_gpu() and 1 << 20 or 4 }
  local turned = x:transpose(1, 2)
  result(fi.where, result(x.gt, x, 0), x, 1)
  result(x.var, long)
  result(x.cumsum, long, 1)
  result(x.reshape, turned, { -1 })
  result(fi.cat, { x, fi.zeros({ 1, 8 }, "f16") })
  result(fi.stack, { x, x }, 2)
  result(x.index_select, x, 1, { 3, 0 })
  result(x.index_copy, x, 1, { 3, 0, 1, 2 }, x)
  result(fi.layernorm, x, x[1], x[2])
  result(fi.arange, 5)
  result(fi.randperm, 5, { seed = 1 })
end

function scenarios.products()
  local a, b = input({ 4, 8 }, "f16"), input({ 8, 8, 2 }, "f16")
  result(fi.matmul, a, a, { transpose_b = true })
  result(fi.matmul, a:expand { 2, 4, 8 }, b:permute { 3, 1, 2 })
  result(fi.matmul, a, b:select(3, 1), { bias = a:select(1, 1), out = fi.empty({ 8, 4 }):transpose(1, 2) })
end

function scenarios.layers()
  local x, hidden, q = input({ 2, 8 }, "bf16"), input({ 2, 8 }, "bf16"), input({ 2, 2, 8 }, "bf16")
  local k, cache = q:clone(), fi.zeros({ 2, 2, 2, 8 }, "bf16")
  result(fi.rmsnorm, x, x:select(1, 1):clone(), { residual = hidden, out = x })
  result(fi.silu_mul, x)
  result(fi.gelu_mul, x, hidden)
  result(fi.gather, x, { 1, 0 })
  step(fi.rope, q, k, { 3, 4 }, { scaling = { rope_type = "linear", factor = 2 } })
  step(fi.append_kv, k, nil, cache, nil, { block_table = { { 1 }, { 0 } }, kv_lens = { 2, 1 }, rope = { q = q } })
  step(fi.append_kv, k, nil, cache, nil, { slots = { 1, -1 } })
  result(cache.clone, cache)
  result(q.clone, q)
end

function scenarios.sampling()
  local logits = input({ 2, 16 }, "f32")
  result(fi.sample, logits, { temperature = { 0.7, 1 }, top_k = 2, top_p = 0.9, seed = 1 })
  result(fi.sample, logits, { repetition_penalty = 2, prompt_ids = { { 1 }, {} }, seed = 1 })
  result(fi.softmax, logits)
  result(fi.logsumexp, logits)
end

function scenarios.indexer()
  local q, k, weights = input({ 2, 16, 16 }, "f16"), input({ 2, 2, 1, 16 }, "f16"), input({ 2, 16 }, "f32")
  local tables = { block_table = { { 1, 0 }, { 0 } }, kv_lens = { 3, 2 } }
  result(fi.index_scores, q, k, weights, tables)
  tables = { block_table = fi.tensor({ { 1, 0 }, { 0, 0 } }, "i32"), kv_lens = fi.tensor({ 3, 2 }, "i32") }
  tables.out = result(fi.index_scores, q, k, weights, tables)
  result(fi.index_scores, q, k, weights, tables)
  result(fi.topk, weights, 3, { sorted = true })
  if on_gpu() then result(fi.topk, fi.zeros { 40000 }, 5000, { sorted = true }) end -- in slices, and sorted in scratch
end

function scenarios.linear()
  local x, gates = input({ 40, 64, 2 }, "f16"):transpose(2, 3), input({ 40, 2 }, "f32"):fill(-0.1)
  local options = { qo_indptr = { 0, 1, 40 }, state_indices = { 1, 0 }, state = input({ 2, 2, 64, 64 }, "f32") }
  options.has_state = { false, false } -- so that a call which failed halfway can be made again
  options.normalize = true
  result(fi.delta_rule, x, x, x, gates, gates, options)
  options.normalize = nil
  options.state = input({ 2, 2, 3 }, "f32")
  result(fi.causal_conv, gates, input({ 2, 4 }, "f32"), options)
end

-- Attention

local function paged() return input({ 2, 2, 64 }, "f16"), input({ 3, 2, 1, 64 }, "f16") end

local function first_batch(options)
  options.block_table, options.kv_lens = { { 0, 1 }, { 2 } }, { 3, 1 }
  return options
end

local function next_batch(tables)
  tables.block_table, tables.kv_lens = { { 1 }, { 2, 0 } }, { 1, 3 }
  return tables
end

-- What a run goes by: on a GPU the workspace, and on the CPU all that shows in a result.
local function batch_of(plan, q, kv, workspace)
  local out = plan:run(q, kv, kv)
  return table.concat((workspace or out):view({ -1 }):totable(), " ")
end

local function check_update(options, tables)
  local q, kv = paged()
  options.sms = 2 -- for a small workspace
  local size = step(fi.workspace_size, q, kv, kv, first_batch(options))
  options.workspace = on_gpu() and fi.zeros({ size // 8 }, "i64") or nil
  local plan = step(fi.plan, q, kv, kv, options)
  local function batch() return select(2, pcall(batch_of, plan, q, kv, options.workspace)) end
  local before, stream = batch(), { stream = fi.stream() }
  while fails(plan.update, plan, next_batch(tables), stream) do
    local now = batch()
    local is_refused = (options.mask_mod or not lacks_memory()) and now:find "update it again"
    assert(now == before or is_refused, "a failed update changed the batch")
  end
  assert(batch_of(plan, q, kv, options.workspace) ~= before)
  if not options.mask_mod then observe(batch()) end -- whose workspace holds addresses
  step(plan.free, plan)
end

function scenarios.attention()
  local q, kv = paged()
  result(fi.attention, q, kv, kv, first_batch { sinks = { 1, 2 } })
  local strided = input({ 2, 2, 64, 2 }, "f16"):select(4, 1)
  result(fi.attention, strided, kv, kv, first_batch { sinks = { 1, 2 }, out = strided:clone() })
end

function scenarios.prefill()
  local q, kv = fi.zeros({ 130, 2, 64 }, "f16"), fi.zeros({ 260, 2, 64 }, "f16")
  result(fi.attention, q, kv, kv, { qo_indptr = { 0, 129, 130 }, kv_indptr = fi.tensor({ 0, 129, 260 }, "i32") })
end

function scenarios.plans()
  local q, kv = paged()
  local plan = step(fi.plan, q, kv, kv, first_batch {})
  local graph, out = step(fi.capture, function() return plan:run(q, kv, kv) end)
  step(plan.update, plan, next_batch {})
  step(graph.replay, graph)
  result(plan.run, plan, q, kv, kv, { stream = fi.stream() })
  observe(step(function() return { plan.capacity.kv_len, plan.workspace, plan.kernels, plan:explain() } end))
  observe(#step(plan.configs, plan))
  result(out.clone, out)
end

function scenarios.copied_pages()
  local q, kv = paged()
  local wide = fi.zeros({ 9, kv.shape[2], kv.shape[3], kv.shape[4], 2 }, kv.dtype)
  result(fi.attention, q, wide:select(5, 1), wide:select(5, 2), first_batch {})
end

function scenarios.formats()
  local q, new, cache = paged(), input({ 4, 1, 64 }, "f16"), fi.zeros({ 3, 2, 1, 32 }, "u8")
  local options = first_batch { kv_format = "fp4", k_block_scales = fi.zeros({ 3, 2, 1, 4 }, "e4m3") }
  options.qo_indptr, options.rope = { 0, 3, 4 }, {}
  step(fi.append_kv, new, nil, cache, nil, options)
  options.qo_indptr, options.rope, options.v_block_scales, options.k_scale = nil, nil, options.k_block_scales, { 2 }
  result(fi.attention, q, cache, cache, options)
end

function scenarios.sparse()
  local q, kv = paged()
  local plan =
    step(fi.plan, q, kv, kv, first_batch { indices = { { 2, 0 }, { 0, -1 } }, q_start = { 5, 0 }, kv_skip = 0 })
  step(plan.update, plan, next_batch { q_start = 3, kv_skip = { 0, 1 } })
  result(plan.run, plan, q, kv, kv, { indices = { { 0 }, { 1 } } })
end

-- With batch_invariant, a run lists its tiles however brief it is.
function scenarios.biases()
  local q, kv = paged()
  local options = first_batch { bias = input({ 2, 2, 1, 1 }, "f64"), batch_invariant = true }
  options.mask = fi.tensor(true, "bool", { device = "cpu" })
  local plan = step(fi.plan, q, kv, kv, options)
  result(plan.run, plan, q, kv, kv, { mask = { 1 } })
end

function scenarios.cached_plans()
  local q, kv = paged()
  local plan = fi.plan(q, kv, kv, first_batch {})
  result(cached.run, plan, q:unsqueeze(2), kv, kv)
  read(step(cached.indices, { 1, 2 }, fi.device()))
end

function scenarios.updates() check_update({ mask = { 1, 0, 1, 1 } }, { mask = { 1, 1, 1, 0 } }) end

function scenarios.mods()
  local options =
    { mask_mod = "shown[kv_pos]", score_mod = "score * factor", params = { shown = { 1, 0, 1 }, factor = 2 } }
  check_update(options, { params = { shown = { 0, 1, 1 } } })
end

function scenarios.device_updates()
  local q, kv = paged()
  local tables = { block_table = fi.tensor({ { 1, 0 }, { 2, 0 } }, "i32"), kv_lens = fi.tensor({ 1, 3 }, "i32") }
  local plan = step(fi.plan, q, kv, kv, first_batch { device_updates = true })
  step(plan.update, plan, tables, { on_device = true })
  step(plan.check, plan)
  result(plan.run, plan, q, kv, kv)
end

-- A plan whose mask is of the new batch, and whose tables are of the old, must not run.
function scenarios.masked_device_updates()
  local q, kv = paged()
  local options = first_batch { device_updates = true, sms = 2, mask = { 1, 0, 1, 1 } }
  options.workspace = fi.zeros({ step(fi.workspace_size, q, kv, kv, options) // 8 }, "i64")
  local plan = step(fi.plan, q, kv, kv, options)
  local tables = {
    block_table = fi.tensor({ { 1, 0 }, { 2, 0 } }, "i32"),
    kv_lens = fi.tensor({ 1, 3 }, "i32"),
    mask = fi.tensor({ 1, 1, 1, 0 }, "bool"),
  }
  local function update() plan:update(tables, { on_device = true }) end
  local function batch() return select(2, pcall(batch_of, plan, q, kv, options.workspace)) end
  local before = batch()
  while fails(fi.capture, update) do
    assert(batch() == before, "a failed capture changed the batch")
  end
  while fails(update) do
    if batch() ~= before then
      assert(batch():find "update it again", "a failed update changed the batch")
      assert(options.workspace:select(1, 1):item() == 0, "a graph would still run the torn plan")
      fi.capture(update)
      assert(batch():find "update it again", "an update that never ran mended the plan")
    end
  end
  result(plan.run, plan, q, kv, kv)
end

function scenarios.cascades()
  local q, kv = paged()
  local cascade = step(fi.cascade, q, kv, kv, first_batch { prefix = { block_table = { { 2 } }, kv_lens = { 2 } } })
  step(cascade.update, cascade, next_batch { prefix = { block_table = { { 0 } }, kv_lens = { 1 } } })
  result(cascade.run, cascade, q, kv, kv)
  step(cascade.free, cascade)
end

-- spec/bind/failure_test.c has several ranks.
function scenarios.one_rank()
  local comm, q, kv = step(fi.comm, { rank = 0, size = 1 }), paged()
  result(comm.all_gather, comm, fi.tensor(1))
  result(comm.merge_states, comm, step(comm.attention, comm, q, kv, kv, first_batch {}))
  step(comm.free, comm)
end

-- The JIT

function scenarios.kernels()
  local source = [[
    struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; };
    struct Params { float *out; int shape[2]; };
    __global__ void k(Params p, const __grid_constant__ CUtensorMap_st map) { *p.out = p.shape[1] + N; }]]
  local out = fi.zeros { 8, 8 }
  local kernel = step(fi.kernel, source, "k", { defines = { N = 1 } })
  local map = step(fi.tensor_map, out, { box = { 8, 8 } })
  step(kernel.launch, kernel, { grid = 2, block = 32, shared = 64 }, { out = out, shape = { 1, 2 } }, map)
  observe(step(kernel.info, kernel).signature)
  observe(#step(kernel.ptx, kernel))
  step(map.free, map)
  step(kernel.free, kernel)
end

function scenarios.synchronised_launches()
  local t = fi.zeros { 4 }
  local graph = fi.capture(function() t:fill(1) end)
  step(fi.sync_launches, true)
  step(graph.replay, graph)
  read(t)
end

function scenarios.recovery()
  local t = fi.tensor { 1 }
  observe(step(fi.recover))
  read(t)
  fi.current_stream():sleep(0)
  assert(not pcall(fi.sync))
  step(fi.recover)
  assert(not pcall(t.item, t))
  read(step(fi.tensor, { 2 }))
end

return scenarios
