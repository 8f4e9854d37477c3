-- `bias`, masks that broadcast, and the tiles that a run skips because of them.
local common = require "spec.support.common"
local configs = require "spec.support.configs"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local verify = require "spec.support.verify"

local list, merge, refuses = common.list, common.merge, common.refuses

local HIDDEN = -math.huge

local function wave(request, head, i, j) return 2 * math.sin(3 * request + 5 * head + 7 * i + 1.3 * j) end

local function as_mask(over, sees, more)
  return { broadcast_mask = merge({ over = over, value = function(...) return sees(...) and 1 or 0 end }, more) }
end

local function as_bias(over, sees, more)
  return { bias = merge({ over = over, value = function(...) return sees(...) and wave(...) or HIDDEN end }, more) }
end

describe("attention", function()
  configs.each(function(target)
    local on_cpu = target.device == "cpu"
    local SIDE = on_cpu and 3 or 128
    -- On few SMs even these are long enough for a run to list their tiles first.
    local HEADS = { q_heads = 4, kv_heads = 2, dim = on_cpu and 8 or 64, options = { sms = 2 } }
    local prefill = merge(HEADS, { q_lens = list(2, on_cpu and 7 or 140), kv_lens = list(2, on_cpu and 17 or 784) })
    local decode = merge(HEADS, { kv_lens = list(2, on_cpu and 17 or 2501) })
    local brief = merge(prefill, { options = {} })

    -- Blocks that are hidden, shown and mixed, in turn.
    local function patchy(request, head, i, j)
      local kind = (request + head // 2 + 4 * i // SIDE + j // SIDE) % 3
      return kind == 1 or kind == 2 and wave(request, head, i, j) > 0
    end

    local function check(...) verify.run(problems.build(target, merge(...))) end

    for name, shape in pairs { prefill = prefill, decode = decode, ["brief prefill"] = brief } do
      it("takes a mask that broadcasts in any way in " .. name, function()
        for _, over in ipairs { "bhqk", "qk", "hk", "bk", "q", "" } do
          check(shape, as_mask(over, patchy))
        end
      end)

      it("adds a bias that broadcasts in any way in " .. name, function()
        for _, over in ipairs { "bhqk", "qk", "hq" } do
          check(shape, as_bias(over, patchy, { dtype = "bf16" }))
        end
      end)
    end

    it("reads both with any strides", function()
      for _, layout in ipairs { "odd", "transposed" } do
        check(prefill, as_mask("qk", patchy, { layout = layout }))
        check(prefill, as_bias("qk", patchy, { layout = layout, dtype = "bf16" }))
        check(prefill, as_bias("qk", patchy, { layout = layout }))
      end
    end)

    it("takes any byte but 0 of a u8 mask as true", function()
      local function value(request, head, i, j) return patchy(request, head, i, j) and 1 << (i + j) % 8 or 0 end
      check(prefill, { broadcast_mask = { over = "qk", dtype = "u8", value = value } })
    end)

    it("takes a bias of any float dtype", function()
      for _, dtype in ipairs { "f16", "f32", "f64", "e5m2" } do
        check(prefill, as_bias("hk", patchy, { dtype = dtype }))
      end
    end)

    it("applies both with every other rule, and after an update on the device", function()
      local options = { causal = true, soft_cap = 3, window_left = 3 * SIDE, sms = 2 }
      local more = { form = "block", kv_skip = { 19, 2 }, alibi = true, sinks = true, options = options }
      local bias = as_bias("hqk", function(_, _, i, j) return (i + j) % 5 > 0 end)
      local problem = problems.build(target, merge(prefill, more, bias, as_mask("bk", patchy)))
      local plan = problem:plan { device_updates = true }
      problem:update_on_device(plan)
      verify.results(problem, problem:run_plan(plan))
    end)

    it("skips tiles in a mixed batch with a flat mask", function()
      local lengths = on_cpu and { q_lens = { 9, 1, 0 }, kv_lens = { 12, 20, 3 } }
        or { q_lens = { 200, 1, 0, 2 }, kv_lens = { 700, 1500, 3, 0 } }
      local function mask(request, i, j) return patchy(request, 0, i, j) end
      check(HEADS, lengths, { mask = mask, options = { batch_invariant = true } })
    end)

    for name, as in pairs { mask = as_mask, bias = as_bias } do
      it("ignores keys that " .. name .. " hides from every query", function()
        local function is_hidden(j) return j % 11 == 4 or j // SIDE == 2 end
        local function value(j, head) return is_hidden(j) and 0 / 0 or 2 + math.sin(j + head) end
        for _, shape in ipairs { prefill, decode, brief } do
          check(shape, { key = value, value = value }, as("k", function(_, _, _, j) return not is_hidden(j) end))
        end
      end)

      it("gives 0 and -inf to rows that " .. name .. " hides wholly", function()
        for _, shape in ipairs { prefill, decode } do
          local out, lse = problems.build(target, merge(shape, as("", function() return false end))):run()
          verify.values(list(out.shape[1], 0), list(out.shape[1], HIDDEN), out, lse)
          check(shape, as("bqk", function(request, _, i, j) return request == 1 and i < SIDE and j == 5 end))
        end
      end)
    end

    it("gives no weight to the lowest f32, unless a row has nothing else", function()
      local function value(_, _, i, j) return i > 0 and j == 2 and 0 or -3.4028234663852886e38 end
      local description = { q_lens = { 2 }, kv_lens = { 9 }, bias = { over = "qk", value = value } }
      local out, lse = problems.uniform(target, description):run()
      assert.same({ 4, 2 }, { out:totable()[1][1][1], out:totable()[2][1][1] })
      assert.is_true(lse:totable()[1][1] < -1e38 and lse:totable()[1][1] > HIDDEN)
    end)

    it("reads a run's own mask and bias when it runs, in a graph too", function()
      local function shows(_, _, i, j) return (i + j) % 3 > 0 end
      local first = problems.build(target, merge(prefill, as_mask("bqk", patchy), as_bias("hk", shows)))
      local second = problems.build(target, merge(prefill, as_mask("bqk", shows), as_bias("hk", patchy)))
      local on = { device = target.device }
      local stand_ins = { mask = fi.tensor(true, "bool", on), bias = fi.tensor(0, "f32", on) }
      for _, plan in ipairs { first:plan(stand_ins), second:plan() } do
        local given = { mask = first.options.mask:clone(), bias = first.options.bias:clone() }
        verify.results(first, first:run_plan(plan, given))
        local graph, out, lse = fi.capture(
          function() return first:run_plan(plan, given) end,
          { stream = fi.current_stream(target.device) }
        )
        given.mask:copy(second.options.mask)
        given.bias:copy(second.options.bias)
        graph:replay { stream = fi.current_stream(target.device) }
        verify.results(second, out, lse)
      end
    end)

    it("follows a flat mask through repeated runs, a run's own mask, and updates", function()
      local function flat(shift)
        local function mask(request, i, j) return patchy(request + shift, 0, i, j) end
        return problems.build(target, merge(prefill, { mask = mask }))
      end
      local first, second = flat(0), flat(1)
      local plan = first:plan { device_updates = true }
      local function gives(problem, options) verify.results(problem, problem:run_plan(plan, options)) end
      gives(first)
      gives(first)
      gives(second, { mask = second.tables.mask:view { 2, 1, prefill.q_lens[1], prefill.kv_lens[1] } })
      gives(first)
      plan:update(second.tables)
      gives(second)
      first:update_on_device(plan)
      gives(first)
    end)

    if on_cpu then return end

    it("adds a bias before score_mod, and hides its keys whatever that gives", function()
      local problem = problems.build(target, merge(brief, as_bias("hqk", patchy)))
      verify.results(problem, problem:run { score_mod = "fmaxf(score, -50.f)", mask_mod = "kv_pos >= 0" })
    end)

    it("lists the tiles of a long run only", function()
      local function explain(shape) return problems.build(target, merge(shape, as_mask("k", patchy))):plan():explain() end
      assert.matches("lists the tiles", explain(prefill))
      assert.matches("lists the tiles", explain(decode))
      assert.not_matches("lists the tiles", explain(brief))
    end)
  end)

  devices.each(function(device)
    local on = { device = device }
    local function build(more)
      local description = { form = "ragged", q_lens = { 3, 3 }, kv_lens = { 8, 8 }, q_heads = 4 }
      return problems.build(on, merge(description, more))
    end
    local function zeros(shape, dtype) return fi.zeros(shape, dtype, on) end

    it("lines up fewer dimensions from the last, and takes arrays", function()
      local function shows(_, head, i, j) return (head + i + j) % 3 > 0 end
      for over, shape in pairs { hqk = { 4, 3, 8 }, qk = { 3, 8 }, k = { 8 } } do
        local problem = build(merge(as_mask(over, shows), as_bias(over, function() return true end)))
        local mask, bias = problem.options.mask:view(shape), problem.options.bias:view(shape)
        verify.results(problem, problem:run { mask = mask, bias = bias })
        verify.results(problem, problem:run { mask = mask:totable(), bias = bias:totable() })
      end
    end)

    it("refuses [n, Lq, Lk] in a run if there are n requests and n heads", function()
      local problem = build { q_heads = 2, mask = 0.5 }
      local mask = problem.tables.mask:view { 2, 3, 8 }
      common.refuses("the requests or the heads", problem.run_plan, problem, problem:plan(), { mask = mask })
    end)

    it("hides a key whose bias f32 rounds to -inf", function()
      local q = zeros({ 1, 1, 8 }, "f16")
      local _, lse = fi.attention(q, q, q, { bias = fi.tensor({ -1e300 }, "f64", on) })
      assert.equal(-math.huge, lse:item())
    end)

    it("captures a run for more requests than the plan has yet", function()
      local q, k = zeros({ 3, 1, 8 }, "f16"), zeros({ 6, 1, 8 }, "f16")
      local plan = fi.plan(q, k, k, { kv_indptr = { 0, 2, 4 }, capacity = { requests = 3 }, bias = zeros({}, "f32") })
      local bias = fi.tensor({ 0, 1, 2 }, "f32", on):view { 3, 1, 1, 1 }
      local graph, _, lse = fi.capture(function() return plan:run(q, k, k, { bias = bias }) end)
      plan:update { kv_indptr = { 0, 2, 4, 6 } }
      graph:replay()
      assert.near(1 + 2 / math.log(2), lse:totable()[3][1], 1e-3)
    end)

    it("takes [n, Lq, Lk] as each request's mask if there are n requests and n heads", function()
      local problem = build { q_heads = 2, mask = 0.5 }
      verify.results(problem, problem:run { mask = problem.tables.mask:view { 2, 3, 8 } })
      verify.run(build(merge({ q_heads = 2 }, as_mask("hqk", function(_, head, i, j) return j > head + i end))))
    end)

    it("refuses a bias or a mask that does not fit", function()
      local problem = build()
      local function fails(message, options) refuses(message, problem.run, problem, options) end
      fails("bias is [3, 9], but must broadcast to [2, 4, 3, 8]", { bias = zeros { 3, 9 } })
      fails("bias is [2, 3, 8], but must broadcast to [batch, 4, Lq, Lk]", { bias = zeros { 2, 3, 8 } })
      fails("bias is [1, 1, 1, 1, 1], but must broadcast", { bias = zeros { 1, 1, 1, 1, 1 } })
      fails("bias is i32, but must be a float tensor", { bias = zeros({ 8 }, "i32") })
      fails("or it must broadcast to [2, 4, 3, 8]", { mask = zeros({ 3, 1, 1, 8 }, "bool") })
      if device ~= "cpu" then fails("bias is on cpu", { bias = fi.zeros({ 8 }, "f32", { device = "cpu" }) }) end
      problem = build { kv_lens = { 8, 7 } }
      fails("[2, 4, 3, 1], which is [batch, Hq, Lq, Lk] with 1 for a length in which", { bias = zeros { 3, 8 } })
      local cascade = merge(problem.tables, { prefix = { kv_indptr = { 3, 6 } }, bias = zeros { 1 } })
      refuses("bias is not supported", fi.cascade, problem.q, problem.k, problem.v, cascade)
    end)

    it("refuses at a run or an update what the plan was not made for", function()
      local problem, mask = build(), zeros({ 8 }, "bool")
      local plain, plan = problem:plan(), problem:plan { mask = mask, bias = zeros { 8 } }
      local function fails(message, which, options) refuses(message, problem.run_plan, problem, which, options) end
      fails("bias is given, but the plan was made without it", plain, { bias = zeros { 8 } })
      fails("mask is given, but the plan was made without it", plain, { mask = mask })
      fails("bias is f16, but the plan is for f32", plan, { bias = zeros({ 8 }, "f16") })
      fails("mask is f32, but must be bool or u8", plan, { mask = zeros { 8 } })
      fails("mask is [48], but must broadcast to [2, 4, 3, 8]", plan, { mask = zeros({ 48 }, "bool") })
      refuses("give it to each run", plan.update, plan, merge(problem.tables, { mask = mask }))
      plan:update { qo_indptr = { 0, 3, 6 }, kv_indptr = { 3, 10, 17 } }
      fails("bias is [8], but must broadcast to [2, 4, 3, 7]", plan)
    end)

    it("reports a bias that does not fit tables on the device", function()
      local problem = build()
      local plan = problem:plan { bias = zeros { 3, 8 }, device_updates = true }
      local tables = merge(problem:device_tables(), { kv_indptr = fi.tensor({ 3, 10, 17 }, "i32", on) })
      plan:update(tables, { on_device = true })
      refuses(device == "cpu" and "must broadcast to [2, 4, 3, 7]" or "must broadcast to 2, 3 and 7", function()
        problem:run_plan(plan)
        fi.sync()
      end)
    end)
  end)
end)
