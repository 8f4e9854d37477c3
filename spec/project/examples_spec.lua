local devices = require "spec.support.devices"
local lfs = require "lfs"
local project = require "spec.support.project"
local shell = require "spec.support.shell"
local tiny_llama = require "spec.support.tiny_llama"

local quote = shell.quote
local build = shell.build
local python = os.getenv "PYTHON" or "python3"

local function command_line(device, ...)
  local words = { "env", "FIRT_DEVICE=" .. device:match "%a+", "timeout", "300" }
  for _, word in ipairs { ... } do
    words[#words + 1] = quote(word)
  end
  return table.concat(words, " ") .. " 2>&1"
end

local function assert_prints(patterns, device, ...)
  local pipe = assert(io.popen(command_line(device, ...)))
  local output = pipe:read "a"
  assert(pipe:close(), output)
  for _, pattern in ipairs(patterns) do
    assert.matches(pattern, output)
  end
end

local function python_can(code) return os.execute(("%s -c %s 2>/dev/null"):format(quote(python), quote(code))) end

-- Starts reload_host on a script, which the test then edits.
local function start_host(device, folder)
  local program = command_line(device, build .. "/examples/reload_host", folder.path .. "/step.lua")
  local pipe = assert(io.popen("echo $$; exec " .. program))
  local host, process, seen = {}, assert(pipe:read "n"), {}

  -- The next line that matches `pattern`; it is an error if none does within ten seconds' worth of steps.
  function host.await(pattern)
    for _ = 1, 50 do
      local line = pipe:read "l" or error("the host ended after:\n" .. table.concat(seen, "\n"), 2)
      seen[#seen + 1] = line
      if line:match(pattern) then return line:match(pattern) end
    end
    error(("%q never showed in:\n%s"):format(pattern, table.concat(seen, "\n")), 2)
  end

  function host.result() return tonumber(host.await("^step %d+ on " .. device .. ": (.*)")) end

  function host.stop()
    if io.type(pipe) ~= "file" then return end
    os.execute(("kill -INT %d"):format(process))
    local rest = pipe:read "a"
    return pipe:close(), rest
  end

  return host
end

describe("the examples", function()
  it("are all run here", function()
    local spec = project.read "spec/project/examples_spec.lua"
    for example in lfs.dir "examples" do
      local name = example:match "^([^.].*)%.%a+$"
      if name then assert.is_truthy(spec:find("examples/" .. name, 1, true), example .. " has no test") end
    end
  end)

  devices.each(function(device)
    it("attention.lua checks and times a batch", function()
      local expected = { "planned on " .. device, "match the CPU reference", "%d us for each run" }
      assert_prints(expected, device, shell.fi, "examples/attention.lua")
    end)

    for _, example in ipairs {
      { "examples/document_mask.lua", "match a batch of separate ones", on_cpu = "needs a GPU" },
      { "examples/cub_kernel.lua", "out matches the reference", on_cpu = "it cannot run here" },
      { "examples/relative_bias.lua", "matches a window", on_cpu = "needs a GPU" },
      { "examples/shared_prefix.lua", "the cascade on " .. device .. " matches" },
      { "examples/tune_attention.lua", "a new plan takes the winner", on_cpu = "nothing to tune" },
      { "examples/context_parallel.lua", "rank 0 of 1 on " .. device .. ": prefill and 4 steps match" },
      { "examples/kv_shards.lua", "4 shards on " .. device .. " match" },
      { "examples/deepseek_layer.lua", "8 replays on " .. device .. ": the last matches" },
      { "examples/key_scales.lua", "NVFP4.*on " .. device .. " finer scales help" },
      { "examples/block_selection.lua", "on " .. device .. " the bounds beat chance" },
    } do
      it(
        example[1] .. " checks its own result",
        function() assert_prints({ device == "cpu" and example.on_cpu or example[2] }, device, shell.fi, example[1]) end
      )
    end

    it("llama.lua continues each prompt", function()
      local folder = shell.folder()
      finally(function() folder:remove() end)
      tiny_llama.write(folder, tiny_llama.weights())
      local expected = { "ABCD%S%S%S%S+\n%-%-%-\n<s>E%S%S%S%S+\n8 tokens in .* on " .. device }
      assert_prints(expected, device, shell.fi, "examples/llama.lua", folder.path, "ABCD", "<s>E", "-n", "4")
      expected = { "1 2 3 %d+ %d+\n2 tokens" }
      assert_prints(expected, device, shell.fi, "examples/llama.lua", folder.path, "1 2 3", "--ids", "-n", "2")
    end)

    it("decode.c gets two steps right", function()
      local expected = { "step 1 on " .. device .. ", with 32 and 5 keys: right", "with 33 and 6 keys: right" }
      assert_prints(expected, device, build .. "/examples/decode")
    end)

    it("reload_host.c takes a good edit, and survives broken ones", function()
      local script, folder = project.read "examples/reload_step.lua", shell.folder()
      local function edit(old, new)
        folder:write("next.lua", (script:gsub(old, new)))
        assert(os.rename(folder.path .. "/next.lua", folder.path .. "/step.lua"))
      end
      folder:write("step.lua", script)
      local host = start_host(device, folder)
      finally(function()
        host.stop()
        folder:remove()
      end)
      assert.equal(3.5, host.result())

      edit("window_left = %-1", "window_left = 3")
      host.await "^loaded"
      assert.equal(5.5, host.result())

      for _, broken in ipairs {
        { "local options", "local local", "step.lua:%d+: .* near 'local'" },
        { "causal", "casual", "unknown option 'casual'" },
        { "\n  return out", "\n  return 7", "must be a tensor, but it is 7" },
      } do
        edit(broken[1], broken[2])
        host.await("^error: .*" .. broken[3])
        assert.equal(5.5, host.result())
      end

      edit("window_left = %-1", "window_left = 0")
      host.await "^loaded"
      assert.equal(7, host.result())
      assert(host.stop())
    end)

    it("torch_attention.py agrees with PyTorch", function()
      if not python_can "import importlib.util as u; assert u.find_spec('firt')" then
        return pending "it needs the package firt; PYTHON names an interpreter that has it"
      end
      local expected = { "a call on " .. device .. " matches", "a Lua script on " .. device .. " matches" }
      assert_prints(expected, device, python, "examples/torch_attention.py")
    end)
  end)
end)

describe("scripts/large.lua", function()
  it(
    "runs its cases at small sizes",
    function()
      assert_prints({ "^ok  ", "\nok   sparse_prefill" }, "cpu", build .. "/fi", "scripts/large.lua", "--small")
    end
  )
end)
