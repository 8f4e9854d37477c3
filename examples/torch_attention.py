"""Paged decode on PyTorch's tensors: by one call, and by a step that is written in Lua.

usage: python3 torch_attention.py     (after pip install; with no GPU it runs on the CPU)
"""

from pathlib import Path

import torch

import firt

device = firt.device()
q = torch.randn(2, 8, 64, dtype=torch.bfloat16, device=device)
k, v = torch.randn(2, 4, 16, 2, 64, dtype=torch.bfloat16, device=device)  # 4 pages of 16 tokens


def expected(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads_first = [x.float().transpose(0, 1) for x in (q, k, v)]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(0, 1)


out, lse = firt.attention(q, k, v, block_table=[[3, 0], [2]], kv_lens=[20, 5])
torch.testing.assert_close(out[1:].float(), expected(q[1:], k[2, :5], v[2, :5]), atol=2e-2, rtol=0)
print(f"a call on {device} matches PyTorch")

step = firt.load(Path(__file__).with_name("reload_step.lua"))  # it plans once, and then runs that plan
torch.testing.assert_close(step(q, k[0], v[0])[1:].float(), expected(q[1:], k[0], v[0]), atol=2e-2, rtol=0)
print(f"a Lua script on {device} matches PyTorch")
