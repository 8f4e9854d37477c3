-- A page allocator for a KV cache. It only keeps the books, on the host: which pages each sequence has, and how many
-- sequences share each page. The tensors are the caller's, so one pool serves every layer.
--
-- An engine grows hundreds of sequences and asks for their tables at each step. So the loops over a batch do little for
-- each sequence, and nothing for each of its pages.
local call = require "fi.internal.call"
local native = require "fi.native"
local page_tables = require "fi.internal.page_tables"

local copy_of = page_tables.copy_of

---@class fi.PagePool
---@field pages integer how many there are
---@field page_size integer
---@field available integer pages that no sequence has
---@field package rank integer
---@field package ranks integer among which the tokens are interleaved
---@field package span integer tokens that a page takes on all ranks together, so that all keep the same books
---@field package returned integer[] pages that were used and are free again
---@field package checks integer entries that lists of sequences have had so far
---@field package members table<fi.Sequence, integer> weakly, each with `checks` at its last entry
---@field package last { batch?: fi.Batch } weakly, since most steps have the sequences of the one before
---@field package same fi.Counts the last that were one for all
---@field package untouched integer no page from this one on was ever used
---@field package holders table<integer, integer> how many sequences have each page that several do
---@field package uncopied table<integer, table> pages that await a copy, and the list that asks for it
local Pool = { __name = "fi.pool" }
Pool.__index = Pool
call.seal(Pool, "pages page_size available")

---@class fi.Sequence
---@field length integer tokens
---@field pages integer[] ids, from 0, or -1 where one was released
---@field package pool fi.PagePool
---@field package ids fi.native.Packed `pages`, packed
---@field package limit integer the length that it is known to reach with no new page or copy
---@field package offset integer from a position to its slot, up to `limit`
---@field package due table<integer, table>|false what `uncopied` has, or once had, for its pages
local Sequence = { __name = "fi.sequence" }
Sequence.__index = Sequence
call.seal(Sequence, "length pages")

---A checked copy of a list of sequences, which never changes. `twice` has the places of one that is repeated.
---@alias fi.Batch { [integer]: fi.Sequence, twice?: integer[] }

---@alias fi.Counts { [integer]: integer, total: integer } tokens of each sequence, which never change

---What growing asks of the caller. The new tokens are listed sequence by sequence.
---@class fi.Growth
---@field slots integer[] each new token's page * page_size + offset, or -1 if another rank has it
---@field positions integer[] each new token's place in its sequence, from 0
---@field copies { from: integer, to: integer }[] pages to copy before the new tokens are written

local MOST_SLOTS = (1 << 31) - 1 -- so that every table fits i32
local SIZE, COUNT = call.integer(1, MOST_SLOTS), call.integer(0, MOST_SLOTS)
local RELEASED = -1 -- which attention takes for a page behind its window
local NO_IDS = native.pack(nil, 0, {}, 1, 0)

---@param pool fi.PagePool
---@param tokens integer
---@return integer
local function pages_for(pool, tokens) return (tokens + pool.span - 1) // pool.span end

---@param pool fi.PagePool
---@return integer page
local function take(pool)
  pool.available = pool.available - 1
  if pool.returned[1] then return table.remove(pool.returned) end
  pool.untouched = pool.untouched + 1
  return pool.untouched - 1
end

---@param pool fi.PagePool
---@param page integer
local function release(pool, page)
  local holders = pool.holders[page]
  if holders then
    pool.holders[page] = holders > 2 and holders - 1 or nil
  elseif page ~= RELEASED then
    table.insert(pool.returned, page)
    pool.uncopied[page] = nil
    pool.available = pool.available + 1
  end
end

---@param a any[]
---@param b any[]
---@return boolean
local function are_same(a, b)
  for i = 1, #b do
    if a[i] ~= b[i] then return false end
  end
  return #a == #b
end

