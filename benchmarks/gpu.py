"""Everything that needs a GPU: its tests, then its benchmarks, as one short table.

    python -m benchmarks.gpu

It runs from a clone with nothing installed from it, and needs no network.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
MOST_OVERHEAD = 1.02


def step_rows(device: str = "cuda", layers: int = 12, tokens: int = 1024) -> Iterator[list[str]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    from benchmarks.step import Trainee
    from benchmarks.timing import compare

    ids = torch.randint(50257, (8, tokens), device=device)
    for dtype in (torch.float16, torch.bfloat16):
        model = GPT2LMHeadModel(GPT2Config(n_layer=layers, use_cache=False)).to(device).train()
        trainee = Trainee(model, lambda model: model(input_ids=ids, labels=ids).loss, dtype)
        candidates = {
            "unguarded": trainee.guarded({"enabled": False}, steps=10),
            "guarded": trainee.guarded({}, steps=10),
        }
        wait = torch.get_device_module(device).synchronize
        timing = compare(candidates, rounds=9, synchronize=wait)["guarded"]
        yield [
            f"GPT-2 124M step, 8 x {tokens:,} tokens, {str(dtype).removeprefix('torch.')}",
            f"{timing.ratio:.3f}x unguarded, {timing.seconds * 100:.1f} ms",
            f"{MOST_OVERHEAD}x",
            "yes" if timing.ratio <= MOST_OVERHEAD else "no",
        ]


def main() -> int:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a CUDA device, and torch sees none")
    paths = [str(ROOT), str(ROOT / "kernels")]
    sys.path[:0] = paths
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu"]
    failed = subprocess.run(command, cwd=ROOT, env=environment).returncode

    from benchmarks import gpu_scan
    from benchmarks.timing import markdown_table

    tests = ["GPU tests", "failed" if failed else "passed", "pass", "no" if failed else "yes"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(markdown_table(gpu_scan.HEADER, [tests, *gpu_scan.rows(), *step_rows()]))
    return failed


if __name__ == "__main__":
    sys.exit(main())
