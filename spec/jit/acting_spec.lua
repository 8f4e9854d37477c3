-- FIRT_ACT_AS, on the driver's test double, which refuses a cubin that is not for its own card.
local shell = require "spec.support.shell"

describe("a GPU that acts as another", function()
  local folder
  before_each(function() folder = shell.folder() end)
  after_each(function() folder:remove() end)

  local function run(real, other, code)
    local env = { FIRT_DRIVER = shell.double, FIRT_DOUBLE_ARCH = real, FIRT_DOUBLE_TRACE = 1, FIRT_ACT_AS = other }
    env.FIRT_DEVICE = false
    return folder:run { env = env, "-e", code }
  end

  it("has that one's arch and shared memory, and says so in its name", function()
    local code = "local i = fi.device_info() print(i.name, i.arch, i.shared_per_block >> 10, i.shared_per_sm >> 10)"
    assert.equal("Test double sm_90 as sm_86\t86\t99\t100\n", run(90, 86, code).out)
    assert.equal("Test double sm_90\t90\t227\t228\n", run(90, 90, code).out)
  end)

  it("takes its paths through a kernel, in a cubin that neither real card gets from the cache", function()
    local code = [[
      local kernel = fi.kernel("__global__ void arch(int *x) { *x = __CUDA_ARCH__; }", "arch")
      kernel:launch({ grid = 1, block = 1 }, fi.empty({ 1 }, "i32"))
      io.write(kernel:ptx():match "%.target (%S+)", " ", kernel:ptx():match "[%s,](%d+0);")
    ]]
    assert.equal("sm_90 800", run(90, 80, code).out)
    assert.equal("sm_80 800", run(80, false, code).out)
    assert.equal("sm_90a 900", run(90, false, code).out)
    assert.equal("sm_90 1200", run(90, 120, code).out)
  end)

  it("launches attention as that one does", function()
    local code = [[
      local q = fi.empty({ 512, 2, 64 }, "bf16")
      fi.attention(q, q, q, { sms = 8 })
      fi.sync()
    ]]
    local function launch(real, other) return assert(run(real, other, code).err:match "launch attention [^\n]*") end
    assert.equal(launch(86, false), launch(90, 86))
  end)

  it("is an error where it cannot be, and never a run on the CPU", function()
    for _, case in ipairs {
      { 90, 75, "FIRT_ACT_AS is 75, but must be one of 80 86" },
      { 90, "80x", "FIRT_ACT_AS is 80x, but must be one of" },
      { 86, 80, "is sm_86, and lacks that GPU's shared memory" },
      { 80, 89, "is sm_80, and lacks that GPU's instructions" },
      { 100, 90, "is sm_100, and lacks that GPU's instructions" },
    } do
      local result = run(case[1], case[2], "fi.empty { 1 }")
      assert.equal(1, result.code)
      assert.matches(case[3], result.err, 1, true)
    end
  end)
end)
