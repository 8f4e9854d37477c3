-- Scores that move far from the softmax's lazy maximum, over ranges long enough to start at their queries.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local merge = common.merge

local DIM, KEYS = 64, 2500

-- With q all ones, a key's score is 8 times its value.
local courses = {
  rise = function(j) return j / 128 end,
  ["rise steeply"] = function(j) return j / 8 end,
  fall = function(j) return -j / 128 end,
  ["jump up and down"] = function(j) return j // 200 % 4 * 2.5 end,
}

describe("attention", function()
  devices.each(function(device)
    local shape = {
      dim = DIM,
      q_heads = 4,
      query = 1,
      q_lens = { device == "cpu" and 3 or 300 },
      kv_lens = { KEYS },
      options = { causal = true, config = { splits = 1 } },
    }
    local function check(more, options)
      local description = merge(shape, more, { options = merge(shape.options, options) })
      local problem = problems.build({ device = device }, description)
      verify.by_reference(problem, problem:run())
    end

    for name, key in pairs(courses) do
      it("takes scores that " .. name, function()
        check { key = key, dtype = "f16" }
        check { key = key, dtype = "bf16" }
        check({ key = key, dtype = "bf16" }, { window_left = 1500 })
        check({ key = key, dtype = "bf16" }, { causal = false })
        check({ key = key, dtype = "bf16" }, { soft_cap = 50 })
        check { key = key, dtype = "bf16", alibi = true }
        check({ key = key, dtype = "bf16", alibi = true }, { causal = false })
      end)
    end

    it("keeps bf16 values of 2^100 and of 2^-100 under scores that jump", function()
      for _, value in ipairs { 2.0 ^ 100, 2.0 ^ -100 } do
        local jumping = { key = courses["jump up and down"], value = function() return value end, dtype = "bf16" }
        local out = problems.build({ device = device }, merge(shape, jumping)):run()
        assert.is_true(
          fi.allclose(out, fi.full(out.shape, value, "bf16", { device = device }), { rtol = 2 ^ -7, atol = 0 })
        )
      end
    end)
  end)
end)
