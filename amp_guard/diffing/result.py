"""`amp_guard.diff`, and what it returns."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amp_guard.diffing.alignment import align
from amp_guard.diffing.causes import Gap
from amp_guard.diffing.folder import RunRecord
from amp_guard.diffing.rules import Comparison
from amp_guard.evidence.location import Address
from amp_guard.vocabulary.numbers import counted, figure, listed


@dataclass
class Diff:
    """Where two runs part. With `"rounding"`, the place is where their bits first do."""

    a: str
    b: str
    verdict: str = "identical"
    """`"identical"`, `"rounding"` or `"differs"`."""
    step: int | None = None
    """As `a` counts."""
    stage: str | None = None
    name: str | None = None
    distance: float | None = None
    allowed: float | None = None
    """These two are relative, and the first is an estimate. A setting has neither."""
    values: tuple[Any, ...] | None = None
    cause: str | None = None
    """The likely one, if the records show it."""
    replayed: bool = False
    """The difference was seen with both first steps run again in float32."""
    steps: int = 0
    """How many were compared."""
    starts: tuple[int, int] = (0, 0)
    """The first of them, as `a` and as `b` count."""
    hidden: dict[str, tuple[float, float]] = field(default_factory=dict)
    """How large a fault could pass in a stage: on the first step, and at worst."""
    not_compared: list[str] = field(default_factory=list)
    series: dict[str, list[Gap]] = field(default_factory=dict, repr=False)
    """For each stage and step, the gap that uses the largest share of its allowance."""

    @property
    def headline(self) -> str:
        if self.verdict == "identical":
            return f"identical: the runs have the same bits on {counted(self.steps, 'step')}"
        place = f"step {self.step:,}, {self.stage}, {self.name}"
        if self.verdict == "rounding":
            return f"rounding: nothing beyond rounding was seen. The bits first part at {place}"
        return f"differs: at {place}"

    def details(self) -> list[tuple[str, str]]:
        """Return the lines under the headline, each with its label."""
        lines = []
        if self.verdict == "differs":
            for label, value in zip("ab", self.values or (), strict=False):
                lines.append((label, f"{value:.9g}" if isinstance(value, float) else str(value)))
            if self.distance is not None and self.allowed is not None:
                is_floored = self.stage in ("gradients", "optimizer")
                of = " of at least a typical one's size" if is_floored else ""
                apart, allowed = _share(self.distance), _share(self.allowed)
                lines.append(("apart", f"about {apart}{of}; rounding explains {allowed}"))
            lines += [("seen in", "the first step, run again in float32")] if self.replayed else []
            lines += [("likely", self.cause)] if self.cause else []
        first, second = self.starts
        span = f"{counted(self.steps, 'step')}, from step {first:,} of a and step {second:,} of b"
        lines.append(("compared", span))
        lines += [("not seen", listed(self.not_compared))] if self.not_compared else []
        if self.verdict == "rounding":
            for stage, (least, most) in self.hidden.items():
                said = f"{_share(least)} in {stage} on the first step, and {_share(most)} at worst"
                lines.append(("could hide", said))
            lines.append(("sharper", _SHARPER))
        return lines

    def __str__(self) -> str:
        lines = [self.headline, "", *(f"  {label:<11}{text}" for label, text in self.details())]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "series"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that plots each stage's distance, and works offline."""
        from amp_guard.diffing.page import render

        shared = range(self.starts[0], self.starts[0] + self.steps)
        page = render(self, self.series, shared, self.step)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    def place(self, verdict: str, gap: Gap) -> None:
        self.verdict, self.step, self.stage, self.name = verdict, gap.step, gap.stage, gap.name
        self.replayed = gap.replayed
        is_measured = math.isfinite(gap.distance) and 0 < gap.allowed < math.inf
        self.distance, self.allowed = (gap.distance, gap.allowed) if is_measured else (None, None)
        self.values, self.cause = (gap.values, gap.cause) if gap.differs else (None, None)


_SHARPER = (
    "the first step is the sharpest, and more so in one process: start both runs from one "
    "checkpoint at the step in doubt"
)


def _share(value: float) -> str:
    return f"{figure(100 * value)}%" if value >= 1e-3 else f"{value:.1e}"


def diff(a: Address, b: Address) -> Diff:
    """Compare the records that two runs wrote under the option `record`.

    Raises a `ValueError` that names the cause if one is damaged, or if they share no step.
    """
    first, second = RunRecord(a), RunRecord(b)
    starts = align(first, second)
    found, comparison = Diff(first.label, second.label), Comparison()
    found.steps = min(len(first) - starts[0], len(second) - starts[1])
    for index in range(found.steps):
        mine, other = first[starts[0] + index], second[starts[1] + index]
        gaps = comparison.step(mine, other)
        if not index:
            found.starts = mine.number, other.number
        if found.verdict != "differs" and (gap := next((g for g in gaps if g.differs), None)):
            found.place("differs", gap)
        elif found.verdict == "identical" and gaps:
            found.place("rounding", gaps[0])
        sharpest = (not index and comparison.replayed) or comparison
        for stage, limit in comparison.limits.items():
            least, most = found.hidden.get(stage, (sharpest.limits.get(stage, limit), 0.0))
            found.hidden[stage] = least, max(most, limit)
        worst = sorted(gaps, key=lambda gap: gap.share)
        for stage, gap in {gap.stage: gap for gap in worst}.items():
            found.series.setdefault(stage, []).append(gap)
    found.not_compared = list(comparison.unseen)
    return found
