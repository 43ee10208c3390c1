"""Reduces a step's scans to two numbers on a device, for ranks to add up before anyone waits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.hooks.hiding import hidden, uncompiled
from amp_guard.measure.result import Scan, Segment, follow_streams
from amp_guard.measure.values import ValueScan
from amp_guard_kernels import rows as columns
from amp_guard_kernels.rows import Kind, Rows
from amp_guard_kernels.transfer import upload, widest_float


@uncompiled
def summarize(
    scans: Iterable[Scan],
    tolerated: Mapping[Scan, Sequence[int]],
    weights: Mapping[Scan, np.ndarray],
    flag: bool,
    device: torch.device | str,
) -> Tensor:
    """Two numbers on `device`. The host waits only if that is the CPU and a scan is elsewhere.

    The first is 0 if `flag` is false and every scanned value is finite, apart from infinities in
    the `tolerated` tensors. Otherwise it is positive or NaN, and so survives a sum. The second is
    the sum of `weights[scan] * scan.squares` over the scans in `weights`.
    """
    with hidden():
        device = torch.device(device)
        peaks, terms = _Vectors(device), _Vectors(device)
        for scan in scans:
            flag = flag or _gather_peaks(scan, tolerated.get(scan, ()), peaks)
        known = sum(_gather_terms(scan, weight, terms) for scan, weight in weights.items())

        if flag or not peaks.vectors:
            first = torch.full((1,), float(flag), dtype=widest_float(device), device=device)
        else:
            flat = compat.flatten(peaks.vectors)
            first = (flat - flat).sum(0, keepdim=True)  # NaN unless all are finite
        if not terms.vectors:
            return torch.constant_pad_nd(first, (0, 1), float(known))
        second = compat.flatten(terms.vectors).sum(0, keepdim=True)
        return torch.cat((first, second + known if known else second))


class _Vectors:
    """Vectors from any device, brought to one."""

    def __init__(self, device: torch.device) -> None:
        self.vectors: list[Tensor] = []
        self._device = device

    def add(self, vector: Tensor) -> None:
        device = self._device
        if vector.is_cpu and device.type != "cpu":
            vector = upload(vector.numpy(), widest_float(device), device)
        elif vector.device != device:
            vector = vector.to(device).to(widest_float(device))
        self.vectors.append(vector)


def _gather_peaks(scan: Scan, tolerated: Sequence[int], peaks: _Vectors) -> bool:
    """Adds the peaks that are still on a device. True if those on the host already show a fault."""
    if not len(tolerated) and scan.ready:
        return not scan.finite
    is_value = isinstance(scan, ValueScan)
    limits = None
    if len(tolerated):
        limits = np.full(len(scan), math.inf)
        limits[list(tolerated)] = 1.0  # the minimum of this and a peak is finite, or NaN
        if scan.ready:
            return not np.isfinite(np.minimum(scan.peaks, limits)).all()
    for segment in scan.segments:
        rows = _rows_of(segment)
        column = rows if scan.kind is Kind.PEAK else rows[:, columns.PEAK]
        if limits is not None:
            own = limits if is_value else _for_each_row(segment, limits)
            column = abs(column.reshape(-1))
            minimum: Any = np.minimum if type(rows) is np.ndarray else torch.minimum
            column = minimum(column, _beside(rows, own))
        if type(rows) is not np.ndarray:
            peaks.add(column)
        elif not np.isfinite(column).all():
            return True
    return False


def _gather_terms(scan: Scan, weights: Rows, terms: _Vectors) -> float:
    """Adds the weighted squares that are still on a device, and returns the sum of the others."""
    if scan.kind not in (Kind.NORM, Kind.STATS):
        raise ValueError(f"a {scan.kind.name.lower()} scan has no squares to weigh")
    known, weights = 0.0, np.asarray(weights, np.float64)
    with np.errstate(all="ignore"):
        for segment in scan.segments:
            rows = _rows_of(segment)
            if scan.kind is Kind.NORM:
                squares = rows[:, columns.SQUARES]
            else:
                mean_square = rows[:, columns.MEAN] ** 2 + rows[:, columns.SPREAD] ** 2
                squares = mean_square * columns.count_finite(rows)
            weighted = squares * _beside(rows, _for_each_row(segment, weights, repeated=True))
            if type(rows) is np.ndarray:
                known += float(weighted.sum())
            else:
                terms.add(weighted)
    return known


def _rows_of(segment: Segment) -> Any:
    """The rows, safe to read on the current stream."""
    rows = segment.rows
    if segment.stream is not None and isinstance(rows, Tensor):
        current = torch.accelerator.current_stream(rows.device)
        if segment.stream != current:
            follow_streams(rows.device, [segment])
            rows.record_stream(current)
    return rows


def _for_each_row(segment: Segment, values: Rows, *, repeated: bool = False) -> Rows:
    """Spread a value for each of the scan's tensors over the segment's rows."""
    if segment.owners is not None:
        values = values[np.array(segment.owners, np.int64)]
    if repeated and segment.repeats is not None:
        values = values * np.array(segment.repeats, np.float64)
    return values if segment.pieces is None else values[segment.pieces.owners]


def _beside(rows: Rows | Tensor, values: Rows) -> Any:
    return upload(values, rows.dtype, rows.device) if isinstance(rows, Tensor) else values
