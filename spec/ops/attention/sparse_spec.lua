-- Attention to the keys that `indices` names. Every slot that no index names holds NaN.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local formats = require "spec.support.formats"
local problems = require "spec.support.problems"
local sweep = require "spec.support.sweep"
local verify = require "spec.support.verify"

local list, merge, refuses = common.list, common.merge, common.refuses

local MOST = (1 << 31) - 1

describe("attention with indices", function()
  devices.each(function(device)
    -- The Lua formulas, which judge the CPU, are slow.
    local on_cpu = device == "cpu"
    local long, count, many = on_cpu and 40 or 1500, on_cpu and 9 or 330, on_cpu and 3 or 128

    local function build(base, changes)
      local description = merge(base, changes)
      description.options = merge(base.options, description.options)
      return problems.build({ device = device }, description)
    end

    local gqa = {
      dtype = "bf16",
      q_heads = 8,
      kv_heads = 2,
      dim = 128,
      q_lens = { 3, 1, 0, 2, 2 },
      kv_lens = { long, 17, 5, 0, 1 },
      indices = { count = count, by_head = true },
      options = { causal = true },
    }
    local latent = merge(gqa, {
      q_heads = many,
      kv_heads = 1,
      dim = 576,
      page = on_cpu and 4 or 64,
      indices = { count = count },
      options = { causal = true, scale = 0.05 },
    })

    it("sees just the keys that are named", function()
      local function choose(_, i) return i == 0 and { 7, -1, 1, 10, MOST } or { -1, 10, MOST, -MOST - 1, 1 << 29 } end
      local problem = build(gqa, {
        q_lens = { 2 },
        kv_lens = { 10 },
        query = 0,
        value = function(j) return j end,
        indices = { count = 5, choose = choose },
        options = { causal = false },
      })
      verify.values({ 4, 0 }, { 1, -math.huge }, problem:run())
    end)

    it("takes a list for each head, or one for all", function()
      verify.run(build(gqa, { sinks = true, rows = 11, first_row = 1 }))
      verify.run(build(gqa, { form = "block", page = 5, layout = "HND", indices = { count = count } }))
      verify.run(build(gqa, { options = { config = not on_cpu and { splits = 3 } or nil } }))
    end)

    it("keeps the planned indices, and takes blocks far longer than the keys", function()
      local q = fi.zeros({ 1, 1, 8 }, "bf16", { device = device })
      local kv = fi.zeros({ 4, 1, 8 }, "bf16", { device = device })
      local plan = fi.plan(q, kv, kv, { indices = { { 3, 0, 9 } } })
      collectgarbage()
      assert.near(1, select(2, plan:run(q, kv, kv)):item(), 1e-5)
      if not on_cpu then return end
      local indices = fi.full({ 1, 4096 }, -1, "i32", { device = device })
      indices:narrow(2, 1, 1):fill(0)
      assert.near(2, select(2, fi.attention(q, kv, kv, { indices = indices, index_block = 65536 })):item(), 1e-5)
    end)

    it("takes no entries at all", function() verify.run(build(gqa, { indices = { count = 0 } })) end)

    it("takes indices of any strides", function()
      local problem = build(gqa)
      local out, lse = problem:run()
      verify.identical(
        out,
        lse,
        problem:run { indices = problem.options.indices:transpose(1, 3):clone():transpose(1, 3) }
      )
    end)

    it(
      "takes blocks, of which the last may be partial",
      function() verify.run(build(gqa, { indices = { count = 12, by_head = true }, options = { index_block = 16 } })) end
    )

    it("reads no key that a rule hides", function()
      local function value(j) return (j < 10 or j > 20) and 0 / 0 or 1 end
      for _, base in ipairs { gqa, latent } do
        verify.run(build(base, {
          q_lens = { 1 },
          kv_lens = { 30 },
          q_start = { 20 },
          key = value,
          value = value,
          indices = {
            count = 30,
            choose = function()
              return list(30, function(n) return 30 - n end)
            end,
          },
          options = { window_left = 10 },
        }))
      end
    end)

    for _, heads in ipairs { 2, many } do
      it(("keeps every step of the scores, with %d heads"):format(heads), function()
        local function bias(_, head, i, j) return (j % 7 == 3 or j % 5 == head) and -math.huge or math.sin(head + i + j) end
        local function shown(request, _, i, j) return (j % 11 == 5 or (i + j + request) % 3 == 0) and 0 or 1 end
        verify.run(build(gqa, {
          q_heads = heads,
          kv_heads = 1,
          dim = 64,
          q_lens = { 2, 2 },
          kv_lens = { 40, 40 },
          kv_skip = { 3, 20 },
          indices = { count = 36 },
          value = function(j) return (j % 7 == 3 or j % 11 == 5) and 0 / 0 or math.cos(j) + 2 end,
          alibi = true,
          bias = { over = "hqk", value = bias },
          broadcast_mask = { over = "bqk", value = shown },
          options = { soft_cap = 2.5 },
        }))
      end)
    end

    it("gathers latents", function()
      verify.run(build(latent, { sinks = true }))
      verify.run(build(latent, { q_heads = on_cpu and 1 or 72, options = { sms = 2 } }))
    end)

    for _, format in ipairs { "deepseek-v3.2", "deepseek-v4", "deepseek-v4.1", "deepseek-v4.1-fp4" } do
      it("gathers from " .. format, function()
        local packed = merge(latent, { kv_format = format, dim = formats.packings[format].dim })
        verify.run(build(packed))
        verify.run(build(packed, { options = { sms = 3 } }))
        if format ~= "deepseek-v4" then return end
        verify.run(build(packed, { q_heads = 2, page = 3 }))
        verify.run(build(packed, { dtype = "f16", page = 3 }))
      end)
    end

    it(
      "gathers from NVFP4",
      function() verify.run(build(gqa, { kv_format = "fp4", block = 16, scale_dtype = "e4m3" })) end
    )

    it("takes pages with no tables as one request", function()
      local problem = build(latent, { form = "slots", q_lens = { 3 }, kv_lens = { 5 * latent.page } })
      verify.run(problem)
      local plan = problem:plan()
      verify.results(problem, problem:run_plan(plan))
      refuses("made for pages with none", plan.update, plan, { block_table = { { 0 } }, kv_lens = { 1 } })
      problem.k, problem.v = problem.k:narrow(1, 1, 4), problem.v:narrow(1, 1, 4)
      refuses("a plan with no tables is for exactly", problem.run_plan, problem, plan)
    end)

    it("takes new indices at a run, and new tables from the host or the device", function()
      for _, base in ipairs { gqa, latent } do
        local roomy = merge(base, { pool = long, rows = 8 })
        local plan = build(roomy):plan { device_updates = true }
        local changes =
          { seed = 2, q_lens = { 1, 3, 2 }, kv_lens = { 9, long - 1, 30 }, indices = { count = count - 2 } }
        local problem = build(roomy, changes)
        plan:update(problem.tables)
        verify.results(problem, problem:run_plan(plan, { indices = problem.options.indices }))
        problem:update_on_device(plan)
        verify.results(problem, problem:run_plan(plan, { indices = problem.options.indices }))
      end
    end)

    it("reads indices at each replay of a graph", function()
      local page_ids = list(long, function(i) return i - 1 end)
      local first, second = build(gqa, { page_ids = page_ids }), build(gqa, { seed = 2, page_ids = page_ids })
      local plan, stream = first:plan(), fi.stream { device = device }
      local out, lse = first:poisoned()
      local graph = fi.capture(
        function() plan:run(first.q, first.k, first.v, { out = out, lse = lse }) end,
        { stream = stream }
      )
      first:take_data(second)
      first.options.indices:copy(second.options.indices)
      graph:replay()
      verify.results(second, out, lse)
    end)

    it("gives a query the same bits in any batch, with batch_invariant", function()
      for _, base in ipairs { gqa, latent } do
        local tokens = on_cpu and 3 or 140
        local changes = { form = "slots", page = 4, q_lens = { tokens }, kv_lens = { long } }
        local problem = build(base, merge(changes, { options = { causal = false, batch_invariant = true } }))
        local out, lse = problem:run()
        problem.q = problem.q:narrow(1, 2, 1)
        local alone = { indices = problem.options.indices:narrow(1, 2, 1), sms = 5 }
        verify.identical(out:narrow(1, 2, 1), lse:narrow(1, 2, 1), problem:run(alone))
      end
    end)

    it("names what is wrong", function()
      local problem = build(gqa)
      local indices, run = problem.options.indices, problem.run
      refuses("it must be i32 [8, n] or [8, 2, n]", run, problem, { indices = indices:to "i64" })
      refuses("it must be i32 [8, n] or [8, 2, n]", run, problem, { indices = indices:narrow(1, 1, 7) })
      refuses("it must be i32 [8, n] or [8, 2, n]", run, problem, { indices = indices:narrow(2, 1, 1) })
      refuses("index_block is 65537, but may be at most", run, problem, { index_block = 65537 })
      refuses("mask_mod and indices are both given", run, problem, { mask_mod = "true" })
      local narrow = problem:plan { indices = indices:narrow(3, 1, 4) }
      refuses("but the plan takes at most 4", problem.run_plan, problem, narrow, { indices = indices })
      problem.options.indices = nil
      refuses("index_block is given, but indices is not", run, problem, { index_block = 2 })
      refuses("indices is not supported", fi.cascade, problem.q, problem.k, problem.v, { indices = indices })
    end)
  end)

  it("refuses indices in a run of a plan without them", function()
    local problem = problems.build({ device = "cpu" }, {})
    refuses("the plan was made without it", problem.run_plan, problem, problem:plan(), { indices = { { 0 } } })
  end)

  describe(
    "on the CPU, against the formulas",
    function() sweep.declare(it, { device = "cpu" }, sweep.FIRST_GATHERED, 2 * sweep.GATHERED_SEEDS, true) end
  )

  devices.gpu(function(device)
    local on = { device = device }

    it("gives score_mod the positions of the keys", function()
      local description = { q_heads = 4, q_lens = { 3 }, kv_lens = { 300 }, indices = { count = 70 } }
      local problem = problems.build(on, merge(description, { alibi = list(4, 0.03125) }))
      local slopes = problem.options.alibi_slopes
      problem.options.alibi_slopes = nil
      local out, lse =
        problem:run { score_mod = "score - slope[head] * abs(q_pos - kv_pos)", params = { slope = slopes } }
      problem.options.alibi_slopes = slopes
      verify.results(problem, out, lse)
    end)

    it("needs little workspace for a long prompt", function()
      local q, k = fi.empty({ 8192, 128, 576 }, "bf16", on), fi.empty({ 2048, 64, 1, 576 }, "bf16", on)
      local options = { indices = fi.empty({ 8192, 2048 }, "i32", on), scale = 0.05 }
      assert.is_true(fi.workspace_size(q, k, k:narrow(4, 1, 512), options) < 64 << 20)
    end)
  end)
end)
