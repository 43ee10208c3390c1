"""The geometry of the charts of the steps before a failure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from amp_guard.evidence.page.axes import Limits, Tick, number, power_of_ten
from amp_guard.vocabulary.records import Incident, StepRecord

WIDTH, HEIGHT = 480, 150
LEFT, RIGHT, TOP, FLOOR = 58, 468, 28, 126
BAD_ROW = 11
"""Values that are not finite are marked at this height, above the plot."""
MOST_STEPS = 1_000

_TITLES = {
    "loss": "Loss",
    "loss_scale": "Loss scale",
    "grad_norm": "Gradient norm",
    "grad_peak": "Largest gradient",
    "output_peak": "Largest output",
    "module_peak": "Largest output of the blamed module",
}
_ACTIVATIONS = ("output_peak", "module_peak")
# Keeps the arithmetic of an axis finite for any value in a dump.
_FAR = 1e300
_NARROWEST = 0.04


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    kind: str
    """`value`, `skipped`, `nan` or `inf`."""
    title: str


@dataclass(frozen=True)
class Timeline:
    title: str
    last: Point
    points: list[Point]
    path: str
    steps: list[Tick]
    levels: list[Tick]
    logarithmic: bool
    limit: Tick | None
    failure: float
    """Where the incident's step is."""
    onset: Tick | None


def timelines(incident: Incident, limits: Limits) -> list[Timeline]:
    """Return a chart for each quantity that was measured, if there was more than one step."""
    records = sorted(incident.history, key=lambda record: record.step)[-MOST_STEPS:]
    if len({record.step for record in records}) < 2:
        return []
    return [
        _timeline(name, records, incident, limits if name in _ACTIVATIONS else None)
        for name in _TITLES
        if any(getattr(record, name) is not None for record in records)
    ]


def _timeline(
    name: str, records: Sequence[StepRecord], incident: Incident, limits: Limits | None
) -> Timeline:
    failed, onset = incident.step, incident.onset
    first, last = min(records[0].step, failed), max(records[-1].step, failed)

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - first) / (last - first), 1)

    measured = [(r, value) for r in records if (value := getattr(r, name)) is not None]
    finite = [_tame(value) for _, value in measured if math.isfinite(value)]
    # A limit that is very far off would flatten the line, and say nothing.
    near = limits if limits and limits.largest < 1e6 * max(finite, default=0.0) else None
    extremes = [*finite, _tame(near.largest)] if near else finite
    y, levels, logarithmic = _axis(extremes, binary=name == "loss_scale")

    points, path, pen = [], [], "M"
    for record, value in measured:
        title = f"{number(value)} at step {record.step:,}{' (skipped)' * record.skipped}"
        if math.isfinite(value):
            kind = "skipped" if record.skipped else "value"
            points.append(Point(x(record.step), y(_tame(value)), kind, title))
            path.append(f"{pen}{points[-1].x} {points[-1].y}")
            pen = "L"
        else:
            points.append(Point(x(record.step), BAD_ROW, "nan" if value != value else "inf", title))
            pen = "M"
    stride = max(1, math.ceil(_round_up((last - first) / 6)))
    steps = range(-(-first // stride) * stride, last + 1, stride)
    return Timeline(
        title=_TITLES[name],
        last=points[-1],
        points=points,
        path="".join(path),
        steps=[Tick(x(step), f"{step:,}") for step in steps],
        levels=levels,
        logarithmic=logarithmic,
        limit=Tick(y(_tame(near.largest)), near.label) if near else None,
        failure=x(failed),
        onset=Tick(x(onset), "onset") if onset is not None and first <= onset <= last else None,
    )


def _axis(
    values: Sequence[float], *, binary: bool
) -> tuple[Callable[[float], float], list[Tick], bool]:
    """Return the map from a value to its height, the grid lines, and whether it is logarithmic."""
    low, high = min(values, default=0.0), max(values, default=0.0)
    if high - low <= 1e-9 * max(abs(high), 1e-280):
        middle = (TOP + FLOOR) / 2
        return lambda _: middle, [Tick(middle, number(low))] if values else [], False
    logarithmic = low > 0 and high / low > 30
    # The labels have three digits, and would all read the same on a narrower axis.
    margin = max(0.0, _NARROWEST * abs(high) - (high - low)) / 2
    low, high = low - margin, high + margin
    scale: Callable[[float], float] = float
    if logarithmic:
        scale = math.log2 if binary else math.log10
    low, high = scale(low), scale(high)
    stride = math.ceil((high - low) / 4) if logarithmic else _round_up((high - low) / 4)
    levels = [n * stride for n in range(math.ceil(low / stride), math.floor(high / stride) + 1)]

    def height(level: float) -> float:
        return round(FLOOR - 4 - (FLOOR - 4 - TOP) * (level - low) / (high - low), 1)

    def label(level: float) -> str:
        if not logarithmic:
            return number(level)
        return number(2.0**level) if binary else power_of_ten(int(level))

    ticks = [Tick(height(level), label(level)) for level in levels]
    return lambda value: height(scale(value)), ticks, logarithmic


def _round_up(span: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(span))
    return unit * next((factor for factor in (1, 2, 5) if factor * unit >= span), 10)


def _tame(value: float) -> float:
    return max(-_FAR, min(_FAR, value))