---@param pool fi.PagePool
---@param sequences any
---@return fi.Batch
local function check_sequences(pool, sequences)
  call.expect(call.kinds.list[2](sequences), "sequences", "a list of sequences", sequences)
  local batch = pool.last.batch
  if batch and are_same(sequences, batch) then return batch end
  local members, before, twice = pool.members, pool.checks, nil
  pool.checks = before + math.min(#sequences, MOST_SLOTS)
  for i = 1, #sequences do -- before the copy, since a list with gaps may have a vast length
    local sequence = sequences[i]
    local checked = members[sequence]
    if not checked then
      call.expect(getmetatable(sequence) == Sequence, ("sequences[%d]"):format(i), "a sequence", sequence)
      call.refuse("sequences[%d] belongs to another pool", i)
    end
    if checked > before then twice = twice or { checked - before, i } end
    members[sequence] = before + i
  end
  batch = copy_of(sequences) --[[@as fi.Batch]]
  batch.twice, pool.last.batch = twice, batch
  return batch
end

---@param pool fi.PagePool
---@param counts any one for all, or a list
---@param name string
---@param sequences fi.Batch
---@return fi.Counts
local function count_each(pool, counts, name, sequences)
  if counts and counts == pool.same[1] and #sequences == #pool.same then return pool.same end
  local listed, each, checked, total = type(counts) == "table", copy_of(sequences), 0, 0
  if listed and #counts ~= #each then
    call.refuse("%s has %d entries, but there are %d sequences", name, #counts, #each)
  end
  for i = 1, #each do
    local count = counts
    if listed then count = counts[i] end
    if count ~= checked then
      if not COUNT[2](count) then call.expect(false, listed and ("%s[%d]"):format(name, i) or name, COUNT[1], count) end
      checked = math.floor(count)
    end
    each[i], total = checked, total + checked
  end
  ---@cast each fi.Counts
  each.total = total
  if not listed then pool.same = each end
  return each
end

---@param pool fi.PagePool
---@param sequences any
---@param counts any
---@return fi.Batch
---@return fi.Counts
local function check_growth(pool, sequences, counts)
  local batch = check_sequences(pool, sequences)
  counts = count_each(pool, counts, "counts", batch)
  if batch.twice then
    call.refuse("sequences[%d] and sequences[%d] are the same sequence", table.unpack(batch.twice))
  end
  return batch, counts
end

---The page that the sequence's next token would go to, if it has that page already.
---@param sequence fi.Sequence
---@return integer?
local function partial_page(sequence)
  return sequence.length % sequence.pool.span > 0 and sequence.pages[#sequence.pages] or nil
end

---Of the sequences that share a partial page, all that grow need a copy, except the last one to have it.
---@param pool fi.PagePool
---@param sequences fi.Sequence[]
---@param counts integer[]
---@return integer
local function pages_needed(pool, sequences, counts)
  local needed, leaving = 0, {}
  for i = 1, #sequences do
    local sequence = sequences[i]
    if sequence.length + counts[i] > sequence.limit and counts[i] > 0 then
      needed = needed + pages_for(pool, sequence.length + counts[i]) - #sequence.pages
      local page = partial_page(sequence)
      if page then
        leaving[page] = (leaving[page] or 0) + 1
        if leaving[page] < (pool.holders[page] or 1) then needed = needed + 1 end
      end
    end
  end
  return needed
end

---@param sequence fi.Sequence
---@param page integer
---@param copies table the list that asks for its copy
local function await_copy(sequence, page, copies)
  local due = sequence.due or {}
  sequence.due, due[page] = due, copies
end

---Makes room for the next token: in a new page, or in a copy of a partial one that is shared.
---@param sequence fi.Sequence
---@param copies table
local function make_room(sequence, copies)
  local pool, pages, partial = sequence.pool, sequence.pages, partial_page(sequence)
  if not partial then
    pages[#pages + 1] = take(pool)
  elseif pool.holders[partial] then
    local own = take(pool)
    pages[#pages], pool.uncopied[own] = own, copies
    release(pool, partial)
    table.insert(copies, { from = partial, to = own })
    await_copy(sequence, own, copies)
  end
  sequence.limit = #pages * pool.span
  sequence.offset = (pages[#pages] + 1) * pool.span - sequence.limit
end

---@param sequence fi.Sequence
---@param count integer
---@param growth fi.Growth
---@param row integer new tokens of the sequences before it
local function extend(sequence, count, growth, row)
  local slots, positions, pages, length = growth.slots, growth.positions, sequence.pages, sequence.length
  local held = #pages
  local last_page = pages[held]
  for at = row + 1, row + count do
    if length >= sequence.limit then make_room(sequence, growth.copies) end
    slots[at], positions[at], length = length + sequence.offset, length, length + 1
    sequence.length = length
  end
  local first, last = pages[held] == last_page and held + 1 or held, #pages
  if first <= last then sequence.ids = native.pack(sequence.ids, last, pages, first, last) end
end

---@param sequences fi.Batch
---@param counts fi.Counts
---@return fi.Growth
local function extend_all(sequences, counts)
  local slots, positions, row = copy_of(counts), copy_of(counts), 0
  local growth = { slots = slots, positions = positions, copies = {} }
  for i = 1, #sequences do
    local sequence, count = sequences[i], counts[i]
    local length = sequence.length
    if count == 1 and length < sequence.limit then -- as in most of decode
      row = row + 1
      slots[row] = length + sequence.offset
      positions[row] = length
      sequence.length = length + 1
    else
      extend(sequence, count, growth, row)
      row = row + count
    end
  end
  for spare = #counts, row + 1, -1 do
    slots[spare], positions[spare] = nil, nil
  end
  return growth
end

---Ties an array of pages or slots to its sequences. fi.append_kv asks its `__uncopied` whether a copy is still due.
---@param array table
---@param pool fi.PagePool
---@param sequences fi.Batch
---@param counts? integer[] new tokens of each
local function tie(array, pool, sequences, counts)
  page_tables.listed_in[array] = sequences
  if not next(pool.uncopied) then return end
  local due = {}
  for i, sequence in ipairs(sequences) do
    for page, copies in pairs(sequence.due or {}) do
      if pool.uncopied[page] ~= copies then
        sequence.due[page] = nil
      elseif not counts or counts[i] > 0 then
        due[page] = copies
      end
    end
  end
  local function uncopied()
    for page, copies in pairs(due) do
      if pool.uncopied[page] == copies then return true end
    end
    return false
  end
  if next(due) then setmetatable(array, { __uncopied = uncopied }) end
end

---A script may make the copies itself, so they count as made once anything has read them.
---@param pool fi.PagePool
---@param growth table
local function watch_copies(pool, growth)
  local copies = growth.copies
  local function reveal()
    setmetatable(growth, nil).copies = copies
    for _, copy in ipairs(copies) do
      if pool.uncopied[copy.to] == copies then pool.uncopied[copy.to] = nil end
    end
    return growth
  end
  growth.copies = nil
  setmetatable(growth, {
    __index = function(_, key) return key == "copies" and reveal().copies or nil end,
    __pairs = function() return pairs(reveal()) end,
  })
end

---@param pool fi.PagePool
---@param sequences fi.Sequence[]
---@param counts any
---@return boolean
---@return integer
local function fits(pool, sequences, counts)
  local needed = pages_needed(pool, check_growth(pool, sequences, counts))
  return needed <= pool.available, needed
end

---@param pool fi.PagePool
---@param sequences fi.Sequence[]
---@param counts any
---@return fi.Growth
local function grow(pool, sequences, counts)
  sequences, counts = check_growth(pool, sequences, counts)
  local needed = counts.total // pool.span + 2 * #sequences -- at most, with a partial page and a copy for each
  if needed > pool.available then needed = pages_needed(pool, sequences, counts) end
  if needed > pool.available then -- dropped sequences may hold pages
    collectgarbage()
    needed = pages_needed(pool, sequences, counts)
  end
  if needed > pool.available then
    call.refuse("out of pages: this needs %d more, but %d of %d are free", needed, pool.available, pool.pages)
  end
  local growth = extend_all(sequences, counts)
  for i = 1, pool.ranks > 1 and #growth.slots or 0 do
    local slot = growth.slots[i]
    growth.slots[i] = slot % pool.ranks == pool.rank and slot // pool.ranks or -1
  end
  tie(growth.slots, pool, sequences, counts)
  if growth.copies[1] then watch_copies(pool, growth) end
  return growth
end

local TABLES_OPTIONS = {
  form = { '"flashinfer" or "vllm"', function(form) return page_tables.FORMS[form] end },
  q_lens = { "a number or a list", function(counts) return math.type(counts) or call.kinds.list[2](counts) end },
}

---@param pool fi.PagePool
---@param sequences fi.Sequence[]
---@param options any
---@return fi.Tables
local function make_tables(pool, sequences, options)
  sequences = check_sequences(pool, sequences)
  options = call.options(options, TABLES_OPTIONS)
  local counts, ids = options.q_lens and count_each(pool, options.q_lens, "q_lens", sequences), {}
  tie(ids, pool, sequences, counts)
  local form = page_tables.FORMS[options.form or "flashinfer"]
  local tables = pool.ranks > 1 and page_tables.interleaved(form, ids, pool, counts)
    or form(ids, sequences, pool.page_size)
  if counts then
    local indptr = { 0 }
    for i = 1, #counts do
      indptr[i + 1] = indptr[i] + counts[i]
    end
    tables.qo_indptr = indptr
  end
  return tables
end

---@param pool fi.PagePool
---@param growth any
---@param caches any
local function copy_pages(pool, growth, caches)
  call.expect(call.kinds.list[2](caches), "caches", "a list of tensors", caches)
  for i, cache in ipairs(caches) do
    call.expect(call.is_a(cache, "tensor"), ("caches[%d]"):format(i), "a tensor", cache)
    if cache.shape[1] ~= pool.pages then
      call.refuse("caches[%d] has %d pages, but the pool has %d", i, cache.shape[1] or 0, pool.pages)
    end
  end
  call.expect(type(growth) == "table" and call.kinds.list[2](growth.copies), "growth", "a result of pool:grow", growth)
  for _, copy in ipairs(growth.copies) do
    for _, cache in ipairs(caches) do
      cache:select(1, copy.to + 1):copy(cache:select(1, copy.from + 1))
    end
  end
end

---@param pool fi.PagePool
---@return fi.Sequence
local function new_sequence(pool)
  local sequence = { pool = pool, length = 0, pages = {}, ids = NO_IDS, limit = 0, offset = 0, due = false }
  pool.members[sequence] = 0
  return setmetatable(sequence, Sequence)
end

---Ends `sequence`, whose pages are full, with some tokens of `from`. The caller then packs its pages.
---@param sequence fi.Sequence
---@param from fi.Sequence
---@param first integer the page of `from` at which they start
---@param tokens integer
local function share(sequence, from, first, tokens)
  local pool, pages = sequence.pool, sequence.pages
  for i = first, first + pages_for(pool, tokens) - 1 do
    local page = from.pages[i]
    pages[#pages + 1] = page
    if page ~= RELEASED then pool.holders[page] = (pool.holders[page] or 1) + 1 end
    if pool.uncopied[page] then await_copy(sequence, page, pool.uncopied[page]) end
  end
  sequence.length, from.limit = sequence.length + tokens, 0
end

---@param from fi.Sequence
---@param first integer
---@param tokens integer
---@return fi.Sequence
local function part_of(from, first, tokens)
  local part = new_sequence(from.pool)
  share(part, from, first, tokens)
  part.ids = native.pack(nil, #part.pages, part.pages, 1, #part.pages)
  return part
end

---@param name string
---@param value any
---@param least integer
---@param most integer
---@return integer
local function check_integer(name, value, least, most)
  local within = call.integer(least, most)
  call.expect(within[2](value), name, within[1], value)
  return math.floor(value)
end

---@param parent fi.Sequence
---@param length any
---@return fi.Sequence
local function fork(parent, length)
  length = length == nil and parent.length or check_integer("length", length, 0, parent.length)
  if length % parent.pool.span > 0 and parent.pages[pages_for(parent.pool, length)] == RELEASED then
    call.refuse("length is %d, which ends within a page that was released", length)
  end
  return part_of(parent, 1, length)
end

---@param sequence fi.Sequence
---@param i any
---@return fi.Sequence
local function page_of(sequence, i)
  if sequence.length == 0 then call.refuse "the sequence has no pages" end
  i = check_integer("i", i, 1, #sequence.pages)
  if sequence.pages[i] == RELEASED then call.refuse("page %d was released", i) end
  local size = sequence.pool.span
  return part_of(sequence, i, math.min(size, sequence.length - (i - 1) * size))
end

---@param pool fi.PagePool
---@param sequences fi.Sequence[]
---@return fi.Sequence
local function join(pool, sequences)
  check_sequences(pool, sequences)
  for i = 1, #sequences - 1 do
    local length = sequences[i].length
    if length % pool.span > 0 then
      call.refuse("sequences[%d] has %d tokens, but all before the last must fill pages of %d", i, length, pool.span)
    end
    if sequences[i + 1].pages[1] == RELEASED then
      call.refuse("sequences[%d] has released pages, which only the first may", i + 1)
    end
  end
  local whole = new_sequence(pool)
  for i = 1, #sequences do
    share(whole, sequences[i], 1, sequences[i].length)
  end
  whole.ids = native.pack(nil, #whole.pages, whole.pages, 1, #whole.pages)
  return whole
end

---@param sequence fi.Sequence
---@param keep any
local function slide(sequence, keep)
  call.expect(COUNT[2](keep), "keep", COUNT[1], keep)
  local pool, pages = sequence.pool, sequence.pages
  local behind = (sequence.length - math.floor(keep)) // pool.span
  local first = behind + 1
  while first > 1 and pages[first - 1] ~= RELEASED do
    first = first - 1
    release(pool, pages[first])
    pages[first] = RELEASED
  end
  if first <= behind then sequence.ids = native.pack(sequence.ids, #pages, pages, first, behind) end
end

---@param sequence fi.Sequence
local function free(sequence)
  while sequence.pages[1] do
    release(sequence.pool, table.remove(sequence.pages))
  end
  sequence.length, sequence.ids, sequence.limit, sequence.due = 0, NO_IDS, 0, false
end

---A new sequence, with no tokens.
---@return fi.Sequence
function Pool:sequence() return call.method(Pool, "sequence", new_sequence, self) end

---A sequence that shares the tokens of these, end to end. All but the last must fill their pages.
---@param sequences fi.Sequence[]
---@return fi.Sequence
function Pool:join(sequences) return call.method(Pool, "join", join, self, sequences) end

---Whether pool:grow has the pages for this now, and how many it would take. It changes nothing.
---@param sequences fi.Sequence[]
---@param counts integer|integer[]
---@return boolean fits
---@return integer needed
function Pool:fits(sequences, counts) return call.method(Pool, "fits", fits, self, sequences, counts) end

---Makes room for more tokens in each sequence. If the pages do not suffice for all, none of them changes.
---@param sequences fi.Sequence[]
---@param counts integer|integer[]
---@return fi.Growth
function Pool:grow(sequences, counts) return call.method(Pool, "grow", grow, self, sequences, counts) end

---The tables for fi.plan, plan:update and fi.append_kv. Without `q_lens`, each sequence has one query.
---@param sequences fi.Sequence[]
---@param options? { form?: "flashinfer"|"vllm", q_lens?: integer|integer[] }
---@return fi.Tables
function Pool:tables(sequences, options) return call.method(Pool, "tables", make_tables, self, sequences, options) end

---Makes the copies that a growth asks for, on the current stream, in tensors whose first dimension is the page.
---@param growth fi.Growth
---@param caches fi.Tensor[]
function Pool:copy(growth, caches) return call.method(Pool, "copy", copy_pages, self, growth, caches) end

---A sequence that shares this one's tokens, or the first `length` of them. It takes no page until one of the two grows.
---@param length? integer
---@return fi.Sequence
function Sequence:fork(length) return call.method(Sequence, "fork", fork, self, length) end

---A sequence that shares just the tokens of this one's page `i`, from 1.
---@param i integer
---@return fi.Sequence
function Sequence:page(i) return call.method(Sequence, "page", page_of, self, i) end

---Releases the pages that have none of the last `keep` tokens. Their ids become -1, and the length stays.
---@param keep integer
function Sequence:slide(keep) return call.method(Sequence, "slide", slide, self, keep) end

---Gives up the pages now, as collection would later. The sequence is then empty, and may grow again.
function Sequence:free() return call.method(Sequence, "free", free, self) end

Sequence.__close, Sequence.__gc = free, free

local COMM = { "a communicator", function(comm) return call.is_a(comm, "comm") end }

---@param options any
---@return fi.PagePool
local function new_pool(options)
  local pool = call.options(options, { pages = SIZE, page_size = SIZE, comm = COMM })
  call.expect(pool.pages, "pages", SIZE[1], nil)
  pool.page_size = pool.page_size or 16
  if pool.pages * pool.page_size > MOST_SLOTS then
    call.refuse("%d pages of %d are more than %d tokens", pool.pages, pool.page_size, MOST_SLOTS)
  end
  local comm = pool.comm or { rank = 0, size = 1 }
  pool.rank, pool.ranks, pool.span, pool.comm = comm.rank, comm.size, pool.page_size * comm.size, nil
  pool.available, pool.returned, pool.untouched, pool.holders, pool.uncopied = pool.pages, {}, 0, {}, {}
  pool.checks, pool.members = 0, setmetatable({}, { __mode = "k" })
  pool.last, pool.same = setmetatable({}, { __mode = "v" }), { total = 0 }
  return setmetatable(pool, Pool)
end

---An allocator of `pages` pages, each of `page_size` tokens (16 by default). With `comm`, a sequence's token i is on
---rank i % comm.size.
---@param options { pages: integer, page_size?: integer, comm?: fi.Comm }
---@return fi.PagePool
local function pages(options) return call.run("pages", new_pool, options) end

return pages
