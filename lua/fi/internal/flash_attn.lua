-- Attention and appends on FlashAttention's layouts, for the Python package.
--
-- A call's shapes and options are checked and planned once, and later calls find the plan by a key. Lengths that
-- the shapes give are planned on the host. Those in tables are planned on the device at each call, so nothing waits.
-- The key includes the stream and its capture, so each graph has plans of its own, and no two streams share one.
local cached = require "fi.native.cached"
local call = require "fi.internal.call"
local fi = require "fi"
local plan_cache = require "fi.internal.plan_cache"

local flash_attn = {}

local ON_DEVICE = { on_device = true }

-- With more rows for each KV head, attention takes much longer than a copy of its keys.
local PREFILL_ROWS = 64

---@class fi.flash_attn.Options those of FlashAttention-3's forward pass, and then some of fi.attention's
---@field causal? boolean
---@field window_left? integer
---@field window_right? integer
---@field attention_chunk? integer
---@field softcap? number
---@field num_splits? integer
---@field sm_margin? integer
---@field qv? fi.Tensor
---@field q_descale? fi.Tensor
---@field k_descale? fi.Tensor
---@field v_descale? fi.Tensor
---@field cu_seqlens_q? fi.Tensor
---@field cu_seqlens_k? fi.Tensor
---@field seqused_q? fi.Tensor
---@field seqused_k? fi.Tensor
---@field max_seqlen_q? integer
---@field max_seqlen_k? integer
---@field page_table? fi.Tensor
---@field cache_leftpad? fi.Tensor
---@field sinks? fi.Tensor
---@field alibi_slopes? fi.Tensor
---@field mask? fi.Tensor
---@field bias? fi.Tensor

---How a tensor of [batch, length, ...] becomes one of [tokens, ...].
---@class fi.flash_attn.Folding
---@field shape integer[]
---@field copies boolean

---@class fi.flash_attn.Entry: fi.CacheEntry
---@field foldings table<string, fi.flash_attn.Folding> by the tensor's name, for those that need one
---@field tables table<string, fi.Tensor> constants for those that a call does not bring
---@field plan? fi.Plan none if there are no queries
---@field on_device? boolean
---@field on_cpu? boolean
---@field is_plain? boolean whether a run needs no copy, and no tensor but q, k and v
---@field lse? fi.Tensor for calls that want none, and that go through plan:run

-- Checks

---@param shape (integer|string)[]
---@return string
local function show(shape) return ("[%s]"):format(table.concat(shape, ", ")) end

---@param name string
---@param tensor? fi.Tensor
---@param wanted (integer|string)[] a string stands for any size
local function check_shape(name, tensor, wanted)
  if tensor == nil then return end
  call.expect(call.is_a(tensor, "tensor"), name, "a tensor", tensor)
  local shape = tensor.shape
  local fits = #shape == #wanted
  for dim, size in ipairs(wanted) do
    fits = fits and (type(size) == "string" or size == shape[dim])
  end
  if not fits then call.refuse("%s is %s, but must be %s", name, show(shape), show(wanted)) end
end

