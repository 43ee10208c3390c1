"""A step's gradients: scanned before anything edits them, and judged before they are applied."""

import gc
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.measure import Scan
from amp_guard.replay.recording import GradientOf

_MOST_CLAMPED = 64


def parameters_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


@dataclass(slots=True)
class Seal:
    """What some gradients held at one moment."""

    parameters: list[torch.Tensor]
    scan: Scan
    scaled: bool = False

    @classmethod
    def of_peaks(cls, parameters: Iterable[torch.Tensor]) -> "Seal":
        having = [p for p in parameters if p.grad is not None]
        return cls(having, measure.scan_peaks([p.grad for p in having]))  # type: ignore[misc]

    def bad(self) -> set[int]:
        if self.scan.finite:
            return set()
        return {id(self.parameters[i]) for i in np.flatnonzero(~np.isfinite(self.scan.peaks))}


class Gradients:
    def __init__(self) -> None:
        self.seals: list[Seal] = []
        self.edits: set[str] = set()
        self.clamped_earlier: list[Seal] = []
        self.leftover: Seal | None = None
        """From before the first backward, if the last step overflowed."""
        self._sealed: set[int] = set()

    @property
    def clamped(self) -> bool:
        return any("clamp" in name or "clip" in name for name in self.edits)

    def seal(self, parameters: Iterable[torch.Tensor], *, scaled: bool) -> Seal | None:
        """Scan those that have not been since the last backward."""
        fresh = {id(p): p for p in parameters if id(p) not in self._sealed and p.grad is not None}
        if not fresh:
            return None
        self._sealed.update(fresh)
        scan = measure.scan_stats([p.grad for p in fresh.values()])  # type: ignore[misc]
        self.seals.append(Seal(list(fresh.values()), scan, scaled))
        return self.seals[-1]

    def reopen(self) -> None:
        """Another backward is about to add to them."""
        if self.clamped:
            self.clamped_earlier = [*self.clamped_earlier, *self.seals][-_MOST_CLAMPED:]
        self.seals, self.edits, self._sealed = [], set(), set()


@dataclass(slots=True)
class Scaling:
    """A scaler stands between these gradients and the update."""

    found_inf: list[torch.Tensor] | None
    """What `unscale_` saw. None if the scaler has yet to look."""
    min_scale: float


class GradientCheck:
    def __init__(
        self,
        gradients: Gradients,
        own: list[torch.Tensor],
        site: Site,
        *,
        scale: Scan | None,
        scaling: Scaling | None,
        partners: Sequence[torch.Tensor] = (),
        unclaimed: Sequence[torch.Tensor] = (),
    ) -> None:
        """`partners` are updated from the same backward pass, and `unclaimed` may be."""
        self._gradients, self._site, self._scale, self._scaling = gradients, site, scale, scaling
        self._own, self._partners, self._unclaimed = own, partners, unclaimed
        self._seals = list(gradients.seals)
        self._edited = Seal.of_peaks([*own, *partners]) if gradients.edits else None
        found = scaling.found_inf if scaling else None
        self._found_inf = None if found is None else measure.scan_peaks(found)
        self.overflowed = False
        """The scaler will skip this step. Set by `harms`."""

    def scans(self) -> list[Scan]:
        gradients = self._gradients
        seals = [*self._seals, *gradients.clamped_earlier, gradients.leftover, self._edited]
        scans = [*(seal.scan for seal in seals if seal), self._found_inf, self._scale]
        return [scan for scan in scans if scan is not None]

    @property
    def scale(self) -> float | None:
        return None if self._scale is None else float(self._scale.peaks[0])

    def harms(self, step: int) -> list[Failure]:
        gradients = self._gradients
        sealed = set().union(*(seal.bad() for seal in self._seals))
        now = sealed if self._edited is None else self._edited.bad()
        hidden = set().union(*(seal.bad() for seal in gradients.clamped_earlier))
        hidden |= sealed - now if gradients.clamped else set()
        if self._found_inf is not None:
            self.overflowed = bool(self._found_inf.peaks.any())
        elif self._scaling is not None and now:
            self.overflowed = any(id(parameter) in now for parameter in self._own)
        if not (now or hidden or (sealed and self.overflowed)):
            return []

        # Clipping by norm turns one bad gradient into all of them: the seal knows which it was.
        bad = (sealed & now or now) | hidden or sealed
        kind, parameters = FailureKind.GRADIENT, self._own
        if self._scaling is None:
            parameters = [*self._own, *self._partners, *_claimed(self._unclaimed, bad)]
        elif self.overflowed:
            scale = self.scale
            if scale is None or scale > self._scaling.min_scale:
                return []
            kind = FailureKind.SCALE
        bad_tensors = [
            BadTensor(".grad", p.grad, GradientOf(p), holder=p) for p in parameters if id(p) in bad
        ]
        if not bad_tensors:
            return []
        stale = bool(gradients.leftover and gradients.leftover.bad() & bad)
        clipped = bool(hidden) and not now
        return [Failure(kind, step, self._site, bad_tensors, stale=stale, clipped=clipped)]

    def sizes(self) -> tuple[float, float, float | None]:
        """Unscaled: the squared norm of the whole gradients, that of the shards, and the peak."""
        whole = shards = peak = 0.0
        own = {id(parameter) for parameter in self._own}
        for seal in self._seals:
            mine = np.array([id(parameter) in own for parameter in seal.parameters])
            scale = (self.scale if seal.scaled else None) or 1.0
            if not np.isfinite(seal.scan.peaks[mine]).all():
                return math.nan, 0.0, None
            with np.errstate(over="ignore"):
                squares = np.square(seal.scan.norms / scale) * mine
            for index, parameter in enumerate(seal.parameters):
                if type(parameter) is not torch.nn.Parameter and compat.is_sharded(parameter):
                    shards += squares[index] / compat.replicas(parameter)
                    squares[index] = 0
            whole += float(squares.sum())
            peak = max(peak, float(seal.scan.peaks[mine].max(initial=0)) / scale)
        return whole, float(shards), peak


def _claimed(parameters: Sequence[torch.Tensor], bad: set[int]) -> list[torch.Tensor]:
    """Those that are bad and in some optimizer. Slow, but only an unhealthy first step asks."""
    candidates = [parameter for parameter in parameters if id(parameter) in bad]
    if not candidates:
        return []
    found = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    claimed = set(map(id, parameters_of(o for o in found if "param_groups" in vars(o))))
    return [parameter for parameter in candidates if id(parameter) in claimed]
