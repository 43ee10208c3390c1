"""What the charts' axes share: how numbers are written, and where each dtype's range ends."""

import math
from dataclasses import dataclass

import torch

from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.records import Incident
from amp_guard_kernels.formats import FLOAT_CODES


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Limits:
    dtype: str
    largest: float
    smallest_normal: float

    @property
    def label(self) -> str:
        return f"{self.dtype} ends at {number(self.largest)}"


LIMITS: dict[str | None, Limits] = {
    dtype_name(dtype): Limits(dtype_name(dtype), torch.finfo(dtype).max, torch.finfo(dtype).tiny)
    for dtype in FLOAT_CODES
}


def tightest_limits(incident: Incident) -> Limits:
    """Return those of the narrowest dtype in the incident."""
    infos = [*incident.outputs, *incident.inputs, *incident.harmed]
    known = [LIMITS[info.dtype] for info in infos if info.dtype in LIMITS]
    if incident.loss_scale not in (None, 1.0):  # only float16 needs its loss scaled
        known.append(LIMITS["float16"])
    return min(known, key=lambda limits: limits.largest, default=LIMITS["float32"])


def number(value: float | None) -> str:
    """Return `65,504`, `58.3`, `1.2e-07` or `NaN`, and a dash for what was not measured.

    It is shorter than a message's figure when large, to fit a chart, and finer when small.
    """
    if value is None:
        return "\N{EN DASH}"
    if math.isnan(value):
        return "NaN"
    if 1_000 <= abs(value) < 10_000_000:
        return f"{value:,.0f}"
    return f"{value:.4g}" if 0.001 <= abs(value) < 1_000 else f"{value:.3g}"


def power_of_ten(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"
