-- An LSE keeps its base, and merges follow it.
local devices = require "spec.support.devices"
local fi = require "fi"
local refuses = require("spec.support.common").refuses
local values = require "spec.support.values"

local E = { lse_base = "e" }

devices.each(function(device)
  local on = { device = device }

  local function random(shape, seed) return fi.randn(shape, "f16", { seed = seed, device = "cpu" }):to(device) end

  -- Writes LSEs in `base` to a tensor of any shape.
  local function write(out, base)
    local shape = out.shape
    shape[#shape + 1] = 3
    return fi.logsumexp(fi.zeros(shape, on), { out = out, lse_base = base })
  end

  local function lses(base) return write(fi.empty({ 2, 4 }, on), base) end

  local function merge(s_a, s_b, options)
    local v = fi.zeros({ s_a.shape[1], s_a.shape[2], 8 }, on)
    return select(2, fi.merge_state(v, s_a, v, s_b, options))
  end

  -- What `s`, of two or three dimensions, is known to hold: "2", "e", "both" or "unknown".
  local function base_of(s)
    local shape = s.shape
    shape[#shape + 1] = 1
    local v = fi.zeros(shape, on)
    local function takes(base)
      local options = { lse_base = base }
      local ok, problem
      if #shape == 4 then
        ok, problem = pcall(fi.merge_states, v, s, options)
      else
        ok, problem = pcall(fi.merge_state, v, s, v, s, options)
      end
      assert(ok or problem:find "holds LSEs in base", problem)
      return ok
    end
    if takes(2) then return takes "e" and "unknown" or "2" end
    return takes "e" and "e" or "both"
  end

  it("gathers LSEs with their base", function()
    local s, ids = lses "e", fi.tensor({ 1, 0 }, "i32", on)
    assert.equal("e", base_of(fi.gather(s, { 1, 0, 1 })))
    local out = fi.empty({ 2, 4 }, on)
    local graph = fi.capture(function() fi.gather(s, ids, { out = out }) end, { stream = fi.current_stream(device) })
    write(s, 2)
    graph:replay()
    assert.equal("2", base_of(out))
    write(s:narrow(1, 1, 1), "e")
    local mixed = fi.gather(s, { 0, 0 })
    refuses("s_a was gathered from LSEs in base 2 and in base e", merge, mixed, mixed)
    assert.equal("e", base_of(merge(mixed, mixed, E)))
  end)

  local function capture(fn) return fi.capture(fn, { stream = fi.current_stream(device) }) end
  local function replay(graph) graph:replay { stream = fi.current_stream(device) } end

  describe("a choice among LSEs", function()
    local function low(rows) return fi.full({ rows, 4 }, -9, on) end

    -- Each is given LSEs that all equal log(3), and gives them back.
    local choices = {
      where = function(s, into) return fi.where(fi.full({ 1 }, true, "bool", on), s, low(2), into) end,
      ["where not"] = function(s, into) return fi.where(fi.zeros({ 1 }, "bool", on), low(2), s, into) end,
      clamp = function(s, into) return s:clamp(-9, 9, into) end,
      maximum = function(s, into) return low(2):maximum(s, into) end,
      relu = function(s, into) return s:relu(into) end,
      index_copy = function(s, into) return s:index_copy(1, fi.zeros({ 1 }, "i32", on), low(1):fill(math.log(3)), into) end,
    }

    local function check(s, name) assert.near(math.log(6), merge(s, s)[1][1]:item(), 1e-5, name) end

    it("keeps their base in a new result, in another's place and in their own", function()
      for name, choose in pairs(choices) do
        local s = lses "e"
        check(choose(s, {}), name)
        check(choose(s, { out = lses(2) }), name)
        check(choose(s, { out = s }), name)
      end
      check(lses("e"):max(1, { keepdim = true }), "max")
      if device == "cpu" then check(fi.topk(lses "e", 4), "topk") end
    end)

    it("keeps in place the base that they have at a replay", function()
      for name, choose in pairs(choices) do
        local s = lses(2)
        local graph <close> = capture(function() choose(s, { out = s }) end)
        write(s, "e")
        replay(graph)
        check(s, name)
      end
    end)

    it("does not take the base of one for all", function()
      local a, b = lses "e", lses "e"
      a:maximum(lses(2), { out = a })
      b:index_copy(1, { 0 }, lses(2):narrow(1, 1, 1), { out = b })
      refuses("s_a was gathered from LSEs in base 2 and in base e", merge, a, a)
      refuses("s_a was gathered from LSEs in base 2 and in base e", merge, b, b)
      local plain = low(2):clamp(-9, 9, { out = lses "e" })
      values.check_near(-8, merge(plain, plain), 0, 1e-5) -- in base 2
    end)
  end)

  describe("a merge with no lse_base", function()
    local q, kv, parts, want_out, want_lse

    setup(function()
      q, kv = random({ 2, 4, 64 }, 1), random({ 32, 2, 64 }, 2)
      parts = { kv:narrow(1, 1, 5), kv:narrow(1, 6, 27) }
      want_out, want_lse = fi.attention(q, kv, kv, E)
    end)

    local function check(out, lse)
      values.check_near(values.flat(want_out), out, 0, 1e-2)
      values.check_near(values.flat(want_lse), lse, 0, 1e-3)
      assert.equal("e", base_of(lse))
    end

    it("follows attention and plans, also in place", function()
      local v_a, s_a = fi.attention(q, parts[1], parts[1], E)
      local v_b, s_b = fi.plan(q, parts[2], parts[2], E):run(q, parts[2], parts[2])
      check(fi.merge_state(v_a, s_a, v_b, s_b))
      check(fi.merge_state(v_a, s_a, v_b, s_b, { out = v_a, lse = s_a }))
    end)

    it("follows states that were written or copied into a stack, beside an empty one", function()
      local v, s = fi.zeros({ 2, 3, 4, 64 }, "f16", on), fi.full({ 2, 3, 4 }, -math.huge, on)
      fi.attention(q, parts[1], parts[1], { lse_base = "e", out = v:select(2, 3), lse = s:select(2, 3) })
      local v_b, s_b = fi.attention(q, parts[2], parts[2], E)
      v:select(2, 1):copy(v_b)
      s:select(2, 1):copy(s_b)
      check(fi.merge_states(v, s))
      check(fi.merge_states(v, s:view({ -1 }):clone():view { 2, 3, 4 }))
    end)

    it("follows in a graph, and from one graph to another", function()
      local first, v_a, s_a = capture(function() return fi.attention(q, parts[1], parts[1], E) end)
      local second, v_b, s_b = capture(function() return fi.attention(q, parts[2], parts[2], E) end)
      local third, out, lse = capture(function() return fi.merge_state(v_a, s_a:clone(), v_b, s_b:clone()) end)
      for _, graph in ipairs { first, second, third } do
        replay(graph)
      end
      check(out, lse)
    end)

    it(
      "takes base 2 for LSEs from elsewhere",
      function() values.check_near(4, merge(fi.full({ 1, 1 }, 3, on), fi.full({ 1, 1 }, 3, on)), 0, 1e-5) end
    )
  end)

  describe("the base of an LSE", function()
    it("is set by each op that gives one", function()
      local q, k, md = random({ 2, 4, 64 }, 1), random({ 4, 16, 2, 64 }, 2), fi.full({ 2, 4, 2 }, 1, on)
      assert.same({ "e", "2" }, { base_of(fi.logsumexp(md)), base_of(fi.lse_from_md(md)) })
      for _, base in ipairs { "2", "e" } do
        local options = { lse_base = base, block_table = { { 0 }, { 1 } }, kv_lens = { 3, 9 } }
        assert.equal(base, base_of(select(2, fi.attention(q, k, k, options))))
        options.prefix = { block_table = { { 2 } }, kv_lens = { 16 } }
        assert.equal(base, base_of(select(2, fi.cascade(q, k, k, options):run(q, k, k))))
        assert.equal(base, base_of(fi.lse_from_md(md, { lse_base = base })))
        assert.equal(base, base_of(fi.logsumexp(md, { lse_base = base })))
        assert.equal(base, base_of(merge(fi.zeros({ 2, 4 }, on), fi.zeros({ 2, 4 }, on), { lse_base = base })))
      end
    end)

    it("survives views and copies", function()
      local s = lses "e"
      for i, same in ipairs {
        s:view { 4, 2 },
        s:transpose(1, 2):narrow(1, 2, 2),
        s:transpose(1, 2):clone(),
        s:to("bf16"):to "f32",
        s:transpose(1, 2):to("f64", "cpu"):to("f32", device),
        fi.zeros({ 2, 4, 3 }, on):select(3, 2):copy(s:to "cpu"),
        s:narrow(2, 1, 3):copy(s:narrow(2, 2, 3)),
      } do
        assert.equal("e", base_of(same), i)
      end
    end)

    it("must be the same in all of a merge's inputs, and in its lse_base", function()
      local out = fi.full({ 2, 4 }, 7, on)
      refuses("merge_state: s_b holds LSEs in base 2, but s_a in base e", merge, lses "e", lses(2), { lse = out })
      refuses("s_a holds LSEs in base e, but lse_base is 2", merge, lses "e", lses "e", { lse_base = 2, lse = out })
      refuses("s_b holds LSEs in base 2, but lse_base is e", merge, fi.zeros({ 2, 4 }, on), lses(2), E)
      values.check_near(7, out, 0, 0)
      local stack = fi.empty({ 2, 2, 4 }, on)
      write(stack:select(2, 1), 2)
      write(stack:select(2, 2), "e")
      refuses(
        "merge_states: s holds LSEs in base 2 and in base e",
        fi.merge_states,
        fi.zeros({ 2, 2, 4, 8 }, on),
        stack
      )
      write(stack:select(2, 1), "e")
      assert.equal("e", base_of(stack))
    end)

    it("is forgotten when another op overwrites it, but not when one is refused", function()
      local x, ids = fi.full({ 2, 4 }, 1, on), fi.tensor({ 0, 1 }, "i32", on)
      local weight = x:select(1, 1)
      for name, overwrite in pairs {
        fill = function(s) s:fill(0) end,
        copy = function(s) s:copy(x) end,
        upload = function(s) s:copy(x:to "cpu") end,
        abs = function(s) s:abs { out = s } end,
        sum = function(s) fi.zeros({ 2, 4, 3 }, on):sum(3, { out = s }) end,
        softmax = function(s) fi.softmax(s, { out = s }) end,
        gather = function(s) fi.gather(x, ids, { out = s }) end,
        rmsnorm = function(s) fi.rmsnorm(x, weight, { out = s }) end,
        residual = function(s) fi.rmsnorm(x, weight, { residual = s }) end,
        rope = function(s) fi.rope(s:view { 2, 1, 4 }, nil, ids) end,
        merged_values = function(s)
          local v, zeros = x:view { 2, 1, 4 }, fi.zeros({ 2, 1 }, on)
          fi.merge_state(v, zeros, v, zeros, { out = s:view { 2, 1, 4 } })
        end,
        map = device ~= "cpu" and function(s) fi.map("s + 1", { s = s }, { out = s }) end or nil,
        matmul = device == "cpu" and function(s) fi.matmul(x, fi.zeros({ 4, 4 }, on), { out = s }) end or nil,
      } do
        local s = lses "e"
        overwrite(s)
        assert.equal("unknown", base_of(s), name)
      end
      local s = lses "e"
      refuses("out overlaps", s.abs, s:view({ 4, 2 }):transpose(1, 2), { out = s })
      assert.equal("e", base_of(s))
    end)

    it("changes at each replay, and not at the capture", function()
      local s, source, copy = lses(2), fi.zeros({ 2, 4 }, on), lses(2)
      local graph = capture(function()
        write(s, "e")
        copy:copy(source)
      end)
      assert.same({ "2", "2" }, { base_of(s), base_of(copy) })
      replay(graph)
      assert.same({ "e", "unknown" }, { base_of(s), base_of(copy) })
      write(s, 2)
      write(source, "e")
      replay(graph)
      assert.same({ "e", "e" }, { base_of(s), base_of(copy) })
    end)

    it("is checked in a capture, and again by a replay", function()
      refuses("s_a holds LSEs in base 2, but lse_base is e", capture, function() merge(lses(2), lses(2), E) end)
      local s, other = lses(2), lses(2)
      local following = capture(function()
        other:fill(0)
        merge(s, s)
      end)
      local natural, result = capture(function() return merge(s, s, E) end)
      refuses("s_a holds LSEs in base 2, but lse_base is e", replay, natural)
      write(s, "e")
      refuses("a merge was captured for LSEs in base 2, but would now take them in base e", replay, following)
      assert.equal("2", base_of(other))
      replay(natural)
      values.check_near(math.log(6), result, 0, 1e-5)
    end)

    it("is kept for each element, whichever views write, copy and read it", function()
      local SHAPES = { { 4, 3, 6 }, { 2, 6, 6 }, { 12, 2, 3 }, { 1, 1, 72 }, { 8, 9, 1 } }
      local places = fi.empty({ 72 }, "i32", { device = "cpu" })
      for i = 1, 72 do
        places:select(1, i):fill(i)
      end
      local buffers, models = { fi.zeros({ 72 }, on), fi.zeros({ 72 }, on) }, { {}, {} }
      math.randomseed(1)

      -- Two random views of one shape, each with its model and its elements' places in that.
      local function choose()
        local shape, sizes, chosen = SHAPES[math.random(#SHAPES)], {}, {}
        local a, b = math.random(3), math.random(3)
        for dim, size in ipairs(shape) do
          sizes[dim] = math.random(2) == 1 and size or math.random(size)
        end
        for i = 1, 2 do
          local which = math.random(2)
          local view, at = buffers[which]:view(shape), places:view(shape)
          for dim, n in ipairs(sizes) do
            local first = math.random(shape[dim] - n + 1)
            view, at = view:narrow(dim, first, n), at:narrow(dim, first, n)
          end
          chosen[i] = { view = view:transpose(a, b), at = values.flat(at:transpose(a, b)), model = models[which] }
        end
        return chosen[1], chosen[2]
      end

      local function change(to, from)
        local action, held = ({ "2", "e", "fill", "copy", "copy" })[math.random(5)], {}
        if action == "copy" then
          to.view:copy(from.view)
        elseif action == "fill" then
          to.view:fill(0)
        else
          write(to.view, action)
        end
        for i, place in ipairs(from.at) do
          held[i] = action == "copy" and from.model[place] or #action == 1 and action or nil
        end
        for i, place in ipairs(to.at) do
          to.model[place] = held[i]
        end
      end

      for round = 1, device == "cpu" and 1500 or 60 do
        local a, b = choose()
        if round % 3 == 0 then
          local c, d = choose()
          replay(capture(function()
            change(a, b)
            change(c, d)
          end))
        else
          change(a, b)
        end
        for _, read in ipairs { choose() } do
          local want = "unknown"
          for _, place in ipairs(read.at) do
            local held = read.model[place]
            if held and held ~= want then want = want == "unknown" and held or "both" end
          end
          assert.equal(want, base_of(read.view), round)
        end
      end
    end)
  end)
end)
