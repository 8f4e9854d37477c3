-- A decoder: the embedding, a stack of layers and the head. One pass takes any ragged batch of new tokens.
local Attention = require "llama.attention"
local DeltaNet = require "llama.delta_net"
local Mlp = require "llama.mlp"
local Weights = require "llama.weights"
local fi = require "fi"
local folder = require "llama.folder"
local read_config = require "llama.config"

---The new tokens of some requests, end to end. A graph that has captured a step replays what its tensors then hold.
---@class llama.Step
---@field ids fi.Tensor [tokens]
---@field positions fi.Tensor [tokens]
---@field slots fi.Tensor [tokens], where each token's key and value go
---@field plan fi.Plan for the page tables after that
---@field requests llama.Requests

---The tables of fi.delta_rule and fi.causal_conv.
---@class llama.Requests
---@field state_indices fi.Tensor [requests], the slot of each one's state, or -1 for padding
---@field qo_indptr fi.Tensor? [requests + 1]; without it each has one token
---@field has_state fi.Tensor? bool [requests], false where a text starts

---@alias llama.Room { pages: integer, page_size: integer, requests: integer, dtype: fi.Dtype, device: fi.Device }
---@alias llama.Cache table[] what each layer's mixer keeps of earlier tokens

---The part of a layer that looks at earlier tokens.
---@class llama.Mixer
---@field name string in the checkpoint
---@field new_cache fun(self: llama.Mixer, room: llama.Room): table
---@field copy_state? fun(states: table, from: integer, to: integer) if it keeps a state for each request
---@field forward fun(self: llama.Mixer, x: fi.Tensor, cache: table, step: llama.Step): fi.Tensor

local MIXERS = { full_attention = Attention, linear_attention = DeltaNet }

---@class llama.Model
---@field config llama.Config
---@field device fi.Device
---@field dtype fi.Dtype
---@field embedding fi.Tensor [vocab, hidden]
---@field layers { mixer_norm: llama.Norm, mixer: llama.Mixer, mlp_norm: llama.Norm, mlp: llama.Mlp }[]
---@field norm llama.Norm
---@field head fi.Tensor [vocab, hidden]
local Model = {}
Model.__index = Model

---@class llama.LoadOptions
---@field device? fi.Device
---@field dtype? fi.Dtype f32 on the CPU and bf16 on a GPU by default
---@field tensors? table<string, fi.Tensor> in place of the folder's weights; they are used up

---@param path string a Hugging Face folder
---@param options? llama.LoadOptions
---@return llama.Model
function Model.load(path, options)
  local config, device = read_config(path), options and options.device or fi.device()
  local dtype = options and options.dtype or device == "cpu" and "f32" or "bf16"
  local self = setmetatable({ config = config, device = device, dtype = dtype, layers = {} }, Model)
  local weights = Weights.new(options and options.tensors or fi.load(path, { device = device }), config, device, dtype)

  -- As in transformers, tying only stands in for the one of the two that is not stored.
  local embedding, head, shape =
    weights.root .. "embed_tokens.weight", "lm_head.weight", { config.vocab, config.hidden }
  if config.tied and not (weights.left[embedding] and weights.left[head]) then
    self.embedding = weights:take(weights.left[head] and head or embedding, shape)
    self.head = self.embedding
  else
    self.embedding, self.head = weights:take(embedding, shape), weights:take(head, shape)
  end
  self.norm = weights:norm(weights.root .. "norm", config.hidden)

  for i, kind in ipairs(config.layers) do
    local prefix, mixer = ("%slayers.%d."):format(weights.root, i - 1), MIXERS[kind]
    if not weights:has_any(prefix) then
      folder.fail("config.json: num_hidden_layers is %d, but the weights lack %s*", #config.layers, prefix)
    elseif not weights:has_any(prefix .. mixer.name) then
      local cause = config.family.hybrid and "layer_types or full_attention_interval" or "model_type"
      folder.fail("config.json: %s implies %s%s, which the weights lack", cause, prefix, mixer.name)
    end
    self.layers[i] = {
      mixer_norm = weights:norm(prefix .. "input_layernorm", config.hidden),
      mixer = mixer.load(weights, prefix .. mixer.name .. "."),
      mlp_norm = weights:norm(prefix .. "post_attention_layernorm", config.hidden),
      mlp = Mlp.load(weights, prefix .. "mlp."),
    }
  end
  weights:finish()
  return self
end

---@param pool fi.PagePool
---@param requests integer the most that have a state at once
---@return llama.Cache
function Model:new_cache(pool, requests)
  local room =
    { pages = pool.pages, page_size = pool.page_size, requests = requests, dtype = self.dtype, device = self.device }
  local cache = {}
  for i, layer in ipairs(self.layers) do
    cache[i] = layer.mixer:new_cache(room)
  end
  return cache
end

---Copies all that the layers keep for a request outside its pages.
---@param cache llama.Cache
---@param from integer a slot, from 0
---@param to integer
function Model:copy_state(cache, from, to)
  for i, layer in ipairs(self.layers) do
    if layer.mixer.copy_state then layer.mixer.copy_state(cache[i], from, to) end
  end
end

---@param number integer for messages
---@param prompt integer[]
---@param most integer tokens that may be added to it
function Model:check_prompt(number, prompt, most)
  local vocab, window = self.config.vocab, self.config.window
  if #prompt == 0 then folder.fail("prompt %d has no tokens", number) end
  for _, id in ipairs(prompt) do
    if id < 0 or id >= vocab then
      folder.fail("prompt %d has the id %d, but the model has %d tokens", number, id, vocab)
    end
  end
  -- Past the window transformers' Llama sees all keys in prefill, and only the last ones in decode.
  if window and #prompt + most - 1 > window then
    folder.fail("config.json: sliding_window is %d, but a text may need %d keys", window, #prompt + most - 1)
  end
end

---@param cache llama.Cache
---@param tokens integer
---@param options table those of fi.plan
---@return fi.Plan plan for all attention layers
function Model:plan(cache, tokens, options)
  local i = self.config.first_attention
  return Attention.plan(self.layers[i].mixer --[[@as llama.Attention]], cache[i], tokens, options)
end

---Each block's output is added to the residual by the norm that follows it, which saves a launch.
---@param cache llama.Cache
---@param step llama.Step
---@return fi.Tensor states [tokens, hidden], after the last norm
function Model:forward(cache, step)
  local adding = { residual = fi.gather(self.embedding, step.ids) }
  local x = self.layers[1].mixer_norm(adding.residual)
  for i, layer in ipairs(self.layers) do
    local following = self.layers[i + 1] and self.layers[i + 1].mixer_norm or self.norm
    x = layer.mlp_norm(layer.mixer:forward(x, cache[i], step), adding)
    x = following(layer.mlp:forward(x), adding)
  end
  return x
end

---@param states fi.Tensor [rows, hidden]
---@param out? fi.Tensor
---@return fi.Tensor logits f32 [rows, vocab]
function Model:logits(states, out)
  return fi.matmul(states, self.head, { transpose_b = true, out_dtype = "f32", out = out })
end

return Model
