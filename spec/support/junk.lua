-- Calls every C binding with junk. It runs as a script, in a scratch folder: junk.lua SEED COUNT [trace]
-- With a COUNT of 0 it only makes a handle of each kind, for --compile-kernels.
local fi = require "fi"
local native = require "fi.native"
local tuning = require "fi.native.tuning"

local seed, count, tracing = math.tointeger(arg[1]), math.tointeger(arg[2]), arg[3] == "trace"
local random = require "spec.support.random"(seed)
local on_gpu = fi.device() ~= "cpu"

local function sorted_keys(t)
  local keys = {}
  for key in next, t do
    table.insert(keys, key)
  end
  table.sort(keys, function(a, b) return tostring(a) < tostring(b) end)
  return keys
end

local function is_tensor(value) return getmetatable(value) == native.metatables.tensor end

local function is_plain(value) return type(value) == "table" and not getmetatable(value) end

-- Bindings

local bindings = {}

local function find_bindings(prefix, members)
  for name, member in pairs(members or {}) do
    if type(member) == "function" and debug.getinfo(member, "S").what == "C" then bindings[prefix .. name] = member end
  end
end

find_bindings("", fi)
find_bindings("fi.", getmetatable(fi))
find_bindings("native.", native)
find_bindings("tuning.", tuning)
find_bindings("range:", debug.getregistry()["fi.Range"])
for kind, metatable in pairs(native.metatables) do
  find_bindings(kind .. ":", metatable)
  find_bindings(kind .. ":", metatable.methods)
  find_bindings(kind .. ".", metatable.fields)
end

-- Valid calls

local made = {} -- the handles of the call at hand

local function keep(handle)
  table.insert(made, handle)
  return handle
end

local function free_all()
  for _, handle in ipairs(made) do
    pcall(handle.free, handle) -- a current stream refuses
  end
end

local function nothing() end

local function zeros(dtype, ...) return keep(fi.zeros({ ... }, dtype)) end

local function matrix() return zeros("f32", 4, 8) end

local function heads(...) return zeros("f16", ...) end

local function paged(options)
  options.block_table, options.kv_lens = { { 1, 0 }, { 2 } }, { 3, 2 }
  return heads(2, 2, 64), heads(3, 2, 1, 64), heads(3, 2, 1, 64), options
end

local function problem()
  local form = random:between(1, 4)
  if form == 1 then return paged { capacity = { requests = 2, kv_len = 4 } } end
  local q, k, v = paged {}
  if form == 2 then
    return q, k, v, { kv_indptr = { 0, 2, 3 }, kv_indices = { 1, 0, 2 }, kv_last_page_len = { 1, 2 } }
  end
  if form == 3 or on_gpu then return paged { config = { splits = 1 }, qo_indptr = { 0, 1, 2 } } end
  local options = { qo_indptr = { 0, 1, 2 }, kv_indptr = { 0, 1, 3 }, mask = { 1, 0, 1 }, sinks = { 0, 1 } }
  return q, heads(3, 1, 64), heads(3, 1, 64), options
end

local SOURCE = [[
  struct Pair { int first; float second[2]; };
  __global__ void scale(float *x, Pair pair, int n) { x[n] *= pair.second[pair.first]; }]]

local handles = {
  tensor = matrix,
  stream = function() return keep(fi.stream()) end,
  event = function() return keep(fi.current_stream():record()) end,
  graph = function()
    local t = matrix()
    return keep((fi.capture(function() t:fill(0) end)))
  end,
  plan = function() return keep(fi.plan(paged {})) end,
  kernel = on_gpu and function() return keep(fi.kernel(SOURCE, "scale")) end or nil,
  ["tensor map"] = on_gpu and function() return keep(fi.tensor_map(matrix(), { box = { 2, 4 } })) end or nil,
}

local function scaling()
  if random:chance(0.5) then return { rope_type = "yarn", factor = 4, original_max_position_embeddings = 64 } end
  return {
    type = "llama3",
    factor = 8,
    low_freq_factor = 1,
    high_freq_factor = 4,
    original_max_position_embeddings = 64,
  }
end

local function key() return { gpu = "g", kernel = "k", problem = "p" } end

