"""The CPU scans against `torch.sum`, `torch.isfinite` and Paddle's `check_numerics`.

    python -m benchmarks.scan [--power 26] [--threads 1 2]

Paddle's column is filled if `paddlepaddle` is installed. Peak memory needs Linux.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from amp_guard import all_finite, tensor_stats
from benchmarks.timing import compare, markdown_table, resident_mib

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
TARGETS = {"`all_finite`": 1.0, "`tensor_stats`": 1.6}
SUM, ISFINITE, PADDLE = "`torch.sum`", "`torch.isfinite`", "Paddle's `check_numerics`"

Calls = dict[str, Callable[[], object]]


def scans_of(x: Tensor) -> Calls:
    return {"`all_finite`": lambda: all_finite(x), "`tensor_stats`": lambda: tensor_stats(x)}


def peers_of(x: Tensor) -> Calls:
    peers: Calls = {ISFINITE: lambda: bool(x.isfinite().all())}
    try:
        import paddle
    except ImportError:
        return peers
    shared = paddle.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x))
    peers[PADDLE] = lambda: paddle.amp.debugging.check_numerics(shared, "op", "x")
    return peers


def large_row(x: Tensor) -> list[str]:
    timings = compare({SUM: x.sum, **scans_of(x)}, rounds=21)
    # The peers take tens of times longer, so they get few rounds.
    peers = compare({SUM: x.sum, **peers_of(x)}, rounds=3, warmup=0)
    cells = [f"{timings[SUM].seconds * 1e3:.1f} ms"]
    for name, target in TARGETS.items():
        ratio = timings[name].ratio
        cells.append(f"{ratio:.2f}x" + (" (missed)" if ratio > target else ""))
    return cells + [f"{peers[n].ratio:.0f}x" if n in peers else "-" for n in (ISFINITE, PADDLE)]


def small_row(x: Tensor) -> list[str]:
    timings = compare({**scans_of(x), **peers_of(x)}, calls=500)
    names = [*TARGETS, ISFINITE, PADDLE]
    return [f"{timings[n].seconds * 1e6:.1f} µs" if n in timings else "-" for n in names]


def extra_memory(call: Callable[[], object]) -> str:
    """How far the call raises the process's peak resident memory."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    except OSError:
        return "-"
    before = resident_mib("VmHWM")
    call()
    return f"{resident_mib('VmHWM') - before:,.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--power", type=int, default=26, help="scan 2^POWER values")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    values = torch.randn(2**args.power, generator=torch.Generator().manual_seed(0))

    large, small = [], []
    for name, dtype in DTYPES.items():
        x = values.to(dtype)
        for threads in args.threads:
            torch.set_num_threads(threads)
            large.append([name, threads, *large_row(x)])
        small.append([name, *small_row(x[:64].clone())])
    calls = {**scans_of(values), **peers_of(values)}

    targets = [f"{name} (target {target}x)" for name, target in TARGETS.items()]
    print(f"2^{args.power} values, time over that of {SUM} (torch {torch.__version__})\n")
    print(markdown_table(["Type", "Threads", SUM, *targets, ISFINITE, PADDLE], large))
    print("\n64 values, time for one call\n")
    print(markdown_table(["Type", *TARGETS, ISFINITE, PADDLE], small))
    print(f"\nExtra peak memory for {values.nbytes / 2**20:,.0f} MiB of float32\n")
    print(markdown_table(list(calls), [list(map(extra_memory, calls.values()))]))


if __name__ == "__main__":
    main()
