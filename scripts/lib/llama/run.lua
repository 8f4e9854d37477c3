-- fi's side of the Python checks: does the job in a JSON file, and prints its result as JSON.
--
-- usage: ./fi scripts/lib/llama/run.lua JOB
local here = arg[0]:match "(.*)/" or "."
package.path = ("%s/?.lua;%s/../../../examples/?.lua;%s"):format(here, here, package.path)

local Batch = require "llama.batch"
local Model = require "llama.model"
local Tokenizer = require "llama.tokenizer"
local fi = require "fi"
local folder = require "llama.folder"
local json = require "dkjson"
local time_decode = require "time_decode"

local job = folder.read_json(arg[1])
local tasks = {}

---Encodes each of `texts`, and decodes the result.
function tasks.tokenize()
  local tokenizer, results = Tokenizer.load(job.tokenizer), {}
  for i, text in ipairs(job.texts) do
    local ids = tokenizer:encode(text)
    results[i] = { ids = ids, bytes = { tokenizer:decode(ids):byte(1, -1) } }
  end
  return results
end

---The names that the example knows, for each kind of file.
function tasks.keys()
  local names = {}
  for kind, known in pairs(require "llama.keys") do
    names[kind] = {}
    for name in pairs(known) do
      table.insert(names[kind], name)
    end
  end
  return names
end

---Continues `texts` greedily with each of `folders`, and gives the ids or the error.
function tasks.generate()
  local function generate(path)
    local tokenizer, prompts = Tokenizer.load(path .. "/tokenizer.json"), {}
    for i, text in ipairs(job.texts) do
      prompts[i] = tokenizer:encode(text)
    end
    return { prompts = prompts, texts = Batch.new(Model.load(path), prompts, { tokens = job.tokens }):generate() }
  end
  local results = {}
  for i, path in ipairs(job.folders) do
    local ok, result = pcall(generate, path)
    results[i] = ok and result or { error = result }
  end
  return results
end

---Saves to `out` the logits of every token of `prompts`, and those that each of `tokens` ids is drawn from. With
---`forced`, a list of ids for each step, decode goes on from those and not from its own.
---@param model llama.Model
---@return integer[][] ids for each step
local function save_logits(model)
  local batch = Batch.new(model, job.prompts, { tokens = job.tokens, chunk = job.chunk })
  local tensors, ids, chunks = {}, {}, 0
  batch:prefill(function(states)
    chunks = chunks + 1
    tensors[("prefill.%05d"):format(chunks)] = model:logits(states)
  end)
  for step = 1, job.tokens do
    fi.on(batch.stream, function()
      tensors[("decode.%05d"):format(step)], ids[step] = batch.logits:clone(), batch.ids:totable()
      if job.forced then batch.ids:copy(fi.tensor(job.forced[step], "i32", { device = "cpu" })) end
    end)
    if step < job.tokens then batch:decode() end
  end
  fi.save(job.out, tensors)
  return ids
end

function tasks.logits() return save_logits(Model.load(job.folder, { dtype = job.dtype })) end

---Times each of `batches` in each of `rounds`.
function tasks.time()
  local model, results = Model.load(job.folder, { dtype = job.dtype }), {}
  for i, prompts in ipairs(job.batches) do
    results[i] = {}
    for round = 1, job.rounds do
      results[i][round] = time_decode(model, prompts, job.skipped, job.timed)
    end
  end
  return results
end

print(json.encode(tasks[job.task]()))
