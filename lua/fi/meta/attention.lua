---@meta
-- Attention, its plans and cascades, and the LSE ops.
-- luacheck: no unused (declarations have no bodies)

---@alias fi.Scale number|number[]|number[][]|fi.Tensor f32 [1], [Hkv] or [batch, Hkv]
---@alias fi.KvFormat "fp4"|"deepseek-v3.2"|"deepseek-v4"|"deepseek-v4.1"|"deepseek-v4.1-fp4"
---@alias fi.LseBase "e"|"2"|2
---@alias fi.Params table<string, number|boolean|table|fi.Tensor> by the names that score_mod and mask_mod use

---@class fi
local fi = {}

-- Options

---@class fi.Results
---@field out? fi.Tensor written in place, and returned
---@field lse? fi.Tensor written in place, and returned

---@class fi.LseOptions: fi.LaunchOptions, fi.Results
---@field lse_base? fi.LseBase for a merge, that of its inputs; else 2

---Where each request's queries and keys are.
---@class fi.Tables
---@field qo_indptr? fi.Indices [batch + 1], in rows of q; without it each request has one query
---@field kv_indptr? fi.Indices [batch + 1], in tokens or, if KV is paged, in entries of kv_indices
---@field kv_indices? fi.Indices page ids
---@field kv_last_page_len? fi.Indices [batch], from 1 to the page size
---@field block_table? integer[][]|fi.Tensor [batch, width] page ids
---@field kv_lens? fi.Indices [batch], with block_table, or the keys in use of each ragged stretch
---@field mask? (boolean|integer)[]|(boolean|integer)[][]|fi.Tensor each request's [Lq, Lk] in turn or, but for an update, one that broadcasts like bias; true is visible
---@field q_start? integer|fi.Indices the position of each request's first query; by default Lk - Lq
---@field kv_start? integer|fi.Indices that of its first key; by default 0
---@field kv_step? integer from one key's position to the next; 1. An update may only repeat the planned one.
---@field kv_skip? integer|fi.Indices first keys that are left out, and count neither in Lk nor in positions

---What may differ from one run of a plan to the next.
---@class fi.Layer: fi.LaunchOptions
---@field scale? number 1 / sqrt(D)
---@field q_scale? fi.Scale 1
---@field k_scale? fi.Scale 1
---@field v_scale? fi.Scale 1
---@field q_rope? fi.Tensor [tokens, Hq, Dr], whose dot product with k_rope is added to that of q and k
---@field k_rope? fi.Tensor shaped like k, but ending in Dr
---@field k_block_scales? fi.Tensor shaped like k, but ending in D / b: each multiplies b channels
---@field v_block_scales? fi.Tensor likewise for v
---@field sinks? number[]|fi.Tensor [Hq], of any float dtype
---@field alibi_slopes? number[]|fi.Tensor f32 [Hq]
---@field bias? number[]|number[][]|fi.Tensor added to the scores; it broadcasts to [batch, Hq, Lq, Lk], and -inf hides a key
---@field indices? integer[][]|integer[][][]|fi.Tensor i32 [tokens, n] or [tokens, Hkv, n]: the only keys of its request that a query sees
---@field params? fi.Params a run takes only those that mask_mod does not use

---Overrides of the planner.
---@class fi.Config
---@field family? "mma"|"wgmma"
---@field splits? integer pieces that each KV range is cut into
---@field tile_q? integer query rows in a tile
---@field tile_kv? integer keys in a tile
---@field stages? integer KV tiles that shared memory holds for each team
---@field teams? integer groups of warps in a block, each on KV tiles of its own
---@field heads? integer KV heads that a block takes at once
---@field blocks? integer for each SM

---The largest batch that a plan takes. The defaults are what its first tables need.
---@class fi.Capacity
---@field requests? integer
---@field q_tokens? integer in the whole batch
---@field q_len? integer of one request
---@field kv_len? integer of one request
---@field kv_tokens? integer in the whole batch
---@field mask_entries? integer of a flat mask

