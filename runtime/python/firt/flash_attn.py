"""FlashAttention-3's forward functions, with its arguments, layouts and natural LSE.

`q`, `k` and `v` are [batch, length, heads, D] or, beside their `cu_seqlens`, [tokens, heads, D]. The LSE is
[batch, heads, length] or [heads, tokens]. Each call can be captured and compiled, and none waits for the GPU unless a
`max_seqlen` or `window_size` is a tensor there.

`num_splits=0` leaves the splits to the planner. `pack_gqa` and `deterministic` take any value, since heads are always
packed and the bits never vary. There is no backward pass.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from firt import _ops
from firt._lua import GradientError

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

Window: TypeAlias = Sequence[int] | Tensor


def _options(
    causal: bool, window_size: Window, attention_chunk: int, softcap: float, num_splits: int, sm_margin: int
) -> _ops.Options:
    """Only those that are set, since each adds to the time of a call."""
    options: _ops.Options = {"causal": bool(causal)}
    left, right = window_size
    if left >= 0 or right >= 0:
        options["window_left"], options["window_right"] = int(left), int(right)
    if attention_chunk or softcap or num_splits or sm_margin:
        options["attention_chunk"], options["softcap"] = int(attention_chunk), float(softcap)
        options["num_splits"], options["sm_margin"] = max(int(num_splits), 0), int(sm_margin)
    return options


def _length(value: int | Tensor | None) -> int | None:
    return int(value) if isinstance(value, Tensor) else value


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of equal lengths. Gives `out` or, with `return_attn_probs`, `out` and the LSE.

    The last query is at the position of the last key, for `causal`, `window_size` and `attention_chunk`. `qv` adds
    dot(qv, v) to the scores. Each descale is f32 [batch, KV heads], and multiplies its operand.
    """
    has_more_tensors = qv is not None or q_descale is not None or k_descale is not None or v_descale is not None
    is_plain = not (has_more_tensors or return_attn_probs or attention_chunk or softcap or num_splits or sm_margin)
    if is_plain and type(window_size) is tuple and window_size == (-1, -1) and not _ops.is_traced(q):
        try:
            return _ops.attend_plainly(q, k, v, softmax_scale, bool(causal))
        except GradientError:  # the operator below takes such inputs
            pass
    options = _options(causal, window_size, attention_chunk, softcap, num_splits, sm_margin)
    if has_more_tensors:
        options.update(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    results = _ops.attention(q, k, v, softmax_scale, return_attn_probs, options)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As flash_attn_func, for sequences that lie end to end.

    With `seqused_q` or `seqused_k`, only that many first tokens of each count, and the results of other queries mean
    nothing. The tables are read when the kernels run, so a graph replays any batch within the `max_seqlen`s.
    """
    options = _options(causal, window_size, attention_chunk, softcap, num_splits, sm_margin)
    options.update(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options.update(cu_seqlens_q=cu_seqlens_q, seqused_q=seqused_q, max_seqlen_q=_length(max_seqlen_q))
    options.update(cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k, max_seqlen_k=_length(max_seqlen_k))
    results = _ops.attention(q, k, v, softmax_scale, return_attn_probs, options)
    return results if return_attn_probs else results[0]


def _positions(tokens: Tensor, cu_seqlens: Tensor | None, starts: Tensor, advance: bool) -> Tensor:
    """The position of each token, given that of its sequence's first. Unless they `advance`, all share that one."""
    if cu_seqlens is None:
        length = tokens.shape[1]
        if length == 1:
            return starts
        if advance:
            return (starts[:, None] + torch.arange(length, dtype=starts.dtype, device=starts.device)).flatten()
        return starts[:, None].expand(-1, length).flatten()
    rows = torch.arange(tokens.shape[0], dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    owners = torch.searchsorted(cu_seqlens[1:-1].contiguous(), rows, right=True)
    if not advance:
        return starts[owners]
    return torch.where(rows < cu_seqlens[-1], (starts - cu_seqlens[:-1])[owners] + rows, 0)  # the rest is padding


def _check_together(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"flash_attn_with_kvcache: {message}")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after `k` and `v`, if given, are written behind each sequence's `cache_seqlens` keys.

    A cache is [batch, length, heads, D] or, with `page_table`, [pages, page size, heads, D]. `cache_batch_idx` picks
    each sequence's row of the cache or the table, and `cache_leftpad` its first key.

    `rotary_cos` and `rotary_sin`, [positions, rotary_dim / 2], rotate `k` and a copy of `q`. Positions count from
    `rotary_seqlens`, or else `cache_seqlens`. Where every query sees every key, all queries take the first position.

    Gives `out` or, with `return_softmax_lse`, `out`, the LSE, and None twice for FlashAttention's partial results.
    """
    _check_together((k is None) == (v is None), "k and v must be given together")
    _check_together((rotary_cos is None) == (rotary_sin is None), "rotary_cos and rotary_sin must be given together")
    _check_together(k is not None or rotary_cos is None, "rotary_cos needs k and v to append")
    _check_together(k is not None or cu_seqlens_k_new is None, "cu_seqlens_k_new needs k and v to append")
    _check_together(k is None or cache_seqlens is not None, "k and v need cache_seqlens, which says where they go")
    _check_together(
        scheduler_metadata is None or scheduler_metadata.numel() == 0,
        "scheduler_metadata is not from firt's get_scheduler_metadata",
    )
    options = _options(causal, window_size, attention_chunk, softcap, num_splits, sm_margin)
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        length = cache_seqlens if isinstance(cache_seqlens, int | torch.SymInt) else operator.index(cache_seqlens)
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    if cache_batch_idx is not None:  # a row of a plain cache is one page
        page_table = cache_batch_idx[:, None] if page_table is None else page_table.index_select(0, cache_batch_idx)

    if k is not None and v is not None and cache_seqlens is not None:
        appending: _ops.Options = {"cu_seqlens_k_new": cu_seqlens_k_new, "page_table": page_table}
        if rotary_cos is not None and rotary_sin is not None:
            appending.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=bool(rotary_interleaved))
            if rotary_seqlens is not None:
                appending["positions"] = _positions(k, cu_seqlens_k_new, rotary_seqlens, True)
            is_ordered = bool(causal or attention_chunk) or "window_left" in options
            starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
            wide_q = q.bfloat16() if q.dtype is torch.float8_e4m3fn else q  # it stays so, which saves a rounding
            positions = _positions(q, cu_seqlens_q, starts, is_ordered)
            q = _ops.rotate(wide_q, positions, rotary_cos, rotary_sin, bool(rotary_interleaved))
        cache_seqlens = cache_seqlens + (k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
        _ops.append(k, v, k_cache, v_cache, cache_seqlens, appending)

    options.update(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=_length(max_seqlen_q))
    options.update(seqused_k=cache_seqlens, page_table=page_table, cache_leftpad=cache_leftpad)
    out, lse = _ops.attention(q, k_cache, v_cache, softmax_scale, return_softmax_lse, options)
    return (out, lse, None, None) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges results over parts of the keys: [splits, batch, length, heads, D], and their LSEs without the D.

    Gives `out`, and the LSE as [batch, length, heads].
    """
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"flash_attn_combine: out_partial is {list(out_partial.shape)} and lse_partial {list(lse_partial.shape)}, "
            "but they must be [splits, batch, length, heads, D] and [splits, batch, length, heads]"
        )
    dtype = out_dtype or (out_partial if out is None else out).dtype
    if out is not None and (out.dtype != dtype or out.shape != out_partial.shape[1:]):
        raise ValueError(
            f"flash_attn_combine: out is {out.dtype} {list(out.shape)}, "
            f"but must be {dtype} {list(out_partial.shape[1:])}"
        )
    merged, lse = _ops.merge(out_partial, lse_partial, dtype)
    return merged if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor for `scheduler_metadata`.

    fi's schedule holds the page ids, which are not known here, so each call makes its own on the device.
    """
    return cache_seqlens.new_empty(0, dtype=torch.int32)
