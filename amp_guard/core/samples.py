"""Says which batch, and which of its rows, an incident goes back to."""

from amp_guard.core.context import Context
from amp_guard.diagnose.failure import Diagnosis, Failure


def name_samples(diagnosis: Diagnosis, failures: list[Failure], context: Context) -> None:
    """Called on each rank, before the ranks agree, while the step can still be replayed."""
    if batches := context.batches.of(context.step):
        incident = diagnosis.incident
        incident.epoch, incident.batch_index = batches[-1].epoch, batches[-1].batch_index
