-- Generates for a fixed batch of prompts: prefill in chunks, then a graph's replay for each token. For
-- requests that come and go, see engine.lua.
--
-- The GPU never waits for the host. A step's ids stay on the device, where the next step reads them, and its pages and
-- positions do not depend on them. So the host queues step n + 1 first, and only then fetches the ids of step n.
-- Steps take turns on two lanes, so that one's tables are uploaded, and its ids fetched, while the other runs.
local Penalties = require "llama.penalties"
local fi = require "fi"
local folder = require "llama.folder"

---@class llama.BatchOptions
---@field tokens integer the most to generate for each prompt
---@field chunk? integer the most prompt tokens in one pass
---@field page_size? integer
---@field sampling? table options of fi.sample; greedy by default
---@field stops? table<integer, boolean> ids that end a text; the model's by default

---@class llama.Lane
---@field stream fi.Stream
---@field ids fi.Tensor [rows], which its steps draw
---@field inputs fi.Tensor [3, rows], a step's slots, positions and slots of states
---@field plan fi.Plan?
---@field graph fi.Graph?

---@class llama.Batch
---@field model llama.Model
---@field prompts integer[][]
---@field options llama.BatchOptions
---@field pool fi.PagePool
---@field cache llama.Cache in which a text's state has the slot of its row, counted from 0
---@field sequences fi.Sequence[] that of a finished text is empty
---@field penalties llama.Penalties
---@field drawn integer tokens of each text so far
---@field stage fi.Tensor [1], of the bans
---@field texts fi.Tensor? [rows, longest], for a repetition penalty: a prompt from the start, its output from the end
---@field longest integer tokens that a sequence may come to
---@field stream fi.Stream of the latest step
---@field ids fi.Tensor [rows], the latest tokens
---@field logits fi.Tensor [rows, vocab], which they were drawn from: with the bans, and before the penalty
---@field lanes llama.Lane[] the one for the next step is first
local Batch = {}
Batch.__index = Batch

