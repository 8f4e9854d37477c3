-- The example's model in the shape of Llama 3.2 1B, with weights that are drawn on the GPU and never stored.
local Model = require "llama.model"
local fi = require "fi"
local json = require "dkjson"

local VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, DIM = 128256, 2048, 8192, 16, 32, 8, 64

local CONFIG = {
  vocab_size = VOCAB,
  hidden_size = HIDDEN,
  intermediate_size = INNER,
  num_hidden_layers = LAYERS,
  num_attention_heads = HEADS,
  num_key_value_heads = KV_HEADS,
  head_dim = DIM,
  tie_word_embeddings = true,
  max_position_embeddings = 131072,
  rope_parameters = {
    rope_type = "llama3",
    rope_theta = 500000,
    factor = 32,
    low_freq_factor = 1,
    high_freq_factor = 4,
    original_max_position_embeddings = 8192,
  },
}

local LAYER = {
  input_layernorm = { HIDDEN },
  post_attention_layernorm = { HIDDEN },
  ["self_attn.q_proj"] = { HEADS * DIM, HIDDEN },
  ["self_attn.k_proj"] = { KV_HEADS * DIM, HIDDEN },
  ["self_attn.v_proj"] = { KV_HEADS * DIM, HIDDEN },
  ["self_attn.o_proj"] = { HIDDEN, HEADS * DIM },
  ["mlp.gate_proj"] = { INNER, HIDDEN },
  ["mlp.up_proj"] = { INNER, HIDDEN },
  ["mlp.down_proj"] = { HIDDEN, INNER },
}

---@return llama.Model
---@return integer bytes of its weights
return function()
  local tensors, bytes = {}, 0
  local function add(name, shape)
    local drawn <close> = fi.randn(shape, "bf16", { seed = bytes })
    tensors[("model.%s.weight"):format(name)] = drawn * (shape[2] and 0.02 or 1)
    bytes = bytes + 2 * shape[1] * (shape[2] or 1)
  end
  add("embed_tokens", { VOCAB, HIDDEN })
  add("norm", { HIDDEN })
  for layer = 0, LAYERS - 1 do
    for name, shape in pairs(LAYER) do
      add(("layers.%d.%s"):format(layer, name), shape)
    end
  end
  local pipe <close> = assert(io.popen "mktemp -d")
  local path = assert(pipe:read "l")
  assert(assert(io.open(path .. "/config.json", "w")):write(json.encode(CONFIG))):close()
  local model = Model.load(path, { tensors = tensors })
  assert(os.remove(path .. "/config.json") and os.remove(path))
  return model, bytes
end
