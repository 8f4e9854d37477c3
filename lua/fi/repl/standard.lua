-- Lua's own globals. The REPL's files read these, so a statement such as `table = fi.table(rows)` cannot break them.
local standard = {}

for name, value in next, _G do
  standard[name] = package.loaded[name] or value
end

-- Behind __index, or tracebacks would name functions after this module.
return setmetatable({}, { __index = standard }) --[[@as any]]
