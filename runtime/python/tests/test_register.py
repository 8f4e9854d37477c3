"""firt.register(): transformers against its eager attention, and SDPA against float64."""

import copy

import pytest
import torch
import transformers
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention

import firt
from firt import _sdpa

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "qwen3": {},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": WINDOWS,
    "gpt_oss": {**WINDOWS, "num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
}


@pytest.fixture(autouse=True)
def inference():
    firt.register()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def small_model(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(1, 1)
    return model


def with_firt(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("firt")
    assert twin.config._attn_implementation == "firt"
    return twin


def twins(model_class, config):
    eager, ours = (
        model_class._from_config(copy.deepcopy(config), attn_implementation=name).eval() for name in ("eager", "firt")
    )
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def prompts(length, padded, device="cpu"):
    ids = torch.randint(1, 200, (3, length), device=device)
    mask = torch.arange(length, device=device) >= torch.tensor([[0], [5], [length - 2]], device=device) * padded
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("length", "padded"), [(6, False), (20, True)])
def test_generation_on_the_cpu(kind, cache, length, padded):
    eager, inputs = small_model(kind), prompts(length, padded)
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wanted, actual = (
        model.generate(**inputs, **options, cache_implementation=cache) for model in (eager, with_firt(eager))
    )
    torch.testing.assert_close(actual.logits, wanted.logits, atol=1e-4, rtol=1e-4)


def test_position_bias_and_cross_attention():
    config = transformers.T5Config(vocab_size=200, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    eager, ours = twins(transformers.T5Model, config)
    inputs = {**prompts(9, True), "decoder_input_ids": torch.randint(200, (3, 4))}
    torch.testing.assert_close(ours(**inputs)[0], eager(**inputs)[0], atol=1e-4, rtol=1e-4)


def test_packed_sequences():
    eager, ids = small_model("gemma3_text"), torch.randint(200, (1, 15))
    offsets, positions = torch.tensor([0, 3, 15]).int(), torch.cat([torch.arange(3), torch.arange(12)])[None]
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 12, "max_length_k": 12}
    wanted = torch.cat([eager(part).logits for part in ids.split([3, 12], 1)], 1)
    torch.testing.assert_close(
        with_firt(eager)(ids, position_ids=positions, **packing).logits, wanted, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("floats", [False, True])
def test_packed_sequences_keep_their_mask(device, floats):
    q, k, v = torch.randn(3, 2, 2, 6, 64, device=device).half()
    offsets = torch.tensor([0, 2, 6, 12], dtype=torch.int32, device=device)
    owners = torch.tensor([[0, 0, 1, 1, 1, 1], [2] * 6], device=device)
    chunks = torch.arange(6, device=device) // 3
    visible, bias = (chunks[:, None] == chunks).tril().expand(2, 1, 6, 6), torch.randn(6, 6, device=device) * floats
    mask = torch.where(visible, bias, torch.finfo(torch.float32).min) if floats else visible
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 6, "max_length_k": 6}
    out, _ = transformers.AttentionInterface()["firt"](torch.nn.Identity(), q, k, v, mask, **packing)
    whole = torch.where(visible & (owners[:, None, :, None] == owners[:, None, None]), bias, -torch.inf)
    wanted = scaled_dot_product_attention(q.double(), k.double(), v.double(), whole.double()).transpose(1, 2)
    torch.testing.assert_close(out.double(), wanted, atol=4e-3, rtol=0)


def test_model_with_attention_of_its_own():
    config = transformers.BloomConfig(vocab_size=200, hidden_size=32, n_layer=1, n_head=2)
    eager, ours = twins(transformers.BloomModel, config)
    inputs = prompts(9, False)
    torch.testing.assert_close(ours(**inputs)[0], eager(**inputs)[0])


def test_compiles_with_no_graph_break():
    model, inputs = with_firt(small_model("gemma3_text")), prompts(12, True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**inputs, use_cache=False).logits, model(**inputs).logits)


def test_float_mask():
    eager, ids = small_model("qwen3"), torch.randint(200, (2, 6))
    mask = torch.randn(2, 1, 6, 6).masked_fill(torch.ones(6, 6).triu(2).bool(), torch.finfo(torch.float32).min)
    torch.testing.assert_close(with_firt(eager)(ids, mask).logits, eager(ids, mask).logits, atol=1e-4, rtol=1e-4)