---@param shape integer[]
---@param last integer|string
---@return (integer|string)[]
local function ending_in(shape, last)
  local changed = { table.unpack(shape) } ---@type (integer|string)[]
  changed[#changed] = last
  return changed
end

---@param name string
---@param value? integer
---@return integer? value nil for 0
local function positive(name, value)
  call.expect(value == nil or math.type(value) == "integer" and value >= 0, name, "an integer from 0", value)
  return value ~= 0 and value or nil
end

---Checks [batch, length, heads, D] or, with `offsets`, [tokens, heads, D].
---@param name string
---@param tensor fi.Tensor
---@param offsets_name string
---@param offsets? fi.Tensor
---@param batch? integer that it must have
---@return integer batch
local function check_sequences(name, tensor, offsets_name, offsets, batch)
  check_shape(name, tensor, offsets and { "tokens", "heads", "D" } or { batch or "batch", "length", "heads", "D" })
  if not offsets then return tensor.shape[1] end
  check_shape(offsets_name, offsets, { batch and batch + 1 or "batch + 1" })
  if offsets.shape[1] == 0 then call.refuse("%s is empty, but must have an entry more than the batch", offsets_name) end
  return offsets.shape[1] - 1
end

---@param name string
---@param k fi.Tensor
---@param o { page_table?: fi.Tensor, cu_seqlens_k?: fi.Tensor }
---@param batch integer
local function check_keys(name, k, o, batch)
  if not o.page_table then
    check_sequences(name, k, "cu_seqlens_k", o.cu_seqlens_k, batch)
    return
  end
  check_shape(name, k, { "pages", "page size", "heads", "D" })
  check_shape("page_table", o.page_table, { batch, "pages" })
end

---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param o fi.flash_attn.Options
---@return integer batch
local function check_attention(q, k, v, o)
  local batch = check_sequences("q", q, "cu_seqlens_q", o.cu_seqlens_q)
  check_keys("k", k, o, batch)
  check_shape("v", v, ending_in(k.shape, "Dv"))
  check_shape("qv", o.qv, ending_in(q.shape, v.shape[#v.shape]))
  for _, name in ipairs { "seqused_q", "seqused_k", "cache_leftpad" } do
    check_shape(name == "seqused_k" and not o.cu_seqlens_k and "cache_seqlens" or name, o[name], { batch })
  end
  for _, name in ipairs { "q_descale", "k_descale", "v_descale" } do
    check_shape(name, o[name], { batch, k.shape[#k.shape - 1] })
    if o[name] and o.qv then call.refuse("%s cannot go with qv", name) end
  end
  if o.seqused_q and o.cache_leftpad then call.refuse "seqused_q cannot go with cache_leftpad" end
  for name, offsets in pairs { max_seqlen_q = o.cu_seqlens_q, max_seqlen_k = o.cu_seqlens_k } do
    if offsets and not o[name] then call.refuse("%s is missing, but cu_seqlens_%s needs it", name, name:sub(-1)) end
    positive(name, o[name])
  end
  return batch
end

-- Layouts and tables

---@param tensor? fi.Tensor
---@return fi.flash_attn.Folding? folding nil unless it has 4 dimensions
local function folding_of(tensor)
  if not tensor or #tensor.shape ~= 4 then return nil end
  local batch, length, heads, channels = table.unpack(tensor.shape)
  local steps_evenly = batch <= 1 or length <= 1 or tensor.strides[1] == length * tensor.strides[2]
  return { shape = { batch * length, heads, channels }, copies = not steps_evenly }
end

---A new handle, which the caller frees at once so that the host gets its memory back.
---@param tensor? fi.Tensor
---@param folding? fi.flash_attn.Folding
---@return fi.Tensor? folded nil if the tensor serves as it is
local function fold(tensor, folding)
  if not (tensor and folding) then return nil end
  if not folding.copies then return tensor:view(folding.shape) end
  local dense <close> = tensor:clone()
  return dense:view(folding.shape)
end

---@param count integer
---@param first integer
---@param step integer
---@return integer[]
local function sequence(count, first, step)
  local values = {}
  for i = 1, count do
    values[i] = first + (i - 1) * step
  end
  return values
end

---A block table in which each request is one page.
---@param batch integer
---@return integer[][]
local function page_each(batch)
  local rows = {}
  for i = 1, batch do
    rows[i] = { i - 1 }
  end
  return rows
end

---@param entry fi.flash_attn.Entry
---@param arrays table
---@param device string
local function upload_tables(entry, arrays, device)
  for name, array in pairs(arrays) do
    entry.tables[name] = cached.indices(array, device)
    table.insert(entry.owned, entry.tables[name])
  end
end

---Chooses the form of [batch, length, heads, D] keys. They are ragged if a view makes them so, and else a page
---for each request. But prefill loads pages of odd sizes slowly, so there it is worth a copy.
---@param entry fi.flash_attn.Entry
---@param k fi.Tensor
---@param v fi.Tensor
---@param may_copy boolean
local function fold_keys(entry, k, v, may_copy)
  local of_k, of_v = assert(folding_of(k)), assert(folding_of(v))
  if (of_k.copies or of_v.copies) and not may_copy then return end
  entry.foldings.k, entry.foldings.v = of_k, of_v
end

---The tables that shapes imply, as arrays.
---@param entry fi.flash_attn.Entry
---@param q fi.Tensor
---@param k fi.Tensor
---@param o fi.flash_attn.Options
---@param batch integer
---@return table<string, any>
local function implied_tables(entry, q, k, o, batch)
  local tables, length = {}, k.shape[2]
  if not o.cu_seqlens_q and q.shape[2] ~= 1 then tables.qo_indptr = sequence(batch + 1, 0, q.shape[2]) end
  if o.cu_seqlens_k then return tables end
  if entry.foldings.k then
    tables.kv_indptr = sequence(batch + 1, 0, length)
  elseif not o.page_table then
    tables.block_table = page_each(batch)
  end
  if not o.seqused_k and (o.seqused_q or not entry.foldings.k) then
    tables.kv_lens = sequence(batch, length * (o.page_table and o.page_table.shape[2] or 1), 0)
  end
  return tables
end

-- Planning

---The options of fi.plan, with stand-ins for the tensors that each run brings: a plan would keep the host's alive.
---@param o fi.flash_attn.Options
---@param scale number
---@param q fi.Tensor
---@return table
local function plan_options(o, scale, q)
  local device, heads = q.device, q.shape[#q.shape - 1]
  local function stand_in(tensor, shape) return tensor and cached.empty(shape, tensor.dtype, device) end
  local margin, splits = positive("sm_margin", o.sm_margin), positive("num_splits", o.num_splits)
  local sms = margin and device ~= "cpu" and fi.device_info(device).sms - margin or nil
  if sms and sms < 1 then call.refuse("sm_margin is %d, but the GPU has only %d SMs", margin, sms + margin) end
  return {
    scale = scale,
    lse_base = "e",
    causal = o.causal,
    window_left = o.window_left,
    window_right = o.window_right,
    attention_chunk = positive("attention_chunk", o.attention_chunk),
    soft_cap = o.softcap,
    sms = sms,
    config = splits and { splits = splits },
    q_scale = stand_in(o.q_descale, { 1 }),
    k_scale = stand_in(o.k_descale, { 1 }),
    v_scale = stand_in(o.v_descale, { 1 }),
    sinks = stand_in(o.sinks, { heads }),
    alibi_slopes = stand_in(o.alibi_slopes, { heads }),
    mask = stand_in(o.mask, {}),
    bias = stand_in(o.bias, {}),
  }
end

---@param tensor fi.Tensor
---@param folding? fi.flash_attn.Folding
---@return fi.Tensor like the folded tensor, but with no rows or pages
local function empty_like(tensor, folding)
  local shape = { 0, table.unpack(folding and folding.shape or tensor.shape, 2) }
  return cached.empty(shape, tensor.dtype, tensor.device)
end

---@param q fi.Tensor
---@param k fi.Tensor
---@param o fi.flash_attn.Options
---@param batch integer
---@param tokens integer
---@return table
local function capacity_of(q, k, o, batch, tokens)
  local q_len, kv_len = q.shape[2], k.shape[2] * (o.page_table and o.page_table.shape[2] or 1)
  -- Rows past seqused_q are computed too, and max_seqlen_q need not count them.
  if o.cu_seqlens_q then q_len = o.seqused_q and tokens or math.min(assert(o.max_seqlen_q), tokens) end
  if o.cu_seqlens_k then kv_len = math.min(assert(o.max_seqlen_k), k.shape[1]) end
  return { requests = math.max(batch, 1), q_tokens = tokens, q_len = math.max(q_len, 1), kv_len = math.max(kv_len, 1) }
end

---A plan whose first batch is empty, so that making it reads none of the call's tables.
---@param foldings table<string, fi.flash_attn.Folding>
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param o fi.flash_attn.Options
---@param options table
---@param is_latent boolean whether v is the first channels of k
---@return fi.Plan
local function plan_for_device(foldings, q, k, v, o, options, is_latent)
  q, k, v = empty_like(q, foldings.q), empty_like(k, foldings.k), empty_like(v, foldings.v)
  options.device_updates, options.qo_indptr = true, { 0, 0 }
  options.q_start, options.kv_skip = o.seqused_q and 0, o.cache_leftpad and 0
  if #k.shape == 4 then
    options.block_table, options.kv_lens = { { 0 } }, { 0 }
  else
    options.kv_indptr = { 0, 0 }
  end
  if not o.qv then return fi.plan(q, k, is_latent and k:narrow(#k.shape, 1, v.shape[#v.shape]) or v, options) end
  options.q_rope, options.k_rope = q, k
  return fi.plan(empty_like(o.qv, foldings.qv), v, v, options)
end

---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param o fi.flash_attn.Options
---@param is_latent boolean
---@return fi.flash_attn.Entry
local function prepare(q, k, v, o, is_latent)
  local batch = check_attention(q, k, v, o)
  local foldings = { q = folding_of(q), qv = folding_of(o.qv) }
  local entry = { owned = {}, bytes = 0, foldings = foldings, tables = {} } ---@type fi.flash_attn.Entry
  local tokens, heads = table.unpack(foldings.q and foldings.q.shape or q.shape)
  if tokens == 0 then return entry end
  local has_tables = o.cu_seqlens_q or o.cu_seqlens_k or o.seqused_q or o.seqused_k or o.page_table or o.cache_leftpad
  entry.on_device, entry.on_cpu = (has_tables or o.qv) ~= nil, q.device == "cpu"
  if not (o.page_table or o.cu_seqlens_k) then
    fold_keys(entry, k, v, not entry.on_device and q.shape[2] * heads > PREFILL_ROWS * k.shape[3])
  end
  if foldings.q then foldings.out = { shape = { tokens, heads, v.shape[#v.shape] }, copies = false } end

  local scale = (q.shape[#q.shape] + (o.qv and v.shape[#v.shape] or 0)) ^ -0.5
  entry.is_plain = not (
    o.qv
    or o.q_descale
    or o.k_descale
    or o.v_descale
    or o.sinks
    or o.alibi_slopes
    or o.mask
    or o.bias
  )
  for _, folding in pairs(foldings) do
    entry.is_plain = entry.is_plain and not folding.copies
  end

  local options, tables = plan_options(o, scale, q), implied_tables(entry, q, k, o, batch)
  if entry.on_device then
    options.capacity = capacity_of(q, k, o, batch, tokens)
    entry.plan = plan_for_device(foldings, q, k, v, o, options, is_latent)
    upload_tables(entry, tables, q.device)
  else
    local folded_q <close> = assert(fold(q, foldings.q))
    local folded_k <close> = fold(k, foldings.k)
    local folded_v <close> = fold(v, foldings.v)
    entry.plan = fi.plan(folded_q, folded_k or k, folded_v or v, setmetatable(tables, { __index = options }))
  end
  entry.lse = not entry.is_plain and cached.empty({ tokens, heads }, "f32", q.device) or nil
  table.move({ entry.plan, entry.lse }, 1, 2, #entry.owned + 1, entry.owned)
  entry.bytes = entry.plan.workspace + (entry.lse and 4 * tokens * heads or 0)
  return entry
end

-- Calls

-- A bad seqused_q gives a position that the update refuses.
local FIRST_POSITION = "used < 0 || used > q_end - q_begin ? -2147483647 : k_end - k_begin - used"

---The position of each request's first query, where only its first seqused_q rows count.
---@param entry fi.flash_attn.Entry
---@param lengths? fi.Tensor of the keys
---@param o fi.flash_attn.Options
---@return fi.Tensor
local function first_positions(entry, lengths, o)
  local used, q_offsets = assert(o.seqused_q), o.cu_seqlens_q or entry.tables.qo_indptr
  local batch = used.shape[1]
  local q_begin <close> = q_offsets and q_offsets:narrow(1, 1, batch)
  local q_end <close> = q_offsets and q_offsets:narrow(1, 2, batch)
  local k_begin <close> = not lengths and o.cu_seqlens_k:narrow(1, 1, batch)
  local k_end <close> = not lengths and o.cu_seqlens_k:narrow(1, 2, batch)
  local each =
    { used = used, q_begin = q_begin or 0, q_end = q_end or 1, k_begin = k_begin or 0, k_end = k_end or lengths }
  if not entry.on_cpu then return fi.map(FIRST_POSITION, each) end
  local counts, offsets = used:totable(), q_offsets and q_offsets:totable()
  for i = 1, batch do
    local most = offsets and offsets[i + 1] - offsets[i] or 1
    if counts[i] < 0 or counts[i] > most then
      call.refuse("seqused_q[%d] is %s, but must be from 0 to %s, the sequence's queries", i, counts[i], most)
    end
  end
  return each.k_end - each.k_begin - used
end

---@param entry fi.flash_attn.Entry
---@param o fi.flash_attn.Options
local function update(entry, o)
  local tables = entry.tables
  local kv_lens = o.seqused_k or tables.kv_lens
  local q_start <close> = o.seqused_q and first_positions(entry, kv_lens, o)
  entry.plan:update({
    qo_indptr = o.cu_seqlens_q or tables.qo_indptr,
    kv_indptr = o.cu_seqlens_k or tables.kv_indptr,
    block_table = o.page_table or tables.block_table,
    kv_lens = kv_lens,
    kv_skip = o.cache_leftpad,
    q_start = q_start,
  }, ON_DEVICE)
  if entry.on_cpu then entry.plan:check() end
end

---@param key string
---@param is_latent boolean
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param out? fi.Tensor
---@param lse? fi.Tensor
---@param scale? number
---@param o fi.flash_attn.Options
---@return fi.Tensor out
local function attend(key, is_latent, q, k, v, out, lse, scale, o)
  local entry = plan_cache.get(key, prepare, q, k, v, o, is_latent)
  out = out or cached.result(q, v)
  if not entry.plan then return out end
  if entry.on_device then update(entry, o) end
  local foldings = entry.foldings
  if entry.is_plain then return cached.run(entry.plan, q, k, v, out, lse, scale) end
  local folded_q <close> = fold(q, foldings.q)
  local folded_k <close> = fold(k, foldings.k)
  local folded_v <close> = fold(v, foldings.v)
  local folded_qv <close> = fold(o.qv, foldings.qv)
  local folded_out <close> = fold(out, foldings.out)
  q, k, v = folded_q or q, folded_k or k, folded_v or v
  local layer = { out = folded_out or out, lse = lse or entry.lse, scale = scale }
  layer.q_scale, layer.k_scale, layer.v_scale = o.q_descale, o.k_descale, o.v_descale
  layer.sinks, layer.alibi_slopes, layer.mask, layer.bias = o.sinks, o.alibi_slopes, o.mask, o.bias
  if o.qv then -- this is MLA, with v as the latent
    layer.q_rope, layer.k_rope, q, k = q, k, assert(folded_qv or o.qv), v
  end
  entry.plan:run(q, k, v, layer)
  return out
end

---@param q fi.Tensor [batch, length, heads, D] or, with cu_seqlens_q, [tokens, heads, D]
---@param k fi.Tensor likewise, with cu_seqlens_k; or pages, with page_table
---@param v fi.Tensor
---@param out? fi.Tensor dense, in the form of q
---@param lse? fi.Tensor [tokens, heads], for natural logs
---@param scale? number 1 / sqrt(D) by default, where D counts qv's channels too
---@param options fi.flash_attn.Options
---@return fi.Tensor out
function flash_attn.attend(q, k, v, out, lse, scale, options)
  local key, is_latent = cached.key(q, k, v, options)
  local entry = plan_cache.find(key) --[[@as fi.flash_attn.Entry?]]
  if entry and entry.is_plain and not entry.on_device then -- a lone launch, on which a protected call would show
    ---@cast entry { plan: fi.Plan }
    return cached.run(entry.plan, q, k, v, out, lse, scale)
  end
  return call.run("flash_attn", attend, key, is_latent, q, k, v, out, lse, scale, options)
end

local CAUSAL, NOT_CAUSAL = { causal = true }, { causal = false }

---The commonest call, which so needs no table of options.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param scale? number
---@param causal boolean
---@return fi.Tensor out
function flash_attn.attend_plainly(q, k, v, scale, causal)
  return flash_attn.attend(q, k, v, nil, nil, scale, causal and CAUSAL or NOT_CAUSAL)
end

---@class fi.flash_attn.AppendOptions
---@field cu_seqlens_k_new? fi.Tensor
---@field page_table? fi.Tensor
---@field rotary_cos? fi.Tensor
---@field rotary_sin? fi.Tensor
---@field rotary_interleaved? boolean
---@field positions? fi.Tensor of each token's rotation; by default its place in the cache

---@param k fi.Tensor
---@param v fi.Tensor
---@param k_cache fi.Tensor
---@param o fi.flash_attn.AppendOptions
---@return fi.flash_attn.Entry
local function prepare_append(k, v, k_cache, o)
  local batch = check_sequences("k", k, "cu_seqlens_k_new", o.cu_seqlens_k_new)
  check_shape("v", v, ending_in(k.shape, "Dv"))
  check_keys("k_cache", k_cache, { page_table = o.page_table }, batch)
  if k.dtype ~= k_cache.dtype then call.refuse("k is %s, but k_cache is %s", k.dtype, k_cache.dtype) end
  local entry = { owned = {}, bytes = 0, foldings = { k = folding_of(k), v = folding_of(v) }, tables = {} }
  upload_tables(entry, {
    qo_indptr = not o.cu_seqlens_k_new and k.shape[2] ~= 1 and sequence(batch + 1, 0, k.shape[2]) or nil,
    block_table = not o.page_table and page_each(batch) or nil,
  }, k.device)
  return entry
end

---@param k fi.Tensor
---@param v fi.Tensor
---@param k_cache fi.Tensor
---@param v_cache fi.Tensor
---@param lengths fi.Tensor
---@param o fi.flash_attn.AppendOptions
local function append(k, v, k_cache, v_cache, lengths, o)
  local entry = plan_cache.get("append " .. cached.key(k, v, k_cache, o), prepare_append, k, v, k_cache, o)
  local folded_k <close> = fold(k, entry.foldings.k)
  local folded_v <close> = fold(v, entry.foldings.v)
  k, v = folded_k or k, folded_v or v
  local is_fp8 = k.dtype == "e4m3" or k.dtype == "e5m2" -- fi.append_kv takes none, and bf16 holds each exactly
  local wide_k <close> = is_fp8 and k:to "bf16"
  local wide_v <close> = is_fp8 and v:to "bf16"
  local rope = o.rotary_cos
    and { cos = o.rotary_cos, sin = o.rotary_sin, interleaved = o.rotary_interleaved, positions = o.positions }
  fi.append_kv(wide_k or k, wide_v or v, k_cache, v_cache, {
    qo_indptr = o.cu_seqlens_k_new or entry.tables.qo_indptr,
    block_table = o.page_table or entry.tables.block_table,
    kv_lens = lengths,
    rope = rope,
  })
end

---@param k fi.Tensor [batch, length, heads, D] or, with cu_seqlens_k_new, [tokens, heads, D]
---@param v fi.Tensor
---@param k_cache fi.Tensor [batch, length, heads, D] or, with page_table, pages
---@param v_cache fi.Tensor
---@param lengths fi.Tensor of each request, with its new tokens
---@param options fi.flash_attn.AppendOptions
function flash_attn.append(k, v, k_cache, v_cache, lengths, options)
  return call.run("flash_attn", append, k, v, k_cache, v_cache, lengths, options)
end

return flash_attn
