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

    for _, q_len in ipairs { 200, 16, 3, 1 } do
      it(("gives %d batch-invariant queries the same bits alone and among 63 requests"):format(q_len), function()
        local draw, chosen, keys = random(q_len), 41, q_len == 16 and not on_cpu and 13000 or 3000
        local q_lens = list(64, function() return draw:chance(0.8) and 1 or draw:between(0, on_cpu and 9 or 300) end)
        local kv_lens = list(64, function() return draw:between(0, on_cpu and 100 or 5000) end)
        q_lens[chosen], kv_lens[chosen] = q_len, keys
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
          { qo_indptr = { 0, q_len }, block_table = { crowd.tables.block_table[chosen] }, kv_lens = { keys } }
        out, lse = own_rows(out), own_rows(lse)
        verify.identical(out, lse, alone:run())
        verify.identical(out, lse, alone:run { sms = 5 })
        verify.identical(
          out,
          lse,
          alone:run_plan(alone:plan { capacity = { requests = 9, q_len = 500, kv_len = 19000 } })
        )
      end)
    end

    for _, case in ipairs {
      { "causal", {} },
      { "a window over FP8 pages", { kv_dtype = "e4m3", options = { window_left = 300 } } },
      { "a window and ALiBi", { alibi = true, form = "block", options = { window_left = 77 } } },
      { "MLA", { dim = 576, q_heads = 16, kv_heads = 1, page = 64 } },
      { "a long history", { history = 32500 } },
    } do
      it("gives a batch-invariant row the same bits in any chunk, whatever follows it: " .. case[1], function()
        local shape = merge({ form = "block", dtype = "bf16", q_heads = 6, kv_heads = 2, dim = 128 }, case[2])
        local tokens, history = 700, shape.history or 0
        if on_cpu then
          tokens, history, shape.q_heads, shape.kv_heads = 260, 0, 1, 1
        end
        shape.options = merge(shape.options, { causal = true, batch_invariant = true, out_dtype = "f32" })
        shape.options.scale = 3 / math.sqrt(shape.dim) -- scores of deviation 3, whose maximum often moves
        local problem = problems.build(target, merge(shape, { q_lens = { tokens }, kv_lens = { history + tokens } }))
        local out, lse = problem:run()
        local q = problem.q
        local function rows(first, count, ...)
          verify.identical(out:narrow(1, first + 1, count), lse:narrow(1, first + 1, count), ...)
        end

        for _, chunk in ipairs { { 0, 128 }, { 0, 131 }, { 129, 131 }, { 1, tokens - 1 }, { tokens - 128, 128 } } do
          local first, count = table.unpack(chunk)
          local tables = { qo_indptr = { 0, count }, kv_lens = { history + first + count } }
          local options = merge(problem.tables, problem.options, tables, { config = target.config })
          rows(first, count, fi.attention(q:narrow(1, first + 1, count), problem.k, problem.v, options))
        end

        for _, kept in ipairs { 257, 130, 67, 3 } do
          local later = q:narrow(1, kept + 1, tokens - kept)
          later:copy(fi.randn(later.shape, "bf16", { device = target.device, seed = kept }) * (kept == 67 and 1e4 or 4))
          local new_out, new_lse = problem:run()
          rows(0, kept, new_out:narrow(1, 1, kept), new_lse:narrow(1, 1, kept))
        end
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
