-- `luarocks make` builds the folder that this file is in. `make rockspec URL=...` writes a copy for a git URL.
rockspec_format = "3.0"
package = "fi"
version = "0.2.0-1"
source = { url = "git+file://." }

description = {
  summary = "GPU tensors, attention and LSE ops, with kernels compiled at run time",
  license = "Apache-2.0",
}

supported_platforms = { "linux" }
dependencies = { "lua >= 5.4, < 5.5" }

build = {
  type = "make",
  build_pass = false,
  install_target = "install-rock",
  install_variables = { PREFIX = "$(PREFIX)", CFLAGS = "$(CFLAGS)" },
  copy_directories = {},
}
