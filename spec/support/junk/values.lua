-- Spoils a function's valid arguments: with junk, or with values that are nearly right.
local calls = require "spec.support.junk.calls"
local fi = require "fi"
local kit = require "spec.support.junk.kit"
local native = require "fi.native"
local tables = require "spec.support.junk.tables"

local random, keep, nothing, attempt, VAST = kit.random, kit.keep, kit.nothing, kit.attempt, kit.VAST
local sorted_keys, is_tensor, is_plain = kit.sorted_keys, kit.is_tensor, kit.is_plain
local sparse, heir_of = tables.sparse, tables.heir_of

local DTYPES = sorted_keys(native.dtypes)
local SIZES = { 0, 0, 1, 1, 2, 2, 3, 4, 8, 64 }
local NUMBERS = { 0, 1, -1, 2, 3, 7, 64, 255, 0.5, -0.0, 1e-320, 1e308, 2.0 ^ 63, 0 / 0, 1 / 0, -1 / 0, VAST }
for _, edge in ipairs { 1 << 31, 1 << 32, 1 << 62, math.mininteger } do
  table.move({ edge, edge - 1, -edge }, 1, 3, #NUMBERS + 1, NUMBERS)
end
-- Any may be taken for a path, so none leaves the folder.
local STRINGS = { "", "\0", "f32\0", "%s%n", "\xff\xfe", "\n", "1", "x", "x.npy", "x.index.json", "x.cu", "a +", "e" }
for word in ("cpu cuda cuda:-1 cuda:99999999999 cuda: HND mma wgmma tanh nan shape f16 i64 bool"):gmatch "%S+" do
  table.insert(STRINGS, word)
end
for word in ("fp4 deepseek-v3.2 deepseek-v4 deepseek-v4.1-fp4 silu max x.npz"):gmatch "%S+" do
  table.insert(STRINGS, word)
end
table.insert(STRINGS, ("long"):rep(2000))

local CLOSED_FILE = assert(io.open("closed", "w"))
CLOSED_FILE:close()

local OPTIONS =
  table.move(native.own_options, 1, #native.own_options, #native.options + 1, { table.unpack(native.options) })

-- A view with gaps, with its last dimension outermost or with a repeated row, or a dense tensor; at times with
-- extreme values.
local function tensor_of(shape, dtype, device)
  local dims, form = #shape, random:between(1, 5)
  if dims > 0 and form == 1 then shape[dims] = shape[dims] + 1 end
  if dims > 0 and form == 2 then
    shape[1], shape[dims] = shape[dims], shape[1]
  end
  local value = random:chance(0.5) and random:pick(NUMBERS) or 0
  local host = attempt(fi.full, shape, value, dtype, { device = "cpu" }) or fi.zeros(shape, dtype, { device = "cpu" })
  local t = keep(host:to(device or fi.device()))
  if dims > 0 and form == 1 then return keep(t:narrow(dims, 2, shape[dims] - 1)) end
  if dims > 0 and form == 3 and shape[1] > 0 then return keep(keep(t[1]):expand(shape)) end
  return dims > 0 and form == 2 and keep(t:transpose(1, dims)) or t
end

local function odd_tensor()
  local shape = {}
  for i = 1, random:pick { 0, 1, 1, 2, 2, 3, 4, 6 } do
    shape[i] = random:pick(i < 3 and SIZES or { 0, 1, 2, 3 })
  end
  if #shape > 1 and random:chance(0.2) then
    shape[1], shape[2] = 0, VAST
    random:shuffle(shape)
  end
  return tensor_of(shape, random:pick(DTYPES), random:chance(0.2) and "cpu" or nil)
end

local function any_of(kinds) return kinds[random:pick(sorted_keys(kinds))]() end

local function any_handle() return any_of(calls.handles) end

-- As a callback or a metamethod.
local function sabotage()
  local deed = random:between(1, 8)
  if deed == 1 then error(kit.THROWN) end
  if deed == 2 then coroutine.yield() end
  if deed == 3 then pcall(fi.capture, kit.free_all) end
  if deed == 4 then pcall(fi.on, fi.stream(), kit.free_all) end
  kit.free_all()
  collectgarbage()
  return random:pick { 1, "yarn", "cpu" }
end

local HOSTILE = {
  native.metatables.tensor,
  { __index = sabotage, __len = sabotage },
  { __pairs = sabotage, __tostring = sabotage, __eq = sabotage, __lt = sabotage, __call = sabotage },
  { __metatable = true, __mode = "kv" },
  { __name = "fi.tensor" },
}

local junk

local function list_of(item)
  local list = {}
  for i = 1, random:pick { 0, 1, 2, 2, 3, 4, 9 } do
    list[i] = item()
  end
  return list
end

local function any_number() return random:pick(random:chance(0.5) and SIZES or NUMBERS) end

local makers = {
  nothing,
  any_number,
  any_number,
  any_number,
  odd_tensor,
  odd_tensor,
  any_handle,
  function() return random:chance(0.5) end,
  function() return random:pick(STRINGS) end,
  function() return random:pick(DTYPES) end,
  fi.current_stream,
  function() return any_of(calls.objects) end,
  function() return sabotage end,
  function() return random:pick { nothing, CLOSED_FILE, coroutine.create(nothing), debug.upvalueid(sabotage, 1) } end,
  function() return sparse(random:pick { 1, "x", {} }) end,
  function() return heir_of({}, random:between(13, 16)) end,
  function() return tables.shared(random:pick { 1, "x", { 1 } }, 1) end,
  function() return tables.shared(random:pick { 1, {} }, 7) end,
  function() return list_of(any_number) end,
  function() return { list_of(any_number), list_of(any_number) } end,
  function() return { junk(), junk() } end,
  function() return { [random:pick(OPTIONS)] = junk() } end,
  function() return { [random:pick { 0, -1, 1.5, true, VAST, "", "a\0b", STRINGS[#STRINGS] }] = 1 } end,
  function() return setmetatable({}, random:pick(HOSTILE)) end,
  function()
    local cycle = {}
    for i = 1, 64 do
      cycle[i] = cycle
    end
    return random:chance(0.5) and cycle or { name = cycle }
  end,
  function()
    local heir = {}
    return setmetatable(heir, { __index = heir })
  end,
  function()
    local handle = any_handle()
    handle:free()
    return handle
  end,
}

function junk() return attempt(random:pick(makers)) end

-- Nearly the same, so that it gets past the first checks.
local function near(value)
  if type(value) == "number" then return random:chance(0.3) and value + random:pick { -1, 1 } or any_number() end
  if type(value) == "string" then return random:pick(random:chance(0.5) and STRINGS or DTYPES) end
  if type(value) == "function" then return sabotage end
  if is_plain(value) then
    if random:chance(0.3) then return setmetatable(value, random:pick(HOSTILE)) end
    if value[1] == nil then return heir_of(value, random:pick { 1, 15 }) end
    if random:chance(0.2) then return sparse(value[1]) end
    return keep(fi.tensor(value, random:pick { "i32", "i64", "f32", "bool" }))
  end
  local shape, dtype, change = value.shape, value.dtype, random:between(1, 6)
  if change == 1 then dtype = random:pick(DTYPES) end
  if change == 2 then shape[random:between(1, #shape)] = random:pick(SIZES) end
  if change == 3 then table.insert(shape, 1, 1) end
  if change == 4 then return random:pick(kit.made) end
  return tensor_of(shape, dtype, change == 5 and "cpu" or nil)
end

-- Gives one size a new value in every tensor, so that they still agree.
local function resize(arguments, new)
  for _, place in ipairs(sorted_keys(arguments)) do
    local value = arguments[place]
    if is_plain(value) and place ~= 1 and value[1] == nil then resize(value, new) end
    if is_tensor(value) then
      local shape = value.shape
      for i, size in ipairs(shape) do
        shape[i] = new[size] or size
      end
      arguments[place] = tensor_of(shape, value.dtype)
    end
  end
end

local function mutate(container, place)
  local value = container[place]
  if is_plain(value) and next(value) and random:chance(0.7) then
    return mutate(value, random:pick(sorted_keys(value)))
  end
  container[place] = random:chance(0.6) and attempt(near, value) or junk()
end

-- The names that a binding's table of options takes: those that it does not call unknown.
local function learn_options(name)
  local known = {}
  if debug.getinfo(calls.functions[name], "S").what ~= "C" then return known end
  for _, option in ipairs(OPTIONS) do
    local arguments = calls.valid_arguments(name)
    local at = name == "kernel:launch" and 2 or arguments.n
    if not is_plain(arguments[at]) then break end
    arguments[at][option] = nothing
    local _, message = pcall(calls.functions[name], table.unpack(arguments, 1, arguments.n))
    if not tostring(message):find "unknown option" then table.insert(known, { at, option }) end
  end
  return known
end

local options_of = setmetatable({}, {
  __index = function(known, name)
    known[name] = learn_options(name)
    return known[name]
  end,
})

local NESTED = {
  config = { "splits", "tile_q", "tile_kv", "stages", "teams", "heads", "blocks", "family" },
  capacity = { "requests", "q_tokens", "q_len", "kv_len", "kv_tokens", "mask_entries", "prefixes", "prefix_len" },
  params = { "name", "", "a b" },
}

local function option_value(option)
  local value = random:pick { any_number, junk, junk, function() return attempt(near, random:pick(kit.made)) end }()
  return NESTED[option] and random:chance(0.8) and { [random:pick(NESTED[option])] = value } or value
end

local function arguments_for(name)
  local arguments, way = calls.valid_arguments(name), random:between(1, 10)
  if way == 1 then
    arguments = list_of(function() return junk() or false end)
    arguments.n = #arguments
  elseif way == 2 then
    attempt(resize, arguments, { [random:pick { 1, 2, 3, 4, 8, 64 }] = random:pick { 0, 0, 1, 5 } })
  elseif way == 3 then
    local pair = random:shuffle { 1, 2, 2, 3, 4, 8, 8, 64 }
    attempt(resize, arguments, { [pair[1]] = 0, [pair[2]] = VAST })
  elseif way <= 6 and arguments.n > 0 and #options_of[name] > 0 then
    for _ = 1, random:pick { 1, 1, 2 } do
      local at, option = table.unpack(random:pick(options_of[name]))
      arguments[at][option] = option_value(option)
    end
  elseif way < 10 then
    arguments.n = math.max(1, arguments.n + random:pick { 0, 0, 0, 0, 0, 0, 1, -1 })
    mutate(arguments, random:between(1, arguments.n))
  end
  return arguments
end

return arguments_for
