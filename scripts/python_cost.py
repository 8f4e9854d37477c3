"""The host's time for a call from Python, beside a bare cuLaunchKernel that is measured in turns with it.

A shared core's speed drifts by more than the difference that is sought, so each side gives its best round's median.

usage: python3 scripts/python_cost.py BARE_LAUNCH     (build/bare_launch, which `make programs` builds)
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

import firt
from firt.flash_attn import flash_attn_func

# As in lib/limits/bare_launch.c. A burst is far shorter than the driver's queue, so no launch has to wait.
BURSTS, LAUNCHES, ROUNDS = 21, 100, 7
FLOOR = "torch.empty_like of out and lse, which launches nothing"


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        call()
    return (time.perf_counter() - start) * 1e6 / LAUNCHES


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


q, k, v = randn(64, 32, 128), randn(2048, 16, 8, 128), randn(2048, 16, 8, 128)
plan = firt.plan(q, k, v, block_table=torch.arange(2048).view(64, 32), kv_lens=[512] * 64)
out, lse = plan.run(q, k, v)
prompt = randn(2, 256, 8, 128), randn(2, 256, 8, 128), randn(2, 256, 8, 128)
calls: dict[str, Callable[[], object]] = {
    "plan.run, given out and lse": lambda: plan.run(q, k, v, out=out, lse=lse),
    "plan.run, given out": lambda: plan.run(q, k, v, out=out),
    "plan.run": lambda: plan.run(q, k, v),
    "flash_attn_func": lambda: flash_attn_func(*prompt, causal=True),
    FLOOR: lambda: (torch.empty_like(out), torch.empty_like(lse)),
}

bare: list[float] = []
rounds: dict[str, list[float]] = {name: [] for name in calls}
for _ in range(ROUNDS):
    bursts = [[microseconds(call) for call in calls.values()] for _ in range(BURSTS)]
    for name, times in zip(calls, zip(*bursts, strict=True), strict=True):
        rounds[name].append(statistics.median(times))
    torch.cuda.synchronize()
    bare.append(float(subprocess.check_output([sys.argv[1], "launch"])))

print(f"a bare cuLaunchKernel on {torch.cuda.get_device_name()}: {min(bare):.2f} us")
print(f"{FLOOR}: {min(rounds.pop(FLOOR)):.2f} us")
for name, medians in rounds.items():
    best, typical = min(medians) - min(bare), statistics.median(medians) - statistics.median(bare)
    print(f"{name}: {min(medians):.2f} us, {best:.2f} us more ({typical:.2f} in the median round)", flush=True)
