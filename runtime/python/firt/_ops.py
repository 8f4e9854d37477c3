"""The steps of the adaptors, each as a plain call and as an operator that PyTorch can trace and differentiate.

Eager calls skip the dispatcher, which would cost as much as the launch.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, float8_e4m3fn
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

import firt
from firt._lua import GradientError, require

Options = dict[str, Any]

_LUA = require("fi.internal.flash_attn")
_attend, _append, attend_plainly = _LUA.attend, _LUA.append, _LUA.attend_plainly
_LIBRARY = torch.library.Library("firt", "FRAGMENT")

_ATTENTION_OPTIONS = {
    "bool": "causal",
    "int": "window_left window_right attention_chunk num_splits sm_margin",
    "SymInt": "max_seqlen_q max_seqlen_k",
    "float": "softcap",
    "Tensor": "qv q_descale k_descale v_descale cu_seqlens_q cu_seqlens_k seqused_q seqused_k page_table "
    "cache_leftpad sinks alibi_slopes mask bias",
}
_APPEND_OPTIONS = {
    "bool": "rotary_interleaved",
    "Tensor": "cu_seqlens_k_new page_table rotary_cos rotary_sin positions",
}


def _refuse_backward(*_: object) -> NoReturn:
    raise NotImplementedError(
        "firt has no backward pass, but an input of its attention needs a gradient; "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def _define(head: str, options: dict[str, str], results: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Makes an operator with optional arguments after those of `head`, which `run` gets as one dict."""
    typed = [(kind, name) for kind, names in options.items() for name in names.split()]
    name = _LIBRARY.define(f"{head}{''.join(f', {kind}? {name}=None' for kind, name in typed)}) -> {results}")
    count = head.count(",") + 1

    def implementation(*arguments: object) -> Any:
        given = {name: value for (_, name), value in zip(typed, arguments[count:], strict=False)}
        return run(*arguments[:count], given) if typed else run(*arguments)

    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"firt::{name}", fake, lib=_LIBRARY)
    if results != "()":
        torch.library.register_autograd(f"firt::{name}", _refuse_backward, lib=_LIBRARY)
    return getattr(torch.ops.firt, name).default


def is_traced(tensor: Tensor) -> bool:
    return is_dynamo_compiling() or type(tensor) is not Tensor or _len_torch_dispatch_stack() > 0 or _is_tracing()


# Attention


def _empty_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1], dtype=torch.bfloat16 if q.dtype is float8_e4m3fn else q.dtype)


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)


def run_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, with_lse: bool, options: Options
) -> tuple[Tensor, Tensor]:
    """Gives `out`, and the LSE as [batch, heads, length] or [heads, tokens]; without `with_lse`, `out` again."""
    if not with_lse or q.dim() < 3:  # for which Lua has the message
        out = _attend(q, k, v, None, None, scale, options)
        return out, out
    lse = _empty_lse(q)
    by_token = lse.transpose(-1, -2)
    is_one_run = lse.dim() == 2 or 1 in lse.shape  # so that fi can write it as [tokens, heads]
    written = by_token if is_one_run else lse.new_empty(by_token.shape)
    out = _attend(q, k, v, None, written.flatten(0, -2), scale, options)
    if not is_one_run:
        by_token.copy_(written)
    return out, lse


def _attention_results(*arguments: Any) -> list[Tensor]:
    with_lse = arguments[4]
    return list(run_attention(*arguments)[: 1 + with_lse])


def _fake_attention(q: Tensor, _k: Tensor, v: Tensor, _scale: float | None, with_lse: bool, *_: object) -> list[Tensor]:
    return [_empty_out(q, v), _empty_lse(q)] if with_lse else [_empty_out(q, v)]


_ATTENTION = _define(
    "attention(Tensor q, Tensor k, Tensor v, float? scale, bool with_lse",
    _ATTENTION_OPTIONS,
    "Tensor[]",
    _attention_results,
    _fake_attention,
)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, with_lse: bool, options: Options
) -> tuple[Tensor, Tensor]:
    """As run_attention. Inputs that need a gradient are taken, as by FlashAttention, and the backward pass fails."""
    if not is_traced(q):
        try:
            if with_lse:
                return run_attention(q, k, v, scale, True, options)
            out = _attend(q, k, v, None, None, scale, options)
            return out, out
        except GradientError:  # the bridge looks at each tensor anyway
            pass
    results = _ATTENTION(q, k, v, scale, with_lse, **options)
    return results[0], results[-1]


# Sparse attention


def _run_gather(
    q: Tensor, k: Tensor, indices: Tensor, scale: float, v_dim: int, kv_format: str | None, batch_invariant: bool
) -> tuple[Tensor, Tensor]:
    v = None if kv_format else k.narrow(-1, 0, v_dim)
    options: Options = {"indices": indices, "scale": scale, "kv_format": kv_format, "batch_invariant": batch_invariant}
    state: tuple[Tensor, Tensor] = firt.attention(q, k, v, lse_base="e", **options)
    return state


def _fake_gather(
    q: Tensor, _k: Tensor, _indices: Tensor, _scale: float, v_dim: int, *_: object
) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v_dim), q.new_empty(q.shape[:-1], dtype=torch.float32)


_GATHER = _define(
    "gather(Tensor q, Tensor k, Tensor indices, float scale, int v_dim, str? kv_format, bool batch_invariant",
    {},
    "(Tensor, Tensor)",
    _run_gather,
    _fake_gather,
)


def gather(
    q: Tensor, k: Tensor, indices: Tensor, scale: float, v_dim: int, kv_format: str | None, batch_invariant: bool
) -> tuple[Tensor, Tensor]:
    """Attention to the latents that `indices` names. Gives `out`, and the natural LSE as [tokens, heads]."""
    run = _GATHER if is_traced(q) else _run_gather
    state: tuple[Tensor, Tensor] = run(q, k, indices, scale, v_dim, kv_format, batch_invariant)
    return state


# Appends and rotations

_APPEND = _define(
    "append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor lengths",
    _APPEND_OPTIONS,
    "()",
    _append,
    lambda *_: None,
)


def append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, options: Options) -> None:
    if is_traced(k):
        _APPEND(k, v, k_cache, v_cache, lengths, **options)
    else:
        _append(k, v, k_cache, v_cache, lengths, options)


def _run_rotation(q: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    out = q.new_empty(*q.shape)
    firt.rope(q.flatten(0, -3), None, positions, cos=cos, sin=sin, interleaved=interleaved, out=[out.flatten(0, -3)])
    return out


_ROTATE = _define(
    "rotate(Tensor q, Tensor positions, Tensor cos, Tensor sin, bool interleaved",
    {},
    "Tensor",
    _run_rotation,
    lambda q, *_: q.new_empty(q.shape),
)


def rotate(q: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    rotated: Tensor = (_ROTATE if is_traced(q) else _run_rotation)(q, positions, cos, sin, interleaved)
    return rotated


# Merges


def _empty_state(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])


def _run_merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out, lse = _empty_state(outs, lses, dtype)
    states = outs.flatten(1, 2).transpose(0, 1), lses.flatten(1, 2).transpose(0, 1)
    firt.merge_states(*states, lse_base="e", out=out.flatten(0, 1), lse=lse.flatten(0, 1))
    return out, lse


_MERGE = _define("merge(Tensor outs, Tensor lses, ScalarType dtype", {}, "(Tensor, Tensor)", _run_merge, _empty_state)


def merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    state: tuple[Tensor, Tensor] = (_MERGE if is_traced(outs) else _run_merge)(outs, lses, dtype)
    return state
