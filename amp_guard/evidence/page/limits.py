"""The range of a floating-point dtype, which the charts measure magnitudes against."""

from dataclasses import dataclass

import torch

from amp_guard.evidence.page.numbers import number
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.records import Incident
from amp_guard_kernels.formats import FLOAT_CODES


@dataclass(frozen=True)
class Limits:
    dtype: str
    largest: float
    smallest_normal: float

    @property
    def label(self) -> str:
        return f"{self.dtype} ends at {number(self.largest)}"


_LIMITS = {
    dtype_name(dtype): Limits(dtype_name(dtype), torch.finfo(dtype).max, torch.finfo(dtype).tiny)
    for dtype in FLOAT_CODES
}


def limits_of(dtype: str | None) -> Limits | None:
    return _LIMITS.get(dtype or "")


def tightest_limits(incident: Incident) -> Limits:
    """Those of the narrowest dtype in the incident."""
    infos = [*incident.outputs, *incident.inputs, *incident.harmed]
    known = [limits for info in infos if (limits := limits_of(info.dtype))]
    if incident.loss_scale not in (None, 1.0):  # only float16 needs its loss scaled
        known.append(_LIMITS["float16"])
    return min(known, key=lambda limits: limits.largest, default=_LIMITS["float32"])
