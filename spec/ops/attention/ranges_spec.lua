-- Options that narrow a request's keys: kv_lens over ragged KV, kv_skip and attention_chunk.
local common = require "spec.support.common"
local configs = require "spec.support.configs"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local list, merge, refuses = common.list, common.merge, common.refuses

-- Checks a call, and a plan that the device has updated.
local function check(target, description)
  local problem = problems.build(target, description)
  verify.run(problem)
  if description.form == "single" then return end
  local plan = problem:plan { device_updates = true }
  plan:update(problem:device_tables(), { on_device = true })
  verify.results(problem, problem:run_plan(plan))
end

describe("attention", function()
  configs.each(function(target)
    local on_cpu = target.device == "cpu"
    local batch = on_cpu and { q_lens = { 7, 1, 0, 5 }, kv_lens = { 20, 33, 4, 2 }, q_heads = 2, dim = 8 }
      or { q_lens = { 300, 1, 0, 40 }, kv_lens = { 700, 1000, 4, 20 }, q_heads = 4, kv_heads = 2 }
    local SKIPS, CHUNK = { 21, 160, 3, 0 }, on_cpu and 6 or 100

    it(
      "takes the first kv_lens keys of each ragged stretch",
      function() check(target, merge(batch, { form = "ragged", spare = { 5, 0, 9, 70 }, options = { causal = true } })) end
    )

    for _, form in ipairs(problems.batch_forms) do
      it("leaves out the keys of kv_skip in the " .. form .. " form", function()
        local skipping = merge(batch, { form = form, kv_skip = SKIPS })
        check(target, skipping)
        check(
          target,
          merge(skipping, { mask = 0.6, alibi = true, options = { causal = true, attention_chunk = CHUNK } })
        )
      end)
    end

    it("counts given positions from the first key that kv_skip keeps", function()
      local options = { causal = true, kv_step = 2, attention_chunk = CHUNK, batch_invariant = not target.config }
      local starts = { q_start = { 25, -9, 0, 4 }, kv_start = { 7, -40, 0, 3 } }
      check(target, merge(batch, starts, { kv_skip = SKIPS, options = options }))
    end)

    it("sees only the query's own chunk", function()
      local function run(options)
        return problems.uniform(target, { form = "single", q_lens = { 7 }, kv_lens = { 5 }, options = options }):run()
      end
      local NONE, THREE = -math.huge, math.log(3, 2) -- the queries are at -2 to 4
      verify.values({ 0, 0, 1, 1, 1, 3.5, 3.5 }, { NONE, NONE, THREE, THREE, THREE, 1, 1 }, run { attention_chunk = 3 })
      verify.values(
        { 0, 0, 0, 0.5, 1.5, 3, 3.5 },
        { NONE, NONE, 0, 1, 1, 0, 1 },
        run { attention_chunk = 3, causal = true, window_left = 1 }
      )
      check(target, merge(batch, { options = { attention_chunk = CHUNK } }))
      check(target, merge(batch, { options = { attention_chunk = 0x7fffffff } }))
    end)

    it("ignores values in chunks that no query is in", function()
      local function value(j) return (j < 3 * CHUNK or j >= 5 * CHUNK) and 0 / 0 or 2 + math.sin(j) end
      local description = { q_lens = { CHUNK }, kv_lens = { 6 * CHUNK }, key = value, value = value, dim = batch.dim }
      local options = { attention_chunk = CHUNK }
      check(target, merge(description, { q_start = { 3 * CHUNK + 2 }, options = options }))
    end)

    it("does not look at the ids of pages that kv_skip leaves out", function()
      local problem = problems.build(target, merge(batch, { form = "block", kv_skip = SKIPS }))
      local out, lse = problem:run()
      problem.tables.block_table[1][1], problem.tables.block_table[2][10] = -1, 1 << 30
      verify.identical(out, lse, problem:run())
    end)

    if on_cpu then return end

    it("gives mods the positions and the length of the keys that kv_skip keeps", function()
      local problem = problems.build(target, merge(batch, { kv_skip = SKIPS, options = { causal = true } }))
      local mods = { causal = false, mask_mod = "kv_pos <= q_idx + kv_len - q_len", score_mod = "score" }
      verify.results(problem, problem:run(mods))
      mods.score_mod = "score + (q_pos == q_idx + kv_len - q_len && kv_pos < kv_len ? 0 : 9)"
      verify.results(problem, problem:run(mods))
    end)
  end)

  devices.each(function(device)
    local function build(more)
      local description = { form = "ragged", q_lens = { 2, 3 }, kv_lens = { 9, 4 }, spare = { 1, 2 } }
      return problems.build({ device = device }, merge(description, more))
    end

    it("takes one kv_skip for all requests, which may leave a request no keys", function()
      local problem = build { spare = { 0, 0 } }
      problem.tables.kv_skip = 6
      local out, lse = problem:run()
      verify.results(build { kv_lens = { 9, 4 }, spare = { 0, 0 }, options = { kv_skip = { 6, 4 } } }, out, lse)
      verify.values(list(3, 0), list(3, -math.huge), out:narrow(1, 3, 3), lse:narrow(1, 3, 3))

      local plan = problem:plan { device_updates = true, kv_skip = 0 }
      problem.tables.kv_skip = nil
      plan:update(merge(problem:device_tables(), { kv_skip = 6 }), { on_device = true })
      assert.is_true(fi.allclose(problem:run_plan(plan), out, { atol = 2e-3 }))
    end)

    it("takes tables for any cache in a plan that was made from an empty one", function()
      local problem = build()
      local none = fi.empty({ 0, 1, 64 }, "f16", { device = device })
      for _, on_device in ipairs { false, true } do
        local capacity = { requests = 2, q_len = 3, kv_len = 9 }
        local options = { qo_indptr = { 0 }, kv_indptr = { 0 }, capacity = capacity, device_updates = on_device }
        local plan = fi.plan(none, none, none, options)
        plan:update(problem:device_tables(), { on_device = on_device })
        verify.results(problem, problem:run_plan(plan))
        refuses("k has 5 tokens, but the plan's tables need 17", function()
          plan:run(problem.q, problem.k:narrow(1, 1, 5), problem.v:narrow(1, 1, 5))
          fi.sync()
        end)
      end
    end)

    it("refuses bad ranges on the host", function()
      local problem = build()
      local function fails(message, options) refuses(message, problem.run, problem, options) end
      fails("kv_lens[2] is 7, but must be from 0 to 6, the request's tokens in kv_indptr", { kv_lens = { 9, 7 } })
      fails("kv_indptr has a length of 2, but must have 3", { kv_indptr = { 0, 9 } })
      fails("kv_skip is -1 for request 2, but must not be negative", { kv_skip = { 0, -1 } })
      fails("kv_skip has a length of 1, but must have 2", { kv_skip = { 0 } })
      fails("attention_chunk", { attention_chunk = 0 })

      local plain, skipping = problem:plan(), problem:plan { kv_skip = 1 }
      refuses("kv_skip is given, but the plan was", plain.update, plain, merge(problem.tables, { kv_skip = 1 }))
      refuses("kv_skip is missing", skipping.update, skipping, problem.tables)
    end)

    it("refuses bad ranges on the device", function()
      local problem = build { kv_skip = { 1, 0 } }
      local plan = problem:plan { device_updates = true }
      for name, case in pairs { kv_lens = { { 9, 7 }, "kv_lens[2] is 7" }, kv_skip = { { 0, -3 }, " is -3" } } do
        local bad = { [name] = fi.tensor(case[1], "i32", { device = device }) }
        plan:update(merge(problem:device_tables(), bad), { on_device = true })
        refuses(case[2], plan.check, plan)
      end
    end)

    it("is refused kv_skip and attention_chunk by a cascade", function()
      local problem = build()
      for _, name in ipairs { "kv_skip", "attention_chunk" } do
        local options = merge(problem.tables, { prefix = { kv_indptr = { 3, 6 } }, [name] = 2 })
        refuses(name .. " is not supported", fi.cascade, problem.q, problem.k, problem.v, options)
      end
    end)
  end)
end)
