-- Holds every file of lua/fi/meta/ and docs/ to what the module has.
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local lfs = require "lfs"
local native = require "fi.native"

local function read(path)
  local file <close> = assert(io.open(path))
  return file:read "a"
end

local function read_folder(folder)
  local texts = {}
  for name in lfs.dir(folder) do
    if name:find "%.lua$" or name:find "%.md$" then table.insert(texts, read(folder .. "/" .. name)) end
  end
  return table.concat(texts, "\n")
end

local function names_in(text, pattern)
  local names = {}
  for name in text:gmatch(pattern) do
    names[name] = true
  end
  return names
end

local function missing(wanted, present)
  local names = {}
  for name in pairs(wanted) do
    if not present[name] then table.insert(names, name) end
  end
  table.sort(names)
  return names
end

-- Sets of "fi.zeros" and "Tensor:view", of the fields of handles and results, and of options.
local functions, fields, options = {}, common.merge({ version = true }, fi.device_info "cpu"), {}
for name, value in pairs(common.merge(fi, getmetatable(fi).modules)) do
  functions["fi." .. name] = value and type(fi[name]) == "function" or nil
end
for kind, metatable in pairs(native.metatables) do
  local class = kind:gsub("%f[%a]%a", string.upper):gsub(" ", "")
  for name in pairs(metatable.methods) do
    functions[class .. ":" .. name] = true
  end
  fields = common.merge(fields, metatable.fields)
end
for _, names in ipairs { native.options, native.own_options } do
  for _, name in ipairs(names) do
    options[name] = true
  end
end

describe("the module", function()
  it("loads the Lua files of its own folder as fields, and no others", function()
    assert.equal(require "fi.cascade", fi.cascade)
    assert.equal(fi.cascade, rawget(fi, "cascade"))
    assert.same({}, { fi.npy, fi.internal, fi.meta, fi.native, fi.dkjson, fi[1] })
  end)
end)

describe("the annotations", function()
  local text = read_folder "lua/fi/meta"

  it("declare exactly the functions that there are", function()
    local declared =
      common.merge(names_in(text, "\nfunction (fi%.[%w_]+)%("), names_in(text, "\nfunction (%u%w*:[%w_]+)"))
    for name in pairs(getmetatable(fi).modules) do -- which annotate themselves
      declared["fi." .. name] = functions["fi." .. name]
    end
    assert.same({}, missing(functions, declared))
    assert.same({}, missing(declared, functions))
  end)

  it(
    "declare every field and option",
    function() assert.same({}, missing(common.merge(fields, options), names_in(text, "@field ([%w_]+)"))) end
  )

  it("declare no option that no call takes", function()
    local declared = names_in(read "lua/fi/meta/fi.lua", "@field ([%w_]+)%?")
    for class in text:gmatch "@class fi%.%w*Options%f[%W].-\n\n" do
      declared = common.merge(declared, names_in(class, "@field ([%w_]+)"))
    end
    assert.same({}, missing(declared, options))
  end)
end)

describe("the manual", function()
  local text = read_folder "docs"

  it("documents every function", function()
    local receivers = { Tensor = "t", Stream = "s", Event = "e", Graph = "g", Plan = "plan" }
    local calls, methods = names_in(text, "%f[%w](%a+[.:][%w_]+)"), names_in(text, "%w(:[%w_]+)")
    local documented = {}
    for name in pairs(functions) do
      local class, method = name:match "^(%w+)(:.*)"
      documented[name] = calls[name] or receivers[class] and calls[receivers[class] .. method]
      if class and not receivers[class] then documented[name] = methods[method] end
    end
    assert.same({}, missing(functions, documented))
  end)

  it("documents every field and option", function()
    local words = common.merge(names_in(text, "`%a+%.([%w_]+)`"), names_in(text, "`([%w_]+)[` ]"))
    assert.same({}, missing(common.merge(fields, options), words))
  end)

  -- Those that start with a comment on needing a GPU are run only if `on_gpu`, and the others only if not.
  local function run_examples(page, on_gpu)
    local count, env = 0, setmetatable({ print = tostring }, { __index = _G })
    local path = os.tmpname()
    finally(function() os.remove(path) end)
    for code in read(page):gmatch "```lua\n(.-)```" do
      if (code:find "^%-%- Needs a GPU" ~= nil) == on_gpu then
        code = code:gsub('"kv.safetensors"', function() return ("%q"):format(path) end)
        assert(load(code, code:match "[^\n]*", "t", env))()
        count = count + 1
      end
    end
    assert.is_true(count > 0)
  end

  it("has examples of the API that run", function() run_examples("docs/api.md", false) end)
  it("has examples of variants that run", function() run_examples("docs/variants.md", false) end)
  it("has examples of arithmetic that run", function() run_examples("docs/map.md", false) end)
  it("has examples of products that run", function() run_examples("docs/matmul.md", false) end)
  it("has examples of sampling that run", function() run_examples("docs/sampling.md", false) end)
  devices.gpu(function()
    it("has examples of mods that run", function() run_examples("docs/variants.md", true) end)
    it("has examples of maps that run", function() run_examples("docs/map.md", true) end)
  end)
end)
