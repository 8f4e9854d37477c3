#!/usr/bin/env python3
"""Times other attention kernels by the method of scripts/bench.lua.

The cuDNN and flash back ends of PyTorch take only dense batches of equal lengths. On paged rows they read dense KV,
which is an easier job. FlashAttention-3 and FlashMLA are timed too if vLLM's builds of them can be imported, and read
pages as fi does. In the JSON, a row's "us" is the time of its fastest peer.

If the package firt can be imported, firt.flash_attn is timed beside them, with its planning on the device.
"""

import argparse
import importlib.util
import itertools
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn}
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float8_e4m3fn: 5e-2}
MLA_V_DIM = 512

ROTATION_BYTES = 256 << 20
GRAPH_MS = 2.0
PAUSE_SECONDS = 0.02
REPLAYS, DISCARDED = 17, 2
SPIN_CYCLES = 1_000_000  # about half a millisecond

Row = dict[str, Any]


class WrongResult(Exception):
    pass


class Launchable(Protocol):
    def launch(self) -> torch.Tensor: ...
    def check(self) -> None: ...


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

    def check(self) -> None:
        check_row(self.launch()[-1, -1, -1], self.q[-1, -1, -1], self.k[-1, -1], self.v[-1, -1])


class CacheSet:
    """Requests over ragged or paged KV, for FlashAttention-3, FlashMLA or firt.flash_attn."""

    def __init__(self, row: Row, contestant: str) -> None:
        self.row = row
        self.attend = {"fa3": self.by_fa3, "flashmla": self.by_flashmla, "firt": self.by_firt}[contestant]
        q_lens, kv_lens = ([group[i] for group in row["requests"] for _ in range(group[0])] for i in (1, 2))
        self.batch, self.q_len, self.kv_len = len(q_lens), max(q_lens), max(kv_lens)
        self.last_kv_len, self.is_even = kv_lens[-1], min(q_lens) == self.q_len
        self.causal, self.window = row.get("causal", False), (row.get("window_left", -1), -1)
        dtype, page = row.get("dtype", "bf16"), row.get("page_size")
        pages = [math.ceil(length / (page or 1)) for length in kv_lens]

        def random(kind: str, *shape: int) -> torch.Tensor:
            values = torch.randn(*shape, row["head_dim"], dtype=torch.bfloat16, device="cuda")
            return values.to(DTYPES[row.get(kind) or dtype])

        def indptr(lengths: list[int]) -> torch.Tensor:
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")

        kv_shape = (sum(pages), *([page] if page else []), row["kv_heads"])
        self.q, self.k = random("q_dtype", sum(q_lens), row["q_heads"]), random("kv_dtype", *kv_shape)
        self.v = self.k[..., :MLA_V_DIM] if row.get("kind") == "mla" else random("kv_dtype", *kv_shape)
        self.table = None
        if page:
            self.table = pad_sequence([*torch.randperm(sum(pages)).int().split(pages)], batch_first=True).cuda()
        self.qo_indptr, self.kv_indptr = indptr(q_lens), indptr(kv_lens)
        self.kv_lens = self.kv_indptr.diff()
        self.schedule: Any = None
        self.out: torch.Tensor | None = None

    def launch(self) -> torch.Tensor:
        out: torch.Tensor = self.attend().flatten(0, -3)
        self.out = out
        return out

    def by_flashmla(self) -> torch.Tensor:
        from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

        self.schedule = self.schedule or get_mla_metadata()[0]  # which the first launch fills in
        q = self.q.unflatten(0, (self.batch, self.q_len))
        return flash_mla_with_kvcache(
            q, self.k, self.table, self.kv_lens, MLA_V_DIM, self.schedule, causal=self.causal
        )[0]

    def by_fa3(self) -> torch.Tensor:
        from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

        keys = (
            {"cu_seqlens_k": self.kv_indptr}
            if self.table is None
            else {"block_table": self.table, "seqused_k": self.kv_lens}
        )
        return flash_attn_varlen_func(
            self.q,
            self.k,
            self.v,
            self.q_len,
            self.qo_indptr,
            self.kv_len,
            causal=self.causal,
            window_size=self.window,
            fa_version=3,
            **keys,
        )

    def by_firt(self) -> torch.Tensor:
        """The lengths are on the GPU, so each launch also plans there."""
        from firt.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

        options: dict[str, Any] = {"causal": self.causal, "window_size": self.window}
        if self.table is None:
            lengths = self.qo_indptr, self.kv_indptr, self.q_len, self.kv_len
            return flash_attn_varlen_func(self.q, self.k, self.v, *lengths, **options)
        q = self.q.unflatten(0, (self.batch, self.q_len)) if self.is_even else self.q
        if not self.is_even:
            options.update(cu_seqlens_q=self.qo_indptr, max_seqlen_q=self.q_len)
        return flash_attn_with_kvcache(q, self.k, self.v, cache_seqlens=self.kv_lens, page_table=self.table, **options)

    def check(self) -> None:
        def last_request(cache: torch.Tensor) -> torch.Tensor:
            head, length = cache[..., -1, :].double(), self.last_kv_len
            keys = head[-length:] if self.table is None else head[self.table[-1]].flatten(0, 1)[:length]
            return keys if self.window[0] < 0 else keys[-self.window[0] - 1 :]

        check_row(self.launch()[-1, -1], self.q[-1, -1], last_request(self.k), last_request(self.v))


