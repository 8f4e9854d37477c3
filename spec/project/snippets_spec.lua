-- Runs every code block of the README and docs/. One that it does not know how to run is a failure, until
-- spec/support/snippets/cases.lua says how, or why not.
local blocks_of = require "spec.support.snippets.blocks"
local cases = require "spec.support.snippets.cases"
local commands = require "spec.support.snippets.commands"
local devices = require "spec.support.devices"
local programs = require "spec.support.snippets.programs"
local project = require "spec.support.project"

local blocks = {}
for _, page in ipairs(project.pages()) do
  for _, block in ipairs(blocks_of(page)) do
    table.insert(blocks, block)
  end
end

local function case_of(block)
  for _, case in ipairs(cases.blocks) do
    if case.page == block.page and block.text:find(case.with, 1, true) then return case end
  end
  return {}
end

local function runner_of(block, case)
  if block.language == "lua" then return programs.run_lua end
  if block.language == "c" then return programs.run_c end
  if block.text:find "^> " then return programs.run_session end
  return case.printed_by and programs.run_printer or case.read_by and programs.run_reader
end

local function declare_program(name, block, case)
  local run = runner_of(block, case)
  local function test(target)
    assert(run, "nothing runs this block: see spec/support/snippets/cases.lua")
    local c_code = block.language == "c" and block.text or case.in_host
    local lack = c_code and programs.lack_for_c(c_code)
    if lack then return pending("it needs " .. lack) end
    local folder = programs.folder()
    finally(function() folder:remove() end)
    run(folder, target, block, case)
  end

  local target = block.language == "lua" and not block.text:find "^%-%- Needs a GPU" and "cpu" or "double"
  it(name .. " on the " .. target, function() test(target) end)
  devices.gpu(function()
    it(name, function() test "gpu" end)
  end)
end

describe("the manual's", function()
  local checkout
  teardown(function() return checkout and checkout:remove() end)

  local function declare_commands(name, block)
    it(name, function()
      checkout = checkout or commands.checkout()
      local lack = (block.language == "sh" and commands.run_shell or commands.run_cmake)(checkout, block)
      if lack then pending("it needs " .. lack) end
    end)
  end

  for _, block in ipairs(blocks) do
    local case = case_of(block)
    local name = ("%s block at %s:%d"):format(
      block.language == "" and "plain" or block.language,
      block.page,
      block.line
    )
    if case.not_run then
      pending(name .. ": " .. case.not_run)
    elseif block.language == "python" then
      pending(name .. ": the tests of the Python package run it")
    elseif block.language == "sh" or block.language == "cmake" then
      declare_commands(name, block)
    else
      declare_program(name, block, case)
    end
  end

  it("inline code names files and flags that exist", function()
    for _, page in ipairs(project.pages()) do
      for code in project.read(page):gsub("```.-```", ""):gmatch "`([^`]+)`" do
        commands.check_names(code)
      end
    end
  end)

  it("special cases are all still needed", function()
    local used = {}
    for _, block in ipairs(blocks) do
      used[case_of(block)] = true
      for _, command in ipairs(block.language == "sh" and commands.of(block) or {}) do
        local case = commands.case_of(command)
        if case then used[case] = true end
      end
    end
    for _, list in pairs(cases) do
      for _, case in ipairs(list) do
        assert(used[case], (case.with or case[1]) .. " matches nothing")
      end
    end
  end)
end)
