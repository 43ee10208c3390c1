"""Tries a fix with no change to the source: chosen expressions run in float32."""

import itertools
import re
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp_guard.auditing.by_op.places import Blame, Place, Places
from amp_guard.auditing.by_op.shadows import like
from amp_guard.float32.widening import NARROW, widen
from amp_guard.hooks import compat
from amp_guard.measure import hidden
from amp_guard.replay.calls import current_modes
from amp_guard.trace.nested import map_tensors, tensors_in

_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|truediv|div|pow))__")
_NARROWING = ("half", "bfloat16")
# The spacing of floats is between eps/2 and eps of their size.
_MEAN_SPACING = 0.72


class Widened(TorchFunctionMode):
    """At the `chosen` places autocast is off, and narrow tensors and dtypes become float32.

    With `dither`, what the model hands to those places moves by as much as its rounding did.
    With `dither_at`, that op's results move as its rounding would move them.
    """

    def __init__(
        self,
        places: Places,
        chosen: Collection[Place],
        dither: bool = False,
        dither_at: Blame | None = None,
    ) -> None:
        super().__init__()
        self._places, self._chosen, self._dither = places, chosen, dither
        self._dither_at, self._draws = dither_at, itertools.count()
        self.casts_back = False
        """A later op refused float32."""
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        """Narrow tensors that a chosen place writes, each with the copy that replaces it."""
        self._seeds: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._sums:
            args, kwargs = map_tensors(self._stand_in, (args, kwargs))
        writes = bool(args and isinstance(args[0], Tensor) and _IN_PLACE.fullmatch(name))
        place = None if name == "__get__" or "out" in kwargs else self._places.here()[0]
        if place in self._chosen:
            func = Tensor.float if name in _NARROWING else func
            result = self._run_wide(func, writes, args, kwargs)
            if self._dither_at and place == self._dither_at.place and isinstance(result, Tensor):
                return _dithered(result, self._dither_at.dtype, next(self._draws))
            return result
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            dtypes = {t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()}
            if len(dtypes) != 2 or len(narrow := dtypes.intersection(NARROW)) != 1:
                raise
        dtype = args[0].dtype if writes else narrow.pop()
        self.casts_back |= dtype in NARROW
        args, kwargs = map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
        )
        return func(*args, **kwargs)

    def _run_wide(self, func: Any, writes: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        def wide(value: Any) -> Any:
            return widen(map_tensors(self._dithered_input, value) if self._dither else value)

        args = [self._writable(args[0]), *wide(args[1:])] if writes else wide(args)
        with ExitStack() as stack:
            for device, _ in current_modes().autocast:
                torch.set_autocast_enabled(device, False)
                stack.callback(torch.set_autocast_enabled, device, True)
            return func(*args, **wide(kwargs))

    def _dithered_input(self, tensor: Tensor) -> Tensor:
        if not (tensor.dtype in NARROW and tensor.requires_grad):
            return tensor
        # A tensor that is used twice moves the same way twice.
        return _dithered(tensor, tensor.dtype, self._seeds.setdefault(id(tensor), len(self._seeds)))

    def _writable(self, target: Tensor) -> Tensor:
        if target.dtype not in NARROW:
            return target
        base = compat.base(target)
        if base.storage_offset() or not base.is_contiguous():
            base = target
        copy = base.float()
        self._sums[id(base)] = base, copy
        return copy if base is target else like(copy, target)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        return self._sums[id(tensor)][1] if id(tensor) in self._sums else tensor


def _dithered(tensor: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    with hidden():
        generator = torch.Generator(tensor.device).manual_seed(seed)
        noise = torch.empty_like(tensor, dtype=torch.float32)
        half = _MEAN_SPACING * torch.finfo(dtype).eps / 2
        noise.uniform_(1 - half, 1 + half, generator=generator)
    return tensor.float() * noise
