-- Attention's definition, written out in Lua. It shares nothing with the C reference, which it judges.
local common = require "spec.support.common"
local formats = require "spec.support.formats"

local function plain(value) return type(value) == "userdata" and value:totable() or value end

-- Lists of one request's rows of `kv`, each [Hkv][channels].
local function rows_of(kv, o, request)
  if not o.kv_indices and not o.block_table then
    if type(kv[1] and kv[1][1][1]) == "table" then -- pages with no tables
      return common.list(#kv * #kv[1], function(n) return kv[(n - 1) // #kv[1] + 1][(n - 1) % #kv[1] + 1] end)
    end
    if not o.kv_indptr then return kv end
    local before = o.kv_indptr[request]
    return table.move(kv, before + 1, o.kv_lens and before + o.kv_lens[request] or o.kv_indptr[request + 1], 1, {})
  end
  local page, ids, length = #kv[1], o.block_table and o.block_table[request], o.kv_lens and o.kv_lens[request]
  if not ids then
    ids = table.move(o.kv_indices, o.kv_indptr[request] + 1, o.kv_indptr[request + 1], 1, {})
    length = #ids > 0 and (#ids - 1) * page + o.kv_last_page_len[request] or 0
  end
  return common.list(length, function(n) return kv[ids[(n - 1) // page + 1] + 1][(n - 1) % page + 1] end)
end

-- A scale or a position in any of its forms.
local function entry(value, request, kv_head, default)
  if type(value) ~= "table" then return value or default end
  local row = type(value[1]) == "table" and value[request] or value
  return row[#row == 1 and 1 or kv_head or request]
end

-- An entry of bias, or of a mask that has four dimensions, with indices from 1.
local function broadcast(entries, ...)
  for _, index in ipairs { ... } do
    entries = entries[#entries == 1 and 1 or index]
  end
  return entries
end

local function score(o, query, key, head, distance)
  local dot = 0
  for c = 1, #query do
    dot = dot + query[c] * key[c]
  end
  local x = (o.scale or 1 / math.sqrt(#query)) * o.factor * dot
  if (o.soft_cap or 0) > 0 then x = o.soft_cap * (1 - 2 / (math.exp(2 * x / o.soft_cap) + 1)) end
  return x - (o.alibi_slopes and o.alibi_slopes[head] or 0) * distance
end

local function is_named(o, row, kv_head, j)
  if not o.indices then return true end
  local entries = o.indices[row]
  for _, named in ipairs(type(entries[1]) == "table" and entries[kv_head] or entries) do
    if named == j // (o.index_block or 1) then return true end
  end
  return false
end

local function in_windows(o, p, j)
  local left, right = o.window_left or -1, o.window_right or -1
  if o.attention_chunk and p // o.attention_chunk ~= j // o.attention_chunk then return false end
  return (not o.causal or j <= p) and (left < 0 or j >= p - left) and (right < 0 or j <= p + right)
end

-- The specs' scores are small, so no maximum is taken out.
local function softmax_row(o, head, scores, values, v_dim)
  local sum, out = o.sinks and math.exp(o.sinks[head]) or 0, common.list(v_dim, 0)
  for _, x in ipairs(scores) do
    sum = sum + math.exp(x)
  end
  for n, x in ipairs(scores) do
    for c = 1, v_dim do
      out[c] = out[c] + o.v_factor * math.exp(x) / sum * values[n][c]
    end
  end
  return out, o.lse_base == "e" and math.log(sum) or math.log(sum, 2)
end

-- Takes what fi.attention takes, and returns nested lists. Mods are Lua functions, `score_mod(score, at)` and
-- `mask_mod(at)`, where `at` holds the variables. `latent` says that v is a view of k.
return function(q, k, v, options)
  local o = {}
  for name, value in pairs(options) do
    o[name] = plain(value)
  end
  local heads, per_element = q.shape[2], o.kv_format and 2 or 1
  local v_dim, group =
    v and v.shape[#v.shape] * per_element or 512, heads // k.shape[o.layout == "HND" and 2 or #k.shape - 1]
  local v_has_k_scales = not v or options.k_block_scales and not options.v_block_scales and options.latent
  q = formats.decode(q, nil, options.q_rope, {})
  k = formats.decode(k, options.k_block_scales, options.k_rope, options)
  v = v_has_k_scales and k or formats.decode(v, options.v_block_scales, nil, options)

  local out, lse = {}, {}
  for row = 1, #q do
    out[row], lse[row] = {}, {}
    for head = 1, heads do
      out[row][head], lse[row][head] = softmax_row(o, head, {}, {}, v_dim)
    end
  end

  local requests = o.kv_lens and #o.kv_lens or o.kv_indptr and #o.kv_indptr - 1
  local starts = o.qo_indptr or not requests and { 0, #q } or common.list(requests + 1, function(i) return i - 1 end)
  local masked, is_flat = 0, o.mask and type(o.mask[1]) ~= "table"
  for request = 1, #starts - 1 do
    local keys, values = rows_of(k, o, request), rows_of(v, o, request)
    local skip = entry(o.kv_skip, request, nil, 0)
    keys, values = table.move(keys, skip + 1, #keys, 1, {}), table.move(values, skip + 1, #values, 1, {})
    local q_len = starts[request + 1] - starts[request]
    for i = 0, q_len - 1 do
      local row, p = starts[request] + i + 1, i + entry(o.q_start, request, nil, #keys - q_len)
      for head = 1, heads do
        local kv_head, scores, seen = (head - 1) // group + 1, {}, {}
        local at = { request = request - 1, head = head - 1, q_token = row - 1, q_idx = i, q_pos = p }
        at.q_len, at.kv_len = q_len, #keys
        o.factor = entry(o.q_scale, request, kv_head, 1) * entry(o.k_scale, request, kv_head, 1)
        o.v_factor = entry(o.v_scale, request, kv_head, 1)
        for j = 0, #keys - 1 do
          local bias = o.bias and broadcast(o.bias, request, head, i + 1, j + 1) or 0
          local allowed = bias ~= -math.huge and (not o.mask or o.mask[masked + j + 1] or not is_flat)
          if allowed and o.mask and not is_flat then allowed = broadcast(o.mask, request, head, i + 1, j + 1) end
          allowed = is_named(o, row, kv_head, j) and allowed
          at.kv_pos = entry(o.kv_start, request, nil, 0) + j * (o.kv_step or 1)
          if allowed and allowed ~= 0 and in_windows(o, p, at.kv_pos) and (not o.mask_mod or o.mask_mod(at)) then
            local x = score(o, q[row][head], keys[j + 1][kv_head], head, math.abs(p - at.kv_pos)) + bias
            scores[#scores + 1] = o.score_mod and o.score_mod(x, at) or x
            seen[#seen + 1] = values[j + 1][kv_head]
          end
        end
        out[row][head], lse[row][head] = softmax_row(o, head, scores, seen, v_dim)
      end
      masked = masked + #keys
    end
  end
  return out, lse
end
