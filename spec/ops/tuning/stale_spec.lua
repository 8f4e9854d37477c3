-- No time or winner from a tuning file passes for one of today's problem, code or check.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local native = require "fi.native.tuning"
local shell = require "spec.support.shell"

local CPU = { device = "cpu" }

local function by_name(tuning, field)
  local values = {}
  for _, trial in ipairs(tuning.trials) do
    values[trial.name] = trial[field]
  end
  return values
end

describe("a tuning file", function()
  local folder, file
  before_each(function()
    folder = shell.folder()
    file = folder.path .. "/results.txt"
  end)
  after_each(function() folder:remove() end)

  local function tune(options)
    local usual = { name = "k", source = "", device = "cpu", file = file, bench = { samples = 3 }, progress = false }
    return fi.tune(common.merge(usual, options))
  end

  local function winner() return fi.tune.winner { name = "k", source = "", device = "cpu", file = file } end

  local function sleeping(costs)
    return function(config)
      return function() fi.current_stream():sleep(costs[config.i]) end
    end
  end

  describe("after prepare has changed", function()
    for title, later in pairs { ["the leader slows down"] = { 60, 30, 1 }, ["a loser speeds up"] = { 15, 30, 1 } } do
      it("gives today's times and winner, if " .. title, function()
        local search = { space = { i = { 1, 2, 3 } }, check = false }
        assert.same({ i = 1 }, tune(common.merge(search, { prepare = sleeping { 15, 30, 45 } })).best)
        local tuning = tune(common.merge(search, { prepare = sleeping(later) }))
        assert.same({ { i = 3 }, { i = 3 } }, { tuning.best, winner() })
        assert.is_true(by_name(tuning, "us")["i=1"] >= 990 * later[1])
      end)
    end

    it("lets no time of a wider search win", function()
      tune { space = { i = { 1, 2 } }, check = false, prepare = sleeping { 1, 20 } }
      local tuning = tune { space = { i = { 2 } }, check = false, prepare = sleeping { 60, 20 } }
      assert.same({ { i = 2 }, 1 }, { winner(), #tuning.trials })
    end)

    it("lets no candidate with other parameters win, and keeps its time", function()
      tune { space = { i = { 1 } }, check = false, prepare = sleeping { 1 } }
      local ns = folder:read("results.txt"):match "(%d+) ns"
      tune { space = { j = { 1 } }, check = false, prepare = function() return sleeping { 10 } { i = 1 } end }
      assert.same({ j = 1 }, winner())
      assert.matches("slow +" .. ns .. " ns  i=1 | it was timed before", folder:read "results.txt")
    end)
  end)

  describe("of a search that was stopped", function()
    -- Its costs come from an upvalue, a global, or a file, which no stamp can see.
    local SCRIPT = [[
      local own = { 10, 20, %s, 40, 50 }
      shared = { 0, 0, %s, 0, 0 }
      local tuning = fi.tune { name = "k", source = "", file = "results.txt", check = false, bench = { samples = 3 },
        space = { i = { 1, 2, 3, 4, 5 } }, prepare = function(c)
          local extra = load("return " .. io.open("extra"):read "a")()
          return function()
            if c.i == extra.stop then os.exit(3) end
            fi.current_stream():sleep((own[c.i] + shared[c.i] + (extra[c.i] or 0)) %s 1)
          end
        end }
      print(tuning)
      io.write(tuning:table():csv())
    ]]
    local function run(extra, own, shared, operator)
      folder:write("extra", extra)
      folder:write("s.lua", SCRIPT:format(own or 30, shared or 0, operator or "*"))
      return folder:run({ "s.lua", env = { FIRT_DEVICE = "cpu" } }).out
    end
    before_each(function() assert.equal("", run "{ stop = 5 }") end)

    it("is resumed once, and its rows say so", function()
      local out
      for _ = 1, 5 do -- on a busy machine the leader's time may drift, and then nothing is resumed
        out = run "{}"
        if out:find "stored" then break end
        run "{ stop = 5 }"
      end
      assert.matches("^best of 5 in [^\n]* %d stored", out)
      assert.matches("\ni=1 [^\n]* finalist\n.*\ni=4 [^\n]* stored\n", out)
      assert.matches("\n4,[%d.]+,stored,", out)
      assert.not_matches("stored", run "{}")
    end)

    for what, change in pairs { upvalue = { 1 }, global = { 30, -29 }, code = { 30, 0, "/" } } do
      it("is not resumed after a change of its " .. what, function()
        local out = run("{}", table.unpack(change))
        assert.matches(what == "code" and "\ni=1 [^\n]* finalist\n" or "\ni=3 +[%d.]+ +1.000 +finalist\n", out)
        assert.not_matches("stored", out)
        assert.matches("^best of 5", out)
        assert.not_matches("unfinished", folder:read "results.txt")
      end)
    end

    it("is not resumed if its leader's time has changed, even after another stop", function()
      assert.equal("", run "{ 5, 0, 0, -39, stop = 3 }")
      local out = run "{ 5, 0, 0, -39 }"
      assert.matches("\ni=4 +[%d.]+ +1.000 +finalist\n", out)
    end)
  end)

  describe("whose winner passed a looser check", function()
    local function search(values, extra)
      local out = fi.empty({ 1 }, "f32", CPU)
      local function prepare(config)
        return function()
          out:fill(config.value)
          fi.current_stream():sleep(config.value == 7 and 20 or 1)
        end
      end
      local expected = fi.full({ 1 }, 7, "f32", CPU)
      return tune(
        common.merge({ space = { value = values }, prepare = prepare, out = out, expected = expected }, extra)
      )
    end
    local LOOSE = { 7.5, 7.6, 7.7, 7.8, 7.9, 8.0, 7 }
    before_each(function() assert.are_not.same({ value = 7 }, search(LOOSE, { rtol = 0.5 }).best) end)

    for title, extra in pairs {
      ["is in the space"] = {},
      ["is not in the space"] = { space = { value = { 7 } } },
      ["is left out by where"] = { where = function(config) return config.value == 7 end },
    } do
      it("loses it, if it " .. title, function()
        assert.same({ value = 7 }, search(LOOSE, extra).best)
        assert.same({ value = 7 }, winner())
      end)
    end

    it("has no winner, if all that a later search tries are wrong", function()
      common.refuses("no candidate works (1 wrong)", search, { 9 })
      assert.is_nil(winner())
    end)

    it("keeps it for a narrower search that it passes too", function()
      assert.same({ value = 7 }, search({ 7 }, { rtol = 0.5 }).best)
      assert.is_true(winner().value > 7)
    end)
  end)

  it("keeps a time that another process saves just before a failure is written", function()
    local key = tune({ space = { i = { 1, 2 } }, check = false, prepare = sleeping { 1, 20 } }).key
    local save, amend, has_raced = native.save, native.amend, false
    finally(function()
      native.save, native.amend = save, amend
    end)
    local function racing(write)
      return function(path, _, ...)
        for _, trial in ipairs { ... } do
          if trial.outcome == "failed" and not has_raced then
            has_raced = true
            save(path, key, { name = "i=1", outcome = "finalist", ns = 5 })
          end
        end
        write(path, key, ...)
      end
    end
    native.save, native.amend = racing(save), racing(amend)
    tune { space = { i = { 1, 2 } }, check = false, prepare = sleeping { [2] = 20 } }
    assert.same({ true, { i = 1 } }, { has_raced, winner() })
  end)

  it("has what a problem, a space or a candidate inherits", function()
    local function inheriting(defaults, own) return setmetatable(own or {}, { __index = defaults }) end
    local search = { check = false, prepare = sleeping { 0 }, problem = inheriting({ n = 8 }, { m = 1 }) }
    local tuning = tune(common.merge(search, { space = inheriting({ i = { 1 } }, { j = { 2 } }) }))
    assert.same({ "m=1 n=8", "i=1 j=2" }, { tuning.key.problem, tuning.trials[1].name })
    assert.equal("i=1 j=3", tune(common.merge(search, { space = { inheriting({ i = 1 }, { j = 3 }) } })).trials[1].name)
  end)

  it("gives plans another key for whatever changes their work", function()
    local script = [[
      local native, seen = require "fi.native.tuning", {}
      local q = fi.empty({ 8, 8, 64 }, "f16")
      local function key(options) return native.plan_key(fi.plan(q, q, q, options)).problem end
      local function masked(params) return { mask_mod = "q_pos - kv_pos < w", params = params } end
      for i, options in ipairs {
        {}, { out_dtype = "f32" }, { pdl = false }, { sinks = fi.zeros { 8 } },
        { device_updates = true, kv_indptr = { 0, 8 }, qo_indptr = { 0, 8 } },
        { mask_mod = "kv_pos < 4" }, { mask_mod = "kv_pos < 5" }, masked { w = 2 }, masked { w = 3 }, masked { w = 3.5 },
        { score_mod = "score * 2" }, { score_mod = "tanhf(score)" },
      } do
        if seen[key(options)] then print(i, "has the key of", seen[key(options)]) end
        seen[key(options)] = i
      end
      local pages = fi.empty({ 1, 8, 8, 64 }, "f16")
      local function paged(layout)
        local tables = { block_table = { { 0 } }, kv_lens = { 8 }, qo_indptr = { 0, 8 }, layout = layout }
        return native.plan_key(fi.plan(q, pages, pages, tables)).problem
      end
      assert(paged "NHD" ~= paged "HND")
      local function scaled(by) return key { score_mod = "score * by", params = { by = by } } end
      print(scaled(2.0) == scaled(3.0), key {})
    ]]
    local result = folder:run { "-e", script, env = shell.on_double }
    local plain = "f16/f16 heads=8/8 dim=64/64 page=0 requests=1 q_tokens=8 q_len=8 kv_len=8"
    assert.equal("true\t" .. plain .. "\n", result.out, result.err)
  end)

  local with_sources = require("lfs").attributes "kernels" and it or pending
  with_sources("gives plans another key after an edit to any file of their kernel", function()
    assert(os.execute("cp -r kernels " .. shell.quote(folder.path)))
    local script = [[
      local q = fi.empty({ 8, 8, 64 }, "f16")
      local function key() return require("fi.native.tuning").plan_key(fi.plan(q, q, q)).kernel end
      for _, name in ipairs { "ptx/wgmma", "attention/common/mods", "attention/common/kv", "attention/entry" } do
        local before = key()
        assert(io.open("kernels/" .. name .. ".cuh", "a")):write("// edited\n"):close()
        io.write(key() == before and name or "")
      end
    ]]
    local result = folder:run { "-e", script, env = common.merge(shell.on_double, { FIRT_KERNEL_PATH = "kernels" }) }
    assert.same({ 0, "" }, { result.code, result.out }, result.err)
  end)

  devices.each(function(device)
    it("gives attention no time from other lengths under the same key", function()
      local heads = device == "cpu" and 1 or 8
      local q = fi.randn({ 1, heads, 64 }, "f16", { device = device, seed = 1 })
      local function tune_at(keys)
        local k = fi.randn({ keys, heads, 64 }, "f16", { device = device, seed = 2 })
        return fi.tune.attention(q, k, k, { space = { splits = { 1, 2 } }, file = file, progress = false })
      end
      local key = tune_at(1100).key
      folder:write("results.txt", (folder:read("results.txt"):gsub("%d+ ns", "1 ns")))
      local tuning = tune_at(2000)
      assert.same({ key, 3 }, { tuning.key, #tuning.trials })
      for _, trial in ipairs(tuning.trials) do
        assert.is_true(trial.us > 0.5 and not trial.resumed, trial.name)
      end
      assert.not_matches(" 1 ns", folder:read "results.txt")
    end)
  end)

  it("stamps attention with its exact lengths, tables and masks", function()
    local stamp_of, stamps = require("fi.tune.store").stamp_of, {}
    local function table_of(values, dtype) return fi.tensor(values, dtype, CPU) end
    local function subjects()
      return {
        { fi.empty({ 1100 }, "f16", CPU) },
        { fi.empty({ 2000 }, "f16", CPU) },
        { kv_lens = { 1100, 5 } },
        { kv_lens = { 5, 1100 } },
        { kv_lens = table_of({ 1100, 5 }, "i32") },
        { kv_lens = table_of({ 5, 1100 }, "i32") },
        { mask = table_of({ true, false }, "bool") },
        { mask = table_of({ true, true }, "bool") },
      }
    end
    for i, subject in ipairs(subjects()) do
      stamps[stamp_of(subject, true).whole] = i
    end
    for i, subject in ipairs(subjects()) do
      assert.equal(i, stamps[stamp_of(subject, true).whole])
    end
  end)
end)
