"""Finds a small set of modules to keep in float32: grow it until it cures, then pare it down."""

from __future__ import annotations

from amp_guard.auditing.faults import PrecisionFault
from amp_guard.auditing.trials import PrecisionTrial, Trials

Names = frozenset[str]

_PARING_RUNS = 64


class Search:
    def __init__(self, trials: Trials) -> None:
        self.faults: list[PrecisionFault] = []
        """Those met on the way, the earliest first."""
        self.cut_short = False
        self._trials = trials
        self._reference = trials.reference
        self._weights = trials.subject.weight_count
        self._certain: set[str] = set()
        self._indivisible: set[type] = set()
        self._last_run = 0

    def run(self) -> PrecisionTrial:
        """The trial of the set that was found. If it has faults, no set cures them."""
        keep: Names = frozenset()
        while faults := self._trials[keep].faults:
            self.faults += faults
            grown = keep.union(*(self._suspects(fault, keep) for fault in faults))
            if grown == keep:
                return self._trials[keep]
            keep = grown
        self._last_run = self._trials.count + _PARING_RUNS
        keep = self._drop(keep, list(keep))
        for name in self._heaviest_first(list(keep)):
            if not self._reference.inside(name, keep):
                keep = self._divide(keep, name, {name})
        return self._trials[keep]

    def _suspects(self, fault: PrecisionFault, keep: Names) -> list[str]:
        """The module to blame. If that is kept already, the harm came in with its inputs."""
        call = fault.call
        kept = [outer for outer in call.chain() if outer.name in keep] if call else []
        if kept:
            call = kept[-1].caller
        if call is None:
            return ["", *self._reference.callees("")]
        if fault.peak is not None and not kept:
            self._certain.add(call.name)
        return [call.name]

    def _cures(self, keep: Names) -> bool:
        if self._trials.count >= self._last_run:
            self.cut_short = True
            return False
        return not self._trials[keep].faults

    def _heaviest_first(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: (-self._weights([name]), name))

    def _drop(self, keep: Names, names: list[str]) -> Names:
        """Leave out as many of `names` as will go, halving the list where they will not all go."""
        names = self._heaviest_first([name for name in names if name not in self._certain])
        if not names or self._cures(keep.difference(names)):
            return keep.difference(names)
        if len(names) == 1:
            return keep
        middle = len(names) // 2
        return self._drop(self._drop(keep, names[:middle]), names[middle:])

    def _divide(self, keep: Names, name: str, above: set[str]) -> Names:
        """Put some of the modules that `name` calls in its place, if those are enough."""
        parts = [part for part in self._reference.callees(name) if part not in above]
        kind = type(self._trials.subject.modules[name])
        certain = name in self._certain
        if not parts or (certain and (kind in self._indivisible or not self._weights([name]))):
            return keep
        divided = keep - {name} | set(parts)
        if self._cures(divided):
            divided = self._drop(divided, parts)
            for part in self._heaviest_first([part for part in parts if part in divided]):
                divided = self._divide(divided, part, above | {part})
            if not certain or self._weights(divided) < self._weights(keep):
                return divided
        if certain:
            # The model's other layers of this class would cost as many runs, to the same end.
            self._indivisible.add(kind)
        return keep
