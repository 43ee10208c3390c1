"""Carries out a decision. Nothing else drops a step, repairs, dumps, logs an incident or raises."""

from amp_guard.core import policy
from amp_guard.core.context import Context
from amp_guard.core.diagnosis import failed_step
from amp_guard.core.policy import Action, Decision, Outcome, Reason, Repairs
from amp_guard.core.repairer import Repairer, RepairView
from amp_guard.diagnose import findings
from amp_guard.diagnose.diagnosis import Diagnosis, Harm, Remedy, Reported
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.diagnose.findings import Handling
from amp_guard.diagnose.host_facts import diagnose_lost_device
from amp_guard.diagnose.position import Position
from amp_guard.diagnose.stage import with_position
from amp_guard.evidence import announcing
from amp_guard.evidence.bad_samples import list_bad_samples
from amp_guard.evidence.dump_writer import dump_incident
from amp_guard.evidence.incidents import add_outcome, build_incident
from amp_guard.evidence.last_good import save_last_good
from amp_guard.measure.ranks import own_rank
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.records import Hit, Incident, StepRecord
from amp_guard.watch import describe

_SKIPS = (Action.SKIP, Action.RESET, Action.KEEP_FLOAT32)
_NO_REPAIRS = Repairs()


def apply(
    decision: Decision,
    found: Diagnosis | None,
    context: Context,
    repairs: Repairs = _NO_REPAIRS,
    repairer: Repairer | None = None,
) -> Reported | None:
    """Act as decided, and return the report if that makes a new incident."""
    action, reason = decision
    run, step = context.run, context.step
    if action in _SKIPS and not step.dropped:
        step.drop()
        if reason is not Reason.WATCHPOINT:
            run.count_drop()
    if reason is Reason.REPEAT:
        run.add_repeat()
        incident = None if run.latest is None else run.latest.incident
        step.report(incident)
        if action is Action.SKIP:
            line = "amp_guard: step %d repeats the last fault, and was dropped"
            logger.warning(line, run.step, extra={"incident": incident})
        elif run.latest is not None and (told := context.blocks.positions) and told.current:
            _drop_batch(told.current, run.latest.diagnosis.harm, context)
    elif found is None:
        return None
    elif found.hit is None or action is Action.RAISE:
        return _report(found, decision, repairs, context, repairer)
    elif action is Action.SKIP:
        logger.warning("amp_guard: %s; the step was dropped", describe(found.hit))
    else:
        message = f"{describe(found.hit)}; there is no step here that can be dropped."
        warn_once(message, key="undroppable")
    return None


def annotate(
    error: BaseException,
    found: Diagnosis,
    context: Context,
    repairs: Repairs,
    repairer: Repairer | None,
) -> None:
    """Add the message to the user's error, which stays what it is."""
    step = failed_step(context)
    found = with_position(found.replace(found_by="replay"), step)
    outcome = Outcome(Decision(Action.RAISE), repairs, repairs.best, 0, False)
    incident = _carry_out(found, step, Handling(stops=True), outcome, context, repairer).incident
    announcing.log_stop(incident)
    context.blocks.call_hooks(incident)
    heading = "this is where the last non-finite value before that error was born."
    announcing.add_note(error, heading, incident)


def report_lost_device(device: str, cause: BaseException, context: Context) -> Incident:
    step = failed_step(context)
    found = diagnose_lost_device(cause, step)
    incident = _record(found, step, Handling(stops=True), context, lost_device=device).incident
    announcing.log_stop(incident)
    context.blocks.call_hooks(incident, keep_random=False)
    return incident


def log_hits(hits: list[Hit], context: Context) -> None:
    context.blocks.add_hits(hits)
    logged = context.run.logged_hits
    for hit in hits:
        key = hit.condition, hit.target, hit.name, hit.parameter, hit.not_evaluated
        if key not in logged and (hit.action == "warn" or hit.not_evaluated is not None):
            logged.add(key)
            logger.warning("amp_guard: %s", describe(hit))


