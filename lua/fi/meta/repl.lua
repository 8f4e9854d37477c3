---@meta
-- Help, and faults on a GPU.
-- luacheck: no unused (declarations have no bodies)

---@class fi
local fi = {}

fi.help = require "fi.help"

---Makes each launch outside a capture wait for its kernel, so that a fault is reported by the call that caused it.
---It holds for the whole process, and starts as FIRT_SYNC says.
---
---    local before = fi.sync_launches()
---    fi.sync_launches(true)
---    fi.sync_launches(before)
---@param on? boolean nil changes nothing
---@return boolean on
function fi.sync_launches(on) end

---Tries to reset a GPU that has faulted, and raises an error if the driver refuses. Either way its tensors, streams,
---events, graphs and plans are lost. Lua's values, the CPU's tensors and compiled kernels are kept.
---
---    print(fi.recover())
---@param device? fi.Device
---@return string report what was done
function fi.recover(device) end
