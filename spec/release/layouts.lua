-- Writes a C program that prints what a compiled host relies on in a folder of public headers, a fact on each line.
-- The headers, examples and saved files beside this one are those of release 0.1.0, and are never edited.
--
-- usage: fi layouts.lua HEADER...
local function declarations(paths)
  local texts = {}
  for i, path in ipairs(paths) do
    local file <close> = assert(io.open(path))
    texts[i] = file:read("a"):gsub("//[^\n]*", "")
  end
  return table.concat(texts, "\n")
end

local function fields_of(body)
  local names = {}
  for declaration in body:gmatch "([^;]+);" do
    for declarator in (declaration:match "%(%*([%w_]+)%)" or declaration):gsub("%b[]", ""):gmatch "[^,]+" do
      names[#names + 1] = assert(declarator:match "([%w_]+)%s*$", declaration)
    end
  end
  return names
end

local text = declarations(arg)
local released = {}
for _, path in ipairs(arg) do
  local frozen = arg[0]:gsub("[^/]*$", "include/" .. path:match "[^/]*$", 1)
  local file <close> = io.open(frozen)
  if file then table.insert(released, frozen) end
end

print [[
#include <stdio.h>

#include "firt_lua.h"

#define STRUCT(type) printf("struct " #type " %zu\n", sizeof(type));
#define FIELD(type, name) \
  printf("field " #type "." #name " %zu %zu %d\n", offsetof(type, name), sizeof(((type *)0)->name), \
         __builtin_classify_type(((type *)0)->name));
#define CONSTANT(name) printf("constant " #name " %d\n", (int)(name));
#define FUNCTION(name) \
  printf("function " #name " %d\n", __builtin_types_compatible_p(__typeof__(&name), __typeof__(&released_##name)));
]]

-- The release's prototypes, under other names.
local facts = {}
for start, name, parameters in declarations(released):gmatch "\n([%a][%w_ ]*[ *])(firt_[%w_]+)(%b());" do
  local is_callback = start:find "^typedef" -- C allows a typedef to be repeated only if it is the same
  print(("%s%s%s%s;"):format(start, is_callback and "" or "released_", name, parameters))
  if not is_callback then table.insert(facts, ("FUNCTION(%s)"):format(name)) end
end

for name, body in text:gmatch "typedef struct ([%w_]+) (%b{})" do
  table.insert(facts, ("STRUCT(%s)"):format(name))
  for _, field in ipairs(fields_of(body:sub(2, -2))) do
    table.insert(facts, ("FIELD(%s, %s)"):format(name, field))
  end
end
for body in text:gmatch "typedef enum [%w_]+ (%b{})" do
  for name in body:gmatch "[{,]%s*([%w_]+)" do
    table.insert(facts, ("CONSTANT(%s)"):format(name))
  end
end
for name in text:gmatch "#define (FIRT_[%w_]+) %(?%-?%d" do
  table.insert(facts, ("CONSTANT(%s)"):format(name))
end
print(("\nint main(void) {\n  %s\n}"):format(table.concat(facts, "\n  ")))
