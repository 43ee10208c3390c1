"""Counts the values within a watch's bounds, as they will be once the loss scale is removed."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from amp_guard.hooks.compat import local
from amp_guard.measure import Scan, hidden, scan_range
from amp_guard_kernels.rows import MAX

_COPY_ELEMENTS = 1 << 24


def scan_unscaled_range(
    tensors: Sequence[Tensor], low: float, high: float, scale: Tensor | None, known: Scan | None
) -> Iterator[tuple[slice, Scan]]:
    """Scans of consecutive parts of `tensors`. `known` is the statistics scan of `scale`."""
    if scale is None or known is None:
        yield slice(None), scan_range(tensors, low, high)
    elif known.ready:
        factor = float(known.rows[0, MAX])
        yield slice(None), scan_range(tensors, low * factor, high * factor)
    else:
        # Scaling the bounds would mean waiting for the device. Unscale a few copies at a time.
        start, copies, size = 0, [], 0
        for stop, tensor in enumerate(tensors, 1):
            copies.append(_unscaled(tensor, scale))
            size += tensor.numel()
            if size >= _COPY_ELEMENTS or stop == len(tensors):
                yield slice(start, stop), scan_range(copies, low, high)
                start, copies, size = stop, [], 0


def _unscaled(tensor: Tensor, scale: Tensor) -> Tensor:
    with hidden():
        tensor = local(tensor)
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        return wide / scale.to(tensor.device, non_blocking=not tensor.is_cpu)
