"""Everything that needs a GPU: its tests, then its benchmarks, as one table.

    python -m benchmarks.gpu [--sanitizer [TOOL]] [--only tests step] [--dry-run]

It runs from a clone with nothing installed from it, and needs no network. Each part has a process
of its own, since a CUDA error leaves its process unusable. A part that fails gets a row that says
so, and the exit code is then 1. A missed target does not change the exit code.

`--dry-run` tries this script on the CPU with tiny models. Its figures mean nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PATHS = [str(ROOT), str(ROOT / "kernels")]
MOST_OVERHEAD = 1.01
TESTS = ["-m", "pytest", "-q", "--tb=short", "tests/gpu"]

Rows = Iterator[list[str]]


def show(row: Sequence[str]) -> None:
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |", flush=True)


def verdict(met: bool, device: str) -> str:
    return "-" if device == "cpu" else "yes" if met else "no"


def scan_rows(device: str) -> Rows:
    from benchmarks import gpu_scan

    if device == "cpu":
        yield ["Scans", "not run: they need a GPU", "-", "-"]
    else:
        yield from gpu_scan.rows()


def idle_row(
    label: str, step: Callable[[], object], optimizer: torch.optim.Optimizer, device: str
) -> list[str]:
    from benchmarks.host import idle_time

    seconds, waits = idle_time(step, optimizer, device, steps=2 if device == "cpu" else 25)
    result = f"{seconds * 1e6:,.0f} µs; waits a step: {waits:.3g}"
    return [f"{label}: idle from the wait to the update", result, "-", "-"]


def step_rows(device: str, note: str = "") -> Rows:
    from transformers import GPT2Config, GPT2LMHeadModel

    from benchmarks.step import Trainee, compare_steps

    if device == "cpu":
        name, tokens, rounds, steps = "Tiny GPT-2", 4, 1, 1
        config = GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=32, use_cache=False)
    else:
        name, tokens, rounds, steps = "GPT-2 124M", 1024, 15, 10
        config = GPT2Config(use_cache=False)
    torch.manual_seed(0)
    ids = torch.randint(config.vocab_size, (8, tokens), device=device)
    wait = torch.get_device_module(device).synchronize
    for dtype in (torch.float16, torch.bfloat16):
        model = GPT2LMHeadModel(config).to(device).train()
        trainee = Trainee(model, lambda model: model(input_ids=ids, labels=ids).loss, dtype)
        # A step that the scaler skips has no update to time.
        trainee.scaler = torch.amp.GradScaler(device, 16, enabled=dtype == torch.float16)
        candidates = {"unguarded": trainee.unguarded(), "guarded": trainee.guarded()}
        timing = compare_steps(candidates, rounds=rounds, steps=steps, synchronize=wait)["guarded"]
        label = f"{name} step, 8 x {tokens:,} tokens, {str(dtype).removeprefix('torch.')}{note}"
        yield [
            label,
            f"{timing.ratio:.3f}x unguarded ({timing.low:.3f} to {timing.high:.3f}), "
            f"{timing.seconds * 1e3:.1f} ms",
            f"{MOST_OVERHEAD}x",
            verdict(timing.ratio <= MOST_OVERHEAD, device),
        ]
        yield idle_row(label, trainee.step, trainee.optimizer, device)


def launch_bound_rows(device: str) -> Rows:
    from benchmarks import host

    name, rounds, steps = ("perceptron", 1, 1) if device == "cpu" else ("llama", 25, 5)
    build, limit = host.WORKLOADS[name]
    torch.manual_seed(0)
    work = build(device)
    unguarded, guarded, by_hand = host.time_workload(work, device, rounds, steps).values()
    label = f"Launch-bound step, {name}"
    met = verdict(guarded.ratio <= limit, device)
    yield [label, host.added(guarded, unguarded), f"{limit}x", met]
    yield [f"{label}: `isfinite` by hand", host.added(by_hand, unguarded), "-", "-"]
    yield idle_row(label, work.step, work.optimizer, device)


def rows_without_cupy(device: str) -> Rows:
    sys.modules["cupy"] = None  # `import cupy` now raises ImportError
    yield from step_rows(device, ", without CuPy")


BENCHMARKS = {
    "scans": scan_rows,
    "step": step_rows,
    "launch_bound": launch_bound_rows,
    "without_cupy": rows_without_cupy,
}


def measure_part(part: str, device: str) -> None:
    from amp_guard import GuardWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GuardWarning)
        for row in BENCHMARKS[part](device):
            show(row)
    notices = [str(warning.message) for warning in caught if warning.category is GuardWarning]
    if part == "without_cupy":
        notices = [notice for notice in notices if "cupy" not in notice.lower()]
    if notices:
        # After a fallback or a failure in the guard, the rows did not time what they name.
        raise SystemExit("\n".join(notices))


def command_for(part: str, args: argparse.Namespace) -> list[str]:
    if part == "tests":
        return [sys.executable, *TESTS]
    if part == "sanitizer":
        tool = ["compute-sanitizer", "--tool", args.sanitizer, "--error-exitcode", "1"]
        # torch's cache of allocations would hide a read past a tensor's end. Graph capture needs
        # that cache, so its tests are left out.
        tests = [*TESTS, "--timeout", "0", "-k", "not graph_capture"]
        return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *tool, sys.executable, *tests]
    return [sys.executable, "-m", "benchmarks.gpu", "--part", part, *["--dry-run"] * args.dry_run]


def run_part(part: str, args: argparse.Namespace) -> bool:
    """A benchmark prints its own rows. All other output goes to stderr when the part ends."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(PATHS)}
    if args.dry_run:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            code = subprocess.run(
                command_for(part, args),
                cwd=ROOT,
                env=environment,
                stdout=None if part in BENCHMARKS else log,
                stderr=log,
                timeout=args.timeout,
            ).returncode
            failure = f"exit code {code}" if code else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {args.timeout:g} s"
        log.seek(0)
        output = log.read()
    print(output, end="", file=sys.stderr, flush=True)
    last_line = output.strip().rpartition("\n")[2][:200]
    label = {"tests": "GPU tests", "sanitizer": "GPU tests under compute-sanitizer"}.get(part, part)
    if failure:
        show([label, f"failed ({failure}) {last_line}".strip(), "pass", "no"])
    elif part not in BENCHMARKS:
        show([label, last_line, "pass", "-" if args.dry_run else "yes"])
    return failure is None


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parts = ["tests", *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--sanitizer",
        nargs="?",
        const="memcheck",
        choices=["memcheck", "racecheck", "initcheck", "synccheck"],
        help="at the end, run the tests under this tool of compute-sanitizer (default: memcheck)",
    )
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each part")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--part", choices=BENCHMARKS, help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse(arguments)
    if not (args.dry_run or torch.cuda.is_available()):
        raise SystemExit("this needs a CUDA device, and torch sees none; --dry-run needs none")
    if args.part:
        measure_part(args.part, "cpu" if args.dry_run else "cuda")
        return 0

    sys.path[:0] = [path for path in PATHS if path not in sys.path]
    from benchmarks.gpu_scan import HEADER

    machine = "Dry run on the CPU" if args.dry_run else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}\n")
    show(HEADER)
    show(["---"] * len(HEADER))
    parts = [*args.only, "sanitizer"] if args.sanitizer else args.only
    passed = [run_part(part, args) for part in parts]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
