"""Builds the `Diagnosis` of a failure from the birth of its value."""

from dataclasses import dataclass

import torch

from amp_guard import measure
from amp_guard.diagnose import causes
from amp_guard.diagnose.causes import Explanation
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, Harm, StepPhase
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.diagnose.names import NameIndex
from amp_guard.diagnose.sources import RESUME, Sources, of_uncopied_write
from amp_guard.hooks import call_sites
from amp_guard.hooks.call_sites import NOWHERE, Site
from amp_guard.replay.recording import Recording
from amp_guard.trace.events import Birth, BirthKind, Operand, Taint
from amp_guard.trace.ops import Role
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import figure, listed
from amp_guard.vocabulary.records import Hop, TensorInfo
from amp_guard.vocabulary.stats import TensorStats

_MOST_HOPS = 24
_MOST_DESCRIBED = 8
_PHASE_OF_HARM = {
    FailureKind.GRADIENT: StepPhase.BACKWARD,
    FailureKind.SCALE: StepPhase.BACKWARD,
    FailureKind.UPDATE: StepPhase.OPTIMIZER,
    FailureKind.HYPERPARAMETER: StepPhase.OPTIMIZER,
}
_PHASE_OF_SOURCE = {Cause.BAD_INPUT: StepPhase.INPUT, Cause.BAD_STATE: StepPhase.STATE}


