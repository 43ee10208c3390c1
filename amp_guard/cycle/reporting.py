"""What becomes of a diagnosis: it is counted, dumped, and then dropped, logged or raised."""

import dataclasses
import math

from amp_guard import measure
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.ranks import Ranks, own_rank
from amp_guard.diagnose.failure import Diagnosis
from amp_guard.evidence.dump import write_dump
from amp_guard.evidence.message import headline, render_message
from amp_guard.hooks import call_sites
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Hit, Incident
from amp_guard.watch import describe

LIVE_STEPS = 20
_MOST_LIVE_TRACES = 3
_MOST_FAULTS = 1000
_DIVERGED = 1000
_WATCH_PHASES = {"loss": "forward", "outputs": "forward", "grads": "backward"}


def report(
    cycle: Cycle,
    diagnosis: Diagnosis,
    ranks: Ranks | None = None,
    *,
    may_drop: bool,
    must_raise: bool = False,
) -> None:
    run, window, config, incident = cycle.run, cycle.window, cycle.config, diagnosis.incident
    # An output is harm only where no backward follows, so there is no step to drop.
    may_drop = may_drop and diagnosis.can_drop and incident.harm != "output"
    incident.skipped = window.dropped and may_drop
    if may_drop and not window.dropped and run.dropped_in_a_row < config.skip_bad_steps:
        incident.skipped = window.dropped = True
        run.dropped_in_a_row += 1
    raises = must_raise or (config.level == 0 and not incident.skipped)
    record(cycle, diagnosis, ranks, stops=raises)
    if raises:
        if ranks is not None:
            # A launcher kills the other ranks as soon as one exits: let their dumps finish.
            ranks.sum([0])
        raise NumericsError(render_message(incident), incident)
    if incident.count == 1:
        logger.warning("amp_guard: %s", render_message(incident))
    elif incident.skipped:
        logger.warning("amp_guard: %s; the step was dropped", incident.headline)


def record(cycle: Cycle, diagnosis: Diagnosis, ranks: Ranks | None, *, stops: bool) -> None:
    """Complete the incident, remember it, and dump it if it is new or the run `stops`."""
    run, incident = cycle.run, diagnosis.incident
    earlier = run.seen.get(diagnosis.signature)
    incident.count = 1 if earlier is None else earlier.count + 1
    incident.headline = headline(incident)
    incident.advice = incident.advice or (earlier.advice if earlier else [])
    _describe_state(cycle, diagnosis, stops)
    _add_history(cycle, incident)
    if incident.op is None and incident.cause in ("unknown", "scale_collapse"):
        _trace_live(cycle, incident, stops)
    else:
        run.trace_until = 0
    _remember(cycle, diagnosis, repeated=earlier is not None and earlier is run.latest)
    if earlier is None or stops:
        _dump(cycle, diagnosis, ranks)


def count_again(cycle: Cycle, incident: Incident) -> None:
    """The fault goes on, and is not looked into anew."""
    incident.count += 1
    cycle.run.incidents += 1
    cycle.run.streak += 1
    cycle.window.incident = incident


def report_hits(cycle: Cycle, hits: list[Hit]) -> None:
    if not hits:
        return
    for block in cycle.blocks:
        block.guard.take_hits(hits)
    said = cycle.run.said
    for hit in hits:
        key = hit.condition, hit.target, hit.name, hit.parameter, hit.not_evaluated
        if key not in said and (hit.action == "warn" or hit.not_evaluated is not None):
            said.add(key)
            logger.warning("amp_guard: %s", describe(hit))


def act_on_hits(cycle: Cycle, hits: list[Hit], ranks: Ranks | None, *, may_drop: bool) -> None:
    """A watchpoint's own action decides, whatever `level` and `skip_bad_steps` say."""
    mine = [(hit.action != "raise", own_rank(), hit) for hit in hits]
    firsts = [min(mine, key=lambda item: item[:2], default=None)]
    firsts = firsts if ranks is None else ranks.gather(firsts[0])
    _, rank, hit = min(filter(None, firsts), key=lambda item: item[:2])
    if hit.action == "raise":
        incident = Incident(hit.step, _WATCH_PHASES.get(hit.target, "state"), "watchpoint")
        incident.harm, incident.harmed_names = "watchpoint", [hit.name or "the model"]
        incident.explanation = [describe(hit)]
        incident.rank = rank
        incident.module = hit.name if hit.target == "outputs" else None
        incident.loss_scale = cycle.window.loss_scale
        site = call_sites.here()
        incident.harm_stack = call_sites.frames(site, cycle.config.stack_depth)
        if frame := call_sites.user_frame(site):
            incident.frame, incident.file, incident.line = frame, frame.file, frame.line
        report(cycle, Diagnosis(incident), ranks, may_drop=False, must_raise=True)
    elif may_drop:
        cycle.window.dropped = True
        logger.warning("amp_guard: %s; the step was dropped", describe(hit))
    else:
        warn_once(f"{describe(hit)}; there is no step here that can be dropped.", key="undroppable")


