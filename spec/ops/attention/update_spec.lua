-- Updates from tables on the device, and workspace that the caller lends.
local common = require "spec.support.common"
local configs = require "spec.support.configs"
local devices = require "spec.support.devices"
local fi = require "fi"
local problems = require "spec.support.problems"
local random = require "spec.support.random"
local verify = require "spec.support.verify"

local list, merge = common.list, common.merge
local NONE, ON_DEVICE = -math.huge, { on_device = true }

describe("an update on the device", function()
  configs.each(function(target)
    local long = target.device == "cpu" and 90 or 9000

    for _, form in ipairs(problems.batch_forms) do
      it("serves unlike " .. form .. " batches, in turn with the host's updates", function()
        local function build(seed, batch)
          local shape = { form = form, seed = seed, q_heads = 16, kv_heads = 4, rows = 80 }
          shape.pool = form == "ragged" and 3 * long or long // 4
          return problems.build(target, merge(shape, batch, { options = { causal = true, window_left = long - 20 } }))
        end
        local capacity = { requests = 40, q_len = 70, q_tokens = 80, kv_len = long }
        local plan = build(1, { kv_lens = { 5 } }):plan { capacity = capacity, device_updates = true }
        for seed, batch in ipairs {
          { q_lens = { 70, 1, 9 }, kv_lens = { long, long - 1, 9 } },
          { kv_lens = { 1, long, 0, 17, 2, 16 } },
          { q_lens = { 0, 30 }, kv_lens = { 8, 20 }, first_row = 50 },
          { kv_lens = { long } },
          { kv_lens = list(long // 300 + 3, function(i) return i * 7 % 15 + long // 30 end) },
        } do
          local step = build(seed, batch)
          plan:update(step:device_tables(seed % 2 == 0 and "i64" or "i32"), ON_DEVICE)
          plan:check()
          verify.results(step, step:run_plan(plan))
          if seed % 2 == 0 then
            plan:update(step.tables)
            verify.results(step, step:run_plan(plan))
          end
        end
      end)
    end

    it("can be captured, and reads the tables at each replay", function()
      local problem = problems.uniform(target, { form = "block", kv_lens = { 1024 }, rows = 2 })
      problem.q:fill(0)
      local on = { device = target.device }
      local tables = {
        block_table = fi.tensor(list(2, problem.tables.block_table[1]), "i32", on),
        kv_lens = fi.tensor({ 4, 4 }, "i32", on),
      }
      local plan = problem:plan(merge(tables, { capacity = { kv_len = 1024 }, device_updates = true }))
      local out, lse = problem:poisoned()
      local graph = fi.capture(function()
        plan:update(tables, ON_DEVICE)
        plan:run(problem.q, problem.k, problem.v, { out = out, lse = lse })
      end)
      for _, step in ipairs {
        { { 1024, 0 }, { 511.5, 0 }, { 10, NONE } },
        { { 4, -1 }, { 0, 0 }, { NONE, NONE }, "kv_lens[2] is -1" },
        { { 2, 32 }, { 0.5, 15.5 }, { 1, 5 } },
      } do
        tables.kv_lens:copy(fi.tensor(step[1], "i32", { device = "cpu" }))
        graph:replay()
        if step[4] then common.refuses(step[4], out.totable, out) end
        verify.values(step[2], step[3], out, lse)
        if step[4] then
          common.refuses(step[4], plan.check, plan)
        else
          plan:check()
        end
      end
    end)
  end)

  devices.each(function(device)
    local target = { device = device }

    for _, case in ipairs {
      { "paged", "kv_indices", 3, -1 },
      { "paged", "kv_indices", 4, 1 << 40 },
      { "paged", "kv_indptr", 2, -5 },
      { "paged", "kv_indptr", 4, 1 << 33 },
      { "paged", "kv_last_page_len", 2, 0 },
      { "paged", "kv_last_page_len", 3, 17 },
      { "paged", "qo_indptr", 3, 0 },
      { "paged", "qo_indptr", 4, 1 << 31 },
      { "ragged", "kv_indptr", 4, 1 << 20 },
      { "ragged", "kv_indptr", 1, math.mininteger },
      { "block", "kv_lens", 1, math.maxinteger },
    } do
      local form, name, index, value = table.unpack(case)
      it(("gives empty rows and an error for %s %s[%d] = %d"):format(form, name, index, value), function()
        local problem = problems.build(target, { form = form, q_lens = { 1, 2, 1 }, kv_lens = { 20, 33, 5 } })
        local plan, tables = problem:plan { device_updates = true }, problem:device_tables "i64"
        tables[name]:narrow(1, index, 1):fill(value)
        plan:update(tables, ON_DEVICE)
        local out, lse = problem:run_plan(plan)
        common.refuses("had bad input: in an update on the device, ", fi.sync, device)
        verify.values(list(4, 0), list(4, NONE), out, lse)
        assert.is_false(pcall(plan.check, plan))
        if device ~= "cpu" then common.refuses(("%s[%d] is %d"):format(name, index, value), plan.check, plan) end
        plan:update(problem:device_tables(), ON_DEVICE)
        plan:check()
        verify.results(problem, problem:run_plan(plan))
      end)
    end

    it("gives each of a graph's runs the tables of the last update before it", function()
      local long = device == "cpu" and 40 or 3000
      local steps = list(6, function(i)
        local q_lens = i % 3 == 0 and { 70, 1, 1 } or { 1, 1, 1 }
        local shape = { form = "block", seed = i, q_heads = 4, rows = 72, pool = long // 4 }
        return problems.build(target, merge(shape, { q_lens = q_lens, kv_lens = { long - 5 * i, 9 * i, long // i } }))
      end)
      local plan = steps[1]:plan { capacity = { q_len = 70, q_tokens = 72, kv_len = 2 * long }, device_updates = true }
      local tables = list(#steps, function(i) return steps[i]:device_tables() end)
      local results = list(3 * #steps, function(i) return { steps[(i + 2) // 3]:poisoned() } end)
      local graph = fi.capture(function()
        for i, result in ipairs(results) do
          local step = steps[(i + 2) // 3]
          if i % 3 == 1 then plan:update(tables[(i + 2) // 3], ON_DEVICE) end
          plan:run(step.q, step.k, step.v, { out = result[1], lse = result[2] })
        end
      end)
      graph:replay()
      graph:replay()
      for i = 1, #results, 3 do
        verify.results(steps[(i + 2) // 3], table.unpack(results[i]))
        for later = i + 1, i + 2 do
          verify.identical(results[i][1], results[i][2], table.unpack(results[later]))
        end
      end
    end)

    it("names a bad entry of a block table, and a length beyond the capacity", function()
      local problem = problems.build(target, { form = "block", kv_lens = { 20, 33 } })
      local plan, tables = problem:plan { device_updates = true }, problem:device_tables()
      tables.block_table:select(1, 2):narrow(1, 3, 1):fill(9999)
      plan:update(tables, ON_DEVICE)
      common.refuses("block_table[2][3] is 9999", plan.check, plan)
      tables.kv_lens:fill(34)
      plan:update(tables, ON_DEVICE)
      common.refuses("capacity.kv_len", plan.check, plan)
    end)

    it("takes a mask that is longer than the batch needs, but not a shorter one", function()
      local problem = problems.build(target, { q_lens = { 3, 2 }, kv_lens = { 40, 7 }, mask = 0.5 })
      local plan, tables = problem:plan { device_updates = true }, problem:device_tables()
      local longer = fi.zeros({ 140 }, "bool", { device = device })
      longer:narrow(1, 1, 134):copy(tables.mask)
      plan:update(merge(tables, { mask = longer }), ON_DEVICE)
      verify.results(problem, problem:run_plan(plan))
      plan:update(merge(tables, { mask = longer:narrow(1, 1, 133) }), ON_DEVICE)
      common.refuses("mask has 133 entries", plan.check, plan)
    end)

    it("gives the host's bits under batch_invariant", function()
      local kv_lens = { device == "cpu" and 50 or 20000, 3000 // (device == "cpu" and 50 or 1), 7 }
      local problem = problems.build(target, { q_lens = { 1, 40, 1 }, kv_lens = kv_lens, q_heads = 8, kv_heads = 2 })
      local plan = problem:plan { device_updates = true, batch_invariant = true }
      local out, lse = problem:run_plan(plan)
      plan:update(problem:device_tables(), ON_DEVICE)
      verify.identical(out, lse, problem:run_plan(plan))
    end)

    for _, requests in ipairs { 3, 300 } do
      it(("notices whatever has changed since the last update, of %d requests"):format(requests), function()
        local function build(seed, last_len)
          local kv_lens = list(requests, function(i) return i < requests and 20 + i % 3 or last_len end)
          return problems.build(target, { form = "block", seed = seed, kv_lens = kv_lens, pool = 3 * requests })
        end
        local first, other_pages, longer = build(1, 5), build(2, 5), build(3, 40)
        local plan = longer:plan { device_updates = true }
        local function serve(step)
          plan:update(step:device_tables(), ON_DEVICE)
          verify.results(step, step:run_plan(plan))
        end
        for _, step in ipairs { first, first, other_pages, longer, first } do
          serve(step)
        end
        plan:update(longer.tables)
        serve(first)
        local bad = longer:device_tables()
        bad.kv_lens:narrow(1, 1, 1):fill(-1)
        plan:update(bad, ON_DEVICE)
        common.refuses("had bad input", fi.sync, device)
        serve(longer)
      end)
    end

    it("balances prompts of many unlike work tiles", function()
      local scale = device == "cpu" and 1 or 40
      local q_lens = list(30, function(i) return i * 7 % 11 * scale + i % 2 end)
      local kv_lens = list(30, function(i) return q_lens[i] + (i == 4 and 300 * scale or i) end)
      local shape = { q_lens = q_lens, kv_lens = kv_lens, q_heads = 16, kv_heads = 8, dim = 8 }
      local problem = problems.build(target, merge(shape, { options = { causal = true } }))
      local plan = problem:plan { device_updates = true }
      plan:update(problem:device_tables(), ON_DEVICE)
      verify.results(problem, problem:run_plan(plan))
    end)

    it("balances more requests than it has threads", function()
      local draw = random(7)
      local kv_lens = list(device == "cpu" and 20 or 1300, function() return draw:between(0, 40) end)
      local problem = problems.build(target, { kv_lens = kv_lens, q_heads = 4, kv_heads = 2 })
      local plan = problem:plan { device_updates = true }
      plan:update(problem:device_tables(), ON_DEVICE)
      verify.results(problem, problem:run_plan(plan))
    end)

    it("is refused at once for what the host can see", function()
      local problem = problems.build(target, { kv_lens = { 20, 33 } })
      local plain, tables = problem:plan(), problem:device_tables()
      common.refuses("device_updates", plain.update, plain, tables, ON_DEVICE)
      local plan = problem:plan { device_updates = true, capacity = { q_tokens = 5 } }
      common.refuses(
        "kv_indices",
        plan.update,
        plan,
        merge(tables, { kv_indices = tables.kv_indices:to "f32" }),
        ON_DEVICE
      )
      local three = problems.build(target, { kv_lens = { 1, 1, 1 } }):device_tables()
      common.refuses("capacity.requests", plan.update, plan, three, ON_DEVICE)
    end)

    it("fails each kind of sync and read, once, even if a good update has followed", function()
      local problem = problems.build(target, { form = "block", kv_lens = { 20 } })
      local plan, good, bad = problem:plan { device_updates = true }, problem:device_tables(), problem:device_tables()
      local stream, number = fi.current_stream(device), fi.zeros({ 1 }, "f32", { device = device })
      bad.kv_lens:fill(-3)
      for _, wait in ipairs {
        function() fi.sync(device) end,
        function() stream:sync() end,
        function() plan:check() end,
        function() number:item() end,
        function() return tostring(number) end,
        function() fi.allclose(number, number) end,
        device ~= "cpu" and function() number:to "cpu" end or nil,
        device ~= "cpu" and function() stream:record():elapsed(stream:record()) end or nil,
      } do
        plan:update(bad, ON_DEVICE)
        plan:update(good, ON_DEVICE)
        number:fill(1)
        common.refuses("kv_lens[1] is -3", wait)
        wait()
      end
    end)

    it("refuses a mask whose rows are not the request's", function()
      local problem = problems.build(target, { q_lens = { 3 }, kv_lens = { 8 }, mask = 0.5 })
      local plan, tables = problem:plan { device_updates = true }, problem:device_tables()
      plan:update(merge(tables, { mask = tables.mask:view { 3, 8 } }), ON_DEVICE)
      verify.results(problem, problem:run_plan(plan))
      plan:update(merge(tables, { mask = tables.mask:view { 8, 3 } }), ON_DEVICE)
      common.refuses("must be flat or end in [3, 8]", plan.check, plan)
    end)
  end)
end)

describe("a lent workspace", function()
  devices.gpu(function(device)
    local function setting()
      local problem = problems.build({ device = device }, { kv_lens = { 5000, 9 }, q_heads = 4 })
      return problem, fi.workspace_size(problem.q, problem.k, problem.v, problem.tables)
    end

    it("is all the memory that a plan takes, whatever it held", function()
      local problem, bytes = setting()
      local workspace = fi.full({ bytes }, 255, "u8", { device = device })
      collectgarbage()
      local before = fi.bytes_in_use()
      local plan = problem:plan { workspace = workspace }
      assert.is_true(fi.bytes_in_use() - before < 4096)
      assert.equal(bytes, plan.workspace)
      workspace:free()
      verify.results(problem, problem:run_plan(plan))
    end)

    it("serves one plan at a time", function()
      local problem, bytes = setting()
      local memory = fi.empty({ 2 * bytes + 256 }, "u8", { device = device })
      local function from(first) return { workspace = memory:narrow(1, first + 1, bytes) } end
      local plans = { problem:plan(from(0)), problem:plan(from(bytes + 256)) }
      common.refuses("workspace overlaps that of another plan", problem.plan, problem, from(256))
      verify.results(problem, problem:run_plan(plans[1]))
      plans[1] = nil -- and not yet collected
      verify.results(problem, problem:run_plan(problem:plan(from(256))))
    end)

    it("may not overlap a run's tensors", function()
      local problem, bytes = setting()
      local memory = fi.empty({ bytes // 2 }, "f16", { device = device })
      local plan, out = problem:plan { workspace = memory }, memory:narrow(1, 1, 2 * 4 * 64):view { 2, 4, 64 }
      common.refuses("out overlaps the plan's workspace", problem.run_plan, problem, plan, { out = out })
    end)

    it("is refused if it is short, misaligned or elsewhere", function()
      local problem, bytes = setting()
      local memory = fi.empty({ bytes + 16 }, "u8", { device = device })
      common.refuses("needs " .. bytes, problem.plan, problem, { workspace = memory:narrow(1, 1, bytes - 1) })
      common.refuses("aligned", problem.plan, problem, { workspace = memory:narrow(1, 17, bytes) })
      common.refuses("workspace is on cpu", problem.plan, problem, { workspace = memory:to "cpu" })
    end)
  end)
end)
