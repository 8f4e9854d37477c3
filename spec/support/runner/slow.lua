-- Prefixes of the paths that take longest, in the order in which to start them, since a parallel run waits for its last
-- file. A file with `shards` runs in that many processes. Each finds its shard, such as 3/10, in SPEC_SHARD.
return {
  { "spec/jit/targets_spec.lua" },
  { "spec/ops/attention/variants_test.c" },
  { "spec/bind/failure_test.c" },
  { "spec/project/snippets_spec.lua" },
  { "spec/ops/attention/broadcast_spec.lua" },
  { "spec/ops/attention/sweep_spec.lua", shards = 10 },
  { "spec/ops/attention/mods" },
  { "spec/ops/attention/" },
  { "spec/ops/" },
  { "spec/project/" },
}