def test_refuses_what_it_cannot_do():
    model = with_firt(small_model("qwen3"))
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(**prompts(6, False), output_attentions=True)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(**prompts(6, False))


def logits_of_steps(model, inputs, steps, static):
    """Of the tokens that are not padding, from a prefill and then `steps` single tokens."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    config, length = model.config, ids.shape[1]
    cache = transformers.StaticCache(config, length + 50) if static else transformers.DynamicCache(config=config)
    ends = range(length - steps, length + 1)
    spans = zip([0, *ends], ends, strict=False)
    parts = [model(ids[:, begin:end], mask[:, :end], past_key_values=cache).logits for begin, end in spans]
    return torch.cat(parts, 1)[mask.bool()].double()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("padded", "static"), [(False, False), (True, False), (True, True)])
def test_error_in_bf16(kind, padded, static):
    eager, inputs = small_model(kind).cuda().bfloat16(), prompts(150, padded, "cuda")
    exact, *rounded = (
        logits_of_steps(model, inputs, 4, static) for model in (copy.deepcopy(eager).float(), eager, with_firt(eager))
    )
    eagers, ours = (float((each - exact).norm() / exact.norm()) for each in rounded)
    print(f"{kind}: {ours:.2e} is {ours / eagers:.2f} of eager's error")
    assert ours <= 1.5 * eagers


@pytest.mark.gpu
def test_compiled_generation():
    model, inputs = with_firt(small_model("gemma3_text")).cuda().half(), prompts(20, True, "cuda")
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual = model.generate(**inputs, **options, cache_implementation="static")  # which compiles into CUDA graphs
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    wanted = model(actual.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits[:, 19:-1]
    torch.testing.assert_close(torch.stack(actual.logits, 1), wanted.float(), atol=3e-2, rtol=3e-2)


def sdpa_inputs(kv_heads, heads_first, **placement):
    def random(heads):
        x = torch.randn(2, 70, heads, 64, **placement).transpose(1, 2)
        return x.contiguous() if heads_first else x

    return random(4), random(kv_heads), random(kv_heads)


LAYOUTS = pytest.mark.parametrize(("kv_heads", "heads_first"), [(4, True), (2, True), (2, False)])


@LAYOUTS
def test_sdpa_kernel_on_the_cpu(kv_heads, heads_first):
    q, k, v = sdpa_inputs(kv_heads, heads_first)
    out, lse, *_ = _sdpa.forward(*(x.transpose(1, 2) for x in (q, k, v)), None, None, 70, 70, 0.0, True, False)
    torch.testing.assert_close(
        out.transpose(1, 2), scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    )
    assert out.transpose(1, 2).stride() == q.stride()
    torch.testing.assert_close(
        lse[..., -1], (q[:, :, -1:] @ k.repeat_interleave(4 // kv_heads, 1).mT / 8).logsumexp(-1)[..., 0]
    )


@pytest.fixture
def activated():
    attention.activate_flash_attention_impl("firt")
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        yield
    attention.restore_flash_attention_impl()


def test_activation_and_its_end():
    def is_ours():
        return "_sdpa.py" in torch._C._dispatch_dump("aten::_flash_attention_forward")

    attention.activate_flash_attention_impl("firt")
    assert (attention.current_flash_attention_impl(), is_ours()) == ("firt", True)
    attention.restore_flash_attention_impl()
    assert not is_ours()


@pytest.mark.gpu
@LAYOUTS
@pytest.mark.usefixtures("activated")
@torch.enable_grad()
def test_sdpa_with_gradients(kv_heads, heads_first):
    inputs = [x.requires_grad_() for x in sdpa_inputs(kv_heads, heads_first, device="cuda", dtype=torch.float16)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        wanted = scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    gradient = torch.randn_like(out)
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out, inputs, gradient)],
        [wanted, *torch.autograd.grad(wanted, exact, gradient.double())],
        atol=1e-2,
        rtol=1e-2,
        check_dtype=False,
    )
    with pytest.raises(NotImplementedError, match='"firt" does not take dropout_p'):
        scaled_dot_product_attention(*inputs, dropout_p=0.5, enable_gqa=True)