-- The arguments of each. Other members of a handle get just the handle, and other functions nothing.
local examples = {
  tensor = function() return { { 1, 2 }, { 3, 4 } }, "f32", {} end,
  ["empty zeros randn"] = function() return { 2, 3 }, "f32", {} end,
  full = function() return { 2, 3 }, 1, "f32", {} end,
  ["allclose silu_mul gelu_mul tensor:copy"] = function() return matrix(), matrix(), {} end,
  ["tensor:__add tensor:__sub tensor:__mul"] = function() return matrix(), matrix() end,
  ["tensor:__div tensor:__pow tensor:__idiv tensor:__mod"] = function() return matrix(), 2 end,
  ["softmax logsumexp tensor:clone tensor:abs"] = function() return matrix(), {} end,
  ["tensor:sum tensor:max tensor:argmax tensor:fill"] = function() return matrix(), 2, {} end,
  ["tensor:to"] = function() return matrix(), "f16", "cpu", {} end,
  ["tensor:item"] = function() return zeros("f32", 1) end,
  ["tensor:view"] = function() return matrix(), { 2, -1, 4 } end,
  ["tensor:narrow"] = function() return matrix(), 2, 2, 3 end,
  ["tensor:select tensor:transpose"] = function() return matrix(), 1, 2 end,
  map = function() return "a * x", { a = 2, x = matrix() }, {} end,
  matmul = function() return matrix(), zeros("f32", 8, 4), { bias = zeros("f32", 4) } end,
  sample = function() return matrix(), { top_k = { 1, 2, 3, 4 }, top_p = 0.5, seed = 1 } end,
  rmsnorm = function() return matrix(), zeros("f32", 8), { residual = matrix(), out = matrix() } end,
  gather = function() return matrix(), { 3, 0 }, {} end,
  rope = function() return heads(2, 2, 8), heads(2, 1, 8), { 0, 5 }, { scaling = scaling() } end,
  append_kv = function()
    local q, k_cache, v_cache, options = paged {}
    if random:chance(0.5) then options = { slots = { 5, -1 } } end
    options.rope = { q = q, positions = { 2, 1 } }
    return heads(2, 1, 64), heads(2, 1, 64), k_cache, v_cache, options
  end,
  ["attention plan workspace_size"] = problem,
  ["plan:run"] = function()
    local q, k, v = paged {}
    return handles.plan(), q, k, v, { out = heads(2, 2, 64), lse = zeros("f32", 2, 2) }
  end,
  ["plan:update"] = function()
    if on_gpu or random:chance(0.5) then return handles.plan(), select(4, paged {}), {} end
    local tables = { block_table = zeros("i32", 2, 2), kv_lens = zeros("i32", 2) }
    return keep(fi.plan(paged { device_updates = true })), tables, { on_device = true }
  end,
  ["plan:check"] = function() return handles.plan(), {} end,
  merge_state = function() return heads(2, 2, 8), zeros("f32", 2, 2), heads(2, 2, 8), zeros("f32", 2, 2), {} end,
  merge_states = function() return heads(2, 3, 2, 8), zeros("f32", 2, 3, 2), {} end,
  lse_from_md = function() return zeros("f32", 3, 2), {} end,
  stream = function() return {} end,
  on = function() return handles.stream(), nothing end,
  capture = function() return nothing, {} end,
  range = function() return "name", nothing end,
  ["stream:wait"] = function() return handles.stream(), handles.event() end,
  ["stream:sleep"] = function() return handles.stream(), 0 end,
  ["event:elapsed"] = function() return handles.event(), handles.event() end,
  ["graph:replay"] = function() return handles.graph(), {} end,
  kernel = function() return SOURCE, "scale", {} end,
  ["kernel:launch"] = function()
    return handles.kernel(), { grid = { 1, 2 }, block = 32 }, matrix(), { first = 1, second = { 2, 3 } }, 4
  end,
  tensor_map = function() return matrix(), { box = { 2, 4 } } end,
  save = function() return "saved", { t = matrix() }, { note = "text" } end,
  load = function()
    fi.save("loaded.npy", matrix())
    return "loaded.npy", {}
  end,
  use_tuning = function() return false end,
  ["fi.__index"] = function() return {}, "name" end,
  ["range:__close"] = function()
    local range <close> = fi.range "name"
    return range
  end,
  ["native.get_bytes"] = matrix,
  ["native.set_bytes"] = function() return zeros("i32", 2), "12345678", true end,
  ["native.dtype_size native.replacement"] = function() return "f16" end,
  ["tuning.defer"] = function() return nothing end,
  ["tuning.wait"] = function() return 1, 0 end,
  ["tuning.plan_key"] = handles.plan,
  ["tuning.kernel_key"] = function() return { name = "scale", text = SOURCE, problem = "p" }, "folder" end,
  ["tuning.read"] = function() return "trials", key() end,
  ["tuning.save"] = function() return "trials", key(), { name = "n", outcome = "slow", ns = 5 } end,
}

