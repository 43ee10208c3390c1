"""Follows an epsilon or a bound that its dtype rounds away, to the op that then fails."""

from typing import Any

import torch

from amp_guard.hooks import compat
from amp_guard.hooks.compat import StorageKey
from amp_guard.trace.events import Rounded

_REACH = 4
_MOST_REMEMBERED = 4096


def lost_constant(op: str, dtype: torch.dtype, constants: Any) -> Rounded | None:
    if not dtype.is_floating_point:
        return None
    limits = torch.finfo(dtype)
    for constant in constants:
        if type(constant) is not float:
            continue
        if 0 < abs(constant) <= limits.tiny * limits.eps / 2:
            return Rounded(constant, 0.0, dtype, op)
        if 0 < 1 - abs(constant) <= limits.eps / 4:
            return Rounded(constant, round(constant), dtype, op)
    return None


class Roundings:
    def __init__(self) -> None:
        self.near: dict[StorageKey | None, Rounded] = {}

    def behind(self, inputs: list[torch.Tensor]) -> Rounded | None:
        found = (self.near.get(compat.storage_key(tensor)) for tensor in inputs)
        return next(filter(None, found), None)

    def pass_on(self, rounded: Rounded, outputs: list[torch.Tensor]) -> None:
        if len(self.near) > _MOST_REMEMBERED:
            self.near = {key: r for key, r in self.near.items() if key and key() is not None}
        if rounded.distance < _REACH:
            further = rounded._replace(distance=rounded.distance + 1)
            self.near.update((compat.storage_key(tensor), further) for tensor in outputs)
