-- Which NVRTC is fetched, which one is used where there are several, and the targets that it is given.
local project = require "spec.support.project"
local scratch_folders = require "spec.support.scratch"
local shell = require "spec.support.shell"

local quote = shell.quote

describe("the search for NVRTC", function()
  local scratch = scratch_folders()

  -- Libraries that cannot be loaded, so that the error names the one that was chosen.
  local function install(folder, version)
    local libraries = scratch.folder:inner(folder)
    libraries:write("libnvrtc.so." .. version:match "%d+", version)
    libraries:write("libnvrtc-builtins.so." .. version, "")
  end

  -- The copy of fi takes the scratch folder's .deps/ for its own.
  local function choice(env)
    scratch.folder:inner(".deps/cccl/cuda/std/__cccl"):write("version.h", "#define CCCL_VERSION 3003000\n")
    scratch.sh("test -e fi || cp " .. quote(shell.fi) .. " fi")
    env.CUDA_HOME, env.CUDA_PATH, env.FIRT_NVRTC = "home", "path", env.FIRT_NVRTC or false
    local message = scratch.refusal { program = "./fi", "-e", "fi.kernel('__global__ void k() {}', 'k')", env = env }
    return message:match "tried %S-([^/]+)/lib/libnvrtc" or message
  end

  it("prefers one that does not miscompile, wherever it is, if the driver can load its code", function()
    install(".deps/cuda/lib", "13.0")
    install("home/lib", "12.9")
    install("path/lib", "13.3")
    assert.equal("path", choice {})
    assert.equal("home", choice { FIRT_DOUBLE_VERSION = 12080 })
    assert.equal("cuda", choice { FIRT_NVRTC = ".deps/cuda/lib" })
    install("home/lib", "13.4")
    assert.equal("home", choice {})
  end)

  it("looks in NVIDIA's wheels, as the search for cuBLASLt does", function()
    install(".deps/cuda/lib", "13.0")
    install("venv/lib/python3.12/site-packages/nvidia/cu13/lib", "13.4")
    assert.equal("cu13", choice { VIRTUAL_ENV = "venv" })
  end)

  it("looks in the environment that pip has put the command in", function()
    install("venv/lib/python3.12/site-packages/nvidia/cu13/lib", "13.15")
    local cccl = "venv/lib/python3.12/site-packages/nvidia/cu13/include/cccl/"
    scratch.folder:inner(cccl .. "cuda/std/__cccl"):write("version.h", "#define CCCL_VERSION 3009000\n")
    scratch.sh(("mkdir %scub venv/bin && cp %s venv/bin/firt"):format(cccl, quote(shell.fi)))
    local report = scratch.sh "env -u FIRT_NVRTC -u FIRT_CCCL -u VIRTUAL_ENV venv/bin/firt --info"
    assert.matches("venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13", report, 1, true)
    assert.matches("CCCL +3.9.0, ", report)
  end)

  it("passes over one that cannot target the card", function()
    install(".deps/cuda/lib", "12.2")
    install("home/lib", "12.8")
    install("path/lib", "12.9")
    for arch, place in pairs { [90] = "home", [100] = "home", [103] = "path", [120] = "home", [121] = "path" } do
      assert.equal(place, choice { FIRT_DOUBLE_VERSION = 12090, FIRT_DOUBLE_ARCH = arch })
    end
  end)
end)

