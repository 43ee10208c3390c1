"""Carries out a decision. Nothing else drops a step, writes a dump, logs an incident or raises."""

import dataclasses
import math

from amp_guard.core.context import Context
from amp_guard.core.distributed import own_rank
from amp_guard.core.policy import Action, Decision, Reason
from amp_guard.diagnose.failure import Diagnosis
from amp_guard.evidence.dump import write_dump
from amp_guard.evidence.message import headline, render_message
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Hit, Incident, StepRecord
from amp_guard.watch import describe

_DIVERGED = 1000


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
    incident.state = [*_state_of_the_run(diagnosis, context, stops), *incident.state]
    _add_history(incident, context)
    if earlier is not None and not incident.advice:
        incident.advice = list(earlier.advice)
    elif incident.cause == "overflow" and _was_diverging(incident):
        incident.advice.insert(0, "the run was diverging before this: lower the learning rate")
    if incident.op is None and incident.cause in ("unknown", "scale_collapse"):
        _trace_live(diagnosis, context, stops)
    else:
        run.stop_tracing()
    run.add_incident(diagnosis.signature, incident)
    if incident.harm not in ("strict", "output"):
        context.step.report(incident)
    context.blocks.add_incident(incident)
    if earlier is None or stops:
        _dump(diagnosis, context)


def _state_of_the_run(diagnosis: Diagnosis, context: Context, raises: bool) -> list[str]:
    incident, limit = diagnosis.incident, context.config.skip_bad_steps
    in_a_row = context.run.dropped_in_a_row
    if incident.skipped:
        return [f"the step is dropped ({in_a_row} of at most {limit} in a row)"]
    said = []
    put_back = raises and diagnosis.can_drop and not context.updated
    if diagnosis.ruined:
        said.append("the model is damaged: go back to a checkpoint")
    elif incident.harm in ("loss", "gradient", "scale"):
        stopped = "the update was not applied" if diagnosis.spoilt else "weights are untouched"
        said.append(stopped if raises else "training goes on")
    elif incident.harm == "state" and put_back:
        said.append("the buffers are put back as they were before the step")
    if diagnosis.spoilt:
        after = " (now put back as before the step)" if put_back else ""
        said.append(f"no longer finite: {listed(diagnosis.spoilt)}{after}")
    if limit and incident.harm not in ("output", "watchpoint", "error"):
        exhausted = diagnosis.can_drop and in_a_row >= limit
        said.append(
            f"not skipped: {limit} in a row have been" if exhausted else "skipping cannot undo this"
        )
    return said


def _add_history(incident: Incident, context: Context) -> None:
    history = [StepRecord(*fields) for fields in context.run.history]
    if not history or history[-1].step < incident.step:
        context.step.read_scale()
        history.append(StepRecord(*context.step.record(incident.step)))
    if incident.module is not None and context.config.depth == "module":
        names = context.names().modules
        module = next((m for m, name in names.items() if name == incident.module), None)
        peaks = {} if module is None else context.run.peaks.of(module)
        history = [dataclasses.replace(r, module_peak=peaks.get(r.step)) for r in history]
    incident.history = history


def _was_diverging(incident: Incident) -> bool:
    norms = [r.grad_norm for r in incident.history if r.grad_norm and math.isfinite(r.grad_norm)]
    return bool(norms) and norms[-1] > _DIVERGED * norms[0]


def _trace_live(diagnosis: Diagnosis, context: Context, raises: bool) -> None:
    incident = diagnosis.incident
    if incident.phase == "optimizer" or context.config.depth == "op":
        return
    if raises or not diagnosis.may_trace:
        advice = 'to catch it as it happens, run again with depth="op"'
        incident.advice += [advice] * (advice not in incident.advice)
    elif steps := context.run.start_tracing():
        incident.notes.append(f"every op of the next {steps} steps is traced, to catch a repeat")


def _dump(diagnosis: Diagnosis, context: Context) -> None:
    config, incident, folder = context.config, diagnosis.incident, context.blocks.folder
    if context.ranks is not None and incident.rank != own_rank():
        incident.notes.append(f"the op's tensors are in the dump of rank {incident.rank}")
    if context.run.dumps >= config.max_dumps:
        return
    try:
        write_dump(
            incident, diagnosis.tensors, folder=folder, options=config, render=render_message
        )
        context.run.count_dump()
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        incident.notes.append(f"no dump could be written in {folder} ({reason})")
        warn_once(f"cannot write a dump in {folder} ({reason}).", key="dump")
