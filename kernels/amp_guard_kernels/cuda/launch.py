"""The host side of a CUDA scan: the table, the buffers and at most two launches."""

import struct
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from amp_guard_kernels import table
from amp_guard_kernels.batch import Batch
from amp_guard_kernels.rows import WIDTHS, Job, Kind

SOURCE = Path(__file__).with_name("scan.cu")
OPTIONS = ("-std=c++17",)
THREADS = 256
# Long enough to pay for a block's reduction; and a few times the blocks that a large card holds.
PIECE_SIZE = 1 << 15
MAX_PIECES = 2048
# A table this short travels in the kernel's argument, which saves an allocation and a copy.
INLINE_WORDS = 58

_HEAD = struct.Struct("=QQQddq")  # `struct Launch`, up to its words
# CuPy passes an array of one element by value.
ARGUMENT = np.dtype((np.void, _HEAD.size + 8 * INLINE_WORDS))
_NAMES = [(f"scan_{kind.name.lower()}", f"merge_{kind.name.lower()}") for kind in Kind]

# (kernel's name, number of blocks, argument)
Launcher = Callable[[str, int, np.ndarray], None]


def queue_scan(job: Job, batch: Batch, previous: Batch | None, launch: Launcher) -> Tensor:
    """The rows, on the device, as they will be when the current stream gets there.

    The table and the pieces' rows are freed on return. That is safe, since torch's allocator hands
    their memory only to later work on the same stream.
    """
    device, width = batch.tensors[0].device, WIDTHS[job.kind]
    words, numels, pieces_end = table.build(job.kind, batch, previous, PIECE_SIZE, MAX_PIECES)
    rows = pieces = torch.empty((len(numels), width), dtype=torch.float64, device=device)
    if pieces_end[-1] > len(numels):
        pieces = torch.empty((pieces_end[-1], width), dtype=torch.float64, device=device)

    packed = array("q", words)
    uploaded = _upload(packed, device) if len(words) > INLINE_WORDS else None
    address, inline = (0, packed.tobytes()) if uploaded is None else (uploaded.data_ptr(), b"")
    head = _HEAD.pack(address, pieces.data_ptr(), rows.data_ptr(), job.a, job.b, job.equal_nan)
    argument = np.frombuffer((head + inline).ljust(ARGUMENT.itemsize, b"\0"), ARGUMENT)

    scan, merge = _NAMES[job.kind]
    launch(scan, pieces_end[-1], argument)
    if pieces is not rows:
        launch(merge, len(numels), argument)
    return rows


def _upload(words: "array[int]", device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the stream. torch keeps the pinned block until the
    # copy has run.
    staged = torch.empty(
        len(words), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
    )
    staged.numpy()[:] = np.frombuffer(words, np.int64)
    return staged.to(device, non_blocking=True)
