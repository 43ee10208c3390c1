"""Blames the line that has written an infinity into a trained weight, which is no mask."""

from torch import Tensor

from amp_guard import measure
from amp_guard.diagnose.causes import line_of
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.replay.calls import RecordedCall, Slot
from amp_guard.trace.provenance import is_mask


def with_written_weight(found: Diagnosis, step: FailedStep) -> Diagnosis:
    """Return the diagnosis as one of state, if its constant went through such a weight."""
    trained = filter(holds_floats, step.trainable if found.is_from_constant else ())
    for weight in (each for each in trained if not measure.is_finite(each)):
        writers = (call for call in reversed(step.recording.calls) if _writes(call, weight))
        call = next(writers, None)
        if call is None or is_mask(measure.scan_stats([weight]).stats(0)):
            continue
        name, op = step.names.tensor(weight), call.name.strip("_")
        found = found.charged_to(op, f"{found.op} spread it later")
        return found.at(call.site, step.config.stack_depth).replace(
            cause=Cause.BAD_STATE,
            phase=StepPhase.STATE,
            true_peak=None,
            explanation=[f"{name} is not finite: it was written by {op}{line_of(call.site)}"],
            advice=["keep non-finite values out of a weight that is trained"],
            ruined=True,
            can_drop=False,
        )
    return found


def _writes(call: RecordedCall, weight: Tensor) -> bool:
    """Follow the call's first argument back through its views."""
    target = call.arguments[0][0] if call.writes_state and call.arguments[0] else None
    while isinstance(target, Slot) and target.call.arguments[0]:
        target = target.call.arguments[0][0]
    return target is weight
