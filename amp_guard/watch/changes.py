"""The watches that compare a parameter before and after its update."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.hooks.tensor_parts import Unreadable, aligned_parts_of
from amp_guard.measure import Scan, hidden, scan_change
from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch.matching import Mask, Matcher
from amp_guard.watch.samples import Sample, sample_of
from amp_guard.watch.statistics import Verdict
from amp_guard.watch.wording import hit_of


@dataclass(slots=True)
class _Comparison:
    step: int
    sample: Sample
    watches: list[int]
    mask: Mask


class ChangeWatches:
    def __init__(self, watches: Sequence[Watch]) -> None:
        self.matcher = Matcher(watches)
        self._watches = watches
        self._groups = _by_tolerance(watches)
        self._before: dict[str, tuple[torch.Size, Tensor]] = {}
        self._comparisons: list[_Comparison] = []

    def before_update(self, step: int, names: tuple[str, ...], params: Sequence[Tensor]) -> None:
        self._before = {}
        with hidden():
            for index in np.flatnonzero(self.matcher.mask(names, step).any(0)).tolist():
                try:
                    copy = _values(params[index]).clone()
                except Unreadable:
                    continue  # reported after the update
                self._before[names[index]] = params[index].shape, copy

    def discard_update(self) -> None:
        self._before = {}

    def after_update(self, step: int, names: tuple[str, ...], params: Sequence[Tensor]) -> None:
        mask = self.matcher.mask(names, step)
        for tolerance, watches in self._groups.items():
            places = np.flatnonzero(mask[watches].any(0)).tolist()
            if places:
                chosen = [names[i] for i in places], [params[i] for i in places]
                sample = self._compare(step, tolerance, *chosen)
                self._comparisons.append(_Comparison(step, sample, watches, mask[:, places]))
        self._before = {}

    def _compare(
        self, step: int, tolerance: tuple[float, ...], names: list[str], params: list[Tensor]
    ) -> Sample:
        current, previous, obstacles = [], [], {}
        with hidden():
            nothing = torch.empty(0, device="cpu")
            for index, (name, param) in enumerate(zip(names, params, strict=True)):
                try:
                    now, before = self._pair(name, param)
                except _NoPair as error:
                    now, before, obstacles[index] = nothing, nothing, str(error)
                current.append(now)
                previous.append(before)
        rtol, atol, equal_nan = tolerance
        scan = scan_change(current, previous, rtol, atol, bool(equal_nan))
        sample = sample_of(("change", step, tolerance), names, params, scan)
        sample.obstacles.update(obstacles)
        sample.sizes = [values.numel() for values in current]
        return sample

    def _pair(self, name: str, param: Tensor) -> tuple[Tensor, Tensor]:
        try:
            now = _values(param)
        except Unreadable as error:
            raise _NoPair(f"cannot read {error}") from None
        if name not in self._before:
            raise _NoPair("there is no earlier value")
        shape, before = self._before[name]
        if shape != param.shape or before.shape != now.shape:
            raise _NoPair(f"its shape changed from {list(shape)} to {list(param.shape)}")
        return now, before

    def samples(self) -> Iterator[Sample]:
        return (comparison.sample for comparison in self._comparisons)

    def scans(self) -> Iterator[Scan]:
        return (sample.scan for sample in self.samples())

    def forget(self) -> None:
        self._comparisons.clear()

    def judge(self, overflowed: bool) -> Iterator[Hit]:
        for each in self._comparisons:
            rows = each.sample.rows.tolist()
            for index in each.watches:
                watch = self._watches[index]
                for place in np.flatnonzero(each.mask[index]).tolist():
                    if reason := each.sample.obstacles.get(place):
                        verdict: Verdict | None = Verdict(index, place, reason=reason)
                    else:
                        verdict = _verdict(watch, Verdict(index, place), rows[place])
                    if verdict is not None:
                        yield hit_of(watch, each.sample.names[place], each.step, verdict)


class _NoPair(Exception):
    """A parameter cannot be compared with its earlier self. The message says why."""


def _by_tolerance(watches: Sequence[Watch]) -> dict[tuple[float, ...], list[int]]:
    """The watches that one scan serves. A ratio needs no tolerance, so it joins any scan."""
    exact = {
        index: tuple(watch.parameters[key] for key in ("rtol", "atol", "equal_nan"))
        for index, watch in enumerate(watches)
        if watch.condition == "not_changed"
    }
    groups = defaultdict(list)
    for index in range(len(watches)):
        groups[exact.get(index) or next(iter(exact.values()), (0.0, 0.0, False))].append(index)
    return groups


def _values(param: Tensor) -> Tensor:
    """This rank's values as one ordinary tensor. Call under `hidden`."""
    parts = aligned_parts_of(param)
    return parts[0] if len(parts) == 1 else torch.cat([part.float().flatten() for part in parts])


def _verdict(watch: Watch, blank: Verdict, row: list[float]) -> Verdict | None:
    numel = row[-1]
    if not numel:
        return blank._replace(reason="it is empty")
    change, size = row[measure.SUM_ABS_CHANGE] / numel, row[measure.SUM_ABS_PREVIOUS] / numel
    exact = watch.condition == "not_changed"
    if exact and not row[measure.NUM_CHANGED]:
        return blank._replace(value=change)
    if not watch.parameters.get("equal_nan"):
        if row[measure.NON_FINITE_PREVIOUS]:
            return blank._replace(reason="it held NaN or inf before the update")
        if row[measure.NON_FINITE_CURRENT]:
            return blank._replace(reason="it holds NaN or inf")
    if exact:
        return None
    [(parameter, limit)] = watch.limits.items()
    size += watch.parameters["epsilon"]
    ratio = change / size if size else np.inf if change else 0.0
    hit = ratio > limit if parameter.endswith("_gt") else ratio < limit
    return blank._replace(parameter=parameter, value=ratio, limit=limit) if hit else None
