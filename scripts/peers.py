#!/usr/bin/env python3
"""Times the cuDNN and flash back ends of PyTorch's attention by the method of scripts/bench.lua.

They take only dense batches of equal lengths, so other rows are skipped. On paged rows they read dense KV, which is
an easier job. In the JSON, a row's "us" is the time of its faster back end.
"""

import argparse
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3}

ROTATION_BYTES = 256 << 20
GRAPH_MS = 2.0
PAUSE_SECONDS = 0.02
REPLAYS, DISCARDED = 17, 2
SPIN_CYCLES = 1_000_000  # about half a millisecond

Row = dict[str, Any]


class WrongResult(Exception):
    pass


@dataclass
class InputSet:
    """Tensors are [batch, heads, tokens, dim] views of token-major memory, which is how fi gets them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    out: torch.Tensor | None = None  # kept, so that each set writes to memory of its own

    def launch(self) -> torch.Tensor:
        grouped = self.q.shape[1] != self.k.shape[1]
        out = scaled_dot_product_attention(self.q, self.k, self.v, is_causal=self.causal, enable_gqa=grouped)
        self.out = out
        return out


def why_skipped(row: Row) -> str | None:
    dtype = row.get("dtype", "bf16")
    _, q_len, kv_len = row["requests"][0]
    reasons = {
        "MLA": row.get("kind") == "mla",
        "KV of another type": row.get("kv_dtype", dtype) != dtype,
        "a window": row.get("window_left", -1) >= 0,
        "unequal lengths": len(row["requests"]) > 1,
        "a causal mask aligned bottom-right": row.get("causal", False) and q_len not in (1, kv_len),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def make_sets(row: Row) -> list[InputSet]:
    batch, q_len, kv_len = row["requests"][0]
    dtype = DTYPES[row.get("dtype", "bf16")]
    causal = row.get("causal", False) and q_len > 1  # a lone query is the last, and sees every key

    def random(tokens: int, heads: int) -> torch.Tensor:
        return torch.randn(batch, tokens, heads, row["head_dim"], dtype=dtype, device="cuda").transpose(1, 2)

    def make() -> InputSet:
        k, v = random(kv_len, row["kv_heads"]), random(kv_len, row["kv_heads"])
        return InputSet(random(q_len, row["q_heads"]), k, v, causal)

    first = make()
    count = math.ceil(ROTATION_BYTES / (first.q.nbytes + first.k.nbytes + first.v.nbytes))
    return [first] + [make() for _ in range(count - 1)]


def check(inputs: InputSet) -> None:
    """Compares the last row of the last head, which sees every key, with float64 arithmetic."""
    actual = inputs.launch()[-1, -1, -1].double()
    q, k, v = inputs.q[-1, -1, -1].double(), inputs.k[-1, -1].double(), inputs.v[-1, -1].double()
    expected = torch.softmax(k @ q / math.sqrt(q.numel()), dim=0) @ v
    error = float((actual - expected).norm() / expected.norm())
    if not error < TOLERANCES[inputs.q.dtype]:
        raise WrongResult(f"relative L2 error {error:.3g}")


def capture(sets: list[InputSet], rounds: int) -> Callable[[], float]:
    """Returns a function that replays the launches and gives their milliseconds."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for inputs in sets * rounds:
            inputs.launch()

    def replay() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(SPIN_CYCLES)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return replay


def measure(sets: list[InputSet]) -> float:
    """Microseconds for each launch."""
    replay = capture(sets, 1)
    replay()  # a graph's first replay also uploads it
    rounds = max(1, round(GRAPH_MS / replay()))
    if rounds > 1:
        replay = capture(sets, rounds)
    times = []
    for _ in range(REPLAYS):
        time.sleep(PAUSE_SECONDS)
        times.append(replay())
    return statistics.median(times[DISCARDED:]) * 1e3 / (rounds * len(sets))


def time_row(row: Row) -> tuple[dict[str, float], bool]:
    """The time of each back end that takes the row, and whether all of their results were right."""
    sets, times, right = make_sets(row), {}, True
    for name, backend in BACKENDS.items():
        with sdpa_kernel(backend):
            try:
                check(sets[0])  # also does the set-up that a capture cannot
            except WrongResult as error:
                print(f"{row['name']:20} {name:6} FAILED: {error}", flush=True)
                right = False
            except RuntimeError as error:
                print(f"{row['name']:20} {name:6} refused: {str(error).splitlines()[0]}", flush=True)
            else:
                times[name] = measure(sets)
                print(f"{row['name']:20} {name:6} {times[name]:9.2f} us", flush=True)
    return times, right


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = Path(__file__).parent / "bench" / "workloads.json"
    parser.add_argument("--workloads", type=Path, default=workloads, metavar="FILE", help="the rows to run")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the results to this file")
    parser.add_argument("--only", action="append", metavar="REGEX", help="run the rows whose names contain a match")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    rows = json.loads(arguments.workloads.read_text())
    rows = [row for row in rows if any(re.search(pattern, row["name"]) for pattern in arguments.only or [""])]
    if not rows:
        sys.exit("peers: no row was chosen")
    if not torch.cuda.is_available():
        sys.exit("peers: PyTorch sees no GPU")

    torch.manual_seed(1)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    device = torch.cuda.get_device_name()
    print(f"{device}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    results: dict[str, dict[str, float]] = {}
    all_right = True
    for row in rows:
        if reason := why_skipped(row):
            print(f"{row['name']:20} skipped: {reason}")
            continue
        times, right = time_row(row)
        all_right &= right
        if times:
            results[row["name"]] = {"us": min(times.values()), **times}
        if arguments.json:  # after each row, in case the run is cut short
            arguments.json.write_text(json.dumps({"device": device, "rows": results}, indent=2) + "\n")
    return 0 if all_right and results else 1


if __name__ == "__main__":
    sys.exit(main())
