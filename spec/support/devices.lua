-- Runs a block of specs on each device. With no GPU, its tests are reported as pending.
local busted = require "busted"
local fi = require "fi"

local devices = { has_gpu = fi.device() ~= "cpu" }

local skipped = {}

local function nothing() end

-- A block's `env` shadows the globals that busted gives to the block and to those inside it.
busted.subscribe({ "describe", "start" }, function(block)
  if skipped[block.run] then
    block.env = { it = busted.pending }
    for hook in ("setup teardown lazy_setup lazy_teardown before_each after_each"):gmatch "%S+" do
      block.env[hook] = nothing
    end
  end
  return nil, true
end)

local function describe_on(device, present, body)
  local function block() body(device) end
  skipped[block] = not present
  busted.describe("on " .. device, block)
end

-- `body(device)` declares tests. It runs with no GPU too, so it must touch the device only in tests and hooks.
function devices.gpu(body) describe_on("cuda:0", devices.has_gpu, body) end

function devices.each(body)
  describe_on("cpu", true, body)
  devices.gpu(body)
end

return devices
