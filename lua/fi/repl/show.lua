-- Values as brief text. No metamethod runs but __tostring.
local _ENV = require "fi.repl.standard"
local source = require "fi.repl.source"
local style = require "fi.repl.style"

local MOST_DEPTH = 3
local MOST_ITEMS = { 40, 12, 8 } -- of a table's array, and of its other fields, by depth
local MOST_LINES = 60
local LONGEST_STRING = 80
local ESCAPES = { ["\n"] = "\\n", ["\t"] = "\\t", ["\r"] = "\\r", ['"'] = '\\"', ["\\"] = "\\\\" }

---@param text string
---@return string
local function quote(text)
  local _, cut = text:find("^[\x80-\xBF]?[\x80-\xBF]?[\x80-\xBF]?", LONGEST_STRING + 1)
  local shown = text:sub(1, cut or #text)
  local unsafe = utf8.len(shown) and '[%c"\\]' or '[%c"\\\x80-\xFF]'
  local quoted = shown:gsub(unsafe, function(byte) return ESCAPES[byte] or ("\\x%02X"):format(byte:byte()) end)
  return style.paint("string", '"' .. quoted .. '"') .. (#shown < #text and ("... (%d bytes)"):format(#text) or "")
end

---@param value any
---@param field string
---@return any
local function metafield(value, field) return rawget(debug.getmetatable(value) or {}, field) end

---@param value any
---@return boolean
local function is_plain_table(value) return type(value) == "table" and not metafield(value, "__tostring") end

---One line. A tensor's values are not read, so nothing waits for a GPU.
---@param value any
---@return string
local function brief(value)
  if type(value) == "string" then return quote(value) end
  if type(value) == "number" or type(value) == "boolean" then return style.paint("number", tostring(value)) end
  if is_plain_table(value) then return next(value) == nil and "{}" or "{...}" end
  local is_tensor = type(value) == "userdata" and metafield(value, "__name") == "fi.tensor"
  local shown, text = pcall(is_tensor and require("fi.internal.print").heading or tostring, value)
  if not shown and is_tensor then text = tostring(value) end
  return "<" .. tostring(text):gsub("\n.*", " ...") .. ">"
end

---@param a any
---@param b any
---@return boolean
local function in_order(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" or type(a) == "string" then return a < b end
  return ("%p"):format(a) < ("%p"):format(b)
end

---@param value table
---@return integer length of its array
---@return any[] keys all others
local function keys_of(value)
  local length, keys = 0, {}
  while rawget(value, length + 1) ~= nil do
    length = length + 1
  end
  for key in next, value do
    if math.type(key) ~= "integer" or key < 1 or key > length then keys[#keys + 1] = key end
  end
  table.sort(keys, in_order)
  return length, keys
end

---@param items string[]
---@param indent string
---@param packs boolean whether items may share a line
---@return string
local function enclose(items, indent, packs)
  local line = "{ " .. table.concat(items, ", ") .. " }"
  if not line:find "\n" and #indent + style.length(line) < style.width - #indent * 4 then return line end
  for i, item in ipairs(items) do
    items[i] = item .. ","
  end
  local inner = indent .. "  "
  local body = packs and style.fill(items, inner, inner) or inner .. table.concat(items, "\n" .. inner)
  return "{\n" .. body .. "\n" .. indent .. "}"
end

---@param value any
---@param depth integer
---@param deepest integer
---@param open table<table, true> the tables that enclose it
---@return string
local function nested(value, depth, deepest, open)
  if open[value] then return style.paint("faint", "<cycle>") end
  if not is_plain_table(value) or depth > deepest or next(value) == nil then return brief(value) end
  local items, most, length, keys = {}, MOST_ITEMS[depth], keys_of(value)
  local packs = #keys == 0
  local function add_rest(count)
    if count > most then items[#items + 1] = style.paint("faint", ("... %d more"):format(count - most)) end
  end
  open[value] = true
  for i = 1, math.min(length, most) do
    items[i] = nested(rawget(value, i), depth + 1, deepest, open)
    packs = packs and type(rawget(value, i)) ~= "table"
  end
  add_rest(length)
  for i = 1, math.min(#keys, most) do
    local key = source.is_name(keys[i]) and style.paint("name", keys[i]) or "[" .. brief(keys[i]) .. "]"
    items[#items + 1] = key .. " = " .. nested(rawget(value, keys[i]), depth + 1, deepest, open)
  end
  add_rest(#keys)
  open[value] = nil
  return enclose(items, ("  "):rep(depth - 1), packs)
end

---As print would, but a table shows as many levels as fit on a page.
---@param value any
---@return string
local function show(value)
  if not is_plain_table(value) then return tostring(value) end
  local text = ""
  for deepest = MOST_DEPTH, 1, -1 do
    text = nested(value, 1, deepest, {})
    if select(2, text:gsub("\n", "")) < MOST_LINES then break end
  end
  return text
end

return show
