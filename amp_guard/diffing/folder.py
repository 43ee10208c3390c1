"""A run record's folder: `rank-0-of-2/000017.zip` is the eighteenth step that rank 0 recorded."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from amp_guard.diffing.steps import WHOLE, Step, Table, from_bytes, to_bytes
from amp_guard.evidence.location import Address, Location, locate, reading
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.notices import warn_once

_RANK, _STEP = re.compile(r"rank-(\d+)-of-(\d+)"), re.compile(r"(\d{6,})\.zip")
OF_A_RANK = " of rank "
"""Follows a name whose tensor is not the same on that rank as on the first."""


def _ranks_in(folder: Location) -> dict[tuple[int, int], Location]:
    children = folder.children() if folder.kind() == "directory" else []
    matches = ((_RANK.fullmatch(child.name), child) for child in children)
    return {(int(found[1]), int(found[2])): child for found, child in matches if found}


def claim(address: str, rank: int, ranks: int) -> Location:
    """Return a new folder for a rank's steps. The ranks come to the same parent with no talk."""
    wanted = folder = locate(address).absolute
    for number in itertools.count(2):
        if all(count == ranks and other != rank for other, count in _ranks_in(folder)):
            break
        folder = wanted.parent / f"{wanted.name}-{number}"
    if folder is not wanted:
        said = f"{wanted} already holds a record, so this run is recorded in {folder}."
        warn_once(said)
    (own := folder / f"rank-{rank}-of-{ranks}").make_folder()
    return own


def write(folder: Location, index: int, step: Step) -> None:
    folder.fs.pipe_file((folder / f"{index:06}.zip").path, to_bytes(step))


class RunRecord:
    """Reads one step at a time, with all its ranks joined. Raises `DumpError` for damage."""

    def __init__(self, address: Address) -> None:
        self.folder = locate(address)
        self.label = hide_credentials(str(self.folder))
        self.rename: Callable[[str], str] | None = None
        with reading(self.label):
            found = _ranks_in(self.folder)
            if not found:
                verdict = "no such folder" if self.folder.kind() is None else "holds no run record"
                raise DumpError(f"{self.label}: {verdict}")
            count = max(ranks for _, ranks in found)
            if (lacking := next(r for r in itertools.count() if (r, count) not in found)) < count:
                raise DumpError(f"{self.label}: lacks the record of rank {lacking} of {count}")
            self._ranks = [found[rank, count] for rank in range(count)]
            self._length = min(map(self._whole_steps, self._ranks))
        if not self._length:
            raise DumpError(f"{self.label}: holds no whole step")

    def _whole_steps(self, rank: Location) -> int:
        names = (_STEP.fullmatch(child.name) for child in rank.children())
        last = max((int(found[1]) for found in names if found), default=-1)
        if last < 0:
            return 0
        # A kill may have cut the last file short. An archive ends with a record of 22 bytes.
        data = rank.fs.cat_file((rank / f"{last:06}.zip").path)
        return last + (data[-22:-18] == b"PK\5\6")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Step:
        name, steps = f"{range(self._length)[index]:06}.zip", []
        for rank in self._ranks:
            file = rank / name
            with reading(where := hide_credentials(str(file)), "is damaged"):
                steps.append(from_bytes(file.fs.cat_file(file.path), where))
        step = steps[0] if len(steps) == 1 else _joined(steps)
        return _renamed(step, self.rename) if self.rename else step


def _joined(steps: list[Step]) -> Step:
    tables: dict[str, Table] = {}
    generators = dict(steps[0].generators)
    for rank, step in enumerate(steps):
        for key, own in step.tables.items():
            table = tables.setdefault(key, {})
            for name, sketch in own.items():
                first = table.setdefault(name, sketch)
                if first is not sketch and sketch.layout != WHOLE:
                    table[name] = first.joined(sketch)
                elif first.hash != sketch.hash:
                    table[f"{name}{OF_A_RANK}{rank}"] = sketch
        generators |= {f"{n}{OF_A_RANK}{rank}": g for n, g in step.generators.items() if rank}
    losses = [step.loss for step in steps if step.loss is not None]
    loss, eps = fmean(losses) if losses else None, max(step.eps for step in steps)
    return replace(steps[0], loss=loss, eps=eps, generators=generators, tables=tables)


def _renamed(step: Step, rename: Callable[[str], str]) -> Step:
    tables = {key: {rename(n): s for n, s in table.items()} for key, table in step.tables.items()}
    return replace(
        step,
        ties={rename(name): rename(first) for name, first in step.ties.items()},
        modes={rename(name): mode for name, mode in step.modes.items()},
        groups=[(settings, list(map(rename, names))) for settings, names in step.groups],
        counts={rename(name): count for name, count in step.counts.items()},
        tables=tables,
        replay=step.replay and _renamed(step.replay, rename),
    )
