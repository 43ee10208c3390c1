"""Two runs' logs, side by side."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from amp_guard.evidence.compare import tables
from amp_guard.evidence.compare.pairing import is_cast, pair_entries
from amp_guard.evidence.compare.reading import Entry, log_files, read_log
from amp_guard.evidence.compare.rows import Row, differences
from amp_guard.evidence.location import Location, locate
from amp_guard.vocabulary import parsing
from amp_guard.vocabulary.errors import DumpError, OptionError
from amp_guard.vocabulary.notices import warn_once

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Comparison:
    rows: list[Row]
    """In the order they ran, file by file. A cast is listed only if it is abnormal."""
    loss_scale: float = 1.0

    @property
    def abnormal(self) -> list[Row]:
        """The rows in which the runs part. The first of a file is the place to look."""
        return [row for row in self.rows if row.abnormal]

    def write(self, path: AnyPath) -> None:
        """Write a workbook with a sheet for each log file, or a CSV file, by the path's ending."""
        tables.check_ending(path := Path(path))
        if path.suffix.lower() == ".csv":
            data = tables.as_csv(self.rows)
        else:
            data = tables.as_workbook(self.rows, self.loss_scale)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.rows):,} rows, {len(self.abnormal):,} abnormal>"


def compare_logs(a: AnyPath, b: AnyPath, loss_scale: float = 1) -> Comparison:
    """Compare float32 logs `a` with low-precision logs `b`: two folders, or two files.

    `loss_scale` is the scale of the run that wrote `b`. Raises `DumpError` for unreadable input.
    """
    scale = parsing.number("loss_scale", loss_scale)
    if not 0 < scale < math.inf:
        raise OptionError(f"loss_scale={loss_scale!r} is not valid. It takes a number above 0.")
    rows: list[Row] = []
    for first, second in _file_pairs(locate(a), locate(b)):
        reference, low = read_log(first), read_log(second)
        if _is_narrow(reference) and not _is_narrow(low):
            warn_once(f"{first} is the low-precision log of the two; the float32 run goes first.")
        rows += _rows(first.name, reference, low, scale)
    if not any(row.abnormal or (row.reference and row.low) for row in rows):
        raise DumpError(f"{b}: no line pairs with one of {a}; both must log one program at level 3")
    return Comparison(rows, scale)


def _is_narrow(log: list[Entry]) -> bool:
    return any(entry.dtype in ("fp16", "bf16") for entry in log)


def _rows(worker: str, first: list[Entry], second: list[Entry], scale: float) -> Iterator[Row]:
    masks = {(entry.numel, entry.num_inf) for entry in first if entry.num_inf}
    for reference, low in pair_entries(first, second):
        entry = reference or low
        assert entry is not None
        # Autocast's copy of a mask that both runs have is no difference.
        is_mask = not (reference or entry.num_nan) and (entry.numel, entry.num_inf) in masks
        reasons = () if low is None or is_mask else tuple(differences(reference, low, scale))
        if reasons or not is_cast(entry):
            yield Row(worker, entry.op, entry.name, entry.numel, reference, low, reasons)


def _file_pairs(a: Location, b: Location) -> list[tuple[Location, Location]]:
    first, second = log_files(a), log_files(b)
    if len(first) == len(second) == 1:  # perhaps a CPU run against a GPU run
        return list(zip(first.values(), second.values(), strict=True))
    if first.keys().isdisjoint(second):
        raise DumpError(f"{b}: none of {', '.join(second)} has a namesake in {a}")
    if alone := sorted(first.keys() ^ second.keys()):
        warn_once(f"only one of {a} and {b} has {', '.join(alone)}, which is not compared.")
    return [(first[name], second[name]) for name in first if name in second]
