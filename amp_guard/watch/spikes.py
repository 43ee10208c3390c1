"""A value that stands far above its recent history."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from amp_guard.vocabulary.watchpoints import Watch


class Spikes:
    """The histories of one `spike` watch: one for each set of tensors that is stepped together."""

    def __init__(self, watch: Watch) -> None:
        self._settings = watch.parameters
        self._series: list[tuple[set[str], deque[float]]] = []

    def exceeded(self, names: Sequence[str], value: float) -> float | None:
        """Record a finite value, and return the limit if it is over it."""
        history = self._history(names)
        limit = self._limit(history)
        # Kept whole, a spike would hide the next one. Left out, a lasting rise would hit for ever.
        history.append(min(value, limit))
        return limit if value > limit else None

    def _history(self, names: Sequence[str]) -> deque[float]:
        # Optimizers share no parameter, while the gradients of one may come and go.
        for members, history in self._series:
            if not members.isdisjoint(names):
                members.update(names)
                return history
        self._series.append((set(names), deque(maxlen=int(self._settings["window"]))))
        return self._series[-1][1]

    def _limit(self, history: deque[float]) -> float:
        if len(history) < self._settings["warmup"] or not any(history):
            return math.inf
        median, mean = statistics.median(history), sum(history) / len(history)
        deviation = math.hypot(*(x - mean for x in history)) / math.sqrt(len(history) - 1)
        # The factor keeps a very smooth series quiet, and sigma a very noisy one.
        return max(
            median + (self._settings["factor"] - 1) * abs(median),
            mean + self._settings["sigma"] * deviation,
        )
