"""firt.flash_mla against float64 arithmetic."""

import math

import pytest
import torch

import firt
from firt.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

HEADS, SCALE = 4, 0.05


@pytest.fixture(autouse=True)
def default_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def random(*shape):
    return torch.randn(shape).bfloat16()


def random_indices(*shape, keys):
    indices = torch.rand(*shape[:-1], keys + 3).argsort(-1)[..., : shape[-1]].int() - 1
    indices[0, 0] = -1
    return indices


def named(indices, keys, lengths=None):
    """Whether each query names each key, as [queries, keys]."""
    matches = indices[..., None] == torch.arange(keys)
    if lengths is not None:
        matches &= (torch.arange(indices.shape[-1]) < lengths[:, None, None])[..., None]
    return matches.any(-2).flatten(0, 1)


def expected(q, keys, visible, sink=None):
    """From q [queries, heads, D] and keys [keys, D]."""
    scores = (q.double() @ keys.double().T * SCALE).masked_fill(~visible[:, None], -math.inf)
    lse = scores.logsumexp(-1)
    whole = lse if sink is None else torch.logaddexp(lse, sink.double())
    return (scores - whole[..., None]).exp().nan_to_num() @ keys.double()[:, :512], lse


def check(out, lse, wanted):
    assert out.dtype == torch.bfloat16 and lse.dtype == torch.float32
    torch.testing.assert_close(out.double(), wanted[0], atol=2e-2, rtol=2e-2)
    torch.testing.assert_close(lse.double(), wanted[1], atol=1e-2, rtol=0)


def packed(pages, page):
    """A cache of DeepSeek V3.2, and its keys."""
    values = torch.randn(pages, page, 1, 512).to(torch.float8_e4m3fn)
    scales, tail = torch.rand(pages, page, 1, 4) + 0.5, random(pages, page, 1, 64)
    keys = torch.cat([values.float() * scales.repeat_interleave(128, -1), tail.float()], -1)
    return torch.cat([part.view(torch.uint8) for part in (values, scales, tail)], -1), keys.view(-1, 576)


@pytest.mark.parametrize("with_options", [False, True])
def test_sparse_prefill(with_options):
    q, kv, indices = random(5, HEADS, 576), random(40, 1, 576), random_indices(5, 1, 12, keys=40)
    sink = torch.tensor([0, 2, math.inf, -math.inf]) if with_options else None
    lengths = torch.tensor([12, 3, 0, 7, 12], dtype=torch.int32) if with_options else None
    given = random(5, HEADS, 512) if with_options else None
    out, _, lse = flash_mla_sparse_fwd(q, kv, indices, SCALE, attn_sink=sink, topk_length=lengths, out=given)
    check(out, lse, expected(q, kv[:, 0], named(indices, 40, lengths), sink))
    assert out is given or not with_options


def test_sparse_decode():
    q, (cache, keys), indices = random(3, 2, HEADS, 576), packed(4, 8), random_indices(3, 2, 10, keys=32)
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": indices}
    out, lse = flash_mla_with_kvcache(q, cache.view(torch.float8_e4m3fn), None, None, 512, None, **options)
    assert lse.shape == (3, HEADS, 2)
    check(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), expected(q.flatten(0, 1), keys, named(indices, 32)))


def test_sparse_decode_over_two_caches():
    q, (cache, keys), (extra, extra_keys) = random(3, 1, HEADS, 576), packed(4, 8), packed(5, 2)
    indices, extra_indices = random_indices(3, 1, 10, keys=32), random_indices(3, 1, 6, keys=10)
    lengths, sink = torch.tensor([6, 0, 2], dtype=torch.int32), torch.randn(HEADS)
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": indices, "attn_sink": sink}
    options.update(extra_k_cache=extra, extra_indices_in_kvcache=extra_indices, extra_topk_length=lengths)
    out, lse = flash_mla_with_kvcache(q, cache, None, None, 512, None, **options)
    visible = torch.cat([named(indices, 32), named(extra_indices, 10, lengths)], -1)
    check(out[:, 0], lse[..., 0], expected(q[:, 0], torch.cat([keys, extra_keys]), visible, sink))


def test_dense_decode():
    q, cache = random(2, 2, HEADS, 576), random(4, 16, 1, 576)
    table, lengths = torch.tensor([[2, 0], [3, 1]], dtype=torch.int32), torch.tensor([20, 5], dtype=torch.int32)
    metadata = get_mla_metadata(lengths, 2 * HEADS, 1)
    out, lse = flash_mla_with_kvcache(q, cache, table, lengths, 512, *metadata, softmax_scale=SCALE, causal=True)
    for i in range(2):
        visible = torch.arange(32) <= lengths[i] - 2 + torch.arange(2)[:, None]
        check(out[i], lse[i].T, expected(q[i], cache[table[i]].view(32, 576), visible))


def test_compiles_with_no_break():
    q, kv, indices = random(5, HEADS, 576), random(40, 1, 576), random_indices(5, 1, 12, keys=40)
    compiled = torch.compile(flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        compiled(q, kv, indices, SCALE)[0], firt.flash_mla.flash_mla_sparse_fwd(q, kv, indices, SCALE)[0]
    )


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_reads_new_indices():
    q, kv, indices = random(5, HEADS, 576), random(40, 1, 576), random_indices(5, 1, 12, keys=40)
    flash_mla_sparse_fwd(q, kv, indices, SCALE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _, lse = flash_mla_sparse_fwd(q, kv, indices, SCALE)
    indices.copy_(random_indices(5, 1, 12, keys=40))
    graph.replay()
    check(out, lse, expected(q, kv[:, 0], named(indices, 40)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True}, "causal cannot go with indices"),
        ({"indices": None}, "need indices"),
        ({"head_dim_v": 256}, "must be 512"),
        ({"k_cache": torch.zeros(1, 8, 1, 352, dtype=torch.uint8)}, "a token has 352 bytes"),
        ({"indices": torch.zeros(2, 4, dtype=torch.int32)}, r"must be \[2, 1, n\]"),
    ],
)
def test_refusals(options, message):
    usual = {"q": random(2, 1, HEADS, 576), "k_cache": packed(1, 8)[0], "indices": random_indices(2, 1, 4, keys=8)}
    usual.update(block_table=None, cache_seqlens=None, head_dim_v=512, is_fp8_kvcache=True)
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**usual | options)
