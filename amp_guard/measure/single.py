"""The finite-or-not scan of one tensor, at the least cost for each call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from amp_guard.hooks.hiding import function_mode_active, no_torch_function, uncompiled
from amp_guard.measure import backends
from amp_guard.measure.launch import scan_peaks
from amp_guard.measure.plain import PLAIN_TYPES, WIDEST_ELEMENT
from amp_guard_kernels.formats import CODES, FLOAT_CODES

# From this size on, a table costs nothing that shows, and threads may help.
_LARGE = 1 << 21

_kernel: Callable[[int, int, int], float] | None = None


@uncompiled
def peak(tensor: Tensor) -> float:
    """NaN if the tensor holds one, else its largest magnitude, which may be inf. Waits for a GPU.

    It is 0 for an empty, integer, bool or unreadable tensor.
    """
    quick = quick_peak(tensor)
    return scan_peaks([tensor]).peak if quick is None else quick


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(peak(tensor))


def quick_peak(tensor: Tensor) -> float | None:
    """`peak` if the tensor needs no unwrapping or read-back; otherwise None."""
    if type(tensor) not in PLAIN_TYPES:
        return None
    if function_mode_active():
        with no_torch_function():
            return quick_peak(tensor)
    try:
        address = tensor.data_ptr()
        if address <= tensor.storage_offset() * WIDEST_ELEMENT:
            return None
    except RuntimeError:
        return None
    code = FLOAT_CODES.get(tensor.dtype)
    if code is None:
        return 0.0 if tensor.dtype in CODES else None
    if backends.deferring_on_cpu or not tensor.is_cpu or not tensor.is_contiguous():
        return None
    numel = tensor.numel()
    if numel >= _LARGE and torch.get_num_threads() > 1:
        return scan_peaks([tensor]).peak
    kernel = _kernel or _load_kernel()
    return kernel(address, numel, code) if kernel else None


def _load_kernel() -> Callable[[int, int, int], float] | None:
    global _kernel
    if kernels := backends.kernels_for("cpu"):
        try:
            _kernel = kernels.load_peak()
        except Exception as error:
            backends.give_up("cpu", error)
    return _kernel
