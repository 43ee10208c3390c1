"""Blames the line that has written an infinity into a trained weight, which is no mask."""

from amp_guard import measure
from amp_guard.diagnose.causes import line_of
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.trace.provenance import is_mask


def with_written_weight(found: Diagnosis, step: FailedStep) -> Diagnosis:
    """Return the diagnosis as one of state, if its constant went through such a weight."""
    trained = filter(holds_floats, step.trainable if found.is_from_constant else ())
    for weight in (each for each in trained if not measure.is_finite(each)):
        _, call = step.recording.weight_writes.get(id(weight), (None, None))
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
