-- The planner overrides under which the attention specs run on a GPU.
local busted = require "busted"
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local getfenv = require("busted.compatibility").getfenv

local configs = {}

configs.list = {
  {}, -- the planner's own choice
  { family = "mma", splits = 1 },
  { family = "mma", splits = 2 },
  { family = "mma", splits = 7 },
  { family = "wgmma", splits = 1 },
  { family = "wgmma", splits = 3 },
}

-- Calls `body(target)` to declare tests for the CPU, and for the GPU under each config.
function configs.each(body)
  -- Only a running test's globals have the `pending` that ends it.
  local function skip(why) getfenv(body).pending(why) end
  devices.each(function(device)
    if device == "cpu" then return body { device = device } end
    for _, config in ipairs(configs.list) do
      busted.describe(
        "with config " .. common.show(config),
        function() body { device = device, config = next(config) and config, skip = skip } end
      )
    end
  end)
end

return configs
