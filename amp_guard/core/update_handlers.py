"""Follows an update, by an optimizer, a scaler or the loop itself, to the end of its step."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from amp_guard.checks.gradients import Scaling
from amp_guard.core import alerting, discovery
from amp_guard.core.context import Context
from amp_guard.core.judge import Judge, SyncPoint
from amp_guard.core.listeners import Listeners
from amp_guard.core.registry import record_of
from amp_guard.core.router import Finish
from amp_guard.core.step import Outcome, Step
from amp_guard.core.update import Update, check_by_hand
from amp_guard.core.zero_update import ZeroUpdate
from amp_guard.hooks import compat
from amp_guard.vocabulary.notices import own_failure


class UpdateHandlers:
    """Owns the update that is running. The monitor owns the context, so it passes in the two
    functions that change it: `adopt` may switch the run, and `open_step` opens the next step."""

    def __init__(
        self,
        context: Context,
        judge: Judge,
        listeners: Listeners,
        adopt: Callable[[nn.Module | Optimizer, bool], None],
        open_step: Callable[[Step, bool], None],
    ) -> None:
        self._context, self._judge, self._listeners = context, judge, listeners
        self._adopt, self._open_step = adopt, open_step
        self._update: Update | None = None

    def close(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            update.close()

    def scaler_step(self, function: Any, args: Any, kwargs: Any) -> Finish:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs["optimizer"]
        self._judge_update(Update(optimizer), scaler)
        return self._end_update

    def optimizer_step(self, optimizer: Optimizer, has_closure: bool, _: None) -> Finish:
        context = self._context
        self._update = update = Update(optimizer)
        if has_closure:
            self._enter_run(update)
            if context.may_skip or context.config.watch:
                update.skip_if_dropped(optimizer, context.step)
        else:
            self._judge_update(update)
            if context.step.outcome:
                self.inner_step(optimizer)
        return self._end_update

    def zero_step(self, function: Any, args: Any, kwargs: Any) -> Finish:
        self._judge_update(ZeroUpdate(args[0]))
        return self._end_update

    def inner_step(self, optimizer: Optimizer, *call: Any) -> None:
        """Only now, because a scaler's step must see the gradients."""
        if self._context.step.outcome and self._context.step.dropped and self._update:
            self._update.hide_gradients(optimizer)
            self._update.skip_if_dropped(optimizer, self._context.step)

    def closure_call(self, *call: Any) -> None:
        if self._update is not None and self._update.count_closure() > 1:
            self._judge.settle_trial()
            self._judge.discard(self._context.step.losses)
            self._context.step.forget_backward()
            self._context.step.recording.clear()

    def closure_return(self, *call: Any) -> Finish:
        if self._update is not None:
            self._judge_update(self._update)
            if self._context.step.dropped:
                self._update.hide_gradients(self._update.optimizer)
        return self._end_update

    def _enter_run(self, update: Update) -> None:
        """Make the optimizer's run the present one, with any drop that an earlier block left."""
        context = self._context
        self._adopt(update.optimizer, True)
        context.blocks.note_training()
        if context.run.take_drop():
            context.step.drop()

    def _judge_update(self, update: Update, scaler: Any = None) -> None:
        """Judge all that can be while the weights are still good."""
        context, judge, step, self._update = self._context, self._judge, self._context.step, update
        is_usual = step.trained and step.backwards and update.record.run is context.run
        if not is_usual or context.run.drop_next_update:
            self._enter_run(update)
        scaling = None
        if scaler is not None:
            if context.covered and (scale := compat.loss_scale(scaler)) is not None:
                step.note_scaling(scale, [], [])
            scaling = Scaling(compat.found_inf(scaler, update.optimizer), context.config.min_scale)
        is_new = update.record.has_stepped_in is not context.run
        if is_new or step.last_update or step.incident or update.shares_step:
            update.join(context)
        if context.covered and (is_new or not (step.models or update.shares_step)):
            for model in discovery.hidden_models(update.parameters, step, context.run, is_new):
                self._adopt(model, True)
                if step.backwards and model not in step.plans:
                    discovery.note_hidden(model, step)
                    baselines = step.hold(model, record_of(model), context.may_skip, late=True)
                    judge.add_baselines(baselines)
        update.judge(context, judge, scaling, is_new)
        if context.has_listeners:
            self._before_update(update)

    def _before_update(self, update: Update | None) -> None:
        context, run = self._context, self._context.run
        if run.held_alert is not None and not run.groups_met:
            # The ranks train apart, so none waits for this one.
            alerting.stop(run.held_alert, context)
        context.step.measure(None if update is None else update.gradients)
        self._listeners.call_awake(lambda each, view: each.before_update(view, update))

    def _end_update(self, result: Any, ok: bool) -> None:
        update, self._update = self._update, None
        if update is None:
            return
        if self._context.step.outcome is Outcome.DROPPED:
            update.hide_gradients(update.optimizer)
        if update.may_be_skipped:
            update.close()
        try:
            if self._judge.trial:
                self._judge.settle_trial()
        finally:
            if self._context.step.is_postponed:
                update.check(self._context, self._judge)
                self._context.step.pass_update()
            else:
                self._finish_step(update)

    def write_by_hand(self) -> None:
        """With no optimizer, the loop is about to write a parameter that has a gradient."""
        context = self._context
        if context.step.note_update_by_hand():
            self._judge.sync_gradients(SyncPoint.DURING_UPDATE, context.trainable(), agree=True)
            self._before_update(None)

    def count_update_by_hand(self) -> None:
        step, run = self._context.step, self._context.run
        if step.backwards and not run.optimizers and (step.updated_by_hand or step.updated_unseen):
            if not step.updated_by_hand:
                run.note_hidden_update()
            try:
                if self._context.covered and self._judge.pending:
                    self._judge.sync(SyncPoint.AFTER_UPDATE)
            finally:
                self._finish_step(None)

    def _finish_step(self, update: Update | None) -> None:
        """Scan what the update wrote, count the step, and release it."""
        context, step, run = self._context, self._context.step, self._context.run
        optimizer = None if update is None else update.optimizer
        parameters = context.trainable() if update is None else update.parameters
        try:
            if context.covered:
                step.measure(None if update is None else update.gradients)
                if step.outcome:
                    if step.dropped:
                        step.restore()
                        self._judge.after_dropped_update()
                    self._listeners.call_all(lambda each, view: each.after_skip(view))
                if context.observers is not None:
                    try:
                        context.observers.after_update(step, optimizer, parameters)
                    except Exception as error:
                        own_failure("the weights could not be watched", error)
                if update is not None and not step.outcome:
                    update.check(context, self._judge)
                elif not step.outcome:
                    # At once, while the recording can still show how the loop computed it.
                    self._judge.sync(
                        SyncPoint.AFTER_UPDATE, [check_by_hand(run, parameters, step.site)]
                    )
                if context.has_listeners:
                    self._listeners.call_awake(lambda each, view: each.after_update(view, update))
        finally:
            if context.covered:
                harmful = step.incident is not None or (
                    bool(self._judge.pending) and self._judge.holds_failure()
                )
                dropped = step.outcome is Outcome.DROPPED
                run.commit(step.record(run.step), step.gradients.scans, dropped, harmful)
                if context.config.depth != "step" and step.probes.peaks:
                    run.add_peaks(step.probes.peaks, step.probes.largest)
            self._open_step(step.after_update(optimizer, parameters), True)
