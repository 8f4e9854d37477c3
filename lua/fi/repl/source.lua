-- What Lua's own parser says of typed text.
local _ENV = require "fi.repl.standard"

local source = { NAME = "=stdin", KEYWORDS = {} }

for word in
  ([[and break do else elseif end false for function goto if in local nil not or repeat return then true until
    while]]):gmatch "%a+"
do
  source.KEYWORDS[word] = true
end

---@param key any
---@return boolean
function source.is_name(key)
  return type(key) == "string" and key:find "^[%a_][%w_]*$" ~= nil and not source.KEYWORDS[key]
end

---@param text string
---@return boolean
---@return string? problem
function source.compiles(text)
  local chunk, problem = load(text, source.NAME, "t")
  return chunk ~= nil, problem
end

---Makes an expression return its values.
---@param text string
---@return string? code if it is complete
---@return string? problem
---@return boolean? unfinished whether more lines could mend it
function source.parse(text)
  local is_expression, as_expression = source.compiles("return " .. text)
  if is_expression then return "return " .. text end
  local is_statement, as_statement = source.compiles(text)
  if is_statement then return text end
  for _, problem in ipairs { as_statement, as_expression } do
    if problem:find "<eof>$" then return nil, problem, true end
  end
  return nil, as_statement, false
end

---Whether a line, such as `:narrow(1, 1, 2)`, goes on with what is complete already.
---@param text string
---@param line string
---@return boolean
local function continues(text, line)
  local word = line:match "^%s*([%a_][%w_]*)"
  if word then return word == "and" or word == "or" end
  local code, _, unfinished = source.parse(text .. "\n" .. line)
  return code ~= nil or unfinished == true
end

---Cuts a block into statements at the ends of lines, so that each prints, and an error loses none before it.
---@param block string
---@return string[]
function source.split(block)
  local statements, text = {}, nil
  for line in (block .. "\n"):gmatch "(.-)\n" do
    if text and source.parse(text) and not continues(text, line) then
      statements[#statements + 1], text = text, nil
    end
    text = text and text .. "\n" .. line or line
  end
  statements[#statements + 1] = text
  return statements
end

---Whether what follows `code` would be a statement of the chunk itself, and in no block, string or comment.
---@param code string
---@return boolean
function source.ends_at_top(code) return source.compiles(code) and not source.compiles(code .. " )") end

return source
