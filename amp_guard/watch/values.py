"""The watches on one target's values: everything but the change conditions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from amp_guard.measure import IN_RANGE, Scan, scan_stats
from amp_guard.measure.summary import norms_of_rows
from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch.matching import Mask, Matcher
from amp_guard.watch.ranges import scan_unscaled_range
from amp_guard.watch.samples import Sample, sample_of
from amp_guard.watch.spikes import Spikes
from amp_guard.watch.statistics import LimitTable, Verdict, counts_in_range
from amp_guard.watch.wording import hit_of
from amp_guard_kernels.rows import MAX, MEAN, PEAK, Rows


@dataclass(slots=True)
class _Observation:
    stats: Sample
    mask: Mask
    scale: Scan | None
    ranges: list[tuple[int, list[int], Sample]] = field(default_factory=list)
    """A watch, places in `stats`, and the counts for those."""


class ValueWatches:
    def __init__(self, target: str, watches: Sequence[Watch]) -> None:
        self.matcher = Matcher(watches)
        self._target = target
        self._watches = watches
        self._table = LimitTable(watches)
        self._ranged = [i for i, watch in enumerate(watches) if counts_in_range(watch)]
        self._spikes = {i: Spikes(w) for i, w in enumerate(watches) if w.condition == "spike"}
        self._initialised: dict[int, set[str]] = {
            i: set() for i, watch in enumerate(watches) if watch.condition == "init"
        }
        self._by_step: dict[int, list[_Observation]] = defaultdict(list)

    def observe(
        self,
        step: int,
        names: tuple[str, ...],
        tensors: Sequence[Tensor],
        stats: Scan | None,
        scale: Tensor | None,
    ) -> None:
        mask = self.matcher.mask(names, step)
        for index, seen in self._initialised.items():
            mask[index] &= np.array([name not in seen for name in names], bool)
        watched = np.flatnonzero(mask.any(0)).tolist()
        if not watched:
            return
        if stats is None:
            names, tensors = tuple(names[i] for i in watched), [tensors[i] for i in watched]
            stats, mask, watched = scan_stats(tensors), mask[:, watched], list(range(len(watched)))
        sample = sample_of((self._target, step), names, tensors, stats, watched)
        observation = _Observation(sample, mask, None if scale is None else scan_stats([scale]))
        for index in self._ranged:
            self._count_in_range(index, observation, tensors, scale)
        self._by_step[step].append(observation)

    def _count_in_range(
        self, index: int, observation: _Observation, tensors: Sequence[Tensor], scale: Tensor | None
    ) -> None:
        stats, settings = observation.stats, self._watches[index].parameters
        places = np.flatnonzero(observation.mask[index]).tolist()
        if not places:
            return
        chosen = [tensors[place] for place in places]
        low, high = settings["range_start_inclusive"], settings["range_end_inclusive"]
        for part, scan in scan_unscaled_range(chosen, low, high, scale, observation.scale):
            names = [stats.names[place] for place in places[part]]
            counts = sample_of((stats.label, index), names, chosen[part], scan)
            observation.ranges.append((index, places[part], counts))

    def samples(self) -> Iterator[Sample]:
        for observations in self._by_step.values():
            for observation in observations:
                yield observation.stats
                yield from (counts for _, _, counts in observation.ranges)

    def scans(self) -> Iterator[Scan]:
        yield from (sample.scan for sample in self.samples())
        for observations in self._by_step.values():
            yield from (each.scale for each in observations if each.scale is not None)

    def forget(self) -> None:
        self._by_step.clear()

    def judge(self, overflowed: bool) -> Iterator[Hit]:
        for step, observations in self._by_step.items():
            names = [name for each in observations for name in each.stats.names]
            for verdict in self._judge_step(observations, overflowed and self._target == "grads"):
                watch = self._watches[verdict.watch]
                total = watch.condition == "spike" and self._target == "grads"
                yield hit_of(watch, "grad_norm" if total else names[verdict.tensor], step, verdict)

    def _judge_step(self, observations: list[_Observation], overflowed: bool) -> Iterator[Verdict]:
        rows = np.concatenate([each.stats.rows for each in observations])
        mask = np.concatenate([each.mask for each in observations], axis=1)
        if overflowed:
            mask &= np.isfinite(rows[:, PEAK])
        scales = np.ones(len(rows))
        in_range: dict[int, Rows] = defaultdict(lambda: np.zeros(len(rows)))
        obstacles: dict[int, str] = {}
        start = 0
        for each in observations:
            stop = start + len(each.stats.names)
            if each.scale is not None:
                scales[start:stop] = each.scale.rows[0, MAX]
            for index, places, counts in each.ranges:
                in_range[index][start:stop][places] = counts.rows[:, IN_RANGE]
            obstacles.update((start + i, why) for i, why in each.stats.obstacles.items())
            for index, seen in self._initialised.items():
                seen.update(itertools.compress(each.stats.names, mask[index, start:stop]))
            if self._spikes and not overflowed:
                yield from self._judge_spikes(each, start, float(scales[start]))
            start = stop
        yield from self._table.judge(rows, scales, in_range, mask, obstacles)

    def _judge_spikes(self, each: _Observation, start: int, scale: float) -> Iterator[Verdict]:
        for index, spikes in self._spikes.items():
            places = np.flatnonzero(each.mask[index]).tolist()
            if not places:
                continue
            rows, obstacles = each.stats.rows[places], each.stats.obstacles
            reason = next((obstacles[place] for place in places if place in obstacles), None)
            if reason is None and not (np.isfinite(rows[:, PEAK]).all() and scale > 0):
                reason = "it is not finite"
            if reason is not None:
                yield Verdict(index, start + places[0], reason=reason)
                continue
            loss = self._target == "loss"
            value = float(rows[:, MEAN].sum() if loss else math.hypot(*norms_of_rows(rows))) / scale
            limit = spikes.exceeded([each.stats.names[place] for place in places], value)
            if limit is not None:
                yield Verdict(index, start + places[0], "factor", value, limit)
