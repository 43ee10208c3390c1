"""Picks the kernels for a device, and falls back to plain torch where they cannot run."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from amp_guard.hooks.hiding import hidden, no_torch_function
from amp_guard.measure.result import Segment, current_stream
from amp_guard.vocabulary.errors import first_line
from amp_guard.vocabulary.notices import warn_once
from amp_guard_kernels import reference, self_check
from amp_guard_kernels.batch import Batch
from amp_guard_kernels.rows import Job, Pieces

# By device type: the compiled kernels, or None where plain torch serves.
loaded: dict[str, ModuleType | None] = {}
# By device type: why plain torch serves.
reasons: dict[str, str] = {}
# The devices on which the kernels have passed the self-check.
trusted: set[torch.device] = set()
deferring_on_cpu = False

_CHECKED_TYPES = ("cuda",)
_FALLBACK = "scans use plain torch ops, which are slower"


def capturing() -> bool:
    """Whether a CUDA graph is being captured on the current stream. Does not initialise CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_deferred(tensor: Tensor) -> bool:
    """Whether the numbers of a scan of `tensor` would have to be read back."""
    with no_torch_function():
        return deferring_on_cpu if tensor.is_cpu else not tensor.is_meta


@contextlib.contextmanager
def defer_on_cpu() -> Iterator[None]:
    """For tests: CPU scans stay unready until they are read back, as a GPU's do."""
    global deferring_on_cpu
    before, deferring_on_cpu = deferring_on_cpu, True
    try:
        yield
    finally:
        deferring_on_cpu = before


def kernels_for(device_type: str) -> ModuleType | None:
    if device_type not in loaded:
        if device_type in ("cpu", "cuda") and not (device_type == "cuda" and torch.version.hip):
            try:
                with hidden():
                    kernels = importlib.import_module(f"amp_guard_kernels.{device_type}")
                loaded[device_type] = kernels
            except Exception as error:
                give_up(device_type, error)
        else:
            loaded[device_type] = None
            reasons[device_type] = f"there are no kernels for this {device_type} device"
            warn_once(f"{reasons[device_type]}, so {_FALLBACK}.")
    return loaded[device_type]


def give_up(device_type: str, error: Exception) -> None:
    """Use plain torch on this type of device from now on."""
    loaded[device_type] = None
    reason = f"{type(error).__name__}: {first_line(error)}"
    name = "Numba" if device_type == "cpu" else "CUDA"
    cause, advice = f"the {name} kernels cannot run ({reason})", ""
    if device_type == "cuda" and isinstance(error, ImportError):
        extra = "cuda" + (torch.version.cuda or "12").partition(".")[0]
        advice = f" They need CuPy: pip install 'amp-guard[{extra}]'"
    reasons[device_type] = f"{cause}.{advice}" if advice else cause
    warn_once(f"{cause}, so {_FALLBACK}.{advice}", key=f"kernels {device_type}")


def check_kernels(device: torch.device) -> Exception | None:
    """Compare the device's kernels with plain torch, and give them up if that fails. Waits."""
    if kernels := kernels_for(device.type):
        try:
            with hidden(), _syncs_allowed(device):
                self_check.check(kernels.scan, device)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            give_up(device.type, error)
            return error
        trusted.add(device)
    return None


@contextlib.contextmanager
def _syncs_allowed(device: torch.device) -> Iterator[None]:
    """In torch's sync debug mode, waiting would look like a fault of the kernels."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def run(job: Job, batch: Batch, previous: Batch | None = None) -> Segment:
    """Scan plain strided tensors that are all on one device."""
    device = batch.tensors[0].device
    if device.type == "cpu" and not deferring_on_cpu:
        segment = _run_on("cpu", job, batch, previous)
        if type(segment.rows) is not np.ndarray:
            with hidden():
                segment.rows = np.asarray(segment.rows)
        return segment
    with hidden():
        unproven = device.type in _CHECKED_TYPES and device not in trusted
        if unproven and kernels_for(device.type) and not capturing():
            unproven = check_kernels(device) is not None
        segment = _run_on(None if unproven else device.type, job, batch, previous)
        if type(segment.rows) is np.ndarray:
            segment.rows = torch.from_numpy(segment.rows)
    segment.stream = current_stream(device)
    return segment


def _run_on(device_type: str | None, job: Job, batch: Batch, previous: Batch | None) -> Segment:
    """Use the kernels of this type of device, or plain torch for None."""
    if device_type and (kernels := loaded.get(device_type) or kernels_for(device_type)):
        try:
            rows, owners = kernels.scan(job, batch, previous)
            return Segment(rows, None, owners) if type(owners) is Pieces else Segment(rows, owners)
        except (MemoryError, torch.OutOfMemoryError):
            raise  # not the kernels' fault, and plain torch needs more
        except Exception as error:
            give_up(device_type, error)
    with hidden():
        return Segment(*reference.scan(job, batch, previous))
