"""The dumps in a folder, with the ranks of one failure together."""

from dataclasses import dataclass, field

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump import dump_folder, read_incident
from amp_guard.evidence.dump_format import Writer
from amp_guard.evidence.location import Address, Location, locate, reading
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.records import Incident

# Enough for lightning_logs/version_0/amp_guard_dumps/step-1-rank-0 from the working folder.
_DEPTH = 4


@dataclass
class ListedDump:
    """One incident, and the dump that each rank wrote of it."""

    incident: Incident
    time: str
    dumps: dict[int, Location] = field(default_factory=dict)

    @property
    def best(self) -> Location:
        """The dump of the rank where the fault was born, which has the op's tensors."""
        return self.dumps.get(self.incident.rank) or self.dumps[min(self.dumps)]


@dataclass
class Listing:
    failures: list[ListedDump]
    """Oldest first."""
    unreadable: list[str]


def holds_dumps(path: Address) -> bool:
    """Whether `path` is a folder that is not itself a dump, whole or not."""
    folder = locate(path)
    with reading(folder):
        return folder.kind() == "directory" and not _looks_like_dump(folder)


def one_dump(path: Address) -> Address:
    """`path`, or in a folder with one failure, the dump of the rank where it was born."""
    if not holds_dumps(path):
        return path
    failures = list_dumps(path).failures
    if len(failures) > 1:
        raise DumpError(
            f"{path}: holds {len(failures)} failures; name one, such as {failures[-1].best}"
        )
    return failures[0].best


def dumps_beside(dump: Address) -> dict[int, Location]:
    """By rank, those of the same failure in the same folder."""
    own = locate(dump)
    failures = list_dumps(own.parent, depth=1).failures
    same = (f.dumps for f in failures if own.name in [each.name for each in f.dumps.values()])
    return next(same, {})


def list_dumps(folder: Address, depth: int = _DEPTH) -> Listing:
    """Raises `DumpError` if there is no dump in the folder, or none that can be read."""
    found: list[tuple[Writer, Location, Incident]] = []
    unreadable = []
    with reading(folder):
        paths = _dump_folders(locate(folder), depth)
    for path in paths:
        try:
            incident, header = read_incident(dump_folder(path))
        except DumpError as error:
            unreadable.append(str(error))
        else:
            found.append((header.writer, path, incident))
    if not found:
        raise DumpError(unreadable[0] if unreadable else f"{folder}: holds no dumps")

    failures: list[ListedDump] = []
    latest: dict[object, ListedDump] = {}
    for writer, path, incident in sorted(found, key=lambda entry: (entry[0].time, entry[1].path)):
        key = (path.parent.path, writer.world_size, incident.step, incident.rank, incident.headline)
        # The same rank again is another job that failed in the same way.
        if key not in latest or writer.rank in latest[key].dumps:
            latest[key] = ListedDump(incident, writer.time)
            failures.append(latest[key])
        latest[key].dumps = dict(sorted({**latest[key].dumps, writer.rank: path}.items()))
    return Listing(failures, unreadable)


def _looks_like_dump(folder: Location) -> bool:
    return any((folder / name).kind() for name in (names.INCIDENT, names.STACK))


def _dump_folders(folder: Location, depth: int) -> list[Location]:
    try:
        if _looks_like_dump(folder):
            return [folder]
        children = folder.children() if depth else []
        inner = [c for c in children if not c.name.startswith(".") and folder.fs.isdir(c.path)]
    except PermissionError:  # someone else's folder
        return []
    return [found for child in inner for found in _dump_folders(child, depth - 1)]
