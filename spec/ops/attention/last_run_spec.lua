-- A run that is like its plan's last one skips most checks, so what it launches and refuses must not tell.
local tracing = require "spec.support.tracing"

local PRELUDE = [[
  local refuses = dofile("common.lua").refuses
  local function new(shape, dtype) return fi.empty(shape, dtype or "bf16") end
  local function layer(rows, dim)
    return { new { rows, 8, dim }, new { 300, 2, dim }, new { 300, 2, dim },
      { out = new { rows, 8, dim }, lse = new({ rows, 8 }, "f32") } }
  end
  local function with(base, at, value)
    local changed = { base[1], base[2], base[3], { out = base[4].out, lse = base[4].lse } }
    if type(at) == "number" then changed[at] = value else changed[4][at] = value end
    return changed
  end
  local function off_by(shape, count) -- elements from an aligned address
    return new({ shape[1] * shape[2] * shape[3] + count }):narrow(1, count + 1, shape[1] * shape[2] * shape[3]):view(shape)
  end
  local a, b = layer(201, 128), layer(201, 128)
  local plan = fi.plan(a[1], a[2], a[3], { qo_indptr = { 0, 200, 201 }, kv_indptr = { 0, 200, 300 }, causal = true,
    capacity = { requests = 64, q_tokens = 2048, q_len = 2048, kv_len = 8192 } }) -- which takes two passes
  local function run(arguments) plan:run(table.unpack(arguments)) end
]]

describe("through the double, a run after a like one", function()
  local folder

  -- Gives the launches after each line that the script writes to stderr, as one text.
  local function launches(script)
    local found = {}
    for text in tracing.run(folder, PRELUDE .. script):gmatch "<<\n(.-)>>\n" do
      table.insert(found, text)
    end
    return found
  end

  before_each(function() folder = tracing.folder() end)
  after_each(function() folder:remove() end)

  it("launches the bytes that it would after an unlike one", function()
    local found = launches [[
      local cases = { b, with(b, "scale", 0.5), with(b, 3, b[2]), with(b, 1, off_by({ 201, 8, 128 }, 8)),
        with(b, 1, new({ 8, 201, 128 }):transpose(1, 2)), with(b, 2, new { 400, 2, 128 }),
        with(b, "out", new({ 8, 201, 128 }):transpose(1, 2)), with(b, "lse", new({ 8, 201 }, "f32"):transpose(1, 2)) }
      cases[6][3] = new { 400, 2, 128 }
      for _, case in ipairs(cases) do
        for _, before in ipairs { a, with(a, "scale", 7) } do
          run(before) fi.sync() io.stderr:write "<<\n" run(case) fi.sync() io.stderr:write ">>\n"
        end
      end
    ]]
    assert.equal(16, #found)
    for i = 1, #found, 2 do
      assert.equal(1, select(2, found[i]:gsub("double: bytes", "")))
      assert.equal(found[i + 1], found[i])
      assert.is_true(i == 1 or found[i] ~= found[1])
    end
  end)

  it("has the same launch and schedule after an update that a page id failed", function()
    local found = launches [[
      local cache, capacity = new { 40, 16, 2, 128 }, { requests = 64, q_tokens = 2048, q_len = 2048, kv_len = 8192 }
      local pages = { 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 }
      plan = fi.plan(a[1], cache, cache, { qo_indptr = { 0, 201 }, block_table = { pages }, kv_lens = { 201 }, capacity = capacity })
      for _, id in ipairs { 40, -1 } do
        fi.sync() io.stderr:write "<<\n" run { a[1], cache, cache, a[4] } fi.sync() io.stderr:write(plan:explain(), "\n>>\n")
        pages[3] = id
        local tables = { qo_indptr = { 0, 1 }, block_table = fi.tensor({ pages }, "i32", { device = "cpu" }), kv_lens = { 201 } }
        refuses("block_table[1][3] is " .. id, plan.update, plan, tables)
      end
      pages[3] = 38
      plan:update { qo_indptr = { 0, 1 }, block_table = fi.tensor({ pages }, "i32", { device = "cpu" }), kv_lens = { 201 } }
      refuses("the plan's tables need 39", run, { a[1], cache:narrow(1, 1, 38), cache:narrow(1, 1, 38) })
      io.stderr:write "<<\n" run { a[1], cache, cache, a[4] } fi.sync() io.stderr:write(plan:explain(), "\n>>\n")
    ]]
    assert.equal(found[1], found[2])
    assert.not_equal(found[1], found[3])
  end)

  it(
    "finds in the workspace, after an update, the page ids where planning would have put them",
    function()
      launches [[
      local cache, pool = new { 300, 16, 2, 128 }, fi.pages { pages = 300 }
      local batch, counts = { pool:sequence(), pool:sequence(), pool:sequence() }, { 200, 0, 1 }
      pool:grow(batch, { 700, 0, 333 })
      pool:grow(batch, 100)
      local function planned(tables)
        tables.capacity = { requests = 64, q_tokens = 2048, q_len = 2048, kv_len = 8192 }
        tables.workspace = fi.zeros({ fi.workspace_size(a[1], cache, cache, tables) }, "u8")
        return fi.plan(a[1], cache, cache, tables), tables.workspace:narrow(1, 1, 1 << 16)
      end
      local _, wanted = planned(pool:tables(batch, { q_lens = counts }))
      local updated, sent = planned(pool:tables({ pool:sequence() }, { q_lens = 0 }))
      local get_bytes = require("fi.native").get_bytes
      local ids = ("<i4"):rep(#batch[1].pages):pack(table.unpack(batch[1].pages))
      assert(get_bytes(wanted):find(ids, 1, true))
      assert(not get_bytes(sent):find(ids, 1, true))
      updated:update(pool:tables(batch, { q_lens = counts }))
      assert(get_bytes(sent) == get_bytes(wanted))
    ]]
    end
  )

  it("still copies what is not aligned, and refuses what does not fit", function()
    local found = launches [[
      for at, shape in pairs { { 201, 8, 128 }, { 300, 2, 128 }, { 300, 2, 128 }, out = { 201, 8, 128 } } do
        run(a) fi.sync() io.stderr:write "<<\n" run(with(b, at, off_by(shape, 1))) fi.sync() io.stderr:write ">>\n"
      end
      for message, case in pairs {
        ["out overlaps q"] = with(b, "out", b[1]),
        ["q is f16"] = with(b, 1, new({ 201, 8, 128 }, "f16")),
        ["k is on cpu"] = with(b, 2, fi.empty({ 300, 2, 128 }, "bf16", { device = "cpu" })),
        ["lse is bf16"] = with(b, "lse", new { 201, 8 }),
        ["sinks is given"] = with(b, "sinks", new({ 8 }, "f32")),
        ["v is missing"] = { b[1], b[2] },
      } do
        run(a)
        refuses(message, run, case)
      end
    ]]
    assert.equal(4, #found)
    for _, text in ipairs(found) do
      local hex = text:match ".*double: bytes (%x*)"
      for operand = 0, 3 do -- the lowest digit of each address, from q to out
        assert.equal("0", hex:sub(48 * operand + 2, 48 * operand + 2))
      end
    end
  end)
end)
