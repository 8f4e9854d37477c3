-- Hands the tensors of a checkpoint out to the layers, each once, and only in the shape that config.json implies.
local fi = require "fi"
local folder = require "llama.folder"

---@alias llama.Linear fun(x: fi.Tensor): fi.Tensor from [tokens, inputs] to [tokens, outputs]
---@alias llama.Norm fun(x: fi.Tensor, options?: { residual: fi.Tensor?, out: fi.Tensor? }): fi.Tensor
---@alias llama.Part { [1]: string, [2]: integer } a name, and its number of rows

---@class llama.Weights
---@field config llama.Config
---@field device fi.Device
---@field dtype fi.Dtype
---@field left table<string, fi.Tensor> those that no layer has taken yet
---@field root string that the language model's names start with
local Weights = {}
Weights.__index = Weights

local FLOATS = { bf16 = true, f16 = true, f32 = true, f64 = true }

---@param tensors table<string, fi.Tensor> by their names in the checkpoint
---@param config llama.Config
---@param device fi.Device
---@param dtype fi.Dtype
---@return llama.Weights
function Weights.new(tensors, config, device, dtype)
  local self = { config = config, device = device, dtype = dtype, left = tensors }
  for name, tensor in pairs(self.left) do
    for _, pattern in ipairs(config.family.unused) do
      if name:find(pattern) then
        tensor:free()
        self.left[name] = nil
      end
    end
    self.root = self.root or config.family.hybrid and name:match "^model%.language_model%."
  end
  self.root = self.root or "model."
  return setmetatable(self, Weights)
end

---@param prefix string
---@return boolean found whether a tensor that is left has such a name
function Weights:has_any(prefix)
  for name in pairs(self.left) do
    if name:sub(1, #prefix) == prefix then return true end
  end
  return false
end

---Moves tensors into one, end to end, so that a single product serves several projections.
---@param parts llama.Part[]
---@param sizes integer[] of the dimensions after the first
---@param dtype? fi.Dtype the model's by default
---@return fi.Tensor
function Weights:join(parts, sizes, dtype)
  local rows = 0
  for _, part in ipairs(parts) do
    local name, wanted = part[1], table.concat({ part[2], table.unpack(sizes) }, ", ")
    if not self.left[name] then folder.fail("the weights lack %s", name) end
    local shape = table.concat(self.left[name].shape, ", ")
    if shape ~= wanted then folder.fail("%s is [%s], but config.json implies [%s]", name, shape, wanted) end
    local stored = self.left[name].dtype
    if not FLOATS[stored] then folder.fail("%s is %s, but quantized weights are not supported", name, stored) end
    rows = rows + part[2]
  end
  local joined, first = fi.empty({ rows, table.unpack(sizes) }, dtype or self.dtype, { device = self.device }), 1
  for _, part in ipairs(parts) do
    local source <close> = self.left[part[1]]
    joined:narrow(1, first, part[2]):copy(source)
    first, self.left[part[1]] = first + part[2], nil
  end
  return joined
end

---@param name string
---@param shape integer[]
---@param dtype? fi.Dtype
---@return fi.Tensor
function Weights:take(name, shape, dtype) return self:join({ { name, shape[1] } }, { table.unpack(shape, 2) }, dtype) end

---@param prefix string of the projections' names
---@param inputs integer
---@param projections llama.Part[] whose outputs come side by side
---@param flag? string the key of config.json that says whether they have biases
---@return llama.Linear
function Weights:linear(prefix, inputs, projections, flag)
  local matrices, biases, biased = {}, {}, flag and self.config[flag]
  for i, projection in ipairs(projections) do
    local name = prefix .. projection[1]
    matrices[i], biases[i] = { name .. ".weight", projection[2] }, { name .. ".bias", projection[2] }
    if flag and self.left[name .. ".weight"] and biased ~= (self.left[name .. ".bias"] ~= nil) then
      folder.fail("config.json: %s is %s, but the weights %s %s.bias", flag, biased, biased and "lack" or "have", name)
    end
  end
  local matrix = self:join(matrices, { inputs })
  local options = { transpose_b = true, bias = biased and self:join(biases, {}) or nil }
  return function(x) return fi.matmul(x, matrix, options) end
end

---@param name string
---@param size integer
---@return llama.Norm
function Weights:norm(name, size)
  local weight, eps, gemma = self:take(name .. ".weight", { size }), self.config.eps, self.config.family.zero_centred
  return function(x, options)
    options = options or {}
    return fi.rmsnorm(x, weight, { eps = eps, gemma = gemma, residual = options.residual, out = options.out })
  end
end

---A tensor that is left over means that the model is not the one that was loaded.
function Weights:finish()
  local name = next(self.left)
  if name then
    folder.fail("the weights have %s, which this config.json's model_type and num_hidden_layers do not use", name)
  end
end

return Weights
