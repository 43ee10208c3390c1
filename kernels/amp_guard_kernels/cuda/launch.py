"""The host side of a CUDA scan: the table, the buffers and at most two launches."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from amp_guard_kernels.batch import Batch
from amp_guard_kernels.rows import MAGNITUDES, WIDTHS, Job, Kind, Pieces
from amp_guard_kernels.table import Cuts, table_for
from amp_guard_kernels.transfer import upload

SOURCE = Path(__file__).with_name("scan.cu")
OPTIONS = ("-std=c++17",)
THREADS = 256
# Long enough to pay for a block's reduction; and a few times the blocks that a large card holds.
PIECE_SIZE = 1 << 15
CUTS = Cuts(PIECE_SIZE, most=2048)
# The host merges the pieces of these scans while the card idles, so a whole batch has this few.
MAGNITUDE_CUTS = Cuts(PIECE_SIZE, most=4096, shared=True)
# A table this short travels in the kernel's argument, which saves an allocation and a copy.
INLINE_WORDS = 58

_HEAD = struct.Struct("=QQQddq")  # `struct Launch`, up to its words
# CuPy passes an array of one element by value.
ARGUMENT = np.dtype((np.void, _HEAD.size + 8 * INLINE_WORDS))
_NAMES = [(f"scan_{kind.name.lower()}", f"merge_{kind.name.lower()}") for kind in Kind]

# (kernel's name, number of blocks, argument)
Launcher = Callable[[str, int, np.ndarray], None]


def queue_scan(
    job: Job, batch: Batch, previous: Batch | None, launch: Launcher, stream: int = 0
) -> tuple[Tensor, Pieces | None]:
    """The rows, on the device, as they will be when `stream`, the current one, gets there.

    A table or the pieces' rows may be freed before the kernel has run. That is safe, since torch's
    allocator hands their memory only to later work on the same stream.
    """
    device, width = batch.tensors[0].device, WIDTHS[job.kind]
    one_launch = job.kind in MAGNITUDES
    table = table_for(job.kind, batch, previous, MAGNITUDE_CUTS if one_launch else CUTS)
    count, blocks = len(table.pieces_end), table.pieces_end[-1]
    rows = pieces = torch.empty((blocks, width), dtype=torch.float64, device=device)
    if blocks > count and not one_launch:
        rows = torch.empty((count, width), dtype=torch.float64, device=device)

    if len(table.words) <= INLINE_WORDS:
        address, inline = 0, table.words.tobytes()
    else:
        if stream not in table.uploads:
            table.uploads[stream] = upload(
                np.frombuffer(table.words, np.int64), torch.int64, device
            )
        address, inline = table.uploads[stream].data_ptr(), b""
    head = _HEAD.pack(address, pieces.data_ptr(), rows.data_ptr(), job.a, job.b, job.equal_nan)
    argument = np.frombuffer((head + inline).ljust(ARGUMENT.itemsize, b"\0"), ARGUMENT)

    scan, merge = _NAMES[job.kind]
    launch(scan, blocks, argument)
    if pieces is not rows:
        launch(merge, count, argument)
    return rows, table.pieces() if one_launch else None
