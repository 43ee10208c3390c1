"""What is usual for one optimizer's steps, and how much of a rise in the loss counts as harm."""

import dataclasses
import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

from amp_guard.spikes.thresholds import THRESHOLDS


@dataclass
class Baseline:
    """The usual loss and gradient norm, as plain numbers that can go into a checkpoint."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    """Both hold the last window. The norms are unscaled, and from before clipping."""
    level: float | None = None
    """The lowest median of a window's losses, since a higher one was last accepted."""
    start: float | None = None
    """The highest such median, which in most runs is the first."""
    variance: float = 0.0
    """The loss's variance, from the differences between steps, so that a trend adds little."""
    norm: float = 0.0
    """The median of the last window."""
    highest_norm: float = 0.0

    @property
    def noise(self) -> float:
        return math.sqrt(self.variance)

    @property
    def progress(self) -> float:
        return 0.0 if self.start is None or self.level is None else self.start - self.level

    def usual(self) -> "Baseline":
        """Return itself, or in the first window an estimate whose limits fall with each step."""
        if self.level is not None or not self.losses:
            return self
        caution, level = THRESHOLDS.window / len(self.losses), median(self.losses)
        start = level + caution * max(map(abs, self.losses))
        norm, highest = median(self.norms), caution * max(self.norms)
        return dataclasses.replace(self, level=level, start=start, norm=norm, highest_norm=highest)

    def bar(self, share: float) -> float:
        """Return the rise of the loss that undoes this share of the progress.

        A ratio would not do: a loss that is near zero changes a thousandfold in good health.
        """
        noise = self.noise
        return max(
            share * max(self.progress, abs(self.level or 0.0), noise), THRESHOLDS.harm_noise * noise
        )

    def excess(self, loss: float) -> float:
        """Return how far the loss is above its level, or 0 if that is not suspect."""
        if self.level is None or loss <= self.level:
            return 0.0
        excess = loss - self.level
        limit = max(self.bar(THRESHOLDS.harmful), THRESHOLDS.suspect_noise * self.noise)
        return excess if excess > limit > 0 else 0.0

    def is_huge(self, norm: float) -> bool:
        """Return whether a gradient norm is suspect. One like the run's first never is."""
        recent = THRESHOLDS.norm_over_median * self.norm
        return norm > max(recent, THRESHOLDS.norm_over_highest * self.highest_norm) > 0

    def learn(self, loss: float, norm: float) -> None:
        losses, norms = self.losses, self.norms
        if losses:
            change = abs(loss - losses[-1])
            if self.level is not None:
                # One outlier must not hide the next.
                change = min(change, self.bar(THRESHOLDS.harmful) or change)
            weight = max(1 - THRESHOLDS.noise_decay, 1 / len(losses) if self.level is None else 0)
            self.variance += weight * (change * change / 2 - self.variance)
        losses.append(loss)
        norms.append(norm)
        if len(losses) < THRESHOLDS.window:
            return
        if self.level is None:
            # In the first window there was no bar to hold an outlier down.
            typical = median((b - a) ** 2 for a, b in pairwise(losses))
            self.variance = min(self.variance, THRESHOLDS.first_variance * typical or math.inf)
        del losses[: -THRESHOLDS.window], norms[: -THRESHOLDS.window]
        level, self.norm = median(losses), median(norms)
        self.level = level if self.level is None else min(self.level, level)
        self.start = level if self.start is None else max(self.start, level)
        self.highest_norm = max(self.highest_norm, self.norm)

    def accept(self, last: int) -> None:
        """Make the last losses the run's level, though it has been lower."""
        if self.level is not None and self.losses:
            self.level = max(self.level, level := median(self.losses[-last:]))
            if last < THRESHOLDS.window:
                self.losses = [level] * (len(self.losses) - last) + self.losses[-last:]

    def shift(self, rise: float) -> None:
        """Raise the level, for earlier weights whose losses are higher by this much."""
        if self.level is not None and math.isfinite(rise):
            self.level += rise
            self.losses = [self.level] * len(self.losses)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Baseline":
        made = cls(**{each.name: state[each.name] for each in dataclasses.fields(cls)})
        made.losses, made.norms = list(made.losses), list(made.norms)
        return made
