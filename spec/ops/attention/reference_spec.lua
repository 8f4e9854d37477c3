-- The CPU reference judges the GPU, and the Lua formulas judge the reference.
local common = require "spec.support.common"
local fi = require "fi"
local problems = require "spec.support.problems"
local sweep = require "spec.support.sweep"
local verify = require "spec.support.verify"

local cpu = { device = "cpu" }

describe("the attention reference", function()
  local features = {
    { options = {} },
    { options = { causal = true } },
    { options = { window_left = 3 } },
    { options = { window_right = 2 } },
    { options = { window_left = 0, window_right = 0 } },
    { options = { window_left = -1, window_right = -7 } },
    { options = { window_left = 1 << 40, window_right = 1 << 40 } },
    { options = { causal = true, window_left = 4, window_right = 3 } },
    { options = { scale = 0.4, k_scale = 0.5, v_scale = -3 } },
    { options = { scale = 0 } },
    { options = { scale = -0.3 } },
    { options = { soft_cap = 0.7 } },
    { options = { soft_cap = 0 } },
    { options = { lse_base = "e" }, sinks = true },
    { options = { config = { family = "wgmma", splits = 3 }, sms = 2, pdl = false, batch_invariant = true } },
    { alibi = true },
    { mask = 0.4 },
    { kv_dtype = "e4m3" },
    { kv_dtype = "e5m2" },
    { options = { causal = true, window_left = 6, soft_cap = 2, k_scale = 2 }, sinks = true, alibi = true, mask = 0.7 },
  }

  for _, feature in ipairs(features) do
    it("follows the formulas with " .. common.show(feature), function()
      for _, form in ipairs(problems.forms) do
        local batch = form == "single" and { q_lens = { 5 }, kv_lens = { 11 } }
          or { q_lens = { 3, 0, 6, 2, 1 }, kv_lens = { 11, 4, 4, 0, 9 }, first_row = 1, rows = 15 }
        local shape = { form = form, dtype = "f32", q_heads = 6, kv_heads = 2, dim = 16, v_dim = 8, page = 4 }
        verify.run(problems.build(cpu, common.merge(shape, batch, feature)))
      end
    end)
  end

  it("takes k and v of different dtypes", function()
    local problem = problems.build(cpu, { q_lens = { 2 }, kv_lens = { 9 }, kv_dtype = "e4m3" })
    problem.v = problem.v:to "f16"
    verify.run(problem)
  end)

  it("keeps the NaN of an invisible key out of a result", function()
    local function index_or_nan(j) return j < 2 and 0 / 0 or j end
    local hidden = { kv_lens = { 6 }, key = index_or_nan, value = index_or_nan }
    verify.values({ 3.5 }, { 2 }, problems.uniform(cpu, hidden):run { window_left = 3 })
    hidden.mask = function(_, _, j) return j >= 2 end
    verify.values({ 3.5 }, { 2 }, problems.uniform(cpu, hidden):run())
  end)

  it("passes on the NaN of a visible key", function()
    local out, lse =
      problems.uniform(cpu, { key = function() return 0 / 0 end }):run { out = fi.zeros({ 1, 1, 64 }, "f16", cpu) }
    assert.equal("nan", tostring(out:totable()[1][1][1]):match "nan")
    assert.equal("nan", tostring(lse:item()):match "nan")
  end)

  sweep.declare(it, cpu, 0, 160, true)
  sweep.declare(it, cpu, sweep.FIRST_ENCODED, sweep.ENCODED_SEEDS, true)
  sweep.declare(it, cpu, sweep.FIRST_RESTRICTED, 160, true)
end)

describe("the check of results", function()
  local long = { form = "block", q_heads = 2, kv_lens = { 20000 }, dim = 128, page = 64 }

  for _, dtype in ipairs { "f16", "bf16" } do
    it("fails " .. dtype .. " results that miss 64 keys of 20,000", function()
      local problem = problems.build(cpu, common.merge(long, { dtype = dtype }))
      local out, lse = problem:run()
      verify.by_reference(problem, out, lse)

      local pages = { table.unpack(problem.tables.block_table[1]) }
      table.remove(pages, 100)
      local short_out, short_lse = problem:run { block_table = { pages }, kv_lens = { 20000 - 64 } }
      common.refuses("relative error", verify.by_reference, problem, short_out, lse)
      common.refuses("lse[1][1]", verify.by_reference, problem, out, short_lse)
    end)
  end

  it("fails a wrong row in its sample, and a NaN outside it", function()
    local problem = problems.build(cpu, { q_lens = { 400 }, kv_lens = { 4000 }, options = { causal = true } })
    local out, lse = problem:run()
    verify.by_reference(problem, out, lse)
    for _, row in ipairs { 1, 400 } do
      local wrong = out:clone()
      wrong:select(1, row):copy(out:select(1, 200))
      common.refuses(("out[%d][1]"):format(row), verify.by_reference, problem, wrong, lse)
    end
    out:select(1, 2):fill(0 / 0)
    common.refuses("outside the sample", verify.by_reference, problem, out, lse)
  end)

  it("fails an empty row that is not exactly empty", function()
    local problem = problems.build(cpu, { kv_lens = { 0 } })
    local out, lse = problem:run()
    common.refuses("lse[1][1]", verify.by_reference, problem, out, fi.full({ 1, 1 }, -1e30, "f32", cpu))
    common.refuses("out[1][1]", verify.by_reference, problem, fi.full({ 1, 1, 64 }, 1e-7, "f16", cpu), lse)
  end)
end)
