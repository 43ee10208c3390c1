"""The float32 run, which every other run is measured against."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from amp_guard.auditing import sampling
from amp_guard.auditing.formats import EXPONENTS, FORMATS, MASK, Histogram
from amp_guard.auditing.recorder import Measured, ModuleCall, Pass, Snapshot
from amp_guard.auditing.records import Fit, Spread
from amp_guard.auditing.subject import Subject
from amp_guard.measure import EXPONENT_BINS, EXPONENT_ZEROS

# A gradient this far below the model's largest is left over from saturation, and trains nothing.
_NEGLIGIBLE = 2.0**-50


@dataclass
class Tally:
    """The magnitudes of several tensors together."""

    histogram: Histogram = field(default_factory=lambda: np.zeros(EXPONENT_BINS))
    zeros: int = 0
    peak: float = 0.0

    def add(self, measured: Measured, *, masks: bool = False) -> None:
        row, stats = measured.exponents, measured.stats
        histogram, peak = row[:EXPONENT_BINS].copy(), stats.peak or 0.0
        if masks and (stats.min or 0.0) <= MASK and (stats.max or 0.0) < -MASK / 2:
            histogram[math.floor(math.log2(-MASK)) <= EXPONENTS] = 0
            top = EXPONENTS[histogram > 0]
            peak = max(stats.max or 0.0, 2.0 ** int(top[-1]) if len(top) else 0.0)
        self.histogram += histogram
        self.zeros += int(row[EXPONENT_ZEROS])
        self.peak = max(self.peak, peak)

    def spread(self) -> Spread:
        fits = {
            name: Fit(each.max / self.peak if self.peak else None, *each.shares(self.histogram))
            for name, each in FORMATS.items()
        }
        counts = [int(count) for count in np.trim_zeros(self.histogram)]
        first = int(EXPONENTS[self.histogram > 0][0]) if counts else 0
        return Spread(self.peak, self.zeros, first, counts, fits)


class Reference:
    def __init__(self, subject: Subject, passes: list[Pass]) -> None:
        self.passes = passes
        self.activations: dict[str, Tally] = defaultdict(Tally)
        self.gradients: dict[str, Tally] = defaultdict(Tally)
        self.weight_gradients: dict[str, Tally] = defaultdict(Tally)
        self.calls: dict[str, list[ModuleCall]] = defaultdict(list)
        """By module, in the order in which the modules finish."""
        for record in passes:
            for border in record.borders:
                if border.leaving and border.call is not None:
                    self.calls[border.call.name].append(border.call)
                    for snapshot in border.tensors:
                        self.activations[border.call.name].add(snapshot, masks=True)
            for name, gradient in record.gradients:
                self.gradients[name].add(gradient)
            for name, module in subject.modules.items():
                for weight in module.parameters(recurse=False):
                    if weight in record.weight_gradients:
                        self.weight_gradients[name].add(record.weight_gradients[weight])
        tallies = [*self.gradients.values(), *self.weight_gradients.values()]
        self._negligible = _NEGLIGIBLE * max((tally.peak for tally in tallies), default=0.0)

    @property
    def loss(self) -> float:
        return sum(record.loss or 0.0 for record in self.passes) / len(self.passes)

    @property
    def finite(self) -> bool:
        sketches = (sketch for record in self.passes for sketch in record.sketches.values())
        return math.isfinite(self.loss) and all(np.isfinite(sketch).all() for sketch in sketches)

    def drop_unrepeatable(self, again: Pass, limit: float) -> None:
        """Stop measuring errors of the tensors that a second run of the first batch has changed."""
        first, changed = _snapshots(self.passes[0]), set()
        for key, snapshot in _snapshots(again).items():
            if key in first and first[key].shape == snapshot.shape:
                values = sampling.without_masks(snapshot.sample, first[key].sample)
                if (sampling.relative_error(*values) or 0.0) > limit:
                    changed.add(key)
        for record in self.passes:
            for key, snapshot in _snapshots(record).items():
                if key in changed:
                    snapshot.sample = np.full_like(snapshot.sample, math.nan)

    def gradients_of(self, name: str) -> list[Tally]:
        """Those of a module's outputs and of its weights, where they are large enough to matter."""
        tallies = (self.gradients.get(name), self.weight_gradients.get(name))
        return [tally for tally in tallies if tally and tally.peak > self._negligible]

    def trains(self, name: str) -> bool:
        tally = self.weight_gradients.get(name)
        return tally is not None and tally.peak > self._negligible

    def callees(self, name: str) -> list[str]:
        """The modules that `name` calls. The model also stands for what the loss function calls."""
        return [
            callee
            for callee, calls in self.calls.items()
            if callee != name and any((c.caller.name if c.caller else "") == name for c in calls)
        ]

    def inside(self, name: str, keep: Collection[str]) -> bool:
        """Whether every call of `name` runs inside another of the modules in `keep`."""
        calls = self.calls.get(name)
        return bool(calls) and all(is_kept(call.caller, keep) for call in calls or ())


def _snapshots(record: Pass) -> dict[tuple[ModuleCall | None, bool, int], Snapshot]:
    return {
        (border.call, border.leaving, number): snapshot
        for border in record.borders
        for number, snapshot in enumerate(border.tensors)
    }


def is_kept(call: ModuleCall | None, keep: Collection[str]) -> bool:
    return call is not None and any(outer.name in keep for outer in call.chain())
