-- Checks and times a list of workloads, and compares the times with the best peer's on this card.
-- The method is in lib/bench/timing.lua, the kinds of row in lib/bench/kinds.lua, and the workloads and the peers'
-- times in bench/*.json. See --help.
local folder = arg[0]:match("(.*)/") or "."
package.path = folder .. "/lib/?.lua;" .. package.path

local Report = require "bench.report"
local argparse = require "argparse"
local fi = require "fi"
local inputs = require "bench.inputs"
local kind_of = require "bench.kinds"
local shell = require "bench.shell"
local timing = require "bench.timing"
local workload = require "bench.workload"

---@param text string "key=value,key=value"; values are numbers, booleans or words
---@return table? settings
---@return string? problem
local function parse_settings(text)
  local settings = {}
  for setting in text:gmatch("[^,]+") do
    local key, value = setting:match("^([%w_]+)=(.+)$")
    if not key then return nil, ("expected key=value, got '%s'"):format(setting) end
    settings[key] = tonumber(value) or value == "true" or (value ~= "false" and value)
  end
  return settings
end

---@param text string
---@return { name: string, settings: table? }? config
---@return string? problem
local function parse_config(text)
  if text == "default" then return { name = text } end
  local settings, problem = parse_settings(text)
  return settings and { name = text, settings = settings }, problem
end

---@param text string
---@return integer? count
---@return string problem
local function parse_count(text)
  local count = math.tointeger(tonumber(text))
  return count and count > 0 and count or nil, ("expected a positive integer, got '%s'"):format(text)
end

local parser = argparse("./fi scripts/bench.lua", "Checks and times workloads, and compares them with the best peer.")
parser:help_max_width(110)
parser:option("--workloads", "The rows to run.", folder .. "/bench/workloads.json"):argname("FILE")
parser:option("--json", "Also write the results to this file."):argname("OUT")
parser:option("--only", "Run the rows whose names contain this text or Lua pattern."):argname("PATTERN"):count("*")
parser
  :option("--config", "Time each row with this config, or with the planner's for 'default'. Repeat it to compare.")
  :argname("KEY=VALUE,...")
  :convert(parse_config)
  :count("*")
parser
  :option("--option", "An option for every plan or call, such as pdl=false. With device_updates=true the device plans.")
  :argname("KEY=VALUE")
  :convert(parse_settings)
  :count("*")
parser:option("--capacity-factor", "Plan for N times the requests and queries."):argname("N"):convert(parse_count)
parser:flag("--sustained", "Time without pauses, at the card's power limit.")
parser:option("--samples", "Random rows to check, beside the first and last.", "3"):argname("N"):convert(parse_count)
parser:option("--jobs", "First compile in N processes, which pays on a cold cache."):argname("N"):convert(parse_count)
parser:option("--compile-share"):convert(parse_count):hidden(true)

local arguments = parser:parse()
local configs = arguments.config[1] and arguments.config or { { name = "default" } }
---@type bench.Settings
local settings = {
  options = inputs.merge(table.unpack(arguments.option)),
  capacity_factor = arguments.capacity_factor,
  samples = arguments.samples,
}

---Compiles every `jobs`th pair of row and config, which leaves its kernels in the cache.
---@param rows table[]
---@param share integer
local function compile_share(rows, share)
  for i = share - 1, #rows * #configs - 1, arguments.jobs do
    pcall(function() -- the timing run meets the same error, and reports it
      local row = rows[i // #configs + 1]
      local kind = kind_of(row)
      if kind.compile then kind.compile(kind.parse(row), settings, configs[i % #configs + 1].settings) end
    end)
    collectgarbage()
  end
end

---@param plans integer
local function compile_in_parallel(plans)
  local command = shell.words(shell.interpreter(), table.unpack(arg, 0))
  local children = {}
  for share = 1, math.min(arguments.jobs, plans) do
    children[share] = assert(io.popen(("%s --compile-share %d 2>/dev/null"):format(command, share)))
  end
  for _, child in ipairs(children) do
    child:close()
  end
end

---Checks the last set before timing, and again after: a kernel may be right once and wrong when replayed.
---@param stream fi.Stream
---@param trial bench.Trial
---@return number us
---@return number error
local function check_and_time(stream, trial)
  trial.poison()
  trial.launch(trial.sets[#trial.sets])
  trial.verify()
  trial.poison()
  local us = timing.measure(stream, trial.sets, trial.launch, arguments.sustained)
  return us, trial.verify()
end

---@param stream fi.Stream the current one
---@param row table
---@param report bench.Report
local function run_row(stream, row, report)
  local kind = kind_of(row)
  local work = kind.parse(row)
  local trial_with = kind.prepare(work, settings)
  for _, config in ipairs(configs) do
    local planned, trial = pcall(trial_with, config.settings)
    if not planned and config.settings then
      Report.refuse(work.name, config.name, tostring(trial))
    elseif not planned then
      report:fail(work.name, config.name, tostring(trial))
    else
      local ok, us, worst = pcall(check_and_time, stream, trial)
      if ok then
        report:add {
          work = work,
          config = config.name,
          us = us,
          error = worst,
          kernels = trial.kernels,
          workspace = trial.workspace,
        }
      else
        report:fail(work.name, config.name, tostring(us))
      end
    end
  end
end

local readable, rows = pcall(workload.choose, arguments.workloads, arguments.only)
if not readable then parser:error(rows) end
for _, row in ipairs(rows) do
  local known, problem = pcall(kind_of, row)
  if not known then parser:error(("%s: row %s: %s"):format(arguments.workloads, row.name, problem)) end
end
if arguments.compile_share then return compile_share(rows, arguments.compile_share) end
if arguments.json then
  local file <close>, problem = io.open(arguments.json, "a")
  if not file then parser:error(problem) end
end
if arguments.jobs then compile_in_parallel(#rows * #configs) end

local config_names = {}
for i, config in ipairs(configs) do
  config_names[i] = config.name
end
io.stdout:setvbuf("line")
local report = Report.start(fi.device_info().name, workload.read_json(folder .. "/bench/times.json"), config_names)
local stream = fi.stream()
for _, row in ipairs(rows) do
  local ok, problem = pcall(fi.on, stream, function() run_row(stream, row, report) end)
  if not ok then report:fail(row.name, "default", tostring(problem)) end
  if arguments.json then report:save(arguments.json) end -- after each row, in case the run is cut short
  collectgarbage()
end
report:summarize()
os.exit(next(report.errors) == nil and #report.results > 0, true)
