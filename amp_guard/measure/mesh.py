"""Statistics of whole DTensors, from the rows of their shards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from amp_guard.hooks.compat import is_dtensor
from amp_guard.hooks.hiding import hidden
from amp_guard_kernels.rows import Kind, Rows, merge


def without_partial(tensor: Any) -> Any:
    """The tensor with any pending reduction done: the addends' statistics are not the sum's."""
    if not is_dtensor(tensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.detach().redistribute(placements=placements)


def merge_across_ranks(kind: Kind, tensors: Sequence[Any], rows: Rows) -> Rows:
    """Replace each DTensor's local row by that of the whole. Every rank of its mesh must call."""
    by_mesh = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is not None:
            by_mesh[tensor.device_mesh].append(index)
    for mesh, indices in by_mesh.items():
        local = rows[indices]
        for row, index in zip(local, indices, strict=True):
            places = zip(tensors[index].placements, mesh.get_coordinate(), strict=True)
            if any(placement.is_replicate() and position for placement, position in places):
                row[:] = 0  # only the first replica counts
        gathered = _gather(mesh, local)
        owners = np.arange(len(gathered)) % len(indices)
        rows[indices] = merge(kind, gathered, owners, len(indices))
    return rows


def _gather(mesh: Any, local: Rows) -> Rows:
    # Gathered and not reduced: MAX drops a NaN, and moments do not add.
    with hidden():
        rows = torch.from_numpy(local).to(mesh.device_type)
        for dim in range(mesh.ndim):
            shards = [torch.empty_like(rows) for _ in range(mesh.size(dim))]
            dist.all_gather(shards, rows, group=mesh.get_group(dim))
            rows = torch.cat(shards)
        return rows.cpu().numpy()
