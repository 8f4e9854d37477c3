-- Long requests, the memory that plans take, and batches that take two passes.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local list, merge = common.list, common.merge

local MIB = 1 << 20
local FAMILIES = { ["the planner's choice"] = {}, ["the mma family"] = { family = "mma" } }

-- Two rows of a causal request that end at row `last` are a request of their own, with the first `last` keys.
local function verify_rows(problem, last, out, lse)
  local function rows(tensor) return tensor:narrow(1, last - 1, 2) end
  local part = merge(problem, {
    description = merge(problem.description, { q_lens = { 2 }, kv_lens = { last }, seed = last }),
    q = rows(problem.q),
    k = problem.k:narrow(1, 1, last),
    v = problem.v:narrow(1, 1, last),
  })
  verify.by_reference(part, rows(out), rows(lse))
end

local function prefill_workspace(device, dim)
  local q <close> = fi.empty({ 16384, 32, dim }, "bf16", { device = device })
  local kv <close> = fi.empty({ 16384, 8, dim }, "bf16", { device = device })
  return fi.plan(q, kv, kv, { causal = true }).workspace
end

local function decode_workspace(device, shape)
  local q = fi.empty({ shape.requests, shape.q_heads, shape.dim }, "bf16", { device = device })
  local page = fi.empty({ 1, 16, shape.kv_heads, shape.dim }, "bf16", { device = device })
  return fi.plan(q, page, page, {
    block_table = fi.zeros({ shape.requests, shape.kv_len // 16 }, "i32", { device = "cpu" }),
    kv_lens = list(shape.requests, shape.kv_len),
  }).workspace
end

-- Returns a function that queues rounds of three steps, and where each round leaves its results. The steps write q,
-- attend, and read the results. q alternates between two values, so a step that runs early finds those of the round
-- before. The copies are merges with an empty state, since those overlap their neighbours as far as they may.
local function rounds_of(problem, plan, queries)
  local out, lse = problem:poisoned()
  local some, none = lse:clone():fill(0), lse:clone():fill(-math.huge)
  local zeros, unused = out:clone():fill(0), lse:clone()
  local results = list(12, function() return { problem:poisoned() } end)
  local function queue()
    for round, result in ipairs(results) do
      fi.merge_state(queries[round % 2 + 1], some, zeros, none, { out = problem.q, lse = unused })
      plan:run(problem.q, problem.k, problem.v, { out = out, lse = lse })
      fi.merge_state(out, lse, zeros, none, { out = result[1], lse = result[2] })
    end
  end
  return queue, results
end

-- What a round must give, from a run that has the GPU to itself.
local function quiet_result(problem, plan, q)
  problem.q:copy(q)
  fi.sync()
  local out, lse = problem:run_plan(plan, { pdl = false })
  verify.by_reference(problem, out, lse)
  return { fi.merge_state(out, lse, out:clone():fill(0), lse:clone():fill(-math.huge), { pdl = false }) }
end

local function verify_rounds(wanted, results)
  for round, result in ipairs(results) do
    local want = wanted[round % 2 + 1]
    verify.identical(want[1], want[2], result[1], result[2])
    result[1]:fill(0 / 0)
    result[2]:fill(0 / 0)
  end
end

describe("attention", function()
  devices.gpu(function(device)
    it("gets sampled rows of a causal prefill of 131,072 tokens right", function()
      local problem = problems.build({ device = device }, {
        form = "single",
        q_lens = { 131072 },
        kv_lens = { 131072 },
        q_heads = 4,
        kv_heads = 2,
        dim = 128,
        dtype = "bf16",
        options = { causal = true },
      })
      for _, config in pairs(FAMILIES) do
        local out, lse = problem:run { config = config }
        assert.is_true(fi.allclose(out, out) and fi.allclose(lse, lse))
        for _, last in ipairs { 2, 4097, 65537, 131072 } do
          verify_rows(problem, last, out, lse)
        end
      end
    end)

    for _, case in ipairs {
      { "wgmma", 128, 2048 },
      { "mma", 128, 2048 },
      { "mma", 64, 1 },
      { "wgmma", 256, 128 },
      { "wgmma", 576, 64 },
      { "mma", 576, 16 },
    } do
      local family, dim, queries = table.unpack(case)
      it(("averages 2^20 ones to 1, for %d queries at D = %d in %s"):format(queries, dim, family), function()
        local on = { device = device, seed = 1 }
        local q, k =
          fi.randn({ queries, 1, dim }, "bf16", on), fi.randn({ 1 << 20, 1, dim }, "bf16", merge(on, { seed = 2 }))
        local v = (dim == 576 and k:narrow(3, 1, 512) or k:clone()):fill(1)
        for _, splits in ipairs { 1, false } do
          local config = { family = family, splits = splits or nil }
          local out = fi.attention(q, k, v, { out_dtype = "f32", scale = 0.1, config = config })
          assert.is_true(fi.allclose(out, out:clone():fill(1), { rtol = 0, atol = 5e-4 }))
        end
        k:free()
        v:free()
      end)
    end

    it("joins segments of keys whose scores differ, also where a mask_mod skips some", function()
      local function key(j) return (j // 32768 == 1 and 0.05 or 0) + math.sin(j) / 50 end
      for _, config in pairs(FAMILIES) do
        for _, shape in ipairs { { q_heads = 2 }, { q_lens = { 70 }, q_heads = 2 } } do
          local description = merge(shape, { form = "ragged", kv_lens = { 100000 }, dim = 8, query = 8, key = key })
          local problem = problems.build({ device = device, config = merge(config, { splits = 1 }) }, description)
          verify.run(problem)
          local out, lse = problem:run { mask_mod = "kv_pos >= q_pos - 60000" }
          problem.options.window_left = 60000
          verify.results(problem, out, lse)
        end
      end
    end)

    for _, dim in ipairs { 128, 256 } do
      it(("plans 16,384 tokens at D = %d in under 64 MiB"):format(dim), function()
        local bytes = prefill_workspace(device, dim)
        assert(bytes < 64 * MIB, ("the plan takes %d bytes"):format(bytes))
      end)
    end

    for _, shape in ipairs {
      { requests = 1, kv_len = 1 << 20, q_heads = 32, kv_heads = 8, dim = 128 },
      { requests = 256, kv_len = 32768, q_heads = 32, kv_heads = 8, dim = 128 },
      { requests = 64, kv_len = 4096, q_heads = 8, kv_heads = 1, dim = 128 },
      { requests = 64, kv_len = 4096, q_heads = 128, kv_heads = 8, dim = 128 },
      { requests = 32, kv_len = 4096, q_heads = 16, kv_heads = 8, dim = 256 },
    } do
      it("plans decode of " .. common.show(shape) .. " in under 32 MiB", function()
        local bytes = decode_workspace(device, shape)
        assert(bytes < 32 * MIB, ("the plan takes %d bytes"):format(bytes))
      end)
    end

    -- A declared capacity makes room for decode however little of it there is.
    for name, batch in pairs {
      ["long prefill"] = { q_lens = { 1, 3000, 1 }, kv_lens = { 40, 3000, 7 }, capacity = { requests = 64 } },
      ["long decode"] = { q_lens = { 1, 1, 40, 1, 1 }, kv_lens = { 30000, 9000, 40, 0, 21001 } },
    } do
      for family, config in pairs(FAMILIES) do
        it(("keeps two passes with a %s in order with their neighbours, in %s"):format(name, family), function()
          local problem = problems.build({ device = device }, {
            q_lens = batch.q_lens,
            kv_lens = batch.kv_lens,
            q_heads = 8,
            kv_heads = 2,
            dim = 128,
            dtype = "bf16",
            options = { causal = true },
          })
          local plan = problem:plan { capacity = batch.capacity, config = config }
          assert.matches("^%a+: [^;]+; mma: [^;]+$", plan.kernels)
          local queries = { problem.q:clone(), fi.randn(problem.q.shape, "bf16", { device = device, seed = 99 }) }
          local wanted = list(2, function(i) return quiet_result(problem, plan, queries[i]) end)
          local queue, results = rounds_of(problem, plan, queries)

          fi.current_stream():sleep(5) -- so that all the launches are queued before the first starts
          queue()
          verify_rounds(wanted, results)
          local graph <close> = fi.capture(queue)
          for _ = 1, 3 do
            graph:replay()
            verify_rounds(wanted, results)
          end
        end)
      end
    end
  end)
end)
