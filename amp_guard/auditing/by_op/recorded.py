"""Runs a recorded step of the real run again, for an `OpAudit`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from amp_guard.auditing.by_op.procedure import Outcome, RerunFailed
from amp_guard.replay.player import Player, ReplayInput
from amp_guard.replay.recording import GradientOf, Reference
from amp_guard.replay.undo import ReplayError, UndoingTracer
from amp_guard.replay.user_state import user_state_kept


@dataclass
class RecordedStep:
    source: ReplayInput
    losses: Sequence[Reference]
    parameters: Sequence[Tensor]

    def __call__(self, inside: AbstractContextManager[Any], backward: bool) -> Outcome:
        with ExitStack() as stack:
            stack.enter_context(user_state_kept(self.source.models))
            player = _Player(self.source, stack, UndoingTracer(False), backward, None)
            player.prepare()
            player.unwrite()
            with player.tracer, inside:
                player.play(self.losses)
            gradients = [GradientOf(each) for each in self.parameters] if backward else []
            return Outcome.of(player.values(self.losses), player.values(gradients))


class _Player(Player):
    def after_module(self, module: Any, result: Any) -> None:
        """The modules' peaks are not wanted."""

    def values(self, wanted: Sequence[Reference]) -> list[Tensor]:
        if self.out_of_memory:
            raise RerunFailed("it ran out of memory")
        # Other calls may fail freely, such as those that read a gradient where there is none.
        for call, reason in self._failures.items():
            if call.is_model or call.is_backward:
                raise RerunFailed(reason)
        try:
            return [value for value in map(self._resolve, wanted) if value is not None]
        except ReplayError as error:
            raise RerunFailed(str(error)) from None