local example_of = {}
for names, example in pairs(examples) do
  for name in names:gmatch "%S+" do
    assert(bindings[name], name .. " has an example, but is no binding")
    example_of[name] = example
  end
end

local function valid_arguments(name)
  local built, arguments = pcall(
    function() return table.pack((example_of[name] or handles[name:match "^(.*)[:.]"] or nothing)()) end
  )
  return built and arguments or { n = 0 } -- the CPU has no kernels or tensor maps
end

if count == 0 then
  for _, make in pairs(handles) do
    make()
  end
  return
end

-- Junk

local DTYPES = { "f16", "bf16", "f32", "f64", "e4m3", "e5m2", "i32", "i64", "u8", "bool" }
local VAST = 1 << 44 -- no machine has the memory, so a size is either small or refused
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
table.insert(STRINGS, ("long"):rep(2000))

local OPTIONS =
  table.move(native.own_options, 1, #native.own_options, #native.options + 1, { table.unpack(native.options) })

local function attempt(fn, ...)
  local ok, result = pcall(fn, ...)
  return ok and result or nil
end

-- A view with gaps, or with its last dimension outermost, or a dense tensor; at times with extreme values.
local function tensor_of(shape, dtype, device)
  local dims, form = #shape, random:between(1, 4)
  if dims > 0 and form == 1 then shape[dims] = shape[dims] + 1 end
  if dims > 0 and form == 2 then
    shape[1], shape[dims] = shape[dims], shape[1]
  end
  local value = random:chance(0.5) and random:pick(NUMBERS) or 0
  local host = attempt(fi.full, shape, value, dtype, { device = "cpu" }) or fi.zeros(shape, dtype, { device = "cpu" })
  local t = keep(host:to(device or fi.device()))
  if dims > 0 and form == 1 then return keep(t:narrow(dims, 2, shape[dims] - 1)) end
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

local function any_handle() return handles[random:pick(sorted_keys(handles))]() end

local function sabotage()
  free_all()
  collectgarbage()
  return random:pick { 1, "yarn", "cpu" }
end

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
  function() return random:pick { nothing, sabotage, coroutine.yield, io.stdin, coroutine.create(nothing) } end,
  function() return list_of(any_number) end,
  function() return { list_of(any_number), list_of(any_number) } end,
  function() return { junk(), junk() } end,
  function() return { [random:pick(OPTIONS)] = junk() } end,
  function() return { [random:pick { 0, -1, 1.5, true, VAST, "", "a\0b", STRINGS[#STRINGS] }] = 1 } end,
  function()
    return setmetatable({}, random:pick { native.metatables.tensor, { __index = sabotage, __len = sabotage } })
  end,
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
  if is_plain(value) and #value > 0 then return keep(fi.tensor(value, random:pick { "i32", "i64", "f32", "bool" })) end
  if is_plain(value) then return setmetatable(value, { __index = random:pick { sabotage, {} }, __pairs = sabotage }) end
  local shape, dtype, change = value.shape, value.dtype, random:between(1, 6)
  if change == 1 then dtype = random:pick(DTYPES) end
  if change == 2 then shape[random:between(1, #shape)] = random:pick(SIZES) end
  if change == 3 then table.insert(shape, 1, 1) end
  if change == 4 then return random:pick(made) end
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
  for _, option in ipairs(OPTIONS) do
    local arguments = valid_arguments(name)
    local at = name == "kernel:launch" and 2 or arguments.n
    if not is_plain(arguments[at]) then break end
    arguments[at][option] = nothing
    local _, message = pcall(bindings[name], table.unpack(arguments, 1, arguments.n))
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
  config = { "splits", "tile_q", "tile_kv", "stages", "teams", "heads", "blocks" },
  capacity = { "requests", "q_tokens", "q_len", "kv_len" },
  params = { "name", "", "a b" },
}

local function option_value(option)
  local value = random:pick { any_number, junk, junk, function() return attempt(near, random:pick(made)) end }()
  return NESTED[option] and random:chance(0.8) and { [random:pick(NESTED[option])] = value } or value
end

local function junk_arguments(name)
  local arguments, way = valid_arguments(name), random:between(1, 10)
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

-- Whether the call may be valid, but would take much time or memory.
local function is_costly(name, first, second)
  if name == "stream:sleep" then return type(second) == "number" and second > 1 and second < 1e6 end
  if example_of[name] ~= example_of.zeros and name ~= "full" or not is_plain(first) then return false end
  local elements = 1.0
  for _, size in ipairs(first) do
    elements = elements * math.max(1, type(size) == "number" and size or 1)
  end
  return elements > 1e4 and elements < VAST
end

-- Calling

local function show(value, depth)
  if is_tensor(value) and type(value) == "userdata" and attempt(function() return value.shape end) then
    return ("%s[%s]/[%s]@%s"):format(
      value.dtype,
      table.concat(value.shape, ","),
      table.concat(value.strides, ","),
      value.device
    )
  end
  if type(value) == "string" then return (("%q"):format(value:sub(1, 20)):gsub("\n", "n")) end
  if type(value) ~= "table" then return tostring(value):match "[^\n]*" end
  local parts = {}
  for _, place in ipairs(depth > 0 and rawget(value, 1) ~= value and sorted_keys(value) or {}) do
    table.insert(parts, tostring(place):sub(1, 20) .. "=" .. show(value[place], depth - 1))
  end
  return (getmetatable(value) and "meta{" or "{") .. table.concat(parts, ", ") .. "}"
end

local armed = false

-- Frees the call's handles from a finalizer, some collections from now.
local function light_fuse(collections)
  setmetatable({}, {
    __gc = function()
      if armed then (collections > 0 and light_fuse or free_all)(collections - 1) end
    end,
  })
end

-- A whole collection follows each allocation.
local function call_eagerly(...)
  armed = true
  light_fuse(random:between(0, 8))
  collectgarbage("incremental", 4, 1000, 30)
  collectgarbage()
  local ok, result = pcall(...)
  armed = false
  collectgarbage("incremental", 110, 400, 13)
  return ok, result
end

local function call_in_capture(...)
  local ok, graph, result = pcall(
    fi.capture,
    (function(...)
      local call = table.pack(...)
      return function() return call[1](table.unpack(call, 2, call.n)) end
    end)(...)
  )
  if not ok then return false, graph end
  if random:chance(0.5) then free_all() end
  pcall(graph.replay, keep(graph))
  return true, result
end

local function check_state()
  local cpu = { device = "cpu" }
  local v = fi.full({ 2, 1, 64 }, 1, "f32", cpu)
  v:select(1, 2):fill(3)
  local out, lse = fi.attention(fi.zeros({ 1, 1, 64 }, "f32", cpu), v, v)
  assert(out:sum():item() == 2 * 64 and lse:item() == 1, "attention went wrong")
  assert(table.concat(fi.tensor({ 5, 7 }, "i32"):totable(), " ") == "5 7", "a copy went wrong")
  fi.sync()
end

local names = sorted_keys(bindings)

for _, name in ipairs(names) do
  local arguments = valid_arguments(name)
  local ok, message = pcall(bindings[name], table.unpack(arguments, 1, arguments.n))
  if not ok then print(("refused %s: %s"):format(name, message)) end
  made = {}
end

-- Those with examples have more to get wrong.
local turns = {}
for _, name in ipairs(names) do
  for _ = 1, example_of[name] == problem and 20 or example_of[name] and 4 or 1 do
    table.insert(turns, name)
  end
end

local calls, returned, sabotaged = 0, 0, 0
for turn = 1, count do
  local name = turns[turn % #turns + 1]
  local arguments = junk_arguments(name)
  local call = random:chance(0.05) and call_eagerly or random:chance(0.1) and call_in_capture or pcall
  if not is_costly(name, arguments[1], arguments[2]) then
    if tracing then io.stderr:write(("call %d: %s %s\n"):format(turn, name, show(arguments, 4))) end
    local ok, result = call(bindings[name], table.unpack(arguments, 1, arguments.n))
    assert(ok or type(result) == "string", name .. " raised an error that is no string")
    if ok and type(result) == "userdata" then pcall(tostring, result) end
    calls, returned = calls + 1, returned + (ok and 1 or 0)
    if not ok and result:find "a finalizer or metamethod freed" then sabotaged = sabotaged + 1 end
  end
  made = {}
  if turn % 100 == 0 then check_state() end
end
check_state()
print(("%d bindings, %d calls, %d returned, %d lost an argument midway"):format(#names, calls, returned, sabotaged))
