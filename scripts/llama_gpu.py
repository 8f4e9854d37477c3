#!/usr/bin/env python3
"""Checks and times the model example on a GPU, beside transformers, on random weights.

They have the shape of Llama 3.2 1B, Qwen3 0.6B or Qwen3.5 0.8B. It fails if fi's bf16 error against transformers' f32
logits is more than 1.5 times that of transformers' own bf16 run, or if the Llama decodes at batch 1 at under 65% of the
speed at which the card could read the weights. It needs PyTorch, transformers 5 and 2.5 GB of temporary space, and
downloads nothing.
"""

import argparse
import copy
import inspect
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lib.llama.job import in_order, run_job
from lib.llama.models import KINDS, random_model
from safetensors.torch import load_file

ERROR_LIMIT = 1.5
LEAST_SHARE = 0.65  # for the Llama; the others have too few weights for each launch
SKIPPED = 4  # steps before the clock starts
ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}


def decoder(*sizes: int) -> dict[str, Any]:
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    return dict(zip(names, sizes, strict=True)) | {"max_position_embeddings": 131072, "tie_word_embeddings": True}


def delta_layers(k_heads: int, v_heads: int, dim: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": k_heads, "linear_num_value_heads": v_heads}
    return heads | {"linear_key_head_dim": dim, "linear_value_head_dim": dim, "rope_parameters": MROPE}


SHAPES = {
    "llama": decoder(128256, 2048, 8192, 16, 32, 8, 64) | {"rms_norm_eps": 1e-5, "rope_parameters": ROPE},
    "qwen3": decoder(151936, 1024, 3072, 28, 16, 8, 128) | {"rope_theta": 1e6},
    "qwen3_5": decoder(248320, 1024, 3584, 24, 8, 2, 256) | delta_layers(16, 16, 128),
}
SMALL = decoder(256, 64, 96, 4, 4, 2, 64) | {"initializer_range": 0.1}
SMALL_SHAPES = {kind: SHAPES[kind] | SMALL for kind in KINDS}
SMALL_SHAPES["qwen3_5"] |= delta_layers(2, 4, 64)


@dataclass(frozen=True)
class Size:
    shard: str = "1GB"
    context: int = 128
    timed: int = 32  # steps
    rounds: int = 3
    copy_bytes: int = 1 << 30


DRY_RUN = Size(shard="100KB", context=8, timed=4, rounds=1, copy_bytes=1 << 24)
STARTED = time.perf_counter()


def report(text: str) -> None:
    print(f"[{time.perf_counter() - STARTED:4.1f} s] {text}", flush=True)


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def reference_logits(model: torch.nn.Module, prompts: list[list[int]], forced: torch.Tensor) -> list[torch.Tensor]:
    """Those of all prompt tokens, and those of the forced tokens that follow each prompt."""
    prefill, decode = [], []
    for row, prompt in enumerate(prompts):
        ids = torch.tensor([prompt + forced[:-1, row].tolist()], device=model.device)
        logits = model(ids, use_cache=False).logits[0].float()
        prefill.append(logits[: len(prompt)])
        decode.append(logits[len(prompt) :])
    return [torch.cat(prefill), torch.stack(decode, dim=1)]


def check_errors(fi: Path, folder: Path, model: torch.nn.Module, size: Size) -> bool:
    device, out = model.device.type, folder / "logits"
    prompts = [torch.randint(model.config.vocab_size, (length,)).tolist() for length in (size.context, 37, 5)]
    forced = torch.randint(model.config.vocab_size, (9, len(prompts)))
    job = {"folder": folder, "dtype": "bf16", "prompts": prompts, "chunk": 96, "tokens": len(forced), "out": out}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_job, fi, device, task="logits", forced=forced.tolist(), **job)
        theirs = reference_logits(model, prompts, forced)
        exact = reference_logits(copy.deepcopy(model).float(), prompts, forced)
        running.result()
    saved = load_file(out, device=device)
    ours = [torch.cat(in_order(saved, "prefill")), torch.stack(in_order(saved, "decode")[1:])]

    passed = True
    for phase, our, their, truth in zip(("prefill", "decode"), ours, theirs, exact, strict=True):
        errors = (our.bfloat16().float() - truth, their - truth)  # ours are rounded as theirs are
        rms = [float(error.square().mean().sqrt()) for error in errors]
        largest = [float(error.abs().max()) for error in errors]
        for name, (mine, peer) in (("rms", rms), ("largest", largest)):
            passed &= mine <= ERROR_LIMIT * peer
            ratio = f"ratio {mine / peer:.2f} (at most {ERROR_LIMIT})"
            report(f"{phase}, {name} error: fi {mine:.4f}, transformers {peer:.4f}, {ratio}")
    return passed


