-- The annotations of the embedded files, by name and by value.
local _ENV = require "fi.repl.standard"
local fi = require "fi"
local read = require "fi.help.annotations"

local index = {
  ---Such as "fi.zeros", "fi.plot.line" and "Tensor:view".
  ---@type table<string, fi.help.Entry>
  functions = {},
  ---Such as "fi.Tensor".
  ---@type table<string, fi.help.Entry>
  classes = {},
}

---@type table<string, fi.help.Entry>
local by_place = {}

---Several files may each declare a part of one class.
---@param entry fi.help.Entry
local function add_class(entry)
  local known = index.classes[entry.name]
  if not known then
    index.classes[entry.name] = entry
    return
  end
  table.move(entry.fields, 1, #entry.fields, #known.fields + 1, known.fields)
  table.move(entry.text, 1, #entry.text, #known.text + 1, known.text)
end

---@param file string
---@param text string
local function add_file(file, text)
  local module = file:match "^fi/([%w_]+)%.lua$"
  local returned = module and (text:match "\nreturn%s+setmetatable%(%s*([%w_]+)" or text:match "\nreturn ([%w_]+)")
  local classes = {}
  for _, entry in ipairs(read(text)) do
    local owner, sign, key = entry.name:match "^([%w_]+)([.:]?)([%w_]*)$"
    local name
    if entry.parents then
      add_class(entry)
      classes[entry.variable or entry] = entry.name
      if returned and entry.variable == returned and entry.arguments then
        index.functions["fi." .. module] = setmetatable({ name = "fi." .. module }, { __index = entry })
      end
    elseif sign == ":" then
      name = classes[owner] and not key:find "^_" and classes[owner]:gsub("^fi%.", "") .. ":" .. key
    elseif owner == "fi" or owner and owner == returned then
      name = (owner == "fi" and "fi" or "fi." .. module) .. sign .. key
    end
    if name then
      entry.name, index.functions[name], by_place[("=%s:%d"):format(file, entry.line)] = name, entry, entry
    end
  end
end

do
  local sources, files = require "fi.native.sources", {}
  for file in pairs(sources) do
    local is_private = file:find "^fi/meta/native" or file:find "^fi/repl/" or file:find "^fi/help/"
    if file:find "^fi/" and not is_private then table.insert(files, file) end
  end
  table.sort(files)
  for _, file in ipairs(files) do
    add_file(file, sources[file])
  end
end

---@param kind string such as "tensor map"
---@return string class such as "TensorMap"
local function class_of_kind(kind) return (kind:gsub("%f[%a]%a", string.upper):gsub(" ", "")) end

---The function or the callable module that `value` is.
---@param value any
---@return fi.help.Entry?
function index.of_value(value)
  for name, each in next, fi do
    if rawequal(each, value) and type(name) == "string" and index.functions["fi." .. name] then
      return index.functions["fi." .. name]
    end
  end
  if type(value) ~= "function" then return nil end
  for kind, metatable in pairs(require("fi.native").metatables) do
    for name, method in pairs(metatable.methods) do
      if method == value then return index.functions[class_of_kind(kind) .. ":" .. name] end
    end
  end
  local about = debug.getinfo(value, "S")
  return by_place[about.source .. ":" .. about.linedefined]
end

---@param value any
---@return fi.help.Entry?
function index.class_of(value)
  local metatable = debug.getmetatable(value) or {}
  local kind = tostring(rawget(metatable, "__name")):match "^fi%.(.*)"
  if kind and index.classes["fi." .. class_of_kind(kind)] then return index.classes["fi." .. class_of_kind(kind)] end
  for _, method in next, metatable do
    local entry = type(method) == "function" and index.of_value(method)
    local class = entry and entry.name:match "^(.*):"
    if class then return index.classes["fi." .. class] end
  end
  return nil
end

---The fields of the classes that a type names, and of their parents.
---@param type string
---@return fi.help.Item[]
function index.fields(type)
  local fields, seen = {}, {}
  local function add(names)
    for name in names:gmatch "[%w_.]+" do
      local class = not seen[name] and index.classes[name]
      seen[name] = true
      for _, field in ipairs(class and class.fields or {}) do
        if not seen[field.name] then table.insert(fields, field) end
        seen[field.name] = true
      end
      if class then add(class.parents) end
    end
  end
  add(type)
  return fields
end

---@param class string
---@return boolean
local function has_methods(class)
  local start = class:gsub("^fi%.", "") .. ":"
  for name in pairs(index.functions) do
    if name:sub(1, #start) == start then return true end
  end
  return false
end

---The fields that a user writes in a table of this type. An object, such as a tensor, has none.
---@param type string
---@return fi.help.Item[]
function index.written_fields(type)
  local written = type:gsub("%b()", ""):gsub("%b<>", ""):gsub("[%w_.]+%[%]", "")
  return index.fields((written:gsub("fi%.[%w_.]+", function(class) return has_methods(class) and "" or nil end)))
end

---The options in a table at that place among the arguments. It may stand for a later one, past optional scalars.
---@param entry fi.help.Entry
---@param argument integer
---@return fi.help.Item[]
function index.options(entry, argument)
  for i = math.max(argument, 1), #entry.parameters do
    local fields = index.written_fields(entry.parameters[i].type)
    if #fields > 0 or not entry.parameters[i].optional then return fields end
  end
  return {}
end

return index
