"""The object that `check()` returns and that the callback drives."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import nn
from torch.optim import Optimizer

from amp_guard._features import LISTENERS, REPAIRER, is_readable, load_state, save_state
from amp_guard._saves_on_exception import check_saves_on_exception, stop_checking_saves
from amp_guard.core.blocks import Block, GuardData
from amp_guard.core.monitor import Monitor
from amp_guard.core.registry import run_of
from amp_guard.diagnose.position import Position, Positions
from amp_guard.hooks import patches
from amp_guard.hooks.live_objects import running_trainers
from amp_guard.hooks.model_tree import unwrap
from amp_guard.hooks.private import has_all_required
from amp_guard.recovery import Recovery
from amp_guard.rerun import FILES, Rerun
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Incident

P = ParamSpec("P")
R = TypeVar("R")


class _CurrentMonitor(threading.local):
    monitor: Monitor | None = None
    rerun: Rerun | None = None


_current = _CurrentMonitor()
on_next_guard: list[Callable[[], None]] = []
"""Each is called once, when a guard is next built."""


class Guard(GuardData):
    """A context manager that can be entered again and again. Owns the options and the findings."""

    def __init__(
        self,
        config: GuardConfig,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        if on_incident is not None and not callable(on_incident):
            raise OptionError(
                f"on_incident={on_incident!r} is not valid. It takes a function of one Incident."
            )
        model = None if model is None else unwrap(model)
        owner = model if model is not None else next(iter(optimizers), None)
        super().__init__(config, model, list(optimizers), run_of(owner), on_incident)
        if config.from_dump and config.enabled:
            FILES.expect(self)
        while on_next_guard:
            on_next_guard.pop()()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        """As a decorator: each call of `function` is a `with` block."""
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if isinstance(function, type | nn.Module) or any(test(function) for test in lazy):
            raise TypeError(
                "check() decorates a plain function, and not a class, a module, a generator or a "
                "coroutine. Put `with amp_guard.check():` around the loop that runs it."
            )

        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return guarded

    def metrics(self) -> dict[str, float]:
        """Counters, and the last step's loss scale, gradient norm and float16 headroom."""
        return self.run.metrics()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint: counters, the spike detector's state and the modules in float32."""
        return save_state(self.run)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The modules go back into float32 as training starts; with `check(model)`, at once."""
        if is_readable(state_dict):
            load_state(self.run, state_dict)
            if self.config.recover and self.model is not None:
                self.run.listener(Recovery).kept.resume([self.model])

    def remove_float32(self) -> None:
        """Give the modules that `recover` keeps in float32 their own precision back."""
        self.run.listener(Recovery).kept.remove()

    def add_incident(self, incident: Incident, *, is_repaired: bool) -> None:
        super().add_incident(incident, is_repaired=is_repaired)
        for trainer in running_trainers():
            check_saves_on_exception(trainer)

    def __enter__(self) -> Guard:
        self.open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def open(self, *, judges_leftovers: bool = True) -> None:
        if self.config.enabled and not _is_unobserved() and has_all_required():
            if self.config.from_dump and _current.rerun is None:
                _current.rerun = Rerun(self, by_trainer=not judges_leftovers)
            if _current.rerun is None:
                self.config.require_dump_for_debugger()
            _current.monitor = _current.monitor or Monitor(self, LISTENERS, REPAIRER)
            _current.monitor.enter(Block(self, judges_leftovers))
            if _current.rerun is not None:
                _current.rerun.enter(self, _current.monitor)

    def close(self, error: BaseException | None = None) -> None:
        if _is_unobserved():
            return None
        if (rerun := _current.rerun) is None or not rerun.ends_with(self):
            return self._close(error)
        _current.rerun = None
        rerun.close(error, self._close)

    def _close(self, error: BaseException | None) -> None:
        if (monitor := self.active) is not None:
            try:
                monitor.exit([block for block in monitor.blocks if block.guard is self][-1], error)
            finally:
                if not monitor.blocks:
                    _current.monitor = None
            if error is None and not monitor.blocks:
                stop_checking_saves()

    @property
    def active(self) -> Monitor | None:
        monitor = _current.monitor
        return monitor if monitor and any(b.guard is self for b in monitor.blocks) else None

    def set_step(self, step: int) -> None:
        """For a trainer that counts the steps itself."""
        if self.run.step != step:
            self.run.step = step
            if (monitor := self.active) is not None:
                monitor.reconfigure()

    def set_config(self, config: GuardConfig) -> None:
        if self.config is not config:
            self.config = config
            if (monitor := self.active) is not None:
                monitor.reconfigure()

    def move_to(self, position: Position) -> None:
        """For a trainer, as a stage or a batch begins."""
        self.positions.move_to(position)
        if position.batch_index is None:
            self.last_bad_batch = None
        self.set_step(position.step)

    def forget_trainer(self) -> None:
        self.model = self.send_to_loggers = self.last_bad_batch = None
        self.positions = Positions()

    def unchecked(self, function: Callable[..., None], *args: Any) -> None:
        """Run a callback's own torch code, which is not recorded or traced, and ends nothing."""
        if (monitor := self.active) is not None:
            monitor.shielded(function, *args)

    def check_outputs(self, outputs: Any) -> None:
        if (monitor := self.active) is not None:
            monitor.check_outputs(outputs)


def _is_unobserved() -> bool:
    """Return whether this thread's guard is running code that it ignores, as in a replay."""
    return _current.monitor is not None and patches.thread.unobserved


def _stand_down_in_child() -> None:
    """A forked DataLoader worker inherits the guard, and has no use for it."""
    if _current.monitor is not None:
        _current.monitor = _current.rerun = patches.thread.listener = None
        patches.thread.unobserved, patches.thread.reported = True, frozenset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stand_down_in_child)
