-- The API as Python sees it, from the LuaLS annotations: signatures, docstrings and a type stub.
local help = require "fi.repl.help"

---@class fi.python.Parameter
---@field name string
---@field type string in Python
---@field optional boolean
---@field note string

---@class fi.python.Function
---@field owner string a class, a module of fi, or ""
---@field kind? string that of the class
---@field name string
---@field parameters fi.python.Parameter[]
---@field keywords fi.python.Parameter[]
---@field options_at? integer the first parameter that keywords may stand for, from 0
---@field later_options string[] the keywords that stand for a second table
---@field has_varargs boolean
---@field result string its type
---@field doc string

local api = {
  ---@type fi.python.Function[]
  functions = {},
}

-- Types

local PLAIN = {
  integer = "int",
  number = "float",
  string = "str",
  boolean = "bool",
  ["nil"] = "None",
  ["function"] = "Callable[..., Any]",
  ["fi.Tensor"] = "Tensor",
  ["fi.Device"] = "str",
  ["fi.Dtype"] = "str",
}
local ALSO_TAKES = { ["fi.Device"] = "torch.device", ["fi.Dtype"] = "torch.dtype", ["fi.Stream"] = "torch.cuda.Stream" }

local aliases, objects = {}, {}
for _, text in pairs(require "fi.native.sources") do
  for name, type in text:gmatch "\n%-%-%-@alias (%S+) ([^\n]*)" do
    aliases[name] = type:gsub(", ", ","):match "^%S*"
  end
end

-- A class is public if a public function gives one. A tensor becomes torch's.
local has_methods = {}
for name in pairs(help.functions) do
  has_methods["fi." .. (name:match "^(%a+):" or "")] = not name:find "^Tensor:"
