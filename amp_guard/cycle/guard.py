"""The object that `check()` returns and that the callback drives."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from amp_guard.cycle import listener
from amp_guard.cycle.cycle import Block
from amp_guard.cycle.run import Run, run_of
from amp_guard.hooks.model_tree import unwrap
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Hit, Incident

Item = TypeVar("Item")

_MOST_INCIDENTS = 100
_MOST_HITS = 2000


class Guard:
    """A context manager that can be entered again and again."""

    def __init__(
        self,
        config: GuardConfig,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        self.config = config
        self.model = None if model is None else unwrap(model)
        self.optimizers = list(optimizers)
        self.incidents: list[Incident] = []
        """In order. Of more than 100, the first and the last 50."""
        self.hits: list[Hit] = []
        """Watchpoint hits, in order. Of more than 2,000, the first and the last 1,000."""
        self.base_folder: str | None = None
        owner = self.model if self.model is not None else next(iter(self.optimizers), None)
        self.run = Run() if owner is None else run_of(owner)
        self._open: dict[int, list[tuple[listener.Listener, Block]]] = {}

    def metrics(self) -> dict[str, float]:
        """Counters, and the last step's loss scale, gradient norm and float16 headroom."""
        return self.run.metrics()

    def __enter__(self) -> Guard:
        self.open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(error)

    def open(self, *, judges_leftovers: bool = True) -> None:
        if self.config.enabled:
            block = Block(self, judges_leftovers)
            entered = listener.enter(block)
            self._open.setdefault(threading.get_ident(), []).append((entered, block))

    def close(self, error: BaseException | None = None) -> None:
        if blocks := self._open.get(threading.get_ident()):
            entered, block = blocks.pop()
            if not blocks:
                del self._open[threading.get_ident()]
            listener.leave(entered, block, error)

    @property
    def active(self) -> listener.Listener | None:
        blocks = self._open.get(threading.get_ident())
        return blocks[-1][0] if blocks else None

    def set_step(self, step: int) -> None:
        """For a trainer that counts the steps itself."""
        if self.run.step != step:
            self.run.step = step
            if self.active is not None:
                self.active.refresh()

    def check_outputs(self, outputs: Any) -> None:
        if self.active is not None:
            self.active.check_outputs(outputs)

    def judge_last_update(self) -> None:
        if self.active is not None:
            self.active.judge_last_update()

    def take_incident(self, incident: Incident) -> None:
        if not self.incidents or self.incidents[-1] is not incident:
            _append(self.incidents, [incident], _MOST_INCIDENTS)

    def take_hits(self, hits: list[Hit]) -> None:
        if not self.hits or self.hits[-1] is not hits[-1]:
            _append(self.hits, hits, _MOST_HITS)


def _append(kept: list[Item], new: list[Item], most: int) -> None:
    kept += new
    del kept[most // 2 : max(len(kept) - most // 2, 0)]
