"""Follows the loss: its scaling, its backward pass, and edits of the gradients after it."""

import weakref
from functools import partial
from typing import Any

import torch

from amp_guard import measure
from amp_guard.cycle import by_hand
from amp_guard.cycle.before_update import judge_without_optimizer
from amp_guard.cycle.checks import LossCheck, is_floating
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.gradients import Seal, parameters_of
from amp_guard.cycle.instruments import stands_down
from amp_guard.cycle.updates import Updates
from amp_guard.cycle.verdict import judge
from amp_guard.hooks import call_sites, compat, patches
from amp_guard.hooks.patches import Finish
from amp_guard.replay.recording import Reference
from amp_guard.trace.nested import tensors_in

_CLEARS = ("zero_", "_foreach_zero_")
_MOST_SCALED = 16


class Backward:
    def __init__(self, cycle: Cycle, updates: Updates) -> None:
        self._cycle, self._updates = cycle, updates
        self._scaled: list[tuple[weakref.ref[torch.Tensor], torch.Tensor, Reference]] = []
        """Each scaled loss since the last backward, with the loss itself."""
        self._running = False
        shield = cycle.instruments.shield
        self._after_scale, self._after = shield(self._note_scale), shield(self._leave_backward)
        self._after_unscale = shield(self._seal_unscaled)

    def scale(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None:
        if not (self._cycle.covered and scaler.is_enabled()) or stands_down():
            return None
        losses = tensors_in((args, kwargs))
        self._cycle.instruments.lift()
        return partial(self._after_scale, scaler, losses)

    def unscale(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None:
        if not (self._cycle.covered and scaler.is_enabled()) or self._updates.is_running():
            return None
        optimizer = args[0] if args else kwargs["optimizer"]
        self._cycle.instruments.lift()
        return partial(self._after_unscale, optimizer)

    def backward(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        cycle = self._cycle
        # A reentrant checkpoint runs a backward inside the backward, and a mode calls us twice.
        if self._running or self._updates.is_running() or stands_down():
            return None
        for block in cycle.blocks:
            block.trained = True
        cycle.instruments.recorder.records_parameter_writes = True
        cycle.last_update = None
        by_hand.catch_up(cycle)
        scaled, self._scaled = self._scaled, []
        if cycle.covered:
            self._start_over_if_abandoned()
            self._record(function, args, kwargs, scaled)
        deaf, patches.thread.deaf, self._running = patches.thread.deaf, True, True
        cycle.instruments.lift()
        return partial(self._after, deaf)

    def before_gradient_write(self, name: str) -> None:
        cycle, window = self._cycle, self._cycle.window
        if not window.backwards:
            return
        if name in _CLEARS:
            window.zeroed = True
        elif not window.gradients.edits:
            cycle.seal(cycle.trainable(), scaled=True)
        window.gradients.edits.add(name)

    def _note_scale(self, scaler: Any, losses: list[torch.Tensor], result: Any, ok: bool) -> None:
        cycle, tape = self._cycle, self._cycle.tape
        cycle.instruments.lower()
        scale, results = compat.loss_scale(scaler), tensors_in(result)
        if scale is None or len(results) != len(losses):
            return
        if cycle.window.scale is None:
            cycle.window.scale, cycle.window.scale_scan = scale, measure.scan_peaks([scale])
        for loss, scaled in zip(losses, results, strict=True):
            self._scaled.append((weakref.ref(scaled), loss.detach(), tape.reference(loss)))
            tape.finish(tape.add(_scale, "scale", (loss, scale), {}, call_sites.here()), scaled)
        del self._scaled[:-_MOST_SCALED]

    def _seal_unscaled(self, optimizer: Any, result: Any, ok: bool) -> None:
        self._cycle.instruments.lower()
        if ok and not stands_down():
            self._cycle.seal(parameters_of([optimizer]), scaled=False)

    def _record(self, function: Any, args: Any, kwargs: Any, scaled: list[Any]) -> None:
        cycle, window, tape = self._cycle, self._cycle.window, self._cycle.tape
        if cycle.run.overflowed and not window.backwards:
            window.gradients.leftover = Seal.of_peaks(cycle.trainable())
        window.gradients.reopen()
        window.backwards += 1
        window.site = call_sites.here()
        roots = tensors_in(args[0] if args else kwargs.get("tensors"))
        exact = [item for item in scaled if any(item[0]() is root for root in roots)]
        losses = [(loss, wanted) for _, loss, wanted in exact or scaled[-1:]]
        for loss, wanted in losses or [(root, tape.reference(root)) for root in roots]:
            if loss.numel() == 1 and is_floating(loss):
                check = LossCheck(loss, wanted, window.site)
                window.losses.append(check)
                window.waiting.append(check)
                if cycle.is_shown("loss"):
                    cycle.show("loss", ["loss"], [loss], check.scan)
        tape.add(function, "backward", args, kwargs, window.site).is_backward = True

    def _leave_backward(self, deaf: bool, result: Any, ok: bool) -> None:
        cycle, window = self._cycle, self._cycle.window
        patches.thread.deaf, self._running = deaf, False
        cycle.instruments.lower()
        if not (ok and cycle.covered):
            return
        trained = (p for model in window.models for p in model.parameters() if p.is_leaf)
        window.post_sentinel(trained if window.trained and window.models else cycle.trainable())
        last = window.losses[-1] if window.losses else None
        bad = last is not None and last.scan.ready and not last.scan.finite
        if cycle.run.hidden_updates:
            judge_without_optimizer(cycle)
        elif bad and window.trained and not cycle.inside_root and not cycle.waits_for_update():
            judge(cycle, window.state_checks(cycle.run, window.site))

    def _start_over_if_abandoned(self) -> None:
        """The loop has thrown its gradients away, and the earlier backward passes with them."""
        cycle, window, tape = self._cycle, self._cycle.window, self._cycle.tape
        if not window.abandoned:
            return
        if cycle.ranks() is None:
            judge(cycle, window.state_checks(cycle.run, window.site), may_drop=True)
        elif not all(loss.scan.finite for loss in window.losses):
            return
        if window.dropped:
            cycle.run.skipped_steps += 1
            cycle.run.dropped_steps += 1
            window.restore()
        window.forget_backward()
        window.incident, window.dropped = None, False
        tape.keep([entry for entry in tape.entries if not entry.is_backward])
        tape.keep(tape.needed())


def _scale(loss: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return loss * scale.to(loss.device)
