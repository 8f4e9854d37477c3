-- Every function that a script can reach, in C or in Lua, and valid arguments for each.
local cached = require "fi.native.cached"
local fi = require "fi"
local kit = require "spec.support.junk.kit"
local native = require "fi.native"
local tuning = require "fi.native.tuning"

local random, keep, nothing = kit.random, kit.keep, kit.nothing
local on_gpu = fi.device() ~= "cpu"

local function zeros(dtype, ...) return keep(fi.zeros({ ... }, dtype)) end

local function matrix() return zeros("f32", 4, 8) end

local function heads(...) return zeros("f16", ...) end

local function paged(options)
  options.block_table, options.kv_lens = { { 1, 0 }, { 2 } }, { 3, 2 }
  return heads(2, 2, 64), heads(3, 2, 1, 64), heads(3, 2, 1, 64), options
end

-- Each gives attention's arguments with options that junk alone would hardly get right.
local VARIANTS = {
  function()
    local q, k, v, options = paged { q_start = { 4, 2 }, kv_start = 1, kv_step = 2, kv_skip = 1, attention_chunk = 2 }
    options.capacity = { kv_tokens = 8 }
    return q, k, v, options
  end,
  function()
    local kv = heads(3, 1, 64)
    return heads(2, 2, 64), kv, kv, { bias = zeros("f32", 2, 1, 3), mask = zeros("bool", 1, 2, 2, 3) }
  end,
  function() return paged { indices = zeros("i32", 2, 1, 4), index_block = 2 } end,
  function()
    return paged { q_rope = heads(2, 2, 8), k_rope = heads(3, 2, 1, 8), scale = 1, k_scale = zeros("f32", 2, 1) }
  end,
  function()
    local cache, scales = zeros("u8", 3, 2, 1, 32), zeros("e4m3", 3, 2, 1, 4)
    local q, _, _, options = paged { kv_format = "fp4", k_block_scales = scales, v_block_scales = scales }
    return q, cache, cache, options
  end,
  function()
    local options = { kv_format = "deepseek-v4", indices = zeros("i32", 2, 4) }
    return heads(2, 2, 512), zeros("u8", 3, 2, 1, 584), nil, options
  end,
  function()
    local cache = keep(zeros("e4m3", 3, 1, 64, 2):transpose(3, 4))
    return zeros("e4m3", 2, 2, 64), cache, cache, select(4, paged { layout = "HND" })
  end,
}

local function problem()
  if random:chance(0.5) then return random:pick(VARIANTS)() end
  local form = random:between(1, 5)
  if form == 5 then return paged { score_mod = "score + a[0] + b", params = { a = { 1, 2 }, b = 0.5 } } end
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

local function prefixed() return { block_table = { { 0 } }, kv_lens = { 2 }, requests = { 2 } } end

local handles = {
  tensor = matrix,
  stream = function() return keep(fi.stream()) end,
  event = function() return keep(fi.current_stream():record()) end,
  graph = function()
    local t = matrix()
    return keep((fi.capture(function() t:fill(0) end)))
  end,
  plan = function() return keep(fi.plan(paged {})) end,
  cascade = function() return keep(fi.cascade(paged { prefix = prefixed() })) end,
  comm = function() return keep(fi.comm { rank = 0, size = 1 }) end,
  kernel = on_gpu and function() return keep(fi.kernel(SOURCE, "scale")) end or nil,
  ["tensor map"] = on_gpu and function() return keep(fi.tensor_map(matrix(), { box = { 2, 4 } })) end or nil,
}

-- JUNK_PEER is a command that starts the other rank of a communicator, for the checks that one rank skips. Its doubles
-- move nothing, so it may leave at once.
local peer = os.getenv "JUNK_PEER" and assert(io.popen(os.getenv "JUNK_PEER"))
local pair = peer and fi.comm { rank = 0, size = 2, file = "ranks" }
assert(not peer or peer:close())

local function any_comm() return random:chance(0.7) and pair or handles.comm() end

local function archive()
  fi.save("loaded.npz", { t = matrix() })
  return native.open_zip "loaded.npz"
end

local function records()
  return { { n = 1, us = 6.5, name = "a", flops = 4e9, bytes = 1e9 }, { n = 2, us = 9, name = "b" } }
