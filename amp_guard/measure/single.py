"""The finite-or-not scan of one tensor, at the least cost for each call."""

from torch import Tensor

from amp_guard.measure import backends
from amp_guard.measure.hiding import function_mode_active, no_torch_function
from amp_guard.measure.launch import scan_peaks
from amp_guard.measure.unwrap import is_plain
from amp_guard_kernels.formats import CODES, FLOAT_CODES


def peak(tensor: Tensor) -> float:
    """NaN if the tensor holds one, else its largest magnitude, which may be inf. Waits for a GPU.

    It is 0 for an empty, integer, bool or unreadable tensor.
    """
    if function_mode_active():
        with no_torch_function():
            return peak(tensor)
    quick = quick_peak(tensor)
    return float(scan_peaks([tensor]).peaks[0]) if quick is None else quick


def quick_peak(tensor: Tensor) -> float | None:
    """`peak` if the tensor needs no table, unwrapping or read-back; otherwise None."""
    if not is_plain(tensor):
        return None
    code = FLOAT_CODES.get(tensor.dtype)
    if code is None:
        return 0.0 if tensor.dtype in CODES else None
    kernels = backends.loaded.get("cpu")
    if kernels is None or backends.deferring_on_cpu or not tensor.is_cpu:
        return None
    try:
        return kernels.peak(tensor, code)
    except Exception as error:
        backends.give_up("cpu", error)
        return None
