"""Follows harms back to a birth: through the live provenance, a replay, or a rehearsed update."""

import contextlib
import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from amp_guard import measure
from amp_guard.diagnose import fixes
from amp_guard.diagnose.builder import DiagnosisBuilder, fitting_scale
from amp_guard.diagnose.causes import line_of, place
from amp_guard.diagnose.composites import with_composite
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, StepPhase
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.diagnose.intent import is_meant
from amp_guard.diagnose.names import NameIndex
from amp_guard.diagnose.sources import Sources
from amp_guard.experiments import (
    LastingEffect,
    Replayed,
    ReplayedValue,
    StepRunner,
    Variant,
    Wanted,
    describe,
    is_out_of_memory,
)
from amp_guard.hooks import call_sites
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.compat import StorageKey
from amp_guard.hooks.model_tree import has_parameters
from amp_guard.replay import escapes, optimizer_step
from amp_guard.replay.calls import Slot, ancestors
from amp_guard.trace.events import BirthKind, Taint
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.provenance import Provenance, earliest
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.numbers import figure
from amp_guard.vocabulary.options import GuardConfig

_MAY_BE_MEANT = (FailureKind.STATE, FailureKind.UPDATE, FailureKind.OUTPUT, FailureKind.LEFTOVER)
_FORWARD_ONLY = (FailureKind.LOSS, FailureKind.OUTPUT, FailureKind.LEFTOVER)
_AFTER_THE_LOSS = (StepPhase.BACKWARD, StepPhase.OPTIMIZER)


