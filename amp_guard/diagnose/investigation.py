"""Diagnoses a step's failures, and settles which rank's diagnosis stands."""

import math
from collections.abc import Collection, Sequence

from torch import Tensor

from amp_guard import measure
from amp_guard.diagnose import variables
from amp_guard.diagnose.builder import DiagnosisBuilder
from amp_guard.diagnose.diagnoser import Diagnoser
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, Harm, StepPhase
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.diagnose.failure import Failure
from amp_guard.diagnose.growth import with_growth
from amp_guard.diagnose.symptom import with_samples
from amp_guard.diagnose.written_weights import with_written_weight
from amp_guard.experiments import StepRunner
from amp_guard.hooks import call_sites, compat, parallel
from amp_guard.measure.ranks import Ranks, own_rank
from amp_guard.replay.calls import Slot
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Hit
from amp_guard.watch import describe

# In a pipeline, the NaN that one stage makes is the input of the others.
_PHASE_ORDER = (
    StepPhase.STATE,
    StepPhase.FORWARD,
    StepPhase.BACKWARD,
    StepPhase.INPUT,
    StepPhase.OPTIMIZER,
)
_WATCH_PHASES = {
    "loss": StepPhase.FORWARD,
    "outputs": StepPhase.FORWARD,
    "grads": StepPhase.BACKWARD,
}


def find_cause(
    failures: list[Failure], step: FailedStep
) -> tuple[Diagnosis | None, list[Diagnosis]]:
    """Return the diagnosis, and those that the op and module lists excused.

    There is none if every bad value was meant or excused. With ranks, all must call.
    """
    gather = None if step.ranks is None else step.ranks.gather
    runner = StepRunner(step.source, healthy=False, gather=gather)
    holders = (bad.holder for failure in failures for bad in failure.bad_tensors)
    step.names.find_model_of(next((each for each in holders if each is not None), None))
    diagnoser = Diagnoser(step.config, step.names, runner, step.provenance, known=step.run.seen)
    try:
        outputs = (
            b.wanted for f in failures if f.kind is FailureKind.OUTPUT for b in f.bad_tensors
        )
        step.batches.note_harmed([each.call for each in outputs if isinstance(each, Slot)])
        batches = [batch.data for batch in step.batches.of_step()]
        diagnoser.loaded = set(map(compat.storage_key, tensors_in(batches)))
        loss_is_finite = bool(step.losses) and all(scan.finite for _, scan in step.losses)
        for failure in failures:
            failure.loss_is_finite = loss_is_finite
            failure.loss_scale = None if failure.kind is FailureKind.UPDATE else step.loss_scale
        diagnoser.losses = [(wanted, scan.value) for wanted, scan in step.losses if scan.ready]
        if (found := diagnoser.first_diagnosis(failures)) is not None:
            found = _with_spoilt_buffers(found, failures, step)
            found = _with_output_peaks(found, step)
            found = _with_other_bad_state(found, step, diagnoser.loaded)
            found = with_growth(with_written_weight(found, step), step)
    except Exception as error:
        own_failure("a harm could not be traced to its op", error)
        note = "the op is not known: the guard failed while it looked for it"
        found = DiagnosisBuilder(failures[0], step.names, 0).unplaced(note) if failures else None
    if found is not None:
        found = found.replace(
            # Tracing runs everything eagerly, and so takes the memory that a replay does.
            may_trace=not (step.is_compiled or diagnoser.out_of_memory),
            may_replay=not (runner.obstacle or diagnoser.out_of_memory or runner.with_all_ranks),
        )
        found = with_samples(found, failures, step)
    return found, diagnoser.passed_over


def diagnose_hits(hits: Sequence[Hit], step: FailedStep) -> Diagnosis | None:
    """Return the diagnosis of the first watchpoint that raises, or else of the first."""
    if not hits:
        return None
    hit, site = min(hits, key=lambda hit: hit.action != "raise"), call_sites.here()
    return Diagnosis(
        Cause.WATCHPOINT,
        _WATCH_PHASES.get(hit.target, StepPhase.STATE),
        FailureKind.WATCHPOINT,
        hit.step,
        module=hit.name if hit.target == "outputs" else None,
        frame=call_sites.user_frame(site),
        harm_stack=call_sites.frames(site, step.config.stack_depth),
        harmed_names=[hit.name or "the model"],
        loss_scale=step.loss_scale,
        explanation=[describe(hit)],
        can_drop=step.restorable,
        hit=hit,
    )


