"""FlashMLA's functions for latent caches, dense and sparse, with its arguments, layouts and natural LSE.

No call waits for the GPU, and each can be captured and compiled. There is no backward pass.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from firt import _ops

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMATS = {656: "deepseek-v3.2", 584: "deepseek-v4", 528: "deepseek-v4.1", 288: "deepseek-v4.1-fp4"}
_PACKED_V_DIM = 512


def get_mla_metadata(*_args: object, **_options: object) -> tuple[None, None]:
    """Gives placeholders, since each call schedules itself."""
    return None, None


def _check(call: str, condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"{call}: {message}")


def _first_entries(call: str, indices: Tensor, lengths: Tensor | None) -> Tensor:
    """`indices`, of three dimensions, with -1 after each length."""
    if lengths is None:
        return indices
    rows = indices.shape[0]
    _check(call, lengths.shape == (rows,), f"a topk_length is {list(lengths.shape)}, but must be [{rows}]")
    return torch.where(torch.arange(indices.shape[-1], device=indices.device) < lengths[:, None, None], indices, -1)


def _combine(call: str, states: Sequence[tuple[Tensor, Tensor]], sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """Merges results of [tokens, heads, ...]. Unlike fi's sinks, FlashMLA's stays out of the LSE."""
    out, lse = states[0]
    if len(states) == 1 and sink is None:
        return out, lse
    for _, other in states[1:]:
        lse = torch.logaddexp(lse, other)
    whole = lse
    if sink is not None:
        _check(call, sink.shape == lse.shape[1:], f"attn_sink is {list(sink.shape)}, but must be [{lse.shape[1]}]")
        whole = torch.logaddexp(lse, sink)
    whole = whole.masked_fill(whole == -math.inf, 0)  # a row that sees nothing has no weights
    parts = [part * (own - whole).exp()[..., None] for part, own in states]
    return sum(parts[1:], parts[0]).to(out.dtype), lse


def _deliver(call: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    fits = out.shape == result.shape and out.dtype == result.dtype
    _check(call, fits, f"out is {out.dtype} {list(out.shape)}, but must be {result.dtype} {list(result.shape)}")
    return out.copy_(result)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode of `q` [batch, length, heads, D] over pages of latents. Gives `out`, and the LSE [batch, heads, length].

    `indices` [batch, length, n] names slots of the cache, so the tables are then not read. With `is_fp8_kvcache`, the
    bytes of a token tell its format.
    """
    call = "flash_mla_with_kvcache"
    _check(call, q.dim() == 4, f"q is {list(q.shape)}, but must be [batch, length, heads, D]")
    _check(call, k_cache.dim() == 4, f"k_cache is {list(k_cache.shape)}, but must be [pages, page size, heads, D]")
    has_extra = extra_k_cache is not None
    _check(call, has_extra == (extra_indices_in_kvcache is not None), "extra_k_cache and its indices go together")
    _check(call, has_extra or extra_topk_length is None, "extra_topk_length needs extra_k_cache")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)

    if indices is None:
        is_plain = not (is_fp8_kvcache or has_extra or enable_batch_invariant)
        _check(call, is_plain, "is_fp8_kvcache, extra_k_cache and enable_batch_invariant need indices")
        _check(call, attn_sink is None and topk_length is None, "attn_sink and topk_length need indices")
        _check(call, block_table is not None and cache_seqlens is not None, "give indices, or else both tables")
        _check(call, head_dim_v <= k_cache.shape[-1], f"head_dim_v is {head_dim_v}, over k_cache's channels")
        options = {"causal": bool(causal), "page_table": block_table, "seqused_k": cache_seqlens}
        result, lse = _ops.attention(q, k_cache, k_cache[..., :head_dim_v], scale, True, options)
        return _deliver(call, result, out), lse

    _check(call, not causal, "causal cannot go with indices, which name slots and not positions")

    def attend(cache: Tensor, entries: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        fits = entries.dim() == 3 and entries.shape[:2] == q.shape[:2]
        _check(call, fits, f"indices is {list(entries.shape)}, but must be [{q.shape[0]}, {q.shape[1]}, n]")
        kv_format = None
        if is_fp8_kvcache:
            cache = cache.view(torch.uint8)
            kv_format = _FORMATS.get(cache.shape[-1])
            _check(call, kv_format is not None, f"a token has {cache.shape[-1]} bytes, not one of {list(_FORMATS)}")
            _check(call, head_dim_v == _PACKED_V_DIM, f"head_dim_v is {head_dim_v}, but must be {_PACKED_V_DIM}")
        entries = _first_entries(call, entries, lengths).flatten(0, 1)
        return _ops.gather(q.flatten(0, 1), cache, entries, scale, head_dim_v, kv_format, bool(enable_batch_invariant))

    states = [attend(k_cache, indices, topk_length)]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        states.append(attend(extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    result, lse = _combine(call, states, attn_sink)
    return _deliver(call, result.unflatten(0, q.shape[:2]), out), lse.unflatten(0, q.shape[:2]).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Prefill of `q` [tokens, heads, D] over the rows of `kv` [keys, 1, D] that `indices` [tokens, 1, n] names.

    Gives `out`, None for FlashMLA's `max_logits`, which fi's softmax never finds, and the LSE [tokens, heads].
    """
    call = "flash_mla_sparse_fwd"
    _check(call, indices.dim() == 3, f"indices is {list(indices.shape)}, but must be [tokens, KV heads, n]")
    state = _ops.gather(q, kv, _first_entries(call, indices, topk_length), float(sm_scale), d_v, None, False)
    result, lse = _combine(call, [state], attn_sink)
    return _deliver(call, result, out), None, lse