@dataclass
class Diagnoser:
    """One look at one step. However many harms it has, the step is replayed at most once."""

    config: GuardConfig
    names: NameIndex
    runner: StepRunner
    provenance: Provenance | None = None
    """Of the tracer that watched the step run, if one did."""
    losses: list[tuple[Wanted, float]] = field(default_factory=list)
    """What really came out, for comparing a replay with."""
    known: Container[object] = ()
    """Signatures of faults whose advice has been given already."""
    loaded: Collection[StorageKey | None] = ()
    """The storages of the batches that a DataLoader gave this step."""
    passed_over: list[Diagnosis] = field(default_factory=list)
    """Filled with what the op and module lists excused."""
    out_of_memory: bool = False
    variant: Variant = field(default_factory=Variant)
    """Which of the step's calls are replayed, and how."""
    _outcomes: dict[BadTensor, ReplayedValue | str] = field(default_factory=dict)
    _sent: Taint | None = None
    _exports: list[Taint] = field(default_factory=list)
    _differs: str | None = None
    _left_out: str | None = None
    _peaks: dict[nn.Module, float] = field(default_factory=dict)

    def first_diagnosis(self, failures: list[Failure]) -> Diagnosis | None:
        """Return the first failure's diagnosis that is neither meant nor excused by the lists."""
        if self.provenance is not None:
            self._sent, self._exports = self.provenance.sent, self.provenance.exports
            for bad_tensor in (each for failure in failures for each in failure.bad_tensors):
                bad_tensor.taint = bad_tensor.taint or self.provenance.taint_at(bad_tensor.storage)
        self._replay([failure for failure in failures if self._needs_replay(failure)])
        unplaced = None
        for failure in failures:
            diagnosis = self._follow(failure)
            if diagnosis is None:
                continue
            if failure.kind is FailureKind.LOSS and diagnosis.is_unplaced:
                # A loss that compiled code kept to itself may still be found from its gradients.
                unplaced = unplaced or diagnosis
                continue
            if unplaced is not None and diagnosis.phase in _AFTER_THE_LOSS:
                break
            if unplaced is not None and diagnosis.op is None:
                continue
            if self.config.skips(diagnosis.op, diagnosis.module, diagnosis.phase):
                if not failure.kind.ruins:
                    self.passed_over.append(diagnosis)
                    continue
                note = (
                    "the op and module lists skip this birth, but the skip does not apply: "
                    "a non-finite gradient, weight or buffer would ruin the run"
                )
                return diagnosis.adding(notes=[note])
            return diagnosis
        return unplaced

    def _needs_replay(self, failure: Failure) -> bool:
        if failure.kind in (FailureKind.STRICT, FailureKind.ERROR) or failure.stale:
            return False
        if failure.kind is FailureKind.HYPERPARAMETER:
            return bool(self.runner.recording.exports)
        if failure.kind is FailureKind.UPDATE and not self._is_recorded_update(failure):
            return False
        taint = earliest(bad_tensor.taint for bad_tensor in failure.bad_tensors)
        if taint is None:
            return True
        # Where scans are deferred, the live tracer has the op and not its values.
        event = taint.birth.event
        has_values = event.call or event.is_old or any(o.tensor is not None for o in event.outputs)
        return taint.birth.is_accident and not has_values

    def _is_recorded_update(self, failure: Failure) -> bool:
        """Whether the loop made it by hand, and there are copies of all that it overwrote."""
        recording = self.runner.recording
        if failure.optimizer is not None or failure.late or not recording.saved:
            return False
        return all(id(bad.tensor) in recording.saved for bad in failure.bad_tensors)

    def _replay(self, failures: list[Failure]) -> None:
        if self.runner.obstacle or not (failures or self.runner.with_all_ranks):
            return
        wanted = {b: b.wanted for f in failures for b in f.bad_tensors if b.wanted is not None}
        # A loss that the lists do not excuse settles it, and backward need not run.
        lists = self.config.skipped_ops or self.config.skipped_modules or self.config.checked_ops
        on_tape = isinstance(next(iter(wanted.values()), None), Slot)
        settled = on_tape and failures[0].kind is FailureKind.LOSS and not lists
        backward = not settled and any(failure.kind not in _FORWARD_ONLY for failure in failures)
        variant, losses = replace(self.variant, backward=backward), [w for w, _ in self.losses]
        try:
            replayed = self._trace(variant, [*wanted.values(), *losses], failures)
        except Exception as error:
            self.out_of_memory = is_out_of_memory(error)
            self.runner.obstacle = self.runner.obstacle or f"it failed ({describe(error)})"
            return
        self.out_of_memory = replayed.out_of_memory
        self._peaks, self._left_out = replayed.peaks, replayed.left_out
        self._sent, self._exports = replayed.sent or self._sent, replayed.exports or self._exports
        self.names.seen += filter(has_parameters, replayed.met)
        self._outcomes = dict(zip(wanted, replayed.outcomes, strict=False))
        for (_, real), again in zip(self.losses, replayed.outcomes[len(wanted) :], strict=True):
            if isinstance(again, ReplayedValue) and not _close(abs(real), again.peak):
                what = "the size of its loss" if real < 0 else "its loss"
                self._differs = f"{what} was {figure(again.peak)}, not {figure(abs(real))}"

    def _trace(self, variant: Variant, wanted: list[Wanted], failures: list[Failure]) -> Replayed:
        """Replay the step. If its values may be meant, try first with no lasting effect."""
        if self.runner.with_all_ranks or not all(each.kind in _MAY_BE_MEANT for each in failures):
            return self.runner.trace(variant, wanted)
        try:
            return self.runner.trace(replace(variant, mutes_hooks=True), wanted)
        except LastingEffect as effect:
            bad = [each for failure in failures for each in failure.bad_tensors]
            if not all(each.shares and not each.shares[0] for each in bad):
                self.runner.obstacle = None
                return self.runner.trace(variant, wanted)
            warn_once(
                f"an output of the model holds infinities, which are taken to be meant. The "
                f"model is not run again to find their source, because {effect}."
            )
            for each in bad:
                each.deliberate = True
            raise

    def _follow(self, failure: Failure) -> Diagnosis | None:
        """Return the failure's diagnosis, or None if all its values are meant."""
        replayed = False
        for bad in failure.bad_tensors:
            outcome = self._outcomes.get(bad)
            if isinstance(outcome, ReplayedValue) and _refines(outcome.taint, bad.taint):
                bad.taint, replayed = outcome.taint, True
        rehearsed = failure.kind is FailureKind.UPDATE and _rehearse(failure)
        if failure.kind in _MAY_BE_MEANT:
            for bad in failure.bad_tensors:
                reproduced = self._came_out_finite(bad) is False
                bad.deliberate |= is_meant(bad, failure.kind, reproduced=reproduced)
            if not failure.harmed:
                return None
        taint = earliest(bad.taint for bad in failure.harmed)
        received = taint if taint is not None and taint.birth.kind is BirthKind.REMOTE else None
        may_be_shared = failure.kind is FailureKind.LOSS or failure.kind.is_of_gradients
        if may_be_shared and (taint is None or received):
            # A replay stops at a collective, and under FSDP a rank may spoil another's shard.
            taint, replayed = self._sent, self.provenance is None
        if failure.kind is FailureKind.HYPERPARAMETER:
            lines = self.runner.recording.history.export_lines
            taint = next((t for t in reversed(self._exports) if lines.is_new(t.origin.site)), None)
            replayed = self.provenance is None

        builder = DiagnosisBuilder(failure, self.names, self.config.stack_depth)
        if failure.stale:
            found = builder.of_stale_gradients()
        elif failure.infinite_norm_at and self._began_at(failure.infinite_norm_at, failure, taint):
            found, taint = builder.of_clipping(failure.infinite_norm_at), None
        elif failure.kind is FailureKind.HYPERPARAMETER and taint is None:
            found = self._with_last_export(builder.of_hyperparameters())
        elif failure.old_state is not None:
            found, taint = builder.of_old_state(failure.old_state), None
        elif taint is not None and taint.birth.kind is not BirthKind.REMOTE:
            found = self._of_birth(builder, taint, replayed, rehearsed)
        elif failure.harmed:
            found = self._of_no_birth(builder, received)
        else:
            return None
        found = builder.with_harm(found, self._batch())
        if replayed:
            found = found.replace(module_peaks=self.names.by_module_name(self._peaks))
        if taint is None:
            return found
        if found.op and found.signature not in self.known:
            # Advice is a courtesy: running out of memory here must not lose the diagnosis.
            with contextlib.suppress(Exception):
                found = found.replace(advice=self._advice(found, builder, taint))
        return found.replace(met_in_backward=taint.birth.event.origin.phase == "backward")

    def _of_birth(
        self, builder: DiagnosisBuilder, taint: Taint, replayed: bool, rehearsed: bool
    ) -> Diagnosis:
        birth, traced = taint.birth, self.provenance is not None
        sources = Sources(self.runner.recording, self.names, self.loaded, traced)
        found = builder.of_birth(taint, "rehearsal" if rehearsed else "trace", sources)
        if replayed and not traced:
            found = found.replace(found_by="replay")
        if found.kind not in (FailureKind.STRICT, FailureKind.UPDATE):
            found = with_composite(found, birth, self.runner)
        if birth.lifted_by or (birth.kind is BirthKind.DELIBERATE and not birth.event.info.fills):
            found = self._with_last_export(found)
        if replayed and self._differs:
            found = found.adding(notes=[f"the replay did the same harm, but {self._differs}"])
        if replayed and found.phase is StepPhase.INPUT and (gaps := self._gaps()):
            # What looks like bad data may have been made by code that the replay left out.
            note = f"the value may have been born earlier in the step: {'; '.join(gaps)}"
            return found.adding(notes=[note]).replace(advice=())
        return found

    def _of_no_birth(self, builder: DiagnosisBuilder, received: Taint | None) -> Diagnosis:
        failure = builder.failure
        for bad in failure.harmed:
            if bad.before is not None and not measure.is_finite(bad.before):
                return builder.of_old_state(bad)
        if failure.kind is FailureKind.UPDATE:
            return builder.of_update(fixes.for_optimizer(failure, None))
        for bad in failure.harmed if failure.kind is FailureKind.STATE else ():
            if found := builder.of_uncopied_write(bad, self.runner.recording):
                return found
        if received is None:
            return builder.unplaced(self._why_unknown(failure.harmed))
        note = f"the value came from another rank, through {place(received.birth)}"
        return builder.unplaced(note).replace(advice=["read the report of the rank that sent it"])

    def _came_out_finite(self, bad: BadTensor) -> bool | None:
        """Return whether it was finite in the replay, or None if no replay reached it."""
        outcome = self._outcomes.get(bad)
        return math.isfinite(outcome.peak) if isinstance(outcome, ReplayedValue) else None

    def _began_at(self, clipping: Site, failure: Failure, taint: Taint | None) -> bool:
        """Return whether the gradients were finite until then. A replay leaves clipping out."""
        if taint is not None:
            return call_sites.user_frame(taint.origin.site) == call_sites.user_frame(clipping)
        were_finite = all(map(self._came_out_finite, failure.bad_tensors))
        return were_finite and not (self._differs or self._gaps())

    def _with_last_export(self, found: Diagnosis) -> Diagnosis:
        """A number from Python may have left torch in a step that cannot be replayed."""
        history = self.runner.recording.history
        export = history.export
        if export is None or self.provenance is not None or not history.export_lines.is_new(export):
            return found
        return found.adding(
            notes=[f"a non-finite value has left torch for Python{line_of(export)}"],
            advice=['to follow it from there, run again with depth="op"'],
        )

    def _advice(self, found: Diagnosis, builder: DiagnosisBuilder, taint: Taint) -> Sequence[str]:
        failure, birth, advice = builder.failure, taint.birth, found.advice
        if failure.kind is FailureKind.UPDATE:
            return fixes.for_update(found, failure, birth)
        is_forward = found.phase is StepPhase.FORWARD and not birth.event.info.is_custom
        if failure.kind.is_of_gradients and is_forward and builder.spares_the_loss(taint):
            return advice
        if found.cause in (Cause.OVERFLOW, Cause.SCALE_COLLAPSE) and birth.kind is BirthKind.MADE:
            trial = self._trial(found, failure)
            advice = [*fixes.for_overflow(birth, found.true_peak, self.names, trial), *advice]
        if (fitting := fitting_scale(found)) is not None and fitting < 1:
            either = "or " if advice else ""
            return [*advice, f"{either}scale the targets or the loss so that the loss is near 1"]
        return advice

    def _trial(self, found: Diagnosis, failure: Failure) -> fixes.FixTrial | None:
        if not failure.wanted or self.runner.obstacle or self.runner.with_all_ranks:
            return None
        variant = replace(self.variant, backward=failure.kind.is_of_gradients)
        trial = fixes.FixTrial(self.runner, failure.wanted, variant)
        # A cure proves nothing unless the step fails again without it.
        return trial if found.found_by == "replay" or not trial.run()[0] else None

    def _why_unknown(self, bad_tensors: list[BadTensor]) -> str:
        outcomes = [self._outcomes.get(bad_tensor) for bad_tensor in bad_tensors]
        failure = self.runner.obstacle or next((o for o in outcomes if isinstance(o, str)), None)
        if failure:
            return f"the op is not known, because the step could not be replayed: {failure}"
        reasons = [*filter(None, [self._differs, self._left_out]), *self._gaps()]
        because = f" ({'; '.join(reasons)})" if reasons else ""
        return f"the op is not known: the fault was not reproduced in a replay{because}"

    def _gaps(self) -> list[str]:
        recording = self.runner.recording
        placed = {id(t) for made in escapes.escaped(recording.calls, ()).values() for t in made}
        # A metric that is only logged has no part in the loss.
        trained = ancestors(recording.calls, {call for call in recording.calls if call.is_backward})
        held = (t for call in trained or recording.calls for t, _ in call.inputs)
        unmade = any(t.grad_fn is not None and id(t) not in placed for t in held)
        return sorted(recording.gaps) or ["part of the step ran unrecorded"] * unmade

    def _batch(self) -> list[torch.Tensor]:
        """Return what the step was given, the models' own arguments first."""
        recording = self.runner.recording
        made = {slot: tensor for tensor, slot in recording.alive()}
        given: dict[int, torch.Tensor] = {}
        for call in sorted(recording.calls, key=lambda call: not call.is_model):
            slots = tensors_in(call.arguments, Slot) if call.is_model else []
            tensors = [*(t for t, _ in call.inputs), *(made[s] for s in slots if s in made)]
            given |= {id(t): t for t in tensors if t.dim() and not t.requires_grad}
        return list(given.values())[:32]


