std = "lua54"
read_globals = { "fi" }
max_line_length = false -- StyLua wraps what can be wrapped
exclude_files = { ".deps", "build", "dist" }
files["spec"] = { std = "+busted" }
ignore = { "211/_ENV" } -- which every global uses
