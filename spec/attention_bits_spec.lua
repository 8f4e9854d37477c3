-- Results that must be the same to the bit.
local common = require "spec.support.common"
local configs = require "spec.support.configs"
local fi = require "fi"
local problems = require "spec.support.problems"
local random = require "spec.support.random"
local verify = require "spec.support.verify"

local list, merge = common.list, common.merge

describe("attention", function()
  configs.each(function(target)
    local on_cpu = target.device == "cpu"

    for name, q_lens in pairs { decode = { 1, 1, 1, 1 }, mixed = { 1, 40, 1, 3 } } do
      it("gives the same bits on 100 runs of a " .. name .. " batch", function()
        local kv_lens = on_cpu and { 90, 40, 0, 7 } or { 9000, 1500, 0, 77 }
        local problem = problems.build(target, { q_lens = q_lens, kv_lens = kv_lens, q_heads = 4, kv_heads = 2 })
        local plan = problem:plan()
        local out, lse = problem:run_plan(plan)
        verify.results(problem, out, lse)
        local runs = list(100, function() return { problem:run_plan(plan) } end) -- queued with no wait between
        for _, run in ipairs(runs) do
          verify.identical(out, lse, table.unpack(run))
        end
        verify.identical(out, lse, problem:run_plan(problem:plan()))
      end)
    end

    for _, q_len in ipairs { 200, 3, 1 } do
      it(("gives %d batch-invariant queries the same bits alone and among 63 requests"):format(q_len), function()
        local draw, chosen = random(q_len), 41
        local q_lens = list(64, function() return draw:chance(0.8) and 1 or draw:between(0, on_cpu and 9 or 300) end)
        local kv_lens = list(64, function() return draw:between(0, on_cpu and 100 or 5000) end)
        q_lens[chosen], kv_lens[chosen] = q_len, 3000
        local crowd = problems.build(target, {
          form = "block",
          q_lens = q_lens,
          kv_lens = kv_lens,
          q_heads = on_cpu and 1 or 4,
          kv_heads = on_cpu and 1 or 2,
          options = { causal = true, batch_invariant = true },
        })
        local function own_rows(tensor) return tensor:narrow(1, crowd.qo_indptr[chosen] + 1, q_len) end
        local out, lse = crowd:run()
        verify.by_reference(crowd, out, lse)

        local alone = setmetatable(merge(crowd, { q = own_rows(crowd.q) }), getmetatable(crowd))
        alone.tables =
          { qo_indptr = { 0, q_len }, block_table = { crowd.tables.block_table[chosen] }, kv_lens = { 3000 } }
        out, lse = own_rows(out), own_rows(lse)
        verify.identical(out, lse, alone:run())
        verify.identical(out, lse, alone:run { sms = 5 })
        verify.identical(
          out,
          lse,
          alone:run_plan(alone:plan { capacity = { requests = 9, q_len = 500, kv_len = 9000 } })
        )
      end)
    end

    it("lets a run read what the one before it wrote", function()
      local problem = problems.build(target, { kv_lens = { on_cpu and 50 or 3000, 20 }, q_heads = 4, kv_heads = 2 })
      local function chain(options, between)
        local plan, q, lse = problem:plan(options), problem.q, nil
        for _ = 1, 20 do
          q, lse = plan:run(q, problem.k, problem.v, { scale = 2 })
          between()
        end
        return q, lse
      end
      local out, lse = chain({ pdl = false }, fi.sync)
      verify.identical(out, lse, chain({}, function() end))
    end)
  end)
end)
