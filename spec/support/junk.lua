-- Calls every function of ours with junk. It runs as a script, in a scratch folder: junk.lua SEED COUNT [trace]
-- With a COUNT of 0 it only makes a handle of each kind, for --compile-kernels.
local print = print
_G.print = tostring -- for fi.help

local arguments_for = require "spec.support.junk.values"
local callers = require "spec.support.junk.callers"
local calls = require "spec.support.junk.calls"
local fi = require "fi"
local kit = require "spec.support.junk.kit"

local count, tracing = math.tointeger(arg[2]), arg[3] == "trace"

if count == 0 then
  for _, make in pairs(calls.handles) do
    make()
  end
  return
end

local function show(value, depth)
  if kit.is_tensor(value) and kit.attempt(function() return value.shape end) then
    return ("%s[%s]/[%s]@%s"):format(
      value.dtype,
      table.concat(value.shape, ","),
      table.concat(value.strides, ","),
      value.device
    )
  end
  if type(value) == "string" then return (("%q"):format(value:sub(1, 20)):gsub("\n", "n")) end
  if type(value) ~= "table" then return tostring(value):match "[^\n]*" end
  local parts = {}
  for place, item in next, depth > 0 and value or {} do
    if #parts == 12 then break end
    table.insert(parts, show(place, 0) .. "=" .. show(item, rawlen(value) > 9 and 0 or depth - 1))
  end
  return (getmetatable(value) and "meta{" or "{") .. table.concat(parts, ", ") .. "}"
end

local function check_state()
  local synced, why = pcall(fi.sync) -- which reports junk that a queued op has met
  assert(synced or tostring(why):find "had bad input", why)
  local cpu = { device = "cpu" }
  local v = fi.full({ 2, 1, 64 }, 1, "f32", cpu)
  v:select(1, 2):fill(3)
  local out, lse = fi.attention(fi.zeros({ 1, 1, 64 }, "f32", cpu), v, v)
  assert(out:sum():item() == 2 * 64 and lse:item() == 1, "attention went wrong")
  local copied = table.concat(fi.tensor({ 5, 7 }, "i32"):totable(), " ")
  assert(copied == "5 7" or calls.functions.recorded, "a copy went wrong") -- a rehearsal's GPU holds no values
  fi.sync()
end

local function is_chosen(name)
  for word in (os.getenv "JUNK_ONLY" or "."):gmatch "%S+" do
    if name:find(word) then return true end
  end
  return false
end

local names, turns = kit.sorted_keys(calls.functions), {}
for _, name in ipairs(names) do
  local arguments = calls.valid_arguments(name)
  local ok, message = pcall(calls.functions[name], table.unpack(arguments, 1, arguments.n))
  if not ok then print(("refused %s: %s"):format(name, message)) end
  kit.made = {}
  for _ = 1, is_chosen(name) and calls.weight(name) or 0 do
    table.insert(turns, name)
  end
end

local made, returned, sabotaged = 0, 0, 0
for turn = 1, count do
  local name = turns[turn % #turns + 1]
  local is_valid = kit.random:chance(0.04) -- which takes a call to its last allocation
  local arguments = is_valid and calls.valid_arguments(name) or arguments_for(name)
  local caller = is_valid and callers.eagerly or kit.random:pick(callers)
  if not calls.is_costly(name, arguments[1], arguments[2]) then
    if tracing then io.stderr:write(("call %d: %s %s\n"):format(turn, name, show(arguments, 4))) end
    local ok, result = caller(calls.functions[name], arguments)
    assert(ok or type(result) == "string" or result == kit.THROWN, name .. " raised an error that is no string")
    if ok and type(result) == "userdata" then pcall(tostring, result) end
    if tracing and not ok then io.stderr:write(("  %s\n"):format(result)) end
    made, returned = made + 1, returned + (ok and 1 or 0)
    if not ok and tostring(result):find "a finalizer or metamethod freed" then sabotaged = sabotaged + 1 end
  end
  kit.made = {}
  if turn % 100 == 0 then check_state() end
end
check_state()
print(("%d functions, %d calls, %d returned, %d lost an argument midway"):format(#names, made, returned, sabotaged))
