-- Holds every file of lua/fi/meta/ and docs/ to what the module has. snippets_spec.lua runs the examples.
local common = require "spec.support.common"
local fi = require "fi"
local native = require "fi.native"
local project = require "spec.support.project"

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
    assert.equal(require "fi.pages", fi.pages)
    assert.equal(fi.pages, rawget(fi, "pages"))
    assert.same({}, { fi.npy, fi.internal, fi.meta, fi.native, fi.dkjson, fi[1] })
  end)
end)

describe("the annotations", function()
  local text = project.read_all("lua/fi/meta", "%.lua$")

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
    local declared = names_in(project.read "lua/fi/meta/attention.lua", "@field ([%w_]+)%?")
    for class in text:gmatch "@class fi%.%w*Options%f[%W].-\n\n" do
      declared = common.merge(declared, names_in(class, "@field ([%w_]+)"))
    end
    assert.same({}, missing(declared, options))
  end)
end)

describe("the manual", function()
  local text = project.read_all("docs", "%.md$")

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

  it("links only to files and headings that exist", function()
    local function anchors_in(page)
      local anchors = {}
      for heading in project.read(page):gmatch "%f[^\n%z]#+ ([^\n]*)" do
        anchors[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true
      end
      return anchors
    end
    for _, page in ipairs(project.pages()) do
      for file, anchor in project.read(page):gsub("```.-```", ""):gmatch "%]%(([%w_./-]*)#?([%w_-]*)%)" do
        local path = file == "" and page or page:gsub("[^/]*$", "", 1) .. file
        local is_left_out = not project.has_sources and not path:find "%.md$"
        assert(is_left_out or project.exists(path), page .. " links to " .. file)
        assert(anchor == "" or anchors_in(path)[anchor], page .. " links to " .. file .. "#" .. anchor)
      end
    end
  end)

  it("has each page in the README's table", function()
    local pages = names_in(table.concat(project.files("docs", "%.md$"), " "), "%S+")
    assert.same({}, missing(pages, names_in(project.read "README.md", "\n| %b[]%((.-)%)")))
  end)

  it("says what each script is for", function()
    local scripts = names_in(table.concat(project.files("scripts", "^scripts/[^/]*$"), " "), "scripts/(%S+)")
    assert.same({}, missing(scripts, names_in(project.read "docs/development.md", "`([%w_.]+)[` ]")))
  end)

  it("lists every variable that fi reads, as the man page does", function()
    if not project.has_sources then return pending "it needs the sources" end
    local code = project.read_all("runtime", "%.c$") .. project.read_all("lua", "%.lua$")
    local variables = names_in(code, '"(FIRT_[%u_]*%u)"')
    assert.is_true(variables.FIRT_DEVICE)
    for _, page in ipairs { "docs/api.md", "packaging/fi.1.in" } do
      assert.same({}, missing(variables, names_in(project.read(page), "FIRT_[%u_]+")), page)
    end
  end)
end)
