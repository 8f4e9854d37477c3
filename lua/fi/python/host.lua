-- What the package firt does in Lua: it finds functions, reads the members of objects, and runs scripts.
local globals = _G
local _ENV = require "fi.repl.standard"
local fi = require "fi"
local native = require "fi.native"

local host = {}

local HOLD_NO_MEMORY = { stream = true, event = true, sequence = true, timing = true }

---@param value any that Python is to hold by reference
---@return string kind such as "function", "plan" or "" for any other object
---@return boolean holds_memory whether dropping it is worth a collection
function host.class_of(value)
  if type(value) == "function" then return "function", true end
  local kind = tostring(rawget(debug.getmetatable(value) or {}, "__name")):match "^fi%.(.*)" or ""
  return kind, not HOLD_NO_MEMORY[kind]
end

-- These bindings run Lua code, which may take long, or keep their arguments.
local RUN_LUA = { on = true, range = true, capture = true, load = true, save = true }

---A module of fi is loaded only when it is called.
---@param name string
---@param member? string
---@return function
---@return boolean is_brief
function host.function_of(name, member)
  if member then
    return function(...) return fi[name][member](...) end, false
  end
  if not getmetatable(fi).modules[name] then return fi[name], not RUN_LUA[name] end
  return function(...) return fi[name](...) end, false
end

---@param kind string
---@param name string
---@return function
---@return boolean is_brief
function host.method_of(kind, name)
  if native.metatables[kind] then return native.metatables[kind].methods[name], true end
  return function(self, ...) return self[name](self, ...) end, false
end

---@param object any
---@param key any
---@return any value
---@return boolean is_method a function that takes `self`, or that a class holds
function host.get(object, key)
  local value = object[key]
  if type(value) ~= "function" then return value, false end
  return value, type(object) ~= "table" or rawget(object, key) == nil or debug.getlocal(value, 1) == "self"
end

---@param object any
---@param key any
---@param value any
function host.set(object, key, value) object[key] = value end

---@param object any
---@return any[]
function host.keys(object)
  local keys = {}
  for key in pairs(type(object) == "table" and object or {}) do
    table.insert(keys, key)
  end
  return keys
end

---@param object any
---@return integer
function host.length(object) return #object end

---@param object any
---@param ... any
---@return any ...
function host.call(object, ...) return object(...) end

---@param object any
function host.close(object) local _ <close> = object end

---@param object any
---@return string
function host.address(object) return ("%p"):format(object) end

host.tostring = tostring

---@param path string
---@param ... any
---@return any ...
function host.run(path, ...)
  local script, problem = loadfile(path, "t")
  if not script then error("load: " .. problem, 0) end
  rawset(globals, "arg", { [0] = path, ... })
  return script(...)
end

---Describes the API, and then forgets the annotations, which would slow every full collection.
---@return fi.python.Function[]
function host.describe()
  local functions = require("fi.python.api").functions
  package.loaded["fi.python.api"], package.loaded["fi.repl.help"], package.loaded["fi.native.sources"] = nil, nil, nil
  return functions
end

return host
