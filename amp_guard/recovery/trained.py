"""What training changes, and so what a snapshot holds. Frozen weights are left out."""

from collections.abc import Iterable
from operator import attrgetter, is_not
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.hooks.lasting_refs import LastingRef, lasting_ref
from amp_guard.hooks.optimizers import optimizers_in, parameters_of

_requires_grad = attrgetter("requires_grad")
_SCHEDULED = ("params", "lr")


class Trained:
    """Knows a run's weights and optimizers, and keeps none of them alive."""

    def __init__(self) -> None:
        self._weights: dict[int, LastingRef] = {}
        self._masks: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
        """Which of each optimizer's parameters required a gradient at its last step."""
        self.optimizers: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
        """With the entries of its groups that it writes itself, as Prodigy does its `d`."""
        self._groups: list[dict[str, Any]] = []
        self._followers: set[int] = set()
        """The ids of those weights that only the loop writes, such as a moving average."""

    def weights(self) -> list[Tensor]:
        alive = {key: compat.revive(reference) for key, reference in self._weights.items()}
        self._weights = {key: self._weights[key] for key, t in alive.items() if t is not None}
        return [tensor for tensor in alive.values() if tensor is not None]

    def add(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Return those that are new."""
        new = {id(weight): weight for weight in weights if not self.has(weight, followers=True)}
        self._weights |= {key: lasting_ref(weight) for key, weight in new.items()}
        return list(new.values())

    def before_update(self, optimizer: Any, parameters: list[Tensor]) -> list[Tensor] | None:
        """Return the weights that it is the first to update; None if nothing at all is new."""
        self._groups = list(map(_settings, optimizer.param_groups))
        mask = bytes(map(_requires_grad, parameters))
        if self._masks.get(optimizer) == mask:
            return None
        is_new, self._masks[optimizer] = optimizer not in self._masks, mask
        optimizers = optimizers_in(optimizer)
        for each in optimizers:
            self.optimizers.setdefault(each, set())
        # A master weight has a gradient and need not require one.
        weights = [p for p in parameters_of(optimizers) if p.requires_grad or p.grad is not None]
        self._followers.difference_update(map(id, weights))
        return self.add(weights) or ([] if is_new else None)

    def after_update(self, optimizer: Any) -> None:
        groups, self._groups = self._groups, []
        for before, group in zip(groups, optimizer.param_groups, strict=False):
            now = _settings(group)
            if len(now) != len(before) or any(map(is_not, now.values(), before.values())):
                written = (key for key, value in now.items() if before.get(key) is not value)
                self.optimizers[optimizer].update(written)

    def add_followers(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return those that are new."""
        new = self.add(tensors)
        self._followers.update(map(id, new))
        return new

    def has(self, weight: Tensor, *, followers: bool = False) -> bool:
        is_known = self._weights.get(id(weight), type(None))() is weight
        return is_known and (followers or id(weight) not in self._followers)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = dict(group)
    for key in _SCHEDULED:
        settings.pop(key, None)
    return settings
