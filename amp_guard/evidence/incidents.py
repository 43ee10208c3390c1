"""Makes each `Incident`. No other module assigns to the fields of one."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from amp_guard.diagnose.diagnosis import Diagnosis, Remedy
from amp_guard.evidence import message
from amp_guard.vocabulary.records import Incident

_OF_THE_DIAGNOSIS = {"harm", "file", "line"}.union(
    {field.name for field in dataclasses.fields(Incident)}
    & {field.name for field in dataclasses.fields(Diagnosis)}
)


def build_incident(
    found: Diagnosis, *, count: int = 1, skipped: bool = False, remedy: Remedy | None = None
) -> Incident:
    """Return a diagnosis, and what is done about it, as the plain record that users get."""
    fields = {name: _plain(getattr(found, name)) for name in _OF_THE_DIAGNOSIS}
    incident = Incident(**fields, count=count, skipped=skipped, remedy=_plain(remedy))
    if found.title:
        incident.headline = f"{found.title} at step {found.step:,} (alert, rank {found.rank})"
    incident.headline = incident.headline or message.headline(incident)
    return incident


def count_repeat(incident: Incident) -> None:
    """Count a repeat of the fault that is no incident of its own."""
    incident.count += 1


def set_dump(
    incident: Incident, path: str | None, command: str | None = None, why_not: str | None = None
) -> None:
    """Record where the dump is, and the command that runs its step again or why there is none."""
    incident.dump, incident.command, incident.why_no_command = path, command, why_not


def without_rows(incident: Incident) -> Incident:
    """Return a copy that has its samples' rows and indices, and none of their values."""
    samples = [dataclasses.replace(sample, fields={}) for sample in incident.samples]
    return dataclasses.replace(incident, samples=samples)


def add_outcome(
    incident: Incident, *, notes: Sequence[str] = (), state: Sequence[str] = ()
) -> None:
    """Add what became known only while the dump was written or the repair was made."""
    incident.notes += notes
    incident.state += state


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, list | tuple) else value
