-- RoPE, against the formulas of each scaling in Lua's own floats.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local values = require "spec.support.values"

local merge, refuses = common.merge, common.refuses

local function clamp(x) return math.max(0, math.min(1, x)) end

-- Each gives the frequency that replaces `plain`, the i-th, and the amplitude.
local scalings = {}

function scalings.default(plain) return plain, 1 end

function scalings.linear(plain, scaling) return plain / scaling.factor, 1 end

function scalings.llama3(plain, scaling)
  local wavelength, context = 2 * math.pi / plain, scaling.original_max_position_embeddings
  if wavelength < context / scaling.high_freq_factor then return plain, 1 end
  if wavelength > context / scaling.low_freq_factor then return plain / scaling.factor, 1 end
  local smooth = (context / wavelength - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
  return (1 - smooth) * plain / scaling.factor + smooth * plain, 1
end

function scalings.yarn(plain, scaling, i, dim, theta)
  local function index(turns)
    return dim * math.log(scaling.original_max_position_embeddings / (turns * 2 * math.pi)) / (2 * math.log(theta))
  end
  local function growth(mscale) return 0.1 * mscale * math.log(scaling.factor) + 1 end
  local low, high = index(scaling.beta_fast or 32), index(scaling.beta_slow or 1)
  if scaling.truncate ~= false then
    low, high = math.floor(low), math.ceil(high)
  end
  low, high = math.max(low, 0), math.min(high, dim - 1)
  local ramp = clamp((i - low) / (high - low))
  local amplitude = scaling.mscale_all_dim and growth(scaling.mscale) / growth(scaling.mscale_all_dim) or growth(1)
  return ramp * plain / scaling.factor + (1 - ramp) * plain, scaling.attention_factor or amplitude
end

local function rotated(tensor, positions, options)
  local flat, heads, channels = values.flat(tensor), tensor.shape[2], tensor.shape[3]
  local dim, theta, scaling = options.rotary_dim or channels, options.theta or 1e4, options.scaling or {}
  local scale = scalings[scaling.rope_type or scaling.type or "default"]
  for i = 0, dim // 2 - 1 do
    local frequency, amplitude = scale(theta ^ (-2 * i / dim), scaling, i, dim, theta)
    for row = 0, #positions * heads - 1 do
      local angle = frequency * positions[row // heads + 1]
      local a = row * channels + 1 + (options.interleaved and 2 * i or i)
      local b = a + (options.interleaved and 1 or dim // 2)
      local cos, sin = amplitude * math.cos(angle), amplitude * math.sin(angle)
      flat[a], flat[b] = flat[a] * cos - flat[b] * sin, flat[b] * cos + flat[a] * sin
    end
  end
  return flat
end

local HALF_STEP = { f32 = 2 ^ -24, f16 = 2 ^ -11, bf16 = 2 ^ -8 }
local POSITIONS = { 0, 1, 4097, 131071, 1000000 }
local YARN = { rope_type = "yarn", factor = 40, original_max_position_embeddings = 4096 }
local LLAMA3 = {
  rope_type = "llama3",
  factor = 32,
  low_freq_factor = 1,
  high_freq_factor = 4,
  original_max_position_embeddings = 8192,
}

devices.each(function(device)
  local on = { device = device }
  local function random(shape, dtype, seed) return fi.randn(shape, dtype, { seed = seed, device = "cpu" }):to(device) end
  local function check(want, got) values.check_near(want, got, HALF_STEP[got.dtype], 2e-6) end

  local function check_in_place(q, k, options, positions)
    positions = positions or POSITIONS
    local want_q, want_k = rotated(q, positions, options), rotated(k, positions, options)
    assert.same({ q, k }, { fi.rope(q, k, fi.tensor(positions, "i32", on), options) })
    check(want_q, q)
    check(want_k, k)
  end

  local function check_random(dtype, heads, channels, options)
    check_in_place(random({ 5, heads, channels }, dtype, 1), random({ 5, 1, channels }, dtype, 2), options)
  end

  describe("rope", function()
    it("pairs halves or neighbours, of all or part of a head", function()
      for _, interleaved in ipairs { false, true } do
        for _, size in ipairs { { 3, 64 }, { 40, 128 }, { 1, 512 }, { 2, 80, 32 }, { 2, 24 }, { 3, 9, 6 } } do
          check_random("bf16", size[1], size[2], { interleaved = interleaved, rotary_dim = size[3] })
        end
        check_random("f32", 2, 40, { interleaved = interleaved })
      end
      check_random("f16", 2, 64, { theta = 1e6, pdl = false })
    end)

    it("gives each of many short tokens its own position", function()
      local positions = common.list(131, function(i) return 7 * i - 20 end)
      for _, channels in ipairs { 16, 128 } do
        check_in_place(random({ 131, 1, channels }, "f32", 1), random({ 131, 1, channels }, "f32", 2), {}, positions)
      end
    end)

    it("follows each scaling", function()
      for _, scaling in ipairs {
        { rope_type = "default" },
        { type = "linear", factor = 4 },
        LLAMA3,
        YARN,
        merge(YARN, { truncate = false, beta_fast = 16, beta_slow = 2 }),
        merge(YARN, { mscale = 1, mscale_all_dim = 0.707 }),
        merge(YARN, { attention_factor = 0.8, original_max_position_embeddings = 64 }),
      } do
        check_random("f32", 1, 64, { theta = 5e5, scaling = scaling })
      end
    end)

    it("takes theta and the part that turns from a scaling that has them", function()
      local k = random({ 5, 1, 64 }, "f32", 1)
      local want = rotated(k, POSITIONS, { theta = 100, rotary_dim = 16 })
      fi.rope(nil, k, POSITIONS, { scaling = { rope_theta = 100, partial_rotary_factor = 0.25 } })
      check(want, k)
    end)

    it("turns slices of one tensor, and leaves the rest", function()
      local qkv = random({ 5, 8, 32 }, "bf16", 1)
      local v = qkv:narrow(2, 7, 2):totable()
      check_in_place(qkv:narrow(2, 1, 4), qkv:narrow(2, 5, 2), {})
      assert.same(v, qkv:narrow(2, 7, 2):totable())
      check_in_place(random({ 16, 2, 5 }, "bf16", 1):transpose(1, 3), random({ 5, 1, 16 }, "bf16", 2), {})
    end)

    it("writes whole heads to out", function()
      local q, k, options = random({ 5, 3, 40 }, "bf16", 1), random({ 5, 2, 40 }, "bf16", 2), { rotary_dim = 16 }
      local before, out = q:totable(), { fi.zeros(q.shape, "bf16", on), fi.zeros(k.shape, "bf16", on) }
      assert.same(out, { fi.rope(q, k, POSITIONS, merge(options, { out = out })) })
      check(rotated(q, POSITIONS, options), out[1])
      check(rotated(k, POSITIONS, options), out[2])
      assert.same(before, q:totable())
    end)

    local function angle_tables(dtype, rows, pairs)
      local function of(fn)
        return fi.tensor(
          common.list(rows, function(row)
            return common.list(pairs, function(pair) return fn((row - 1) * 1e4 ^ ((1 - pair) / pairs)) end)
          end),
          dtype,
          on
        )
      end
      return { cos = of(math.cos), sin = of(math.sin) }
    end

    it("looks its angles up in cos and sin", function()
      local positions = { 3, 0, 39, 7, 7 }
      for _, interleaved in ipairs { false, true } do
        for _, pairs in ipairs { 32, 16, 3 } do
          local k, plain = random({ 5, 2, 64 }, "bf16", 1), { interleaved = interleaved, rotary_dim = 2 * pairs }
          local want = rotated(k, positions, plain)
          fi.rope(
            nil,
            k,
            fi.tensor(positions, "i32", on),
            merge(angle_tables("f32", 40, pairs), { interleaved = interleaved })
          )
          check(want, k)
        end
      end
    end)

    it("takes narrow and strided cos and sin, in an append too", function()
      local k = random({ 2, 1, 16 }, "f32", 1)
      for _, dtype in ipairs { "bf16", "e4m3" } do
        local tables, cache = angle_tables(dtype, 4, 8), fi.zeros({ 1, 4, 1, 16 }, "f32", on)
        local want = fi.rope(k:clone(), nil, { 1, 2 }, { cos = tables.cos:to "f32", sin = tables.sin:to "f32" })
        tables.cos = tables.cos:transpose(1, 2):clone():transpose(1, 2)
        fi.append_kv(
          k,
          nil,
          cache,
          nil,
          { block_table = { { 0 } }, kv_lens = { 3 }, qo_indptr = { 0, 2 }, rope = tables }
        )
        check(values.flat(want), cache:narrow(2, 2, 2))
      end
    end)

    it("refuses cos and sin that do not fit", function()
      local q, tables = fi.zeros({ 1, 2, 8 }, "f32", on), angle_tables("f32", 4, 4)
      local function refused(text, options) refuses(text, fi.rope, q, nil, { 0 }, options) end
      refused("sin is missing", { cos = tables.cos })
      refused("sin has shape [2, 4]", { cos = tables.cos, sin = tables.sin:narrow(1, 1, 2) })
      refused("cos and sin give the whole rotation", merge(tables, { theta = 100 }))
      refused("rotary_dim is 4, but cos makes it 8", merge(tables, { rotary_dim = 4 }))
      refused("rotary_dim is 10", angle_tables("f32", 4, 5))
      for _, position in ipairs { 4, -1 } do
        refuses(("a position is %d, but cos has 4 rows"):format(position), function()
          fi.rope(q, nil, fi.tensor({ position }, "i32", on), tables)
          fi.sync(device)
        end)
      end
    end)

    it("refuses what does not fit", function()
      local q, k = fi.zeros({ 1, 2, 8 }, "f32", on), fi.zeros({ 1, 1, 8 }, "f32", on)
      local function refused(text, options) refuses(text, fi.rope, q, k, { 0 }, options) end
      refused('(inv_freq serves any other), but it is "axial"', { scaling = { rope_type = "axial", axes = {} } })
      refused('scaling has no factor, which rope_type "linear" needs', { scaling = { type = "linear" } })
      refused("a factor of 2, but no rope_type", { scaling = { factor = 2 } })
      refused("high_freq_factor is 0.5", { scaling = merge(LLAMA3, { high_freq_factor = 0.5 }) })
      refused("theta is 5, but scaling has a rope_theta of 6", { theta = 5, scaling = { rope_theta = 6 } })
      refused("theta is 0", { theta = 0 })
      refused("rotary_dim is 3", { rotary_dim = 3 })
      refused("rotary_dim is 10", { rotary_dim = 10 })
      refused("out must be a pair of tensors", { out = q })
      refused("out[2] must be a tensor", { out = { q } })
      refuses("rope: positions has 2 entries, but q has 1 tokens", fi.rope, q, k, { 0, 1 })
      refuses("q overlaps k", fi.rope, q, q, { 0 })
      refuses("q has heads of 8 channels, but k has 4", fi.rope, q, k:narrow(3, 1, 4), { 0 })
      refuses("q or k must be a tensor", fi.rope, nil, nil, { 0 })
    end)
  end)
end)
