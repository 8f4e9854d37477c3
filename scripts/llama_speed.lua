-- Gives the speeds of scripts/llama_gpu.py in a few seconds, with no Python.
local here = arg[0]:match "(.*)/" or "."
package.path = ("%s/lib/llama/?.lua;%s/../examples/?.lua;%s"):format(here, here, package.path)

local Timer = require "fi.bench.timer"
local argparse = require "argparse"
local fi = require "fi"
local random_llama = require "random_llama"
local time_decode = require "time_decode"

local CONTEXT, SKIPPED, TIMED, ROUNDS, COPIES, COPIED = 128, 4, 32, 3, 15, 1 << 30

local parser = argparse("./fi scripts/llama_speed.lua", "Times the example's decode in the shape of Llama 3.2 1B.")
parser:argument("batches", "Numbers of prompts; 1 by default."):args("*"):convert(tonumber)
local batches = parser:parse().batches
assert(fi.device() ~= "cpu", "this needs a GPU")

---@return number bytes read and written in a second
local function copy_bandwidth()
  local from <close> = fi.randn({ COPIED // 4 }, "f32")
  local to <close> = fi.empty(from.shape, "f32")
  local stream, times = fi.current_stream(), {}
  for i = 1, COPIES do -- not by fi.bench, since a graph gives a copy to a slower engine
    stream:sleep(0.5)
    local start = stream:record()
    to:copy(from)
    times[i] = start:elapsed(stream:record()) / 1e3
  end
  return 2 * COPIED / Timer.median(times)
end

local bandwidth = copy_bandwidth()
local model, bytes = random_llama()
print(("%s: %.3f GB of weights at %.0f GB/s"):format(fi.device_info().name, bytes / 1e9, bandwidth / 1e9))
for _, rows in ipairs(batches[1] and batches or { 1 }) do
  local prompts, times = {}, {}
  for row = 1, rows do
    prompts[row] = {}
    for i = 1, CONTEXT do
      prompts[row][i] = math.random(0, model.config.vocab - 1)
    end
  end
  for round = 1, ROUNDS do
    times[round] = time_decode(model, prompts, SKIPPED, TIMED)
  end
  local step = Timer.median(times)
  local rate = ("%.0f tokens/s (%.3f ms a step)"):format(rows / step, step * 1e3)
  print(("batch %d: %s, %.1f%% of the limit that the weights set"):format(rows, rate, 100 * bytes / bandwidth / step))
end
