-- The methods that PyTorch also has. runtime/python/tests/test_tensors.py holds the CPU's results to PyTorch's; here a
-- GPU's are held to the CPU's, and each is the replay of a graph.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local layouts = require "spec.support.layouts"
local values = require "spec.support.values"

local refuses, flat = common.refuses, values.flat
local INF, NAN, CPU = math.huge, 0 / 0, { device = "cpu" }

local function normal(shape, dtype, seed)
  return fi.randn(shape, { seed = seed or 1, device = "cpu" }):to(dtype or "f32")
end

-- Small integers, whose sums are exact in any order, and whose extremes tie.
local function whole(shape, dtype) return (normal(shape) * 3):to("i32"):to(dtype or "f32") end

devices.gpu(function(device)
  -- The graph is captured over zeros, so a result that was computed too early is wrong.
  local function agree(name, inputs, compute, rtol, atol)
    local moved = common.list(
      #inputs,
      function(i) return fi.zeros(inputs[i].shape, inputs[i].dtype, { device = device }) end
    )
    local graph <close>, got = fi.capture(function() return compute(table.unpack(moved)) end)
    for i, input in ipairs(inputs) do
      moved[i]:copy(input)
    end
    graph:replay()
    local want = compute(table.unpack(inputs))
    assert.same({ want.dtype, want.shape }, { got.dtype, got.shape }, name)
    got, want = got:to("cpu"), want:to("cpu")
    local both_nan = got:isnan():minimum(want:isnan())
    local tolerance = { rtol = rtol or 0, atol = atol or 0 }
    assert(fi.allclose(fi.where(both_nan, false, got), fi.where(both_nan, false, want), tolerance), name)
  end

  local function method(name, ...)
    local arguments = table.pack(...)
    return function(x) return x[name](x, table.unpack(arguments, 1, arguments.n)) end
  end

  local function with_specials(x)
    local specials = fi.tensor({ NAN, INF, -INF, 0, -0.0, 0.5, 1.5, -2.5, 1e-30, 30, -30, 1e30 }, x.dtype, CPU)
    x:flatten():narrow(1, 1, #specials):copy(specials)
    return x
  end

  describe("a graph agrees with the CPU on", function()
    it("functions", function()
      local x = with_specials(normal { 5000 } * 4)
      for name in ("exp log log2 sqrt rsqrt tanh sigmoid silu gelu"):gmatch "%S+" do
        agree(name, { x }, method(name), 4e-6, 1e-12)
      end
      agree("gelu by tanh", { x }, method("gelu", { approximate = "tanh" }), 4e-6, 1e-9)
      for name in ("relu floor round isnan isfinite"):gmatch "%S+" do
        agree(name, { x }, method(name))
      end
      agree("f64", { x:to "f64" }, method "gelu", 1e-12, 1e-300)
      local every_f16 = fi.arange(1 << 16, "u16", CPU):view "f16"
      agree("f16", { every_f16 }, method "log", 2 ^ -10)
      agree("bf16", { every_f16:view "bf16" }, method "log2", 2 ^ -7)
    end)

    it("comparisons and choices", function()
      local x, y =
        with_specials(whole { 40, 128 }), with_specials(whole { 128 }):index_select(1, fi.arange(127, -1, -1, CPU))
      for name in ("maximum minimum eq ne lt le gt ge"):gmatch "%S+" do
        agree(name, { x, y }, function(a, b) return a[name](a, b) end)
      end
      agree("clamp", { x, y }, function(a, b) return a:clamp(-2, b) end)
      agree("where", { x:gt(0), y }, function(condition, b) return fi.where(condition, b, -INF) end)
      agree("beyond u8", { whole({ 999 }, "u8") }, method("lt", 258))
    end)

    it("reductions over any dimensions", function()
      for _, shape in ipairs { { 3, 5, 7 }, { 701, 3, 41 }, { 2, 2, 20001 }, { 70001, 1, 3 } } do
        for name in ("min argmin mean var norm"):gmatch "%S+" do
          for _, dim in ipairs { { 1 }, { -1 }, { 1, 3 }, {} } do
            agree(name .. common.show { shape, dim }, { whole(shape) }, method(name, dim, { keepdim = true }), 1e-6)
          end
        end
      end
      agree("a large mean", { normal { 99999 } + 1e6 }, method "var", 1e-6)
      agree("NaN", { with_specials(normal { 9, 3 }) }, method("argmin", 1))
      agree("nothing", { normal { 3, 0 } }, method("var", 2))
    end)

    it("reductions of aligned columns, and of rows in several pieces", function()
      for _, shape in ipairs { { 3, 2, 8 }, { 5003, 3, 16 }, { 70, 33, 132 } } do
        for name in ("sum argmax var"):gmatch "%S+" do
          for _, dim in ipairs { 1, 2, { 1, 3 } } do
            agree(name .. common.show { shape, dim }, { whole(shape) }, method(name, dim), 1e-6)
          end
        end
      end
      agree("bf16", { whole({ 1003, 64 }, "bf16") }, method("argmin", 1))
      agree("i8", { whole({ 5, 1003 }, "i8") }, method("argmin", 2))
    end)

    it("truths", function()
      local rare = normal({ 300, 333 }):gt(2.9)
      agree("any", { rare }, method("any", 2))
      agree("all", { rare:eq(false) }, method("all", 2))
      agree("count", { rare }, method "sum")
    end)

    it("running sums", function()
      for _, shape in ipairs { { 7, 3 }, { 300, 36 }, { 2, 70001 }, { 3, 300004 }, { 9000, 40 } } do
        for dim = 1, 2 do
          agree(common.show { shape, dim }, { whole(shape) }, method("cumsum", dim))
        end
      end
      agree("infinity", { with_specials(whole { 2, 50 }):narrow(2, 2, 49) }, method("cumsum", -1), 1e-6)
      agree("i8", { whole({ 9001 }, "i8") }, method("cumsum", 1))
      local minus_one = fi.zeros({ 20001 }, "i8", CPU)
      minus_one[1]:fill(-1)
      agree("a total of -1", { minus_one }, method("cumsum", 1))
      agree("bf16 columns", { whole({ 9000, 68 }, "bf16") }, method("cumsum", 1))
      for _, dtype in ipairs { "f32", "bf16", "i16" } do
        agree(dtype .. " columns longer than a look-back", { whole({ 40000, 34 }, dtype) }, method("cumsum", 1))
        agree(dtype .. " columns in many tiles", { whole({ 900, 1602 }, dtype) }, method("cumsum", 1))
      end
      agree("in place", { whole { 9000, 40 } }, function(x) return x:cumsum(1, { out = x }) end)
    end)

    it("shapes", function()
      local function reshaped(x) return x:unsqueeze(1):expand({ 2, -1, -1 }):reshape({ 1, 6, -1 }):squeeze():flatten() end
      agree("reshape", { normal { 3, 5 } }, function(x) return reshaped(x):view "i16" end)
    end)

    it("permuted copies", function()
      local function permuted(x) return x:permute({ 3, 2, 1 }):contiguous() end
      agree("f32", { normal { 132, 3, 200 } }, permuted)
      agree("bf16", { normal({ 132, 3, 200 }, "bf16") }, permuted)
      agree("odd sizes", { whole({ 131, 3, 201 }, "i8") }, permuted)
    end)

    it("joins, and indexing in which the last of equal ids wins", function()
      local ids = fi.randint(7, { 900 }, { seed = 1, device = "cpu" })
      agree(
        "cat",
        { normal { 7, 3 }, normal { 7, 8 } },
        function(a, b) return fi.stack({ fi.cat({ a, b }, 2), fi.cat({ b, a }, 2) }, -1) end
      )
      for dim, shape in ipairs { { 7, 2, 8 }, { 2, 7, 3 }, { 2, 3, 7 } } do
        local x = normal(shape)
        shape[dim] = #ids
        agree("select", { x, ids }, function(a, b) return a:index_select(dim, b) end)
        agree("copy", { x, ids, normal(shape, "f32", 2) }, function(a, b, c) return a:index_copy(dim, b, c) end)
      end
    end)

    it("generated values", function()
      for name, make in pairs {
        arange = function(on) return fi.arange(-3, 4000, 0.7, { device = on.device }) end,
        rand = function(on) return fi.rand({ 3, 1001 }, "bf16", on) end,
        randint = function(on) return fi.randint(math.mininteger, 1 << 62, { 2000 }, on) end,
        randperm = function(on) return fi.randperm(3001, "i32", on) end,
      } do
        agree(name, { normal {} }, function(x) return make { device = x.device, seed = 5 } end)
      end
    end)

    it("layer norms", function()
      for _, width in ipairs { 8, 576, 20000 } do
        local x = normal { 6, width }
        x[2]:copy(x[2] + 1e4)
        x[3]:copy(x[3] * 1e30)
        x[4]:copy(x[4] * 1e-30)
        x[5]:fill(3e33)
        agree("f32", { x, normal({ width }, "f32", 2), normal({ width }, "f32", 3) }, fi.layernorm, 1e-5, 1e-5)
        agree("no weights", { x }, function(a) return fi.layernorm(a, { out = a }) end, 1e-5, 1e-5)
      end
      agree("bf16", { normal({ 3, 4, 77 }, "bf16"), normal { 77 } }, fi.layernorm, 2 ^ -7, 1e-5)
    end)

    it("batched products", function()
      local a, b, bias = whole { 3, 20, 4, 16 }, whole { 3, 24, 4, 16 }, whole { 24 }
      for name, multiply in pairs {
        heads = function(x, y, options) return fi.matmul(x:transpose(2, 3), y:transpose(2, 3), options) end,
        ["one b"] = function(x, y, options) return fi.matmul(x, y[1]:select(2, 1), options) end,
        ["one a"] = function(x, y, options) return fi.matmul(x[1][1], y:transpose(2, 3), options) end,
        ["no stride of 1"] = function(x, y, options)
          return fi.matmul(x:permute { 1, 4, 2, 3 }, y:permute { 1, 4, 2, 3 }, options)
        end,
      } do
        agree(name, { a, b }, function(x, y) return multiply(x, y, { transpose_b = true }) end)
        agree(name, { a, b, bias }, function(x, y, z) return multiply(x, y, { transpose_b = true, bias = z }) end)
      end
    end)
  end)

  it("running sums have the same bits at each replay", function()
    local x = fi.randn({ 1 << 23 }, "f64", { seed = 1, device = device })
    local first = x:cumsum(1)
    local graph <close>, again = fi.capture(function() return x:cumsum(1) end)
    for _ = 1, 5 do
      graph:replay()
      assert.is_true(fi.allclose(again, first, { rtol = 0, atol = 0 }))
    end
    assert.near(x:to("cpu"):sum():item(), first[#x]:item(), 1e-6)
  end)

  it("a bad id on the device fails the next sync", function()
    local x, ids = fi.full({ 3, 4 }, 1, { device = device }), fi.tensor({ 0, 3 }, "i32", { device = device })
    local got = x:index_select(1, ids)
    refuses("in index_select, ids[2] is 3, but the dimension has size 3", fi.sync)
    assert.same({ { 1, 1, 1, 1 }, { 0, 0, 0, 0 } }, got:totable())
    x:index_copy(1, ids, got, { out = x })
    refuses("in index_copy, ids[2] is 3", fi.sync)
  end)
end)

describe("views", function()
  local function matrix() return fi.arange(6, CPU):view { 2, 3 } end

  it("count dimensions from either end", function()
    local x = matrix()
    assert.same({ 2, 5 }, x:select(-1, 3):totable())
    assert.same({ { 1 }, { 4 } }, x:narrow(-1, 2, 1):totable())
    assert.same({ 3, 2 }, x:transpose(-1, -2).shape)
    assert.same({ { 2, 3, 1 }, { 1, 2, 3 } }, { x:unsqueeze(-1).shape, x:unsqueeze(-3).shape })
    refuses("sum: dim[2] must be an integer from 1 to 2 or from -2 to -1, but it is -3", x.sum, x, { 1, -3 })
    refuses("dim names a dimension twice", x.sum, x, { 2, -1 })
    refuses("dim must be a plain array", x.sum, x, { 1, keepdim = true })
    for _, name in ipairs { "mean", "cumsum", "squeeze" } do
      refuses(name .. ": dim is an argument, not an option", x[name], x, { dim = 1 })
    end
    refuses("cat: dim is an argument, not an option", fi.cat, { x, x }, { dim = 1 })
    refuses("the order names a dimension twice", x.permute, x, { 1, -2 })
    refuses("it takes its numbers in one array", x.permute, x, 2, 1)
    refuses("it takes its numbers in one array", x.reshape, x, 3, 2)
  end)

  it("come from t[i]", function()
    local x = matrix()
    x[2][3]:fill(9)
    assert.same({ 2, 3, 6, { 3, 4, 9 } }, { #x, #x[1], x:numel(), x[2]:totable() })
    refuses("the position must be an integer from 1 to 2, but it is 4", function() return x[4] end)
    refuses("a tensor takes no assignment; write to a view, as in t[1]:fill(5)", function() x[1] = 5 end)
    refuses("the tensor has no dimensions", function() return #x[1][1] end)
  end)

  it("cannot be written where they repeat", function()
    local x = matrix():narrow(2, 1, 1)
    local wide = x:expand { 2, 2, 4 }
    refuses("overlaps itself", wide.fill, wide, 1)
    refuses("overlaps itself", wide.relu, wide, { out = wide })
    wide[1]:select(2, 4):fill(7)
    assert.same({ 7, 7 }, flat(x))
    refuses("shape [2, 1] cannot be expanded to [3, 4]", x.expand, x, { 3, 4 })
  end)

  it("are handles of their own, even if nothing changes", function()
    local x = matrix()
    x:contiguous():free()
    x:reshape({ 2, 3 }):fill(1):free()
    assert.equal(6, x:sum():item())
    refuses("does not hold the 6 elements", x.reshape, x:transpose(1, 2), { 4 })
  end)

  it("show the bits as another dtype", function()
    local x = fi.tensor({ { 1, -2, 0 } }, CPU)
    assert.same({ { 0x3f800000, 0xc0000000, 0 } }, x:view("u32"):totable())
    assert.same({ 1, 12 }, x:view("u8").shape)
    refuses("cannot be seen as f64", x.view, x, "f64")
    refuses("cannot be seen as f64", x.view, x:narrow(2, 2, 2), "f64")
  end)
end)

describe("elementwise methods", function()
  it("compare integers exactly, and floats as the tensor holds them", function()
    local large = fi.tensor({ 1 << 60, (1 << 60) + 1 }, "i64", CPU)
    assert.same({ false, true }, large:gt(1 << 60):totable())
    assert.same({ true, true }, fi.tensor({ 2 ^ 63, 0 }, "u64", CPU):gt(-1):totable())
    assert.is_true(fi.tensor(200, "u8", CPU):lt(300):item())
    assert.is_true(fi.tensor(0.1, "f16", CPU):eq(0.1):item())
    assert.is_false(fi.tensor(448, "e4m3", CPU):eq(1000):item())
  end)

  it("choose between two integers in 64 bits", function()
    local condition = fi.tensor({ true, false }, "bool", CPU)
    assert.same({ 1 << 40, 0 }, fi.where(condition, 1 << 40, 0):totable())
    assert.equal("i32", fi.where(condition, condition:to "i32", 0).dtype)
  end)

  it("write any layout in place", function()
    for name, x in layouts.of(fi.tensor({ { -3, 1 }, { 9, 2 } }, CPU)) do
      assert.same({ { 0, 1 }, { 4, 6 } }, x:clamp(0, 4, { out = x }):cumsum(2, { out = x }):totable(), name)
    end
  end)

  it("refuse what has no meaning", function()
    local x = fi.zeros({ 2 }, CPU)
    refuses("where: condition is f32, but must be bool", fi.where, x, 1, 2)
    refuses("clamp: neither low nor high", x.clamp, x)
    refuses("unknown option 'approximate'", x.silu, x, { approximate = "tanh" })
    refuses("unknown option 'correction'", x.mean, x, { correction = 0 })
    refuses("a minimum needs at least one element", x.min, fi.zeros({ 0 }, CPU))
  end)
end)

describe("joins and indexing", function()
  local x = fi.zeros({ 2, 3 }, CPU)

  it("refuse tensors that do not fit", function()
    refuses("cat: tensors is empty", fi.cat, {})
    refuses("tensors[2] must be a tensor, but it is 1", fi.cat, { x, 1 })
    refuses("one tensor has shape [3, 2], but the first has shape [2, 3]", fi.cat, { x, x:transpose(1, 2) })
    refuses("one tensor has shape [1, 3]", fi.stack, { x, x:narrow(1, 1, 1) })
    refuses("out overlaps one tensor", fi.cat, { x[2]:narrow(1, 1, 1), x[1]:narrow(1, 1, 2) }, { out = x[1] })
    refuses("ids[2] is 2, but the dimension has size 2", x.index_select, x, 1, { 0, 2 })
    refuses("source has shape [2, 3], but must be [1, 3]", x.index_copy, x, 1, { 0 }, x:clone())
    refuses("whose leading dimensions do not broadcast", fi.matmul, x:expand { 2, 2, 3 }, fi.zeros({ 3, 3, 1 }, CPU))
  end)

  it("write in place if out is the tensor", function()
    local cache = fi.zeros({ 4 }, CPU)
    assert.equal(cache, cache:index_copy(1, { 3, 0, 3 }, fi.tensor({ 1, 2, 3 }, CPU), { out = cache }))
    assert.same({ 2, 0, 0, 3 }, cache:totable())
  end)

  it("keep the base of LSEs", function()
    local q = normal({ 1, 2, 8 }, "f16")
    local out, lse = fi.attention(q, q, q, { lse_base = "e" })
    local _, merged = fi.merge_states(fi.stack({ out, out }, 2), fi.stack({ lse, lse:index_select(1, { 0 }) }, 2))
    assert.is_true(fi.allclose(merged, lse + math.log(2)))
  end)

  it("refuse what PyTorch or NumPy would read otherwise", function()
    refuses("dim must be a list", x.norm, x, 2)
    refuses("no dtype holds both u64 and i64", x.eq, x:to "u64", x:to "i64")
  end)

  it("let ipairs visit the rows", function()
    local rows = {}
    for i, row in ipairs(fi.tensor({ { 1 }, { 2 } }, CPU)) do
      rows[i] = row:item()
    end
    assert.same({ 1, 2 }, rows)
  end)
end)

describe("generated values", function()
  it("make ranges as PyTorch does", function()
    assert.same({ { 0, 1, 2 }, "i64" }, { flat(fi.arange(3, CPU)), fi.arange(3, CPU).dtype })
    assert.same({ { 5, 3 }, "u8" }, { flat(fi.arange(5, 1, -2, "u8", CPU)), fi.arange(1, 3, "u8", CPU).dtype })
    assert.same({ 0, 0.5 }, flat(fi.arange(0, 1, 0.5, nil, CPU)))
    assert.same({ math.maxinteger - 1 }, flat(fi.arange(math.maxinteger - 1, math.maxinteger, CPU)))
    refuses("step must be a number that leads from start toward stop", fi.arange, 3, 1, CPU)
    refuses("the values reach from 0 to 299, which u8 cannot hold", fi.arange, 300, "u8", CPU)
    refuses("step must be an integer", fi.arange, 0, 3, 0.5, "i32", CPU)
  end)

  it("are uniform, and stay below their bound", function()
    local on = { seed = 1, device = "cpu" }
    local x = fi.rand({ 20000 }, on)
    assert.near(0.5, x:mean():item(), 0.01)
    assert.near(1 / 12, x:var():item(), 0.002)
    assert.equal(1 - 2 ^ -8, fi.rand({ 20000 }, "bf16", on):max():item())
    local counts = fi.randint(-2, 3, { 10000, 1 }, on):eq(fi.arange(-3, 4, CPU)):sum(1):totable()
    for i, count in ipairs(counts) do
      assert.near((i == 1 or i == 7) and 0 or 2000, count, (i == 1 or i == 7) and 0 or 150)
    end
    refuses("high is 2, but must be above low, 2", fi.randint, 2, 2, { 1 }, CPU)
  end)

  it("shuffle into every order alike", function()
    for _, n in ipairs { 0, 1, 62, 63, 1000 } do
      local order = flat(fi.randperm(n, CPU))
      table.sort(order)
      assert.same(flat(fi.arange(n, CPU)), order)
    end
    local counts, chi_squared = {}, 24 * 100
    for seed = 1, 24 * 100 do
      local order = table.concat(flat(fi.randperm(4, { seed = seed, device = "cpu" })))
      counts[order] = (counts[order] or 0) + 1
    end
    for _, count in pairs(counts) do
      chi_squared = chi_squared + (count - 100) ^ 2 / 100 - 100
    end
    assert.is_true(chi_squared < 50, chi_squared) -- the 99.9th percentile, for 23 degrees of freedom
  end)

  it("repeat after fi.seed", function()
    local function draws(seed)
      fi.seed(seed)
      return { flat(fi.rand({ 2 }, CPU)), flat(fi.rand({ 2 }, CPU)), flat(fi.randn({ 2 }, CPU)) }
    end
    local first = draws(1)
    assert.same(first, draws(1))
    assert.are_not.same(first[1], first[2])
    assert.are_not.same(first[2], draws(2)[1])
  end)
end)
