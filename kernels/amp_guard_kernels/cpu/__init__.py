"""The scans on the CPU, compiled by Numba."""

import functools
from array import array
from collections.abc import Callable

import numpy as np
import torch

from amp_guard_kernels import table
from amp_guard_kernels.batch import Batch
from amp_guard_kernels.cpu import counts, peaks, stats, threads
from amp_guard_kernels.rows import WIDTHS, Job, Kind, Rows

PIECE_SIZE = 1 << 18
MAX_PIECES = 128
# Waking a thread takes about as long as scanning half of this many elements.
ELEMENTS_PER_THREAD = 1 << 20


def scan(job: Job, batch: Batch, previous: Batch | None = None) -> tuple[Rows, None]:
    """A row for each tensor, using at most `torch.get_num_threads()` threads."""
    words, numels, pieces_end = table.build(job.kind, batch, previous, PIECE_SIZE, MAX_PIECES)
    packed = array("q", words)
    address = packed.buffer_info()[0]
    pieces = np.zeros((pieces_end[-1], WIDTHS[job.kind]))
    work = _bind(job, address, pieces)
    wanted = sum(numels) // ELEMENTS_PER_THREAD
    if wanted > 1 and (allowed := torch.get_num_threads()) > 1:
        threads.run(work, min(wanted, allowed))
    else:
        work()
    if len(pieces) == len(numels):
        return pieces, None
    if job.kind is Kind.STATS:
        rows = np.zeros((len(numels), pieces.shape[1]))
        stats.merge_pieces(address, pieces, rows)
        return rows, None
    with np.errstate(all="ignore"):
        combine = np.maximum if job.kind is Kind.PEAK else np.add
        return combine.reduceat(pieces, [0, *pieces_end[:-1]]), None


def load_peak() -> Callable[[int, int, int], float]:
    """`(address, numel, format) -> PEAK` for dense memory, on the calling thread."""
    # The compiled function itself: Numba's dispatch on argument types would triple its cost.
    return peaks.peak_at.compile("float64(int64, int64, int64)")  # type: ignore[attr-defined]


def _bind(job: Job, address: int, rows: Rows) -> Callable[[], None]:
    match job.kind:
        case Kind.PEAK:
            return functools.partial(peaks.scan_peaks, address, rows)
        case Kind.STATS:
            return functools.partial(stats.scan_stats, address, rows)
        case Kind.RANGE:
            return functools.partial(counts.scan_range, address, rows, job.a, job.b)
        case Kind.CHANGE:
            return functools.partial(counts.scan_change, address, rows, *job[1:])
        case Kind.EXPONENTS:
            return functools.partial(counts.scan_exponents, address, rows)
