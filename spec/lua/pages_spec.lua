local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local random = require "spec.support.random"

local refuses = common.refuses

-- What each sequence of the tables reads from `memory`, which maps slots to tokens.
local function read_through(tables, page_size, memory)
  local all = {}
  for i = 1, #(tables.kv_lens or tables.kv_last_page_len) do
    local pages = tables.block_table and tables.block_table[i]
      or table.move(tables.kv_indices, tables.kv_indptr[i] + 1, tables.kv_indptr[i + 1], 1, {})
    local length = tables.kv_lens and tables.kv_lens[i] or (#pages - 1) * page_size + tables.kv_last_page_len[i]
    all[i] = {}
    for at = 0, length - 1 do
      all[i][at + 1] = memory[pages[at // page_size + 1] * page_size + at % page_size]
    end
  end
  return all
end

local function distinct_pages(pool, sequences)
  local seen, count = {}, 0
  for _, page in ipairs(pool:tables(sequences).kv_indices) do
    assert(page >= 0 and page < pool.pages)
    count, seen[page] = count + (seen[page] and 0 or 1), true
  end
  return count
end

describe("a page pool", function()
  it("gives slots, positions and tables in both forms", function()
    local pool = fi.pages { pages = 4, page_size = 2 }
    local batch = { pool:sequence(), pool:sequence(), pool:sequence() }
    assert.same(
      { slots = { 0, 1, 2, 4, 5 }, positions = { 0, 1, 2, 0, 1 }, copies = {} },
      pool:grow(batch, { 3, 0, 2 })
    )
    assert.same({
      qo_indptr = { 0, 3, 3, 5 },
      kv_indptr = { 0, 2, 2, 3 },
      kv_indices = { 0, 1, 2 },
      kv_last_page_len = { 1, 2, 2 },
    }, pool:tables(batch, { q_lens = { 3, 0, 2 } }))
    assert.same({ block_table = { { 0, 1 }, {}, { 2 } }, kv_lens = { 3, 0, 2 } }, pool:tables(batch, { form = "vllm" }))
  end)

  it("copies a shared partial page for all but its last holder", function()
    local pool = fi.pages { pages = 3, page_size = 4 }
    local parent = pool:sequence()
    pool:grow({ parent }, 6)
    do
      local child <close> = parent:fork()
      assert.same({ { from = 1, to = 2 } }, pool:grow({ parent, child }, 1).copies)
      refuses("pool:grow: out of pages: this needs 1 more, but 0 of 3 are free", pool.grow, pool, { child }, 2)
    end
    assert.equal(1, pool.available)
  end)

  it("keeps every sequence's tokens through random growth, forks, joins, frees and shortages", function()
    local shortages, copies = 0, 0
    for seed = 1, 30 do
      local draw = random(seed)
      local size = draw:pick { 1, 2, 3, 16 }
      local pool = fi.pages { pages = draw:between(1, 20), page_size = size }
      local sequences, expected, memory, token = {}, {}, {}, 0
      for i = 1, 5 do
        sequences[i], expected[i] = pool:sequence(), {}
      end

      local function grow()
        local counts, before = {}, pool:tables(sequences)
        for i = 1, 5 do
          counts[i] = draw:chance(0.5) and draw:between(1, size + 1) or 0
        end
        local available, fits, needed = pool.available, pool:fits(sequences, counts)
        local grown, growth = pcall(pool.grow, pool, sequences, counts)
        assert.same({ grown, available - (grown and needed or 0) }, { fits, pool.available })
        if not grown then
          assert.matches("out of pages", growth)
          assert.same(before, pool:tables(sequences))
          shortages = shortages + 1
          return
        end
        for _, copy in ipairs(growth.copies) do
          table.move(memory, copy.from * size, copy.from * size + size - 1, copy.to * size)
          copies = copies + 1
        end
        local row = 0
        for i, count in ipairs(counts) do
          for _ = 1, count do
            row, token = row + 1, token + 1
            assert(growth.positions[row] == #expected[i])
            memory[growth.slots[row]], expected[i][#expected[i] + 1] = token, token
          end
        end
      end

      for _ = 1, 100 do
        local i, other = draw:between(1, 5), draw:between(1, 5)
        if draw:chance(0.5) then
          grow()
        elseif draw:chance(0.3) and #expected[other] > 0 then
          local page, full = draw:between(1, #sequences[other].pages), #expected[i] // size * size
          local head <close> = sequences[i]:fork(full)
          local tail <close> = sequences[other]:page(page)
          local tokens = table.move(expected[i], 1, full, 1, {})
          sequences[i]:free()
          expected[i] = table.move(expected[other], (page - 1) * size + 1, page * size, full + 1, tokens)
          sequences[i] = pool:join { head, tail }
        else
          local length = draw:pick { 0, #expected[other], draw:between(0, #expected[other]) }
          local child = sequences[other]:fork(length)
          sequences[i]:free()
          sequences[i], expected[i] = child, table.move(expected[other], 1, length, 1, {})
        end
        local form = draw:pick { "flashinfer", "vllm" }
        assert.same(expected, read_through(pool:tables(sequences, { form = form }), size, memory), "seed " .. seed)
        assert.equal(pool.pages - distinct_pages(pool, sequences), pool.available)
      end
    end
    assert.is_true(shortages > 100 and copies > 50)
  end)

  it("refuses an append until a fork's page is copied, by pool:copy or by the script", function()
    local pool = fi.pages { pages = 4, page_size = 4 }
    local k, v, new = fi.zeros({ 4, 4, 1, 64 }, "f16"), fi.zeros({ 4, 4, 1, 64 }, "f16"), fi.zeros({ 1, 1, 64 }, "f16")
    local parent = pool:sequence()
    pool:grow({ parent }, 2)
    for _, copy in ipairs {
      function(growth) pool:copy(growth, { k, v }) end,
      function(growth) assert.equal(0, growth.copies[1].from) end,
    } do
      local child <close> = parent:fork()
      local growth = pool:grow({ child }, 1)
      local places = { { slots = growth.slots }, pool:tables { child }, pool:tables({ child }, { form = "vllm" }) }
      local page <close> = child:page(1)
      table.insert(places, pool:tables { page })
      for _, place in ipairs(places) do
        refuses("call pool:copy", fi.append_kv, new, new, k, v, place)
      end
      copy(growth)
      for _, place in ipairs(places) do
        fi.append_kv(new, new, k, v, place)
      end
    end
  end)

  it("releases the pages behind a window, but not from a fork", function()
    local pool = fi.pages { pages = 4, page_size = 4 }
    local sequence = pool:sequence()
    pool:grow({ sequence }, 14)
    local fork = sequence:fork(3)
    sequence:slide(7)
    assert.same({ { -1, 1, 2, 3 }, 0 }, { sequence.pages, pool.available })
    sequence:slide(6)
    sequence:slide(100)
    assert.same({ { -1, -1, 2, 3 }, 14, 1 }, { pool:tables({ sequence }).kv_indices, sequence.length, pool.available })
    refuses("length is 6, which ends within a page that was released", sequence.fork, sequence, 6)
    refuses("page 2 was released", sequence.page, sequence, 2)
    refuses("sequences[2] has released pages", pool.join, pool, { pool:sequence(), sequence })
    local branch = sequence:fork(9)
    branch:slide(0)
    assert.same({ -1, -1, 2 }, branch.pages)
    for _, each in ipairs { sequence, fork, branch } do
      each:free()
    end
    assert.equal(4, pool.available)
  end)

  describe("with many page ids", function()
    local pool, batch, k

    before_each(function()
      pool, k = fi.pages { pages = 1500, page_size = 2 }, fi.randn({ 1500, 2, 1, 8 }, { seed = 1, device = "cpu" })
      batch = { pool:sequence(), pool:sequence(), pool:sequence() }
      pool:grow(batch, { 301, 0, 900 })
      pool:grow(batch, { 1000, 0, 101 })
    end)

    it("gives tables that the bindings read as they were made, with no unpacking", function()
      local q = fi.randn({ 3, 1, 8 }, { seed = 2, device = "cpu" })
      local rows = { batch[1].pages, {}, batch[3].pages }
      local expected = fi.attention(q, k, k, { block_table = rows, kv_lens = { 1301, 0, 1001 } }):totable()
      local forms = { pool:tables(batch), pool:tables(batch, { form = "vllm" }) }
      batch[1]:slide(0)
      pool:grow(batch, 9)
      for _, tables in ipairs(forms) do
        assert.same(expected, fi.attention(q, k, k, tables):totable())
        assert.equal(0, rawlen(tables.kv_indices or tables.block_table))
      end
    end)

    it("updates a plan, also with lengths that a script has changed", function()
      local q = fi.randn({ 3, 1, 8 }, { seed = 2, device = "cpu" })
      local plan =
        fi.plan(q, k, k, { block_table = { {}, {}, {} }, kv_lens = { 0, 0, 0 }, capacity = { kv_len = 2000 } })
      local function check(tables)
        plan:update(tables)
        assert.same(fi.attention(q, k, k, tables):totable(), plan:run(q, k, k):totable())
      end
      local listed, rows = pool:tables(batch), pool:tables({ batch[3], batch[1], batch[2] }, { form = "vllm" })
      check(listed)
      check(rows)
      listed.kv_indptr[2], rows.kv_lens[1] = 600, 77
      check(listed)
      check(rows)
      rows.kv_lens[1] = 1003
      refuses("block_table[1][502] is -1", plan.update, plan, rows)
      batch[3]:slide(9)
      refuses("kv_indices[", plan.update, plan, pool:tables(batch))
    end)

    it("gives tables that a script uses as arrays", function()
      local function ids() return pool:tables({ batch[1], batch[3] }).kv_indices end
      local expected = common.merge(batch[1].pages, {})
      table.move(batch[3].pages, 1, 501, 652, expected)
      assert.same({ 1152, expected[700] }, { #ids(), ids()[700] })
      assert.same(expected, common.merge(ids(), {}))
      assert.same(expected, fi.tensor(ids(), "i32"):totable())
      assert.same({ expected }, fi.tensor({ ids() }, "i32"):totable())
      local tables = pool:tables(batch, { form = "vllm" })
      assert.same(batch[3].pages, tables.block_table[3])
      tables = pool:tables(batch)
      tables.kv_indices[5] = 1500
      refuses("kv_indices[5] is 1500", fi.attention, k:narrow(1, 1, 3):select(2, 1), k, k, tables)
    end)

    it("gives tables that no later growth, copy or release changes", function()
      local made = {}
      local function note()
        local rows =
          { common.merge(batch[1].pages, {}), common.merge(batch[2].pages, {}), common.merge(batch[3].pages, {}) }
        made[pool:tables(batch, { form = "vllm" })] = rows
      end
      for step = 1, 12 do
        note()
        if step % 4 == 0 then batch[2] = batch[1]:fork(batch[1].length - step % 8) end
        if step % 5 == 0 then batch[3]:slide(1000 - 10 * step) end
        pool:grow(batch, { 1, step % 3, 3 })
      end
      for tables, rows in pairs(made) do
        assert.same(rows, common.merge(tables.block_table, {}))
      end
    end)

    it("gives ids that a tuner tells apart", function()
      local function stamp(list) return require("fi.tune.store").stamp_of { pool:tables(list).kv_indices }.whole end
      assert.equal(stamp { batch[1], batch[3] }, stamp { batch[1], batch[3] })
      assert.not_equal(stamp { batch[1], batch[3] }, stamp { batch[3], batch[1] })
    end)

    it("still refuses an append before a copy", function()
      batch[2] = batch[1]:fork()
      local growth, new = pool:grow(batch, 1), k:narrow(1, 1, 3):select(2, 1):clone()
      local tables = pool:tables(batch)
      refuses("call pool:copy", fi.append_kv, new, new, k, k:clone(), tables)
      assert.equal(1803, #tables.kv_indices)
      refuses("call pool:copy", fi.append_kv, new, new, k, k:clone(), tables)
      pool:copy(growth, { k })
      fi.append_kv(new, new, k, k:clone(), tables)
    end)
  end)

  it("refuses bad arguments", function()
    local pool = fi.pages { pages = 2 }
    local one = pool:sequence()
    refuses("pages: pages must be an integer from 1", fi.pages, {})
    refuses("did you mean 'page_size'", fi.pages, { pages = 1, pagesize = 2 })
    refuses("more than 2147483647 tokens", fi.pages, { pages = 1 << 30 })
    refuses("sequences must be a list of sequences", pool.grow, pool, one, 1)
    refuses("sequences[1] belongs to another pool", pool.grow, fi.pages { pages = 1 }, { one }, 1)
    refuses("are the same sequence", pool.grow, pool, { one, one }, 1)
    local twice = { one, one }
    pool:tables(twice) -- which takes them
    refuses("are the same sequence", pool.grow, pool, twice, 1)
    refuses("counts[1] must be an integer from 0", pool.grow, pool, { one }, { -1 })
    refuses("counts has 2 entries, but there are 1 sequences", pool.grow, pool, { one }, { 1, 1 })
    refuses('form must be "flashinfer" or "vllm"', pool.tables, pool, { one }, { form = "other" })
    refuses("sequence:fork: length must be an integer from 0 to 0", one.fork, one, 1)
    refuses("caches[1] has 3 pages, but the pool has 2", pool.copy, pool, pool:grow({}, 1), { fi.empty { 3 } })
    refuses("pool:fits: counts must be an integer from 0", pool.fits, pool, { one })
    refuses("sequence:page: the sequence has no pages", one.page, one, 1)
    refuses("sequence:slide: keep must be an integer from 0", one.slide, one, -1)
    assert.equal(2, pool.available)
    pool:grow({ one }, 3)
    refuses("sequence:page: i must be an integer from 1 to 1", one.page, one, 0)
    refuses("sequences[1] has 3 tokens, but all before the last must fill pages of 16", pool.join, pool, { one, one })
  end)

  devices.each(function(device)
    it("serves a sliding window from a few pages", function()
      local on, pool = { device = device }, fi.pages { pages = 3, page_size = 4 }
      local k, v = fi.zeros({ 3, 4, 1, 64 }, "f16", on), fi.zeros({ 3, 4, 1, 64 }, "f16", on)
      local sequence, zero = pool:sequence(), fi.zeros({ 1, 1, 64 }, "f16", on)
      for token = 1, 40 do
        sequence:slide(6)
        local slots = pool:grow({ sequence }, 1).slots
        fi.append_kv(zero, fi.full({ 1, 1, 64 }, token, "f16", on), k, v, { slots = slots })
        local mean = fi.attention(zero, k, v, common.merge(pool:tables { sequence }, { window_left = 6 }))
        assert.near((token + math.max(1, token - 6)) / 2, mean:totable()[1][1][1], 0.04)
      end
    end)

    for _, form in ipairs { "flashinfer", "vllm" } do
      it("feeds the append and attention across a fork, in the form of " .. form, function()
        local on, pool = { device = device }, fi.pages { pages = 4, page_size = 4 }
        local k, v = fi.zeros({ 4, 4, 1, 64 }, "f16", on), fi.zeros({ 4, 4, 1, 64 }, "f16", on)
        local function append(sequence, count, value)
          pool:copy(pool:grow({ sequence }, count), { k, v })
          local new = fi.full({ count, 1, 64 }, value, "f16", on)
          fi.append_kv(new, new, k, v, pool:tables({ sequence }, { form = form, q_lens = count }))
        end
        local parent = pool:sequence()
        append(parent, 6, 1)
        local child = parent:fork()
        append(child, 2, 5)
        append(parent, 2, 9)
        local tables = pool:tables({ parent, pool:sequence(), child }, { form = form })
        local means = fi.attention(fi.zeros({ 3, 1, 64 }, "f16", on), k, v, tables)
        assert.same({ { 3 }, { 0 }, { 2 } }, means:select(3, 1):totable())
      end)
    end
  end)
end)

describe("a sequence that is dropped", function()
  local function drop(pool, tokens, use)
    local sequence = pool:sequence()
    pool:grow({ sequence }, tokens)
    return use and use(sequence)
  end

  it("gives its pages back when it is collected, but not those of its fork", function()
    local pool = fi.pages { pages = 8, page_size = 4 }
    local fork = drop(pool, 20, function(sequence) return sequence:fork(6) end)
    drop(pool, 4, function(sequence) sequence:free() end)
    collectgarbage()
    assert.same({ 6, { 0, 1 } }, { pool.available, fork.pages })
  end)

  it("never makes the pool run out", function()
    collectgarbage "stop"
    finally(function() collectgarbage "restart" end)
    local pool = fi.pages { pages = 8, page_size = 4 }
    for _ = 1, 5 do
      assert.equal(32, drop(pool, 32, function(sequence) return sequence.length end))
    end
  end)

  for _, form in ipairs { "flashinfer", "vllm" } do
    it("keeps its pages while a plan or a cascade has its tables, in the form of " .. form, function()
      local pool = fi.pages { pages = 8, page_size = 4 }
      local q, kv = fi.zeros({ 1, 1, 64 }, "f16"), fi.zeros({ 8, 4, 1, 64 }, "f16")
      local function tables(tokens, copy)
        for name, array in pairs(drop(pool, tokens, function(s) return pool:tables({ s }, { form = form }) end)) do
          copy[name] = array
        end
        return copy
      end
      local function available()
        collectgarbage()
        return pool.available
      end
      local plan = fi.plan(q, kv, kv, tables(12, {}))
      assert.equal(5, available())
      plan:update(tables(8, {}))
      assert.equal(6, available())
      plan:free()
      assert.equal(8, available())
      local cascade = fi.cascade(q, kv, kv, tables(8, { prefix = tables(12, {}) }))
      assert.equal(3, available())
      cascade:update(tables(4, { prefix = tables(8, {}) }))
      assert.equal(5, available())
      cascade:free()
      assert.equal(8, available())
    end)
  end

  it("keeps its pages while a growth names them", function()
    local pool = fi.pages { pages = 8, page_size = 4 }
    local growth = pool:grow({ pool:sequence() }, 8)
    collectgarbage()
    assert.same({ 6, 8 }, { pool.available, #growth.slots })
  end)

  it("keeps its pages for as long as tables name them", function()
    local pool = fi.pages { pages = 8, page_size = 4 }
    local held = { drop(pool, 20, function(sequence) return pool:tables { sequence } end) }
    collectgarbage()
    assert.same({ 3, 5 }, { pool.available, #table.remove(held).kv_indices })
    collectgarbage()
    assert.equal(8, pool.available)
  end)
end)
