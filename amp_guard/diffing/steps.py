"""One step of a run record, and its file.

In format 1 the file is a zip archive. `step.json` has the fields of `Step`, with each sketch's
dtype, shape, layout and calls. `numbers` has ten little-endian float64 for each sketch, in order.
"""

import io
import json
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import add
from typing import Any, NamedTuple

import numpy as np

from amp_guard.vocabulary.errors import DumpError

FORMAT = 1
_WIDTH, _MOST_BYTES = 10, 2**28
HASHES = 2**32

WHOLE, SHARD, BATCH, RAGGED = "", "shard", "batch", "ragged"
"""Layouts: a tensor; some rows of one; the calls' tensors, joined along their first dimension; the
same, where other dimensions differ too. Any other layout is a sharding that only its like can meet.
"""


class Sketch(NamedTuple):
    """What is kept of a tensor. The sketches of its parts add up to its own."""

    hash: int
    squares: float
    sums: tuple[float, ...]
    """The distance between two sketches' sums estimates that between their tensors."""
    dtype: str
    shape: tuple[int, ...]
    layout: str = WHOLE
    calls: int = 1

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    def joined(self, other: "Sketch") -> "Sketch":
        shape, layout, calls = self.shape, self.layout, self.calls
        if layout in (BATCH, RAGGED):
            calls += other.calls
            if layout == other.layout == BATCH and shape[1:] == other.shape[1:]:
                shape = shape[0] + other.shape[0], *shape[1:]
            else:
                shape, layout = (math.prod(shape) + math.prod(other.shape),), RAGGED
        sums, squares = tuple(map(add, self.sums, other.sums)), self.squares + other.squares
        hashed = (self.hash + other.hash) % HASHES
        return Sketch(hashed, squares, sums, self.dtype, shape, layout, calls)

    def divided(self, divisor: float) -> "Sketch":
        sums = tuple(each / divisor for each in self.sums)
        return self._replace(squares=self.squares / divisor**2, sums=sums)


Table = dict[str, Sketch]
Pair = tuple[str, Sketch, Sketch]


def _table(name: str) -> Any:
    return property(lambda step: step.table(name))


@dataclass
class Step:
    """`tables` has `weights` and `state` from before the step, the `gradients` that were applied,
    and the weights as `updated`. It has `batch`, `outputs` and, on the first step, `modules`. Each
    of those three has a twin, such as `batch rows`, in which the order of the rows does not count.
    """

    number: int
    eps: float = 0.0
    """Of the coarsest arithmetic that the run has been seen to use."""
    ranks: int = 1
    backwards: int = 0
    loss: float | None = None
    loss_scale: float | None = None
    grad_norm: float | None = None
    """Before clipping."""
    skipped: bool = False
    compiled: bool = False
    ties: dict[str, str] = field(default_factory=dict)
    """For a parameter's further names, its first."""
    modes: dict[str, str] = field(default_factory=dict)
    """Of each dropout, and each norm with running statistics."""
    groups: list[tuple[dict[str, Any], list[str]]] = field(default_factory=list)
    """The optimizer's settings, each with the names of its parameters."""
    counts: dict[str, float] = field(default_factory=dict)
    """Its state that is a single number, such as `fc.weight.step`."""
    generators: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """A hash of each one's state, and whether a model drew from it."""
    tables: dict[str, Table] = field(default_factory=dict)
    replay: "Step | None" = None
    """The first step, run again in float32."""

    weights, state = _table("weights"), _table("state")
    gradients, updated = _table("gradients"), _table("updated")

    def applied_norm(self) -> float:
        """Return that of the gradients as the update gets them. `grad_norm` is before clipping."""
        return math.sqrt(sum(each.squares for each in self.gradients.values()))

    def table(self, name: str) -> Table:
        return self.tables.get(name, {})


def to_bytes(step: Step) -> bytes:
    numbers: list[tuple[float, ...]] = []

    def plain(each: Step) -> dict[str, Any]:
        numbers.extend((*s[:2], *s.sums) for table in each.tables.values() for s in table.values())
        tables = {key: {n: s[3:] for n, s in table.items()} for key, table in each.tables.items()}
        return vars(each) | {"tables": tables, "replay": each.replay and plain(each.replay)}

    text, file = json.dumps({"format": FORMAT, **plain(step)}), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("step.json", text, zipfile.ZIP_DEFLATED)
        archive.writestr("numbers", np.array(numbers, "<f8").tobytes())
    return file.getvalue()


def from_bytes(data: bytes, where: object) -> Step:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(each.file_size for each in archive.infolist()) > _MOST_BYTES:
            raise ValueError("it unpacks to far more than a step takes")
        fields = json.loads(archive.read("step.json"))
        if (number := fields.pop("format")) != FORMAT:
            raise DumpError(
                f"{where}: has format {number!r}, and this version of amp_guard reads {FORMAT}"
            )
        rows = np.frombuffer(archive.read("numbers"), "<f8").reshape(-1, _WIDTH).tolist()
    return _step(fields, iter(rows))


def _step(fields: dict[str, Any], rows: Iterator[list[float]]) -> Step:
    step = Step(**fields)
    step.tables = {
        key: {name: sketch_of(next(rows), *about) for name, about in table.items()}
        for key, table in fields["tables"].items()
    }
    step.replay = fields["replay"] and _step(fields["replay"], rows)
    return step


def sketch_of(row: list[float], dtype: str, shape: Any, layout: str, calls: int = 1) -> Sketch:
    return Sketch(int(row[0]) % HASHES, row[1], tuple(row[2:]), dtype, tuple(shape), layout, calls)
