#!/usr/bin/env python3
"""Times one memory-bound kernel with fi.bench and with triton.testing.do_bench, and compares the medians.

Both sides compile the same source with NVRTC. It needs PyTorch, Triton and CuPy, and 8 GiB of GPU memory.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import cupy
import torch
from triton.testing import do_bench

GOAL = 0.03
ROUNDS = 3
FLOATS, THREADS = 1 << 30, 256  # 8 GiB of traffic takes 2 ms or more
BLOCKS = FLOATS // 4 // THREADS

SOURCE = """
extern "C" __global__ void twice(const float *x, float *y) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  float4 four = reinterpret_cast<const float4 *>(x)[i];
  reinterpret_cast<float4 *>(y)[i] = make_float4(2 * four.x, 2 * four.y, 2 * four.z, 2 * four.w);
}
"""

SCRIPT = f"""
local kernel = fi.kernel([[{SOURCE}]], "twice")
local x, y = fi.randn({{ {FLOATS} }}), fi.empty({{ {FLOATS} }})
local function launch() kernel:launch({{ grid = {BLOCKS}, block = {THREADS} }}, x, y) end
for _ = 1, {ROUNDS} do print(fi.bench(launch).us) end
"""


def time_with_fi(command: Path) -> list[float]:
    printed = subprocess.run([command.absolute(), "-e", SCRIPT], check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(line) for line in printed.split()]


def time_with_triton() -> list[float]:
    kernel = cupy.RawKernel(SOURCE, "twice")
    x = torch.randn(FLOATS, device="cuda")
    y = torch.empty_like(x)
    pointers = (cupy.uint64(x.data_ptr()), cupy.uint64(y.data_ptr()))

    def launch() -> None:  # on the default stream, which both libraries start with
        kernel((BLOCKS,), (THREADS,), pointers)

    times = [1e3 * do_bench(launch, return_mode="median") for _ in range(ROUNDS)]
    if not torch.equal(y[-4096:], 2 * x[-4096:]):
        sys.exit("the kernel gave a wrong result")
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fi", type=Path, default=Path(__file__).parent.parent / "fi", help="the fi command")
    ours, theirs = time_with_fi(parser.parse_args().fi), time_with_triton()
    for name, times in (("fi.bench", ours), ("do_bench", theirs)):
        print(f"{name}: {statistics.median(times):.1f} us, from", ", ".join(f"{time:.1f}" for time in times))
    ratio = statistics.median(ours) / statistics.median(theirs)
    agree = abs(ratio - 1) <= GOAL
    print(f"{'met' if agree else 'MISSED'}: the ratio is {ratio:.4f}; the goal is within {GOAL:.0%} of 1")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
