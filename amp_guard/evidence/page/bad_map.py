"""Where in a tensor its NaNs and infinities lie."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_ROWS, MOST_COLUMNS = 32, 64
_MOST_INDICES_NAMED = 4
_MOST_DIMENSIONS = 16


@dataclass(frozen=True)
class CellRun:
    """Neighbouring cells of a row that hold the same kind of bad value."""

    row: int
    column: int
    length: int
    kind: str


@dataclass(frozen=True)
class BadMap:
    """The last dimension runs across, and all the others run down."""

    rows: int
    columns: int
    runs: list[CellRun]
    first: list[int]
    """The index of the first bad value."""
    extents: list[str]
    """For each dimension longer than 1, which of its indices hold a bad value."""


def bad_map(tensor: Tensor) -> BadMap | None:
    """Return the map, or None for a tensor that is finite, sparse or a single value."""
    if tensor.layout is not torch.strided or tensor.numel() < 2 or tensor.dim() > _MOST_DIMENSIONS:
        return None
    if tensor.itemsize == 1:  # float8 has no isinf
        tensor = tensor.bfloat16()
    nan, inf = tensor.isnan().numpy(), tensor.isinf().numpy()
    bad = nan | inf
    if not bad.any():
        return None
    # A cell with both shows the infinity, which is usually the earlier and the rarer.
    cells = np.where(_pool(inf), "inf", np.where(_pool(nan), "nan", ""))
    runs = []
    for row, kinds in enumerate(cells.tolist()):
        column = 0
        for kind, group in itertools.groupby(kinds):
            length = len(list(group))
            if kind:
                runs.append(CellRun(row, column, length, kind))
            column += length
    first = [int(index) for index in np.unravel_index(bad.argmax(), bad.shape)]
    extents = [_extent(bad, dim) for dim, size in enumerate(bad.shape) if size > 1]
    return BadMap(cells.shape[0], cells.shape[1], runs, first, extents)


def _pool(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A cell is set if any of its elements is, so that one bad value in millions still shows."""
    mask = mask.reshape(-1, mask.shape[-1])
    for axis, most in (1, MOST_COLUMNS), (0, MOST_ROWS):
        size = mask.shape[axis]
        cells = min(size, most)
        mask = np.logical_or.reduceat(mask, np.arange(cells) * size // cells, axis=axis)
    return mask


def _extent(bad: NDArray[np.bool_], dim: int) -> str:
    others = tuple(other for other in range(bad.ndim) if other != dim)
    indices, size = np.flatnonzero(bad.any(axis=others)), bad.shape[dim]
    if len(indices) == size:
        return f"dim {dim}: all {size:,}"
    if len(indices) <= _MOST_INDICES_NAMED:
        return f"dim {dim}: only at {', '.join(map(str, indices))}"
    return f"dim {dim}: {len(indices):,} of {size:,}"
