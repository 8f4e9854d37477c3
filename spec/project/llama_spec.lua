package.path = "examples/?.lua;" .. package.path

local Batch = require "llama.batch"
local Model = require "llama.model"
local Tokenizer = require "llama.tokenizer"
local common = require "spec.support.common"
local devices = require "spec.support.devices"
local fi = require "fi"
local json = require "dkjson"
local shell = require "spec.support.shell"
local tiny = require "spec.support.tiny_llama"

local refuses, merge = common.refuses, common.merge

local CPU, HYBRID = { device = "cpu" }, "qwen3_5_text"
local PROMPTS = { { 3, 1, 4, 1, 5, 9, 2, 6, 5, 35, 8 }, { 39 }, { 27, 18, 28, 0, 7 } }

local folder, weights

before_each(function()
  folder, weights = shell.folder(), tiny.weights()
  tiny.write(folder, weights)
end)

after_each(function() folder:remove() end)

local function append(list, more) return table.move(more, 1, #more, #list + 1, list) end

-- The logits of all prompt tokens, in one list.
local function prefill(model, prompts, chunk)
  local rows = {}
  Batch.new(model, prompts, { tokens = 1, chunk = chunk, page_size = 4 })
    :prefill(function(states) append(rows, model:logits(states):totable()) end)
  return rows
end

local function assert_within(tolerance, expected, got)
  assert.equal(#expected, #got)
  local difference = (fi.tensor(expected, CPU) - fi.tensor(got, CPU)):abs():max():item()
  assert(difference <= tolerance, ("the logits differ by %g"):format(difference))
end

local function write_json(name, object) folder:write(name, json.encode(object)) end

local function write_kind(kind)
  weights = tiny.weights(false, kind)
  tiny.write(folder, weights, tiny[kind])
end

local function has(list, wanted)
  for _, item in ipairs(list or {}) do
    if item == wanted then return true end
  end
  return false
end

-- The logits after `text`, of which `drawn` ids are new, under the settings of a generation_config.json.
local function penalized(text, drawn, settings)
  local logits, penalty = tiny.forward(weights, text, {})[#text], settings.repetition_penalty or 1
  for i, logit in ipairs(logits) do
    if has(text, i - 1) then logits[i] = logit < 0 and logit * penalty or logit / penalty end
    if
      has(settings.suppress_tokens, i - 1)
      or drawn == 0 and has(settings.begin_suppress_tokens, i - 1)
      or drawn < (settings.min_new_tokens or 0) and has(settings.eos_token_id, i - 1)
    then
      logits[i] = -math.huge
    end
  end
  return logits
end

devices.each(function(device)
  -- Logits have a spread of about 1.7, and f16 rounds each of some twenty steps by up to 2^-11.
  local on, tolerance =
    { device = device, dtype = device == "cpu" and "f32" or "f16" }, device == "cpu" and 1e-4 or 0.03
  local function load() return Model.load(folder.path, on) end

  for name, case in pairs {
    ["plain"] = {},
    ["tied, with biases"] = {
      config = { tie_word_embeddings = true, attention_bias = true, mlp_bias = true },
      tied = true,
      biases = true,
    },
    ["tied, but with a head of its own"] = { config = { tie_word_embeddings = true } },
    ["with an empty rope_scaling beside rope_parameters"] = {
      config = { rope_scaling = json.decode "{}", rope_parameters = { rope_type = "linear", factor = 2 } },
      slowdown = 2,
    },
    ["with rope_scaling"] = { config = { rope_scaling = { type = "linear", factor = 4 } }, slowdown = 4 },
    ["with rope_parameters"] = {
      config = { rope_theta = json.null, rope_parameters = { rope_type = "linear", factor = 2, rope_theta = 100 } },
      slowdown = 2,
    },
  } do
    it("a model, " .. name .. ", matches a forward pass in plain Lua", function()
      weights = tiny.weights(case.biases)
      if case.tied then weights["lm_head.weight"] = nil end
      tiny.write(folder, weights, case.config)
      assert_within(tolerance, tiny.forward(weights, PROMPTS[1], case), prefill(load(), { PROMPTS[1] }))
    end)
  end

  for name, settings in pairs {
    repetition_penalty = { repetition_penalty = 1.5 },
    suppress_tokens = { suppress_tokens = { 0, 7, 39, 1000 }, begin_suppress_tokens = { 5, 7 } },
    min_new_tokens = { min_new_tokens = 3, eos_token_id = { 2, 30 }, repetition_penalty = 1.25 },
  } do
    it("each draw follows " .. name, function()
      write_json("generation_config.json", settings)
      local batch, texts = Batch.new(load(), { PROMPTS[2], PROMPTS[3] }, { tokens = 5 }), {}
      batch:prefill()
      for drawn = 0, 4 do
        if drawn > 0 then batch:decode() end
        for row, logits in ipairs(batch.logits:totable()) do
          texts[row] = texts[row] or append({}, PROMPTS[row + 1])
          local expected, id = penalized(texts[row], drawn, settings), batch.ids:totable()[row]
          for i, logit in ipairs(logits) do
            assert(
              (logit == -math.huge) == (expected[i] == -math.huge),
              ("draw %d: the ban of %d"):format(drawn, i - 1)
            )
          end
          assert.near(math.max(table.unpack(expected)), expected[id + 1], 1.5 * tolerance)
          table.insert(texts[row], id)
        end
      end
    end)
  end

  for name, kind in pairs { Llama = false, Qwen3 = "qwen3", ["Qwen3.5"] = HYBRID } do
    describe("in a " .. name, function()
      before_each(function() write_kind(kind or nil) end)

      it("a long prompt matches a forward pass in plain Lua", function()
        local prompt = {}
        for i = 1, 70 do
          prompt[i] = i * i % 37
        end
        assert_within(tolerance, tiny.forward(weights, prompt, { kind = kind }), prefill(load(), { prompt }))
      end)

      it("prompts give the same logits alone, in a batch and in chunks", function()
        local model, alone = load(), {}
        for _, prompt in ipairs(PROMPTS) do
          append(alone, prefill(model, { prompt }))
        end
        for _, chunk in ipairs { 100, 11, 5, 1 } do
          assert_within(tolerance, alone, prefill(model, PROMPTS, chunk))
        end
      end)

      it("the replayed graph gives the logits of a prefill on the CPU", function()
        local batch, steps = Batch.new(load(), PROMPTS, { tokens = 8, chunk = 5, page_size = 4 }), {}
        batch:prefill()
        for step = 1, 8 do
          steps[step] = { ids = batch.ids:totable(), logits = batch.logits:totable() }
          if step < 8 then batch:decode() end
        end
        assert.is_not_nil(batch.lanes[1].graph and batch.lanes[2].graph)
        for row, prompt in ipairs(PROMPTS) do
          local text, logits = append({}, prompt), {}
          for i, step in ipairs(steps) do
            text[#text + 1], logits[i] = step.ids[row], step.logits[row]
            assert.equal(math.max(table.unpack(logits[i])), logits[i][step.ids[row] + 1])
          end
          local expected = prefill(Model.load(folder.path, CPU), { text })
          assert_within(tolerance, table.move(expected, #prompt, #text - 1, 1, {}), logits)
        end
      end)

      it("generating reports each step's ids, and a stop ends only its own text", function()
        local model, options = load(), { tokens = 8, page_size = 4, sampling = { temperature = 1, seed = 5 } }
        local stepped, expected = Batch.new(model, PROMPTS, options), { {}, {}, {} }
        stepped:prefill()
        for _ = 1, 8 do
          for row, id in ipairs(stepped.ids:totable()) do
            table.insert(expected[row], id)
          end
          stepped:decode()
        end
        assert.same(expected, Batch.new(model, PROMPTS, options):generate())

        local stop = expected[1][3]
        for _, text in ipairs(expected) do
          for i = #text, 1, -1 do
            if text[i] == stop then table.move({}, 1, 8, i, text) end
          end
        end
        assert.is_true(#expected[2] > 4 or #expected[3] > 4)
        write_json("generation_config.json", { eos_token_id = { stop } })
        assert.same(expected, Batch.new(load(), PROMPTS, options):generate())
      end)
    end)
  end
end)

devices.gpu(function(device)
  it("bf16, the default, is near the CPU's f32", function()
    local model = Model.load(folder.path, { device = device })
    assert.equal("bf16", model.dtype)
    assert_within(0.25, prefill(Model.load(folder.path, CPU), PROMPTS), prefill(model, PROMPTS))
  end)
end)

describe("a model", function()
  local function load(changes)
    tiny.write(folder, weights, changes)
    return Model.load(folder.path, CPU)
  end

  it("that cannot be run is refused, with the cause", function()
    refuses("model_type is 'gpt2'", load, { model_type = "gpt2" })
    refuses("hidden_size must be a positive integer, but it is nil", load, { hidden_size = json.null })
    refuses('hidden_size must be a positive integer, but it is "32"', load, { hidden_size = "32" })
    refuses('rms_norm_eps must be a number, but it is "n/a"', load, { rms_norm_eps = "n/a" })
    refuses("q_proj.weight is [64, 32], but config.json implies [32, 32]", load, { head_dim = json.null })
    refuses("the weights lack model.layers.2.", load, { num_hidden_layers = 3 })
  end)

  local function generate(changes) return Batch.new(load(changes), PROMPTS, { tokens = 6 }):generate() end

  it("is refused for a key or a value that is not known to be harmless", function()
    for key, value in pairs {
      logit_scale = 2,
      use_qk_norm = false,
      attention_chunk_size = 4,
      layer_types = { "sliding_attention", "full_attention" },
      is_causal = json.null,
      partial_rotary_factor = 0.5,
      tie_word_embeddings = "false",
      transformers_weights = "other.safetensors",
      quantization_config = { bits = 4 },
      no_repeat_ngram_size = 2,
    } do
      refuses("config.json: " .. key .. " is", load, { [key] = value })
    end
    for _, kind in ipairs { "dynamic", "longrope", "proportional", "mrope" } do
      refuses(("rope_scaling: rope_type is '%s'"):format(kind), load, { rope_scaling = { type = kind, factor = 2 } })
    end
    refuses("rope_parameters: mrope_section is", load, { rope_parameters = { mrope_section = { 2, 3, 3 } } })
    for key, value in pairs {
      num_beams = 2,
      bad_words_ids = { { 3 } },
      min_length = 9,
      stop_strings = { "A" },
      cache_implementation = "quantized",
      repetition_penalty = 0,
      suppress_tokens = { "A" },
      new_penalty = 1,
    } do
      write_json("generation_config.json", { [key] = value })
      refuses("generation_config.json: " .. key, load)
    end
    folder:write("generation_config.json", '{}, "num_beams": 2}')
    refuses("generation_config.json is not a JSON object", load)
    folder:write("adapter_config.json", "{}")
    refuses("adapter_config.json", load)
  end)

  it("runs with the keys of published folders", function()
    local plain = generate()
    folder:write(
      "generation_config.json",
      [[{"_from_model_config": true, "bos_token_id": 1, "do_sample": true, "temperature": 0.6, "top_p": 0.9,
      "max_length": 4096, "num_beams": 1, "repetition_penalty": 1.0, "bad_words_ids": null, "suppress_tokens": []}]]
    )
    local published = json.decode(
      [[{"_name_or_path": "x", "architectures": ["LlamaForCausalLM"], "attention_bias": false, "pretraining_tp": 1,
      "attention_dropout": 0.0, "hidden_act": "silu", "is_llama_config": true, "rope_interleaved": false,
      "rope_scaling": null, "sliding_window": null, "torch_dtype": "bfloat16", "transformers.js_config": {"a": 1}}]],
      1,
      json.null
    )
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = fi.zeros({ 8 }, CPU)
    assert.same(plain, generate(published))
  end)

  it("takes how to generate from config.json only if there is no generation_config.json", function()
    local plain = generate()
    local settings = { eos_token_id = plain[1][1], suppress_tokens = { plain[2][1] } }
    local texts = generate(settings)
    assert.same({}, texts[1])
    assert.are_not.equal(plain[2][1], texts[2][1])
    folder:write("generation_config.json", "{}")
    assert.same(plain, generate(settings))
  end)

  it("draws with the filters of generation_config.json, unless the command line has its own", function()
    local function run(flags)
      local command = "FIRT_DEVICE=cpu %s examples/llama.lua %s '3 1' --ids -n 8 %s 2>/dev/null"
      local pipe <close> = assert(io.popen(command:format(shell.quote(shell.fi), shell.quote(folder.path), flags)))
      return assert(pipe:read("a"):match "^3 1 %d.*")
    end
    local greedy, drawn = run "", run "--temperature 9"
    assert.are_not.equal(greedy, drawn)
    write_json("generation_config.json", { top_k = 1 })
    assert.equal(greedy, run "--temperature 9")
    assert.equal(drawn, run "--temperature 9 --top-k 0")
  end)

  it("runs only within its sliding_window", function()
    assert.same(generate(), generate { sliding_window = 16 })
    refuses("sliding_window is 15, but a text may need 16 keys", generate, { sliding_window = 15 })
    refuses("sliding_window must be a positive integer, but it is false", load, { sliding_window = false })
  end)

  it("reads RoPE's settings as transformers does", function()
    local function logits(scaling, changes)
      return prefill(load(merge(changes, { rope_scaling = merge({ rope_type = "yarn" }, scaling) })), { PROMPTS[1] })
    end
    local key = "original_max_position_embeddings"
    local short = logits { factor = 4, [key] = 16 }
    assert.are_not.same(short, logits { factor = 4, [key] = 64 })
    assert.same(short, logits({ factor = 4, [key] = 64 }, { [key] = 16 }))
    assert.same(short, logits({ factor = json.null, [key] = 16 }, { max_position_embeddings = 64 }))
    assert.same(logits { factor = 4, [key] = 2048 }, logits { factor = 4 })
    local exact = logits { factor = 4, [key] = 16, truncate = false }
    assert.are_not.same(short, exact)
    assert.same(exact, logits { factor = 4, [key] = 16, truncate = json.null })
  end)

  it("that is tied may store the head alone", function()
    weights["model.embed_tokens.weight"] = weights["lm_head.weight"]
    local expected = tiny.forward(weights, PROMPTS[3], {})
    weights["model.embed_tokens.weight"] = nil
    assert_within(1e-4, expected, prefill(load { tie_word_embeddings = true }, { PROMPTS[3] }))
  end)

  it("is refused for tensors that are at odds with config.json", function()
    refuses("attention_bias is true, but the weights lack model.layers.0.", load, { attention_bias = true })
    refuses("the weights have model.layers.1.", load, { num_hidden_layers = 1 })
    weights["model.layers.0.self_attn.q_norm.weight"] = fi.zeros({ 16 }, CPU)
    refuses("the weights have model.layers.0.self_attn.q_norm.weight", load)
    weights = tiny.weights(true)
    refuses("mlp_bias is false, but the weights have model.layers.0.mlp.", load, { attention_bias = true })
    weights["model.norm.weight"] = weights["model.norm.weight"]:to "u8"
    refuses("model.norm.weight is u8", load)
  end)

  it("refuses bad prompts, and logits that are not finite", function()
    refuses("prompt 2 has no tokens", Batch.new, load(), { { 1 }, {} }, { tokens = 1 })
    refuses("prompt 1 has the id 40", Batch.new, load(), { { 40 } }, { tokens = 1 })
    weights["model.norm.weight"]:fill(0 / 0)
    refuses("are not finite", Batch.generate, Batch.new(load(), PROMPTS, { tokens = 2 }))
  end)
end)

describe("a Qwen", function()
  local function load(kind, changes)
    tiny.write(folder, weights, merge(tiny[kind], changes or {}))
    return Model.load(folder.path, CPU)
  end

  -- Qwen3.5's own layout, where the text model is one part beside others.
  local function publish(outer, text)
    local renamed =
      { ["model.visual.pos_embed.weight"] = fi.zeros({ 2 }, CPU), ["mtp.fc.weight"] = fi.zeros({ 2 }, CPU) }
    for name, tensor in pairs(weights) do
      renamed[name:gsub("^model%.", "model.language_model.")] = name:find "A_log" and tensor:to "f32" or tensor
    end
    tiny.write(folder, renamed)
    local config = merge(merge(tiny.config, tiny[HYBRID]), {
      attn_output_gate = true,
      mamba_ssm_dtype = "float32",
      mlp_only_layers = {},
      mtp_num_hidden_layers = 1,
      partial_rotary_factor = 0.25,
      rope_parameters = { mrope_interleaved = true, mrope_section = { 2, 1, 1 }, partial_rotary_factor = 0.5 },
    })
    local whole = { model_type = "qwen3_5", vision_config = { depth = 1 }, text_config = merge(config, text or {}) }
    write_json("config.json", merge(whole, outer or {}))
    return Model.load(folder.path, CPU)
  end

  before_each(function() write_kind(HYBRID) end)

  it("3.5 runs as it is published", function()
    weights["lm_head.weight"] = nil
    local expected = tiny.forward(weights, PROMPTS[1], { kind = HYBRID, tied = true })
    local model = publish({ tie_word_embeddings = true }, { eos_token_id = 7 })
    assert_within(1e-4, expected, prefill(model, { PROMPTS[1] }))
    assert.same({ [7] = true }, model.config.stops)
    model = publish({ eos_token_id = 8 }, { tie_word_embeddings = true, eos_token_id = 7 })
    assert.same({ [8] = true }, model.config.stops)
  end)

  it("3.5 takes its layers from full_attention_interval only if they are not listed", function()
    local expected = prefill(load(HYBRID, { full_attention_interval = 1 }), PROMPTS)
    assert.same(expected, prefill(load(HYBRID, { full_attention_interval = 2, layer_types = json.null }), PROMPTS))
  end)

  it("3.5 starts a text from nothing, whatever its slot held", function()
    local model = load(HYBRID)
    local clean, used = Batch.new(model, PROMPTS, { tokens = 4, chunk = 2 }), Batch.new(model, PROMPTS, { tokens = 4 })
    for _, state in pairs(used.cache[1]) do
      state:fill(0 / 0)
    end
    assert.same(clean:generate(), used:generate())
  end)

  it("with experts is refused by name", function()
    for _, kind in ipairs { "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next" } do
      refuses(("config.json: model_type is '%s'"):format(kind), load, HYBRID, { model_type = kind, num_experts = 4 })
    end
    refuses("text_config: num_experts is 4", publish, {}, { num_experts = 4 })
  end)

  it("is refused for what the example cannot follow", function()
    for _, case in ipairs {
      { "text_config: attn_output_gate is false", { attn_output_gate = false } },
      { "text_config: output_gate_type is 'sigmoid'", { output_gate_type = "sigmoid" } },
      { "text_config: model_type is false", { model_type = json.null } },
      { "text_config: mlp_bias is true", { mlp_bias = true } },
      { "layer_types is 'sliding_attention'", { layer_types = { "sliding_attention", "full_attention" } } },
      { "layer_types must be a list as long as num_hidden_layers", { layer_types = { "full_attention" } } },
      { "implies model.language_model.layers.0.self_attn", { layer_types = { "full_attention", "full_attention" } } },
      { "full_attention_interval leaves no full_attention layer", { layer_types = json.null } },
      { "linear_num_key_heads, 3, does not divide", { linear_num_key_heads = 3 } },
      { "conv1d.weight is [512, 1, 4], but config.json implies [512, 1, 3]", { linear_conv_kernel_dim = 3 } },
      { "partial_rotary_factor is 0.2,", { rope_parameters = { partial_rotary_factor = 0.2 } } },
      { "partial_rotary_factor must be a number", { partial_rotary_factor = json.null, rope_parameters = {} } },
    } do
      refuses(case[1], publish, {}, case[2])
    end
    refuses("config.json: quantization_config is", publish, { quantization_config = { quant_method = "fp8" } })
    refuses("text_config must be an object", publish, { text_config = json.null })
    write_kind "qwen3"
    refuses("use_sliding_window is true", load, "qwen3", { use_sliding_window = true })
    refuses("partial_rotary_factor is 0.5", load, "qwen3", { partial_rotary_factor = 0.5 })
    refuses("layer_types is 'linear_attention'", load, "qwen3", { layer_types = tiny[HYBRID].layer_types })
    assert.is_nil(load("qwen3", { use_sliding_window = false, sliding_window = 2 }).config.window)
  end)
end)

describe("the tokenizer", function()
  local function load(changes)
    folder:write("changed.json", json.encode(merge(json.decode(folder:read "tokenizer.json"), changes)))
    return Tokenizer.load(folder.path .. "/changed.json")
  end

  it("merges by rank within words, and keeps added tokens whole", function()
    local vocab =
      { a = 0, b = 1, ab = 2, ba = 3, ["Ġ"] = 4, ["Ġba"] = 5, ["Ã"] = 6, ["©"] = 7, ["©a"] = 8, ["¬"] = 9 }
    vocab["â"], vocab["Ĥ"], vocab["¬a"] = 10, 11, 12
    local merges = { { "b", "a" }, "a b", "Ġ ba", "© a", "¬ a" }
    local tokenizer =
      load { model = { vocab = vocab, merges = merges }, added_tokens = { { id = 13, content = "<s>" } } }
    local text = "aba ba<s>éa€a" -- é is a letter and € is not
    assert.same({ 0, 3, 5, 13, 6, 8, 10, 11, 9, 0 }, tokenizer:encode(text))
    assert.equal(text, tokenizer:decode(tokenizer:encode(text)))
    refuses("not UTF-8, from byte 2", tokenizer.encode, tokenizer, "a\xff")
  end)

  it("refuses a character of which PCRE2 cannot tell the class, unless it is among the emoji", function()
    local tokenizer = load()
    refuses("U+0378, at byte 3", tokenizer.encode, tokenizer, "AB\u{378}")
    assert.same({ 38 }, tokenizer:encode "AB\u{1FAFF}")
  end)

  it("adds the tokens of a template", function()
    local single = { { SpecialToken = { id = "<s>" } }, { Sequence = { id = "A" } } }
    local template = { type = "TemplateProcessing", single = single, special_tokens = { ["<s>"] = { ids = { 39 } } } }
    assert.same({ 39, 38, 2 }, load({ post_processor = template }):encode "ABC")
  end)

  it("adds the tokens of tokenizer_config.json", function()
    local added = { ["40"] = { content = "<new>", special = true }, ["41"] = { content = "CD" } }
    write_json("tokenizer_config.json", { added_tokens_decoder = added, pad_token = "<new>", add_bos_token = true })
    write_json("added_tokens.json", { ignored = 42 })
    local tokenizer = load()
    assert.same({ 39, 38, 40, 41, 4 }, tokenizer:encode "<s>AB<new>CDE")
    assert.equal("<new>CD", tokenizer:decode { 40, 41 })
  end)

  it("of the class GPT2Tokenizer has GPT-2's stages, whatever tokenizer.json says", function()
    local digits = { type = "Digits", individual_digits = true }
    local changes = {
      model = { vocab = { ["1"] = 0, ["11"] = 1 }, merges = { "1 1" } },
      added_tokens = { { id = 2, content = "<|endoftext|>" } },
      pre_tokenizer = { type = "Sequence", pretokenizers = { digits, { type = "ByteLevel" } } },
    }
    assert.same({ 0, 0, 2 }, load(changes):encode "11<|endoftext|>")
    write_json("tokenizer_config.json", { tokenizer_class = "GPT2Tokenizer" })
    assert.same({ 1, 2 }, load(changes):encode "11<|endoftext|>")
    refuses("the default bos_token", load)
  end)

  it("brings a text to NFC, between its added tokens", function()
    local vocab = { e = 0, ["Ã"] = 1, ["©"] = 2, ["Ì"] = 3, ["¸"] = 4 }
    local added = { { id = 5, content = ">", special = true }, { id = 6, content = "A\u{30A}", normalized = true } }
    local tokenizer =
      load { model = { vocab = vocab, merges = {} }, added_tokens = added, normalizer = { type = "NFC" } }
    assert.same({ 0, 1, 2, 5, 3, 4, 6, 6 }, tokenizer:encode "ee\u{301}>\u{338}\u{212B}\u{C5}")
    assert.equal("한\n\0 a\u{1DF6}\u{323}", tokenizer.normalize "\u{1112}\u{1161}\u{11AB}\n\0 a\u{1DF6}\u{323}")
  end)

  it("of a Qwen has the stages of its class, which by default is that of the model_type", function()
    local vocab = { q = 0, ["Ì"] = 1, ["ģ"] = 2, ["qÌ"] = 3, ["1"] = 4, ["11"] = 5, ["Ã"] = 6, ["©"] = 7 }
    local changes = {
      model = { vocab = vocab, merges = { "q Ì", "1 1" } },
      added_tokens = { { id = 8, content = "<|endoftext|>" } },
    }
    local text, marks_apart, marks_within = "q\u{301}11e\u{301}", { 0, 1, 2, 4, 4, 6, 7 }, { 3, 2, 4, 4, 6, 7 }
    write_json("config.json", { model_type = "qwen3" })
    assert.same(marks_apart, load(changes):encode(text))
    write_json("config.json", { model_type = "qwen3_5" })
    assert.same(marks_within, load(changes):encode(text))
    write_json("tokenizer_config.json", { tokenizer_class = "Qwen2Tokenizer", pretokenize_regex = "." })
    assert.same(marks_apart, load(changes):encode(text))
  end)

  it("refuses what it cannot follow in the files beside it", function()
    local function adding(id, more) return { added_tokens_decoder = { [id] = merge({ content = "<new>" }, more) } } end
    for _, case in ipairs {
      {
        "tokenizer_config.json",
        adding "45",
        "added_tokens_decoder gives '<new>' the id 45, but its place makes it 40",
      },
      { "tokenizer_config.json", adding("40", { rstrip = true }), "added_tokens_decoder: rstrip is true" },
      { "tokenizer_config.json", { tokenizer_class = "LlamaTokenizer" }, "tokenizer_class is 'LlamaTokenizer'" },
      { "tokenizer_config.json", { split_special_tokens = true }, "split_special_tokens is true" },
      { "tokenizer_config.json", { fast_tokenizer_files = { "x" } }, "fast_tokenizer_files is" },
      { "tokenizer_config.json", { image_token = "AB" }, "image_token has 'AB'" },
      { "tokenizer_config.json", { extra_special_tokens = { "<s>", "<new>" } }, "extra_special_tokens has '<new>'" },
      { "special_tokens_map.json", { pad_token = { content = "<new>" } }, "pad_token has '<new>'" },
      { "special_tokens_map.json", { add_bos_token = true }, "add_bos_token is true" },
      { "added_tokens.json", { ["<new>"] = 40 }, "gives '<new>' the id 40" },
    } do
      write_json(case[1], case[2])
      refuses(case[1], load)
      refuses(case[3], load)
      folder:write(case[1], "{}")
    end
    write_json("special_tokens_map.json", { bos_token = { content = "<s>" }, additional_special_tokens = { "<s>" } })
    write_json("added_tokens.json", { ["<s>"] = 39 })
    assert.same({ 39, 38 }, load():encode "<s>AB")
  end)

  it("refuses what it cannot follow", function()
    local split = { type = "Split", pattern = { Regex = "." }, behavior = "Isolated" }
    local stages = { type = "Sequence", pretokenizers = { split, { type = "ByteLevel" } } }
    refuses("a Split by another pattern", load, { pre_tokenizer = stages })
    refuses("does not end in ByteLevel", load, { pre_tokenizer = { type = "Metaspace" } })
    refuses("normalizer: type is 'NFKC'", load, { normalizer = { type = "NFKC" } })
    refuses("a model of type Unigram", load, { model = { type = "Unigram" } })
    refuses("byte_fallback", load, { model = { vocab = {}, merges = {}, byte_fallback = true } })
    refuses("lstrip", load, { added_tokens = { { id = 1, content = "x", lstrip = true } } })
    refuses("gives 'x' the id 1, but its place makes it 39", load, { added_tokens = { { id = 1, content = "x" } } })
    refuses("tokenizer.json: new_stage is", load, { new_stage = { type = "Lowercase" } })
    refuses("does not give the text once", load, { post_processor = { type = "TemplateProcessing", single = {} } })
  end)
end)