def agree(found: Diagnosis | None, ranks: Ranks) -> Diagnosis | None:
    """Return the diagnosis that stands on every rank: the earliest that has an op."""
    summary = None if found is None else (_precedence(found), found.can_drop)
    summaries = list(filter(None, ranks.gather(summary)))
    if not summaries:
        return None
    mine = found if min(summaries)[0][-1] == own_rank() else None
    agreed = next(filter(None, ranks.gather(mine and mine.replace(tensors={}))))
    if len(summaries) > 1 and not (agreed.hit or agreed.op or agreed.file):
        agreed = agreed.adding(notes=["the rank on which it was born is not known"])
    can_drop = all(can_drop for _, can_drop in summaries)
    return agreed.replace(can_drop=can_drop, tensors=mine.tensors if mine else {})


def _precedence(found: Diagnosis) -> tuple[float, ...]:
    if found.hit is not None:
        return found.hit.action != "raise", found.rank
    unplaced = found.op is None and found.file is None
    order: float = _PHASE_ORDER.index(found.phase)
    if found.phase is StepPhase.STATE and not found.ruined:
        # State that is no weight or buffer may hold what another rank sent.
        order = _PHASE_ORDER.index(StepPhase.INPUT) + 0.5
    is_input = found.phase is StepPhase.INPUT
    follows = found.met_in_backward if is_input else found.harm is not Harm.LOSS
    # With no op to go by, a rank whose own model returned a bad value is the likelier.
    own_output_is_finite = all(map(math.isfinite, found.module_peaks.values()))
    return found.step, unplaced, order, follows, unplaced and own_output_is_finite, found.rank


def _with_spoilt_buffers(found: Diagnosis, failures: list[Failure], step: FailedStep) -> Diagnosis:
    spoilt = [bad for f in failures if f.kind is FailureKind.STATE for bad in f.harmed]
    if not step.restorable or any(bad.before is None for bad in spoilt):
        found = found.replace(can_drop=False)
    if found.harm is Harm.STATE:
        return found
    holders = (bad.holder for bad in spoilt if bad.holder is not None)
    names = (step.names.tensor(each) for each in holders if not measure.is_finite(each))
    return found.replace(spoilt=list(dict.fromkeys(names)))


def _with_output_peaks(found: Diagnosis, step: FailedStep) -> Diagnosis:
    if found.phase is StepPhase.OPTIMIZER:
        return found
    modules, peaks = step.names.modules, step.names.by_module_name(step.output_peaks)
    found = found.replace(module_peaks=found.module_peaks or peaks)
    if found.op is not None:
        return found
    bad = [name for name, peak in peaks.items() if not math.isfinite(peak)]
    if bad and step.config.depth != "step":
        found = found.replace(module=bad[0])
        note = f"the first non-finite output was that of {bad[0] or 'the model'}"
    elif bad:
        note = f"the output of {listed([name or 'the model' for name in bad])} was not finite"
    elif step.first_bad_gradient in modules:
        name = modules[step.first_bad_gradient] or "the model"
        note = f"the first non-finite gradient was that of the output of {name}"
    else:
        return found
    return found.adding(notes=[note])


def _with_other_bad_state(
    found: Diagnosis, step: FailedStep, loaded: Collection[object]
) -> Diagnosis:
    """Add the state outside the model and the optimizer, which a dropped step leaves bad."""
    if kept_by := _communication_hook_with_nan(step):
        found = found.replace(can_drop=False).adding(
            notes=[f"the state of DDP's hook {kept_by} is not finite either"],
            advice=["register the hook again with a new state before training goes on"],
        )
    if found.harm is Harm.STATE:
        return found
    calls, known, lasts = step.recording.calls, step.recording.history.known, found.lasts
    for tensor in (tensor for call in calls for tensor, _ in call.inputs):
        reference, writer = known.get(id(tensor), (None, None))
        is_output = reference and writer and reference() is tensor and writer.from_model
        # A loop that carries a model's output from step to step would carry this step's too.
        lasts |= bool(is_output) or not tensor.is_leaf
    written = {
        compat.storage_key(t): t for call in calls for t in call.written if not call.is_model
    }
    keys = (key for key, t in written.items() if key not in loaded and not measure.is_finite(t))
    if name := next(filter(None, map(step.names.holder, keys)), None):
        found = found.adding(notes=[f"`{name}`, which the loop has written, is not finite either"])
    return found.replace(lasts=lasts or bool(name))


def _communication_hook_with_nan(step: FailedStep) -> str | None:
    """Return the name of a hook such as PowerSGD's, whose error feedback spoils later steps."""
    for hook, state in (each for wrapper in step.wrappers for each in parallel.hooks_of(wrapper)):
        held = (value for _, value in variables.reachable([("state", state)], 3))
        if not measure.scan_peaks(t for t in held if issubclass(type(t), Tensor)).finite:
            return getattr(hook, "__name__", type(hook).__name__)
    return None
