"""Peak memory of the reference step with the guard and without, and growth over 10,000 steps.

    python -m benchmarks.memory [--dtype bfloat16]

Each figure comes from a process of its own, in which the kernels have been loaded either way.
Linux only: it reads /proc.
"""

import argparse
import os
import subprocess
import sys

import torch
from torch import nn

import amp_guard
from benchmarks.step import DTYPES, Trainee, add_dtype, gpt2
from benchmarks.timing import markdown_table, resident_mib


def peak(dtype: torch.dtype, enabled: bool) -> str:
    amp_guard.all_finite([torch.ones(2)] * 2), amp_guard.tensor_stats(torch.ones(2))
    before = resident_mib("VmRSS")
    trainee = gpt2(dtype)
    with amp_guard.check(enabled=enabled):
        for _ in range(6):
            trainee.step()
    return f"{resident_mib('VmHWM') - before:.1f}"


def growth(dtype: torch.dtype) -> str:
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    trainee = Trainee(model, lambda m: m(torch.randn(64, 64)).square().mean(), dtype)
    with amp_guard.check():
        for step in range(11_000):
            trainee.step()
            if step == 999:
                start = resident_mib("VmRSS")
        return f"{resident_mib('VmRSS') - start:.1f}"


def in_a_process(call: str) -> float:
    code = f"from benchmarks.memory import *; torch.set_num_threads(1); print({call})"
    # With a fixed threshold, glibc gives freed tensors back, and the peak repeats to 0.1%.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_dtype(parser)
    dtype = DTYPES[parser.parse_args().dtype]
    plain, guarded = in_a_process(f"peak({dtype}, False)"), in_a_process(f"peak({dtype}, True)")
    grown = in_a_process(f"growth({dtype})")
    rows = [
        ["Peak of the reference step, unguarded", f"{plain:.1f}"],
        ["Peak of the reference step, guarded", f"{guarded:.1f} ({guarded / plain:.3f}x)"],
        ["Growth from step 1,000 to step 11,000 of a small model", grown],
    ]
    print(markdown_table(["Memory", "MiB"], rows))


if __name__ == "__main__":
    main()
