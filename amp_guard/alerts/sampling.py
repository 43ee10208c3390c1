"""A few elements of each of some tensors, copied on the device and read when they are needed."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amp_guard import measure
from amp_guard.core.view import StepView, UpdateView
from amp_guard.hooks import compat

Item = TypeVar("Item")
Values = NDArray[np.float64]

NARROW = frozenset({torch.float16, torch.bfloat16})


class Sample:
    """Tensors of one size are sampled at the same places."""

    def __init__(self, tensors: Sequence[Tensor], most: int) -> None:
        by_device: dict[torch.device, dict[int, Tensor]] = {}
        with measure.hidden():
            for index, tensor in enumerate(tensors):
                part = elements(compat.local(tensor).detach(), most)
                by_device.setdefault(part.device, {})[index] = part
            copies = [torch.cat([*parts.values()]) for parts in by_device.values()]
        self.scans = list(map(measure.scan_of, copies))
        self._lengths = [{i: len(t) for i, t in parts.items()} for parts in by_device.values()]

    def values(self) -> list[Values]:
        """Return each tensor's elements. Outside `when_read`, this may wait for a device."""
        found: dict[int, Values] = {}
        for lengths, scan in zip(self._lengths, self.scans, strict=True):
            ends = np.cumsum(list(lengths.values()))
            found.update(zip(lengths, np.split(scan.rows.ravel(), ends[:-1]), strict=True))
        return [found[index] for index in range(len(found))]


def when_read(samples: Sequence[Sample], view: StepView, then: Callable[[], None]) -> None:
    """Call `then` once their values need no wait: on a GPU, at the next step's read-back."""
    view.when_read([scan for sample in samples for scan in sample.scans], then)


def updated_by(view: StepView, update: UpdateView | None) -> list[Tensor]:
    """Return the parameters of an optimizer's update, or of one by hand."""
    return view.trainable() if update is None else update.parameters


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` of them, evenly spaced."""
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


def spacing(values: Values, dtype: torch.dtype) -> Values:
    """From each value to the next larger one of the dtype."""
    info = torch.finfo(dtype)
    return np.ldexp(info.eps / 2, np.frexp(np.maximum(np.abs(values), info.tiny))[1])


def elements(tensor: Tensor, most: int) -> Tensor:
    """Return up to `most` of them, from places that depend only on the tensor's size."""
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    stride = -(-tensor.numel() // most) | 1
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))