end

local function brief() return { cache = "warm", warmup = 0, samples = 1, sample_ms = 1e-6 } end

local function search()
  local out = matrix()
  return {
    name = "fill",
    source = SOURCE,
    problem = { n = 1 },
    space = { VALUE = { 0, 1 } },
    prepare = function(config)
      return function() out:fill(config.VALUE) end
    end,
    out = out,
    expected = matrix(),
    bench = brief(),
    file = "trials",
  }
end

-- Objects that are written in Lua.
local objects = {
  pool = function() return fi.pages { pages = 4, page_size = 2 } end,
  sequence = function() return keep(fi.pages({ pages = 4 }):sequence()) end,
  table = function() return fi.table(records()) end,
  plot = function() return fi.plot.line(records(), { x = "n", y = "us" }) end,
  timing = function() return fi.bench(nothing, brief()) end,
  comparison = function() return fi.compare({ a = nothing }, brief()) end,
  tuning = function() return fi.tune(search()) end,
}

local function pool_in_use()
  local pool = objects.pool()
  local parent = keep(pool:sequence())
  pool:grow({ parent }, 1)
  return pool, { parent, keep(parent:fork()) }
end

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
  ["empty zeros randn rand"] = function() return { 2, 3 }, "f32", {} end,
  full = function() return { 2, 3 }, 1, "f32", {} end,
  ["allclose silu_mul gelu_mul tensor:copy"] = function() return matrix(), matrix(), {} end,
  ["tensor:__add tensor:__sub tensor:__mul"] = function() return matrix(), matrix() end,
  ["tensor:__div tensor:__pow tensor:__idiv tensor:__mod"] = function() return matrix(), 2 end,
  ["softmax logsumexp tensor:clone tensor:abs tensor:contiguous"] = function() return matrix(), {} end,
  ["tensor:exp tensor:gelu tensor:round tensor:isnan"] = function() return matrix(), {} end, -- one of each kind
  ["tensor:sum tensor:max tensor:argmax tensor:fill"] = function() return matrix(), 2, {} end,
  ["tensor:min tensor:argmin tensor:mean tensor:var tensor:norm tensor:any tensor:all"] = function()
    return matrix(), { 1, -1 }, { keepdim = true }
  end,
  ["tensor:maximum tensor:minimum tensor:eq tensor:ne tensor:lt tensor:le tensor:gt tensor:ge tensor:cumsum"] = function()
    return matrix(), 2, {}
  end,
  ["tensor:clamp tensor:flatten"] = function() return matrix(), 1, 2, {} end,
  ["tensor:squeeze tensor:unsqueeze"] = function() return matrix(), -1 end,
  ["tensor:permute"] = function() return matrix(), { 2, 1 } end,
  ["tensor:expand tensor:reshape"] = function() return matrix(), { 1, -1, 8 } end,
  ["tensor:index_select"] = function() return matrix(), 2, { 3, 0 }, {} end,
  ["tensor:index_copy"] = function() return matrix(), 1, { 3, 0 }, zeros("f32", 2, 8), {} end,
  ["cat stack"] = function() return { matrix(), matrix() }, 2, {} end,
  where = function() return zeros("bool", 8), matrix(), 1, {} end,
  arange = function() return 1, 9, 2, "i32", {} end,
  randint = function() return 1, 9, { 2, 3 }, "i32", {} end,
  randperm = function() return 9, "i32", {} end,
  seed = function() return 1 end,
  layernorm = function() return matrix(), zeros("f32", 8), zeros("f32", 8), { eps = 1 } end,
  topk = function() return matrix(), 3, { sorted = true } end,
  index_scores = function()
    local q, k, _, options = paged { causal = true, k_block_scales = zeros("f32", 3, 2, 1, 1) }
    if random:chance(0.5) then
      options.block_table, options.kv_lens, options.out = zeros("i32", 2, 2), zeros("i32", 2), matrix():narrow(1, 1, 2)
    end
    return q, k, zeros("f32", 2, 2), options
  end,
  delta_rule = function()
    local x, gates = zeros("f16", 3, 2, 8), zeros("f32", 3, 2)
    local options = { qo_indptr = { 0, 2, 3 }, state_indices = { { 0, 1 }, { 2, 3 } }, accepted = { 2, 1 } }
    options.state = zeros("f32", 4, 2, 8, 8)
    return x, x, x, gates, gates, options
  end,
  causal_conv = function()
    local options = { state = zeros("f32", 4, 8, 1), state_indices = { 2 }, has_state = { true }, activation = "silu" }
    return zeros("f32", 3, 8), zeros("f32", 8, 2), options
  end,
  ["tensor:to"] = function() return matrix(), "f16", "cpu", {} end,
  ["tensor:item"] = function() return zeros("f32", 1) end,
  ["tensor:view"] = function() return matrix(), { 2, -1, 4 } end,
  ["tensor:narrow"] = function() return matrix(), 2, 2, 3 end,
  ["tensor:select tensor:transpose"] = function() return matrix(), 1, 2 end,
  map = function() return "a * x", { a = 2, x = matrix() }, {} end,
  matmul = function() return matrix(), zeros("f32", 8, 4), { bias = zeros("f32", 4) } end,
  sample = function()
    local output_ids = { { 1, 1 }, {}, { 7 }, { -1 } }
    return matrix(), { top_k = { 1, 2, 3, 4 }, top_p = 0.5, seed = 1, frequency_penalty = 1, output_ids = output_ids }
  end,
  rmsnorm = function() return matrix(), zeros("f32", 8), { residual = matrix(), out = matrix() } end,
  gather = function() return matrix(), { 3, 0 }, {} end,
  rope = function() return heads(2, 2, 8), heads(2, 1, 8), { 0, 5 }, { scaling = scaling() } end,
  append_kv = function()
    local q, k_cache, v_cache, options = paged {}
    if random:chance(0.5) then options = { slots = { 5, -1 } } end
    options.rope = { q = q, positions = { 2, 1 } }
    if random:chance(0.4) then
      options.kv_format, options.k_block_scales = "fp4", zeros("e8m0", 3, 2, 1, 2)
      return heads(2, 1, 64), nil, zeros("u8", 3, 2, 1, 32), nil, options
    end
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
  capture = function() return matrix, { pool = handles.graph() } end,
  range = function() return "name", nothing end,
  ["stream:wait"] = function() return handles.stream(), handles.event() end,
  ["stream:sleep"] = function() return handles.stream(), 0 end,
  ["event:elapsed"] = function() return handles.event(), handles.event() end,
  ["graph:replay"] = function() return handles.graph(), {} end,
  kernel = function()
    if random:chance(0.7) then return SOURCE, "scale", {} end
    return SOURCE, "scale", { defines = { A = 1, B = "b", C = 0.5 }, include = { "a", "b" }, flags = "-DD" }
  end,
  ["kernel:launch"] = function()
    return handles.kernel(), { grid = { 1, 2 }, block = 32 }, matrix(), { first = 1, second = { 2, 3 } }, 4
  end,
  tensor_map = function() return matrix(), { box = { 2, 4 } } end,
  save = function() return "saved", { t = matrix() }, { note = "text" } end,
  load = function()
    if random:chance(0.5) then
      local path = random:pick { "loaded.safetensors", "loaded.npz" }
      fi.save(path, { t = matrix(), u = matrix() })
      return path, { only = { "t" } }
    end
    fi.save("loaded.npy", matrix())
    return "loaded.npy", {}
  end,
  use_tuning = function() return false end,
  ["sync device_info current_stream recover"] = fi.device,
  sync_launches = function() return false end,
  ["fi.__index"] = function() return {}, "name" end,
  ["range:__close"] = function()
    local range <close> = fi.range "name"
    return range
  end,
  ["native.get_bytes"] = matrix,
  ["native.nearest"] = function() return "sed", { "seed", "stream" } end,
  ["native.save"] = function() return "saved", nothing end,
  ["native.save_zip"] = function() return "saved.npz", nothing, true end,
  ["native.open_zip"] = function()
    fi.save("loaded.npz", { t = matrix() })
    return "loaded.npz"
  end,
  ["archive:open"] = function() return archive(), 0, 64, false end,
  ["archive:read archive:members archive:checksum archive:__close archive:__gc"] = function() return archive(), 8 end,
  ["cached.key"] = function()
    return heads(1, 2, 2, 64), heads(1, 3, 1, 64), heads(1, 3, 1, 64), { a = matrix(), b = 1 }
  end,
  ["cached.empty"] = function() return { 2, 3 }, "i32", fi.device() end,
  ["cached.indices"] = function() return { { 1, 2 }, { 3, 4 } }, fi.device() end,
  ["cached.result"] = function() return heads(2, 2, 64), heads(3, 1, 8) end,
  ["cached.run"] = function()
    local _, k, v = paged {}
    return handles.plan(), heads(2, 1, 2, 64), k, v, heads(2, 1, 2, 64), zeros("f32", 2, 2), 0.5
  end,
  ["native.decode_json"] = function() return '{"a":[1,null,"\\u00e9"]}', {}, {}, {} end,
  ["native.from_bytes"] = function() return { 2 }, "12345678", true, "i32", fi.device() end,
  ["native.set_bytes"] = function() return zeros("i32", 2), "12345678", true end,
  ["native.pack"] = function() return native.pack(nil, 2, { 1, 2 }, 1, 2), 3, { 1, 4, 5 }, 2, 3 end,
  ["native.unpack"] = function() return native.pack(nil, 2, { 1, 2 }, 1, 2), {} end,
  ["native.width"] = function() return 0x4E2D end,
  ["native.dtype_size"] = function() return "f16" end,
  ["tuning.defer"] = function() return nothing end,
  ["tuning.wait"] = function() return 1, 0 end,
  ["tuning.plan_key"] = handles.plan,
  ["tuning.kernel_key"] = function() return { name = "scale", text = SOURCE, problem = "p" }, "folder" end,
  ["tuning.read"] = function() return "trials", key() end,
  ["tuning.save"] = function() return "trials", key(), { name = "n", outcome = "slow", ns = 5 } end,
  ["tuning.amend"] = function() return "trials", key(), { name = "n", outcome = "failed", seen_ns = 5 } end,
  ["tuning.enclose"] = function() return fi.current_stream(), fi.current_stream():record(), nothing end,
  ["tensor:__index"] = function() return matrix(), "shape" end,
  ["plan:__index"] = function() return handles.plan(), "capacity" end,
  recorded = function() return { name = "scale", source = SOURCE, flags = { "-DA", "-DB" }, include = {} } end,

  cascade = function() return paged { prefix = prefixed(), causal = true, capacity = { prefixes = 2 } } end,
  ["cascade:run"] = function()
    local q, k, v = paged {}
    return handles.cascade(), q, k, v, { out = heads(2, 2, 64) }
  end,
  comm = function() return { rank = 0, size = 1, timeout = 0.01, device = fi.device() } end,
  ["comm:all_gather comm:all_to_all"] = function() return any_comm(), matrix(), {} end,
  ["comm:all_reduce comm:reduce_scatter"] = function() return any_comm(), matrix(), { op = "max" } end,
  ["comm:broadcast comm:send comm:recv"] = function() return any_comm(), matrix(), 0 end,
  ["comm:merge_states"] = function() return any_comm(), heads(2, 2, 64), zeros("f32", 2, 2), { scatter = true } end,
  ["comm:attention"] = function()
    if random:chance(0.3) then return any_comm(), heads(4, 2, 64), heads(4, 1, 64), heads(4, 1, 64), { ring = true } end
    if random:chance(0.3) then
      local q, k, v = paged {}
      return any_comm(), q, k, v, { plan = handles.plan() }
    end
    return any_comm(), paged { scatter = true }
  end,
  ["comm:barrier"] = function() return any_comm(), {} end,
  ["comm:chunks"] = function() return any_comm(), 9 end,
  ["cascade:update"] = function() return handles.cascade(), select(4, paged { prefix = prefixed() }), {} end,
  pages = function() return { pages = 4, page_size = 2, comm = random:chance(0.3) and any_comm() or nil } end,
  ["pool:join"] = function()
    local pool, sequences = pool_in_use()
    return pool, { keep(pool:sequence()), sequences[1] }
  end,
  ["pool:grow pool:fits"] = function()
    local pool, sequences = pool_in_use()
    return pool, sequences, { 1, 2 }
  end,
  ["pool:tables"] = function()
    local pool, sequences = pool_in_use()
    return pool, sequences, { form = random:pick { "vllm", "flashinfer" }, q_lens = { 1, 1 } }
  end,
  ["pool:copy"] = function()
    local pool, sequences = pool_in_use()
    return pool, pool:grow(sequences, 1), { matrix() }
  end,
  ["sequence:fork sequence:page sequence:slide"] = function() return select(2, pool_in_use())[1], 1 end,
  table = function()
    return records(), { columns = { "name", { key = "us", title = "t", format = "%.1f" } }, max_rows = 1 }
  end,
  ["table:sort"] = function() return objects.table(), "us", { descending = true } end,
  ["table:save"] = function() return objects.table(), "saved.csv" end,
  ["plot.line plot.bar"] = function() return records(), { x = "n", y = "us", series = "name", title = "t" } end,
  ["plot.heatmap"] = function() return records(), { x = "n", y = "name", value = "us", combine = "min" } end,
  ["plot.roofline"] = function() return records(), { gbps = 3000, tflops = 800 } end,
  ["plot:text plot:svg"] = function() return objects.plot(), { width = 320, height = 200 } end,
  ["plot:save"] = function() return objects.plot(), "saved.svg", { theme = "dark" } end,
  bench = function() return nothing, brief() end,
  compare = function() return { a = nothing, b = nothing }, brief() end,
  limits = function() return { fresh = false } end,
  ["tune.__call"] = function() return fi.tune, search() end,
  ["tune.winner"] = function() return { name = "fill", source = SOURCE, problem = { n = 1 }, file = "trials" } end,
  ["tune.attention"] = function() return paged { space = { splits = { 1 } }, bench = brief(), file = false } end,
  help = function() return random:pick { "narrow", fi.plan, matrix() } end,
}

