"""Hands a step's failures to the diagnoser, and settles which rank's diagnosis stands."""

import contextlib
import dataclasses
import math
import re

from amp_guard import measure
from amp_guard.core.context import Context
from amp_guard.core.distributed import Ranks, own_rank
from amp_guard.core.optimizer_plan import parameters_of, state_of
from amp_guard.core.run_state import RunState
from amp_guard.core.samples import name_samples
from amp_guard.diagnose.diagnoser import Diagnoser, bare_diagnosis
from amp_guard.diagnose.failure import BadTensor, Diagnosis, Failure, FailureKind
from amp_guard.diagnose.names import NameIndex
from amp_guard.hooks import call_sites, model_tree
from amp_guard.replay.player import obstacle, replay
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Hit, Incident
from amp_guard.watch import describe

# In a pipeline, the NaN that one stage makes is the input of the others.
_PHASES = ("state", "forward", "backward", "input", "optimizer")
_WATCH_PHASES = {"loss": "forward", "outputs": "forward", "grads": "backward"}
_SYMPTOMS = re.compile(
    r"\b(nan|infs?|non-?finite|invalid values)\b|between 0 and 1|positive.definite|converge",
    re.IGNORECASE,
)


def diagnose(failures: list[Failure], context: Context, *, watch: bool = False) -> Diagnosis | None:
    """None if every bad value was meant or excused. With ranks, all must call, and all agree."""
    if watch:
        hits = [failure.hit for failure in failures if failure.hit]
        hits.sort(key=lambda hit: hit.action != "raise")
        diagnosis = _of_hit(hits[0], context) if hits else None
    else:
        held = next((failure.diagnosis for failure in failures if failure.diagnosis), None)
        found = _find_cause([f for f in failures if f.diagnosis is None], context)
        diagnosis = held or found
    return diagnosis if context.ranks is None else _agree(diagnosis, context.ranks)


def failure_behind(error: BaseException, context: Context) -> Failure | None:
    """A distribution, a sampler or a factorisation refuses a NaN before there is any loss."""
    step = context.step
    if not isinstance(error, ValueError | RuntimeError) or isinstance(error, NumericsError):
        return None
    if step.incident is not None or not _SYMPTOMS.search(str(error)):
        return None
    if obstacle(step.recording, step.models) or model_tree.needs_all_ranks(step.models):
        return None
    # After a device-side assertion, nothing more can run.
    with contextlib.suppress(Exception):
        if taint := replay(step.replay_input(), []).last:
            bad = BadTensor(f"the {type(error).__name__} above", None, taint=taint)
            return Failure(FailureKind.ERROR, context.run.step, taint.origin.site, [bad])
    return None


def count_damage(run: RunState) -> int:
    """One more than the run's non-finite weights, buffers and state: a restore lowers it."""
    tensors = [t for model in run.models for t in (*model.parameters(), *model.buffers())]
    for optimizer in run.optimizers:
        parameters = parameters_of([optimizer])
        tensors += parameters + state_of(optimizer, parameters)[1]
    return 1 + sum(not math.isfinite(peak) for peak in measure.scan_peaks(tensors).peaks)


def _find_cause(failures: list[Failure], context: Context) -> Diagnosis | None:
    step, run, ranks = context.step, context.run, context.ranks
    no_replay = obstacle(step.recording, step.models)
    together = model_tree.needs_all_ranks(step.models)
    if ranks is not None:
        # If the model talks to the other ranks as it runs, all of them replay or none.
        views = ranks.gather((together, no_replay))
        if together := any(needed for needed, _ in views):
            no_replay = next(filter(None, (reason for _, reason in views)), None)
    elif together:
        no_replay, together = "the model needs every rank, and only this one has stopped", False
    names = context.names()
    holders = (bad.holder for failure in failures for bad in failure.bad_tensors)
    names.find_model_of(next((each for each in holders if each is not None), None))
    source = step.replay_input(with_all_ranks=together)
    provenance = context.tracer.provenance if context.tracer else None
    diagnoser = Diagnoser(context.config, names, source, provenance, no_replay, known=run.seen)
    try:
        loss_is_bad = any(failure.kind is FailureKind.LOSS for failure in failures)
        for failure in failures:
            failure.loss_is_bad = loss_is_bad
            failure.loss_scale = None if failure.kind is FailureKind.UPDATE else step.read_scale()
        diagnoser.losses = [(c.wanted, c.scan.value) for c in step.losses if c.scan.ready]
        diagnosis = diagnoser.first_diagnosis(failures)
        if diagnosis is not None:
            _add_what_the_scans_know(diagnosis, failures, context, names)
    except Exception as error:
        own_failure("a harm could not be traced to its op", error)
        diagnosis = bare_diagnosis(failures[0], names) if failures else None
    bad = (each for failure in failures for each in failure.bad_tensors)
    run.deliberate.update(each.key for each in bad if each.deliberate and each.key)
    for excused in diagnoser.passed_over[:1]:
        run.excuse(excused.incident.op, excused.incident.module)
    if diagnosis is not None:
        diagnosis.incident.rank = own_rank()
        # Tracing runs everything eagerly, and so takes the memory that a replay does.
        compiled = any(call.is_compiled_function for call in step.recording.calls)
        compiled = compiled or any(map(model_tree.is_compiled, step.roots()))
        diagnosis.may_trace = not (compiled or diagnoser.out_of_memory)
        diagnosis.may_replay = not (diagnoser.no_replay or diagnoser.out_of_memory or together)
        try:
            name_samples(diagnosis, failures, context)
        except Exception as error:
            own_failure("the samples at fault could not be found", error)
    return diagnosis


