-- Calls that between them launch every kernel family, in each variant that takes its own path through the source.
local fi = require "fi"

local cases = {}

local function case(name, run) table.insert(cases, { name = name, run = run }) end

-- Attention

local REQUESTS, KEYS = 64, 4096

local function multiples(step)
  local list = {}
  for i = 0, REQUESTS do
    list[i + 1] = i * step
  end
  return list
end

-- An option that is a function is called for its value, with the entries that a mask needs.
local function attend(problem)
  local dtype, dim, page, q_len = problem.dtype or "bf16", problem.dim or 128, problem.page, problem.q_len or 1
  local keys, options = problem.keys or KEYS, { qo_indptr = multiples(q_len), scale = 0.1, causal = true }
  for name, value in pairs(problem.options or {}) do
    options[name] = type(value) == "function" and value(q_len * keys * REQUESTS) or value
  end
  if page then
    options.block_table = fi.zeros({ REQUESTS, keys // page + 1 }, "i32", { device = "cpu" })
    options.kv_lens = fi.full({ REQUESTS }, keys, "i32", { device = "cpu" })
  else
    options.kv_indptr = multiples(keys)
  end
  local function cache(channels, its_dtype)
    return fi.empty(
      page and { 1, page, 1, channels } or { REQUESTS * keys, 1, channels },
      its_dtype or problem.kv_dtype or dtype
    )
  end
  local function queries(channels) return fi.empty({ REQUESTS * q_len, problem.group or 4, channels }, dtype) end
  local q, k = queries(dim), cache(problem.bytes or dim)
  local latent = problem.latent or dim == 576 and 512
  local v = latent and k:narrow(4, 1, latent) or cache(problem.bytes or problem.v_dim or dim)
  if (options.kv_format or ""):find "deepseek" then v = nil end
  if problem.rope then
    options.q_rope, options.k_rope = queries(problem.rope), cache(problem.rope)
  end
  options.indices = problem.gathers and fi.empty({ REQUESTS * q_len, problem.gathers }, "i32")
  if problem.scales then
    options.k_block_scales, options.v_block_scales =
      cache(table.unpack(problem.scales)), cache(table.unpack(problem.scales))
  end
  local plan = fi.plan(q, k, v, options)
  if options.device_updates then
    plan:update({ kv_indptr = fi.tensor(options.kv_indptr, "i32") }, { on_device = true })
  end
  plan:run(q, k, v)
end

local EVERY_STEP = {
  soft_cap = 30,
  alibi_slopes = function() return fi.empty { 4 } end,
  mask = function(entries) return fi.empty({ entries }, "bool") end,
}
local MODS = {
  score_mod = "score + bias(head, q_pos - kv_pos) / cap - 0.1f * abs(q_pos - kv_pos)",
  mask_mod = "document[q_pos] == document[kv_pos]",
  params = function() return { bias = fi.empty({ 4, 64 }, "bf16"), cap = 30.0, document = fi.empty({ 64 }, "i32") } end,
}
local function any_mask() return fi.empty({}, "bool") end
local function any_bias(dtype)
  return function() return fi.empty({ 4, 1, 1 }, dtype) end
end
local HALF_SCORES = { qk_accum = "f16" }
local FP4 = { kv_format = "fp4" }
local SHARD = { q_start = 100, kv_start = 1, kv_step = 4 }

for _, problem in ipairs {
  { "decode", page = 16 },
  { "brief decode", keys = 64 },
  { "decode at D 8", dim = 8, kv_dtype = "e4m3", page = 1 },
  { "decode at D 256", dim = 256, page = 16 },
  { "decode of e4m3", kv_dtype = "e4m3", page = 16 },
  { "decode with every score step", dim = 72, keys = 256, options = EVERY_STEP },
  { "decode with mods", page = 16, options = MODS },
  { "decode with device updates", dim = 64, options = { device_updates = true } },
  { "64 rows at D 256", dim = 256, group = 64, page = 16 },
  { "f16 scores", dtype = "f16", q_len = 64, options = HALF_SCORES },
  { "f16 scores over e5m2 pages", dtype = "f16", kv_dtype = "e5m2", page = 16, q_len = 64, options = HALF_SCORES },
  { "MLA of 16 heads", dim = 576, group = 16, page = 64 },
  { "MLA of 128 heads", dim = 576, group = 128, page = 64 },
  { "MLA in pages of 1", dim = 576, group = 128, page = 1 },
  { "MLA of e4m3", dim = 576, group = 128, page = 64, kv_dtype = "e4m3" },
  { "prefill at D 64", dim = 64, q_len = 1024 },
  { "prefill", q_len = 1024, page = 16 },
  { "prefill beside decode", q_len = 1024, page = 16, options = { capacity = { requests = 2 * REQUESTS } } },
  { "short prefill", q_len = 32, keys = 256 },
  { "prefill at D 96 in pages of 1", dtype = "f16", dim = 96, q_len = 1024, page = 1 },
  { "prefill at D 192 and Dv 128", dim = 192, v_dim = 128, q_len = 1024 },
  { "prefill at D 256", dim = 256, q_len = 1024 },
  { "prefill of e4m3", kv_dtype = "e4m3", q_len = 1024, page = 16 },
  { "prefill in pages of 1", q_len = 1024, page = 1 },
  { "prefill of e5m2 at D 256", dim = 256, kv_dtype = "e5m2", q_len = 1024, page = 16 },
  { "prefill with every score step", dim = 72, q_len = 256, keys = 256, options = EVERY_STEP },
  { "prefill with mods", q_len = 256, options = MODS },
  { "long invariant prefill", q_len = 256, keys = 1 << 16, page = 16, options = { batch_invariant = true } },
  { "long MLA with a mask", dim = 576, group = 128, keys = 1 << 16, page = 64, options = { mask = EVERY_STEP.mask } },
  { "decode at D 512", dim = 512, group = 8, page = 16 },
  { "prefill at D 512", dim = 512, q_len = 256 },
  { "latent prefill at D 320", dim = 320, latent = 256, q_len = 256, page = 64 },
  { "MLA with k_rope", dim = 512, latent = 512, rope = 64, group = 128, page = 64 },
  { "prefill of a shard", q_len = 256, options = SHARD },
  { "prefill in chunks, with skipped keys", q_len = 1024, page = 16, options = { kv_skip = 5, attention_chunk = 512 } },
  { "prefill with a mask", q_len = 1024, options = { mask = any_mask } },
  { "prefill with a bias", q_len = 1024, page = 16, options = { bias = any_bias "bf16" } },
  { "prefill with a mask and an f32 bias", q_len = 1024, options = { mask = any_mask, bias = any_bias "f32" } },
  { "decode with a mask and a bias", page = 16, options = { mask = any_mask, bias = any_bias "f16", kv_skip = 1 } },
  { "prefill of FP8 queries", dtype = "e4m3", q_len = 1024, page = 16 },
  { "decode of FP8 queries", dtype = "e4m3", page = 16 },
  { "prefill of e4m3 at D 64", dim = 64, kv_dtype = "e4m3", q_len = 1024, page = 16 },
  { "64 rows of e4m3", kv_dtype = "e4m3", group = 64, page = 16 },
  { "decode with token scales", kv_dtype = "e4m3", scales = { 1, "f32" }, page = 16 },
  { "decode of NVFP4", kv_dtype = "u8", bytes = 64, scales = { 8, "e4m3" }, page = 16, options = FP4 },
  { "prefill of NVFP4", kv_dtype = "u8", bytes = 64, scales = { 8, "e4m3" }, q_len = 256, page = 16, options = FP4 },
  {
    "decode of DeepSeek's V4",
    dim = 512,
    kv_dtype = "u8",
    bytes = 584,
    group = 16,
    page = 64,
    options = { kv_format = "deepseek-v4" },
  },
  {
    "128 heads of DeepSeek's V3.2",
    dim = 576,
    kv_dtype = "u8",
    bytes = 656,
    group = 128,
    page = 64,
    options = { kv_format = "deepseek-v3.2" },
  },
  { "gathered blocks", gathers = 32, page = 16, options = { index_block = 16 } },
  { "gathered keys with every score step", gathers = 100, dim = 72, keys = 256, options = EVERY_STEP },
  { "gathered keys for 128 heads", gathers = 512, group = 128, q_len = 4 },
  { "gathered latents", gathers = 2048, dim = 576, group = 128, q_len = 4, page = 64 },
  {
    "gathered keys of DeepSeek's V3.2",
    gathers = 2048,
    dim = 576,
    kv_dtype = "u8",
    bytes = 656,
    group = 128,
    page = 64,
    options = { kv_format = "deepseek-v3.2" },
  },
} do
  case("attention: " .. problem[1], function() attend(problem) end)
end

case("attention: pages that must be copied", function()
  local k = fi.empty({ 4, 1, 128, 16 }, "bf16"):transpose(3, 4)
  fi.attention(fi.empty({ 1, 4, 128 }, "bf16"), k, k, { block_table = { { 0 } }, kv_lens = { 1 }, layout = "HND" })
end)

-- The small ops

case("append_kv with block scales", function()
  local k, scales = fi.empty({ 4, 2, 128 }, "bf16"), fi.empty({ 2, 16, 2, 8 }, "e4m3")
  local options = { slots = fi.empty({ 4 }, "i32"), kv_format = "fp4", k_block_scales = scales }
  fi.append_kv(k, nil, fi.empty({ 2, 16, 2, 64 }, "u8"), nil, options)
  options.kv_format, options.k_block_scales, options.rope = "deepseek-v4", nil, { positions = options.slots }
  fi.append_kv(fi.empty({ 4, 1, 512 }, "f16"), nil, fi.empty({ 2, 16, 1, 584 }, "u8"), nil, options)
end)

-- Each gets a function that makes activations: of whole vectors if they are bf16 or f32, and of odd rows if f16.
local function for_floats(name, run)
  for _, dtype in ipairs { "bf16", "f16", "f32" } do
    local channels = dtype == "f16" and 6 or 64
    local function activations(other, ...)
      local shape = ... and { ... } or { 3, 2 }
      shape[#shape + 1] = channels
      return fi.empty(shape, other or dtype)
    end
    case(("%s of %s"):format(name, dtype), function() run(activations) end)
  end
end

for_floats("merges", function(make)
  fi.merge_state(make(), fi.empty { 3, 2 }, make(), fi.empty { 3, 2 })
  fi.merge_states(make(nil, 3, 5, 2), fi.empty { 3, 5, 2 })
end)

for_floats("norms, gates and gathers", function(make)
  fi.rmsnorm(make(), make("f32", 1):select(1, 1), { residual = make() })
  fi.gelu_mul(make(), make())
  fi.gather(make(nil, 5), { 4, 0 })
end)

for_floats("RoPE and appends", function(make)
  fi.rope(make(), make(), { 0, 1, 2 })
  local dynamic = { type = "dynamic", factor = 2, max_position_embeddings = 2 }
  fi.rope(make(), make(), fi.zeros({ 3 }, "i32"), { scaling = dynamic })
  local angles = fi.empty({ 8, make().shape[3] // 2 }, make().dtype == "f32" and "e4m3" or make().dtype)
  fi.rope(make(), make(), { 0, 1, 2 }, { cos = angles, sin = angles })
  local rope = { q = make(), positions = { 0, 1, 2 }, interleaved = true }
  local options = { slots = { 0, 1, 2 }, k_scale = 0.1, rope = rope }
  fi.append_kv(make(), make(), make("e4m3", 1, 16, 2), make("e5m2", 1, 16, 2), options)
end)

for_floats("sampling and softmax", function(make)
  fi.sample(fi.empty({ 2, 1 << 20 }, make().dtype), { top_k = 50, top_p = 0.9 })
  fi.sample(fi.empty({ 1, 8 }, make().dtype), { presence_penalty = 1, output_ids = { { 0 } } })
  fi.softmax(make())
  fi.logsumexp(make())
end)

for_floats("top-k", function(make)
  for _, length in ipairs { 100, 1 << 17, 1 << 20 } do
    fi.topk(fi.empty({ 2, length }, make().dtype), 2048, { sorted = true })
  end
end)

for name, p in pairs {
  ["FP8 prefill"] = { q = "e4m3", k = "e4m3", tokens = 64, blocks = 1 },
  ["FP8 decode"] = { q = "e4m3", k = "e4m3", tokens = 1, blocks = 1, page = 64 },
  ["bf16 prefill"] = { q = "bf16", k = "bf16", tokens = 64, page = 16 },
  ["bf16 queries and FP8 keys"] = { q = "bf16", k = "e4m3", tokens = 64, blocks = 1, page = 64 },
  ["several scales for a key"] = { q = "f16", k = "e4m3", tokens = 1, blocks = 4 },
} do
  case("index scores: " .. name, function()
    local function cache(size, dtype) return fi.empty(p.page and { 1, p.page, 1, size } or { 64, 1, size }, dtype) end
    local options = p.page and { qo_indptr = { 0, p.tokens }, block_table = { { 0 } }, kv_lens = { p.page } } or {}
    options.k_block_scales = p.blocks and cache(p.blocks, "f32")
    fi.index_scores(fi.empty({ p.tokens, 64, 128 }, p.q), cache(128, p.k), fi.empty { p.tokens, 64 }, options)
  end)
end

for _, dtype in ipairs { "e4m3", "e5m2", "f16", "bf16", "f32", "f64", "i32", "i64", "u8", "bool", "i8", "u64" } do
  case("maps and reductions of " .. dtype, function()
    local x = fi.empty({ 4, 64 }, dtype)
    fi.map("a * x + y", { a = 2, x = x, y = fi.empty({ 64 }, "f64") }, { dtype = dtype })
    x:sum()
    x:argmax(1)
  end)
end

case("operators", function()
  local x, n = fi.empty { 64 }, fi.empty({ 64 }, "i32")
  return x ^ x, x % x, x // x, x / x, n // n, n % n, n * n, n:abs()
end)

case("tensor methods", function()
  local x, ids = fi.empty({ 512, 256 }, "bf16"), fi.randperm(256)
  fi.where(x:isfinite(), x:gelu(), 0):var(1)
  fi.layernorm(x:transpose(1, 2):contiguous()):flatten():cumsum(1)
  return x:index_select(2, ids):argmin(2), x:view("bool"):all()
end)

case("fills, copies and comparisons", function()
  local x = fi.randn { 4, 64 }
  fi.allclose(x:transpose(1, 2):clone(), x:to("e4m3"):transpose(1, 2))
  fi.allclose(fi.empty { 1 << 17 }, fi.empty { 1 << 17 })
  fi.lse_from_md(x:view { -1, 2 })
  fi.stream():sleep(1)
end)

-- Matrix products

for dtype, counts in pairs { bf16 = { 1, 8 }, f16 = { 4 } } do
  case("products of a few rows in " .. dtype, function()
    for _, rows in ipairs(counts) do
      fi.matmul(fi.empty({ rows, 1024 }, dtype), fi.empty({ 256, 1024 }, dtype), { transpose_b = true })
    end
  end)
end

-- Linear attention

for name, p in pairs {
  ["Gated DeltaNet's decode"] = { dim = 128, tokens = 1 },
  ["KDA's decode, with a transposed bf16 state"] = { dim = 128, tokens = 1, kda = true, state = "bf16", turned = true },
  ["odd sizes in f32"] = { dim = 150, tokens = 1, kda = true, dtype = "f32" },
  ["Gated DeltaNet's prefill"] = { dim = 128, tokens = 256 },
  ["KDA's prefill"] = { dim = 128, tokens = 256, kda = true }, -- which needs the most shared memory
  ["prefill that normalizes f16 keys"] = { dim = 64, tokens = 256, dtype = "f16", normalize = true },
  ["KDA's prefill of wide heads in f16"] = { dim = 256, tokens = 256, kda = true, dtype = "f16" },
} do
  case("delta rule: " .. name, function()
    local q, v =
      fi.empty({ p.tokens, 2, p.dim }, p.dtype or "bf16"), fi.empty({ p.tokens, 4, p.dim }, p.dtype or "bf16")
    local beta, state = fi.empty { p.tokens, 4 }, fi.empty({ 1, 4, p.dim, p.dim }, p.state)
    local options = { state = p.turned and state:transpose(3, 4) or state, normalize = p.normalize }
    fi.delta_rule(q, q, v, p.kda and v or beta, beta, options)
  end)
end

for name, p in pairs {
  decode = { tokens = 1, channels = 256, width = 4 },
  prefill = { tokens = 256, channels = 256, width = 4 },
  ["a transposed x of odd sizes"] = { tokens = 256, channels = 99, width = 3, turned = true },
} do
  case("convolution: " .. name, function()
    local x = p.turned and fi.empty({ p.channels, p.tokens }, "bf16"):transpose(1, 2)
      or fi.empty({ p.tokens, p.channels }, "bf16")
    local options = { state = fi.empty({ 1, p.channels, p.width - 1 }, "bf16"), activation = "silu" }
    fi.causal_conv(x, fi.empty({ p.channels, p.width }, "bf16"), options)
  end)
end

-- Kernels that go through fi.kernel

case("the probes of a card's limits", function()
  local probes = require "fi.bench.probes"
  probes.read(fi.device(), 16 << 10)()
  probes.multiply(fi.device())()
end)

-- The library launches this only with several ranks.
case("the marks around a transfer", function()
  local source = 'namespace comm {\n#include "comm/mark.cuh"\n}' -- fi.kernel has its own firt_signature
  local signature = ("\0"):rep(192)
  local arguments = { rank = 0, ranks = 2, first_peer = 0, end_peer = 2, is_end = 0, signature = signature }
  fi.kernel(source, "comm::mark_transfer"):launch({ grid = 1, block = 256 }, arguments)
end)

case("a user's kernel with CUB and a struct", function()
  local source = [[
    #include <cub/block/block_reduce.cuh>
    struct Span { const float *data; int length; };
    template <int THREADS> __global__ void total(float *out, Span x) {
      *out = cub::BlockReduce<float, THREADS>().Sum(threadIdx.x < x.length ? x.data[threadIdx.x] : 0);
    }]]
  local x = fi.empty { 64 }
  fi.kernel(source, "total<64>"):launch({ grid = 1, block = 64 }, x, { data = x, length = 64 })
end)

case("a user's kernel with libcu++ and the toolkit's halves", function()
  local source = [[
    #include <cuda/barrier>
    #include <cuda/ptx>
    #include <cuda/std/limits>
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <cuda_fp8.h>
    __global__ void narrow(__nv_fp8_e4m3 *out, const __nv_bfloat16 *x, const __half *y) {
      __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
      init(&barrier, 1);
      barrier.arrive_and_wait();
      *out = __nv_fp8_e4m3(float(*x) + float(*y) + cuda::std::numeric_limits<float>::epsilon());
    }]]
  local out, x, y = fi.empty({ 1 }, "e4m3"), fi.empty({ 1 }, "bf16"), fi.empty({ 1 }, "f16")
  fi.kernel(source, "narrow"):launch({ grid = 1, block = 1 }, out, x, y)
end)

return cases
