"""Adds to a diagnosis what only the run knows: its condition, its history and how to go on."""

import dataclasses
import math

from amp_guard.core.context import Context
from amp_guard.diagnose.failure import Diagnosis
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Incident, StepRecord

_DIVERGED = 1000


def complete(diagnosis: Diagnosis, earlier: Incident | None, context: Context, stops: bool) -> None:
    """`earlier` is the last incident of the same fault."""
    run, incident = context.run, diagnosis.incident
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
