"""Scans of a list that comes back on every step, without building its table again."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor

from amp_guard.hooks.hiding import no_torch_function, uncompiled
from amp_guard.measure import backends
from amp_guard.measure.launch import NORMS, PEAKS, assign, by_device, scan_parts
from amp_guard.measure.plain import have_memory, of_plain_type, plain_batch
from amp_guard.measure.result import Scan, Segment
from amp_guard_kernels.batch import Batch
from amp_guard_kernels.rows import Job

_dtype, _device, _is_cpu = attrgetter("dtype"), attrgetter("device"), attrgetter("is_cpu")


class ScanPlan:
    """`scan_peaks` and `scan_norms` of any list, at less cost while it stays alike.

    A plan holds none of the tensors. Every call asks each one for all that its table entry depends
    on, so no entry is ever stale.
    """

    __slots__ = ("_description",)

    def __init__(self) -> None:
        self._description: _Description | None = None

    def peaks(self, tensors: list[Tensor]) -> Scan:
        return self._scan(PEAKS, tensors)

    def norms(self, tensors: list[Tensor]) -> Scan:
        return self._scan(NORMS, tensors)

    def __reduce__(self) -> tuple[type["ScanPlan"], tuple[()]]:
        return ScanPlan, ()

    @uncompiled
    def _scan(self, job: Job, tensors: list[Tensor]) -> Scan:
        with no_torch_function():
            if plain := of_plain_type(tensors):
                # Taken out while in use, so that a call on another thread makes its own.
                known, self._description = self._description, None
                if known is None or not known.follow(plain):
                    batch = plain_batch(plain, signed=False)
                    known = None if batch is None else _Description(batch)
                if known is not None:
                    scan = Scan(job.kind, len(plain), known.run(job, plain), {})
                    self._description = known
                    return scan
        return scan_parts(job, tensors)


class _Description:
    """A batch without its tensors, and what the backends have derived from it."""

    def __init__(self, batch: Batch) -> None:
        tensors, self._addresses, self._numels, self._codes, self._contiguous, _ = batch
        self._dtypes = list(map(_dtype, tensors))
        self._irregular = [index for index, dense in enumerate(self._contiguous) if not dense]
        self._layouts = self._layouts_of(list(tensors))
        self._groups: list[tuple[list[int], dict[object, Any]]] = [
            (members, {}) for members in by_device(tensors)
        ]
        # The cheapest question whose answer changes with any tensor's device.
        self._place: Callable[[Tensor], object] = _device
        if len(self._groups) == 1 and tensors[0].is_cpu:
            self._place = _is_cpu
        elif len(self._groups) == 1 and tensors[0].is_cuda:
            self._place = Tensor.get_device
        self._places = list(map(self._place, tensors))

    def follow(self, tensors: list[Tensor]) -> bool:
        """Take the tensors' present addresses. False if anything else about them has changed."""
        try:
            addresses = list(map(Tensor.data_ptr, tensors))
            if (
                list(map(Tensor.numel, tensors)) != self._numels
                or list(map(_dtype, tensors)) != self._dtypes
                or list(map(self._place, tensors)) != self._places
                or list(map(Tensor.is_contiguous, tensors)) != self._contiguous
                or (self._irregular and self._layouts_of(tensors) != self._layouts)
            ):
                return False
        except RuntimeError:  # one has no storage, or no strides
            return False
        if addresses != self._addresses:
            if not have_memory(tensors, addresses, self._numels):
                return False
            self._addresses = addresses
        return True

    def run(self, job: Job, tensors: list[Tensor]) -> list[Segment]:
        groups = self._groups
        batch = Batch(
            tensors, self._addresses, self._numels, self._codes, self._contiguous, groups[0][1]
        )
        if len(groups) == 1:
            return [backends.run(job, batch)]
        return [assign(backends.run(job, batch.select(own, kept)), own) for own, kept in groups]

    def _layouts_of(self, tensors: list[Tensor]) -> tuple[list[object], list[object]]:
        irregular = list(map(tensors.__getitem__, self._irregular))
        return list(map(Tensor.size, irregular)), list(map(Tensor.stride, irregular))
