"""Treats CPU tensors as a GPU's, and counts what their scans would cost there."""

import contextlib
import types
from unittest import mock

from torch.utils._python_dispatch import _disable_current_modes

from amp_guard import measure
from amp_guard.hooks import hiding
from amp_guard.measure import backends
from amp_guard_kernels import reference
from amp_guard_kernels.cuda.launch import queue_scan
from amp_guard_kernels.formats import DTYPES, INTEGERS
from amp_guard_kernels.rows import MAGNITUDES, Kind
from tests.kernels import shim
from tests.measure.modes import OpLog


class Counters:
    """Live totals since the context was entered, or since `reset`."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.kernels, self.ops = [], []  # names, for a failing test to show
        self.bytes_read = 0
        self._transfers = measure.read_back_count()

    @property
    def launches(self):
        return len(self.kernels)

    @property
    def calls(self):
        """The aten ops that were dispatched under `hidden`, where the guard runs its own."""
        return len(self.ops)

    @property
    def waits(self):
        return measure.read_back_count() - self._transfers


@contextlib.contextmanager
def cuda_host_code():
    """Scans go through `cuda/launch.py` and run `scan.cu` in the shim."""
    shim.library()
    counters = Counters()

    def launch(name, blocks, argument):
        counters.kernels.append(name)
        shim.launch(name, blocks, argument)

    def scan(job, batch, previous=None):
        counters.bytes_read += _bytes(job, batch, previous)
        return queue_scan(job, batch, previous, launch)

    with _deferred_to(scan, counters):
        yield counters


@contextlib.contextmanager
def without_cupy():
    """Scans go through plain torch. `bytes_read` counts a norm scan's two passes.

    For kinds other than peaks and norms it counts one pass, which is far less than they move.
    """
    counters = Counters()

    def scan(job, batch, previous=None):
        counters.bytes_read += _bytes(job, batch, previous) * (2 if job.kind is Kind.NORM else 1)
        return reference.scan(job, batch, previous)

    with _deferred_to(scan, counters):
        yield counters


def _bytes(job, *batches):
    return sum(
        numel * DTYPES[code].itemsize
        for batch in filter(None, batches)
        for numel, code in zip(batch.numels, batch.codes, strict=True)
        if not (job.kind in MAGNITUDES and code in INTEGERS)
    )


@contextlib.contextmanager
def _deferred_to(scan, counters):
    @contextlib.contextmanager
    def only_the_count_sees():
        log = OpLog()
        log.ops = counters.ops
        with _disable_current_modes(), log:
            yield

    backend = types.SimpleNamespace(scan=scan)
    with (
        mock.patch.object(backends, "loaded", {"cpu": backend}),
        mock.patch.multiple(
            hiding, _dispatch_depth=lambda: 1, _disable_current_modes=only_the_count_sees
        ),
        measure.defer_on_cpu(),
    ):
        yield
        assert backends.loaded["cpu"] is backend, "a scan failed, and plain torch took over"
