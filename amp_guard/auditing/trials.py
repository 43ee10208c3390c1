"""Tries one set of float32 modules: finds the loss scale that suits it, and judges the run."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from amp_guard.auditing.compare import PrecisionComparison, compare, narrow_modules
from amp_guard.auditing.faults import FaultFinder, PrecisionFault, unharmed
from amp_guard.auditing.records import UNBOUNDED_SCALE
from amp_guard.auditing.reference import Reference
from amp_guard.auditing.subject import Subject

_USUAL_SCALE = 2.0**16  # where GradScaler starts
_LARGEST_POWER = round(math.log2(UNBOUNDED_SCALE))
_ROOM = 8  # for gradients to grow, or to shrink, as training goes on
_TOLERATED = 0.005  # the relative error that underflow may add
_SCALES_TRIED = 6


@dataclass
class PrecisionTrial:
    keep: frozenset[str]
    runs: list[PrecisionComparison]
    """One for each batch, up to the first whose loss is not finite."""
    faults: list[PrecisionFault]
    scale: float
    scale_range: tuple[float, float] | None = None


class Trials:
    """No scale below 1 is tried: a run that needs one has a fault, which float32 should cure."""

    def __init__(self, subject: Subject, reference: Reference, margin: float) -> None:
        self.subject, self.reference = subject, reference
        self.judge = FaultFinder(reference, subject.format, margin)
        self.count = 0
        self._done: dict[frozenset[str], PrecisionTrial] = {}

    def __getitem__(self, keep: Collection[str]) -> PrecisionTrial:
        keep = frozenset(keep)
        if keep not in self._done:
            self._done[keep] = self._try(keep)
        return self._done[keep]

    def run(
        self, keep: Collection[str], scale: float, roof: float | None = None
    ) -> list[PrecisionComparison]:
        self.count += 1
        runs = []
        for batch, exact in enumerate(self.reference.passes):
            low = self.subject.run_autocast(batch, keep, scale, roof)
            runs.append(compare(self.subject, exact, low))
            if roof is None and (low.loss is None or not math.isfinite(low.loss)):
                break
        return runs

    def _try(self, keep: frozenset[str]) -> PrecisionTrial:
        reference, limit = self.reference, self.subject.format.max
        names = {n for n in reference.calls if n not in keep and not reference.inside(n, keep)}
        peaks = [tally.peak for name in names for tally in reference.gradients_of(name)]
        wanted = self._choose(self._lowest(names), _power_below(limit, max(peaks, default=0.0)))
        # The float32 run shows gradients only at the borders, so that was a guess.
        ceiling, tried = math.inf, set()
        fitting: PrecisionTrial | None = None
        for _ in range(_SCALES_TRIED):
            scale = wanted
            tried.add(scale)
            runs = self.run(keep, scale)
            if faults := self._evident(runs, keep):
                return PrecisionTrial(keep, runs, faults, scale)
            faults = [fault for run in runs for fault in self.judge.all(run, keep, scale)]
            overflowed = any(run.gradient_error == math.inf for run in runs)
            if overflowed or any(fault.kind == "gradient_overflow" for fault in faults):
                if scale == 1:
                    break
                ceiling = scale / 2
                wanted = min(ceiling, math.sqrt(scale * fitting.scale)) if fitting else 1.0
                wanted = _power_below(wanted, 1.0)
                if wanted in tried:
                    break
                continue
            peak = max(run.gradient_peak for run in runs) / scale
            low = self._lowest(narrow_modules(runs))
            high = max(scale, min(ceiling, _power_below(limit, peak)))
            fitting = PrecisionTrial(keep, runs, faults, scale, (min(low, scale), high))
            wanted = self._choose(low, high)
            # A scale that is near enough saves a run. One of 1 would read as "no scaler".
            if wanted in tried or max(low, wanted / _ROOM**2, 2) <= scale <= high / 2:
                break
        if fitting and fitting.scale_range:
            low, high = fitting.scale_range
            fitting.scale_range = (low, max(fitting.scale, min(high, ceiling)))
        return fitting or PrecisionTrial(keep, runs, faults, scale)

    def _evident(
        self, runs: list[PrecisionComparison], keep: frozenset[str]
    ) -> list[PrecisionFault]:
        """Where a large value has done no harm yet, make it overflow and see whether it would."""
        judge = self.judge
        faults = [fault for run in runs for fault in judge.forward(run, keep)]
        large = {fault.call.name for fault in faults if fault.call and fault.peak}
        if large.isdisjoint(fine := unharmed(runs)):
            return faults
        squeezed = self.run(keep, 1.0, judge.roof)
        overflowed = {
            s.owner.name for run in squeezed for s in run.stretches if s.owner and s.overflowed
        }
        judge.absorbing |= overflowed & fine & unharmed(squeezed)
        return [fault for run in runs for fault in judge.forward(run, keep)]

    def _lowest(self, names: Collection[str]) -> float:
        """The smallest scale at which underflow costs these modules' gradients next to nothing."""
        power = 0
        for name in names:
            while power < _LARGEST_POWER and self.judge.underflow([name], 2.0**power) > _TOLERATED:
                power += 1
        return 2.0**power

    def _choose(self, low: float, high: float) -> float:
        if self.subject.dtype == torch.bfloat16 and low == 1:
            return 1.0
        comfortable = min(high / _ROOM, max(_USUAL_SCALE, low * _ROOM))
        return max(comfortable, min(low, high / 2), 1.0)


def _power_below(limit: float, peak: float) -> float:
    """The largest power of two by which `peak` can be multiplied and stay below `limit`."""
    power = math.floor(math.log2(limit / peak)) if peak else _LARGEST_POWER
    return 2.0 ** min(power, _LARGEST_POWER)
