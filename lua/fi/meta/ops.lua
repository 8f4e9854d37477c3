---@meta
-- The ops around attention: elementwise kernels, transformer layers, matrix products and sampling.
-- luacheck: no unused (declarations have no bodies)

---@class fi
local fi = {}

---@alias fi.Operand fi.Tensor|number|boolean

---@class fi.OutOptions: fi.StreamOptions
---@field out? fi.Tensor written in place, and returned

---@class fi.MapOptions: fi.OutOptions, fi.LaunchOptions
---@field dtype? fi.Dtype of the result; the default is out's, else the inputs', with f32 for FP8 and i32 for u8

---Evaluates a CUDA expression for each element, in one kernel on a GPU. Tensors broadcast.
---
---    -- Needs a GPU.
---    print(fi.map("a * x + y", { a = 2, x = fi.randn { 4 }, y = fi.randn { 4 } }))
---@param expression string such as "a * x + y"
---@param inputs table<string, fi.Operand> by the names that the expression uses
---@param options? fi.MapOptions
---@return fi.Tensor
function fi.map(expression, inputs, options) end

---@class fi.Tensor
---@operator add(fi.Operand): fi.Tensor
---@operator sub(fi.Operand): fi.Tensor
---@operator mul(fi.Operand): fi.Tensor
---@operator div(fi.Operand): fi.Tensor
---@operator pow(fi.Operand): fi.Tensor
---@operator idiv(fi.Operand): fi.Tensor
---@operator mod(fi.Operand): fi.Tensor
---@operator unm: fi.Tensor
local Tensor = {}

---@param options? fi.OutOptions
---@return fi.Tensor
function Tensor:abs(options) end

---@class fi.LayerOptions: fi.OutOptions, fi.LaunchOptions

---@class fi.NormOptions: fi.OutOptions, fi.LaunchOptions
---@field eps? number 1e-6 by default
---@field residual? fi.Tensor x is added to it in place, and the norm is of that sum
---@field gemma? boolean the factor is 1 + weight

---`x / sqrt(mean(x^2) + eps) * weight`, over the last dimension.
---
---    local x, weight = fi.randn({ 4, 64 }, "bf16"), fi.full({ 64 }, 1, "bf16")
---    local y = fi.rmsnorm(x, weight, { eps = 1e-5 })
---@param x fi.Tensor
---@param weight fi.Tensor
---@param options? fi.NormOptions
---@return fi.Tensor
function fi.rmsnorm(x, weight, options) end

---@class fi.LayerNormOptions: fi.OutOptions, fi.LaunchOptions
---@field eps? number 1e-5 by default

