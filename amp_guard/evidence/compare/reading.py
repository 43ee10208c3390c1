"""Reads statistics lines, whether amp_guard or PaddlePaddle wrote them."""

import re
from dataclasses import dataclass

from amp_guard.evidence.location import Location, reading
from amp_guard.vocabulary.errors import DumpError

_LINE = re.compile(
    r"\[PRECISION\] (?:\[ERROR\] )?in \[device=[^,]*, op=(?P<op>.*?), tensor=(?P<name>.*), "
    r"dtype=(?P<dtype>\w*)\], numel=(?P<numel>\d+), "
    r"(?:num_nan=(?P<nan>\d+), num_inf=(?P<inf>\d+), )?num_zero=(?P<zero>\d+), "
    r"max=(?P<max>\S+), min=(?P<min>\S+), mean=(?P<mean>\S+)\s*$"
)


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of a log."""

    line: int
    op: str
    name: str
    dtype: str
    numel: int
    num_nan: int
    num_inf: int
    num_zero: int
    max: float
    min: float
    mean: float


def log_files(path: Location) -> dict[str, Location]:
    """A folder's `worker_*` files, or the one file that `path` is, by name."""
    with reading(path):
        if (kind := path.kind()) is None:
            raise DumpError(f"{path}: No such file or directory")
        if kind == "file":
            return {path.name: path}
        files = [file for file in path.children() if file.name.startswith("worker_")]
        found = {file.name: file for file in files if file.kind() == "file"}
    if not found:
        raise DumpError(f"{path}: no worker_* log in this folder; a run at level 3 writes them")
    return found


def read_log(path: Location) -> list[Entry]:
    """Return the entries. Other text is passed over, so that a console's log can be read too."""
    entries = []
    with (
        reading(path),
        path.on_disk() as file,
        file.open(encoding="utf-8", errors="replace") as lines,
    ):
        for number, text in enumerate(lines, 1):
            if "[PRECISION]" not in text:
                continue
            if (entry := _entry(number, text)) is not None:
                entries.append(entry)
            elif text.endswith("\n"):  # a killed run may leave half a line at the end
                raise DumpError(f"{path}: line {number} is not a valid [PRECISION] line")
    if not entries:
        raise DumpError(f"{path}: no [PRECISION] line in this file; a run at level 3 writes them")
    return entries


def _entry(number: int, text: str) -> Entry | None:
    if (found := _LINE.search(text)) is None:
        return None
    try:
        numel, nan, inf, zero = (int(found[key] or 0) for key in ("numel", "nan", "inf", "zero"))
        high, low, mean = (float(found[key]) for key in ("max", "min", "mean"))
    except ValueError:
        return None
    op, name, dtype = found["op"], found["name"], found["dtype"]
    return Entry(number, op, name, dtype, numel, nan, inf, zero, high, low, mean)
