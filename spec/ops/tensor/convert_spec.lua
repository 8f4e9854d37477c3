local devices = require "spec.support.devices"
local fi = require "fi"
local refuses = require("spec.support.common").refuses
local values = require "spec.support.values"

local INF, NAN = math.huge, 0 / 0
local DTYPES = { "f16", "bf16", "f32", "f64", "e4m3", "e5m2", "i32", "i64", "u8", "bool" }
-- `largest` is the largest finite code, and `step` thins out those that are too many to try.
local NARROW = {
  f16 = { fraction = 10, bias = 15, largest = 0x7bff, step = 5 },
  bf16 = { fraction = 7, bias = 127, largest = 0x7f7f, step = 5 },
  f32 = { fraction = 23, bias = 127, largest = 0x7f7fffff, step = 0x7ffff },
  e4m3 = { fraction = 3, bias = 7, largest = 0x7e, step = 1 },
  e5m2 = { fraction = 2, bias = 15, largest = 0x7b, step = 1 },
}

local function value_of(code, format)
  local exponent, fraction = code >> format.fraction, code / 2 ^ format.fraction % 1
  return exponent == 0 and fraction * 2.0 ^ (1 - format.bias) or (1 + fraction) * 2.0 ^ (exponent - format.bias)
end

local function count_of(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

local function check_exact(want, tensor) values.check_near(want, tensor, 0, 0) end

devices.each(function(device)
  local on = { device = device }

  local function converted(list, from, to) return fi.tensor(list, from, on):to(to) end

  -- Elements 0, 1, 2, ..., wrapped at a prime so that they fit any integer dtype.
  local function counting(shape, dtype)
    local list = {}
    for i = 1, count_of(shape) do
      list[i] = (i - 1) % 251
    end
    return fi.tensor(list, dtype, on):view(shape)
  end

  describe("conversion", function()
    for dtype, format in pairs(NARROW) do
      it("to " .. dtype .. " rounds once, to nearest even, and back is exact", function()
        local given, want = {}, {}
        for code = 0, format.largest - 1, format.step do
          local low, high = value_of(code, format), value_of(code + 1, format)
          local tie, nudge = (low + high) / 2, 2 ^ -50
          local even = code % 2 == 0 and low or high
          for _, case in ipairs { { low, low }, { tie * (1 - nudge), low }, { tie, even }, { tie * (1 + nudge), high } } do
            for sign = -1, 1, 2 do
              given[#given + 1], want[#want + 1] = sign * case[1], sign * case[2]
            end
          end
        end
        local narrow = converted(given, "f64", dtype)
        check_exact(want, narrow)
        check_exact(want, narrow:to "f64")
      end)

      it("to " .. dtype .. " keeps the sign of zero", function()
        local zeros = converted({ -0.0, -1e-300, 5e-324 }, "f64", dtype):to("f64"):totable()
        assert.same({ -INF, -INF, INF }, { 1 / zeros[1], 1 / zeros[2], 1 / zeros[3] })
      end)

      it("to " .. dtype .. " handles what is out of range", function()
        local largest = value_of(format.largest, format)
        local tie = (largest + value_of(format.largest + 1, format)) / 2
        local beyond = dtype:find "^e" and largest or INF
        local infinity = dtype == "e4m3" and NAN or INF
        local given = { tie * (1 - 2 ^ -50), tie, -2 * largest, 5 * largest, 1e308, INF, -INF, NAN }
        local want = { largest, beyond, -beyond, beyond, beyond, infinity, -infinity, NAN }
        check_exact(want, converted(given, "f64", dtype))
        check_exact(want, converted(given, "f64", dtype):to "f64")
      end)
    end

    it("to integers truncates and saturates, and NaN gives 0", function()
      local given = { 1.9, -1.9, 300, 2 ^ 31, -2 ^ 40, 2 ^ 63, -INF, NAN }
      local high, low = (1 << 31) - 1, -(1 << 31)
      assert.same({ 1, 0, 255, 255, 0, 255, 0, 0 }, converted(given, "f32", "u8"):totable())
      assert.same({ 1, -1, 300, high, low, high, low, 0 }, converted(given, "f32", "i32"):totable())
      local wide = { 1, -1, 300, 1 << 31, -(1 << 40), math.maxinteger, math.mininteger, 0 }
      assert.same(wide, converted(given, "f64", "i64"):totable())
      assert.same({ 1, -1, 300, high, low, high, low, 0 }, converted(wide, "i64", "i32"):totable())
      assert.same({ high, low, -1 }, converted({ high, low, -1 }, "i32", "i64"):totable())
    end)

    it("to bool asks whether a value is not zero", function()
      local truths = converted({ 0, -0.0, 1e-300, -256, NAN }, "f64", "bool")
      assert.same({ 0, 0, 1, 1, 1 }, truths:to("i32"):totable())
      assert.same({ 0, 1 }, converted({ 0, 1 << 32 }, "i64", "bool"):to("u8"):totable())
    end)

    it("from a large i64 rounds once", function()
      local tie = (1 << 60) + (1 << 36)
      local want = { 2 ^ 60, 2 ^ 60 + 2 ^ 37, -2 ^ 60 - 2 ^ 37, 2 ^ 63, -2 ^ 63 }
      check_exact(want, converted({ tie, tie + 1, -tie - 1, math.maxinteger, math.mininteger }, "i64", "f32"))
    end)

    it("works between every two dtypes", function()
      for _, from in ipairs(DTYPES) do
        for _, to in ipairs(DTYPES) do
          local want = (from == "bool" or to == "bool") and { 0, 1, 1, 1 } or { 0, 1, 3, 96 }
          check_exact(want, converted({ 0, 1, 3, 96 }, "f64", from):to(to):to "f64")
        end
      end
    end)
  end)

  -- Views of one shape, [6, 10, 48], each with the tensor that it is a part of.
  local function each_view(dtype, check)
    local function view(shape, cut)
      local whole = counting(shape, dtype)
      check(cut(whole), whole)
    end
    for _, first in ipairs { 1, 2, 3, 5, 9, 17 } do
      view({ 6, 11, 64 }, function(whole) return whole:narrow(2, 2, 10):narrow(3, first, 48) end)
    end
    view({ 6, 10, 49 }, function(whole) return whole:narrow(3, 1, 48) end)
    view({ 48, 10, 6 }, function(whole) return whole:transpose(1, 3) end)
    view({ 6, 10, 48, 2 }, function(whole) return whole:select(4, 2) end)
    view({ 8, 10, 48 }, function(whole) return whole:narrow(1, 2, 6) end)
  end

  local function occurrences(value, tensor)
    local count = 0
    for _, element in ipairs(values.flat(tensor)) do
      count = count + (element == value and 1 or 0)
    end
    return count
  end

  describe("copy", function()
    it("gathers the elements that the strides name", function()
      local whole = counting({ 3, 4, 5 }, "i32")
      local view = whole:narrow(2, 2, 2):narrow(3, 2, 2):transpose(1, 3)
      assert.same({ 6, 26, 46, 11, 31, 51, 7, 27, 47, 12, 32, 52 }, values.flat(view:clone()))
    end)

    it("permutes eight dimensions", function()
      local shape = { 2, 2, 2, 2, 2, 2, 2, 2 }
      local reversed = counting(shape, "i32"):transpose(1, 8):transpose(2, 7):transpose(3, 6):transpose(4, 5)
      local want = {}
      for index = 0, 255 do
        local mirrored = 0
        for bit = 0, 7 do
          mirrored = mirrored | (index >> bit & 1) << 7 - bit
        end
        want[index + 1] = mirrored % 251
      end
      check_exact(want, fi.empty(shape, "i32", on):copy(reversed))
      check_exact(want, fi.empty(shape, "f32", on):copy(reversed))
    end)

    for _, dtype in ipairs { "u8", "f16", "i32", "f64" } do
      it("reads and writes " .. dtype .. " views, to and from each device and dtype", function()
        local source = counting({ 6, 10, 48 }, "i32")
        local want = values.flat(source)
        each_view(dtype, function(view)
          for _, other_device in ipairs { device, "cpu" } do
            for _, other_dtype in ipairs { dtype, "f32" } do
              local other = fi.zeros({ 10, 6, 48 }, other_dtype, { device = other_device }):transpose(1, 2)
              view:fill(0):copy(other:copy(source))
              check_exact(want, other:fill(0):copy(view))
            end
          end
        end)
      end)

      it("and fill touch only the elements of " .. dtype .. " views", function()
        each_view(dtype, function(view, whole)
          view:fill(255)
          check_exact(255, view)
          assert.equal(count_of(view.shape), occurrences(255, whole))
          view:copy(fi.full(view.shape, 254, dtype, on))
          check_exact(254, view)
          assert.equal(count_of(view.shape), occurrences(254, whole))
        end)
      end)
    end

    it("keeps the bits of i64s and of NaNs", function()
      local big = { { math.maxinteger, (1 << 53) + 1 }, { math.mininteger + 1, -1 } }
      assert.same(big, fi.tensor(big, "i64", on):transpose(1, 2):clone():transpose(1, 2):clone():totable())
      local bytes = string.pack("i8", 0x7ff8000012345678)
      local nans = fi.full({ 2, 2 }, string.unpack("d", bytes), "f64", on)
      assert.equal(bytes, string.pack("d", nans:select(2, 1):clone():totable()[2]))
    end)

    it("gives the right answer when source and destination overlap", function()
      for _, shift in ipairs { { 1, 2 }, { 2, 1 }, { 1, 1 } } do
        local line = counting({ 5001 }, "i32")
        local from, to = line:narrow(1, shift[1], 5000), line:narrow(1, shift[2], 5000)
        local want = values.flat(from)
        check_exact(want, to:copy(from))
      end
      local square = counting({ 70, 70 }, "f32")
      local want = values.flat(square:transpose(1, 2))
      check_exact(want, square:copy(square:transpose(1, 2)))
    end)

    it("takes tensors of no elements, and refuses another shape", function()
      assert.same({ 0, 3 }, fi.zeros({ 3, 0 }, "f16", on):transpose(1, 2):to("f32"):to("cpu").shape)
      local to = fi.zeros({ 2, 3 }, "f32", on)
      refuses("has shape [3, 2], but the destination has shape [2, 3]", to.copy, to, to:transpose(1, 2))
    end)

    it("and fill run at each replay of a graph", function()
      local from, to = fi.full({ 4, 4 }, 1, "f32", on), fi.zeros({ 4, 4 }, "f16", on)
      local graph = fi.capture(function()
        to:copy(from:transpose(1, 2))
        from:fill(2)
      end)
      for want = 0, 2 do
        check_exact(want, to)
        graph:replay()
      end
    end)
  end)

  describe("fill", function()
    it("converts its value as a copy does", function()
      for _, dtype in ipairs(DTYPES) do
        check_exact(1, fi.full({ 1031 }, 1.0, dtype, on):to "f64")
      end
      check_exact(0.0999755859375, fi.full({ 3 }, 0.1, "f16", on))
      check_exact(448, fi.full({ 3 }, 1e6, "e4m3", on))
    end)

    it("keeps 64-bit values exact", function()
      for _, value in ipairs { 0, -1, 1, (1 << 53) + 1, math.mininteger } do
        assert.same({ value, value, value }, fi.full({ 3 }, value, "i64", on):totable())
      end
    end)
  end)

  describe("randn", function()
    local COUNT = 100000

    local function sample(seed) return fi.randn({ COUNT }, "f64", { seed = seed, device = device }):totable() end

    -- Five standard errors of a mean of terms with this variance.
    local function check_mean(want, variance, term)
      local sum = 0
      for i = 1, COUNT do
        sum = sum + term(i)
      end
      assert.near(want, sum / COUNT, 5 * math.sqrt(variance / COUNT))
    end

    it("has the moments and tails of a standard normal", function()
      local x = sample(1)
      for power, moment in ipairs { { 0, 1 }, { 1, 2 }, { 0, 15 }, { 3, 96 } } do
        check_mean(moment[1], moment[2], function(i) return x[i] ^ power end)
      end
      check_mean(0.0027, 0.0027, function(i) return math.abs(x[i]) > 3 and 1 or 0 end)
    end)

    it("has unrelated neighbours, and unrelated seeds", function()
      local x = sample(1)
      for _, seed in ipairs { 1, 0, 2, (1 << 32) + 1 } do
        local y = sample(seed)
        for lag = seed == 1 and 1 or 0, 2 do
          check_mean(0, 1, function(i) return x[i] * y[(i + lag - 1) % COUNT + 1] end)
        end
      end
    end)

    it("gives the CPU's values, to rounding, whatever the shape and dtype", function()
      local want = fi.randn({ 2000 }, "f64", { seed = 7, device = "cpu" }):narrow(1, 1, 1155)
      values.check_near(want:totable(), fi.randn({ 33, 35 }, "f64", { seed = 7, device = device }), 4e-15, 0)
      for dtype in pairs(NARROW) do
        check_exact(want:to(dtype):totable(), fi.randn({ 3, 5, 77 }, dtype, { seed = 7, device = device }))
      end
    end)

    it("refuses dtypes that are not floats", function()
      for _, dtype in ipairs { "i32", "i64", "u8", "bool" } do
        refuses("randn: dtype is " .. dtype, fi.randn, { 4 }, dtype, on)
      end
    end)
  end)

  -- A GPU compares large tensors itself.
  for _, count in ipairs { 5, 70001 } do
    describe("allclose of " .. count .. " elements", function()
      local function close(x, y, rtol, atol, dtypes, other_device)
        local a = fi.zeros({ count, 2 }, dtypes and dtypes[1] or "f64", on):select(2, 2)
        local b = fi.zeros({ count }, dtypes and dtypes[2] or "f64", { device = other_device or device })
        a:narrow(1, count, 1):fill(x)
        b:narrow(1, count, 1):fill(y)
        return fi.allclose(a, b, { rtol = rtol, atol = atol })
      end

      it("allows atol plus rtol times the second", function()
        assert.is_true(close(-1, -4, 0.5, 1))
        assert.is_false(close(-4, -1, 0.5, 1))
        assert.is_false(close(-0.999, -4, 0.5, 1))
      end)

      it("passes equal infinities, and never NaN", function()
        assert.is_true(close(INF, INF, 0, 0))
        for _, pair in ipairs { { INF, -INF }, { 1, INF }, { INF, 1e308 }, { NAN, NAN }, { NAN, 0 }, { 0, NAN } } do
          assert.is_false(close(pair[1], pair[2], 10, 10))
        end
      end)

      it("takes any dtypes and devices", function()
        for _, other_device in ipairs { device, "cpu" } do
          assert.is_true(close(3, 3, 0, 0, { "e4m3", "i32" }, other_device))
          assert.is_false(close(0.1, 0.1, 0, 0, { "f16", "bf16" }, other_device))
        end
        assert.is_false(close(1 << 60, (1 << 60) + 1, 0, 0, { "i64", "i64" }))
      end)
    end)
  end

  it("allclose refuses another shape, and a tolerance that means nothing", function()
    local a = fi.zeros({ 2, 3 }, "f32", on)
    refuses("allclose: a has shape [2, 3], but b has shape [6]", fi.allclose, a, a:view { 6 })
    refuses("rtol", fi.allclose, a, a, { rtol = -1 })
    refuses("atol", fi.allclose, a, a, { atol = NAN })
  end)
end)

devices.gpu(function(device)
  local FLOATS = { "f16", "bf16", "f32", "f64", "e4m3", "e5m2", "e8m0" }
  local ALL = { "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bool", table.unpack(FLOATS) }
  local CPU, HALF = { device = "cpu", seed = 1 }, 5003

  -- As integers, so that the sign of zero counts. All NaNs are alike.
  local function bits_of(tensor)
    local wide = tensor:to "f64"
    return fi.where(wide:isnan(), -1, wide:view "i64")
  end

  for _, from in ipairs(ALL) do
    it("converts any bits of " .. from .. " to each dtype as the CPU does", function()
      local any_bits = fi.randint(256, { 8 * HALF }, "u8", CPU):view(from):narrow(1, 1, HALF)
      local source = fi.cat { any_bits, (fi.randn({ HALF }, "f64", CPU) * 100):to(from) }
      local on_gpu = source:to(device)
      for i, to in ipairs(ALL) do
        local want, got = source:to(to), on_gpu:to(to):to "cpu"
        if i > #ALL - #FLOATS then
          want, got = bits_of(want), bits_of(got)
        end
        assert.equal(0, got:ne(want):sum():item(), to)
      end
    end)
  end

  it("copies, converts and fills past element 2^32", function()
    local pool <close> = fi.empty({ 3, 1 << 31 }, "u8", { device = device })
    local view <close> = pool:narrow(2, 1, 2)
    view:copy(fi.tensor({ { 1, 2 }, { 3, 4 }, { 5, 6 } }, "f32", { device = device }))
    view:select(2, 2):fill(9)
    assert.same({ 5, 9 }, view:select(1, 3):totable())
    assert.same({ { 1, 9 }, { 3, 9 }, { 5, 9 } }, view:totable())
  end)
end)
