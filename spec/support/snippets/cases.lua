-- What the manual's blocks need beyond their own text, and why some commands are not run.
local cases = {}

-- An entry is for each block of `page` that has the text `with`.
--   before, after   code that goes around the block
--   printed_by      for a block of output: a Lua script that prints it, as a result or as an error
--   read_by         for a block that shows a file: a Lua script that reads it as "block.txt"
--   in_host         for a session at a prompt: C that prepares the state in which its statements run
--   not_run         the reason
cases.blocks = {
  {
    page = "docs/embedding.md",
    with = "if (firt_attention(q, k, v",
    before = "k = v = filled(FIRT_BF16, 1, 3, (int64_t[]){5, 8, 128});",
    after = 'if (!out || !lse) fail("no result");',
  },
  { page = "docs/embedding.md", with = "firt_lua_to_tensor(L", after = 'if (!out) fail("no result");' },
  {
    page = "docs/embedding.md",
    with = "(withdrawn)",
    in_host = [[
      check(firt_lua_open(L));
      check(firt_lua_push_tensor(L, q)), lua_setglobal(L, "q");
      check(firt_lua_push_tensor(L, k)), lua_setglobal(L, "k");
      check(firt_lua_push_tensor(L, v)), lua_setglobal(L, "v");
      check(firt_tensor_withdraw(k));]],
  },
  {
    page = "docs/kernels.md",
    with = "firt_user_kernel_create",
    before = [[
      x = filled(FIRT_F32, 1, 1, (int64_t[]){1000});
      out = filled(FIRT_F32, 0, 1, (int64_t[]){1000});]],
  },
  {
    page = "docs/kernels.md",
    with = "kernel:launch: argument 4",
    printed_by = 'fi.kernel("scale.cu", "scale"):launch({ grid = 1, block = 1 }, nil, nil, 2, 1 << 31)',
  },
  { page = "docs/map.md", with = 'identifier "z"', printed_by = 'fi.map("z", { x = fi.empty { 4 } })' },
  { page = "docs/tuning.md", with = "best of 33", not_run = "it shows the times of one run on an H100" },
  { page = "docs/tuning.md", with = "fi tuning results", read_by = 'fi.use_tuning "block.txt"' },
}

-- An entry is for each command that matches its pattern. The files that the command names must still exist, and a
-- script of ours must know its flags.
--   has_help        the tool's long flags are looked up in its --help, where it is installed
--   runs            a pattern for the part that is run all the same
--   on_gpu          all of it is run where there are a GPU and the tool
local TOOL_RUNS = "(firt .*)"
cases.commands_not_run = {
  { "^curl ", reason = "it downloads; a tiny model is put in its place" },
  { "^luarocks ", reason = "it builds everything anew; .ci/install.sh installs a rock" },
  {
    "^ncu ",
    reason = "it needs the right to profile; scripts/check_tools.sh runs it",
    has_help = true,
    runs = TOOL_RUNS,
  },
  { "^cuda%-gdb ", reason = "it waits at a prompt; scripts/check_tools.sh runs it", has_help = true, runs = TOOL_RUNS },
  { "^compute%-sanitizer ", reason = "it needs a GPU", has_help = true, runs = TOOL_RUNS, on_gpu = true },
  { "^torchrun ", reason = "it needs several GPUs; spec/ops/comm/ runs the example with its variables" },
  { "^nvcc ", reason = "it builds a benchmark's peer, with a toolkit" },
  { "^python3 examples/torch_attention.py", reason = "it needs PyTorch; .ci/python.sh runs it" },
  { "^make wheel", reason = "it needs Python's headers; .ci/python.sh runs it" },
  { "^pip ", reason = "it downloads; .ci/python.sh installs the package" },
  { "^%./fi scripts/", reason = "it measures on a GPU for minutes, or reads such results" },
  { "^FIRT_ACT_AS=", reason = "it needs a GPU; spec/jit/acting_spec.lua runs the setting on the double" },
}

return cases
