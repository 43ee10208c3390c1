"""The watches that compare a parameter before and after its update."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.hooks.tensor_parts import Unreadable, aligned_parts_of
from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch.matching import Mask, Matcher, hit_of
from amp_guard.watch.samples import Sample

_Tolerance = tuple[float, ...]
"""`rtol`, `atol` and `equal_nan`."""


class ChangeWatches(Matcher):
    """Owns the copies from before an update, and the comparisons that wait for their verdict."""

    def __init__(self, watches: Sequence[Watch]) -> None:
        super().__init__("params", watches)
        self._groups = _by_tolerance(watches)
        self._before: dict[str, tuple[torch.Size, Tensor]] = {}
        self.waiting: list[tuple[int, Sample, list[int], Mask]] = []
        """Each comparison's step and scan, the watches that it serves, and what those match."""

    def before_update(self, step: int, names: tuple[str, ...], params: Sequence[Tensor]) -> None:
        self._before = {}
        with measure.hidden():
            for index in np.flatnonzero(self.mask(names, step).any(0)).tolist():
                with contextlib.suppress(Unreadable):  # That is reported after the update.
                    self._before[names[index]] = params[index].shape, _values(params[index]).clone()

    def discard_update(self) -> None:
        self._before = {}

    def after_update(self, step: int, names: tuple[str, ...], params: Sequence[Tensor]) -> None:
        mask = self.mask(names, step)
        for tolerance, watches in self._groups.items():
            if places := np.flatnonzero(mask[watches].any(0)).tolist():
                chosen = [names[i] for i in places], [params[i] for i in places]
                sample = self._compare(step, tolerance, *chosen)
                self.waiting.append((step, sample, watches, mask[:, places]))
        self._before = {}

    def _compare(
        self, step: int, tolerance: _Tolerance, names: list[str], params: list[Tensor]
    ) -> Sample:
        with measure.hidden():
            nothing = torch.empty(0, device="cpu")
            pairs = list(map(self._pair, names, params))
        obstacles = {index: pair for index, pair in enumerate(pairs) if isinstance(pair, str)}
        current = [nothing if isinstance(pair, str) else pair[0] for pair in pairs]
        previous = [nothing if isinstance(pair, str) else pair[1] for pair in pairs]
        rtol, atol, equal_nan = tolerance
        scan = measure.scan_change(current, previous, rtol, atol, bool(equal_nan))
        sample = Sample(("change", step, tolerance), names, scan)
        sample.find_shards(params)
        sample.obstacles.update(obstacles)
        sample.sizes = [values.numel() for values in current]
        return sample

    def _pair(self, name: str, param: Tensor) -> tuple[Tensor, Tensor] | str:
        """Return its values now and before the update, or why those cannot be compared."""
        try:
            now = _values(param)
        except Unreadable as error:
            return f"cannot read {error}"
        if name not in self._before:
            return "there is no earlier value"
        shape, before = self._before[name]
        if shape != param.shape or before.shape != now.shape:
            return f"its shape changed from {list(shape)} to {list(param.shape)}"
        return now, before

    def samples(self) -> Iterator[Sample]:
        return (sample for _, sample, _, _ in self.waiting)

    def judge(self, overflowed: bool) -> Iterator[Hit]:
        for step, sample, watches, mask in self.waiting:
            rows = sample.rows.tolist()
            for index, place in np.argwhere(mask[watches]).tolist():
                watch = self.watches[watches[index]]
                if found := _verdict(watch, rows[place], sample.obstacles.get(place)):
                    yield hit_of(watch, sample.names[place], step, **found)


def _by_tolerance(watches: Sequence[Watch]) -> dict[_Tolerance, list[int]]:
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


def _verdict(watch: Watch, row: list[float], obstacle: str | None) -> dict[str, Any] | None:
    """Return the fields of the hit, or None for a pass."""
    if obstacle or not (numel := row[-1]):
        return {"not_evaluated": obstacle or "it is empty"}
    change, size = row[measure.SUM_ABS_CHANGE] / numel, row[measure.SUM_ABS_PREVIOUS] / numel
    exact = watch.condition == "not_changed"
    if exact and not row[measure.NUM_CHANGED]:
        return {"value": change}
    if not watch.parameters.get("equal_nan"):
        if row[measure.NON_FINITE_PREVIOUS]:
            return {"not_evaluated": "it held NaN or inf before the update"}
        if row[measure.NON_FINITE_CURRENT]:
            return {"not_evaluated": "it holds NaN or inf"}
    if exact:
        return None
    [(parameter, limit)] = watch.limits.items()
    size += watch.parameters["epsilon"]
    ratio = change / size if size else np.inf if change else 0.0
    hit = ratio > limit if parameter.endswith("_gt") else ratio < limit
    return {"parameter": parameter, "value": ratio, "limit": limit} if hit else None
