"""Follows the loss: its scaling, its backward pass, and edits of the gradients after it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_guard.checks.detectors import HeldFailure
from amp_guard.core.context import Context
from amp_guard.core.handled import unhandled
from amp_guard.core.judge import Judge, SyncPoint
from amp_guard.core.listeners import Listeners
from amp_guard.core.registry import record_of
from amp_guard.core.router import Finish
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.hooks import call_sites, compat, patches
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.measure.gradients import Gradients, GradScan
from amp_guard.trace.nested import tensors_in

_CLEARS = ("zero_", "_foreach_zero_")


class BackwardHandlers:
    """Has no state of its own: it tells the step what has happened, and the judge what to check."""

    def __init__(
        self,
        context: Context,
        judge: Judge,
        listeners: Listeners,
        count_update_by_hand: Callable[[], None],
    ) -> None:
        self._listeners, self._count_update_by_hand = listeners, count_update_by_hand
        self._context, self._judge = context, judge

    def scale(self, function: Any, args: Any, kwargs: Any) -> Finish:
        scaler, losses = args[0], tensors_in(args[1] if len(args) > 1 else kwargs)

        def note(result: Any, ok: bool) -> None:
            scale, results = compat.loss_scale(scaler), tensors_in(result)
            if self._context.covered and scale is not None and len(results) == len(losses):
                self._context.step.note_scaling(scale, losses, results)

        return note

    def zero_scale(self, function: Any, args: Any, kwargs: Any) -> Finish:
        optimizer, loss = args[0], _argument(args, kwargs, 1, "value")

        def note(result: Any, ok: bool) -> None:
            if ok and self._context.covered and result is not loss:
                scale = torch.tensor(float(optimizer.loss_scale), device="cpu")
                self._context.step.note_scaling(scale, [loss], [result])

        return note

    def note_training(self) -> None:
        self._context.blocks.note_training()
        self._context.step.recording.note_training()

    def backward(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        context = self._context
        if context.blocks.check_leftovers or not context.step.recording.has_training:
            self.note_training()
        if context.step.backwards:
            self._count_update_by_hand()
        step, leftover = context.step, None
        if not context.covered:
            step.forget_last_update()
            return None
        if step.backwards and step.abandoned:
            self._start_over()
        if context.run.overflowed and not step.backwards:
            leftover = GradScan.of_peaks(context.trainable())
        losses = step.begin_backward(function, args, kwargs, leftover)
        self._judge.add(losses)
        if context.has_listeners:
            roots = args[0] if args else kwargs.get("tensors")
            self._listeners.call_awake(lambda each, view: each.before_backward(view, roots))
        if context.observers is not None and context.observers.wants("loss"):
            for loss in losses:
                context.observers.show("loss", ["loss"], [loss.tensor])
        return self._after_backward

    def _after_backward(self, result: Any, ok: bool) -> None:
        context, step = self._context, self._context.step
        if not ok:
            return
        step.end_backward(context.trainable)
        if context.has_listeners:
            self._listeners.call_awake(lambda each, view: each.after_backward(view))
        if step.restarts:
            self._listeners.call_all(lambda each, view: each.after_restart(view))
        if context.run.hidden_updates:
            self._judge.sync_gradients(SyncPoint.DURING_UPDATE, context.trainable())

    def _start_over(self) -> None:
        """The loop has thrown its gradients away, and the earlier backward passes with them."""
        context, step = self._context, self._context.step
        if not context.has_peers():
            self._judge.sync(SyncPoint.ABANDONED, step.state_checks(context.run, step.site))
        elif any(unhandled(loss.failures(context.run), step) for loss in step.losses):
            return
        self._judge.discard(step.losses)
        step.start_over(context.run)

    def unscale(self, function: Any, args: Any, kwargs: Any) -> Finish:
        optimizer = _argument(args, kwargs, 1, "optimizer")

        def scan(result: Any, ok: bool) -> None:
            context = self._context
            if ok and context.covered:
                context.step.gradients.note_unscaled(parameters_of([optimizer]))
                if context.needs_gradient_peaks():
                    context.scan_gradients([], False)

        return scan

    def grad_norm(self, function: Any, args: Any, kwargs: Any) -> None:
        if _argument(args, kwargs, 2, "error_if_nonfinite") and type(args[0]) is list:
            given = set(map(id, args[0]))
            self._before_strict_norm([p for p in self._context.trainable() if id(p.grad) in given])

    def clip_norm(self, function: Any, args: Any, kwargs: Any) -> Finish:
        if _argument(args, kwargs, 3, "error_if_nonfinite") and type(args[0]) is list:
            self._before_strict_norm(args[0])
        bound = _argument(args, kwargs, 1, "max_norm")
        context, gradients = self._context, self._context.step.gradients
        is_first = context.step.backwards and not (gradients.scans or gradients.is_clipped)
        scan = None
        if is_first and args and type(args[0]) is list and not context.needs_gradient_peaks():
            patches.thread.norm_reader = scan = partial(context.scan_gradients, args[0], True)
        else:
            self._before_clipping(args, bound)
        if isinstance(bound, float) and bound != bound:
            bad = [BadTensor("max_norm", None, value=bound)]
            failure = Failure(
                FailureKind.HYPERPARAMETER, self._context.run.step, call_sites.here(), bad
            )
            self._judge.add([HeldFailure(failure)])

        def after_clipping(norm: Tensor | None, ok: bool) -> None:
            patches.thread.norm_reader = None
            if scan is not None and not gradients.scans:
                scan()  # Clipping has raised, or has taken its norm in a way that was not seen.
            # The norm of finite gradients may overflow, and only inf / inf makes NaN of that.
            is_unbounded = type(bound) is float and bound == math.inf
            gradients.note_clipping(bound, False, norm if is_unbounded else None)

        return after_clipping

    def clip_with_norm(self, function: Any, args: Any, kwargs: Any) -> None:
        bound = _argument(args, kwargs, 1, "max_norm")
        norm = _argument(args, kwargs, 2, "total_norm")
        self._before_clipping(args, bound).note_clipping(bound, False, norm)

    def clip_value(self, function: Any, args: Any, kwargs: Any) -> None:
        bound = _argument(args, kwargs, 1, "clip_value")
        self._before_clipping(args, bound).note_clipping(bound, True, None)

    def _before_clipping(self, args: Any, bound: object) -> Gradients:
        context, gradients = self._context, self._context.step.gradients
        if context.step.backwards and args and type(args[0]) is list:
            # One scan serves a loop that clips layer by layer.
            context.scan_gradients(context.trainable() if gradients.is_clipped else args[0], True)
            self._listeners.call_awake(
                lambda each, view: each.before_clipping(view, args[0], bound)
            )
        return gradients

    def _before_strict_norm(self, parameters: list[Tensor]) -> None:
        """Clipping would raise first, and could not say where the value came from."""
        step = self._context.step
        if step.backwards and not step.gradients.scans and step.scale is None:
            self._judge.sync_gradients(SyncPoint.BEFORE_UPDATE, parameters, agree=True)
            for parameter in parameters:
                if step.dropped and parameter.grad is not None:
                    parameter.grad.detach().zero_()

    def zero_grad(self, function: Any, args: Any, kwargs: Any) -> None:
        if self._context.step.backwards:
            self._context.step.note_zeroing()

    def gradient_write(self, name: str) -> None:
        context, step = self._context, self._context.step
        if not step.backwards:
            return
        if name in _CLEARS:
            step.note_zeroing()
        elif not step.gradients.edited:
            context.scan_gradients(context.trainable(), True)
        step.gradients.note_edit(clamps="clamp" in name or "clip" in name)

    def other_write(self, tensor: Tensor, name: str) -> None:
        """It may be optimizer state, or a gradient that the loop has kept from an earlier step."""
        for optimizer in self._context.run.optimizers:
            record_of(optimizer).optimizer_plan.note_write(tensor)
        self._listeners.call_awake(lambda each, view: each.before_other_write(view, tensor))
        gradients = self._context.step.gradients
        if not gradients.edited and gradients.covers(tensor):
            self.gradient_write(name)


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
