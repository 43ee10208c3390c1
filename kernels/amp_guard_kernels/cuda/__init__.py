"""The scans on a CUDA device: `scan.cu`, compiled by NVRTC and launched through CuPy."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_guard_kernels.batch import Batch
from amp_guard_kernels.cuda.launch import OPTIONS, SOURCE, THREADS, queue_scan
from amp_guard_kernels.rows import Job, Pieces


def scan(job: Job, batch: Batch, previous: Batch | None = None) -> tuple[Tensor, Pieces | None]:
    """Queue the scan on torch's current stream of the tensors' device. Does not wait for it."""
    import cupy

    index = batch.tensors[0].get_device()
    with torch.cuda.device(index):
        # CuPy links its own copy of the CUDA runtime, and this thread may be new to it.
        cupy.cuda.runtime.setDevice(index)
        address = torch.cuda.current_stream(index).cuda_stream
        stream = _borrow(address)

        def launch(name: str, blocks: int, argument: np.ndarray) -> None:
            _kernel(name)((blocks,), (THREADS,), (argument,), stream=stream)

        return queue_scan(job, batch, previous, launch, address)


@functools.cache
def _kernel(name: str) -> Any:
    """CuPy compiles the source once for each device, at the first call, and caches it on disk."""
    import cupy

    return cupy.RawKernel(SOURCE.read_text(encoding="utf-8"), name, options=OPTIONS)


class _Handle:
    """A stream's address in the CUDA stream protocol, which older releases of torch lack."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


@functools.lru_cache(maxsize=256)
def _borrow(address: int) -> Any:
    """torch's stream as CuPy's. CuPy would otherwise launch on a current stream of its own."""
    import cupy

    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Handle(address))
    return cupy.cuda.ExternalStream(address)
