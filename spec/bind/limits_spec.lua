-- The limits of docs/limits.md. Those of files are with their formats' specs.
package.path = "examples/?.lua;" .. package.path

local Tokenizer = require "llama.tokenizer"
local common = require "spec.support.common"
local fi = require "fi"
local heir_of = require("spec.support.junk.tables").heir_of
local new_scratch = require "spec.support.scratch"

local refuses, list = common.refuses, common.list

local CPU = { device = "cpu" }

local function empty(dtype, ...) return fi.empty({ ... }, dtype, CPU) end

local function nest(value, depth) return depth == 0 and value or { nest(value, depth - 1) } end

describe("the limits of", function()
  local scratch = new_scratch()
  local row = empty("f16", 1, 1, 8)

  -- The errors of Lua expressions, on the double; "true" for each that has none.
  local function on_double(expressions)
    local lines = {}
    for i, expression in ipairs(expressions) do
      lines[i] = ("print(select(2, pcall(function() return %s and true end)))"):format(expression)
    end
    return scratch.run { "-e", "local q = fi.empty({ 1, 1, 64 }, 'f16') " .. table.concat(lines, "\n") }
  end

  it("tensors and calls", function()
    assert.equal(8, #fi.tensor(nest(1, 8), CPU).shape)
    refuses("nested more than 8 deep", fi.tensor, nest(1, 9), CPU)
    refuses("9 dimensions, but the most is 8", fi.empty, list(9, 1), CPU)
    refuses("too large", empty, "u8", (1 << 56) + 1)
    refuses("more than 268435456 entries", row.totable, empty("u8", (1 << 28) + 1, 0))
    assert.equal("cpu", fi.empty({}, heir_of(CPU, 15)).device)
    refuses("at most 15 tables", fi.empty, {}, heir_of(CPU, 16))
    refuses("600000", fi.current_stream("cpu").sleep, fi.current_stream "cpu", 600001)
  end)

  it("attention", function()
    local function plan(q, kv, options) return fi.plan(q, kv, kv, options) end
    plan(empty("f16", 0, 65535, 256), empty("f16", 0, 1, 256))
    refuses("1 to 65535", plan, empty("f16", 0, 65536, 8), row)
    refuses("a multiple of 8 from 8 to 576", plan, empty("f16", 0, 1, 584), empty("f16", 0, 1, 584))
    local most, pages = 1 << 29, { block_table = { {} }, kv_lens = { 0 } }
    plan(row, empty("f16", 0, most, 1, 8), pages)
    refuses("1 to 536870912", plan, row, empty("f16", 0, most + 1, 1, 8), pages)
    refuses("at most 536870912", plan, empty("f16", most + 1, 0, 8), row)
    refuses("0 to 536870912", plan, row, empty("f16", 1, 1, 1, 8), { block_table = { {} }, kv_lens = { most + 1 } })
    for _, name in ipairs { "requests", "q_tokens", "q_len", "kv_len" } do
      plan(row, row, { capacity = { [name] = most } })
      refuses("1 to 536870912", plan, row, row, { capacity = { [name] = most + 1 } })
      refuses("1 to 536870912", plan, row, row, { capacity = { [name] = 1 << 40 } })
    end
  end)

  it("attention on a GPU", function()
    local function size(options) return ("fi.workspace_size(q, q, q, { %s })"):format(options) end
    local answers = on_double {
      size "config = { splits = 1024 }",
      size "config = { splits = 1025 }",
      size "score_mod = (' '):rep(65531) .. 'score'",
      size "score_mod = (' '):rep(65532) .. 'score'",
      size "score_mod = 'score', params = { w = fi.empty { 1, 1, 1, 1 } }",
      size "score_mod = 'score', params = { w = fi.empty { 1, 1, 1, 1, 1 } }",
    }
    local wide = "fi.workspace_size(fi.empty({ 1, 4, 64 }, 'f16'), q, q, { capacity = { q_tokens = 1 << 29 } })"
    local vast = "capacity = { requests = 1 << 16, kv_len = 1 << 29 }, "
    assert.matches(
      "2%^31 rows[^\n]*\n[^\n]*2%^29 tiles[^\n]*\n[^\n]*too many[^\n]*\n$",
      on_double {
        wide,
        size(vast .. "batch_invariant = true, bias = fi.empty {}"),
        size(vast .. "mask_mod = 'true'"),
      }
    )
    assert.matches("^true\n[^\n]*1024[^\n]*\ntrue\n[^\n]*65536[^\n]*\ntrue\n[^\n]* 4[^\n]*\n$", answers)
  end)

  it("page ids, in a rehearsal, where a cache takes no memory", function()
    local code = [[
      local q, k = fi.empty({ 1, 1, 8 }, "f16"), fi.empty({ (1 << 31) + 1, 1, 1, 8 }, "f16")
      for id = (1 << 31) - 2, (1 << 31) - 1 do
        print(pcall(fi.workspace_size, q, k, k, { block_table = { { id } }, kv_lens = { 1 } }))
      end]]
    local answers = scratch.run { "--compile-kernels", "kernels", "--archs", "90", "-e", code }
    assert.matches("^true[^\n]*\nfalse[^\n]* has 2147483647 pages", answers)
  end)

  it("other ops", function()
    refuses("1073741824", fi.sample, empty("f32", 0, (1 << 30) + 1))
    refuses("268435456", fi.rope, empty("f16", 0, (1 << 25) + 1, 8), nil, {})
    assert.equal((1 << 31) - 1, fi.pages({ pages = (1 << 31) - 1, page_size = 1 }).available)
    refuses("more than 2147483647 tokens", fi.pages, { pages = 1 << 27 })
    local values = list(1001, function(i) return i end)
    local search = { name = "k", source = "//", device = "cpu", prepare = print, check = false }
    refuses("over 1000000 combinations", fi.tune, common.merge(search, { space = { A = values, B = values } }))
    local answers = on_double {
      "fi.map((' '):rep(16000) .. 'x', { x = fi.empty { 1 } })",
      "fi.map('1', { [('x'):rep(64)] = fi.empty { 1 } })",
      "fi.tensor_map(fi.empty { 1, 1, 1, 1, 1, 4 }, { box = 4 })",
      "fi.tensor_map(fi.empty { 512 }, { box = 260 })",
    }
    assert.matches("16000[^\n]*\n[^\n]*63[^\n]*\n[^\n]* 5[^\n]*\n[^\n]*256[^\n]*\n$", answers)
  end)

  it("sparse and linear attention, and several GPUs", function()
    local most = 1 << 29
    local function repeated(dtype, ...) return fi.zeros({}, dtype, CPU):expand { ... } end
    local function plan(options) return fi.plan(row, row, row, options) end
    plan { indices = repeated("i32", 1, most // 65536), index_block = 65536 }
    refuses("at most 8192", plan, { indices = repeated("i32", 1, most // 65536 + 1), index_block = 65536 })
    refuses("at most 65536", plan, { indices = repeated("i32", 1, 1), index_block = 65537 })
    refuses("1 to 65536", fi.index_scores, empty("f16", 0, 65537, 8), row, empty("f32", 0, 65537))
    refuses("at most 536870912", fi.topk, empty("f32", 0, most + 1), 1)
    refuses("0 to 536870912", fi.topk, row, most + 1)

    local function delta(tokens, heads, dim, v_dim)
      local k, g = repeated("f16", tokens, heads, dim), repeated("f16", tokens, heads)
      return fi.delta_rule(k, k, repeated("f16", tokens, heads, v_dim), g, g)
    end
    refuses("1 to 16384 heads", delta, 0, 16385, 1, 1)
    refuses("1 to 512 channels", delta, 0, 1, 513, 1)
    refuses("1 to 16384 channels", delta, 0, 1, 1, 16385)
    refuses("at most 536870912", delta, most + 1, 1, 1, 1)
    refuses("from 1 to 8", fi.causal_conv, row[1], empty("f16", 8, 9))
    refuses("1 to 536870912 channels", fi.causal_conv, empty("f16", 0, most + 1), row[1])
    refuses("4294967295", row.index_copy, row[1][1], 1, repeated("i32", 1 << 32), repeated("f16", 1 << 32))

    local comm <close> = fi.comm { rank = 0, size = 1, timeout = 1000000 }
    refuses("0 to 268435456", comm.chunks, comm, (1 << 28) + 1)
    refuses("1 to 4096", fi.comm, { rank = 0, size = 4097 })
    refuses("at most 1000000", fi.comm, { timeout = 1000001 })
  end)

  it("a kernel's arguments", function()
    local launch = "fi.kernel('__global__ void k(int) {}', 'k'):launch({ grid = 1, block = 1 }, %s)"
    local answers = on_double {
      launch:format(("{"):rep(33) .. ("}"):rep(33)),
      launch:format "{ { [1 << 17] = 1 }, { [1 << 17] = 1 } }",
    }
    assert.matches("nested 32 deep[^\n]*\n[^\n]*more values than any kernel takes\n$", answers)
  end)

  it("plots", function()
    local function rows(count)
      return list(count, function(i) return { i = i, y = 1 } end)
    end
    fi.plot.line(rows(14), { x = "i", y = "y", series = "i" })
    refuses("the most is 14", fi.plot.line, rows(15), { x = "i", y = "y", series = "i" })
    fi.plot.bar(rows(512), { x = "i", y = "y" })
    refuses("the most is 512", fi.plot.bar, rows(513), { x = "i", y = "y" })
    refuses("to 1e250", fi.plot.line, { { i = 1, y = 1e251 } }, { x = "i", y = "y" })
  end)
end)

-- Lua's instructions are counted, since a clock would depend on the machine's load.
describe("ten times the input takes at most fifteen times the work", function()
  local function thousands_of(fn, ...)
    local count = 0
    debug.sethook(function() count = count + 1 end, "", 1000)
    fn(...)
    debug.sethook()
    return count
  end

  local function grows_in_line(size, fn)
    fn(size) -- which loads the modules
    local small, large = thousands_of(fn, size), thousands_of(fn, 10 * size)
    assert.is_true(small > 0 and large <= 15 * small, ("from %d to %d"):format(small, large))
  end

  local function records(count)
    return list(count, function(i) return { n = i, us = i * 37 % 101 + 0.5, name = "row " .. i } end)
  end

  it("in one long word", function()
    local tokenizer = setmetatable({ ids = { a = 0, b = 1 }, ranks = { ["b a"] = 1, ["a b"] = 2 } }, Tokenizer)
    grows_in_line(500, function(size) assert.equal(size + 1, #tokenizer:merge(("ab"):rep(size))) end)
  end)

  it("in a pool of pages", function()
    grows_in_line(50, function(size)
      local pool = fi.pages { pages = 8 * size }
      local sequences = list(size, function() return pool:sequence() end)
      pool:grow(sequences, 100)
      pool:tables(sequences)
    end)
  end)

  -- That work is in C, so it takes a clock. Ten small graphs crowd the processor's caches as one large one does.
  it("in the replay of a graph with merges, with room for noise", function()
    local v, s = empty("f32", 1, 1, 1):fill(0), empty("f32", 1, 1):fill(0)
    local on_cpu = { stream = fi.current_stream "cpu" }
    local function least_seconds(count, size)
      local function merges()
        list(size, function() return fi.merge_state(v, s, v, s) end)
      end
      local graphs, least = list(count, function() return fi.capture(merges, on_cpu) end), math.huge
      for _ = 1, 7 do
        local start = os.clock()
        for _, graph in ipairs(graphs) do
          graph:replay(on_cpu)
        end
        least = math.min(least, os.clock() - start)
      end
      return least
    end
    local small, large = least_seconds(10, 300), least_seconds(1, 3000)
    assert.is_true(large <= 3 * small, ("from %g to %g seconds"):format(small, large))
  end)

  it("in tables and plots", function()
    grows_in_line(100, function(size)
      local t = fi.table(records(size)):sort "us"
      local plot = fi.plot.line(t, { x = "n", y = "us" })
      return tostring(t), t:csv(), t:json(), plot:text(), plot:svg()
    end)
  end)
end)
