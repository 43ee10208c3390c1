"""The tensors of one scan, with what the kernels need to know of each."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from amp_guard_kernels.formats import CODES

_dtype = attrgetter("dtype")


class Batch(NamedTuple):
    tensors: Sequence[Tensor]
    addresses: list[int]
    numels: list[int]
    codes: list[int]
    contiguous: list[bool]

    def select(self, indices: Sequence[int]) -> "Batch":
        return Batch._make(list(map(column.__getitem__, indices)) for column in self)


def describe(tensors: Sequence[Tensor]) -> Batch:
    """Asks torch each question once, and column by column: the calls are most of a scan's cost."""
    return Batch(
        tensors,
        list(map(Tensor.data_ptr, tensors)),
        list(map(Tensor.numel, tensors)),
        list(map(CODES.__getitem__, map(_dtype, tensors))),
        list(map(Tensor.is_contiguous, tensors)),
    )
