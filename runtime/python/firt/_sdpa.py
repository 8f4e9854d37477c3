""" "firt" as the flash back end of PyTorch's scaled_dot_product_attention.

Only the forward kernel is replaced. It gives the LSE that PyTorch's own backward kernel takes, so training works.
"""

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from firt import _ops


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, options: _ops.Options) -> tuple[Tensor, Tensor]:
    """As _ops.run_attention, with `out` laid out like q, which compiled code relies on."""
    is_heads_first = q.dim() == 4 and all(x.transpose(1, 2).is_contiguous() for x in (q, k, v))
    if is_heads_first and q.shape[2] == k.shape[2] and options["seqused_k"] is options["alibi_slopes"] is None:
        # Each head is then a sequence of its own, and nothing needs a copy.
        batch, length, heads, _ = q.shape
        q, k, v = (x.transpose(1, 2).flatten(0, 1).unsqueeze(2) for x in (q, k, v))
        out, lse = _ops.run_attention(q, k, v, scale, True, options)
        return out.view(batch, heads, length, v.shape[-1]).transpose(1, 2), lse.view(batch, heads, length)
    out, lse = _ops.run_attention(q, k, v, scale, True, options)
    if q.stride(-2) > q.stride(-3) or q.stride(0) < q.stride(1):
        out = torch.empty_like(q).copy_(out)
    return out, lse


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The kernel of aten::_flash_attention_forward, through which all of PyTorch's flash attention goes."""
    if dropout_p or return_debug_mask:
        refused = "dropout_p" if dropout_p else "return_debug_mask"
        raise NotImplementedError(f'the flash attention implementation "firt" does not take {refused}')
    options: _ops.Options = {"causal": is_causal, "window_left": window_size_left, "window_right": window_size_right}
    options.update(seqused_k=seqused_k, alibi_slopes=alibi_slopes)
    if cum_seq_q is not None:
        options.update(cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k, max_seqlen_q=max_q, max_seqlen_k=max_k)
    out, lse = _attend(query.detach(), key.detach(), value.detach(), scale, options)
    seed, offset = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)  # of dropout
    return out, lse, seed, offset, query.new_empty(0)


class _Activation:
    """Replaces the kernel until it is removed."""

    def __init__(self) -> None:
        self.library = torch.library.Library("aten", "IMPL", "CUDA")
        self.library.impl("_flash_attention_forward", forward)

    def remove(self) -> None:
        del self.library


def register() -> None:
    register_flash_attention_impl("firt", register_fn=_Activation)
