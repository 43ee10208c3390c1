"""Merges the finite values of a block, or of a piece, into a statistics row."""

import math
from typing import Any

from amp_guard_kernels.cpu.compiling import helper
from amp_guard_kernels.cpu.primitives import bits_of, from_bits, larger_peak, pick
from amp_guard_kernels.rows import (
    ABS_MEAN,
    MAX,
    MAX_REST,
    MEAN,
    MIN,
    MIN_REST,
    NAN,
    NEGATIVE,
    PEAK,
    POSITIVE,
    SPREAD,
    ZERO,
)


@helper
def scale_for(largest: float, limit: int) -> float:
    """A power of two that brings `largest` near 1, with an exponent no further than `limit`."""
    exponent = 1023 - (bits_of(largest) >> 52)
    exponent = pick(exponent > limit, limit, pick(exponent < -limit, -limit, exponent))
    return from_bits(1023 + exponent << 52)


@helper
def clamp(value: float, low: float, high: float) -> float:
    return pick(value < low, low, pick(value > high, high, value))


@helper
def merge_into(row: Any, part: Any) -> None:
    """Chan's update of the mean and deviation, on values scaled so that nothing overflows."""
    before = row[ZERO] + row[NEGATIVE] + row[POSITIVE]
    added = part[ZERO] + part[NEGATIVE] + part[POSITIVE]
    row[PEAK] = larger_peak(row[PEAK], part[PEAK])
    column = NAN
    while column <= POSITIVE:
        row[column] += part[column]
        column += 1
    if added == 0:
        return
    if (before == 0) | (part[MAX] - row[MAX] + (part[MAX_REST] - row[MAX_REST]) > 0):
        row[MAX], row[MAX_REST] = part[MAX], part[MAX_REST]
    if (before == 0) | (part[MIN] - row[MIN] + (part[MIN_REST] - row[MIN_REST]) < 0):
        row[MIN], row[MIN_REST] = part[MIN], part[MIN_REST]

    largest = larger_peak(row[MAX], row[MIN])
    scale = scale_for(largest, 1022)
    unit, new, old = 1 / scale, added / (before + added), before / (before + added)
    mean, other = row[MEAN] * scale, part[MEAN] * scale
    spread, other_spread = row[SPREAD] * scale, part[SPREAD] * scale
    variance = old * spread * spread + new * other_spread * other_spread
    variance += old * new * (other - mean) * (other - mean)
    abs_mean = old * (row[ABS_MEAN] * scale) + new * (part[ABS_MEAN] * scale)
    row[MEAN] = clamp((old * mean + new * other) * unit, row[MIN], row[MAX])
    row[ABS_MEAN] = clamp(abs_mean * unit, 0.0, largest)
    row[SPREAD] = clamp(math.sqrt(variance) * unit, 0.0, largest)
