"""`record` and `diff`: what they cost, what rounding uses of the allowances, and what is found.

    python -m benchmarks.diff [--only cost size scaling rounding faults] [--pairs 100] [--seed 0]

It exits with 1 if a pair that differs only by rounding is called "differs".
"""

import argparse
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import amp_guard
from benchmarks import pairs
from benchmarks.reference import reference_batch, reference_model
from benchmarks.timing import markdown_table, summarise


def train(model, optimizer, batch, steps: int) -> list[float]:
    """Return each step's time."""
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return times


def cost(root: Path, args: argparse.Namespace) -> str:
    model, batch = reference_model(), reference_batch()
    work = model, torch.optim.AdamW(model.parameters(), 1e-4), batch
    guards = [amp_guard.check(enabled=False), amp_guard.check(), amp_guard.check(record=root / "r")]
    times: list[list[float]] = [[], [], []]
    for turn in range(args.rounds + 1):
        for index in ((turn + each) % 3 for each in range(3)):
            with guards[index]:
                times[index].append(train(*work, 2)[-1] if turn else train(*work, 1)[0])
    timings = [summarise(each[1:], times[0][1:]) for each in times]
    rows = [
        [name, f"{t.seconds:.3f} s", f"{t.ratio:.3f} ({t.low:.3f} to {t.high:.3f})"]
        for name, t in zip(["unguarded", "guarded", "recorded"], timings, strict=True)
    ]
    return markdown_table(["Reference step", "Time", "Ratio"], rows)


def record_llama(folder: Path, steps: int) -> None:
    """A record's size follows the number of tensors, and not their sizes."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, num_hidden_layers=32)
    model, ids = LlamaForCausalLM(config), torch.randint(32, (2, 4))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    with amp_guard.check(record=folder, record_steps=[0, steps]):
        train(model, torch.optim.AdamW(model.parameters(), 1e-5), batch, steps)


def size(root: Path, args: argparse.Namespace) -> str:
    record_llama(root / "llama", 4)
    sizes = [path.stat().st_size / 1000 for path in sorted(root.glob("llama/*/*.zip"))]
    rows = [["the first", f"{sizes[0]:.0f} KB"], ["each other", f"{max(sizes[1:]):.0f} KB"]]
    return markdown_table(["Step of a 32-layer Llama with AdamW", "Size"], rows)


def scaling(root: Path, args: argparse.Namespace) -> str:
    rows = []
    for steps in (args.steps // 4, args.steps // 2, args.steps):
        run = pairs.Run(0, "transformer", "adamw", 16, 8, None, steps)
        (folder := root / f"steps-{steps}").mkdir()
        pairs.compare(run, pairs.replace(run, rounding="halves"), folder)
        start = time.perf_counter()
        found = amp_guard.diff(folder / "a", folder / "b")
        seconds = time.perf_counter() - start
        tracemalloc.start()
        amp_guard.diff(folder / "a", folder / "b")
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        rows.append([f"{steps:,}", found.verdict, f"{seconds:.2f} s", f"{peak:.1f} MiB"])
    return markdown_table(["Steps", "Verdict", "Time of diff", "Its peak memory"], rows)


def rounding(root: Path, args: argparse.Namespace) -> str:
    used: dict[str, list[float]] = {}
    for seed in range(args.seed, args.seed + args.pairs):
        found = pairs.compare(*(pair := pairs.rounding_pair(seed)))
        if found.verdict == "differs":
            args.failed = True
            print(pair[1], found, sep="\n", file=sys.stderr)
        for stage, points in found.series.items():
            used.setdefault(stage, []).append(max(each.share for each in points))
    rows = [
        [stage, f"{statistics.median(shares):.2f}", f"{max(shares):.2f}"]
        for stage, shares in used.items()
    ]
    return markdown_table([f"Share of the allowance, {args.pairs} pairs", "Median", "Most"], rows)


def faults(root: Path, args: argparse.Namespace) -> str:
    def found(fault: str, beside: str) -> str:
        results = [
            pairs.compare(*pairs.faulty_pair(args.seed + n, fault, beside)) for n in range(3)
        ]
        return f"{sum(each.verdict == 'differs' for each in results)} of 3"

    rows = [[fault, found(fault, "halves"), found(fault, "bfloat16")] for fault in pairs.FAULTS]
    return markdown_table(["Fault", "Found in float32", "Found beside bfloat16"], rows)


PARTS = {part.__name__: part for part in (cost, size, scaling, rounding, faults)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    for name, default in ("pairs", 100), ("seed", 0), ("rounds", 21), ("steps", 1000):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(namespace=argparse.Namespace(failed=False))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        for name in args.only:
            print(PARTS[name](Path(root), args), end="\n\n", flush=True)
    return int(args.failed)


if __name__ == "__main__":
    sys.exit(main())
