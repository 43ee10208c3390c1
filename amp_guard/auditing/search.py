"""Finds a small set of modules to keep in float32: grow it until it cures, then pare it down."""

from amp_guard.auditing.faults import PrecisionFault
from amp_guard.auditing.trials import PrecisionTrial, Trials
from amp_guard.experiments import Float32Search, Names

_PARING_RUNS = 64


class CureSearch:
    def __init__(self, trials: Trials) -> None:
        self.faults: list[PrecisionFault] = []
        """Those met on the way, the earliest first."""
        self.cut_short = False
        self._trials = trials
        self._reference = trials.reference
        self._certain: set[str] = set()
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
        subject, reference = self._trials.subject, self._reference
        search = Float32Search(
            self._cures,
            reference.callees,
            subject.weight_count,
            self._certain,
            lambda name: type(subject.modules[name]),
        )
        return self._trials[search.pare(keep, reference.inside)]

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
