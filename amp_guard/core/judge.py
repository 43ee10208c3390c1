"""The one road from pending checks to an action, for non-finite values and watchpoints alike."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.checks.detectors import Check, HeldFailure, LossCheck, OutputCheck, WrittenCheck
from amp_guard.checks.gradients import GradientCheck, Scaling
from amp_guard.checks.optimizer_plan import UpdateCheck
from amp_guard.checks.unread_weights import UnreadWeights
from amp_guard.core import actions, discovery, policy, readback
from amp_guard.core.alerting import stop_together
from amp_guard.core.context import Context
from amp_guard.core.diagnosis import diagnose, failed_step
from amp_guard.core.exported import alert_of_exported
from amp_guard.core.handled import of_another_model, split_exported, unhandled
from amp_guard.core.policy import Action, Decision, Fault, Repairs, Situation
from amp_guard.core.repairer import Repairer, RepairView
from amp_guard.core.strict import OpDetector
from amp_guard.core.trial import Trial, begin_trial
from amp_guard.diagnose.diagnosis import Diagnosis, FailureKind, Remedy, Reported
from amp_guard.diagnose.failure import Failure
from amp_guard.diagnose.findings import count_damage
from amp_guard.diagnose.user_errors import failure_behind
from amp_guard.hooks import call_sites, compat, patches
from amp_guard.hooks.call_sites import NOWHERE
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.measure.ranks import Ranks
from amp_guard.replay.calls import Slot
from amp_guard.trace.events import OpEvent, Taint

_MOST_OUTPUTS = 6


class SyncPoint(enum.Enum):
    """Where a step is judged. With each: whether the step can still be skipped, and whether it
    lies between two of the ranks' agreements, so that what concerns all of them has to wait."""

    BEFORE_UPDATE = "before_update", True, False
    DURING_UPDATE = "during_update", False, False
    """An optimizer, or the loop itself, has begun to move the weights."""
    TRIAL = "trial", False, False
    """A line search is trying a point, which it may reject."""
    AFTER_UPDATE = "after_update", False, False
    EARLY = "early", False, True
    """A bad loss or output, with no update in sight."""
    ABANDONED = "abandoned", True, True
    """The loop has thrown its gradients away."""
    FLUSH = "flush", False, False
    """A block ends, or a checkpoint is about to be written."""

    def __init__(self, _: str, can_skip: bool, is_local: bool) -> None:
        self.can_skip, self.is_local = can_skip, is_local


