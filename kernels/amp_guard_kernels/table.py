"""Describes many tensors in one list of integers, so that one launch can scan them all.

For n tensors the list holds a header, then columns of n words, then the layouts of the tensors
that have gaps. Large tensors are cut into pieces, each of which gets a row of its own. The cuts
never depend on the number of threads. The offsets here are repeated in `cuda/scan.cu`.
"""

from array import array
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from amp_guard_kernels.batch import Batch
from amp_guard_kernels.formats import INTEGERS
from amp_guard_kernels.rows import MAGNITUDES, Kind, Pieces

# The header. CURSOR starts at zero, and CPU threads advance it to claim pieces.
CURSOR, COUNT, HEADER = range(3)
# The columns. PIECES_END counts the pieces of this tensor and all before it.
NUMEL, PIECES_END, CURRENT = range(3)
# Three columns from CURRENT describe the memory; in a comparison, three more from PREVIOUS.
# LAYOUT is 0 for dense memory, else the index of [ndim, size, stride, size, stride, ...], with
# the innermost dimension first and strides in elements.
ADDRESS, FORMAT, LAYOUT = range(3)
PREVIOUS = CURRENT + 3
# A piece starts at a multiple of this many elements, to keep the tensor's alignment.
PIECE_ALIGNMENT = 1024


class Cuts(NamedTuple):
    """Pieces hold up to `size` elements, or more where there would be over `most` of them."""

    size: int
    most: int
    shared: bool = False  # whether `most` is for the whole batch, and not for each tensor


class Table:
    __slots__ = ("_addresses", "_pieces", "elements", "pieces_end", "uploads", "words")

    def __init__(
        self, words: list[int], addresses: list[int], elements: int, pieces_end: list[int]
    ) -> None:
        self.words = array("q", words)
        self.elements = elements
        self.pieces_end = pieces_end
        self.uploads: dict[int, Tensor] = {}  # copies of `words` on a device, by stream
        self._addresses = addresses
        self._pieces: Pieces | None = None

    def point_at(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            start = HEADER + (CURRENT + ADDRESS) * len(addresses)
            self.uploads.clear()
            self.words[start : start + len(addresses)] = array("q", addresses)
            self._addresses = addresses

    def pieces(self) -> Pieces | None:
        """None if each tensor is one piece."""
        if self._pieces is None and self.pieces_end[-1] > len(self.pieces_end):
            bounds = np.array([0, *self.pieces_end], np.int64)
            owners = np.arange(len(self.pieces_end)).repeat(bounds[1:] - bounds[:-1])
            self._pieces = Pieces(bounds[:-1], owners)
        return self._pieces


def table_for(kind: Kind, batch: Batch, previous: Batch | None, cuts: Cuts) -> Table:
    """The table that the batch has kept, with its present addresses, or else a new one."""
    if batch.kept is None or previous is not None:
        return _build(kind, batch, previous, cuts)
    table: Table | None = batch.kept.get((kind, cuts))
    if table is None:
        table = batch.kept[kind, cuts] = _build(kind, batch, None, cuts)
    table.point_at(batch.addresses)
    return table


def _build(kind: Kind, batch: Batch, previous: Batch | None, cuts: Cuts) -> Table:
    numels, count = batch.numels, len(batch.numels)
    if kind in MAGNITUDES and not INTEGERS.isdisjoint(batch.codes):
        numels = [0 if code in INTEGERS else n for n, code in zip(numels, batch.codes, strict=True)]
    elements = sum(numels)
    piece_size = max(cuts.size, -(-elements // cuts.most)) if cuts.shared else cuts.size
    if max(numels) <= piece_size:
        ends = list(range(1, count + 1))
    else:
        pieces = [1 if n <= piece_size else min(-(-n // piece_size), cuts.most) for n in numels]
        ends = list(accumulate(pieces))
    words = [0, count, *numels, *ends]
    sides = (batch,) if previous is None else (batch, previous)
    with_gaps: set[int] = set()
    for side in sides:
        words += side.addresses
        words += side.codes
        words += [0] * count
        if not all(side.contiguous):
            with_gaps.update(index for index, dense in enumerate(side.contiguous) if not dense)
    for index in with_gaps:
        layouts = _layouts([side.tensors[index] for side in sides])
        for column, layout in zip((CURRENT, PREVIOUS), layouts, strict=False):
            if layout:
                words[HEADER + (column + LAYOUT) * count + index] = len(words)
                words += layout
    return Table(words, batch.addresses, elements, ends)


def _layouts(sides: list[Tensor]) -> list[list[int]]:
    """Walk tensors of one shape in the first one's memory order, in as few dimensions as can be."""
    shape, leading = sides[0].shape, sides[0].stride()
    order = sorted((dim for dim, size in enumerate(shape) if size > 1), key=leading.__getitem__)
    layouts = []
    for side in sides:
        strides = side.stride()
        dims: list[int] = []
        for dim in order:
            if dims and dims[-2] * dims[-1] == strides[dim]:
                dims[-2] *= shape[dim]
            else:
                dims += shape[dim], strides[dim]
        dense = not dims or dims[1:] == [1]
        layouts.append([] if dense else [len(dims) // 2, *dims])
    return layouts
