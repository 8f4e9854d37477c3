-- What the calls of tables and plots share: checks of arguments, errors that name the call, and saves.
local file = require "fi.internal.file"
local text = require "fi.output.text"

local call = {}

local Refusal = { __tostring = function(refusal) return refusal.message end }

---@param format string
---@param ... any
function call.refuse(format, ...) error(setmetatable({ message = format:format(...) }, Refusal)) end

---Gives what `fn(...)` gives. A refusal becomes an error of `name`, at the line that called the function which
---tail-calls this one. Other errors, such as Ctrl-C's, pass as they are.
---@generic T
---@param name string
---@param fn fun(...): T
---@param ... any
---@return T
function call.run(name, fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then return result end
  if getmetatable(result) == Refusal then error(("%s: %s"):format(name, result), 2) end
  error(result, 0)
end

---As call.run, for the method `name` of `class`.
---@param class table
---@param name string
---@param fn function
---@param self any
---@param ... any
---@return any
function call.method(class, name, fn, self, ...)
  local full_name = class.__name:sub(#"fi." + 1) .. ":" .. name
  if getmetatable(self) ~= class then error(full_name .. ": call it with a colon, not a dot", 2) end
  return call.run(full_name, fn, self, ...)
end

---A value as an error shows it.
---@param value any
---@return string
function call.describe(value)
  if type(value) == "string" then return ("'%s'"):format(text.shorten(text.clean(value), 60)) end
  if type(value) == "number" then return text.exact(value) end
  return (value == nil or type(value) == "boolean") and tostring(value) or "a " .. type(value)
end

---@param holds any
---@param name string
---@param wanted string
---@param value any
function call.expect(holds, name, wanted, value)
  if not holds then call.refuse("%s must be %s, but it is %s", name, wanted, call.describe(value)) end
end

---The edits that turn one word into the other; a swap of neighbours is one.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    local row = { [0] = i }
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      row[j] = i == 0 and j or math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + change)
      if i > 1 and j > 1 and a:sub(i - 1, i) == b:sub(j - 1, j):reverse() then
        row[j] = math.min(row[j], rows[i - 2][j - 2] + 1)
      end
    end
    rows[i] = row
  end
  return rows[#a][#b]
end

---The end of an error about `typed`: the nearest of `names`, or all of them if none is near.
---@param typed any
---@param names any[]
---@return string
function call.suggest(typed, names)
  local word, shown = tostring(typed):sub(1, 64), {}
  local nearest, least = nil, #word // 3 + 2
  for i, name in ipairs(names) do
    local edits = distance(word, tostring(name):sub(1, 64))
    if edits < least and edits < #word then
      nearest, least = name, edits
    end
    shown[i] = text.clean(tostring(name))
  end
  if nearest then return ("(did you mean %s?)"):format(call.describe(nearest)) end
  return ("(there are: %s)"):format(text.shorten(table.concat(shown, ", "), 200))
end

---@alias fi.output.Kind { [1]: string, [2]: fun(value: any): any } what a value must be, in words and as a test

---@type table<string, fi.output.Kind>
call.kinds = {
  string = { "a string", function(value) return type(value) == "string" end },
  boolean = { "true or false", function(value) return type(value) == "boolean" end },
  list = { "a list", function(value) return type(value) == "table" and (value[1] ~= nil or not next(value)) end },
  field = { "a field's name", function(value) return type(value) == "string" or math.type(value) == "integer" end },
}

---@param least integer
---@param most integer
---@return fi.output.Kind
function call.integer(least, most)
  return {
    ("an integer from %d to %d"):format(least, most),
    function(value) return type(value) == "number" and value % 1 == 0 and least <= value and value <= most end,
  }
end

---A checked copy of a table of options.
---@param given any
---@param kinds table<string, fi.output.Kind>
---@param owner? string the option that this table is, if it is one
---@return table
function call.options(given, kinds, owner)
  call.expect(given == nil or type(given) == "table", owner or "the options", "a table", given)
  local options = {}
  for _, name in ipairs(text.sorted_keys(given or {})) do
    local kind, value = kinds[name], given[name]
    if not kind then
      local hint = call.suggest(name, text.sorted_keys(kinds))
      call.refuse("unknown option %s%s %s", call.describe(name), owner and " in " .. owner or "", hint)
    end
    call.expect(kind[2](value), owner and owner .. "." .. name or name, kind[1], value)
    options[name] = math.type(value) and math.tointeger(value) or value
  end
  return options
end

---The fields that any of the records has, in order.
---@param records table[]
---@return any[]
function call.fields(records)
  local fields = {}
  for _, record in ipairs(records) do
    for field in pairs(record) do
      fields[field] = true
    end
  end
  return text.sorted_keys(fields)
end

---Refuses a field that none of the records has, if there are any.
---@param records table[]
---@param field any
function call.expect_field(records, field)
  for _, record in ipairs(records) do
    if record[field] ~= nil then return end
  end
  if records[1] then
    call.refuse("no row has a field %s %s", call.describe(field), call.suggest(field, call.fields(records)))
  end
end

---A new list of the records in a list or in an fi.Table.
---@param rows any
---@return table[]
function call.records(rows)
  if type(rows) == "table" and (getmetatable(rows) or {}).__name == "fi.table" then rows = rows.rows end
  call.expect(type(rows) == "table", "rows", "a list of records", rows)
  if rows[1] == nil and next(rows) ~= nil then
    call.refuse("rows must be a list of records, but it has the key %s", call.describe((next(rows))))
  end
  local count, records = #rows, {}
  for key in pairs(rows) do
    if math.type(key) == "integer" then count = math.max(count, key) end
  end
  for i = 1, count do
    if type(rows[i]) ~= "table" then call.expect(false, ("rows[%d]"):format(i), "a record", rows[i]) end
    records[i] = rows[i]
  end
  return records
end

---Replaces the file at once with what the writer for its extension makes of `object`.
---@generic T
---@param object T
---@param path any
---@param writers table<string, fun(object: T): string>
---@return T object
function call.save(object, path, writers)
  call.expect(type(path) == "string" and not path:find "\0", "the path", "a file's name", path)
  local write = writers[path:lower():match "%.%w+$"]
  if not write then
    local extensions = table.concat(text.sorted_keys(writers), ", ")
    call.refuse("the path must end in one of %s, but it is %s", extensions, call.describe(path))
  end
  local saved, why = pcall(file.save, path, write(object), {})
  if not saved then call.refuse("%s: %s", text.clean(path), why) end
  return object
end

return call
