-- What was written or compiled for release 0.1.0 works with this build. spec/release/ has its headers, its examples,
-- and files that it saved.
local devices = require "spec.support.devices"
local fi = require "fi"
local project = require "spec.support.project"
local shell = require "spec.support.shell"
local tiny_llama = require "spec.support.tiny_llama"

local EXAMPLES, PROGRAMS = "spec/release/examples/", shell.build .. "/release/"

local function command_line(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = shell.quote(word)
  end
  return table.concat(quoted, " ") .. " 2>&1"
end

local function output_of(words)
  local pipe = assert(io.popen(command_line(words)))
  local output = pipe:read "a"
  assert(pipe:close(), output)
  return output
end

describe("the C interface", function()
  -- For each kind of fact, the numbers of each name: a struct's size; a field's offset, size and class of type; a
  -- constant's value; and 1 for a function that has its released type.
  local function facts_of(program)
    local facts = { struct = {}, field = {}, constant = {}, ["function"] = {} }
    for kind, name, numbers in output_of({ PROGRAMS .. program }):gmatch "(%S+) (%S+) ([^\n]*)" do
      facts[kind][name] = {}
      for number in numbers:gmatch "%S+" do
        table.insert(facts[kind][name], tonumber(number))
      end
    end
    return facts
  end

  local old, new
  setup(function()
    old, new = facts_of "old_layouts", facts_of "new_layouts"
  end)

  local function is_sized(struct) return (old.field[struct .. ".size"] or {})[1] == 0 end

  it("keeps each field's place, each constant's value and each function's type", function()
    assert.same({ 136, 8 }, { table.unpack(old.field["firt_attention_options.mask_mod"], 1, 2) })
    assert.same({ { 10 }, { -1 }, { 1 } }, { old.constant.FIRT_BOOL, old.constant.FIRT_CPU, old["function"].firt_copy })
    for _, kind in ipairs { "field", "constant", "function" } do
      for name, numbers in pairs(old[kind]) do
        assert.same(numbers, new[kind][name], name)
      end
    end
  end)

  it("grows only structs that start with their size, and only past their old end", function()
    for struct, size in pairs(old.struct) do
      -- firt_plan_configs() fills an array of configs, whose stride the host does not give.
      if not is_sized(struct) or struct == "firt_config" then assert.same(size, new.struct[struct], struct) end
    end
    for name, place in pairs(new.field) do
      local size = old.struct[name:match "[^.]*"]
      assert(
        old.field[name] or not size or place[1] >= size[1] or name:find "%.padding$", -- which is never read
        name .. " lies in what an older host leaves as padding"
      )
    end
  end)

  it("takes each sized struct at its released size", function()
    if not project.has_sources then return pending "the sizes are read in the sources" end
    local table_of_sizes = project.read "runtime/base/error.h"
    for struct, size in pairs(old.struct) do
      if is_sized(struct) then assert.equal(size[1], tonumber(table_of_sizes:match(struct .. ": (%d+)")), struct) end
    end
  end)
end)

describe("the release's saved files", function()
  it("give the winner of a tuning", function()
    local source = 'extern "C" __global__ void twice(float *x) { x[0] *= 2; }'
    local key =
      { name = "twice", source = source, problem = { n = 4 }, device = "cpu", file = "spec/release/tuning.txt" }
    assert.same({ BLOCK = 128 }, fi.tune.winner(key))
  end)

  it("give their tensors and metadata", function()
    local tensors, metadata = fi.load("spec/release/tensors.safetensors", { device = "cpu" })
    local values = { { 1, 0, 1 }, { 0, 0, 1 } }
    for _, dtype in ipairs { "f16", "bf16", "f32", "f64", "e4m3", "e5m2", "i32", "i64", "u8", "bool" } do
      assert.same({ dtype, values }, { tensors[dtype].dtype, tensors[dtype]:to("i32"):totable() })
    end
    assert.same({ layer = "7" }, metadata)
    assert.same(values, fi.load("spec/release/tensor.npy", { device = "cpu" }):totable())
  end)
end)

describe("the released examples", function()
  devices.each(function(device)
    local function on_device(...) return { "env", "FIRT_DEVICE=" .. device:match "%a+", "timeout", "300", ... } end

    it("decode.c gets two steps right", function()
      local output = output_of(on_device(PROGRAMS .. "decode"))
      assert.matches("step 1 on " .. device .. ", with 32 and 5 keys: right", output)
      assert.matches("with 33 and 6 keys: right", output)
    end)

    it("reload_host.c runs its script", function()
      local command = command_line(on_device(PROGRAMS .. "reload_host", EXAMPLES .. "reload_step.lua"))
      local pipe = assert(io.popen("echo $$; exec " .. command))
      local process, line = assert(pipe:read "n"), ""
      while line and not line:find "^step" and not line:find "^error" do
        line = pipe:read "l"
      end
      os.execute(("kill -INT %d"):format(process))
      local rest = pipe:read "a"
      assert(pipe:close(), rest)
      assert.equal(3.5, tonumber(line:match("^step %d+ on " .. device .. ": (.*)")), line)
    end)

    for _, example in ipairs {
      { "attention.lua", "match the CPU reference.*%d us for each run" },
      { "cub_kernel.lua", "out matches the reference", on_cpu = "it cannot run here" },
      { "document_mask.lua", "match a batch of separate ones", on_cpu = "needs a GPU" },
      { "kv_shards.lua", "4 shards on " .. device .. " match" },
      { "relative_bias.lua", "matches a window", on_cpu = "needs a GPU" },
      { "shared_prefix.lua", "the cascade on " .. device .. " matches" },
      { "tune_attention.lua", "a new plan takes the winner", on_cpu = "nothing to tune" },
    } do
      it(example[1] .. " checks its own result", function()
        local output = output_of(on_device(shell.fi, EXAMPLES .. example[1]))
        assert.matches(device == "cpu" and example.on_cpu or example[2], output)
      end)
    end

    it("llama.lua gives the tokens that today's example does", function()
      local folder = shell.folder()
      finally(function() folder:remove() end)
      tiny_llama.write(folder, tiny_llama.weights())
      local function tokens(script)
        local modules = "LUA_CPATH_5_4=" .. package.cpath -- the tokenizer's, in a folder from `make dist`
        local output = output_of(on_device("env", modules, shell.fi, script, folder.path, "1 2 3", "--ids", "-n", "4"))
        return assert(output:match "1 2 3 %d+ %d+ %d+ %d+\n", output)
      end
      assert.equal(tokens "examples/llama.lua", tokens(EXAMPLES .. "llama.lua"))
    end)

    it("torch_attention.py agrees with PyTorch", function()
      local python = os.getenv "PYTHON" or "python3"
      if not pcall(output_of, { python, "-c", "import importlib.util as u; assert u.find_spec('torch')" }) then
        return pending "it needs PyTorch; PYTHON names an interpreter that has it"
      end
      local output = output_of(on_device(python, EXAMPLES .. "torch_attention.py", shell.build .. "/libfirt.so"))
      assert.matches("a run after an update on " .. device:match "%a+" .. " matches", output)
    end)
  end)
end)
