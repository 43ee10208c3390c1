"""What each tensor would hold had it been computed in float32, and where it was rounded.

A shadow belongs to a storage, so that views and writes in place need no care.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from amp_guard.auditing import sampling
from amp_guard.auditing.by_op.places import Blame, Member, Place
from amp_guard.float32.widening import widen
from amp_guard.hooks import compat

MOST_BYTES = 2**30
"""Of all the shadows that are alive at once. Small ones are made beyond it."""
LARGEST = 2**25
"""Elements of a tensor that is given one."""
_SMALL = 2**16
_LONGEST_PATH = 24
_CROWDED = 0.02


class Gap(NamedTuple):
    """Between some of a tensor's values and their shadow's. Masks are left out."""

    values: sampling.Values
    exact: sampling.Values
    error: float
    """Relative, in the 2-norm."""
    distance: float
    """Absolute, as a root mean square."""

    @classmethod
    def of(cls, real: Tensor, exact: Tensor) -> Gap:
        if real.is_complex():
            real, exact = torch.view_as_real(real), torch.view_as_real(exact)
        both = sampling.to_host([sampling.sample(real), sampling.sample(exact)])
        values, true = sampling.without_masks(*both)
        if not np.isfinite(values).all():
            return cls(values, true, math.inf, math.inf)
        apart, size = sampling.norm(values.astype(np.float64) - true), sampling.norm(true)
        return cls(values, true, apart / size if size else 0.0, apart / math.sqrt(len(true) or 1))


@dataclass(eq=False)
class Rounding(Blame):
    """An op with a narrow result. The figures are the result's, with all that it inherited."""

    error: float
    distance: float
    number: int
    """Of the op in its run."""
    passes: int = 1
    """How often the value has passed this place."""
    before_product: bool = False
    """It is a matrix product, or comes before one: part of the model's ordinary rounding."""


class Collapse(NamedTuple):
    """Whole numbers that a rounding moved, or a rising or falling series that it made flat."""

    rounding: Rounding
    whole: bool
    peak: float
    moved: float
    """The largest change."""
    distinct: tuple[int, int]
    """How many different values there were before and after, among those looked at."""


@dataclass(eq=False)
class Arrival(Blame):
    """Large values that were narrow before the step began, with the first op that read them."""

    peak: float
    member: Member | None


@dataclass
class History:
    path: dict[Place, Rounding] = field(default_factory=dict)
    """The last roundings that the value went through, in order."""
    collapse: Collapse | None = None
    overflow: tuple[Rounding, float] | None = None
    """The rounding that made its inf, and the largest value there in float32."""
    member: Member | None = None
    """The state that it is the running sum of."""
    has_squares: bool = False
    arrival: Arrival | None = None

    @classmethod
    def joined(cls, histories: Iterable[History]) -> History:
        joined = cls()
        for history in histories:
            for place, rounding in history.path.items():
                if place not in joined.path or joined.path[place].number < rounding.number:
                    joined.path[place] = rounding
            joined.arrival = joined.arrival or history.arrival
            joined.has_squares |= history.has_squares
            joined.overflow = joined.overflow or history.overflow
        last = sorted(joined.path.values(), key=lambda each: each.number)[-_LONGEST_PATH:]
        joined.path = {each.place: each for each in last}
        return joined

    @property
    def roundings(self) -> list[Rounding]:
        return list(self.path.values())

    @property
    def since_product(self) -> list[Rounding]:
        return [each for each in self.path.values() if not each.before_product]


@dataclass
class Operand:
    """A tensor as an op met it or left it."""

    real: Tensor
    shadow: Tensor | None
    """None where the real values are taken as exact."""
    history: History
    is_outside: bool = False
    """No op of this run has written it."""

    @property
    def exact(self) -> Tensor:
        return widen(self.real) if self.shadow is None else self.shadow

    @functools.cached_property
    def gap(self) -> Gap:
        return Gap.of(self.real, self.real if self.shadow is None else self.shadow)


class _Entry(NamedTuple):
    values: Tensor | None
    dtype: torch.dtype
    nbytes: int
    history: History
    is_outside: bool = False


class Shadows:
    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry]
        self._entries = weakref.WeakKeyDictionary()
        self.held_bytes = 0

    def of(self, tensor: Tensor) -> Operand:
        storage = tensor.untyped_storage()
        entry = self._entries.get(storage)
        if entry is None or (entry.dtype, entry.nbytes) != (tensor.dtype, storage.nbytes()):
            return Operand(tensor, None, History(), is_outside=entry is None)
        values = None if entry.values is None else like(entry.values, tensor)
        return Operand(tensor, values, entry.history, entry.is_outside)

    def has_room(self, tensor: Tensor) -> bool:
        size = max(tensor.numel(), _length(tensor))
        return size <= _SMALL or (size <= LARGEST and self.held_bytes + 4 * size <= MOST_BYTES)

    def writable(self, tensor: Tensor) -> Tensor:
        """The tensor's shadow, made from its real values if it has none."""
        operand = self.of(tensor)
        if operand.shadow is not None:
            return operand.shadow
        whole = tensor.detach().as_strided((_length(tensor),), (1,), 0)
        values = whole.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        self._keep(tensor, values, operand.history)
        return like(values, tensor)

    def put(self, tensor: Tensor, exact: Tensor, history: History) -> None:
        """For a new tensor. Nothing else may hold `exact`."""
        if _layout(exact) != _layout(tensor):
            values = exact.new_zeros(_length(tensor))
            like(values, tensor).copy_(exact)
            exact = values
        self._keep(tensor, exact, history)

    def mark(self, tensor: Tensor, history: History) -> None:
        """For a tensor from outside the run, which it stays."""
        self._keep(tensor, None, history, is_outside=True)

    def set_history(self, tensor: Tensor, history: History) -> None:
        storage = tensor.untyped_storage()
        self._entries[storage] = self._entries[storage]._replace(history=history)

    def reset(self, tensor: Tensor) -> None:
        """From here on its real values count as exact."""
        self._keep(tensor, None, History())

    def clear(self) -> None:
        self._entries.clear()

    def _keep(
        self, tensor: Tensor, values: Tensor | None, history: History, is_outside: bool = False
    ) -> None:
        storage = tensor.untyped_storage()
        self._entries[storage] = _Entry(values, tensor.dtype, storage.nbytes(), history, is_outside)
        if values is not None:
            self.held_bytes += values.nbytes
            weakref.finalize(values.untyped_storage(), self._release, values.nbytes)

    def _release(self, nbytes: int) -> None:
        self.held_bytes -= nbytes


def is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in compat.PLAIN_TYPES or tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or compat.is_zero_tensor(tensor):
        return False
    return compat.storage_key(tensor) is not None and compat.has_memory(tensor)


def is_crowded(values: sampling.Values, distance: float) -> bool:
    """Whether they share an offset so large that errors of `distance` blur their differences."""
    return len(values) > 1 and distance > _CROWDED * float(values.std(dtype=np.float64)) > 0


def like(values: Tensor, tensor: Tensor) -> Tensor:
    """The view of `values` that `tensor` is of its own storage."""
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.stride(), tensor.storage_offset(), _length(tensor)
