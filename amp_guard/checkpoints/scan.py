"""Scans every tensor of a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor

from amp_guard.checkpoints.files import list_tensors
from amp_guard.checkpoints.stored import PieceReader, Stored
from amp_guard.hooks.tensor_parts import Unreadable, leaves_of
from amp_guard.measure import IN_RANGE, hidden, peak, scan_range, scan_stats
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.names import FLOAT16_MAX, dtype_name
from amp_guard_kernels.formats import CODES, FLOAT_CODES


@dataclass
class BadEntry:
    """A floating-point tensor's counts."""

    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    num_nan: int = 0
    num_inf: int = 0
    num_over_float16: int = 0
    """Finite values of a magnitude above 65,504."""
    peak: float = 0.0
    """The largest finite magnitude."""


@dataclass
class CheckpointScan:
    files: list[str]
    tensors: int = 0
    """How many were seen, integer ones included."""
    ignored: int = 0
    """How many more were passed over by name."""
    values: int = 0
    """How many floating-point values were read."""
    findings: list[BadEntry] = field(default_factory=list)
    """The tensors that hold NaN, an infinity or a value beyond float16."""
    largest: BadEntry | None = None
    """The tensor with the highest peak."""
    unchecked: dict[str, str] = field(default_factory=dict)
    """Why each of these tensors could not be read."""


def scan_checkpoint(
    files: Sequence[Path],
    ignore: Sequence[str] = (),
    advance: Callable[[int], None] = lambda size: None,
) -> CheckpointScan:
    """Scan the tensors whose names match no `ignore` glob. `advance` is told of the bytes read."""
    result = CheckpointScan([str(path) for path in files])
    for path in files:
        with PieceReader(path) as reader:
            for stored in list_tensors(path):
                if any(fnmatchcase(stored.name, pattern) for pattern in ignore):
                    result.ignored += 1
                    continue
                result.tensors += 1
                if reason := _why_unreadable(stored):
                    result.unchecked[stored.name] = reason
                elif stored.dtype in FLOAT_CODES:
                    finding = BadEntry(
                        stored.name, str(path), dtype_name(stored.dtype), stored.shape
                    )
                    for piece in reader.pieces(stored):
                        _count(piece, finding)
                        advance(0 if piece is stored.place else piece.nbytes)
                    _add(result, finding, stored.numel)
    if not result.tensors:
        why = "every tensor in it is ignored" if result.ignored else "holds no tensors"
        raise DumpError(f"{', '.join(result.files) or 'the checkpoint'}: {why}")
    return result


def _why_unreadable(stored: Stored) -> str | None:
    if stored.dtype not in CODES:
        return "a quantized or packed tensor"
    if isinstance(stored.place, Tensor):
        try:
            with hidden():
                leaves_of(stored.place)
        except Unreadable as error:
            return str(error)
    return None


def _count(piece: Tensor, finding: BadEntry) -> None:
    # The fastest scan settles nearly every piece. NaN fails this comparison too.
    if (largest := peak(piece)) <= FLOAT16_MAX:
        finding.peak = max(finding.peak, largest)
        return
    stats = scan_stats([piece]).stats(0)
    fitting = int(scan_range([piece], -FLOAT16_MAX, FLOAT16_MAX).rows[0, IN_RANGE])
    finding.num_nan += stats.num_nan
    finding.num_inf += stats.num_inf
    finding.num_over_float16 += stats.numel - stats.num_nan - stats.num_inf - fitting
    finding.peak = max(finding.peak, stats.peak or 0.0)


def _add(result: CheckpointScan, finding: BadEntry, numel: int) -> None:
    result.values += numel
    if finding.num_nan or finding.num_inf or finding.num_over_float16:
        result.findings.append(finding)
    if result.largest is None or finding.peak > result.largest.peak:
        result.largest = finding
