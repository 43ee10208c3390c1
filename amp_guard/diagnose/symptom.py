"""Finds the batch and the samples that a diagnosis goes back to."""

from collections.abc import Sequence

from torch import Tensor

from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, Harm, StepPhase
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.diagnose.failure import Failure
from amp_guard.experiments import StepRunner, Wanted
from amp_guard.replay.calls import Slot
from amp_guard.samples import Symptom, find_samples
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.records import TensorInfo


def with_samples(found: Diagnosis, failures: list[Failure], step: FailedStep) -> Diagnosis:
    """Return the diagnosis with this rank's samples. The step must still be fit to replay."""
    if found.step != step.number:
        return found  # The batches of a step that was judged late are gone.
    wanted = [each for failure in failures if failure.kind is found.kind for each in failure.wanted]
    outputs = wanted if found.kind is FailureKind.OUTPUT else []
    step.batches.note_harmed([each.call for each in outputs if isinstance(each, Slot)])
    try:
        runner = StepRunner(step.source, healthy=False)
        rows = find_samples(_symptom(found, failures, wanted), runner, step.batches)
    except Exception as error:
        own_failure("the samples at fault could not be found", error)
        return found
    found = found.replace(samples=rows.samples, epoch=rows.epoch, batch_index=rows.batch_index)
    return found.adding(notes=rows.notes)


def _symptom(found: Diagnosis, failures: list[Failure], wanted: list[Wanted]) -> Symptom | None:
    if found.op is None or found.phase in (StepPhase.STATE, StepPhase.OPTIMIZER):
        return None

    def non_finite(operands: Sequence[TensorInfo]) -> list[Tensor]:
        names = (each.name for each in operands if each.stats and not each.stats.finite)
        return [found.tensors[name] for name in names if name in found.tensors]

    taints = (bad.taint for failure in failures for bad in failure.bad_tensors)
    return Symptom(
        wanted=wanted,
        is_output=found.harm is Harm.OUTPUT,
        is_unfinished=found.harm in (Harm.ERROR, Harm.STRICT),
        needs_backward=found.harm not in (Harm.OUTPUT, Harm.LOSS),
        # Under `strict`, the step is still running.
        may_replay=found.may_replay and found.harm is not Harm.STRICT,
        is_input=found.phase is StepPhase.INPUT,
        is_overflow=found.cause in (Cause.OVERFLOW, Cause.SCALE_COLLAPSE),
        inputs=non_finite(found.inputs),
        outputs=non_finite(found.outputs),
        arrived={taint.birth.source.key for taint in taints if taint and taint.birth.source},
    )
