-- Scripts on the driver's double, which tells each launch and its bytes on stderr.
local common = require "spec.support.common"
local shell = require "spec.support.shell"

local tracing = {}

--- A new folder, in which a script can `dofile "common.lua"`.
function tracing.folder()
  local folder = shell.folder()
  assert(os.execute("cp spec/support/common.lua " .. shell.quote(folder.path)))
  return folder
end

--- Gives the stderr of a script, which must succeed.
function tracing.run(folder, script, env)
  env = common.merge(shell.on_double, { FIRT_DOUBLE_TRACE = 1, FIRT_DOUBLE_BYTES = 1 }, env)
  local result = folder:run { "-e", script, env = env }
  assert(result.code == 0, ("the script ended with %d: %s"):format(result.code, result.err:sub(-2000)))
  return result.err
end

return tracing
