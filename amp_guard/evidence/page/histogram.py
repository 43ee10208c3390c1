"""The geometry of a tensor's histogram of magnitudes, one bar for each power of two."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from amp_guard.evidence.page.axes import Limits, Tick, number, power_of_ten
from amp_guard.measure import EXPONENT_BINS, MAX_EXPONENT, MIN_EXPONENT, scan_exponents
from amp_guard.vocabulary.stats import TensorStats

WIDTH, HEIGHT = 480, 132
LEFT, RIGHT, TOP, FLOOR = 34, 412, 24, 110
# float16's whole range with a margin, so that the charts of one op line up.
_USUAL = (-26, 22)
_SIDE_BAR = 14


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    height: float
    kind: str
    title: str


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    ticks: list[Tick]
    limit: Tick
    """At the right edge, with an arrow, if it is off the chart."""
    subnormal: Tick | None
    true_peak: Tick | None


def histogram(
    tensor: Tensor, stats: TensorStats, limits: Limits, true_peak: float | None = None
) -> Histogram:
    counts = scan_exponents([tensor]).rows[0, :EXPONENT_BINS].astype(np.int64)
    bins = {int(index) + MIN_EXPONENT: int(counts[index]) for index in counts.nonzero()[0]}
    ceiling = math.log2(limits.largest)
    wanted = math.log2(true_peak) if true_peak and 0 < true_peak < math.inf else None
    low = min([_USUAL[0], *bins])
    high = max([_USUAL[1], *(exponent + 3 for exponent in bins), math.ceil(wanted or 0) + 3])
    if high > ceiling / 2 and _USUAL[1] < ceiling <= MAX_EXPONENT + 1:
        high = max(high, math.ceil(ceiling) + 12)
    step = (RIGHT - LEFT) / (high - low)

    def x(exponent: float) -> float:
        return round(LEFT + (exponent - low) * step, 1)

    tallest = max([*bins.values(), stats.num_zero, stats.num_inf, stats.num_nan, 1])

    def bar(left: float, width: float, n: int, kind: str, what: str) -> Bar:
        # Heights are logarithmic too: the few values in the tail are the ones that overflow.
        height = (FLOOR - TOP - 4) * math.log1p(n) / math.log1p(tallest)
        return Bar(left, round(width, 1), round(height, 1), kind, f"{what}: {n:,}")

    bars = []
    for e, n in bins.items():
        span = f"{number(2.0**e)} to {number(2.0 ** (e + 1))}"
        bars.append(bar(x(e), step * 0.86, n, _kind(e, ceiling), span))
    ticks = [Tick(x(d * math.log2(10)), power_of_ten(d)) for d in _decades(low, high)]
    for left, label, kind, n in (
        (4, "0", "zero", stats.num_zero),
        (RIGHT + 14, "inf", "inf", stats.num_inf),
        (RIGHT + 44, "NaN", "nan", stats.num_nan),
    ):
        ticks.append(Tick(left + _SIDE_BAR / 2, label))
        if n:
            bars.append(bar(left, _SIDE_BAR, n, kind, label))

    label = limits.label
    floor = math.log2(limits.smallest_normal)
    return Histogram(
        bars=bars,
        ticks=ticks,
        limit=Tick(x(ceiling), label) if ceiling < high else Tick(RIGHT, f"{label} \u2192"),
        subnormal=Tick(x(floor), "subnormal") if floor > low else None,
        true_peak=None if wanted is None or wanted < low else Tick(x(wanted), number(true_peak)),
    )


def _kind(exponent: int, ceiling: float) -> str:
    if exponent >= ceiling:
        return "inf"
    return "near" if exponent >= math.ceil(ceiling) - 2 else "value"


def _decades(low: int, high: int) -> range:
    first, last = math.ceil(low * math.log10(2) + 0.3), math.floor(high * math.log10(2) - 0.3)
    stride = next((s for s in (2, 5, 10, 20) if (last - first) / s <= 7), 50)
    return range(math.ceil(first / stride) * stride, last + 1, stride)
