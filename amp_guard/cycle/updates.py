"""Follows the steps of scalers and optimizers, with their closures, and drops them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.cycle.after_update import finish_step
from amp_guard.cycle.before_update import judge_update
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.gradients import Scaling, parameters_of
from amp_guard.cycle.instruments import stands_down
from amp_guard.cycle.run import runs
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.patches import Arguments, Finish


@dataclass(eq=False)
class _Update:
    optimizer: Optimizer
    site: Site
    frame: FrameType | None
    """Of the optimizer's `step`. If that raises, no hook says so."""
    had_state: bool
    in_closure: bool = False
    closures: int = 0
    set_aside: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


class Updates:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._update: _Update | None = None
        shield = cycle.instruments.shield
        self._end_shielded = shield(self._end)
        self._open_closure, self._close_closure = shield(self._enter), shield(self._leave)

    def scaler_step(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None:
        if not scaler.is_enabled() or self.is_running() or stands_down():
            return None
        optimizer = args[0] if args else kwargs["optimizer"]
        update = self._prepare(optimizer, None)
        window = self._cycle.window
        if self._cycle.covered and (scale := compat.loss_scale(scaler)) is not None:
            window.scale, window.scale_scan = scale, measure.scan_peaks([scale])
        scaling = Scaling(compat.found_inf(scaler, optimizer), self._cycle.config.min_scale)
        self._judge(update, scaling)
        self._begin(update)
        return self._end_shielded

    def step_begins(self, optimizer: Optimizer, call: Arguments, frame: FrameType) -> Any:
        if self.is_running():
            # Inside a scaler's step, which must see the gradients; or one optimizer in another.
            self._set_aside(optimizer)
            return None
        if self._update is not None or stands_down():
            return None
        update = self._prepare(optimizer, frame)
        args, kwargs = call
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._judge(update, None)
            self._begin(update)
            self._set_aside(optimizer)
            return None
        self._begin(update)
        followed = self._following(closure, update)
        if len(args) > 1:
            return (args[0], followed, *args[2:]), kwargs
        return args, {**kwargs, "closure": followed}

    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None:
        update = self._update
        if update and update.frame and (update.frame is frame or not _is_on_stack(update.frame)):
            self._end()

    def is_running(self) -> bool:
        update = self._update
        if update is not None and update.frame is not None and not _is_on_stack(update.frame):
            self._end()
        return self._update is not None and not self._update.in_closure

    def abandon(self) -> None:
        """The block is ending in the middle of an update."""
        update, self._update = self._update, None
        if update is not None:
            self._put_back(update)
            if not update.in_closure:
                self._leave_optimizer()

    def _prepare(self, optimizer: Optimizer, frame: FrameType | None) -> _Update:
        cycle, window = self._cycle, self._cycle.window
        window.trained |= cycle.last_update is not None and optimizer not in runs
        cycle.adopt(optimizer, trained=True)
        for block in cycle.blocks:
            block.trained = True
        window.dropped |= cycle.run.dropping
        cycle.run.dropping = False
        return _Update(optimizer, call_sites.here(), frame, bool(getattr(optimizer, "state", None)))

    def _judge(self, update: _Update, scaling: Scaling | None) -> None:
        judge_update(self._cycle, update.optimizer, update.site, scaling, again=update.closures > 1)

    def _begin(self, update: _Update) -> None:
        self._update = update
        self._enter_optimizer()

    def _enter_optimizer(self) -> None:
        self._cycle.instruments.lift()
        if self._cycle.tracer is not None:
            self._cycle.tracer.origins.updating = True

    def _leave_optimizer(self) -> None:
        self._cycle.instruments.lower()
        if (tracer := self._cycle.instruments.tracer) is not None:
            tracer.origins.updating = False

    def _following(self, closure: Callable[..., Any], update: _Update) -> Callable[..., Any]:
        def followed(*args: Any, **kwargs: Any) -> Any:
            self._open_closure(update)
            try:
                result = closure(*args, **kwargs)
            except BaseException:
                self._close_closure(update, False)
                raise
            self._close_closure(update, True)
            return result

        compat.hide_from_dynamo(followed.__code__, callees=False)
        return followed

    def _enter(self, update: _Update) -> None:
        if update is not self._update:
            return
        self._leave_optimizer()
        update.in_closure = True
        update.closures += 1
        if update.closures > 1:
            self._put_back(update)
            self._cycle.window.forget_backward()
            self._cycle.tape.end_step()

    def _leave(self, update: _Update, ok: bool) -> None:
        if update is not self._update:
            return
        try:
            if ok:
                self._judge(update, None)
        except BaseException:
            self._update = None
            raise
        finally:
            update.in_closure = False
            if self._update is not None:
                self._enter_optimizer()
        if not ok:
            return self.abandon()
        self._set_aside(update.optimizer)

    def _set_aside(self, optimizer: Optimizer) -> None:
        """An optimizer passes over a parameter with no gradient; with zeros it would decay it."""
        if self._update is not None and self._cycle.window.dropped:
            for parameter in parameters_of([optimizer]):
                if parameter.grad is not None:
                    self._update.set_aside.append((parameter, parameter.grad))
                    parameter.grad = None

    def _put_back(self, update: _Update) -> None:
        """As zeros, because the loop may read them, or may add to them."""
        with torch.no_grad():
            while update.set_aside:
                parameter, gradient = update.set_aside.pop()
                parameter.grad = gradient.detach().zero_()

    def _end(self, *outcome: Any) -> None:
        update = self._update
        if update is None:
            return
        self._set_aside(update.optimizer)
        self.abandon()
        finish_step(self._cycle, update.optimizer, update.site, had_state=update.had_state)


def _is_on_stack(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
