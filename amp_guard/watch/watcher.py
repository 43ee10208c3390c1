"""A run's watchpoints: scans when tensors are shown, verdicts when the numbers are back."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from amp_guard.measure import Scan, read_back
from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import CHANGE_CONDITIONS, TARGETS, Watch
from amp_guard.watch.changes import ChangeWatches
from amp_guard.watch.samples import Gather, merge_shards
from amp_guard.watch.values import ValueWatches


class Watcher:
    """Only `evaluate` looks at numbers, so nothing else waits for a device.

    No observed tensor is kept. Between `before_update` and `after_update` it holds a copy of each
    parameter that a change condition watches.
    """

    def __init__(self, watches: Iterable[Watch]) -> None:
        self._watches = list(dict.fromkeys(watches))
        changes = [watch for watch in self._watches if watch.condition in CHANGE_CONDITIONS]
        self._values: dict[str, ValueWatches] = {}
        for target in TARGETS:
            if group := [w for w in self._watches if w.target == target and w not in changes]:
                self._values[target] = ValueWatches(target, group)
        self._changes = ChangeWatches(changes) if changes else None
        self._parts: list[ValueWatches | ChangeWatches] = list(self._values.values())
        if self._changes:
            self._parts.append(self._changes)

    def wants(self, target: str, step: int) -> bool:
        """Whether any watch on `target` is due at this step."""
        return any(watch.due(step) for watch in self._watches if watch.target == target)

    def expect(self, target: str, names: Iterable[str]) -> None:
        """Announce names that may be observed only later, so that a watch on them is not idle."""
        names = tuple(names)
        for part in self._parts:
            if part.target == target:
                part.matches(names)

    def observe(
        self,
        target: str,
        step: int,
        names: Sequence[str],
        tensors: Sequence[Tensor],
        stats: Scan | None = None,
        scale: Tensor | None = None,
    ) -> None:
        """`stats` is a statistics scan of exactly `tensors`; they are multiplied by `scale`."""
        if target in self._values:
            self._values[target].observe(step, tuple(names), tensors, stats, scale)

    def before_update(self, step: int, names: Sequence[str], params: Sequence[Tensor]) -> None:
        if self._changes:
            self._changes.before_update(step, tuple(names), params)

    def after_update(self, step: int, names: Sequence[str], params: Sequence[Tensor]) -> None:
        if self._changes:
            self._changes.after_update(step, tuple(names), params)

    def discard_update(self) -> None:
        """In place of `after_update`, when the step was skipped."""
        if self._changes:
            self._changes.discard_update()

    def pending(self) -> list[Scan]:
        """The scans that `evaluate` will read."""
        return [sample.scan for part in self._parts for sample in part.samples()]

    def evaluate(self, *, overflowed: bool = False, gather: Gather | None = None) -> list[Hit]:
        """Judge, and forget, all that was observed since the last call.

        `overflowed` says that a scaler is skipping this step, so that non-finite gradients are
        routine. `gather` is a collective that returns every rank's argument.
        """
        samples = [sample for part in self._parts for sample in part.samples()]
        try:
            if not all(sample.scan.ready for sample in samples):
                read_back([sample.scan for sample in samples])
            if gather is not None:
                merge_shards(samples, gather)
            hits = [hit for part in self._parts for hit in part.judge(overflowed)]
        finally:
            for part in self._parts:
                part.waiting.clear()
        for part in self._parts:
            part.warn_of_idle_watches()
        # A module that runs many times in a step hits once, with its first hit.
        first: dict[Hit, Hit] = {}
        for hit in hits:
            first.setdefault(replace(hit, value=None), hit)
        return sorted(first.values(), key=lambda hit: hit.step)
