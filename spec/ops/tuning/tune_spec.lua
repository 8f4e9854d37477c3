-- fi.tune, its files, and the plans that use them.
local devices = require "spec.support.devices"
local fi = require "fi"
local shell = require "spec.support.shell"
local space = require "fi.tune.space"

local function fails_with(message, fn, ...)
  local ok, problem = pcall(fn, ...)
  assert.is_false(ok)
  assert.matches(message, problem, 1, true)
end

local function by_name(tuning, field)
  local values = {}
  for _, trial in ipairs(tuning.trials) do
    values[trial.name] = trial[field]
  end
  return values
end

describe("a space", function()
  it("combines lists, and keeps what its constraint allows", function()
    local configs = space.candidates({ a = { 1, 2 }, b = { false, "x" } }, function(c) return c.a == 1 or c.b end)
    assert.same({ { a = 1, b = false }, { a = 1, b = "x" }, { a = 2, b = "x" } }, configs)
  end)

  it("refuses too many combinations before it builds any", function()
    local ten, lists = { 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 }, {}
    for i = 1, 64 do -- so many that the count would wrap to 0
      lists["p" .. i] = ten
    end
    collectgarbage "stop"
    finally(function() collectgarbage "restart" end)
    local kilobytes = collectgarbage "count"
    fails_with("space has over 1000000 combinations", space.candidates, lists)
    assert.is_true(collectgarbage "count" - kilobytes < 1000)
  end)

  it("names any config so that it reads back", function()
    local config = { a = 1, b = 2.0, c = "12", d = "true", e = "unsigned int | %41\n", f = "", g = false, h = 1e-30 }
    local back = space.parse(space.name(config))
    assert.same(config, back)
    assert.same({ "integer", "float" }, { math.type(back.a), math.type(back.b) })
    assert.is_nil(space.name(config):find "[|\n]")
  end)
end)