---`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over the last dimension.
---@param x fi.Tensor
---@param weight? fi.Tensor
---@param bias? fi.Tensor of weight's dtype
---@param options? fi.LayerNormOptions
---@return fi.Tensor
function fi.layernorm(x, weight, bias, options) end

---`gate * sigmoid(gate) * up`.
---
---    local hidden = fi.silu_mul(fi.randn({ 4, 128 }, "bf16")) -- [4, 64]
---@param gate fi.Tensor
---@param up? fi.Tensor without it, the two are the halves of gate's last dimension
---@param options? fi.LayerOptions
---@return fi.Tensor
function fi.silu_mul(gate, up, options) end

---@class fi.GeluOptions: fi.LayerOptions
---@field approximate? "none"|"tanh" "none" by default

---`gelu(gate) * up`.
---
---    local hidden = fi.gelu_mul(fi.randn { 4, 64 }, fi.randn { 4, 64 }, { approximate = "tanh" })
---@param gate fi.Tensor
---@param up? fi.Tensor without it, the two are the halves of gate's last dimension
---@param options? fi.GeluOptions
---@return fi.Tensor
function fi.gelu_mul(gate, up, options) end

---Rows of a table. A bad id is an error: of the next sync or read, if the ids are on a GPU.
---
---    local embeddings = fi.gather(fi.randn { 100, 64 }, { 0, 99, 7 }) -- [3, 64]
---@param table fi.Tensor [rows, width]
---@param ids fi.Indices from 0
---@param options? fi.LayerOptions
---@return fi.Tensor
function fi.gather(table, ids, options) end

---What may be in `scaling` or beside it.
---@class fi.SharedRotationOptions
---@field partial_rotary_factor? number stands for rotary_dim, as a share of the head
---@field max_position_embeddings? number
---@field original_max_position_embeddings? number
---@field attention_factor? number
---@field seq_len? integer|fi.Indices for "dynamic" and "longrope"; by default the greatest position plus 1
---@field inv_freq? number[]|fi.Tensor radians per position for each pair, in place of theta and a rope_type

---The rope_scaling or rope_parameters of a Hugging Face configuration.
---@class fi.ScalingOptions: fi.SharedRotationOptions
---@field rope_type? "default"|"linear"|"llama3"|"yarn"|"dynamic"|"longrope"|"proportional"|"mrope"|"su"
---@field type? string the older name of rope_type
---@field rope_theta? number stands for theta
---@field factor? number
---@field low_freq_factor? number
---@field high_freq_factor? number
---@field beta_fast? number
---@field beta_slow? number
---@field mscale? number
---@field mscale_all_dim? number
---@field truncate? boolean
---@field alpha? number
---@field short_factor? number[]|fi.Tensor
---@field long_factor? number[]|fi.Tensor
---@field mrope_section? integer[] the pairs that follow each of three rows of positions
---@field mrope_interleaved? boolean
---@field interleaved? boolean may repeat mrope_interleaved
---@field llama_4_scaling_beta? number all of q grows with its position
---@field finetuned? boolean changes nothing, as in transformers

---@class fi.RotationOptions: fi.SharedRotationOptions
---@field theta? number 10,000 by default
---@field interleaved? boolean channel 2i pairs with 2i + 1, not i with i + rotary_dim / 2
---@field rotary_dim? integer the leading channels of a head that turn; all by default
---@field trailing? boolean the last channels turn instead
---@field scaling? fi.ScalingOptions
---@field cos? fi.Tensor [positions, rotary_dim / 2], in place of theta and a scaling
---@field sin? fi.Tensor likewise

---@class fi.RopeOptions: fi.RotationOptions, fi.LaunchOptions
---@field out? (fi.Tensor?)[] a tensor for q and one for k, which are then left alone

---Rotates q and k in place. One of them may be nil.
---
---    local q, k = fi.randn({ 2, 8, 64 }, "bf16"), fi.randn({ 2, 2, 64 }, "bf16")
---    fi.rope(q, k, { 5, 6 }, { theta = 5e5 })
---@param q? fi.Tensor [tokens, heads, D]
---@param k? fi.Tensor likewise
---@param positions fi.Indices|integer[][] one for each token, from 0; with mrope_section, also [3, tokens]
---@param options? fi.RopeOptions
---@return fi.Tensor q
---@return fi.Tensor k
function fi.rope(q, k, positions, options) end

---@class fi.FusedRopeOptions: fi.RotationOptions
---@field q? fi.Tensor rotated in place
---@field positions? fi.Indices|integer[][] by default those that the tables imply

---@class fi.AppendOptions: fi.Tables, fi.LaunchOptions
---@field slots? fi.Indices in place of tables: page * page size + offset for each token; a negative one is skipped
---@field layout? "NHD"|"HND"
---@field k_scale? number|number[]|fi.Tensor the cache gets k / k_scale; f32 [1] or [heads] is read when the op runs
---@field v_scale? number|number[]|fi.Tensor likewise
---@field kv_format? fi.KvFormat
---@field k_block_scales? fi.Tensor which the append chooses and writes
---@field v_block_scales? fi.Tensor likewise
---@field k_rope? fi.Tensor the cache of k's last channels
---@field rope? fi.FusedRopeOptions rotates k on its way

---Writes new keys and values into pages. The tables are attention's, after the append.
---
---    local k, cache = fi.randn({ 2, 1, 64 }, "bf16"), fi.zeros({ 4, 16, 1, 64 }, "e4m3")
---    fi.append_kv(k, nil, cache, nil, { block_table = { { 3 }, { 1 } }, kv_lens = { 9, 1 }, k_scale = 0.02 })
---@param k fi.Tensor [tokens, heads, D]
---@param v? fi.Tensor likewise
---@param k_cache fi.Tensor
---@param v_cache? fi.Tensor
---@param options fi.AppendOptions
function fi.append_kv(k, v, k_cache, v_cache, options) end

---@class fi.MatmulOptions: fi.OutOptions, fi.LaunchOptions
---@field transpose_b? boolean b is [n, k], as weights are stored
---@field bias? fi.Tensor [n], of a's dtype or the result's
---@field out_dtype? fi.Dtype a's or f32; the default is out's, else a's

---The product of two matrices, with sums in f32. On a GPU, all but those of a few rows are by cuBLASLt.
---
---    local x, weight = fi.randn({ 4, 64 }, "bf16"), fi.randn({ 256, 64 }, "bf16")
---    local y = fi.matmul(x, weight, { transpose_b = true })
---@param a fi.Tensor [..., m, k], f16, bf16 or f32
---@param b fi.Tensor [..., k, n], of a's dtype; the leading dimensions broadcast
---@param options? fi.MatmulOptions
---@return fi.Tensor out [..., m, n]
function fi.matmul(a, b, options) end

---One value for all rows or one for each. A tensor is on the device of the logits, and is read when the op runs.
---@alias fi.RowNumber number|number[]|fi.Tensor
---@alias fi.RowInteger integer|integer[]|fi.Tensor

---@class fi.SampleOptions: fi.OutOptions, fi.LaunchOptions
---@field temperature? fi.RowNumber 1; 0 takes the first of the largest logits
---@field top_k? fi.RowInteger keeps what is at least the k-th largest; 0 or less is off
---@field top_p? fi.RowNumber keeps a logit if the larger ones have less than this share of what top_k left
---@field min_p? fi.RowNumber keeps what is at least this many times as likely as the likeliest
---@field seed? fi.RowInteger the default is a new one for each call and each replay
---@field offset? fi.RowInteger 0; each gives another draw, and a tensor can change between replays
---@field ok? fi.Tensor written in place, and returned
---@field repetition_penalty? fi.RowNumber 1; divides a positive logit of an earlier id, and multiplies any other
---@field presence_penalty? fi.RowNumber 0; is taken from the logit of each id in output_ids
---@field frequency_penalty? fi.RowNumber 0; is taken from a logit as often as its id is in output_ids
---@field prompt_ids? integer[][]|fi.Tensor [rows, any]; a negative id is padding
---@field output_ids? integer[][]|fi.Tensor [rows, any], the ids drawn so far

---Draws an id for each row. The filters keep or drop equal logits together.
---
---    local ids, ok = fi.sample(fi.randn { 4, 32000 }, { temperature = 0.7, top_p = 0.9, seed = 1 })
---@param logits fi.Tensor [rows, vocab], f16, bf16 or f32
---@param options? fi.SampleOptions
---@return fi.Tensor ids i32 [rows], from 0; -1 for a row with NaN, +inf or no finite logit
---@return fi.Tensor ok bool [rows], false for such a row
function fi.sample(logits, options) end

---@class fi.SoftmaxOptions: fi.OutOptions, fi.LaunchOptions
---@field out_dtype? fi.Dtype x's or f32; the default is out's, else x's

---Probabilities over the last dimension. A row of -inf gives zeros.
---
---    print(fi.softmax(fi.tensor { 1, 2, 3 }))
---@param x fi.Tensor f16, bf16 or f32
---@param options? fi.SoftmaxOptions
---@return fi.Tensor
function fi.softmax(x, options) end

---@class fi.LogsumexpOptions: fi.OutOptions, fi.LaunchOptions
---@field lse_base? fi.LseBase "e"; 2 gives log2(sum(exp(x))), as attention does

---log(sum(exp(x))) over the last dimension, which the f32 result lacks.
---
---    print(fi.logsumexp(fi.tensor { { 1, 2, 3 }, { 0, 0, 0 } }))
---@param x fi.Tensor f16, bf16 or f32
---@param options? fi.LogsumexpOptions
---@return fi.Tensor
function fi.logsumexp(x, options) end

-- The indexer of sparse attention

---@class fi.IndexScoresOptions: fi.OutOptions, fi.LaunchOptions
---@field qo_indptr? fi.Indices as in attention, like the other tables
---@field kv_indptr? fi.Indices
---@field kv_indices? fi.Indices
---@field kv_last_page_len? fi.Indices
---@field block_table? integer[][]|fi.Tensor
---@field kv_lens? fi.Indices
---@field causal? boolean aligned bottom-right
---@field k_block_scales? fi.Tensor k's shape, ending in the number of scales for a key
---@field layout? "NHD"|"HND" of a page

---For each query t and each key j of its request, the sum over h of weights[t, h] * max(0, dot(q[t, h], k[j])).
---
---    local q, k = fi.randn({ 2, 64, 128 }, "e4m3"), fi.randn({ 5, 1, 128 }, "e4m3")
---    print(fi.index_scores(q, k, fi.randn { 2, 64 }, { causal = true }))
---@param q fi.Tensor [tokens, heads, D], e4m3, f16 or bf16
---@param k fi.Tensor with one head, in any KV form and any of those dtypes
---@param weights fi.Tensor [tokens, heads]
---@param options? fi.IndexScoresOptions
---@return fi.Tensor scores f32 [tokens, the longest Lk], or as wide as `out`; -inf for a hidden or absent key
function fi.index_scores(q, k, weights, options) end

---@class fi.TopkOptions: fi.OutOptions, fi.LaunchOptions
---@field ids? fi.Tensor i32, to write into; `out` takes the values
---@field sorted? boolean from the largest, and not in rising order of id

---The k largest along the last dimension, exactly. Ties go to the lower id, and NaN is above every number.
---
---    print(fi.topk(fi.tensor { 2.5, 7, 5, 9 }, 2))
---@param x fi.Tensor f16, bf16 or f32
---@param k integer
---@param options? fi.TopkOptions
---@return fi.Tensor values
---@return fi.Tensor ids i32, from 0; -inf is never chosen, so a row that runs out ends in -inf and -1
function fi.topk(x, k, options) end

-- Linear attention

---@class fi.StateOptions: fi.OutOptions, fi.LaunchOptions
---@field qo_indptr? fi.Indices [batch + 1]; without it there is one request, or one for each row of state_indices
---@field state_indices? integer[][]|fi.Indices each request's slot, or a slot for each draft; negative for padding
---@field accepted? fi.Indices [batch]; a request starts from the state after this many of its last call's drafts
---@field has_state? boolean[]|fi.Tensor [batch]; where false, a request starts from zeros

---@class fi.DeltaRuleOptions: fi.StateOptions
---@field state? fi.Tensor f32 or bf16 [slots, Hv, D, Dv], updated in place
---@field scale? number 1 / sqrt(D)
---@field normalize? boolean first divides q and k by sqrt(sum(x^2) + 1e-6)

---Gated DeltaNet and KDA. For each token, S = diag(exp(g)) S; S += beta * outer(k, v - S^T k); out = scale * S^T q.
---
---    local x, state = fi.randn({ 3, 2, 64 }, "bf16"), fi.zeros { 1, 2, 64, 64 }
---    print(fi.delta_rule(x, x, x, fi.full({ 3, 2 }, -0.1), fi.full({ 3, 2 }, 0.5), { state = state, normalize = true }))
---@param q fi.Tensor [tokens, Hk, D], f16, bf16 or f32
---@param k fi.Tensor like q
---@param v fi.Tensor [tokens, Hv, Dv], of q's dtype
---@param g fi.Tensor the log of the decay: [tokens, Hv], or [tokens, Hv, D] for KDA
---@param beta fi.Tensor [tokens, Hv]
---@param options? fi.DeltaRuleOptions
---@return fi.Tensor out like v
function fi.delta_rule(q, k, v, g, beta, options) end

---@class fi.CausalConvOptions: fi.StateOptions
---@field state? fi.Tensor [slots, C, W - 1], the last inputs with the oldest first, updated in place
---@field bias? fi.Tensor [C]
---@field activation? "none"|"silu"

---The depthwise convolution of each channel along each request's tokens.
---
---    print(fi.causal_conv(fi.tensor { { 1 }, { 2 }, { 3 } }, fi.tensor { { 0.5, 1 } }))
---@param x fi.Tensor [tokens, C], f16, bf16 or f32
---@param weight fi.Tensor [C, W], whose last column meets the current token
---@param options? fi.CausalConvOptions
---@return fi.Tensor out like x
function fi.causal_conv(x, weight, options) end