def _of_hit(hit: Hit, context: Context) -> Diagnosis:
    incident = Incident(hit.step, _WATCH_PHASES.get(hit.target, "state"), "watchpoint", own_rank())
    incident.harm, incident.harmed_names = "watchpoint", [hit.name or "the model"]
    incident.explanation = [describe(hit)]
    incident.module = hit.name if hit.target == "outputs" else None
    incident.loss_scale = context.step.read_scale()
    site = call_sites.here()
    incident.harm_stack = call_sites.frames(site, context.config.stack_depth)
    if frame := call_sites.user_frame(site):
        incident.frame, incident.file, incident.line = frame, frame.file, frame.line
    return Diagnosis(incident, FailureKind.WATCHPOINT, can_drop=context.step.restorable, hit=hit)


def _agree(diagnosis: Diagnosis | None, ranks: Ranks) -> Diagnosis | None:
    """A NaN reaches every rank. The earliest diagnosis that has an op is where it was born."""
    summary = None if diagnosis is None else (_precedence(diagnosis), diagnosis.can_drop)
    summaries = list(filter(None, ranks.gather(summary)))
    if not summaries:
        return None
    mine = diagnosis if min(summaries)[0][-1] == own_rank() else None
    sent = mine and dataclasses.replace(mine, tensors={})
    agreed = next(filter(None, ranks.gather(sent)))
    agreed.can_drop = all(can_drop for _, can_drop in summaries)
    agreed.tensors = mine.tensors if mine else {}
    return agreed


def _precedence(diagnosis: Diagnosis) -> tuple[int, ...]:
    incident = diagnosis.incident
    if diagnosis.hit is not None:
        return diagnosis.hit.action != "raise", incident.rank
    unplaced = incident.op is None and incident.file is None
    phase = _PHASES.index(incident.phase)
    follows = diagnosis.met_in_backward if incident.phase == "input" else incident.harm != "loss"
    return incident.step, unplaced, phase, follows, incident.rank


def _add_what_the_scans_know(
    diagnosis: Diagnosis, failures: list[Failure], context: Context, names: NameIndex
) -> None:
    step, incident, modules = context.step, diagnosis.incident, names.modules
    written = (bad for f in failures if f.kind is FailureKind.STATE for bad in f.bad_tensors)
    spoilt = [bad for bad in written if not bad.deliberate]
    if not step.restorable or any(bad.before is None for bad in spoilt):
        diagnosis.can_drop = False
    if incident.harm != "state":
        holders = (bad.holder for bad in spoilt if bad.holder is not None)
        diagnosis.spoilt = [names.tensor(t) for t in holders if not measure.is_finite(t)]
    if incident.phase == "optimizer":
        return
    peaks = {modules[m]: peak for m, peak in step.probes.peaks.items() if m in modules}
    incident.module_peaks = incident.module_peaks or peaks
    if incident.op is not None:
        return
    bad = [name for name, peak in peaks.items() if not math.isfinite(peak)]
    if bad and context.config.depth != "step":
        incident.module = bad[0]
        incident.notes.append(f"the first non-finite output was that of {bad[0] or 'the model'}")
    elif bad:
        outputs = listed([name or "the model" for name in bad])
        incident.notes.append(f"the output of {outputs} was not finite")
    elif (module := step.probes.first_bad_gradient) in modules:
        name = modules[module] or "the model"
        incident.notes.append(f"the first non-finite gradient was that of the output of {name}")
