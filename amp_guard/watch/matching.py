"""Which watches cover which names, and the notice for a watch that covers none."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import Watch

Mask = NDArray[np.bool_]

# The set of gradients can differ at every step, as in a mixture of experts.
_MAX_CACHED_LISTS = 4096


class Matcher:
    """Matches names against some watches of one target. Each name is matched once."""

    def __init__(self, target: str, watches: Sequence[Watch]) -> None:
        self.target, self.watches = target, watches
        self._by_name: dict[str, list[bool]] = {}
        self._by_list: dict[tuple[str, ...], Mask] = {}
        self._looked = np.zeros(len(watches), bool)
        self._overdue = self._looked.copy()
        self._settled = False

    def mask(self, names: tuple[str, ...], step: int) -> Mask:
        """`[watches, names]`: whether the watch is due at this step and matches the name."""
        due = np.array([watch.due(step) for watch in self.watches], bool)
        self._looked |= due
        return self.matches(names) & due[:, None]

    def matches(self, names: tuple[str, ...]) -> Mask:
        if names not in self._by_list:
            if len(self._by_list) >= _MAX_CACHED_LISTS:
                self._by_list.clear()
            found = np.array([self._match(name) for name in names], bool)
            self._by_list[names] = found.reshape(len(names), len(self.watches)).T
        return self._by_list[names]

    def _match(self, name: str) -> list[bool]:
        if name not in self._by_name:
            self._by_name[name] = [
                any(fnmatchcase(name, glob) for glob in watch.globs) for watch in self.watches
            ]
        return self._by_name[name]

    def warn_of_idle_watches(self) -> None:
        """Call before and after each update: a watch is idle once it has seen a step through."""
        if self._settled:
            return
        for index in np.flatnonzero(self._overdue).tolist():
            if not any(row[index] for row in self._by_name.values()):
                warn_once(self._idle_notice(self.watches[index]), key=repr(self.watches[index]))
        self._settled = bool(self._overdue.all())
        self._overdue = self._looked.copy()

    def _idle_notice(self, watch: Watch) -> str:
        names = list(self._by_name)
        head = f"match={watch.match!r} of the {watch.condition} watch matches nothing"
        if not names:
            return f"{head}: the run has shown no {watch.target}."
        close = difflib.get_close_matches(watch.globs[0], names, n=3, cutoff=0.3) or names[:3]
        like = ", ".join(map(repr, close))
        return f"{head} among the {watch.target}, which have names like {like}."


def hit_of(watch: Watch, name: str, step: int, **found: Any) -> Hit:
    """Return a record of the watch on one tensor. `found` has further fields of `Hit`."""
    found = {"parameter": None, "value": None, **found}
    return Hit(watch.condition, name, step, target=watch.target, action=watch.action, **found)