class Judge:
    """Owns the queue of checks that have been scanned and not yet judged."""

    def __init__(self, context: Context, repairer: type[Repairer]) -> None:
        self._context, self._repairer = context, repairer
        self.pending: list[Check] = []
        self.unread = UnreadWeights()
        self.trial: Trial | None = None
        """What the running optimizer has been left to deal with."""
        self._reduced: dict[int, Any] = {}
        """The group of each parameter whose gradient the loop has all-reduced."""
        self._ops = OpDetector()

    def add(self, checks: Sequence[Check]) -> None:
        self.pending += checks

    def add_baselines(self, checks: Sequence[Check]) -> None:
        self.pending[:0] = checks

    def discard(self, checks: Sequence[Check]) -> None:
        self.pending = [check for check in self.pending if check not in checks]

    def clear(self) -> None:
        self.pending, self.trial, self._reduced, self._ops = [], None, {}, OpDetector()
        self.unread = UnreadWeights()

    def repairer(self) -> Repairer:
        return self._context.run.listener(self._repairer)

    def after_dropped_update(self) -> None:
        if self._context.config.recover:
            self.repairer().after_dropped_update(RepairView(self._context))

    def holds_failure(self) -> bool:
        return HeldFailure in map(type, self.pending)

    def wanted_slots(self) -> list[Slot]:
        return [s for c in self.pending if isinstance(c, OutputCheck) for s in c.slots()]

    def gradient_reduced(self, parameter: Tensor, group: Any) -> None:
        self._reduced[id(parameter)] = group

    def ranks_for(self, parameters: list[Tensor]) -> Ranks | None:
        context = self._context
        if not (compat.has_process_group() and context.has_peers()):
            return None
        models = {**context.run.models, **context.step.models}
        return discovery.joined_ranks(parameters, models, self._reduced)

    def sync(
        self,
        point: SyncPoint,
        checks: Sequence[Check] = (),
        gradients: GradientCheck | None = None,
        ranks: Ranks | None = None,
        left_to: Optimizer | None = None,
    ) -> None:
        """Read and judge `checks` and all that is pending. On a GPU, this is the one wait.

        With `ranks`, every one of them must be here too. Bad gradients may be `left_to` an
        optimizer, and are then judged by `settle_trial`.
        """
        context, due, self.pending = self._context, self.pending, []
        if point.is_local and context.has_peers():
            self.pending = [check for check in due if check.concerns_all_ranks]
            due = [check for check in due if not check.concerns_all_ranks]
        due += checks if gradients is None else (*checks, gradients)
        if ranks is not None:
            context.blocks.note_agreement(ranks, context.run)
        if reading := readback.read(due, gradients, context, ranks):
            failures, exported = split_exported(unhandled(reading.failures, context.step), context)
            if point is SyncPoint.BEFORE_UPDATE and self._postpone(failures, gradients):
                failures = []
            if left_to is not None and (ranks is None or reading.ranks_must_talk):
                is_line_search = point is SyncPoint.TRIAL
                self.trial = begin_trial(failures, left_to, ranks, is_line_search=is_line_search)
                failures = [] if self.trial else failures
            reading, updated = reading._replace(failures=failures), point is SyncPoint.AFTER_UPDATE
            acting = dataclasses.replace(context, ranks=ranks, updated=updated)
            self._act_on(reading, gradients, point, acting)
            if exported and not failures:
                alert_of_exported(exported, context)
        if context.deferred.waiting:
            context.deferred.finish()

    def _postpone(self, failures: list[Failure], gradients: GradientCheck | None) -> bool:
        """Leave one model's bad loss or gradients to that model's own update, if that is safe."""
        context, step = self._context, self._context.step
        if (
            not gradients
            or context.waits_for_update()
            or step.is_left_open
            or not step.may_postpone
        ):
            return False
        if (parameter := of_another_model(failures, gradients.own, step)) is not None:
            step.postpone(parameter)
            self.pending += step.losses
        return parameter is not None

    def sync_gradients(
        self, point: SyncPoint, parameters: list[Tensor], agree: bool = False
    ) -> None:
        """Judge gradients that no optimizer has asked for."""
        context, step = self._context, self._context.step
        ranks = self.ranks_for(parameters) if agree else None
        parameters = [] if step.abandoned else parameters
        context.scan_gradients(parameters, True)
        scaling = None if step.scale is None else Scaling(None, context.config.min_scale)
        gradients = GradientCheck(step.gradients, parameters, step.site, step.scale, scaling)
        self.sync(point, step.state_checks(context.run, step.site, gradients), gradients, ranks)
        step.measure(gradients)

    def flush(self, ranks: Ranks | None = None) -> None:
        """Judge the last update now. What belongs to the present step goes on waiting."""
        rest = [check for check in self.pending if not check.concerns_all_ranks]
        if ranks is not None or len(rest) < len(self.pending):
            self.discard(rest)
            try:
                self.sync(SyncPoint.FLUSH, ranks=ranks)
            finally:
                self.pending += rest

    def flush_weights(self, ranks: Ranks | None = None) -> None:
        """Judge the last update now, and the weights that bounded updates have left unread."""
        self.add_unread()
        self.flush(ranks)

    def check_saved_weights(self) -> None:
        """Judge the weights as they are now, whoever has written them since the last update."""
        self.flush_weights()
        run = self._context.run
        if self._context.covered and (weights := parameters_of(run.optimizers)):
            self.pending.append(check := WrittenCheck(run, weights, call_sites.here()))
            check.concerns_all_ranks = True
            self.flush()

    def add_unread(self) -> None:
        """What the loop has written comes first, so that no update is blamed for it."""
        step = self._context.step
        for check in step.written_checks(self._context.run, step.site):
            check.concerns_all_ranks = True
            self.pending.append(check)
        self.pending += self.unread.take_checks()

    def add_update(self, check: UpdateCheck, ranks: Ranks | None) -> None:
        context = self._context
        if not check.scan.ready:
            check.late = True
            self.pending.append(check)
        elif ranks is not None:
            # Now, while the gradients are there; the ranks hear of it at the next step.
            self._hold(check.failures(context.run))
        elif context.observers is not None:
            self.sync(SyncPoint.AFTER_UPDATE, [check])
        elif failures := check.failures(context.run):
            self._resolve(failures, False, dataclasses.replace(context, updated=True))

    def add_outputs(self, check: OutputCheck) -> None:
        if check.scan.ready and not check.failures(self._context.run):
            return self._context.step.probes.collect()
        self.pending.append(check)
        if sum(type(each) is OutputCheck for each in self.pending) > 2 * _MOST_OUTPUTS:
            self.sift_outputs()

    def sift_outputs(self, also: Sequence[Check] = ()) -> list[OutputCheck]:
        """Read the outputs, and keep a few that are bad and that the loop has not dealt with.

        All other scans come back in the same wait, those of `also` too.
        """
        outputs = [check for check in self.pending if isinstance(check, OutputCheck)]
        if not outputs:
            return []
        step, run = self._context.step, self._context.run
        scans = [scan for check in (*self.pending, *also) for scan in check.scans]
        measure.read_back(scans + step.probes.scans())
        step.probes.collect()
        self.discard(outputs)
        bad = [check for check in outputs if unhandled(check.failures(run), step)]
        # The worst one stays, because the others may only hold infinities that are meant.
        worst = max(bad, key=lambda check: check.bad_share, default=None)
        bad[1:-_MOST_OUTPUTS] = [check for check in bad[1:-_MOST_OUTPUTS] if check is worst]
        self.pending += bad
        return bad

    def review(self, checks: Sequence[Check]) -> bool:
        """Judge a stretch of calls that no backward follows. Returns whether that is settled.

        A bad output waits for the next review, since the loop may be about to test it.
        """
        bad = self.sift_outputs(checks)
        waiting = [] if any(check.has_waited for check in bad) else bad
        self.discard(waiting)
        if checks or self.pending:
            self.sync(SyncPoint.EARLY, checks)
        for check in waiting:
            check.reviews += 1
        self.pending += waiting
        return not waiting

    def settle_outputs(self) -> None:
        """A trainer has the results. In a step that may be dropped, they wait for the update."""
        if self._context.step.backwards and self._context.waits_for_update():
            self.sift_outputs()
        else:
            self.sync(SyncPoint.EARLY)

    def settle_trial(self) -> None:
        """Undo what the optimizer made of a bad loss or gradient, if it did damage, and act."""
        trial, self.trial = self.trial, None
        if trial is None or not trial.did_damage():
            return
        # At a level that only warns, the step stays as the optimizer made it.
        after = trial.copy() if self._context.config.level > 0 else None
        trial.before.restore()
        context = dataclasses.replace(self._context, ranks=trial.ranks)
        self._resolve(trial.failures, trial.optimizer is not None, context)
        if after is not None:
            after.restore()

    def report(self, found: Diagnosis | None, can_skip: bool, ranks: Ranks | None) -> None:
        """Act on a listener's finding. With `ranks`, all call this, and only some may have one."""
        context, failures = dataclasses.replace(self._context, ranks=ranks), []
        if found is not None:
            failures = [
                Failure(found.kind, context.run.step, context.step.site, [], diagnosis=found)
            ]
        self._resolve(failures, can_skip, context)

    def see_op(self, event: OpEvent, taint: Taint | None) -> None:
        """The tracer's observer, under `strict` and at levels 2 and 3."""
        context, step = self._context, self._context.step
        with patches.unobserved():
            if (failure := self._ops.see(event, taint, context)) is None:
                return
            if context.has_peers() and step.trained and context.config.level == 0:
                return None if self.holds_failure() else self._hold([failure])
            updated = event.origin.phase == "optimizer"
            can_skip = step.trained and not (updated or context.has_peers())
            reported = self._resolve(
                [failure], can_skip, dataclasses.replace(context, updated=updated)
            )
            self._ops.note(failure, reported)

    def annotate(self, error: BaseException) -> None:
        context = self._context
        if not context.covered or context.step.incident is not None:
            return
        failure = failure_behind(error, failed_step(context), self._has_bad_result)
        if failure and (diagnosis := diagnose([failure], context)):
            repairs, repairer = Repairs(), self.repairer() if context.config.recover else None
            if repairer is not None and diagnosis.ruined:
                repairs, diagnosis = repairer.options(RepairView(context), diagnosis, [failure])
            actions.annotate(error, diagnosis, context, repairs, repairer)

    def _has_bad_result(self) -> bool:
        run, step = self._context.run, self._context.step
        results = (check for check in self.pending if isinstance(check, LossCheck | OutputCheck))
        return any(unhandled(check.failures(run), step) for check in results)

    def _hold(self, failures: list[Failure]) -> None:
        if failures and (diagnosis := diagnose(failures, self._context)):
            failures[0].diagnosis = diagnosis
            self.pending.append(HeldFailure(failures[0]))

    def _act_on(
        self,
        reading: readback.Reading,
        gradients: GradientCheck | None,
        point: SyncPoint,
        context: Context,
    ) -> None:
        failures = sorted(reading.failures, key=lambda failure: failure.kind.value)
        acting = filter(readback.acts, reading.hits)
        watches = [
            Failure(FailureKind.WATCHPOINT, hit.step, NOWHERE, [], hit=hit) for hit in acting
        ]
        alert = context.ranks is not None and context.run.held_alert is not None
        views = [(bool(failures), bool(watches), reading.overflowed, context.step.dropped, alert)]
        if context.ranks is not None:
            # What this rank did not flag, it cannot bring up now: the others have gone on.
            views = context.ranks.gather(views[0]) if reading.ranks_must_talk else [(False,) * 5]
        harmful, alarmed, overflowed, dropped, alert = map(any, zip(*views, strict=True))
        if dropped:
            actions.apply(Decision(Action.SKIP), None, context)
        elif overflowed:
            context.step.note_overflow()
        if reading.hits:
            actions.log_hits(reading.hits, context)
        if harmful or alarmed:
            context.step.measure(gradients)
        if harmful:
            self._resolve(failures, point.can_skip, context)
        if alarmed:
            self._resolve(watches, point.can_skip, context, watch=True)
        if alert and context.ranks is not None:
            stop_together(context, context.ranks)

    def _resolve(
        self, failures: list[Failure], can_skip: bool, context: Context, *, watch: bool = False
    ) -> Reported | None:
        """Decide, diagnose if wanted, decide again, and act. The first failure is the worst."""
        step, run = context.step, context.run
        # A rank that dropped a step alone would no longer have the others' weights.
        is_alone = context.ranks is None and discovery.is_joined(run, step)
        context = dataclasses.replace(context, can_skip=can_skip, is_alone=is_alone)
        can_skip = can_skip and not is_alone

        def decide(fault: Fault | None) -> Decision:
            situation = Situation(can_skip, step.dropped, step.incident is not None, repairs)
            decision = Decision(Action.CONTINUE)
            if fault is not None:
                decision = policy.decide(fault, situation, run, context.config)
            return decision if context.ranks is None else max(context.ranks.gather(decision))

        fault, diagnosis, repairs = None, None, Repairs()
        if failures:
            # The last incident may have ruined the model, or the loop may have restored it.
            worst, latest = failures[0], run.latest.incident if run.latest else None
            follows = latest is not None and latest.step >= worst.step and not latest.skipped
            if run.ruined or (follows and worst.kind is FailureKind.UPDATE):
                run.note_damage(count_damage(run.models, run.optimizers))
            fault = Fault(worst.kind, worst.may_be_dropped and step.restorable)
        decision = decide(fault)
        if decision.action is Action.DIAGNOSE:
            if (diagnosis := diagnose(failures, context, watch=watch)) is None:
                return None
            if context.config.recover:
                view = RepairView(context)
                repairs, diagnosis = self.repairer().options(view, diagnosis, failures)
            decision = decide(Fault.of(diagnosis))
        repairer = self.repairer() if context.config.recover else None
        reported = actions.apply(decision, diagnosis, context, repairs, repairer)
        is_mended = reported is not None and reported.remedy is Remedy.ROLLBACK
        if diagnosis is not None and diagnosis.ruined and not is_mended:
            run.note_damage(count_damage(run.models, run.optimizers))
        return reported
