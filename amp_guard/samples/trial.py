"""Replays one micro-batch with some of its tensors replaced."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from amp_guard.experiments import Replayed, ReplayError, StepRunner, Variant, Wanted
from amp_guard.replay.calls import RecordedCall, Slot, WeakInput
from amp_guard.trace.events import BirthKind
from amp_guard.trace.nested import tensors_in

Argument = Slot | WeakInput | Tensor
_ARGUMENTS = (Slot, WeakInput, Tensor)
# Whatever filled this memory in the step has not done so in the replay.
_NOT_REPLAYED = (BirthKind.UNINITIALISED, BirthKind.REMOTE)


def arguments_of(call: RecordedCall) -> list[Argument]:
    return tensors_in(call.arguments, _ARGUMENTS)


@dataclass(eq=False)
class Trial:
    """The calls that led to one backward pass or output. Arguments are known by their `id`.

    Each method raises `ReplayError` if its replay gives no answer.
    """

    runner: StepRunner
    calls: list[RecordedCall]
    wanted: Sequence[Wanted] = ()
    """What was harmed. With none, any non-finite value that is not deliberate counts."""
    backward: bool = True
    at_models: bool = False
    """Arguments are replaced only from the models on, after the loop has prepared them."""

    def reproduce(self, watched: list[Slot]) -> tuple[bool, dict[int, Tensor]]:
        """Return whether it fails as it is, and the values of `watched` by their ids."""
        replayed = self.runner.trace(Variant(self.calls, self.backward), self.wanted, watched)
        return self._has_failed(replayed), replayed.values

    def fails(self, replaced: Mapping[int, Tensor]) -> bool:
        variant = Variant(self.calls, self.backward, replaced=replaced, at_models=self.at_models)
        return self._has_failed(self.runner.trace(variant, self.wanted))

    def values(
        self, replaced: Mapping[int, Tensor], watched: list[Slot], *, evaluating: bool
    ) -> dict[int, Tensor]:
        """Return the values of `watched` by their ids, from a forward pass."""
        variant = Variant(
            self.calls, False, replaced=replaced, at_models=self.at_models, evaluating=evaluating
        )
        if (replayed := self.runner.trace(variant, (), watched)).out_of_memory:
            raise ReplayError("there was not enough memory")
        return replayed.values

    def _has_failed(self, replayed: Replayed) -> bool:
        reached = [each for each in replayed.outcomes if not isinstance(each, str)]
        fails = not all(math.isfinite(each.peak) for each in reached)
        if (
            replayed.out_of_memory
            or (len(reached) < len(self.wanted) and not fails)
            or any(each.taint and each.taint.birth.kind in _NOT_REPLAYED for each in reached)
        ):
            raise ReplayError("a replay did not reach the harm")
        return fails if self.wanted else replayed.last is not None
