-- The text that help prints.
local _ENV = require "fi.repl.standard"
local fi = require "fi"
local index = require "fi.help.index"
local read = require "fi.help.annotations"
local style = require "fi.repl.style"

local WIDEST_TYPE = 24 -- that notes are aligned behind

local INTRODUCTION = 'help(fi.attention), help "attention", help(t.narrow) and help(plan) tell of a function or an '
  .. "object. At the prompt, locals persist, _ is the last value, and Ctrl-C stops a statement."

---@param text string
---@return string[]
local function words_of(text)
  local words = {}
  for word in text:gmatch "%S+" do
    words[#words + 1] = word
  end
  return words
end

---@param text string
---@return string
local function paragraph(text) return style.fill(words_of(text), "", "") end

---@param title string
---@param lines string[]
---@return string
local function section(title, lines)
  return #lines > 0 and style.paint("heading", title) .. "\n" .. table.concat(lines, "\n") or ""
end

---@param parts string[] of which some may be empty
---@return string
local function join(parts) return (table.concat(parts, "\n\n"):gsub("\n\n\n+", "\n\n"):gsub("\n+$", "")) end

---@param items fi.help.Item[]
---@return string[]
local function item_lines(items)
  local lines, names, types = {}, 0, 0
  for _, item in ipairs(items) do
    names, types = math.max(names, #item.name + 2), math.max(types, #item.type <= WIDEST_TYPE and #item.type or 0)
  end
  for i, item in ipairs(items) do
    local name = style.paint("name", item.name) .. (item.optional and "? " or "  ") .. (" "):rep(names - #item.name - 2)
    local start = "  " .. (names > 2 and name .. " " or "") .. style.paint("faint", item.type)
    start = start .. (" "):rep(types - #item.type) .. "  "
    lines[i] = style.fill(words_of(item.note), start, (" "):rep(names + types + 5)):gsub(" +$", "")
  end
  return lines
end

---@param entry fi.help.Entry
---@return string
local function signature(entry)
  local results = {}
  for i, result in ipairs(entry.results) do
    results[i] = result.name ~= "" and result.name or result.type
  end
  return ("%s(%s)%s"):format(entry.name, entry.arguments, #results > 0 and " -> " .. table.concat(results, ", ") or "")
end

---@param entry fi.help.Entry
---@return string
local function example_of(entry)
  local lines = {}
  for i, line in ipairs(entry.example) do
    lines[i] = "  " .. line
  end
  return section("Example", lines)
end

---@param entry fi.help.Entry
---@return string
local function function_page(entry)
  local parts = { style.paint("heading", signature(entry)), paragraph(table.concat(entry.text, " ")) }
  table.insert(parts, section("Arguments", item_lines(entry.parameters)))
  for _, parameter in ipairs(entry.parameters) do
    local title = parameter.name == "options" and "Options" or "Fields of " .. parameter.name
    table.insert(parts, section(title, item_lines(index.written_fields(parameter.type))))
  end
  table.insert(parts, section("Results", item_lines(entry.results)))
  table.insert(parts, example_of(entry))
  return join(parts)
end

---@param test fun(name: string): any
---@return string[] names of the functions that pass, in order
local function functions_where(test)
  local names = {}
  for name in pairs(index.functions) do
    if test(name) then table.insert(names, name) end
  end
  table.sort(names)
  return names
end

---@param start string
---@return string[] lines
local function signatures_from(start)
  local lines = functions_where(function(name) return name:sub(1, #start) == start end)
  for i, name in ipairs(lines) do
    lines[i] = "  " .. signature(index.functions[name])
  end
  return lines
end

---@param class fi.help.Entry
---@return string
local function class_page(class)
  return join {
    style.paint("heading", class.name),
    paragraph(table.concat(class.text, " ")),
    section("Fields", item_lines(index.fields(class.name))),
    section("Methods", signatures_from(class.name:gsub("^fi%.", "") .. ":")),
    example_of(class),
  }
end

---@return string
local function overview()
  local classes, seen = {}, {}
  local functions = functions_where(function(name) return name:find "^fi%." end)
  for i, name in ipairs(functions) do
    for _, result in ipairs(index.functions[name].results) do
      if index.classes[result.type] and not seen[result.type] then table.insert(classes, result.type:sub(4)) end
      seen[result.type] = true
    end
    functions[i] = name:sub(4)
  end
  table.sort(classes)
  return join {
    paragraph(INTRODUCTION),
    section("Functions of fi", { style.fill(functions, "  ", "  ") }),
    section("Objects", { style.fill(classes, "  ", "  ") }),
  }
end

---Takes "attention", "fi.plot.line", "narrow", "t:narrow", "plan:run", "Plan" and "fi.Config".
---@param wanted string
---@return string
local function page_of_name(wanted)
  local bare = wanted:gsub("^fi%.", "")
  if bare == "fi" or bare == "" then return overview() end
  local entry, in_module = index.functions["fi." .. bare], signatures_from("fi." .. bare .. ".")
  if entry then return join { function_page(entry), section("See also", in_module) } end
  if #in_module > 0 then return section("fi." .. bare, in_module) end
  if index.classes["fi." .. bare] then return class_page(index.classes["fi." .. bare]) end
  local spelling, word = bare:lower():gsub("%.", ":"), bare:match "[^.:]*$"
  local names = functions_where(function(name) return name:lower() == spelling end)
  if #names == 0 then names = functions_where(function(name) return name:match "[^.:]*$" == word end) end
  if #names == 1 then return function_page(index.functions[names[1]]) end
  if #names == 0 then names = functions_where(function(name) return name:lower():find(word:lower(), 1, true) end) end
  if #names == 0 then return ("Nothing is called '%s'; help() lists what there is."):format(wanted) end
  return section(("Nothing is called just '%s', but there are"):format(wanted), { style.fill(names, "  ", "  ") })
end

---A function of the user's own, by the annotations in its file.
---@param fn function
---@return string
local function page_of_other(fn)
  local about = debug.getinfo(fn, "S")
  local file <close> = about.source:find "^@" and io.open(about.source:sub(2)) or nil
  for _, entry in ipairs(read(file and file:read "a" or "")) do
    if entry.line == about.linedefined and entry.arguments then return function_page(entry) end
  end
  if about.what == "C" then return "It is a C function that is no part of fi." end
  return ("It is a function with no annotations, from line %d of %s."):format(about.linedefined, about.short_src)
end

---@param subject any
---@return string
local function page(subject)
  if type(subject) == "string" then return page_of_name(subject) end
  if subject == nil or rawequal(subject, fi) then return overview() end
  for name in pairs(getmetatable(fi).modules) do
    if rawequal(package.loaded["fi." .. name], subject) then return page_of_name(name) end
  end
  local entry, class = index.of_value(subject), index.class_of(subject)
  if entry then return function_page(entry) end
  if class then return class_page(class) end
  if type(subject) == "function" then return page_of_other(subject) end
  return ("It is a %s that is no part of fi; help() lists what there is."):format(type(subject))
end

return page
