"""Follows updates: judges before them, drops them, and scans what they wrote."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.cycle import investigation
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.gradients import GradientCheck, Scaling, parameters_of
from amp_guard.cycle.ranks import Ranks
from amp_guard.cycle.run import runs
from amp_guard.cycle.state_checks import Baseline, UpdateCheck
from amp_guard.cycle.tidying import Tidier
from amp_guard.cycle.verdict import judge
from amp_guard.cycle.window import Window
from amp_guard.trace import internals, modules, sites
from amp_guard.trace.patches import Arguments, Finish
from amp_guard.trace.sites import Site
from amp_guard.trace.tape import Entry
from amp_guard.vocabulary.notices import warn_once


def stands_down() -> bool:
    """Whether torch is capturing or transforming this code, and must not see ours."""
    if measure.capturing():
        warn_once("what is captured in a CUDA graph is not checked.")
        return True
    if internals.in_functorch():
        warn_once("code inside torch.func transforms is not recorded, so it is not replayed.")
        return True
    return torch.jit.is_tracing()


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
    def __init__(self, cycle: Cycle, tidier: Tidier) -> None:
        self._cycle, self._tidier = cycle, tidier
        self._update: _Update | None = None
        self._last: tuple[weakref.ref[Optimizer], Window] | None = None
        """The last update, until a backward follows it: another optimizer may share its step."""
        shield = cycle.instruments.shield
        self._end_shielded = shield(self._end)
        self._open_closure, self._close_closure = shield(self._enter), shield(self._leave)

    def scaler_step(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None:
        if not scaler.is_enabled() or self.is_running() or stands_down():
            return None
        optimizer = args[0] if args else kwargs["optimizer"]
        update = self._prepare(optimizer, None)
        window = self._cycle.window
        if self._cycle.covered and (scale := internals.loss_scale(scaler)) is not None:
            window.scale, window.scale_scan = scale, measure.scan_peaks([scale])
        scaling = Scaling(internals.found_inf(scaler, optimizer), self._cycle.config.min_scale)
        self._judge(update, scaling)
        self._begin(update)
        return self._end_shielded

    def step_begins(self, optimizer: Optimizer, call: Arguments, frame: FrameType) -> Any:
        if self.is_running():
            # Inside a scaler's step, which must see the gradients; or one optimizer in another.
            self._set_aside(optimizer)
            return None
        if self._update is not None or internals.current_node() is not None or stands_down():
            if internals.current_node() is not None:
                warn_once("an optimizer that steps during backward is not checked.")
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

    def before_backward(self) -> None:
        self._last = None
        self.catch_up()

    def before_parameter_write(self, parameter: torch.Tensor) -> None:
        window = self._cycle.window
        if window.backwards and not window.updated_by_hand and not window.abandoned:
            window.updated_by_hand = True
            if not self._cycle.run.optimizers and not self._cycle.ranks():
                self.judge_without_optimizer()
        if self._cycle.instruments.recorder.records_parameter_writes and not window.backwards:
            window.written[id(parameter)] = parameter

    def catch_up(self) -> None:
        """Count an update that the loop made by hand, or that was compiled, as a step."""
        cycle, window = self._cycle, self._cycle.window
        if not window.backwards or self._update is not None or cycle.run.optimizers:
            return
        if not (window.updated_by_hand or window.updated_unseen):
            return
        if not window.updated_by_hand and not cycle.run.hidden_updates:
            cycle.run.hidden_updates = True
            warn_once(
                "the weights are updated where the guard cannot see it, as in a compiled step. "
                "Gradients are judged after each backward, and no step can be dropped."
            )
        try:
            if cycle.covered and window.waiting:
                judge(cycle)
        finally:
            self._finish(None, window.site, had_state=False)

    def before_strict_norm(self, gradients: list[torch.Tensor]) -> None:
        """Clipping would raise first, and could not say where the value came from."""
        cycle, window = self._cycle, self._cycle.window
        if not window.backwards or window.gradients.seals or window.scale is not None:
            return
        clipped = set(map(id, gradients))
        parameters = [p for p in cycle.trainable() if id(p.grad) in clipped]
        self.judge_without_optimizer(parameters, ranks=cycle.ranks(), may_drop=True)
        for gradient in gradients if window.dropped else ():
            gradient.detach().zero_()

    def judge_without_optimizer(
        self,
        parameters: list[torch.Tensor] | None = None,
        ranks: Ranks | None = None,
        may_drop: bool = False,
    ) -> None:
        cycle, window = self._cycle, self._cycle.window
        parameters = cycle.trainable() if parameters is None else parameters
        cycle.seal(parameters, scaled=True)
        scaling = None if window.scale is None else Scaling(None, cycle.config.min_scale)
        gradients = GradientCheck(
            window.gradients, parameters, window.site, scale=window.scale_scan, scaling=scaling
        )
        checks = window.state_checks(cycle.run, window.site)
        judge(cycle, checks, gradients=gradients, ranks=ranks, may_drop=may_drop)

    def abandon(self) -> None:
        """The block is ending in the middle of an update."""
        update, self._update = self._update, None
        if update is not None:
            self._put_back(update)
            if not update.in_closure:
                self._leave_optimizer()

    def _prepare(self, optimizer: Optimizer, frame: FrameType | None) -> _Update:
        cycle, window = self._cycle, self._cycle.window
        window.trained |= self._last is not None and optimizer not in runs
        cycle.adopt(optimizer, trained=True)
        for block in cycle.blocks:
            block.trained = True
        window.dropped |= cycle.run.dropping
        cycle.run.dropping = False
        return _Update(optimizer, sites.here(), frame, bool(getattr(optimizer, "state", None)))

    def _judge(self, update: _Update, scaling: Scaling | None) -> None:
        cycle, window, optimizer = self._cycle, self._cycle.window, update.optimizer
        run = cycle.run
        is_new = optimizer not in run.optimizers
        partners = run.optimizers.setdefault(optimizer, weakref.WeakSet())
        first = self._last[0]() if self._last is not None else None
        shares_step = first is not None and first is not optimizer and first in run.optimizers
        if self._last is not None and first is not None and shares_step:
            run.optimizers[first].add(optimizer)
            window.incident, window.dropped = self._last[1].incident, self._last[1].dropped
        if cycle.config.level == 0 and not window.dropped:
            # The loop has caught the error, and is about to apply the gradients all the same.
            window.incident = None
        if not cycle.covered:
            return
        own, others = parameters_of([optimizer]), parameters_of(partners)
        if own and (is_new or not (window.models or shares_step)):
            self._find_hidden_model(own, search=is_new)
        unclaimed = []
        if is_new and window.backwards:
            claimed = set(map(id, parameters_of(run.optimizers)))
            unclaimed = [p for p in window.parameters() if id(p) not in claimed]
        cycle.seal(own, scaled=scaling is not None and scaling.found_inf is None)
        if scaling is None and (others or unclaimed):
            window.gradients.seal([*others, *unclaimed], scaled=False)
        gradients = GradientCheck(
            window.gradients,
            own,
            update.site,
            scale=window.scale_scan,
            scaling=scaling,
            partners=others,
            unclaimed=unclaimed,
        )
        if optimizer not in run.baselined:
            run.baselined.add(optimizer)
            window.waiting.insert(0, Baseline(UpdateCheck(run, optimizer, own, update.site)))
        if update.closures <= 1:
            self._show_state(own, is_new)
        checks = window.state_checks(run, update.site)
        # Once an optimizer has moved the weights, it is too late to drop the step.
        may_drop = update.closures <= 1 and not shares_step
        judge(cycle, checks, gradients=gradients, ranks=cycle.ranks(), may_drop=may_drop)

    def _find_hidden_model(self, parameters: list[torch.Tensor], *, search: bool) -> None:
        """The optimizer's model may have run inside compiled code, or before the block."""
        cycle, window = self._cycle, self._cycle.window
        found = [*cycle.run.models]
        if search:
            if any(parameter is parameters[0] for parameter in window.parameters()):
                return
            compiled = any(e.is_model and e.training is None for e in cycle.tape.entries)
            # The search is slow, and a loop may well train a bare tensor beside its model.
            owner = modules.owner_of(parameters[0]) if compiled or not window.models else None
            found = [] if owner is None else [owner]
        for model in found:
            cycle.adopt(model, trained=True)
            if window.backwards:
                cycle.note_hidden(model)
                window.hold(model, cycle.run, every_buffer=False, late=True)

    def _show_state(self, own: list[torch.Tensor], is_new: bool) -> None:
        cycle = self._cycle
        if cycle.is_shown("buffers"):
            buffers = [buffer for model in cycle.window.models for buffer in model.buffers()]
            cycle.show("buffers", cycle.names(buffers), buffers)
        if cycle.is_shown("params"):
            # At its first step, other optimizers may have yet to show which parameters are theirs.
            claimed = set(map(id, parameters_of(cycle.run.optimizers)))
            rest = (p for p in cycle.window.parameters() if id(p) not in claimed)
            parameters = [*own, *(p for p in rest if not (is_new and p.requires_grad))]
            names = cycle.names(parameters)
            cycle.show("params", names, parameters)
            if cycle.watcher is not None:
                cycle.watcher.before_update(cycle.run.step, names, parameters)
                cycle.window.watched = names, parameters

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

        internals.hide_from_dynamo(followed.__code__, callees=False)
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
        self._finish(update.optimizer, update.site, had_state=update.had_state)

    def _finish(self, optimizer: Optimizer | None, site: Site, *, had_state: bool) -> None:
        cycle, window, run = self._cycle, self._cycle.window, self._cycle.run
        parameters = cycle.trainable() if optimizer is None else parameters_of([optimizer])
        try:
            if cycle.covered:
                self._check_update(optimizer, parameters, site, had_state)
        finally:
            if cycle.covered:
                self._count(window)
            run.step += 1
            if optimizer is not None and (self._last is None or self._last[0]() is optimizer):
                self._last = (
                    weakref.ref(optimizer),
                    Window(incident=window.incident, dropped=window.dropped),
                )
            self._release(window, parameters)

    def _check_update(
        self,
        optimizer: Optimizer | None,
        parameters: list[torch.Tensor],
        site: Site,
        had_state: bool,
    ) -> None:
        cycle, window, watcher = self._cycle, self._cycle.window, self._cycle.watcher
        if window.dropped:
            window.restore()
        if window.dropped or window.overflowed:
            return None if watcher is None else watcher.discard_update()
        if watcher is not None and window.watched is not None:
            watcher.after_update(cycle.run.step, *window.watched)
        check = UpdateCheck(cycle.run, optimizer, parameters, site, had_state=had_state)
        if cycle.config.level >= 2:
            labels = check.labels()[len(parameters) :]
            names = [cycle.catalog().tensor(owner) + suffix for owner, suffix in labels]
            cycle.log("state", names, check.tensors[len(parameters) :])
        if not check.scan.ready:
            check.late = True
            cycle.late.append(check)
        elif cycle.ranks() is None:
            if watcher is not None or cycle.run.known or not check.scan.finite:
                judge(cycle, [check])
        elif harms := check.harms(cycle.run.step):
            # Now, while the gradients are there; the ranks hear of it at the next step.
            cycle.carried = investigation.investigate(cycle, harms)

    def _count(self, window: Window) -> None:
        run = self._cycle.run
        run.overflowed = window.overflowed
        run.skipped_steps += window.overflowed or window.dropped
        run.dropped_steps += window.dropped
        if not (window.dropped or window.overflowed or window.incident):
            run.dropped_in_a_row = 0
        if window.incident is None and not self._cycle.carried:
            run.latest, run.streak, run.ruined = None, 0, False
        run.history.append(window.record(run.step))
        if self._cycle.config.depth != "step" and window.probes.peaks:
            run.peaks.add(run.step, window.probes.peaks)
            run.largest_output = window.probes.largest

    def _release(self, window: Window, parameters: list[torch.Tensor]) -> None:
        cycle, tape = self._cycle, self._cycle.tape
        roots = {e.function for e in tape.entries if isinstance(e.function, nn.Module)}
        if len(roots) > 1:
            updated = set(map(id, parameters))
            stale = {root for root in roots if any(id(p) in updated for p in root.parameters())}

            def is_stale(entry: Entry) -> bool:
                return entry.is_model and (entry.training is None or entry.function in stale)

            tape.end_step(is_stale)
        else:
            tape.end_step()
        tracer = cycle.instruments.tracer
        if tracer is not None:
            tracer.end_step()
        self._tidier.reset()
        cycle.open_window()
        if tape.entries:
            cycle.window.models, cycle.window.trained = dict(window.models), True


def _is_on_stack(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
