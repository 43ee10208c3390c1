"""The result of a scan, and bringing results from their devices to the host."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from amp_guard.hooks import compat
from amp_guard.hooks.hiding import hidden, uncompiled
from amp_guard.measure.summary import norms_of_rows, stats_of_row
from amp_guard.vocabulary.stats import TensorStats
from amp_guard_kernels import rows as columns
from amp_guard_kernels.rows import Kind, Pieces, Rows

_PEAK = Kind.PEAK  # looking up an enum's member is slow
_WITH_PEAKS = frozenset({Kind.PEAK, Kind.NORM, Kind.STATS})
_transfers = 0


@dataclass(slots=True)
class Segment:
    """The rows that one launch fills."""

    rows: Rows | torch.Tensor  # a tensor until it is read back
    owners: Sequence[int] | None  # each part's index in the scan; None if they line up
    pieces: Pieces | None = None  # which rows are which part's; None if each part has one
    repeats: Sequence[int] | None = None  # how often each part's elements occur
    stream: torch.Stream | None = None  # where the launch was queued


class Scan:
    """One row of numbers for each scanned tensor. Touching the numbers reads them back.

    `unchecked` maps the index of each tensor that could not be read to the reason. Such a tensor
    has the row of an empty one.
    """

    __slots__ = ("_count", "_peak", "_rows", "kind", "segments", "unchecked")

    def __init__(
        self, kind: Kind, count: int, segments: list[Segment], unchecked: dict[int, str]
    ) -> None:
        self.kind = kind
        self.unchecked = unchecked
        self._count = count
        self.segments = segments
        self._peak: float | None = None
        self._rows: Rows | None = None

    def __len__(self) -> int:
        return self._count

    @property
    def ready(self) -> bool:
        """Whether the numbers are on the host."""
        if self._rows is None:
            for segment in self.segments:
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
        if self.kind not in _WITH_PEAKS:
            raise self._refusal()
        return self.rows[:, columns.PEAK]

    @property
    @uncompiled
    def peak(self) -> float:
        """NaN if any tensor holds one, else the largest magnitude of all; 0 if there is none."""
        if self._peak is None:
            if self.kind not in _WITH_PEAKS:
                raise self._refusal()
            peak = 0.0
            for segment in self.segments:
                if type(segment.rows) is not np.ndarray:
                    read_back([self])
                rows: Any = segment.rows
                if len(rows):
                    # `argmax` stops at a NaN, and takes a tenth of the time of `max`.
                    peaks = rows if self.kind is _PEAK else rows[:, columns.PEAK]
                    largest = peaks.item(peaks.argmax())
                    if largest > peak or largest != largest:
                        peak = largest
            self._peak = peak
        return self._peak

    def last_peaks(self, count: int) -> list[float]:
        return self.peaks[-count:].tolist()

    @property
    def finite(self) -> bool:
        """Whether every value of every tensor is finite."""
        return self.peak < math.inf

    @property
    def value(self) -> float:
        """The number that `scan_value` was given."""
        raise self._refusal()

    @property
    def norms(self) -> Rows:
        """Each tensor's 2-norm. Only a statistics scan leaves out values that are not finite."""
        if self.kind is Kind.STATS:
            return norms_of_rows(self.rows)
        return np.sqrt(self.squares)

    @property
    def squares(self) -> Rows:
        """The squares of `norms`."""
        if self.kind is Kind.NORM:
            return self.rows[:, columns.SQUARES]
        if self.kind is not Kind.STATS:
            raise self._refusal()
        with np.errstate(all="ignore"):
            return np.square(norms_of_rows(self.rows))

    @property
    def total_squares(self) -> float:
        return float(self.squares.sum())

    def stats(self, index: int) -> TensorStats:
        if self.kind is not Kind.STATS:
            raise self._refusal()
        return stats_of_row(self.rows[index])

    def _refusal(self) -> ValueError:
        return ValueError(f"a {self.kind.name.lower()} scan does not measure this")

    def _assemble(self) -> Rows:
        parts, owners = [], []
        for segment in self.segments:
            rows = np.asarray(segment.rows)
            if segment.pieces is not None:
                rows = columns.merge_pieces(self.kind, rows, segment.pieces)
            if segment.owners is None:
                return rows
            if segment.repeats is not None:
                rows = columns.repeat(self.kind, rows, np.array(segment.repeats, np.float64))
            parts.append(rows)
            owners.append(np.array(segment.owners, np.int64))
        if not parts:
            return np.zeros((self._count, columns.WIDTHS[self.kind]))
        return columns.merge(self.kind, np.concatenate(parts), np.concatenate(owners), self._count)


