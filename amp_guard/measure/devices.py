"""Which kernels each device of this machine gets, and why."""

import platform
from dataclasses import dataclass

import torch

from amp_guard.measure import backends
from amp_guard.vocabulary.numbers import counted


@dataclass(frozen=True)
class Choice:
    kernels: str
    why: str
    passed: bool | None  # the self-check; None where there are no kernels to check


def accelerators() -> list[torch.device]:
    if not torch.accelerator.is_available():
        return []
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    return [torch.device(accelerator.type, n) for n in range(torch.accelerator.device_count())]


def name_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()}, {counted(torch.get_num_threads(), 'thread')}"
    if device.type != "cuda":
        return device.type
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name(device)}, {toolkit}"


def choice_for(device: torch.device) -> Choice:
    """Runs the self-check, so it compiles the kernels and waits for the device."""
    error = backends.check_kernels(device)
    if backends.kernels_for(device.type) is None:
        ran = error is not None and not isinstance(error, ImportError)
        return Choice("plain torch", backends.reasons[device.type], False if ran else None)
    name = "Numba" if device.type == "cpu" else "CUDA, through CuPy"
    return Choice(name, "they load, and agree with plain torch", True)
