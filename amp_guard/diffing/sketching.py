"""Turns tensors into sketches. The scans are queued at once, and read with the step's others."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.diffing.steps import BATCH, SHARD, WHOLE, Table, sketch_of
from amp_guard.hooks import compat
from amp_guard.hooks.tensor_parts import Unreadable, aligned_parts_of
from amp_guard.measure import Scan
from amp_guard.measure.ranks import own_rank
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.names import dtype_name

_About = tuple[str, str, tuple[int, ...], str]
"""A tensor's name, dtype, shape and layout."""
_MOST_TENSORS = 16
"""Of a call's arguments, and of its results."""
_BETWEEN_RANKS = 2**36
"""Indices, so that each rank's tensors have their own."""


class Scans:
    """Owns queued scans, each of which belongs in one of a step's tables."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, list[_About], Scan]] = []

    def __iter__(self) -> Iterator[Scan]:
        return (scan for _, _, scan in self.parts)

    def add(self, table: str, tensors: Mapping[str, Tensor]) -> None:
        by_offset: dict[int, list[tuple[_About, Tensor]]] = defaultdict(list)
        with measure.hidden():
            for name, tensor in tensors.items():
                if (place := _place(tensor)) is not None and (values := _dense(tensor)) is not None:
                    about = name, dtype_name(tensor.dtype), tuple(tensor.shape), place[0]
                    by_offset[place[1]].append((about, values))
            for offset, group in by_offset.items():
                scan = measure.scan_sketches([values for _, values in group], offset=offset)
                self.parts.append((table, [about for about, _ in group], scan))

    def tables(self, loss_scale: float) -> dict[str, Table]:
        """Call once the scans have been read. The gradients are divided by `loss_scale`."""
        tables: dict[str, Table] = {}
        for key, abouts, scan in self.parts:
            table = tables.setdefault(key, {})
            for (name, *about), row in zip(abouts, scan.rows.tolist(), strict=True):
                sketch = sketch_of(row, *about)  # type: ignore[arg-type]
                table[name] = table[name].joined(sketch) if name in table else sketch
        gradients = tables.get("gradients", {}).items()
        return tables | {"gradients": {name: each.divided(loss_scale) for name, each in gradients}}


class CallScans(Scans):
    """Those of one call of a model. `sizes` counts the values that the step's calls have shown."""

    def __init__(self, model: str, sizes: Counter[tuple[str, str]]) -> None:
        super().__init__()
        self.eps = 0.0
        self._model, self._sizes, self._calls = model, sizes, Counter[str]()

    def add_arguments(self, arguments: Mapping[str, Any], made: set[int]) -> None:
        """`made` has the ids of the tensors that come from a model."""
        for name, tensor in _by_name(arguments)[:_MOST_TENSORS]:
            if id(tensor) not in made:
                self._add("batch", f"{self._model}.{name}".removeprefix("."), tensor)

    def add_result(self, result: Any) -> None:
        for name, tensor in _by_name({"output": result})[:_MOST_TENSORS]:
            self._add_output("outputs", f"{self._model}.{name}".removeprefix("."), tensor)

    def add_module(self, name: str, result: Any) -> None:
        self._calls[name] += 1
        name += f" (call {self._calls[name]})" if self._calls[name] > 1 else ""
        for tensor in tensors_in(result)[:1]:
            self._add_output("modules", name, tensor)

    def _add_output(self, table: str, name: str, tensor: Tensor) -> None:
        self.eps = max(self.eps, eps_of(tensor.dtype))
        # Rounding may flip an index, and a single number, such as a loss, has no rows to join.
        if tensor.is_floating_point() and tensor.dim():
            self._add(table, name, tensor)

    def _add(self, table: str, name: str, tensor: Tensor) -> None:
        """Add the tensor after the values of the step's earlier calls, and also row by row."""
        with measure.hidden():
            if (values := _dense(tensor)) is None:
                return
            about = name, dtype_name(tensor.dtype), tuple(values.shape) or (1,), BATCH
            offset = own_rank() * _BETWEEN_RANKS + self._sizes[table, name]
            in_order = measure.scan_sketches([values], offset=offset)
            by_row = measure.scan_sketches([values], period=math.prod(values.shape[1:]))
            self.parts += (table, [about], in_order), (f"{table} rows", [about], by_row)
            self._sizes[table, name] += values.numel()


def eps_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point and dtype.itemsize > 1 else 0.0


def _by_name(values: Mapping[Any, Any]) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []
    for key, value in values.items():
        # A key that is no identifier may be data, such as a file's name.
        if isinstance(value, Mapping) and all(str(each).isidentifier() for each in value):
            found += [(f"{key}.{name}", tensor) for name, tensor in _by_name(value)]
        else:
            found += [(f"{key}[{n}]" if n else key, t) for n, t in enumerate(tensors_in(value))]
    return found


def _dense(tensor: Tensor) -> Tensor | None:
    """Return this rank's values in the order of their indices, if they are one readable tensor."""
    with contextlib.suppress(Unreadable):
        if not tensor.is_nested and len(parts := aligned_parts_of(tensor)) == 1:
            return parts[0].contiguous()
    return None


def _place(tensor: Any) -> tuple[str, int] | None:
    """Return the layout and offset of this rank's values, or None if a lower rank has the same."""
    if not compat.is_dtensor(tensor):
        return WHOLE, 0
    mesh = tensor.device_mesh
    axes = list(zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True))
    if not (cuts := [axis for axis in axes if not axis[0].is_replicate()]):
        return WHOLE, 0
    if any(index for placement, index, _ in axes if placement.is_replicate()):
        return None
    placement, index, size = cuts[0]
    if len(cuts) == 1 and type(placement).__name__ == "Shard" and placement.dim == 0:
        return SHARD, index * -(-tensor.shape[0] // size) * math.prod(tensor.shape[1:])
    return str(axes[0][2:]) + str(tensor.placements), own_rank() * _BETWEEN_RANKS