describe("set-up", function()
  local scratch = scratch_folders()

  -- Its pip makes empty trees, and it finds no packages to install.
  local PIP = [[#!/bin/sh
    while [ $# -gt 0 ] && [ "$1" != --target ]; do shift; done
    [ $# -gt 0 ] || exit 0
    mkdir -p "$2" && cd "$2"
    mkdir -p nvidia/cu13/lib nvidia/cu13/include/nvtx3 nvidia_cuda_nvrtc.dist-info
    touch nvidia/cu13/lib/libnvrtc.so.0 nvidia/cu13/lib/libnvrtc-builtins.so.0]]

  -- The wheels in .deps/cuda after set-up, and whose headers the build uses.
  local function set_up(toolkit_version, major)
    local pipe <close> = assert(io.popen "pwd")
    scratch.sh("root=" .. quote(pipe:read "l") .. [[; mkdir -p bin .deps/cccl .deps/include toolkit/lib64
      mkdir -p toolkit/include/nvtx3 && touch toolkit/include/nvrtc.h toolkit/lib64/libnvrtc.so .deps/cccl/LICENSE
      cp -r "$root/scripts" . && cp "$root/.deps/cccl/.source" .deps/cccl && cp "$root/.deps/include/.source" .deps/include
      echo 'need_packages() { :; }' >>scripts/lib/packages.sh]])
    scratch.folder:write("toolkit/include/cuda.h", "#define CUDA_VERSION " .. toolkit_version .. "\n")
    scratch.folder:write("bin/python3", PIP)
    scratch.sh(
      "chmod +x bin/python3; PATH=$PWD/bin:$PATH CUDA_HOME=toolkit CUDA_MAJOR=" .. major .. " scripts/setup.sh"
    )
    return scratch.folder:read ".deps/cuda/.source", scratch.sh("readlink .deps/cuda-include"):match "(%a+)/include"
  end

  local test = project.has_sources and it or pending
  test("fetches an NVRTC that does not miscompile, unless the toolkit has one or the driver cannot use it", function()
    for toolkit_version, owner in pairs { [12020] = "cuda", [12090] = "cuda", [13000] = "toolkit", [13020] = "toolkit" } do
      local wheels, headers = set_up(toolkit_version, 13)
      assert.is_true(tonumber(wheels:match "nvrtc==13%.(%d+)" or 0) >= 3, toolkit_version .. ": " .. wheels)
      assert.same({ owner, owner == "cuda" }, { headers, wheels:find "runtime" ~= nil })
    end
    assert.same({ "", "toolkit" }, { set_up(13030, 13) })
    assert.same({ "", "toolkit" }, { set_up(12060, 12) })
    assert.matches("nvrtc%-cu12==", (set_up(13030, 12)))
  end)
end)

describe("a target with a suffix", function()
  local scratch = scratch_folders()

  local SCRIPT = [[
    local source = "struct pair { int a, b; }; __global__ void k(pair p) { asm(\"tcgen05.fence::before_thread_sync;\"); }"
    local kernel = fi.kernel(source, "k", { arch = arg[1] })
    kernel:launch({ grid = 1, block = 32 }, { a = 1, b = 2 })
    io.write(kernel:info().target, " ", kernel:ptx():match "%.target (%S+)")]]

  local function try(arch, card, ...)
    scratch.folder:write("run.lua", SCRIPT)
    local command = { env = { FIRT_DOUBLE_ARCH = card }, ... }
    table.move({ "run.lua", arch }, 1, 2, #command + 1, command)
    return scratch.try(command)
  end

  local function is_too_old(result) return result.err:match "NVRTC 12%.%d+ cannot compile for sm_%d+" end

  it("gives a kernel that card's own instructions", function()
    local result = try("100a", 100)
    if is_too_old(result) then return pending(is_too_old(result)) end
    assert.equal("sm_100a sm_100a", result.out, result.err)
    assert.matches("cannot compile k for sm_100 ", try("100", 100).err)
  end)

  it("runs on a later card of the family if it is f, and not if it is a", function()
    local result = try("103a", 103)
    if is_too_old(result) then return pending(is_too_old(result)) end
    assert.equal("sm_103a sm_103a", result.out, result.err)
    assert.equal("sm_100f sm_100f", try("sm_100f", 103).out)
    assert.matches("k was compiled for sm_100a, which cuda:0 cannot run", try("100a", 103).err)
    assert.matches("arch is '100af', but its suffix must be a, f or none", try("100af", 100).err)
  end)

  it("is recorded, and compiled ahead of time", function()
    local result = try("100a", 100, "--record", "list.lua")
    if is_too_old(result) then return pending(is_too_old(result)) end
    scratch.run { "--compile-kernels", "folder", "--archs", "90 100", "list.lua", env = { FIRT_DEVICE = false } }
    local env = { FIRT_DOUBLE_ARCH = 100, FIRT_NVRTC = "none" }
    assert.equal("sm_100a sm_100a", (scratch.run { "--kernels", "folder", "run.lua", "100a", env = env }))
  end)
end)
