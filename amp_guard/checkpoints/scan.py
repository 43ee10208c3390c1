"""Scans every tensor of a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor

from amp_guard.checkpoints.files import list_tensors, may_be_foreign
from amp_guard.checkpoints.stored import PieceReader, Stored
from amp_guard.checkpoints.torch_file import ForeignFile
from amp_guard.measure import IN_RANGE, peak, scan_range, scan_stats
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
    files: list[str] = field(default_factory=list)
    """Those that were read."""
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
    unreadable: list[str] = field(default_factory=list)
    """A line for each file that could not be read, with the cause."""
    foreign: list[str] = field(default_factory=list)
    """The same for files that are no checkpoints, and whose names do not say that they are."""


def scan_checkpoint(
    files: Sequence[Path],
    ignore: Sequence[str] = (),
    advance: Callable[[int], None] = lambda size: None,
) -> CheckpointScan:
    """Scan the tensors whose names match no `ignore` glob. `advance` is told of the bytes read.

    Of several files, one that cannot be read is listed in the result and stops no other.
    """
    result, reader = CheckpointScan(), PieceReader()
    for path in files:
        try:
            listed = list_tensors(path)
            wanted = [s for s in listed if not any(fnmatchcase(s.name, glob) for glob in ignore)]
            for stored in wanted:
                _scan_tensor(stored, path, reader, result, advance)
        except DumpError as error:
            if len(files) == 1:
                raise
            foreign = isinstance(error, ForeignFile) and may_be_foreign(path)
            (result.foreign if foreign else result.unreadable).append(str(error))
        else:
            shards = {view.record.path for stored in listed for view in stored.views} - {path}
            result.files += map(str, [path, *sorted(shards)])
            result.ignored += len(listed) - len(wanted)
    if not result.tensors:
        if refusals := result.unreadable or (not result.files and result.foreign):
            raise DumpError(refusals[0])
        why = "every tensor in it is ignored" if result.ignored else "holds no tensors"
        raise DumpError(f"{', '.join(result.files[:3]) or 'the checkpoint'}: {why}")
    if result.unchecked and not result.values:
        name, reason = next(iter(result.unchecked.items()))
        raise DumpError(
            f"{', '.join(result.files[:3])}: no floating-point value could be checked: "
            f"{name} is {reason}"
        )
    return result


def _scan_tensor(
    stored: Stored,
    path: Path,
    reader: PieceReader,
    result: CheckpointScan,
    advance: Callable[[int], None],
) -> None:
    if stored.unreadable or stored.dtype not in CODES:
        result.unchecked[stored.name] = stored.unreadable or "a quantized or packed tensor"
    elif stored.dtype in FLOAT_CODES:
        finding = BadEntry(stored.name, str(path), dtype_name(stored.dtype), stored.shape)
        for piece in reader.pieces(stored):
            _count(piece, finding)
            advance(piece.nbytes)
        result.values += sum(view.numel for view in stored.views)
        if finding.num_nan or finding.num_inf or finding.num_over_float16:
            result.findings.append(finding)
        if result.largest is None or finding.peak > result.largest.peak:
            result.largest = finding
    result.tensors += 1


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
