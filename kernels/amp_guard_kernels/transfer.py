"""Numbers on their way between the host and a device."""

import numpy as np
import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Metal has no float64


def upload(values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy on the device, queued on the current stream."""
    # A copy from pageable memory may wait for the stream. torch keeps the pinned block until the
    # copy has run.
    pinned = device.type in ("cuda", "xpu")
    staged = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    staged.numpy()[...] = values
    return staged.to(device, non_blocking=pinned)
