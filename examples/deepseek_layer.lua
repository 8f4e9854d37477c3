-- One attention layer of DeepSeek V3.2, scaled down. A prompt goes in at once, and then each token replays one graph:
-- append, index scores, top-k and attention to the chosen latents.
--
-- usage: fi deepseek_layer.lua [IN.safetensors OUT.safetensors]
-- IN has the layer's weights under transformers' names, and its input as `x`. Without it they are random.
local fi = require "fi"

local HIDDEN, HEADS, Q_RANK, LATENT, NOPE, ROPE, V_DIM = 256, 16, 128, 512, 32, 64, 32
local INDEX_HEADS, INDEX_DIM, TOP, PAGE, STEPS = 16, 128, 32, 64, 8
local YARN =
  { rope_type = "yarn", factor = 40, original_max_position_embeddings = 4096, mscale = 1, mscale_all_dim = 1 }
local SCALE = (1 + 0.1 * math.log(YARN.factor)) ^ 2 / math.sqrt(NOPE + ROPE)

local w = arg[1] and fi.load(arg[1]) or { x = fi.randn({ 120, HIDDEN }, "f16") }

local function weight(name, ...)
  local shape = { ... }
  w[name] = w[name] or fi.randn(shape, "f16") / math.sqrt(shape[2] or 1)
  return w[name]
end

local function times_transposed(x, matrix, out) return fi.matmul(x, matrix, { transpose_b = true, out = out }) end

local function linear(x, name, size) return times_transposed(x, weight(name .. ".weight", size, x.shape[2])) end

local function norm(x, name, out) return fi.rmsnorm(x, weight(name .. ".weight", x.shape[2]), { out = out }) end

local length = w.x.shape[1]
local pages = (length + PAGE - 1) // PAGE
local latents, index_keys =
  fi.zeros({ pages, PAGE, 1, LATENT + ROPE }, "f16"), fi.zeros({ pages, PAGE, 1, INDEX_DIM }, "f16")
local values = latents:narrow(4, 1, LATENT)

-- The tables live on the device, where each op of a step reads them.
local page_ids = {}
for i = 1, pages do
  page_ids[i] = pages - i
end
local block_table, qo_indptr, kv_lens = fi.tensor({ page_ids }, "i32"), fi.zeros({ 2 }, "i32"), fi.zeros({ 1 }, "i32")

local function with_tables(options)
  options.block_table, options.qo_indptr, options.kv_lens = block_table, qo_indptr, kv_lens
  return options
end

-- The model scales the scores by a positive constant, which changes no choice.
local function choose_keys(x, q_latent)
  local tokens = x.shape[1]
  local q = linear(q_latent, "indexer.wq_b", INDEX_HEADS * INDEX_DIM):view { tokens, INDEX_HEADS, INDEX_DIM }
  local k = linear(x, "indexer.wk", INDEX_DIM)
  k = norm(k - k:sum(2):view { tokens, 1 } / INDEX_DIM, "indexer.k_norm") + weight("indexer.k_norm.bias", INDEX_DIM)
  local rope = { q = q, rotary_dim = ROPE, scaling = YARN }
  fi.append_kv(k:to("f16"):view { tokens, 1, INDEX_DIM }, nil, index_keys, nil, with_tables { rope = rope })
  local options = with_tables { causal = true, out = fi.empty { tokens, pages * PAGE } }
  local _, ids = fi.topk(fi.index_scores(q, index_keys, linear(x, "indexer.weights_proj", INDEX_HEADS), options), TOP)
  return ids
end

-- Each head's key matrix is absorbed into its query, and its value matrix applied after attention.
local function step(x, plan)
  local tokens = x.shape[1]
  local up = weight("kv_b_proj.weight", HEADS * (NOPE + V_DIM), LATENT):view { HEADS, NOPE + V_DIM, LATENT }
  local q_latent = norm(linear(x, "q_a_proj", Q_RANK), "q_a_layernorm")
  local heads = linear(q_latent, "q_b_proj", HEADS * (NOPE + ROPE)):view { tokens, HEADS, NOPE + ROPE }
  local q, out = fi.empty({ tokens, HEADS, LATENT + ROPE }, "f16"), fi.empty({ tokens, HEADS, V_DIM }, "f16")
  q:narrow(3, LATENT + 1, ROPE):copy(heads:narrow(3, NOPE + 1, ROPE))
  for h = 1, HEADS do
    local absorbed = q:select(2, h):narrow(2, 1, LATENT)
    fi.matmul(heads:select(2, h):narrow(2, 1, NOPE), up:select(1, h):narrow(1, 1, NOPE), { out = absorbed })
  end

  local k = linear(x, "kv_a_proj_with_mqa", LATENT + ROPE)
  norm(k:narrow(2, 1, LATENT), "kv_a_layernorm", k:narrow(2, 1, LATENT))
  local rope = { q = q, rotary_dim = ROPE, trailing = true, interleaved = true, scaling = YARN }
  fi.append_kv(k:view { tokens, 1, LATENT + ROPE }, nil, latents, nil, with_tables { rope = rope })

  local ids = choose_keys(x, q_latent)
  plan:update(with_tables {}, { on_device = true })
  local attended = plan:run(q, latents, values, { indices = ids })
  for h = 1, HEADS do
    times_transposed(attended:select(2, h), up:select(1, h):narrow(1, NOPE + 1, V_DIM), out:select(2, h))
  end
  return linear(out:view { tokens, -1 }, "o_proj", HIDDEN), ids
end

local function plan_for(tokens)
  qo_indptr:copy(fi.tensor({ 0, tokens }, "i32"))
  local options = { scale = SCALE, indices = fi.zeros({ tokens, TOP }, "i32"), device_updates = true }
  options.capacity = { kv_len = length }
  return fi.plan(fi.empty({ tokens, HEADS, LATENT + ROPE }, "f16"), latents, values, with_tables(options))
end

local results = { out = fi.empty({ length, HIDDEN }, "f16"), ids = fi.empty({ length, TOP }, "i32") }

local function keep(first, out, ids)
  results.out:narrow(1, first, out.shape[1]):copy(out)
  results.ids:narrow(1, first, ids.shape[1]):copy(ids)
end

local prompt = length - STEPS
kv_lens:fill(prompt)
keep(1, step(w.x:narrow(1, 1, prompt), plan_for(prompt)))

local x, plan = fi.empty({ 1, HIDDEN }, "f16"), plan_for(1)
local graph, out, ids = fi.capture(function() return step(x, plan) end)
for position = prompt + 1, length do
  x:copy(w.x:narrow(1, position, 1))
  kv_lens:fill(position)
  graph:replay()
  keep(position, out, ids)
end

assert(fi.allclose(out, (step(x, plan)), { rtol = 0, atol = 0 }))
print(("%d replays on %s: the last matches a step outside the graph"):format(STEPS, fi.device()))
if arg[2] then fi.save(arg[2], results) end
