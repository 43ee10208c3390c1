"""What the diagnoses of all kinds of finite harm have in common."""

from typing import Any, NamedTuple

from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, StepPhase
from amp_guard.vocabulary.numbers import figure


class Change(NamedTuple):
    """A change of one batch's loss."""

    before: float
    after: float
    step: int | None
    """That of the batch. None where the run's level is set against this step's loss."""
    parts: int = 1
    """How many micro-batches such as this one make a step."""

    @property
    def rise(self) -> float:
        return (self.after - self.before) * self.parts

    def __str__(self) -> str:
        batch = "the batch" if self.parts == 1 else "a micro-batch"
        whose = "" if self.step is None else f" on {batch} of step {self.step:,}"
        return f"the loss{whose} from {figure(self.before)} to {figure(self.after)}"


def spike(view: StepView, phase: StepPhase, cause: Cause, *said: str, **fields: Any) -> Diagnosis:
    """Return the diagnosis of harm that dropping this step would prevent."""
    if batches := view.batches():
        fields = {"epoch": batches[-1].epoch, "batch_index": batches[-1].batch_index, **fields}
    found = Diagnosis(cause, phase, FailureKind.SPIKE, view.number, explanation=said, **fields)
    return found.replace(found_by="replay", loss_scale=view.loss_scale, can_drop=view.restorable)


def damaged(found: Diagnosis, change: Change | None, onset: int) -> Diagnosis:
    """Return the diagnosis for harm that is done already, and that began at step `onset`."""
    found = found.replace(can_drop=False, ruined=True, onset=onset if onset < found.step else None)
    if change is None:
        return found
    if change.step is None:
        sizes = f"{figure(change.after)}, where {figure(change.before)} is usual"
        return found.replace(found_by="scan").adding(explanation=[f"this step's loss is {sizes}"])
    return found.adding(explanation=[f"the present weights take {change}"])
