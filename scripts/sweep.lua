-- Runs seeded random attention problems against the reference, and prints each one that fails.
local root = (arg[0]:match "^(.*)/" or ".") .. "/.."
package.path = ("%s/?.lua;%s/scripts/lib/?.lua;%s"):format(root, root, package.path)

local argparse = require "argparse"
local fi = require "fi"
local shell = require "bench.shell"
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
parser
  :option(
    "--first",
    "The first seed. From 1048576 on they cover wide heads, positions and formats, from 2097152 on kv_skip, "
      .. "chunks, bias and masks, and from 4194304 on indices.",
    "0"
  )
  :convert(whole_number)
parser:option("--count", "How many seeds to run.", "320"):convert(whole_number)
parser
  :option("--variations", "How many more problems to run like each seed's, on mostly the same kernels.", "0")
  :convert(whole_number)
parser:option("--config", "Planner overrides, such as family=mma,splits=3."):convert(parse_config)
parser:flag("--small", "Small problems, checked against the Lua formulas.")
parser:option("--jobs", "How many processes share the seeds.", "1"):convert(whole_number)
parser:option("--share"):convert(whole_number):hidden(true)
local args = parser:parse()

local target = { device = fi.device(), config = args.config }
if target.device == "cpu" and not args.small then
  io.stderr:write "On the CPU this compares the reference with itself; --small gives it an independent check.\n"
end

---Seeds that share their kernels stay in one process.
---@param share integer from 0
---@param shares integer
---@return integer passed
local function run_share(share, shares)
  local passed = 0
  for seed = args.first, args.first + args.count - 1 do
    if seed // sweep.SEEDS_PER_VARIANT % shares == share then
      for variation = 0, args.variations do
        local failure = sweep.try(target, seed + variation * sweep.VARIATION, args.small)
        passed = passed + (failure and 0 or 1)
        if failure then io.stderr:write(failure, "\n") end
      end
    end
  end
  return passed
end

---@return integer passed none of those of a process that died
local function run_in_parallel()
  local command, children, passed = shell.words(shell.interpreter(), table.unpack(arg, 0)), {}, 0
  for share = 1, args.jobs do
    children[share] = assert(io.popen(("%s --share %d"):format(command, share - 1)))
  end
  for _, child in ipairs(children) do
    passed = passed + (child:read "n" or 0)
    child:close()
  end
  return passed
end

if args.share then return print(run_share(args.share, args.jobs)) end
local passed = args.jobs > 1 and run_in_parallel() or run_share(0, 1)
local total = args.count * (1 + args.variations)
print(("%s: %d passed, %d failed"):format(target.device, passed, total - passed))
os.exit(passed == total)
