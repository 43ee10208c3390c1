"""A non-finite value that the loop tests and throws away, cleans, or computes again is no harm."""

from amp_guard.core.step import Step
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.replay.recording import RecordedCall, Slot, ancestors

_RESULTS = (FailureKind.OUTPUT, FailureKind.LEFTOVER)


def unhandled(failures: list[Failure], step: Step) -> list[Failure]:
    """The failures, less the tensors that the loop has dealt with."""
    kept = []
    if step.is_left_open and _has_tested_a_bad_loss(failures):
        failures = [f for f in failures if f.kind not in (FailureKind.LOSS, FailureKind.GRADIENT)]
    elif step.is_left_open and step.recording.tested_gradients:
        failures = [f for f in failures if f.kind is not FailureKind.GRADIENT]
    for failure in failures:
        if step.abandoned and _has_tested_a_bad_loss([failure]):
            continue
        if failure.kind in _RESULTS and not failure.is_final:
            cleaned = _behind_finite_losses(step)
            failure.bad_tensors = [
                bad
                for bad in failure.bad_tensors
                if (call := _maker(bad)) is None
                or not (call.tested or call in cleaned or _was_refused(bad, call))
            ]
            if not failure.bad_tensors:
                continue
        kept.append(failure)
    return kept


def _has_tested_a_bad_loss(failures: list[Failure]) -> bool:
    """A test of the gradients alone is a loss scaler's, and a lower scale cannot mend a loss."""
    calls = [_maker(each.bad_tensors[0]) for each in failures if each.kind is FailureKind.LOSS]
    # What was tested may since have been divided by the number of micro-batches.
    return bool(calls) and all(
        call and (call.tested or (not call.is_model and any(each.tested for each in call.parents)))
        for call in calls
    )


def _was_refused(bad: BadTensor, call: RecordedCall) -> bool:
    """A distribution has raised an error about it, which the loop has caught."""
    return call.validated and bad.value != bad.value


def _behind_finite_losses(step: Step) -> set[RecordedCall]:
    finite = (check.wanted for check in step.losses if check.scan.finite)
    return ancestors(step.recording.calls, {slot.call for slot in finite if isinstance(slot, Slot)})


def _maker(bad: BadTensor) -> RecordedCall | None:
    return bad.wanted.call if isinstance(bad.wanted, Slot) and not bad.wanted.call.dropped else None
