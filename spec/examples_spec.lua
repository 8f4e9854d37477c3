local devices = require "spec.support.devices"
local lfs = require "lfs"

local function quote(text) return "'" .. text:gsub("'", [['\'']]) .. "'" end

local function run(example, device)
  local command = ("FIRT_DEVICE=%s %s %s 2>&1"):format(
    device:match("%a+"),
    quote(os.getenv("FIRT_BUILD") .. "/fi"),
    quote("examples/" .. example)
  )
  local pipe = assert(io.popen(command))
  local output = pipe:read("a")
  assert(pipe:close(), output)
  return output
end

-- What each example must print. A new example fails until it is listed here.
local EXPECTED = {
  ["attention.lua"] = { "planned on", "match the CPU reference", "%d us for each run" },
}

describe("the example", function()
  devices.each(function(device)
    for example in lfs.dir("examples") do
      if example:match("%.lua$") then
        it(example .. " runs", function()
          local output = run(example, device)
          for _, pattern in ipairs(assert(EXPECTED[example], "list its output in spec/examples_spec.lua")) do
            assert.matches(pattern, output)
          end
        end)
      end
    end
  end)
end)
