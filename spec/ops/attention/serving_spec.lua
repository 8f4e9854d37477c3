-- What an engine asks of one plan: a capacity for the whole batch, kernels that no batch changes, and any cache.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local list, merge, refuses = common.list, common.merge, common.refuses
local ON_DEVICE = { on_device = true }

describe("a plan's capacity", function()
  devices.each(function(device)
    local target = { device = device }
    local scale = device == "cpu" and 1 or 30

    for _, form in ipairs(problems.batch_forms) do
      it("takes " .. form .. " batches of up to kv_tokens keys, however they are shared", function()
        local most = 300 * scale
        local function build(seed, kv_lens, q_lens)
          local shape =
            { form = form, seed = seed, q_heads = 4, rows = 600, pool = form == "ragged" and 2 * most or 1300 }
          shape.dim = device == "cpu" and 8 or 64
          return problems.build(
            target,
            merge(shape, { kv_lens = kv_lens, q_lens = q_lens, options = { causal = true } })
          )
        end
        local capacity = { requests = 600, q_tokens = 600, q_len = 70, kv_tokens = most }
        local plan = build(1, { 5 }):plan { capacity = capacity, device_updates = true }
        assert.same(merge(capacity, { kv_len = most }), plan.capacity)
        local too_many = build(1, { most // 2, 0, most // 2 + 1 })
        local message = ("the tables have %d keys in all, but the plan takes at most %d"):format(most + 1, most)
        for _, step in ipairs {
          build(2, { most }),
          build(3, { 1, most - 82, 0, 81 }, { 1, 1, 0, 70 }),
          build(4, list(600, function(i) return i % 2 * (scale > 1 and 17 or 1) end)),
          build(5, list(600, function(i) return i == 555 and most // 2 or i % 4 // 3 end)),
        } do
          for _ = 1, 2 do -- the second finds the same lengths
            plan:update(step:device_tables(), ON_DEVICE)
            verify.results(step, step:run_plan(plan))
          end
          plan:update(too_many:device_tables(), ON_DEVICE)
          refuses(message, plan.check, plan)
          plan:update(step.tables)
          refuses(message .. "; plan with a larger capacity.kv_tokens", plan.update, plan, too_many.tables)
          verify.results(step, step:run_plan(plan))
        end
      end)
    end
  end)

  local q, k = fi.zeros({ 3, 1, 8 }, "f16", { device = "cpu" }), fi.zeros({ 1, 1, 1, 8 }, "f16", { device = "cpu" })

  local function tables(kv_lens, more)
    local kv_indptr = { 0 }
    for i, keys in ipairs(kv_lens) do
      kv_indptr[i + 1] = kv_indptr[i] + keys
    end
    local kv_indices = fi.zeros({ kv_indptr[#kv_indptr] }, "i32", { device = "cpu" })
    return merge({ kv_indptr = kv_indptr, kv_indices = kv_indices, kv_last_page_len = list(#kv_lens, 1) }, more)
  end

  it("reports no more than an update may have, and can be given to another plan", function()
    local long = 1 << 20
    local plan = fi.plan(q, k, k, tables({ long }, { capacity = { requests = 2048 } }))
    assert.same({ requests = 2048, q_tokens = 2048, q_len = 1, kv_len = long, kv_tokens = 16 * long }, plan.capacity)
    plan:update(tables(list(16, long)))
    refuses("capacity.kv_tokens", plan.update, plan, tables(merge(list(16, long), { [17] = 1 })))

    local asked = { requests = 3, q_tokens = 3, q_len = 9, kv_len = 50, kv_tokens = 20 }
    plan = fi.plan(q, k, k, tables({ 1 }, { capacity = asked }))
    assert.same(merge(asked, { q_len = 3, kv_len = 20 }), plan.capacity)
    plan = fi.plan(q, k, k, tables({ 1 }, { capacity = { requests = 1 << 20, kv_len = long, kv_tokens = 1 << 50 } }))
    assert.equal(1 << 40, plan.capacity.kv_tokens)
    assert.same(plan.capacity, fi.plan(q, k, k, tables({ 1 }, { capacity = plan.capacity })).capacity)
  end)

  it("leaves out what the rest implies, so that a program can enlarge it", function()
    local capacity = fi.plan(q, k, k, tables({ 5, 6, 6 }, { mask = list(17, 1) })).capacity
    assert.same({ requests = 3, q_tokens = 3, q_len = 1, kv_len = 6 }, capacity)
    capacity.requests, capacity.q_tokens = 4, 4
    fi.plan(q, k, k, tables({ 6, 6, 6, 6 }, { mask = list(18, 1), capacity = capacity, qo_indptr = { 0, 1, 2, 3, 3 } }))
  end)

  it("asks for the one key that would do", function()
    local plan = fi.plan(q, k, k, tables({ 1, 1, 1 }, { capacity = { kv_tokens = 8 } }))
    assert.matches("capacity.kv_tokens$", select(2, pcall(plan.update, plan, tables { 9 })))
    plan = fi.plan(q, k, k, tables({ 1, 1, 1 }, { capacity = { kv_len = 2, kv_tokens = 50 } }))
    assert.matches("capacity.kv_len$", select(2, pcall(plan.update, plan, tables { 9 })))
  end)

  it("is lent its workspace alone, on the CPU too", function()
    local options = tables({ 1, 1, 1 }, { workspace = fi.empty({ 256 }, "u8", { device = "cpu" }) })
    local plan = fi.plan(q, k, k, options)
    refuses("workspace overlaps that of another plan", fi.plan, q, k, k, options)
    plan:free()
    fi.plan(q, k, k, options)
  end)

  it("counts the entries of a flat mask", function()
    local function masked(kv_lens) return tables(kv_lens, { mask = list(kv_lens[1] + kv_lens[2] + kv_lens[3], 1) }) end
    local plan = fi.plan(q, k, k, merge(masked { 1, 2, 3 }, { capacity = { kv_tokens = 8 } }))
    assert.is_nil(plan.capacity.mask_entries)
    plan:update(masked { 2, 3, 3 })
    plan = fi.plan(q, k, k, merge(masked { 1, 2, 3 }, { capacity = { mask_entries = 7 } }))
    assert.equal(7, plan.capacity.mask_entries)
    plan:update(masked { 2, 2, 3 })
    refuses("capacity.mask_entries", plan.update, plan, masked { 2, 3, 3 })
    refuses("no flat mask", fi.plan, q, k, k, tables({ 1, 1, 1 }, { capacity = { mask_entries = 7 } }))
  end)
end)

describe("one plan", function()
  devices.gpu(function(device)
    local on, POOL, ALL = { device = device }, 251, 4 << 20

    -- Entry n of kv_indices names page n % POOL, whose values are its id.
    local function sum_before(n) return n // POOL * (POOL * (POOL - 1) // 2) + n % POOL * (n % POOL - 1) // 2 end

    -- Three requests of 1M keys if they fit, and the rest of the 4M among the others.
    local function batch_of(requests, kv_indices)
      local kv_indptr, outs, lses = { 0 }, {}, {}
      for i = 1, requests do
        local first = kv_indptr[i]
        local keys = i <= 3 and 1 << 20 or i == requests and ALL - first or i * 37 % 900 + 1
        kv_indptr[i + 1] = first + keys
        outs[i], lses[i] = (sum_before(first + keys) - sum_before(first)) / keys, math.log(keys, 2)
      end
      local last = fi.full({ requests }, 1, "i32", on)
      return { kv_indptr = fi.tensor(kv_indptr, "i32", on), kv_indices = kv_indices, kv_last_page_len = last },
        outs,
        lses
    end

    it("serves graphs of 35 sizes, with 2,048 requests and 4M keys in pages of one, in under 100 MiB", function()
      local ids = fi.tensor(list(POOL, function(i) return i - 1 end), "i32", on)
      local kv_indices = (fi.zeros({ ALL // POOL + 1, POOL }, "i32", on) + ids):view { -1 }
      local q, k = fi.zeros({ 2048, 32, 128 }, "bf16", on), fi.zeros({ POOL, 1, 8, 128 }, "bf16", on)
      local v = (k + ids:to("bf16"):view { POOL, 1, 1, 1 }):to "bf16"
      local all_out, all_lse = fi.empty(q.shape, "f32", on), fi.empty({ 2048, 32 }, "f32", on)
      local sizes = merge(list(35, function(i) return 64 * (i - 3) end), { 1, 2, 4 })
      local capacity = { requests = 2048, q_tokens = 8192, q_len = 4096, kv_len = 1 << 20, kv_tokens = ALL }
      local workspaces = {}
      for _, invariant in ipairs { false, true } do
        local options = { capacity = capacity, device_updates = true, batch_invariant = invariant, out_dtype = "f32" }
        local plan <close> = fi.plan(q, k, v, merge((batch_of(1, kv_indices)), options))
        workspaces[invariant] = plan.workspace
        local graphs = list(#sizes, function(i)
          local results = { out = all_out:narrow(1, 1, sizes[i]), lse = all_lse:narrow(1, 1, sizes[i]) }
          return (fi.capture(function() plan:run(q:narrow(1, 1, sizes[i]), k, v, results) end))
        end)
        for i, size in ipairs(sizes) do
          local tables, outs, lses = batch_of(size, kv_indices)
          plan:update(tables, { on_device = (i % 2 == 0) == invariant })
          all_out:fill(0 / 0)
          graphs[i]:replay()
          local function is_near(got, want, shape)
            local error = (got:narrow(1, 1, size) - fi.tensor(want, on):view(shape)):abs()
            return fi.allclose(error, fi.zeros(error.shape, on), { atol = 0.02 })
          end
          assert(is_near(all_out, outs, { -1, 1, 1 }) and is_near(all_lse, lses, { -1, 1 }), size .. " requests")
        end
      end
      assert.is_true(workspaces[false] < 100 << 20 and workspaces[true] <= 2 * workspaces[false])
    end)

    for name, heads in pairs {
      decode = { q_heads = 4 },
      MLA = { q_heads = 64, dim = 576, options = { scale = 0.05 } },
      drafts = { q_heads = 4, q_lens = { 16, 5, 1, 17, 9, 16 }, kv_lens = { 8200, 33000, 2000, 8300, 13000, 8192 } },
    } do
      it("keeps the bits of batch_invariant " .. name .. " where blocks reuse their partial results", function()
        local kv_lens = list(heads.dim and 12 or 60, function(i) return i == 7 and 9000 or 1000 + 53 * i end)
        local problem = problems.build({ device = device }, merge({ form = "block", kv_lens = kv_lens }, heads))
        local options = { batch_invariant = true, device_updates = true }
        local out, lse = problem:run_plan(problem:plan(options))
        verify.results(problem, out, lse)
        for _, sms in ipairs { 1, 2, 5 } do
          local plan = problem:plan(merge(options, { sms = sms }))
          verify.identical(out, lse, problem:run_plan(plan))
          plan:update(problem:device_tables(), ON_DEVICE)
          verify.identical(out, lse, problem:run_plan(plan))
        end
      end)
    end

    it("has the kernels of its capacity, whatever its first batch", function()
      local plans = {}
      for i, q_lens in ipairs { { 1, 1 }, { 12 }, { 70, 5 }, {} } do
        local batch = { q_lens = q_lens, kv_lens = q_lens, q_heads = 4, rows = 600, options = { causal = true } }
        local capacity = { requests = 600, q_tokens = 600, q_len = 70, kv_len = 9000 }
        plans[i] = problems.build({ device = device }, batch):plan { capacity = capacity }
        assert.same({ plans[1].kernels, plans[1].workspace }, { plans[i].kernels, plans[i].workspace })
      end
      assert.matches("; mma: tile_q 16,", plans[1].kernels)
    end)
  end)
end)

describe("a cache that the kernels cannot read", function()
  -- As [pages, heads, D, page] in memory.
  local function keys_last(cache) return cache:transpose(2, 3):transpose(3, 4):clone():transpose(3, 4):transpose(2, 3) end

  devices.gpu(function(device)
    local function build(description)
      local shape = { form = "block", q_heads = 4, kv_heads = 2, pool = 2000, rows = 3 }
      return problems.build({ device = device }, merge(shape, description))
    end

    for name, description in pairs {
      ["few of its pages"] = {},
      ["most of its pages"] = { pool = 70 },
      ["pages of one behind a window"] = { page = 1, pool = 6000, options = { window_left = 50 } },
      ["FP8 with a scale for each token"] = { kv_dtype = "e4m3", block = 64, scale_dtype = "f32" },
    } do
      it("gives the same bits with " .. name .. ", in a graph and after updates on the device", function()
        local steps = { build(merge(description, { kv_lens = { 5 } })) }
        steps[2] = build(merge(description, { kv_lens = { 700, 0, 33 }, seed = 2 }))
        local first, capacity = steps[1], { requests = 3, kv_len = 700, kv_tokens = description.page and 733 }
        local plan = first:plan { capacity = capacity, device_updates = true }
        local q, k, v = steps[2].q, first.k:clone(), keys_last(first.v)
        local function scales_of(step)
          local given = step.options
          local v_scales = given.v_block_scales and keys_last(given.v_block_scales)
          return { k_block_scales = given.k_block_scales and given.k_block_scales:clone(), v_block_scales = v_scales }
        end
        local scales = scales_of(first)
        local graph, out, lse = fi.capture(function() return plan:run(q, k, v, scales) end)
        for i = 1, 4 do
          local step = steps[i % 2 + 1]
          k:copy(step.k)
          v:copy(step.v)
          for scale, tensor in pairs(scales) do
            tensor:copy(step.options[scale])
          end
          plan:update(step:device_tables(), { on_device = i > 2 })
          local want_out, want_lse = plan:run(q, step.k, step.v, scales_of(step))
          verify.identical(want_out, want_lse, plan:run(q, k, v, scales))
          graph:replay()
          verify.identical(want_out, want_lse, out, lse)
          verify.results(step, plan:run(step.q, k, v, scales))
        end
      end)
    end

    it("takes memory for the capacity's pages, not for its own", function()
      local problem = build { kv_lens = { 5, 20, 9 } }
      local plan, v = problem:plan(), keys_last(problem.v)
      collectgarbage()
      local before = fi.bytes_in_use()
      local graph <close>, out, lse = fi.capture(function() return plan:run(problem.q, problem.k, v) end)
      assert.is_true(fi.bytes_in_use() - before < 2000 * 16 * 2 * 64 * 2 // 20)
      graph:replay()
      verify.results(problem, out, lse)
    end)
  end)
end)

describe("kv_lens beside kv_indices", function()
  devices.each(function(device)
    local on = { device = device }
    local listed = { kv_indptr = { 0, 3, 3, 5 }, kv_indices = { 4, 1, -1, 0, 2 }, kv_lens = { 20, 0, 17 } }
    local blocked = { block_table = { { 4, 1 }, {}, { 0, 2 } }, kv_lens = listed.kv_lens }
    listed.qo_indptr, blocked.qo_indptr = { 0, 1, 1, 2 }, { 0, 1, 1, 2 }

    local function uploaded(changes)
      local tensors = {}
      for name, entries in pairs(merge(listed, changes)) do
        tensors[name] = fi.tensor(entries, "i32", on)
      end
      return tensors
    end

    it("gives attention the keys of a block table, on the host and on the device", function()
      local q, k = fi.randn({ 2, 4, 64 }, "f16", on), fi.randn({ 5, 16, 1, 64 }, "f16", on)
      local out, lse = fi.attention(q, k, k, blocked)
      verify.identical(out, lse, fi.attention(q, k, k, listed))
      local plan = fi.plan(q, k, k, merge(listed, { device_updates = true, capacity = { kv_len = 64 } }))
      plan:update(uploaded(), ON_DEVICE)
      assert(fi.allclose(out, plan:run(q, k, k), { atol = 2e-3 }))
      plan:update(uploaded { kv_lens = { 20, 0, 33 } }, ON_DEVICE)
      refuses("kv_lens[3] is 33", plan.check, plan)
    end)

    it("gives an append the same slots", function()
      local new, caches = fi.randn({ 2, 1, 64 }, "f16", on), {}
      for i, tables in ipairs { blocked, listed, uploaded() } do
        caches[i] = fi.zeros({ 5, 16, 1, 64 }, "f16", on)
        fi.append_kv(new, new, caches[i], caches[i]:clone(), tables)
        assert.same(caches[1]:totable(), caches[i]:totable())
      end
      assert.same(new:select(1, 1):totable(), caches[3]:select(1, 2):select(1, 4):totable())
    end)
  end)
end)

describe("sinks", function()
  devices.each(function(device)
    it("may have any float dtype, at planning and at a run", function()
      local problem = problems.build(
        { device = device },
        { kv_lens = { 40, 0 }, q_heads = 4, sinks = { 4, -1, 0.5, 2 } }
      )
      local out, lse = problem:run()
      local plan = problem:plan { sinks = fi.zeros({ 4 }, "bf16", { device = device }) }
      for _, dtype in ipairs { "f16", "bf16", "f32", "f64", "e4m3", "e5m2" } do
        local sinks = problem.options.sinks:to(dtype)
        verify.identical(out, lse, problem:run { sinks = sinks })
        verify.identical(out, lse, problem:run_plan(plan, { sinks = sinks }))
      end
      refuses(
        "sinks is i32 [4], but must be float [4]",
        problem.run,
        problem,
        { sinks = problem.options.sinks:to "i32" }
      )
    end)
  end)
end)
