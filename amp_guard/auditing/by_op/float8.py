"""Casts to float8 that cut values off, or flush them to zero, and so make no inf or NaN."""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_guard.auditing.by_op.places import Blame, Places
from amp_guard.auditing.by_op.shadows import is_plain
from amp_guard.auditing.by_op.suspects import Kind, Suspect
from amp_guard.auditing.by_op.watching import Finish, WatchingMode
from amp_guard.diagnose.diagnosis import StepPhase
from amp_guard.hooks import compat
from amp_guard.trace.ops import OpInfo
from amp_guard.vocabulary.names import bare_op, dtype_name
from amp_guard.vocabulary.numbers import figure

_FORMATS = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
_BY_LIMIT = {torch.finfo(dtype).max: dtype for dtype in _FORMATS}
_COPIES = {"to_copy": 0, "to": 0, "clone": 0, "contiguous": 0, "copy": 1}
_CLAMPS = {"clamp": 2, "clip": 2, "hardtanh": 2, "clamp_max": 1}
# A scale that is taken from earlier steps lets a few values pass the limit a little.
_OVERSHOOT, _FEW = 1.5, 0.05
# Relative errors. Rounding to e4m3 makes 0.027.
_LEAST_CUT, _LEAST_FLUSHED = 0.05, 0.25
_CHUNK = 2**22


class _Loss(NamedTuple):
    kind: Kind
    peak: float
    share: float
    """Of the values that are cut off or flushed."""
    error: float
    scaled_error: float
    """Of the same cast, with the peak scaled to the limit."""


class Float8Casts(WatchingMode):
    def __init__(self, places: Places) -> None:
        super().__init__()
        self.suspects: list[Suspect] = []
        self._places = places
        self._clamped: weakref.WeakKeyDictionary[torch.UntypedStorage, _Loss]
        self._clamped = weakref.WeakKeyDictionary()
        """A clamp to a format's limit does the cutting for the cast that follows it."""

    def begin(self, op: Any, info: OpInfo, args: Any, kwargs: Any) -> Finish | None:
        name = bare_op(info.name)
        if name not in _COPIES and name not in _CLAMPS:
            return None
        source = args[_COPIES.get(name, 0)]
        if not (isinstance(source, Tensor) and is_plain(source) and source.is_floating_point()):
            return None
        cut = self._clamped.get(source.untyped_storage())
        if name in _CLAMPS and len(args) > _CLAMPS[name]:
            bound = args[_CLAMPS[name]]
            if isinstance(bound, int | float) and bound in _BY_LIMIT:
                cut = _loss(source, _BY_LIMIT[bound]) or cut

        def finish(result: Tensor) -> None:
            if result.dtype not in _FORMATS:
                if cut and cut.kind is Kind.FLOAT8 and is_plain(result):
                    self._clamped[result.untyped_storage()] = cut
            elif found := cut or _silent_loss(source, result.dtype):
                self.suspects.append(self._suspect(found, info.name, result.dtype))

        return finish

    def _suspect(self, found: _Loss, op: str, dtype: torch.dtype) -> Suspect:
        blame, info = Blame(*self._places.here(), op, dtype), torch.finfo(dtype)
        share, name = f"{figure(float(f'{100 * found.share:.2g}'))}%", dtype_name(dtype)
        if found.kind is Kind.FLOAT8:
            event = f"{blame} cuts off {share} of the values"
            reach = f"they reach {figure(found.peak)}, and {name} ends at {figure(info.max)}"
        else:
            event = f"{blame} flushes {share} of the values to zero"
            least = figure(info.tiny * info.eps)
            reach = f"they reach {figure(found.peak)}, and the smallest step of {name} is {least}"
        evidence = [reach, f"the result is {found.error:.0%} off, with no inf or NaN"]
        advice = [
            "divide by a scale from the present peak before the cast, and multiply by it afterwards"
            f" (tried on this tensor, which is then {found.scaled_error:.1%} off):",
            f"  scale = x.detach().abs().max() / {info.max:g}",
        ]
        phase = StepPhase.FORWARD if compat.current_node() is None else StepPhase.BACKWARD
        return Suspect(found.kind, blame, blame.place, event, evidence, advice=advice, phase=phase)


def _silent_loss(tensor: Tensor, dtype: torch.dtype) -> _Loss | None:
    """Other formats, and some versions of torch, make inf or NaN, which the guard reports."""
    found = _loss(tensor, dtype)
    if found and not tensor.new_full((), found.peak).to(dtype).float().isfinite():
        return None
    return found


def _loss(tensor: Tensor, dtype: torch.dtype) -> _Loss | None:
    if tensor.itemsize == 1 or not tensor.numel():
        return None
    limit = torch.finfo(dtype).max
    peak = max(abs(float(end)) for end in torch.aminmax(tensor))
    if not 0 < peak < math.inf or 1 <= peak <= limit:
        return None
    sums = torch.zeros(5, device=tensor.device)
    for chunk in tensor.detach().flatten().split(_CHUNK):
        values = chunk.float()
        kept = values.clamp(-limit, limit)
        cast = kept.to(dtype).float()
        gone = kept != values if peak > limit else (cast == 0) & (values != 0)
        # In units of the peak, so that the squares fit.
        values, missed = values / peak, (values - cast) / peak
        rounded = values - (values * limit).to(dtype).float() / limit
        squares = missed.square()
        parts = values.square(), squares, squares * gone, rounded.square(), gone.float()
        sums += torch.stack([part.sum() for part in parts])
    size, *errors, count = sums.tolist()
    error, lost, scaled = (math.sqrt(each / size) for each in errors)
    share = count / tensor.numel()
    if peak < limit:
        kind, is_fault = Kind.FLOAT8_UNDERFLOW, lost > _LEAST_FLUSHED
    else:
        kind = Kind.FLOAT8
        is_fault = lost > _LEAST_CUT and (peak >= _OVERSHOOT * limit or share > _FEW)
    return _Loss(kind, peak, share, error, scaled) if is_fault else None