---@class fi.Problem: fi.Tables, fi.Layer
---@field causal? boolean aligned bottom-right
---@field window_left? integer negative is off
---@field window_right? integer negative is off
---@field attention_chunk? integer a query sees only the keys in its own chunk of this many positions
---@field index_block? integer the consecutive keys that an entry of indices names; 1
---@field soft_cap? number 0 is off
---@field score_mod? string a CUDA expression that gives the new score
---@field mask_mod? string a CUDA expression that is true where a key is visible
---@field layout? "NHD"|"HND" of a page
---@field kv_format? fi.KvFormat
---@field lse_base? fi.LseBase 2
---@field out_dtype? fi.Dtype q's, or "f32"
---@field qk_accum? "f32"|"f16"
---@field batch_invariant? boolean a row's bits depend on no other request, later token or chunking
---@field sms? integer the most SMs to use
---@field config? fi.Config
---@field capacity? fi.Capacity

---@class fi.AttentionOptions: fi.Problem, fi.Results

---@class fi.PlanOptions: fi.Problem
---@field device_updates? boolean the plan will take updates with on_device
---@field workspace? fi.Tensor dense memory, of fi.workspace_size() bytes or more, that the plan borrows

---@class fi.Update: fi.Tables
---@field params? fi.Params new values for some or all

---@class fi.UpdateOptions: fi.StreamOptions
---@field on_device? boolean the tables are tensors on the plan's device, read when the stream gets to them

---@class fi.RunOptions: fi.Layer, fi.Results
---@field mask? (boolean|integer)[]|(boolean|integer)[][]|fi.Tensor in place of the planned one; it broadcasts like bias

-- Attention

---@class fi.FullCapacity: fi.Capacity
---@field requests integer
---@field q_tokens integer
---@field q_len integer
---@field kv_len integer

---@class fi.Plan
---@field workspace integer bytes
---@field capacity fi.FullCapacity
---@field kernels string what the planner chose, in words
local Plan = {}

---Plans and runs in one call.
---
---    local q, k = fi.randn({ 4, 8, 64 }, "bf16"), fi.randn({ 99, 2, 64 }, "bf16")
---    local v = fi.randn({ 99, 2, 64 }, "bf16")
---    local out, lse = fi.attention(q, k, v, { causal = true })
---@param q fi.Tensor [tokens, Hq, D]
---@param k fi.Tensor [tokens, Hkv, D] or [pages, page, Hkv, D]
---@param v fi.Tensor? as k, with Dv for D; nil in a packed kv_format
---@param options? fi.AttentionOptions
---@return fi.Tensor out [tokens, Hq, Dv]
---@return fi.Tensor lse f32 [tokens, Hq]
function fi.attention(q, k, v, options) end

---Reads shapes, dtypes and tables, but not the values of q, k and v.
---
---    local q, k = fi.randn({ 4, 8, 64 }, "bf16"), fi.randn({ 99, 2, 64 }, "bf16")
---    local plan = fi.plan(q, k, k, { causal = true })
---    local out, lse = plan:run(q, k, k)
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor? nil in a packed kv_format
---@param options? fi.PlanOptions
---@return fi.Plan
function fi.plan(q, k, v, options) end

---The workspace that fi.plan needs for these arguments. It compiles nothing.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor? nil in a packed kv_format
---@param options? fi.PlanOptions
---@return integer bytes
function fi.workspace_size(q, k, v, options) end

---Attention for one layer, with the plan's tables.
---
---    local q, k = fi.randn({ 4, 8, 64 }, "bf16"), fi.randn({ 99, 2, 64 }, "bf16")
---    local plan = fi.plan(q, k, k, { causal = true })
---    local out, lse = plan:run(q, k, k)
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor? nil in a packed kv_format
---@param options? fi.RunOptions
---@return fi.Tensor out
---@return fi.Tensor lse
function Plan:run(q, k, v, options) end

