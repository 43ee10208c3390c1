"""`amp-guard scan` against plain reading of the same file: time and peak memory.

    python -m benchmarks.checkpoint_scan [--model google/flan-t5-small | --path FILE]

The file is in the page cache throughout, which makes reading as fast as it can be. The same
tensors are also measured as a `torch.save` file. Peak memory is read from /proc, so needs Linux.
The command's times are the best of three runs, and its memory the highest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from amp_guard.checkpoints import scan_checkpoint
from amp_guard.checkpoints.stored import PIECE_BYTES
from benchmarks.timing import compare, markdown_table

MIB = 2**20
# Not getrusage, which on Linux starts from the peak of the process that forked.
COMMAND = """
import atexit, pathlib, re, sys
from amp_guard.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


def read(path: Path) -> None:
    buffer = bytearray(PIECE_BYTES)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def by_hand(path: Path) -> None:
    is_safetensors = path.suffix == ".safetensors"
    tensors = load_file(path) if is_safetensors else torch.load(path, weights_only=True)
    for tensor in tensors.values():
        tensor.isfinite().all()


def run_once(path: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB of the command, start-up included."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run([sys.executable, "-c", COMMAND, "scan", path], capture_output=True)
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode not in (0, 1):
        raise SystemExit(done.stderr.decode())
    cpu = sum(getattr(after, k) - getattr(before, k) for k in ("children_user", "children_system"))
    return seconds, cpu, int(done.stdout.split()[-1]) / 1024


def whole_command(path: Path) -> list[str]:
    seconds, cpu, memory = zip(*(run_once(path) for _ in range(3)), strict=True)
    return [f"{min(seconds):.1f} s", f"{min(cpu):.1f} s", f"{max(memory):,.0f} MiB"]


def measure(label: str, path: Path) -> list[str]:
    timings = compare(
        {
            "read": lambda: read(path),
            "scan": lambda: scan_checkpoint([path]),
            "by hand": lambda: by_hand(path),
        },
        rounds=9,
    )
    cells = [
        f"{timing.seconds * 1000:,.0f} ms ({timing.ratio:.1f}x)" for timing in timings.values()
    ]
    return [label, *cells, *whole_command(path)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/flan-t5-small", help="a model on Hugging Face")
    parser.add_argument("--path", type=Path, help="a safetensors file, instead of a download")
    args = parser.parse_args()
    path = args.path
    if path is None:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(args.model, "model.safetensors"))

    torch.set_num_threads(1)
    tensors = load_file(path)
    largest = max(tensor.nbytes for tensor in tensors.values())
    print(
        f"{args.path or args.model}: {path.stat().st_size / MIB:,.0f} MiB in {len(tensors)} "
        f"tensors, the largest {largest / MIB:,.0f} MiB\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.save(tensors, copy := Path(folder, "model.pt"))
        save_file({"one": torch.ones(1)}, tiny := Path(folder, "tiny.safetensors"))
        rows = [measure("safetensors", path), measure("torch.save", copy)]
        rows.append(["one value (start-up)", "", "", "", *whole_command(tiny)])
    header = ["File", "Read", "Scan", "Load and `isfinite`", "Command", "Its CPU", "Its memory"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
