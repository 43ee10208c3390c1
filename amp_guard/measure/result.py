"""The result of a scan, and bringing results from their devices to the host."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from amp_guard.hooks import compat
from amp_guard.hooks.hiding import hidden, uncompiled
from amp_guard.measure.summary import norms_of_rows, stats_of_row
from amp_guard.vocabulary.stats import TensorStats
from amp_guard_kernels import rows as columns
from amp_guard_kernels.rows import Kind, Rows

_transfers = 0


@dataclass(slots=True)
class Segment:
    """The rows that one launch fills."""

    rows: Rows | torch.Tensor  # a tensor until it is read back
    owners: Sequence[int] | None  # each row's index in the scan; None if they line up
    repeats: Sequence[int] | None = None  # how often each row's elements occur
    stream: torch.Stream | None = None  # where the launch was queued


class Scan:
    """One row of numbers for each scanned tensor. Touching the numbers reads them back.

    `unchecked` maps the index of each tensor that could not be read to the reason. Such a tensor
    has the row of an empty one.
    """

    __slots__ = ("_count", "_rows", "_segments", "kind", "unchecked")

    def __init__(
        self, kind: Kind, count: int, segments: list[Segment], unchecked: dict[int, str]
    ) -> None:
        self.kind = kind
        self.unchecked = unchecked
        self._count = count
        self._segments = segments
        self._rows: Rows | None = None

    def __len__(self) -> int:
        return self._count

    @property
    def ready(self) -> bool:
        """Whether the numbers are on the host."""
        for segment in self._segments:  # noqa: SIM110 (a generator would triple the cost)
            if type(segment.rows) is not np.ndarray:
                return False
        return True

    @property
    @uncompiled
    def rows(self) -> Rows:
        """float64 `[tensors, columns]`, as `amp_guard_kernels.rows` describes."""
        if self._rows is None:
            if not self.ready:
                read_back([self])
            self._rows = self._assemble()
        return self._rows

    @property
    def peaks(self) -> Rows:
        """For each tensor: NaN if it holds one, else its largest magnitude, which may be inf."""
        self._require(Kind.PEAK, Kind.STATS)
        return self.rows[:, columns.PEAK]

    @property
    def finite(self) -> bool:
        """Whether every value of every tensor is finite."""
        peaks = self.peaks
        return math.isfinite(peaks[0]) if self._count == 1 else bool(np.isfinite(peaks).all())

    @property
    def norms(self) -> Rows:
        """The 2-norm of each tensor's finite values."""
        self._require(Kind.STATS)
        return norms_of_rows(self.rows)

    def stats(self, index: int) -> TensorStats:
        self._require(Kind.STATS)
        return stats_of_row(self.rows[index])

    def _require(self, *kinds: Kind) -> None:
        if self.kind not in kinds:
            raise ValueError(f"a {self.kind.name.lower()} scan does not measure this")

    def _assemble(self) -> Rows:
        parts, owners = [], []
        for segment in self._segments:
            rows = np.asarray(segment.rows)
            if segment.owners is None:
                return rows
            if segment.repeats is not None:
                rows = columns.repeat(self.kind, rows, np.array(segment.repeats, np.float64))
            parts.append(rows)
            owners.append(np.array(segment.owners, np.int64))
        if not parts:
            return np.zeros((self._count, columns.WIDTHS[self.kind]))
        return columns.merge(self.kind, np.concatenate(parts), np.concatenate(owners), self._count)


@uncompiled
def read_back(scans: Iterable[Scan]) -> None:
    """Make every scan ready, with one transfer for each device that holds results."""
    with hidden():
        waiting: dict[torch.device, list[tuple[Segment, torch.Tensor]]] = defaultdict(list)
        for scan in scans:
            for segment in scan._segments:
                if isinstance(rows := segment.rows, torch.Tensor):
                    waiting[rows.device].append((segment, rows))
        for device, entries in waiting.items():
            _transfer(device, entries)


def read_back_count() -> int:
    """How many transfers this process has made."""
    return _transfers


def _transfer(device: torch.device, entries: list[tuple[Segment, torch.Tensor]]) -> None:
    global _transfers
    if streams := {segment.stream for segment, _ in entries if segment.stream is not None}:
        current = torch.accelerator.current_stream(device)
        for stream in streams - {current}:
            current.wait_stream(stream)
    # The copy blocks the host, so no other stream's buffer is freed while it is being read.
    flat = compat.flatten([rows for _, rows in entries])
    numbers = flat.cpu().numpy().astype(np.float64)
    _transfers += 1
    start = 0
    for segment, rows in entries:
        stop = start + rows.numel()
        segment.rows = numbers[start:stop].reshape(rows.shape)
        start = stop