def copy_bandwidth(count: int, device: str) -> float:
    """Bytes read and written in a second."""
    source = torch.randn(count // 4, device=device)
    target, repeats, times = torch.empty_like(source), 20, []
    for _ in range(5):
        start = clock(device)
        for _ in range(repeats):
            target.copy_(source)
        times.append((clock(device) - start) / repeats)
    return 2 * count / statistics.median(times)


def time_transformers(model: torch.nn.Module, prompts: torch.Tensor, steps: int) -> float:
    """Seconds for a greedy step, in a bare eager loop that never reads a token back."""
    ids, cache, start = prompts.to(model.device), None, 0.0
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version
    for step in range(SKIPPED + steps):
        if step == SKIPPED:
            start = clock(model.device.type)
        output = model(ids, use_cache=True, logits_to_keep=1, **{keyword: cache})
        ids, cache = output.logits.argmax(-1), getattr(output, keyword)
    return (clock(model.device.type) - start) / steps


def check_speed(fi: Path, folder: Path, model: torch.nn.Module, size: Size) -> float:
    """Gives the share of the limit at batch 1."""
    device = model.device.type
    weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    bandwidth = copy_bandwidth(size.copy_bytes, device)
    report(
        f"{weights / 1e9:.3f} GB of weights at {bandwidth / 1e9:.0f} GB/s: at most {bandwidth / weights:.0f} steps/s"
    )
    batches = [torch.randint(model.config.vocab_size, (rows, size.context)) for rows in (1, 64)]
    job = {"folder": folder, "dtype": "bf16", "skipped": SKIPPED, "timed": size.timed, "rounds": size.rounds}
    rounds = run_job(fi, device, task="time", batches=[batch.tolist() for batch in batches], **job)
    ours = [statistics.median(times) for times in rounds]
    share = float(weights / bandwidth / ours[0])
    report(f"batch 1 from {size.context} tokens of context: {share:.1%} of that limit")
    for batch, our in zip(batches, ours, strict=True):
        their = time_transformers(model, batch, size.timed)
        rates = f"fi {len(batch) / our:.0f} tokens/s ({our * 1e3:.3f} ms a step), transformers {len(batch) / their:.0f}"
        report(f"batch {len(batch)}: {rates} ({their * 1e3:.3f} ms)")
    return share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fi", type=Path, help="the fi binary")
    parser.add_argument("--kind", choices=KINDS, default="llama")
    parser.add_argument("--small", action="store_true", help="check only the error, of a small shape")
    parser.add_argument("--dry-run", action="store_true", help="use that shape on the CPU, and do not judge the speed")
    args = parser.parse_args()
    size, device = (DRY_RUN, "cpu") if args.dry_run else (Size(), "cuda")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --dry-run needs none")
    shape = (SMALL_SHAPES if args.small or args.dry_run else SHAPES)[args.kind]
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a kernel for each new length, which is slow in decode

    report(f"on {'the CPU' if args.dry_run else torch.cuda.get_device_name()}, with PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        with torch.device(device):
            model = random_model(args.kind, copy.deepcopy(shape), torch.bfloat16)
        model.save_pretrained(scratch, max_shard_size=size.shard)
        report(f"wrote {len(list(Path(scratch).glob('*.safetensors')))} shards")
        passed = check_errors(args.fi, Path(scratch), model, size)
        if not args.small:
            share = check_speed(args.fi, Path(scratch), model, size)
            passed &= args.dry_run or args.kind != "llama" or share >= LEAST_SHARE
    report("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
