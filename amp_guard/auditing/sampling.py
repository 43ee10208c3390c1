"""Small stand-ins for tensors, from which the error between two runs can be estimated.

Keeping whole activations would cost more memory than the step itself.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amp_guard.auditing.formats import MASK
from amp_guard.measure import hidden
from amp_guard.vocabulary.numbers import figure

Values = NDArray[Any]
Sketches = dict[Tensor, Values]
"""For each weight, a sketch of its gradient."""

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
    """Return them as arrays, with one transfer for each device."""
    moved: dict[Tensor, Tensor] = {}
    for device in {vector.device for vector in vectors}:
        parts = [vector for vector in vectors if vector.device == device]
        moved.update(zip(parts, torch.cat(parts).cpu().split(list(map(len, parts))), strict=True))
    return [moved[vector].numpy() for vector in vectors]


def sketches(gradients: Mapping[Tensor, Tensor | None]) -> Sketches:
    """Sketch the gradients that are not None. One that is a sketch already is only moved."""
    with hidden():
        found = {weight: sketch(each) for weight, each in gradients.items() if each is not None}
        return dict(zip(found, to_host(list(found.values())), strict=True))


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


def joint_error(found: Sketches, exact: Sketches, weights: Iterable[Tensor]) -> float | None:
    """Return the error of these gradients together. Alone, that of a bias may be all noise."""
    if not (shared := [weight for weight in weights if weight in found and weight in exact]):
        return None
    return relative_error(*(np.concatenate([side[w] for w in shared]) for side in (found, exact)))


def percent(error: float) -> str:
    return f"{figure(round(100 * error))}%"
