-- What each rank runs for spec/ops/comm/. Every rank makes the whole problem from the same seeds, and holds its share
-- of the results to attention over all the keys. It prints the bits that all ranks must have alike.
local common = require "spec.support.common"
local fi = require "fi"

local merge = common.merge
local comm = fi.comm { timeout = 100 }
local on_gpu, rank, size = comm.device ~= "cpu", comm.rank, comm.size
local BOUNDS = { f32 = { out = 1e-5, lse = 1e-5 }, f16 = { out = 2e-3, lse = 2e-3 } } -- as in verify.lua
local DTYPE, HEADS, PAGE = on_gpu and "f16" or "f32", 12, on_gpu and 16 or 2
local seed = 0

local function random(dtype, ...)
  seed = seed + 1
  return fi.randn({ ... }, dtype, { seed = seed })
end

local function cpu(tensor) return tensor:to("f64", "cpu") end

local function compare(name, want_out, want_lse, out, lse)
  assert(out.dtype == DTYPE and table.concat(out.shape, " ") == table.concat(want_out.shape, " "), name)
  assert(fi.allclose(cpu(lse), cpu(want_lse), { atol = BOUNDS[DTYPE].lse, rtol = 0 }), name .. ": lse differs")
  local want = want_out:totable()
  for token, heads in ipairs(out:totable()) do
    for head, row in ipairs(heads) do
      local wrong, whole = 0, 0
      for channel, value in ipairs(want[token][head]) do
        wrong, whole = wrong + (row[channel] - value) ^ 2, whole + value ^ 2
      end
      assert(wrong <= BOUNDS[DTYPE].out ^ 2 * whole, ("%s: out[%d][%d] differs"):format(name, token, head))
    end
  end
end

local function print_bits(name, ...)
  local hash = 0
  for _, tensor in ipairs { ... } do
    for _, value in ipairs(tensor:to("cpu"):view({ -1 }):totable()) do
      hash = (hash ~ string.unpack("i4", string.pack("f", value))) * 0x100000001b3
    end
  end
  print("bits of " .. name, hash)
end

-- Options. A GPU takes many at once, since each new set is a kernel to compile.

local function per_head(scale, offset)
  return fi.tensor(common.list(HEADS, function(head) return offset + scale * head end))
end

local SINKS, SLOPES = per_head(0.3, -1), per_head(0.01, 0)
local CASES = on_gpu
    and {
      {
        "a window, ALiBi, sinks, a soft cap, mods and FP8",
        fp8 = true,
        options = {
          causal = true,
          window_left = 100,
          alibi_slopes = SLOPES,
          sinks = SINKS,
          soft_cap = 4,
          score_mod = "score + 0.25f * ((q_pos + 2 * kv_pos) % 3)",
          mask_mod = "kv_pos % 7 != 3",
        },
      },
      { "MLA", latent = { 576, 512 }, options = { causal = true, scale = 0.04, lse_base = "e" } },
    }
  or {
    { "plain", options = {} },
    { "causal", options = { causal = true, lse_base = "e" } },
    { "windows", options = { window_left = 5, window_right = 2 } },
    { "chunks", options = { causal = true, attention_chunk = 6 } },
    { "ALiBi and a soft cap", options = { alibi_slopes = SLOPES, soft_cap = 1.5 } },
    { "sinks", options = { causal = true, sinks = SINKS } },
    { "FP8", fp8 = true, options = { causal = true } },
    { "MLA", latent = { 264, 256 }, options = { causal = true } },
    { "MLA with q_rope", latent = { 264, 264 }, rope = 8, options = { causal = true, scale = 0.05 } },
    { "block scales", fp8 = true, block_scales = true, options = { causal = true } },
  }

-- Gives q, k, v and the options, for so many queries and keys.
local function make(case, queries, keys)
  local dim, kv_heads = case.latent and case.latent[1] or on_gpu and 64 or 8, case.latent and 1 or 2
  local kv_dtype, options = case.fp8 and "e4m3" or DTYPE, merge(case.options)
  local k = random(kv_dtype, keys, kv_heads, dim)
  local v = case.latent and k:narrow(3, 1, case.latent[2]) or random(kv_dtype, keys, kv_heads, dim)
  if case.fp8 then
    options.k_scale, options.v_scale = 0.5, 2
  end
  if case.rope then
    options.q_rope, options.k_rope = random(DTYPE, queries, HEADS, case.rope), random(DTYPE, keys, 1, case.rope)
  end
  if case.block_scales then
    options.k_block_scales, options.v_block_scales = random("f32", keys, 2, 1), random("f32", keys, 2, 1)
  end
  return random(DTYPE, queries, HEADS, dim), k, v, options
end

-- The tokens of `tensor` in the stretches that `pieces` lists, one after another.
local function pick(tensor, pieces)
  local shape, at = tensor.shape, 1
  shape[1] = 0
  for _, piece in ipairs(pieces) do
    shape[1] = shape[1] + piece.count
  end
  local picked = fi.empty(shape, tensor.dtype)
  for _, piece in ipairs(pieces) do
    if piece.count > 0 then picked:narrow(1, at, piece.count):copy(tensor:narrow(1, piece.first, piece.count)) end
    at = at + piece.count
  end
  return picked