def cache_contestants(row: Row) -> list[str]:
    """Those that take the row through a CacheSet, and can be imported."""
    dtype = row.get("dtype", "bf16")
    if row.keys() & {"v_dim", "rope_dim", "scale_block"} or row.get("kv_dtype", dtype) not in DTYPES:
        return []
    has_vllm = importlib.util.find_spec("vllm") and row.get("kv_dtype", dtype) == row.get("q_dtype", dtype)
    is_mla = row.get("kind") == "mla"
    takes = {
        "fa3": has_vllm and not is_mla and row["head_dim"] <= 256,
        "flashmla": has_vllm
        and is_mla
        and (row["head_dim"], row.get("page_size"), len(row["requests"])) == (576, 64, 1),
        "firt": importlib.util.find_spec("firt"),
    }
    return [name for name, does in takes.items() if does]


def why_skipped(row: Row) -> str | None:
    dtype = row.get("dtype", "bf16")
    _, q_len, kv_len = row["requests"][0]
    reasons = {
        "MLA": row.get("kind") == "mla",
        "KV of another type": row.get("kv_dtype", dtype) != dtype,
        "a head over 256": row["head_dim"] > 256,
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


def check_row(actual: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Compares the last row of the last head, which sees every key, with float64 arithmetic."""
    expected = torch.softmax(k.double() @ q.double() / math.sqrt(q.numel()), dim=0) @ v.double()
    error = float((actual.double() - expected).norm() / expected.norm())
    if not error < TOLERANCES[q.dtype]:
        raise WrongResult(f"relative L2 error {error:.3g}")


def capture(sets: Sequence[Launchable], rounds: int) -> Callable[[], float]:
    """Returns a function that replays the launches and gives their milliseconds."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for inputs in list(sets) * rounds:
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


def measure(sets: Sequence[Launchable]) -> float:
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


def make_cache_sets(row: Row, contestant: str) -> list[CacheSet]:
    first = CacheSet(row, contestant)
    size = first.q.nbytes + first.k.nbytes + (0 if row.get("kind") == "mla" else first.v.nbytes)
    return [first] + [CacheSet(row, contestant) for _ in range(math.ceil(ROTATION_BYTES / size) - 1)]


def time_row(row: Row, contestants: list[str]) -> tuple[dict[str, float], bool]:
    """The time of each contestant, and whether all of their results were right."""
    times: dict[str, float] = {}
    wrong = []

    def time_peer(name: str, sets: Sequence[Launchable]) -> None:
        try:
            sets[0].check()
            for inputs in sets:
                inputs.launch()  # does the set-up that a capture cannot
        except WrongResult as error:
            print(f"{row['name']:20} {name:8} FAILED: {error}", flush=True)
            wrong.append(name)
        except RuntimeError as error:
            print(f"{row['name']:20} {name:8} refused: {str(error).splitlines()[0]}", flush=True)
        else:
            times[name] = measure(sets)
            print(f"{row['name']:20} {name:8} {times[name]:9.2f} us", flush=True)

    for name in contestants:
        if name in BACKENDS:
            with sdpa_kernel(BACKENDS[name]):
                time_peer(name, make_sets(row))
        else:
            time_peer(name, make_cache_sets(row, name))
    return times, not wrong


def print_ratios(results: dict[str, dict[str, float]]) -> None:
    ratios = {name: row["firt"] / row["fa3"] for name, row in results.items() if row.keys() >= {"firt", "fa3"}}
    if ratios:
        ratios["geometric mean"] = statistics.geometric_mean(ratios.values())
    for name, ratio in ratios.items():
        print(f"{name:20} firt / fa3 {ratio:7.3f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = Path(__file__).parent / "bench" / "workloads.json"
    parser.add_argument("--workloads", type=Path, default=workloads, metavar="FILE", help="the rows to run")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the results to this file")
    parser.add_argument("--only", action="append", metavar="REGEX", help="run the rows whose names contain a match")
    names = [*BACKENDS, "fa3", "flashmla", "firt"]
    parser.add_argument("--contestants", nargs="+", choices=names, default=names, help="time only these")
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
        reason = why_skipped(row)
        takers = [*([] if reason else BACKENDS), *cache_contestants(row)]
        if not takers:
            print(f"{row['name']:20} skipped: {reason}")
        times, right = time_row(row, [name for name in takers if name in arguments.contestants])
        all_right &= right
        if times:
            peers = [us for name, us in times.items() if name != "firt"]
            results[row["name"]] = {"us": min(peers), **times} if peers else times
        if arguments.json:  # after each row, in case the run is cut short
            arguments.json.write_text(json.dumps({"device": device, "rows": results}, indent=2) + "\n")
    print_ratios(results)
    return 0 if all_right and results else 1


if __name__ == "__main__":
    sys.exit(main())
