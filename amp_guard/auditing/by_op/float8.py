"""Casts to float8 that cut values off at the format's largest, and so make no inf or NaN."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_guard.auditing.by_op.places import Places
from amp_guard.auditing.by_op.suspects import Blame, Kind, Suspect
from amp_guard.auditing.by_op.wording import spoken
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import figure

_FORMATS = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
_BY_LIMIT = {torch.finfo(dtype).max: dtype for dtype in _FORMATS}
_CASTS = {"to_copy": 0, "to": 0, "copy": 1}
_CLAMPS = {"clamp", "clip", "hardtanh"}
# A scale that is taken from earlier steps lets the peak pass the limit a little.
_OVERSHOOT = 1.5
_LEAST_ERROR = 0.15  # rounding to e4m3 makes 0.027
_CHUNK = 2**22


class _Saturation(NamedTuple):
    peak: float
    share: float
    """Of the values that are beyond the limit."""
    error: float
    scaled_error: float
    """Of the same cast, with the peak scaled to the limit."""


class Float8Casts:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._clamped: weakref.WeakKeyDictionary[torch.UntypedStorage, _Saturation]
        self._clamped = weakref.WeakKeyDictionary()

    def before_clamp(self, name: str, args: Any) -> _Saturation | None:
        """A clamp to a format's limit does the cutting for the cast that follows it."""
        if name in _CLAMPS and len(args) > 2 and isinstance(args[2], int | float):
            dtype = _BY_LIMIT.get(args[2])
            return _saturation(args[0], dtype) if dtype and args[0].is_floating_point() else None
        return None

    def after_clamp(self, result: Tensor, saturation: _Saturation) -> None:
        self._clamped[result.untyped_storage()] = saturation

    def judge(self, name: str, op: str, args: Any, result: Tensor) -> Suspect | None:
        if name not in _CASTS or result.dtype not in _FORMATS:
            return None
        source, dtype = args[_CASTS[name]], result.dtype
        found = self._clamped.get(source.untyped_storage())
        if found is None and dtype is torch.float8_e4m3fn:
            found = _saturation(source, dtype)
            # Some versions of torch make NaN instead, which the guard reports.
            if found and result.new_full((), found.peak, dtype=torch.float32).to(dtype).isnan():
                return None
        if found is None:
            return None
        place, site = self._places.here()
        limit = torch.finfo(dtype).max
        event = f"{spoken(op, dtype)} cuts off {100 * found.share:.2g}% of the values"
        evidence = [
            f"they reach {figure(found.peak)}, and {dtype_name(dtype)} ends at {figure(limit)}",
            f"the result is {found.error:.0%} off, with no inf or NaN",
        ]
        advice = [
            "divide by a scale from the present peak before the cast, and multiply by it afterwards"
            f" (tried on this tensor, which is then {found.scaled_error:.1%} off):",
            f"  scale = x.detach().abs().max() / {limit:g}",
        ]
        blame = Blame(place, site, op, dtype)
        return Suspect(Kind.FLOAT8, blame, place, event, evidence, advice=advice)


def _saturation(tensor: Tensor, dtype: torch.dtype) -> _Saturation | None:
    if tensor.itemsize == 1 or not tensor.numel():
        return None
    limit = torch.finfo(dtype).max
    peak = max(abs(float(end)) for end in torch.aminmax(tensor))
    if not _OVERSHOOT * limit <= peak < math.inf:
        return None
    sums = torch.zeros(4, device=tensor.device)
    for chunk in tensor.flatten().split(_CHUNK):
        # In units of the peak, so that the squares fit.
        values = chunk.float() / peak
        cut = values - values.clamp(-limit / peak, limit / peak)
        rounded = values - (values * limit).to(dtype).float() / limit
        parts = values.square(), cut.square(), rounded.square(), (cut != 0).float()
        sums += torch.stack([part.sum() for part in parts])
    size, lost, rounding, count = sums.tolist()
    error, scaled = math.sqrt(lost / size), math.sqrt(rounding / size)
    return (
        _Saturation(peak, count / tensor.numel(), error, scaled) if error > _LEAST_ERROR else None
    )
