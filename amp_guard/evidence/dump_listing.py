"""The dumps in a folder, with the ranks of one failure together."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_format import Writer
from amp_guard.evidence.dump_reader import read_incident
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.records import Incident

# Enough for lightning_logs/version_0/amp_guard_dumps/step-1-rank-0 from the working folder.
_DEPTH = 4


@dataclass
class ListedDump:
    """One incident, and the dump that each rank wrote of it."""

    incident: Incident
    time: str
    dumps: dict[int, Path] = field(default_factory=dict)

    @property
    def best(self) -> Path:
        """The dump of the rank where the fault was born, which has the op's tensors."""
        return self.dumps.get(self.incident.rank) or self.dumps[min(self.dumps)]


@dataclass
class Listing:
    failures: list[ListedDump]
    """Oldest first."""
    unreadable: list[str]


def holds_dumps(path: Path) -> bool:
    """Whether `path` is a folder that is not itself a dump, whole or not."""
    return os.path.isdir(path) and not _looks_like_dump(path)


def list_dumps(folder: Path) -> Listing:
    """Raises `DumpError` if there is no dump in the folder, or none that can be read."""
    found: list[tuple[Writer, Path, Incident]] = []
    unreadable = []
    for path in _dump_folders(folder, _DEPTH):
        try:
            incident, header = read_incident(path)
        except DumpError as error:
            unreadable.append(str(error))
        else:
            found.append((header.writer, path, incident))
    if not found:
        raise DumpError(unreadable[0] if unreadable else f"{folder}: holds no dumps")

    failures: list[ListedDump] = []
    latest: dict[object, ListedDump] = {}
    for writer, path, incident in sorted(found, key=lambda entry: (entry[0].time, entry[1])):
        key = (path.parent, writer.world_size, incident.step, incident.rank, incident.headline)
        # The same rank again is another job that failed in the same way.
        if key not in latest or writer.rank in latest[key].dumps:
            latest[key] = ListedDump(incident, writer.time)
            failures.append(latest[key])
        latest[key].dumps = dict(sorted({**latest[key].dumps, writer.rank: path}.items()))
    return Listing(failures, unreadable)


def _looks_like_dump(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (names.INCIDENT, names.STACK))


def _dump_folders(folder: Path, depth: int) -> list[Path]:
    if _looks_like_dump(folder):
        return [folder]
    if depth == 0 or not os.access(folder, os.R_OK | os.X_OK):
        return []
    children = sorted(c for c in folder.iterdir() if not c.name.startswith(".") and c.is_dir())
    return [found for child in children for found in _dump_folders(child, depth - 1)]
