#!/usr/bin/env python3
"""Compares examples/deepseek_layer.lua, in f16, with transformers' deepseek_v32 in f32, on random weights.

Rounding may swap two keys whose index scores nearly tie. So the choices of keys are compared first, and then the
outputs for fi's choice. It needs PyTorch, transformers and safetensors. FIRT_DEVICE chooses fi's device.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention, DeepseekV32RotaryEmbedding

EXAMPLE = Path(__file__).parent.parent / "examples" / "deepseek_layer.lua"
TOKENS = 150
LIMIT = 1e-2  # of a token's error, relative to the norm of its output
MOST_SWAPPED = 0.05  # the share of tokens that may differ, by one key
YARN = {"factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
SETTINGS = {
    "hidden_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 16,
    "index_topk": 32,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN},
    "attn_implementation": "eager",
}


def run_example(fi: Path, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        given, results = Path(scratch) / "in.safetensors", Path(scratch) / "out.safetensors"
        save_file({name: tensor.half() for name, tensor in tensors.items()}, given)
        subprocess.run([fi.resolve(), EXAMPLE, given, results], check=True)
        return dict(load_file(results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fi", type=Path, help="the fi binary")
    fi = parser.parse_args().fi
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    config = DeepseekV32Config.from_dict(SETTINGS)
    layer = DeepseekV32Attention(config, 0).eval()
    for weight in layer.parameters():
        weight.copy_((torch.randn_like(weight) / (weight.shape[1] ** 0.5 if weight.dim() > 1 else 1)).half())
    x = torch.randn(1, TOKENS, config.hidden_size).half().float()
    ours = run_example(fi, {"x": x[0], **layer.state_dict()})

    chosen: list[torch.Tensor] = []

    def substitute(_module: torch.nn.Module, _inputs: object, ids: torch.Tensor) -> torch.Tensor:
        chosen.extend(ids[0])
        return torch.where(ours["ids"] < 0, ours["ids"][:, :1], ours["ids"])[None]

    layer.indexer.register_forward_hook(substitute)
    causal = torch.full((1, 1, TOKENS, TOKENS), -torch.inf).triu(1)
    wanted = layer(x, DeepseekV32RotaryEmbedding(config)(x, torch.arange(TOKENS)[None]), causal)[0][0]

    # Where a token has too few keys, transformers lists hidden ones, and fi -1.
    differing = [len(set(ids[ids <= t].tolist()) ^ set(ours["ids"][t].tolist()) - {-1}) for t, ids in enumerate(chosen)]
    swapped = sum(count > 0 for count in differing)
    error = float(((ours["out"].float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    passed = max(differing) <= 2 and swapped <= MOST_SWAPPED * TOKENS and error <= LIMIT
    print(f"{TOKENS - swapped} of {TOKENS} tokens have the same keys; the largest error is {error:.1e} (limit {LIMIT})")
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
