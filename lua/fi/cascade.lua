-- Attention for a batch whose requests share prefixes. One plan attends to each request's own keys. Another takes
-- all the queries of a group as one request, and so reads the group's prefix once. A merge joins the two states.
local call = require "fi.internal.call"
local fi = require "fi"
local text = require "fi.internal.text"

---The shared keys, in any KV form, with one entry for each group of consecutive requests.
---@class fi.Prefixes: fi.Tables
---@field requests? fi.Indices how many share each prefix; with one prefix, the default is all

---@class fi.CascadeTables: fi.Tables
---@field prefix fi.Prefixes

---@class fi.CascadeCapacity: fi.Capacity
---@field prefixes? integer
---@field prefix_len? integer keys in one prefix; kv_len counts only a request's own

---@class fi.CascadeOptions: fi.Problem, fi.CascadeTables
---@field capacity? fi.CascadeCapacity

---@class fi.Cascade
---@field kernels string what the planner chose, in words
---@field workspace integer bytes
---@field package own fi.Plan
---@field package shared fi.Plan
---@field package shared_tables table the current ones, to return to if an update fails
---@field package prefix_pages any the caller's array, which keeps the sequences of a pool alive
---@field package memory fi.Tensor the partial states, then the workspace of `shared`
---@field package states table the options that each of the three launches gets, for `rows` rows of q
---@field package rows integer
---@field package most_rows integer
---@field package heads integer
---@field package v_dim integer
---@field package page integer?
---@field package causal boolean?
---@field package dtype fi.Dtype
---@field package lse_base fi.LseBase?
---@field package pdl boolean?
local Cascade = { __name = "fi.cascade" }
Cascade.__index = Cascade
call.seal(Cascade, "kernels workspace", "states rows page prefix_pages causal lse_base pdl")

---@param names string
---@return table<string, true>
local function set_of(names)
  local set = {}
  for name in names:gmatch "%S+" do
    set[name] = true
  end
  return set
end

-- The prefix's plan sees other requests and positions than the caller does, so an option is refused until it is
-- listed here as one that means the same in both plans.
local KV_NAMES = "kv_indptr kv_indices kv_last_page_len block_table kv_lens"
local TABLE_NAMES = "prefix qo_indptr " .. KV_NAMES
local LAYER_NAMES = "stream pdl scale q_scale k_scale v_scale params"
local PROBLEM_NAMES = "causal soft_cap sinks score_mod lse_base out_dtype layout qk_accum config sms capacity"
local KV_TABLES, LAYER_OPTIONS, UPDATE_TABLES = set_of(KV_NAMES), set_of(LAYER_NAMES), set_of(TABLE_NAMES)
local PLAN_OPTIONS = set_of(table.concat({ TABLE_NAMES, LAYER_NAMES, PROBLEM_NAMES }, " "))
local RUN_OPTIONS = set_of(LAYER_NAMES .. " sinks out lse")
local PER_HEAD = set_of "q_scale k_scale v_scale"
local CAPACITIES = set_of "requests q_tokens q_len kv_len prefixes prefix_len"
local ALIGNMENT = 64 -- floats in the 256 bytes that a workspace is aligned to
local NO_OPTIONS = {}
local TENSOR = require("fi.native").metatables.tensor

local POSITIONS = { "request", "q_pos", "kv_pos", "q_idx", "q_len", "kv_len", "site_" }
local BY_POSITION = "it depends on positions within a request, which the pass over a prefix does not have"
local ONLY_PLAIN = "a cascade reads only q, k and v; merge two plans with fi.merge_state instead"
local WHY_NOT = {
  window_left = BY_POSITION,
  window_right = BY_POSITION,
  alibi_slopes = BY_POSITION,
  q_start = BY_POSITION,
  kv_start = BY_POSITION,
  kv_step = BY_POSITION,
  kv_skip = BY_POSITION,
  attention_chunk = BY_POSITION,
  bias = BY_POSITION,
  mask = BY_POSITION,
  mask_mod = BY_POSITION,
  indices = BY_POSITION,
  index_block = BY_POSITION,
  batch_invariant = "the pass over a prefix depends on the whole group",
  q_rope = ONLY_PLAIN,
  k_rope = ONLY_PLAIN,
  k_block_scales = ONLY_PLAIN,
  v_block_scales = ONLY_PLAIN,
  kv_format = ONLY_PLAIN,
  device_updates = "the groups are worked out on the host",
  workspace = "a cascade owns its memory",
}

local refuse, flatten = call.refuse, call.flatten

---@param scale any
---@return boolean
local function is_per_request(scale)
  if getmetatable(scale) == TENSOR then return #scale.shape > 1 end
  return type(scale) == "table" and type(scale[1]) == "table"
