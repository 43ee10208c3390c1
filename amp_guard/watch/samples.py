"""Scans that wait for their verdict, and how the shards of a DTensor become one row."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from amp_guard.hooks.compat import is_dtensor
from amp_guard.measure import Scan, hidden, merge_stats
from amp_guard_kernels.rows import Kind, Rows

Gather = Callable[[Any], list[Any]]


class Sample:
    """One scan of named tensors. It holds none of them.

    `label` tells it from the other scans of a step, and is the same on every rank.
    """

    def __init__(self, label: Hashable, names: Sequence[str], scan: Scan) -> None:
        self.label, self.names, self.scan = label, names, scan
        self.obstacles = {index: f"cannot read {why}" for index, why in scan.unchecked.items()}
        """Why the tensor at an index cannot be judged."""
        self.shards: dict[int, tuple[tuple[int, ...], bool]] = {}
        """The ranks that hold the whole, and whether this is any replica but the first."""
        self.sizes: Sequence[int] | None = None
        """Element counts, appended as a last column to rows that have none."""

    def find_shards(self, tensors: Sequence[Any], watched: Iterable[int] | None = None) -> None:
        for index in range(len(tensors)) if watched is None else watched:
            tensor: Any = tensors[index]
            if type(tensor) is Tensor or not is_dtensor(tensor):
                continue
            if any(placement.is_partial() for placement in tensor.placements):
                self.obstacles[index] = "its sum across ranks is still pending"
            elif (position := tensor.device_mesh.get_coordinate()) is not None:
                places = zip(tensor.placements, position, strict=True)
                is_replica = any(placement.is_replicate() and at for placement, at in places)
                self.shards[index] = _ranks_of(tensor.device_mesh), is_replica

    @functools.cached_property
    def rows(self) -> Rows:
        if self.sizes is not None:
            return np.column_stack([self.scan.rows, self.sizes])
        # Merging writes into the rows, and the scan may be the caller's.
        return self.scan.rows.copy() if self.shards else self.scan.rows


@functools.lru_cache(maxsize=16)
def _ranks_of(mesh: Any) -> tuple[int, ...]:
    with hidden():
        return tuple(mesh.mesh.flatten().tolist())


def merge_shards(samples: Sequence[Sample], gather: Gather) -> None:
    """Replace each shard's row by that of its whole. Gathers once, and only if there is a shard."""
    seen: Counter[Hashable] = Counter()
    local, mine = [], {}
    for sample in samples:
        for index, (ranks, is_replica) in sample.shards.items():
            # A module may run several times in a step.
            tensor = sample.label, sample.names[index], ranks
            seen[tensor] += 1
            local.append((key := (tensor, seen[tensor]), sample, index))
            if not is_replica:
                mine[key] = sample.rows[index].tolist()
    if not local:
        return
    parts = defaultdict(list)
    for rows in gather(mine):
        for key, row in rows.items():
            parts[key].append(row)
    for key, sample, index in local:
        if key in parts:
            moments = sample.scan.kind is Kind.STATS
            sample.rows[index] = merge_stats(parts[key]) if moments else np.sum(parts[key], axis=0)
