"""Counters and averages that are kept from step to step, and whose change in this step is lost.

One step never takes such a state far from its shadow, and an average that has reached its target
may rest. So a second run starts each shadow a little higher. How much of that is left at the end
shows where float32 would take the state, if the steps went on like this one.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from amp_guard.auditing.by_op.places import Member, Places
from amp_guard.auditing.by_op.shadows import Operand, Shadows, is_plain
from amp_guard.auditing.by_op.suspects import Kind, Suspect, places_of
from amp_guard.float32.widening import NARROW
from amp_guard.hooks import compat
from amp_guard.vocabulary.names import bare_op
from amp_guard.vocabulary.numbers import figure

_LARGEST = 2**20
_STORES = {"copy", "clone", "to_copy", "index_put", "index_put_impl"}
_NUDGE = 1 / 8
_LEAST_LOST = 0.5
_LEAST_DRIFT = 0.1
_ABOVE_NOISE = 4
_SLOWEST_DECAY = 5e-6  # float32 cannot tell a slower average from a sum


class State(NamedTuple):
    """The same in every run: a module's member, or else a tensor from outside the step."""

    member: Member | None
    storage: compat.StorageKey | None = None


class Change(NamedTuple):
    """What one run did to a state, in float32 tensors."""

    before: Tensor
    real: Tensor
    exact: Tensor
    operand: Operand

    @property
    def lost(self) -> float:
        due = float((self.exact - self.before).norm())
        return float((self.exact - self.real).norm()) / due if due else 0.0


class States:
    def __init__(self, places: Places, shadows: Shadows, nudged: Collection[State]) -> None:
        self._places, self._shadows, self._nudged = places, shadows, nudged
        self._before: dict[State, Tensor] = {}
        self._outside: dict[State, Tensor] = {}

    def begin(self) -> None:
        for state, tensor in self._members():
            self._before[state] = tensor.float()
            self._nudge(state, tensor)

    def before_read(self, tensor: Tensor) -> None:
        """For a tensor that no op of this run has written."""
        self._nudge(State(None, compat.storage_key(tensor)), tensor)

    def before_write(self, tensor: Tensor) -> None:
        """For a tensor that is no module's."""
        state = State(None, compat.storage_key(tensor))
        is_outside = state in self._nudged or self._shadows.of(tensor).is_outside
        if is_outside and state not in self._before and _may_be_state(tensor):
            self._before[state], self._outside[state] = tensor.float(), tensor

    def changes(self) -> dict[State, Change]:
        found = {}
        for state, tensor in (*self._members(), *self._outside.items()):
            operand, before = self._shadows.of(tensor), self._before.get(state)
            if operand.shadow is not None and before is not None and before.shape == tensor.shape:
                found[state] = Change(before, tensor.float(), operand.shadow, operand)
        return found

    def _members(self) -> Iterator[tuple[State, Tensor]]:
        for member, tensor in self._places.tensors():
            if _may_be_state(tensor):
                yield State(member), tensor

    def _nudge(self, state: State, tensor: Tensor) -> None:
        if state in self._nudged:
            self._shadows.writable(tensor).mul_(1 + _NUDGE)


def _may_be_state(tensor: Tensor) -> bool:
    is_narrow = tensor.dtype in NARROW and not tensor.requires_grad
    return is_narrow and is_plain(tensor) and 0 < tensor.numel() <= _LARGEST


def stuck(changes: dict[State, Change]) -> dict[State, Change]:
    return {
        state: change
        for state, change in changes.items()
        if change.operand.history.path and change.lost >= _LEAST_LOST
    }


def _noise(unexplained: Tensor, due: Tensor, dtype: torch.dtype) -> float:
    """Return how far the two runs may differ in what they add, as they do with a GPU's atomics.

    That is a few roundings at most. With several values, what no decay explains measures it.
    """
    most = _ABOVE_NOISE * torch.finfo(dtype).eps * float(due.norm())
    if len(due) == 1:
        return most
    return min(most, _ABOVE_NOISE * float(unexplained.norm()) / len(due) ** 0.5)


def judge(state: State, change: Change, nudged: Change | None) -> Suspect | None:
    """`nudged` is from the second run. A shadow that was dropped there has forgotten its start."""
    due = change.exact - change.before
    moves = due != 0
    before, due = change.before[moves], due[moves]
    path = change.operand.history.since_product
    if nudged is None or not path or not (size := float(before.norm())):
        return None
    left = (nudged.exact - change.exact)[moves].double()
    decay = 1 - float(left @ before.double() / before.double().square().sum()) / _NUDGE
    noise = _noise(left - before * _NUDGE * (1 - decay), due, change.operand.real.dtype)
    name = f"`{state.member.name}`" if state.member else "the sum"
    evidence = f"{name} holds up to {figure(float(before.abs().max()))}"
    evidence += f", and should move by at most {figure(float(due.abs().max()))} in this step"
    if abs(decay) < max(_SLOWEST_DECAY, noise / _NUDGE / size):
        # Noise, or an epsilon that is added to the batch, may be lost freely.
        is_epsilon = state.member is None and due.numel() > 1 and due.abs().max() < 0.5
        if due.max() > 0 > due.min() or is_epsilon:
            return None
        more = []
    else:
        drift = float(due.norm()) / abs(decay) / size
        if drift < _LEAST_DRIFT:
            return None
        more = [f"on such steps, float32 would in the end move it by {drift:.0%}"] * (decay > 0)
    # A copy into the state only stores what the op before it has lost.
    last = path[-1].distance
    alike = [each for each in path if last / 2 <= each.distance <= 2 * last]
    blamed = [path[-1], *(each for each in alike if bare_op(each.op) not in _STORES)][-1]
    event = f"{blamed} rounds away {min(change.lost, 1):.0%} of the change"
    suspect = Suspect(Kind.STALL, blamed, blamed.place, event, [evidence, *more], places_of(path))
    suspect.member, suspect.is_state = state.member, True
    return suspect