---Takes new lengths and pages in place, so that graphs stay valid.
---
---    local q, k = fi.randn({ 2, 8, 64 }, "bf16"), fi.randn({ 99, 2, 64 }, "bf16")
---    local plan = fi.plan(q, k, k, { kv_indptr = { 0, 4, 8 }, capacity = { kv_len = 64 } })
---    plan:update { kv_indptr = { 0, 64, 99 } }
---@param tables fi.Update
---@param options? fi.UpdateOptions
function Plan:update(tables, options) end

---Waits for the plan's updates on the device, and raises the cause if the last one had bad tables.
---@param options? fi.StreamOptions
function Plan:check(options) end

function Plan:free() end

-- Cascades

---The shared keys, in any KV form, with one entry for each group of consecutive requests.
---@class fi.Prefixes: fi.Tables
---@field requests? fi.Indices how many share each prefix; with one prefix, the default is all

---@class fi.CascadeTables: fi.Tables
---@field prefix fi.Prefixes

---@class fi.CascadeCapacity: fi.Capacity
---@field prefixes? integer
---@field prefix_len? integer keys in one prefix; kv_len and kv_tokens count only the requests' own

---@class fi.CascadeOptions: fi.Problem, fi.CascadeTables
---@field capacity? fi.CascadeCapacity

---@class fi.Cascade
---@field workspace integer bytes
---@field kernels string what the planner chose, in words
local Cascade = {}

---Plans attention over each request's prefix and then its own keys, both in `k` and `v`.
---
---    local q, k = fi.randn({ 2, 8, 64 }, "bf16"), fi.randn({ 40, 2, 64 }, "bf16")
---    local cascade = fi.cascade(q, k, k, { prefix = { kv_indptr = { 0, 32 } }, kv_indptr = { 32, 35, 40 } })
---    local out, lse = cascade:run(q, k, k)
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options fi.CascadeOptions
---@return fi.Cascade
function fi.cascade(q, k, v, options) end

---Attention for one layer. Given `out` and `lse`, it allocates no tensor.
---@param q fi.Tensor
---@param k fi.Tensor
---@param v fi.Tensor
---@param options? fi.RunOptions
---@return fi.Tensor out
---@return fi.Tensor lse
function Cascade:run(q, k, v, options) end

---Takes a new batch in place, so that graphs stay valid. If it fails, the cascade is as it was.
---@param tables fi.CascadeTables
---@param options? fi.StreamOptions
function Cascade:update(tables, options) end

function Cascade:free() end

-- LSE ops

---Attention over the keys of both states.
---
---    local v, s = fi.randn({ 1, 8, 64 }, "f16"), fi.randn { 1, 8 }
---    local merged, lse = fi.merge_state(v, s, v:clone(), s:clone())
---@param v_a fi.Tensor [n, heads, d]
---@param s_a fi.Tensor f32 [n, heads]
---@param v_b fi.Tensor
---@param s_b fi.Tensor
---@param options? fi.LseOptions
---@return fi.Tensor v
---@return fi.Tensor s
function fi.merge_state(v_a, s_a, v_b, s_b, options) end

---Attention over the keys of all the states.
---
---    local v, s = fi.merge_states(fi.randn({ 1, 4, 8, 64 }, "f16"), fi.randn { 1, 4, 8 })
---@param v fi.Tensor [n, states, heads, d]
---@param s fi.Tensor f32 [n, states, heads]
---@param options? fi.LseOptions
---@return fi.Tensor v
---@return fi.Tensor s
function fi.merge_states(v, s, options) end

---The LSE of a softmax's running maximum and sum.
---
---    print(fi.lse_from_md(fi.tensor { { 0, 8 }, { 1, 1 } }))
---@param md fi.Tensor f32 [..., 2] of (max, sum)
---@param options? fi.LseOptions
---@return fi.Tensor lse f32 [...]
function fi.lse_from_md(md, options) end
