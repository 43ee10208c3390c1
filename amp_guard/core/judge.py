"""The one road from pending checks to an action, for non-finite values and watchpoints alike."""

import enum

from amp_guard.core import actions, policy, readback
from amp_guard.core.actions import Context
from amp_guard.core.diagnosis import count_damage, diagnose
from amp_guard.core.gradients import GradientCheck
from amp_guard.core.policy import Action, Decision, Fault, Situation
from amp_guard.core.readback import Reading
from amp_guard.core.step import Outcome
from amp_guard.diagnose.failure import Diagnosis, Failure, FailureKind
from amp_guard.hooks.call_sites import NOWHERE
from amp_guard.trace.tracer import Tracer


class Point(enum.Enum):
    """Where a step is judged: whether it can still be skipped, and whether it may be between two
    of the ranks' agreements, so that what concerns all of them has to wait."""

    BEFORE_UPDATE = "before_update", True, False
    DURING_UPDATE = "during_update", False, False
    """An optimizer, or the loop itself, has begun to move the weights."""
    AFTER_UPDATE = "after_update", False, False
    EARLY = "early", False, True
    """A bad loss or output, which on a CPU is known at once."""
    ABANDONED = "abandoned", True, True
    """The loop has thrown its gradients away."""
    FLUSH = "flush", False, False
    """A block ends, or a checkpoint is about to be written."""

    def __init__(self, _: str, can_skip: bool, is_local: bool) -> None:
        self.can_skip, self.is_local = can_skip, is_local


def judge(
    reading: Reading,
    gradients: GradientCheck | None,
    point: Point,
    context: Context,
    tracer: Tracer | None,
) -> None:
    """With `context.ranks`, every one of them must be here too if `reading` says so."""
    step, ranks, overflowed = context.step, context.ranks, reading.overflowed
    failures = sorted(reading.failures, key=lambda failure: failure.kind.value)
    watches = [
        Failure(FailureKind.WATCHPOINT, hit.step, NOWHERE, [], hit=hit)
        for hit in filter(readback.acts, reading.hits)
    ]
    views = [(bool(failures), bool(watches), overflowed, step.dropped)]
    if ranks is not None:
        # What this rank did not flag, it cannot bring up now: the others have gone on.
        views = ranks.gather(views[0]) if reading.ranks_must_talk else [(False,) * 4]
    harmful, alarmed, overflowed, dropped = map(any, zip(*views, strict=True))
    if dropped:
        actions.apply(Decision(Action.SKIP), None, context)
    elif overflowed:
        step.outcome = Outcome.SCALER_SKIPPED
    if reading.hits:
        actions.log_hits(reading.hits, context)
    if harmful or alarmed:
        step.measure(gradients)
    if harmful:
        resolve(failures, point.can_skip, context, tracer)
    if alarmed:
        resolve(watches, point.can_skip, context, tracer, watch=True)


def resolve(
    failures: list[Failure],
    can_skip: bool,
    context: Context,
    tracer: Tracer | None,
    *,
    watch: bool = False,
) -> Diagnosis | None:
    """Decide, diagnose if that is wanted, decide again, and act. The first failure is the worst."""
    step, run = context.step, context.run

    def decide(fault: Fault | None) -> Decision:
        situation = Situation(can_skip, step.dropped, step.incident is not None)
        decision = Decision(Action.CONTINUE)
        if fault is not None:
            decision = policy.decide(fault, situation, run, context.config)
        return decision if context.ranks is None else max(context.ranks.gather(decision))

    fault, diagnosis = None, None
    if failures:
        _follow_damage(failures[0], context)
        fault = Fault(failures[0].kind, failures[0].may_be_dropped and step.restorable)
    decision = decide(fault)
    if decision.action is Action.DIAGNOSE:
        diagnosis = diagnose(failures, context, tracer.provenance if tracer else None, watch=watch)
        if diagnosis is None:
            return None
        watch_action = diagnosis.hit.action if diagnosis.hit else None
        decision = decide(Fault(diagnosis.kind, diagnosis.can_drop, True, watch_action))
    actions.apply(decision, diagnosis, context)
    if diagnosis is not None and diagnosis.ruined:
        run.note_damage(count_damage(run))
    return diagnosis


def _follow_damage(failure: Failure, context: Context) -> None:
    """Notice that the last incident has ruined the model, or that the loop has restored it."""
    run, latest = context.run, context.run.latest
    follows = latest is not None and latest.step >= failure.step and not latest.skipped
    if run.ruined or (follows and failure.kind is FailureKind.UPDATE):
        run.note_damage(count_damage(run))