@dataclass(frozen=True)
class DiagnosisBuilder:
    """Makes a failure's diagnosis, with a method for each kind of thing that may be to blame."""

    failure: Failure
    names: NameIndex
    stack_depth: int

    def unplaced(self, *notes: str) -> Diagnosis:
        """Return all that the scans know."""
        failure = self.failure
        return Diagnosis(
            Cause.SCALE_COLLAPSE if failure.kind is FailureKind.SCALE else Cause.UNKNOWN,
            _PHASE_OF_HARM.get(failure.kind, StepPhase.FORWARD),
            failure.kind,
            failure.step,
            loss_scale=failure.loss_scale,
            harm_stack=call_sites.frames(failure.site, self.stack_depth),
            ruined=failure.kind is FailureKind.UPDATE,
            notes=notes,
        )

    def _at(self, site: Site, found: Diagnosis | None = None) -> Diagnosis:
        found = (found or self.unplaced()).at(site, self.stack_depth)
        return found.replace(module=self.names.module(site))

    def of_stale_gradients(self) -> Diagnosis:
        found = self._at(self.failure.site)
        return found.replace(
            phase=StepPhase.OPTIMIZER,
            cause=found.cause if found.harm is Harm.SCALE else Cause.BAD_STATE,
            explanation=[
                "the gradients were never cleared: they were non-finite before backward began"
            ],
            advice=["call optimizer.zero_grad() on every step, also after one that was skipped"],
        )

    def of_clipping(self, site: Site) -> Diagnosis:
        said = "the gradients were finite, but their norm is not, and clipping by it made NaN"
        advice = [
            "to only read the norm, call torch.nn.utils.get_total_norm, which writes nothing",
            "find out why a gradient is so large: its square does not fit in its dtype",
        ]
        found = self._at(site).replace(op="clip_grad_norm_", phase=StepPhase.BACKWARD)
        return found.replace(cause=Cause.OVERFLOW, explanation=[said], advice=advice)

    def of_hyperparameters(self) -> Diagnosis:
        is_rate = any(bad.label.endswith("['lr']") for bad in self.failure.bad_tensors)
        what = "the learning rate" if is_rate else "it"
        advice = f"look at the scheduler or the configuration that sets {what}"
        found = self._at(self.failure.site)
        return found.replace(cause=Cause.BAD_STATE, explanation=[self._settings()], advice=[advice])

    def of_old_state(self, bad_tensor: BadTensor) -> Diagnosis:
        """Blame what was bad before the step. An optimizer's state gets the line of its update."""
        is_optimizers = bad_tensor is self.failure.old_state
        found = self._at(self.failure.site) if is_optimizers else self.unplaced()
        said = f"{self._name(bad_tensor)} was not finite when this step began"
        found = found.replace(cause=Cause.BAD_STATE, phase=StepPhase.STATE, ruined=True)
        return found.replace(explanation=[said], advice=[RESUME])

    def of_uncopied_write(self, bad: BadTensor, recording: Recording) -> Diagnosis | None:
        """Blame the loop's write of this weight, where no op has read it since."""
        why = of_uncopied_write(self._name(bad), bad.storage, recording)
        if why is None or why.writer is None:
            return None
        found = self._at(why.writer.site).charged_to(why.writer.name.strip("_"), "")
        found = found.replace(cause=why.cause, phase=StepPhase.STATE)
        return found.replace(explanation=why.sentences, advice=why.advice)

    def of_update(self, advice: list[str]) -> Diagnosis:
        """Blame the update as a whole, or else a write that the guard cannot see."""
        notes = ["the op is not known: the update could not be reproduced"]
        if (since := self.failure.unread_since) is not None:
            notes.append(
                f"the weights were last read before the update of step {since:,}. The gradients "
                "since then were too small to do this, so something that the guard cannot see "
                "wrote them, such as a write through .data inside a model, NumPy or a custom kernel"
            )
        return self._at(self.failure.site).replace(notes=notes, advice=advice)

    def of_birth(self, taint: Taint, found_by: str, sources: Sources) -> Diagnosis:
        """Blame the op that made or first read the value, or else the call that had stored it."""
        birth, path, why = taint.birth, taint.path(), self._explain(taint.birth, sources)
        event, origin = birth.event, birth.event.origin
        phase = StepPhase(origin.phase)
        if birth.kind in (BirthKind.OUTSIDE, BirthKind.UNINITIALISED):
            phase = _PHASE_OF_SOURCE.get(why.cause, StepPhase.FORWARD)
        shown = path if len(path) <= _MOST_HOPS else path[: _MOST_HOPS - 4] + path[-4:]
        operands, is_rehearsal = (*event.inputs, *event.outputs), found_by == "rehearsal"
        found = self._at(origin.blamed).replace(
            op=origin.op,
            phase=phase,
            found_by=found_by,
            is_from_constant=birth.mask is not None or birth.kind is BirthKind.DELIBERATE,
            stack=call_sites.frames(origin.site, self.stack_depth),
            forward_stack=call_sites.frames(origin.forward or NOWHERE, self.stack_depth),
            call=event.call,
            inputs=[self._describe(operand, is_rehearsal) for operand in event.inputs],
            outputs=list(map(self._describe, event.outputs)),
            event=_event_text(birth),
            spread=list(map(self._hop, shown)),
            hops=len(path),
            tensors={o.name: o.tensor for o in operands if o.tensor is not None},
            cause=why.cause,
            true_peak=why.true_peak,
            explanation=why.sentences,
            advice=why.advice,
            ruined=why.in_model or self.failure.kind is FailureKind.UPDATE,
        )
        if why.writer is not None:
            found = self._at(why.writer.site, found).replace(forward_stack=())
            later = f"{causes.place(birth)} spread it later"
            found = found.charged_to(why.writer.name.strip("_"), later)
        if is_rehearsal and self.failure.had_state:
            note = "the figures are of the update redone on a copy, from the state that it left"
            found = found.adding(notes=[note])
        return self._with_way_to_harm(found, taint)

    def _explain(self, birth: Birth, sources: Sources) -> Explanation:
        if birth.kind is BirthKind.MADE:
            return causes.explain(birth)
        if birth.kind is BirthKind.DELIBERATE:
            if self.failure.kind is FailureKind.STRICT:
                text = "the value is deliberate, and strict reports those too"
                return Explanation(Cause.INVALID, [text])
            return causes.explain_constant(birth)
        if birth.kind is BirthKind.UNINITIALISED:
            text = (
                "no torch op wrote this memory: it was read before it was written, or a kernel "
                "that the guard cannot see wrote the value"
            )
            return Explanation(Cause.BAD_STATE, [text], ["initialise it, as with torch.zeros"])
        return sources.explain(birth)

    def _with_way_to_harm(self, found: Diagnosis, taint: Taint) -> Diagnosis:
        """Say how the value came to do this harm, where that was not through the loss."""
        kind, in_forward = self.failure.kind, found.phase is StepPhase.FORWARD
        if kind is FailureKind.HYPERPARAMETER:
            went = f"it went to Python{causes.line_of(taint.origin.site)}"
            found = found.adding(explanation=[f"{went}, and now {self._settings()}"])
            found = found.replace(phase=StepPhase.OPTIMIZER if in_forward else found.phase)
        if kind.is_of_gradients and in_forward and found.cause is not Cause.UNKNOWN:
            if self.spares_the_loss(taint):
                said = "the loss drops this value, but backward multiplies by it, which gives NaN"
                advice = "mask or clamp the op's input, not only its output"
                found = found.adding(explanation=[said]).replace(advice=[advice])
            elif not _passed_backward(taint):
                found = found.replace(phase=StepPhase.OPTIMIZER)
        elif found.phase is StepPhase.INPUT and self.spares_the_loss(taint):
            said = "the loss is finite, but backward multiplies by that value"
            advice = "clean or leave out such values before they are used, and not after"
            found = found.adding(explanation=[said]).replace(advice=[advice])
        is_vague = found.cause in (Cause.OVERFLOW, Cause.UNKNOWN)
        if kind is FailureKind.SCALE and (is_vague or taint.birth.kind is not BirthKind.MADE):
            return found.replace(cause=Cause.SCALE_COLLAPSE)
        return found

    def spares_the_loss(self, taint: Taint) -> bool:
        """Return whether the value went into backward, and not into the loss."""
        is_old = taint.birth.event.is_old
        return self.failure.loss_is_finite and _passed_backward(taint) and not is_old

    def with_harm(self, found: Diagnosis, batch: list[torch.Tensor]) -> Diagnosis:
        """Add the harmed tensors and the batch, and whether the step can be dropped."""
        failure, harmed = self.failure, []
        names = list(map(self._name, failure.harmed))
        tensors = {**found.tensors, **{f"batch {n}": t for n, t in enumerate(batch)}}
        for name, bad in zip(names, failure.harmed, strict=True):
            if bad.tensor is not None:
                tensors.setdefault(name, bad.tensor.detach())
                harmed.append((name, bad.tensor))
        if failure.clipped:
            found = found.adding(explanation=["clipping by value then hid the infinities"])
        unrestorable = failure.kind is FailureKind.STATE and any(
            bad.before is None or not measure.is_finite(bad.before) for bad in failure.harmed
        )
        return found.replace(
            harmed=[_describe_tensor(*each) for each in harmed[:_MOST_DESCRIBED]],
            harmed_names=names,
            tensors=tensors,
            state=_what_the_scale_can_do(found),
            can_drop=failure.may_be_dropped and not (found.ruined or unrestorable),
        )

    def _settings(self) -> str:
        return listed([f"{self._name(bad)} is {bad.value}" for bad in self.failure.bad_tensors])

    def _name(self, bad: BadTensor) -> str:
        return bad.label if bad.holder is None else self.names.tensor(bad.holder) + bad.label

    def _describe(self, operand: Operand, is_rehearsal: bool = False) -> TensorInfo:
        if operand.dtype is None:
            return TensorInfo(operand.name, note=f"{operand.argument}: absent")
        if is_rehearsal and operand.is_parameter:
            # The update was redone from what it had left.
            return _info(operand, None, "the weight, whose old values are gone")
        note = self.names.storage(operand.home)
        if operand.stats is None and operand.name.startswith("input"):
            note = "; ".join(filter(None, [note, "finite, then overwritten in place"]))
        return _info(operand, operand.stats, note)

    def _hop(self, taint: Taint) -> Hop:
        origin = taint.origin
        frame = call_sites.user_frame(origin.blamed)
        file, line = (frame.file, frame.line) if frame else (None, None)
        value = "NaN" if taint.has_nan else "inf"
        return Hop(origin.op, origin.phase, value, self.names.module(origin.blamed), file, line)