end

---Options that are turned off pass, as they do in a plan.
---@param options table with nothing inherited
---@param allowed table<string, true>
local function check_names(options, allowed)
  for name, value in pairs(options) do
    local why = WHY_NOT[name]
    if why and value and not (name:find "^window" and type(value) == "number" and value < 0) then
      refuse("%s is not supported: %s", name, why)
    elseif PER_HEAD[name] and is_per_request(value) then
      refuse("%s may not have a row for each request, since the requests of a group share their prefix", name)
    elseif not (why or allowed[name]) then
      refuse("unknown option %s %s", call.describe(name), call.suggest(name, text.sorted_keys(allowed)))
    end
  end
end

---Calls `fn`, and says in any error that it is about the prefixes.
---@param fn function
---@param ... any
---@return any
local function for_prefix(fn, ...)
  local ok, result = pcall(fn, ...)
  if not ok then refuse("in prefix, %s", (tostring(result):gsub("^[%w_:]+: ", ""))) end
  return result
end

---@param options table
---@param name string
---@return any value which `options` no longer has
local function take(options, name)
  local value = options[name]
  options[name] = nil
  return value
end

---@param value any
---@return boolean
local function is_tensor(value) return getmetatable(value) == TENSOR end -- call.is_a is too slow for each run

-- Tables

---A table's contents as they are now, on the host.
---@param entries any
---@param depth integer
---@return any
local function snapshot(entries, depth)
  if is_tensor(entries) then return entries:to("cpu") end
  if type(entries) ~= "table" or depth == 0 then return entries end
  local copy = {}
  for key, entry in pairs(entries) do
    copy[key] = snapshot(entry, depth - 1)
  end
  return copy
end

---@param tables table
---@param name string
---@return integer[]?
local function integers(tables, name)
  local entries = tables[name]
  if entries == nil then return nil end
  if is_tensor(entries) then entries = entries:totable() end
  call.expect(type(entries) == "table", name, "an array or a tensor", entries)
  for i = 1, #entries do
    local whole = type(entries[i]) == "number" and math.tointeger(entries[i])
    if not whole then call.expect(false, ("%s[%d]"):format(name, i), "an integer", entries[i]) end
  end
  return entries
end

---@param tables table
---@param page integer?
---@return integer[] keys of each request
local function kv_lengths(tables, page)
  local lengths = integers(tables, "kv_lens")
  if lengths then return lengths end
  local indptr, last = integers(tables, "kv_indptr"), integers(tables, "kv_last_page_len")
  if not indptr then refuse("kv_indptr or kv_lens is missing") end
  ---@cast indptr -nil
  lengths = {}
  for i = 1, #indptr - 1 do
    local count = indptr[i + 1] - indptr[i]
    lengths[i] = page and count > 0 and (count - 1) * page + (last and last[i] or page) or count
  end
  return lengths
end

