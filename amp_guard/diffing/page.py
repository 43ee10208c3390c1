"""A diff as an offline page, with a chart for each stage."""

import math
from typing import NamedTuple

from amp_guard.diffing.causes import Gap
from amp_guard.diffing.rules import STAGES
from amp_guard.evidence.page import render_template

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 470, 10, 150
_LOWEST, _HIGHEST = -10, 1
"""Powers of ten. What lies beyond is drawn at the edge."""
_MOST_POINTS = 200


class Dot(NamedTuple):
    x: float
    y: float
    allowed_y: float
    point: Gap


def render(diff: object, series: dict[str, list[Gap]], shared: range, parted: int | None) -> str:
    """`diff` goes to the template. `parted` is the step to mark, of those that both runs share."""
    steps = [point.step for points in series.values() for point in points]
    first, last = min([shared.start, *steps]), max([shared.stop - 1, *steps])

    def x_of(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - first) / max(last - first, 1), 1)

    charts = {
        stage: [
            Dot(x_of(point.step), _y_of(point.distance), _y_of(point.allowed), point)
            for point in _thinned(series.get(stage, []))
        ]
        for stage in STAGES
    }
    return render_template(
        "diff.html.j2",
        diff=diff,
        charts=charts,
        x_ticks={step: x_of(step) for step in (first, (first + last) // 2, last)},
        y_ticks={power: _y_of(10.0**power) for power in range(-9, 1, 3)},
        parted=None if parted is None else x_of(parted),
        box=(_LEFT, _RIGHT, _TOP, _BOTTOM),
    )


def _y_of(value: float) -> float:
    power = min(max(math.log10(value) if value > 0 else _LOWEST, _LOWEST), _HIGHEST)
    return round(_TOP + (_BOTTOM - _TOP) * (_HIGHEST - power) / (_HIGHEST - _LOWEST), 1)


def _thinned(points: list[Gap]) -> list[Gap]:
    """Keep the worst of each stretch, so that none that is over its allowance is lost."""
    size = -(-len(points) // _MOST_POINTS) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [max(each, key=lambda gap: gap.share) for each in stretches]
