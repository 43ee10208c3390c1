"""Carries out a decision. Nothing else drops a step, writes a dump, logs an incident or raises."""

from amp_guard.core import dumping, findings
from amp_guard.core.context import Context
from amp_guard.core.policy import Action, Decision, Reason
from amp_guard.diagnose.failure import Diagnosis
from amp_guard.evidence.message import headline, render_message
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.records import Hit
from amp_guard.watch import describe


def apply(decision: Decision, diagnosis: Diagnosis | None, context: Context) -> None:
    action, reason = decision
    run, step = context.run, context.step
    if action is Action.SKIP and not step.dropped:
        step.drop()
        if reason is not Reason.WATCHPOINT:
            run.count_drop()
    if reason is Reason.REPEAT:
        run.add_repeat()
        step.report(run.latest)
        if action is Action.SKIP:
            logger.warning("amp_guard: step %d repeats the last fault, and was dropped", run.step)
    elif diagnosis is None:
        return
    elif diagnosis.hit is None or action is Action.RAISE:
        _report(diagnosis, action, context)
    elif action is Action.SKIP:
        logger.warning("amp_guard: %s; the step was dropped", describe(diagnosis.hit))
    else:
        message = f"{describe(diagnosis.hit)}; there is no step here that can be dropped."
        warn_once(message, key="undroppable")


def annotate(error: BaseException, diagnosis: Diagnosis, context: Context) -> None:
    """The user's error stays what it is, and gains a note."""
    diagnosis.incident.found_by = "replay"
    _record(diagnosis, context, stops=True)
    heading = "amp_guard: this is where the last non-finite value before that error was born."
    error.add_note(f"\n{heading}\n{render_message(diagnosis.incident)}")


def log_hits(hits: list[Hit], context: Context) -> None:
    context.blocks.add_hits(hits)
    logged = context.run.logged_hits
    for hit in hits:
        key = hit.condition, hit.target, hit.name, hit.parameter, hit.not_evaluated
        if key not in logged and (hit.action == "warn" or hit.not_evaluated is not None):
            logged.add(key)
            logger.warning("amp_guard: %s", describe(hit))


def _report(diagnosis: Diagnosis, action: Action, context: Context) -> None:
    incident = diagnosis.incident
    incident.skipped = action is Action.SKIP
    _record(diagnosis, context, stops=action is Action.RAISE)
    if action is Action.RAISE:
        if not context.updated:
            context.step.restore()
        if context.ranks is not None:
            # A launcher kills the other ranks as soon as one exits: let their dumps finish.
            context.ranks.gather(None)
        raise NumericsError(render_message(incident), incident)
    if incident.count == 1:
        logger.warning("amp_guard: %s", render_message(incident))
    elif incident.skipped:
        logger.warning("amp_guard: %s; the step was dropped", incident.headline)


def _record(diagnosis: Diagnosis, context: Context, *, stops: bool) -> None:
    """Complete the incident, remember it, and dump it if it is new or the run `stops`."""
    run, incident = context.run, diagnosis.incident
    earlier = run.seen.get(diagnosis.signature)
    incident.count = 1 if earlier is None else earlier.count + 1
    incident.headline = headline(incident)
    findings.complete(diagnosis, earlier, context, stops)
    run.add_incident(diagnosis.signature, incident)
    if incident.harm not in ("strict", "output"):
        context.step.report(incident)
    context.blocks.add_incident(incident)
    if earlier is None or stops:
        dumping.dump(diagnosis, context)
