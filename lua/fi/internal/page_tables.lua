-- A batch of fi.pages' sequences as attention's tables, in either form.
local native = require "fi.native"
local packed = require "fi.internal.packed"

local page_tables = {}

-- An array that names pages or slots keeps their sequences from the collector. A plan keeps its array of pages.
---@type table<table, table[]>
page_tables.listed_in = setmetatable({}, { __mode = "k" })

---A list to be overwritten is made as a copy too, since that is allocated at once, and not by doubling.
---@param list any[]
---@return any[]
local function copy_of(list) return #list < 4096 and { table.unpack(list) } or table.move(list, 1, #list, 1, {}) end
page_tables.copy_of = copy_of

---Each fills `ids`, which is empty, with the page ids.
---@type table<string, fun(ids: table, sequences: table[], page_size: integer): fi.Tables>
local FORMS = {}
page_tables.FORMS = FORMS

function FORMS.vllm(ids, sequences, page_size)
  local parts, kv_lens, tokens = copy_of(sequences), copy_of(sequences), 0
  for i = 1, #sequences do
    local sequence = sequences[i]
    local length = sequence.length
    parts[i] = sequence.ids
    kv_lens[i] = length
    tokens = tokens + length
  end
  packed.hold(ids, parts, tokens // page_size, function(row, i) page_tables.listed_in[row] = { sequences[i] } end)
  return { block_table = ids, kv_lens = kv_lens }
end

function FORMS.flashinfer(ids, sequences, page_size)
  local parts, indptr, last_page_len, count = copy_of(sequences), copy_of(sequences), copy_of(sequences), 0
  for i = 1, #sequences do
    local sequence = sequences[i]
    local length = sequence.length
    local full = (length - 1) // page_size -- pages before the last
    parts[i] = sequence.ids
    indptr[i] = count
    last_page_len[i] = length - full * page_size
    count = count + full + 1
  end
  indptr[#sequences + 1] = count
  packed.hold(ids, parts, count)
  return { kv_indptr = indptr, kv_indices = ids, kv_last_page_len = last_page_len }
end

---The tables of this rank's tokens, with their positions.
---@param form function one of FORMS
---@param ids table
---@param pool { rank: integer, ranks: integer, page_size: integer }
---@param counts? integer[] queries of each sequence
---@return fi.Tables
function page_tables.interleaved(form, ids, pool, counts)
  local shards, starts = {}, {}
  for i, sequence in ipairs(page_tables.listed_in[ids]) do
    local length = (sequence.length - pool.rank + pool.ranks - 1) // pool.ranks
    local own = native.pack(sequence.ids, (length + pool.page_size - 1) // pool.page_size, sequence.pages, 1, 0)
    shards[i] = { length = length, ids = own, sequence } -- a row of the tables keeps its sequence by this
    starts[i] = sequence.length - (counts and counts[i] or 1)
  end
  local tables = form(ids, shards, pool.page_size)
  tables.q_start, tables.kv_start, tables.kv_step = starts, pool.rank, pool.ranks
  return tables
end

return page_tables