---@param model llama.Model
---@param prompts integer[][] token ids
---@param options llama.BatchOptions
---@return llama.Batch
function Batch.new(model, prompts, options)
  local self = setmetatable({ model = model, prompts = prompts, options = options, sequences = {}, longest = 0 }, Batch)
  local page_size, pages, on = options.page_size or 16, 0, { device = model.device }
  for row, prompt in ipairs(prompts) do
    model:check_prompt(row, prompt, options.tokens)
    pages = pages + (#prompt + options.tokens + page_size - 1) // page_size
    self.longest = math.max(self.longest, #prompt + options.tokens)
  end
  self.penalties, self.drawn, self.stage = Penalties.new(model), 0, fi.empty({ 1 }, "i32", on)
  if self.penalties.repeats then
    self.texts = fi.full({ #prompts, self.longest }, -1, "i32", on)
    for row, prompt in ipairs(prompts) do
      self.texts:select(1, row):narrow(1, 1, #prompt):copy(fi.tensor(prompt, "i32", { device = "cpu" }))
    end
  end
  self.pool = fi.pages { pages = pages, page_size = page_size }
  self.cache = model:new_cache(self.pool, #prompts)
  for row = 1, #prompts do
    self.sequences[row] = self.pool:sequence()
  end
  self.lanes = {}
  for i = 1, 2 do
    local ids, inputs = fi.empty({ #prompts }, "i32", on), fi.empty({ 3, #prompts }, "i32", on)
    self.lanes[i] = { stream = fi.stream(on), ids = ids, inputs = inputs }
  end
  self.stream, self.ids = fi.current_stream(model.device), self.lanes[2].ids
  self.logits = fi.empty({ #prompts, model.config.vocab }, "f32", on)
  return self
end

---Readies the penalties for the next draw. The host calls it, outside the graph.
function Batch:advance_penalties()
  if self.penalties.bans then self.stage:fill(self.penalties:stage(self.drawn)) end
  if self.texts and self.drawn > 0 then self.texts:select(2, self.longest + 1 - self.drawn):copy(self.ids) end
  self.drawn = self.drawn + 1
end

---@param states fi.Tensor [rows, hidden]
---@param positions fi.Tensor [rows]; as offsets, they make each step draw anew
function Batch:draw(states, positions)
  local options = setmetatable({ out = self.ids, offset = positions }, {
    __index = self.options.sampling or { temperature = 0 },
  })
  self.penalties:draw(self.model:logits(states, self.logits), self.stage, self.texts, options)
end

-- Prefill

---The next tokens of the prompts, from that of `row` on, up to a chunk of them.
---@param row integer
---@return integer[] ids
---@return fi.Sequence[] sequences
---@return integer[] counts
function Batch:next_chunk(row)
  local ids, sequences, counts, chunk = {}, {}, {}, self.options.chunk or 1024
  while self.prompts[row] and #ids < chunk do
    local prompt, done = self.prompts[row], self.sequences[row].length
    local count = math.min(#prompt - done, chunk - #ids)
    table.move(prompt, done + 1, done + count, #ids + 1, ids)
    table.insert(sequences, self.sequences[row])
    table.insert(counts, count)
    row = row + 1
  end
  return ids, sequences, counts
end

---Fills the cache from the prompts, and draws the first token of each.
---@param observe? fun(states: fi.Tensor) sees the final states of each chunk's tokens
function Batch:prefill(observe)
  local model, row, last_positions = self.model, 1, {}
  local function upload(values, dtype) return fi.tensor(values, dtype or "i32", { device = model.device }) end
  local last_states = fi.empty({ #self.prompts, model.config.hidden }, model.dtype, { device = model.device })
  while self.prompts[row] do
    local ids, sequences, counts = self:next_chunk(row)
    local state_indices, has_state = {}, {}
    for i, sequence in ipairs(sequences) do
      state_indices[i], has_state[i] = row + i - 2, sequence.length > 0
    end
    local growth = self.pool:grow(sequences, counts)
    local options = self.pool:tables(sequences, { q_lens = counts }) --[[@as table]]
    options.causal = true
    local plan <close> = model:plan(self.cache, #ids, options)
    local step = { ids = upload(ids), positions = upload(growth.positions), slots = upload(growth.slots), plan = plan }
    step.requests = {
      qo_indptr = upload(options.qo_indptr),
      state_indices = upload(state_indices),
      has_state = upload(has_state, "bool"),
    }
    local states = model:forward(self.cache, step)
    if observe then observe(states) end
    for i, sequence in ipairs(sequences) do
      if sequence.length == #self.prompts[row] then
        last_states:select(1, row):copy(states:select(1, options.qo_indptr[i + 1]))
        last_positions[row], row = sequence.length - 1, row + 1
      end
    end
  end
  self:advance_penalties()
  self:draw(last_states, upload(last_positions))
end

-- Decode

---Gives each unfinished sequence one more token. A finished one keeps its row, with no slots and no keys.
---@param inputs fi.Tensor of a lane
---@return fi.Tables
function Batch:advance(inputs)
  local counts, slots, positions, state_indices, grown = {}, {}, {}, {}, 0
  for row, sequence in ipairs(self.sequences) do
    counts[row], positions[row] = math.min(sequence.length, 1), sequence.length
  end
  local growth = self.pool:grow(self.sequences, counts)
  for row, count in ipairs(counts) do
    grown = grown + count
    slots[row] = count > 0 and growth.slots[grown] or -1
    state_indices[row] = count > 0 and row - 1 or -1
  end
  inputs:copy(fi.tensor({ slots, positions, state_indices }, "i32", { device = "cpu" }))
  return self.pool:tables(self.sequences)
end

---@param lane llama.Lane whose stream is current
function Batch:decode_on(lane)
  local tables = self:advance(lane.inputs) --[[@as table]]
  if lane.plan then
    lane.plan:update(tables)
  else
    tables.capacity = { kv_len = self.longest }
    lane.plan = self.model:plan(self.cache, #self.sequences, tables)
  end
  lane.stream:wait(self.stream)
  self:advance_penalties()
  local latest = self.ids
  self.stream, self.ids = lane.stream, lane.ids
  lane.graph = lane.graph
    or fi.capture(function()
      local step =
        { ids = latest, slots = lane.inputs:select(1, 1), positions = lane.inputs:select(1, 2), plan = lane.plan }
      step.requests = { state_indices = lane.inputs:select(1, 3) }
      self:draw(self.model:forward(self.cache, step), step.positions)
    end, { stream = lane.stream })
  lane.graph:replay { stream = lane.stream }
end

---Queues the step that turns `ids` into the next ones.
function Batch:decode()
  local lane = table.remove(self.lanes, 1)
  table.insert(self.lanes, lane)
  fi.on(lane.stream, function() self:decode_on(lane) end)
end

---@param tensor fi.Tensor
---@return integer[]
local function read_ids(tensor)
  local ids = tensor:totable()
  for row, id in ipairs(ids) do
    if id < 0 then folder.fail("the logits for prompt %d are not finite", row) end
  end
  return ids
end

---@param on_token? fun(row: integer, id: integer) is called as the tokens arrive
---@return integer[][] texts the new ids for each prompt, without the one that stopped it
function Batch:generate(on_token)
  local stops, texts, running = self.options.stops or self.model.config.stops, {}, #self.prompts
  for row = 1, running do
    texts[row] = {}
  end
  self:prefill()
  for count = 1, self.options.tokens do
    local ids = self.ids
    local early = self.model.device == "cpu" and read_ids(ids) -- there a step runs at once, and refuses a bad id
    if count < self.options.tokens then self:decode() end
    for row, id in ipairs(early or read_ids(ids)) do
      local sequence = self.sequences[row]
      if sequence.length > 0 and stops[id] then
        sequence:free()
        running = running - 1
      elseif sequence.length > 0 then
        table.insert(texts[row], id)
        if on_token then on_token(row, id) end
      end
    end
    if running == 0 then break end
  end
  return texts
end

return Batch
