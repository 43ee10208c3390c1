"""The tensors of one scan, with what the kernels need to know of each."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from amp_guard_kernels.formats import CODES

_dtype = attrgetter("dtype")


class Batch(NamedTuple):
    tensors: Sequence[Tensor]
    addresses: list[int]
    numels: list[int]
    codes: list[int]
    contiguous: list[bool]
    # Where a backend may leave what it derives from the batch. The caller passes the same dict
    # only with batches that differ in nothing but their addresses, and on one thread at a time.
    kept: dict[object, Any] | None = None

    def select(self, indices: Sequence[int], kept: dict[object, Any] | None = None) -> "Batch":
        columns: Any = self[:-1]
        return Batch._make([*(list(map(column.__getitem__, indices)) for column in columns), kept])


def describe(tensors: Sequence[Tensor]) -> Batch:
    """Asks torch each question once, and column by column: the calls are most of a scan's cost."""
    return Batch(
        tensors,
        list(map(Tensor.data_ptr, tensors)),
        list(map(Tensor.numel, tensors)),
        list(map(CODES.__getitem__, map(_dtype, tensors))),
        list(map(Tensor.is_contiguous, tensors)),
    )