def _rehearse(failure: Failure) -> bool:
    """Redo the update on a copy, unless its op is known. Return whether that found the birth."""
    parameter = failure.bad_tensors[0].holder
    is_known = any(bad.taint and bad.taint.birth.event.call for bad in failure.bad_tensors)
    if is_known or failure.optimizer is None or parameter is None:
        return False
    try:
        taint = optimizer_step.locate(
            failure.optimizer,
            parameter,
            failure.site,
            # With the gradient gone, only the state that it left can repeat its effect.
            had_state=failure.had_state or failure.late,
            with_gradient=not failure.late,
        )
    except Exception:
        # An optimizer that needs a closure or its neighbours cannot update one parameter.
        return False
    if taint is not None:
        for bad in failure.bad_tensors:
            is_shared = bad.holder is parameter or taint.birth.kind is BirthKind.DELIBERATE
            bad.taint = taint if is_shared else None
    return taint is not None


def _refines(replayed: Taint | None, live: Taint | None) -> bool:
    """A replay fills in for the live tracer, and never overrules it."""
    if replayed is None:
        return False
    return live is None or replayed.birth.event.origin.op == live.birth.event.origin.op


def _close(real: float, again: float) -> bool:
    if math.isfinite(real) and math.isfinite(again):
        return math.isclose(real, again, rel_tol=0.02, abs_tol=1e-6)
    return math.isfinite(real) == math.isfinite(again)
