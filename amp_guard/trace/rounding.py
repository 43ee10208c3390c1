"""Follows an epsilon or a bound that its dtype rounds away, to the op that then fails."""

from typing import Any

import torch

from amp_guard.hooks import compat
from amp_guard.hooks.compat import StorageKey
from amp_guard.trace.events import Rounded
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation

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


class Roundings(dict[StorageKey | None, Rounded]):
    """Maps each storage that is a few ops after a lost constant to that constant."""

    def follow(self, call: OpInvocation, outputs: list[torch.Tensor]) -> Rounded | None:
        """Return the lost constant behind the op's inputs. Pass it on, or else the op's own."""
        found = map(self.get, map(compat.storage_key, tensors_in(call.args) if self else ()))
        passed = behind = next(filter(None, found), None)
        if call.info.has_epsilon:
            passed = lost_constant(call.info.name, outputs[0].dtype, call.numbers()) or behind
        if passed is not None and passed.distance < _REACH:
            if len(self) > _MOST_REMEMBERED:
                for key in [key for key in self if not (key and key() is not None)]:
                    del self[key]
            further = passed._replace(distance=passed.distance + 1)
            self.update((compat.storage_key(tensor), further) for tensor in outputs)
        return behind