def _report(
    found: Diagnosis,
    decision: Decision,
    repairs: Repairs,
    context: Context,
    repairer: Repairer | None,
) -> Reported | None:
    context.step.read_scale()
    step, action, ranks = failed_step(context), decision.action, context.ranks
    found, is_own = with_position(found, step), found.rank == own_rank()
    position = Position(found.step, found.stage, found.epoch, found.batch_index, found.loader)
    if ranks is None and found.harm is Harm.OUTPUT and context.blocks.has_dropped(position):
        return None  # A later output of the same batch, such as its loss.
    in_a_row = _drop_batch(position, found.harm, context) if is_own else 0
    if ranks is not None and found.harm is Harm.OUTPUT:
        # Only the rank that made the output may have been validating.
        _, stage, in_a_row = max(ranks.gather((is_own, found.stage, in_a_row)))
        found = found.replace(stage=stage)
    stops, skipped = action is Action.RAISE and not in_a_row, action in _SKIPS or in_a_row > 0
    snapshot = repairs.latest if action is Action.ROLL_BACK else None
    if stops and decision.reason is Reason.BEYOND_REPAIR:
        snapshot = repairs.best
    outcome = Outcome(decision, repairs, snapshot, in_a_row, skipped)
    reported = _carry_out(
        found, step, Handling(stops, skipped, in_a_row), outcome, context, repairer
    )
    incident = reported.incident
    (announcing.log_stop if stops else announcing.log_going_on)(incident)
    context.blocks.call_hooks(incident)
    if stops:
        if ranks is not None:
            # A launcher kills the other ranks as soon as one exits: let their dumps finish.
            ranks.gather(None)
        raise announcing.error_of(incident)
    return reported


def _carry_out(
    found: Diagnosis,
    step: FailedStep,
    handling: Handling,
    outcome: Outcome,
    context: Context,
    repairer: Repairer | None,
) -> Reported:
    state, found, remedy = found.state, _complete(found, step, handling, context), None
    if repairer is not None:
        found = repairer.describe(RepairView(context), found, outcome, state)
        remedy = outcome.remedy
    # The dump holds the state that failed, so it comes before any repair.
    reported = _record(found, step, handling, context, remedy)
    is_users_error = found.harm is Harm.ERROR and repairer is None
    if handling.stops and not (context.updated or is_users_error):
        context.step.restore()
    if outcome.snapshot is not None and not context.updated:
        _prepare_rollback(context)
    if repairer is not None:
        add_outcome(reported.incident, state=repairer.apply(RepairView(context), found, outcome))
        if handling.stops and (outcome.snapshot is not None or not found.ruined):
            save_last_good(reported.incident, step)
    return reported


def _prepare_rollback(context: Context) -> None:
    step = context.step
    if step.backwards or any(step.models.values()):
        step.drop()  # Its gradients are those of the damaged weights.
    else:
        step.report(None)  # It has yet to begin, and may have a fault of its own.


def _drop_batch(position: Position, harm: Harm, context: Context) -> int:
    """Return how many have now been dropped in a row; 0 if this one is not."""
    blocks = context.blocks
    before = blocks.bad_batches_before(position)
    drops = policy.drops_batch(position.stage, harm, before, context.config)
    return blocks.drop_batch(position) if drops and not blocks.has_dropped(position) else 0


def _complete(
    found: Diagnosis, step: FailedStep, handling: Handling, context: Context
) -> Diagnosis:
    """Start or stop tracing the next steps, and add the run's condition to the diagnosis."""
    record, traced = None, 0
    if not step.run.history or step.run.history[-1].step < found.step:
        record = StepRecord(*context.step.record(found.step))
    if not found.is_unplaced:
        context.run.stop_tracing()
    elif findings.can_trace_live(found, context.config, handling.stops):
        traced = context.run.start_tracing()
    return findings.complete(found, step, record, handling, traced)


def _record(
    found: Diagnosis,
    step: FailedStep,
    handling: Handling,
    context: Context,
    remedy: Remedy | None = None,
    lost_device: str | None = None,
) -> Reported:
    """Make the incident, remember it, and dump it if it is new or the run stops."""
    run, blocks, earlier = context.run, context.blocks, context.run.seen.get(found.signature)
    count = 1 if earlier is None else earlier.incident.count + 1
    incident = build_incident(found, count=count, skipped=handling.skipped, remedy=remedy)
    reported = Reported(found.replace(tensors={}), incident, remedy)
    run.add_incident(reported)
    if found.harm not in (Harm.STRICT, Harm.OUTPUT):
        context.step.report(incident)
    blocks.add_incident(incident, is_repaired=remedy is not None and not handling.stops)
    config = context.config
    gives_up = handling.stops and config.recover and config.max_dumps
    wants_dump = gives_up or ((earlier is None or handling.stops) and run.dumps < config.max_dumps)
    if wants_dump and dump_incident(incident, found, step, blocks.folder, lost_device):
        run.count_dump()
    if handling.skipped or config.recover:
        list_bad_samples(incident, run.listed_samples, blocks.folder, config)
    return reported
