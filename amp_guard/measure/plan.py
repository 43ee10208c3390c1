"""Scans of a list that comes back on every step, without building its table again."""

import functools
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from amp_guard.hooks.compat import PLAIN_TYPES
from amp_guard.hooks.hiding import no_torch_function, uncompiled
from amp_guard.measure import backends
from amp_guard.measure.launch import NORMS, PEAKS, assign, by_device, scan_parts
from amp_guard.measure.plain import have_memory, of_plain_type, plain_batch
from amp_guard.measure.result import HostScan, Scan, Segment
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

    def __reduce__(self) -> tuple[type["ScanPlan"], tuple[()]]:
        return ScanPlan, ()

    @uncompiled
    def peaks(self, tensors: list[Tensor], job: Job = PEAKS) -> Scan:
        with no_torch_function():
            is_plain = PLAIN_TYPES.issuperset(map(type, tensors))
            if plain := tensors if is_plain else of_plain_type(tensors):
                # Taken out while in use, so that a call on another thread makes its own.
                known, self._description = self._description, None
                scan = None if known is None else known.scan(job, plain)
                if scan is None and (batch := plain_batch(plain, signed=False)) is not None:
                    known = _Description(batch)
                    scan = known.scan(job, plain)
                if scan is not None:
                    self._description = known
                    return scan
        return scan_parts(job, tensors)

    def norms(self, tensors: list[Tensor]) -> Scan:
        return self.peaks(tensors, NORMS)


@functools.lru_cache(maxsize=64)
def scan_plan(purpose: Hashable, first: int = 0) -> ScanPlan:
    """Return the plan for lists whose first tensor has this id. A wrong one is only built again."""
    return ScanPlan()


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
        self._again: tuple[Job | None, object, Any] = None, None, None
        """The last job, and the CPU kernels' short way to do it again."""

    def scan(self, job: Job, tensors: list[Tensor]) -> Scan | None:
        """At the tensors' present addresses. None if anything else about them has changed."""
        try:
            addresses = list(map(Tensor.data_ptr, tensors))
            moved = addresses != self._addresses
            if (
                list(map(Tensor.numel, tensors)) != self._numels
                or list(map(_dtype, tensors)) != self._dtypes
                or list(map(Tensor.is_contiguous, tensors)) != self._contiguous
                or (self._irregular and self._layouts_of(tensors) != self._layouts)
                # The CPU and CUDA devices share one address space, so only a move changes device.
                or (
                    (moved or self._place is _device)
                    and list(map(self._place, tensors)) != self._places
                )
                or (moved and not have_memory(tensors, addresses, self._numels))
            ):
                return None
        except RuntimeError:  # one has no storage, or no strides
            return None
        if moved:
            self._addresses = addresses
        again = self._again
        if (
            again[0] is job
            and again[1] is backends.loaded.get("cpu")
            and not backends.deferring_on_cpu
        ):
            return HostScan(job.kind, len(tensors), again[2].run(addresses if moved else None))
        return Scan(job.kind, len(tensors), self._run(job, tensors), {})

    def _run(self, job: Job, tensors: list[Tensor]) -> list[Segment]:
        groups, self._again = self._groups, (None, None, None)
        batch = Batch(
            tensors, self._addresses, self._numels, self._codes, self._contiguous, groups[0][1]
        )
        if len(groups) > 1:
            return [assign(backends.run(job, batch.select(own, kept)), own) for own, kept in groups]
        segment = backends.run(job, batch)
        kernels = backends.loaded.get("cpu") if type(segment.rows) is np.ndarray else None
        if rescan := hasattr(kernels, "Rescan") and kernels.Rescan.of(job.kind, batch):  # type: ignore[union-attr]
            self._again = job, kernels, rescan
        return [segment]

    def _layouts_of(self, tensors: list[Tensor]) -> tuple[list[object], list[object]]:
        irregular = list(map(tensors.__getitem__, self._irregular))
        return list(map(Tensor.size, irregular)), list(map(Tensor.stride, irregular))
