"""One call of an optimizer's or a scaler's `step`, while it runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.checks import hyperparameters
from amp_guard.checks.gradients import GradientCheck, Scaling
from amp_guard.checks.optimizer_plan import UpdateCheck
from amp_guard.core import discovery
from amp_guard.core.context import Context
from amp_guard.core.judge import Judge, SyncPoint
from amp_guard.core.registry import record_of
from amp_guard.core.run_state import RunState
from amp_guard.core.step import Step
from amp_guard.hooks import call_sites, compat, skipping
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.measure.ranks import Ranks
from amp_guard.vocabulary.notices import own_failure, warn_once


class Update:
    """Owns its checks, and the gradients that are hidden from the optimizer."""

    shares_step = False
    """Another optimizer has stepped on the same gradients."""
    ranks: Ranks | None = None
    gradients: GradientCheck | None = None
    written: UpdateCheck | None = None
    """Its scan begins with `parameters`."""
    may_be_skipped = False
    _closures = 0
    _undo_skip: Callable[[], None] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self._site = optimizer, call_sites.here(3)
        self.parameters = parameters_of([optimizer])
        self.record = record_of(optimizer)
        self.had_state = bool(getattr(optimizer, "state", None))
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._states: list[tuple[dict[str, Any], dict[str, Any]]] = []

    @property
    def partners(self) -> list[Optimizer]:
        return list(self.record.related) if self.record.has_partners else []

    def count_closure(self) -> int:
        self.put_back_gradients()
        self._closures += 1
        return self._closures

    def join(self, context: Context) -> None:
        """Enter a run that is new to the optimizer, or a step that has had an update or a fault."""
        step, run = context.step, context.run
        self.record.has_stepped_in = run
        run.optimizers.add(self.optimizer)
        self.shares_step = step.last_update is not None and step.share_with(self.optimizer, run)
        if step.incident is not None and context.config.level == 0:
            step.forget_caught_error()

    def judge(self, context: Context, judge: Judge, scaling: Scaling | None, is_new: bool) -> None:
        step, run = context.step, context.run
        own, plan = self.parameters, self.record.optimizer_plan
        self.ranks = judge.ranks_for(own) if compat.has_process_group() else None
        if not context.covered:
            plan.distrust_state()
            # Other ranks may count their steps differently, and be waiting.
            return judge.flush_weights(self.ranks)
        if (observers := context.observers) is not None and self._closures <= 1:
            try:
                # At its first step, other optimizers may have yet to show what is theirs.
                rest = discovery.unclaimed(step, run) if observers.wants("params") else []
                shown = own + [p for p in rest if not (is_new and p.requires_grad)]
                observers.before_update(step, shown)
            except Exception as error:
                own_failure("the weights could not be watched", error)
        try:
            flat = self.ranks.flat_share if self.ranks else 0.0
            if baselines := plan.prepare(run, self.optimizer, own, self._site, flat):
                judge.add_baselines(baselines)
            if settings := hyperparameters.check(self.optimizer, self._site):
                judge.add(settings)
        except Exception as error:
            own_failure("an optimizer's settings and state could not be checked", error)
        if not (step.backwards or self.shares_step) and step.missed_backward(own):
            warn_once(
                "the gradients come from a backward pass that the guard did not see, such as a "
                "direct call of the autograd engine. They are checked, but the loss is not."
            )
        partners = parameters_of(self.record.related) if self.record.has_partners else []
        unclaimed = discovery.unclaimed(step, run) if is_new and step.backwards else []
        if is_new and any("main_grad" in vars(p) for p in step.parameters()):
            warn_once(
                "the parameters have a main_grad, as in Megatron. It is not checked: only the "
                "loss, and the gradients and weights that the torch optimizer is given, are."
            )
        context.scan_gradients(own, scaling is not None and scaling.found_inf is None)
        if scaling is None and (partners or unclaimed):
            step.gradients.scan(partners + unclaimed, False, False, step.recording.exposures)
        self.gradients = check = GradientCheck(
            step.gradients,
            own,
            self._site,
            step.scale,
            scaling,
            partners,
            unclaimed,
            plan.shard_shares,
        )
        point, left_to = SyncPoint.BEFORE_UPDATE, None
        if self._closures > 1 and _has_line_search(self.optimizer):
            point, left_to = SyncPoint.TRIAL, self.optimizer
        elif self.shares_step or self._closures > 1:
            point = SyncPoint.DURING_UPDATE
        elif scaling is None and not type(self.optimizer).step.__module__.startswith("torch."):
            # It may pass over bad gradients itself, which torch's own optimizers never do.
            left_to = None if context.may_skip else self.optimizer
        judge.sync(point, step.state_checks(run, self._site, check), check, self.ranks, left_to)

    def skip_if_dropped(self, optimizer: Optimizer, step: Step) -> None:
        self.may_be_skipped = True
        self._undo_skip = skipping.skip_step_if(optimizer, lambda: step.dropped)

    def close(self) -> None:
        """Undo what was done to skip the step. Only one that `may_be_skipped` needs this."""
        if self._undo_skip is not None:
            self._undo_skip()
        self.put_back_gradients()

    def hide_gradients(self, optimizer: Optimizer) -> None:
        """An optimizer passes over a parameter with no gradient; with zeros it would decay it."""
        self.may_be_skipped = True
        if not self._states:
            # L-BFGS counts an evaluation even then.
            states = getattr(optimizer, "state", {}).values()
            self._states = [(state, dict(state)) for state in states if type(state) is dict]
        for parameter in parameters_of([optimizer]):
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def put_back_gradients(self) -> None:
        """As zeros, because the loop may read them, or may add to them."""
        if self._states and not self.had_state:
            self.optimizer.state.clear()
        while self._states:
            state, before = self._states.pop()
            state.update(before)
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient.detach().zero_()

    def check(self, context: Context, judge: Judge) -> None:
        """Have what the update has written judged, now or when the weights are next read."""
        peak = self.gradients.applied_peak() if self.gradients else None
        plan, run, own = self.record.optimizer_plan, context.run, self.parameters
        self.written = check = plan.check(
            run, self.optimizer, own, self._site, peak, context.reads_weights
        )
        if check is not None:
            check.had_state, check.unread_since = self.had_state, judge.unread.remove(plan)
            return judge.add_update(check, self.ranks)
        if checks := judge.unread.add(plan, self.optimizer, own, run, self._site):
            judge.add(checks)
        if context.observers and self.ranks is None and not any(map(measure.is_deferred, own)):
            judge.sync(SyncPoint.AFTER_UPDATE)


def _has_line_search(optimizer: Optimizer) -> bool:
    return any("line_search" in key and value for key, value in optimizer.param_groups[0].items())


def check_by_hand(run: RunState, parameters: list[Tensor], site: Site) -> UpdateCheck:
    """Of an update that the loop made itself."""
    scan = measure.scan_peaks(parameters)
    check = UpdateCheck(run, None, list(map(id, parameters)), [], scan, site)
    check.parameters = parameters
    return check


def leave_unfinished(context: Context, parameters: list[Tensor]) -> None:
    """The block ends before the update. If the step was dropped, leave that nothing to apply."""
    step, run = context.step, context.run
    step.count_passed_updates(run)
    run.leave_unfinished(dropped=step.dropped, abandoned=step.abandoned)
    if step.dropped:
        step.restore()
    elif context.may_skip:
        for model, plan in step.plans.items():
            plan.snapshot.keep_while_accumulating(model)
    if not step.dropped or step.abandoned:
        return
    for parameter in parameters:
        if step.scale is None:
            parameter.grad = None
        elif parameter.grad is not None and parameter.grad.layout is torch.strided:
            # A scaler refuses to step without gradients, and skips a step with these.
            parameter.grad.detach().fill_(math.inf)
