"""attn_implementation="firt" for transformers.

Masks are those of its SDPA back end, so they hold padding, windows, chunks and a static cache's empty slots alike, and
fi skips the tiles that they hide. No mask means plain causal attention, or none hidden.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from firt import _ops

# Arguments that would change the result. Models also pass on others, such as use_cache, that are not for attention.
_REFUSED = ("indices", "block_indices", "head_mask", "cache")


def _check_supported(dropout: float, others: dict[str, Any]) -> None:
    refused = [name for name in _REFUSED if others.get(name) is not None]
    if dropout:
        refused.append("dropout (call model.eval())")
    if others.get("output_attentions"):
        refused.append("output_attentions")
    if refused:
        raise NotImplementedError(f'attn_implementation="firt" does not take {" or ".join(refused)}')


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, D], and gives [batch, length, heads, D] and no weights."""
    _check_supported(dropout, others)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    options: _ops.Options = {"softcap": softcap, "bias": position_bias}
    if s_aux is not None:
        options["sinks"] = s_aux.float()
    length = query.shape[2]
    if attention_mask is None:
        if length > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            options["causal"] = True
            key, value = key[:, :, :length], value[:, :, :length]  # any further keys are a static cache's empty slots
            if position_bias is not None:
                options["bias"] = position_bias[..., :length]
    elif attention_mask.is_floating_point():
        options["bias"] = attention_mask if position_bias is None else attention_mask + position_bias
    else:
        options["mask"] = attention_mask
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    out, _ = _ops.attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale, False, options)
    return out, None


def register() -> None:
    AttentionInterface.register("firt", attention)
    AttentionMaskInterface.register("firt", sdpa_mask)
