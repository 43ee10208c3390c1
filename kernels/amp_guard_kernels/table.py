"""Describes many tensors in one list of integers, so that one launch can scan them all.

For n tensors the list holds a header, then columns of n words, then the layouts of the tensors
that have gaps. Large tensors are cut into pieces, each of which gets a row of its own. The cuts
depend on nothing but the tensor, so its result is the same in any batch and on any number of
threads. The offsets here are repeated in `cuda/scan.cu`.
"""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from amp_guard_kernels.batch import Batch
from amp_guard_kernels.formats import INTEGERS
from amp_guard_kernels.rows import Kind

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


class Table(NamedTuple):
    words: list[int]
    numels: list[int]
    pieces_end: list[int]


def build(
    kind: Kind, batch: Batch, previous: Batch | None, piece_size: int, max_pieces: int
) -> Table:
    """Pieces hold up to `piece_size` elements, or more if a tensor would have too many."""
    numels, count = batch.numels, len(batch.numels)
    if kind is Kind.PEAK and not INTEGERS.isdisjoint(batch.codes):
        numels = [0 if code in INTEGERS else n for n, code in zip(numels, batch.codes, strict=True)]
    if max(numels) <= piece_size:
        ends = list(range(1, count + 1))
    else:
        pieces = [1 if n <= piece_size else min(-(-n // piece_size), max_pieces) for n in numels]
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
    return Table(words, numels, ends)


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
