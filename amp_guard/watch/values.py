"""The watches on one target's values: everything but the change conditions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from amp_guard.measure import IN_RANGE, Scan, scan_stats
from amp_guard.measure.summary import norms_of_rows
from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch.matching import Mask, Matcher, hit_of
from amp_guard.watch.ranges import scan_unscaled_range
from amp_guard.watch.samples import Sample
from amp_guard.watch.spikes import Spikes
from amp_guard.watch.statistics import LimitTable
from amp_guard_kernels.rows import MAX, MEAN, PEAK, Rows


class _Observation(NamedTuple):
    stats: Sample
    mask: Mask
    scale: Sample | None
    ranges: list[tuple[int, list[int], Sample]]
    """A watch, places in `stats`, and the counts for those."""


class ValueWatches(Matcher):
    """Owns the scans that wait for their verdict, and what `spike` and `init` remember."""

    def __init__(self, target: str, watches: Sequence[Watch]) -> None:
        super().__init__(target, watches)
        self._table = LimitTable(watches)
        self._spikes = {i: Spikes(w) for i, w in enumerate(watches) if w.condition == "spike"}
        self._initialised = {i: set[str]() for i, w in enumerate(watches) if w.condition == "init"}
        self.waiting: dict[int, list[_Observation]] = defaultdict(list)
        """By step."""

    def observe(
        self,
        step: int,
        names: tuple[str, ...],
        tensors: Sequence[Tensor],
        stats: Scan | None,
        scale: Tensor | None,
    ) -> None:
        mask = self.mask(names, step)
        for index, seen in self._initialised.items():
            mask[index] &= np.array([name not in seen for name in names], bool)
        watched = np.flatnonzero(mask.any(0)).tolist()
        if not watched:
            return
        if stats is None:
            names, tensors = tuple(names[i] for i in watched), [tensors[i] for i in watched]
            stats, mask, watched = scan_stats(tensors), mask[:, watched], list(range(len(watched)))
        sample = Sample((self.target, step), names, stats)
        sample.find_shards(tensors, watched)
        scale_sample = None if scale is None else Sample("scale", (), scan_stats([scale]))
        observation = _Observation(sample, mask, scale_sample, [])
        for index in self._table.ranged_watches:
            self._count_in_range(index, observation, tensors, scale)
        self.waiting[step].append(observation)

    def _count_in_range(
        self, index: int, observation: _Observation, tensors: Sequence[Tensor], scale: Tensor | None
    ) -> None:
        stats, settings = observation.stats, self.watches[index].parameters
        if not (places := np.flatnonzero(observation.mask[index]).tolist()):
            return
        chosen = [tensors[place] for place in places]
        low, high = settings["range_start_inclusive"], settings["range_end_inclusive"]
        known = None if observation.scale is None else observation.scale.scan
        for part, scan in scan_unscaled_range(chosen, low, high, scale, known):
            counts = Sample((stats.label, index), [stats.names[at] for at in places[part]], scan)
            counts.find_shards(chosen[part])
            observation.ranges.append((index, places[part], counts))

    def samples(self) -> Iterator[Sample]:
        for observation in itertools.chain(*self.waiting.values()):
            yield from filter(None, (observation.stats, observation.scale))
            yield from (counts for _, _, counts in observation.ranges)

    def judge(self, overflowed: bool) -> Iterator[Hit]:
        for step, observations in self.waiting.items():
            yield from self._judge_step(step, observations, overflowed and self.target == "grads")

    def _judge_step(
        self, step: int, observations: list[_Observation], overflowed: bool
    ) -> Iterator[Hit]:
        names = [name for each in observations for name in each.stats.names]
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
            if self._spikes and not overflowed:
                yield from self._judge_spikes(step, each, float(scales[start]))
            start = stop
        for index, seen in self._initialised.items():
            seen.update(itertools.compress(names, mask[index]))
        yield from self._table.judge(step, names, rows, scales, in_range, mask, obstacles)

    def _judge_spikes(self, step: int, each: _Observation, scale: float) -> Iterator[Hit]:
        for index, spikes in self._spikes.items():
            if not (places := np.flatnonzero(each.mask[index]).tolist()):
                continue
            rows, obstacles = each.stats.rows[places], each.stats.obstacles
            names, is_loss = [each.stats.names[place] for place in places], self.target == "loss"
            subject = self.watches[index], names[0] if is_loss else "grad_norm", step
            reason = next((obstacles[place] for place in places if place in obstacles), None)
            if reason or not (np.isfinite(rows[:, PEAK]).all() and scale > 0):
                yield hit_of(*subject, not_evaluated=reason or "it is not finite")
                continue
            total = rows[:, MEAN].sum() if is_loss else math.hypot(*norms_of_rows(rows))
            if (limit := spikes.exceeded(names, value := float(total) / scale)) is not None:
                yield hit_of(*subject, parameter="factor", value=value, limit=limit)