---@param tables table
---@param requests integer
---@return integer[] starts in rows of q, of each request and of the end
local function query_starts(tables, requests)
  local starts = integers(tables, "qo_indptr")
  if not starts then
    starts = {}
    for i = 0, requests do
      starts[i + 1] = i
    end
  end
  if #starts ~= requests + 1 then
    refuse("qo_indptr has a length of %d, but must have %d for %d requests", #starts, requests + 1, requests)
  end
  return starts
end

---The pass over a prefix hides nothing, so no query may lie before the prefix's last key.
---@param starts integer[]
---@param lengths integer[]
local function check_causal(starts, lengths)
  for i, keys in ipairs(lengths) do
    local queries = starts[i + 1] - starts[i]
    if keys >= 0 and queries > keys + 1 then
      local form = "request %d has %d queries and %d keys of its own, so causal would hide some of its prefix"
      refuse(form, i, queries, keys)
    end
  end
end

---@param prefix table
---@param starts integer[] of the requests
---@return integer[] starts of the groups
local function group_starts(prefix, starts)
  local groups, requests = #for_prefix(kv_lengths, prefix), #starts - 1
  local counts = for_prefix(integers, prefix, "requests") or groups == 1 and { requests } or {}
  if #counts ~= groups then
    refuse("prefix.requests has %d entries, but must have one for each of the %d prefixes", #counts, groups)
  end
  local indptr, total = { starts[1] }, 0
  for i, count in ipairs(counts) do
    if count < 0 or count > requests then
      refuse("prefix.requests[%d] is %d, but must be from 0 to %d", i, count, requests)
    end
    total = total + count
    indptr[i + 1] = starts[total + 1]
  end
  if total ~= requests then refuse("prefix.requests adds up to %d, but the batch has %d requests", total, requests) end
  return indptr
end

---@param self fi.Cascade
---@param prefix any
---@param tables table of the own keys
---@return table tables of the plan for the prefixes
---@return any pages the array of them that `prefix` has
local function shared_tables(self, prefix, tables)
  local shared = flatten(prefix, "prefix")
  local pages = shared.kv_indices or shared.block_table
  for name, entries in pairs(shared) do
    if not KV_TABLES[name] and name ~= "requests" then
      refuse("prefix takes requests and the tables of a KV form, but it has '%s'", name)
    end
    shared[name] = snapshot(entries, 2)
  end
  local lengths = kv_lengths(tables, self.page)
  local starts = query_starts(tables, #lengths)
  if self.causal then check_causal(starts, lengths) end
  shared.qo_indptr, shared.requests = group_starts(shared, starts), nil
  return shared, type(pages) == "table" and pages or nil
end

-- Planning

---@param options table
local function check_options(options)
  check_names(options, PLAN_OPTIONS)
  for _, name in ipairs(type(options.score_mod) == "string" and POSITIONS or NO_OPTIONS) do
    if options.score_mod:find("%f[%w_]" .. name .. "%f[^%w_]") then
      refuse("score_mod uses %s, which the pass over a prefix does not have", name)
    end
  end
end

---@param options table those of the plan for the own keys
---@param tables table
---@return table
local function shared_options(options, tables)
  local shared = flatten(options, "options")
  for name in pairs(KV_TABLES) do
    shared[name] = tables[name]
  end
  shared.qo_indptr = tables.qo_indptr
  shared.causal, shared.sinks = nil, nil -- a sink counts once, with the own keys
  return shared
end

---@param floats integer
---@return integer
local function aligned(floats) return (floats + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT end

---@param self fi.Cascade
---@return integer floats of one partial state
---@return integer floats of its `out`, which its `lse` follows
local function state_size(self)
  local out_size = aligned(self.most_rows * self.heads * self.v_dim)
  return out_size + aligned(self.most_rows * self.heads), out_size
end

---@param self fi.Cascade
local function free_states(self)
  for _, state in ipairs { self.states.own, self.states.shared } do
    state.out:free()
    state.lse:free()
  end
end

---@param self fi.Cascade
---@param rows integer
local function lay_out_states(self, rows)
  if rows > self.most_rows then
    local form = "q has %d rows, but the cascade takes at most %d; plan with a larger capacity.q_tokens"
    refuse(form, rows, self.most_rows)
  end
  local size, out_size = state_size(self)
  local function state(first)
    local out <close> = self.memory:narrow(1, first, rows * self.heads * self.v_dim)
    local lse <close> = self.memory:narrow(1, first + out_size, rows * self.heads)
    return { out = out:view { rows, self.heads, self.v_dim }, lse = lse:view { rows, self.heads } }
  end
  if self.states then free_states(self) end
  self.states = { own = setmetatable(state(1), {}), shared = state(size + 1), merge = {} }
  self.rows = rows
end

---Work on a workspace's memory is ordered across streams. The partial states share that of this plan, so that runs
---on different streams cannot race for them.
---@param self fi.Cascade
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options table
local function plan_prefixes(self, q, k, v, options)
  local states, floats = 2 * state_size(self), (for_prefix(fi.workspace_size, q, k, v, options) + 3) // 4
  self.memory = fi.empty({ states + floats }, "f32", { device = q.device, stream = options.stream })
  local workspace <close> = floats > 0 and self.memory:narrow(1, states + 1, floats) or nil
  options.workspace = workspace
  self.shared = for_prefix(fi.plan, q, k, v, options)
end

---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param given fi.CascadeOptions
---@return fi.Cascade
local function create(q, k, v, given)
  local options = flatten(given, "options")
  check_options(options)
  options.capacity = flatten(options.capacity == nil and NO_OPTIONS or options.capacity, "capacity")
  check_names(options.capacity, CAPACITIES)
  local declared = next(options.capacity) ~= nil
  local capacity = { requests = take(options.capacity, "prefixes"), kv_len = take(options.capacity, "prefix_len") }
  local prefix, dtype = take(options, "prefix"), take(options, "out_dtype")
  if prefix == nil then refuse("prefix is missing; it holds the tables of the shared keys") end

  options.out_dtype = "f32"
  local self = setmetatable({ own = fi.plan(q, k, v, options) }, Cascade) -- which checks all that is used below
  local usual = q.dtype == "e4m3" and (dtype == "f16" and dtype or "bf16") or q.dtype
  if dtype ~= nil and dtype ~= "f32" and dtype ~= usual then
    refuse("out_dtype is %s, but must be f32 or q's %s", dtype, usual)
  end
  self.heads, self.v_dim, self.dtype = q.shape[2], v.shape[#v.shape], dtype or usual
  self.most_rows = math.max(self.own.capacity.q_tokens, q.shape[1])
  self.page = #k.shape == 4 and k.shape[options.layout == "HND" and 3 or 2] or nil
  self.causal, self.lse_base, self.pdl = options.causal, options.lse_base, options.pdl
  self.shared_tables, self.prefix_pages = shared_tables(self, prefix, options)

  if declared and self.most_rows > 0 then -- a later batch may be one group
    capacity.q_tokens, capacity.q_len = self.most_rows, self.most_rows
  end
  options.capacity = capacity
  plan_prefixes(self, q, k, v, shared_options(options, self.shared_tables))
  lay_out_states(self, q.shape[1])
  self.kernels = ("prefix: %s; own keys: %s"):format(self.shared.kernels, self.own.kernels)
  self.workspace = 4 * self.memory.shape[1] + self.own.workspace
  return self
end

-- Running and updating

---@param self fi.Cascade
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options fi.RunOptions
---@return fi.Tensor out
---@return fi.Tensor lse
local function run(self, q, k, v, options)
  call.expect(type(options) == "table", "options", "a table", options)
  if not self.states then refuse("the cascade has been freed") end
  check_names(getmetatable(options) and flatten(options, "options") or options, RUN_OPTIONS)
  local shape = is_tensor(q) and q.shape
  if shape and #shape == 3 and shape[1] ~= self.rows then lay_out_states(self, shape[1]) end
  local own, shared, merge = self.states.own, self.states.shared, self.states.merge
  local out = options.out
  if out and is_tensor(out) and out.dtype ~= self.dtype then
    refuse("out is %s, but the cascade was planned for %s", out.dtype, self.dtype)
  end

  getmetatable(own).__index = options -- so that this run checks them all
  self.own:run(q, k, v, own)
  for name in pairs(LAYER_OPTIONS) do
    shared[name] = options[name]
  end
  self.shared:run(q, k, v, shared)

  if out == nil then
    out = fi.empty({ self.rows, self.heads, self.v_dim }, self.dtype, { device = q.device, stream = options.stream })
  end
  merge.out, merge.lse, merge.stream = out, options.lse, options.stream
  merge.lse_base, merge.pdl = self.lse_base, self.pdl ~= false and options.pdl
  return fi.merge_state(shared.out, shared.lse, own.out, own.lse, merge)
end

---@param self fi.Cascade
---@param given fi.CascadeTables
---@param options? table
local function update(self, given, options)
  if not self.states then refuse("the cascade has been freed") end
  local tables = flatten(given, "tables")
  if tables.params ~= nil then refuse("params go to fi.cascade or cascade:run") end
  check_names(tables, UPDATE_TABLES)
  local shared, pages = shared_tables(self, take(tables, "prefix"), tables)
  for_prefix(self.shared.update, self.shared, shared, options)
  local ok, problem = pcall(self.own.update, self.own, tables, options)
  if not ok then
    self.shared:update(self.shared_tables, options)
    refuse("%s", (tostring(problem):gsub("^plan:update: ", "")))
  end
  self.shared_tables, self.prefix_pages = shared, pages
end

---@param self fi.Cascade
local function free(self)
  if not self.states then return end
  free_states(self)
  self.own:free()
  self.shared:free()
  self.memory:free()
  self.states, self.prefix_pages = nil, nil
end

---Given `out` and `lse`, a run allocates no tensor.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options? fi.RunOptions
---@return fi.Tensor out
---@return fi.Tensor lse
function Cascade:run(q, k, v, options)
  return call.method(Cascade, "run", run, self, q, k, v, options == nil and NO_OPTIONS or options)
end

---Takes a new batch in place, so that graphs stay valid. If it fails, the cascade is as it was.
---@param tables fi.CascadeTables
---@param options? fi.StreamOptions
function Cascade:update(tables, options) return call.method(Cascade, "update", update, self, tables, options) end

function Cascade:free() return call.method(Cascade, "free", free, self) end

Cascade.__close = Cascade.free

---@return string
function Cascade:__tostring() return self.states and "cascade, " .. self.kernels or "cascade (freed)" end

---Plans attention over each request's prefix and then its own keys, both in `k` and `v`.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options fi.CascadeOptions
---@return fi.Cascade
local function cascade(q, k, v, options) return call.run("cascade", create, q, k, v, options) end

return cascade
