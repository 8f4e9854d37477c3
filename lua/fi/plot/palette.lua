-- Colours that stay apart under the common kinds of colour blindness, on light and on dark.
local palette = {}

-- Okabe and Ito's, less yellow and black, which one ground or the other hides.
local SERIES = { 0x0072B2, 0xD55E00, 0x009E73, 0xCC79A7, 0xE69F00, 0x56B4E9, 0x8C8C8C }
-- Points along viridis, whose lightness rises evenly.
local RAMP = { 0x440154, 0x3B528B, 0x21918C, 0x5EC962, 0xFDE725 }

palette.count = #SERIES

---@param index integer
---@return integer rgb
function palette.series(index) return SERIES[(index - 1) % #SERIES + 1] end

---@param fraction number from 0 to 1
---@return integer rgb
---@return integer ink black or white, whichever reads better on it
function palette.heat(fraction)
  local position = fraction * (#RAMP - 1)
  local index, rgb = math.min(math.floor(position), #RAMP - 2), 0
  for shift = 0, 16, 8 do
    local from, to = RAMP[index + 1] >> shift & 0xFF, RAMP[index + 2] >> shift & 0xFF
    rgb = rgb | math.floor(from + (to - from) * (position - index) + 0.5) << shift
  end
  return rgb, fraction > 0.45 and 0x000000 or 0xFFFFFF
end

return palette
