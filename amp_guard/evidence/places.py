"""Where an incident happened, in the words that the message and the page share."""

from amp_guard.vocabulary.numbers import figure
from amp_guard.vocabulary.records import Frame, Incident, Sample

_STAGES = {"validate": "validation", "test": "testing", "predict": "prediction"}


def stage(incident: Incident) -> str:
    """Return the stage as a noun, or nothing for training."""
    return _STAGES.get(incident.stage, "")


def batch(incident: Incident) -> str:
    """Return `epoch 0, batch 17`, or as much of that as is known."""
    known = {"epoch": incident.epoch, "loader": incident.loader, "batch": incident.batch_index}
    return ", ".join(f"{name} {number}" for name, number in known.items() if number is not None)


def onset(incident: Incident) -> list[str]:
    if incident.onset is None:
        return []
    return incident.onset_notes or [f"the trouble began at step {incident.onset:,}"]


def row(incident: Incident, sample: Sample) -> str:
    """Return a sample's batch and row. The incident's batch is that of its first sample."""
    first = incident.samples[0].micro_batch
    place = batch(incident) if sample.micro_batch == first else ""
    if not place and any(each.micro_batch for each in incident.samples):
        place = f"micro-batch {sample.micro_batch}"
    return f"{place}, row {sample.row}".removeprefix(", ")


def fields(sample: Sample) -> list[str]:
    """Return each field on one line, with no character that a terminal would act on."""
    pairs = ((name, figure(v) if isinstance(v, float) else v) for name, v in sample.fields.items())
    texts = (f"{name}={value}" for name, value in pairs)
    return ["".join(c if c.isprintable() else repr(c)[1:-1] for c in text) for text in texts]


def stacks_of(incident: Incident) -> dict[str, list[Frame]]:
    """Return the incident's stacks that have frames, by their titles."""
    stacks = {
        "Where the value was born": incident.stack,
        "The forward op whose derivative made it": incident.forward_stack,
        "Where the harm was noticed": incident.harm_stack,
    }
    return {title: frames for title, frames in stacks.items() if frames}
