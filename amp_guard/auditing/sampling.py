"""Small stand-ins for tensors, from which the error between two runs can be estimated.

Keeping whole activations would cost more memory than the step itself.
"""

import functools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amp_guard.auditing.formats import MASK

Values = NDArray[Any]

_SAMPLE = 8192
_SKETCH = 1024


@functools.lru_cache(maxsize=64)
def _draw(below: int, count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(below, (count,), generator=generator, device="cpu").to(device)


def sample(tensor: Tensor) -> Tensor:
    """Some elements, at places that depend only on the tensor's size."""
    tensor = tensor.detach()
    if tensor.numel() > _SAMPLE:
        tensor = tensor.take(_draw(tensor.numel(), _SAMPLE, tensor.device))
    return tensor.to(torch.float32, copy=True).flatten()


def sketch(gradient: Tensor) -> Tensor:
    """Sums with random signs, which keep norms and distances.

    Unlike a sample, it sees the few rows of an embedding's gradient that are not zero, and any NaN.
    """
    gradient = gradient.detach().to_dense()
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.resolve_conj())
    flat = gradient.flatten().float()
    rows = len(flat) // _SKETCH
    if rows < 2:
        return flat.clone()
    signs = _draw(2, rows, flat.device).float() * 2 - 1
    return torch.cat([signs @ flat[: rows * _SKETCH].view(rows, -1), flat[rows * _SKETCH :]])


def to_host(vectors: list[Tensor]) -> list[Values]:
    """With one transfer for each device."""
    by_device = defaultdict(list)
    for index, vector in enumerate(vectors):
        by_device[vector.device].append(index)
    arrays: dict[int, Values] = {}
    for indices in by_device.values():
        parts = [vectors[index] for index in indices]
        moved = torch.cat(parts).cpu().split([len(part) for part in parts])
        arrays.update(zip(indices, (part.numpy() for part in moved), strict=True))
    return [arrays[index] for index in range(len(vectors))]


def without_masks(values: Values, exact: Values) -> tuple[Values, Values]:
    """Leave out what float32 itself has as a mask or as a non-finite value."""
    # A mask of `finfo(dtype).min` differs between the runs, and one of -1e4 hides all other error.
    real = np.isfinite(exact) & (exact > MASK) & ~((exact == -1e4) & (values <= -9.9e3))
    return values[real], exact[real]


def norm(values: Values) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


def relative_error(values: Values, exact: Values) -> float | None:
    """inf if `values` are not finite; None if there is nothing to measure against."""
    if not np.isfinite(values).all():
        return math.inf
    size = norm(exact)
    return norm(values.astype(np.float64) - exact) / size if size else None
