"""Scans that wait for their verdict, and how the shards of a DTensor become one row."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from amp_guard.hooks.compat import is_dtensor
from amp_guard.measure import Scan, hidden, merge_stats
from amp_guard_kernels.rows import Kind, Rows

Gather = Callable[[Any], list[Any]]


class Shard(NamedTuple):
    ranks: tuple[int, ...]
    """Those that hold the whole."""
    counts: bool
    """False on every replica but the first."""


@dataclass(slots=True)
class Sample:
    """One scan of named tensors. It holds none of them."""

    label: Hashable
    """Tells this scan from the others of a step, and is the same on every rank."""
    names: Sequence[str]
    scan: Scan
    shards: dict[int, Shard] = field(default_factory=dict)
    obstacles: dict[int, str] = field(default_factory=dict)
    """Why the tensor at an index cannot be judged."""
    sizes: Sequence[int] | None = None
    """Element counts, appended as a last column to rows that have none."""
    _rows: Rows | None = None

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            rows = self.scan.rows
            if self.sizes is not None:
                rows = np.column_stack([rows, self.sizes])
            # Merging writes into the rows, and the scan may be the caller's.
            self._rows = rows.copy() if self.shards else rows
        return self._rows


def sample_of(
    label: Hashable,
    names: Sequence[str],
    tensors: Sequence[Any],
    scan: Scan,
    watched: Iterable[int] | None = None,
) -> Sample:
    sample = Sample(label, names, scan)
    sample.obstacles = {i: f"cannot read {reason}" for i, reason in scan.unchecked.items()}
    for index in range(len(tensors)) if watched is None else watched:
        tensor: Any = tensors[index]
        if type(tensor) is Tensor or not is_dtensor(tensor):
            continue
        if any(placement.is_partial() for placement in tensor.placements):
            sample.obstacles[index] = "its sum across ranks is still pending"
        elif (position := tensor.device_mesh.get_coordinate()) is not None:
            places = zip(tensor.placements, position, strict=True)
            replica = any(placement.is_replicate() and at for placement, at in places)
            sample.shards[index] = Shard(_ranks_of(tensor.device_mesh), not replica)
    return sample


@functools.lru_cache(maxsize=16)
def _ranks_of(mesh: Any) -> tuple[int, ...]:
    with hidden():
        return tuple(mesh.mesh.flatten().tolist())


def merge_shards(samples: Sequence[Sample], gather: Gather) -> None:
    """Replace each shard's row by that of its whole. Gathers once, and only if there is a shard."""
    seen: Counter[Hashable] = Counter()
    local = []
    for sample in samples:
        for index, shard in sample.shards.items():
            # A module may run several times in a step.
            tensor = (sample.label, sample.names[index], shard.ranks)
            seen[tensor] += 1
            local.append(((tensor, seen[tensor]), sample, index))
    if not local:
        return
    mine = {key: sample.rows[i].tolist() for key, sample, i in local if sample.shards[i].counts}
    parts = defaultdict(list)
    for rows in gather(mine):
        for key, row in rows.items():
            parts[key].append(row)
    for key, sample, index in local:
        if key in parts:
            moments = sample.scan.kind is Kind.STATS
            sample.rows[index] = merge_stats(parts[key]) if moments else np.sum(parts[key], axis=0)