def fitting_scale(found: Diagnosis) -> float | None:
    """Return the loss scale at which a gradient that overflowed would fit, if that is lower."""
    dtype = next((i.dtype for i in found.outputs if i.stats and not i.stats.finite), None)
    if not (found.phase is StepPhase.BACKWARD and found.loss_scale and dtype and found.true_peak):
        return None
    fitting = found.loss_scale * torch.finfo(getattr(torch, dtype)).max / found.true_peak
    return fitting if fitting < found.loss_scale else None


def _what_the_scale_can_do(found: Diagnosis) -> list[str]:
    if found.loss_scale is None or not found.op:
        return []
    if found.phase is StepPhase.FORWARD:
        what = "overflow" if found.cause is Cause.OVERFLOW else "fault"
        return [f"a lower loss scale cannot fix a forward {what}"]
    if (fitting := fitting_scale(found)) is not None:
        return [f"this gradient fits only at a loss scale below {figure(fitting)}"]
    if found.phase is StepPhase.BACKWARD and found.cause in (Cause.DIVIDE_BY_ZERO, Cause.INVALID):
        return ["a lower loss scale cannot fix this: it is no overflow"]
    return []


def _passed_backward(taint: Taint) -> bool:
    return any(step.origin.phase == "backward" for step in taint.path())


def _describe_tensor(name: str, tensor: torch.Tensor) -> TensorInfo:
    return _info(Operand.of(name, tensor), measure.scan_stats([tensor]).stats(0), None)


def _info(operand: Operand, stats: TensorStats | None, note: str | None) -> TensorInfo:
    dtype, layout = dtype_name(operand.dtype), dtype_name(operand.layout)
    return TensorInfo(operand.name, dtype, str(operand.device), operand.shape, layout, stats, note)


def _event_text(birth: Birth) -> str:
    event = birth.event
    is_aten = not event.info.is_custom and event.info.role is not Role.LIFTS
    op = f"aten.{event.info.name}" if is_aten else event.info.name
    if event.origin.derivative and event.origin.op == event.info.name and not is_aten:
        op = f"the backward of {op}"
    elif event.origin.derivative and event.origin.op == "_to_copy":
        op += ", casting the gradient back,"
    elif event.origin.derivative:
        op += f", in the derivative of {event.origin.op},"
    if event.info.role is Role.COMMUNICATES:
        return f"{op} sent it to the other ranks"
    stats = next((output.stats for output in event.outputs if output.bad), None)
    if stats is None and event.info.is_custom:
        return f"{op} wrote it beside its results"
    if stats is None:
        return f"{op} left this memory uninitialised"
    counts = {"inf": stats.num_inf, "NaN": stats.num_nan}
    values = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if birth.source is not None:
        return f"{op} was the first to spread it, to {values}"
    if birth.kind is BirthKind.DELIBERATE:
        return f"{op} wrote {values}, from a number that it was handed"
    if birth.mask:
        return f"{op} made {values} from masked inputs"
    if event.constants or any(operand.bad for operand in event.inputs):
        return f"{op} made {values}"
    return f"{op} made {values} from finite inputs"