-- Functions

local functions = { recorded = rawget(_G, "recorded") } -- which only --compile-kernels has

local function find_functions(prefix, members)
  for name, member in pairs(members or {}) do
    if type(member) == "function" then functions[prefix .. name] = member end
  end
end

for name in pairs(getmetatable(fi).modules) do
  if type(fi[name]) == "table" then
    find_functions(name .. ".", fi[name])
    find_functions(name .. ".", getmetatable(fi[name]))
  end
end
find_functions("", fi)
find_functions("fi.", getmetatable(fi))
find_functions("native.", native)
find_functions("tuning.", tuning)
find_functions("cached.", cached)
find_functions("archive:", getmetatable(archive()))
find_functions("range:", debug.getregistry()["fi.Range"])
for kind, metatable in pairs(native.metatables) do
  find_functions(kind .. ":", metatable)
  find_functions(kind .. ":", metatable.methods)
  find_functions(kind .. ".", metatable.fields)
end
for kind, make in pairs(objects) do
  local metatable = getmetatable(make())
  find_functions(kind .. ":", metatable.__index or { __tostring = metatable.__tostring })
end

local example_of = {}
for names, example in pairs(examples) do
  for name in names:gmatch "%S+" do
    assert(functions[name] or name == "recorded", name .. " has an example, but is no function")
    example_of[name] = example
  end
end
for kind, make in pairs(handles) do
  example_of[kind .. ":__index"] = example_of[kind .. ":__index"] or function() return make(), "free" end
end

local calls = { functions = functions, handles = handles, objects = objects }

function calls.valid_arguments(name)
  local kind = name:match "^(.*)[:.]"
  local make = example_of[name] or handles[kind] or objects[kind] or nothing
  return kit.attempt(function() return table.pack(make()) end) or { n = 0 } -- the CPU has no kernels or tensor maps
end

-- Those with examples have more to get wrong.
function calls.weight(name) return example_of[name] == problem and 20 or example_of[name] and 4 or 1 end

-- Whether the call may be valid, but would take much time or memory.
function calls.is_costly(name, first, second)
  if name == "stream:sleep" then return type(second) == "number" and second > 1 and second < 1e6 end
  if example_of[name] ~= example_of.zeros and name ~= "full" and name ~= "cached.empty" or type(first) ~= "table" then
    return false
  end
  local elements = 1.0
  for _, size in next, first do
    elements = elements * math.max(1, type(size) == "number" and size or 1)
  end
  return elements > 1e4 and elements < kit.VAST
end

return calls
