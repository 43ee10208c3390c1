"""Compares what a custom backward returned with central differences of its own forward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_guard.float32.widening import NARROW, wide_copy
from amp_guard.hooks import tf32
from amp_guard.state import RandomState

_DIRECTIONS, _MORE_DIRECTIONS = 8, 16
# Steps, as shares of each value, so that zeros stay off a kink.
_TINY, _COARSE = 1e-3, 3e-2
_JUMPS = 0.3
"""A forward whose slopes at the two steps differ by more has no derivative that anyone wants."""
# A right backward in bfloat16 was 11% off late in training.
_WRONG, _WRONG_IF_NARROW = 0.2, 0.25
_LOSES_DIGITS = 1e-3
"""A float16 gradient with no larger value has underflowed in part, through no fault of its code."""


class Verdict(NamedTuple):
    error: float
    """Relative, over the directions."""
    factor: float | None
    """If the returned gradient is just a multiple of the true one."""


class Differences(NamedTuple):
    """One call of a custom function, which can be run again with one input moved."""

    apply: Callable[..., Any]
    args: Sequence[Any]
    random: RandomState
    gradients: list[Any]
    """Those that backward was given, one for each result."""

    def judge(self, position: int, returned: Tensor) -> Verdict | None:
        """Return a verdict if the gradient that was returned for this input is wrong."""
        least = _LOSES_DIGITS if returned.dtype is torch.float16 else 0.0
        if returned.is_complex() or not returned.abs().max() > least:
            return None
        is_narrow = any(isinstance(each, Tensor) and each.dtype in NARROW for each in self.args)
        bound = _WRONG_IF_NARROW if is_narrow else _WRONG
        now = RandomState.capture()
        try:
            with tf32.disabled():
                verdict = self._measure(position, returned, _DIRECTIONS, seed=0)
                if verdict is not None and verdict.error > bound:
                    verdict = self._measure(position, returned, _MORE_DIRECTIONS, seed=1)
        finally:
            now.restore()
        return verdict if verdict is not None and verdict.error > bound else None

    def _measure(self, position: int, returned: Tensor, count: int, seed: int) -> Verdict | None:
        """None where any backward may be meant: the forward is the identity, is flat or jumps."""
        value = wide_copy(self.args[position])
        results = self._results(position, value)
        if any(each.shape == value.shape and torch.equal(each, value) for each in results.values()):
            return None
        generator, size = torch.Generator(value.device).manual_seed(seed), value.abs()
        if len(results) == 1 and next(iter(results.values())).shape == value.shape:
            # Where it is flat, as outside a clamp, a gradient may be let through on purpose.
            nudge = _TINY * size * (1 + _noise(value, generator).tanh() / 2)
            moved = (self._results(position, value + sign * nudge) for sign in (1, -1))
            for each in moved:
                size = size * (next(iter(each.values())) != next(iter(results.values())))
        directions = (size * _noise(value, generator) for _ in range(count))
        rows = [
            (
                float(_dot(returned, direction)),
                *(self._slope(position, value, direction, step) for step in (_TINY, _COARSE)),
            )
            for direction in directions
        ]
        claimed, true, coarse = torch.tensor(rows, dtype=torch.float64, device="cpu").unbind(1)
        if not (norm := float(true.norm())) or not float((true - coarse).norm()) < _JUMPS * norm:
            return None
        factor = float(claimed @ true) / norm**2
        is_multiple = float((claimed - factor * true).norm()) < 0.05 * float(claimed.norm())
        return Verdict(float((claimed - true).norm()) / norm, factor if is_multiple else None)

    def _slope(self, position: int, value: Tensor, direction: Tensor, step: float) -> float:
        above, below = (self._results(position, value + s * direction) for s in (step, -step))
        # A masked result is -inf on both sides.
        changes = ((n, (above[n] - below[n]).nan_to_num(0, 0, 0)) for n in above)
        return sum(float(_dot(self.gradients[n], change)) for n, change in changes) / (2 * step)

    def _results(self, position: int, value: Tensor) -> dict[int, Tensor]:
        """Return those that have a gradient, by their places."""
        # Copies, since a forward may write its inputs.
        args = [_fresh(each, each) if isinstance(each, Tensor) else each for each in self.args]
        args[position] = _fresh(value, self.args[position])
        self.random.restore()
        with torch.no_grad(), torch.autocast(value.device.type, enabled=False):
            result = self.apply(*args)
        results = result if isinstance(result, tuple | list) else [result]
        pairs = enumerate(zip(results, self.gradients, strict=False))
        return {n: each.detach() for n, (each, gradient) in pairs if gradient is not None}


def _fresh(values: Tensor, given: Tensor) -> Tensor:
    return wide_copy(values).requires_grad_(given.requires_grad)


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left.to(right.dtype) * right).sum(dtype=torch.float64)