def _remember(cycle: Cycle, diagnosis: Diagnosis, *, repeated: bool) -> None:
    run, incident = cycle.run, diagnosis.incident
    run.incidents += 1
    if len(run.seen) < _MOST_FAULTS or diagnosis.signature in run.seen:
        run.seen[diagnosis.signature] = incident
    if incident.harm != "strict":
        run.streak = run.streak + 1 if repeated else 1
        run.latest, run.ruined = incident, diagnosis.ruined
    if incident.harm not in ("strict", "output"):
        cycle.window.incident = incident
    for block in cycle.blocks:
        block.guard.take_incident(incident)


def _describe_state(cycle: Cycle, diagnosis: Diagnosis, raises: bool) -> None:
    incident, limit = diagnosis.incident, cycle.config.skip_bad_steps
    said = []
    if incident.skipped:
        said.append(
            f"the step is dropped ({cycle.run.dropped_in_a_row} of at most {limit} in a row)"
        )
    elif diagnosis.ruined:
        said.append("the model is damaged: go back to a checkpoint")
    elif incident.harm in ("loss", "gradient", "scale"):
        stopped = "the update was not applied" if diagnosis.spoilt else "weights are untouched"
        said.append(stopped if raises else "training goes on")
    if diagnosis.spoilt and not incident.skipped:
        said.append(f"no longer finite: {listed(diagnosis.spoilt)}")
    if limit and not incident.skipped and incident.harm not in ("output", "watchpoint", "error"):
        exhausted = diagnosis.can_drop and cycle.run.dropped_in_a_row >= limit
        said.append(
            f"not skipped: {limit} in a row have been" if exhausted else "skipping cannot undo this"
        )
    incident.state = [*said, *incident.state]


def _add_history(cycle: Cycle, incident: Incident) -> None:
    run, window = cycle.run, cycle.window
    history = list(run.history)
    if not history or history[-1].step < incident.step:
        measure.read_back([loss.scan for loss in window.losses])
        history.append(window.record(incident.step))
    if incident.module is not None and cycle.config.depth == "module":
        names = cycle.catalog(fresh=True).modules
        module = next((m for m, name in names.items() if name == incident.module), None)
        peaks = {} if module is None else run.peaks.of(module)
        history = [dataclasses.replace(r, module_peak=peaks.get(r.step)) for r in history]
    incident.history = history
    norms = [r.grad_norm for r in history if r.grad_norm and math.isfinite(r.grad_norm)]
    if incident.cause == "overflow" and norms and norms[-1] > _DIVERGED * norms[0]:
        diverged = "the run was diverging before this: lower the learning rate"
        incident.advice = [diverged, *(line for line in incident.advice if line != diverged)]


def _trace_live(cycle: Cycle, incident: Incident, raises: bool) -> None:
    run, config = cycle.run, cycle.config
    if incident.phase == "optimizer" or config.depth == "op":
        return
    if raises:
        incident.advice.append('to catch it as it happens, run again with depth="op"')
    elif run.step >= run.trace_until and run.live_traces < _MOST_LIVE_TRACES:
        run.live_traces += 1
        run.trace_until = run.step + 1 + LIVE_STEPS
        incident.notes.append(
            f"every op of the next {LIVE_STEPS} steps is traced, to catch a repeat"
        )


def _dump(cycle: Cycle, diagnosis: Diagnosis, ranks: Ranks | None) -> None:
    run, config, incident = cycle.run, cycle.config, diagnosis.incident
    if ranks is not None and incident.rank != own_rank():
        incident.notes.append(f"the op's tensors are in the dump of rank {incident.rank}")
    if run.dumps >= config.max_dumps:
        return
    try:
        write_dump(
            incident, diagnosis.tensors, folder=cycle.folder, options=config, render=render_message
        )
        run.dumps += 1
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        incident.notes.append(f"no dump could be written in {cycle.folder} ({reason})")
        warn_once(f"cannot write a dump in {cycle.folder} ({reason}).", key="dump")
