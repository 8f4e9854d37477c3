-- Plans for both prefill and decode, whose one kernel runs either pass in each block.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local tracing = require "spec.support.tracing"
local verify = require "spec.support.verify"

local merge = common.merge

local CAPACITY = { requests = 6, q_len = 200, q_tokens = 210, kv_len = 900 }
local BATCHES = {
  { q_lens = { 1, 1, 1 }, kv_lens = { 900, 0, 33 } },
  { q_lens = { 200, 1, 0, 2 }, kv_lens = { 700, 500, 4, 90 }, first_row = 3 },
  { q_lens = { 70 }, kv_lens = { 300 } },
  { q_lens = { 0 }, kv_lens = { 8 } },
  { q_lens = { 1, 20, 1 }, kv_lens = { 800, 0, 900 } },
}

-- They differ in the passes' families, loaders and numbers of threads.
local VARIANTS = {
  ["pages of 16"] = {},
  ["pages of 1 at D 128"] = { page = 1, dim = 128 },
  ["D 256"] = { dim = 256 },
  ["D 512"] = { dim = 512 },
  ["MLA"] = { dim = 576, kv_heads = 1, options = { scale = 0.05 } },
  ["32 heads in a group"] = { q_heads = 32, kv_heads = 1 },
  ["48 heads in a group"] = { q_heads = 48, kv_heads = 1, dim = 128 },
  ["64 heads on FP8 keys"] = { q_heads = 64, kv_heads = 1, dim = 256, dtype = "bf16", kv_dtype = "e4m3" },
  ["40 heads of FP8 queries"] = { q_heads = 40, kv_heads = 1, dim = 128, dtype = "e4m3" },
  ["48 heads in pages of 1"] = { q_heads = 48, kv_heads = 1, page = 1, options = { batch_invariant = true } },
  ["two consumers in each pass"] = {
    q_heads = 48,
    kv_heads = 1,
    options = { batch_invariant = true, config = { tile_kv = 64 } },
  },
  ["FP8 keys"] = { dim = 128, dtype = "bf16", kv_dtype = "e4m3" },
  ["FP8 queries"] = { dim = 128, dtype = "e4m3" },
  ["NVFP4"] = { dim = 128, dtype = "bf16", kv_format = "fp4", block = 16, scale_dtype = "e4m3" },
  ["a window and sinks"] = { sinks = { 3, -1, 0, 2, 5, -4, 1, 1 }, options = { window_left = 100 } },
  ["batch_invariant"] = { options = { batch_invariant = true } },
  ["the mma family"] = { options = { config = { family = "mma" } } },
  ["two blocks on an SM"] = { options = { batch_invariant = true, config = { blocks = 2 } } },
}

describe("a plan of two passes", function()
  devices.gpu(function(device)
    local function batches_of(variant)
      return common.list(#BATCHES, function(i)
        local shape = { form = "block", q_heads = 8, kv_heads = 2, rows = 210, seed = i }
        shape.pool = 2000 // (variant.page or 16)
        local options = merge({ causal = true }, variant.options)
        return problems.build({ device = device }, merge(merge(shape, variant, BATCHES[i]), { options = options }))
      end)
    end

    local function update(plan, step, on_device)
      local mask = { mask = step.options.mask }
      plan:update(merge(on_device and step:device_tables() or step.tables, mask), { on_device = on_device })
    end

    for name, variant in pairs(VARIANTS) do
      it("serves decode, prefill and both from one graph, with " .. name, function()
        local steps, captured = batches_of(variant), batches_of(variant)[1]
        for _, sms in ipairs { 1, 3, 1000 } do
          local plan <close> = captured:plan { capacity = CAPACITY, device_updates = true, sms = sms }
          assert.matches("; %a+: ", plan.kernels)
          local out, lse = captured:poisoned()
          local graph <close> = fi.capture(function() captured:run_plan(plan, { out = out, lse = lse }) end)
          for i, step in ipairs(steps) do
            captured:take_data(step)
            for _, scales in ipairs(variant.block and { "k_block_scales", "v_block_scales" } or {}) do
              captured.options[scales]:copy(step.options[scales])
            end
            for _, on_device in ipairs { i % 2 == 0, i % 2 == 1 } do
              update(plan, step, on_device)
              out:fill(0 / 0)
              lse:fill(0 / 0)
              graph:replay()
              verify.by_reference(step, out, lse)
            end
          end
        end
      end)
    end

    -- On so few SMs a pass lists its mask's tiles only if it has enough keys for that to pay.
    for name, case in pairs {
      ["both passes"] = { sms = 1, capacity = { kv_len = 4000 } },
      ["prefill alone"] = { sms = 5, capacity = { q_tokens = 2000 } },
    } do
      it("hides keys by a mask whose tiles are listed for " .. name, function()
        local steps = batches_of { mask = function(_, i, j) return (i + j) // 150 % 2 == 0 end }
        local capacity = merge(CAPACITY, case.capacity)
        local plan <close> = steps[1]:plan { capacity = capacity, device_updates = true, sms = case.sms }
        local _, listing = plan:explain():gsub("first lists the tiles", "")
        assert.equal(name == "both passes" and 2 or 1, listing)
        for _, on_device in ipairs { false, true } do
          for _, step in ipairs(steps) do
            update(plan, step, on_device)
            verify.by_reference(step, step:run_plan(plan))
            verify.by_reference(step, step:run_plan(plan)) -- which keeps the lists
          end
        end
      end)
    end
  end)

  it("takes one launch, or on a single SM one for each pass", function()
    local folder = tracing.folder()
    finally(function() folder:remove() end)
    local trace = tracing.run(
      folder,
      [[
      local q, k = fi.empty({ 1, 8, 64 }, "f16"), fi.empty({ 9, 2, 64 }, "f16")
      for _, sms in ipairs { 7, 1 } do
        local plan = fi.plan(q, k, k, { sms = sms, capacity = { requests = 4, q_len = 200, q_tokens = 200 } })
        fi.capture(function() plan:run(q, k, k) end):replay()
        fi.sync()
      end]]
    )
    local grids = {}
    for grid in trace:gmatch "launch attention[^\n]- grid=(%d+)" do
      table.insert(grids, grid)
    end
    assert.same({ "7", "1", "1" }, grids)
  end)
end)