describe("fi.tune", function()
  local folder, file
  before_each(function()
    folder = shell.folder()
    file = folder.path .. "/results.txt"
  end)
  after_each(function() folder:remove() end)

  -- A candidate sleeps for `ms`, and has the fault that it names.
  local function options(candidates, extra)
    local out, runs = fi.empty({ 4 }, "f32", { device = "cpu" }), 0
    local function prepare(config)
      if config.fault == "build" then error "no such thing" end
      return function()
        runs = config.fault == "later" and runs + 1 or 0
        if config.fault == "launch" then error "too many threads" end
        if config.fault ~= "idle" then out:fill((config.fault == "value" or runs > 1) and 8 or 7) end
        fi.current_stream():sleep(config.ms)
      end
    end
    local expected = fi.full({ 4 }, 7, "f32", { device = "cpu" })
    local usual =
      { name = "k", source = "// k", device = "cpu", file = file, bench = { samples = 3 }, progress = false }
    return space.merge(usual, { space = candidates, prepare = prepare, out = out, expected = expected }, extra or {})
  end

  local function winner(extra)
    return fi.tune.winner(space.merge({ name = "k", source = "// k", device = "cpu", file = file }, extra or {}))
  end

  it("blames no candidate for a capture that it is called in", function()
    local search = options { { ms = 0 } }
    local function tune() fi.tune(search) end
    fails_with(
      "tune: cannot wait for a device inside a capture",
      fi.capture,
      tune,
      { stream = fi.current_stream "cpu" }
    )
    assert.same({ ms = 0 }, fi.tune(search).best)
  end)

  it("finds the fastest right candidate, and says why the others lost", function()
    local candidates = { { ms = 20 }, { ms = 1 }, { ms = 60 } }
    for fault in ("idle value later build launch"):gmatch "%a+" do
      table.insert(candidates, 1, { ms = 0, fault = fault }) -- before there is a time to be slower than
    end
    local tuning = fi.tune(options(candidates))
    local outcomes, reasons = by_name(tuning, "outcome"), by_name(tuning, "reason")
    assert.same({ ms = 1 }, tuning.best)
    assert.same({ "finalist", "timed", "slow" }, { outcomes["ms=1"], outcomes["ms=20"], outcomes["ms=60"] })
    local expected = {
      idle = "wrong .*NaN",
      value = "wrong .*off by",
      later = "wrong .*off by",
      build = "failed .*no such thing",
      launch = "failed .*too many",
    }
    for fault, pattern in pairs(expected) do
      local name = ("fault=%s ms=0"):format(fault)
      assert.matches(pattern, outcomes[name] .. " " .. reasons[name])
    end
    assert.matches("^best of 8 in .* %(2 timed, 1 slow, 3 wrong, 2 failed%)", tostring(tuning))
    assert.matches("^fault,ms,us,outcome,reason", tuning:table():csv())
    assert.same({ ms = 1 }, winner())
  end)

  -- Which of `values` pass for `wanted`, when a candidate fills `out` with one.
  local function passing(dtype, wanted, values, extra)
    local out, passed = fi.empty({ #wanted }, dtype, { device = "cpu" }), {}
    local expected = fi.tensor(wanted, "f64", { device = "cpu" })
    local function prepare(config)
      return function() out:fill(config.value) end
    end
    local search = space.merge({ prepare = prepare, out = out, expected = expected, file = false }, extra or {})
    for _, trial in ipairs(fi.tune(options({ value = values }, search)).trials) do
      if trial.us then table.insert(passed, trial.config.value) end
    end
    table.sort(passed)
    return passed
  end

  it("shrinks the default atol with small expected values, and never widens it", function()
    assert.same({ 1e-3, 1.01e-3 }, passing("bf16", { 1e-3 }, { 0, 1e-3, 1.01e-3 }))
    assert.same({ 1e-30 }, passing("f32", { 1e-30 }, { 0, 1e-30 }))
    assert.equal(
      2 ^ -19,
      require("fi.tune.search").magnitude(fi.tensor({ { 1e-6, -math.huge }, { -1.5e-6, 0 } }, "f32"):transpose(1, 2))
    )
    assert.equal(0, require("fi.tune.search").magnitude(fi.tensor({ math.huge, 0 }, "f32")))
    assert.same({ 1000 }, passing("f32", { 1000 }, { 1000, 1000.15 }))
    assert.same({ 0, 1e-3 }, passing("bf16", { 1e-3 }, { 0, 1e-3 }, { atol = 2e-3 }))
  end)

  it("allows for rounding where the expected values are subnormal, or all zero", function()
    local step = 2 ^ -24
    assert.same({ 10 * step, 11 * step }, passing("f16", { 10.4 * step }, { 0, 10 * step, 11 * step, 12 * step }))
    assert.same({ 0, 1e-5 }, passing("f32", { 0 }, { 0, 1e-5, 1e-3 }))
  end)

  -- Once the last candidate has been reached, each takes its `later` milliseconds.
  local function slowing(candidates)
    local is_later = false
    local function prepare(config)
      local ms = is_later and config.later or config.ms
      return function()
        is_later = is_later or space.name(config) == space.name(candidates[#candidates])
        fi.current_stream():sleep(ms)
      end
    end
    return options(candidates, { prepare = prepare, check = false, expected = {} })
  end

  it("repeats the final with the candidates that its times leave ahead", function()
    local candidates = {}
    for i, ms in ipairs { 1, 10, 20, 30, 40 } do
      candidates[i] = { ms = ms, later = i < 5 and 80 or ms }
    end
    local tuning = fi.tune(slowing(candidates))
    assert.same({ candidates[5], candidates[5] }, { tuning.best, winner() })
    for _, trial in ipairs(tuning.trials) do
      assert.is_true(tuning.us <= trial.us)
    end
  end)

  it("ends after a few finals, though each leaves others ahead", function()
    local candidates = {}
    for i = 1, 20 do
      candidates[i] = { i = i, ms = 0, later = 10 }
    end
    fi.tune(slowing(candidates))
    local finalists = select(2, folder:read("results.txt"):gsub("finalist", ""))
    assert.is_true(4 < finalists and finalists <= 12)
  end)

  it("keeps results apart by source and problem, and notices an edited header", function()
    folder:write("k.cu", '#include "k.h"')
    folder:write("k.h", "// 1")
    local key = { source = folder.path .. "/k.cu", problem = { n = 8 } }
    fi.tune(options({ ms = { 0 } }, key))
    assert.same({ ms = 0 }, winner(key))
    assert.is_nil(winner(space.merge(key, { problem = { n = 9 } })))
    assert.is_nil(winner { problem = key.problem })
    folder:write("k.h", "// 2")
    assert.is_nil(winner(key))
  end)

  it("takes a whole float in a problem for the integer", function()
    local tuning = fi.tune(options({ ms = { 0 } }, { problem = { n = 2 ^ 12, big = 2 ^ 60, p = 0.5, s = "1.0" } }))
    assert.equal("big=1152921504606846976 n=4096 p=0.5 s=%31%2E%30", tuning.key.problem)
    assert.same({ ms = 0 }, winner { problem = { n = 4096, big = 1 << 60, p = 0.5, s = "1.0" } })
  end)

  it("refuses a problem whose whole floats are too long as integers", function()
    local problem = {}
    for i = 1, 30 do
      problem["p" .. i] = 1e18
    end
    fails_with("but at most 511 fit a key", fi.tune, options({ ms = { 0 } }, { problem = problem }))
  end)

  local WITH_FLOATS = [[
fi tuning results, version 1

gpu      cpu
kernel   k 6c728677bc56
problem  m=8.0 n=4096
  finalist    1000000 ns  ms=1
  slow       20000000 ns  ms=20

gpu      cpu
kernel   k 6c728677bc56
problem  n=16
  finalist    2000000 ns  ms=2

gpu      cpu
kernel   k 6c728677bc56
problem  n=16.0
  finalist    3000000 ns  ms=3

end
]]

  it("finds and renews results that a file has under floats", function()
    for _, problem in ipairs { { m = 8.0, n = 4096 }, { m = 8, n = 4096 }, { m = 8, n = 2 ^ 12 } } do
      folder:write("results.txt", WITH_FLOATS)
      assert.same({ ms = 1 }, winner { problem = problem })
      assert.equal(WITH_FLOATS, folder:read "results.txt")
      assert.equal("m=8.0 n=4096", fi.tune(options({ ms = { 1, 20 } }, { problem = problem })).key.problem)
    end
    assert.is_nil(winner { problem = { m = 8, n = 4096 }, name = "other" })
    assert.same({ { ms = 2 }, { ms = 3 } }, { winner { problem = { n = 16 } }, winner { problem = { n = 16.0 } } })

    fi.tune(options({ ms = { 20 } }, { problem = { m = 8, n = 4096 }, fresh = true }))
    assert.same({ ms = 20 }, winner { problem = { m = 8.0, n = 4096 } })
    assert.same({ ms = 20 }, winner { problem = "m=8.0 n=4096" })
    assert.equal(WITH_FLOATS:match "problem  n=16\n.*", folder:read("results.txt"):match "problem  n=16\n.*")
  end)

  it("checks saved leaders again, until one is right", function()
    local candidates =
      { { ms = 0, fault = "value" }, { ms = 1, fault = "later" }, { ms = 2, fault = "idle" }, { ms = 40 } }
    assert.is_string(fi.tune(options(candidates, { check = false, expected = {} })).best.fault)
    assert.same({ ms = 40 }, fi.tune(options(candidates)).best)
    assert.same({ ms = 40 }, winner())
    assert.equal(3, select(2, folder:read("results.txt"):gsub("\n  wrong ", "")))
  end)

  it("lets no saved time cut others off that a tighter tolerance rejects", function()
    local loose = { ms = 0, fault = "value" }
    assert.same(loose, fi.tune(options({ loose }, { rtol = 0.5 })).best)
    local outcomes = by_name(fi.tune(options { loose, { ms = 40 }, { ms = 10 } }), "outcome")
    assert.same({ ["fault=value ms=0"] = "wrong", ["ms=40"] = "timed", ["ms=10"] = "finalist" }, outcomes)
  end)

  local function typo() error "a typo" end
  for place, mistake in pairs {
    prepare = { prepare = typo },
    ["the launch"] = { prepare = function() return typo end },
    check = { check = typo },
    reset = { reset = typo },
  } do
    it("reports an error in " .. place .. ", and keeps the file's times", function()
      fi.tune(options { ms = { 1, 20 } })
      local before = folder:read "results.txt"
      for _, fresh in ipairs { false, true } do
        local _, message = pcall(fi.tune, options({ ms = { 1, 20 } }, space.merge(mistake, { fresh = fresh })))
        assert.matches("no candidate works %(2 failed%); ms=1: .*a typo", message)
        assert.equal(before, folder:read "results.txt")
      end
    end)
  end

  it("unseats a saved winner that fails where others work, and tries it again once it is mended", function()
    fi.tune(options { ms = { 1, 20 } })
    local tuning = fi.tune(options({ ms = { 1, 20 } }, { check = function(c) return c.ms == 20 or typo() end }))
    assert.same({ ms = 20 }, tuning.best)
    assert.matches("\nfailed: ms=1: [^\n]*a typo", tostring(tuning))
    assert.same({ ms = 20 }, winner())
    fi.tune(options { ms = { 1, 20 } })
    assert.same({ ms = 1 }, winner())
  end)

  it("saves why a candidate failed, though it came before a fresh search had any time", function()
    fi.tune(options { ms = { 1, 20 } })
    fi.tune(options({ ms = { 1, 20 } }, { fresh = true, check = function(c) return c.ms == 20 or typo() end }))
    assert.matches("failed +ms=1 | [^\n]*a typo", folder:read "results.txt")
  end)

  -- Saves to a file of this size are spaced out.
  local LARGE = "fi tuning results, version 1\n" .. ("# a comment\n"):rep(1 << 19) .. "end\n"

  it("reports the error that ended it, though the last results cannot be saved", function()
    folder:write("results.txt", LARGE)
    folder:write(
      "s.lua",
      [[
      local calls = 0
      local function prepare(c)
        calls = calls + 1
        if calls == 5 then -- in the final, with the second trial not yet written
          io.open("results.txt", "w"):write("damaged"):close()
          error "the cause"
        end
        return function() end
      end
      fi.tune { name = "k", source = "", space = { i = { 1, 2 } }, prepare = prepare, check = false, file = "results.txt", bench = { samples = 3 } }]]
    )
    local result = folder:run { "s.lua", env = { FIRT_DEVICE = "cpu" } }
    assert.matches("the last results are not kept: .*results.txt.*the cause", result.err)
  end)

  it("keeps a time that another process saves meanwhile for a candidate that fails here", function()
    local key = fi.tune(options { ms = { 20 } }).key
    local function check(c)
      if c.ms == 20 then return true end
      local trial = { name = "ms=1", outcome = "finalist", ns = 1 }
      require("fi.native.tuning").save(folder.path .. "/results.txt", key, trial)
      typo()
    end
    assert.same({ ms = 20 }, fi.tune(options({ ms = { 1, 20 } }, { check = check })).best)
    assert.same({ ms = 1 }, winner())
  end)

  it("lets no earlier time win, or be resumed, after a fresh search", function()
    fi.tune(options { ms = { 0, 1, 20 } })
    fi.tune(options({ ms = { 20 } }, { fresh = true }))
    assert.same({ ms = 20 }, winner())
    assert.same({}, by_name(fi.tune(options { ms = { 0, 1 } }), "resumed"))
  end)

  it("refuses a search that cannot work", function()
    local one = { ms = { 0 } }
    fails_with("candidates must be checked", fi.tune, { name = "k", source = "", space = one, prepare = print })
    fails_with("unknown option 'spaces' (did you mean 'space'?)", fi.tune, options(one, { spaces = {} }))
    fails_with("space.ms must be a list of values, but it is 1", fi.tune, options { ms = 1 })
    fails_with("a value of ms must be a finite number", fi.tune, options { ms = { {} } })
    fails_with("where keeps none", fi.tune, options(one, { where = function() end }))
    fails_with("problem must be one line", fi.tune, options(one, { problem = "a\nb" }))
    fails_with("cannot write", fi.tune, options(one, { file = folder.path .. "/no/file" }))
    fails_with(
      "no candidate works (1 wrong); ms=0: odd",
      fi.tune,
      options(one, { check = function() return false, "odd" end })
    )
  end)

  it("reads a file with a byte order mark and CRLF, and keeps its comments", function()
    fi.tune(options { ms = { 10 } })
    folder:write(
      "results.txt",
      "\239\187\191" .. folder:read("results.txt"):gsub("\n", "\n# mine\n", 1):gsub("\n", "\r\n")
    )
    assert.same({ ms = 10 }, winner())
    fi.tune(options { ms = { 10, 0 } })
    assert.matches("^fi tuning results, version 1\n# mine\n.*ms=0\n.*ms=10\n\nend\n$", folder:read "results.txt")
  end)

  it("reports a damaged or newer file, and leaves it alone", function()
    fi.tune(options { ms = { 0 } })
    local good = folder:read "results.txt"
    for text, message in pairs {
      [good:sub(1, -7)] = "cut short",
      [good:gsub("%d+ ns", "soon")] = "damaged at line 6",
      [good:gsub("gpu ", "\0")] = "zero byte",
      [good:gsub("kernel [^\n]*", "")] = "must come as gpu, kernel, problem",
      [good .. good] = "after the end",
      ["print 'my script'"] = "damaged at line 1",
      [good:gsub("version 1", "version 2")] = "is of version 2",
    } do
      folder:write("results.txt", text)
      fails_with(message, fi.tune, options { ms = { 0, 1 } })
      fails_with(message, fi.use_tuning, file)
      assert.equal(text, folder:read "results.txt")
    end
    fails_with("No such file", fi.use_tuning, file .. ".missing")
  end)

  local SCRIPT = [[
    fi.tune { name = "k", source = "", file = "results.txt", check = false, bench = { samples = 3, sample_ms = 0.01 },
      space = %s, prepare = function(c) return function() %s end end }
  ]]

  it("loses nothing when processes save at once", function()
    local candidates = "(function() local s = {} for i = 1, 40 do s[i] = { who = arg[1], i = i } end return s end)()"
    folder:write("s.lua", SCRIPT:format(candidates, ""))
    local command = 'for who in a b c d; do "$0" s.lua $who & done; wait'
    local result = folder:run { program = "sh", "-c", command, shell.fi, env = { FIRT_DEVICE = "cpu" } }
    assert.equal("", result.err)
    assert.equal(160, select(2, folder:read("results.txt"):gsub("who=", "")))
  end)

  local function count_saved() return select(2, folder:read("results.txt"):gsub(" i=%d", "")) end

  it("saves quick trials to a large file together, and all of them by the end", function()
    folder:write("results.txt", LARGE)
    local candidates, sizes, saves = {}, {}, 0
    for i = 1, 100 do
      candidates[i] = { i = i, ms = 0 }
    end
    local function check()
      local stream <close> = assert(io.open(file))
      local size = stream:seek "end"
      saves, sizes[size] = saves + (sizes[size] and 0 or 1), true
      return false
    end
    fails_with("no candidate works (100 wrong)", fi.tune, options(candidates, { check = check }))
    assert.is_true(saves <= 20, saves)
    assert.equal(100, count_saved())
  end)

  it("loses no trial when it is killed", function()
    folder:write("s.lua", SCRIPT:format("{ i = { 1, 2, 3, 4 } }", 'if c.i == 4 then os.execute "kill -9 $PPID" end'))
    assert.equal(128 + 9, folder:run({ "s.lua", env = { FIRT_DEVICE = "cpu" } }).code)
    assert.equal(3, count_saved())
  end)

  it("shows progress on a terminal, stops at Ctrl-C, and keeps what it has measured", function()
    local body = 'if c.i == 3 then print "stuck" while true do end end fi.current_stream():sleep(30)'
    folder:write("s.lua", SCRIPT:format("{ i = { 1, 2, 3, 4 } }", body))
    local terminal = folder:on_terminal { "s.lua", env = { FIRT_DEVICE = "cpu" } }
    terminal:expect "2 of 4"
    terminal:expect " left"
    terminal:expect "stuck"
    terminal:type "\3"
    terminal:expect "interrupted"
    assert.are_not.equal(0, terminal:close())
    assert.equal(2, count_saved())
  end)

  local SCALE = [[
    struct Span { int n; };
    extern "C" __global__ void scale(float *y, Span span) {
      static_assert(BLOCK != 32, "too narrow");
      int i = blockIdx.x * BLOCK + threadIdx.x;
      if (i < span.n - (BLOCK == 128)) y[i] = 2;
    }
  ]]

  local function on_double(script, env)
    folder:write("s.lua", script)
    local result =
      folder:run { "s.lua", env = space.merge({ FIRT_DRIVER = shell.double, FIRT_DEVICE = "cuda" }, env or {}) }
    assert.equal(0, result.code, result.err)
    return result
  end

  it("compiles off the script's thread, each kernel once, and reports compile errors", function()
    local script = [[
      local y, deferred = fi.empty { 4 }, {}
      local tuning = fi.tune { name = "scale", source = %q, check = false, bench = { cache = "warm", samples = 3 },
        space = { BLOCK = { 32, 64, 128, 2048 } }, prepare = function(c)
          local ok, kernel = pcall(fi.kernel, %q, "scale", { defines = c })
          if not ok and kernel:find "still to be compiled" then deferred[#deferred + 1] = c.BLOCK end
          assert(ok, kernel)
          return function() kernel:launch({ grid = 1, block = c.BLOCK }, y, { n = 4 }) end
        end }
      print(table.concat(deferred, " ", 1, 4), fi.jit_counts().compiled)
      print(tuning)
    ]]
    local out = on_double(script:format(SCALE, SCALE), { FIRT_CACHE_DIR = folder.path .. "/cache" }).out
    assert.matches("^32 64 128 2048\t7\n", out) -- three kernels, their structs, and the spin
    assert.matches("failed: BLOCK=32: [^\n]*too narrow", out)
    assert.matches("failed: BLOCK=2048: [^\n]*block", out)
    assert.matches("BLOCK=64", folder:read "cache/tuning.txt")
  end)

  it("saves all that came before a fault, and goes on from there", function()
    local script = [[
      local tuning = fi.tune { name = "k", source = "", file = "results.txt", check = false,
        bench = { cache = "warm", samples = 3, graph = false }, space = { i = { 1, 2, 3, 4 } }, prepare = function(c)
          local name = c.i == 3 and "stray" or "fine"
          local kernel = fi.kernel("__global__ void " .. name .. "() {}", name)
          return function() kernel:launch { grid = 1, block = 1 } fi.sync() end
        end }
    ]]
    folder:write("s.lua", script)
    local command = { "s.lua", env = space.merge(shell.on_double, { FIRT_DOUBLE_TRAP = "stray" }) }
    assert.matches("i=3 made the GPU fault; the next run skips it", folder:run(command).err, 1, true)
    assert.equal(3, count_saved())
    folder:write("s.lua", script .. "print(tuning)")
    assert.matches("\nfaulted: i=3: in an earlier search: ", folder:run(command).out, 1, true)
    assert.equal(4, count_saved())
    folder:write("s.lua", script:gsub("c.i == 3", "c.i == 5") .. "print(tuning)")
    assert.not_matches("faulted", folder:run(command).out .. folder:read "results.txt")
  end)

  describe("through the test double", function()
    local PROBLEM = [[
      local q, k = fi.empty({ 1, 8, 64 }, "f16"), fi.empty({ 4000, 2, 64 }, "f16")
      local function keep(name)
        local tuning = require "fi.native.tuning"
        tuning.save("results.txt", tuning.plan_key(fi.plan(q, k, k, { config = {} })), { name = name, outcome = "timed", ns = 1 })
      end
    ]]

    it("explains a plan, and lists only configs that it takes, each once", function()
      local out = on_double(PROBLEM .. [[
        local plan, seen = fi.plan(q, k, k), {}
        for _, config in ipairs(plan:configs()) do
          local name = require("fi.tune.space").name(config)
          assert(not seen[name] and fi.workspace_size(q, k, k, { config = config }))
          seen[name] = true
        end
        assert(seen["splits=4"] and seen["heads=2"] and seen["family=wgmma stages=2 tile_kv=128 tile_q=128"])
        print(fi.plan(q, k, k, { config = { splits = 4, heads = 1 } }):explain())
      ]]).out
      for _, part in ipairs {
        "kv_len=4096",
        "pass 1: mma",
        "16 rows x",
        "suit tiles for decode",
        "8 of 8 items",
        "8 of 132 blocks",
      } do
        assert.matches(part, out, 1, true)
      end
    end)

    it("gives the winner to plans that ask for nothing else, and falls back with one warning", function()
      local result = on_double(PROBLEM .. [[
          local function tuned(options) return fi.plan(q, k, k, options):explain():find "tuning results" ~= nil end
          keep "heads=1 splits=3"
          assert(fi.plan(q, k, k):explain():find "6 of 6 items")
          print(tuned(), tuned { config = {} }, tuned { batch_invariant = true }, tuned { sms = 100 })
          fi.use_tuning(false)
          print(tuned())
          fi.use_tuning "results.txt"
          print(tuned())
          keep "family=mma tile_q=48"
          print(tuned(), tuned())
        ]], { FIRT_TUNING = "results.txt" })
      assert.equal("true\tfalse\tfalse\tfalse\nfalse\ntrue\nfalse\tfalse\n", result.out)
      assert.matches("^[^\n]*does not fit, so the planner chooses: config.tile_q is 48[^\n]*\n$", result.err)
    end)
  end)

  it("takes a saved finalist of attention only if where keeps it", function()
    local native = require "fi.native.tuning"
    local q = fi.randn({ 1, 2, 64 }, "f16", { device = "cpu", seed = 1 })
    native.save(file, native.plan_key(fi.plan(q, q, q)), { name = "splits=2", outcome = "finalist", ns = 1 })
    local function names(where)
      return by_name(fi.tune.attention(q, q, q, { file = file, where = where, progress = false }), "name")
    end
    assert.equal("splits=2", names(function(config) return config.splits == 2 end)["splits=2"])
    assert.same({ default = "default" }, names(function(config) return config.splits ~= 2 end))
  end)

  devices.each(function(device)
    it("tunes attention against the planner's own result", function()
      local q = fi.randn({ 1, 8, 64 }, "f16", { device = device, seed = 1 })
      local k = fi.randn({ device == "cpu" and 20 or 4000, 2, 64 }, "f16", { device = device, seed = 2 })
      local tuning = fi.tune.attention(q, k, k, { causal = true, space = { splits = { 1, 8 } }, file = file })
      assert.equal(3, #tuning.trials)
      assert.same({}, by_name(tuning, "reason"))
      assert.is_true(tuning.us <= tuning.default_us)
      fails_with("unknown option 'casual'", fi.tune.attention, q, k, k, { casual = true })
      fails_with("tune on real values", fi.tune.attention, q:fill(0 / 0), k, k)
    end)
  end)

  devices.gpu(function(device)
    it("rejects a kernel that leaves one element unwritten", function()
      local n = 1 << 20
      local y = fi.empty({ n }, "f32", { device = device })
      local function prepare(config)
        local kernel = fi.kernel(SCALE, "scale", { defines = config, device = device })
        return function() kernel:launch({ grid = n // config.BLOCK, block = config.BLOCK }, y, { n = n }) end
      end
      local expected = fi.full({ n }, 2, "f32", { device = device })
      local tuning = fi.tune {
        name = "scale",
        source = SCALE,
        space = { BLOCK = { 256, 128, 32 } },
        prepare = prepare,
        out = y,
        expected = expected,
        file = file,
      }
      assert.same(
        { ["BLOCK=256"] = "finalist", ["BLOCK=128"] = "wrong", ["BLOCK=32"] = "failed" },
        by_name(tuning, "outcome")
      )
    end)
  end)
end)
