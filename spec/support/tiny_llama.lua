-- A tiny random Llama: as a Hugging Face folder, and as a forward pass in plain Lua that uses none of fi's ops.
local fi = require "fi"
local json = require "dkjson"
local merge = require("spec.support.common").merge

local tiny = {}

local HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB, LAYERS, THETA, EPS = 32, 48, 4, 2, 16, 40, 2, 100, 0.01

tiny.config = {
  model_type = "llama",
  hidden_size = HIDDEN,
  intermediate_size = INNER,
  num_attention_heads = HEADS,
  num_key_value_heads = KV_HEADS,
  head_dim = DIM,
  vocab_size = VOCAB,
  num_hidden_layers = LAYERS,
  rms_norm_eps = EPS,
  rope_theta = THETA,
}

-- Tensors by name, in bf16 as most checkpoints are.
function tiny.weights(with_biases)
  local weights, seed = {}, 0
  local function add(name, shape, mean, spread)
    seed = seed + 1
    weights[name] = (fi.randn(shape, { seed = seed, device = "cpu" }) * spread + mean):to "bf16"
  end
  local function linear(name, outputs, inputs)
    add(name .. "_proj.weight", { outputs, inputs }, 0, inputs ^ -0.5)
    if with_biases then add(name .. "_proj.bias", { outputs }, 0, 0.3) end
  end
  add("model.embed_tokens.weight", { VOCAB, HIDDEN }, 0, 0.3)
  add("lm_head.weight", { VOCAB, HIDDEN }, 0, 0.3)
  add("model.norm.weight", { HIDDEN }, 1, 0.2)
  for layer = 0, LAYERS - 1 do
    local prefix = ("model.layers.%d."):format(layer)
    add(prefix .. "input_layernorm.weight", { HIDDEN }, 1, 0.2)
    add(prefix .. "post_attention_layernorm.weight", { HIDDEN }, 1, 0.2)
    linear(prefix .. "self_attn.q", HEADS * DIM, HIDDEN)
    linear(prefix .. "self_attn.k", KV_HEADS * DIM, HIDDEN)
    linear(prefix .. "self_attn.v", KV_HEADS * DIM, HIDDEN)
    linear(prefix .. "self_attn.o", HIDDEN, HEADS * DIM)
    linear(prefix .. "mlp.gate", INNER, HIDDEN)
    linear(prefix .. "mlp.up", INNER, HIDDEN)
    linear(prefix .. "mlp.down", HIDDEN, INNER)
  end
  return weights
end

-- Fills a folder of spec.support.shell: two shards, and a tokenizer whose tokens are A to f, "AB" and "<s>".
function tiny.write(folder, weights, changes)
  folder:write("config.json", json.encode(merge(tiny.config, changes or {})))
  local shards, weight_map = { attention = {}, rest = {} }, {}
  for name, tensor in pairs(weights) do
    weight_map[name] = name:find "self_attn" and "attention" or "rest"
    shards[weight_map[name]][name] = tensor
  end
  for name, tensors in pairs(shards) do
    fi.save(folder.path .. "/" .. name, tensors)
  end
  folder:write("model.safetensors.index.json", json.encode { weight_map = weight_map })
  local vocab = { AB = VOCAB - 2 }
  for id = 0, VOCAB - 3 do
    vocab[string.char(("A"):byte() + id)] = id
  end
  local tokenizer = {
    model = { type = "BPE", vocab = vocab, merges = { "A B" } },
    added_tokens = { { id = VOCAB - 1, content = "<s>" } },
    pre_tokenizer = { type = "ByteLevel" },
    decoder = { type = "ByteLevel" },
  }
  folder:write("tokenizer.json", json.encode(tokenizer))
end

local function vector(size, element)
  local result = {}
  for i = 1, size do
    result[i] = element(i)
  end
  return result
end

local function sum(size, term)
  local total = 0
  for i = 1, size do
    total = total + term(i)
  end
  return total
end

local function dot(a, b)
  return sum(#a, function(i) return a[i] * b[i] end)
end

local function plus(a, b)
  return vector(#a, function(i) return a[i] + b[i] end)
end

local function rotate(x, position)
  return vector(#x, function(i)
    local channel = (i - 1) % DIM
    local angle = position * THETA ^ (-2 * (channel % (DIM // 2)) / DIM)
    return x[i] * math.cos(angle) + (channel < DIM // 2 and -x[i + DIM // 2] or x[i - DIM // 2]) * math.sin(angle)
  end)
end

local function attend(q, past)
  local out = {}
  for head = 0, HEADS - 1 do
    local at, kv_at = head * DIM, head // (HEADS // KV_HEADS) * DIM
    local shares = vector(#past, function(j)
      return math.exp(sum(DIM, function(i) return q[at + i] * past[j].k[kv_at + i] end) / math.sqrt(DIM))
    end)
    local total = sum(#past, function(j) return shares[j] end)
    for i = 1, DIM do
      out[at + i] = sum(#past, function(j) return shares[j] * past[j].v[kv_at + i] end) / total
    end
  end
  return out
end

-- The logits after each of `ids`. The options are `tied`, and `slowdown`, which divides the positions.
function tiny.forward(weights, ids, options)
  local values, pasts = {}, vector(LAYERS, function() return {} end)
  for name, tensor in pairs(weights) do
    values[name] = tensor:totable()
  end
  local function linear(name, x)
    local rows, bias = values[name .. ".weight"], values[name .. ".bias"]
    return vector(#rows, function(i) return dot(rows[i], x) + (bias and bias[i] or 0) end)
  end
  local function norm(name, x)
    local size = math.sqrt(dot(x, x) / #x + EPS)
    return vector(#x, function(i) return x[i] / size * values[name .. ".weight"][i] end)
  end
  return vector(#ids, function(token)
    local x, position = values["model.embed_tokens.weight"][ids[token] + 1], (token - 1) / (options.slowdown or 1)
    for layer, past in ipairs(pasts) do
      local prefix = ("model.layers.%d."):format(layer - 1)
      local function project(name, input) return linear(prefix .. name .. "_proj", input) end
      local y = norm(prefix .. "input_layernorm", x)
      past[token] = { k = rotate(project("self_attn.k", y), position), v = project("self_attn.v", y) }
      x = plus(x, project("self_attn.o", attend(rotate(project("self_attn.q", y), position), past)))
      y = norm(prefix .. "post_attention_layernorm", x)
      local gate, up = project("mlp.gate", y), project("mlp.up", y)
      x = plus(x, project("mlp.down", vector(INNER, function(i) return gate[i] / (1 + math.exp(-gate[i])) * up[i] end)))
    end
    return linear(options.tied and "model.embed_tokens" or "lm_head", norm("model.norm", x))
  end)
end

return tiny
