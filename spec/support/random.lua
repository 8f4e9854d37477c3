-- Seeded draws (SplitMix64) that share no state with math.random or with each other.
local Random = {}
Random.__index = Random

-- From 0 up to 1.
function Random:fraction()
  self.state = self.state + 0x9E3779B97F4A7C15
  local z = self.state
  z = (z ~ z >> 30) * 0xBF58476D1CE4E5B9
  z = (z ~ z >> 27) * 0x94D049BB133111EB
  return ((z ~ z >> 31) >> 11) / 2 ^ 53
end

function Random:between(low, high) return low + math.floor(self:fraction() * (high - low + 1)) end

function Random:chance(probability) return self:fraction() < probability end

function Random:pick(list) return list[self:between(1, #list)] end

function Random:shuffle(list)
  for i = #list, 2, -1 do
    local j = self:between(1, i)
    list[i], list[j] = list[j], list[i]
  end
  return list
end

return function(seed) return setmetatable({ state = seed }, Random) end
