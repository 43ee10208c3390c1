"""Runs a recording again for its values. No op is scanned, and no trace is left."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_guard import measure
from amp_guard.replay.player import Player, ReplayInput
from amp_guard.replay.recording import Reference
from amp_guard.replay.undo import ReplayError, UndoingTracer
from amp_guard.trace import ops
from amp_guard.trace.operands import OpInvocation

OpWatcher = Callable[[OpInvocation, nn.Module | None], None]
"""Given each op that has run, and the innermost running module."""


def values_of(
    source: ReplayInput, wanted: Sequence[Reference], watcher: OpWatcher | None = None
) -> list[Tensor | None]:
    """None stands for an absent gradient. Raises `ReplayError` if any call fails."""
    with contextlib.ExitStack() as stack:
        player = _MeasuringPlayer(source, stack, _Undoing(watcher))
        player.prepare()
        player.unwrite()
        with player.tracer:
            player.play(wanted)
        return player.values(wanted)


class _Undoing(UndoingTracer):
    def __init__(self, watcher: OpWatcher | None) -> None:
        super().__init__(with_all_ranks=False)
        self.running: list[nn.Module] = []
        self._watcher = watcher

    def _is_off(self) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OpInvocation(ops.describe(func), args, kwargs or {})
        self.intercept(call)
        call.result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._watcher is not None:
            with measure.hidden():
                self._watcher(call, self.running[-1] if self.running else None)
        return call.result


class _MeasuringPlayer(Player):
    def __init__(self, source: ReplayInput, stack: contextlib.ExitStack, tracer: _Undoing) -> None:
        super().__init__(source, stack, tracer, backward=True, autocast_to=None)
        self._running = tracer.running

    def before_module(self, module: nn.Module) -> None:
        super().before_module(module)
        self._running.append(module)

    def after_module(self, module: nn.Module, result: Any) -> None:
        self._running.pop()

    def values(self, wanted: Sequence[Reference]) -> list[Tensor | None]:
        if self.out_of_memory:
            raise torch.OutOfMemoryError
        for reason in self._failures.values():
            raise ReplayError(reason)
        return [value if value is None else value.detach() for value in map(self._resolve, wanted)]
