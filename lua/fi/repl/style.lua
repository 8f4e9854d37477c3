-- Colour and width. Until the REPL finds a terminal, text stays plain.
local _ENV = require "fi.repl.standard"

local style = { width = 80, colors_output = false, colors_errors = false }

local CODES = { heading = "1", name = "36", string = "32", number = "33", faint = "2", error = "31" }

---@param on boolean
---@param role string
---@param text string
---@return string
local function paint(on, role, text) return on and text ~= "" and ("\27[%sm%s\27[0m"):format(CODES[role], text) or text end

---@param role "heading"|"name"|"string"|"number"|"faint"
---@param text string
---@return string
function style.paint(role, text) return paint(style.colors_output, role, text) end

---@param message string
---@return string
function style.error(message) return paint(style.colors_errors, "error", message) end

---@param text string
---@return integer cells
function style.length(text) return #text:gsub("\27%[%d+m", ""):gsub("[\x80-\xBF]", "") end

---Fills lines with `words`, with a space between two.
---@param words string[]
---@param first string what starts the first line
---@param indent string what starts the others
---@return string
function style.fill(words, first, indent)
  local text, used, gap = first, style.length(first), ""
  for _, word in ipairs(words) do
    if gap ~= "" and used + 1 + style.length(word) >= style.width then
      text, used, gap = text .. "\n" .. indent, #indent, ""
    end
    text, used, gap = text .. gap .. word, used + #gap + style.length(word), " "
  end
  return text
end

return style
