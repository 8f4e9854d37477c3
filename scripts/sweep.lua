-- Runs seeded random attention problems against the reference, and prints each one that fails.
local root = (arg[0]:match "^(.*)/" or ".") .. "/.."
package.path = root .. "/?.lua;" .. package.path

local argparse = require "argparse"
local fi = require "fi"
local sweep = require "spec.support.sweep"

---@param text string
---@return integer?, string?
local function whole_number(text)
  local number = math.tointeger(tonumber(text))
  if number and number >= 0 then return number end
  return nil, ("'%s' is not a whole number"):format(text)
end

---@param text string
---@return table?, string?
local function parse_config(text)
  local config = {}
  for pair in text:gmatch "[^,]+" do
    local key, value = pair:match "^([%w_]+)=(.+)$"
    if not key then return nil, ("'%s' is not key=value"):format(pair) end
    config[key] = tonumber(value) or value
  end
  return config
end

local parser = argparse("sweep.lua", "Checks random attention problems on the default device.")
parser:option("--first", "The first seed.", "0"):convert(whole_number)
parser:option("--count", "How many seeds to run.", "320"):convert(whole_number)
parser:option("--config", "Planner overrides, such as family=mma,splits=3."):convert(parse_config)
parser:flag("--small", "Small problems, checked against the Lua formulas.")
local args = parser:parse()

local target = { device = fi.device(), config = args.config }
if target.device == "cpu" and not args.small then
  io.stderr:write "On the CPU this compares the reference with itself; --small gives it an independent check.\n"
end

local failed = 0
for seed = args.first, args.first + args.count - 1 do
  local failure = sweep.try(target, seed, args.small)
  if failure then
    failed = failed + 1
    print(failure)
    io.stdout:flush()
  end
end
print(("%s: %d passed, %d failed"):format(target.device, args.count - failed, failed))
os.exit(failed == 0)