end

local function pick_keys(case, k, v, options, pieces)
  local own_k, own_options = pick(k, pieces), merge(options)
  for _, name in ipairs { "k_rope", "k_block_scales", "v_block_scales" } do
    own_options[name] = options[name] and pick(options[name], pieces)
  end
  return own_k, case.latent and own_k:narrow(3, 1, case.latent[2]) or pick(v, pieces), own_options
end

local function own_heads(tensor) return tensor and tensor:narrow(2, rank * HEADS // size + 1, HEADS // size) end

-- The reference is the CPU's, but for mods, which only a GPU runs.
local function whole(q, k, v, options)
  if not on_gpu or options.score_mod then return fi.attention(q, k, v, options) end
  local host_k = k:to "cpu"
  return fi.attention(q:to "cpu", host_k, host_k:narrow(3, 1, v.shape[3]), options)
end

local shards = { comm = comm }

-- Decode, of three queries. With 2 keys, some ranks have none.
function shards.decode()
  for _, case in ipairs(CASES) do
    for _, keys in ipairs(on_gpu and { 301 } or { 23, 2 }) do
      local q, k, v, options = make(case, 3, keys)
      local want_out, want_lse = whole(q, k, v, merge(options, { q_start = keys - 3 }))
      local pieces = common.list(
        (keys - rank + size - 1) // size,
        function(i) return { first = (i - 1) * size + rank + 1, count = 1 } end
      )
      local own_k, own_v, own = pick_keys(case, k, v, options, pieces)
      own.q_start = keys - 3
      local out, lse = comm:attention(q, own_k, own_v, own)
      compare(case[1], want_out, want_lse, out, lse)
      print_bits(case[1], out, lse)
      own.scatter, own.q_rope = true, own_heads(own.q_rope)
      compare(
        case[1] .. " with scatter",
        own_heads(want_out),
        own_heads(want_lse),
        comm:attention(own_heads(q), own_k, own_v, own)
      )
    end
  end
end

-- Prefill. A length of 3 leaves chunks empty, and whole ranks too. The last length is the default.
function shards.prefill()
  for _, case in ipairs(CASES) do
    for _, length in ipairs(not on_gpu and { 21, 3, 3 * size } or case.latent and { 50 } or { 203 }) do
      local q, k, v, options = make(case, length, length)
      local chunks = comm:chunks(length)
      local want_out, want_lse = whole(q, k, v, merge(options, { q_start = 0 }))
      local own_k, own_v, own = pick_keys(case, k, v, options, chunks)
      own.ring, own.length, own.q_rope =
        true, length ~= 3 * size and length or nil, own.q_rope and pick(own.q_rope, chunks)
      local own_q = pick(q, chunks)
      if not own.mask_mod then -- which cannot be planned in a capture
        local graph, out, lse = fi.capture(function() return comm:attention(own_q, own_k, own_v, own) end)
        graph:replay()
        compare(case[1] .. " in a ring's graph", pick(want_out, chunks), pick(want_lse, chunks), out, lse)
      end
      compare(
        case[1] .. " in a ring",
        pick(want_out, chunks),
        pick(want_lse, chunks),
        comm:attention(own_q, own_k, own_v, own)
      )
    end
  end
end

-- A batch in pages, which grows under one graph. Its first request starts with no key on most ranks.
function shards.serve()
  local case = on_gpu and CASES[1] or { options = { causal = true, window_left = 9, sinks = SINKS } }
  local prompts, steps, stretch = { 1, on_gpu and 150 or 14 }, 3, 160
  local q, k, v, options = make(case, 2, 2 * stretch)
  local pool = fi.pages { pages = 16, page_size = PAGE, comm = comm }
  local sequences = { pool:sequence(), pool:sequence() }
  local caches = common.list(2, function() return fi.zeros({ 16, PAGE, 2, k.shape[3] }, k.dtype) end)

  local function append(counts, form)
    local pieces = common.list(
      2,
      function(i) return { first = (i - 1) * stretch + sequences[i].length + 1, count = counts[i] } end
    )
    local growth = pool:grow(sequences, counts)
    local where = form and pool:tables(sequences, { q_lens = counts, form = form }) or { slots = growth.slots }
    fi.append_kv(pick(k, pieces):to(DTYPE), pick(v, pieces):to(DTYPE), caches[1], caches[2], where)
  end

  append(prompts, "flashinfer")
  local planning = { capacity = { kv_len = stretch }, out_dtype = "f32" }
  local plan = fi.plan(q, caches[1], caches[2], merge(options, pool:tables(sequences), planning))
  local out, share = fi.empty(q.shape, DTYPE), own_heads(q)
  local graph, lse, own_out, own_lse = fi.capture(function()
    local _, all_lse = comm:attention(q, caches[1], caches[2], { plan = plan, out = out })
    return all_lse, comm:attention(share, caches[1], caches[2], { plan = plan, scatter = true })
  end)
  for step = 1, steps do
    append({ 1, 1 }, ({ "vllm", "flashinfer" })[step])
    plan:update(pool:tables(sequences))
    graph:replay()
    local lengths = { sequences[1].length, sequences[2].length }
    local tables =
      { kv_indptr = { 0, stretch, 2 * stretch }, kv_lens = lengths, q_start = { lengths[1] - 1, lengths[2] - 1 } }
    local want_out, want_lse = fi.attention(q, k, v, merge(options, tables))
    compare("step " .. step, want_out, want_lse, out, lse)
    compare("step " .. step .. " with scatter", own_heads(want_out), own_heads(want_lse), own_out:to(DTYPE), own_lse)
    print_bits("step " .. step, out, lse)
  end
end

-- Each rank stores its keys and values under scales of its own. Powers of two keep the products exact.
function shards.unlike_scales()
  local length, factor = 4 * size, 2.0 ^ rank
  local q, k, v = make({ options = {} }, length, length)
  local want_out, want_lse = fi.attention(q, k, v)
  local chunks = comm:chunks(length)
  local own_k, own_v = pick(k, chunks) / factor, pick(v, chunks) * factor
  compare(
    "unlike scales",
    want_out,
    want_lse,
    comm:attention(q, own_k, own_v, { k_scale = factor, v_scale = 1 / factor })
  )
  local ring = { ring = true, k_scale = { factor, factor }, v_scale = { 1 / factor } }
  compare(
    "unlike scales in a ring",
    pick(want_out, chunks),
    pick(want_lse, chunks),
    comm:attention(pick(q, chunks), own_k, own_v, ring)
  )
end

function shards.merge_states()
  local v, s = random(DTYPE, 3, size, HEADS, 64), random("f32", 3, size, HEADS)
  s:select(2, size):select(1, 1):fill(-math.huge)
  local want_out, want_lse = fi.merge_states(v, s, { lse_base = "e" })
  local own_v, own_s = v:select(2, rank + 1), s:select(2, rank + 1)
  local out, lse = comm:merge_states(own_v, own_s, { lse_base = "e" })
  compare("merge_states", want_out, want_lse, out, lse)
  print_bits("merge_states", out, lse)
  compare(
    "merge_states with scatter",
    own_heads(want_out),
    own_heads(want_lse),
    comm:merge_states(own_v, own_s, { lse_base = "e", scatter = true })
  )
  -- A merge that is given no base follows that of its LSEs, also after a gather.
  local doubled = fi.tensor(lse:totable(), { device = "cpu" }) + math.log(size)
  assert(fi.allclose(cpu(select(2, comm:merge_states(out, lse))), cpu(doubled), { atol = 1e-5 }))
  local stack = comm:all_gather(lse):view({ size, 3, HEADS }):transpose(1, 2)
  assert(fi.allclose(cpu(select(2, fi.merge_states(v, stack))), cpu(doubled), { atol = 1e-5 }))
  local in_place = lse:clone()
  comm:all_reduce(in_place, { op = "min", out = in_place })
  for _, chosen in ipairs { comm:all_reduce(lse, { op = "max" }), in_place } do
    assert(fi.allclose(cpu(select(2, comm:merge_states(out, chosen))), cpu(doubled), { atol = 1e-5 }))
  end
end

function shards.collectives()
  local function same(want, got) assert(common.show(want) == common.show(got:totable()), common.show(got:totable())) end
  local function each(item)
    return common.list(size, function(i) return item(i - 1) end)
  end
  local function numbers(values) return fi.tensor(values, "i64") end
  local sum, last = size * (size - 1) // 2, size - 1
  local spread = numbers(each(function(r) return 10 * rank + r end))
  same(each(function(r) return r end), comm:all_gather(numbers(rank)))
  same(each(function(r) return 10 * r + rank end), comm:all_to_all(spread))
  same({ 10 * sum + size * rank }, comm:reduce_scatter(spread))
  same({ 10 * last + rank }, comm:reduce_scatter(spread, { op = "max" }))
  same({ 2.0 ^ sum }, comm:all_reduce(fi.tensor { 2 ^ rank }, { op = "product" }))
  same({ 0, -last }, comm:all_reduce(numbers { rank, -rank }, { op = "min" }))
  same({}, comm:all_gather(fi.empty { 0, 3 }))
  same(each(function(r) return 10 * r + rank end), comm:all_to_all(spread, { out = spread }))

  local grid = numbers { { rank, 7 }, { rank, 7 } }
  local column = grid:select(2, 1)
  local graph = fi.capture(function()
    comm:all_reduce(column, { out = column })
    comm:barrier()
  end)
  graph:replay()
  graph:replay()
  same({ { sum * size, 7 }, { sum * size, 7 } }, grid)
  column:fill(rank)
  comm:broadcast(column, last)
  same({ { last, 7 }, { last, 7 } }, grid)
  if rank > 0 then comm:recv(column, rank - 1) end
  column:fill(column:totable()[1] + 1)
  if rank < last then comm:send(column, rank + 1) end
  same({ { size + rank, 7 }, { size + rank, 7 } }, grid)
end

return shards