class HostScan(Scan):
    """Peaks or norms that were on the host from the start, with their totals worked out."""

    __slots__ = ("_numbers", "finite", "peak", "total_squares")
    ready = True
    segments = ()  # type: ignore[assignment]
    unchecked = MappingProxyType[int, str]({})  # type: ignore[assignment]

    def __init__(self, kind: Kind, count: int, numbers: Sequence[float]) -> None:
        self.kind, self._count, self._numbers, self._rows = kind, count, numbers, None
        peaks = numbers
        if kind is not _PEAK:
            peaks, self.total_squares = numbers[::2], sum(numbers[1::2])  # type: ignore[misc]
        total = sum(peaks)  # `max` may drop a NaN
        self.peak = peak = max(peaks) if total == total else total  # type: ignore[misc]
        self.finite = peak < math.inf  # type: ignore[misc]

    def last_peaks(self, count: int) -> list[float]:
        return list((self._numbers if self.kind is _PEAK else self._numbers[::2])[-count:])

    def _assemble(self) -> Rows:
        return np.array(self._numbers).reshape(self._count, -1)


@uncompiled
def read_back(scans: Iterable[Scan]) -> None:
    """Make every scan ready, with one transfer for each device that holds results."""
    waiting: list[Any] = []
    for scan in scans:
        for segment in scan.segments:
            if type(segment.rows) is not np.ndarray:
                waiting.append(segment)
    if waiting:
        with hidden():
            by_device: dict[torch.device, list[Segment]] = {}
            for segment in waiting:
                by_device.setdefault(segment.rows.device, []).append(segment)
            for device, segments in by_device.items():
                _transfer(device, segments)


def read_back_count() -> int:
    """How many transfers this process has made."""
    return _transfers


def current_stream(device: torch.device) -> torch.Stream | None:
    """None for a device that has no streams."""
    if device.type in ("cuda", "xpu"):
        return torch.accelerator.current_stream(device.index)
    return None


def follow_streams(device: torch.device, segments: Iterable[Segment]) -> None:
    """Order the current stream after those that fill the segments. The host does not wait."""
    if streams := {segment.stream for segment in segments if segment.stream is not None}:
        current = torch.accelerator.current_stream(device)
        for stream in streams - {current}:
            current.wait_stream(stream)


def _transfer(device: torch.device, segments: list[Segment]) -> None:
    global _transfers
    follow_streams(device, segments)
    tensors: list[Any] = [segment.rows for segment in segments]
    flat = compat.flatten(tensors)
    # The device idles from the copy on, so what can be done before it is.
    numbers = np.empty(flat.numel())
    views, start = [], 0
    for rows in tensors:
        stop = start + rows.numel()
        views.append(numbers[start:stop].reshape(tuple(rows.shape)))
        start = stop
    # The copy blocks the host, so no other stream's buffer is freed while it is being read.
    if flat.dtype is torch.float64:
        torch.from_numpy(numbers).copy_(flat)
    else:
        numbers[:] = flat.cpu().numpy()
    _transfers += 1
    for segment, view in zip(segments, views, strict=True):
        segment.rows = view
