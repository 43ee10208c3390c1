"""Finds what the loop has written between two blocks, where no recorder saw it."""

import math
from collections.abc import Collection, Iterable
from operator import attrgetter

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.hooks.optimizers import parameters_of, state_of

_layout = attrgetter("dtype", "shape")


class Fingerprint:
    """What a run trains, at one moment. It holds no tensor.

    It takes the weights' norms, because a write through `.data` moves no version counter.
    """

    def __init__(self, models: Iterable[nn.Module], optimizers: Collection[Optimizer]) -> None:
        weights = _trained(models, optimizers)
        self._norms = measure.scan_norms(weights)
        self._layouts = dict(zip(map(id, weights), map(_layout, weights), strict=True))
        self._states = {id(optimizer): _state_ids(optimizer) for optimizer in optimizers}

    def written(
        self, models: Iterable[nn.Module], optimizers: Collection[Optimizer]
    ) -> list[Tensor]:
        """Return the weights that differ by now, and are finite. This waits for the device."""
        weights = [each for each in _trained(models, optimizers) if id(each) in self._layouts]
        measure.read_back([self._norms, now := measure.scan_norms(weights)])
        before = dict(zip(self._layouts, self._norms.rows.tolist(), strict=True))
        return [
            weight
            for weight, row in zip(weights, now.rows.tolist(), strict=True)
            if math.isfinite(row[measure.PEAK])
            and (row != before[id(weight)] or _layout(weight) != self._layouts[id(weight)])
        ]

    def loaded(self, optimizers: Iterable[Optimizer]) -> list[Optimizer]:
        """Return those whose state has been replaced by now."""
        return [each for each in optimizers if _state_ids(each) != self._states.get(id(each))]


def _trained(models: Iterable[nn.Module], optimizers: Collection[Optimizer]) -> list[Tensor]:
    found = parameters_of(optimizers)
    found += [p for model in models for p in model.parameters() if p.requires_grad]
    return list({id(each): each for each in found if not nn.parameter.is_lazy(each)}.values())


def _state_ids(optimizer: Optimizer) -> list[int]:
    return list(map(id, state_of(optimizer, parameters_of([optimizer]))[1]))
