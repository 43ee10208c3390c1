"""Numbers on a page: shorter than a message's when large, to fit a chart, and finer when small."""

import math


def number(value: float | None) -> str:
    """`65,504`, `58.3`, `1.2e-07`, `NaN`; a dash for what was not measured."""
    if value is None:
        return "\N{EN DASH}"
    if math.isnan(value):
        return "NaN"
    if 1_000 <= abs(value) < 10_000_000:
        return f"{value:,.0f}"
    return f"{value:.4g}" if 0.001 <= abs(value) < 1_000 else f"{value:.3g}"


def count(value: int) -> str:
    return f"{value:,}"


def power_of_ten(exponent: int) -> str:
    """A short label for an axis."""
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"