end
local function add_objects(prefix)
  for name, entry in pairs(help.functions) do
    local type = name:find(prefix) and entry.results[1] and entry.results[1].type or "nil"
    if has_methods[type] and not objects[type] then
      objects[type] = type:sub(#"fi." + 1)
      add_objects("^" .. objects[type] .. ":")
    end
  end
end
add_objects "^fi%."

---@param type string
---@return string[] alternatives
local function split_union(type)
  local parts, depth, first = {}, 0, 1
  for at, sign in (type .. "|"):gmatch "()([|(){}<>])" do
    depth = depth + (sign:find "[({<]" and 1 or sign == "|" and 0 or -1)
    if sign == "|" and depth == 0 then
      parts[#parts + 1], first = type:sub(first, at - 1), at + 1
    end
  end
  return parts
end

---@param type string in LuaLS
---@param is_result? boolean
---@return string
local function python_type(type, is_result)
  local function single(name)
    local item, value = name:match "^(.*)%[%]$", name:match "^table<[^,]*, ?(.*)>$"
    if name:find "^fun%(" then return PLAIN["function"] end
    if item then return (is_result and "list[%s]" or "Sequence[%s]"):format(python_type(item, is_result)) end
    if value then return (is_result and "dict[str, %s]" or "Mapping[str, %s]"):format(python_type(value, is_result)) end
    if name:find "^%b()$" then return python_type(name:sub(2, -2), is_result) end
    if name:find '^"' or name:find "^%d" or name == "false" then
      return ("Literal[%s]"):format(name == "false" and "False" or name)
    end
    local known = PLAIN[name] or objects[name] or aliases[name] and python_type(aliases[name], is_result) or "Any"
    return not is_result and ALSO_TAKES[name] and known .. " | " .. ALSO_TAKES[name] or known
  end
  local parts = {}
  for i, name in ipairs(split_union((type:gsub("%?$", "|nil")))) do
    parts[i] = single(name)
  end
  local union, joins = table.concat(parts, " | "), 1
  while joins > 0 do
    union, joins = union:gsub("(Literal%[[^%]]*)%] | Literal%[", "%1, ")
  end
  return union
end

-- Functions

---@param text string
---@return string
local function in_python(text) return (text:gsub("%f[%w]nil%f[%W]", "None"):gsub("%f[%w]fi%.(%l)", "firt.%1")) end

---@param item fi.help.Item
---@return fi.python.Parameter
local function parameter_of(item)
  return { name = item.name, type = python_type(item.type), optional = item.optional == true, note = item.note }
end

---@param results fi.help.Item[]
---@return string
local function result_type(results)
  local types = {}
  for i, result in ipairs(results) do
    if result.name == "..." or result.type:find "%?$" and #results > 1 then return "Any" end -- their number varies
    types[i] = python_type(result.type, true)
  end
  return #types > 1 and ("tuple[%s]"):format(table.concat(types, ", ")) or types[1] or "None"
end

---@param title string
---@param items { name: string, type: string, note: string }[]
---@return string
local function section(title, items)
  local lines = { "\n\n" .. title .. ":" }
  for i, item in ipairs(items) do
    local start = item.name ~= "" and ("%s (%s)"):format(item.name, item.type) or item.type
    lines[i + 1] = "    " .. start .. (item.note ~= "" and ": " .. item.note or "")
  end
  return #items > 0 and table.concat(lines, "\n") or ""
end

---@param name string
---@param entry fi.help.Entry
---@return fi.python.Function
local function describe(name, entry)
  local owner, sign, key = name:gsub("^fi%.", ""):match "^([%w_]-)([.:]?)([%w_]*)$"
  local parameters, keywords, later_options, results, seen, options_at = {}, {}, {}, {}, {}, nil
  for i, item in ipairs(entry.parameters) do
    if item.name ~= "..." then parameters[i] = parameter_of(item) end
    seen[item.name] = true
  end
  for i, item in ipairs(entry.parameters) do
    if item.name == "options" or item.name == "tables" then
      options_at, parameters[i].optional = options_at or i - 1, true
      for _, field in ipairs(help.written_fields(item.type)) do
        if not seen[field.name] then table.insert(keywords, parameter_of(field)) end
        if options_at < i - 1 then table.insert(later_options, field.name) end
        seen[field.name] = true
      end
    end
  end
  for i, item in ipairs(entry.results) do
    results[i] = { name = item.name, type = python_type(item.type, true), note = item.note }
  end
  local doc = table.concat(entry.text, "\n") .. section("Args", parameters) .. section("Keyword Args", keywords)
  return {
    owner = owner,
    kind = sign == ":" and (owner == "PagePool" and "pool" or owner:gsub("(%l)(%u)", "%1 %2"):lower()) or nil,
    name = key,
    parameters = parameters,
    keywords = keywords,
    options_at = options_at,
    later_options = later_options,
    has_varargs = seen["..."] == true,
    result = result_type(entry.results),
    doc = in_python(doc .. section("Returns", results)):gsub("^\n+", ""),
  }
end

do
  local names = {}
  for name in pairs(help.functions) do
    if name:find "^fi%." or objects["fi." .. name:match "^[^:]*"] then table.insert(names, name) end
  end
  table.sort(names)
  for i, name in ipairs(names) do
    api.functions[i] = describe(name, help.functions[name])
  end
end

-- The stub

---@param fn fi.python.Function
---@param name string
---@param indent string that of a method, or ""
---@return string
local function definition(fn, name, indent)
  local words, has_default = { indent ~= "" and "self" or nil }, {}
  for i = #fn.parameters, 1, -1 do
    has_default[i] = fn.parameters[i].optional and has_default[i + 1] ~= false
  end
  for i, each in ipairs(fn.parameters) do
    local type = each.type .. (each.optional and " | None" or "")
    table.insert(words, ("%s: %s%s"):format(each.name, type, has_default[i] and " = None" or ""))
  end
  words[#words + 1] = fn.has_varargs and "*args: Any" or #fn.keywords > 0 and "*" or nil
  for _, each in ipairs(fn.keywords) do
    table.insert(words, ("%s: %s | None = None"):format(each.name, each.type))
  end
  local text = ('def %s(%s) -> %s:\n    r"""%s\n    """'):format(name, table.concat(words, ", "), fn.result, fn.doc)
  return indent .. text:gsub('\n(    r?""")', "\n" .. indent .. "%1")
end

---The declarations that follow the written part of firt/__init__.pyi.
---@return string
function api.stub()
  local lines, members, owners = {}, {}, {}
  for _, fn in ipairs(api.functions) do
    if fn.owner ~= "" and not members[fn.owner] then
      owners[#owners + 1], members[fn.owner] = fn, {}
    end
  end
  for _, fn in ipairs(api.functions) do
    if members[fn.owner] then
      table.insert(members[fn.owner], definition(fn, fn.name, "    "))
    elseif members[fn.name] then
      table.insert(members[fn.name], definition(fn, "__call__", "    "))
    elseif fn.name ~= "load" then
      table.insert(lines, definition(fn, fn.name, ""))
    end
  end
  for _, fn in ipairs(owners) do
    table.insert(lines, (fn.kind and "class %s(Object):" or "class _%s:"):format(fn.owner))
    for _, field in ipairs(fn.kind and help.classes["fi." .. fn.owner].fields or {}) do
      local is_public = field.name ~= "package" and field.name ~= "private"
      if is_public then table.insert(lines, ("    %s: %s"):format(field.name, python_type(field.type, true))) end
    end
    table.insert(lines, table.concat(members[fn.owner], "\n"))
    if not fn.kind then table.insert(lines, ("%s: _%s"):format(fn.owner, fn.owner)) end
  end
  return (table.concat(lines, "\n"):gsub("Sequence%[", "abc.%0")) -- fi has a class of that name
end

return api
