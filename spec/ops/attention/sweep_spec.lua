-- Random problems against the reference. The runner shards the seeds among processes: see support/runner/slow.lua.
local devices = require "spec.support.devices"
local sweep = require "spec.support.sweep"

local SEEDS, RESTRICTED_SEEDS = 320, 176
local shard, shards = (os.getenv "SPEC_SHARD" or "1/1"):match "(%d+)/(%d+)"

describe("attention on random problems", function()
  devices.gpu(function(device)
    local step = sweep.SEEDS_PER_VARIANT
    for first = (shard - 1) * step, SEEDS - 1, shards * step do
      sweep.declare(it, { device = device }, first, step)
    end
    for first = (shard - 1) * step, 2 * sweep.ENCODED_SEEDS - 1, shards * step do
      sweep.declare(it, { device = device }, sweep.FIRST_ENCODED + first, step)
    end
    for first = (shard - 1) * step, RESTRICTED_SEEDS - 1, shards * step do
      sweep.declare(it, { device = device }, sweep.FIRST_RESTRICTED + first, step)
    end
    for first = (shard - 1) * step, sweep.GATHERED_SEEDS - 1, shards * step do
      sweep.declare(it, { device = device }, sweep.FIRST_GATHERED + first, step)
    end
  end)
end)
